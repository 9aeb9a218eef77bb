// The checks that span the launches of a run. This file stands in for the kernel generators.
#include "device/device.h"
#include "device/interpreter/provider.h"
#include "kernels/kernels.h"
#include "kir/builder.h"
#include "unit.h"

enum { INPUT, TEMPORARY, OUTPUT, COUNT = 8 };

// A step that copies words from one buffer to another.
typedef struct Copy {
  Step step;
  int from, to, words;
} Copy;

KernelSet *kernels_generate(Plan *plan) {
  Arena *arena = plan->arena;
  KernelSet *set = NEW(arena, KernelSet, 1);
  set->scratch_bytes = set->counter_bytes = dim_const(4 * COUNT);
  for (int i = 0; i < plan->steps.count; i++) {
    const Copy *copy = (const Copy *)plan->steps.items[i];
    KirBuilder *k = kir_begin(arena, &plan->target, "copy", copy->words);
    LIST_PUSH(arena, &kir_kernel(k)->buffers, (KirBuffer){.is_written = false});
    LIST_PUSH(arena, &kir_kernel(k)->buffers, (KirBuffer){.is_written = true});
    Val word = k_load(k, (KirAddress){0, k_thread(k), 4, 0}, 4, 0);
    k_store(k, (KirAddress){1, k_thread(k), 4, 0}, 4, &word, 0);
    LIST_PUSH(arena, &set->kernels, kir_finish(k));
    Launch launch = {.step = i, .kernel = i, .grid = {dim_const(1), dim_const(1), dim_const(1)}};
    LIST_PUSH(arena, &launch.buffers, copy->from);
    LIST_PUSH(arena, &launch.buffers, copy->to);
    LIST_PUSH(arena, &set->launches, launch);
  }
  return set;
}

typedef struct Trial {
  Copy copies[2];
  int32_t output[COUNT];
  const Step *bad_step;
  Device *device;
  Queue *queue;
  Recording *recording;
} Trial;

static void tear_down(void *context) {
  const Trial *trial = context;
  const DeviceOps *ops = trial->device->ops;
  ops->recording_destroy(trial->recording);
  ops->queue_destroy(trial->queue);
  ops->close(trial->device);
}

static void run_in_arena(Arena *arena, void *context) {
  static const BufferKind KINDS[] = {BUFFER_INPUT, BUFFER_TEMPORARY, BUFFER_OUTPUT};
  Trial *trial = context;
  Device *device = trial->device = interpreter_open((DeviceRequest){0});
  arena_defer(arena, tear_down, trial);
  const DeviceOps *ops = device->ops;
  Plan *plan = NEW(arena, Plan, 1);
  *plan = (Plan){.arena = arena, .dims = dim_pool_create(arena), .target = device->target};
  Memory memory[3];
  for (int i = 0; i < 3; i++) {
    Buffer buffer = {.id = i, .kind = KINDS[i], .type = DT_I32, .count = dim_const(COUNT), .last_step = 1};
    LIST_PUSH(arena, &plan->buffers, arena_copy(arena, &buffer, sizeof buffer));
    memory[i] = (Memory){NEW(arena, int32_t, COUNT), 0};
  }
  for (int i = 0; i < 2; i++) LIST_PUSH(arena, &plan->steps, &trial->copies[i].step);
  const Program *program = ops->compile(device, plan);
  Queue *queue = trial->queue = ops->queue_create(device, NULL);
  trial->recording = ops->record(queue, program, (Binding){.buffers = memory});
  ops->upload(queue, memory[INPUT], (const int32_t[COUNT]){2, 3, 5, 7, 11, 13, 17, 19}, 4 * COUNT);
  ops->replay(trial->recording);
  ops->download(queue, trial->output, memory[OUTPUT], sizeof trial->output);
  trial->bad_step = ops->wait(queue);
}

static void run(void *trial) { with_scratch_arena(run_in_arena, trial); }

static Copy copy(int from, int to, int words) { return (Copy){.from = from, .to = to, .words = words}; }

static bool is_reported(Copy first, Copy second, const char *words) {
  return fails_with(run, &(Trial){.copies = {first, second}}, words);
}

static void data_flows_through_a_temporary(Arena *arena) {
  (void)arena;
  Trial trial = {.copies = {copy(INPUT, TEMPORARY, COUNT - 1), copy(TEMPORARY, OUTPUT, COUNT)}};
  run(&trial);
  EXPECT(trial.output[0] == 2 && trial.output[COUNT - 2] == 17 && !trial.bad_step);
  EXPECT(trial.output[COUNT - 1] == -1); // poison
}

static void the_status_word_names_a_step(Arena *arena) {
  (void)arena;
  Trial trial = {.copies = {copy(INPUT, OUTPUT, COUNT), copy(INPUT, LAUNCH_STATUS, 1)}};
  run(&trial);
  EXPECT(trial.bad_step == &trial.copies[1].step);
}

static void misused_buffers_are_reported(Arena *arena) {
  (void)arena;
  Copy whole = copy(INPUT, OUTPUT, COUNT);
  EXPECT(is_reported(copy(INPUT, TEMPORARY, COUNT), copy(TEMPORARY, OUTPUT, 5), "no kernel has written element 5"));
  EXPECT(is_reported(whole, copy(TEMPORARY, OUTPUT, COUNT), "(temporary, int32), which no launch has written"));
  EXPECT(is_reported(copy(INPUT, LAUNCH_SCRATCH, COUNT), copy(LAUNCH_SCRATCH, OUTPUT, COUNT), "the scratch, which no"));
  EXPECT(is_reported(whole, copy(INPUT, LAUNCH_COUNTERS, 1), "does not leave counter 0 zero"));
  EXPECT(is_reported(whole, copy(OUTPUT, INPUT, COUNT), "read-only"));
  EXPECT(is_reported(whole, copy(INPUT, TEMPORARY, COUNT + 1), "out of range"));
}

UNIT_MAIN(TEST(data_flows_through_a_temporary), TEST(the_status_word_names_a_step), TEST(misused_buffers_are_reported))
