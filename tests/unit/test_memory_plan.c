// The placing of temporaries: those alive together never overlap, and memory is reused.
#include "plan/memory_plan.h"
#include "unit.h"

static void add_temporary(Plan *plan, Dim count, int first_step, int last_step) {
  Buffer *buffer = NEW(plan->arena, Buffer, 1);
  *buffer = (Buffer){.id = plan->buffers.count, .kind = BUFFER_TEMPORARY, .type = DT_F32, .count = count};
  buffer->first_step = first_step;
  buffer->last_step = last_step;
  LIST_PUSH(plan->arena, &plan->buffers, buffer);
}

static Memory *offsets_for(MemoryPlan *memory_plan, const Plan *plan, int64_t size) {
  Memory *buffers = NEW(plan->arena, Memory, plan->buffers.count);
  memory_plan_fit(memory_plan, &size);
  memory_plan_bind(memory_plan, NULL, buffers);
  for (int i = 0; i < plan->buffers.count; i++) {
    const Buffer *a = plan->buffers.items[i];
    size_t start = buffers[i].offset, end = start + buffer_bytes(a, &size);
    EXPECT(start % 256 == 0 && end <= memory_plan->bytes);
    for (int k = 0; k < i; k++) {
      const Buffer *b = plan->buffers.items[k];
      bool live_together = a->first_step <= b->last_step && b->first_step <= a->last_step;
      EXPECT(!live_together || end <= buffers[k].offset || buffers[k].offset + buffer_bytes(b, &size) <= start);
    }
  }
  return buffers;
}

static void random_lifetimes_never_overlap(Arena *arena) {
  Dim size = dim_size(dim_pool_create(arena), "n", 1, 1, 1000);
  uint32_t seed = 1;
  for (int trial = 0; trial < 50; trial++) {
    Plan plan = {.arena = arena};
    for (int i = 0; i < 100; i++) {
      seed = seed * 1664525 + 1013904223;
      int first = (int)(seed >> 8) % 60, length = (int)(seed >> 16) % 9, count = 1 + (int)(seed >> 22);
      add_temporary(&plan, i % 3 ? dim_times(size, count) : dim_const(count), first, first + length);
    }
    MemoryPlan *memory_plan = memory_plan_create(arena, &plan);
    offsets_for(memory_plan, &plan, 3);
    const Memory *large = offsets_for(memory_plan, &plan, 40), *small = offsets_for(memory_plan, &plan, 7);
    EXPECT(!memcmp(large, small, (size_t)plan.buffers.count * sizeof *large));
  }
}

static void a_chain_needs_two_places(Arena *arena) {
  Plan plan = {.arena = arena};
  for (int step = 0; step < 50; step++) add_temporary(&plan, dim_const(256), step, step + 1);
  MemoryPlan *memory_plan = memory_plan_create(arena, &plan);
  offsets_for(memory_plan, &plan, 0);
  EXPECT(memory_plan->bytes == 2 * 256 * sizeof(float));
}

UNIT_MAIN(TEST(random_lifetimes_never_overlap), TEST(a_chain_needs_two_places))
