// The tilings of Hopper's main loop for packed weights, and what they are expected to cost in nanoseconds.
#include <math.h>

#include "kernels/gemm/wgmma_quant_pipeline.h"

enum { MOST_CONSUMERS = 3, MOST_STAGES = 8, WHOLE_STRETCH_ROWS = 64 };

// The sums that a thread has registers for, by the number of warpgroups.
static const int MOST_SUMS[MOST_CONSUMERS + 1] = {0, 128, 128, 96};

static int64_t stretches_of(const Product *product, const Tiling *t) {
  return ceil_div(ceil_div(dim_hint(product->depth), stretch_depth(product)), t->split);
}

static int shared_bytes(const Product *product, const Tiling *t) {
  return tiling_shared_bytes(t) + t->stretches * stretch_bytes(product, t->columns);
}

static int room_for(const Product *product, int resident) {
  const Target *target = product->gen->target;
  return MIN(target->group_shared_bytes, target->unit_shared_bytes / resident - RESERVED_SHARED_BYTES);
}

// Deepens whichever ring reaches less far along K, while 1 / resident of a unit's shared memory holds both.
static bool fill_memory(const Product *product, Tiling *t, int resident) {
  int room = room_for(product, resident), slabs = stretch_slabs(product);
  int64_t most = t->persistent ? MOST_STAGES : MIN(MOST_STAGES, MAX(stretches_of(product, t), 2));
  t->stage_slabs = slabs;
  t->stages = t->stretches = 2;
  if (t->rows > WHOLE_STRETCH_ROWS || shared_bytes(product, t) > room) {
    t->stage_slabs = 1;
    t->stages = 3;
  }
  if (shared_bytes(product, t) > room) return false;
  for (;;) {
    Tiling more_rows = *t, more_weights = *t;
    more_rows.stages++;
    more_weights.stretches++;
    bool rows_fit =
        t->stages < MIN(MOST_STAGES, most * slabs / t->stage_slabs) && shared_bytes(product, &more_rows) <= room;
    bool weights_fit = t->stretches < most && shared_bytes(product, &more_weights) <= room;
    if (!rows_fit && !weights_fit) return true;
    *t = rows_fit && (!weights_fit || t->stages * t->stage_slabs < (t->stretches - 1) * slabs) ? more_rows
                                                                                               : more_weights;
  }
}

// The constants are fitted to kernel times inside decoders of three sizes, with 1 to 512 rows.
static double cost(const Product *product, const Tiling *t, int resident) {
  const Target *target = product->gen->target;
  double groups = (double)tiling_tile_count(product, t) * t->split;
  double units = t->split > 2 ? target->units * 0.91 : target->units, rounds = ceil(groups / units);
  double slabs = (double)stretches_of(product, t) * stretch_slabs(product), area = (double)t->rows * t->columns;
  double blocks = (double)t->columns / WARPGROUP_ROWS, together = MIN(resident, rounds);
  // Unpacking hides behind the products of many rows, and its latency behind other warpgroups and blocks.
  double multiply = blocks * hypot(1.25 * t->rows, 50 + (26.0 / t->across + 47 / blocks) / together);
  double copy = (t->rows * SLAB_BYTES + (double)stretch_bytes(product, t->columns) / stretch_slabs(product)) / 153;
  double turns = rounds + (resident > rounds ? 0.3 * groups / units : resident > 1 ? 0.03 : 0);
  double finish = 0.06 * area / t->split + (t->split > 1 ? 0.25 * area : 0);
  double waves = t->persistent ? 1 : ceil(rounds / resident);
  return turns * slabs * cbrt(pow(multiply, 3) + pow(copy, 3)) + rounds * finish + (waves - 1) * 1000;
}

static void consider(const Product *product, Ranking *ranking, Tiling t) {
  int64_t tiles = tiling_tile_count(product, &t), all = ceil_div(dim_hint(product->depth), stretch_depth(product));
  int sums = t.rows * t.columns / t.across / WARPGROUP, units = product->gen->target->units;
  if (sums > MOST_SUMS[t.across] || sums / 2 % t.split) return;
  if (t.split > 1 && (stretches_of(product, &t) * (t.split - 1) >= all || tiles > units)) return;
  int most = packed_tiling_holds_few(&t) ? 2 : 1;
  for (int resident = 1; resident <= most; resident++) {
    t.persistent = resident == 1 && t.split == 1 && tiles > units;
    if (!fill_memory(product, &t, resident)) continue;
    // A group that leaves room for another will not stay alone.
    if (resident < most && !t.persistent && shared_bytes(product, &t) <= room_for(product, most)) continue;
    ranking_add(product, ranking, t, cost(product, &t, resident));
  }
}

static void consider_height(const Product *product, Ranking *ranking, int rows) {
  static const int SPLITS[] = {1, 2, 3, 4, 8};
  static const int WIDTHS[][2] = {{1, 1}, {1, 2}, {2, 1}, {2, 2}, {3, 1}}; // warpgroups, and the blocks of each
  for (int i = 0; i < COUNT_OF(WIDTHS); i++) {
    int across = WIDTHS[i][0], columns = across * WIDTHS[i][1] * WARPGROUP_ROWS;
    for (int j = 0; j < COUNT_OF(SPLITS); j++)
      consider(product, ranking, (Tiling){LOOP_WARPGROUP, rows, columns, 1, across, .split = SPLITS[j]});
  }
}

Tiling packed_tiling_choose(const Product *product) {
  static const int HEIGHTS[] = {8, 16, 32, 48, 64, 96, 128, 192, 256};
  Ranking ranking = {0};
  // Taller tiles than the rows need have sums enough for more groups to share.
  int64_t rows = MAX(product->typical_rows, FRAGMENT_ROWS), last = 0;
  for (int i = 0; i < COUNT_OF(HEIGHTS); i++) {
    int height =
        (int)round_up(ceil_div(rows, ceil_div(rows, HEIGHTS[i])), FRAGMENT_COLUMNS); // as low as so many can be
    if (height != last) consider_height(product, &ranking, height);
    last = height;
  }
  return ranking_choice(product, &ranking);
}
