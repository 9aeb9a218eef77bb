// The GEMV for every GPU. As in Marlin and ggml's mmvq, the weights go straight from global memory into registers. A
// workgroup owns 16 columns, and each warp keeps up to four steps in flight in a software pipeline of registers.
#include "kernels/gemm/mainloop/gemv_tile.h"

enum {
  MAX_STAGES = 4,
  BUSY_WARPS = 12,  // the warps that keep one SM busy
  SM_THREADS = 768, // should fit on an SM, so that the next kernel can load its weights beside this one
  PREFETCH_BYTES = 1 << 15,
};

// One stage of the software pipeline: the first variable that receives each part of a step.
typedef struct GemvStage {
  Var parts[GEMV_MAX_PARTS];
} GemvStage;

static void load_stage(const Gemv *g, const GemvStage *stages, Val iteration, int stage) {
  GemvPart parts[GEMV_MAX_PARTS];
  Val mask = gemv_locate_step(g, g->tile.column, iteration, stage, parts);
  bool is_streamed = !g->quant && g->iterations > 1;
  for (int i = 0; i < g->part_count; i++) {
    Val words = (is_streamed ? k_load_streaming : k_load)(g->k, parts[i].address, parts[i].bytes, mask);
    for (int word = 0; word < parts[i].bytes / 4; word++) k_set(g->k, stages[stage].parts[i] + word, words + word);
  }
}

static void multiply_stage(const Gemv *g, const GemvStage *stages, Val iteration, int stage) {
  GemvStep step;
  for (int i = 0; i < g->part_count; i++)
    for (int word = 0; word < gemv_part_bytes(g, i) / 4; word++)
      step.words[i][word] = k_get(g->k, stages[stage].parts[i] + word);
  gemv_multiply(g, &step, iteration, stage);
}

// Prefetches into L2 what follows the first iteration, so that memory stays busy while the previous kernel ends.
static void prefetch_weights(const Gemv *g) {
  KirBuilder *k = g->k;
  int cache_line_k = g->vector_k * CACHE_LINE_BYTES / VECTOR_BYTES;
  int64_t lines = MIN((g->problem->k.constant - gemv_iteration_k(g)) / cache_line_k,
                      PREFETCH_BYTES / CACHE_LINE_BYTES / GEMV_WARP_COLUMNS);
  if (lines <= 0 || !g->gen->target->has_dependent_launch) return;
  Val line = k_for(k, k_thread(k), k_int(k, lines * GEMV_WARP_COLUMNS), k_int(k, gemv_threads(g)));
  Val k_index = k_plus(k, k_times(k, k_modulo(k, line, lines), cache_line_k), gemv_iteration_k(g));
  k_prefetch(k, gemv_weights_at(g, k_add(k, g->tile.column, k_over(k, line, lines)), k_index), 0);
  k_end(k);
}

static void run_main_loop(const Gemv *g, const GemvStage *stages) {
  KirBuilder *k = g->k;
  if (g->iterations > 1) {
    Val iteration = k_for(k, k_int(k, 0), k_int(k, g->iterations - 1), k_int(k, 1));
    for (int stage = 0; stage < g->stage_count; stage++) {
      multiply_stage(g, stages, iteration, stage);
      load_stage(g, stages, k_plus(k, iteration, 1), stage);
    }
    k_end(k);
  }
  for (int stage = 0; stage < g->stage_count; stage++) multiply_stage(g, stages, k_int(k, g->iterations - 1), stage);
}

static bool accepts(const GemmProblem *problem) {
  if (problem->step->prologue) return true; // M is 1
  int limit = gemv_row_limit(problem);
  // The tiled kernels are right for any number of rows.
  return limit && !gemm_streams_weights(problem) && dim_prefer_le(problem->m, dim_const(limit)) &&
         dim_decide_le(problem->m, dim_const(limit));
}

static void divide_k(Gemv *g, int64_t workgroups) {
  g->warps_k = 1;
  while (gemv_threads(g) < gen_limit_threads(g->gen, GEMV_MAX_WARPS * WARP_SIZE) && g->steps > g->warps_k &&
         (g->warps_k < GEMV_QUAD || workgroups * g->warps_k < (int64_t)BUSY_WARPS * g->gen->target->sm_count))
    g->warps_k *= 2;
  int64_t steps_per_warp = ceil_div(g->steps, g->warps_k);
  g->iterations = ceil_div(steps_per_warp, g->quant ? MAX_STAGES / 2 : MAX_STAGES);
  g->stage_count = (int)round_up(ceil_div(steps_per_warp, g->iterations), g->iterations > 1 ? 2 : 1);
}

static void generate(const GemmProblem *problem) {
  Gemv g = gemv_create(problem);
  Dim extents[] = {problem->batch, dim_ceil_div(problem->n, dim_const(GEMV_WARP_COLUMNS))};
  Dim workgroups = dim_mul(extents[0], extents[1]);
  divide_k(&g, dim_hint(workgroups));
  gemv_begin(&g, "", workgroups);
  KirBuilder *k = g.k;
  bool holds_little = g.rows <= (g.uses_mma ? FRAGMENT_COLUMNS : 1);
  kir_kernel(k)->groups_per_sm = SM_THREADS / WARP_SIZE / MAX(g.warps_k, 2) / (holds_little ? 1 : 2);
  int partials_byte = k_shared(k, gemv_partials_bytes(&g), VECTOR_BYTES);
  Val at[2] = {k_int(k, 0), k_group(k, 0)};
  if (!dim_is(extents[0], 1)) gen_unflatten(g.gen, at[1], 2, extents, at);
  g.tile = gemm_tile_at(problem, at[0], k_int(k, 0), k_times(k, at[1], GEMV_WARP_COLUMNS));
  gemv_clear(&g);

  GemvStage stages[MAX_STAGES];
  for (int stage = 0; stage < g.stage_count; stage++) {
    for (int i = 0; i < g.part_count; i++) stages[stage].parts[i] = k_variables(k, KIR_I32, gemv_part_bytes(&g, i) / 4);
    load_stage(&g, stages, k_int(k, 0), stage);
  }
  prefetch_weights(&g);
  Epilogue epilogue = epilogue_create(problem, 1);
  gemv_preload(&g, &epilogue, PRELOAD_WEIGHTS);
  struct RowReducer *prologue = problem->step->prologue ? prologue_prepare(g.gen) : NULL;
  gen_await_inputs(g.gen);
  gemv_preload(&g, &epilogue, PRELOAD_ALL);
  gen_issue_loads(g.gen);
  if (prologue) prologue_run(prologue);
  run_main_loop(&g, stages);
  gemv_finish(&g, &epilogue, k_int(k, partials_byte));
}

const GemmGenerator GEMV = {.name = "gemv", .accepts = accepts, .generate = generate};
