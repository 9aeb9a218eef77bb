// Splits a long reduction with few outputs into two stages, so that the first has enough parallelism to fill a GPU.
// On the CPU, a group norm of channels-last data first reduces down the columns of memory.
#include "passes/pass.h"

enum { LONGEST_UNSPLIT = 32768, ENOUGH_OUTPUTS = 64, SHORTEST_CHUNK = 1024, LONGEST_CHUNK = 4096 };
// In a strided (column) reduction, as over the pixels of an NHWC tensor, one workgroup computes many outputs at once.
enum { LONGEST_UNSPLIT_COLUMN = 2048, ENOUGH_COLUMNS = 32768, ENOUGH_PARTIAL_RESULTS = 8192, MAX_TRACED = 64 };
enum { SHORTEST_COLUMN_CHUNK = 64, LONGEST_COLUMN_CHUNK = 256, LONGEST_ONE_PASS_CHUNK = 1024 };
enum { LONGEST_HELD_GROUP = 16384 };

// A divisor of the length needs no padding.
static int chunk_length(Dim length, int shortest, int longest) {
  for (int chunk = longest; chunk >= shortest; chunk -= 8)
    if (dim_proves_multiple(length, chunk)) return chunk;
  return longest;
}

static int last_long_axis(const Node *x) {
  int axis = x->shape.rank - 1;
  while (axis > 0 && dim_is(node_dim(x, axis), 1)) axis--;
  return axis;
}

// The axis of a reshape along which its source moves by one on `axis`.
static int reshaped_axis(const Node *reshape, int axis) {
  const Shape *source = &reshape->inputs[0]->shape, *shape = &reshape->shape;
  Dim stride = shape_product(source, axis + 1, source->rank);
  for (int i = 0; i < shape->rank; i++)
    if (dim_same(shape_product(shape, i + 1, shape->rank), stride)) return i;
  return last_long_axis(reshape);
}

// A guess at the axis that will have adjacent elements: a stored tensor keeps the order of the data behind it.
static int fastest_axis(const Node *x, int depth) {
  const Node *source = x->input_count ? x->inputs[0] : NULL;
  for (int i = 1; x->prim == PRIM_MAP && i < x->input_count; i++)
    if (node_varying_axes(x->inputs[i]) & ~node_varying_axes(source)) source = x->inputs[i];
  bool follows = x->prim == PRIM_MAP || x->prim == PRIM_CONCAT || x->prim == PRIM_VIEW || x->prim == PRIM_REDUCE;
  if (!follows || depth == MAX_TRACED || !source->shape.rank) return last_long_axis(x);
  int axis = fastest_axis(source, depth + 1);
  if (node_is_view(x, VIEW_RESHAPE)) return reshaped_axis(x, axis);
  if (x->prim == PRIM_REDUCE && x->reduce.axes >> axis & 1) return last_long_axis(x);
  for (int i = 0; node_is_view(x, VIEW_TRANSPOSE) && i < x->shape.rank; i++)
    if (x->view.order[i] == axis) return i;
  return source->shape.rank == x->shape.rank ? axis : last_long_axis(x);
}

// A reduction's input with the axes `cut` last, as [chunks, chunk].
typedef struct Chunking {
  unsigned cut;
  int chunk;
  bool holds_halves; // the values have the range and the precision of float16
} Chunking;

// The last chunk is filled up with `fill`.
static Node *chunked(Node *x, Chunking chunking, Scalar fill) {
  int order[MAX_RANK], placed = 0;
  Shape shape = {0};
  for (int i = 0; i < x->shape.rank; i++) {
    if (chunking.cut >> i & 1) continue;
    shape_push(&shape, node_dim(x, i));
    order[placed++] = i;
  }
  for (int i = 0; i < x->shape.rank; i++)
    if (chunking.cut >> i & 1) order[placed++] = i;
  shape_push(&shape, axes_length(x, chunking.cut));
  x = g_reshape(g_transpose(x, order), shape);
  return in_chunks(x, shape.rank - 1, chunking.chunk, g_literal(x->graph, x->type, (Shape){0}, fill));
}

static Node *reduce_chunks(MapOp op, Node *chunks) { return g_reduce(op, chunks, 1u << (chunks->shape.rank - 1)); }

static bool follows_sum_of(const Node *node, const Node *x) {
  while (node != x && (node->prim == PRIM_MAP || node->prim == PRIM_VIEW)) node = node->inputs[0];
  return node->prim == PRIM_REDUCE && node->reduce.op == MAP_ADD && node->inputs[0] == x;
}

// For the sum of (x - centre)^2 with one centre for the whole sum, gives the difference.
static const Node *squared_deviation(const Node *reduce) {
  const Node *square = reduce->inputs[0];
  if (reduce->reduce.op != MAP_ADD || reduce->type != DT_F32 || !square->input_count) return NULL;
  const Node *deviation = square->inputs[0];
  bool is_square = node_is_map(square, MAP_MUL) && square->inputs[1] == deviation;
  bool is_centred = node_is_map(deviation, MAP_SUB) && !(node_varying_axes(deviation->inputs[1]) & reduce->reduce.axes);
  return is_square && is_centred ? deviation : NULL;
}

const Node *variance_data(const Node *reduce) {
  const Node *deviation = squared_deviation(reduce);
  return deviation && follows_sum_of(deviation->inputs[1], deviation->inputs[0]) ? deviation->inputs[0] : NULL;
}

// Its channels must fill whole vectors and sectors.
bool group_norm_is_one_kernel(Dim channels, int64_t length) {
  return length <= LONGEST_HELD_GROUP && dim_hint(channels) >= 16 && dim_proves_multiple(channels, 8);
}

// Chan's parallel variance: each chunk's squares are taken about its own mean, then corrected for the distance from
// that mean to the overall one. Mean and variance thus come from one kernel.
//
// Halves leave float32 enough spare range and precision to take the squares about the chunk's first element instead,
// and correct for that. They then need not wait for the chunk's mean, so the data is read once.
static Node *squares_of_chunks(const Node *deviation, Chunking chunking) {
  Graph *graph = deviation->graph;
  Node *x = chunked(deviation->inputs[0], chunking, (Scalar){0}), *sums = reduce_chunks(MAP_ADD, x);
  int last = x->shape.rank - 1;
  Dim length = axes_length(deviation, chunking.cut), chunk = dim_const(chunking.chunk);
  Dim left = dim_sub(length, dim_mul(graph_axis(graph, last - 1), chunk));
  bool is_full = dim_proves_multiple(length, chunking.chunk);
  Node *counts = g_iota(graph, sums->shape, is_full ? chunk : dim_min(left, chunk));
  Node *means = g_div(sums, g_cast(counts, DT_F32)),
       *centre = chunking.holds_halves ? g_narrow(x, ~(1u << last)) : means;
  Node *within = g_sub(x, centre);
  if (!is_full) {
    Node *is_inside = g_binary(MAP_LT, g_iota(graph, x->shape, graph_axis(graph, last)), counts);
    within = g_select(is_inside, within, g_number(graph, DT_F32, 0));
  }
  Shape centre_shape = sums->shape;
  centre_shape.dims[last - 1] = dim_const(1);
  Node *between = g_sub(means, g_reshape(g_narrow(deviation->inputs[1], ~chunking.cut), centre_shape));
  Node *squares = reduce_chunks(MAP_ADD, g_mul(within, within)), *count = g_cast(counts, DT_F32);
  if (chunking.holds_halves) {
    Node *shift = g_sub(means, centre);
    squares = g_with_number(MAP_MAX, g_sub(squares, g_mul(g_mul(shift, shift), count)), 0);
  }
  return g_add(squares, g_mul(g_mul(between, between), count));
}

// First reduces chunks of the axes `cut`, and then the chunks together with the reduction's other axes. Neither stage
// casts: a cast to a half would round the sum, whereas the planner stores the results of reductions in float32.
static Node *in_two_stages(const Node *old, const Node *reduce, Chunking chunking) {
  Node *x = reduce->inputs[0];
  MapOp op = reduce->reduce.op;
  // An infinite element makes a variance NaN, as it does a chunk's. About any other centre the sum must be infinite.
  const Node *deviation = variance_data(old) ? squared_deviation(reduce) : NULL;
  Scalar identity = map_op_identity(op, x->type);
  Node *partial =
      deviation ? squares_of_chunks(deviation, chunking) : reduce_chunks(op, chunked(x, chunking, identity));
  unsigned later = 0;
  int placed = 0;
  for (int i = 0; i < x->shape.rank; i++)
    if (!(chunking.cut >> i & 1)) later |= (reduce->reduce.axes >> i & 1) << placed++;
  return g_reshape(g_reduce(op, partial, later | 1u << placed), reduce->shape);
}

static Node *split(void *context, const Node *old, Node *node) {
  if (old->prim != PRIM_REDUCE || node->prim != PRIM_REDUCE || node->is_constant) return node;
  // Exporters write `any` and `all` as extremes of booleans in 64 bits, which a GPU compares in several steps.
  const Node *wide = node->inputs[0];
  if (node->type == DT_I64 && (node->reduce.op == MAP_MAX || node->reduce.op == MAP_MIN) &&
      node_is_map(wide, MAP_CAST) && wide->inputs[0]->type == DT_BOOL &&
      dim_low(axes_length(wide, node->reduce.axes)) > 0) {
    Node *narrow = g_reduce(node->reduce.op, g_cast(wide->inputs[0], DT_I32), node->reduce.axes);
    return g_cast(split(context, narrow, narrow), DT_I64);
  }
  const Node *x = node->inputs[0];
  unsigned axes = node->reduce.axes;
  int64_t outputs = dim_hint(shape_count(&node->shape)), length = dim_hint(axes_length(x, axes));
  if (x->shape.rank == MAX_RANK || length <= LONGEST_UNSPLIT_COLUMN) return node;

  int fastest = fastest_axis(x, 0);
  unsigned across = axes & ~(1u << fastest);
  bool is_long_row = outputs < ENOUGH_OUTPUTS && length > LONGEST_UNSPLIT;
  bool is_group_norm = fastest != last_long_axis(x);
  Dim cut = axes_length(x, across);
  if (is_group_norm && across != axes && group_norm_is_one_kernel(node_dim(x, fastest), length)) return node;
  // A mean and its variance must agree on their chunks.
  const Node *deviation = squared_deviation(node), *data = deviation ? deviation->inputs[0] : x;
  bool holds_halves = data->exact_type == DT_F16 || precision_is_fp16(*(const Precision *)context);
  if (across == axes ? outputs < ENOUGH_COLUMNS : is_group_norm && dim_hint(cut) >= LONGEST_COLUMN_CHUNK) {
    int longest = holds_halves ? LONGEST_ONE_PASS_CHUNK : LONGEST_COLUMN_CHUNK;
    int64_t elements = dim_hint(shape_count(&x->shape));
    while (longest > LONGEST_COLUMN_CHUNK && elements / longest < ENOUGH_COLUMNS) longest /= 2;
    while (longest > SHORTEST_COLUMN_CHUNK && elements / longest < ENOUGH_PARTIAL_RESULTS) longest /= 2;
    return in_two_stages(old, node, (Chunking){across, chunk_length(cut, longest / 2, longest), holds_halves});
  }
  if (!is_long_row) return node;
  // Chunks of the whole row would run across memory.
  if (is_group_norm && across != axes && dim_hint(cut) > 1)
    return in_two_stages(old, node, (Chunking){across, (int)dim_hint(cut), holds_halves});
  return in_two_stages(old, node,
                       (Chunking){axes, .chunk = chunk_length(axes_length(x, axes), SHORTEST_CHUNK, LONGEST_CHUNK)});
}

static Node *reduce_columns_first(void *context, const Node *old, Node *node) {
  enum { LONGEST_RUN = 32, SHORTEST_COLUMN = 32 };
  (void)context;
  if (old->prim != PRIM_REDUCE || node->prim != PRIM_REDUCE || node->is_constant) return node;
  Node *x = node->inputs[0];
  int fastest = fastest_axis(x, 0);
  unsigned run = 1u << fastest, across = node->reduce.axes & ~run;
  bool has_groups = fastest != last_long_axis(x) && dim_hint(node_dim(x, fastest)) <= LONGEST_RUN &&
                    dim_hint(axes_length(x, across)) >= SHORTEST_COLUMN;
  if (!(node->reduce.axes & run) || !has_groups) return node;
  return g_reduce(node->reduce.op, g_reduce(node->reduce.op, x, across), run);
}

void split_grouped_reductions(Graph *graph) { graph_rewrite(graph, reduce_columns_first, NULL); }

void split_long_reductions(Graph *graph, Precision precision) { graph_rewrite(graph, split, &precision); }
