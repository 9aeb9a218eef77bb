// Finds matmuls whose weights are gathered from constants, and lets them read the constants in place.
//
// Views and dequantisation between the gather and the matmul move onto the table. When many single rows select from few
// matrices, as in the prefill of a mixture of experts, the matmul becomes a grouped GEMM: the rows are sorted by
// matrix into tiles of equal height, as in MegaBlocks, and each tile selects one matrix. The number of tiles is a bound
// that follows from the shapes, so no size is read back from the device.
#include "graph/indexed_weights.h"
#include "passes/pass.h"

// Smaller matrices are cheaper to gather than to pad to a tile.
enum { MIN_MATRIX_SIDE = 16, MAX_VISITS = 64, K_MULTIPLE = VECTOR_BYTES / 2 };

enum { BATCH_AXIS = 1, MATRIX_AXES = 6 }; // one bit for each of the weights' axes

typedef struct TableSearch {
  Shape sizes, variables; // of the weights, as [batch, K, N]
  Node *indices;          // [batch], once a gather has been found
  Dim count;              // of the matrices in the table
  int visits;
} TableSearch;

// A view whose axes take the place of the weights' variables in `at`. NULL if `at` uses one of the `forbidden` axes.
static Node *view_at(const TableSearch *search, Node *source, Shape at, Shape shape, unsigned forbidden) {
  Shape axes = graph_axes(source->graph, 3);
  for (int i = 0; i < at.rank; i++) {
    for (int axis = 0; axis < 3; axis++)
      if (forbidden >> axis & 1U && dim_uses(at.dims[i], search->variables.dims[axis])) return NULL;
    at.dims[i] = dim_substitute(at.dims[i], 3, search->variables.dims, axes.dims);
  }
  return g_view(source, shape, at);
}

static Node *behind_views(Node *node, Shape *at) {
  for (; node->prim == PRIM_VIEW && node->view.kind != VIEW_PAD && !shape_is_too_complex(at); node = node->inputs[0])
    *at = view_source_at(node, at);
  return node;
}

static Node *table_of_gather(TableSearch *search, const Node *gather, const Shape *at) {
  Node *source = gather->inputs[0];
  if (!source->is_constant || gather->input_count != 2) return NULL;
  Shape index_at = *at, source_at = {.rank = source->shape.rank};
  Node *indices = behind_views(gather->inputs[1], &index_at);
  indices = view_at(search, indices, index_at, SHAPE(search->sizes.dims[0]), MATRIX_AXES);
  if (!indices) return NULL;
  Dim count = dim_const(0);
  for (int axis = 0; axis < source_at.rank; axis++) {
    bool is_indexed = gather->indexed.operand[axis];
    if (is_indexed) count = node_dim(source, axis);
    source_at.dims[axis] =
        is_indexed ? graph_axis(source->graph, 0) : graph_dim_at(source->graph, gather->indexed.at.dims[axis], at);
  }
  if (search->indices && (search->indices != indices || !dim_same(search->count, count))) return NULL;
  if (!search->indices) source->graph->origin = gather->origin; // the node to name if an index is out of range
  search->indices = indices;
  search->count = count;
  return view_at(search, source, source_at, SHAPE(count, search->sizes.dims[1], search->sizes.dims[2]), BATCH_AXIS);
}

// The constant [count or 1, K, N] that holds the node's element at `at` for every value of the index, or NULL.
static Node *table_of(TableSearch *search, Node *node, Shape at) {
  node = behind_views(node, &at);
  if (++search->visits > MAX_VISITS) return NULL;
  Shape one = SHAPE(dim_const(1), search->sizes.dims[1], search->sizes.dims[2]);
  if (node->prim == PRIM_LITERAL) return g_literal(node->graph, node->type, one, node->literal);
  if (node->is_constant) return view_at(search, node, at, one, BATCH_AXIS);
  if (node->prim == PRIM_GATHER) return table_of_gather(search, node, &at);
  if (node->prim != PRIM_MAP) return NULL;
  Node *inputs[3];
  for (int i = 0; i < node->input_count; i++) {
    inputs[i] = table_of(search, node->inputs[i], at);
    if (!inputs[i]) return NULL;
  }
  return g_rebuild(node, inputs);
}

// The height of a grouped GEMM's tiles, or 1 if grouping does not pay. Taller tiles read each matrix less often, but
// every matrix may leave one tile nearly empty.
static int tile_rows(const Target *target, Dim rows, int64_t matrices) {
  static const struct {
    int most_per_matrix, rows;
  } STEPS[2][3] = {{{1, 1}, {32, 16}, {256, 64}}, {{2, 1}, {24, 6}, {192, 24}}};
  for (int i = 0; i < 3; i++)
    if (dim_decide_le(rows, dim_const(matrices * STEPS[target->is_cpu][i].most_per_matrix)))
      return STEPS[target->is_cpu][i].rows;
  return target->is_cpu ? 96 : 128;
}

static Node *counting(Graph *graph, Shape shape, int axis) {
  return g_cast(g_iota(graph, shape, graph_axis(graph, axis)), DT_I32);
}

// The rows of a matrix at the indices, which are a vector.
static Node *rows_at(Node *matrix, Node *indices) {
  Shape shape = SHAPE(node_dim(indices, 0), node_dim(matrix, 1));
  Node *by_axis[] = {g_reshape(indices, SHAPE(shape.dims[0], dim_const(1))), NULL};
  return g_gather(matrix, shape, graph_axes(matrix->graph, 2), by_axis);
}

// Multiplies each row of `a` by the matrix that its index selects. The rows are placed by a stable counting sort.
// Unused rows of a tile repeat the first row, and their results are never read.
static Node *grouped_matmul(Node *a, Node *table, Node *indices, int height) {
  Graph *graph = a->graph;
  Dim rows = node_dim(a, 0), count = node_dim(table, 0), one = dim_const(1);
  Dim tiles = dim_div(dim_add(rows, dim_times(count, height - 1)), dim_const(height));
  Node *matches = g_binary(MAP_EQ, counting(graph, SHAPE(count, rows), 0), indices);
  Node *ranks = g_scan(MAP_ADD, g_cast(matches, DT_I32));
  Node *loads = g_reshape(g_slice(ranks, 1, dim_plus(rows, -1), one, 1), SHAPE(count));
  Node *tile_counts = g_with_number(MAP_DIV, g_with_number(MAP_ADD, loads, height - 1), height);
  Node *ends = g_scan(MAP_ADD, tile_counts);
  Node *starts = g_reshape(g_with_number(MAP_MUL, g_sub(ends, tile_counts), height), SHAPE(count, one));
  Node *slots = g_gather(g_with_number(MAP_SUB, g_add(starts, ranks), 1), SHAPE(rows),
                         SHAPE(dim_const(0), graph_axis(graph, 0)), (Node *[]){indices, NULL});
  Node *sources = g_scatter(g_literal(graph, DT_I32, SHAPE(dim_times(tiles, height)), (Scalar){0}),
                            counting(graph, SHAPE(rows), 0), SHAPE(dim_const(0)), &slots, MAP_NONE);
  Node *earlier = g_cast(g_binary(MAP_LE, ends, counting(graph, SHAPE(tiles, count), 0)), DT_I32);
  Node *owners = g_with_number(MAP_MIN, g_reduce(MAP_ADD, earlier, 1U << 1), (double)count.constant - 1);
  Node *weights = g_indexed_weights(table, g_checked_indices(g_reshape(owners, SHAPE(tiles)), count));
  Node *y = g_batched_matmul(g_reshape(rows_at(a, sources), SHAPE(tiles, dim_const(height), node_dim(a, 1))), weights);
  return rows_at(g_reshape(y, SHAPE(dim_times(tiles, height), node_dim(y, 2))), slots);
}

static Node *rewrite_matmul(void *context, const Node *old, Node *node) {
  const Target *target = context;
  if (old->prim != PRIM_MATMUL || node->prim != PRIM_MATMUL || node->inputs[1]->is_constant ||
      dtype_widened(node->type) != DT_F32)
    return node;
  Graph *graph = node->graph;
  Shape batch = shape_of(node->shape.rank - 2, node->shape.dims);
  Dim rows = shape_count(&batch), m = node_dim(node, -2), k = node_dim(node->inputs[1], -2), n = node_dim(node, -1);
  if (!dim_is_const(k) || !dim_is_const(n) || MIN(k.constant, n.constant) < MIN_MATRIX_SIDE) return node;
  TableSearch search = {.sizes = SHAPE(rows, k, n)};
  for (int axis = 0; axis < 3; axis++) shape_push(&search.variables, dim_index(graph->dims, search.sizes.dims[axis]));
  Shape at = shape_unflatten(&batch, search.variables.dims[0]);
  shape_push(&at, search.variables.dims[1]);
  shape_push(&at, search.variables.dims[2]);
  const char *origin = graph->origin;
  Node *table = table_of(&search, node->inputs[1], at);
  Node *indices = table && search.indices ? g_checked_indices(search.indices, search.count) : NULL;
  graph->origin = origin;
  if (!indices || !table->is_constant) return node;

  // Legalisation would pad the gathered matrices, and so hide them from the planner.
  Dim padding = dim_const(target->is_cpu ? 0 : round_up(k.constant, K_MULTIPLE) - k.constant);
  table = g_pad(g_broadcast(table, SHAPE(search.count, k, n)), 1, dim_const(0), padding, NULL);
  Node *a = g_pad(g_reshape(node->inputs[0], SHAPE(rows, m, k)), 2, dim_const(0), padding, NULL);
  // The counting sort takes memory for each row and matrix, which must stay below that of the rows themselves.
  bool can_group = dim_is(m, 1) && search.count.constant <= k.constant + n.constant;
  int height = can_group ? tile_rows(target, rows, search.count.constant) : 1;
  Node *y = height > 1 ? grouped_matmul(g_reshape(a, SHAPE(rows, node_dim(a, 2))), table, indices, height)
                       : g_batched_matmul(a, g_indexed_weights(table, indices));
  return g_reshape(y, node->shape);
}

void index_gathered_weights(Graph *graph, const Target *target) {
  graph_rewrite(graph, rewrite_matmul, (void *)target);
}
