// tercel bench: times runs by the wall clock, from call to completion.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "bench/timing.h"
#include "commands/commands.h"
#include "system.h"

#define WARMUP_SECONDS 0.2
#define TIMED_SECONDS 2.0
#define SUSPECT_FACTOR 1.15 // diagnostics are read after a run that is this much slower than the median
#define USUAL_STEP 1.02
enum { FEWEST_RUNS = 10, MOST_RUNS = 20000, ROUTINE_LOOKS = 16 };

// One thread's calls.
typedef struct Caller {
  const Workload *workload;
  const GpuMonitor *monitor;
  tercel_context *context;
  uint64_t seed;
  Sample *samples;
  size_t runs;
  double period;                // between starts, in seconds
  double usual;                 // a running estimate of the median, in microseconds
  double compilations, updates; // the counters' values when they were last read
  Report report;
  Failure failure;
} Caller;

static bool is_on_device(const Workload *workload) { return strcmp(workload->arguments->io, "device") == 0; }
static bool is_random(const Workload *workload) { return workload->arguments->ranges.count; }

static Failure place_inputs(const Workload *workload, Feed *feed) {
  for (size_t i = 0; is_on_device(workload) && i < feed->count; i++)
    TRY(feed_move_to_device(&feed->entries[i], workload->session));
  return NULL;
}

// Without a seed, takes the largest shapes.
static Failure draw_inputs(const Caller *caller, uint64_t *seed) {
  if (!is_random(caller->workload)) return NULL;
  Feed feed = {0};
  Failure failure = workload_draw_inputs(caller->workload, seed, &feed);
  if (!failure) failure = place_inputs(caller->workload, &feed);
  if (!failure) failure = feed_bind(&feed, caller->context);
  feed_release(&feed);
  return failure;
}

static Failure time_run(const Caller *caller, Sample *sample) {
  long preemptions = system_preemptions();
  double start = system_seconds();
  tercel_error *error = tercel_context_start(caller->context);
  double queued = system_seconds();
  if (!error) error = tercel_context_wait(caller->context);
  double end = system_seconds();
  *sample = (Sample){start, (end - start) * 1e6, (queued - start) * 1e6, -1,
                     .was_preempted = system_preemptions() != preemptions};
  return checked(error);
}

// Reads the counters and the GPU's time for the last run. That takes time, so only sampled and slow runs get it.
static Failure read_diagnostics(Caller *caller, Sample *sample) {
  tercel_context *context = caller->context;
  double compilations = (double)tercel_context_counter(context, TERCEL_COUNTER_COMPILATIONS);
  double updates = (double)(tercel_context_counter(context, TERCEL_COUNTER_RECORDINGS) +
                            tercel_context_counter(context, TERCEL_COUNTER_REBINDS) +
                            tercel_context_counter(context, TERCEL_COUNTER_ALLOCATIONS));
  sample->has_compiled = compilations > caller->compilations;
  sample->has_rebound = updates > caller->updates;
  caller->compilations = compilations;
  caller->updates = updates;
  return checked(tercel_context_kernel_span(context, &sample->device));
}

static Failure call_repeatedly(Caller *caller) {
  TRY(read_diagnostics(caller, &(Sample){0}));
  double due = system_seconds();
  for (size_t i = 0; i < caller->runs; i++) {
    Sample *sample = &caller->samples[i];
    TRY(draw_inputs(caller, &caller->seed));
    if (caller->period > 0) system_sleep(due - system_seconds());
    TRY(time_run(caller, sample));
    due = fmax(due + caller->period, system_seconds());
    bool is_suspect = sample->total > SUSPECT_FACTOR * caller->usual;
    caller->usual *= sample->total > caller->usual ? USUAL_STEP : 1 / USUAL_STEP;
    if (is_suspect || i % (caller->runs / ROUTINE_LOOKS + 1) == 0 || caller->period > 0 || is_random(caller->workload))
      TRY(read_diagnostics(caller, sample));
    if (is_suspect && sample->device > sample->total / 2) sample->gpu = gpu_monitor_read(caller->monitor);
  }
  return NULL;
}

static void call_on_thread(void *caller) { ((Caller *)caller)->failure = call_repeatedly(caller); }

static Failure prepare_caller(Caller *caller, Sample *first) {
  const Workload *workload = caller->workload;
  tercel_options *options = workload->arguments->options;
  TRY(checked(tercel_options_set(options, "outputs", workload->arguments->io)));
  TRY(checked(tercel_context_create(workload->session, options, &caller->context)));
  TRY(feed_bind(&workload->feed, caller->context));
  TRY(draw_inputs(caller, NULL));
  return time_run(caller, first);
}

// Leaves the last run in `sample`, and chooses from the time taken how many runs to measure.
static Failure warm_up(Caller *caller, Sample *sample) {
  const Arguments *arguments = caller->workload->arguments;
  double start = system_seconds(), elapsed = 0, done = 0;
  while (arguments->warmup >= 0 ? done < arguments->warmup : elapsed < WARMUP_SECONDS) {
    TRY(draw_inputs(caller, &caller->seed));
    TRY(time_run(caller, sample));
    elapsed = system_seconds() - start;
    done++;
  }
  tercel_session_settle(caller->workload->session);
  if (done > 0) TRY(time_run(caller, sample)); // switches to the kernels that were compiled in the background
  caller->period = arguments->rate > 0 ? 1 / arguments->rate : 0;
  caller->usual = done > 0 ? fmin(elapsed / done * 1e6, sample->total) : sample->total;
  double affordable = TIMED_SECONDS / fmax(caller->period, done > 0 ? elapsed / done : sample->total / 1e6);
  caller->runs = (size_t)(arguments->runs > 0 ? arguments->runs : fmax(FEWEST_RUNS, fmin(MOST_RUNS, affordable)));
  return NULL;
}

static bool is_float32_gemm(const Json *kernel) {
  const char *step = json_text(kernel, "step");
  if (strcmp(step, "matmul") != 0 && strcmp(step, "conv") != 0 && strcmp(step, "attention") != 0) return false;
  return strcmp(json_text(json_get(kernel, "buffers")->items, "type"), "float32") == 0;
}

static double float32_share(const Json *profile) {
  double microseconds = 0;
  JSON_EACH (segment, json_get(profile, "segments")) {
    JSON_EACH (kernel, json_get(segment, "kernels"))
      microseconds += is_float32_gemm(kernel) ? json_number(kernel, "microseconds") : 0;
  }
  bool is_fp32 = strcmp(json_text(profile, "precision"), "fp32") == 0;
  return is_fp32 ? microseconds / fmax(json_number(profile, "microseconds"), 1e-3) : 0;
}

// The kernels' clocks tell when the last one began, but not when it ended.
static Failure add_last_kernel(Caller *caller, Timing *timing) {
  if (timing->samples->device < 0) return NULL;
  TRY(report_of_context(caller->context, "profile", &caller->report));
  timing->float32_share = float32_share(&caller->report.json);
  double last = 0;
  JSON_EACH (segment, json_get(&caller->report.json, "segments")) {
    const Json *kernels = json_get(segment, "kernels");
    if (kernels->count) last += json_number(&kernels->items[kernels->count - 1], "microseconds");
  }
  for (size_t i = 0; i < timing->count; i++) timing->samples[i].device += timing->samples[i].device < 0 ? 0 : last;
  return NULL;
}

static Failure prepare(Workload *workload, Caller *callers, size_t threads, Timing *timing) {
  TRY(place_inputs(workload, &workload->feed));
  Sample sample = {0};
  for (size_t i = 0; i < threads; i++) {
    callers[i] = (Caller){workload, &timing->monitor, .seed = (i + 1) * UINT64_C(0x9E3779B97F4A7C15)};
    TRY(prepare_caller(&callers[i], &sample));
    if (!i) timing->first_run_seconds = sample.total / 1e6;
  }
  TRY(report_of_context(callers->context, "plan", &workload->plan));
  if (strcmp(tercel_session_provider(workload->session), "cpu") != 0)
    timing->monitor = gpu_monitor_open(json_text(&workload->plan.json, "device"));
  TRY(warm_up(callers, &sample));
  timing->warm_gpu = gpu_monitor_read(&timing->monitor);
  return read_diagnostics(callers, &sample);
}

static Failure measure(Workload *workload, Caller *callers, size_t threads, Timing *timing) {
  TRY(prepare(workload, callers, threads, timing));
  size_t runs = callers->runs;
  timing->samples = allocate(runs, threads * sizeof(Sample));
  timing->count = runs * threads;
  for (size_t i = 0; i < threads; i++) {
    callers[i].samples = timing->samples + i * runs;
    callers[i].runs = runs;
    callers[i].period = callers->period;
    callers[i].usual = callers->usual;
  }
  double compilations = callers->compilations, start = system_seconds();
  TRY(system_in_parallel(call_on_thread, callers, threads, sizeof *callers));
  timing->elapsed_seconds = system_seconds() - start;
  for (size_t i = 0; i < threads; i++) {
    if (callers[i].failure) return text_of("%s", callers[i].failure);
  }
  TRY(read_diagnostics(callers, &(Sample){0}));
  timing->compilations = callers->compilations - compilations;
  TRY(report_of_context(callers->context, "plan", &workload->plan));
  return add_last_kernel(callers, timing);
}

static Failure show(Timing *timing, const Workload *workload) {
  timing_analyze(timing, workload);
  if (workload->arguments->json) {
    timing_print_json(timing, workload);
  } else {
    char *text = timing_text(timing, workload);
    print_placement(&workload->plan.json);
    fputs(text, stdout);
    free(text);
  }
  return workload->arguments->html ? timing_write_html(timing, workload) : NULL;
}

static Failure bench(Workload *workload) {
  TRY(workload_open(workload));
  TRY(workload_check_output(workload, workload->arguments->html));
  TRY(is_random(workload) ? workload_describe(workload) : workload_generate_inputs(workload));
  size_t threads = (size_t)workload->arguments->threads;
  Caller *callers = allocate(threads, sizeof *callers);
  Timing timing = {0};
  Failure failure = measure(workload, callers, threads, &timing);
  if (!failure) failure = show(&timing, workload);
  for (size_t i = 0; i < threads; i++) {
    tercel_context_release(callers[i].context);
    report_release(&callers[i].report);
    free(callers[i].failure);
  }
  free(callers);
  timing_release(&timing);
  return failure;
}

Failure command_bench(const Arguments *arguments) {
  return arguments->op ? command_bench_operator(arguments) : with_workload(arguments, bench);
}
