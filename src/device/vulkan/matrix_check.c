// A short check of the cooperative matrices of a driver on which Tercel has never run: one product of small whole
// numbers for each kind, loaded and stored as the real kernels do it. Vulkan leaves it to the driver which lane holds
// which element, so every driver is also checked before kernels take its matrices for mma.sync's fragments.
#include <string.h>

#include "device/vulkan/device.h"
#include "kernels/primitives/coopmat.h"
#include "kernels/primitives/fragments.h"

enum { GROUP_THREADS = 128, A = 0, B = 1, C = 2 };

// Host memory and shared memory both hold A, B with its columns as rows, and C.
typedef struct MatrixCheck {
  VulkanDevice *device;
  KirCoopmat forms[3];
  bool has_fragments;
  int starts[4]; // in 16-byte vectors, and then the end
  VulkanBuffer buffer;
  VulkanPipeline pipeline;
  VulkanQueue *queue;
} MatrixCheck;

static int line_length(const MatrixCheck *check, int matrix) { return check->forms[matrix == B ? A : matrix].columns; }

static int pitch(const MatrixCheck *check, int matrix) {
  return line_length(check, matrix) * dtype_size(check->forms[matrix].type) / VECTOR_BYTES;
}

static void copy_vectors(KirBuilder *k, int to, int from, int first, int end) {
  int threads = kir_kernel(k)->threads;
  Val index = k_for(k, k_plus(k, k_thread(k), first), k_int(k, end), k_int(k, threads));
  Val words = k_load(k, (KirAddress){from, index, VECTOR_BYTES, 0}, VECTOR_BYTES, 0);
  k_store(k, (KirAddress){to, index, VECTOR_BYTES, 0}, VECTOR_BYTES, (Val[]){words, words + 1, words + 2, words + 3},
          0);
  k_end(k);
}

static void load_slice(KirBuilder *k, const MatrixCheck *check, int matrix) {
  int lines = matrix == A ? check->forms[A].rows : check->forms[B].columns, length = line_length(check, matrix);
  Slice slice = {
      {0, k_int(k, 0), dtype_size(DT_F16), (int64_t)check->starts[matrix] * VECTOR_BYTES},
      {{k_int(k, lines), k_int(k, length), k_int(k, 0), lines}, {k_int(k, length), k_int(k, 1), k_int(k, 0), length}},
      matrix == B ? KIR_SLICE_TRANSPOSED : 0};
  coopmat_move_slice(k, KIR_COOPMAT_LOAD_SLICE, matrix, slice);
}

// Each form of ldmatrix that Vulkan's kernels use meets an operand that is loaded word by word, so that it must have
// the very layout. C becomes A (2 B + B').
static void multiply_fragments(KirBuilder *k, const MatrixCheck *check) {
  enum { WORDS = 4, ROWS = 8 }; // of a fragment, and between its halves
  int row_bytes = pitch(check, A) * VECTOR_BYTES, b_byte = check->starts[B] * VECTOR_BYTES;
  AccumulatorLane lane = accumulator_lane(k, DT_F16, k_thread(k));
  Val own = k_add(k, k_times(k, lane.row, row_bytes), k_times(k, lane.pair, 4)), a[WORDS], b[WORDS];
  for (int i = 0; i < WORDS; i++) {
    a[i] = k_load(k, k_shared_at(k_plus(k, own, i % 2 * ROWS * row_bytes + i / 2 * VECTOR_BYTES)), 4, 0);
    b[i] = k_load(k, k_shared_at(k_plus(k, own, b_byte + i / 2 * ROWS * row_bytes + i % 2 * VECTOR_BYTES)), 4, 0);
  }
  Var sums = k_variables(k, KIR_F32, 2 * WORDS);
  for (int i = 0; i < 2 * WORDS; i++) k_set(k, sums + i, k_real(k, KIR_F32, 0));
  static const LdmatrixTile FORMS[] = {LDMATRIX_A, LDMATRIX_B_PAIR, LDMATRIX_B_PAIR_TRANSPOSED};
  for (int i = 0; i < COUNT_OF(FORMS); i++) {
    LdmatrixTile form = FORMS[i];
    Val first = ldmatrix_tile(k, form, DT_F16, k_int(k, form == LDMATRIX_A ? 0 : b_byte), row_bytes);
    Val tile[] = {first, first + 1, first + 2, first + 3};
    for (int half = 0; half < 2; half++)
      warp_mma(k, sums + half * WORDS, DT_F16, form == LDMATRIX_A ? tile : a,
               &(form == LDMATRIX_A ? b : tile)[2 * half]);
  }
  for (int i = 0; i < 2 * WORDS; i++) {
    Val word = k_convert(k, KIR_BITCAST, KIR_I32, k_get(k, sums + i));
    int byte = check->starts[C] * VECTOR_BYTES + i / 2 % 2 * ROWS * 2 * row_bytes + (i / WORDS * ROWS + i % 2) * 4;
    k_store(k, k_shared_at(k_plus(k, k_times(k, own, 2), byte)), 4, &word, 0);
  }
}

static void multiply_matrices(KirBuilder *k, const MatrixCheck *check) {
  bool spans_group = check->forms[A].spans_group;
  if (spans_group)
    load_slice(k, check, A);
  else
    coopmat_move(k, KIR_COOPMAT_LOAD, A, k_int(k, 0), pitch(check, A), false);
  if (spans_group)
    load_slice(k, check, B);
  else
    coopmat_move(k, KIR_COOPMAT_LOAD, B, k_int(k, check->starts[B]), pitch(check, B), true);
  coopmat_fill(k, C, 0);
  coopmat_multiply(k, C, A, B);
  coopmat_move(k, KIR_COOPMAT_STORE, C, k_int(k, check->starts[C]), pitch(check, C), false);
}

static const KirKernel *build_kernel(Arena *arena, const MatrixCheck *check) {
  const Target *target = &check->device->base.target;
  bool spans_group = check->forms[A].spans_group;
  KirBuilder *k = kir_begin(arena, target, "matrix_check", spans_group ? GROUP_THREADS : target->subgroup_size);
  LIST_PUSH(arena, &kir_kernel(k)->buffers, (KirBuffer){.is_written = true});
  for (int i = A; i <= C; i++) LIST_PUSH(arena, &kir_kernel(k)->matrices, check->forms[i]);
  k_shared(k, check->starts[C + 1] * VECTOR_BYTES, VECTOR_BYTES);
  copy_vectors(k, KIR_SHARED, 0, 0, check->starts[C]);
  k_do(k, KIR_BARRIER);
  (check->has_fragments ? multiply_fragments : multiply_matrices)(k, check);
  k_do(k, KIR_BARRIER);
  copy_vectors(k, 0, KIR_SHARED, check->starts[C], check->starts[C + 1]);
  return kir_finish(k);
}

// From -3 to 3, with a period that divides no side.
static int element(int matrix, int place) { return place % (matrix == A ? 37 : 41) % 7 - 3; }

static void write_element(char *to, DType type, int value) {
  static const uint8_t E4M3[] = {0, 0x38, 0x40, 0x44};
  uint16_t bits = type == DT_BF16 ? bf16_from_float((float)value) : f16_from_float((float)value);
  if (type == DT_I8) bits = (uint8_t)value;
  if (type == DT_F8E5M2) bits >>= 8;
  if (type == DT_F8E4M3FN) bits = value < 0 ? 0x80 | E4M3[-value] : E4M3[value];
  memcpy(to, &bits, (size_t)dtype_size(type));
}

static char *start_of(const MatrixCheck *check, int matrix) {
  return check->buffer.mapped + (size_t)check->starts[matrix] * VECTOR_BYTES;
}

static void compare(const MatrixCheck *check) {
  KirCoopmat c = check->forms[C];
  int depth = line_length(check, A);
  for (int i = 0; i < c.rows * c.columns; i++) {
    int32_t sum = 0, whole;
    float real;
    for (int k = 0; k < depth; k++) {
      int b = element(B, i % c.columns * depth + k);
      if (check->has_fragments) b = 2 * b + element(B, k * depth + i % c.columns);
      sum += element(A, i / c.columns * depth + k) * b;
    }
    memcpy(c.type == DT_I32 ? (void *)&whole : &real, start_of(check, C) + 4 * (size_t)i, 4);
    if (c.type == DT_I32 ? whole != sum : real != (float)sum)
      fail(ERROR_DEVICE, "a check of them gives a wrong product");
  }
}

static void tear_down(void *context) {
  MatrixCheck *check = context;
  if (check->queue) vulkan_queue_destroy((Queue *)check->queue);
  VULKAN_DESTROY(check->device, vkDestroyPipeline, check->pipeline.handle);
  vulkan_buffer_destroy(check->device, &check->buffer);
}

static void run_check(Arena *scratch, void *context) {
  MatrixCheck *check = context;
  VulkanDevice *device = check->device;
  arena_defer(scratch, tear_down, check);
  for (int i = A; i <= C; i++)
    check->starts[i + 1] = check->starts[i] + check->forms[i].rows * check->forms[i].columns *
                                                  dtype_size(check->forms[i].type) / VECTOR_BYTES;
  check->pipeline = vulkan_pipeline_create(device, build_kernel(scratch, check));
  size_t bytes = (size_t)check->starts[C + 1] * VECTOR_BYTES;
  vulkan_buffer_create(device, bytes, true, &check->buffer);
  memset(check->buffer.mapped, 0, bytes);
  DType type = check->forms[A].type;
  for (int matrix = A; matrix <= B; matrix++)
    for (int i = 0; i < check->forms[matrix].rows * check->forms[matrix].columns; i++)
      write_element(start_of(check, matrix) + (ptrdiff_t)i * dtype_size(type), type, element(matrix, i));

  check->queue = (VulkanQueue *)vulkan_queue_create(&device->base, NULL);
  Handle commands = vulkan_commands_create(check->queue);
  uint64_t address = vulkan_address(check->buffer.start);
  const uint32_t words[] = {(uint32_t)address, address >> 32, 0};
  vulkan_commands_begin(device, commands, VULKAN_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT);
  device->driver.vkCmdBindPipeline(commands, VULKAN_PIPELINE_BIND_POINT_COMPUTE, check->pipeline.handle);
  device->driver.vkCmdPushConstants(commands, device->layout, VULKAN_SHADER_STAGE_COMPUTE_BIT, 0, sizeof words, words);
  device->driver.vkCmdDispatch(commands, 1, 1, 1);
  vulkan_commands_end(device, commands);
  vulkan_wait_timeline(check->queue, vulkan_submit(check->queue, commands));
  compare(check);
}

static void try_check(void *check) { with_scratch_arena(run_check, check); }

static MatrixCheck check_of(VulkanDevice *device, DType type, CoopmatShape shape, bool spans_group) {
  return (MatrixCheck){
      .device = device,
      .forms = {{type, shape.m, shape.k, KIR_COOPMAT_A, spans_group},
                {type, shape.k, shape.n, KIR_COOPMAT_B, spans_group},
                {type == DT_I8 ? DT_I32 : DT_F32, shape.m, shape.n, KIR_COOPMAT_ACCUMULATOR, spans_group}}};
}

static bool passes(MatrixCheck *check, Error *error) {
  if (try_call(try_check, check, error)) return true;
  if (error->code != ERROR_DEVICE || check->device->shared->sharing.is_lost) rethrow(error);
  return false;
}

static void check_kind(VulkanDevice *device, DType type, CoopmatShape shape, bool spans_group) {
  MatrixCheck check = check_of(device, type, shape, spans_group);
  Error error;
  if (shape.m && !passes(&check, &error)) vulkan_give_up_matrices(&device->base.target, check.forms[A], error.message);
}

static void check_fragments(VulkanDevice *device) {
  MatrixCheck check = check_of(device, DT_F16, (CoopmatShape){16, 16, 16}, false);
  check.has_fragments = true;
  Error error;
  if (!passes(&check, &error)) vulkan_give_up_fragments(&device->base.target, error.message);
}

void vulkan_check_matrices(VulkanDevice *device) {
  static const DType TYPES[] = {DT_F16, DT_BF16, DT_I8, DT_F8E4M3FN, DT_F8E5M2};
  const Target *target = &device->base.target;
  if (!device->choices.is_driver_known && !device->choices.is_tier_forced) {
    for (int i = 0; i < COUNT_OF(TYPES); i++) check_kind(device, TYPES[i], target_coopmat(target, TYPES[i]), false);
    check_kind(device, DT_F16, target->workgroup_coopmat[0], true);
  }
  if (target->has_fragments) check_fragments(device);
}
