// Helpers shared by the graph passes.
#include "passes/pass.h"

#include <math.h>

#include "graph/dequantized.h"

typedef struct RewriteWithUses {
  Graph *graph;
  Node *(*rule)(GraphUses *uses, const Node *old, Node *rebuilt);
  GraphUses uses;
} RewriteWithUses;

static void add_user(GraphUses *uses, const Node *node, Node *user) {
  NodeList *users = &uses->users[node->id];
  if (!users->count || users->items[users->count - 1] != user) LIST_PUSH(uses->scratch, users, user);
}

static Node *apply_rule(void *context, const Node *old, Node *rebuilt) {
  RewriteWithUses *rewrite = context;
  Node **rewritten = &rewrite->uses.rewritten[old->id];
  if (!*rewritten) *rewritten = g_reshape(rewrite->rule(&rewrite->uses, old, rebuilt), old->shape);
  return *rewritten;
}

static void find_uses_and_rewrite(Arena *scratch, void *context) {
  RewriteWithUses *rewrite = context;
  Graph *graph = rewrite->graph;
  GraphUses *uses = &rewrite->uses;
  uses->scratch = scratch;
  uses->users = NEW(scratch, NodeList, graph->node_count);
  uses->rewritten = NEW(scratch, Node *, graph->node_count);
  NodeList nodes = graph_reachable(scratch, graph->outputs.items, graph->outputs.count);
  for (int i = 0; i < nodes.count; i++)
    for (int j = 0; j < nodes.items[i]->input_count; j++) add_user(uses, nodes.items[i]->inputs[j], nodes.items[i]);
  for (int i = 0; i < graph->outputs.count; i++) add_user(uses, graph->outputs.items[i], NULL);
  graph_rewrite(graph, apply_rule, rewrite);
}

void rewrite_with_uses(Graph *graph, Node *(*rule)(GraphUses *uses, const Node *old, Node *rebuilt),
                       const void *context) {
  with_scratch_arena(find_uses_and_rewrite, &(RewriteWithUses){graph, rule, {.context = context}});
}

Node *constant_along(Node *node, int axis) {
  if (node_varying_axes(node) & ~(1u << axis)) return NULL;
  Node *vector = g_reshape(g_narrow(node, 1u << axis), SHAPE(node_dim(node, axis)));
  return vector->is_constant ? vector : NULL;
}

Dim axes_length(const Node *x, unsigned axes) {
  Dim length = dim_const(1);
  for (int i = 0; i < x->shape.rank; i++)
    if (axes >> i & 1) length = dim_mul(length, node_dim(x, i));
  return length;
}

Node *in_chunks(Node *x, int axis, int chunk, Node *fill) {
  Dim length = node_dim(x, axis), chunks = dim_ceil_div(length, dim_const(chunk));
  Shape shape = {0};
  for (int i = 0; i < x->shape.rank; i++) {
    if (i == axis) shape_push(&shape, chunks);
    shape_push(&shape, i == axis ? dim_const(chunk) : node_dim(x, i));
  }
  return g_reshape(g_pad(x, axis, dim_const(0), dim_sub(dim_times(chunks, chunk), length), fill), shape);
}

int follow_axis(const Node *view, int axis) {
  const Shape *source = &view->inputs[0]->shape, *shape = &view->shape;
  Dim stride = shape_product(source, axis + 1, source->rank);
  for (int i = 0; i < shape->rank; i++) {
    if (view->view.kind == VIEW_TRANSPOSE ? view->view.order[i] == axis
                                          : dim_same(shape->dims[i], source->dims[axis]) &&
                                                dim_same(shape_product(shape, i + 1, shape->rank), stride))
      return i;
  }
  return -1;
}

// Changed weights would be rounded again in a narrower type than the epilogue's float32, and float16 also lacks the
// range. Only float32 weights that become bfloat16 lose nothing more than they would unchanged.
bool can_change_weights(const PassTarget *pass, const Node *gemm) {
  if (gemm->prim == PRIM_CONV && conv_is_depthwise(gemm)) return true;
  DType operand = gemm_operand_type(gemm, pass->target, pass->precision);
  return operand != DT_F16 && !(operand == DT_BF16 && gemm_input_type(gemm) == DT_BF16);
}

typedef struct RangeCheck {
  DType type;
  double limit;
  bool holds;
} RangeCheck;

static void check_range(void *context, size_t offset, Bytes block) {
  RangeCheck *check = context;
  (void)offset;
  for (int64_t i = 0; i < (int64_t)block.size / dtype_size(check->type); i++)
    check->holds &= fabs(scalar_load(check->type, block.data, i).real) <= check->limit;
}

// A sum of weights in float16 is rounded no worse than each input that it multiplies, but it must not overflow.
bool can_sum_weights(const PassTarget *pass, const Node *conv, int64_t terms) {
  enum { LARGEST_FLOAT16 = 65504 };
  if (can_change_weights(pass, conv)) return true;
  const Node *w = conv->inputs[1];
  while (is_rearrangement(w) || (node_is_map(w, MAP_CAST) && dtype_is_float(w->inputs[0]->type))) w = w->inputs[0];
  if (w->prim != PRIM_CONSTANT || gemm_operand_type(conv, pass->target, pass->precision) != DT_F16) return false;
  RangeCheck check = {w->type, (double)LARGEST_FLOAT16 / (double)terms, true};
  constant_visit(w, check_range, &check);
  return check.holds;
}

Node *compacted(Node *x) {
  unsigned varying = 0;
  for (int axis = 0; axis < x->shape.rank; axis++)
    varying |= (unsigned)!node_is_blockwise(x, axis, node_dim(x, axis)) << axis;
  return g_narrow(x, varying);
}

bool is_single_along(const Node *x, unsigned axes) {
  for (int axis = 0; axis < x->shape.rank; axis++)
    if (axes >> axis & 1U && !dim_is(node_dim(x, axis), 1)) return false;
  return true;
}

unsigned summed_axes(const Node *gemm, int input) {
  int rank = gemm->shape.rank;
  return gemm->prim == PRIM_CONV ? (1U << rank) - 1 - (unsigned)input : 1U << (rank - 1 - input);
}

Node *by_column(const Node *gemm, Node *x) { return gemm->prim == PRIM_CONV ? g_reshape(x, SHAPE(node_dim(x, 0))) : x; }
