// tercel bench --op: times one operator over sizes, types and providers, and checks each result.
#include "bench/operator_trial.h"
#include "commands/commands.h"

static Words or_else(Words words, const char **only) { return words.count ? words : (Words){only, 1}; }

// Without `failures` it only reads the command line, so that a mistake shows before the first row.
static Failure for_each_row(OperatorTrial row, size_t *failures) {
  const Arguments *arguments = row.arguments;
  Words sizes = or_else(arguments->sizes, (const char *[]){row.kind->example});
  Words types = or_else(arguments->types, (const char *[]){arguments->precision});
  Words providers = or_else(arguments->providers, (const char *[]){NULL});
  for (size_t i = 0; i < sizes.count * types.count * providers.count; i++) {
    row.size = sizes.items[i / providers.count / types.count];
    row.provider = providers.items[i % providers.count];
    TRY(precision_named(types.items[i / providers.count % types.count], &row.precision));
    TRY(operator_trial_describe(&row));
    if (failures) *failures += !operator_trial_run(&row).has_passed;
  }
  return NULL;
}

Failure command_bench_operator(const Arguments *arguments) {
  OperatorTrial row = {.arguments = arguments, .is_causal = arguments->causal, .failures = stderr};
  TRY(operator_named(arguments->op, &row.kind));
  TRY(for_each_row(row, NULL));
  operator_trial_print_heading(&row);
  size_t failures = 0;
  TRY(for_each_row(row, &failures));
  return failures ? text_of("%zu of the rows failed", failures) : NULL;
}
