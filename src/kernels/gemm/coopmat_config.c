// Chooses the tiling of a product on cooperative matrices.
#include "kernels/gemm/mma_sync.h"
#include "kernels/primitives/coopmat.h"

enum { MAX_SPLIT = 8, MAX_ROUND_LOADS = 12, MAX_THREAD_SUMS = 128, MAX_SLABS = 4 };
enum { DRIVER_SHARED_BYTES = 8 << 10 }; // what it keeps for matrices that span a group

static bool subgroup_tiling_fits(const Product *product, const Tiling *t) {
  const Target *target = product->gen->target;
  MatrixSides unit = target->subgroup_matrix;
  int threads = subgroup_loop_threads(product, t), row_step = threads / SLAB_PIECES;
  int64_t slabs = dim_hint(product_slabs(product, t->loop)), part = round_up(ceil_div(slabs, t->split), t->stages);
  int loads = t->stages * (t->rows + t->columns) / row_step, narrowness = MAX(SUBGROUP / target->subgroup_size, 1);
  int room = target->group_shared_bytes - (t->team ? DRIVER_SHARED_BYTES : 0);
  if (threads > target->max_threads || subgroup_loop_shared_bytes(t) > room) return false;
  if (t->team && product->b_is_transposed && t->columns > PANEL_COLUMNS) return false;
  if (t->rows % row_step || t->columns % row_step || MAX(t->rows, t->columns) > MAX_THREAD_ROWS * row_step)
    return false;
  if (t->rows / t->down % unit.rows || t->columns / t->across % unit.columns) return false;
  if (t->down * t->across > 12 && target->subgroup_size >= SUBGROUP) return false; // so many suit only narrow subgroups
  if (product->b_is_transposed && (t->columns % PANEL_COLUMNS || PANEL_COLUMNS % row_step)) return false;
  if (t->rows * t->columns * t->slices > MAX_THREAD_SUMS * threads) return false;
  if (target->is_software && (t->rows / t->down * (t->columns / t->across) > 512 || loads > 24)) return false;
  if (t->stages > 1 && (loads > MAX_ROUND_LOADS * narrowness || t->stages > ceil_div(slabs, t->split))) return false;
  return t->split == 1 || part * (t->split - 1) < slabs;
}

static void consider_splits(const Product *product, Ranking *ranking, Tiling t) {
  int most = tiling_tile_count(product, &t) <= product->gen->target->units ? MAX_SPLIT : 1;
  for (t.split = 1; t.split <= most; t.split += t.split < 4 ? 1 : 2) {
    Candidate best = {0};
    for (t.stages = 1; t.stages <= MAX_SLABS; t.stages++) {
      if (!subgroup_tiling_fits(product, &t)) continue;
      Candidate candidate = {t, matrix_tiling_cost(product, &t)};
      if (!best.tiling.stages || candidate.nanoseconds < best.nanoseconds) best = candidate;
    }
    if (best.tiling.stages) ranking_add(product, ranking, best.tiling, best.nanoseconds);
  }
}

static void consider_subgroups(const Product *product, Ranking *ranking) {
  // Rows, columns, down, across, slices. Sides of 48 and its multiples let more products fill the card in one wave.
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
    consider_splits(product, ranking,
                    (Tiling){LOOP_SUBGROUPS, shape[0], shape[1], shape[2], shape[3], shape[4], .split = 1});
  }
}

static bool has_team(const Product *product, int team) { return product->gen->target->group_matrix[team > 4].rows; }

static void consider_staged_groups(const Product *product, Ranking *ranking) {
  // Rows, columns, subgroups.
  static const int SHAPES[][3] = {{128, 64, 8}, {128, 64, 4}, {64, 128, 8}, {64, 64, 8},
                                  {64, 64, 4},  {64, 32, 4},  {32, 64, 4},  {32, 32, 4}};
  for (int i = 0; i < COUNT_OF(SHAPES); i++)
    if (has_team(product, SHAPES[i][2]))
      consider_splits(product, ranking,
                      (Tiling){LOOP_SUBGROUPS, SHAPES[i][0], SHAPES[i][1], 1, 1, 1, .team = SHAPES[i][2]});
}

static void consider_tensor_loads(const Product *product, Ranking *ranking) {
  // Rows, columns, subgroups, steps of depth.
  static const int SHAPES[][4] = {{128, 256, 8, 2}, {256, 128, 8, 1}, {128, 128, 8, 2},
                                  {128, 128, 4, 1}, {64, 64, 4, 4},   {32, 32, 4, 4}};
  for (int i = 0; i < COUNT_OF(SHAPES); i++) {
    Tiling t = {LOOP_GROUP, SHAPES[i][0], SHAPES[i][1], 1, 1, 1, SHAPES[i][3], .split = 1, .team = SHAPES[i][2]};
    if (has_team(product, t.team)) ranking_add(product, ranking, t, matrix_tiling_cost(product, &t));
  }
}

Tiling matrix_tiling_choose(const Product *product) {
  Ranking ranking = {0};
  if (group_loop_suits(product)) consider_tensor_loads(product, &ranking);
  if (!product->gen->target->insists_on_group_matrices)
    consider_subgroups(product, &ranking);
  else if (!ranking.count || !product_packed_bits(product))
    consider_staged_groups(product, &ranking);
  return ranking_choice(product, &ranking);
}
