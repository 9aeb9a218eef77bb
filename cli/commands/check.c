// tercel run --check: compares a run with the CPU's in fp32, and bisects to the first node whose results differ.
// It searches over prefixes of the model. Showing every node's output at once would undo the fusion and the narrow
// storage that are under test.
#include "commands/check.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "compare.h"

#define LARGEST_FLOAT16 65504.0

typedef struct Side {
  tercel_session *session;
  tercel_context *context;
} Side;

// The first `nodes` nodes, run on both sides.
typedef struct PrefixRun {
  int nodes;
  Side reference;
  Report model;
  double worst_l2;
  char *mismatch; // NULL if the sides agree
} PrefixRun;

typedef struct Check {
  const Workload *workload;
  Tolerance tolerance;
  PrefixRun passing, failing; // the longest passing and the shortest failing prefix so far
} Check;

static void side_release(Side *side) {
  tercel_context_release(side->context);
  tercel_session_release(side->session);
}

static void trial_release(PrefixRun *trial) {
  side_release(&trial->reference);
  report_release(&trial->model);
  free(trial->mismatch);
}

static Failure run_side(const Workload *workload, tercel_options *options, int nodes, Side *side) {
  char count[16];
  snprintf(count, sizeof count, "%d", nodes);
  TRY(checked(tercel_options_set(options, "nodes", count)));
  TRY(checked(tercel_session_open(workload->arguments->operands.items[0], options, &side->session)));
  TRY(checked(tercel_context_create(side->session, NULL, &side->context)));
  TRY(feed_bind(&workload->feed, side->context));
  return checked(tercel_context_run(side->context));
}

static const Json *outputs_of(const PrefixRun *trial) { return json_get(&trial->model.json, "outputs"); }

static char *origin_text(const Json *output) {
  if (!*json_text(output, "node")) return text_of("input '%s'", json_text(output, "name"));
  return text_of("node '%s' (%s)", json_text(output, "node"), json_text(output, "op"));
}

static Failure judge(const Check *check, const tercel_context *tested, PrefixRun *trial) {
  TRY(about("on the CPU",
            run_side(check->workload, check->workload->arguments->reference, trial->nodes, &trial->reference)));
  TRY(report_of_context(trial->reference.context, "model", &trial->model));
  const Json *outputs = outputs_of(trial);
  for (size_t i = 0; i < outputs->count && !trial->mismatch; i++) {
    const tercel_value *expected = tercel_context_output(trial->reference.context, i);
    Failure difference = compare_values(tercel_context_output(tested, i), expected, check->tolerance, &trial->worst_l2);
    if (!difference) continue;
    trial->mismatch = origin_text(&outputs->items[i]);
    append(&trial->mismatch, " departs from the CPU in '%s': %s", json_text(&outputs->items[i], "name"), difference);
    free(difference);
  }
  return NULL;
}

static Failure record(Check *check, const tercel_context *tested, int nodes) {
  PrefixRun trial = {.nodes = nodes};
  Failure failure = judge(check, tested, &trial);
  PrefixRun *place = trial.mismatch ? &check->failing : &check->passing;
  trial_release(place);
  *place = trial;
  return failure;
}

// The prefix doubles until it mismatches, so that an early mismatch is found even if later nodes mask it.
static Failure narrow_down(Check *check) {
  check->failing.nodes = (int)json_number(&check->failing.model.json, "nodes");
  while (check->failing.nodes - check->passing.nodes > 1) {
    int start = check->passing.nodes, half = (check->failing.nodes - start) / 2;
    int nodes = start + (start < half ? start + 1 : half);
    Side tested = {0};
    Failure failure = run_side(check->workload, check->workload->arguments->options, nodes, &tested);
    if (!failure) failure = record(check, tested.context, nodes);
    side_release(&tested);
    TRY(failure);
  }
  return NULL;
}

static double largest_finite(const tercel_value *value) {
  double largest = 0;
  if (tercel_value_kind(value) != TERCEL_TENSOR || tercel_value_type(value) != TERCEL_FLOAT32) return 0;
  for (size_t i = 0, count = element_count(value); i < count; i++)
    if (isfinite(element_get(value, i))) largest = fmax(largest, fabs(element_get(value, i)));
  return largest;
}

static bool has_output(const PrefixRun *trial, const char *name) {
  JSON_EACH (output, outputs_of(trial)) {
    if (strcmp(json_text(output, "name"), name) == 0) return true;
  }
  return false;
}

// A value stays in float32 while it is an output, so an overflow shows only once its last user is in the prefix.
static Failure find_overflow(const Check *check) {
  const Json *outputs = outputs_of(&check->passing);
  for (size_t i = 0; i < outputs->count; i++) {
    const char *name = json_text(&outputs->items[i], "name");
    double largest = largest_finite(tercel_context_output(check->passing.reference.context, i));
    if (largest <= LARGEST_FLOAT16 || has_output(&check->failing, name)) continue;
    Failure failure = origin_text(&outputs->items[i]);
    append(&failure, " overflows: '%s' reaches %g, and fp16 ends at %g; bf16 has the range of fp32\nthen %s", name,
           largest, LARGEST_FLOAT16, check->failing.mismatch);
    return failure;
  }
  return NULL;
}

static Failure run_check(Check *check, const char *precision) {
  TRY(record(check, check->workload->context, INT_MAX));
  if (!check->failing.mismatch) {
    printf("agrees with the CPU in fp32: relative L2 error %.3g\n", check->passing.worst_l2);
    return NULL;
  }
  TRY(narrow_down(check));
  if (strcmp(precision, "fp16") == 0) TRY(find_overflow(check));
  return text_of("%s", check->failing.mismatch);
}

double error_bound(const char *precision) {
  return strcmp(precision, "fp32") == 0 ? 1e-4 : strcmp(precision, "bf16") == 0 ? 8e-2 : 1e-2;
}

Failure check_against_cpu(Workload *workload) {
  TRY(report_of_context(workload->context, "plan", &workload->plan));
  const char *precision = json_text(&workload->plan.json, "precision");
  Check check = {.workload = workload, .tolerance = {.l2 = workload->arguments->relative_l2}};
  if (check.tolerance.l2 < 0) check.tolerance.l2 = error_bound(precision);
  Failure failure = run_check(&check, precision);
  trial_release(&check.passing);
  trial_release(&check.failing);
  return failure;
}
