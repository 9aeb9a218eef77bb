// Products, convolutions and attention on the CPU against their decompositions, on sizes that cut every block short.
#define _GNU_SOURCE
#include "rigs/amx_emulator.h"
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
    Shape kernel = SIZES(CASES[i].outputs, taps[0], taps[1], CASES[i].channels / CASES[i].groups);
    Node *w = g_cast(rig_tensor(rig, (DType[]){DT_F32, DT_F16, DT_BF16}[i % 3], kernel, 1, true), DT_F32);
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
  static const int64_t CASES[][3] = {{1, 1100, 70}, {3, 300, 20},  {37, 72, 17},
                                     {150, 8, 33},  {7, 600, 140}, {11, 300, 9}};
  for (int i = 0; i < COUNT_OF(TYPES) * COUNT_OF(CASES); i++) {
    const DType *types = TYPES[i / COUNT_OF(CASES)];
    const int64_t *sizes = CASES[i % COUNT_OF(CASES)];
    Node *a = rig_tensor(rig, types[0], SIZES(sizes[0], sizes[1]), 1, false);
    for (int is_constant = 0; is_constant < 2; is_constant++)
      expect_same_sums(rig, g_batched_matmul(a, rig_tensor(rig, types[1], SIZES(sizes[1], sizes[2]), 1, is_constant)));
  }
  for (int i = 0; i < 2 * (COUNT_OF(TYPES) - 1); i++) {
    int side = i % 2 ? 3 : 9; // the first gives one pixel
    Node *x = rig_tensor(rig, TYPES[i / 2][0], SIZES(1, side, side, 44), 1, false);
    Node *w = rig_tensor(rig, TYPES[i / 2][1], SIZES(37, 3, 3, 44), 1, true);
    ConvWindow window = {2, 1, {2, 2}, {1, 1}, {side / 9, side / 9}};
    expect_same_sums(rig, g_conv(x, w, window, SIZES(side * 5 / 9, side * 5 / 9).dims));
  }
}

// Sums in float16 would lose the small products beside the large one, and bfloat16 would round the operands.
static void check_float16_sums(Rig *rig) {
  enum { M = 7, K = 300, N = 21 };
  Node *a = rig_tensor(rig, DT_F16, SIZES(M, K), 1, false), *b = rig_tensor(rig, DT_F16, SIZES(K, N), 1, false);
  for (int64_t i = 0; i < M; i++) scalar_store(DT_F16, (void *)rig_data(rig, a), i * K, (Scalar){.real = 2047});
  for (int64_t i = 0; i < N; i++) scalar_store(DT_F16, (void *)rig_data(rig, b), i, (Scalar){.real = 1025});
  Node *product = g_batched_matmul(g_cast(a, DT_F32), g_cast(b, DT_F32));
  bool is_native = gemm_operand_type(product, &rig->device->target, PRECISION_FP32) == DT_F16;
  EXPECT(is_native == (rig->simd->multiply[GEMM_F16] != NULL));
  expect_same_sums(rig, product);
}

static void check_extension(Rig *rig) {
  check_operand_types(rig);
  check_float16_sums(rig);
}

// Bytes whose distances from the centre add up to about the most that a run may have, with some at either end.
static uint8_t byte_near_limit(Rig *rig, ShortRuns runs, int row) {
  if (runs.method != BYTES_IN_RUNS) return row % 3 ? (uint8_t)rig_random(rig) : UINT8_MAX;
  int distance = (runs.center ? 128 : 256) / (2 * runs.length), sign = runs.center && row % 2 ? -1 : 1;
  if (row % 5 == 4 && rig_random(rig) % 16 == 0) return rig_random(rig) % 2 ? UINT8_MAX : 0;
  distance += row % 3 ? (int)(rig_random(rig) % 3) - 1 : 0;
  return (uint8_t)MIN(MAX(runs.center + sign * distance, 0), UINT8_MAX);
}

static void expect_exact_runs(Rig *rig, ShortRuns runs, MicrokernelArgs args) {
  int length = args.taps * args.k_size, panel = rig->simd->panel;
  const LooseFloat **pointers = NEW(rig->arena, const LooseFloat *, args.taps *args.rows);
  for (int i = 0; i < args.taps * args.rows; i++) {
    uint8_t *bytes = rig_memory(rig, DT_U8, (int64_t)4 * args.k_size);
    for (int k = 0; k < 4 * args.k_size; k++) bytes[k] = byte_near_limit(rig, runs, i % args.rows);
    pointers[i] = (const LooseFloat *)bytes;
  }
  int8_t *b = rig_memory(rig, DT_I8, (int64_t)4 * length * panel);
  for (int i = 0; i < 4 * length * panel; i++)
    b[i] = (int8_t)(i / 4 % 4 == 0 ? INT8_MIN : i / 4 % 4 == 1 ? INT8_MAX : (int)(rig_random(rig) % 256) - 128);
  int32_t *c = NEW(rig->arena, int32_t, args.rows * panel);
  ShortRows split = {runs, NEW(rig->arena, float, 2 * args.rows * SPLIT_PITCH), NEW(rig->arena, int32_t, args.rows),
                     .outliers = NEW(rig->arena, OutlierWord, MOST_OUTLIERS)};
  args.a = pointers, args.b = (const LooseFloat *)b, args.c = (float *)c, args.short_rows = &split;
  args.b_stride = args.c_stride = panel;
  EXPECT(rig->simd->split_rows(&split, &args));
  for (int pass = 0; pass < 2; pass++, args.accumulate = true) rig->simd->multiply_short_rows(&args);
  for (int i = 0; i < args.rows * args.columns; i++) {
    int row = i / args.columns, column = i % args.columns, sum = 0;
    for (int k = 0; k < 4 * length; k++)
      sum += ((const uint8_t *)pointers[k / 4 / args.k_size * args.rows + row])[k % (4 * args.k_size)] *
             b[(k / 4 * panel + column) * 4 + k % 4];
    expect_near(rig, c[row * panel + column], 2 * sum, 0, i);
  }
}

static void check_short_sums(Rig *rig) {
  static const int CENTERS[] = {0, 20, 128, 250},
                   CASES[][4] = {{13, 64, 1, 43}, {8, 7, 3, 8}, {5, 41, 1, 256}, {17, 30, 1, 3}};
  for (int i = 0; rig->simd->split_rows && i < COUNT_OF(CASES); i++) {
    const int *sizes = CASES[i];
    MicrokernelArgs args = {
        .rows = sizes[0], .columns = MIN(sizes[1], rig->simd->panel), .taps = sizes[2], .k_size = sizes[3]};
    expect_exact_runs(rig, (ShortRuns){.method = BYTES_AS_NIBBLES}, args);
    expect_exact_runs(rig, (ShortRuns){.method = BYTES_CROSSED}, args);
    for (int length = 1; length <= 8; length *= 2)
      for (int j = 0; j < COUNT_OF(CENTERS); j++)
        expect_exact_runs(rig, (ShortRuns){BYTES_IN_RUNS, length, CENTERS[j]}, args);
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

// Keys and values that are halves are read in place, whether or not their rows are adjacent.
static void check_attention_on_halves(Rig *rig) {
  static const int64_t CASES[][4] = {{1, 300, 64, 64}, {3, 70, 5, 520}, {16, 130, 200, 24}};
  for (int i = 0; i < 2 * COUNT_OF(CASES); i++) {
    const int64_t *sizes = CASES[i / 2];
    Node *operands[2], *q = rig_tensor(rig, DT_F32, SIZES(1, 2, sizes[0], sizes[2]), 1. / 16, false);
    for (int j = 0; j < 2; j++) {
      Shape shape = i % 2 ? SIZES(1, sizes[1], 2, sizes[2 + j]) : SIZES(1, 2, sizes[1], sizes[2 + j]);
      Node *halves = rig_tensor(rig, i % 2 ? DT_BF16 : DT_F16, shape, 0.25, false);
      operands[j] = g_cast(i % 2 ? g_move_axis(halves, 1, 2) : halves, DT_F32);
    }
    Node *attention = g_attention(q, operands[0], operands[1], NULL, (AttentionRule){.scale = 0.3});
    expect_as_decomposed(rig, attention, 2e-6);
    rig->graph->outputs.items[0] = attention;
    EXPECT(plan_create(rig->graph, &rig->device->target, PRECISION_FP32, true, (KernelOptions){0})->steps.count == 1);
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

static void operand_types_are_exact(Arena *arena) {
  on_every_extension(arena, check_extension);
#ifdef HAS_AMX_KERNELS
  if (!emulated_amx()) return;
  on_instruction_set(arena, emulated_amx(), check_extension);
  EXPECT(emulated_float16_products > 0);
#endif
}

static void short_sums_never_saturate(Arena *arena) { on_every_instruction_set(arena, check_short_sums); }
static void attention_matches_softmax(Arena *arena) { on_every_instruction_set(arena, check_attention); }
static void attention_reads_halves(Arena *arena) { on_every_instruction_set(arena, check_attention_on_halves); }
static void threads_change_no_bit(Arena *arena) { on_every_instruction_set(arena, check_thread_counts); }

UNIT_MAIN(TEST(matmuls_are_exact), TEST(convs_are_exact), TEST(paired_convs_are_exact), TEST(operand_types_are_exact),
          TEST(short_sums_never_saturate), TEST(attention_matches_softmax), TEST(attention_reads_halves),
          TEST(threads_change_no_bit))
