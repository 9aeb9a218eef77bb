// Times the sampled tile configurations of workloads on a device.
#ifndef TERCEL_TOOLS_REFIT_MEASURE_H
#define TERCEL_TOOLS_REFIT_MEASURE_H

#include "device/device.h"

typedef LIST(char *) Lines;

// Prints a line of a samples file.
void print_sample(const char *workload, const char *key, double nanoseconds);
// Prints the samples of each workload as soon as it has them. It starts compiling no kernel after `deadline_ns`, by
// os_now_ns. A workload that fails is reported on stderr, and the rest go on.
void measure_workloads(Arena *arena, Device *device, Lines workloads, int64_t deadline_ns, int64_t flush_bytes);

#endif
