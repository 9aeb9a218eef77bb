// Picks a generator for each step, and shares equal kernels.
#include <string.h>

#include "base/os/os.h"
#include "kernels/core/gen.h"

typedef struct Generation {
  Plan *plan;
  KernelSet *set;
  Table by_fingerprint;
  int step;
} Generation;

static void run_generator(Gen *gen) {
  const Step *step = gen->step;
  switch (step->kind) {
  case STEP_MAP: (step->body.row_axes ? generate_rows : generate_map)(gen); break;
  case STEP_SCATTER: (step->body.stores.items[0].combine ? generate_combining_scatter : generate_map)(gen); break;
  case STEP_MATMUL:
  case STEP_CONV: generate_product(gen); break;
  case STEP_ATTENTION: generate_attention(gen); break;
  case STEP_SCAN: generate_scan(gen); break;
  case STEP_SORT: generate_sort(gen); break;
  }
}

static Gen run_step(const Generation *generation, Arena *scratch, const Step *step, bool is_reduction_launch) {
  Plan *plan = generation->plan;
  Gen gen = {.arena = scratch, .plan = plan, .target = &plan->target, .step = step, .set = generation->set};
  gen.launch.step = generation->step;
  gen.is_reduction_launch = is_reduction_launch;
  run_generator(&gen);
  return gen;
}

static void add_launch(Generation *generation, Arena *scratch, Gen gen) {
  Plan *plan = generation->plan;
  KernelSet *set = generation->set;
  gen_report_clock(&gen);
  KirKernel *kernel = kir_finish(gen.k);

  Digest fingerprint = kir_digest(scratch, kernel);
  const int *known = table_get(&generation->by_fingerprint, &fingerprint, sizeof fingerprint);
  gen.launch.kernel = known ? *known : set->kernels.count;
  if (!known) {
    kir_verify(kernel, &plan->target);
    LIST_PUSH(plan->arena, &set->kernels, kir_copy(plan->arena, kernel));
    int *number = arena_copy(plan->arena, &gen.launch.kernel, sizeof *number);
    table_put(plan->arena, &generation->by_fingerprint, &fingerprint, sizeof fingerprint, number);
  }
  LIST_PUSH(plan->arena, &set->launches, gen.launch);
}

static void generate_step(Arena *scratch, void *context) {
  Generation *generation = context;
  const Step *step = generation->plan->steps.items[generation->step];
  if (generation->set->launches.count % STEPS_PER_REPORT == 0)
    progress_report(generation->plan->progress, "generating", generation->step, generation->plan->steps.count);
  Gen gen = run_step(generation, scratch, step, false);
  if (step->prologue && !gen.shared_buffer) {
    add_launch(generation, scratch, run_step(generation, scratch, step->prologue, false));
    gen = run_step(generation, scratch, step, false); // its launch now has another number
  }
  add_launch(generation, scratch, gen);
  if (gen.has_split_reduction) add_launch(generation, scratch, run_step(generation, scratch, step, true));
}

static void require_32_bit_indices(const Plan *plan) {
  for (int i = 0; i < plan->buffers.count; i++) {
    Dim count = plan->buffers.items[i]->count;
    if (!dim_decide_le(count, dim_const(INT32_MAX - (1 << 20))))
      fail(ERROR_UNSUPPORTED, "a tensor has %lld elements; on a GPU it must have fewer than 2^31",
           (long long)dim_hint(count));
  }
}

KernelSet *kernels_generate(Plan *plan) {
  require_32_bit_indices(plan);
  Generation generation = {.plan = plan, .set = NEW(plan->arena, KernelSet, 1)};
  const char *setting = os_environment("TERCEL_SIZE_BLOCK");
  generation.set->shares_sizes = setting ? !strcmp(setting, "on") : plan->sizes_change_each_run;
  for (; generation.step < plan->steps.count; generation.step += 1 + plan->steps.items[generation.step]->bundled_steps)
    with_scratch_arena(generate_step, &generation);
  return generation.set;
}
