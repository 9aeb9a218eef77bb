// The com.microsoft operators on weights that are packed into bytes and scaled block by block.
#include "onnx/lower/narrow.h"
#include "onnx/ops/quantized.h"

enum { BNB4_LEVELS = 16 };

DType unsigned_weight_type(int64_t bits) {
  if (bits != 2 && bits != 4 && bits != 8)
    fail(ERROR_UNSUPPORTED, "%lld-bit weights are not supported", (long long)bits);
  return bits == 8 ? DT_U8 : bits == 4 ? DT_U4 : DT_U2;
}

static Dim positive_attribute(const Op *op, const char *name) {
  int64_t value = attr_required_int(op, name);
  REQUIRE(value > 0, "attribute '%s' must be positive", name);
  return dim_const(value);
}

Node *unpack_weights(Node *bytes, DType type) {
  if (!dtype_is_narrow(type)) return bytes;
  REQUIRE(bytes->type == DT_U8, "packed weights must be a tensor of uint8");
  if (!dtype_is_packed(type)) return tensor_decode((Tensor){bytes, type, bytes->shape});
  REQUIRE(bytes->shape.rank, "packed weights must have an axis");
  Shape shape = bytes->shape;
  shape.dims[shape.rank - 1] = dim_times(node_dim(bytes, -1), 8 / dtype_bits(type));
  return tensor_decode((Tensor){flattened(bytes), type, shape});
}

Node *middle_level(Graph *graph, DType type) { return g_number(graph, DT_F32, 1 << (dtype_bits(type) - 1)); }

// [N, blocks], or a scalar.
static Node *block_zero_points(Op *op, DType type, Shape shape) {
  Node *given = in_optional(op, 3);
  if (!given) return middle_level(op->graph, type);
  if (given->type != DT_U8) return g_reshape(given, shape);
  Dim row_bytes = dim_ceil_div(dim_times(shape.dims[1], dtype_bits(type)), dim_const(8));
  return with_length(unpack_weights(g_reshape(given, SHAPE(shape.dims[0], row_bytes)), type), 1, shape.dims[1]);
}

// Undoes CUTLASS's layouts for mixed-input GEMM, and gives [N, K]. Both store each run of four 32-bit words of a
// column as [word, odd or even, pair] in place of [pair, word, odd or even]. That of sm_80 also interleaves as many
// columns as a word has pairs, 64 elements at a time.
Node *from_prepacked(Node *codes, Shape shape, int bits, bool is_interleaved) {
  enum { WORDS = 4, TILE = 64 };
  int pairs = 16 / bits, run = WORDS * 2 * pairs, columns = is_interleaved ? pairs : 1;
  int tile = is_interleaved ? TILE : run;
  REQUIRE(bits >= 4 && dim_proves_multiple(shape.dims[0], columns) && dim_proves_multiple(shape.dims[1], tile),
          "%d-bit weights of shape %s have no prepacked layout", bits, shape_string(codes->graph->arena, &shape));
  const int64_t stored[] = {
      shape.dims[0].constant / columns, shape.dims[1].constant / tile, columns, tile / run, WORDS, 2, pairs};
  Node *tiles = g_reshape(codes, shape_of_ints(COUNT_OF(stored), stored));
  return g_reshape(g_transpose(tiles, (const int[]){0, 2, 1, 3, 6, 4, 5}), shape);
}

static void lower_mat_mul_n_bits(Op *op) {
  Node *a = in(op, 0);
  DType type = unsigned_weight_type(attr_int(op, "bits", 4));
  Dim columns = positive_attribute(op, "N"), k = positive_attribute(op, "K");
  Dim block = positive_attribute(op, "block_size"), blocks = dim_ceil_div(k, block);
  Shape per_block = SHAPE(columns, blocks), padded = SHAPE(columns, dim_mul(blocks, block));
  Node *codes = unpack_weights(in(op, 1), type), *scales = g_reshape(in(op, 2), per_block);
  enum { INT8_ACCURACY = 4 };
  if (attr_int(op, "accuracy_level", 0) == INT8_ACCURACY)
    LIST_PUSH(op->graph->arena, &op->graph->coarse_weights, in(op, 1));
  int64_t layout = attr_int(op, "weight_prepacked", 0);
  if (layout) codes = from_prepacked(codes, padded, dtype_bits(type), layout == 1);
  Node *zero_points = g_broadcast(block_zero_points(op, type, per_block), per_block), *weights;
  if (has_input(op, 4)) {
    Node *block_of = with_length(in_ranked(op, 4, 1), 0, padded.dims[1]);
    scales = take(scales, 1, block_of);
    zero_points = take(zero_points, 1, block_of);
    weights = dequantize(g_reshape(codes, padded), scales, zero_points);
  } else {
    scales = insert_axis(scales, 2);
    zero_points = insert_axis(zero_points, 2);
    weights = dequantize(g_reshape(codes, SHAPE(columns, blocks, block)), scales, zero_points);
  }
  weights = with_length(g_reshape(g_cast(weights, a->type), padded), 1, k);
  Node *y = g_matmul(a, swap_last_axes(weights));
  out(op, 0, plus_optional(y, in_optional(op, 5)));
}

// The two code books of bitsandbytes: a 4-bit float, and quantiles of the normal distribution.
static void lower_mat_mul_bnb4(Op *op) {
  static const double LEVELS[][BNB4_LEVELS] = {{0, 1 / 192.0, 2 / 3.0, 1, 1 / 3.0, 0.5, 1 / 6.0, 0.25, 0, -1 / 192.0,
                                                -2 / 3.0, -1, -1 / 3.0, -0.5, -1 / 6.0, -0.25},
                                               {-1, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343,
                                                -0.09105004, 0, 0.07958030, 0.16093020, 0.24611230, 0.33791524,
                                                0.44070983, 0.56261700, 0.72295684, 1}};
  Node *a = in(op, 0);
  Dim columns = positive_attribute(op, "N"), k = positive_attribute(op, "K"), count = dim_mul(columns, k);
  Node *book = constant_of_reals(op->graph, DT_F32, SHAPE(dim_const(BNB4_LEVELS)),
                                 LEVELS[attr_required_int(op, "quant_type") != 0]);
  Node *bytes = g_reshape(in(op, 1), SHAPE(dim_ceil_div(count, dim_const(2)), dim_const(1)));
  Node *high_first = g_slice(unpack_weights(bytes, DT_U4), 1, dim_const(1), dim_const(2), -1);
  Node *codes = take(book, 0, with_length(flattened(high_first), 0, count));
  Node *scales = repeat_elements(flattened(in(op, 2)), 0, positive_attribute(op, "block_size").constant, count);
  Node *weights = g_reshape(g_cast(dequantize(codes, scales, NULL), a->type), SHAPE(columns, k));
  out(op, 0, g_matmul(a, attr_int(op, "transB", 1) ? swap_last_axes(weights) : weights));
}

// Scales of shape [N, blocks], repeated for each of the weights [N, K].
static Node *scales_of_blocks(Op *op, Node *scales, const Node *weights, int64_t default_block) {
  REQUIRE(weights->shape.rank == 2 && scales->shape.rank == 2, "the weights and their scales must have rank 2");
  Node *repeated = repeat_elements(scales, 1, attr_int(op, "block_size", default_block), node_dim(weights, 1));
  return g_broadcast(repeated, weights->shape);
}

static void lower_mat_mul_float8(Op *op) {
  Node *a = in(op, 0), *values = tensor_decode(in_tensor(op, 1));
  Node *weights = dequantize(values, scales_of_blocks(op, in(op, 2), values, 128), NULL);
  if (has_input(op, 3)) {
    Node *scale = g_reshape(in(op, 3), (Shape){0});
    Node *rounded = tensor_decode(tensor_encode(g_div(widened(a), scale), DT_F8E4M3FN, true));
    a = g_cast(g_mul(rounded, scale), a->type);
  }
  out(op, 0, plus_optional(g_matmul(a, swap_last_axes(g_cast(weights, a->type))), in_optional(op, 4)));
}

static void lower_mat_mul_float4(Op *op) {
  Node *a = in(op, 0), *values = unpack_weights(in(op, 1), DT_F4E2M1);
  Node *scales = g_mul(unpack_weights(in(op, 2), DT_F8E4M3FN), g_reshape(in(op, 3), (Shape){0}));
  Node *weights = dequantize(values, scales_of_blocks(op, scales, values, 16), NULL);
  out(op, 0, plus_optional(g_matmul(a, swap_last_axes(g_cast(weights, a->type))), in_optional(op, 5)));
}

// Gathers whole bytes where it can, so that only what is wanted gets unpacked.
static Node *take_quantized(Tensor data, DType type, int axis, Node *indices) {
  Shape shape = data.shape;
  int last = shape.rank - 1, per_byte = dtype_is_packed(data.type) ? 8 / dtype_bits(type) : 1;
  if (axis == last || !dim_proves_multiple(shape.dims[last], per_byte))
    return take(dtype_is_packed(data.type) ? tensor_decode(data) : unpack_weights(data.node, type), axis, indices);
  shape.dims[last] = dim_div(shape.dims[last], dim_const(per_byte));
  return unpack_weights(take(g_reshape(data.node, shape), axis, indices), type);
}

// Whether each index lies on an axis of this size, where a negative one counts from the end.
static Node *is_in_range(Node *indices, Dim size) {
  Node *end = dim_as(indices->graph, size, indices->type);
  return g_binary(MAP_AND, g_binary(MAP_LT, indices, end), g_binary(MAP_LE, g_unary(MAP_NEG, end), indices));
}

// An index out of range gives zeros. Float8 and float4 data may have one block to a row, and scales that broadcast.
static void lower_gather_block_quantized(Op *op) {
  Tensor data = in_tensor(op, 0);
  DType type = data.type == DT_U8 ? unsigned_weight_type(attr_int(op, "bits", 4)) : data.type;
  int rank = data.shape.rank, axis = checked_axis(attr_int(op, "gather_axis", 0), rank);
  int blocked = checked_axis(attr_int(op, "quantize_axis", 1), rank);
  Node *indices = in(op, 1), *scales = in_ranked(op, 2, rank);
  Shape shape = data.shape;
  if (data.type == DT_U8) shape.dims[rank - 1] = dim_times(shape.dims[rank - 1], 8 / dtype_bits(type));
  Dim length = shape.dims[blocked];
  int64_t block = attr_int(op, "block_size", 128);
  if (!block) block = MAX(dim_specialize(length), 1);
  shape.dims[blocked] = node_dim(scales, blocked);
  scales = g_broadcast(scales, shape);
  Node *is_valid = is_in_range(indices, axis == blocked ? length : shape.dims[axis]);
  indices = g_select(is_valid, indices, number_like(indices, 0));

  Node *zero_points = data.type == DT_U8 ? middle_level(op->graph, type) : NULL;
  if (has_input(op, 3)) {
    zero_points = data.type == DT_U8 ? unpack_weights(in(op, 3), type) : tensor_decode(in_tensor(op, 3));
    REQUIRE(zero_points->shape.rank == rank, "the zero points must have the rank of the data, %d", rank);
    zero_points = g_broadcast(with_length(zero_points, rank - 1, node_dim(scales, -1)), scales->shape);
    zero_points = take(repeat_elements(zero_points, blocked, block, length), axis, indices);
  }
  Node *codes = take_quantized(data, type, axis, indices);
  Node *y = dequantize(codes, take(repeat_elements(scales, blocked, block, length), axis, indices), zero_points);
  y = g_select(with_trailing_axes(is_valid, y->shape.rank - axis), y, number_like(y, 0));
  out(op, 0, g_cast(y, scales->type));
}

const Operator block_weight_operators[] = {
    {"GatherBlockQuantized", MICROSOFT_DOMAIN, 1, 1, lower_gather_block_quantized, 0,
     "data indices scales zero_points -> output : ~bits=2|4|8 block_size gather_axis quantize_axis"},
    {"MatMulBlockQuantizedFp4Weight", MICROSOFT_DOMAIN, 1, 1, lower_mat_mul_float4, 0,
     "A B weight_scale weight_scale_2 ~input_scale bias -> Y : block_size"},
    {"MatMulBlockQuantizedFp8Weight", MICROSOFT_DOMAIN, 1, 1, lower_mat_mul_float8, 0,
     "A B b_scale a_scale bias -> Y : block_size"},
    {"MatMulBnb4", MICROSOFT_DOMAIN, 1, 1, lower_mat_mul_bnb4, 0,
     "A B absmax -> Y : K N block_size quant_type=0|1 ~training_mode transB"},
    {"MatMulNBits", MICROSOFT_DOMAIN, 1, 1, lower_mat_mul_n_bits, 0,
     "A B scales zero_points g_idx bias -> Y : K N ~accuracy_level bits=2|4|8 block_size weight_prepacked=0|1|2"},
    {0},
};
