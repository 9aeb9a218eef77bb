// DequantizePacked: the block formats of GGUF files. A decoder takes [blocks, bytes] and gives [blocks, elements].
#include <math.h>

#include "onnx/lower/narrow.h"
#include "onnx/ops/parts.h"

static Node *bytes_at(Node *blocks, int offset, int count) {
  return g_cast(g_slice(blocks, 1, dim_const(offset), dim_const(count), 1), DT_I32);
}

static Node *signed_bytes_at(Node *blocks, int offset, int count) {
  return g_with_number(MAP_SUB, g_with_number(MAP_XOR, bytes_at(blocks, offset, count), 128), 128);
}

static Node *word_at(Node *blocks, int offset, int size) {
  return regroup_bits(bytes_at(blocks, offset, size), 8, 8 * size, dim_const(1));
}

static Node *half_at(Node *blocks, int offset) {
  return g_cast(g_bitcast(g_cast(word_at(blocks, offset, 2), DT_U16), DT_F16), DT_F32);
}

// Splits `count` bytes into runs, and gives the lowest field of each byte of a run, then the next, and so on.
static Node *bit_planes(Node *blocks, int offset, int count, int bits, int run) {
  Graph *graph = blocks->graph;
  Dim rows = node_dim(blocks, 0);
  Node *runs =
      g_reshape(bytes_at(blocks, offset, count), SHAPE(rows, dim_const(count / run), dim_const(1), dim_const(run)));
  Node *shifts = g_with_number(MAP_MUL, g_cast(positions(graph, dim_const(8 / bits), 0, 2), DT_I32), bits);
  Node *fields = g_with_number(MAP_AND, g_binary(MAP_SHR, runs, shifts), (1 << bits) - 1);
  return g_reshape(fields, SHAPE(rows, dim_const(count * 8 / bits)));
}

static Node *joined(Node *low, int low_bits, Node *high) {
  return g_binary(MAP_OR, low, g_with_number(MAP_SHL, high, low_bits));
}

static Node *minus(Node *x, int value) { return g_with_number(MAP_SUB, x, value); }

// Each column of `x` stands for an equal share of the columns of `like`.
static Node *spread_over(Node *x, const Node *like) {
  return repeat_elements(x, 1, node_dim(like, 1).constant / node_dim(x, 1).constant, node_dim(like, 1));
}

static Node *scaled(Node *scales, Node *codes) { return g_mul(spread_over(scales, codes), g_cast(codes, DT_F32)); }

static Node *looked_up(const double *table, int count, Node *codes) {
  return take(constant_of_reals(codes->graph, DT_F32, SHAPE(dim_const(count)), table), 0, codes);
}

static Node *nibbles(Node *blocks, int offset) { return bit_planes(blocks, offset, 16, 4, 16); }
static Node *five_bit_codes(Node *blocks, int offset) {
  return joined(nibbles(blocks, offset + 4), 4, bit_planes(blocks, offset, 4, 1, 1));
}

static Node *decode_q1_0(Node *b) {
  return scaled(half_at(b, 0), minus(g_with_number(MAP_MUL, bit_planes(b, 2, 16, 1, 1), 2), 1));
}
static Node *decode_q2_0(Node *b) { return scaled(half_at(b, 0), minus(bit_planes(b, 2, 16, 2, 1), 1)); }
static Node *decode_q4_0(Node *b) { return scaled(half_at(b, 0), minus(nibbles(b, 2), 8)); }
static Node *decode_q4_1(Node *b) { return g_add(scaled(half_at(b, 0), nibbles(b, 4)), half_at(b, 2)); }
static Node *decode_q5_0(Node *b) { return scaled(half_at(b, 0), minus(five_bit_codes(b, 2), 16)); }
static Node *decode_q5_1(Node *b) { return g_add(scaled(half_at(b, 0), five_bit_codes(b, 4)), half_at(b, 2)); }
static Node *decode_q8_0(Node *b) { return scaled(half_at(b, 0), signed_bytes_at(b, 2, 32)); }
static Node *decode_q8_1(Node *b) { return scaled(half_at(b, 0), signed_bytes_at(b, 4, 32)); }
static Node *decode_q8_k(Node *b) { return scaled(g_bitcast(word_at(b, 0, 4), DT_F32), signed_bytes_at(b, 4, 256)); }

// Sub-blocks have integer scales and minima, which are scaled in turn by the two halves at `offset`.
static Node *with_minima(Node *blocks, int offset, Node *scales, Node *minima, Node *codes) {
  Node *values = scaled(scaled(half_at(blocks, offset), scales), codes);
  return g_sub(values, spread_over(scaled(half_at(blocks, offset + 2), minima), codes));
}

static Node *decode_q2_k(Node *b) {
  Node *both = bytes_at(b, 0, 16);
  return with_minima(b, 80, g_with_number(MAP_AND, both, 15), g_with_number(MAP_SHR, both, 4),
                     bit_planes(b, 16, 64, 2, 32));
}

static Node *decode_q3_k(Node *b) {
  Node *scales = minus(joined(bit_planes(b, 96, 8, 4, 8), 4, bit_planes(b, 104, 4, 2, 4)), 32);
  Node *codes = minus(joined(bit_planes(b, 32, 64, 2, 32), 2, bit_planes(b, 0, 32, 1, 32)), 4);
  return scaled(scaled(half_at(b, 108), scales), codes);
}

// Eight scales (part 0) or minima (part 1). Four have a byte each, and lend its top bits to the nibbles of the others.
static Node *six_bit_fields(Node *blocks, int part) {
  Node *own = bytes_at(blocks, 4 + 4 * part, 4), *low = equal_part(bit_planes(blocks, 12, 4, 4, 4), 1, part, 2);
  return g_concat((Node *[]){g_with_number(MAP_AND, own, 63), joined(low, 4, g_with_number(MAP_SHR, own, 6))}, 2, 1);
}

static Node *decode_q4_k(Node *b) {
  return with_minima(b, 0, six_bit_fields(b, 0), six_bit_fields(b, 1), bit_planes(b, 16, 128, 4, 32));
}

static Node *decode_q5_k(Node *b) {
  Node *codes = joined(bit_planes(b, 48, 128, 4, 32), 4, bit_planes(b, 16, 32, 1, 32));
  return with_minima(b, 0, six_bit_fields(b, 0), six_bit_fields(b, 1), codes);
}

static Node *decode_q6_k(Node *b) {
  Node *codes = minus(joined(bit_planes(b, 0, 128, 4, 64), 4, bit_planes(b, 128, 64, 2, 32)), 32);
  return scaled(scaled(half_at(b, 208), signed_bytes_at(b, 192, 16)), codes);
}

static Node *nonlinear_values(Node *codes) {
  static const double LEVELS[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  return looked_up(LEVELS, COUNT_OF(LEVELS), codes);
}

static Node *decode_iq4_nl(Node *b) { return scaled(half_at(b, 0), nonlinear_values(nibbles(b, 2))); }

static Node *decode_iq4_xs(Node *b) {
  Node *scales = minus(joined(bit_planes(b, 4, 4, 4, 1), 4, bit_planes(b, 2, 2, 2, 1)), 32);
  return scaled(scaled(half_at(b, 0), scales), nonlinear_values(bit_planes(b, 8, 128, 4, 16)));
}

// A byte is a fraction of 256 whose leading ternary digits are the codes.
static Node *ternary_planes(Node *blocks, int offset, int count, int digits) {
  Node *planes[5], *fraction = bytes_at(blocks, offset, count);
  for (int i = 0; i < digits; i++) {
    Node *tripled = g_with_number(MAP_MUL, fraction, 3);
    planes[i] = g_with_number(MAP_SHR, tripled, 8);
    fraction = g_with_number(MAP_AND, tripled, 255);
  }
  return g_concat(planes, digits, 1);
}

static Node *decode_tq1_0(Node *b) {
  Node *parts[] = {ternary_planes(b, 0, 32, 5), ternary_planes(b, 32, 16, 5), ternary_planes(b, 48, 4, 4)};
  return scaled(half_at(b, 52), minus(g_concat(parts, COUNT_OF(parts), 1), 1));
}

static Node *decode_tq2_0(Node *b) { return scaled(half_at(b, 64), minus(bit_planes(b, 0, 64, 2, 32), 1)); }

// The values are float4's, doubled. `half_scale` gives half of the scale that a byte stands for.
static Node *scaled_float4(Node *scale_codes, double (*half_scale)(int code), Node *codes) {
  static const double LEVELS[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  double scales[256];
  for (int code = 0; code < COUNT_OF(scales); code++) scales[code] = half_scale(code);
  return scaled(looked_up(scales, COUNT_OF(scales), scale_codes), looked_up(LEVELS, COUNT_OF(LEVELS), codes));
}

static double half_of_e8m0(int code) { return ldexp(1, code - 128); }

// It has no sign, and its NaN counts as zero.
static double half_of_e4m3(int code) {
  int exponent = code >> 3 & 15, mantissa = code & 7;
  return code == 127 ? 0 : ldexp(exponent ? 8 + mantissa : 2 * mantissa, exponent - 11);
}

static Node *decode_mxfp4(Node *b) { return scaled_float4(bytes_at(b, 0, 1), half_of_e8m0, nibbles(b, 1)); }
static Node *decode_nvfp4(Node *b) {
  return scaled_float4(bytes_at(b, 0, 4), half_of_e4m3, bit_planes(b, 4, 32, 4, 8));
}

// In the order of the choices of the attribute 'format'.
static const struct {
  int elements, bytes;
  Node *(*decode)(Node *blocks);
} FORMATS[] = {
    {128, 18, decode_q1_0},  {64, 18, decode_q2_0},   {32, 18, decode_q4_0},   {32, 20, decode_q4_1},
    {32, 22, decode_q5_0},   {32, 24, decode_q5_1},   {32, 34, decode_q8_0},   {32, 36, decode_q8_1},
    {256, 84, decode_q2_k},  {256, 110, decode_q3_k}, {256, 144, decode_q4_k}, {256, 176, decode_q5_k},
    {256, 210, decode_q6_k}, {256, 292, decode_q8_k}, {32, 18, decode_iq4_nl}, {256, 136, decode_iq4_xs},
    {256, 54, decode_tq1_0}, {256, 66, decode_tq2_0}, {32, 17, decode_mxfp4},  {64, 36, decode_nvfp4},
};

static void lower_dequantize_packed(Op *op) {
  Node *x = in_ranked(op, 0, 1);
  Ints sizes = attr_ints(op, "shape");
  DType type = attr_type(op, "output_dtype", DT_F32);
  REQUIRE(x->type == DT_U8 && dtype_is_float(type), "%s cannot be dequantised to %s", dtype_name(x->type),
          dtype_name(type));
  REQUIRE(has_attribute(op, "format") && sizes.count, "the attributes 'format' and 'shape' are needed");
  int format = attr_choice(op, "format"), elements = FORMATS[format].elements, bytes = FORMATS[format].bytes;
  Shape shape = shape_of_ints(sizes.count, sizes.at);
  REQUIRE(sizes.at[sizes.count - 1] % elements == 0, "the rows of %s are not whole blocks of %d elements",
          shape_string(op->arena, &shape), elements);
  Dim blocks = dim_div(shape_count(&shape), dim_const(elements)), needed = dim_times(blocks, bytes);
  REQUIRE(dim_decide_eq(node_dim(x, 0), needed), "the shape %s needs %lld bytes, but the input has %lld",
          shape_string(op->arena, &shape), (long long)needed.constant, (long long)dim_hint(node_dim(x, 0)));
  out(op, 0, g_cast(g_reshape(FORMATS[format].decode(g_reshape(x, SHAPE(blocks, dim_const(bytes)))), shape), type));
}

const Operator gguf_operators[] = {
    {"DequantizePacked", "", 29, 29, lower_dequantize_packed, 0,
     "x -> y : output_dtype shape format=gguf:q1_0|gguf:q2_0|gguf:q4_0|gguf:q4_1|gguf:q5_0|gguf:q5_1|gguf:q8_0|"
     "gguf:q8_1|gguf:q2_k|gguf:q3_k|gguf:q4_k|gguf:q5_k|gguf:q6_k|gguf:q8_k|gguf:iq4_nl|gguf:iq4_xs|gguf:tq1_0|"
     "gguf:tq2_0|gguf:mxfp4|gguf:nvfp4"},
    {0},
};
