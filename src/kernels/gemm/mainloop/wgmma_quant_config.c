// The tile configurations of wgmma_quant.c, and its generator.
#include "kernels/cost/gemm.h"
#include "kernels/gemm/mainloop/wgmma.h"

extern const GemmGenerator GEMM_WGMMA_QUANT;

enum { MAX_CONSUMERS = 3, MAX_STAGES = 8, MAX_M_OF_DEEP_STAGES = 64 };

// The accumulators that a thread has registers for, by the number of warpgroups.
static const int MAX_ACCUMULATORS[MAX_CONSUMERS + 1] = {0, 128, 128, 96};

static int shared_bytes(const GemmProblem *problem, const TileConfig *t) {
  return config_shared_bytes(t) + t->wgmma_quant.weight_stages * weight_stage_bytes(problem, t->tile_n);
}

static int room_for(const GemmProblem *problem, int occupancy) {
  const Target *target = problem->gen->target;
  return MIN(target->group_shared_bytes, target->sm_shared_bytes / occupancy - target->reserved_shared_bytes);
}

// Deepens whichever pipeline reaches less far along K, while `occupancy` CTAs fit in an SM's shared memory.
static bool fit_stages(const GemmProblem *problem, TileConfig *t, int occupancy) {
  int room = room_for(problem, occupancy), k_tiles = weight_tile_k_tiles(problem);
  int64_t most = t->wgmma.is_persistent ? MAX_STAGES : MIN(MAX_STAGES, MAX(weight_tile_count(problem, t), 2));
  t->wgmma_quant.k_tiles_per_stage = k_tiles;
  t->stages = t->wgmma_quant.weight_stages = 2;
  if (t->tile_m > MAX_M_OF_DEEP_STAGES || shared_bytes(problem, t) > room) {
    t->wgmma_quant.k_tiles_per_stage = 1;
    t->stages = 3;
  }
  if (shared_bytes(problem, t) > room) return false;
  for (;;) {
    TileConfig more_a = *t, more_weights = *t;
    more_a.stages++;
    more_weights.wgmma_quant.weight_stages++;
    bool a_fits = t->stages < MIN(MAX_STAGES, most * k_tiles / t->wgmma_quant.k_tiles_per_stage) &&
                  shared_bytes(problem, &more_a) <= room;
    bool weights_fit = t->wgmma_quant.weight_stages < most && shared_bytes(problem, &more_weights) <= room;
    if (!a_fits && !weights_fit) return true;
    *t = a_fits && (!weights_fit ||
                    t->stages * t->wgmma_quant.k_tiles_per_stage < (t->wgmma_quant.weight_stages - 1) * k_tiles)
             ? more_a
             : more_weights;
  }
}

static void consider(const GemmProblem *problem, TileCandidates *candidates, TileConfig t) {
  int64_t tiles = config_tile_count(problem, &t), all = ceil_div(dim_hint(problem->k), weight_tile_k(problem));
  int accumulators = t.tile_m * t.tile_n / t.warps_n / WARPGROUP_THREADS, sms = problem->gen->target->sm_count;
  if (accumulators > MAX_ACCUMULATORS[t.warps_n] || accumulators / 2 % t.split_k) return;
  if (t.split_k > 1 && (weight_tile_count(problem, &t) * (t.split_k - 1) >= all || tiles > sms)) return;
  int most = wgmma_quant_fits_twice(&t) ? 2 : 1;
  for (int occupancy = 1; occupancy <= most; occupancy++) {
    t.wgmma.is_persistent = occupancy == 1 && t.split_k == 1 && tiles > sms;
    if (!fit_stages(problem, &t, occupancy)) continue;
    // A CTA that leaves room for a second will get one, so the higher occupancy describes it.
    if (occupancy < most && !t.wgmma.is_persistent && shared_bytes(problem, &t) <= room_for(problem, most)) continue;
    t.wgmma_quant.occupancy = occupancy;
    candidates_add(problem, candidates, t);
  }
}

static void consider_height(const GemmProblem *problem, TileCandidates *candidates, int rows) {
  static const int SPLITS[] = {1, 2, 3, 4, 8};
  static const int WIDTHS[][2] = {{1, 1}, {1, 2}, {2, 1}, {2, 2}, {3, 1}}; // warpgroups, and the blocks of each
  for (int i = 0; i < COUNT_OF(WIDTHS); i++) {
    int warpgroups = WIDTHS[i][0], columns = warpgroups * WIDTHS[i][1] * WGMMA_M;
    for (int j = 0; j < COUNT_OF(SPLITS); j++)
      consider(problem, candidates,
               (TileConfig){&GEMM_WGMMA_QUANT, rows, columns, 1, warpgroups, .split_k = SPLITS[j]});
  }
}

static void enumerate(const GemmProblem *problem, TileCandidates *candidates) {
  static const int HEIGHTS[] = {8, 16, 32, 48, 64, 96, 128, 192, 256};

  // A tile of 16 rows has enough accumulators for a wider split-K, even where M is smaller.
  int64_t rows = MAX(problem->typical_m, FRAGMENT_ROWS), last = 0;
  for (int i = 0; i < COUNT_OF(HEIGHTS); i++) {
    // The lowest tile that covers M in as many tiles as this height does.
    int height = (int)round_up(ceil_div(rows, ceil_div(rows, HEIGHTS[i])), FRAGMENT_COLUMNS);
    if (height != last) consider_height(problem, candidates, height);
    last = height;
  }
}

static bool accepts(const GemmProblem *problem) { return gemm_quant_bits(problem) && tma_can_load_operands(problem); }

const GemmGenerator GEMM_WGMMA_QUANT = {.name = "wgmma",
                                        .uses_wgmma = true,
                                        .accepts = accepts,
                                        .enumerate = enumerate,
                                        .cost = wgmma_quant_cost,
                                        .generate = wgmma_generate};
