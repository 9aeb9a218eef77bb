// Reads a GPU's SM clock and throttle reasons through NVML, where that is installed.
#ifndef TERCEL_CLI_BENCH_GPU_MONITOR_H
#define TERCEL_CLI_BENCH_GPU_MONITOR_H

#include "support.h"

typedef struct GpuMonitor {
  void *card; // NULL if it cannot be watched
  char driver[96];
  int (*clock)(void *card, int kind, unsigned *megahertz);
  int (*throttles)(void *card, unsigned long long *reasons);
} GpuMonitor;

typedef struct GpuState {
  unsigned megahertz; // 0 if unknown
  bool is_throttled;  // by power or heat
} GpuState;

// NVML's device numbers differ from CUDA's, so a card is found by name, and only if no other has that name.
GpuMonitor gpu_monitor_open(const char *card_name);
GpuState gpu_monitor_read(const GpuMonitor *monitor);

#endif
