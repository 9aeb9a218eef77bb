// The rule by which each primitive is rebuilt at the upper bounds of its sizes.
#include "onnx/lower/padding.h"

#include <math.h>

#include "graph/loop.h"
#include "onnx/lower/compose.h"

enum { MOST_ELEMENTS = 1 << 24, WORK_PER_SORTED = 16 };
// The multiply-adds that count as one operation. Few rows leave a GEMM far from its peak, but a cap is seldom far off.
enum { MULTIPLY_ADDS_PER_WORK = 8, CAPPED_MULTIPLY_ADDS_PER_WORK = 64 };

static _Noreturn void refuse(void) { fail(ERROR_UNSUPPORTED, "it has no padded form, or too large a one"); }

static const DataSize *size_of_atom(const Padding *padding, const DimAtom *atom) {
  const DataSize *size = padding->sizes.items;
  while (dim_as_atom(size->size) != atom) size++;
  return size;
}

static Dim bound_of(const Padding *padding, Dim dim, bool is_upper);

static Dim atom_bound(const Padding *padding, const DimAtom *atom, bool is_upper) {
  if (!atom->has_data) return dim_of_atom(atom);
  if (atom->kind == ATOM_SIZE) return is_upper ? size_of_atom(padding, atom)->bound : dim_const(0);
  Dim a = bound_of(padding, atom->a, is_upper);
  if (atom->kind != ATOM_DIV)
    return (atom->kind == ATOM_MIN ? dim_min : dim_max)(a, bound_of(padding, atom->b, is_upper));
  if (dim_has_data(atom->b)) refuse();
  return dim_div(a, atom->b);
}

static Dim bound_of(const Padding *padding, Dim dim, bool is_upper) {
  if (!dim_has_data(dim)) return dim;
  Dim sum = dim_const(dim.constant);
  for (const DimTerm *term = dim.sum->terms; term < dim.sum->terms + dim.sum->count; term++) {
    Dim product = dim_const(term->factor);
    for (int i = 0; i < term->product->count; i++) {
      const DimAtom *atom = term->product->atoms[i];
      if (atom->low < 0 && term->product->count > 1) refuse();
      product = dim_mul(product, atom_bound(padding, atom, is_upper == (term->factor > 0)));
    }
    sum = dim_add(sum, product);
  }
  return sum;
}

Shape padding_bounds(const Padding *padding, const Shape *shape) {
  Shape bounds = *shape;
  for (int axis = 0; axis < shape->rank; axis++) bounds.dims[axis] = bound_of(padding, shape->dims[axis], true);
  return bounds;
}

// The hint of a size from data is its bound.
static bool cuts_off(Dim limit, Dim count) { return !dim_has_data(limit) && dim_hint(limit) < dim_hint(count); }

static bool is_capped(const Padding *padding, Dim dim) {
  for (int i = 0; dim.sum && i < dim.sum->count; i++) {
    for (int j = 0; j < dim.sum->terms[i].product->count; j++) {
      const DimAtom *atom = dim.sum->terms[i].product->atoms[j];
      if (!atom->has_data || (atom->kind == ATOM_MIN && (cuts_off(atom->a, atom->b) || cuts_off(atom->b, atom->a))))
        continue;
      if (atom->kind == ATOM_SIZE ? !size_of_atom(padding, atom)->is_capped
                                  : !is_capped(padding, atom->a) || !is_capped(padding, atom->b))
        return false;
    }
  }
  return true;
}

// Whether `needed` is sure to be 0 where `count` is.
static bool vanishes_with(Dim needed, Dim count) {
  if (dim_proves_le(needed, count) || dim_same(dim_mul(dim_div(needed, count), count), needed)) return true;
  return dim_as_atom(count) && dim_is(dim_substitute(needed, 1, &count, &(Dim){0}), 0);
}

void padding_require_some(Padding *padding, Dim count, Dim needed, const char *problem) {
  if (!dim_has_data(count) || dim_low(count) > 0 || vanishes_with(needed, count)) return;
  Graph *graph = padding->graph;
  CountRule rule = {dim_sub(count, dim_min(needed, dim_const(1))),
                    arena_printf(graph->arena, "node '%s': %s", graph->origin, problem)};
  LIST_PUSH(graph->arena, &padding->rules, rule);
}

Dim padding_add_size(Padding *padding, Node *count, Dim bound, bool is_cap, const char *name) {
  for (int i = 0; i < padding->sizes.count; i++)
    if (padding->sizes.items[i].source == count) return padding->sizes.items[i].size;
  if (!padding->sizes.count) padding->first_id = padding->graph->node_count;
  DataSize size = {.bound = bound_of(padding, bound, true),
                   .source = count,
                   .is_capped = is_cap || (dim_has_data(bound) && is_capped(padding, bound))};
  size.count = g_cast(g_reshape(padding_apply(padding, count), (Shape){0}), DT_I64);
  size.size = dim_data_size(padding->graph->dims, name, size.bound);
  LIST_PUSH(padding->graph->arena, &padding->sizes, size);
  return size.size;
}

static Node *value_of(const Padding *padding, Dim dim, const Shape *bounds, DType type);

static Node *atom_value(const Padding *padding, const DimAtom *atom, const Shape *bounds, DType type) {
  if (!atom->has_data) return value_of(padding, dim_of_atom(atom), bounds, type);
  if (atom->kind == ATOM_SIZE) return g_cast(size_of_atom(padding, atom)->count, type);
  Node *a = value_of(padding, atom->a, bounds, type), *b = value_of(padding, atom->b, bounds, type);
  if (atom->kind != ATOM_DIV) return g_binary(atom->kind == ATOM_MIN ? MAP_MIN : MAP_MAX, a, b);
  b = g_with_number(MAP_MAX, b, 1);
  if (atom->low < 0) a = g_select(g_with_number(MAP_LT, a, 0), g_sub(g_with_number(MAP_ADD, a, 1), b), a);
  return g_div(a, b);
}

// A node that computes a size, or a coordinate in terms of graph_axis. It broadcasts to `bounds`.
static Node *value_of(const Padding *padding, Dim dim, const Shape *bounds, DType type) {
  Graph *graph = padding->graph;
  Node *sum = NULL;
  Dim plain = dim;
  for (int i = 0; dim.sum && i < dim.sum->count; i++) {
    DimTerm term = dim.sum->terms[i];
    if (!dim_has_data(dim_of_term(term))) continue;
    plain = dim_sub(plain, dim_of_term(term));
    Node *product = g_literal(graph, type, (Shape){0}, (Scalar){.integer = term.factor});
    for (int j = 0; j < term.product->count; j++)
      product = g_mul(atom_value(padding, term.product->atoms[j], bounds, type), product);
    sum = sum ? g_add(sum, product) : product;
  }
  Shape shape = dim_has_index(plain) ? *bounds : (Shape){0};
  for (int axis = 0; axis < shape.rank; axis++)
    if (!dim_uses(plain, graph_axis(graph, axis))) shape.dims[axis] = dim_const(1);
  Node *rest = g_cast(g_iota(graph, shape, plain), type);
  return sum ? g_add(sum, rest) : rest;
}

static Node *both(Node *mask, Node *other) { return mask ? g_binary(MAP_AND, mask, other) : other; }

// Which elements of a padded tensor are true ones along these axes. NULL stands for all.
static Node *true_elements(const Padding *padding, const Shape *shape, unsigned axes) {
  Shape bounds = padding_bounds(padding, shape);
  Node *mask = NULL;
  for (int axis = 0; axis < shape->rank; axis++)
    if (axes >> axis & 1U && dim_has_data(shape->dims[axis]))
      mask = both(mask, g_binary(MAP_LT, value_of(padding, graph_axis(padding->graph, axis), &bounds, DT_I32),
                                 value_of(padding, shape->dims[axis], &bounds, DT_I32)));
  return mask;
}

// The padded node with `fill` in its padding along these axes.
static Node *filled(Padding *padding, Node *node, unsigned axes, Scalar fill) {
  Node *mask = true_elements(padding, &node->shape, axes), *padded = padding_apply(padding, node);
  return mask ? g_select(mask, padded, g_literal(node->graph, node->type, (Shape){0}, fill)) : padded;
}

// Equal sizes may have unequal bounds. The difference is padding.
static Node *resized(Node *x, Shape shape) {
  return shape_same(&x->shape, &shape) ? x : g_padded_view(x, shape, graph_axes(x->graph, shape.rank), NULL);
}

// Keeps a coordinate inside an axis for the padding too.
static Dim confined(const Graph *graph, Dim at, const Shape *bounds, Dim size) {
  Shape indices = {0};
  for (int axis = 0; axis < bounds->rank; axis++) shape_push(&indices, dim_index(graph->dims, bounds->dims[axis]));
  Dim ranged = graph_dim_at(graph, at, &indices), last = dim_plus(size, -1);
  if (dim_low(ranged) < 0) at = dim_max(at, dim_const(0));
  return dim_proves_le(ranged, last) ? at : dim_min(at, last);
}

// Where a padded view, gather or scatter reads or writes.
typedef struct Coordinates {
  Shape at;
  Node *indices[MAX_RANK];
} Coordinates;

static void set_coordinate(const Padding *padding, Coordinates *place, int axis, const Shape *bounds, Dim size) {
  Dim at = place->at.dims[axis];
  place->at.dims[axis] = dim_has_data(at) ? dim_const(0) : confined(padding->graph, at, bounds, size);
  if (dim_has_data(at)) place->indices[axis] = clamped_index(value_of(padding, at, bounds, DT_I32), size);
}

static Node *read_at(const Padding *padding, Node *source, const Shape *bounds, Shape at) {
  Coordinates place = {.at = at};
  for (int axis = 0; axis < at.rank; axis++) set_coordinate(padding, &place, axis, bounds, node_dim(source, axis));
  return g_gather(source, *bounds, place.at, place.indices);
}

// A view that has elements, such as a Pad by the edge, cannot take them from an empty axis.
static void require_source(Padding *padding, const Node *view, Dim size) {
  if (!dim_has_data(size)) return;
  for (int axis = 0; axis < view->shape.rank; axis++)
    if (vanishes_with(node_dim(view, axis), size)) return;
  padding_require_some(padding, size, shape_count(&view->shape), "cannot take elements from an empty tensor");
}

static Node *pad_view(Padding *padding, const Node *view, Node *const *inputs, const Shape *bounds) {
  Graph *graph = padding->graph;
  if (view->view.kind == VIEW_TRANSPOSE) return g_transpose(inputs[0], view->view.order);
  Shape axes = graph_axes(graph, bounds->rank), at = view_source_at(view, &axes);
  if (view->view.kind == VIEW_RESHAPE && dim_same(shape_count(bounds), shape_count(&inputs[0]->shape))) {
    Shape padded_at = shape_remap(bounds, &axes, &inputs[0]->shape);
    if (shape_same(&at, &padded_at)) return g_reshape(inputs[0], *bounds);
  }
  for (int axis = 0; view->view.kind == VIEW_INDEX && axis < at.rank; axis++)
    require_source(padding, view, node_dim(view->inputs[0], axis));
  Node *read = read_at(padding, inputs[0], bounds, at), *is_inside = NULL;
  for (int axis = 0; view->view.kind == VIEW_PAD && axis < at.rank; axis++) {
    Dim size = node_dim(view->inputs[0], axis);
    if (dim_same(at.dims[axis], graph_axis(graph, axis)) && dim_same(size, node_dim(view, axis))) continue;
    Node *index = value_of(padding, at.dims[axis], bounds, DT_I32);
    is_inside = both(is_inside, g_binary(MAP_LE, number_like(index, 0), index));
    is_inside = both(is_inside, g_binary(MAP_LT, index, value_of(padding, size, bounds, DT_I32)));
  }
  return is_inside ? g_select(is_inside, read, inputs[1]) : read;
}

// Joins the padded parts, and then skips the padding of each.
static Node *pad_concat(Padding *padding, const Node *concat, Node *const *inputs, const Shape *bounds) {
  Graph *graph = padding->graph;
  int axis = concat->concat_axis;
  Node *whole = g_concat(inputs, concat->input_count, axis), *indices[MAX_RANK] = {0};
  Node *position = value_of(padding, graph_axis(graph, axis), bounds, DT_I32), *index = position;
  Node *end = g_number(graph, DT_I32, 0);
  for (int i = 0; i + 1 < concat->input_count; i++) {
    Dim length = node_dim(concat->inputs[i], axis);
    Node *size = value_of(padding, length, bounds, DT_I32);
    end = g_add(end, size);
    if (!dim_has_data(length)) continue;
    Node *gap = g_sub(dim_as(graph, node_dim(inputs[i], axis), DT_I32), size);
    index = g_add(index, g_select(g_binary(MAP_LE, end, position), gap, number_like(gap, 0)));
  }
  if (index == position) return whole;
  indices[axis] = clamped_index(index, node_dim(whole, axis));
  return g_gather(whole, *bounds, graph_axes(graph, bounds->rank), indices);
}

// An index that counts from the start. One outside the true size becomes one that the run will report.
static Node *checked_index(const Padding *padding, Node *index, Dim size) {
  index = g_cast(index, DT_I64);
  Node *count = value_of(padding, size, &index->shape, DT_I64);
  index = g_select(g_with_number(MAP_LT, index, 0), g_add(index, count), index);
  Node *is_inside = both(g_binary(MAP_LE, number_like(index, 0), index), g_binary(MAP_LT, index, count));
  return g_select(is_inside, index, number_like(index, INT32_MAX));
}

// The padding's indices become 0. Those along `checked_axis` are checked even if its size is known.
static Coordinates indexed_coordinates(const Padding *padding, const Node *node, Node *const *inputs,
                                       const Shape *shape, int checked_axis) {
  Shape bounds = padding_bounds(padding, shape);
  Node *is_true = true_elements(padding, shape, ~0U);
  Coordinates place = {.at = node->indexed.at};
  for (int axis = 0; axis < place.at.rank; axis++) {
    if (!node->indexed.operand[axis]) {
      set_coordinate(padding, &place, axis, &bounds, node_dim(inputs[0], axis));
      continue;
    }
    Node *index = inputs[node->indexed.operand[axis]];
    Dim size = node_dim(node->inputs[0], axis);
    index = g_narrow(index, node_varying_axes(index));
    if (dim_has_data(size) || axis == checked_axis) index = checked_index(padding, index, size);
    place.indices[axis] = is_true ? g_select(is_true, index, number_like(index, 0)) : index;
  }
  return place;
}

// Whether the scatter replaces whole slices along the axis, each of several elements.
static bool replaces_slices(const Node *scatter, int axis) {
  const Node *updates = scatter->inputs[1];
  if (scatter->indexed.combine != MAP_NONE || scatter->input_count != 3 || updates->shape.rank != scatter->shape.rank ||
      node_varying_axes(scatter->inputs[2]) != 1U << axis ||
      dim_same(shape_count(&updates->shape), node_dim(updates, axis)))
    return false;
  for (int i = 0; i < scatter->shape.rank; i++) {
    Dim size = node_dim(scatter, i), at = dim_is(size, 1) ? dim_const(0) : graph_axis(scatter->graph, i);
    if (i != axis && (!dim_same(node_dim(updates, i), size) || !dim_same(scatter->indexed.at.dims[i], at)))
      return false;
  }
  return true;
}

// Scatters only the numbers of the slices, and then gathers by them. That fuses with what follows, so several scatters
// into one tensor, as from the levels of a feature pyramid, pass over it once and never over their padding.
static Node *scatter_as_gather(Padding *padding, const Node *scatter, int axis) {
  Graph *graph = padding->graph;
  Node *updates = scatter->inputs[1], *indices[MAX_RANK] = {0};
  Shape axes = graph_axes(graph, updates->shape.rank);
  indices[axis] = g_narrow(scatter->inputs[2], 1U << axis);
  Shape column = indices[axis]->shape;
  Node *numbers = g_cast(g_iota(graph, column, axes.dims[axis]), DT_I32);
  column.dims[axis] = node_dim(scatter, axis);
  Node *none = g_broadcast(number_like(numbers, -1), column);
  Node *source = padding_apply(padding, g_scatter(none, numbers, axes, indices, MAP_NONE));
  Node *target = padding_apply(padding, scatter->inputs[0]);
  updates = padding_apply(padding, updates);
  indices[axis] = clamped_index(source, node_dim(updates, axis));
  return g_select(g_with_number(MAP_LT, source, 0), target, g_gather(updates, target->shape, axes, indices));
}

// The padding of the updates goes to an extra slice of the target, which is then cut off.
static Node *pad_scatter(Padding *padding, const Node *scatter, Node *const *inputs) {
  const Shape *shape = &scatter->inputs[1]->shape;
  Node *is_true = true_elements(padding, shape, ~0U), *target = inputs[0];
  int axis = 0;
  while (axis + 1 < target->shape.rank && !scatter->indexed.operand[axis]) axis++;
  if (is_true && replaces_slices(scatter, axis)) return scatter_as_gather(padding, scatter, axis);
  Coordinates place = indexed_coordinates(padding, scatter, inputs, shape, is_true ? axis : -1);
  if (!is_true) return g_scatter(target, inputs[1], place.at, place.indices, scatter->indexed.combine);
  Node **index = &place.indices[axis];
  if (!*index) *index = value_of(padding, place.at.dims[axis], &inputs[1]->shape, DT_I32);
  *index = g_select(is_true, *index, dim_as(padding->graph, node_dim(target, axis), (*index)->type));
  return g_scatter(g_pad(target, axis, dim_const(0), dim_const(1), NULL),
                   filled(padding, scatter->inputs[1], ~0U, (Scalar){0}), place.at, place.indices,
                   scatter->indexed.combine);
}

static Node *pad_sort(Padding *padding, const Node *sort, const Shape *bounds) {
  int last = bounds->rank - 1;
  Node *x = filled(padding, sort->inputs[0], 1U << last, sort_last_value(sort->inputs[0]->type, sort->sort.descending));
  return g_partial_sort(x, sort->sort, dim_min(bounds->dims[last], node_dim(x, last)));
}

static Node *pad_matmul(Padding *padding, const Node *matmul) {
  int last = matmul->shape.rank - 1;
  return g_batched_matmul(filled(padding, matmul->inputs[0], 1U << last, (Scalar){0}),
                          filled(padding, matmul->inputs[1], 1U << (last - 1), (Scalar){0}));
}

static bool has_data_from(const Node *node, int first_axis) {
  for (int axis = first_axis; axis < node->shape.rank; axis++)
    if (dim_has_data(node_dim(node, axis))) return true;
  return false;
}

static bool uses_data_size(const Node *node) {
  const Shape *at = node->prim == PRIM_VIEW                                   ? &node->view.at
                    : node->prim == PRIM_GATHER || node->prim == PRIM_SCATTER ? &node->indexed.at
                                                                              : &(Shape){0};
  bool uses = shape_has_data(&node->shape) || shape_has_data(at);
  for (int i = 0; i < node->input_count; i++) uses |= shape_has_data(&node->inputs[i]->shape);
  if (node->prim == PRIM_ATTENTION)
    uses |= dim_has_data(node->attention.causal_offset) || dim_has_data(node->attention.window_offset);
  return uses || (node->prim == PRIM_IOTA && dim_has_data(node->iota));
}

static Node *rebuild(Padding *padding, const Node *node, Node *const *inputs, const Shape *bounds) {
  Coordinates place;
  switch (node->prim) {
  case PRIM_LITERAL: return g_literal(node->graph, node->type, *bounds, node->literal);
  case PRIM_IOTA: return g_broadcast(value_of(padding, node->iota, bounds, DT_I64), *bounds);
  case PRIM_MAP:
  case PRIM_SCAN: return g_rebuild(node, inputs);
  case PRIM_VIEW: return pad_view(padding, node, inputs, bounds);
  case PRIM_CONCAT: return pad_concat(padding, node, inputs, bounds);
  case PRIM_GATHER:
    place = indexed_coordinates(padding, node, inputs, &node->shape, -1);
    return g_gather(inputs[0], *bounds, place.at, place.indices);
  case PRIM_SCATTER: return pad_scatter(padding, node, inputs);
  case PRIM_REDUCE:
    return g_reduce(node->reduce.op,
                    filled(padding, node->inputs[0], node->reduce.axes, map_op_identity(node->reduce.op, node->type)),
                    node->reduce.axes);
  case PRIM_SORT: return pad_sort(padding, node, bounds);
  case PRIM_MATMUL: return pad_matmul(padding, node);
  case PRIM_CONV:
    if (has_data_from(node->inputs[0], 1) || has_data_from(node->inputs[1], 0)) refuse();
    return g_rebuild(node, inputs);
  case PRIM_SUPPRESS:
    if (dim_has_data(node_dim(node, 0)) || dim_has_data(node_dim(node, 1))) refuse();
    return g_suppress(node->suppress, inputs, dim_plus(bounds->dims[2], -1));
  case PRIM_BOX_POOL:
    if (has_data_from(node->inputs[0], 0)) refuse();
    return g_box_pool(node->op, inputs[0], filled(padding, node->inputs[1], 1U, (Scalar){.real = -INFINITY}),
                      bounds->dims[1], bounds->dims[2]);
  case PRIM_CARRIED:
  case PRIM_LOOP:
  case PRIM_RESULT: return loop_node_resized(node, inputs, *bounds);
  default: refuse();
  }
}

static double work_of(const Node *node, int multiply_adds) {
  double count = (double)dim_hint(shape_count(&node->shape));
  switch (node->prim) {
  case PRIM_MATMUL: return count * (double)dim_hint(node_dim(node->inputs[0], -1)) / multiply_adds;
  case PRIM_CONV:
    return count * (double)dim_hint(shape_product(&node->inputs[1]->shape, 1, node->shape.rank)) / multiply_adds;
  case PRIM_SORT: return (double)dim_hint(shape_count(&node->inputs[0]->shape)) * WORK_PER_SORTED;
  default: return node->input_count && node->prim != PRIM_VIEW ? count : 0;
  }
}

static Node *pad_node(Padding *padding, Node *node, Node *const *inputs, bool has_new_inputs) {
  if (!uses_data_size(node)) return has_new_inputs ? g_rebuild(node, inputs) : node;
  Shape bounds = padding_bounds(padding, &node->shape);
  if (!shape_has_data(&node->shape)) return resized(rebuild(padding, node, inputs, &bounds), bounds);
  if (!dim_decide_le(shape_count(&bounds), dim_const(MOST_ELEMENTS))) refuse();
  Node *padded = rebuild(padding, node, inputs, &bounds);
  bool has_cap = is_capped(padding, shape_count(&node->shape));
  *(has_cap ? &padding->capped_work : &padding->work) +=
      work_of(padded, has_cap ? CAPPED_MULTIPLY_ADDS_PER_WORK : MULTIPLY_ADDS_PER_WORK) *
      (node->region ? (double)MIN(dim_hint(node->region->trips), 16) : 1);
  return resized(padded, bounds);
}

static Node *find_padded(const Padding *padding, Node *node) {
  return !padding->sizes.count || node->id < padding->first_id
             ? node
             : table_get(&padding->padded, &node->id, sizeof node->id);
}

Node *padding_apply(Padding *padding, Node *node) {
  if (find_padded(padding, node)) return find_padded(padding, node);
  Graph *graph = padding->graph;
  const char *origin = graph->origin;
  NodeList waiting = {0}, inputs = {0};
  LIST_PUSH(graph->arena, &waiting, node);
  while (waiting.count) {
    int depth = waiting.count;
    Node *top = waiting.items[depth - 1];
    bool has_new_inputs = false;
    inputs.count = 0;
    for (int i = 0; i < top->input_count; i++) {
      Node *input = find_padded(padding, top->inputs[i]);
      if (!input) LIST_PUSH(graph->arena, &waiting, top->inputs[i]);
      LIST_PUSH(graph->arena, &inputs, input);
      has_new_inputs |= input != top->inputs[i];
    }
    if (waiting.count > depth) continue;
    waiting.count--;
    graph->origin = top->origin;
    if (!find_padded(padding, top))
      table_put(graph->arena, &padding->padded, &top->id, sizeof top->id,
                pad_node(padding, top, inputs.items, has_new_inputs));
  }
  graph->origin = origin;
  return find_padded(padding, node);
}

Node *padding_pack(Padding *padding, Node *node) {
  Shape bounds = padding_bounds(padding, &node->shape);
  return resized(padding_apply(padding, flattened(node)), SHAPE(shape_count(&bounds)));
}
