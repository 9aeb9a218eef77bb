// One operator at one size on one device: runs it, times it, checks its result and prints that as a row of a table.
#include "bench/operator_trial.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "bench/timing.h"
#include "commands/check.h"
#include "compare.h"
#include "output.h"
#include "system.h"

enum { MAX_ELEMENTS = 1 << 28, FEWEST_RUNS = 5, MOST_RUNS = 20000, FEWEST_SAMPLES = 64, MOST_SAMPLES = 4096 };
static const double WARMUP_SECONDS = 0.05, TIMED_SECONDS = 0.3, BRIEF_SECONDS = 0.01, REFERENCE_TERMS = 2e7;

static const Precision PRECISIONS[] = {{"fp32", TERCEL_FLOAT32},
                                       {"tf32", TERCEL_FLOAT32},
                                       {"fp16", TERCEL_FLOAT16},
                                       {"bf16", TERCEL_BFLOAT16},
                                       {"fp16acc", TERCEL_FLOAT16}};

// The model, opened on one provider.
typedef struct Runner {
  tercel_session *session;
  tercel_context *context;
  Feed feed;
} Runner;

typedef struct Row {
  OperatorTrial trial;
  Runner tested, reference;
  tercel_value *result;
  Report profile;
  double microseconds, error;
} Row;

Failure precision_named(const char *name, const Precision **found) {
  for (*found = PRECISIONS; *found < PRECISIONS + COUNT_OF(PRECISIONS); ++*found)
    if (strcmp(name, (*found)->name) == 0) return NULL;
  return text_of("--types takes fp32, tf32, fp16, bf16 or fp16acc, not '%s'", name);
}

Failure operator_trial_describe(OperatorTrial *trial) {
  const BenchOperator *kind = trial->kind;
  Problem *problem = &trial->problem;
  *problem = (Problem){.has_bias = !trial->arguments->no_bias, .is_causal = trial->is_causal};
  int count = 0;
  char *end = NULL;
  bool is_sound = true;
  do {
    long long size = strtoll(end ? end + 1 : trial->size, &end, 10);
    is_sound &= size > 0 && size <= MAX_ELEMENTS;
    problem->sizes[count++] = size;
  } while (*end == 'x' && count < kind->most_sizes);
  if (!is_sound || *end || count < kind->least_sizes)
    return text_of("%s takes --size %s, such as %s, not '%s'", kind->name, kind->form, kind->example, trial->size);
  kind->describe(problem);
  double largest = shape_elements(problem->result);
  for (int i = 0; i < MAX_OPERANDS; i++) largest = fmax(largest, shape_elements(problem->operands[i].shape));
  return largest > MAX_ELEMENTS ? text_of("--size %s needs a tensor of more than 2^28 elements", trial->size) : NULL;
}

static Failure make_operand(BenchOperand *operand, tercel_type type, uint64_t *seed) {
  Shape shape = operand->shape;
  TRY(checked(
      tercel_value_create(NULL, operand->integer ? operand->integer : type, shape.rank, shape.sizes, &operand->value)));
  for (size_t i = 0, count = element_count(operand->value); i < count; i++) {
    double fraction = random_fraction(seed), choices = (double)(operand->most - operand->least + 1);
    element_set(operand->value, i,
                operand->integer ? (double)operand->least + floor(fraction * choices)
                                 : operand->centre + (2 * fraction - 1) * operand->scale);
  }
  return NULL;
}

static Failure open_runner(const OperatorTrial *trial, const tercel_options *options, Runner *runner) {
  size_t size = 0;
  uint8_t *model = NULL;
  Failure failure = problem_model(&trial->problem, trial->precision->type, &model, &size);
  if (!failure) failure = checked(tercel_session_open_memory(model, size, options, &runner->session));
  free(model);
  TRY(failure);
  TRY(checked(tercel_context_create(runner->session, options, &runner->context)));
  for (int i = 0; i < MAX_OPERANDS; i++) {
    const BenchOperand *operand = &trial->problem.operands[i];
    if (!operand->name || operand->is_constant) continue;
    tercel_value *value = NULL;
    TRY(checked(tercel_value_create(runner->session, tercel_value_type(operand->value), operand->shape.rank,
                                    operand->shape.sizes, &value)));
    feed_add(&runner->feed, operand->name, value);
    runner->feed.entries[runner->feed.count - 1].output = operand->output;
    TRY(checked(tercel_value_copy(value, operand->value)));
  }
  return feed_bind(&runner->feed, runner->context);
}

static void runner_release(Runner *runner) {
  tercel_context_release(runner->context);
  feed_release(&runner->feed);
  tercel_session_release(runner->session);
}

static Failure open_on_device(Row *row) {
  uint64_t seed = 1;
  tercel_type type = row->trial.problem.takes_only_float32 ? TERCEL_FLOAT32 : row->trial.precision->type;
  for (int i = 0; i < MAX_OPERANDS && row->trial.problem.operands[i].name; i++)
    TRY(make_operand(&row->trial.problem.operands[i], type, &seed));
  tercel_options *options = row->trial.arguments->options;
  if (row->trial.provider) TRY(checked(tercel_options_set(options, "provider", row->trial.provider)));
  TRY(checked(tercel_options_set(options, "precision", row->trial.precision->name)));
  TRY(checked(tercel_options_set(options, "outputs", "device")));
  return open_runner(&row->trial, options, &row->tested);
}

// Makes `runs` runs, or if that is negative as many as fill the seconds.
static Failure time_runs(Row *row, double runs, double seconds) {
  size_t most = runs < 0 ? MOST_RUNS : (size_t)runs, fewest = row->trial.is_brief ? 1 : FEWEST_RUNS;
  Distribution times = {allocate(most + 1, sizeof(double)), 0};
  Failure failure = NULL;
  double now = system_seconds(), deadline = now + (row->trial.is_brief ? BRIEF_SECONDS : seconds);
  while (!failure && times.count < most && (runs >= 0 || times.count < fewest || now < deadline)) {
    double start = now;
    failure = checked(tercel_context_run(row->tested.context));
    now = system_seconds();
    times.sorted[times.count++] = (now - start) * 1e6;
  }
  distribution_sort(times);
  if (times.count) row->microseconds = percentile(times, 0.5);
  free(times.sorted);
  return failure;
}

// Over every element of a small result, and otherwise over the last one and a random sample.
static void compare_with_float64(Row *row) {
  const Problem *problem = &row->trial.problem;
  size_t count = element_count(row->result);
  size_t samples = (size_t)fmin(MOST_SAMPLES, fmax(FEWEST_SAMPLES, REFERENCE_TERMS / problem->terms));
  double difference = 0, norm = 0;
  uint64_t seed = 1;
  for (size_t i = 0; i < samples && i < count; i++) {
    size_t index = count <= samples || !i ? count - 1 - i : (size_t)(random_fraction(&seed) * (double)count);
    double expected = row->trial.kind->reference(problem, (int64_t)index);
    difference += pow(element_get(row->result, index) - expected, 2);
    norm += expected * expected;
  }
  row->error = sqrt(difference / fmax(norm, 1e-300));
}

static Failure measure_error(Row *row) {
  const tercel_value *output = tercel_context_output(row->tested.context, 0);
  Shape shape = value_shape(output);
  TRY(checked(tercel_value_create(NULL, tercel_value_type(output), shape.rank, shape.sizes, &row->result)));
  TRY(checked(tercel_value_copy(row->result, output)));
  if (row->trial.kind->reference && !row->trial.checks_every_element) return compare_with_float64(row), NULL;
  TRY(open_runner(&row->trial, row->trial.arguments->reference, &row->reference));
  TRY(checked(tercel_context_run(row->reference.context)));
  const tercel_value *expected = tercel_context_output(row->reference.context, 0);
  return compare_values(row->result, expected, (Tolerance){.l2 = INFINITY}, &row->error);
}

static Failure measure(Row *row) {
  TRY(open_on_device(row));
  TRY(time_runs(row, row->trial.arguments->warmup, WARMUP_SECONDS));
  TRY(time_runs(row, row->trial.arguments->runs, TIMED_SECONDS));
  TRY(measure_error(row));
  return report_of_context(row->tested.context, row->trial.is_brief ? "plan" : "profile", &row->profile);
}

static const char *slowest_kernel(const Json *profile) {
  const Json *slowest = NULL;
  JSON_EACH (segment, json_get(profile, "segments")) {
    JSON_EACH (kernel, json_get(segment, "kernels")) {
      if (!slowest || json_number(kernel, "microseconds") > json_number(slowest, "microseconds")) slowest = kernel;
    }
  }
  return slowest ? json_text(slowest, "name") : "none";
}

static char *every_kernel(const Json *plan) {
  char *names = text_of("%s", "");
  JSON_EACH (segment, json_get(plan, "segments")) {
    JSON_EACH (kernel, json_get(segment, "kernels")) {
      if (!strstr(names, json_text(kernel, "name")))
        append(&names, "%s%s", *names ? " " : "", json_text(kernel, "name"));
    }
  }
  return names;
}

static double moved_bytes(const Row *row) {
  const Problem *problem = &row->trial.problem;
  double bytes = problem->read_elements * element_type(row->trial.precision->type).bits / 8;
  for (int i = 0; problem->read_elements == 0 && i < MAX_OPERANDS && problem->operands[i].name; i++)
    bytes += (double)tercel_value_bytes(problem->operands[i].value);
  return bytes + (double)tercel_value_bytes(row->result);
}

static double nanoseconds_of(const Row *row) { return fmax(row->microseconds * 1e3, 1); }
static double gflops_of(const Row *row) { return row->trial.problem.flops / nanoseconds_of(row); }

#define ROW_START "%-18s %-22s %-5s %-11s "

void operator_trial_print_heading(const OperatorTrial *trial) {
  if (trial->arguments->json) return;
  printf(ROW_START "%11s %10s %8s %8s %s  %s\n", "operator", "size", "type", "provider", "median us", "GFLOP/s", "GB/s",
         "error", "check ", trial->is_brief ? "kernels" : "slowest kernel");
}

static void print_row(const Row *row, const char *kernel, bool has_passed) {
  const Json *profile = &row->profile.json;
  const char *provider = json_text(profile, "provider");
  double kernels = json_number(profile, "kernel_count");
  double gflops = gflops_of(row), bandwidth = moved_bytes(row) / nanoseconds_of(row);
  if (!row->trial.arguments->json) {
    print(ROW_START "%11.1f %10.*f %8.1f %8.1e %s  %s", row->trial.kind->name, row->trial.size,
          row->trial.precision->name, provider, row->microseconds, gflops > 0, gflops, bandwidth, row->error,
          has_passed ? "PASSED" : "FAILED", kernel);
    if (kernels > 1 && !row->trial.is_brief) printf(" and %.0f more", kernels - 1);
    putchar('\n');
    return;
  }
  printf("{\"op\": \"%s\", \"size\": ", row->trial.kind->name);
  json_print_text(row->trial.size);
  printf(", \"type\": \"%s\", \"provider\": \"%s\", \"kernel\": \"%s\", \"kernels\": %.0f, \"p50_us\": %.3f, "
         "\"gflop_per_second\": %.3f, \"gb_per_second\": %.3f, \"relative_l2\": %.3e, \"passed\": %s}\n",
         row->trial.precision->name, provider, kernel, kernels, row->microseconds, gflops, bandwidth,
         fmin(row->error, 1e300), has_passed ? "true" : "false");
}

static void row_release(Row *row) {
  report_release(&row->profile);
  tercel_value_release(row->result);
  runner_release(&row->tested);
  runner_release(&row->reference);
  for (int i = 0; i < MAX_OPERANDS; i++) tercel_value_release(row->trial.problem.operands[i].value);
}

TrialResult operator_trial_run(const OperatorTrial *trial) {
  Row row = {.trial = *trial};
  Failure failure = measure(&row);
  double bound =
      trial->arguments->relative_l2 >= 0 ? trial->arguments->relative_l2 : error_bound(trial->precision->name);
  bool has_passed = !failure && row.error <= bound;
  if (failure) {
    char *text = text_of(ROW_START "FAILED  %s", trial->kind->name, trial->size, trial->precision->name,
                         trial->provider ? trial->provider : "", failure);
    print_lines(trial->failures, text);
    free(text);
  } else {
    char *kernels =
        trial->is_brief ? every_kernel(&row.profile.json) : text_of("%s", slowest_kernel(&row.profile.json));
    print_row(&row, kernels, has_passed);
    free(kernels);
  }
  (void)fflush(stdout);
  free(failure);
  row_release(&row);
  return (TrialResult){has_passed, has_passed ? gflops_of(&row) : 0};
}

Failure operator_trial_plan(const OperatorTrial *trial, Report *plan, tercel_session **session) {
  Row row = {.trial = *trial};
  Failure failure = open_on_device(&row);
  if (!failure) failure = report_of_context(row.tested.context, "plan", plan);
  *session = row.tested.session;
  row.tested.session = NULL;
  row_release(&row);
  return failure;
}
