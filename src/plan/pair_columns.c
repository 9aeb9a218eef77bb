// Epilogues that pair columns. A gate, as in SwiGLU, reads two columns of a GEMM's result that lie far apart. With the
// columns of the weights interleaved, both fall into one thread's accumulators. The epilogue is rewritten to run over
// pairs, and then has the gate's iteration space, so join.c can merge the gate into it.
#include "graph/build.h"
#include "plan/planner.h"

// The constant distance between the guest's two loads of the buffer, or 0.
static int64_t distance_of_loads(const Body *guest, const Buffer *buffer) {
  const Expr *loads[2];
  int count = 0;
  for (int i = 0; i < guest->exprs.count; i++) {
    const Expr *expr = guest->exprs.items[i];
    if (expr->kind != EXPR_LOAD || expr->buffer != buffer) continue;
    if (count == COUNT_OF(loads)) return 0;
    loads[count++] = expr;
  }
  Dim distance = count == COUNT_OF(loads) ? dim_sub(loads[1]->index, loads[0]->index) : dim_const(0);
  return dim_is_const(distance) ? MAX(distance.constant, -distance.constant) : 0;
}

static bool can_reorder_table(const Step *host, const Buffer *table, const int *uses) {
  return !table || (uses[table->id] == 1 && dim_proves_multiple(host->body.axes[2].extent, GPU_SCALE_PANEL));
}

// Whether B is one K-major matrix of weights that no other step reads.
static bool can_reorder_weights(const Step *host, const int *uses) {
  const Matrix *b = &host->gemm.b;
  if (!can_reorder_table(host, b->quant.scales, uses) || !can_reorder_table(host, b->quant.zero_points, uses))
    return false;
  return b->buffer->kind == BUFFER_WEIGHT && uses[b->buffer->id] == 1 && dim_is(b->row_stride, 1) &&
         dim_same(b->buffer->count, dim_mul(host->body.axes[2].extent, b->column_stride));
}

int64_t column_pair_distance(const Step *host, const Step *guest, const int *uses) {
  const Body *body = &host->body;
  if ((host->kind != STEP_MATMUL && host->kind != STEP_CONV) || host->gemm.pairs_columns) return 0;
  if (!body_is_unconditional(body) || host->gemm.image.is_direct) return 0;
  if (body->stores.count != 1 || guest->body.row_axes || !dim_is(body->axes[0].extent, 1)) return 0;
  const Store *store = &body->stores.items[0];
  Dim stride, rest;
  if (!dim_split_linear(store->index, body->axes[2].variable, &stride, &rest) || !dim_is(stride, 1)) return 0;
  int64_t distance = store->mask ? 0 : distance_of_loads(&guest->body, store->buffer);
  if (!distance || !dim_proves_multiple(body->axes[2].extent, 2 * distance)) return 0;
  return distance == 1 || can_reorder_weights(host, uses) ? distance : 0;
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

Step step_with_paired_columns(Planner *planner, const Step *host, int64_t distance) {
  Step step = *host;
  const Axis *axes = host->body.axes;
  Axis pairs = axis_new(planner, dim_div(axes[2].extent, dim_const(2)));
  step.gemm.pairs_columns = true;
  step.body = (Body){.axis_count = 3, .axes = {axes[0], axes[1], pairs}};
  Dim first = dim_add(axis_at(pairs), dim_times(dim_div(axis_at(pairs), dim_const(distance)), distance));
  for (int side = 0; side < 2; side++)
    append_side(planner, &step.body, &host->body, dim_plus(first, side * distance), side);
  return step;
}

// `columns` holds the same number of elements for each column of the GEMM, one column after another.
static Node *interleaved(const Step *step, Node *columns, int64_t distance) {
  Dim pairs = step->body.axes[2].extent, length = dim_div(shape_count(&columns->shape), dim_times(pairs, 2));
  Shape sides = SHAPE(dim_div(pairs, dim_const(distance)), dim_const(2), dim_const(distance), length);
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
