// One operator at one size on one device: runs it, times it, checks its result and prints that as a row of a table.
#ifndef TERCEL_CLI_BENCH_OPERATOR_TRIAL_H
#define TERCEL_CLI_BENCH_OPERATOR_TRIAL_H

#include "arguments.h"
#include "bench/operator.h"
#include "report.h"

typedef struct Precision {
  const char *name;
  tercel_type type;
} Precision;

typedef struct OperatorTrial {
  const Arguments *arguments;
  const BenchOperator *kind;
  const char *size, *provider; // a NULL `provider` leaves the option as it is
  const Precision *precision;
  bool is_causal;
  bool checks_every_element; // against the CPU provider, where the operator has a reference in float64 too
  bool is_brief;             // runs as little as it can, and so names every kernel instead of the slowest
  FILE *failures;            // takes the row of a trial that cannot run
  Problem problem;           // from operator_trial_describe
} OperatorTrial;

typedef struct TrialResult {
  bool has_passed;
  double gflops;
} TrialResult;

Failure precision_named(const char *name, const Precision **found);
Failure operator_trial_describe(OperatorTrial *trial);
void operator_trial_print_heading(const OperatorTrial *trial);
TrialResult operator_trial_run(const OperatorTrial *trial);
// Compiles it, and prints nothing. The caller releases `*session`, after a failure too.
Failure operator_trial_plan(const OperatorTrial *trial, Report *plan, tercel_session **session);

#endif
