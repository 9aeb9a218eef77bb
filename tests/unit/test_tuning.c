// The search for tile configurations, on a device whose times are made up.
#include "base/os/os.h"
#include "compiler/autotune.h"
#include "graph/build.h"
#include "kernels/kernels.h"
#include "target/nvidia.h"
#include "unit.h"

enum { STEPS = 4, RANKS = 4, TRIED_RANKS = 16 };

// Steps 0 and 2 are equal GEMMs, and step 3 is a map. Step 1 gains too little to be worth a change. Later ranks take
// as long as the last of these.
static const double MICROSECONDS[STEPS][RANKS] = {
    {900, 500, 700, 950}, {900, 895, 990, 990}, {900, 990, 600, 950}, {100, 100, 100, 100}};

// The rank of the step's tuned configuration.
static int tuned_rank(Plan *plan, int step) {
  if (!plan->tile_keys || !*plan->tile_keys[step]) return 0;
  TileRanking ranking = kernels_rank_tiles(plan, step);
  int rank = 0;
  while (rank < ranking.count && strcmp(ranking.key(plan->arena, ranking.search, rank), plan->tile_keys[step]) != 0)
    rank++;
  EXPECT(rank < ranking.count);
  return rank;
}

typedef struct Mock {
  Device device;
  bool misleads; // replays of any other configuration are slower, whatever its profile says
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

static void upload(Queue *queue, Memory to, const void *from, size_t bytes) {
  EXPECT(queue);
  memcpy((char *)to.block + to.offset, from, bytes);
}

static const Step *wait_for(Queue *queue) {
  EXPECT(queue);
  return NULL;
}

static Program *compile(Device *device, Plan *plan) {
  Program *program = NEW(plan->arena, Program, 1);
  program->mock = (Mock *)device;
  program->mock->compilations++;
  for (int i = 0; i < STEPS; i++) {
    program->ranks[i] = tuned_rank(plan, i);
    program->kernels[i] = (KernelInfo){.step = i, .name = arena_printf(plan->arena, "rank %d", program->ranks[i])};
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
  for (int i = 0; i < STEPS; i++) microseconds[i] = MICROSECONDS[i][MIN(((Program *)recording)->ranks[i], RANKS - 1)];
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
                              .upload = upload,
                              .wait = wait_for,
                              .compile = compile,
                              .kernels = kernels,
                              .record = record,
                              .replay = replay,
                              .profile = profile,
                              .recording_destroy = recording_destroy};

static Plan *make_plan(Arena *arena) {
  Graph *graph = graph_create(arena);
  for (int i = 0; i < STEPS; i++) {
    Dim side = dim_const(256), k = dim_const(i == 1 ? 256 : 512);
    Node *a = g_input(graph, DT_F16, SHAPE(side, k));
    Node *y = i < 3 ? g_matmul(a, g_input(graph, DT_F16, SHAPE(k, side))) : g_add(a, a);
    LIST_PUSH(arena, &graph->outputs, y);
  }
  Target target = nvidia_target_named("sm_86");
  Plan *plan = plan_create(graph, &target, PRECISION_FP16, true, (KernelOptions){0});
  EXPECT(plan->steps.count == STEPS && plan->steps.items[STEPS - 1]->kind == STEP_MAP);
  return plan;
}

static Plan *search(Arena *arena, Mock *mock, int milliseconds) {
  Plan *plan = make_plan(arena);
  mock->device.ops = &OPS;
  EXPECT(tuning_recall(&mock->device, plan, milliseconds) == (milliseconds > 0));
  PlanWeights weights = {.plan = plan, .places = NEW(arena, WeightPlace *, plan->buffers.count)};
  tuning_search(&mock->device, plan, &weights, milliseconds);
  EXPECT(mock->loans == 0);
  return plan;
}

static bool has_ranks(Plan *plan, const int *ranks) {
  for (int i = 0; i < STEPS; i++)
    if (tuned_rank(plan, i) != ranks[i]) return false;
  return true;
}

static void equal_gemms_take_their_joint_best(Arena *arena) {
  Mock mock = {0};
  EXPECT(has_ranks(search(arena, &mock, 60000), (int[]){2, 0, 2, 0}));
  EXPECT(mock.compilations == TRIED_RANKS + 1); // and then the mixture
}

static void the_default_stays_unless_the_whole_is_faster(Arena *arena) {
  EXPECT(has_ranks(search(arena, &(Mock){.misleads = true}, 60000), (int[STEPS]){0}));
}

static void without_time_one_other_rank_is_tried(Arena *arena) {
  EXPECT(has_ranks(search(arena, &(Mock){0}, 0), (int[]){1, 0, 1, 0}));
}

static const char *kernel_names(Plan *plan) {
  const KernelSet *set = kernels_generate(plan);
  Text names = {.arena = plan->arena};
  for (int i = 0; i < set->launches.count; i++)
    text_printf(&names, "%s ", set->kernels.items[set->launches.items[i].kernel]->name);
  return text_string(&names);
}

static void tuned_kernels_outlast_a_refit(Arena *arena) {
  Plan *tuned = search(arena, &(Mock){0}, 0), *untuned = make_plan(arena);
  const char *tuned_names = kernel_names(tuned), *untuned_names = kernel_names(untuned);
  EXPECT(strcmp(tuned_names, untuned_names) != 0);
  CostParameters costs = *target_costs(&tuned->target);
  costs.mma_sync.fill_ns = 1e6; // large tiles now win
  CardFamily refitted = {.costs = &costs};
  tuned->target.family = untuned->target.family = &refitted;
  EXPECT(strcmp(kernel_names(untuned), untuned_names) != 0);
  EXPECT(!strcmp(kernel_names(tuned), tuned_names));
}

static void an_unknown_configuration_gives_way_to_the_cost_model(Arena *arena) {
  Plan *plan = make_plan(arena);
  const char *names = kernel_names(plan), *const keys[STEPS] = {"retired 64x64", "", "", "mma"};
  plan->tile_keys = keys;
  EXPECT(!strcmp(kernel_names(plan), names));
}

UNIT_MAIN(TEST(equal_gemms_take_their_joint_best), TEST(the_default_stays_unless_the_whole_is_faster),
          TEST(without_time_one_other_rank_is_tried), TEST(tuned_kernels_outlast_a_refit),
          TEST(an_unknown_configuration_gives_way_to_the_cost_model))
