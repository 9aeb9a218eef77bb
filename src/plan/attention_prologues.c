// Prologue fusion for decoding attention. The steps that make a token's queries and put its key and value into the
// caches, with their norms and RoPE, are so brief that their launch costs more than their work. The attention kernel
// therefore runs them itself, each workgroup for its own head.
//
// A map that would copy all the keys or values, such as from a quantised cache, becomes a function that the kernel
// evaluates as it loads them.
#include <string.h>

#include "plan/planner.h"
#include "target/attention_limits.h"

enum { LANES = 32, MAX_PROLOGUE_EXPRS = 100 };

static bool decodes(const Plan *plan, const Step *step) {
  const AttentionDesc *desc = &step->attention;
  if (step->kind != STEP_ATTENTION || !plan->sizes_change_each_run) return false;
  if (!allows_dense_gemv(plan->kernel_options) || desc->k.buffer->type != desc->v.buffer->type) return false;
  if (!dim_is_const(desc->queries) || desc->queries.constant > attention_decoding_queries(&plan->target)) return false;
  return dim_is_const(desc->head_dim) && dim_is_const(desc->value_dim) &&
         attention_can_decode(&plan->target, desc->v.buffer->type, desc->head_dim.constant) &&
         attention_can_decode(&plan->target, desc->v.buffer->type, desc->value_dim.constant);
}

static bool writes(const Step *step, const Buffer *buffer) {
  for (int i = 0; i < step->accesses.count; i++)
    if (step->accesses.items[i].mode != ACCESS_READ &&
        buffer_base(step->accesses.items[i].buffer) == buffer_base(buffer))
      return true;
  return false;
}

// Returns the number of steps that write the buffer, and sets `last` to the last of them.
static int count_writers(const Plan *plan, const Buffer *buffer, int *last) {
  int count = 0;
  for (int i = 0; i < plan->steps.count; i++) {
    if (!writes(plan->steps.items[i], buffer)) continue;
    *last = i;
    count++;
  }
  return count;
}

// Whether a warp can take a row of that length, with one vector in each lane.
static bool has_rows_of(const Body *body, int64_t length) {
  int width = 1, axis = body->axis_count;
  while ((int64_t)width * LANES < length) width *= 2;
  int64_t reduced = 1;
  for (; axis > 0 && body->row_axes >> (axis - 1) & 1U; axis--) reduced *= dim_hint(body->axes[axis - 1].extent);
  for (int i = MIN(axis, 1); i < body->axis_count; i++)
    if (!dim_is_const(body->axes[i].extent)) return false;
  return dim_proves_multiple(body->axes[body->axis_count - 1].extent, width) &&
         (!body->row_axes || (reduced == length && !(body->row_axes & ((1U << axis) - 1))));
}

// Rewrites an index of the body in terms of the position of a point among all of them.
static Dim at_position(const Body *body, Dim index, Dim position) {
  Dim variables[2 * MAX_RANK], values[2 * MAX_RANK], inner = dim_const(1);
  for (int axis = body->axis_count - 1; axis >= 0; axis--) {
    variables[axis] = body->axes[axis].variable;
    values[axis] = dim_div(position, inner);
    if (axis) values[axis] = dim_mod(values[axis], body->axes[axis].extent);
    inner = dim_mul(inner, body->axes[axis].extent);
  }
  return dim_substitute(index, body->axis_count, variables, values);
}

// Returns the position of a point among all of the body's, and sets their number.
static Dim point_position(const Body *body, Dim *count) {
  Dim position = dim_const(0);
  *count = dim_const(1);
  for (int axis = 0; axis < body->axis_count; axis++) {
    position = dim_add(dim_mul(position, body->axes[axis].extent), axis_at(body->axes[axis]));
    *count = dim_mul(*count, body->axes[axis].extent);
  }
  return position;
}

// A body without expressions, over the attention step's heads and the rows and columns of a matrix.
static Body over_heads(Planner *planner, const Step *attention, Dim rows, Dim columns) {
  const Axis *axes = attention->body.axes;
  Body body = {ATTENTION_AXES, .axes = {axes[ATTENTION_AXIS_BATCH], axes[ATTENTION_AXIS_HEAD]}};
  body.axes[2] = axis_new(planner, rows);
  body.axes[3] = axis_new(planner, columns);
  return body;
}

// Whether the step's points, taken in order, are `rows` rows of each head's matrix in turn. The one new row of a
// cache is its last, or a scatter chooses it by an index from data.
static bool fills_heads(Planner *planner, const Step *step, const Step *attention, const Matrix *matrix, Dim rows,
                        Dim columns) {
  const Body *body = &step->body;
  if (!has_rows_of(body, columns.constant)) return false;
  Body heads = over_heads(planner, attention, rows, columns);
  Dim points, own_points, position = point_position(&heads, &points);
  point_position(body, &own_points);
  if (!dim_same(points, own_points)) return false;
  Dim row = axis_at(heads.axes[2]), column = axis_at(heads.axes[3]);
  Dim index = at_position(body, body->stores.items[0].index, position);
  Dim row_start = dim_sub(dim_sub(index, matrix->offset), column);
  if (matrix != &attention->attention.q) row = dim_plus(attention->attention.keys, -1);
  if (step->kind == STEP_MAP) return dim_same(row_start, dim_mul(row, matrix->row_stride));
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *bind = body->exprs.items[i];
    if (bind->kind != EXPR_BIND || !dim_same(row_start, dim_mul(bind->index, matrix->row_stride))) continue;
    const Expr *source = bind->operands[0];
    while (source->kind == EXPR_MAP && !source->operands[1]) source = source->operands[0];
    return source->kind == EXPR_LOAD && !source->mask && !dim_uses(at_position(body, source->index, position), column);
  }
  return false;
}

// Whether step `from` can wait until step `to` runs.
static bool can_delay(const Plan *plan, int from, int to) {
  for (int i = from + 1; i < to; i++) {
    const Step *between = plan->steps.items[i];
    for (int j = 0; j < between->dependencies.count; j++)
      if (between->dependencies.items[j] == from) return false;
  }
  return true;
}

static bool is_read_by(const Body *body, const Buffer *buffer) {
  for (int i = 0; i < body->exprs.count; i++)
    if (body->exprs.items[i]->buffer == buffer) return true;
  return false;
}

// Whether the attention step reads the matrix's buffer only as that operand.
static bool is_only_operand(const Step *attention, const Matrix *matrix) {
  const AttentionDesc *desc = &attention->attention;
  const Buffer *buffer = matrix->buffer;
  for (int i = 0; i < ATTENTION_INPUTS; i++)
    if (desc->functions[i] && is_read_by(&desc->functions[i]->body, buffer)) return false;
  return !is_read_by(&attention->body, buffer) &&
         (desc->q.buffer == buffer) + (desc->k.buffer == buffer) + (desc->v.buffer == buffer) == 1;
}

static Dim operand_columns(const AttentionDesc *desc, int operand) {
  return operand == ATTENTION_INPUT_V ? desc->value_dim : desc->head_dim;
}

// Whether the step does nothing but write that matrix, and may move into the attention step.
static bool can_move_into(const Plan *plan, int writer, int reader, const Matrix *matrix) {
  const Step *step = plan->steps.items[writer], *attention = plan->steps.items[reader];
  if (writer > reader || (step->kind != STEP_MAP && step->kind != STEP_SCATTER) || step->region || attention->region)
    return false;
  if (step->body.stores.count != 1 || step->body.exprs.count > MAX_PROLOGUE_EXPRS) return false;
  const Store *store = &step->body.stores.items[0];
  if (store->buffer != matrix->buffer || store->once_per_row || store->combine != MAP_NONE) return false;
  if (step->origin && attention->origin && strcmp(step->origin, attention->origin) != 0) return false;
  return is_only_operand(attention, matrix) && can_delay(plan, writer, reader);
}

// The map as a function of the operand's coordinates, or NULL unless it fills its buffer in order. It takes over the
// map's expressions.
static const ElementFunction *as_function(Planner *planner, const Step *map, const Step *attention, int operand) {
  const AttentionDesc *desc = &attention->attention;
  const Matrix *matrix = attention_matrix(desc, operand);
  const Store *store = &map->body.stores.items[0];
  Dim points;
  if (map->body.row_axes || !dim_same(store->index, point_position(&map->body, &points))) return NULL;
  ElementFunction function = {over_heads(planner, attention, desc->keys, operand_columns(desc, operand)), store->value};
  const Axis *axes = function.body.axes;
  Dim position = dim_add(dim_add(matrix->offset, dim_mul(axis_at(axes[2]), matrix->row_stride)), axis_at(axes[3]));
  function.body.exprs = map->body.exprs;
  for (int i = 0; i < map->body.exprs.count; i++)
    map->body.exprs.items[i]->index = at_position(&map->body, map->body.exprs.items[i]->index, position);
  matrix->buffer->count = dim_const(1);
  return arena_copy(planner->plan->arena, &function, sizeof function);
}

// `is_private` says that the step fills a temporary which only the attention step reads.
static bool try_to_attach(Planner *planner, const Step *step, Step *attention, int operand, bool is_private) {
  AttentionDesc *desc = &attention->attention;
  const Matrix *matrix = attention_matrix(desc, operand);
  bool is_query = operand == ATTENTION_INPUT_Q;
  if (!is_query && desc->functions[ATTENTION_INPUT_KEY_ROWS]) return false;
  if (!is_query && is_private) {
    desc->computed[operand] = as_function(planner, step, attention, operand);
    return desc->computed[operand];
  }
  if (is_query ? !is_private : !matrix->buffer->alias) return false;
  Dim rows = is_query ? desc->queries : dim_const(1);
  if (fills_heads(planner, step, attention, matrix, rows, operand_columns(desc, operand)))
    desc->prologues[operand] = step;
  return desc->prologues[operand];
}

static void attach_prologues(Planner *planner, int reader, const int *uses, bool *is_attached) {
  Plan *plan = planner->plan;
  Step *attention = plan->steps.items[reader];
  AttentionDesc *desc = &attention->attention;
  for (int operand = ATTENTION_INPUT_Q; operand <= ATTENTION_INPUT_V; operand++) {
    const Matrix *matrix = attention_matrix(desc, operand);
    int writer = 0;
    if (count_writers(plan, matrix->buffer, &writer) != 1 || !can_move_into(plan, writer, reader, matrix)) continue;
    const Step *step = plan->steps.items[writer];
    bool is_private =
        step->kind == STEP_MAP && matrix->buffer->kind == BUFFER_TEMPORARY && uses[matrix->buffer->id] == 2;
    if (!try_to_attach(planner, step, attention, operand, is_private)) continue;
    if (step->origin) attention->origin = step->origin;
    step_add_origins(plan, attention, step);
    is_attached[writer] = true;
  }
}

void steps_attach_attention_prologues(Planner *planner) {
  Plan *plan = planner->plan;
  if (!plan->sizes_change_each_run) return;
  plan_find_dependencies(plan, planner->arena);
  const int *uses = count_buffer_uses(planner);
  bool *is_attached = NEW(planner->arena, bool, plan->steps.count);
  for (int i = 0; i < plan->steps.count; i++) {
    if (!decodes(plan, plan->steps.items[i])) continue;
    plan->steps.items[i]->attention.decodes = true;
    attach_prologues(planner, i, uses, is_attached);
  }
  int kept = 0;
  for (int i = 0; i < plan->steps.count; i++)
    if (!is_attached[i]) plan->steps.items[kept++] = plan->steps.items[i];
  plan->steps.count = kept;
}
