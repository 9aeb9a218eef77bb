// The tilings of the patch loop, and what each is expected to cost, in nanoseconds. The constants are a least-squares
// fit to convs of 22 shapes on a Hopper card.
#include <math.h>

#include "kernels/gemm/conv_halo.h"

enum { MAX_TAPS = 128, MAX_REACH = 256, MAX_COLUMNS = 64 };
enum { MAX_STEPS = 4 };

Halo halo_of(const GemmProblem *problem, const TileConfig *config) {
  const Step *step = problem->step;
  const int *dilation = step->gemm.window.dilation;
  Halo halo = {.is_flat = step->gemm.window_height == 1,
               .pieces = config->conv_halo.k_steps * HALO_STEP_BYTES / VECTOR_BYTES};
  halo.tile_width = halo.is_flat ? config->tile_m : FRAGMENT_ROWS;
  halo.tile_height = config->tile_m / halo.tile_width;
  halo.height = halo.tile_height + (step->gemm.window_height - 1) * (halo.is_flat ? 0 : dilation[0]);
  halo.width = halo.tile_width + (step->gemm.window_width - 1) * dilation[1];
  halo.taps = step->gemm.window_height * step->gemm.window_width;
  halo.weights_byte = (int)round_up((int64_t)halo.height * halo.width * halo.pieces * VECTOR_BYTES, K_TILE_BYTES);
  halo.stage_bytes = halo.weights_byte + halo.taps * config->tile_n * halo.pieces * VECTOR_BYTES;
  halo.tiles[0] = step->gemm.image.batch;
  halo.tiles[1] = dim_ceil_div(step->gemm.output_height, dim_const(halo.tile_height));
  halo.tiles[2] = dim_ceil_div(step->gemm.output_width, dim_const(halo.tile_width));
  halo.tiles[3] = dim_ceil_div(problem->n, dim_const(config->tile_n));
  halo.chunks = dim_ceil_div(step->gemm.image.channels, dim_const((int64_t)halo.pieces * problem->vector_length));
  return halo;
}

static bool patch_loop_fits(const GemmProblem *problem) {
  const Step *step = problem->step;
  if (step->kind != STEP_CONV || !problem->uses_mma || !problem->gen->target->has_cp_async) return false;
  const ConvWindow *window = &step->gemm.window;
  int64_t height = step->gemm.window_height, width = step->gemm.window_width;
  if (height * width == 1 || height * width > MAX_TAPS || !dim_is_const(step->gemm.image.channels)) return false;
  return window->stride[0] == 1 && window->stride[1] == 1 && height * window->dilation[0] <= MAX_REACH &&
         width * window->dilation[1] <= MAX_REACH;
}

static double cost(const GemmProblem *problem, const TileConfig *t, const Halo *halo) {
  const Target *target = problem->gen->target;
  int height = problem->step->gemm.window_height, width = problem->step->gemm.window_width;
  double groups = (double)dim_hint(problem->batch), threads = t->warps_m * WARP_SIZE;
  for (int i = 0; i < COUNT_OF(halo->tiles); i++) groups *= (double)dim_hint(halo->tiles[i]);
  int by_memory = target->sm_shared_bytes / (t->stages * halo->stage_bytes + target->reserved_shared_bytes);
  double resident = MAX(MIN(by_memory, floor(target->sm_registers / (t->tile_m * t->tile_n + 70 * threads))), 1);
  double rounds = ceil(groups / target->sm_count), together = MIN(resident, rounds);

  double products = MAX(1, 4 / (t->warps_m * together)) * halo->taps * t->tile_m * t->tile_n / 128;
  double reads = width * (t->tile_m + t->warps_m * ((height - 1) * FRAGMENT_ROWS + height * t->tile_n)) / 16.0;
  double copying = halo->stage_bytes * (t->conv_halo.k_steps == 1 ? 0.0213 : 0.0169);
  double chunk = tiling_overlap(t->conv_halo.k_steps * (0.81 * products + 1.51 * reads), copying, 629 / together);
  double turns = rounds + (rounds < resident ? 0.14 * groups / (rounds * target->sm_count) : 0);
  return 283 + turns * (double)halo->chunks.constant * chunk + rounds * 964 / together;
}

static void consider(const GemmProblem *problem, TileCandidates *candidates, TileConfig config) {
  int64_t all_steps = ceil_div(problem->step->gemm.image.channels.constant, 2 * (int64_t)problem->vector_length);
  // One step reads little of each line of the cache, so it serves only where two would not divide the channels.
  if (all_steps % config.conv_halo.k_steps || (config.conv_halo.k_steps == 1 && all_steps % 2 == 0)) return;
  Halo halo = halo_of(problem, &config);
  config.stages = (int)MIN(halo.chunks.constant, config.conv_halo.k_steps == 1 ? 3 : 2);
  if (config.stages * halo.stage_bytes <= problem->gen->target->group_shared_bytes)
    candidates_add(problem, candidates, config, cost(problem, &config, &halo));
}

void patch_add_tilings(const GemmProblem *problem, TileCandidates *candidates) {
  static const int SHAPES[][2] = {{64, 4}, {128, 4}, {256, 4}, {512, 8}}; // rows, and the subgroups that share them
  if (!patch_loop_fits(problem)) return;
  for (int i = 0; i < COUNT_OF(SHAPES); i++) {
    TileConfig t = {LOOP_CONV_HALO, SHAPES[i][0], .warps_m = SHAPES[i][1], .warps_n = 1, .warps_k = 1, .split_k = 1};
    for (t.tile_n = 16; t.tile_n <= MIN(round_up(dim_hint(problem->n), 16), MAX_COLUMNS); t.tile_n += 16)
      for (t.conv_halo.k_steps = 1; t.conv_halo.k_steps <= MAX_STEPS; t.conv_halo.k_steps *= 2)
        consider(problem, candidates, t);
  }
}
