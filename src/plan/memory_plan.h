// Places a plan's temporaries in one block, reusing the memory of those whose life has ended.
#ifndef TERCEL_PLAN_MEMORY_PLAN_H
#define TERCEL_PLAN_MEMORY_PLAN_H

#include "device/device.h"

typedef struct Layout {
  size_t bytes; // of the block
  int count;
  struct Place *places;   // in order of first step
  struct Place **by_end;  // in order of last step
  struct Span *free_list; // room to work in
} Layout;

size_t buffer_bytes(const Buffer *buffer, const int64_t *sizes); // fails if they exceed the address space

Layout *layout_create(Arena *arena, const Plan *plan);
// Makes room for these sizes. Nothing moves while each temporary fits its place; one that outgrows it gets a larger
// one with room to spare. So sizes that fitted once always fit.
void layout_fit(Layout *layout, const int64_t *sizes);
void layout_fit_tightly(Layout *layout, const int64_t *sizes); // gives up the room for other sizes
void layout_bind(const Layout *layout, void *block, Memory *buffers);

#endif
