// Slices, stacks and constants that several operator families use.
#include "onnx/ops/parts.h"

Node *pick(Node *x, int axis, int64_t position) {
  checked_axis(axis, x->shape.rank);
  REQUIRE(dim_decide_lt(dim_const(position), node_dim(x, axis)), "axis %d of %s needs at least %lld elements", axis,
          shape_string(x->graph->arena, &x->shape), (long long)position + 1);
  return drop_axes(g_slice(x, axis, dim_const(position), dim_const(1), 1), 1U << axis);
}

Node *equal_part(Node *x, int axis, int part, int part_count) {
  Dim whole = node_dim(x, checked_axis(axis, x->shape.rank)), size = dim_div(whole, dim_const(part_count));
  REQUIRE(dim_decide_eq(dim_times(size, part_count), whole), "axis %d of %s does not divide into %d parts", axis,
          shape_string(x->graph->arena, &x->shape), part_count);
  return g_slice(x, axis, dim_times(size, part), size, 1);
}

Node *stack(Node *const *parts, int count, int axis) {
  Node **layers = NEW(parts[0]->graph->arena, Node *, count);
  for (int i = 0; i < count; i++) layers[i] = insert_axis(parts[i], axis);
  return g_concat(layers, count, axis);
}

Node *repeat_elements(Node *x, int axis, int64_t times, Dim count) {
  Shape shape = x->shape, at = graph_axes(x->graph, shape.rank);
  REQUIRE(times > 0 && dim_decide_eq(dim_ceil_div(count, dim_const(times)), shape.dims[axis]),
          "axis %d of %s does not cover %lld elements in blocks of %lld", axis, shape_string(x->graph->arena, &shape),
          (long long)dim_hint(count), (long long)times);
  shape.dims[axis] = count;
  at.dims[axis] = dim_div(at.dims[axis], dim_const(times));
  return g_view(x, shape, at);
}

Node *with_length(Node *x, int axis, Dim count) {
  if (dim_decide_le(count, node_dim(x, axis))) return g_slice(x, axis, dim_const(0), count, 1);
  return g_pad(x, axis, dim_const(0), dim_sub(count, node_dim(x, axis)), NULL);
}

Node *laid_end_to_end(Node *parts, int axis) {
  Node *x = g_move_axis(parts, 0, axis);
  return g_reshape(x, shape_spliced(&x->shape, axis, axis + 2, SHAPE(shape_product(&x->shape, axis, axis + 2))));
}

Node *swap_last_axes(Node *x) { return x->shape.rank < 2 ? x : g_move_axis(x, x->shape.rank - 2, x->shape.rank - 1); }

Node *plus_optional(Node *x, Node *addend) { return addend ? g_add(x, g_cast(addend, x->type)) : x; }

Node *constant_of_reals(Graph *graph, DType type, Shape shape, const double *values) {
  int64_t count = dim_specialize(shape_count(&shape));
  void *data = arena_allocate(graph->arena, (uint64_t)count, (size_t)dtype_size(type));
  for (int64_t i = 0; i < count; i++)
    scalar_store(type, data, i, map_op_apply(MAP_CAST, type, DT_F64, &(Scalar){.real = values[i]}));
  return g_constant_copy(graph, type, shape, data);
}
