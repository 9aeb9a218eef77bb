// Builds the operands and the plan of a product check, and compares the device's result with the host's.
#include "device/common/product_check.h"

#include "graph/build.h"
#include "kernels/kernels.h"

// Both operands have LINES lines. Their scales fill one vector, or two in NVFP4.
enum { LINES = 160, DEPTH = 512, MOST_RANKS = 256 };

typedef struct CheckRun {
  ProductCheck check;
  Device *device;
  Program *(*compile)(Device *device, Plan *plan);
  Queue *queue;
  Recording *recording;
  void *block;
} CheckRun;

// From -2 to 2, and 1 or 2, with periods that divide no side.
static int element_at(int operand, int line, int k) { return (line * DEPTH + k) % (operand ? 37 : 41) % 5 - 2; }
static int scale_at(const ProductCheck *check, int operand, int line, int k) {
  return check->scale ? 1 + (3 * line + k / scale_block_length(check->scale) + operand) % 7 % 2 : 1;
}

static int element_bytes(const ProductCheck *check) { return DEPTH * dtype_bits(check->element) / 8; }
static int scale_bytes(const ProductCheck *check) {
  return check->scale ? DEPTH / scale_block_length(check->scale) : 0;
}

static unsigned code_of(DType type, int value) {
  if (type == DT_F16) return f16_from_float((float)value);
  int code = 0;
  while (code_to_float(type, code) != (float)value) code++;
  return (unsigned)code;
}

static void write_operand(const ProductCheck *check, int operand, uint8_t *bytes) {
  int bits = dtype_bits(check->element);
  unsigned codes[5], scales[2] = {0};
  for (int i = 0; i < COUNT_OF(codes); i++) codes[i] = code_of(check->element, i - 2);
  for (int i = 0; check->scale && i < COUNT_OF(scales); i++) scales[i] = code_of(check->scale, i + 1);
  for (int line = 0; line < LINES; line++, bytes += element_bytes(check) + scale_bytes(check)) {
    for (int k = 0; k < DEPTH; k++) {
      unsigned code = codes[element_at(operand, line, k) + 2] << k * bits % 8;
      for (int i = 0; 8 * i < bits; i++) bytes[k * bits / 8 + i] |= (uint8_t)(code >> 8 * i);
      if (check->scale)
        bytes[element_bytes(check) + k / scale_block_length(check->scale)] =
            (uint8_t)scales[scale_at(check, operand, line, k) - 1];
    }
  }
}

static bool loads_by_tma(Plan *plan) { return kernels_generate(plan)->kernels.items[0]->maps.count > 0; }

static Plan *plan_product(Arena *arena, const Target *target, const ProductCheck *check) {
  Graph *graph = graph_create(arena);
  DType type = check->element == DT_F4E2M1 ? DT_F8E4M3FN : check->element;
  Shape shape = SHAPE(dim_const(LINES), dim_const((element_bytes(check) + scale_bytes(check)) / dtype_size(type)));
  Node *a = g_input(graph, type, shape), *b = g_move_axis(g_input(graph, type, shape), 0, 1);
  Node *product = check->scale
                      ? g_block_scaled_matmul(a, b, (BlockScaling){check->element, check->scale, scale_bytes(check)})
                      : g_cast(g_batched_matmul(a, b), DT_F32);
  LIST_PUSH(arena, &graph->outputs, product);
  Plan *plan = plan_create(graph, target, PRECISION_FP16, true, (KernelOptions){0});
  while (check->needs_tma && !loads_by_tma(plan)) CHECK(++plan->kernel_options.tile_rank < MOST_RANKS);
  return plan;
}

static void compare(Arena *arena, const ProductCheck *check, const float *results) {
  int16_t *values = NEW(arena, int16_t, 2 * LINES * DEPTH);
  for (int i = 0; i < 2 * LINES * DEPTH; i++) {
    int operand = i / (LINES * DEPTH), line = i / DEPTH % LINES;
    values[i] = (int16_t)(element_at(operand, line, i % DEPTH) * scale_at(check, operand, line, i % DEPTH));
  }
  for (int i = 0; i < LINES * LINES; i++) {
    const int16_t *a = &values[i / LINES * DEPTH], *b = &values[(LINES + i % LINES) * DEPTH];
    int sum = 0;
    for (int k = 0; k < DEPTH; k++) sum += a[k] * b[k];
    if (results[i] != (float)sum) fail(ERROR_DEVICE, "a check gives a wrong product of %s", dtype_name(check->element));
  }
}

static void release(void *context) {
  const CheckRun *run = context;
  if (run->recording) run->device->ops->recording_destroy(run->recording);
  if (run->queue) run->device->ops->queue_destroy(run->queue);
  if (run->block) run->device->ops->release(run->device, run->block);
}

static void run_check(Arena *arena, void *context) {
  enum { BUFFER_BYTES = 1 << 18, BUFFERS = 3 };
  CheckRun *run = context;
  const DeviceOps *ops = run->device->ops;
  Plan *plan = plan_product(arena, &run->device->target, &run->check);
  const Program *program = run->compile(run->device, plan);
  CHECK(plan->buffers.count == BUFFERS);
  arena_defer(arena, release, run);
  run->queue = ops->queue_create(run->device, NULL);
  run->block = ops->allocate(run->device, (size_t)BUFFERS * BUFFER_BYTES);
  uint8_t *bytes = NEW(arena, uint8_t, BUFFERS * BUFFER_BYTES);
  Memory buffers[BUFFERS];
  size_t result = 0;
  for (int i = 0; i < BUFFERS; i++) {
    const Buffer *buffer = plan->buffers.items[i];
    buffers[i] = (Memory){run->block, (size_t)i * BUFFER_BYTES};
    if (buffer->kind == BUFFER_INPUT)
      write_operand(&run->check, buffer->port, bytes + buffers[i].offset);
    else
      result = buffers[i].offset;
  }
  ops->upload(run->queue, (Memory){run->block, 0}, bytes, (size_t)BUFFERS * BUFFER_BYTES);
  run->recording = ops->record(run->queue, program, (Binding){.buffers = buffers});
  ops->replay(run->recording);
  float *results = NEW(arena, float, LINES *LINES);
  ops->download(run->queue, results, (Memory){run->block, result}, sizeof *results * LINES * LINES);
  ops->wait(run->queue);
  compare(arena, &run->check, results);
}

void product_check_run(Device *device, ProductCheck check, Program *(*compile)(Device *device, Plan *plan)) {
  with_scratch_arena(run_check, &(CheckRun){.check = check, .device = device, .compile = compile});
}
