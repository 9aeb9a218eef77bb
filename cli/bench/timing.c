// Sorts the times of a benchmark, and finds the likeliest cause of each slow run.
#include "bench/timing.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

// A spike takes this much longer than the median, and some microseconds more.
#define SPIKE_FACTOR 1.25
#define SPIKE_MICROSECONDS 5.0
#define LOW_CLOCK_FACTOR 0.9

const Percentile PERCENTILES[PERCENTILE_COUNT] = {{"min_us", "min", 0},        {"p50_us", "p50", 0.5},
                                                  {"p90_us", "p90", 0.9},      {"p99_us", "p99", 0.99},
                                                  {"p999_us", "p99.9", 0.999}, {"max_us", "max", 1}};

const CauseText CAUSES[CAUSE_COUNT] = {
    [CAUSE_COMPILATION] = {"compilation", "warm up with these shapes, or try --option specialize=off"},
    [CAUSE_NEW_SHAPE] = {"new shape", "warm up with the largest shape, or pad inputs to a few sizes"},
    [CAUSE_LARGE_SHAPE] = {"large shape", "these runs had more to compute; narrow the range to compare like with like"},
    [CAUSE_THROTTLE] = {"GPU throttle", "check the card's cooling and power limit with nvidia-smi -q -d PERFORMANCE"},
    [CAUSE_CLOCK] = {"GPU clock", "try --option keep_warm=5, or lock the clocks with nvidia-smi --lock-gpu-clocks"},
    [CAUSE_BUSY_GPU] = {"busy GPU", "the kernels were slow: look for other threads or programs on this GPU"},
    [CAUSE_SCHEDULING] = {"host scheduling", "give the thread a processor of its own, or a higher priority"},
    [CAUSE_COPY] = {"copy", "keep inputs and outputs on the device, as --io device does"},
    [CAUSE_UNKNOWN] = {"unknown", "time a model of one node, to see this machine's own floor"},
};

double percentile(Distribution distribution, double fraction) {
  return distribution.sorted[(size_t)fmax(ceil(fraction * (double)distribution.count) - 1, 0)];
}

static int compare_times(const void *a, const void *b) {
  double first = *(const double *)a, second = *(const double *)b;
  return (first > second) - (first < second);
}

void distribution_sort(Distribution distribution) {
  qsort(distribution.sorted, distribution.count, sizeof(double), compare_times);
}

static Distribution distribution_of(const Timing *timing, size_t field) {
  Distribution distribution = {allocate(timing->count, sizeof(double)), 0};
  for (size_t i = 0; i < timing->count; i++) {
    double time;
    memcpy(&time, (const char *)&timing->samples[i] + field, sizeof time);
    if (time >= 0) distribution.sorted[distribution.count++] = time;
  }
  distribution_sort(distribution);
  return distribution;
}

static Cause cause_on_device(const Timing *timing, const Sample *sample, bool is_random) {
  if (sample->gpu.megahertz && sample->gpu.megahertz < LOW_CLOCK_FACTOR * timing->warm_gpu.megahertz)
    return sample->gpu.is_throttled ? CAUSE_THROTTLE : CAUSE_CLOCK;
  if (is_random) return CAUSE_LARGE_SHAPE;
  return sample->gpu.is_throttled ? CAUSE_THROTTLE : CAUSE_BUSY_GPU;
}

// A spike is attributed to the phase of the run that accounts for most of the extra time.
static Cause cause_of(const Timing *timing, const Sample *sample, const Arguments *arguments) {
  double median = percentile(timing->total, 0.5), most = (sample->total - median) / 2;
  bool is_random = arguments->ranges.count, has_gpu = timing->device.count;
  if (sample->total <= SPIKE_FACTOR * median + SPIKE_MICROSECONDS) return NO_SPIKE;
  if (sample->has_compiled) return CAUSE_COMPILATION;
  if (has_gpu && sample->device - percentile(timing->device, 0.5) > most)
    return cause_on_device(timing, sample, is_random);
  if (sample->was_preempted) return CAUSE_SCHEDULING;
  if (!has_gpu && is_random) return CAUSE_LARGE_SHAPE;
  if (sample->has_rebound) return CAUSE_NEW_SHAPE;
  bool is_late_to_queue = sample->host - percentile(timing->host, 0.5) > most;
  return has_gpu && is_late_to_queue && strcmp(arguments->io, "host") == 0 ? CAUSE_COPY : CAUSE_UNKNOWN;
}

void timing_analyze(Timing *timing, const Workload *workload) {
  timing->total = distribution_of(timing, offsetof(Sample, total));
  timing->host = distribution_of(timing, offsetof(Sample, host));
  timing->device = distribution_of(timing, offsetof(Sample, device));
  for (Sample *sample = timing->samples; sample < timing->samples + timing->count; sample++) {
    sample->cause = cause_of(timing, sample, workload->arguments);
    timing->spikes[sample->cause]++;
  }
}

void timing_release(Timing *timing) {
  free(timing->samples);
  free(timing->total.sorted);
  free(timing->host.sorted);
  free(timing->device.sorted);
}
