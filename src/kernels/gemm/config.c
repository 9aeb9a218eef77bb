// Chooses a product's tiling: lists those that fit the card, and takes the one that a cost model expects to be fastest.
#include "kernels/gemm/conv_halo.h"
#include "kernels/gemm/mma_sync_quant.h"

enum { MAX_SPLIT = 8, MAX_STAGES = 16, PAIRED_SLABS = 12, BARRIER_ROOM = 512 };

typedef struct Search {
  const Product *product;
  const Target *target;
  Ranking candidates;
} Search;

int tiling_threads(const Tiling *tiling) {
  return tiling->down * tiling->across * (tiling->loop == LOOP_WARPGROUP ? WARPGROUP : tiling->slices * SUBGROUP);
}

int tiling_stage_bytes(const Tiling *tiling) {
  if (tiling->stretches) return tiling->stage_slabs * tiling->rows * SLAB_BYTES;
  return tiling->rows * SLAB_BYTES + (tiling->packed_bytes ? tiling->packed_bytes : tiling->columns * SLAB_BYTES);
}

int tiling_shared_bytes(const Tiling *tiling) {
  int bytes = tiling->stages * tiling_stage_bytes(tiling);
  if (tiling->loop == LOOP_STAGED)
    return MAX(bytes, tiling->slices > 1 ? tiling->slices * tiling->rows * tiling->columns * 4 : 0);
  return bytes + BARRIER_ROOM + (tiling->split > 1 ? tiling->rows * tiling->columns * 4 : 0);
}

int64_t tiling_tile_count(const Product *product, const Tiling *tiling) {
  return dim_hint(product->batch) * ceil_div(product->typical_rows, tiling->rows) *
         ceil_div(dim_hint(product->columns), tiling->columns);
}

// Pairs spare the cache where all units read it for long; wide tiles need that less. Neighbours among the tiles must
// then lie one above the other.
static bool is_worth_pairing(const Product *product, const Tiling *tiling) {
  int units = product->gen->target->units;
  if (tiling->loop != LOOP_WARPGROUP || tiling->split > 1 || units % 2) return false;
  if (tiling->rows < 2 * WARPGROUP_ROWS || tiling->columns % (2 * PANEL_COLUMNS)) return false;
  return dim_hint(product_slabs(product, tiling->loop)) >= PAIRED_SLABS * tiling->columns / (2 * PANEL_COLUMNS) &&
         tiling_tile_count(product, tiling) > units / 2 &&
         dim_proves_multiple(dim_ceil_div(product->rows, dim_const(tiling->rows)), 2);
}

// Gives the tiling as many stages as 1 / resident of a unit's shared memory holds, and ranks it.
static void consider(Search *search, Tiling tiling, int resident) {
  const Product *product = search->product;
  const Target *target = search->target;
  if (product->b_is_transposed && tiling.columns / (tiling.loop == LOOP_WARPGROUP ? tiling.across : 1) % PANEL_COLUMNS)
    return;
  Dim all_slabs = product_slabs(product, tiling.loop), slabs = dim_ceil_div(all_slabs, dim_const(tiling.split));
  if (tiling.split > 1 && (dim_hint(slabs) * (tiling.split - 1) >= dim_hint(all_slabs) ||
                           tiling_tile_count(product, &tiling) > target->units))
    return;
  if (tiling.persistent && tiling_tile_count(product, &tiling) <= target->units) return;
  int room = MIN(target->group_shared_bytes,
                 target->unit_shared_bytes / resident - (target->has_async_copy ? RESERVED_SHARED_BYTES : 0));
  int64_t most = tiling.loop == LOOP_WARPGROUP ? MAX_STAGES : target->has_async_copy ? MAX_STAGES / 2 : 2;
  tiling.stages = (int)(tiling.persistent ? most : MIN(most, dim_high(slabs)));
  int fewest = MIN(tiling.stages, tiling.loop == LOOP_WARPGROUP ? 3 : target->is_portable ? 1 : 2);
  while (tiling.stages >= fewest && tiling_shared_bytes(&tiling) > room) tiling.stages--;
  if (tiling.stages < fewest) return;

  Candidate candidate = {tiling, tiling_cost(product, &tiling)};
  for (int i = 0; resident > 1 && i < search->candidates.count; i++) {
    const Tiling *known = &search->candidates.items[i].tiling;
    if (search->candidates.items[i].nanoseconds == candidate.nanoseconds && known->stages == tiling.stages &&
        known->rows == tiling.rows)
      return;
  }
  ranking_add(product, &search->candidates, tiling, candidate.nanoseconds);
  tiling.paired = resident == 1 && is_worth_pairing(product, &tiling);
  if (tiling.paired) ranking_add(product, &search->candidates, tiling, tiling_cost(product, &tiling));
}

static void consider_splits(Search *search, Tiling tiling) {
  for (tiling.split = 1; tiling.split <= MAX_SPLIT; tiling.split++) {
    int pairs = tiling.rows * tiling.columns / (tiling.down * tiling.across) / WARPGROUP / 2;
    if (tiling.loop == LOOP_WARPGROUP && pairs % tiling.split) continue;
    if (tiling.split > 4 && tiling.split < MAX_SPLIT) continue; // such clusters pack badly
    for (int resident = 1; resident <= 2; resident++) consider(search, tiling, resident);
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
    Tiling tiling = {LOOP_STAGED, shapes[i][0], shapes[i][1], shapes[i][2], shapes[i][3], shapes[i][4], .split = 1};
    int sums = tiling.rows * tiling.columns / (tiling.down * tiling.across * SUBGROUP);
    if (search->product->step->gemm.b.quant.interleave)
      tiling.packed_bytes = packed_slab_bytes(search->product, tiling.columns);
    if (tiling_threads(&tiling) > search->target->max_threads) continue;
    if (sums <= 64 || (search->product->uses_matrices && search->target->has_async_copy))
      consider_splits(search, tiling);
  }
}

static void consider_warpgroups(Search *search) {
  static const int widths[] = {16, 32, 48, 64, 96, 128, 192, 256};
  for (int i = 0; i < COUNT_OF(widths); i++) {
    int columns = widths[i];
    for (int down = 1; down <= 2; down++)
      consider_splits(search, (Tiling){LOOP_WARPGROUP, down * WARPGROUP_ROWS, columns, down, 1, .split = 1});
    if (columns >= 32 && columns % 32 == 0)
      consider_splits(search, (Tiling){LOOP_WARPGROUP, WARPGROUP_ROWS, columns, 1, 2, .split = 1});
    for (int blocks = 1; blocks <= 2 && blocks * columns <= 256 && columns >= 64; blocks++) {
      Tiling tiling = {LOOP_WARPGROUP, 2 * blocks * WARPGROUP_ROWS, columns, 2, 1, .split = 1, .persistent = true};
      consider(search, tiling, 1);
      tiling = (Tiling){LOOP_WARPGROUP, blocks * WARPGROUP_ROWS, columns,           1, 1,
                        .split = 1,     .persistent = true,      .alternates = true};
      consider(search, tiling, 1);
    }
  }
}

Tiling tiling_choose(const Product *product) {
  if (product_packed_bits(product) && warpgroup_loop_fits(product)) return packed_tiling_choose(product);
  Search search = {.product = product, .target = product->gen->target};
  consider_staged(&search);
  if (warpgroup_loop_fits(product)) consider_warpgroups(&search);
  patch_add_tilings(product, &search.candidates);
  return ranking_choice(product, &search.candidates);
}

Tiling ranking_choice(const Product *product, const Ranking *ranking) {
  CHECK(ranking->count > 0);
  return ranking->items[gen_chosen_rank(product->gen, ranking->count)].tiling;
}

void ranking_add(const Product *product, Ranking *ranking, Tiling tiling, double nanoseconds) {
  Candidate candidate = {tiling, nanoseconds};
  LIST_PUSH(product->gen->arena, ranking, candidate);
  for (int i = ranking->count - 1; i > 0 && ranking->items[i - 1].nanoseconds > nanoseconds; i--) {
    ranking->items[i] = ranking->items[i - 1];
    ranking->items[i - 1] = candidate;
  }
}
