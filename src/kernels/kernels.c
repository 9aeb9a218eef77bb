// Generates the kernel and launch of each step of a plan. Launches whose code is equal share one kernel.
#include <string.h>

#include "kernels/registry.h"

typedef struct KernelSetBuilder {
  Plan *plan;
  KernelSet *set;
  Table by_fingerprint;
  int step;
} KernelSetBuilder;

// `earlier` is the generator's last run for this step, or is cleared.
static Gen run_step(const KernelSetBuilder *builder, Arena *scratch, const Step *step, const Gen *earlier) {
  Plan *plan = builder->plan;
  Gen gen = {.arena = scratch, .plan = plan, .target = &plan->target, .step = step, .set = builder->set};
  gen.launch.step = builder->step;
  gen.is_reduction_launch = earlier->has_split_reduction;
  gen.next_alternative = earlier->next_alternative;
  gen.alternatives_left = earlier->alternatives_left;
  registry_generate(&gen);
  return gen;
}

static Launch finish_launch(KernelSetBuilder *builder, Arena *scratch, Gen gen) {
  Plan *plan = builder->plan;
  KernelSet *set = builder->set;
  KirKernel *kernel = gen_finish(&gen);

  Digest fingerprint = kir_digest(scratch, kernel);
  const int *known = table_get(&builder->by_fingerprint, &fingerprint, sizeof fingerprint);
  gen.launch.kernel = known ? *known : set->kernels.count;
  if (!known) {
    kir_verify(kernel, &plan->target);
    LIST_PUSH(plan->arena, &set->kernels, kir_copy(plan->arena, kernel));
    int *number = arena_copy(plan->arena, &gen.launch.kernel, sizeof *number);
    table_put(plan->arena, &builder->by_fingerprint, &fingerprint, sizeof fingerprint, number);
  }
  return gen.launch;
}

static void generate_step(Arena *scratch, void *context) {
  KernelSetBuilder *builder = context;
  const Step *step = builder->plan->steps.items[builder->step];
  if (builder->set->launches.count % STEPS_PER_REPORT == 0)
    progress_report(builder->plan->progress, "generating", builder->step, builder->plan->steps.count);
  Gen gen = run_step(builder, scratch, step, &(Gen){0});
  Arena *arena = builder->plan->arena;
  Launch launch = finish_launch(builder, scratch, gen);
  for (Launch *last = &launch; gen.alternatives_left;) {
    gen = run_step(builder, scratch, step, &gen);
    Launch other = finish_launch(builder, scratch, gen), *kept = arena_copy(arena, &other, sizeof other);
    last->alternative = kept;
    last = kept;
  }
  LIST_PUSH(arena, &builder->set->launches, launch);
  // Where workgroups cannot see each other's writes, a split reduction is the second half of the kernel, launched
  // apart.
  if (!gen.has_split_reduction) return;
  launch = finish_launch(builder, scratch, run_step(builder, scratch, step, &gen));
  LIST_PUSH(arena, &builder->set->launches, launch);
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
  KernelSetBuilder builder = {.plan = plan, .set = NEW(plan->arena, KernelSet, 1)};
  SizeBlock block = plan->kernel_options.size_block;
  builder.set->shares_sizes = block == SIZE_BLOCK_AUTO ? plan->sizes_change_each_run : block == SIZE_BLOCK_ON;
  for (; builder.step < plan->steps.count; builder.step += 1 + plan->steps.items[builder.step]->bundled_steps)
    with_scratch_arena(generate_step, &builder);
  return builder.set;
}

TileRanking kernels_rank_tiles(Plan *plan, int step) {
  // The ranking points to the Gen, so that must outlive this call. The kernel is thrown away.
  Gen *gen = NEW(plan->arena, Gen, 1);
  *gen = (Gen){.arena = plan->arena,
               .plan = plan,
               .target = &plan->target,
               .step = plan->steps.items[step],
               .set = NEW(plan->arena, KernelSet, 1),
               .launch.step = step};
  registry_generate(gen);
  return gen->ranking;
}
