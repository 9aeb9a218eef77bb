// Tile configurations: their resource use, the pipeline depths and split-K factors that fit, and the choice among them.
#include "kernels/core/element.h"
#include "kernels/cost/choice.h"
#include "kernels/gemm/gemm.h"
#include "kernels/primitives/mbarrier.h"

enum { MAX_CLUSTER = 8, MAX_PARTIAL_SUMS = 1 << 15, MAX_STAGES = 16, MULTICAST_K_TILES = 12, BARRIER_ROOM = 512 };
enum { KEPT_B_STAGES = 4 };

int config_threads(const TileConfig *config) {
  return config->warps_m * config->warps_n *
         (config_uses_wgmma(config) ? WARPGROUP_THREADS : config->warps_k * WARP_SIZE);
}

int config_stage_bytes(const TileConfig *config) {
  if (config->wgmma.has_scales)
    return (int)round_up(config_first_scale_byte(config) + (config->tile_m + config->tile_n) * VECTOR_BYTES, 1024);
  if (config->wgmma_quant.weight_stages) return config->wgmma_quant.k_tiles_per_stage * config->tile_m * K_TILE_BYTES;
  if (config->wgmma_halo.width) return (int)round_up(config_patch_pixels(config), 8) * K_TILE_BYTES;
  if (config->wgmma.splits_b) return (config->tile_m + 2 * config->tile_n) * K_TILE_BYTES;
  return config->tile_m * K_TILE_BYTES +
         (config->mma_sync.quant_b_bytes ? config->mma_sync.quant_b_bytes : config->tile_n * K_TILE_BYTES);
}

// A patch is loaded with its first k-tile, when the stages before that one may still be in use.
int config_stage_slots(const TileConfig *config) {
  return (int)ceil_div(config->stages - 1, MAX(config->wgmma_halo.patch_k_tiles, 1)) + 1;
}

int config_unit_bytes(const TileConfig *config) {
  return config_splits_float32(config) ? config_stage_slots(config) * config_patch_pixels(config) * 4 : 0;
}

int config_shared_bytes(const TileConfig *config) {
  int bytes = config_stage_slots(config) * config_stage_bytes(config) +
              config->wgmma_halo.weight_tiles * config->tile_n * K_TILE_BYTES;
  if (!config_uses_wgmma(config))
    return MAX(bytes, config->warps_k > 1 ? config->warps_k * config->tile_m * config->tile_n * 4 : 0);
  return bytes + config_unit_bytes(config) + BARRIER_ROOM +
         (config->split_k > 1 ? config->tile_m * config->tile_n * 4 : 0);
}

int64_t config_tile_count(const GemmProblem *problem, const TileConfig *config) {
  if (problem->assumed_tiles) return problem->assumed_tiles;
  int64_t along_m = ceil_div(problem->typical_m, config->tile_m);
  if (config->wgmma_halo.width)
    along_m = ceil_div(dim_hint(gemm_tiles_m(problem, config)) * problem->typical_m, typical_size(problem->m));
  return dim_hint(problem->batch) * along_m * ceil_div(dim_hint(problem->n), config->tile_n);
}

// Multicast relieves L2 where every SM reads it for a long time; wide tiles need that less. The two CTAs of a cluster
// must be neighbours along M, so the count of tiles along M must be even.
static bool is_worth_multicast(const GemmProblem *problem, const TileConfig *config) {
  int sms = problem->gen->target->sm_count;
  if (!config_uses_wgmma(config) || config->generator->multiplies_by_warps || config->split_k > 1 || sms % 2)
    return false;
  // Each half must be whole panels, or whole blocks of permuted columns.
  int block = problem->b_is_n_major ? PANEL_COLUMNS : config_splits_float32(config) ? 16 : 4 * MAX_VECTOR_WIDTH;
  if (config->tile_m < 2 * WGMMA_M || config->tile_n < PANEL_COLUMNS || config->tile_n % (2 * block)) return false;
  return dim_hint(gemm_k_tiles(problem, config)) >= MULTICAST_K_TILES * MAX(config->tile_n / (2 * PANEL_COLUMNS), 1) &&
         config_tile_count(problem, config) > sms / 2 &&
         dim_proves_multiple(dim_ceil_div(problem->m, dim_const(config->tile_m)), 2);
}

// A stage must always get the same k-tile, so the stages become a multiple of the k-tiles. Enough of them must remain.
static bool can_keep_b(const GemmProblem *problem, const TileConfig *config) {
  const Matrix *b = &problem->step->gemm.b;
  Dim k_tiles = gemm_k_tiles(problem, config);
  if (!config->wgmma.is_persistent || dim_has_index(b->offset) || b->index.indices || !dim_is_const(k_tiles))
    return false;
  return dim_high(problem->n) <= config->tile_n && config->stages - config->stages % k_tiles.constant >= KEPT_B_STAGES;
}

// Whether each thread can finish runs of four adjacent columns, whichever way B is loaded.
static bool holds_four_columns(const TileConfig *config) {
  int runs = config->tile_m * config->tile_n / (config->warps_m * config->warps_n) / WARPGROUP_THREADS / 4;
  return config->tile_n / config->warps_n % (4 * MAX_VECTOR_WIDTH) == 0 &&
         (!config_uses_wgmma(config) || runs % config->split_k == 0);
}

void candidates_add_pipelined(const GemmProblem *problem, TileCandidates *candidates, TileConfig config,
                              int occupancy) {
  const Target *target = problem->gen->target;
  if (problem->b_is_n_major && config.tile_n / (config_uses_wgmma(&config) ? config.warps_n : 1) % PANEL_COLUMNS)
    return;
  if (gemm_columns_per_point(problem->step) > 2 && !holds_four_columns(&config)) return;
  Dim all_k_tiles = gemm_k_tiles(problem, &config), k_tiles = dim_ceil_div(all_k_tiles, dim_const(config.split_k));
  if (config.split_k > 1 && (dim_hint(k_tiles) * (config.split_k - 1) >= dim_hint(all_k_tiles) ||
                             config_tile_count(problem, &config) > target->sm_count))
    return;
  if (config.wgmma.is_persistent && config_tile_count(problem, &config) <= target->sm_count) return;
  int room = MIN(target->group_shared_bytes,
                 target->sm_shared_bytes / occupancy - (target->has_cp_async ? target->reserved_shared_bytes : 0));
  int64_t most = config_uses_wgmma(&config) ? MAX_STAGES : target->has_cp_async ? MAX_STAGES / 2 : 2;
  config.stages = (int)(config.wgmma.is_persistent ? most : MIN(most, dim_high(k_tiles)));
  int fewest = MIN(config.stages, config_uses_wgmma(&config) && target->has_wgmma ? 3 : target->is_portable ? 1 : 2);
  while (config.stages >= fewest && config_shared_bytes(&config) > room) config.stages--;
  if (config.stages < fewest) return;
  config.wgmma.keeps_b = can_keep_b(problem, &config);
  if (config.wgmma.keeps_b) config.stages -= config.stages % (int)k_tiles.constant;

  // A higher occupancy often leaves the stages as they were, and then adds nothing new.
  double nanoseconds = config.generator->cost(problem, &config);
  for (int i = 0; occupancy > 1 && i < candidates->count; i++) {
    const TileCandidate *known = &candidates->items[i];
    if (known->nanoseconds == nanoseconds && known->config.stages == config.stages &&
        known->config.tile_m == config.tile_m)
      return;
  }
  candidates_add(problem, candidates, config);
  config.wgmma.multicasts_b = occupancy == 1 && !config.wgmma.keeps_b && is_worth_multicast(problem, &config);
  if (config.wgmma.multicasts_b) candidates_add(problem, candidates, config);
}

static bool is_worth_deep_split_k(const GemmProblem *problem, const TileConfig *config) {
  return !config_uses_wgmma(config) && config->tile_m * config->tile_n * config->split_k <= MAX_PARTIAL_SUMS &&
         config_tile_count(problem, config) * config->split_k <= 2 * (int64_t)problem->gen->target->sm_count;
}

void candidates_add_split_k(const GemmProblem *problem, TileCandidates *candidates, TileConfig config) {
  // Clusters of 5 to 7 leave many SMs idle, and none is larger than 8. Without them, one workgroup adds all partial
  // sums.
  static const int FACTORS[] = {1, 2, 3, 4, 8, 16, 32, 64};
  for (int i = 0; i < COUNT_OF(FACTORS); i++) {
    config.split_k = FACTORS[i];
    if (config.split_k > MAX_CLUSTER && !is_worth_deep_split_k(problem, &config)) break;
    int pairs = config.tile_m * config.tile_n / (config.warps_m * config.warps_n) / WARPGROUP_THREADS / 2;
    if (config_uses_wgmma(&config) && pairs % config.split_k) continue;
    for (int occupancy = 1; occupancy <= 2; occupancy++)
      candidates_add_pipelined(problem, candidates, config, occupancy);
  }
}

typedef struct GemmSearch {
  GemmProblem problem;
  const TileCandidate *candidates;
} GemmSearch;

static const char *candidate_key(Arena *arena, const void *context, int rank) {
  const GemmSearch *search = context;
  return tile_config_key(arena, &search->candidates[rank].config);
}

static double candidate_cost(const void *context, int rank) {
  const GemmSearch *search = context;
  const TileConfig *config = &search->candidates[rank].config;
  return config->generator->cost(&search->problem, config);
}

TileConfig gemm_choose(const GemmProblem *problem, const TileCandidates *candidates) {
  GemmSearch *search = NEW(problem->gen->arena, GemmSearch, 1);
  *search = (GemmSearch){*problem, candidates->items};
  TileRanking ranking = {candidates->count, search, candidate_key, candidate_cost};
  return candidates->items[choose_tile(problem->gen, ranking)].config;
}

// A block must not be divided among warps or workgroups, and the rows of a tall one must be consecutive.
static bool can_reduce_blocks(const GemmProblem *problem, const TileConfig *config) {
  int sharers = config_uses_wgmma(config) ? config->split_k : config->warps_k;
  int values = config->tile_m * config->tile_n * MAX(config->warps_k, 1) / config_threads(config);
  if (problem->step->gemm.block.rows == 1)
    return config->tile_n / config->warps_n % NORM_BLOCK == 0 && values % (MAX_VECTOR_WIDTH * sharers) == 0;
  if (sharers > 1 && values % (2 * MAX_VECTOR_WIDTH * sharers)) return false;
  return !(config->wgmma_halo.width || config->conv_halo.k_steps) ||
         (config->wgmma_halo.width % REDUCED_ROWS == 0 &&
          dim_proves_multiple(problem->step->gemm.image.axes[CONV_X].outputs, REDUCED_ROWS));
}

static void insert(const GemmProblem *problem, TileCandidates *candidates, TileConfig config) {
  double nanoseconds = config.generator->cost(problem, &config);
  TileCandidate candidate = {config, nanoseconds};
  LIST_PUSH(problem->gen->arena, candidates, candidate);
  for (int i = candidates->count - 1; i > 0 && candidates->items[i - 1].nanoseconds > nanoseconds; i--) {
    candidates->items[i] = candidates->items[i - 1];
    candidates->items[i - 1] = candidate;
  }
}

// The kernel multiplies counts of k-tiles by the number of a CTA, in 32 bits.
static bool has_partial_wave(const GemmProblem *problem, const TileConfig *config) {
  int64_t tiles = config_tile_count(problem, config), sms = problem->gen->target->sm_count;
  Dim k_tiles = gemm_k_tiles(problem, config);
  return tiles > sms && tiles % sms && dim_is_const(k_tiles) && k_tiles.constant > 1 &&
         k_tiles.constant <= INT32_MAX / (2 * sms * sms);
}

void candidates_add(const GemmProblem *problem, TileCandidates *candidates, TileConfig config) {
  // Partial sums travel as words, and a thread has registers for 32 sums of float64.
  if (problem->type == DT_F64 &&
      (config.split_k > 1 || config.warps_k > 1 || config.tile_m * config.tile_n > 32 * config_threads(&config)))
    return;
  if (problem->a_is_m_major && config.tile_m % PANEL_COLUMNS) return;
  if (problem->step->gemm.block.rows && !can_reduce_blocks(problem, &config)) return;
  insert(problem, candidates, config);
  config.wgmma.is_stream_k = config.wgmma.is_persistent && config.generator->has_plain_consumers &&
                             !config.wgmma.keeps_b && config.wgmma_halo.patch_k_tiles <= 1 &&
                             has_partial_wave(problem, &config);
  if (config.wgmma.is_stream_k) insert(problem, candidates, config);
}

const char *tile_config_key(Arena *arena, const TileConfig *c) {
  if (c->conv_direct.rows)
    return arena_printf(arena, "%s %dx%dx%d r%d d%d", c->generator->name, c->conv_direct.rows,
                        c->tile_m / c->conv_direct.rows, c->tile_n, c->conv_direct.piece_rows, c->conv_direct.depth);
  const char *taps =
      c->wgmma_halo.patch_width > c->wgmma_halo.width ? arena_printf(arena, " t%d", c->wgmma_halo.taps) : "";
  return arena_printf(arena, "%s %dx%d w%dx%dx%d s%d k%d p%d%d%d q%d,%d,%d c%d h%d%s", c->generator->name, c->tile_m,
                      c->tile_n, c->warps_m, c->warps_n, c->warps_k, c->stages, c->split_k,
                      c->wgmma.is_persistent + c->wgmma.is_stream_k, c->wgmma.is_ping_pong, c->wgmma.multicasts_b,
                      c->wgmma_quant.k_tiles_per_stage, c->wgmma_quant.weight_stages + c->conv_halo.weight_slots,
                      c->wgmma_quant.occupancy, c->coopmat.workgroup_warps, c->conv_halo.k_steps + c->wgmma_halo.width,
                      taps);
}
