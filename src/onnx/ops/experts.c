// Mixtures of experts and grouped matmuls. Each row is multiplied by matrices that are gathered by its indices, and
// passes/indexing/index_weights.c later has those read in place.
#include <math.h>

#include "onnx/lower/narrow.h"
#include "onnx/ops/quantized.h"

enum { UP, DOWN, LINEAR, PROJECTIONS }; // fc1, fc2 and fc3
enum { RELU, GELU, SILU, IDENTITY, SWIGLU };
enum { UNFUSED, INTERLEAVED, CONCATENATED };
enum { INTEGER, MXFP4, NVFP4, FP8 };
enum { QMOE_ZERO_POINTS = 11, QMOE_ROUTER_WEIGHTS = 14, QMOE_GLOBAL_SCALES };

// Multiplies x [rows, 1 or selections, K] by the matrices of w [groups, K, N] that groups [rows, selections] names.
static Node *selected_products(Node *x, Node *w, Node *bias, Node *groups) {
  Shape shape = SHAPE(node_dim(groups, 0), node_dim(groups, 1), node_dim(w, 2));
  Node *y;
  bool is_read_in_place = w->is_constant && dtype_widened(w->type) == DT_F32;
  if (is_read_in_place || dim_decide_lt(shape_count(&groups->shape), node_dim(w, 0))) {
    y = g_reshape(g_matmul(insert_axis(x, 2), take(w, 0, groups)), shape);
  } else {
    // The weights would be copied for each row, so every group multiplies every row instead.
    Shape axes = graph_axes(x->graph, 3);
    Shape at = SHAPE(dim_const(0), axes.dims[0], dim_is(node_dim(x, 1), 1) ? dim_const(0) : axes.dims[1], axes.dims[2]);
    Node *all = g_matmul(g_reshape(x, SHAPE(shape_product(&x->shape, 0, 2), node_dim(x, 2))), w);
    all = g_reshape(all, SHAPE(node_dim(w, 0), node_dim(x, 0), node_dim(x, 1), node_dim(w, 2)));
    y = g_gather(all, shape, at, (Node *[MAX_RANK]){insert_axis(groups, 2)});
  }
  return bias ? g_add(y, g_broadcast(take(bias, 0, groups), shape)) : y;
}

static Node *in_biases(Op *op, int index) { return has_input(op, index) ? in_ranked(op, index, 2) : NULL; }

static void lower_grouped_mat_mul(Op *op) {
  Node *x = in_ranked(op, 0, 2), *w = in_ranked(op, 1, 3), *groups = in_ranked(op, 2, 2);
  REQUIRE(dim_decide_eq(node_dim(groups, 0), node_dim(x, 0)), "the indices %s do not fit the input %s",
          shape_string(op->arena, &groups->shape), shape_string(op->arena, &x->shape));
  if (attr_int(op, "transB", 0)) w = swap_last_axes(w);
  out(op, 0, selected_products(insert_axis(x, 1), w, in_biases(op, 3), groups));
}

// Both are [tokens, k], and the weights are float32.
typedef struct Routing {
  Node *experts, *weights;
} Routing;

// The weights of Phi-3.5-MoE's SparseMixer: each chosen expert's share of a softmax over the experts that were not
// chosen before it and whose logits are close to its own.
static Node *sparse_mixer_weights(Node *logits, Node *order, Dim k) {
  const double jitter = 0.01;
  Graph *graph = logits->graph;
  Node *sorted = take_along(logits, 1, order), *others = insert_axis(sorted, 1);
  Node *chosen = insert_axis(with_length(sorted, 1, k), 2), *gap = g_sub(chosen, others);
  Node *reach = g_with_number(MAP_MUL, g_binary(MAP_MAX, g_unary(MAP_ABS, others), chosen), 2 * jitter);
  Node *is_left = g_binary(MAP_LE, positions(graph, k, 1, 3), positions(graph, node_dim(logits, 1), 2, 3));
  Node *competes = g_binary(MAP_AND, is_left, g_binary(MAP_LE, gap, reach));
  Node *terms = g_select(competes, g_unary(MAP_EXP, g_unary(MAP_NEG, gap)), number_like(gap, 0));
  return reciprocal(drop_axes(g_reduce(MAP_ADD, terms, 1U << 2), 1U << 2));
}

// `mixing` is NULL, or holds the weights in place of the logits' softmax.
static Routing route(Op *op, Node *logits, Node *mixing) {
  int64_t k = attr_int(op, "k", 1);
  REQUIRE(k >= 1 && dim_decide_le(dim_const(k), node_dim(logits, 1)), "cannot choose %lld of %lld experts",
          (long long)k, (long long)dim_hint(node_dim(logits, 1)));
  bool normalizes = attr_int(op, "normalize_routing_weights", 0), is_sparse = attr_int(op, "use_sparse_mixer", 0);
  Node *order = g_sort(logits, true), *experts = with_length(order, 1, dim_const(k));
  logits = widened(logits);
  if (mixing) {
    Node *weights = widened(take_along(g_broadcast(mixing, logits->shape), 1, experts));
    Node *sum = g_reduce(MAP_ADD, weights, 1U << 1);
    sum = g_select(g_binary(MAP_EQ, sum, number_like(sum, 0)), number_like(sum, 1), sum);
    return (Routing){experts, normalizes ? g_div(weights, sum) : weights};
  }
  if (is_sparse) return (Routing){experts, sparse_mixer_weights(logits, order, dim_const(k))};
  return (Routing){experts, normalizes ? g_softmax(take_along(logits, 1, experts), 1)
                                       : take_along(g_softmax(logits, 1), 1, experts)};
}

// `linear` is NULL unless the node has a third projection. Without one, SwiGLU's halves are interleaved by default.
static Node *expert_activation(Op *op, Node *gate, Node *linear) {
  int kind = attr_choice(op, "activation_type");
  if (kind != SWIGLU) {
    if (kind == GELU) gate = gelu(gate, true);
    if (kind == RELU || kind == SILU) gate = activate(kind == RELU ? "Relu" : "Swish", gate, (Reals){0});
    return linear ? g_mul(gate, linear) : gate;
  }
  if (!linear) {
    bool is_interleaved = attr_int(op, "swiglu_fusion", UNFUSED) != CONCATENATED;
    Dim half = node_dim(equal_part(gate, 2, 0, 2), 2);
    linear = g_slice(gate, 2, is_interleaved ? dim_const(1) : half, half, 1 + is_interleaved);
    gate = g_slice(gate, 2, dim_const(0), half, 1 + is_interleaved);
  }
  double limit = attr_float(op, "swiglu_limit", INFINITY), alpha = attr_float(op, "activation_alpha", 1);
  if (limit < INFINITY) {
    gate = g_with_number(MAP_MIN, gate, limit);
    linear = clamp(linear, -limit, limit);
  }
  return g_mul(activate("Swish", gate, (Reals){1, &alpha}),
               g_with_number(MAP_ADD, linear, attr_float(op, "activation_beta", 0)));
}

// The weights are [experts, N, K]. The third projection and all biases may be NULL.
static void out_mixture(Op *op, Node *const *weights, Node *const *biases, Node *mixing) {
  Node *x = in(op, 0), *logits = in_ranked(op, 1, 2);
  Dim tokens = node_dim(logits, 0);
  REQUIRE(x->shape.rank >= 2 && dim_decide_eq(shape_product(&x->shape, 0, x->shape.rank - 1), tokens),
          "the router's logits %s do not have one row for each token of %s", shape_string(op->arena, &logits->shape),
          shape_string(op->arena, &x->shape));
  for (int i = 0; i < PROJECTIONS; i++)
    REQUIRE(weights[i] ? dim_decide_eq(node_dim(weights[i], 0), node_dim(logits, 1)) : !biases[i],
            "fc%d needs weights for each of the router's %lld experts", i + 1,
            (long long)dim_hint(node_dim(logits, 1)));
  Routing routing = route(op, logits, mixing);
  Node *rows = g_reshape(x, SHAPE(tokens, dim_const(1), node_dim(x, -1))), *results[PROJECTIONS] = {0};
  for (int i = UP; i <= LINEAR; i += LINEAR)
    if (weights[i]) results[i] = selected_products(rows, swap_last_axes(weights[i]), biases[i], routing.experts);
  Node *hidden = g_cast(expert_activation(op, results[UP], results[LINEAR]), x->type);
  Node *y = selected_products(hidden, swap_last_axes(weights[DOWN]), biases[DOWN], routing.experts);
  y = g_reduce(MAP_ADD, g_mul(widened(y), insert_axis(routing.weights, 2)), 1U << 1);
  out(op, 0, g_cast(g_reshape(y, x->shape), x->type));
}

static void lower_moe(Op *op) {
  Node *weights[PROJECTIONS] = {0}, *biases[PROJECTIONS];
  for (int i = 0; i < PROJECTIONS; i++) {
    if (i != LINEAR || has_input(op, 2 + 2 * i)) weights[i] = in_ranked(op, 2 + 2 * i, 3);
    biases[i] = in_biases(op, 3 + 2 * i);
  }
  out_mixture(op, weights, biases, NULL);
}

// One projection of QMoE, with its elements unpacked but still in the order of the file.
typedef struct PackedExperts {
  Node *codes;
  DType type;
  Shape shape; // [experts, N, K]
} PackedExperts;

static PackedExperts in_packed_experts(Op *op, int projection, int format, Dim k) {
  Tensor data = in_tensor(op, 2 + 3 * projection);
  REQUIRE(data.shape.rank == 3 && data.type == (format == FP8 ? DT_F8E4M3FN : DT_U8),
          "the weights of fc%d, %s %s, do not suit the 'quant_type'", projection + 1, dtype_name(data.type),
          shape_string(op->arena, &data.shape));
  PackedExperts packed = {.type = format == FP8 ? data.type : DT_F4E2M1};
  if (format == INTEGER) {
    const char *name = arena_printf(op->arena, "fc%d_expert_weight_bits", projection + 1);
    packed.type = unsigned_weight_type(attr_int(op, name, attr_int(op, "expert_weight_bits", 4)));
  }
  packed.codes = unpack_weights(data.node, packed.type);
  int64_t count = dim_specialize(shape_product(&packed.codes->shape, 1, 3)), inputs = dim_specialize(k);
  REQUIRE(inputs > 0 && count % inputs == 0, "the weights of fc%d, %s, do not fit %lld inputs", projection + 1,
          shape_string(op->arena, &data.shape), (long long)inputs);
  packed.shape = SHAPE(data.shape.dims[0], dim_const(count / inputs), dim_const(inputs));
  return packed;
}

static Node *integer_zero_points(Op *op, int projection, const PackedExperts *packed, Shape blocks) {
  if (!has_input(op, QMOE_ZERO_POINTS + projection)) return middle_level(op->graph, packed->type);
  Node *given = unpack_weights(in(op, QMOE_ZERO_POINTS + projection), packed->type);
  REQUIRE(given->shape.rank == 2 || given->shape.rank == 3, "zero points must have rank 2 or 3");
  int last = given->shape.rank - 1;
  REQUIRE(dim_decide_le(blocks.dims[last], node_dim(given, last)), "fc%d has too few zero points", projection + 1);
  return g_reshape(with_length(given, last, blocks.dims[last]), blocks);
}

// `is_k_first` says that the file's shapes are [experts, K, N].
static Node *dequantize_experts(Op *op, int projection, int format, const PackedExperts *packed, bool is_k_first) {
  Shape shape = packed->shape;
  Dim n = shape.dims[1], k = shape.dims[2];
  int64_t block = format == MXFP4 ? 32 : format == NVFP4 ? 16 : attr_int(op, "block_size", 0);
  Node *codes = g_reshape(packed->codes, shape), *scales = g_number(op->graph, DT_F32, 1), *zero_points = NULL;
  if (format != FP8 || block > 0) {
    scales = with_trailing_axes(tensor_decode(in_tensor(op, 3 + 3 * projection)), 3);
    REQUIRE(scales->shape.rank == 3, "the scales of fc%d must have rank 2 or 3", projection + 1);
    if (block <= 0) block = MAX(k.constant / MAX(dim_specialize(node_dim(scales, 2)), 1), 1);
    if (format == INTEGER) zero_points = integer_zero_points(op, projection, packed, scales->shape);
    if (zero_points && zero_points->shape.rank) zero_points = repeat_elements(zero_points, 2, block, k);
    if (format == FP8) scales = repeat_elements(scales, 1, block, n);
    scales = g_broadcast(g_cast(repeat_elements(scales, 2, block, k), DT_F32), shape);
  }
  if (format != INTEGER && (format != FP8 || block <= 0))
    scales = g_mul(scales, along_axis(in_ranked(op, QMOE_GLOBAL_SCALES + projection % 2, 1), 0, 3));
  if (format == INTEGER) {
    int64_t layout = attr_int(op, "weights_prepacked", -1);
    // The columns of all experts are interleaved alike, as long as each expert has whole groups of them.
    Shape columns = SHAPE(dim_mul(shape.dims[0], n), k);
    if (layout == 1 || (layout == -1 && is_k_first))
      codes = g_reshape(from_prepacked(codes, columns, dtype_bits(packed->type), true), shape);
    return dequantize(codes, scales, zero_points);
  }
  if (format != FP8 && (is_k_first || format == MXFP4))
    codes = swap_last_axes(g_reshape(codes, SHAPE(shape.dims[0], k, n)));
  return dequantize(codes, scales, NULL);
}

// Exports for CUDA leave `weights_prepacked` out just as those for the CPU do, so only their shapes tell them apart.
static void lower_qmoe(Op *op) {
  Node *x = in(op, 0), *weights[PROJECTIONS] = {0}, *biases[PROJECTIONS];
  REQUIRE(x->shape.rank >= 2, "the input must have rank 2 or 3, not %d", x->shape.rank);
  int format = attr_choice(op, "quant_type"), count = has_input(op, 2 + 3 * LINEAR) ? PROJECTIONS : LINEAR;
  bool is_fused = count == LINEAR && attr_choice(op, "activation_type") == SWIGLU, is_k_first = false;
  REQUIRE(count == PROJECTIONS || !(has_input(op, 3 + 3 * LINEAR) || has_input(op, QMOE_ZERO_POINTS + LINEAR)),
          "fc3 has scales or zero points but no weights");
  PackedExperts packed[PROJECTIONS];
  for (int i = 0; i < count; i++) {
    Dim k = i == DOWN ? dim_div(packed[UP].shape.dims[1], dim_const(1 + is_fused)) : node_dim(x, -1);
    packed[i] = in_packed_experts(op, i, format, k);
    is_k_first |= !dim_decide_eq(node_dim(packed[i].codes, 1), packed[i].shape.dims[1]);
    REQUIRE(format == INTEGER || !has_input(op, QMOE_ZERO_POINTS + i), "only integer weights have zero points");
  }
  for (int i = 0; i < PROJECTIONS; i++) {
    if (i < count) weights[i] = g_cast(dequantize_experts(op, i, format, &packed[i], is_k_first), x->type);
    biases[i] = in_biases(op, 4 + 3 * i);
  }
  out_mixture(op, weights, biases, in_optional(op, QMOE_ROUTER_WEIGHTS));
}

#define MOE_ATTRIBUTES                                                                                                 \
  "~activation_alpha ~activation_beta activation_type=relu|gelu|silu|identity|swiglu k normalize_routing_weights "     \
  "~swiglu_fusion=0|1|2 ~swiglu_limit use_sparse_mixer"

const Operator expert_operators[] = {
    {"GroupedMatMul", "", 29, 29, lower_grouped_mat_mul, 0, "input weights group_indices bias -> output : transB"},
    {"MoE", MICROSOFT_DOMAIN, 1, 1, lower_moe, 0,
     "input router_probs fc1_experts_weights fc1_experts_bias fc2_experts_weights fc2_experts_bias "
     "fc3_experts_weights fc3_experts_bias -> output : " MOE_ATTRIBUTES},
    {"QMoE", MICROSOFT_DOMAIN, 1, 1, lower_qmoe, 0,
     "input router_probs fc1_experts_weights ~fc1_scales fc1_experts_bias fc2_experts_weights ~fc2_scales "
     "fc2_experts_bias fc3_experts_weights ~fc3_scales fc3_experts_bias fc1_zero_points fc2_zero_points "
     "fc3_zero_points router_weights ~fc1_global_scale ~fc2_global_scale !fc1_act_scale !fc2_act_scale "
     "!fc1_act_block_scale !fc2_act_block_scale -> output : " MOE_ATTRIBUTES
     " ~accuracy_level ~block_size ~expert_weight_bits ~fc1_expert_weight_bits ~fc2_expert_weight_bits "
     "~fc3_expert_weight_bits quant_type=int|fp4|nvfp4|fp8 ~weights_prepacked=-1|0|1"},
    {0},
};
