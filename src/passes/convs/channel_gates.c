// Moves a gate that scales the channels of each image, as in squeeze-and-excitation, into the weights of the matmul
// that follows. Each image then has weights of its own, which are far fewer than its pixels, and the gated image is
// never stored.
#include "graph/dequantized.h"
#include "passes/pass.h"

enum { LONGEST_CHAIN = 4, FEWEST_PIXELS = 512, PIXELS_PER_COLUMN = 4, FEW_COLUMNS = 128, FEWEST_BYTES = 6 << 20 };
// The largest weight of a column in float16. Even the smallest gate then leaves that weight a normal number.
enum { SCALED_TOP = 1 << 14 };

static bool is_number_within(const Node *node, double low, double high) {
  return node->prim == PRIM_LITERAL && node->literal.real >= low && node->literal.real <= high;
}

// Whether the node lies between 0 and `top`, which is at least 1, unless it is NaN.
static bool is_gate(const Node *node, double top) {
  while (node_is_map(node, MAP_CAST) || (node->prim == PRIM_VIEW && node->view.kind != VIEW_PAD))
    node = node->inputs[0];
  if (!dtype_is_float(node->type)) return false;
  if (node_is_map(node, MAP_DIV) && is_number_within(node->inputs[1], 1, SCALED_TOP))
    return is_gate(node->inputs[0], top * node->inputs[1]->literal.real);
  return node_is_map(node, MAP_SIGMOID) ||
         (node_is_map(node, MAP_MIN) && is_number_within(node->inputs[1], 0, top) &&
          node_is_map(node->inputs[0], MAP_MAX) && is_number_within(node->inputs[0]->inputs[1], 0, top));
}

// a[images, pixels, K] times w[K, N], where each image's rows of w are scaled by gate[images, 1, K].
static Node *gated_product(Node *a, Node *gate, Node *w, DType operand) {
  DType type = a->type;
  w = g_cast(g_move_axis(w, 0, 1), DT_F32);
  Node *unit = g_number(a->graph, DT_F32, 1);
  if (operand == DT_F16 || type == DT_F16) {
    Node *largest = g_reduce(MAP_MAX, g_unary(MAP_ABS, w), 2);
    largest = g_with_number(MAP_MIN, g_with_number(MAP_MAX, largest, 0x1p-60), 0x1p60);
    unit = g_with_number(MAP_MUL, largest, 1.0 / SCALED_TOP);
    w = g_div(w, unit);
    unit = g_move_axis(unit, 0, 1);
  }
  w = g_cast(g_mul(w, g_cast(gate, DT_F32)), type);
  // The sums stay in float32 until they are scaled back.
  return g_cast(g_mul(g_batched_matmul(g_cast(a, DT_F32), g_cast(g_move_axis(w, 1, 2), DT_F32)), unit), type);
}

static Node *fold_gate(GraphUses *uses, const Node *old, Node *node) {
  const PassTarget *pass = uses->context;
  if (old->prim != PRIM_MATMUL || node->prim != PRIM_MATMUL || !has_constant_weights(node) ||
      !dtype_is_float(node->type) || dtype_size(node->type) > 4 ||
      dequantized_match(node->inputs[1], &(Dequantized){0}))
    return node;
  const Node *chain[LONGEST_CHAIN], *product = old->inputs[0];
  int length = 0;
  for (; length < LONGEST_CHAIN && is_rearrangement(product) && user_count(uses, product) == 1; length++) {
    // The images must stay outermost.
    if (product->view.kind == VIEW_TRANSPOSE && product->view.order[0]) return node;
    chain[length] = product;
    product = product->inputs[0];
  }
  if (!node_is_map(product, MAP_MUL) || user_count(uses, product) != 1 || product->shape.rank < 3) return node;
  Dim images = node_dim(product, 0), depth = node_dim(node->inputs[0], -1), columns = node_dim(node, -1);
  if (!dim_same(shape_count(&node->inputs[1]->shape), dim_mul(depth, columns))) return node;
  for (int i = 0; i < 2 * (product->shape.rank - 1); i++) {
    int side = i % 2, channels = 1 + i / 2, axis = channels;
    unsigned own_axes = 1U | 1U << channels;
    if (node_varying_axes(product->inputs[side]) & ~own_axes || !is_gate(product->inputs[side], 1)) continue;
    Node *a = uses->rewritten[product->inputs[!side]->id];
    for (int j = length - 1; j >= 0 && axis > 0; j--) {
      axis = follow_axis(chain[j], axis);
      a = g_rebuild(chain[j], &a);
    }
    Dim pixels = axes_length(product, ~own_axes);
    DType operand = gemm_operand_type(node, pass->target, pass->precision);
    if (axis != node->shape.rank - 1 || dim_hint(pixels) < MAX(FEWEST_PIXELS, PIXELS_PER_COLUMN * dim_hint(columns)) ||
        dim_hint(shape_count(&a->shape)) < FEWEST_BYTES / dtype_size(operand))
      continue;
    // Weights that change cannot be split ahead of time, and their passes are slower.
    if (operand == DT_F32 && target_splits_float32(pass->target, pass->precision) && dim_hint(columns) > FEW_COLUMNS)
      continue;
    Node *gate = g_narrow(uses->rewritten[product->inputs[side]->id], own_axes);
    return gated_product(g_reshape(a, SHAPE(images, pixels, depth)),
                         g_reshape(gate, SHAPE(images, dim_const(1), depth)),
                         g_reshape(node->inputs[1], SHAPE(depth, columns)), operand);
  }
  return node;
}

void fold_channel_gates(Graph *graph, const Target *target, Precision precision) {
  // Sums in float16 have no room for the scaled weights.
  if (precision != PRECISION_FP16_ACC) rewrite_with_uses(graph, fold_gate, &(PassTarget){target, precision});
}
