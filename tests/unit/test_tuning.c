// The search for tilings, on a device whose times are made up.
#include "base/os/os.h"
#include "compiler/autotune.h"
#include "unit.h"

enum { STEPS = 4, RANKS = 4 };

// Steps 0 and 2 are equal products, and step 3 is a map. Step 1 gains too little to be worth a change.
static const double MICROSECONDS[STEPS][RANKS] = {
    {900, 500, 700, 950}, {900, 895, 990, 990}, {900, 990, 600, 950}, {100, 100, 100, 100}};

typedef struct Mock {
  Device device;
  bool misleads; // replays of any other tiling are slower, whatever its profile says
  int compilations, loans;
} Mock;

struct Program {
  Mock *mock;
  KernelInfo kernels[STEPS];
  int ranks[STEPS];
};

static void *allocate(Device *device, size_t bytes) {
  ((Mock *)device)->loans++;
  return heap_allocate(bytes);
}

static void release(Device *device, void *block) {
  ((Mock *)device)->loans--;
  heap_free(block);
}

static Queue *queue_create(Device *device, void *stream) {
  EXPECT(!stream);
  ((Mock *)device)->loans++;
  return (Queue *)device;
}

static void queue_destroy(Queue *queue) { ((Mock *)queue)->loans--; }

static const Step *wait_for(Queue *queue) {
  EXPECT(queue);
  return NULL;
}

static Program *compile(Device *device, Plan *plan) {
  Program *program = NEW(plan->arena, Program, 1);
  program->mock = (Mock *)device;
  program->mock->compilations++;
  for (int i = 0; i < STEPS; i++) {
    program->ranks[i] = plan->tiling_ranks ? plan->tiling_ranks[i] % RANKS : 0;
    program->kernels[i] = (KernelInfo){.step = i, .name = arena_printf(plan->arena, "tiling %d", program->ranks[i])};
  }
  return program;
}

static int kernels(const Program *program, const KernelInfo **infos) {
  *infos = program->kernels;
  return STEPS;
}

static Recording *record(Queue *queue, const Program *program, Binding binding) {
  EXPECT(binding.buffers);
  ((Mock *)queue)->loans++;
  return (Recording *)program;
}

static void recording_destroy(Recording *recording) { ((Program *)recording)->mock->loans--; }

static void profile(Recording *recording, double *microseconds) {
  for (int i = 0; i < STEPS; i++) microseconds[i] = MICROSECONDS[i][((Program *)recording)->ranks[i]];
}

static void replay(Recording *recording) {
  const Program *program = (Program *)recording;
  int64_t end = os_now_ns() + ((program->ranks[0] > 0) == program->mock->misleads ? 5000000 : 0);
  while (os_now_ns() < end) continue;
}

static const DeviceOps OPS = {.allocate = allocate,
                              .release = release,
                              .queue_create = queue_create,
                              .queue_destroy = queue_destroy,
                              .wait = wait_for,
                              .compile = compile,
                              .kernels = kernels,
                              .record = record,
                              .replay = replay,
                              .profile = profile,
                              .recording_destroy = recording_destroy};

static Plan *make_plan(Arena *arena) {
  Plan *plan = NEW(arena, Plan, 1);
  *plan = (Plan){.arena = arena, .dims = dim_pool_create(arena)};
  for (int i = 0; i < STEPS; i++) {
    Step *step = NEW(arena, Step, 1);
    *step = (Step){.kind = i < 3 ? STEP_CONV : STEP_MAP, .body.axis_count = 3};
    step->gemm.k = dim_const(i == 1 ? 32 : 64);
    step->gemm.image.buffer = step->gemm.b.buffer = NEW(arena, Buffer, 1);
    LIST_PUSH(arena, &plan->steps, step);
  }
  return plan;
}

static const uint8_t *search(Arena *arena, Mock *mock, int milliseconds) {
  Plan *plan = make_plan(arena);
  mock->device.ops = &OPS;
  EXPECT(tuning_recall(&mock->device, plan, milliseconds));
  tuning_search(&mock->device, plan, NEW(arena, Memory, 1), milliseconds);
  EXPECT(mock->loans == 0);
  return plan->tiling_ranks;
}

static void equal_products_take_their_joint_best(Arena *arena) {
  Mock mock = {0};
  EXPECT(!memcmp(search(arena, &mock, 60000), (uint8_t[]){2, 0, 2, 0}, STEPS));
  EXPECT(mock.compilations == RANKS + 2); // the rank that repeats the default ends the sweep; then the mixture
}

static void the_default_stays_unless_the_whole_is_faster(Arena *arena) {
  EXPECT(!memcmp(search(arena, &(Mock){.misleads = true}, 60000), (uint8_t[STEPS]){0}, STEPS));
}

static void without_time_one_other_rank_is_tried(Arena *arena) {
  Mock mock = {.device.ops = &OPS};
  Plan *plan = make_plan(arena);
  tuning_search(&mock.device, plan, NEW(arena, Memory, 1), 0);
  EXPECT(!memcmp(plan->tiling_ranks, (uint8_t[]){1, 0, 1, 0}, STEPS));
}

UNIT_MAIN(TEST(equal_products_take_their_joint_best), TEST(the_default_stays_unless_the_whole_is_faster),
          TEST(without_time_one_other_rank_is_tried))
