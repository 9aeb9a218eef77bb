// Evaluates a graph element by element, straight from the definitions of the primitives. Sizes take their hints, and
// inputs take values that depend only on their number.
#ifndef TERCEL_TESTS_GRAPH_ORACLE_H
#define TERCEL_TESTS_GRAPH_ORACLE_H

#include <math.h>

#include "../unit.h"
#include "graph_constant.h"

#define SIZES(...) shape_of_ints(COUNT_OF(((const int64_t[]){__VA_ARGS__})), (const int64_t[]){__VA_ARGS__})

typedef struct Oracle {
  Scalar **values; // by node id
} Oracle;

static inline int64_t oracle_size(const Node *node, int axis) { return dim_hint(node_dim(node, axis)); }
static inline int64_t oracle_count(const Node *node) { return dim_hint(shape_count(&node->shape)); }

static inline float noise(uint64_t seed, int64_t position) {
  return (float)(hash_bytes(seed, &position, sizeof position) % 2001) / 1000 - 1;
}

static inline Node *random_constant(Graph *graph, Shape shape) {
  int64_t count = shape_count(&shape).constant;
  float *data = NEW(graph->arena, float, count);
  for (int64_t i = 0; i < count; i++) data[i] = noise(100 + (uint64_t)graph->node_count, i);
  return constant_at(graph, DT_F32, shape, data);
}

static inline Shape oracle_coordinates(const Node *node, int64_t position) {
  Shape at = {.rank = node->shape.rank};
  for (int i = at.rank - 1; i >= 0; position /= oracle_size(node, i--))
    at.dims[i] = dim_const(position % oracle_size(node, i));
  return at;
}

// -1 outside the node.
static inline int64_t oracle_position(const Node *node, const Shape *at) {
  int64_t position = 0;
  for (int i = 0; i < at->rank; i++) {
    int64_t coordinate = dim_hint(at->dims[i]);
    if (coordinate < 0 || coordinate >= oracle_size(node, i)) return -1;
    position = position * oracle_size(node, i) + coordinate;
  }
  return position;
}

static inline Scalar oracle_read(const Oracle *oracle, const Node *node, Shape at) {
  int64_t position = oracle_position(node, &at);
  EXPECT(position >= 0);
  return oracle->values[node->id][position];
}

static inline Shape moved(Shape at, int axis, int64_t coordinate) {
  at.dims[axis] = dim_const(coordinate);
  return at;
}

static inline Scalar oracle_view(const Oracle *oracle, const Node *node, const Shape *at, int64_t position) {
  const Node *source = node->inputs[0];
  if (node->view.kind == VIEW_RESHAPE) return oracle->values[source->id][position];
  Shape source_at = view_source_at(node, at);
  if (node->view.kind == VIEW_PAD && oracle_position(source, &source_at) < 0)
    return oracle->values[node->inputs[1]->id][0];
  return oracle_read(oracle, source, source_at);
}

static inline Scalar oracle_concat(const Oracle *oracle, const Node *node, Shape at) {
  int axis = node->concat_axis, part = 0;
  int64_t coordinate = at.dims[axis].constant;
  while (coordinate >= oracle_size(node->inputs[part], axis)) coordinate -= oracle_size(node->inputs[part++], axis);
  return oracle_read(oracle, node->inputs[part], moved(at, axis, coordinate));
}

static inline Scalar oracle_contract(const Oracle *oracle, const Node *node, Shape at) {
  Scalar sum = {0};
  for (int64_t k = 0; k < oracle_size(node->inputs[0], -1); k++) {
    Scalar factors[] = {oracle_read(oracle, node->inputs[0], moved(at, at.rank - 1, k)),
                        oracle_read(oracle, node->inputs[1], moved(at, at.rank - 2, k))};
    Scalar terms[] = {sum, map_op_apply(MAP_MUL, node->type, node->type, factors)};
    sum = map_op_apply(MAP_ADD, node->type, node->type, terms);
  }
  return sum;
}

static inline double oracle_conv(const Oracle *oracle, const Node *node, Shape at) {
  const Node *x = node->inputs[0], *w = node->inputs[1];
  const ConvWindow *window = &node->conv;
  int last = at.rank - 1;
  int64_t channel = at.dims[last].constant, taps = oracle_count(w) / oracle_size(w, 0);
  int64_t first_input = channel / (oracle_size(w, 0) / window->groups) * oracle_size(w, last);
  double sum = 0;
  for (int64_t tap = channel * taps; tap < (channel + 1) * taps; tap++) {
    Shape w_at = oracle_coordinates(w, tap), x_at = moved(at, last, first_input + w_at.dims[last].constant);
    for (int i = 0; i < window->rank; i++)
      x_at.dims[i + 1] = dim_const(at.dims[i + 1].constant * window->stride[i] - window->pad[i] +
                                   w_at.dims[i + 1].constant * window->dilation[i]);
    if (oracle_position(x, &x_at) >= 0) sum += oracle_read(oracle, x, x_at).real * oracle->values[w->id][tap].real;
  }
  return sum;
}

static inline double oracle_score(const Oracle *oracle, const Node *node, Shape at, int64_t key) {
  const AttentionRule *rule = &node->attention;
  if (rule->causal && key > at.dims[2].constant + dim_hint(rule->causal_offset)) return -INFINITY;
  double sum = 0;
  for (int64_t d = 0; d < oracle_size(node->inputs[0], 3); d++)
    sum += oracle_read(oracle, node->inputs[0], moved(at, 3, d)).real *
           oracle_read(oracle, node->inputs[1], moved(moved(at, 2, key), 3, d)).real;
  Scalar bias = node->input_count > 3 ? oracle_read(oracle, node->inputs[3], moved(at, 3, key)) : (Scalar){0};
  if (node->input_count < 4 || node->inputs[3]->type != DT_I32) return sum * rule->scale + bias.real;
  Scalar value = map_op_apply(MAP_BITCAST, DT_F32, DT_I32, &(Scalar){.integer = bias.integer & ~BIAS_REPLACES});
  return bias.integer & BIAS_REPLACES ? value.real : sum * rule->scale + value.real;
}

static inline double oracle_attention(const Oracle *oracle, const Node *node, Shape at) {
  double highest = -INFINITY, total = 0, sum = 0;
  int64_t keys = oracle_size(node->inputs[1], 2);
  for (int64_t key = 0; key < keys; key++) highest = fmax(highest, oracle_score(oracle, node, at, key));
  for (int64_t key = 0; key < keys; key++) {
    double weight = exp(oracle_score(oracle, node, at, key) - highest);
    total += weight;
    sum += weight * oracle_read(oracle, node->inputs[2], moved(at, 2, key)).real;
  }
  return highest == -INFINITY && !node->attention.empty_row_is_nan ? 0 : sum / total;
}

static inline Scalar oracle_element(const Oracle *oracle, const Node *node, int64_t position) {
  Shape at = oracle_coordinates(node, position);
  Scalar operands[3];
  switch (node->prim) {
  case PRIM_INPUT:
    operands[0].real = noise((uint64_t)node->input_index, position);
    if (!dtype_is_float(node->type))
      operands[0].real = node->type == DT_BOOL ? operands[0].real > 0 : operands[0].real * 9;
    return map_op_apply(MAP_CAST, node->type, DT_F64, operands);
  case PRIM_CONSTANT: return scalar_load(node->type, node->data, position);
  case PRIM_LITERAL: return node->literal;
  case PRIM_IOTA: return (Scalar){.integer = dim_hint(graph_dim_at(node->graph, node->iota, &at))};
  case PRIM_MAP:
    for (int i = 0; i < node->input_count; i++) {
      EXPECT(shape_same(&node->inputs[i]->shape, &node->shape));
      operands[i] = oracle->values[node->inputs[i]->id][position];
    }
    return map_op_apply(node->op, node->type, node->inputs[node->input_count - 1]->type, operands);
  case PRIM_VIEW: return oracle_view(oracle, node, &at, position);
  case PRIM_CONCAT: return oracle_concat(oracle, node, at);
  case PRIM_REDUCE: return map_op_identity(node->reduce.op, node->type);
  case PRIM_MATMUL: return oracle_contract(oracle, node, at);
  case PRIM_CONV: return (Scalar){.real = oracle_conv(oracle, node, at)};
  case PRIM_ATTENTION: return (Scalar){.real = oracle_attention(oracle, node, at)};
  default: fail(ERROR_INTERNAL, "the oracle lacks primitive %d", node->prim);
  }
}

static inline void oracle_accumulate(const Oracle *oracle, const Node *reduce) {
  const Node *source = reduce->inputs[0];
  DType type = dtype_is_float(reduce->type) ? DT_F64 : reduce->type;
  for (int64_t i = 0, count = oracle_count(source); i < count; i++) {
    Shape at = oracle_coordinates(source, i);
    for (int axis = 0; axis < at.rank; axis++)
      if (reduce->reduce.axes >> axis & 1) at.dims[axis] = dim_const(0);
    Scalar *result = &oracle->values[reduce->id][oracle_position(reduce, &at)];
    *result = map_op_apply(reduce->reduce.op, type, type, (Scalar[]){*result, oracle->values[source->id][i]});
  }
}

static inline const Scalar *oracle_evaluate(Node *root) {
  Arena *arena = root->graph->arena;
  Oracle oracle = {NEW(arena, Scalar *, root->graph->node_count)};
  NodeList nodes = graph_reachable(arena, &root, 1);
  for (int i = 0; i < nodes.count; i++) {
    const Node *node = nodes.items[i];
    int64_t count = oracle_count(node);
    oracle.values[node->id] = NEW(arena, Scalar, count);
    for (int64_t j = 0; j < count; j++) oracle.values[node->id][j] = oracle_element(&oracle, node, j);
    if (node->prim == PRIM_REDUCE) oracle_accumulate(&oracle, node);
  }
  return oracle.values[root->id];
}

static inline bool nodes_agree(Node *expected, Node *actual) {
  if (expected->type != actual->type || !shape_same(&expected->shape, &actual->shape)) return false;
  const Scalar *a = oracle_evaluate(expected), *b = oracle_evaluate(actual);
  double tolerance = dtype_is_half(expected->type) ? 2e-3 : 2e-5;
  for (int64_t i = 0, count = oracle_count(expected); i < count; i++) {
    bool is_close = dtype_is_float(expected->type) ? fabs(a[i].real - b[i].real) <= tolerance * (1 + fabs(a[i].real))
                                                   : a[i].integer == b[i].integer;
    if (!is_close) return false;
  }
  return true;
}

#endif
