// Builds a step's expressions by evaluating each fused node at the coordinates where its user needs it. Equal
// expressions are shared, and stored nodes become loads.
#include <string.h>

#include "plan/planner.h"

static Expr *intern(BodyBuilder *builder, Expr expr) {
  int64_t key[] = {expr.kind,
                   expr.type,
                   expr.op,
                   (intptr_t)expr.operands[0],
                   (intptr_t)expr.operands[1],
                   (intptr_t)expr.operands[2],
                   (intptr_t)expr.mask,
                   expr.literal.integer,
                   expr.index.constant,
                   (intptr_t)expr.index.sum,
                   expr.limit.constant,
                   (intptr_t)expr.limit.sum,
                   (intptr_t)expr.buffer};
  Expr *known = table_get(&builder->exprs, key, sizeof key);
  if (known) return known;
  Arena *arena = builder->planner->plan->arena;
  expr.id = builder->body->exprs.count;
  Expr *made = arena_copy(arena, &expr, sizeof expr);
  LIST_PUSH(arena, &builder->body->exprs, made);
  table_put(builder->planner->arena, &builder->exprs, key, sizeof key, made);
  return made;
}

static Expr *apply(BodyBuilder *builder, MapOp op, DType type, Expr *a, Expr *b, Expr *c) {
  return intern(builder, (Expr){.kind = EXPR_MAP, .type = type, .op = op, .operands = {a, b, c}});
}

// NULL stands for true in masks.
static Expr *both(BodyBuilder *builder, Expr *a, Expr *b) {
  return a && b ? apply(builder, MAP_AND, DT_BOOL, a, b, NULL) : a ? a : b;
}

static bool never_in_range(Dim index, Dim limit) { return dim_high(index) < 0 || dim_proves_le(limit, index); }

static Expr *in_range(BodyBuilder *builder, Dim index, Dim limit) {
  if (dim_low(index) >= 0 && dim_proves_le(dim_plus(index, 1), limit)) return NULL;
  return intern(builder, (Expr){.kind = EXPR_IN_RANGE, .type = DT_BOOL, .index = index, .limit = limit});
}

Expr *body_inside(BodyBuilder *builder, const Shape *at, const Shape *shape, Expr *mask) {
  for (int axis = 0; axis < at->rank; axis++)
    mask = both(builder, mask, in_range(builder, at->dims[axis], shape->dims[axis]));
  return mask;
}

bool load_ignores_crop(const Buffer *buffer, Dim index) {
  return buffer->kind == BUFFER_WEIGHT && dim_low(index) >= 0 && dim_proves_le(dim_plus(index, 1), buffer->count);
}

void body_note_origin(BodyBuilder *builder, const Node *node) {
  if (!node->origin || table_get(&builder->origins, node->origin, strlen(node->origin))) return;
  table_put(builder->planner->arena, &builder->origins, node->origin, strlen(node->origin), builder);
  LIST_PUSH(builder->planner->plan->arena, &builder->step->origins, node->origin);
}

static Expr *pull_padded(BodyBuilder *builder, Node *view, const Shape *at, Expr *mask) {
  Node *source = view->inputs[0];
  Shape source_at = view_source_at(view, at), fill_at = {.rank = view->inputs[1]->shape.rank};
  for (int axis = 0; axis < source_at.rank; axis++)
    if (never_in_range(source_at.dims[axis], source->shape.dims[axis]))
      return body_pull(builder, view->inputs[1], &fill_at, NULL);
  Expr *inside = body_inside(builder, &source_at, &source->shape, NULL);
  Expr *load_mask = both(builder, mask, inside);
  Expr *value = body_pull(builder, source, &source_at, load_mask);
  const Node *fill = view->inputs[1];
  bool is_zero_already =
      fill->prim == PRIM_LITERAL && !fill->literal.integer && value->kind == EXPR_LOAD && value->mask == load_mask;
  if (!inside || is_zero_already) return value;
  return apply(builder, MAP_SELECT, view->type, inside, value, body_pull(builder, view->inputs[1], &fill_at, NULL));
}

static Expr *pull_concat(BodyBuilder *builder, Node *concat, const Shape *at, Expr *mask) {
  int axis = concat->concat_axis;
  Shape part_at = *at;
  Expr *result = NULL;
  for (int i = 0; i < concat->input_count; i++) {
    Dim length = concat->inputs[i]->shape.dims[axis];
    if (!never_in_range(part_at.dims[axis], length)) {
      Expr *inside = in_range(builder, part_at.dims[axis], length);
      Expr *value = body_pull(builder, concat->inputs[i], &part_at, both(builder, mask, inside));
      result = result && inside ? apply(builder, MAP_SELECT, concat->type, inside, value, result) : value;
    }
    part_at.dims[axis] = dim_sub(part_at.dims[axis], length);
  }
  return result ? result : intern(builder, (Expr){.kind = EXPR_LITERAL, .type = concat->type});
}

Shape body_indexed_at(BodyBuilder *builder, Node *node, const Shape *at, Expr *mask) {
  Shape source_at = {.rank = node->inputs[0]->shape.rank};
  for (int axis = 0; axis < source_at.rank; axis++) {
    int operand = node->indexed.operand[axis];
    if (!operand) {
      source_at.dims[axis] = graph_dim_at(node->graph, node->indexed.at.dims[axis], at);
      continue;
    }
    Axis bound = axis_new(builder->planner, node->inputs[0]->shape.dims[axis]);
    Expr *value = body_pull(builder, node->inputs[operand], at, mask);
    bool is_in_range = index_is_within(node->inputs[operand], bound.extent);
    intern(builder, (Expr){.kind = EXPR_BIND,
                           .operands = {value},
                           .mask = mask,
                           .index = bound.variable,
                           .limit = bound.extent,
                           .is_in_range = is_in_range});
    source_at.dims[axis] = bound.variable;
    if (is_in_range) continue;
    const char **origin = &builder->step->origin;
    if (!*origin)
      *origin = node->origin;
    else if (node->origin && !strstr(*origin, node->origin) && strlen(*origin) < 200)
      *origin = arena_printf(builder->planner->plan->arena, "%s or %s", *origin, node->origin);
  }
  return source_at;
}

static Expr *pull_reduce(BodyBuilder *builder, Node *node, const Shape *at, Expr *mask) {
  if (!state_of(builder->planner, node)->is_unrolled) {
    Shape row_at = reduce_row_at(node, at, builder->group);
    Expr *element = body_pull(builder, node->inputs[0], &row_at, NULL);
    return intern(builder,
                  (Expr){.kind = EXPR_REDUCE, .type = node->type, .op = node->reduce.op, .operands = {element}});
  }
  Shape window = reduce_window(node);
  Expr *total = NULL;
  for (int64_t i = 0; i < shape_count(&window).constant; i++) {
    Shape element_at = reduce_window_at(node, at, dim_const(i));
    Expr *element = body_pull(builder, node->inputs[0], &element_at, mask);
    total = total ? apply(builder, node->reduce.op, node->type, total, element, NULL) : element;
    if (i) total->sums_window = node->reduce.op == MAP_ADD;
  }
  return total;
}

static Expr *compute(BodyBuilder *builder, Node *node, const Shape *at, Expr *mask) {
  Expr expr = {.type = node->type};
  Shape source_at;
  switch (node->prim) {
  case PRIM_LITERAL:
    expr.kind = EXPR_LITERAL;
    expr.literal = node->literal;
    break;
  case PRIM_IOTA:
    expr.index = graph_dim_at(node->graph, node->iota, at);
    expr.kind = EXPR_INDEX;
    break;
  case PRIM_MAP:
    expr.kind = EXPR_MAP;
    expr.op = node->op;
    for (int i = 0; i < node->input_count; i++) expr.operands[i] = body_pull(builder, node->inputs[i], at, mask);
    break;
  case PRIM_VIEW:
    if (node->view.kind == VIEW_PAD) return pull_padded(builder, node, at, mask);
    source_at = view_source_at(node, at);
    return body_pull(builder, node->inputs[0], &source_at, mask);
  case PRIM_CONCAT: return pull_concat(builder, node, at, mask);
  case PRIM_GATHER:
    source_at = body_indexed_at(builder, node, at, mask);
    return body_pull(builder, node->inputs[0], &source_at, mask);
  case PRIM_REDUCE: return pull_reduce(builder, node, at, mask);
  default: CHECK(node == builder->group->anchor); expr.kind = EXPR_ACCUMULATOR;
  }
  return intern(builder, expr);
}

Expr *body_pull(BodyBuilder *builder, Node *node, const Shape *at, Expr *mask) {
  int64_t key[2 + 2 * MAX_RANK] = {node->id, (intptr_t)mask};
  for (int axis = 0; axis < at->rank; axis++) {
    key[2 + 2 * axis] = at->dims[axis].constant;
    key[3 + 2 * axis] = (intptr_t)at->dims[axis].sum;
  }
  size_t key_bytes = (size_t)(2 + 2 * at->rank) * sizeof *key;
  Expr *expr = table_get(&builder->pulled, key, key_bytes);
  if (expr) return expr;

  const Place *place = state_of(builder->planner, node)->place;
  if (place && !(node == builder->group->root && builder->group->computes_root)) {
    Dim index = place_index(place, at);
    if (mask && mask == builder->crop && load_ignores_crop(place->buffer, index)) mask = NULL;
    expr = intern(builder,
                  (Expr){.kind = EXPR_LOAD, .type = node->type, .mask = mask, .index = index, .buffer = place->buffer});
  } else {
    expr = compute(builder, node, at, mask);
    if (node->input_count && !node->is_constant) body_note_origin(builder, node);
  }
  table_put(builder->planner->arena, &builder->pulled, key, key_bytes, expr);
  return expr;
}
