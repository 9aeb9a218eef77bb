// Decides which float32 weights are split into halves ahead of time, and builds their recipes.
#include <math.h>

#include "graph/build.h"
#include "plan/planner.h"
#include "plan/split/weight_spread.h"

enum { EXPONENT_BIAS = 127, FEWEST_SPLIT_ROWS = 32 };
// Two halves hold a value to within 2^-39 of the largest. At this spread, that is still 2^-26 of a typical weight.
enum { MAX_SPLIT_SPREAD = 13 };
// Half sums of corrections lose the last bits of subnormal inputs, which weights above this power of two would show.
enum { LARGEST_FOR_HALF_SUMS = 7 };

// With fewer rows, a GEMV would read another copy of the weights. Only a model of up to this size may risk holding
// both, and a GeForce has less room for that.
static int64_t most_bytes_held_twice(const Target *target) {
  return (int64_t)(target->family->doubles_half_sums ? 1536 : 4096) << 20;
}

static bool has_rows_for_split(const Planner *planner, const Node *gemm) {
  if (gemm->prim == PRIM_CONV) return true;
  Dim rows = node_dim(gemm, -2);
  if (dim_low(rows) >= FEWEST_SPLIT_ROWS || dim_high(rows) < FEWEST_SPLIT_ROWS)
    return dim_low(rows) >= FEWEST_SPLIT_ROWS;
  int64_t bytes = 0;
  for (int i = 0; i < planner->nodes.count; i++)
    if (planner->nodes.items[i]->prim == PRIM_CONSTANT) bytes += (int64_t)constant_bytes(planner->nodes.items[i]);
  Dim fewest = dim_const(FEWEST_SPLIT_ROWS);
  return bytes <= most_bytes_held_twice(&planner->plan->target) && dim_expect_le(fewest, rows) &&
         dim_prefer_le(fewest, rows);
}

// cp.async runs on from one filter tap to the next, and fills A with zeros past K. A few more weights then complete the
// last block.
static bool fills_blocks(const Target *target, const Node *gemm, const Node *weights) {
  enum { WASTE = 6 };
  if (target->is_portable || target->has_wgmma)
    return dim_proves_multiple(node_dim(gemm->inputs[1], gemm->prim == PRIM_CONV ? -1 : -2), SPLIT_BLOCK);
  int64_t k = node_dim(weights, -2).constant;
  return round_up(k, SPLIT_BLOCK) - k <= k / WASTE;
}

int split_exponent_for(const Planner *planner, const Node *gemm, const Node *weights) {
  const Target *target = &planner->plan->target;
  if (!target_splits_into_halves(target, planner->plan->precision)) return 0;
  WeightSpread spread;
  if (!fills_blocks(target, gemm, weights) || !has_rows_for_split(planner, gemm) || !weight_spread_of(weights, &spread))
    return 0;
  // The kernels take 2^(largest - 2 * SPLIT_TOP_EXPONENT) for a normal number of at most 1.
  int unit = spread.largest - 2 * SPLIT_TOP_EXPONENT;
  bool fits = unit <= 0 && unit > -EXPONENT_BIAS && spread.largest - spread.typical <= MAX_SPLIT_SPREAD;
  if (target->family->doubles_half_sums && spread.largest > LARGEST_FOR_HALF_SUMS) return 0;
  return fits ? spread.largest + EXPONENT_BIAS : 0;
}

Buffer *pack_split(Planner *planner, Node *columns, int exponent) {
  Dim k = node_dim(columns, -1);
  columns = g_pad(columns, columns->shape.rank - 1, dim_const(0), dim_sub(dim_round_up(k, SPLIT_BLOCK), k), NULL);
  Dim count = shape_count(&columns->shape), blocks = dim_div(count, dim_const(SPLIT_BLOCK));
  Node *quads = g_reshape(columns, SHAPE(blocks, dim_const(2), dim_const(2), dim_const(SPLIT_BLOCK / 4)));
  if (!planner->plan->target.is_portable) quads = g_move_axis(quads, 2, 3);
  Node *x = g_reshape(quads, SHAPE(blocks, dim_const(SPLIT_BLOCK)));
  x = g_with_number(MAP_MUL, x, ldexp(1, SPLIT_TOP_EXPONENT + EXPONENT_BIAS - exponent));
  Node *high = g_cast(x, DT_F16), *parts[] = {high, g_cast(g_sub(x, g_cast(high, DT_F32)), DT_F16)};
  // Loaders move these bytes as if they were the float32 weights.
  Buffer *buffer = weight_buffer(planner, g_concat(parts, 2, 1));
  buffer->type = DT_F32;
  buffer->count = count;
  return buffer;
}
