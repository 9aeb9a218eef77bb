// Epilogues that pair columns. A gate, as in SwiGLU, reads two columns of a GEMM's result that lie far apart, and a
// recurrent cell four. With the columns of the weights interleaved, all fall into one thread's accumulators. The
// epilogue is rewritten to run over those sets, and then has the gate's iteration space, so join.c can merge the gate
// into it.
#include <stdlib.h>

#include "graph/build.h"
#include "plan/planner.h"

enum { MOST_COLUMNS = 4, WARP_COLUMNS = 32, LONGEST_INDEX = 4 };

// The least of the constant distances between the guest's loads of the buffer, or 0.
static int64_t distance_of_loads(const Body *guest, const Buffer *buffer) {
  const Expr *loads[MOST_COLUMNS];
  int64_t least = 0;
  for (int i = 0, count = 0; i < guest->exprs.count; i++) {
    const Expr *expr = guest->exprs.items[i];
    if (expr->kind != EXPR_LOAD || expr->buffer != buffer) continue;
    if (count == COUNT_OF(loads)) return 0;
    for (int j = 0; j < count; j++) {
      Dim distance = dim_sub(expr->index, loads[j]->index);
      if (!dim_is_const(distance)) return 0;
      if (!least || llabs(distance.constant) < least) least = llabs(distance.constant);
    }
    loads[count++] = expr;
  }
  return least;
}

// Whether it follows from literals, sizes and scalars alone, as a loop's position does.
static bool is_scalar(const Expr *expr, int depth) {
  if (expr->kind == EXPR_LOAD) return dim_is(expr->buffer->count, 1);
  if (expr->kind != EXPR_MAP)
    return expr->kind == EXPR_LITERAL || (expr->kind == EXPR_INDEX && !dim_has_index(expr->index));
  for (int i = 0; i < COUNT_OF(expr->operands) && expr->operands[i]; i++)
    if (!depth || !is_scalar(expr->operands[i], depth - 1)) return false;
  return true;
}

bool body_is_uniform(const Body *body) {
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *expr = body->exprs.items[i];
    if (expr->mask || (expr->kind == EXPR_BIND && !is_scalar(expr->operands[0], LONGEST_INDEX))) return false;
  }
  return true;
}

static bool can_reorder_table(const Step *host, const Buffer *table, const int *uses) {
  return !table || (uses[table->id] == 1 && dim_proves_multiple(host->body.axes[2].extent, GPU_SCALE_PANEL));
}

// Whether B consists of whole K-major matrices of weights that no other step reads.
static bool can_reorder_weights(const Step *host, const int *uses) {
  const Matrix *b = &host->gemm.b;
  if (!can_reorder_table(host, b->quant.scales, uses) || !can_reorder_table(host, b->quant.zero_points, uses))
    return false;
  return b->buffer->kind == BUFFER_WEIGHT && uses[b->buffer->id] == 1 && dim_is(b->row_stride, 1) &&
         dim_same(b->buffer->count,
                  dim_mul(dim_mul(host->body.axes[0].extent, host->body.axes[2].extent), b->column_stride));
}

// Every main loop can give a thread two adjacent columns, but four only of dense K-major weights in whole tiles.
static bool can_hold_four(const Step *host) {
  const Matrix *b = &host->gemm.b;
  return host->kind == STEP_MATMUL && b->buffer->kind == BUFFER_WEIGHT && dim_is(b->row_stride, 1) && !b->quant.bits &&
         !b->index.indices && dim_proves_multiple(host->body.axes[2].extent, WARP_COLUMNS);
}

ColumnPairing column_pairing(const Step *host, const Step *guest, const int *uses) {
  const Body *body = &host->body;
  ColumnPairing none = {0};
  if ((host->kind != STEP_MATMUL && host->kind != STEP_CONV) || host->gemm.paired_columns) return none;
  if (!body_is_uniform(body) || host->gemm.image.is_direct || body->stores.count != 1 || guest->body.row_axes)
    return none;
  const Store *store = &body->stores.items[0];
  Dim stride, rest;
  if (!dim_split_linear(store->index, body->axes[2].variable, &stride, &rest) || !dim_is(stride, 1)) return none;
  bool takes_four = dim_same(dim_times(body_point_count(&guest->body, ~0U), MOST_COLUMNS), body_point_count(body, ~0U));
  if (takes_four ? !can_hold_four(host) : !dim_is(body->axes[0].extent, 1)) return none;
  ColumnPairing pairing = {takes_four ? MOST_COLUMNS : 2,
                           store->mask ? 0 : distance_of_loads(&guest->body, store->buffer)};
  if (!pairing.distance || !dim_proves_multiple(body->axes[2].extent, pairing.count * pairing.distance)) return none;
  return pairing.distance == 1 || can_reorder_weights(host, uses) ? pairing : none;
}

// Appends the host's expressions and its store, for one column of each pair.
static void append_side(Planner *planner, Body *paired, const Body *host, Dim column, int side) {
  Arena *arena = planner->plan->arena;
  int first = paired->exprs.count;
  for (int i = 0; i < host->exprs.count; i++) {
    Expr expr = *host->exprs.items[i];
    expr.id += first;
    for (int j = 0; j < COUNT_OF(expr.operands) && expr.operands[j]; j++)
      expr.operands[j] = paired->exprs.items[first + expr.operands[j]->id];
    expr.index = expr.kind == EXPR_ACCUMULATOR ? dim_const(side)
                                               : dim_substitute(expr.index, 1, &host->axes[2].variable, &column);
    LIST_PUSH(arena, &paired->exprs, arena_copy(arena, &expr, sizeof expr));
  }
  Store store = host->stores.items[0];
  store.index = dim_substitute(store.index, 1, &host->axes[2].variable, &column);
  store.value = paired->exprs.items[first + store.value->id];
  LIST_PUSH(arena, &paired->stores, store);
}

Step step_with_paired_columns(Planner *planner, const Step *host, ColumnPairing pairing) {
  int64_t distance = pairing.distance;
  Step step = *host;
  const Axis *axes = host->body.axes;
  Axis pairs = axis_new(planner, dim_div(axes[2].extent, dim_const(pairing.count)));
  step.gemm.paired_columns = pairing.count;
  step.body = (Body){.axis_count = 3, .axes = {axes[0], axes[1], pairs}};
  Dim first =
      dim_add(axis_at(pairs), dim_times(dim_div(axis_at(pairs), dim_const(distance)), (pairing.count - 1) * distance));
  for (int side = 0; side < pairing.count; side++)
    append_side(planner, &step.body, &host->body, dim_plus(first, side * distance), side);
  return step;
}

// `columns` holds the same number of elements for each column of the GEMM, one column after another.
static Node *interleaved(const Step *step, Node *columns, int64_t distance) {
  Dim pairs = dim_mul(step->body.axes[0].extent, step->body.axes[2].extent),
      count = dim_const(step->gemm.paired_columns);
  Dim length = dim_div(shape_count(&columns->shape), dim_mul(pairs, count));
  Shape sides = SHAPE(dim_div(pairs, dim_const(distance)), count, dim_const(distance), length);
  return g_move_axis(g_reshape(columns, sides), 1, 2);
}

static void interleave_table(const Step *step, Buffer *table, int64_t distance) {
  if (!table) return;
  Dim blocks = dim_const(step->gemm.b.quant.block_count), panel = dim_const(GPU_SCALE_PANEL);
  Shape panels = SHAPE(dim_div(table->count, dim_mul(blocks, panel)), blocks, panel);
  Node *columns = g_move_axis(g_reshape(table->recipe, panels), 2, 1);
  table->recipe = g_move_axis(g_reshape(interleaved(step, columns, distance), columns->shape), 1, 2);
}

void interleave_weight_columns(const Step *step, int64_t distance) {
  if (distance == 1) return;
  const Matrix *b = &step->gemm.b;
  b->buffer->recipe = interleaved(step, b->buffer->recipe, distance);
  interleave_table(step, b->quant.scales, distance);
  interleave_table(step, b->quant.zero_points, distance);
}
