// Reads a GPU's clock and what holds it down, through NVIDIA's management library where that is installed.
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

// The library numbers cards in its own way, so it can watch a card only if no other has its name.
GpuMonitor gpu_monitor_open(const char *card_name);
GpuState gpu_monitor_read(const GpuMonitor *monitor);

#endif
