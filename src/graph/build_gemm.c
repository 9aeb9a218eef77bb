// Builds matmuls, convs and attention.
#include "graph/node.h"

static Shape with_matrix(Shape batch, Dim rows, Dim columns) {
  shape_push(&batch, rows);
  shape_push(&batch, columns);
  return batch;
}

static Shape batch_of(const Node *x) { return shape_of(x->shape.rank - 2, x->shape.dims); }

static void require_product(bool fits, const Node *a, const Node *b) {
  if (!fits) fail(ERROR_MODEL, "cannot multiply the matrices %s and %s", node_shape_string(a), node_shape_string(b));
}

// Of two sizes that are guarded to be equal, the more specific one.
static Dim plainer(Dim a, Dim b) { return dim_is_const(b) ? b : a; }

static DType product_type(const char *what, const Node *a, const Node *b) {
  if (is_integer_pair(a, b)) return DT_I32;
  require_same_type(what, a, b);
  return dtype_is_float8(a->type) ? DT_F32 : a->type;
}

Node *g_batched_matmul(Node *a, Node *b) {
  Graph *graph = a->graph;
  DType type = product_type("a matrix product", a, b);
  require_product(a->shape.rank >= 2 && b->shape.rank >= 2 && dim_decide_eq(node_dim(a, -1), node_dim(b, -2)), a, b);
  Shape a_batch = batch_of(a), b_batch = batch_of(b), batch = broadcast_shapes(graph, &a_batch, &b_batch);
  Dim rows = node_dim(a, -2), depth = plainer(node_dim(a, -1), node_dim(b, -2)), columns = node_dim(b, -1);
  Shape shape = with_matrix(batch, rows, columns);
  if (is_empty_shape(graph, &shape) || node_is_empty(a)) return zeros(graph, type, shape);
  a = g_broadcast(a, with_matrix(batch, rows, depth));
  b = g_broadcast(b, with_matrix(batch, depth, columns));
  return node_intern(&(Node){
      .graph = graph, .prim = PRIM_MATMUL, .type = type, .shape = shape, .input_count = 2, .inputs = (Node *[]){a, b}});
}

Node *g_block_scaled_matmul(Node *a, Node *b, BlockScaling blocks) {
  Node draft = *g_batched_matmul(a, b);
  CHECK(draft.prim == PRIM_MATMUL);
  draft.blocks = blocks;
  return node_intern(&draft);
}

Node *g_matmul(Node *a, Node *b) {
  require_product(a->shape.rank && b->shape.rank, a, b);
  bool has_rows = a->shape.rank > 1, has_columns = b->shape.rank > 1;
  require_product(dim_decide_eq(node_dim(a, -1), node_dim(b, has_columns ? -2 : -1)), a, b);
  if (!has_rows) a = g_reshape(a, SHAPE(dim_const(1), node_dim(a, 0)));
  if (!has_columns) b = g_reshape(b, SHAPE(node_dim(b, 0), dim_const(1)));
  Shape a_batch = batch_of(a), b_batch = batch_of(b), shape = broadcast_shapes(a->graph, &a_batch, &b_batch);
  if (has_rows) shape_push(&shape, node_dim(a, -2));
  if (has_columns) shape_push(&shape, node_dim(b, -1));
  if (dim_is(shape_count(&b_batch), 1)) {
    a = g_reshape(a, SHAPE(shape_product(&a->shape, 0, a->shape.rank - 1), node_dim(a, -1)));
    b = g_reshape(b, SHAPE(node_dim(b, -2), node_dim(b, -1)));
  }
  return g_reshape(g_batched_matmul(a, b), shape);
}

static void require_window(const Node *x, const Node *w, const ConvWindow *window) {
  if (window->rank < 1 || window->rank > MAX_CONV_RANK)
    fail(ERROR_UNSUPPORTED, "a convolution over %d axes is not supported", window->rank);
  for (int i = 0; i < window->rank; i++)
    if (window->stride[i] < 1 || window->dilation[i] < 1)
      fail(ERROR_MODEL, "the strides and dilations of a convolution must be positive");
  bool fits = x->shape.rank == window->rank + 2 && w->shape.rank == x->shape.rank && window->groups > 0 &&
              dim_decide_eq(node_dim(x, -1), dim_times(node_dim(w, -1), window->groups)) &&
              dim_specialize(node_dim(w, 0)) % window->groups == 0;
  if (!fits)
    fail(ERROR_MODEL, "cannot convolve %s with the weights %s (both channels last) in %d groups", node_shape_string(x),
         node_shape_string(w), window->groups);
}

Node *g_conv(Node *x, Node *w, ConvWindow window, const Dim *output_sizes) {
  Graph *graph = x->graph;
  DType type = product_type("a convolution", x, w);
  require_window(x, w, &window);
  // Kernels are specialised for the window size and the channel count.
  Shape image = x->shape, filter = w->shape, shape = x->shape;
  for (int i = 0; i < filter.rank; i++) filter.dims[i] = dim_const(dim_specialize(filter.dims[i]));
  image.dims[window.rank + 1] = dim_times(filter.dims[window.rank + 1], window.groups);
  for (int i = 0; i < window.rank; i++) shape.dims[i + 1] = output_sizes[i];
  shape.dims[window.rank + 1] = filter.dims[0];
  if (is_empty_shape(graph, &shape) || node_is_empty(x) || node_is_empty(w)) return zeros(graph, type, shape);
  x = g_broadcast(x, image);
  w = g_broadcast(w, filter);
  return node_intern(&(Node){.graph = graph,
                             .prim = PRIM_CONV,
                             .type = type,
                             .shape = shape,
                             .input_count = 2,
                             .inputs = (Node *[]){x, w},
                             .conv = window});
}

static void require_heads(const Node *q, const Node *k, const Node *v, const Node *bias) {
  require_same_type("attention", q, k);
  if (q->type == DT_F64 || v->type == DT_F64 || !dtype_is_float(v->type)) require_same_type("attention", q, v);
  if (!dtype_is_float(q->type) || (bias && !dtype_is_float(bias->type) && bias->type != DT_I32))
    fail(ERROR_MODEL, "attention is not defined on %s", dtype_name(dtype_is_float(q->type) ? bias->type : q->type));
  if (q->shape.rank != 4 || k->shape.rank != 4 || v->shape.rank != 4 ||
      !dim_decide_eq(node_dim(q, 3), node_dim(k, 3)) || !dim_decide_eq(node_dim(k, 2), node_dim(v, 2)))
    fail(ERROR_MODEL, "the queries %s, keys %s and values %s of attention do not fit together", node_shape_string(q),
         node_shape_string(k), node_shape_string(v));
}

// Positions are clamped to the keys before they are narrowed.
static Node *as_key_limit(Node *limit, Dim keys) {
  if (limit->type == DT_I32) return limit;
  limit = g_with_number(MAP_MAX, g_cast(limit, DT_I64), 0);
  return g_cast(g_binary(MAP_MIN, limit, g_dim(limit->graph, keys)), DT_I32);
}

// Returns an optional input in its type and shape, or NULL if it does nothing.
static Node *optional_attention_input(AttentionInput which, Node *x, const Node *q, Dim keys) {
  Shape shape = q->shape;
  shape.dims[3] = dim_const(which == ATTENTION_INPUT_BIAS_RANGES ? BIAS_RANGE_COLUMNS : 1);
  if (which == ATTENTION_INPUT_KEY_START || which == ATTENTION_INPUT_KEY_END) x = as_key_limit(x, keys);
  if (which == ATTENTION_INPUT_SINK) x = g_cast(x, dtype_widened(q->type));
  if (which == ATTENTION_INPUT_BIAS || which == ATTENTION_INPUT_KEY_ROWS) shape.dims[3] = keys;
  x = g_broadcast(x, shape);
  if (which != ATTENTION_INPUT_BIAS) return x;
  if (node_is_number(x, 0)) return NULL;
  return x->type == DT_F64 || q->type == DT_F64 ? g_cast(x, q->type) : x;
}

// Drops the diagonals that hide nothing.
static AttentionRule simplified_rule(AttentionRule rule, Dim queries, Dim keys) {
  if (rule.causal && dim_proves_le(dim_plus(keys, -1), rule.causal_offset)) rule.causal = false;
  if (rule.has_window && dim_proves_le(dim_add(queries, rule.window_offset), dim_const(1))) rule.has_window = false;
  if (!rule.causal) rule.causal_offset = dim_const(0);
  if (!rule.has_window) rule.window_offset = dim_const(0);
  return rule;
}

Node *g_attention_of(AttentionInputs inputs, AttentionRule rule) {
  Node *q = inputs.at[ATTENTION_INPUT_Q], *k = inputs.at[ATTENTION_INPUT_K], *v = inputs.at[ATTENTION_INPUT_V];
  Graph *graph = q->graph;
  require_heads(q, k, v, inputs.at[ATTENTION_INPUT_BIAS]);
  Shape batch = batch_of(q);
  Dim queries = node_dim(q, 2), keys = node_dim(k, 2), width = node_dim(v, 3);
  Shape shape = with_matrix(batch, queries, width);
  if (is_empty_shape(graph, &shape) || node_is_empty(v)) return zeros(graph, v->type, shape);
  if (node_is_empty(q)) {
    q = zeros(graph, q->type, with_matrix(batch, queries, dim_const(1)));
    k = zeros(graph, q->type, with_matrix(batch, keys, dim_const(1)));
  }
  Node *given[ATTENTION_INPUTS] = {q, g_broadcast(k, with_matrix(batch, keys, node_dim(q, 3)))};
  given[ATTENTION_INPUT_V] = g_broadcast(v, with_matrix(batch, keys, width));
  keys = inputs.at[ATTENTION_INPUT_KEY_ROWS] ? attention_key_count(&inputs) : keys;
  int count = ATTENTION_INPUT_BIAS;
  rule.given_inputs = (1U << count) - 1;
  for (int i = count; i < ATTENTION_INPUTS; i++) {
    Node *x = inputs.at[i] ? optional_attention_input(i, inputs.at[i], q, keys) : NULL;
    if (!x) continue;
    given[count++] = x;
    rule.given_inputs |= 1U << i;
  }
  return node_intern(&(Node){.graph = graph,
                             .prim = PRIM_ATTENTION,
                             .type = v->type,
                             .shape = shape,
                             .input_count = count,
                             .inputs = given,
                             .attention = simplified_rule(rule, queries, keys)});
}

Node *g_attention(Node *q, Node *k, Node *v, Node *bias, AttentionRule rule) {
  return g_attention_of((AttentionInputs){{q, k, v, bias}}, rule);
}

Node *g_interleave_phases(Node *y, int rank) {
  int order[MAX_RANK] = {0};
  Shape merged = shape_of(rank + 2, y->shape.dims);
  for (int i = 0; i < rank; i++) {
    order[1 + 2 * i] = 1 + i;
    order[2 + 2 * i] = rank + 2 + i;
    merged.dims[1 + i] = dim_mul(merged.dims[1 + i], node_dim(y, rank + 2 + i));
  }
  order[2 * rank + 1] = rank + 1;
  order[2 * rank + 2] = 2 * rank + 2;
  merged.dims[rank + 1] = dim_mul(merged.dims[rank + 1], node_dim(y, -1));
  return g_reshape(g_transpose(y, order), merged);
}
