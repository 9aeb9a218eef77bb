// Aliases, accesses and dependency edges in plans.
#include "graph/build.h"
#include "plan/planner.h"
#include "unit.h"

static Step *add_step(Plan *plan, Buffer *buffer, AccessMode mode) {
  Step *step = NEW(plan->arena, Step, 1);
  Expr load = {.kind = EXPR_LOAD, .buffer = buffer};
  if (mode == ACCESS_READ)
    LIST_PUSH(plan->arena, &step->body.exprs, arena_copy(plan->arena, &load, sizeof load));
  else
    LIST_PUSH(plan->arena, &step->body.stores, (Store){.buffer = buffer, .overwrites = mode == ACCESS_OVERWRITE});
  LIST_PUSH(plan->arena, &plan->steps, step);
  return step;
}

static Buffer *add_buffer(Plan *plan, const Buffer *alias) {
  Buffer *buffer = arena_copy(plan->arena, &(Buffer){.id = plan->buffers.count, .alias = alias}, sizeof(Buffer));
  LIST_PUSH(plan->arena, &plan->buffers, buffer);
  return buffer;
}

// One bit for each step that this one waits for.
static unsigned edges(const Step *step) {
  unsigned bits = 0;
  for (int i = 0; i < step->dependencies.count; i++) bits |= 1U << step->dependencies.items[i];
  return bits;
}

static void hazards_become_edges(Arena *arena) {
  static const struct {
    AccessMode mode;
    unsigned edges;
  } STEPS[] = {{ACCESS_FILL, 0},        {ACCESS_READ, 0x1},  {ACCESS_FILL, 0},         {ACCESS_READ, 0x5},
               {ACCESS_OVERWRITE, 0xF}, {ACCESS_READ, 0x10}, {ACCESS_OVERWRITE, 0x30}, {ACCESS_FILL, 0x40}};
  Plan plan = {.arena = arena};
  Buffer *buffer = add_buffer(&plan, NULL);
  for (int i = 0; i < COUNT_OF(STEPS); i++) add_step(&plan, buffer, STEPS[i].mode);
  plan_find_dependencies(&plan, arena);
  for (int i = 0; i < COUNT_OF(STEPS); i++) EXPECT(edges(plan.steps.items[i]) == STEPS[i].edges);
}

static void an_alias_is_overwritten_after_its_input_is_read(Arena *arena) {
  Plan plan = {.arena = arena};
  Buffer *input = add_buffer(&plan, NULL), *output = add_buffer(&plan, input);
  add_step(&plan, output, ACCESS_FILL);
  const Step *read = add_step(&plan, input, ACCESS_READ), *overwrite = add_step(&plan, output, ACCESS_OVERWRITE);
  plan_find_dependencies(&plan, arena);
  EXPECT(edges(read) == 0 && edges(overwrite) == 0x3);
}

static void edges_grow_linearly_with_a_recurrence(Arena *arena) {
  Plan plan = {.arena = arena};
  Buffer *states = add_buffer(&plan, NULL);
  for (int i = 0; i < 2000; i++) add_step(&plan, states, i % 2 ? ACCESS_READ : ACCESS_FILL);
  plan_find_dependencies(&plan, arena);
  for (int i = 1; i < plan.steps.count; i += 2) {
    const Step *read = plan.steps.items[i];
    EXPECT(read->dependencies.count <= 64 && read->dependencies.items[read->dependencies.count - 1] == i - 1);
  }
}

static void appending_writes_only_the_new_part(Arena *arena) {
  Graph *graph = graph_create(arena);
  Node *parts[] = {g_input(graph, DT_F32, SHAPE(dim_const(2), dim_const(3))),
                   g_input(graph, DT_F32, SHAPE(dim_const(2), dim_const(1)))};
  LIST_PUSH(arena, &graph->outputs, g_concat(parts, 2, 1));
  LIST_PUSH(arena, &graph->appendable, (AppendableInput){.port = 0, .layout = {.axis = 1, .capacity = 8}, .output = 0});
  const Plan *plan = plan_create(graph, &(Target){.is_cpu = true}, PRECISION_FP32, true, (KernelOptions){0});
  Buffer *const *buffers = plan->buffers.items;
  EXPECT(plan->steps.count == 1 && buffers[2]->alias == buffers[0] && dim_is(buffers[2]->count, 16));
  const Step *step = plan->steps.items[0];
  EXPECT(step->accesses.count == 2 && step->accesses.items[0].buffer == buffers[1]);
  EXPECT(step->accesses.items[1].buffer == buffers[2] && step->accesses.items[1].mode == ACCESS_FILL);
}

enum { LANE_STEPS = 60 };

// Each step fills a buffer of its own from one or two of the `reach` results before it.
static Plan *plan_with_lanes(Arena *arena, unsigned seed, unsigned reach) {
  Plan *plan = arena_copy(arena, &(Plan){.arena = arena, .target.family = &FAMILY_HOPPER}, sizeof(Plan));
  for (int i = 0; i < LANE_STEPS; i++) {
    Buffer *result = add_buffer(plan, NULL);
    seed = seed * 1664525 + 1013904223;
    *result = (Buffer){i, BUFFER_TEMPORARY, DT_F32, dim_const(seed >> 28 ? 100 : 1 << 23), .first_step = -1};
    Step *step = add_step(plan, result, ACCESS_FILL);
    step->body.axes[step->body.axis_count++].extent = result->count;
    for (int j = 0; i && j < 1 + (seed >> 26 & 3 ? 0 : 1); j++) {
      int source = MAX(i - 1 - (int)((seed >> (8 + 8 * j)) % reach), 0);
      Expr load = {.kind = EXPR_LOAD, .buffer = plan->buffers.items[source]};
      LIST_PUSH(arena, &step->body.exprs, arena_copy(arena, &load, sizeof load));
    }
  }
  plan_find_dependencies(plan, arena);
  plan_find_lifetimes(plan);
  plan_deal_to_lanes(plan, arena);
  return plan;
}

static bool may_share_memory(const Step *earlier, const Step *later) {
  for (int i = 0; i < earlier->accesses.count; i++)
    for (int j = 0; j < later->accesses.count; j++)
      if (earlier->accesses.items[i].buffer->last_step < later->accesses.items[j].buffer->first_step) return true;
  return earlier->lane == later->lane; // their scratch memory
}

static void lanes_overlap_only_steps_that_share_nothing(Arena *arena) {
  EXPECT(!plan_with_lanes(arena, 0, 1)->side_lanes);
  for (unsigned seed = 0; seed < 100; seed++) {
    const Plan *plan = plan_with_lanes(arena, seed, 2 + seed % 9);
    EXPECT(plan->side_lanes > 0);
    uint64_t follows[LANE_STEPS] = {0};
    for (int i = 0; i < LANE_STEPS; i++) {
      const Step *step = plan->steps.items[i];
      for (int lane = 0; lane < MAX_LANES; lane++)
        if (step->waits[lane] >= 0) follows[i] |= follows[step->waits[lane]] | 1ULL << step->waits[lane];
      for (int j = 0; j < step->dependencies.count; j++) EXPECT(follows[i] >> step->dependencies.items[j] & 1);
      for (int j = 0; j < i; j++) EXPECT(follows[i] >> j & 1 || !may_share_memory(plan->steps.items[j], step));
    }
  }
}

UNIT_MAIN(TEST(lanes_overlap_only_steps_that_share_nothing), TEST(hazards_become_edges),
          TEST(an_alias_is_overwritten_after_its_input_is_read), TEST(edges_grow_linearly_with_a_recurrence),
          TEST(appending_writes_only_the_new_part))
