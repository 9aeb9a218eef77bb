// Builds small graphs with data, and evaluates their nodes on a CPU device.
#ifndef TERCEL_TESTS_CPU_RIG_H
#define TERCEL_TESTS_CPU_RIG_H

#include <math.h>
#include <stdlib.h>

#include "../unit.h"
#include "device/cpu/device.h"
#include "graph_constant.h"

#define SIZES(...) shape_of_ints(COUNT_OF(((const int64_t[]){__VA_ARGS__})), (const int64_t[]){__VA_ARGS__})

typedef struct Rig {
  Arena *arena;
  const Simd *simd;
  Device *device;
  Graph *graph;
  LIST(void *) inputs;
  uint64_t seed;
  bool met_bad_index;
} Rig;

static inline void rig_close_device(void *device) { ((Device *)device)->ops->close(device); }

static inline Device *rig_open_device(const Rig *rig, int threads) {
  Device *device = cpu_open_with(rig->simd, threads);
  arena_defer(rig->arena, rig_close_device, device);
  return device;
}

static inline void on_instruction_set(Arena *arena, const Simd *simd, void (*body)(Rig *rig)) {
  Rig rig = {.arena = arena, .simd = simd, .graph = graph_create(arena), .seed = 1};
  rig.device = rig_open_device(&rig, 3);
  body(&rig);
}

static inline void on_every_instruction_set(Arena *arena, void (*body)(Rig *rig)) {
  const Simd *sets[] = {simd_avx512(), simd_avx2(), simd_portable()};
  for (int i = 0; i < COUNT_OF(sets); i++)
    if (sets[i]) on_instruction_set(arena, sets[i], body);
}

// Those too that differ from another only in their microkernels.
static inline void on_every_extension(Arena *arena, void (*body)(Rig *rig)) {
  for (int i = 0; cpu_instruction_set(i); i++) on_instruction_set(arena, cpu_instruction_set(i), body);
}

static inline uint32_t rig_random(Rig *rig) {
  rig->seed = rig->seed * 6364136223846793005U + 1442695040888963407U;
  return (uint32_t)(rig->seed >> 32);
}

static inline int64_t element_count(Shape shape) { return shape_count(&shape).constant; }

// Unaligned, and ending where its heap block does, so that a sanitizer sees any overrun.
static inline void *rig_memory(Rig *rig, DType type, int64_t count) {
  size_t bytes = (size_t)(count * dtype_size(type));
  char *block = malloc(bytes + 1);
  EXPECT(block);
  arena_defer(rig->arena, free, block);
  return memset(block + 1, 0xff, bytes);
}

static inline Node *rig_input(Rig *rig, DType type, Shape shape, void *data) {
  LIST_PUSH(rig->arena, &rig->inputs, data);
  return g_input(rig->graph, type, shape);
}

static inline const void *rig_data(const Rig *rig, const Node *input) { return rig->inputs.items[input->input_index]; }

// Whole numbers from -4 to 4 times `unit`: sums of their products are exact in any order.
static inline Node *rig_tensor(Rig *rig, DType type, Shape shape, double unit, bool is_constant) {
  int64_t count = element_count(shape);
  void *data = rig_memory(rig, type, count);
  for (int64_t i = 0; i < count; i++) {
    int64_t number = (int64_t)(rig_random(rig) % 9) - 4;
    scalar_store(type, data, i,
                 dtype_is_float(type) ? (Scalar){.real = (double)number * unit} : (Scalar){.integer = number});
  }
  return is_constant ? constant_at(rig->graph, type, shape, data) : rig_input(rig, type, shape, data);
}

static inline Node *rig_floats(Rig *rig, Shape shape) { return rig_tensor(rig, DT_F32, shape, 1, false); }

// Returns the plan's one output.
static inline void *rig_run_plan(Rig *rig, Plan *plan) {
  const DeviceOps *ops = rig->device->ops;
  Memory *buffers = NEW(rig->arena, Memory, plan->buffers.count);
  void *output = NULL;
  for (int i = 0; i < plan->buffers.count; i++) {
    const Buffer *buffer = plan->buffers.items[i];
    if (buffer->kind == BUFFER_INPUT)
      buffers[i].block = rig->inputs.items[buffer->port];
    else if (buffer->kind != BUFFER_WEIGHT)
      buffers[i].block = rig_memory(rig, buffer->type, buffer->count.constant);
    else if (buffer->recipe->prim == PRIM_CONSTANT)
      buffers[i].block = (void *)buffer->recipe->data;
    else
      buffers[i].block = rig_run_plan(rig, plan_create_recipe(buffer->recipe, &rig->device->target));
    if (buffer->kind == BUFFER_OUTPUT) output = buffers[i].block;
  }
  Program *program = ops->compile(rig->device, plan);
  Queue *queue = ops->queue_create(rig->device, NULL);
  Recording *recording = ops->record(queue, program, (Binding){.buffers = buffers});
  ops->replay(recording);
  rig->met_bad_index = ops->wait(queue) != NULL;
  ops->recording_destroy(recording);
  ops->queue_destroy(queue);
  return output;
}

static inline const void *rig_evaluate(Rig *rig, Node *node) {
  rig->graph->outputs.count = 0;
  LIST_PUSH(rig->arena, &rig->graph->outputs, node);
  return rig_run_plan(rig, plan_create(rig->graph, &rig->device->target, PRECISION_FP32, true, (KernelOptions){0}));
}

static inline double float_at(const void *elements, int64_t index) { return scalar_load(DT_F32, elements, index).real; }

static inline void expect_near(const Rig *rig, double found, double wanted, double tolerance, int64_t index) {
  if (found == wanted || (isnan(found) && isnan(wanted)) || fabs(found - wanted) <= tolerance) return;
  fail(ERROR_INTERNAL, "%s: element %lld is %.9g, not %.9g", rig->simd->name, (long long)index, found, wanted);
}

#endif
