// Builds the nodes that have no inputs.
#include "graph/node.h"

Node *g_input(Graph *graph, DType type, Shape shape) {
  Node *input = node_intern(
      &(Node){.graph = graph, .prim = PRIM_INPUT, .type = type, .shape = shape, .input_index = graph->inputs.count});
  LIST_PUSH(graph->arena, &graph->inputs, input);
  return node_is_empty(input) ? zeros(graph, type, shape) : input;
}

Node *g_named_constant(Graph *graph, DType type, Shape shape, const void *data, uint64_t name) {
  if (is_empty_shape(graph, &shape)) return zeros(graph, type, shape);
  int64_t count = dim_specialize(shape_count(&shape));
  if (count == 1) {
    if (name) LIST_PUSH(graph->arena, &graph->inspected, data);
    return g_literal(graph, type, shape, scalar_load(type, data, 0));
  }
  size_t bytes = (size_t)count * (size_t)dtype_size(type);
  Node draft = {.graph = graph, .prim = PRIM_CONSTANT, .type = type, .shape = shape, .owns_data = !name, .data = data};
  for (int i = 0; i < shape.rank; i++) draft.shape.dims[i] = dim_const(dim_specialize(shape.dims[i]));
  draft.fingerprint = name ? name : hash_bytes(0, data, bytes);
  int next_id = graph->node_count;
  Node *node = node_intern(&draft);
  if (!name && node->id == next_id) node->data = arena_copy(graph->arena, data, bytes);
  return node;
}

Node *g_constant_copy(Graph *graph, DType type, Shape shape, const void *data) {
  return g_named_constant(graph, type, shape, data, 0);
}

const void *constant_inspect(const Node *constant) {
  if (!constant->is_inspected) LIST_PUSH(constant->graph->arena, &constant->graph->inspected, constant->data);
  if (!constant->is_inspected) lazy_file_keep(constant->file, (Bytes){constant->data, constant_bytes(constant)});
  ((Node *)constant)->is_inspected = true;
  return constant->data;
}

void constant_visit(const Node *constant, BlockVisitor visit, void *context) {
  LIST_PUSH(constant->graph->arena, &constant->graph->inspected, constant->data);
  lazy_file_visit(constant->file, (Bytes){constant->data, constant_bytes(constant)}, visit, context);
}

Node *g_literal(Graph *graph, DType type, Shape shape, Scalar value) {
  value = is_empty_shape(graph, &shape) ? (Scalar){0} : scalar_fit(type, value);
  return node_intern(&(Node){.graph = graph, .prim = PRIM_LITERAL, .type = type, .shape = shape, .literal = value});
}

Node *g_number(Graph *graph, DType type, double value) {
  Scalar number = {.real = value};
  if (!dtype_is_float(type)) number = map_op_apply(MAP_CAST, type, DT_F64, &number);
  return g_literal(graph, type, (Shape){0}, number);
}

Node *g_iota(Graph *graph, Shape shape, Dim value) {
  if (is_empty_shape(graph, &shape)) return zeros(graph, DT_I64, shape);
  Shape coordinates = own_coordinates(graph, &shape);
  value = graph_dim_at(graph, value, &coordinates);
  if (dim_is_const(value)) return g_literal(graph, DT_I64, shape, (Scalar){.integer = value.constant});
  return node_intern(&(Node){.graph = graph, .prim = PRIM_IOTA, .type = DT_I64, .shape = shape, .iota = value});
}

Node *g_dim(Graph *graph, Dim value) { return g_iota(graph, (Shape){0}, value); }
