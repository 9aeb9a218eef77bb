// Linear-scan allocation: one sweep over the temporaries in order of first step, with a best-fit free list that stays
// about as short as the set of live ones.
#include "plan/memory_plan.h"

#include <stdlib.h>
#include <string.h>

enum { ALIGNMENT = 256 };
#define MOST_BYTES (SIZE_MAX / 4)

typedef struct ByteRange {
  size_t offset, bytes;
} ByteRange;

typedef struct Placement {
  const Buffer *buffer;
  ByteRange range;
} Placement;

typedef struct BestFitAllocator {
  ByteRange *gaps; // in order of offset; none touch
  int gap_count;
  size_t top;
} BestFitAllocator;

static _Noreturn void fail_too_large(void) {
  fail(ERROR_MEMORY, "out of memory: at these sizes the model's tensors exceed the address space");
}

int64_t *plan_hinted_sizes(Arena *arena, const Plan *plan) {
  int64_t *sizes = NEW(arena, int64_t, dim_pool_size_count(plan->dims));
  for (int i = 0; i < dim_pool_size_count(plan->dims); i++) sizes[i] = dim_pool_hint(plan->dims, i);
  return sizes;
}

size_t buffer_bytes(const Buffer *buffer, const int64_t *sizes) {
  int64_t count = MAX(dim_evaluate(buffer->count, sizes), 0);
  size_t size = (size_t)dtype_size(buffer->type);
  if ((uint64_t)count > MOST_BYTES / size) fail_too_large();
  return (size_t)count * size;
}

static int compare_starts(const void *a, const void *b) {
  const Buffer *x = ((const Placement *)a)->buffer, *y = ((const Placement *)b)->buffer;
  return x->first_step != y->first_step ? x->first_step - y->first_step : x->id - y->id;
}

static int compare_ends(const void *a, const void *b) {
  const Buffer *x = (*(Placement *const *)a)->buffer, *y = (*(Placement *const *)b)->buffer;
  return x->last_step != y->last_step ? x->last_step - y->last_step : x->id - y->id;
}

MemoryPlan *memory_plan_create(Arena *arena, const Plan *plan) {
  MemoryPlan *memory_plan = NEW(arena, MemoryPlan, 1);
  memory_plan->placements = NEW(arena, Placement, plan->buffers.count);
  for (int i = 0; i < plan->buffers.count; i++)
    if (plan->buffers.items[i]->kind == BUFFER_TEMPORARY)
      memory_plan->placements[memory_plan->count++].buffer = plan->buffers.items[i];
  qsort(memory_plan->placements, (size_t)memory_plan->count, sizeof(Placement), compare_starts);
  memory_plan->by_end = NEW(arena, Placement *, memory_plan->count);
  for (int i = 0; i < memory_plan->count; i++) memory_plan->by_end[i] = &memory_plan->placements[i];
  qsort(memory_plan->by_end, (size_t)memory_plan->count, sizeof(Placement *), compare_ends);
  memory_plan->free_list = NEW(arena, ByteRange, memory_plan->count + 1);
  return memory_plan;
}

static void remove_gap(BestFitAllocator *allocator, int index) {
  memmove(&allocator->gaps[index], &allocator->gaps[index + 1],
          (size_t)(--allocator->gap_count - index) * sizeof(ByteRange));
}

static bool touch(ByteRange low, ByteRange high) { return low.offset + low.bytes == high.offset; }

static void release(BestFitAllocator *allocator, ByteRange range) {
  if (!range.bytes) return;
  ByteRange *gaps = allocator->gaps;
  int index = allocator->gap_count++;
  for (; index && gaps[index - 1].offset > range.offset; index--) gaps[index] = gaps[index - 1];
  gaps[index] = range;
  for (int low = index; low >= MAX(index - 1, 0); low--) {
    if (low + 1 == allocator->gap_count || !touch(gaps[low], gaps[low + 1])) continue;
    gaps[low].bytes += gaps[low + 1].bytes;
    remove_gap(allocator, low + 1);
  }
}

static size_t allocate_at_top(BestFitAllocator *allocator, size_t bytes) {
  size_t offset = allocator->top;
  if (allocator->gap_count && touch(allocator->gaps[allocator->gap_count - 1], (ByteRange){allocator->top, 0}))
    offset = allocator->gaps[--allocator->gap_count].offset;
  allocator->top = offset + bytes;
  if (allocator->top > MOST_BYTES) fail_too_large();
  return offset;
}

static size_t allocate(BestFitAllocator *allocator, size_t bytes) {
  if (!bytes) return 0;
  ByteRange *best = NULL;
  for (ByteRange *gap = allocator->gaps; gap < allocator->gaps + allocator->gap_count; gap++)
    if (gap->bytes >= bytes && (!best || gap->bytes < best->bytes)) best = gap;
  if (!best) return allocate_at_top(allocator, bytes);
  size_t offset = best->offset;
  *best = (ByteRange){offset + bytes, best->bytes - bytes};
  if (!best->bytes) remove_gap(allocator, (int)(best - allocator->gaps));
  return offset;
}

static void place_all(MemoryPlan *memory_plan) {
  BestFitAllocator allocator = {memory_plan->free_list, 0, 0};
  for (int i = 0, ended = 0; i < memory_plan->count; i++) {
    Placement *placement = &memory_plan->placements[i];
    while (memory_plan->by_end[ended]->buffer->last_step < placement->buffer->first_step)
      release(&allocator, memory_plan->by_end[ended++]->range);
    placement->range.offset = allocate(&allocator, placement->range.bytes);
  }
  memory_plan->bytes = allocator.top;
}

void memory_plan_fit(MemoryPlan *memory_plan, const int64_t *sizes) {
  bool has_grown = false;
  for (Placement *placement = memory_plan->placements; placement < memory_plan->placements + memory_plan->count;
       placement++) {
    size_t bytes = buffer_bytes(placement->buffer, sizes), before = placement->range.bytes;
    if (bytes <= before) continue;
    placement->range.bytes = (MAX(bytes, before + before / 4) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    has_grown = true;
  }
  if (has_grown) place_all(memory_plan);
}

void memory_plan_fit_tightly(MemoryPlan *memory_plan, const int64_t *sizes) {
  for (int i = 0; i < memory_plan->count; i++) memory_plan->placements[i].range.bytes = 0;
  memory_plan->bytes = 0;
  memory_plan_fit(memory_plan, sizes);
}

void memory_plan_bind(const MemoryPlan *memory_plan, void *block, Memory *buffers) {
  for (const Placement *placement = memory_plan->placements; placement < memory_plan->placements + memory_plan->count;
       placement++)
    buffers[placement->buffer->id] = (Memory){block, placement->range.offset};
}
