// The operators that tercel bench --op knows: their tensors, their node, and their results in float64.
#include "bench/operator.h"

#include <ctype.h>
#include <math.h>
#include <string.h>

static const double LAYER_NORM_EPSILON = 1e-5;

static double at(const Problem *problem, int operand, int64_t index) {
  return element_get(problem->operands[operand].value, (size_t)index);
}

static BenchOperand input(const char *name, Shape shape, double scale) {
  return (BenchOperand){name, shape, .scale = scale};
}
static BenchOperand constant(const char *name, Shape shape, double scale) {
  return (BenchOperand){name, shape, true, .scale = scale};
}

static BenchOperand integers(BenchOperand operand, tercel_type type, int64_t least, int64_t most) {
  operand.integer = type, operand.least = least, operand.most = most;
  return operand;
}
static Attribute number(const char *name, int count, int64_t value) {
  return (Attribute){.name = name, .count = count, .number = value};
}

static void count_gemm_flops(Problem *problem, double terms) {
  problem->terms = terms;
  problem->flops = 2 * terms * shape_elements(problem->result);
}

static void describe_matmul(Problem *problem) {
  int64_t m = problem->sizes[0], n = problem->sizes[1], k = problem->sizes[2];
  problem->op = "MatMul";
  problem->operands[0] = input("x", (Shape){2, {m, k}}, 1);
  problem->operands[1] = input("w", (Shape){2, {k, n}}, 3 / sqrt((double)k));
  problem->result = (Shape){2, {m, n}};
  count_gemm_flops(problem, (double)k);
}

static double matmul_at(const Problem *problem, int64_t index) {
  int64_t n = problem->sizes[1], k = problem->sizes[2];
  double sum = 0;
  for (int64_t i = 0; i < k; i++) sum += at(problem, 0, index / n * k + i) * at(problem, 1, i * n + index % n);
  return sum;
}

static void describe_linear(Problem *problem) {
  describe_matmul(problem);
  problem->op = "Gemm";
  problem->operands[1].is_constant = true;
  if (problem->has_bias) problem->operands[2] = constant("bias", (Shape){1, {problem->sizes[1]}}, 1);
}

static double linear_at(const Problem *problem, int64_t index) {
  return matmul_at(problem, index) + (problem->has_bias ? at(problem, 2, index % problem->sizes[1]) : 0);
}

// Weights of 4 bits in blocks of 32.
static void describe_matmul_4_bits(Problem *problem) {
  int64_t n = problem->sizes[1], k = problem->sizes[2], blocks = (k + 31) / 32;
  describe_matmul(problem);
  problem->op = "MatMulNBits";
  problem->domain = "com.microsoft";
  problem->operands[1] = integers(constant("w", (Shape){3, {n, blocks, 16}}, 0), TERCEL_UINT8, 0, UINT8_MAX);
  problem->operands[2] = constant("scales", (Shape){2, {n, blocks}}, 0.5 / sqrt((double)k));
  problem->attributes[0] = number("K", 0, k);
  problem->attributes[1] = number("N", 0, n);
  problem->attributes[2] = number("bits", 0, 4);
  problem->attributes[3] = number("block_size", 0, 32);
}

// The weights and scales are small whole numbers, which float8 and float32 hold.
static void describe_matmul_float8(Problem *problem) {
  enum { FLOAT8_E4M3 = 17 };
  int64_t n = problem->sizes[1], k = problem->sizes[2];
  describe_matmul(problem);
  problem->op = "MatMulBlockQuantizedFp8Weight";
  problem->domain = "com.microsoft";
  problem->operands[1] = integers(constant("w", (Shape){2, {n, k}}, 0), (tercel_type)FLOAT8_E4M3, -8, 8);
  problem->operands[2] = integers(constant("w_scales", (Shape){2, {n, 1}}, 0), TERCEL_FLOAT32, 1, 2);
  problem->operands[3] = integers(constant("x_scale", (Shape){1, {1}}, 0), TERCEL_FLOAT32, 1, 1);
  problem->attributes[0] = number("block_size", 0, k);
}

// The nodes quantise both operands in blocks along K, and multiply them in float32.
static void describe_block_scaled(Problem *problem, const EarlierNode *nodes) {
  describe_matmul(problem);
  problem->operands[1] = constant("w", (Shape){2, {problem->sizes[1], problem->sizes[2]}}, 1);
  problem->earlier = nodes;
  problem->op = "CastLike";
  problem->inputs[0] = "product";
  problem->inputs[1] = "x";
}

// clang-format off
#define BLOCKS_OF(length) {.name = "block_size", .number = (length)}
#define IN_MXFP8(x)                                                                         \
  {"TRT_MXFP8DynamicQuantize", "trt", {x}, {x "_codes", x "_blocks"}, BLOCKS_OF(32)},         \
  {"TRT_MXFP8DequantizeLinear", "trt", {x "_codes", x "_blocks"}, {x "_rounded"}, BLOCKS_OF(32)}
#define IN_NVFP4(x)                                                                         \
  {"TRT_FP4DynamicQuantize", "trt", {x, "scale"}, {x "_codes", x "_blocks"}, BLOCKS_OF(16)},  \
  {"DequantizeLinear", NULL, {x "_blocks", "scale"}, {x "_scales"}, {0}},                     \
  {"DequantizeLinear", NULL, {x "_codes", x "_scales"}, {x "_rounded"}, BLOCKS_OF(16)}
#define PRODUCT {"Gemm", NULL, {"x_rounded", "w_rounded"}, {"product"}, {.name = "transB", .number = 1}}
// clang-format on

static void describe_matmul_mxfp8(Problem *problem) {
  static const EarlierNode NODES[] = {IN_MXFP8("x"), IN_MXFP8("w"), PRODUCT, {0}};
  describe_block_scaled(problem, NODES);
}

static void describe_matmul_nvfp4(Problem *problem) {
  static const EarlierNode NODES[] = {IN_NVFP4("x"), IN_NVFP4("w"), PRODUCT, {0}};
  describe_block_scaled(problem, NODES);
  problem->operands[2] = integers(constant("scale", (Shape){1, {1}}, 0), TERCEL_FLOAT32, 1, 1);
}

static void describe_matmul_integer(Problem *problem) {
  describe_matmul(problem);
  problem->op = "MatMulInteger";
  problem->operands[0] = integers(problem->operands[0], TERCEL_UINT8, 0, UINT8_MAX);
  problem->operands[1] = integers(problem->operands[1], TERCEL_INT8, INT8_MIN, INT8_MAX);
  problem->operands[1].is_constant = true;
  problem->result_integer = TERCEL_INT32;
}

static int64_t conv_stride(const Problem *problem) { return problem->sizes[6] ? problem->sizes[6] : 1; }

static void describe_conv(Problem *problem) {
  const int64_t *sizes = problem->sizes, filters = sizes[4], window = sizes[5], stride = conv_stride(problem);
  int64_t margin = window / 2 * 2 - window;
  double terms = (double)sizes[1] * (double)window * (double)window;
  problem->op = "Conv";
  problem->operands[0] = input("x", (Shape){4, {sizes[0], sizes[1], sizes[2], sizes[3]}}, 1);
  problem->operands[1] = constant("w", (Shape){4, {filters, sizes[1], window, window}}, 3 / sqrt(terms));
  if (problem->has_bias) problem->operands[2] = constant("bias", (Shape){1, {filters}}, 1);
  problem->attributes[0] = number("pads", 4, window / 2);
  problem->attributes[1] = number("strides", 2, stride);
  problem->result = (Shape){4, {sizes[0], filters, (sizes[2] + margin) / stride + 1, (sizes[3] + margin) / stride + 1}};
  count_gemm_flops(problem, terms);
}

static double conv_at(const Problem *problem, int64_t index) {
  const int64_t *sizes = problem->sizes, *result = problem->result.sizes, channels = sizes[1], window = sizes[5];
  int64_t plane = index / (result[2] * result[3]), image = plane / result[1], filter = plane % result[1];
  int64_t top = index / result[3] % result[2] * conv_stride(problem) - window / 2;
  int64_t left = index % result[3] * conv_stride(problem) - window / 2, terms = channels * window * window;
  double sum = problem->has_bias ? at(problem, 2, filter) : 0;
  for (int64_t i = 0; i < terms; i++) {
    int64_t channel = i / (window * window), y = top + i / window % window, x = left + i % window;
    if (y >= 0 && y < sizes[2] && x >= 0 && x < sizes[3])
      sum += at(problem, 0, ((image * channels + channel) * sizes[2] + y) * sizes[3] + x) *
             at(problem, 1, filter * terms + i);
  }
  return sum;
}

static void describe_depthwise_conv(Problem *problem) {
  const int64_t *sizes = problem->sizes, channels = sizes[1], window = sizes[4], growth = window / 2 * 2 - window + 1;
  problem->op = "Conv";
  problem->operands[0] = input("x", (Shape){4, {sizes[0], channels, sizes[2], sizes[3]}}, 1);
  problem->operands[1] = constant("w", (Shape){4, {channels, 1, window, window}}, 3 / (double)window);
  if (problem->has_bias) problem->operands[2] = constant("bias", (Shape){1, {channels}}, 1);
  problem->attributes[0] = number("pads", 4, window / 2);
  problem->attributes[1] = number("group", 0, channels);
  problem->result = (Shape){4, {sizes[0], channels, sizes[2] + growth, sizes[3] + growth}};
  count_gemm_flops(problem, (double)window * (double)window);
}

static void describe_lstm(Problem *problem) {
  int64_t steps = problem->sizes[0], batch = problem->sizes[1], width = problem->sizes[2];
  problem->op = "LSTM";
  problem->operands[0] = input("x", (Shape){3, {steps, batch, width}}, 1);
  problem->operands[1] = constant("w", (Shape){3, {1, 4 * width, width}}, 3 / sqrt((double)width));
  problem->operands[2] = constant("r", problem->operands[1].shape, 1 / sqrt((double)width));
  problem->attributes[0] = number("hidden_size", 0, width);
  problem->result = (Shape){4, {steps, 1, batch, width}};
  count_gemm_flops(problem, 8 * (double)width);
}

static void describe_attention(Problem *problem) {
  const int64_t *sizes = problem->sizes;
  problem->op = "Attention";
  problem->result = (Shape){4, {sizes[0], sizes[1], sizes[2], sizes[3]}};
  problem->operands[0] = input("q", problem->result, 4); // so that the softmax is far from uniform
  problem->operands[1] = input("k", problem->result, 1);
  problem->operands[2] = input("v", problem->result, 1);
  problem->attributes[0] = number("is_causal", 0, problem->is_causal);
  count_gemm_flops(problem, (double)sizes[2] * (problem->is_causal ? 1 : 2));
  problem->terms = (double)sizes[2] * (double)sizes[3];
}

static double attention_at(const Problem *problem, int64_t index) {
  int64_t tokens = problem->sizes[2], depth = problem->sizes[3], query = index / depth, first = query - query % tokens;
  double sum = 0, total = 0;
  for (int64_t key = first; key < (problem->is_causal ? query + 1 : first + tokens); key++) {
    double score = 0;
    for (int64_t i = 0; i < depth; i++) score += at(problem, 0, query * depth + i) * at(problem, 1, key * depth + i);
    double weight = exp(score / sqrt((double)depth));
    sum += weight * at(problem, 2, key * depth + index % depth);
    total += weight;
  }
  return sum / total;
}

// One query for each head, as when a language model generates a token. Its key and value go to the end of the caches.
static void describe_decode_attention(Problem *problem) {
  static const char *const INPUTS[] = {"qkv", "", "", "k", "v", "last", "total"};
  int64_t batch = problem->sizes[0], heads = problem->sizes[1], tokens = problem->sizes[2], depth = problem->sizes[3];
  describe_attention(problem);
  problem->op = "GroupQueryAttention";
  problem->domain = "com.microsoft";
  memcpy(problem->inputs, INPUTS, sizeof INPUTS);
  problem->result = (Shape){3, {batch, 1, heads * depth}};
  problem->operands[0] = input("qkv", (Shape){3, {batch, 1, 3 * heads * depth}}, 2);
  problem->operands[1].output = "next_k";
  problem->operands[2].output = "next_v";
  problem->operands[3] = integers(input("last", (Shape){1, {batch}}, 0), TERCEL_INT32, tokens - 1, tokens - 1);
  problem->operands[4] = integers(constant("total", (Shape){0}, 0), TERCEL_INT32, tokens, tokens);
  problem->attributes[0] = number("num_heads", 0, heads);
  problem->attributes[1] = number("kv_num_heads", 0, heads);
  count_gemm_flops(problem, 2 * (double)tokens);
}

// Floats from 0 to twice their scale.
static BenchOperand positive(BenchOperand operand) {
  operand.centre = operand.scale;
  return operand;
}

static void describe_suppression(Problem *problem) {
  int64_t boxes = problem->sizes[0], most = problem->sizes[1];
  problem->op = "NonMaxSuppression";
  problem->operands[0] = positive(input("boxes", (Shape){3, {1, boxes, 4}}, 1));
  problem->operands[1] = input("scores", (Shape){3, {1, 1, boxes}}, 1);
  problem->operands[2] = integers(constant("most", (Shape){1, {1}}, 0), TERCEL_INT64, most, most);
  problem->operands[3] = constant("overlap", (Shape){1, {1}}, 0);
  problem->operands[3].centre = 0.5;
  problem->result = (Shape){2, {most, 3}};
  problem->result_integer = TERCEL_INT64;
  problem->takes_only_float32 = true;
}

static void describe_roi_align(Problem *problem) {
  enum { SIDE = 7 };
  int64_t channels = problem->sizes[0], side = problem->sizes[1], boxes = problem->sizes[2];
  problem->op = "RoiAlign";
  problem->operands[0] = input("x", (Shape){4, {1, channels, side, side}}, 1);
  problem->operands[1] = positive(input("boxes", (Shape){2, {boxes, 4}}, (double)side / 2));
  problem->operands[2] = integers(input("images", (Shape){1, {boxes}}, 0), TERCEL_INT64, 0, 0);
  problem->attributes[0] = number("output_height", 0, SIDE);
  problem->attributes[1] = number("output_width", 0, SIDE);
  problem->result = (Shape){4, {boxes, channels, SIDE, SIDE}};
}

static void describe_on_rows(Problem *problem, const char *op) {
  problem->op = op;
  problem->result = (Shape){2, {problem->sizes[0], problem->sizes[1]}};
  problem->operands[0] = input("x", problem->result, 4);
  problem->terms = (double)problem->sizes[1];
}

static void describe_gather(Problem *problem) {
  describe_on_rows(problem, "Gather");
  problem->result.sizes[0] = problem->sizes[2];
  problem->operands[1] =
      integers(input("rows", (Shape){1, {problem->sizes[2]}}, 0), TERCEL_INT64, 0, problem->sizes[0] - 1);
  problem->terms = 1;
  problem->read_elements = shape_elements(problem->result);
}

static double gather_at(const Problem *problem, int64_t index) {
  int64_t width = problem->sizes[1];
  return at(problem, 0, (int64_t)at(problem, 1, index / width) * width + index % width);
}

// Adds every element into a row that is drawn at random, so that some collide.
static void describe_scatter_add(Problem *problem) {
  describe_on_rows(problem, "ScatterElements");
  problem->operands[1] = integers(input("rows", problem->result, 0), TERCEL_INT64, 0, problem->sizes[0] - 1);
  problem->operands[2] = input("updates", problem->result, 1);
  problem->attributes[0] = (Attribute){.name = "reduction", .text = "add"};
}

static void describe_cumulative_sum(Problem *problem) {
  describe_on_rows(problem, "CumSum");
  problem->operands[1] = integers(constant("axis", (Shape){0}, 0), TERCEL_INT64, 1, 1);
}

static void describe_column_sum(Problem *problem) {
  describe_on_rows(problem, "ReduceSum");
  problem->operands[1] = integers(constant("axes", (Shape){1, {1}}, 0), TERCEL_INT64, 0, 0);
  problem->result.sizes[0] = 1;
}

static void describe_top_k(Problem *problem) {
  int64_t k = problem->sizes[2];
  describe_on_rows(problem, "TopK");
  problem->operands[1] = integers(constant("k", (Shape){1, {1}}, 0), TERCEL_INT64, k, k);
  problem->second_output = "indices";
  problem->result.sizes[1] = k;
}

static void describe_transpose(Problem *problem) {
  describe_on_rows(problem, "Transpose");
  problem->result = (Shape){2, {problem->sizes[1], problem->sizes[0]}};
  problem->terms = 1;
}

static double transpose_at(const Problem *problem, int64_t index) {
  return at(problem, 0, index % problem->sizes[0] * problem->sizes[1] + index / problem->sizes[0]);
}

static void describe_softmax(Problem *problem) { describe_on_rows(problem, "Softmax"); }

static double softmax_at(const Problem *problem, int64_t index) {
  int64_t width = problem->sizes[1];
  double total = 0;
  for (int64_t i = 0; i < width; i++) total += exp(at(problem, 0, index - index % width + i));
  return exp(at(problem, 0, index)) / total;
}

static void describe_layer_norm(Problem *problem) {
  describe_on_rows(problem, "LayerNormalization");
  problem->operands[1] = constant("scale", (Shape){1, {problem->sizes[1]}}, 1);
  if (problem->has_bias) problem->operands[2] = constant("bias", (Shape){1, {problem->sizes[1]}}, 1);
}

static double layer_norm_at(const Problem *problem, int64_t index) {
  int64_t width = problem->sizes[1], column = index % width;
  double mean = 0, variance = 0;
  for (int64_t i = 0; i < width; i++) mean += at(problem, 0, index - column + i) / (double)width;
  for (int64_t i = 0; i < width; i++) variance += pow(at(problem, 0, index - column + i) - mean, 2) / (double)width;
  double normal = (at(problem, 0, index) - mean) / sqrt(variance + LAYER_NORM_EPSILON);
  return normal * at(problem, 1, column) + (problem->has_bias ? at(problem, 2, column) : 0);
}

static const BenchOperator OPERATORS[] = {
    {"Linear", "MxNxK", "128x3072x768", 3, 3, describe_linear, linear_at},
    {"MatMul", "MxNxK", "1024x1024x1024", 3, 3, describe_matmul, matmul_at},
    {"MatMulNBits", "MxNxK", "1x4096x4096", 3, 3, describe_matmul_4_bits, NULL},
    {"MatMulFloat8", "MxNxK", "1024x1024x1024", 3, 3, describe_matmul_float8, NULL},
    {"MatMulMXFP8", "MxNxK", "1024x1024x1024", 3, 3, describe_matmul_mxfp8, NULL},
    {"MatMulNVFP4", "MxNxK", "1024x1024x1024", 3, 3, describe_matmul_nvfp4, NULL},
    {"MatMulInteger", "MxNxK", "1024x1024x1024", 3, 3, describe_matmul_integer, NULL},
    {"Conv", "BATCHxCHANNELSxHEIGHTxWIDTHxFILTERSxWINDOW[xSTRIDE]", "1x64x56x56x64x3", 6, 7, describe_conv, conv_at},
    {"DepthwiseConv", "BATCHxCHANNELSxHEIGHTxWIDTHxWINDOW", "1x96x56x56x7", 5, 5, describe_depthwise_conv, NULL},
    {"LSTM", "STEPSxBATCHxWIDTH", "400x1x256", 3, 3, describe_lstm, NULL},
    {"Attention", "BATCHxHEADSxTOKENSxDEPTH", "1x12x512x64", 4, 4, describe_attention, attention_at},
    {"DecodeAttention", "BATCHxHEADSxTOKENSxDEPTH", "1x32x2048x64", 4, 4, describe_decode_attention, NULL},
    {"Gather", "ROWSxWIDTHxTAKEN", "4x65536x1", 3, 3, describe_gather, gather_at},
    {"ScatterAdd", "ROWSxWIDTH", "1024x1024", 2, 2, describe_scatter_add, NULL},
    {"CumSum", "ROWSxWIDTH", "4096x4096", 2, 2, describe_cumulative_sum, NULL},
    {"ColumnSum", "ROWSxWIDTH", "4096x4096", 2, 2, describe_column_sum, NULL},
    {"NonMaxSuppression", "BOXESxMOST", "8400x100", 2, 2, describe_suppression, NULL},
    {"RoiAlign", "CHANNELSxSIDExBOXES", "256x50x300", 3, 3, describe_roi_align, NULL},
    {"TopK", "ROWSxWIDTHxK", "16x65536x100", 3, 3, describe_top_k, NULL},
    {"Transpose", "ROWSxWIDTH", "4096x4096", 2, 2, describe_transpose, transpose_at},
    {"Softmax", "ROWSxWIDTH", "4096x4096", 2, 2, describe_softmax, softmax_at},
    {"LayerNormalization", "ROWSxWIDTH", "4096x4096", 2, 2, describe_layer_norm, layer_norm_at},
};

static bool is_same_word(const char *a, const char *b) {
  for (; *a && tolower((unsigned char)*a) == tolower((unsigned char)*b); a++) b++;
  return !*a && !*b;
}

Failure operator_named(const char *name, const BenchOperator **found) {
  for (*found = OPERATORS; *found < OPERATORS + COUNT_OF(OPERATORS); ++*found)
    if (is_same_word(name, (*found)->name)) return NULL;
  Failure failure = text_of("unknown operator '%s'. These are known, each with its --size:", name);
  for (size_t i = 0; i < COUNT_OF(OPERATORS); i++)
    append(&failure, "\n  %-18s %s", OPERATORS[i].name, OPERATORS[i].form);
  return failure;
}
