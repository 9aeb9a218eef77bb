// Products, convolutions and attention on the CPU against their decompositions, on sizes that cut every block short.
#include "rigs/cpu_rig.h"

// The epilogue adds a row, so that it runs too.
static void expect_as_decomposed(Rig *rig, Node *product, double tolerance) {
  Node *row = rig_floats(rig, SHAPE(product->shape.dims[product->shape.rank - 1]));
  const void *found = rig_evaluate(rig, g_add(product, row));
  const void *wanted = rig_evaluate(rig, g_add(g_decompose(product), row));
  for (int64_t i = 0; i < element_count(product->shape); i++) {
    EXPECT(isfinite(float_at(found, i)));
    expect_near(rig, float_at(found, i), float_at(wanted, i), tolerance, i);
  }
}

static void check_matmuls(Rig *rig) {
  static const int64_t CASES[][4] = {{1, 1, 300, 70},  {2, 2, 17, 33},   {1, 3, 5, 16},
                                     {3, 4, 64, 48},   {1, 5, 2, 129},   {1, 150, 19, 3},
                                     {1, 13, 530, 64}, {2, 151, 9, 277}, {1, 200, 40, 1}};
  for (int i = 0; i < COUNT_OF(CASES); i++) {
    int64_t batch = CASES[i][0], m = CASES[i][1], k = CASES[i][2], n = CASES[i][3];
    Node *a = rig_floats(rig, SIZES(batch, m, k));
    expect_as_decomposed(rig, g_batched_matmul(a, rig_tensor(rig, DT_F32, SIZES(batch, k, n), 1, true)), 0);
    expect_as_decomposed(rig, g_batched_matmul(a, rig_floats(rig, SIZES(batch, k, n))), 0);
    expect_as_decomposed(rig, g_batched_matmul(a, g_move_axis(rig_floats(rig, SIZES(batch, n, k)), 1, 2)), 0);
  }
}

static void check_convs(Rig *rig) {
  static const struct {
    int batch, height, width, channels, outputs, window, groups, stride, dilation, pad;
  } CASES[] = {
      {2, 15, 13, 3, 20, 7, 1, 2, 1, 3},  {1, 5, 6, 270, 67, 3, 1, 1, 1, 1},   {1, 9, 9, 70, 16, 3, 1, 1, 2, 2},
      {2, 7, 5, 12, 15, 3, 3, 1, 1, 0},   {2, 13, 14, 37, 37, 3, 37, 1, 1, 1}, {1, 6, 7, 300, 300, 5, 300, 2, 1, 2},
      {1, 8, 8, 5, 15, 3, 5, 1, 2, 1},    {1, 11, 10, 4, 8, 9, 4, 1, 1, 4},    {1, 9, 7, 8, 9, 1, 1, 2, 1, 1},
      {1, 9, 20, 21, 3, 3, 1, 1, 1, 1},   {1, 9, 40, 1, 1, 5, 1, 2, 1, 2},     {1, 12, 17, 20, 20, 11, 20, 1, 1, 5},
      {1, 9, 31, 20, 20, 4, 20, 3, 1, 2}, {2, 4, 83, 50, 5, 3, 1, 2, 1, 2},    {1, 7, 90, 40, 2, 7, 1, 1, 1, 3}};
  for (int i = 0; i < 2 * COUNT_OF(CASES); i++) {
    int n = i / 2, size = CASES[n].window, stride = CASES[n].stride, dilation = CASES[n].dilation, pad = CASES[n].pad;
    Node *x = rig_floats(rig, SIZES(CASES[n].batch, CASES[n].height, CASES[n].width, CASES[n].channels));
    Node *w =
        rig_tensor(rig, DT_F32, SIZES(CASES[n].outputs, size, size, CASES[n].channels / CASES[n].groups), 1, i % 2);
    int margin = 2 * pad - dilation * (size - 1) - 1;
    Shape output = SIZES((CASES[n].height + margin) / stride + 1, (CASES[n].width + margin) / stride + 1);
    ConvWindow window = {2, CASES[n].groups, {stride, stride}, {dilation, dilation}, {pad, pad}};
    expect_as_decomposed(rig, g_conv(x, w, window, output.dims), 0);
  }
}

// Halves of small whole numbers are exact too, so Winograd's convolution must give the very same sums.
static void check_paired_convs(Rig *rig) {
  static const struct {
    int batch, size[2], channels, outputs, window[2], groups, stride, dilation, pad;
  } CASES[] = {{3, {7, 9}, 40, 48, {3, 3}, 1, 1, 1, 1},   {1, {23, 21}, 24, 40, {3, 3}, 1, 1, 1, 0},
               {1, {1, 431}, 36, 70, {1, 7}, 1, 1, 5, 4}, {1, {1, 90}, 150, 140, {1, 5}, 1, 1, 1, 0},
               {1, {13, 15}, 64, 96, {5, 4}, 2, 1, 1, 2}, {1, {20, 19}, 20, 128, {5, 5}, 1, 2, 1, 2},
               {1, {14, 13}, 32, 64, {3, 3}, 1, 1, 2, 2}, {1, {4, 215}, 32, 32, {2, 3}, 1, 1, 1, 1}};
  for (int i = 0; i < COUNT_OF(CASES); i++) {
    const int *size = CASES[i].size, *taps = CASES[i].window;
    int stride = CASES[i].stride, dilation = CASES[i].dilation, pads[] = {size[0] > 1 ? CASES[i].pad : 0, CASES[i].pad};
    Node *x = rig_floats(rig, SIZES(CASES[i].batch, size[0], size[1], CASES[i].channels));
    Node *w = rig_tensor(rig, DT_F32, SIZES(CASES[i].outputs, taps[0], taps[1], CASES[i].channels / CASES[i].groups), 1,
                         true);
    Dim output[2];
    for (int axis = 0; axis < 2; axis++)
      output[axis] = dim_const((size[axis] + 2 * pads[axis] - dilation * (taps[axis] - 1) - 1) / stride + 1);
    Node *conv = g_conv(
        x, w, (ConvWindow){2, CASES[i].groups, {stride, stride}, {dilation, dilation}, {pads[0], pads[1]}}, output);
    expect_as_decomposed(rig, conv, 0);
    if (i > 2) continue;
    scalar_store(DT_F32, (void *)rig_data(rig, x), 1000, (Scalar){.real = INFINITY});
    scalar_store(DT_F32, (void *)rig_data(rig, x), 5000, (Scalar){.real = NAN});
    const void *found = rig_evaluate(rig, conv), *wanted = rig_evaluate(rig, g_decompose(conv));
    for (int64_t at = 0; at < element_count(conv->shape); at++)
      expect_near(rig, float_at(found, at), float_at(wanted, at), 0, at);
  }
}

static void expect_same_sums(Rig *rig, Node *product) {
  DType type = product->type == DT_F64 ? DT_F64 : DT_F32;
  const void *found = rig_evaluate(rig, g_cast(product, type)),
             *wanted = rig_evaluate(rig, g_cast(g_decompose(product), type));
  for (int64_t i = 0; i < element_count(product->shape); i++)
    expect_near(rig, scalar_load(type, found, i).real, scalar_load(type, wanted, i).real, 0, i);
}

// Each row of the table of microkernels, with weights and with a B from data. Negative numbers wrap around in uint8.
static void check_operand_types(Rig *rig) {
  static const DType TYPES[][2] = {{DT_U8, DT_I8}, {DT_BF16, DT_BF16}, {DT_F16, DT_F16}, {DT_F64, DT_F64}};
  static const int64_t CASES[][3] = {{1, 1100, 70}, {3, 300, 20}, {37, 72, 17}, {150, 8, 33}, {7, 600, 140}};
  for (int i = 0; i < COUNT_OF(TYPES) * COUNT_OF(CASES); i++) {
    const DType *types = TYPES[i / COUNT_OF(CASES)];
    const int64_t *sizes = CASES[i % COUNT_OF(CASES)];
    Node *a = rig_tensor(rig, types[0], SIZES(sizes[0], sizes[1]), 1, false);
    for (int is_constant = 0; is_constant < 2; is_constant++)
      expect_same_sums(rig, g_batched_matmul(a, rig_tensor(rig, types[1], SIZES(sizes[1], sizes[2]), 1, is_constant)));
  }
}

static void check_attention(Rig *rig) {
  static const int64_t CASES[][5] = {
      {1, 300, 24, 40, 299}, {100, 270, 8, 16, 170}, {7, 5, 33, 520, -2}, {9, 2, 4, 3, 0}};
  for (int i = 0; i < 4 * COUNT_OF(CASES); i++) {
    const int64_t *sizes = CASES[i / 4];
    Node *q = rig_tensor(rig, DT_F32, SIZES(2, 2, sizes[0], sizes[2]), 0.25, false);
    Node *k = rig_floats(rig, SIZES(2, 2, sizes[1], sizes[2]));
    Node *v = rig_tensor(rig, DT_F32, SIZES(2, 2, sizes[1], sizes[3]), 0.25, false);
    Node *bias = NULL;
    if (i % 2) {
      // The logarithm of zero hides a key; in short rows it hides them all.
      Node *odds = g_with_number(MAP_MAX, rig_floats(rig, SIZES(2, 1, sizes[0], sizes[1])), 0);
      bias = g_unary(MAP_LOG, odds);
    }
    expect_as_decomposed(
        rig,
        g_attention(q, k, v, bias,
                    (AttentionRule){.scale = 0.3, .causal = i / 2 % 2, .causal_offset = dim_const(sizes[4])}),
        2e-6);
  }
}

static void check_thread_counts(Rig *rig) {
  Node *a = rig_tensor(rig, DT_F32, SIZES(147, 700), 0.1, false);
  Node *product = g_batched_matmul(a, g_move_axis(rig_tensor(rig, DT_F32, SIZES(131, 700), 0.7, false), 0, 1));
  Node *sums = g_reduce(MAP_ADD, product, 1);
  const void *shared = rig_evaluate(rig, sums);
  rig->device = rig_open_device(rig, 1);
  EXPECT(memcmp(shared, rig_evaluate(rig, sums), 131 * sizeof(float)) == 0);
}

static void matmuls_are_exact(Arena *arena) { on_every_instruction_set(arena, check_matmuls); }
static void convs_are_exact(Arena *arena) { on_every_instruction_set(arena, check_convs); }
static void paired_convs_are_exact(Arena *arena) { on_every_instruction_set(arena, check_paired_convs); }
static void operand_types_are_exact(Arena *arena) { on_every_extension(arena, check_operand_types); }
static void attention_matches_softmax(Arena *arena) { on_every_instruction_set(arena, check_attention); }
static void threads_change_no_bit(Arena *arena) { on_every_instruction_set(arena, check_thread_counts); }

UNIT_MAIN(TEST(matmuls_are_exact), TEST(convs_are_exact), TEST(paired_convs_are_exact), TEST(operand_types_are_exact),
          TEST(attention_matches_softmax), TEST(threads_change_no_bit))
