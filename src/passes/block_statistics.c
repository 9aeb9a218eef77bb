// Starts the statistics of a group norm in blocks so small that the epilogue of the GEMM before it can reduce them
// (plan/join.c). Later stages merge the blocks' means and squares by Chan's formula, and never read the tensor itself.
#include "graph/narrow_groups.h"
#include "passes/pass.h"

enum { FEWEST_BLOCK_COLUMNS = 4, MAX_TRACED = 12 };
// The planner would unroll a shorter chunk, and mix the stages.
enum { MOST_MERGED_AT_ONCE = 1024, SHORTEST_CHUNK = 40, LONGEST_CHUNK = 256 };
// With fewer channels a conv needs the halo kernels, whose fragments lie along one line of the image.
enum { MANY_CHANNELS = 128 };

typedef struct Moments {
  Node *mean, *squares; // about that mean; NULL for single elements
  int64_t count;
} Moments;

// A stage that others follow takes its squares in one sum, which is then all that it stores of them.
static Moments merged(Moments parts, unsigned axes, bool is_last) {
  int64_t length = axes_length(parts.mean, axes).constant;
  Node *mean = g_with_number(MAP_DIV, g_reduce(MAP_ADD, parts.mean, axes), (double)length);
  Node *distance = g_sub(parts.mean, mean), *squares = g_mul(distance, distance);
  if (parts.squares) squares = g_with_number(MAP_MUL, squares, (double)parts.count);
  squares = g_reduce(MAP_ADD, parts.squares && !is_last ? g_add(parts.squares, squares) : squares, axes);
  if (is_last) squares = g_add(squares, g_reduce(MAP_ADD, parts.squares, axes));
  return (Moments){mean, squares, parts.count * length};
}

static Moments reshaped(Moments moments, Shape shape) {
  return (Moments){g_reshape(moments.mean, shape), g_reshape(moments.squares, shape), moments.count};
}

// The latest GEMM whose result reaches the node element for element.
static const Node *producer_of(const Node *node, int depth) {
  if (node->prim == PRIM_MATMUL || node->prim == PRIM_CONV) return node;
  if (depth == MAX_TRACED || (node->prim != PRIM_MAP && !is_rearrangement(node))) return NULL;
  const Node *latest = NULL;
  for (int i = 0; i < node->input_count; i++) {
    const Node *gemm = producer_of(node->inputs[i], depth + 1);
    if (gemm && (!latest || gemm->id > latest->id)) latest = gemm;
  }
  return latest;
}

static bool can_reduce_blocks(const PassTarget *pass, const Node *gemm, Dim channels) {
  if (!gemm || !has_constant_weights(gemm) || !dim_same(node_dim(gemm, -1), channels)) return false;
  DType type = gemm_operand_type(gemm, pass->target, pass->precision);
  if (!target_has_half_fragments(pass->target, type)) return false;
  if (gemm->prim == PRIM_MATMUL) return gemm->shape.rank == 2;
  return gemm->conv.groups == 1 && !conv_is_direct(gemm, pass->target, type) &&
         (dim_proves_multiple(node_dim(gemm, -2), REDUCED_ROWS) ||
          dim_hint(node_dim(gemm->inputs[0], -1)) >= MANY_CHANNELS);
}

// Of x[images, groups, channels, pixels...] over its channels and pixels. The mean is NULL where blocks do not suit.
static Moments moments_by_blocks(const PassTarget *pass, Node *x, unsigned axes) {
  int rank = x->shape.rank;
  if (x->type != DT_F32 || rank < 4 || axes != (1u << rank) - 4 || !dim_is_const(shape_count(&x->shape)))
    return (Moments){0};
  Dim images = node_dim(x, 0), groups = node_dim(x, 1);
  int64_t channels = node_dim(x, 2).constant, pixels = shape_product(&x->shape, 3, rank).constant;
  int columns = channels % (2 * FEWEST_BLOCK_COLUMNS) ? FEWEST_BLOCK_COLUMNS : 2 * FEWEST_BLOCK_COLUMNS;
  if (channels % columns || pixels % REDUCED_ROWS || group_norm_is_one_kernel(dim_const(channels), channels * pixels) ||
      pixels < REDUCED_ROWS * REDUCED_ROWS || !can_reduce_blocks(pass, producer_of(x, 0), dim_times(groups, channels)))
    return (Moments){0};
  int64_t down = pixels / REDUCED_ROWS, across = channels / columns, chunk = 1;
  if (down * across > MOST_MERGED_AT_ONCE) {
    for (chunk = SHORTEST_CHUNK; down % chunk && chunk <= LONGEST_CHUNK; chunk++) continue;
    if (chunk > LONGEST_CHUNK) return (Moments){0};
  }
  x = g_move_axis(g_reshape(x, SHAPE(images, dim_times(groups, channels), dim_const(pixels))), 1, 2);
  Shape blocks = SHAPE(dim_times(images, down), dim_const(REDUCED_ROWS), dim_times(groups, across), dim_const(columns));
  Moments moments = merged((Moments){g_reshape(x, blocks), .count = 1}, 1u << 1 | 1u << 3, false);
  if (chunk > 1)
    moments =
        merged(reshaped(moments, SHAPE(dim_times(images, down / chunk), dim_const(chunk), blocks.dims[2])), 2, false);
  return merged(reshaped(moments, SHAPE(images, dim_const(down / chunk), groups, dim_const(across))), 1u << 1 | 1u << 3,
                true);
}

// The sum of the squares of x about its mean, or NULL.
static const Node *variance_of(const GraphUses *uses, const Node *x, unsigned axes) {
  const NodeList *users = &uses->users[x->id];
  for (int i = 0; i < users->count; i++) {
    const Node *node = users->items[i];
    for (int depth = 0; node && depth < 2; depth++) {
      const NodeList *next = &uses->users[node->id];
      node = NULL;
      for (int j = 0; j < next->count; j++) {
        const Node *user = next->items[j];
        bool is_square = user && node_is_map(user, MAP_MUL) && user->inputs[0] == user->inputs[1];
        if (depth ? user && user->prim == PRIM_REDUCE : is_square) node = user;
      }
    }
    if (node && node->reduce.axes == axes && variance_data(node) == x) return node;
  }
  return NULL;
}

static Node *rewrite(GraphUses *uses, const Node *old, Node *node) {
  if (old->prim != PRIM_REDUCE || node->prim != PRIM_REDUCE || node->is_constant || old->reduce.op != MAP_ADD)
    return node;
  const Node *data = variance_data(old), *x = data ? data : old->inputs[0];
  if (!data && !variance_of(uses, x, old->reduce.axes)) return node;
  Moments whole = moments_by_blocks(uses->context, uses->rewritten[x->id], old->reduce.axes);
  if (!whole.mean) return node;
  whole = reshaped(whole, old->shape);
  if (!data) return g_with_number(MAP_MUL, whole.mean, (double)whole.count);
  Node *centre = uses->rewritten[old->inputs[0]->inputs[0]->inputs[1]->id];
  Node *distance = g_sub(whole.mean, g_narrow(centre, ~old->reduce.axes));
  return g_add(whole.squares, g_with_number(MAP_MUL, g_mul(distance, distance), (double)whole.count));
}

void start_statistics_in_blocks(Graph *graph, const Target *target, Precision precision) {
  rewrite_with_uses(graph, rewrite, &(PassTarget){target, precision});
}
