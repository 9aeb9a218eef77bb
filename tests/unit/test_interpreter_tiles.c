// The interpreter's tensor cores, asynchronous copies and clusters. Small integers make the products exact.
#include "kernels/primitives/fragments.h"
#include "kir/mma.h"
#include "rigs/interpreter_rig.h"

typedef enum Flaw {
  NO_FLAW,
  NO_WAIT,
  NO_BARRIER,
  NO_START_BARRIER,
  NO_SET_UP_FENCE,
  NO_STORE_FENCE,
  NO_PRODUCT_FENCE,
  NO_PRODUCT_WAIT,
  TOO_FEW_BYTES,
  TOO_MANY_BYTES,
  ODD_STRIDE,
  EARLY_REUSE,
  NO_LOAD_FENCE,
} Flaw;

static int sample(int index) { return (int)((unsigned)index * 2654435761U >> 24) % 7 - 3; }

static void fill_input(Rig *rig, DType type) {
  for (int i = 0; i < rig->regions[INPUT].bytes / dtype_size(type); i++)
    scalar_store(type, rig->regions[INPUT].data, i, (Scalar){.real = sample(i)});
}

static double output_real(const Rig *rig, DType type, int index) {
  return scalar_load(type, rig->regions[OUTPUT].data, index).real;
}

static Val bits_of(KirBuilder *k, Val value, int first, int count) {
  return k_modulo(k, k_over(k, value, 1 << first), 1 << count);
}

// A is [16, 32 bytes], and B after it is [8, 32 bytes], or with `transposed` [16, 8] halves.
static void multiply_staged(Arena *arena, DType type, bool transposed, Flaw flaw, const char *report) {
  Rig *rig = rig_create(arena, "sm_86", 32, 1, 768, 512);
  KirBuilder *k = rig->k;
  Val lane = rig->thread;
  int depth = 32 / dtype_size(type);
  fill_input(rig, type);
  k_shared(k, 1024, 16);
  for (int half = 0; half < 2; half++) {
    Val piece = k_plus(k, lane, 32 * half);
    k_copy_async(k, k_times(k, piece, 16), (KirAddress){INPUT, piece, 16, 0}, 16, k_with(k, KIR_LT, piece, 48));
    k_do(k, KIR_COPY_COMMIT);
  }
  k_effect(k, KIR_COPY_WAIT, NO_OPERANDS, ATTRIBUTES(.pending = flaw == NO_WAIT));
  if (flaw != NO_BARRIER) k_do(k, KIR_BARRIER);
  Val a_row = k_add(k, k_times(k, bits_of(k, lane, 0, 4), 32), k_times(k, bits_of(k, lane, 4, 1), 16));
  Val b_row = transposed ? k_times(k, lane, 16)
                         : k_add(k, k_times(k, bits_of(k, lane, 0, 3), 32), k_times(k, bits_of(k, lane, 3, 1), 16));
  Val a = k_ldmatrix(k, a_row, 4, false);
  Val b = k_ldmatrix(k, k_plus(k, b_row, 512), 2, transposed);
  Var sums = k_variables(k, KIR_F32, 4);
  for (int i = 0; i < 4; i++) k_set(k, sums + i, k_real(k, KIR_F32, 1));
  k_mma(k, mma_find(&rig->target, MMA_SYNC, type), sums, (Val[]){a, a + 1, a + 2, a + 3}, (Val[]){b, b + 1});
  for (int i = 0; i < 4; i++) {
    Val sum = k_get(k, sums + i);
    store_word(rig, OUTPUT, k_plus(k, k_times(k, lane, 2), i / 2 * 64 + i % 2), sum);
  }
  if (!rig_expect(rig, report)) return;
  for (int i = 0; i < 128; i++) {
    int expected = 1;
    for (int j = 0; j < depth; j++)
      expected += sample(i / 8 * depth + j) * sample(16 * depth + (transposed ? j * 8 + i % 8 : i % 8 * depth + j));
    EXPECT(output_real(rig, DT_F32, i) == expected);
  }
}

static void staged_products_are_exact(Arena *arena) {
  multiply_staged(arena, DT_F16, false, NO_FLAW, NULL);
  multiply_staged(arena, DT_F16, true, NO_FLAW, NULL);
  multiply_staged(arena, DT_BF16, true, NO_FLAW, NULL);
  multiply_staged(arena, DT_F32, false, NO_FLAW, NULL);
}

static void staged_copies_need_a_wait_and_a_barrier(Arena *arena) {
  multiply_staged(arena, DT_F16, false, NO_WAIT, "has not waited");
  multiply_staged(arena, DT_F16, false, NO_BARRIER, "race");
}

// The self-check of the table: the lanes' registers hold every element of the tile exactly once.
static void check_coverage(const FragmentLayout *layout, int rows, int columns, DType type) {
  uint8_t holders[16][64] = {{0}};
  EXPECT(layout->per_register * dtype_bits(type) == 32);
  EXPECT(32 * layout->registers * layout->per_register == rows * columns);
  for (int lane = 0; lane < 32; lane++) {
    for (int i = 0; i < layout->registers * layout->per_register; i++) {
      MmaOffset at = fragment_offset(layout, lane, i / layout->per_register);
      at.column += i % layout->per_register;
      EXPECT(at.row < rows && at.column < columns && !holders[at.row][at.column]++);
    }
  }
}

static void fragment_layouts_cover_their_tiles(Arena *arena) {
  (void)arena;
  for (int i = 0; i < mma_count(); i++) {
    const MmaInstruction *mma = mma_at(i);
    int warp_rows = mma->kind == MMA_WGMMA ? mma->m / 4 : mma->m;
    check_coverage(mma->a, warp_rows, mma->k, mma->a_type);
    check_coverage(mma->accumulator, warp_rows, mma->n, mma->accumulator_type);
    if (mma->kind == MMA_SYNC) check_coverage(mma->b, mma->n, mma->k, mma->b_type);
  }
}

static int element_of(DType type, int tile, int row, int column) {
  int value = sample(1024 * tile + 64 * row + column);
  return type == DT_U8 ? 200 + value : value;
}

static void put_element(DType type, uint8_t *data, int index, int value) {
  if (type == DT_F4E2M1) {
    static const uint8_t CODES[] = {0, 2, 4, 5, 6};
    data[index / 2] = (uint8_t)((data[index / 2] & 15 * (index % 2)) | (CODES[MAX(value, -value)] | 8 * (value < 0))
                                                                           << index % 2 * 4);
    return;
  }
  if (dtype_is_float8(type)) value = float8_from_float(type, (float)value);
  scalar_store(type, data, index, dtype_is_float(type) ? (Scalar){.real = value} : (Scalar){.integer = value});
}

// The input holds four registers of each lane for A (tile 0), then for B (tile 1), laid out as the table says.
static Val load_fragment(Rig *rig, const FragmentLayout *layout, DType type, int tile) {
  for (int word = 0; word < 128; word++) {
    MmaOffset at = fragment_offset(layout, word / 4, word % 4);
    for (int i = 0; i < layout->per_register; i++)
      put_element(type, rig->regions[INPUT].data + 512 * tile + 4 * word, i,
                  element_of(type, tile, at.row, at.column + i));
  }
  return k_load(rig->k, (KirAddress){INPUT, rig->thread, 16, 512 * tile}, 16, 0);
}

static Var zeroed_accumulators(KirBuilder *k, DType type, int count) {
  Var first = k_variables(k, kir_accumulator_type(type), count);
  for (int i = 0; i < count; i++) k_set(k, first + i, k_integer(k, kir_accumulator_type(type), 0));
  return first;
}

// Runs the kernel, whose accumulators hold `fragments` tiles side by side, and compares them with A times B.
static void expect_product(Rig *rig, const MmaInstruction *mma, Var accumulators, int fragments) {
  int registers = mma->accumulator->registers;
  for (int i = 0; i < fragments * registers; i++) {
    Val value = k_convert(rig->k, KIR_CONVERT, KIR_I32, k_get(rig->k, accumulators + i));
    store_word(rig, OUTPUT, k_plus(rig->k, rig->thread, 32 * i), value);
  }
  rig_expect(rig, NULL);
  for (int i = 0; i < 32 * fragments * registers; i++) {
    MmaOffset at = fragment_offset(mma->accumulator, i % 32, i / 32 % registers);
    int expected = 0, column = at.column + i / 32 / registers * mma->n;
    for (int j = 0; j < mma->k; j++)
      expected += element_of(mma->a_type, 0, at.row, j) * element_of(mma->b_type, 1, column, j);
    EXPECT(output_word(rig, i) == expected);
  }
}

static void the_table_agrees_with_the_interpreter(Arena *arena) {
  for (int index = 0; index < mma_count(); index++) {
    const MmaInstruction *mma = mma_at(index);
    if (mma->kind != MMA_SYNC || mma->accumulator_type == DT_F16) continue; // test_cards.py has sums of halves
    Rig *rig = rig_create(arena, "sm_120", 32, 1, 1024, 512);
    k_do(rig->k, KIR_LAUNCH_WAIT);
    Val a = load_fragment(rig, mma->a, mma->a_type, 0), b = load_fragment(rig, mma->b, mma->b_type, 1);
    Var accumulators = zeroed_accumulators(rig->k, mma->a_type, 4);
    Val ones = mma->scale_type ? k_int(rig->k, mma->scale_type == DT_F8E8M0 ? 0x7f7f7f7f : 0x38383838) : 0;
    k_scaled_mma(rig->k, index, accumulators, (Val[]){a, a + 1, a + 2, a + 3}, (Val[]){b, b + 1}, ones, ones);
    expect_product(rig, mma, accumulators, 1);
  }
}

// Both tiles have 16 rows of 32 bytes.
static void multiply_through_ldmatrix(Arena *arena, const char *target, DType type, LdmatrixTile b_tile) {
  const MmaInstruction *mma = mma_at(mma_find(NULL, MMA_SYNC, type));
  Rig *rig = rig_create(arena, target, 32, 1, 1024, 1024);
  KirBuilder *k = rig->k;
  k_shared(k, 1024, 16);
  Val fragments[2];
  for (int tile = 0; tile < 2; tile++) {
    bool transposed = tile && b_tile == LDMATRIX_B_PAIR_TRANSPOSED;
    DType element = tile ? mma->b_type : type;
    for (int i = 0; i < 16 * mma->k; i++) {
      int row = transposed ? i % 16 : i / mma->k, column = transposed ? i / 16 : i % mma->k;
      put_element(element, rig->regions[INPUT].data + 512 * tile, i, element_of(element, tile, row, column));
    }
    Val word = k_load(k, (KirAddress){INPUT, rig->thread, 16, 512 * tile}, 16, 0);
    k_store(k, (KirAddress){KIR_SHARED, rig->thread, 16, 512 * tile}, 16, (Val[]){word, word + 1, word + 2, word + 3},
            0);
    k_do(k, KIR_BARRIER);
    LdmatrixLane own = ldmatrix_lane(k, tile ? b_tile : LDMATRIX_A, type, rig->thread);
    Val byte = k_add(k, k_times(k, own.row, 32), k_times(k, own.vector, 16));
    fragments[tile] = ldmatrix_x4(k, k_plus(k, byte, 512 * tile), transposed);
  }
  Var accumulators = zeroed_accumulators(k, type, 8);
  Val a = fragments[0], b = fragments[1];
  for (int i = 0; i < 2; i++)
    warp_mma(k, accumulators + 4 * i, type, (Val[]){a, a + 1, a + 2, a + 3}, (Val[]){b + 2 * i, b + 2 * i + 1});
  expect_product(rig, mma, accumulators, 2);
}

static void ldmatrix_lane_maps_give_the_fragments(Arena *arena) {
  const DType types[] = {DT_F16, DT_I8, DT_U8, DT_BF16, DT_F32}; // Turing has the first three
  for (int i = 0; i < COUNT_OF(types); i++) {
    multiply_through_ldmatrix(arena, "sm_86", types[i], LDMATRIX_B_PAIR);
    if (i < 3) multiply_through_ldmatrix(arena, "sm_75", types[i], LDMATRIX_B_PAIR);
  }
  multiply_through_ldmatrix(arena, "sm_86", DT_F16, LDMATRIX_B_PAIR_TRANSPOSED);
}

static int add_matrix_map(Rig *rig, int buffer, int offset, int rows, int columns) {
  KirKernel *kernel = kir_kernel(rig->k);
  rig->views[kernel->maps.count] = (TensorView){.region = &rig->regions[buffer],
                                                .offset_bytes = offset,
                                                .sizes = {columns, rows},
                                                .stride_bytes = {0, 2 * columns}};
  LIST_PUSH(rig->arena, &kernel->maps,
            (KirTensorMap){.type = DT_F16, .rank = 2, .box = {64, 64}, .swizzle_bytes = 128});
  return kernel->maps.count - 1;
}

static Val set_up_mbarrier(Rig *rig, Flaw flaw) {
  Val barrier = k_int(rig->k, k_shared(rig->k, 8, 8));
  if_thread_below(rig, 1);
  k_effect(rig->k, KIR_MBARRIER_INIT, OPERANDS(barrier), ATTRIBUTES(.arrivals = 1));
  if (flaw != NO_SET_UP_FENCE) k_do(rig->k, KIR_ASYNC_FENCE);
  k_end(rig->k);
  k_do(rig->k, KIR_BARRIER);
  k_do(rig->k, KIR_LAUNCH_WAIT);
  return barrier;
}

// None of these fills its tile, so loads add zeros.
enum { ROWS = 50, COLUMNS = 120, DEPTH = 56, TILE = 64 * 128 };

static void load_operands(Rig *rig, bool transposed, Flaw flaw) {
  KirBuilder *k = rig->k;
  int a = add_matrix_map(rig, INPUT, 0, ROWS, DEPTH);
  int b = add_matrix_map(rig, INPUT, ROWS * DEPTH * 2, transposed ? DEPTH : COLUMNS, transposed ? COLUMNS : DEPTH);
  if (flaw == ODD_STRIDE) rig->views[a].stride_bytes[1] += 8;
  Val barrier = set_up_mbarrier(rig, flaw), zero = k_int(k, 0), next = k_int(k, 64);
  if_thread_below(rig, 1);
  int tiles = 3 + (flaw == TOO_MANY_BYTES) - (flaw == TOO_FEW_BYTES);
  k_effect(k, KIR_MBARRIER_ARRIVE, OPERANDS(barrier, k_int(k, tiles * TILE), 0), NO_ATTRIBUTES);
  k_tma_load(k, (TmaLoad){.map = a, .tile = zero, .barrier = barrier, .coordinates = {zero, zero}});
  k_tma_load(k, (TmaLoad){.map = b, .tile = k_int(k, TILE), .barrier = barrier, .coordinates = {zero, zero}});
  k_tma_load(k, (TmaLoad){.map = b,
                          .tile = k_int(k, 2 * TILE),
                          .barrier = barrier,
                          .coordinates = {transposed ? next : zero, transposed ? zero : next}});
  k_end(k);
  if (flaw != NO_WAIT) k_effect(k, KIR_MBARRIER_WAIT, OPERANDS(barrier, zero), NO_ATTRIBUTES);
}

// The byte that a lane gives to ldmatrix for 16 columns of its warp's 16 rows of a swizzled tile.
static Val matrix_row(Rig *rig, int step) {
  KirBuilder *k = rig->k;
  Val row = k_add(k, k_times(k, k_over(k, rig->thread, 32), 16), bits_of(k, rig->thread, 0, 4));
  Val piece = k_binary(k, KIR_XOR, k_plus(k, bits_of(k, rig->thread, 4, 1), step % 4 * 2), k_modulo(k, row, 8));
  return k_plus(k, k_add(k, k_times(k, row, 128), k_times(k, piece, 16)), step / 4 * TILE);
}

static void store_sums(Rig *rig, Var sums) {
  KirBuilder *k = rig->k;
  AccumulatorLane own = accumulator_lane(k, DT_F16, k_modulo(k, rig->thread, 32));
  for (int i = 0; i < COLUMNS / 2; i += 2) {
    Val row = k_plus(k, k_add(k, k_times(k, k_over(k, rig->thread, 32), 16), own.row), i % 4 * 4);
    Val low = k_get(k, sums + i), high = k_get(k, sums + i + 1), word = k_pack_halves(k, DT_F16, low, high);
    Val index = k_plus(k, k_add(k, k_times(k, row, COLUMNS / 2), own.pair), i / 4 * 4);
    k_store(k, word_at(OUTPUT, index), 4, &word, k_with(k, KIR_LT, row, ROWS));
  }
}

// With `transposed`, A also comes through registers.
static void multiply_in_warpgroup(Arena *arena, bool transposed, Flaw flaw, const char *report) {
  Rig *rig = rig_create(arena, "sm_90", 128, 1, (ROWS + COLUMNS) * DEPTH * 2, ROWS * COLUMNS * 2);
  KirBuilder *k = rig->k;
  fill_input(rig, DT_F16);
  k_shared(k, 3 * TILE, 1024);
  load_operands(rig, transposed, flaw);
  if (flaw == NO_STORE_FENCE) {
    store_word(rig, KIR_SHARED, rig->thread, rig->thread);
    k_do(k, KIR_BARRIER);
  }
  Var sums = k_variables(k, KIR_F32, 64);
  for (int step = 0; step < 4; step++) {
    Val operands[6] = {k_integer(k, KIR_BOOL, step > 0), k_int(k, TILE + step * (transposed ? 2048 : 32)),
                       k_int(k, step * 32)};
    if (transposed) {
      Val a = k_ldmatrix(k, matrix_row(rig, step), 4, false);
      for (int i = 0; i < 4; i++) operands[2 + i] = a + i;
    }
    if (flaw != NO_PRODUCT_FENCE) k_do(k, KIR_WGMMA_FENCE);
    k_effect(k, KIR_WGMMA, transposed ? 6 : 3, operands,
             ATTRIBUTES(.mma = {.index = mma_find(&rig->target, MMA_WGMMA, DT_F16),
                                .accumulators = sums,
                                .n = 128,
                                .b_is_transposed = transposed,
                                .b_leading_bytes = TILE}));
  }
  k_do(k, KIR_WGMMA_COMMIT);
  k_do(k, KIR_BARRIER);
  if (flaw == EARLY_REUSE) store_word(rig, KIR_SHARED, rig->thread, rig->thread);
  k_wgmma_wait(k, flaw == NO_PRODUCT_WAIT);
  store_sums(rig, sums);
  if (!rig_expect(rig, report)) return;
  for (int i = 0; i < ROWS * COLUMNS; i++) {
    int expected = 0, row = i / COLUMNS, column = i % COLUMNS;
    for (int j = 0; j < DEPTH; j++)
      expected +=
          sample(row * DEPTH + j) * sample(ROWS * DEPTH + (transposed ? j * COLUMNS + column : column * DEPTH + j));
    EXPECT(output_real(rig, DT_F16, i) == expected);
  }
}

static void refill_after_loads(Arena *arena, Flaw flaw, const char *report) {
  Rig *rig = rig_create(arena, "sm_90", 128, 1, ROWS * DEPTH * 2, 128 * 4);
  KirBuilder *k = rig->k;
  fill_input(rig, DT_F16);
  k_shared(k, TILE, 1024);
  int map = add_matrix_map(rig, INPUT, 0, ROWS, DEPTH);
  Val barrier = set_up_mbarrier(rig, flaw), zero = k_int(k, 0);
  for (int phase = 0; phase < 2; phase++) {
    if_thread_below(rig, 1);
    k_effect(k, KIR_MBARRIER_ARRIVE, OPERANDS(barrier, k_int(k, TILE), 0), NO_ATTRIBUTES);
    k_tma_load(k, (TmaLoad){.map = map, .tile = zero, .barrier = barrier, .coordinates = {zero, zero}});
    k_end(k);
    k_effect(k, KIR_MBARRIER_WAIT, OPERANDS(barrier, k_int(k, phase)), NO_ATTRIBUTES);
    store_word(rig, OUTPUT, rig->thread, k_load(k, word_at(KIR_SHARED, rig->thread), 4, 0));
    if (flaw != NO_LOAD_FENCE) k_do(k, KIR_ASYNC_FENCE);
    k_do(k, KIR_BARRIER);
  }
  rig_expect(rig, report);
}

static void tma_may_overtake_a_load(Arena *arena) {
  refill_after_loads(arena, NO_FLAW, NULL);
  refill_after_loads(arena, NO_LOAD_FENCE, "no async fence follows the read");
}

static void warpgroup_products_are_exact(Arena *arena) {
  multiply_in_warpgroup(arena, false, NO_FLAW, NULL);
  multiply_in_warpgroup(arena, true, NO_FLAW, NULL);
}

static void warpgroup_flaws_are_found(Arena *arena) {
  multiply_in_warpgroup(arena, false, NO_WAIT, "mbarrier has not been waited for");
  multiply_in_warpgroup(arena, false, NO_SET_UP_FENCE, "no async fence follows the set-up");
  multiply_in_warpgroup(arena, false, NO_STORE_FENCE, "no async fence follows the write");
  multiply_in_warpgroup(arena, false, NO_PRODUCT_FENCE, "no wgmma fence");
  multiply_in_warpgroup(arena, false, NO_PRODUCT_WAIT, "wgmma in flight");
  multiply_in_warpgroup(arena, false, EARLY_REUSE, "a read by a wgmma that may be in flight");
  multiply_in_warpgroup(arena, false, TOO_FEW_BYTES, "wrong phase");
  multiply_in_warpgroup(arena, false, TOO_MANY_BYTES, "deadlock");
  multiply_in_warpgroup(arena, false, ODD_STRIDE, "a stride is 120");
}

// One tap of a 3x3 window with stride 2 and padding 1 over two 5x7 images, from the second of 2x3x4 output pixels.
static void im2col_walks_rows_and_images(Arena *arena) {
  Rig *rig = rig_create(arena, "sm_90", 128, 1, 2 * 5 * 7 * 16, 512);
  KirBuilder *k = rig->k;
  fill_input(rig, DT_F32);
  LIST_PUSH(arena, &kir_kernel(k)->maps, (KirTensorMap){.type = DT_F32, .rank = 4, .box = {4, 32}, .is_im2col = true});
  rig->views[0] =
      (TensorView){&rig->regions[INPUT], 0, {4, 7, 5, 2}, {0, 16, 7 * 16, 35 * 16}, {-1, -1}, {-1, -1}, {2, 2}};
  k_shared(k, 512, 128);
  Val barrier = set_up_mbarrier(rig, NO_FLAW), zero = k_int(k, 0);
  if_thread_below(rig, 1);
  k_effect(k, KIR_MBARRIER_ARRIVE, OPERANDS(barrier, k_int(k, 512), 0), NO_ATTRIBUTES);
  k_tma_load(k, (TmaLoad){.map = 0,
                          .tile = zero,
                          .barrier = barrier,
                          .coordinates = {zero, k_int(k, 1), k_int(k, -1), zero},
                          .im2col_offsets = {k_int(k, 2), zero}});
  k_end(k);
  k_effect(k, KIR_MBARRIER_WAIT, OPERANDS(barrier, zero), NO_ATTRIBUTES);
  store_word(rig, OUTPUT, rig->thread, k_load(k, word_at(KIR_SHARED, rig->thread), 4, 0));
  rig_expect(rig, NULL);
  for (int i = 0; i < 128; i++) {
    int pixel = 1 + i / 4, image = pixel / 12, y = pixel / 4 % 3 * 2 - 1, x = pixel % 4 * 2 + 1;
    bool is_inside = image < 2 && y >= 0 && y < 5 && x < 7;
    EXPECT(output_real(rig, DT_F32, i) == (is_inside ? sample(((image * 5 + y) * 7 + x) * 4 + i % 4) : 0));
  }
}

// Nothing keeps the first subgroup from completing a second phase before the other has seen the first.
static void a_missed_phase_is_a_deadlock(Arena *arena) {
  Rig *rig = rig_create(arena, "sm_90", 64, 32, 0, 0);
  KirBuilder *k = rig->k;
  Val barrier = set_up_mbarrier(rig, NO_FLAW);
  if_thread_below(rig, 1);
  k_effect(k, KIR_MBARRIER_ARRIVE, OPERANDS(barrier, 0, 0), NO_ATTRIBUTES);
  k_end(k);
  k_do(k, KIR_BARRIER);
  k_effect(k, KIR_MBARRIER_WAIT, OPERANDS(barrier, k_int(k, 0)), NO_ATTRIBUTES);
  if_thread_below(rig, 1);
  k_effect(k, KIR_MBARRIER_ARRIVE, OPERANDS(barrier, 0, 0), NO_ATTRIBUTES);
  k_end(k);
  rig_expect(rig, "deadlock");
}

static void synchronize_cluster(KirBuilder *k) {
  k_effect(k, KIR_CLUSTER_ARRIVE, NO_OPERANDS, ATTRIBUTES(.releases = false));
  k_do(k, KIR_CLUSTER_WAIT);
}

// Rank 0 of each pair of groups sends 32 words to rank 1, and by multicast to itself too.
static void send_in_cluster(Arena *arena, KirOp op, Flaw flaw, const char *report) {
  Rig *rig = rig_create(arena, "sm_90", 32, 4, 128, 128);
  KirBuilder *k = rig->k;
  fill_input(rig, DT_F32);
  kir_kernel(k)->cluster_size = 2;
  LIST_PUSH(arena, &kir_kernel(k)->maps, (KirTensorMap){.type = DT_F32, .rank = 2, .box = {32, 1}});
  rig->views[0] = (TensorView){.region = &rig->regions[INPUT], .sizes = {32, 1}, .stride_bytes = {0, 128}};
  k_shared(k, 128, 128);
  Val barrier = set_up_mbarrier(rig, NO_FLAW), zero = k_int(k, 0), one = k_int(k, 1), byte = k_times(k, rig->thread, 4);
  Val rank = k_modulo(k, k_group(k, 0), 2);
  if (flaw != NO_START_BARRIER) synchronize_cluster(k);
  k_if(k, k_with(k, KIR_EQ, rank, 0));
  Val word = k_load(k, word_at(INPUT, rig->thread), 4, 0);
  if (op == KIR_STORE_ASYNC) k_effect(k, op, OPERANDS(byte, one, barrier, word), NO_ATTRIBUTES);
  if_thread_below(rig, 1);
  if (op == KIR_TMA_LOAD)
    k_tma_load(k,
               (TmaLoad){.map = 0, .tile = zero, .barrier = barrier, .coordinates = {zero, zero}, .multicast_mask = 3});
  k_end(k);
  k_end(k);
  k_if(k, k_with(k, KIR_LE, k_sub(k, one, rank), flaw == NO_BARRIER ? -1 : op == KIR_TMA_LOAD && flaw != NO_WAIT));
  if_thread_below(rig, 1);
  k_effect(k, KIR_MBARRIER_ARRIVE, OPERANDS(barrier, k_int(k, 128), 0), NO_ATTRIBUTES);
  k_end(k);
  k_effect(k, KIR_MBARRIER_WAIT, OPERANDS(barrier, zero), NO_ATTRIBUTES);
  store_word(rig, OUTPUT, rig->thread, k_load(k, k_shared_at(byte), 4, 0));
  k_end(k);
  if (rig_expect(rig, report)) EXPECT(!memcmp(rig->regions[INPUT].data, rig->regions[OUTPUT].data, 128));
}

static void clusters_share_memory(Arena *arena) {
  send_in_cluster(arena, KIR_STORE_ASYNC, NO_FLAW, NULL);
  send_in_cluster(arena, KIR_TMA_LOAD, NO_FLAW, NULL);
  send_in_cluster(arena, KIR_STORE_ASYNC, NO_START_BARRIER, "may not have started");
  send_in_cluster(arena, KIR_STORE_ASYNC, NO_BARRIER, "exit"); // the receiver, before or after the store
  send_in_cluster(arena, KIR_TMA_LOAD, NO_WAIT, "writes in flight");
}

UNIT_MAIN(TEST(fragment_layouts_cover_their_tiles), TEST(the_table_agrees_with_the_interpreter),
          TEST(ldmatrix_lane_maps_give_the_fragments), TEST(staged_products_are_exact),
          TEST(staged_copies_need_a_wait_and_a_barrier), TEST(warpgroup_products_are_exact),
          TEST(warpgroup_flaws_are_found), TEST(tma_may_overtake_a_load), TEST(im2col_walks_rows_and_images),
          TEST(a_missed_phase_is_a_deadlock), TEST(clusters_share_memory))
