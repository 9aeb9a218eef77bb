// Random operators. Each number is a keyed hash of its position, so all can be made at once, on any device.
//
// The key comes from the node's last input, the draw: how many draws the session has made, and the option seed or
// a reading of the clock. A node with a seed ignores both, so a new session repeats its numbers.
#include "onnx/ops/random.h"

#include "onnx/lower/narrow.h"
#include "onnx/ops/fourier.h"
#include "onnx/ops/parts.h"

enum { DRAW_COUNT, DRAW_CLOCK };
enum { FRACTION_BITS = 24 };

static Node *folded(Node *x, int shift) { return g_binary(MAP_XOR, x, g_with_number(MAP_SHR, x, shift)); }

// The finaliser of MurmurHash3: a permutation of uint32 in which each bit depends on all.
static Node *scrambled(Node *x) {
  x = g_with_number(MAP_MUL, folded(x, 16), 0x85EBCA6B);
  return folded(g_with_number(MAP_MUL, folded(x, 13), 0xC2B2AE35), 16);
}

static Node *absorb(Node *state, Node *word) { return scrambled(g_add(state, g_cast(word, DT_U32))); }

static Node *random_key(Op *op, int stream) {
  Node *draw = in_ranked(op, op->node->input_count - 1, 1), *key = g_number(op->graph, DT_U32, 0x9E3779B9);
  if (has_attribute(op, "seed")) {
    double seed = attr_float(op, "seed", 0);
    key = absorb(key, number_like(key, (uint32_t)hash_bytes(0, &seed, sizeof seed)));
  } else {
    key = absorb(key, number_like(key, op->node->output_count ? op->node->outputs[0] : 0));
    key = absorb(key, pick(draw, 0, DRAW_CLOCK));
  }
  key = absorb(key, pick(draw, 0, DRAW_COUNT));
  return absorb(key, number_like(key, stream));
}

// The two rounds have unrelated keys. Were the second a hash of the first, they would cancel at some position.
Node *keyed_fractions(Node *position, Node *first_key, Node *second_key) {
  Node *bits = scrambled(g_binary(MAP_XOR, absorb(first_key, position), second_key));
  Node *whole = g_cast(g_with_number(MAP_SHR, bits, 32 - FRACTION_BITS), DT_F32);
  return g_with_number(MAP_MUL, whole, 1.0 / (1 << FRACTION_BITS));
}

Node *random_fractions(Op *op, Shape shape, int stream) {
  Node *position = g_reshape(positions(op->graph, shape_count(&shape), 0, 1), shape);
  Node *first_key = random_key(op, 2 * stream);
  return keyed_fractions(position, first_key, random_key(op, 2 * stream + 1));
}

// The variant says whether an input gives the shape and the default type.
static Tensor wanted_tensor(Op *op) {
  Ints sizes = op->variant ? (Ints){0} : attr_ints(op, "shape");
  Tensor like = op->variant ? in_tensor(op, 0) : (Tensor){NULL, DT_F32, shape_of_ints(sizes.count, sizes.at)};
  like.type = attr_type(op, "dtype", like.type);
  REQUIRE(dtype_is_float(like.type), "the output cannot be of type %s", dtype_name(like.type));
  return like;
}

static void out_scaled(Op *op, Node *x, double scale, double shift) {
  DType type = wanted_tensor(op).type;
  if (type == DT_F64) x = g_cast(x, type);
  out(op, 0, g_cast(g_with_number(MAP_ADD, g_with_number(MAP_MUL, x, scale), shift), type));
}

static void lower_random_uniform(Op *op) {
  double low = attr_float(op, "low", 0);
  out_scaled(op, random_fractions(op, wanted_tensor(op).shape, 0), attr_float(op, "high", 1) - low, low);
}

// Box and Muller's transform.
static void lower_random_normal(Op *op) {
  Shape shape = wanted_tensor(op).shape;
  Node *fractions = random_fractions(op, shape, 0), *above_zero = g_sub(number_like(fractions, 1), fractions);
  Node *radius = g_unary(MAP_SQRT, g_with_number(MAP_MUL, g_unary(MAP_LOG, above_zero), -2));
  Node *cosine = g_unary(MAP_COS, g_with_number(MAP_MUL, random_fractions(op, shape, 1), FULL_TURN));
  out_scaled(op, g_mul(radius, cosine), attr_float(op, "scale", 1), attr_float(op, "mean", 0));
}

static void out_as(Op *op, Node *x, DType fallback) {
  out_tensor(op, 0, tensor_encode(x, attr_type(op, "dtype", fallback), true));
}

static void lower_bernoulli(Op *op) {
  Node *chance = g_cast(in(op, 0), DT_F32);
  out_as(op, g_binary(MAP_LT, random_fractions(op, chance->shape, 0), chance), in(op, 0)->type);
}

// Counts the classes whose running total a random share of the whole has reached.
static void lower_multinomial(Op *op) {
  Node *scores = g_cast(in_ranked(op, 0, 2), DT_F32);
  Node *totals = insert_axis(g_scan(MAP_ADD, g_softmax(scores, 1)), 1), *whole = g_reduce(MAP_MAX, totals, 1U << 2);
  Shape shape = SHAPE(node_dim(scores, 0), dim_const(attr_int(op, "sample_size", 1)), dim_const(1));
  Node *is_passed = g_binary(MAP_LE, totals, g_mul(random_fractions(op, shape, 0), whole));
  out_as(op, drop_axes(g_reduce(MAP_ADD, g_cast(is_passed, DT_I32), 1U << 2), 1U << 2), DT_I32);
}

const Operator random_operators[] = {
    {"Bernoulli", "", 15, 22, lower_bernoulli, 0, "input -> output : dtype seed"},
    {"Multinomial", "", 7, 22, lower_multinomial, 0, "input -> output : dtype sample_size seed"},
    {"RandomNormal", "", 1, 22, lower_random_normal, false, "-> output : dtype mean scale seed shape"},
    {"RandomNormalLike", "", 1, 22, lower_random_normal, true, "input -> output : dtype mean scale seed"},
    {"RandomUniform", "", 1, 22, lower_random_uniform, false, "-> output : dtype high low seed shape"},
    {"RandomUniformLike", "", 1, 22, lower_random_uniform, true, "input -> output : dtype high low seed"},
    {0},
};
