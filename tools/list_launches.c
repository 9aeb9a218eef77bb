// Prints a line for each launch of each model: the model's number, the kernel, its threads, and the most accesses to
// the device's memory that one of them makes. Usage: list-launches TARGET PRECISION MODEL...
#include <stdio.h>

#include "imagined.h"
#include "kir/reach.h"

static int model_number;

static int64_t most_turns(const KirInstruction *loop, const KirInterval *values) {
  int64_t distance = values[loop->operands[1]].high - values[loop->operands[0]].low;
  return ceil_div(MAX(distance, 0), MAX(values[loop->operands[2]].low, 1));
}

// Of the block that starts at *at, which is left at its end. Of two branches, the longer counts.
static double count_accesses(const KirKernel *kernel, const KirInterval *values, int *at) {
  double count = 0, other_branch = 0;
  for (; *at < kernel->code.count && kernel->code.items[*at].op != KIR_END; ++*at) {
    const KirInstruction *i = &kernel->code.items[*at];
    count += (kir_is_access(i->op) && i->attributes.access.buffer != KIR_SHARED) || i->op == KIR_COPY_ASYNC;
    if (i->op == KIR_ELSE) other_branch = count, count = 0;
    if (!kir_opens_block(i->op)) continue;
    ++*at;
    count += count_accesses(kernel, values, at) * (double)(i->op == KIR_FOR ? most_turns(i, values) : 1);
  }
  return MAX(count, other_branch);
}

static void list_launches(Plan *plan, const KernelSet *set) {
  for (const Launch *launch = set->launches.items; launch < set->launches.items + set->launches.count; launch++) {
    const KirKernel *kernel = set->kernels.items[launch->kernel];
    int64_t *params = NEW(plan->arena, int64_t, launch->params.count), threads = kernel->threads;
    for (int i = 0; i < launch->params.count; i++) params[i] = dim_hint(launch->params.items[i]);
    KirInterval last[3];
    for (int axis = 0; axis < 3; axis++) {
      last[axis].low = last[axis].high = dim_hint(launch->grid[axis]) - 1;
      threads *= dim_hint(launch->grid[axis]);
    }
    const KirInterval first[3] = {{0, 0}, {0, 0}, {0, 0}}, *ends[] = {first, last};
    double accesses = 0;
    for (int end = 0; end < COUNT_OF(ends); end++) {
      double count = count_accesses(kernel, kir_intervals(plan->arena, kernel, params, ends[end]), &(int){0});
      accesses = MAX(accesses, count);
    }
    printf("%d %s %lld %.0f\n", model_number, kernel->name, (long long)threads, accesses);
  }
}

int main(int count, char **words) {
  if (count < 4) {
    fputs("usage: list-launches TARGET PRECISION MODEL...\n", stderr);
    return 2;
  }
  for (; 3 + model_number < count; model_number++)
    if (!imagine(words[3 + model_number], NULL, words[1], words[2], list_launches)) return 1;
  return 0;
}
