// The samples of tercel bench, their statistics, and the reports of them as text, JSON and HTML.
#ifndef TERCEL_CLI_BENCH_TIMING_H
#define TERCEL_CLI_BENCH_TIMING_H

#include "bench/gpu_monitor.h"
#include "workload.h"

typedef enum Cause {
  NO_SPIKE,
  CAUSE_COMPILATION,
  CAUSE_NEW_SHAPE,
  CAUSE_LARGE_SHAPE,
  CAUSE_THROTTLE,
  CAUSE_CLOCK,
  CAUSE_BUSY_GPU,
  CAUSE_SCHEDULING,
  CAUSE_COPY,
  CAUSE_UNKNOWN,
  CAUSE_COUNT,
} Cause;

typedef struct CauseText {
  const char *name, *advice;
} CauseText;

extern const CauseText CAUSES[CAUSE_COUNT];

// One run. Times are in microseconds.
typedef struct Sample {
  double start; // in seconds
  double total;
  double host;   // until the work was queued
  double device; // negative unless it was read
  GpuState gpu;
  bool has_compiled, has_rebound, was_preempted;
  Cause cause;
} Sample;

typedef struct Distribution {
  double *sorted;
  size_t count;
} Distribution;

typedef struct Timing {
  double first_run_seconds, elapsed_seconds;
  double compilations;  // during the timed runs
  double float32_share; // the share of GPU time in GEMMs that run in full float32
  GpuMonitor monitor;
  GpuState warm_gpu; // just after the warm-up
  Sample *samples;
  size_t count;
  // From timing_analyze.
  Distribution total, host, device;
  size_t spikes[CAUSE_COUNT];
} Timing;

typedef struct Percentile {
  const char *key, *label;
  double fraction;
} Percentile;

enum { PERCENTILE_COUNT = 6 };
extern const Percentile PERCENTILES[PERCENTILE_COUNT];

// timing.c
void distribution_sort(Distribution distribution);
double percentile(Distribution distribution, double fraction);
void timing_analyze(Timing *timing, const Workload *workload);
void timing_release(Timing *timing);

// timing_print.c
void timing_print_json(const Timing *timing, const Workload *workload);
char *timing_text(const Timing *timing, const Workload *workload); // the caller frees it

// timing_html.c
Failure timing_write_html(const Timing *timing, const Workload *workload);

#endif
