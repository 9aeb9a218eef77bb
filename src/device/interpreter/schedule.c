// Checks a launch against the target's limits, and runs its clusters and their warps in a seeded order.
#include <string.h>

#include "device/interpreter/machine.h"

enum { MAX_GRID_YZ = 65535 };

static void require(const KirKernel *kernel, bool condition, const char *problem, int64_t value) {
  if (!condition)
    fail(ERROR_DEVICE, "kernel %s cannot be launched: %s (%lld)", kernel->name, problem, (long long)value);
}

static int groups_together(const KirKernel *kernel) { return MAX(MAX(kernel->cluster_size, kernel->team_size), 1); }

// The verifier has checked the threads and the shared memory.
static void check_launch(const Dispatch *dispatch) {
  const KirKernel *kernel = dispatch->routine->kernel;
  const int64_t *grid = dispatch->grid;
  require(kernel, kernel->cluster_size <= MAX_CLUSTER_SIZE, "the cluster is too large", kernel->cluster_size);
  for (int axis = 0; axis < 3; axis++)
    require(kernel, grid[axis] >= 1 && grid[axis] <= (axis ? MAX_GRID_YZ : INT32_MAX), "the grid is out of range",
            grid[axis]);
  require(kernel, grid[0] % groups_together(kernel) == 0, "the grid is no multiple of the cluster", grid[0]);
  require(kernel, !kernel->team_size || grid[0] * grid[1] * grid[2] <= dispatch->routine->target->sm_count,
          "its teams have more groups than there are SMs", grid[0]);
  require(kernel, grid[0] * grid[1] * grid[2] <= INT32_MAX / round_up(kernel->threads, LANES),
          "too many groups to interpret", grid[0] * grid[1] * grid[2]);
  for (int i = 0; i < kernel->buffers.count; i++) {
    const Region *region = dispatch->buffers[i];
    require(kernel, !region->bytes || (uintptr_t)region->data % 16 == 0, "a buffer is not aligned to 16 bytes", i);
    require(kernel, !kernel->buffers.items[i].is_constant || region->is_read_only,
            "a buffer that kernels write is marked as constant", i);
  }
  for (int i = 0; i < kernel->maps.count; i++) tensor_check_map(kernel, i, &dispatch->views[i]);
}

static void create_warp(Machine *machine, Group *group, int index) {
  const Routine *routine = machine->routine;
  int threads = MIN(routine->kernel->threads - index * routine->width, routine->width),
      variables = routine->kernel->variables.count;
  group->warps[index] = (Warp){
      .machine = machine,
      .routine = routine,
      .group = group,
      .index = index,
      .id = group->rank * machine->group_warps + index,
      .lanes = UINT32_MAX >> (LANES - threads),
      .registers = NEW(machine->arena, Register, routine->register_count),
      .variables = NEW(machine->arena, Register, variables),
      .variable_states = NEW(machine->arena, VariableState, variables),
      .frames = NEW(machine->arena, Frame, routine->depth),
      .clock = NEW(machine->arena, uint32_t, machine->clock_size),
  };
  coopmat_create(&group->warps[index]);
}

static void create_group(Machine *machine, int rank) {
  Arena *arena = machine->arena;
  Group *group = &machine->groups[rank];
  group->rank = rank;
  group->warps = &machine->warps[rank * machine->group_warps];
  group->shared = NEW(arena, uint8_t, machine->routine->kernel->shared_bytes);
  group->cells = NEW(arena, SharedCell, machine->cell_count);
  group->reads = NEW(arena, Stamp, machine->cell_count * machine->group_warps);
  group->at_exit = NEW(arena, uint32_t, machine->clock_size);
  group->remote_epochs = NEW(arena, uint32_t, machine->warp_count);
  for (int index = 0; index < machine->group_warps; index++) create_warp(machine, group, index);
}

static void create_cluster(Machine *machine, int64_t group_count) {
  const Routine *routine = machine->routine;
  machine->cluster_size = groups_together(routine->kernel);
  machine->group_warps = (int)ceil_div(routine->kernel->threads, routine->width);
  machine->warp_count = machine->cluster_size * machine->group_warps;
  machine->clock_size = PLANE_COUNT * machine->warp_count;
  if (routine->uses[KIR_MBARRIER_INIT]) machine->clock_size += MAX_MBARRIERS * machine->cluster_size;
  machine->cell_count = (int)ceil_div(routine->kernel->shared_bytes, 1 << routine->cell_shift);
  machine->groups = NEW(machine->arena, Group, machine->cluster_size);
  machine->warps = NEW(machine->arena, Warp, machine->warp_count);
  machine->common_clock = NEW(machine->arena, uint32_t, machine->clock_size);
  if (routine->uses[KIR_ATOMIC]) machine->published = NEW(machine->arena, uint32_t, group_count * machine->group_warps);
  for (int rank = 0; rank < machine->cluster_size; rank++) create_group(machine, rank);
}

static void start_warp(Warp *warp) {
  const KirKernel *kernel = warp->routine->kernel;
  const Target *target = warp->routine->target;
  int budget = target->sm_registers / (warp->machine->group_warps * LANES * MAX(kernel->groups_per_sm, 1));
  warp->now = (WarpState){
      .active = warp->lanes, .epoch = 1, .register_budget = MIN(budget, target->max_thread_registers) / 8 * 8};
  warp->copies.count = 0;
  memset(warp->variables, POISON_BYTE, (size_t)kernel->variables.count * sizeof(Register));
  memset(warp->variable_states, 0, (size_t)kernel->variables.count * sizeof(VariableState));
  memset(warp->clock, 0, (size_t)warp->machine->clock_size * sizeof(uint32_t));
}

static void start_group(Machine *machine, Group *group, int64_t number) {
  const int64_t *grid = machine->dispatch->grid;
  group->number = number;
  group->position[0] = number % grid[0];
  group->position[1] = number / grid[0] % grid[1];
  group->position[2] = number / grid[0] / grid[1];
  group->running_warps = machine->group_warps;
  group->spare_registers = group->mbarrier_count = 0;
  memset(group->shared, POISON_BYTE, (size_t)machine->routine->kernel->shared_bytes);
  memset(group->cells, 0, (size_t)machine->cell_count * sizeof(SharedCell));
  memset(group->at_exit, 0, (size_t)machine->clock_size * sizeof(uint32_t));
  memset(group->remote_epochs, 0, (size_t)machine->warp_count * sizeof(uint32_t));
  int barriers = machine->routine->uses[KIR_NAMED_BARRIER] ? NAMED_BARRIERS : 1;
  for (int i = 0; i < barriers; i++) barrier_reset(machine, &group->barriers[i], 0);
  for (int i = 0; i < machine->group_warps; i++) start_warp(&group->warps[i]);
}

// Visits each of `count` places once: from a random one, by a random step that shares no factor with the count.
typedef struct Tour {
  int64_t count, place, step;
} Tour;

static int64_t random_below(Machine *machine, int64_t limit) {
  machine->random = machine->random * 6364136223846793005U + 1442695040888963407U;
  return (int64_t)(machine->random >> 33) % limit;
}

static bool are_coprime(int64_t a, int64_t b) {
  while (b) {
    int64_t rest = a % b;
    a = b;
    b = rest;
  }
  return a == 1;
}

static Tour plan_tour(Machine *machine, int64_t count) {
  Tour tour = {.count = count, .place = random_below(machine, count)};
  tour.step = random_below(machine, count);
  while (!are_coprime(tour.step, count)) tour.step++;
  return tour;
}

static int64_t next_place(Tour *tour) { return tour->place = (tour->place + tour->step) % tour->count; }

// Gives each warp a turn. Returns whether any of them moved.
static bool run_round(Machine *machine, bool with_laggards) {
  int end = machine->routine->kernel->code.count;
  bool has_moved = false;
  Tour tour = plan_tour(machine, machine->warp_count);
  for (int i = 0; i < machine->warp_count; i++) {
    Warp *warp = &machine->warps[next_place(&tour)];
    if (warp->now.pc == end || (warp->now.lags && !with_laggards)) continue;
    has_moved |= warp_run(warp);
    if (warp->now.pc == end) warp_exit(warp);
  }
  return has_moved;
}

// Some warps run only when no other can, so the others get as far ahead as the barriers allow.
static void run_cluster(Machine *machine, int64_t cluster) {
  for (int rank = 0; rank < machine->cluster_size; rank++)
    start_group(machine, &machine->groups[rank], cluster * machine->cluster_size + rank);
  barrier_reset(machine, &machine->cluster_barrier, machine->warp_count);
  for (int id = 0; id < machine->warp_count; id++) machine->warps[id].now.lags = random_below(machine, 3) == 0;
  while (run_round(machine, false) || run_round(machine, true)) continue;
  for (int id = 0; id < machine->warp_count; id++)
    if (machine->warps[id].now.pc < machine->routine->kernel->code.count) report_deadlock(machine);
}

static void run_grid(Arena *arena, void *context) {
  Machine *machine = context;
  const int64_t *grid = machine->dispatch->grid;
  int64_t group_count = grid[0] * grid[1] * grid[2];
  machine->arena = arena;
  create_cluster(machine, group_count);
  Tour tour = plan_tour(machine, group_count / machine->cluster_size);
  for (int64_t i = 0; i < tour.count; i++) run_cluster(machine, next_place(&tour));
}

void interpret(const Dispatch *dispatch) {
  check_launch(dispatch);
  const Routine *routine = dispatch->routine;
  Machine machine = {.dispatch = dispatch, .routine = routine};
  machine.random = hash_bytes(dispatch->seed, &dispatch->number, sizeof dispatch->number);
  with_scratch_arena(run_grid, &machine);
  if (routine->target->has_dependent_launch && !machine.has_waited_for_launch)
    fail(ERROR_DEVICE, "kernel %s never waits for earlier kernels, so the next one may overtake them",
         routine->kernel->name);
}
