// The norms, activations and matmuls into which ONNX Runtime's optimisers fuse plain operators.
#include "onnx/lower/window.h"
#include "onnx/ops/quantized.h"

static void lower_simplified_layer_norm(Op *op) {
  Node *x = in(op, 0);
  unsigned axes = axes_from(checked_axis(attr_int(op, "axis", -1), x->shape.rank), x->shape.rank);
  Normalized normalized = normalize(x, axes, attr_float(op, "epsilon", 1e-5), false);
  Node *scale = in(op, 1);
  out(op, 0, g_mul(g_cast(normalized.value, scale->type), scale));
  out(op, 1, g_cast(normalized.inverse_deviation, DT_F32));
}

static Normalized normalize_rows(const Op *op, Node *x, bool centered) {
  return normalize(x, 1U << checked_axis(-1, x->shape.rank), attr_float(op, "epsilon", 1e-12), centered);
}

// The variant says whether the mean is taken out. Only then is there a shift among the inputs.
static void lower_skip_layer_norm(Op *op) {
  bool centered = op->variant;
  Node *x = in(op, 0), *biased = plus_optional(x, in_optional(op, centered ? 4 : 3));
  Node *sum = g_add(biased, g_broadcast(in(op, 1), x->shape)), *scale = in(op, 2);
  Normalized normalized = normalize_rows(op, sum, centered);
  out(op, 0, scale_and_shift(normalized.value, scale, centered ? in_optional(op, 3) : NULL));
  Node *inverse = g_cast(normalized.inverse_deviation, DT_F32);
  out(op, 1, centered ? g_cast(normalized.mean, DT_F32) : g_broadcast(number_like(inverse, 0), inverse->shape));
  out(op, 2, inverse);
  out(op, 3, sum);
}

enum { WORD_IDS, SEGMENT_IDS, WORDS, POSITIONS, SEGMENTS, SCALE, SHIFT, MASK, POSITION_IDS };

// One of the five weights, or its rows at `ids`. The quantised variant has their scales and zero points after the mask.
static Node *embedding_weight(Op *op, int index, Node *ids) {
  Node *x = ids ? take(in_ranked(op, index, 2), 0, ids) : in(op, index);
  if (!op->variant) return x;
  int scale = MASK + 1 + index - WORDS;
  Quantized weight = in_quantized(op, index, scale, scale + MASK - WORDS);
  REQUIRE(!weight.scale->shape.rank, "input %d must hold one scale", scale);
  return dequantize(x, weight.scale, weight.zero_point);
}

static void lower_embed_layer_norm(Op *op) {
  Node *ids = in_ranked(op, WORD_IDS, 2), *sum = embedding_weight(op, WORDS, ids);
  bool has_places = !op->variant && has_input(op, POSITION_IDS);
  Node *places = has_places ? in_ranked(op, POSITION_IDS, 2) : positions(op->graph, node_dim(ids, 1), 1, 2);
  sum = g_add(sum, embedding_weight(op, POSITIONS, places));
  if (has_input(op, SEGMENT_IDS)) sum = g_add(sum, embedding_weight(op, SEGMENTS, in_ranked(op, SEGMENT_IDS, 2)));
  Node *normalized = normalize_rows(op, sum, true).value, *scale = embedding_weight(op, SCALE, NULL);
  out(op, 0, scale_and_shift(normalized, scale, embedding_weight(op, SHIFT, NULL)));
  Node *mask = has_input(op, MASK) ? in(op, MASK) : number_like(ids, 0);
  Node *is_word = g_broadcast(g_cast(g_with_number(MAP_EQ, mask, 1), DT_I32), ids->shape);
  out(op, 1, drop_axes(g_reduce(MAP_ADD, is_word, 1U << 1), 1U << 1));
  out(op, 2, sum);
}

// The variant says whether it is the approximation by tanh.
static void lower_gelu(Op *op) {
  Node *x = in(op, 0);
  out(op, 0, gelu(plus_optional(x, in_optional(op, 1)), op->variant));
}

static void lower_quick_gelu(Op *op) {
  Node *x = in(op, 0);
  out(op, 0, g_mul(x, g_unary(MAP_SIGMOID, g_with_number(MAP_MUL, x, attr_float(op, "alpha", 1.702)))));
}

static void out_activated(Op *op, Node *x, Reals parameters) {
  const char *name = attr_string(op, "activation", "");
  Node *y = *name ? activate(name, x, parameters) : x;
  if (!y) fail(ERROR_UNSUPPORTED, "the activation '%s' is not supported", name);
  out(op, 0, y);
}

static void lower_fused_conv(Op *op) {
  Node *x = in(op, 0), *w = in(op, 1), *y = convolve(op, x, w, in_optional(op, 2));
  out_activated(op, plus_optional(y, in_optional(op, 3)), attr_floats(op, "activation_params"));
}

static void lower_fused_gemm(Op *op) {
  const char *second = has_attribute(op, "activation_gamma") ? "activation_gamma" : "activation_beta";
  double parameters[] = {attr_float(op, "activation_alpha", 0), attr_float(op, second, 0)};
  REQUIRE(has_attribute(op, "activation_alpha") || !has_attribute(op, second),
          "attribute '%s' needs 'activation_alpha'", second);
  int count = has_attribute(op, "activation_alpha") ? 1 + has_attribute(op, second) : 0;
  out_activated(op, gemm(op), (Reals){count, parameters});
}

static Node *in_transposed(Op *op, int index, const char *batch_flag, const char *flag) {
  Node *x = in(op, index);
  if (attr_int(op, batch_flag, 0)) x = g_move_axis(x, 0, x->shape.rank - 2);
  return attr_int(op, flag, 0) ? swap_last_axes(x) : x;
}

static void lower_fused_mat_mul(Op *op) {
  Node *a = in_transposed(op, 0, "transBatchA", "transA"), *b = in_transposed(op, 1, "transBatchB", "transB");
  out(op, 0, g_with_number(MAP_MUL, g_matmul(a, b), attr_float(op, "alpha", 1)));
}

#define ACTIVATION                                                                                                     \
  "activation=Affine|Celu|Clip|Elu|HardSigmoid|HardSwish|LeakyRelu|Mish|Relu|ScaledTanh|Selu|Shrink|"                  \
  "Sigmoid|Softplus|Softsign|Swish|Tanh|ThresholdedRelu"

const Operator fused_operators[] = {
    {"SimplifiedLayerNormalization", "", 1, 1, lower_simplified_layer_norm, 0,
     "X scale -> Y inv_std_var : axis epsilon ~stash_type"},
    {"BiasGelu", MICROSOFT_DOMAIN, 1, 1, lower_gelu, false, "A B -> C"},
    {"EmbedLayerNormalization", MICROSOFT_DOMAIN, 1, 1, lower_embed_layer_norm, 0,
     "input_ids segment_ids word_embedding position_embedding ~segment_embedding gamma beta mask position_ids "
     "-> output mask_index embedding_sum : epsilon ~mask_index_type"},
    {"FastGelu", MICROSOFT_DOMAIN, 1, 1, lower_gelu, true, "X bias -> Y"},
    {"FusedConv", MICROSOFT_DOMAIN, 1, 1, lower_fused_conv, 0,
     "X W B Z -> Y : " ACTIVATION " activation_params ceil_mode=0 group " WINDOW_ATTRIBUTES},
    {"FusedGemm", MICROSOFT_DOMAIN, 1, 1, lower_fused_gemm, 0,
     "A B ~C -> Y : " ACTIVATION " activation_alpha activation_beta activation_gamma alpha beta transA transB"},
    {"FusedMatMul", MICROSOFT_DOMAIN, 1, 1, lower_fused_mat_mul, 0,
     "A B -> Y : alpha transA transB transBatchA transBatchB"},
    {"Gelu", MICROSOFT_DOMAIN, 1, 1, lower_gelu, false, "X !bias -> Y"},
    {"QEmbedLayerNormalization", MICROSOFT_DOMAIN, 1, 1, lower_embed_layer_norm, true,
     "input_ids segment_ids word_embedding position_embedding ~segment_embedding gamma beta mask word_scale "
     "position_scale ~segment_scale gamma_scale beta_scale word_zero_point position_zero_point ~segment_zero_point "
     "gamma_zero_point beta_zero_point -> output mask_index : epsilon"},
    {"QuickGelu", MICROSOFT_DOMAIN, 1, 1, lower_quick_gelu, 0, "X -> Y : alpha"},
    {"SkipLayerNormalization", MICROSOFT_DOMAIN, 1, 1, lower_skip_layer_norm, true,
     "input skip gamma beta bias -> output mean inv_std_var input_skip_bias_sum : epsilon"},
    {"SkipSimplifiedLayerNormalization", MICROSOFT_DOMAIN, 1, 1, lower_skip_layer_norm, false,
     "input skip gamma bias -> output mean inv_std_var input_skip_bias_sum : epsilon"},
    {0},
};
