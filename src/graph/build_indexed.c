// Builds concats, gathers and scatters.
#include "graph/node.h"

static void require_joinable(const Node *first, const Node *part, int axis) {
  require_same_type("concat", first, part);
  bool fits = part->shape.rank == first->shape.rank;
  for (int i = 0; fits && i < first->shape.rank; i++)
    fits = i == axis || dim_decide_eq(first->shape.dims[i], part->shape.dims[i]);
  if (!fits)
    fail(ERROR_MODEL, "cannot join %s and %s along axis %d", node_shape_string(first), node_shape_string(part), axis);
}

// One slice that holds both, if the second carries on where the first ends. Otherwise NULL.
static Node *rejoined(Node *first, Node *second, int axis) {
  if (!node_is_view(first, VIEW_INDEX) || !node_is_view(second, VIEW_INDEX)) return NULL;
  Node *source = first->inputs[0];
  if (source != second->inputs[0] || source->shape.rank != first->shape.rank) return NULL;
  Dim start = dim_const(first->view.at.dims[axis].constant), length = node_dim(first, axis);
  Dim both = dim_add(length, node_dim(second, axis));
  if (start.constant < 0 || !dim_proves_le(dim_add(start, both), node_dim(source, axis))) return NULL;
  bool are_neighbours = first == g_slice(source, axis, start, length, 1) &&
                        second == g_slice(source, axis, dim_add(start, length), node_dim(second, axis), 1);
  return are_neighbours ? g_slice(source, axis, start, both, 1) : NULL;
}

Node *g_concat(Node *const *parts, int count, int axis) {
  if (count < 1) fail(ERROR_MODEL, "a concat needs at least one part");
  Graph *graph = parts[0]->graph;
  require_axis(parts[0], axis);
  const Node *first = parts[0];
  for (int i = 1; i < count && node_is_empty(first); i++)
    if (parts[i]->shape.rank == first->shape.rank) first = parts[i];

  Shape shape = first->shape;
  Dim total = dim_const(0);
  NodeList kept = {0};
  bool is_uniform = true;
  for (int i = 0; i < count; i++) {
    require_joinable(first, parts[i], axis);
    shape.dims[axis] = parts[i]->shape.dims[axis];
    if (dim_decide_eq_or(shape.dims[axis], dim_const(0), false)) continue;
    total = dim_add(total, shape.dims[axis]);
    Node *part = g_broadcast(parts[i], shape);
    Node *whole = kept.count ? rejoined(kept.items[kept.count - 1], part, axis) : NULL;
    kept.count -= whole != NULL;
    LIST_PUSH(graph->arena, &kept, whole ? whole : part);
    is_uniform = is_uniform && part->prim == PRIM_LITERAL && part->literal.integer == kept.items[0]->literal.integer;
  }
  shape.dims[axis] = total;
  if (is_empty_shape(graph, &shape)) return zeros(graph, first->type, shape);
  if (kept.count == 1) return kept.items[0];
  if (is_uniform) return g_literal(graph, first->type, shape, kept.items[0]->literal);
  return node_intern(&(Node){.graph = graph,
                             .prim = PRIM_CONCAT,
                             .type = first->type,
                             .shape = shape,
                             .input_count = kept.count,
                             .inputs = kept.items,
                             .concat_axis = axis});
}

// Turns an index that is known to be in range into a coordinate. Any other is left for the run to check.
static bool index_as_coordinate(const Node *index, Dim size, Dim *coordinate) {
  bool is_literal = index->prim == PRIM_LITERAL && index->type != DT_U64;
  if (index->prim != PRIM_IOTA && !is_literal) return false;
  if (is_literal && (index->literal.integer < INT32_MIN || index->literal.integer > INT32_MAX)) return false;
  Dim value = is_literal ? dim_const(index->literal.integer) : index->iota;
  if (is_literal && value.constant < 0) value = dim_add(value, size);
  *coordinate = value;
  Dim lowest, highest;
  return find_extremes(index->graph, value, &index->shape, &lowest, &highest) &&
         dim_decide_le_or(dim_const(0), lowest, false) && !dim_decide_le_or(size, highest, true);
}

// Gives a gather or scatter, whose first input is set, its coordinates and its index inputs of the given shape.
static void add_indices(Node *draft, const Shape *shape, Shape at, Node *const *indices) {
  const Node *indexed = draft->inputs[0];
  CHECK(at.rank == indexed->shape.rank);
  if (node_is_empty(indexed)) fail(ERROR_MODEL, "cannot index into the empty %s", node_shape_string(indexed));
  Shape coordinates = own_coordinates(draft->graph, shape);
  draft->indexed.at.rank = at.rank;
  for (int i = 0; i < at.rank; i++) {
    if (indices[i]) {
      if (dtype_is_float(indices[i]->type) || indices[i]->type == DT_BOOL)
        fail(ERROR_MODEL, "indices must be integers, not %s", dtype_name(indices[i]->type));
      Node *index = g_broadcast(indices[i], *shape);
      if (!index_as_coordinate(index, indexed->shape.dims[i], &at.dims[i])) {
        draft->indexed.operand[i] = draft->input_count;
        draft->inputs[draft->input_count++] = index;
        continue;
      }
    }
    draft->indexed.at.dims[i] = graph_dim_at(draft->graph, at.dims[i], &coordinates);
  }
}

Node *g_gather(Node *source, Shape shape, Shape at, Node *const *indices) {
  if (is_empty_shape(source->graph, &shape)) return zeros(source->graph, source->type, shape);
  Node *inputs[1 + MAX_RANK] = {source};
  Node draft = {.graph = source->graph,
                .prim = PRIM_GATHER,
                .type = source->type,
                .shape = shape,
                .input_count = 1,
                .inputs = inputs,
                .indexed = {.combine = MAP_NONE}};
  add_indices(&draft, &shape, at, indices);
  return draft.input_count == 1 ? g_view(source, shape, draft.indexed.at) : node_intern(&draft);
}

Node *g_scatter(Node *target, Node *updates, Shape at, Node *const *indices, MapOp combine) {
  require_same_type("scatter", target, updates);
  if (node_is_empty(updates)) return target;
  Node *inputs[2 + MAX_RANK] = {target, updates};
  Node draft = {.graph = target->graph,
                .prim = PRIM_SCATTER,
                .type = target->type,
                .shape = target->shape,
                .input_count = 2,
                .inputs = inputs,
                .indexed = {.combine = combine}};
  add_indices(&draft, &updates->shape, at, indices);
  return node_intern(&draft);
}
