// Chooses a product's tiling: lists those that fit the card, and takes the one that a cost model expects to be fastest.
#include "kernels/gemm/conv_halo.h"
#include "kernels/gemm/mma_sync_quant.h"

enum { MAX_SPLIT = 8, MAX_STAGES = 16, PAIRED_K_TILES = 12, BARRIER_ROOM = 512 };

typedef struct Search {
  const GemmProblem *problem;
  const Target *target;
  TileCandidates candidates;
} Search;

int config_threads(const TileConfig *config) {
  return config->warps_m * config->warps_n *
         (config_uses_wgmma(config) ? WARPGROUP_THREADS : config->warps_k * WARP_SIZE);
}

int config_stage_bytes(const TileConfig *config) {
  if (config->wgmma_quant.weight_stages) return config->wgmma_quant.k_tiles_per_stage * config->tile_m * K_TILE_BYTES;
  return config->tile_m * K_TILE_BYTES +
         (config->mma_sync.quant_b_bytes ? config->mma_sync.quant_b_bytes : config->tile_n * K_TILE_BYTES);
}

int config_shared_bytes(const TileConfig *config) {
  int bytes = config->stages * config_stage_bytes(config);
  if (config->loop == LOOP_MMA_SYNC)
    return MAX(bytes, config->warps_k > 1 ? config->warps_k * config->tile_m * config->tile_n * 4 : 0);
  return bytes + BARRIER_ROOM + (config->split_k > 1 ? config->tile_m * config->tile_n * 4 : 0);
}

int64_t config_tile_count(const GemmProblem *problem, const TileConfig *config) {
  return dim_hint(problem->batch) * ceil_div(problem->typical_m, config->tile_m) *
         ceil_div(dim_hint(problem->n), config->tile_n);
}

// Pairs spare the cache where all units read it for long; wide tiles need that less. Neighbours among the tiles must
// then lie one above the other.
static bool is_worth_pairing(const GemmProblem *problem, const TileConfig *config) {
  int units = problem->gen->target->sm_count;
  if (!config_uses_wgmma(config) || config->split_k > 1 || units % 2) return false;
  if (config->tile_m < 2 * WGMMA_M || config->tile_n % (2 * PANEL_COLUMNS)) return false;
  return dim_hint(gemm_k_tiles(problem, config)) >= PAIRED_K_TILES * config->tile_n / (2 * PANEL_COLUMNS) &&
         config_tile_count(problem, config) > units / 2 &&
         dim_proves_multiple(dim_ceil_div(problem->m, dim_const(config->tile_m)), 2);
}

// Gives the tiling as many stages as 1 / resident of a unit's shared memory holds, and ranks it.
static void consider(Search *search, TileConfig config, int resident) {
  const GemmProblem *problem = search->problem;
  const Target *target = search->target;
  if (problem->b_is_n_major && config.tile_n / (config_uses_wgmma(&config) ? config.warps_n : 1) % PANEL_COLUMNS)
    return;
  Dim all_k_tiles = gemm_k_tiles(problem, &config), k_tiles = dim_ceil_div(all_k_tiles, dim_const(config.split_k));
  if (config.split_k > 1 && (dim_hint(k_tiles) * (config.split_k - 1) >= dim_hint(all_k_tiles) ||
                             config_tile_count(problem, &config) > target->sm_count))
    return;
  if (config.wgmma.is_persistent && config_tile_count(problem, &config) <= target->sm_count) return;
  int room = MIN(target->group_shared_bytes,
                 target->sm_shared_bytes / resident - (target->has_cp_async ? target->reserved_shared_bytes : 0));
  int64_t most = config_uses_wgmma(&config) ? MAX_STAGES : target->has_cp_async ? MAX_STAGES / 2 : 2;
  config.stages = (int)(config.wgmma.is_persistent ? most : MIN(most, dim_high(k_tiles)));
  int fewest = MIN(config.stages, config_uses_wgmma(&config) ? 3 : target->is_portable ? 1 : 2);
  while (config.stages >= fewest && config_shared_bytes(&config) > room) config.stages--;
  if (config.stages < fewest) return;

  TileCandidate candidate = {config, tiling_cost(problem, &config)};
  for (int i = 0; resident > 1 && i < search->candidates.count; i++) {
    const TileConfig *known = &search->candidates.items[i].config;
    if (search->candidates.items[i].nanoseconds == candidate.nanoseconds && known->stages == config.stages &&
        known->tile_m == config.tile_m)
      return;
  }
  candidates_add(problem, &search->candidates, config, candidate.nanoseconds);
  config.wgmma.multicasts_b = resident == 1 && is_worth_pairing(problem, &config);
  if (config.wgmma.multicasts_b) candidates_add(problem, &search->candidates, config, tiling_cost(problem, &config));
}

static void consider_splits(Search *search, TileConfig config) {
  for (config.split_k = 1; config.split_k <= MAX_SPLIT; config.split_k++) {
    int pairs = config.tile_m * config.tile_n / (config.warps_m * config.warps_n) / WARPGROUP_THREADS / 2;
    if (config_uses_wgmma(&config) && pairs % config.split_k) continue;
    if (config.split_k > 4 && config.split_k < MAX_SPLIT) continue; // such clusters pack badly
    for (int resident = 1; resident <= 2; resident++) consider(search, config, resident);
  }
}

static void consider_staged(Search *search) {
  // Rows, columns, down, across, slices.
  static const int shapes[][5] = {{128, 128, 2, 2, 1}, {128, 128, 2, 4, 1}, {128, 256, 2, 4, 1}, {128, 64, 2, 2, 1},
                                  {128, 64, 2, 2, 2},  {64, 128, 2, 2, 1},  {64, 128, 1, 4, 2},  {64, 64, 2, 2, 1},
                                  {64, 64, 2, 2, 2},   {64, 64, 1, 2, 4},   {128, 32, 4, 1, 1},  {128, 32, 2, 1, 4},
                                  {64, 32, 4, 1, 1},   {64, 32, 2, 1, 4},   {64, 32, 1, 1, 4},   {32, 64, 2, 2, 1},
                                  {32, 64, 1, 2, 4},   {32, 32, 2, 2, 1},   {32, 32, 1, 1, 4},   {16, 64, 1, 4, 1},
                                  {64, 16, 4, 1, 1},   {16, 32, 1, 2, 1}};
  for (int i = 0; i < COUNT_OF(shapes); i++) {
    TileConfig config = {LOOP_MMA_SYNC, shapes[i][0], shapes[i][1], shapes[i][2],
                         shapes[i][3],  shapes[i][4], .split_k = 1};
    int sums = config.tile_m * config.tile_n / (config.warps_m * config.warps_n * WARP_SIZE);
    if (search->problem->step->gemm.b.quant.interleave)
      config.mma_sync.quant_b_bytes = packed_k_tile_bytes(search->problem, config.tile_n);
    if (config_threads(&config) > search->target->max_threads) continue;
    if (sums <= 64 || (search->problem->uses_mma && search->target->has_cp_async)) consider_splits(search, config);
  }
}

static void consider_warpgroups(Search *search) {
  static const int widths[] = {16, 32, 48, 64, 96, 128, 192, 256};
  for (int i = 0; i < COUNT_OF(widths); i++) {
    int columns = widths[i];
    for (int down = 1; down <= 2; down++)
      consider_splits(search, (TileConfig){LOOP_WGMMA, down * WGMMA_M, columns, down, 1, .split_k = 1});
    if (columns >= 32 && columns % 32 == 0)
      consider_splits(search, (TileConfig){LOOP_WGMMA, WGMMA_M, columns, 1, 2, .split_k = 1});
    for (int blocks = 1; blocks <= 2 && blocks * columns <= 256 && columns >= 64; blocks++) {
      TileConfig config = {LOOP_WGMMA, 2 * blocks * WGMMA_M, columns, 2, 1, .split_k = 1, .wgmma.is_persistent = true};
      consider(search, config, 1);
      config = (TileConfig){LOOP_WGMMA,
                            blocks * WGMMA_M,
                            columns,
                            1,
                            1,
                            .split_k = 1,
                            .wgmma.is_persistent = true,
                            .wgmma.is_ping_pong = true};
      consider(search, config, 1);
    }
  }
}

TileConfig tiling_choose(const GemmProblem *problem) {
  if (gemm_quant_bits(problem) && tma_can_load_operands(problem)) return packed_tiling_choose(problem);
  Search search = {.problem = problem, .target = problem->gen->target};
  consider_staged(&search);
  if (tma_can_load_operands(problem)) consider_warpgroups(&search);
  patch_add_tilings(problem, &search.candidates);
  return gemm_choose(problem, &search.candidates);
}

TileConfig gemm_choose(const GemmProblem *problem, const TileCandidates *candidates) {
  CHECK(candidates->count > 0);
  return candidates->items[gen_chosen_rank(problem->gen, candidates->count)].config;
}

void candidates_add(const GemmProblem *problem, TileCandidates *candidates, TileConfig config, double nanoseconds) {
  TileCandidate candidate = {config, nanoseconds};
  LIST_PUSH(problem->gen->arena, candidates, candidate);
  for (int i = candidates->count - 1; i > 0 && candidates->items[i - 1].nanoseconds > nanoseconds; i--) {
    candidates->items[i] = candidates->items[i - 1];
    candidates->items[i - 1] = candidate;
  }
}

const char *tile_config_key(Arena *arena, const TileConfig *c) {
  return arena_printf(arena, "%d %dx%d w%dx%dx%d s%d k%d p%d%d%d q%d,%d c%d h%d", (int)c->loop, c->tile_m, c->tile_n,
                      c->warps_m, c->warps_n, c->warps_k, c->stages, c->split_k, c->wgmma.is_persistent,
                      c->wgmma.is_ping_pong, c->wgmma.multicasts_b, c->wgmma_quant.k_tiles_per_stage,
                      c->wgmma_quant.weight_stages, c->coopmat.workgroup_warps, c->conv_halo.k_steps);
}
