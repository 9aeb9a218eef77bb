// Static memory planning: gives each temporary of a plan an offset in one workspace, reusing the memory of those whose
// lifetime has ended. The lifetimes come from the steps' accesses (dependencies.c).
#ifndef TERCEL_PLAN_MEMORY_PLAN_H
#define TERCEL_PLAN_MEMORY_PLAN_H

#include "plan/plan.h"

// Where a buffer starts, a multiple of VECTOR_BYTES on a GPU. On the CPU and on CUDA, `block` is the address itself.
typedef struct Memory {
  void *block;
  size_t offset;
} Memory;

typedef struct MemoryPlan {
  size_t bytes; // of the workspace
  int count;
  struct Placement *placements; // in order of first step
  struct Placement **by_end;    // in order of last step
  struct ByteRange *free_list;  // preallocated, so that fitting allocates nothing
} MemoryPlan;

int64_t *plan_hinted_sizes(Arena *arena, const Plan *plan);      // those that it was compiled for
size_t buffer_bytes(const Buffer *buffer, const int64_t *sizes); // fails if they exceed the address space

MemoryPlan *memory_plan_create(Arena *arena, const Plan *plan);
// Makes room for these sizes. Nothing moves while each temporary fits its range; one that outgrows it gets a larger
// range with room to spare. So sizes that fitted once always fit.
void memory_plan_fit(MemoryPlan *memory_plan, const int64_t *sizes);
void memory_plan_fit_tightly(MemoryPlan *memory_plan, const int64_t *sizes); // gives up the room for other sizes
// Sets the entries of `buffers` that belong to temporaries, given a workspace of at least `bytes`.
void memory_plan_bind(const MemoryPlan *memory_plan, void *block, Memory *buffers);

#endif
