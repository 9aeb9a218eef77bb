// The tilings of Hopper's main loop for packed weights, and what they are expected to cost in nanoseconds.
#include <math.h>

#include "kernels/gemm/wgmma_quant_pipeline.h"

enum { MOST_CONSUMERS = 3, MOST_STAGES = 8, WHOLE_STRETCH_ROWS = 64 };

// The sums that a thread has registers for, by the number of warpgroups.
static const int MOST_SUMS[MOST_CONSUMERS + 1] = {0, 128, 128, 96};

static int64_t stretches_of(const GemmProblem *problem, const TileConfig *t) {
  return ceil_div(ceil_div(dim_hint(problem->k), weight_tile_k(problem)), t->split_k);
}

static int shared_bytes(const GemmProblem *problem, const TileConfig *t) {
  return config_shared_bytes(t) + t->wgmma_quant.weight_stages * weight_stage_bytes(problem, t->tile_n);
}

static int room_for(const GemmProblem *problem, int resident) {
  const Target *target = problem->gen->target;
  return MIN(target->group_shared_bytes, target->sm_shared_bytes / resident - target->reserved_shared_bytes);
}

// Deepens whichever ring reaches less far along K, while 1 / resident of a unit's shared memory holds both.
static bool fill_memory(const GemmProblem *problem, TileConfig *t, int resident) {
  int room = room_for(problem, resident), k_tiles = weight_tile_k_tiles(problem);
  int64_t most = t->wgmma.is_persistent ? MOST_STAGES : MIN(MOST_STAGES, MAX(stretches_of(problem, t), 2));
  t->wgmma_quant.k_tiles_per_stage = k_tiles;
  t->stages = t->wgmma_quant.weight_stages = 2;
  if (t->tile_m > WHOLE_STRETCH_ROWS || shared_bytes(problem, t) > room) {
    t->wgmma_quant.k_tiles_per_stage = 1;
    t->stages = 3;
  }
  if (shared_bytes(problem, t) > room) return false;
  for (;;) {
    TileConfig more_rows = *t, more_weights = *t;
    more_rows.stages++;
    more_weights.wgmma_quant.weight_stages++;
    bool rows_fit = t->stages < MIN(MOST_STAGES, most * k_tiles / t->wgmma_quant.k_tiles_per_stage) &&
                    shared_bytes(problem, &more_rows) <= room;
    bool weights_fit = t->wgmma_quant.weight_stages < most && shared_bytes(problem, &more_weights) <= room;
    if (!rows_fit && !weights_fit) return true;
    *t = rows_fit && (!weights_fit ||
                      t->stages * t->wgmma_quant.k_tiles_per_stage < (t->wgmma_quant.weight_stages - 1) * k_tiles)
             ? more_rows
             : more_weights;
  }
}

// The constants are fitted to kernel times inside decoders of three sizes, with 1 to 512 rows.
static double cost(const GemmProblem *problem, const TileConfig *t, int resident) {
  const Target *target = problem->gen->target;
  double groups = (double)config_tile_count(problem, t) * t->split_k;
  double units = t->split_k > 2 ? target->sm_count * 0.91 : target->sm_count, rounds = ceil(groups / units);
  double k_tiles = (double)stretches_of(problem, t) * weight_tile_k_tiles(problem),
         area = (double)t->tile_m * t->tile_n;
  double blocks = (double)t->tile_n / WGMMA_M, together = MIN(resident, rounds);
  // Unpacking hides behind the products of many rows, and its latency behind other warpgroups and blocks.
  double multiply = blocks * hypot(1.25 * t->tile_m, 50 + (26.0 / t->warps_n + 47 / blocks) / together);
  double copy =
      (t->tile_m * K_TILE_BYTES + (double)weight_stage_bytes(problem, t->tile_n) / weight_tile_k_tiles(problem)) / 153;
  double turns = rounds + (resident > rounds ? 0.3 * groups / units : resident > 1 ? 0.03 : 0);
  double finish = 0.06 * area / t->split_k + (t->split_k > 1 ? 0.25 * area : 0);
  double waves = t->wgmma.is_persistent ? 1 : ceil(rounds / resident);
  return turns * k_tiles * cbrt(pow(multiply, 3) + pow(copy, 3)) + rounds * finish + (waves - 1) * 1000;
}

static void consider(const GemmProblem *problem, TileCandidates *candidates, TileConfig t) {
  int64_t tiles = config_tile_count(problem, &t), all = ceil_div(dim_hint(problem->k), weight_tile_k(problem));
  int sums = t.tile_m * t.tile_n / t.warps_n / WARPGROUP_THREADS, units = problem->gen->target->sm_count;
  if (sums > MOST_SUMS[t.warps_n] || sums / 2 % t.split_k) return;
  if (t.split_k > 1 && (stretches_of(problem, &t) * (t.split_k - 1) >= all || tiles > units)) return;
  int most = wgmma_quant_fits_twice(&t) ? 2 : 1;
  for (int resident = 1; resident <= most; resident++) {
    t.wgmma.is_persistent = resident == 1 && t.split_k == 1 && tiles > units;
    if (!fill_memory(problem, &t, resident)) continue;
    // A group that leaves room for another will not stay alone.
    if (resident < most && !t.wgmma.is_persistent && shared_bytes(problem, &t) <= room_for(problem, most)) continue;
    candidates_add(problem, candidates, t, cost(problem, &t, resident));
  }
}

static void consider_height(const GemmProblem *problem, TileCandidates *candidates, int rows) {
  static const int SPLITS[] = {1, 2, 3, 4, 8};
  static const int WIDTHS[][2] = {{1, 1}, {1, 2}, {2, 1}, {2, 2}, {3, 1}}; // warpgroups, and the blocks of each
  for (int i = 0; i < COUNT_OF(WIDTHS); i++) {
    int across = WIDTHS[i][0], columns = across * WIDTHS[i][1] * WGMMA_M;
    for (int j = 0; j < COUNT_OF(SPLITS); j++)
      consider(problem, candidates, (TileConfig){LOOP_WGMMA, rows, columns, 1, across, .split_k = SPLITS[j]});
  }
}

TileConfig packed_tiling_choose(const GemmProblem *problem) {
  static const int HEIGHTS[] = {8, 16, 32, 48, 64, 96, 128, 192, 256};
  TileCandidates candidates = {0};
  // Taller tiles than the rows need have sums enough for more groups to share.
  int64_t rows = MAX(problem->typical_m, FRAGMENT_ROWS), last = 0;
  for (int i = 0; i < COUNT_OF(HEIGHTS); i++) {
    int height =
        (int)round_up(ceil_div(rows, ceil_div(rows, HEIGHTS[i])), FRAGMENT_COLUMNS); // as low as so many can be
    if (height != last) consider_height(problem, &candidates, height);
    last = height;
  }
  return gemm_choose(problem, &candidates);
}
