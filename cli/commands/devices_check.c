// tercel devices --check: runs every family of kernels on one device, and compares the results with the CPU's.
#include <math.h>
#include <string.h>

#include "bench/operator_trial.h"
#include "commands/commands.h"
#include "output.h"
#include "system.h"

static const double LEAST_GFLOPS_FOR_PEAK = 200;

typedef enum Purpose {
  CHECK,
  CHECK_CAUSAL,
  PEAK_RATE, // too large for a slow device, and for the CPU to compute whole
} Purpose;

typedef struct Case {
  const char *op, *size;
  const char *precisions[5];
  Purpose purpose;
} Case;

// The sizes make the cost models choose each generator on each target, and are no multiples of the tiles.
static const Case CASES[] = {
    {"Linear", "1x4096x1024", {"fp32", "fp16"}, CHECK},
    {"Linear", "37x75x51", {"fp32", "fp16"}, CHECK},
    {"Linear", "128x128x4096", {"fp32", "fp16"}, CHECK}, // split-K
    {"Linear", "520x1032x392", {"fp32", "tf32", "fp16", "bf16", "fp16acc"}, CHECK},
    {"MatMul", "136x136x2056", {"fp16"}, CHECK},
    {"MatMulNBits", "1x4096x1024", {"fp16"}, CHECK},
    {"MatMulNBits", "136x1024x512", {"fp16"}, CHECK},
    {"MatMulFloat8", "264x528x272", {"fp16"}, CHECK},
    {"MatMulMXFP8", "264x528x288", {"fp16"}, CHECK},
    {"MatMulNVFP4", "264x528x288", {"fp16"}, CHECK},
    {"MatMulInteger", "264x528x272", {"fp32"}, CHECK},
    {"Conv", "2x64x30x30x72x3", {"fp32", "fp16"}, CHECK},
    {"Conv", "1x3x113x113x32x7x2", {"fp16"}, CHECK},
    {"Conv", "1x16x260x260x16x3", {"fp16"}, CHECK},
    {"Conv", "1x8x260x260x8x3", {"fp16"}, CHECK},
    {"Conv", "1x3x520x520x16x3x2", {"fp16"}, CHECK},
    {"Conv", "1x20x30x30x20x1x2", {"fp32"}, CHECK},
    {"DepthwiseConv", "2x64x30x30x7", {"fp32", "fp16"}, CHECK},
    {"Attention", "2x18x150x64", {"fp32", "fp16"}, CHECK},
    {"Attention", "1x2x520x128", {"fp16"}, CHECK_CAUSAL},
    {"Attention", "2x2x49x12", {"fp16"}, CHECK},
    {"DecodeAttention", "1x8x2000x64", {"fp32", "fp16"}, CHECK},
    {"LSTM", "40x2x128", {"fp32"}, CHECK},
    {"Softmax", "300x1000", {"fp16"}, CHECK},
    {"LayerNormalization", "300x776", {"fp32"}, CHECK},
    {"Transpose", "300x500", {"fp16"}, CHECK},
    {"Gather", "300x520x70", {"fp16"}, CHECK},
    {"ScatterAdd", "60x130", {"fp32"}, CHECK},
    {"CumSum", "6x5000", {"fp32"}, CHECK},
    {"ColumnSum", "300x520", {"fp32"}, CHECK},
    {"NonMaxSuppression", "600x40", {"fp32"}, CHECK},
    {"RoiAlign", "24x20x30", {"fp32"}, CHECK},
    {"TopK", "4x9000x50", {"fp32"}, CHECK},
    {"TopK", "4x300x300", {"fp32"}, CHECK},
    {"Linear", "2048x4096x2048", {"fp32", "fp16"}, PEAK_RATE},
    {"Gather", "4096x4096x8192", {"fp32"}, PEAK_RATE},
};

typedef struct Tally {
  size_t rows, failures;
  double gflops; // the highest rate so far
} Tally;

static Failure run_case(const Arguments *arguments, bool is_cpu, const Case *item, Tally *tally) {
  OperatorTrial trial = {.arguments = arguments,
                         .size = item->size,
                         .is_causal = item->purpose == CHECK_CAUSAL,
                         .checks_every_element = item->purpose != PEAK_RATE && !is_cpu,
                         .is_brief = true,
                         .failures = arguments->json ? stderr : stdout};
  TRY(operator_named(item->op, &trial.kind));
  if (item->purpose == PEAK_RATE && tally->gflops < LEAST_GFLOPS_FOR_PEAK) return NULL;
  // The CPU cannot judge itself.
  if (is_cpu && !trial.kind->reference) return NULL;
  TRY(operator_trial_describe(&trial));
  for (size_t i = 0; i < COUNT_OF(item->precisions) && item->precisions[i]; i++, tally->rows++) {
    TRY(precision_named(item->precisions[i], &trial.precision));
    TrialResult result = operator_trial_run(&trial);
    tally->failures += !result.has_passed;
    tally->gflops = fmax(tally->gflops, result.gflops);
  }
  return NULL;
}

// Only a session knows which device the options resolve to.
static Failure find_device(const Arguments *arguments, Report *plan, tercel_session **session) {
  OperatorTrial trial = {.arguments = arguments, .size = "1x1"};
  TRY(operator_named("Transpose", &trial.kind));
  TRY(precision_named("fp32", &trial.precision));
  TRY(operator_trial_describe(&trial));
  return operator_trial_plan(&trial, plan, session);
}

static Failure check_device(const Arguments *arguments, const Json *plan) {
  const char *provider = json_text(plan, "provider");
  if (!arguments->json)
    print("tercel %s checks %s (%s), target %s, driver %s\n", tercel_version(), provider, json_text(plan, "device"),
          json_text(plan, "target"), json_text(plan, "driver"));
  operator_trial_print_heading(&(OperatorTrial){.arguments = arguments, .is_brief = true});
  Tally tally = {0};
  double start = system_seconds();
  for (const Case *item = CASES; item < CASES + COUNT_OF(CASES); item++)
    TRY(run_case(arguments, strcmp(provider, "cpu") == 0, item, &tally));
  if (!arguments->json)
    printf("%zu passed, %zu failed, in %.0f s\n", tally.rows - tally.failures, tally.failures,
           system_seconds() - start);
  return tally.failures ? text_of("%zu of the rows failed", tally.failures) : NULL;
}

// A fallback to a slower path belongs in the report.
static void print_warning(void *unused, tercel_log_level level, const char *message) {
  (void)unused;
  if (level >= TERCEL_LOG_WARNING) printf("warning: %s\n", message);
}

Failure command_devices_check(const Arguments *arguments) {
  if (!arguments->json && !arguments->verbose) tercel_set_logger(print_warning, NULL);
  Report plan = {0};
  tercel_session *session = NULL; // while it is open, the driver need not start the device anew for each row
  Failure failure = find_device(arguments, &plan, &session);
  if (!failure) failure = check_device(arguments, &plan.json);
  report_release(&plan);
  tercel_session_release(session);
  return failure;
}
