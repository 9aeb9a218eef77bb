// The tile configurations of coopmat_khr.c, and its two generators.
#include "kernels/cost/gemm.h"
#include "kernels/gemm/mainloop/coopmat.h"

enum { MAX_SPLIT = 8, MAX_ITERATION_LOADS = 12, MAX_THREAD_ACCUMULATORS = 128, MAX_K_TILES = 4 };
enum { DRIVER_SHARED_BYTES = 8 << 10 }; // what the driver keeps for matrices of workgroup scope

extern const GemmGenerator GEMM_COOPMAT_KHR, GEMM_COOPMAT_NV2_STAGED;

static bool config_fits(const GemmProblem *problem, const TileConfig *t) {
  const Target *target = problem->gen->target;
  CoopmatShape shape = target_coopmat(target, problem->type);
  int threads = coopmat_khr_threads(problem, t), row_step = threads / K_TILE_VECTORS;
  int64_t k_tiles = dim_hint(gemm_k_tiles(problem, t)),
          k_tiles_per_split = round_up(ceil_div(k_tiles, t->split_k), t->stages);
  int loads = t->stages * (t->tile_m + t->tile_n) / row_step, narrowness = MAX(WARP_SIZE / target->subgroup_size, 1);
  int room = target->group_shared_bytes - (t->coopmat.workgroup_warps ? DRIVER_SHARED_BYTES : 0);
  if (threads > target->max_threads || coopmat_khr_shared_bytes(t) > room) return false;
  if (t->coopmat.workgroup_warps && problem->b_is_n_major && t->tile_n > PANEL_COLUMNS) return false;
  if (t->tile_m % row_step || t->tile_n % row_step || MAX(t->tile_m, t->tile_n) > MAX_THREAD_ROWS * row_step)
    return false;
  if (t->tile_m / t->warps_m % shape.m || t->tile_n / t->warps_n % shape.n) return false;
  if (t->warps_m * t->warps_n > 12 && target->subgroup_size >= WARP_SIZE)
    return false; // so many suit only narrow subgroups
  if (problem->b_is_n_major && (t->tile_n % PANEL_COLUMNS || PANEL_COLUMNS % row_step)) return false;
  if (t->tile_m * t->tile_n * t->warps_k > MAX_THREAD_ACCUMULATORS * threads) return false;
  if (target->is_software && (t->tile_m / t->warps_m * (t->tile_n / t->warps_n) > 512 || loads > 24)) return false;
  if (t->stages > 1 && (loads > MAX_ITERATION_LOADS * narrowness || t->stages > ceil_div(k_tiles, t->split_k)))
    return false;
  return t->split_k == 1 || k_tiles_per_split * (t->split_k - 1) < k_tiles;
}

// Adds each split-K factor with its best number of stages.
static void consider_splits(const GemmProblem *problem, TileCandidates *candidates, TileConfig t) {
  int most = config_tile_count(problem, &t) <= problem->gen->target->sm_count ? MAX_SPLIT : 1;
  for (t.split_k = 1; t.split_k <= most; t.split_k += t.split_k < 4 ? 1 : 2) {
    TileCandidate best = {0};
    for (t.stages = 1; t.stages <= MAX_K_TILES; t.stages++) {
      if (!config_fits(problem, &t)) continue;
      TileCandidate candidate = {t, coopmat_khr_cost(problem, &t)};
      if (!best.config.stages || candidate.nanoseconds < best.nanoseconds) best = candidate;
    }
    if (best.config.stages) candidates_add(problem, candidates, best.config);
  }
}

static void enumerate_subgroup_scope(const GemmProblem *problem, TileCandidates *candidates) {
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
  for (int i = 0; i < COUNT_OF(SHAPES); i++) {
    const int *shape = SHAPES[i];
    consider_splits(problem, candidates,
                    (TileConfig){&GEMM_COOPMAT_KHR, shape[0], shape[1], shape[2], shape[3], shape[4], .split_k = 1});
  }
}

static void enumerate_workgroup_scope(const GemmProblem *problem, TileCandidates *candidates) {
  // tile_m, tile_n, subgroups.
  static const int SHAPES[][3] = {{128, 64, 8}, {128, 64, 4}, {64, 128, 8}, {64, 64, 8},
                                  {64, 64, 4},  {64, 32, 4},  {32, 64, 4},  {32, 32, 4}};
  // Quantised weights are left to the driver's decoding, where that has offered to take them.
  if (candidates->count && gemm_quant_bits(problem)) return;
  for (int i = 0; i < COUNT_OF(SHAPES); i++) {
    TileConfig config = {&GEMM_COOPMAT_NV2_STAGED, SHAPES[i][0], SHAPES[i][1], 1, 1, 1, .split_k = 1};
    config.coopmat.workgroup_warps = SHAPES[i][2];
    if (has_workgroup_scope(problem, SHAPES[i][2])) consider_splits(problem, candidates, config);
  }
}

static bool accepts_workgroup_scope(const GemmProblem *problem) {
  return problem->type == DT_F16 && problem->gen->target->forces_workgroup_coopmat;
}

static bool accepts_subgroup_scope(const GemmProblem *problem) {
  return gemm_uses_coopmat(problem) && !accepts_workgroup_scope(problem);
}

const GemmGenerator GEMM_COOPMAT_KHR = {.name = "khr",
                                        .accepts = accepts_subgroup_scope,
                                        .enumerate = enumerate_subgroup_scope,
                                        .cost = coopmat_khr_cost,
                                        .generate = coopmat_khr_generate};
const GemmGenerator GEMM_COOPMAT_NV2_STAGED = {.name = "nv2",
                                               .accepts = accepts_workgroup_scope,
                                               .enumerate = enumerate_workgroup_scope,
                                               .cost = coopmat_khr_cost,
                                               .generate = coopmat_khr_generate};
