// What a tiling is expected to cost, in nanoseconds. Only differences between the tilings of one product matter.
//
// The constants are a least-squares fit to kernel times inside the graphs of real models, on Hopper cards running both
// main loops. They are per multiprocessor, so they carry over to other cards through the target's record.
#include <math.h>

#include "kernels/cost/gemm.h"
#include "kernels/primitives/mbarrier.h"

static const double UNIT_RATE = 166, SHARED_RATE = 92; // bytes a nanosecond into one unit: alone, and when all load
static const double ROUND_TRIP = 510, COLD_START = 340, NEXT_WAVE = 1200;
static const double CROWDING = 0.44; // how often an early start puts two groups on one unit while another idles

typedef struct Load {
  const GemmProblem *problem;
  const TileConfig *config;
  double threads, k_tiles, groups, units, rounds, resident, together;
} Load;

double tiling_overlap(double a, double b, double c) { return cbrt(a * a * a + b * b * b + c * c * c); }

static double resident_groups(const Load *load) {
  const TileConfig *t = load->config;
  bool is_warpgroup = config_uses_wgmma(t);
  double sums = t->tile_m * t->tile_n * MAX(t->warps_k, 1) / load->threads;
  if (t->wgmma.is_persistent || (is_warpgroup && load->threads > WARPGROUP_THREADS && sums > 64)) return 1;
  double registers = is_warpgroup ? (sums + 40) * (load->threads + WARP_SIZE) : (sums + 70) * load->threads;
  int by_memory = load->problem->gen->target->sm_shared_bytes /
                  (config_shared_bytes(t) + load->problem->gen->target->reserved_shared_bytes);
  return MAX(1, MIN(by_memory, floor(load->problem->gen->target->sm_registers / registers)));
}

static double multiply_time(const Load *load) {
  const TileConfig *t = load->config;
  if (config_uses_wgmma(t))
    return MAX(0.606 * t->tile_m / 16 * MAX(t->tile_n / 2.0, 16 * t->warps_n + t->tile_n / 4.0), 30);
  double work = MAX(1, 4 * WARP_SIZE / load->threads) * t->tile_m * t->tile_n;
  double reads = t->tile_m * t->warps_n + t->tile_n * t->warps_m + t->tile_m + t->tile_n;
  // A scheduler with one subgroup idles whenever that one waits.
  double alone = 1 + 0.3 * 4 * WARP_SIZE / (load->threads * load->together);
  double time = load->problem->uses_mma ? MAX(0.038 * work, 0.33 * reads) : alone * (0.16 * work + 1.0 * reads);
  if (t->mma_sync.quant_b_bytes) time += 0.4 * t->tile_n * t->warps_m;
  return time + (39 + 0.21 * (t->tile_m + t->tile_n) * K_TILE_BYTES / load->threads) / load->together;
}

static double copy_time(const Load *load) {
  const GemmProblem *problem = load->problem;
  const TileConfig *t = load->config;
  const Target *target = problem->gen->target;
  bool is_conv = problem->step->kind == STEP_CONV;
  double a_rows = (double)MIN(t->tile_m, round_up(problem->typical_m, 8)) * (is_conv ? 1.14 : 1);
  // The copy engine is slow to fill a box with zeros.
  Dim run = is_conv ? problem->step->gemm.image.channels : problem->k;
  if (config_uses_wgmma(t) && dim_hint(run) % problem->tile_k) a_rows *= 1.89;
  double early = target->has_dependent_launch ? 0.34 * MIN(t->stages, load->k_tiles) / load->rounds : 0;
  double rate = MIN(config_uses_wgmma(t) ? UNIT_RATE : SHARED_RATE,
                    SHARED_RATE * target->sm_count / MIN(load->groups, load->units));
  double b_bytes = (config_stage_bytes(t) - t->tile_m * K_TILE_BYTES) * (t->wgmma.multicasts_b ? 0.88 : 1);
  return (load->k_tiles * (a_rows * K_TILE_BYTES + b_bytes) - early * b_bytes) / rate;
}

static double finish_time(const Load *load) {
  const TileConfig *t = load->config;
  double area = (double)t->tile_m * t->tile_n, finished = area / (config_uses_wgmma(t) ? t->split_k : 1);
  double epilogue =
      0.533 * finished * (load->problem->step->body.exprs.count + 4.25) / MIN(load->threads, 2 * WARPGROUP_THREADS);
  if (t->warps_k > 1) epilogue += 45 + 0.022 * area * t->warps_k;
  if (t->split_k == 1) return epilogue;
  return epilogue + (config_uses_wgmma(t) ? 61 + 0.176 * area + 12 * t->split_k : 1320 + 0.072 * area * t->split_k);
}

double multistage_cost(const GemmProblem *problem, const TileConfig *t) {
  const Target *target = problem->gen->target;
  Load load = {problem, t, .threads = config_threads(t)};
  load.k_tiles = (double)ceil_div(dim_hint(gemm_k_tiles(problem, t)), t->split_k);
  load.groups = (double)config_tile_count(problem, t) * t->split_k;
  // Clusters cannot straddle the card's clusters of units, which leaves some units out.
  load.units = config_uses_wgmma(t) && t->split_k > 2 ? target->sm_count * 0.91 : target->sm_count;
  load.rounds = ceil(load.groups / load.units);
  load.resident = resident_groups(&load);
  load.together = MIN(load.resident, load.rounds);

  double refills = t->wgmma.is_persistent ? load.k_tiles : MAX(load.k_tiles - t->stages, 0);
  double waiting = refills * ROUND_TRIP / MAX(t->stages - 1, 1) / load.together;
  double main_loop = tiling_overlap(copy_time(&load), waiting, load.k_tiles * multiply_time(&load)),
         finish = finish_time(&load);
  bool starts_early = target->has_dependent_launch && load.resident >= 2;
  double start = (starts_early || !target->has_dependent_launch ? 0 : COLD_START) + (config_uses_wgmma(t) ? 0 : 32) +
                 (t->wgmma.multicasts_b ? 400 : 0) + 0.2 * MIN(load.groups, load.units * load.resident);
  if (t->wgmma.is_ping_pong)
    return start + (load.rounds - 1) * MAX(main_loop, (main_loop + finish) / 2) + main_loop + finish;

  double turns = load.rounds;
  if (starts_early && load.rounds < load.resident) turns += CROWDING * load.groups / (load.rounds * load.units);
  if (starts_early && load.rounds >= 2) turns += 0.12;
  double finishes = load.together > 1 ? (1 + load.rounds) / 2 : turns;
  double waves = t->wgmma.is_persistent ? 1 : ceil(load.rounds / load.resident);
  return start + turns * main_loop + finishes * finish + (waves - 1) * NEXT_WAVE;
}
