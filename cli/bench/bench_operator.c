// tercel bench --op: times one operator over sizes, types and providers, and checks each result.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "bench/operator.h"
#include "bench/timing.h"
#include "commands/check.h"
#include "commands/commands.h"
#include "output.h"
#include "system.h"

enum { MAX_ELEMENTS = 1 << 28, FEWEST_RUNS = 5, MOST_RUNS = 20000, FEWEST_SAMPLES = 64, MOST_SAMPLES = 4096 };
static const double WARMUP_SECONDS = 0.05, TIMED_SECONDS = 0.3, REFERENCE_TERMS = 2e7;

typedef struct Precision {
  const char *name;
  tercel_type type;
} Precision;

static const Precision PRECISIONS[] = {
    {"fp32", TERCEL_FLOAT32}, {"tf32", TERCEL_FLOAT32}, {"fp16", TERCEL_FLOAT16}, {"bf16", TERCEL_BFLOAT16}};

// One line of the table.
typedef struct Row {
  const Arguments *arguments;
  const BenchOperator *kind;
  const char *size, *provider; // `provider` is NULL unless --providers gave it
  const Precision *precision;
  Problem problem;
  tercel_session *session;
  tercel_context *context;
  Feed feed;
  tercel_value *result;
  Report profile;
  double microseconds, error;
} Row;

static Failure describe(Row *row) {
  const BenchOperator *kind = row->kind;
  Problem *problem = &row->problem;
  *problem = (Problem){.has_bias = !row->arguments->no_bias, .is_causal = row->arguments->causal};
  int count = 0;
  char *end = NULL;
  bool is_sound = true;
  do {
    long long size = strtoll(end ? end + 1 : row->size, &end, 10);
    is_sound &= size > 0 && size <= MAX_ELEMENTS;
    problem->sizes[count++] = size;
  } while (*end == 'x' && count < kind->most_sizes);
  if (!is_sound || *end || count < kind->least_sizes)
    return text_of("%s takes --size %s, such as %s, not '%s'", kind->name, kind->form, kind->example, row->size);
  kind->describe(problem);
  double largest = shape_elements(problem->result);
  for (int i = 0; i < MAX_OPERANDS; i++) largest = fmax(largest, shape_elements(problem->operands[i].shape));
  return largest > MAX_ELEMENTS ? text_of("--size %s needs a tensor of more than 2^28 elements", row->size) : NULL;
}

static Failure make_operand(BenchOperand *operand, tercel_type type, uint64_t *seed) {
  Shape shape = operand->shape;
  TRY(checked(
      tercel_value_create(NULL, operand->limit ? TERCEL_INT64 : type, shape.rank, shape.sizes, &operand->value)));
  for (size_t i = 0, count = element_count(operand->value); i < count; i++) {
    double fraction = random_fraction(seed);
    element_set(operand->value, i,
                operand->limit ? floor(fraction * (double)operand->limit) : (2 * fraction - 1) * operand->scale);
  }
  return NULL;
}

static Failure open_on_device(Row *row) {
  tercel_options *options = row->arguments->options;
  if (row->provider) TRY(checked(tercel_options_set(options, "provider", row->provider)));
  TRY(checked(tercel_options_set(options, "precision", row->precision->name)));
  TRY(checked(tercel_options_set(options, "outputs", "device")));
  size_t size = 0;
  uint8_t *model = NULL;
  Failure failure = problem_model(&row->problem, row->precision->type, &model, &size);
  if (!failure) failure = checked(tercel_session_open_memory(model, size, options, &row->session));
  free(model);
  TRY(failure);
  TRY(checked(tercel_context_create(row->session, options, &row->context)));
  for (const BenchOperand *operand = row->problem.operands; operand < row->problem.operands + MAX_OPERANDS; operand++) {
    if (!operand->name || operand->is_constant) continue;
    tercel_value *value = NULL;
    TRY(checked(tercel_value_create(row->session, tercel_value_type(operand->value), operand->shape.rank,
                                    operand->shape.sizes, &value)));
    feed_add(&row->feed, operand->name, value);
    TRY(checked(tercel_value_copy(value, operand->value)));
  }
  return feed_bind(&row->feed, row->context);
}

// Makes `runs` runs, or if that is negative as many as fill the seconds.
static Failure time_runs(Row *row, double runs, double seconds) {
  size_t most = runs < 0 ? MOST_RUNS : (size_t)runs;
  Distribution times = {allocate(most + 1, sizeof(double)), 0};
  Failure failure = NULL;
  double now = system_seconds(), deadline = now + seconds;
  while (!failure && times.count < most && (runs >= 0 || times.count < FEWEST_RUNS || now < deadline)) {
    double start = now;
    failure = checked(tercel_context_run(row->context));
    now = system_seconds();
    times.sorted[times.count++] = (now - start) * 1e6;
  }
  distribution_sort(times);
  if (times.count) row->microseconds = percentile(times, 0.5);
  free(times.sorted);
  return failure;
}

// Over every element of a small result, and otherwise over the last one and a random sample.
static Failure measure_error(Row *row) {
  const Problem *problem = &row->problem;
  TRY(checked(
      tercel_value_create(NULL, row->precision->type, problem->result.rank, problem->result.sizes, &row->result)));
  TRY(checked(tercel_value_copy(row->result, tercel_context_output(row->context, 0))));
  size_t count = element_count(row->result);
  size_t samples = (size_t)fmin(MOST_SAMPLES, fmax(FEWEST_SAMPLES, REFERENCE_TERMS / problem->terms));
  double difference = 0, norm = 0;
  uint64_t seed = 1;
  for (size_t i = 0; i < samples && i < count; i++) {
    size_t index = count <= samples || !i ? count - 1 - i : (size_t)(random_fraction(&seed) * (double)count);
    double expected = row->kind->reference(problem, (int64_t)index);
    difference += pow(element_get(row->result, index) - expected, 2);
    norm += expected * expected;
  }
  row->error = sqrt(difference / fmax(norm, 1e-300));
  return NULL;
}

static Failure measure(Row *row) {
  uint64_t seed = 1;
  for (int i = 0; i < MAX_OPERANDS && row->problem.operands[i].name; i++)
    TRY(make_operand(&row->problem.operands[i], row->precision->type, &seed));
  TRY(open_on_device(row));
  TRY(time_runs(row, row->arguments->warmup, WARMUP_SECONDS));
  TRY(time_runs(row, row->arguments->runs, TIMED_SECONDS));
  TRY(measure_error(row));
  return report_of_context(row->context, "profile", &row->profile);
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

static double moved_bytes(const Row *row) {
  const Problem *problem = &row->problem;
  double elements = problem->read_elements;
  for (int i = 0; problem->read_elements == 0 && i < MAX_OPERANDS && problem->operands[i].name; i++)
    elements += shape_elements(problem->operands[i].shape);
  return (elements + shape_elements(problem->result)) * element_type(row->precision->type).bits / 8;
}

static void print_row(const Row *row, bool has_passed) {
  const Json *profile = &row->profile.json;
  const char *provider = json_text(profile, "provider"), *kernel = slowest_kernel(profile);
  double nanoseconds = fmax(row->microseconds * 1e3, 1), kernels = json_number(profile, "kernel_count");
  double gflops = row->problem.flops / nanoseconds, bandwidth = moved_bytes(row) / nanoseconds;
  if (!row->arguments->json) {
    print("%-22s %-5s %-11s %11.1f %10.*f %8.1f %8.1e %s  %s", row->size, row->precision->name, provider,
          row->microseconds, gflops > 0, gflops, bandwidth, row->error, has_passed ? "PASSED" : "FAILED", kernel);
    if (kernels > 1) printf(" and %.0f more", kernels - 1);
    putchar('\n');
    return;
  }
  printf("{\"op\": \"%s\", \"size\": ", row->kind->name);
  json_print_text(row->size);
  printf(", \"type\": \"%s\", \"provider\": \"%s\", \"kernel\": \"%s\", \"kernels\": %.0f, \"p50_us\": %.3f, "
         "\"gflop_per_second\": %.3f, \"gb_per_second\": %.3f, \"relative_l2\": %.3e, \"passed\": %s}\n",
         row->precision->name, provider, kernel, kernels, row->microseconds, gflops, bandwidth, fmin(row->error, 1e300),
         has_passed ? "true" : "false");
}

// A row that cannot run says why, and the rest go on.
static bool run_row(Row row) {
  Failure failure = measure(&row);
  double bound = row.arguments->relative_l2 >= 0 ? row.arguments->relative_l2 : error_bound(row.precision->name);
  bool has_passed = !failure && row.error <= bound;
  if (failure) {
    char *text = text_of("%-22s %-5s %-11s FAILED  %s", row.size, row.precision->name, row.provider ? row.provider : "",
                         failure);
    print_lines(stderr, text);
    free(text);
  } else {
    print_row(&row, has_passed);
  }
  (void)fflush(stdout);
  free(failure);
  report_release(&row.profile);
  tercel_value_release(row.result);
  tercel_context_release(row.context);
  feed_release(&row.feed);
  tercel_session_release(row.session);
  for (int i = 0; i < MAX_OPERANDS; i++) tercel_value_release(row.problem.operands[i].value);
  return has_passed;
}

static Failure find_precision(const char *name, const Precision **found) {
  for (*found = PRECISIONS; *found < PRECISIONS + COUNT_OF(PRECISIONS); ++*found)
    if (strcmp(name, (*found)->name) == 0) return NULL;
  return text_of("--types takes fp32, tf32, fp16 or bf16, not '%s'", name);
}

static Words or_else(Words words, const char **only) { return words.count ? words : (Words){only, 1}; }

// Without `failures` it only reads the command line, so that a mistake shows before the first row.
static Failure for_each_row(Row row, size_t *failures) {
  const Arguments *arguments = row.arguments;
  Words sizes = or_else(arguments->sizes, (const char *[]){row.kind->example});
  Words types = or_else(arguments->types, (const char *[]){arguments->precision});
  Words providers = or_else(arguments->providers, (const char *[]){NULL});
  for (size_t i = 0; i < sizes.count * types.count * providers.count; i++) {
    row.size = sizes.items[i / providers.count / types.count];
    row.provider = providers.items[i % providers.count];
    TRY(find_precision(types.items[i / providers.count % types.count], &row.precision));
    TRY(describe(&row));
    if (failures) *failures += !run_row(row);
  }
  return NULL;
}

Failure command_bench_operator(const Arguments *arguments) {
  Row row = {.arguments = arguments};
  TRY(operator_named(arguments->op, &row.kind));
  TRY(for_each_row(row, NULL));
  if (!arguments->json)
    printf("%-22s %-5s %-11s %11s %10s %8s %8s %s  %s\n", row.kind->name, "type", "provider", "median us", "GFLOP/s",
           "GB/s", "error", "check ", "slowest kernel");
  size_t failures = 0;
  TRY(for_each_row(row, &failures));
  return failures ? text_of("%zu of the rows failed", failures) : NULL;
}
