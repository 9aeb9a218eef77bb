// Activation functions, as operators and by name for the operators that embed one.
#include <math.h>
#include <string.h>

#include "onnx/lower/compose.h"
#include "onnx/lower/functions.h"
#include "onnx/ops/integers.h"

Node *softplus(Node *x) {
  Node *wide = widened(x), *tail = log_one_plus(g_unary(MAP_EXP, g_unary(MAP_NEG, g_unary(MAP_ABS, wide))));
  return g_cast(g_add(g_with_number(MAP_MAX, wide, 0), tail), x->type);
}

Node *gelu(Node *x, bool by_tanh) {
  Node *curve;
  if (by_tanh) {
    Node *cubic = g_add(x, g_with_number(MAP_MUL, g_mul(g_mul(x, x), x), 0.044715));
    curve = g_unary(MAP_TANH, g_with_number(MAP_MUL, cubic, 0.79788456080286535588)); // the root of 2 / pi
  } else {
    curve = g_unary(MAP_ERF, g_with_number(MAP_MUL, x, sqrt(0.5)));
  }
  Node *gate = g_with_number(MAP_ADD, curve, 1);
  return g_mul(g_with_number(MAP_MUL, x, 0.5), gate);
}

static Node *if_negative(Node *x, Node *value) { return g_select(g_with_number(MAP_LT, x, 0), value, x); }
static Node *linear(Node *x, double slope, double offset) {
  return g_with_number(MAP_ADD, g_with_number(MAP_MUL, x, slope), offset);
}
static Node *exponential_side(Node *x, double alpha) {
  return g_with_number(MAP_MUL, g_cast(exp_minus_one(x), x->type), alpha);
}

static Node *shrink_integers(Node *x, double bias, double lambda) {
  Node *unless_low = g_select(integer_is_above(x, lambda), integer_plus_real(x, -bias), number_like(x, 0));
  return g_select(integer_is_below(x, -lambda), integer_plus_real(x, bias), unless_low);
}

static Node *shrink(Node *x, double bias, double lambda) {
  // ONNX adds in float64, where a bias that is nearly whole may count as whole.
  double fraction = fabs(bias - round(bias));
  if (!dtype_is_float(x->type) && (fraction == 0 || fraction >= 0x1p-20)) return shrink_integers(x, bias, lambda);
  Node *wide = dtype_is_float(x->type) ? x : g_cast(x, DT_F64), *zero = number_like(wide, 0);
  Node *raised = g_with_number(MAP_ADD, wide, bias), *lowered = g_with_number(MAP_SUB, wide, bias);
  Node *unless_low = g_select(g_binary(MAP_LT, number_like(wide, lambda), wide), lowered, zero);
  return g_cast(g_select(g_with_number(MAP_LT, wide, -lambda), raised, unless_low), x->type);
}

static Node *above_threshold(Node *x, double threshold) {
  Node *passes = g_binary(MAP_LT, number_like(x, threshold), x);
  return g_select(passes, x, number_like(x, 0));
}

typedef enum Activation {
  AFFINE,
  CELU,
  CLIP,
  ELU,
  HARD_SIGMOID,
  HARD_SWISH,
  LEAKY_RELU,
  MISH,
  RELU,
  SCALED_TANH,
  SELU,
  SHRINK,
  SIGMOID,
  SOFTPLUS,
  SOFTSIGN,
  SWISH,
  TANH,
  THRESHOLDED_RELU,
  ACTIVATION_COUNT,
} Activation;

static const struct {
  const char *name, *attributes[2];
  double defaults[2];
} ACTIVATIONS[ACTIVATION_COUNT] = {
    [AFFINE] = {"Affine", {"alpha", "beta"}, {1, 0}},
    [CELU] = {"Celu", {"alpha"}, {1}},
    [CLIP] = {"Clip", {"min", "max"}, {-INFINITY, INFINITY}},
    [ELU] = {"Elu", {"alpha"}, {1}},
    [HARD_SIGMOID] = {"HardSigmoid", {"alpha", "beta"}, {0.2, 0.5}},
    [HARD_SWISH] = {.name = "HardSwish"},
    [LEAKY_RELU] = {"LeakyRelu", {"alpha"}, {0.01}},
    [MISH] = {.name = "Mish"},
    [RELU] = {.name = "Relu"},
    [SCALED_TANH] = {"ScaledTanh", {"alpha", "beta"}, {1, 1}},
    [SELU] = {"Selu", {"alpha", "gamma"}, {1.67326319217681884765625, 1.05070102214813232421875}},
    [SHRINK] = {"Shrink", {"bias", "lambd"}, {0, 0.5}},
    [SIGMOID] = {.name = "Sigmoid"},
    [SOFTPLUS] = {.name = "Softplus"},
    [SOFTSIGN] = {.name = "Softsign"},
    [SWISH] = {"Swish", {"alpha"}, {1}},
    [TANH] = {.name = "Tanh"},
    [THRESHOLDED_RELU] = {"ThresholdedRelu", {"alpha"}, {1}},
};

static Node *apply(Activation activation, Node *x, double alpha, double beta) {
  switch (activation) {
  case AFFINE: return linear(x, alpha, beta);
  case CELU: return if_negative(x, exponential_side(g_with_number(MAP_DIV, x, alpha), alpha));
  case CLIP: return clamp(x, alpha, beta);
  case ELU: return if_negative(x, exponential_side(x, alpha));
  case HARD_SIGMOID: return clamp(linear(x, alpha, beta), 0, 1);
  case HARD_SWISH: return g_mul(x, clamp(linear(x, 1.0 / 6, 0.5), 0, 1));
  case LEAKY_RELU: return if_negative(x, g_with_number(MAP_MUL, x, alpha));
  case MISH: return g_mul(x, g_unary(MAP_TANH, softplus(x)));
  case SCALED_TANH: return g_with_number(MAP_MUL, g_unary(MAP_TANH, g_with_number(MAP_MUL, x, beta)), alpha);
  case SELU: return g_with_number(MAP_MUL, if_negative(x, exponential_side(x, alpha)), beta);
  case SHRINK: return shrink(x, alpha, beta);
  case SIGMOID: return g_unary(MAP_SIGMOID, x);
  case SOFTPLUS: return softplus(x);
  case SOFTSIGN: return g_div(x, g_with_number(MAP_ADD, g_unary(MAP_ABS, x), 1));
  case SWISH: return g_mul(x, g_unary(MAP_SIGMOID, g_with_number(MAP_MUL, x, alpha)));
  case TANH: return g_unary(MAP_TANH, x);
  case THRESHOLDED_RELU: return above_threshold(x, alpha);
  default: return g_with_number(MAP_MAX, x, 0);
  }
}

Node *activate(const char *name, Node *x, Reals parameters) {
  for (int i = 0; i < ACTIVATION_COUNT; i++) {
    if (strcmp(name, ACTIVATIONS[i].name) != 0) continue;
    const double *defaults = ACTIVATIONS[i].defaults;
    return apply((Activation)i, x, parameters.count > 0 ? parameters.at[0] : defaults[0],
                 parameters.count > 1 ? parameters.at[1] : defaults[1]);
  }
  return NULL;
}

static void lower_activation(Op *op) {
  double parameters[2] = {0};
  for (int i = 0; i < 2 && ACTIVATIONS[op->variant].attributes[i]; i++)
    parameters[i] = attr_float(op, ACTIVATIONS[op->variant].attributes[i], ACTIVATIONS[op->variant].defaults[i]);
  out(op, 0, apply((Activation)op->variant, in(op, 0), parameters[0], parameters[1]));
}

static void lower_gelu(Op *op) { out(op, 0, gelu(in(op, 0), attr_choice(op, "approximate"))); }

static void out_gated(Op *op, Node *gate) {
  Node *value = in_ranked(op, 1, gate->shape.rank);
  for (int axis = 0; axis < gate->shape.rank; axis++)
    REQUIRE(dim_decide_eq(node_dim(gate, axis), node_dim(value, axis)), "the shapes %s and %s differ",
            shape_string(op->arena, &gate->shape), shape_string(op->arena, &value->shape));
  out(op, 0, g_mul(gate, value));
}

static void lower_geglu(Op *op) { out_gated(op, gelu(in(op, 0), attr_choice(op, "approximate"))); }
static void lower_swiglu(Op *op) { out_gated(op, apply(SWISH, in(op, 0), attr_float(op, "alpha", 1), 0)); }

static void lower_prelu(Op *op) {
  Node *x = in(op, 0), *slope = in(op, 1);
  if (op->opset < 7 && slope->shape.rank == 1 && x->shape.rank > 1) slope = along_axis(slope, 1, x->shape.rank);
  out(op, 0, if_negative(x, g_mul(x, slope)));
}

const Operator activation_operators[] = {
    {"Affine", "", 1, 10, lower_activation, AFFINE, "X -> Y : alpha beta"},
    {"Celu", "", 12, 28, lower_activation, CELU, "X -> Y : alpha"},
    {"Elu", "", 1, 22, lower_activation, ELU, "X -> Y : alpha"},
    {"GeGLU", "", 29, 29, lower_geglu, 0, "A B -> Y : approximate=none|tanh"},
    {"Gelu", "", 20, 20, lower_gelu, 0, "X -> Y : approximate=none|tanh"},
    {"HardSigmoid", "", 1, 22, lower_activation, HARD_SIGMOID, "X -> Y : alpha beta"},
    {"HardSwish", "", 14, 22, lower_activation, HARD_SWISH, "X -> Y"},
    {"LeakyRelu", "", 1, 16, lower_activation, LEAKY_RELU, "X -> Y : alpha"},
    {"Mish", "", 18, 22, lower_activation, MISH, "X -> Y"},
    {"PRelu", "", 1, 16, lower_prelu, 0, "X slope -> Y"},
    {"Relu", "", 1, 14, lower_activation, RELU, "X -> Y"},
    {"ScaledTanh", "", 1, 10, lower_activation, SCALED_TANH, "input -> output : alpha beta"},
    {"Selu", "", 1, 22, lower_activation, SELU, "X -> Y : alpha gamma"},
    {"Shrink", "", 9, 9, lower_activation, SHRINK, "input -> output : bias lambd"},
    {"Sigmoid", "", 1, 13, lower_activation, SIGMOID, "X -> Y"},
    {"Softplus", "", 1, 22, lower_activation, SOFTPLUS, "X -> Y"},
    {"Softsign", "", 1, 22, lower_activation, SOFTSIGN, "input -> output"},
    {"SwiGLU", "", 28, 28, lower_swiglu, 0, "A B -> Y : alpha"},
    {"Swish", "", 24, 24, lower_activation, SWISH, "X -> Y : alpha"},
    {"Tanh", "", 1, 13, lower_activation, TANH, "input -> output"},
    {"ThresholdedRelu", "", 1, 22, lower_activation, THRESHOLDED_RELU, "X -> Y : alpha"},
    {0},
};
