// The tile configurations of coopmat_khr.c, and its two generators.
#include "kernels/cost/gemm.h"
#include "kernels/gemm/mainloop/coopmat.h"

enum { MAX_SPLIT = 8, MAX_ITERATION_LOADS = 12, MAX_THREAD_ACCUMULATORS = 128, MAX_K_TILES = 4 };
enum { MAX_HALO_FILTERS = 192 };

extern const GemmGenerator GEMM_COOPMAT_KHR, GEMM_COOPMAT_KHR_FP32, CONV_COOPMAT_HALO;

static bool config_fits(const GemmProblem *problem, const TileConfig *t) {
  const Target *target = problem->gen->target;
  CoopmatShape shape = target_coopmat(target, padded_tile_of(problem, t).type);
  int threads = coopmat_khr_threads(problem, t), row_step = threads / K_TILE_VECTORS;
  // More threads would each have too few registers for the parts.
  if (config_splits_float32(t) && (t->stages % t->warps_k || t->warps_m * t->warps_n * t->warps_k > 8)) return false;
  if (gemm_needs_fragments(problem) && accumulators_longest_run(problem, t) < 4) return false;
  int64_t k_tiles = dim_hint(gemm_k_tiles(problem, t)),
          k_tiles_per_split = round_up(ceil_div(k_tiles, t->split_k), t->stages);
  int loads = t->stages * (t->tile_m + t->tile_n) / row_step, narrowness = MAX(WARP_SIZE / target->subgroup_size, 1);
  if (threads > target->max_threads || coopmat_khr_shared_bytes(problem, t) > target->group_shared_bytes) return false;
  if (t->tile_m % row_step || t->tile_n % row_step || MAX(t->tile_m, t->tile_n) > MAX_THREAD_ROWS * row_step)
    return false;
  if (t->tile_m / t->warps_m % shape.m || t->tile_n / t->warps_n % shape.n) return false;
  if (t->warps_m * t->warps_n > 12 && target->subgroup_size >= WARP_SIZE)
    return false; // so many suit only narrow subgroups
  if (problem->b_is_n_major && (t->tile_n % PANEL_COLUMNS || PANEL_COLUMNS % row_step)) return false;
  int accumulators = MAX_THREAD_ACCUMULATORS / (target->repeats_coopmat_operands || config_splits_float32(t) ? 2 : 1);
  if (padded_tile_of(problem, t).parts == 3) { // which take more registers, as matrices and on their way
    accumulators /= 2;
    if (loads > MAX_ITERATION_LOADS * 2 / 3 * narrowness || t->warps_m * t->warps_n * t->warps_k > 4) return false;
  }
  if (t->tile_m * t->tile_n * t->warps_k > accumulators * threads) return false;
  if (target->is_software && (t->tile_m / t->warps_m * (t->tile_n / t->warps_n) > 512 || loads > 24)) return false;
  if (t->stages > 1 && (loads > MAX_ITERATION_LOADS * narrowness || t->stages > ceil_div(k_tiles, t->split_k)))
    return false;
  return t->split_k == 1 || k_tiles_per_split * (t->split_k - 1) < k_tiles;
}

static void consider_splits(const GemmProblem *problem, TileCandidates *candidates, TileConfig t) {
  int most = config_tile_count(problem, &t) <= problem->gen->target->sm_count ? MAX_SPLIT : 1;
  for (t.split_k = 1; t.split_k <= most; t.split_k += t.split_k < 4 ? 1 : 2)
    for (t.stages = 1; t.stages <= MAX_K_TILES; t.stages++)
      if (config_fits(problem, &t)) candidates_add(problem, candidates, t);
}

static void enumerate(const GemmProblem *problem, TileCandidates *candidates) {
  // tile_m, tile_n, warps_m, warps_n, warps_k. Multiples of 48 let more problems fill the card in one wave.
  static const int SHAPES[][5] = {
      {192, 128, 4, 2, 1}, {144, 192, 3, 4, 1}, {128, 128, 2, 4, 1}, {128, 128, 2, 2, 1}, {128, 64, 4, 2, 1},
      {128, 64, 2, 2, 1},  {96, 192, 3, 4, 1},  {96, 128, 2, 2, 1},  {96, 96, 2, 2, 1},   {96, 64, 2, 4, 1},
      {96, 64, 2, 2, 1},   {64, 128, 2, 4, 1},  {64, 128, 2, 2, 1},  {64, 96, 4, 2, 1},   {64, 64, 4, 4, 1},
      {64, 64, 2, 4, 1},   {64, 64, 2, 2, 2},   {64, 64, 2, 2, 1},   {64, 32, 2, 2, 1},   {64, 32, 2, 1, 4},
      {64, 32, 2, 1, 2},   {48, 128, 1, 4, 1},  {48, 96, 3, 2, 2},   {48, 64, 1, 2, 2},   {48, 32, 1, 1, 4},
      {32, 128, 1, 4, 2},  {32, 96, 2, 2, 2},   {32, 64, 1, 2, 4},   {32, 64, 1, 2, 2},   {32, 64, 1, 2, 1},
      {32, 48, 2, 1, 2},   {32, 48, 1, 1, 4},   {32, 32, 2, 2, 2},   {32, 32, 2, 2, 1},   {32, 32, 2, 1, 4},
      {32, 32, 1, 1, 4},   {32, 16, 1, 1, 4},   {16, 64, 1, 2, 1},   {16, 32, 1, 1, 4},   {16, 16, 1, 1, 4}};
  if (candidates->count && problem->gen->target->forces_workgroup_coopmat) return;
  // These have only been timed on NVIDIA's cards.
  static const int FURTHER_SHAPES[][5] = {{128, 96, 2, 2, 1}, {128, 48, 4, 1, 1}, {128, 32, 4, 1, 1},
                                          {96, 160, 2, 2, 1}, {80, 128, 1, 4, 1}, {64, 192, 2, 2, 1},
                                          {64, 128, 1, 4, 1}, {64, 96, 2, 2, 1},  {64, 48, 4, 1, 1},
                                          {48, 64, 1, 4, 1},  {64, 64, 1, 2, 2}};
  const GemmGenerator *generator = problem->may_split ? &GEMM_COOPMAT_KHR_FP32 : &GEMM_COOPMAT_KHR;
  int further = problem->may_split || coopmat_khr_uses_fragments(problem) ? COUNT_OF(FURTHER_SHAPES) : 0;
  for (int i = 0; i < COUNT_OF(SHAPES) + further; i++) {
    const int *s = i < COUNT_OF(SHAPES) ? SHAPES[i] : FURTHER_SHAPES[i - COUNT_OF(SHAPES)];
    consider_splits(problem, candidates, (TileConfig){generator, s[0], s[1], s[2], s[3], s[4], .split_k = 1});
  }
}

static bool accepts_fp32(const GemmProblem *problem) {
  return problem->may_split && (gemm_has_split_weights(problem) || problem->gen->target->bf16_coopmat.m);
}

// Its matrices are a fragment high and a step deep. With many filters, the wider tiles of the implicit GEMM win.
static bool accepts_halo(const GemmProblem *problem) {
  CoopmatShape shape = target_coopmat(problem->gen->target, problem->type);
  return dtype_is_half(problem->type) && shape.m == FRAGMENT_ROWS && shape.k * 2 == HALO_STEP_BYTES &&
         !gemm_quant_bits(problem) && dim_hint(problem->n) <= MAX_HALO_FILTERS && halo_suits(problem) &&
         !gemm_needs_fragments(problem);
}

static bool halo_fits(const GemmProblem *problem, const TileConfig *t) {
  enum { MAX_LOADS = 16, MAX_REGISTERS = 176 }; // of a thread: vectors in flight, and those with its accumulators
  const Target *target = problem->gen->target;
  Halo halo = halo_of(problem, t);
  int threads = coopmat_khr_threads(problem, t);
  int loads = (halo.height * halo.width + halo.taps * t->tile_n) * halo.vectors / threads;
  int strip_bytes = t->warps_m * FRAGMENT_ROWS * (t->tile_n + 8) * 4; // the least that the epilogue takes
  if (threads > target->max_threads || MAX(halo.stage_bytes, strip_bytes) > target->group_shared_bytes) return false;
  if (ceil_div(problem->step->gemm.image.channels.constant, 2 * (int64_t)problem->vector_length) % t->conv_halo.k_steps)
    return false;
  return loads <= MAX_LOADS && t->tile_m * t->tile_n / threads + 4 * loads <= MAX_REGISTERS;
}

static void enumerate_halo(const GemmProblem *problem, TileCandidates *candidates) {
  enum { MAX_COLUMNS = 64, MAX_STEPS = 4 };
  static const int SHAPES[][2] = {{64, 4}, {128, 4}, {128, 8}, {256, 4}, {256, 8}, {512, 8}}; // tile_m, warps_m
  for (int i = 0; i < COUNT_OF(SHAPES); i++) {
    TileConfig t = {&CONV_COOPMAT_HALO, SHAPES[i][0], 16, SHAPES[i][1], 1, 1, .stages = 1, .split_k = 1};
    for (; t.tile_n <= MIN(round_up(dim_hint(problem->n), 16), MAX_COLUMNS); t.tile_n += 16)
      for (t.conv_halo.k_steps = 1; t.conv_halo.k_steps <= MAX_STEPS; t.conv_halo.k_steps *= 2)
        if (halo_fits(problem, &t)) candidates_add(problem, candidates, t);
  }
}

const GemmGenerator GEMM_COOPMAT_KHR = {.name = "khr",
                                        .accepts = gemm_uses_coopmat,
                                        .enumerate = enumerate,
                                        .cost = coopmat_khr_cost,
                                        .generate = coopmat_khr_generate};
const GemmGenerator GEMM_COOPMAT_KHR_FP32 = {.name = "khr_fp32",
                                             .splits_float32 = true,
                                             .accepts = accepts_fp32,
                                             .enumerate = enumerate,
                                             .cost = coopmat_khr_cost,
                                             .generate = coopmat_khr_generate};
const GemmGenerator CONV_COOPMAT_HALO = {.name = "khr_halo",
                                         .accepts = accepts_halo,
                                         .enumerate = enumerate_halo,
                                         .cost = coopmat_halo_cost,
                                         .generate = coopmat_halo_generate};
