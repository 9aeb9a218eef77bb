// The tilings of the patch loop, and what each is expected to cost, in nanoseconds. The constants are a least-squares
// fit to convs of 22 shapes on a Hopper card.
#include <math.h>

#include "kernels/gemm/conv_halo.h"

enum { MAX_TAPS = 128, MAX_REACH = 256, MAX_COLUMNS = 64 };
enum { MAX_STEPS = 4 };

Patch patch_of(const Product *product, const Tiling *tiling) {
  const Step *step = product->step;
  const int *dilation = step->gemm.window.dilation;
  Patch patch = {.is_flat = step->gemm.window_height == 1, .pieces = tiling->steps * PATCH_STEP_BYTES / VECTOR_BYTES};
  patch.tile_width = patch.is_flat ? tiling->rows : FRAGMENT_ROWS;
  patch.tile_height = tiling->rows / patch.tile_width;
  patch.height = patch.tile_height + (step->gemm.window_height - 1) * (patch.is_flat ? 0 : dilation[0]);
  patch.width = patch.tile_width + (step->gemm.window_width - 1) * dilation[1];
  patch.taps = step->gemm.window_height * step->gemm.window_width;
  patch.weights_byte = (int)round_up((int64_t)patch.height * patch.width * patch.pieces * VECTOR_BYTES, SLAB_BYTES);
  patch.stage_bytes = patch.weights_byte + patch.taps * tiling->columns * patch.pieces * VECTOR_BYTES;
  patch.tiles[0] = step->gemm.image.batch;
  patch.tiles[1] = dim_ceil_div(step->gemm.output_height, dim_const(patch.tile_height));
  patch.tiles[2] = dim_ceil_div(step->gemm.output_width, dim_const(patch.tile_width));
  patch.tiles[3] = dim_ceil_div(product->columns, dim_const(tiling->columns));
  patch.chunks = dim_ceil_div(step->gemm.image.channels, dim_const((int64_t)patch.pieces * product->unit));
  return patch;
}

static bool patch_loop_fits(const Product *product) {
  const Step *step = product->step;
  if (step->kind != STEP_CONV || !product->uses_matrices || !product->gen->target->has_async_copy) return false;
  const ConvWindow *window = &step->gemm.window;
  int64_t height = step->gemm.window_height, width = step->gemm.window_width;
  if (height * width == 1 || height * width > MAX_TAPS || !dim_is_const(step->gemm.image.channels)) return false;
  return window->stride[0] == 1 && window->stride[1] == 1 && height * window->dilation[0] <= MAX_REACH &&
         width * window->dilation[1] <= MAX_REACH;
}

static double cost(const Product *product, const Tiling *t, const Patch *patch) {
  const Target *target = product->gen->target;
  int height = product->step->gemm.window_height, width = product->step->gemm.window_width;
  double groups = (double)dim_hint(product->batch), threads = t->down * SUBGROUP;
  for (int i = 0; i < COUNT_OF(patch->tiles); i++) groups *= (double)dim_hint(patch->tiles[i]);
  int by_memory = target->unit_shared_bytes / (t->stages * patch->stage_bytes + RESERVED_SHARED_BYTES);
  double resident = MAX(MIN(by_memory, floor(UNIT_REGISTERS / (t->rows * t->columns + 70 * threads))), 1);
  double rounds = ceil(groups / target->units), together = MIN(resident, rounds);

  double products = MAX(1, 4 / (t->down * together)) * patch->taps * t->rows * t->columns / 128;
  double reads = width * (t->rows + t->down * ((height - 1) * FRAGMENT_ROWS + height * t->columns)) / 16.0;
  double copying = patch->stage_bytes * (t->steps == 1 ? 0.0213 : 0.0169);
  double chunk = tiling_overlap(t->steps * (0.81 * products + 1.51 * reads), copying, 629 / together);
  double turns = rounds + (rounds < resident ? 0.14 * groups / (rounds * target->units) : 0);
  return 283 + turns * (double)patch->chunks.constant * chunk + rounds * 964 / together;
}

static void consider(const Product *product, Ranking *ranking, Tiling tiling) {
  int64_t all_steps = ceil_div(product->step->gemm.image.channels.constant, 2 * (int64_t)product->unit);
  // One step reads little of each line of the cache, so it serves only where two would not divide the channels.
  if (all_steps % tiling.steps || (tiling.steps == 1 && all_steps % 2 == 0)) return;
  Patch patch = patch_of(product, &tiling);
  tiling.stages = (int)MIN(patch.chunks.constant, tiling.steps == 1 ? 3 : 2);
  if (tiling.stages * patch.stage_bytes <= product->gen->target->group_shared_bytes)
    ranking_add(product, ranking, tiling, cost(product, &tiling, &patch));
}

void patch_add_tilings(const Product *product, Ranking *ranking) {
  static const int SHAPES[][2] = {{64, 4}, {128, 4}, {256, 4}, {512, 8}}; // rows, and the subgroups that share them
  if (!patch_loop_fits(product)) return;
  for (int i = 0; i < COUNT_OF(SHAPES); i++) {
    Tiling t = {LOOP_PATCH, SHAPES[i][0], .down = SHAPES[i][1], .across = 1, .slices = 1, .split = 1};
    for (t.columns = 16; t.columns <= MIN(round_up(dim_hint(product->columns), 16), MAX_COLUMNS); t.columns += 16)
      for (t.steps = 1; t.steps <= MAX_STEPS; t.steps *= 2) consider(product, ranking, t);
  }
}
