// One sweep over the steps with a best-fit free list, which stays about as short as the set of live temporaries.
#include "plan/memory_plan.h"

#include <stdlib.h>
#include <string.h>

enum { ALIGNMENT = 256 };
#define MOST_BYTES (SIZE_MAX / 4)

typedef struct Span {
  size_t offset, bytes;
} Span;

typedef struct Place {
  const Buffer *buffer;
  Span span;
} Place;

typedef struct Sweep {
  Span *gaps; // in order of offset; none touch
  int gap_count;
  size_t top;
} Sweep;

static _Noreturn void fail_too_large(void) {
  fail(ERROR_MEMORY, "out of memory: at these sizes the model's tensors exceed the address space");
}

size_t buffer_bytes(const Buffer *buffer, const int64_t *sizes) {
  int64_t count = MAX(dim_evaluate(buffer->count, sizes), 0);
  size_t size = (size_t)dtype_size(buffer->type);
  if ((uint64_t)count > MOST_BYTES / size) fail_too_large();
  return (size_t)count * size;
}

static int compare_starts(const void *a, const void *b) {
  const Buffer *x = ((const Place *)a)->buffer, *y = ((const Place *)b)->buffer;
  return x->first_step != y->first_step ? x->first_step - y->first_step : x->id - y->id;
}

static int compare_ends(const void *a, const void *b) {
  const Buffer *x = (*(Place *const *)a)->buffer, *y = (*(Place *const *)b)->buffer;
  return x->last_step != y->last_step ? x->last_step - y->last_step : x->id - y->id;
}

Layout *layout_create(Arena *arena, const Plan *plan) {
  Layout *layout = NEW(arena, Layout, 1);
  layout->places = NEW(arena, Place, plan->buffers.count);
  for (int i = 0; i < plan->buffers.count; i++)
    if (plan->buffers.items[i]->kind == BUFFER_TEMPORARY)
      layout->places[layout->count++].buffer = plan->buffers.items[i];
  qsort(layout->places, (size_t)layout->count, sizeof(Place), compare_starts);
  layout->by_end = NEW(arena, Place *, layout->count);
  for (int i = 0; i < layout->count; i++) layout->by_end[i] = &layout->places[i];
  qsort(layout->by_end, (size_t)layout->count, sizeof(Place *), compare_ends);
  layout->free_list = NEW(arena, Span, layout->count + 1);
  return layout;
}

static void remove_gap(Sweep *sweep, int index) {
  memmove(&sweep->gaps[index], &sweep->gaps[index + 1], (size_t)(--sweep->gap_count - index) * sizeof(Span));
}

static bool touch(Span low, Span high) { return low.offset + low.bytes == high.offset; }

static void give_back(Sweep *sweep, Span span) {
  if (!span.bytes) return;
  Span *gaps = sweep->gaps;
  int index = sweep->gap_count++;
  for (; index && gaps[index - 1].offset > span.offset; index--) gaps[index] = gaps[index - 1];
  gaps[index] = span;
  for (int low = index; low >= MAX(index - 1, 0); low--) {
    if (low + 1 == sweep->gap_count || !touch(gaps[low], gaps[low + 1])) continue;
    gaps[low].bytes += gaps[low + 1].bytes;
    remove_gap(sweep, low + 1);
  }
}

static size_t take_from_top(Sweep *sweep, size_t bytes) {
  size_t offset = sweep->top;
  if (sweep->gap_count && touch(sweep->gaps[sweep->gap_count - 1], (Span){sweep->top, 0}))
    offset = sweep->gaps[--sweep->gap_count].offset;
  sweep->top = offset + bytes;
  if (sweep->top > MOST_BYTES) fail_too_large();
  return offset;
}

static size_t take(Sweep *sweep, size_t bytes) {
  if (!bytes) return 0;
  Span *best = NULL;
  for (Span *gap = sweep->gaps; gap < sweep->gaps + sweep->gap_count; gap++)
    if (gap->bytes >= bytes && (!best || gap->bytes < best->bytes)) best = gap;
  if (!best) return take_from_top(sweep, bytes);
  size_t offset = best->offset;
  *best = (Span){offset + bytes, best->bytes - bytes};
  if (!best->bytes) remove_gap(sweep, (int)(best - sweep->gaps));
  return offset;
}

static void place_all(Layout *layout) {
  Sweep sweep = {layout->free_list, 0, 0};
  for (int i = 0, ended = 0; i < layout->count; i++) {
    Place *place = &layout->places[i];
    while (layout->by_end[ended]->buffer->last_step < place->buffer->first_step)
      give_back(&sweep, layout->by_end[ended++]->span);
    place->span.offset = take(&sweep, place->span.bytes);
  }
  layout->bytes = sweep.top;
}

void layout_fit(Layout *layout, const int64_t *sizes) {
  bool has_grown = false;
  for (Place *place = layout->places; place < layout->places + layout->count; place++) {
    size_t bytes = buffer_bytes(place->buffer, sizes), before = place->span.bytes;
    if (bytes <= before) continue;
    place->span.bytes = (MAX(bytes, before + before / 4) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    has_grown = true;
  }
  if (has_grown) place_all(layout);
}

void layout_fit_tightly(Layout *layout, const int64_t *sizes) {
  for (int i = 0; i < layout->count; i++) layout->places[i].span.bytes = 0;
  layout->bytes = 0;
  layout_fit(layout, sizes);
}

void layout_bind(const Layout *layout, void *block, Memory *buffers) {
  for (const Place *place = layout->places; place < layout->places + layout->count; place++)
    buffers[place->buffer->id] = (Memory){block, place->span.offset};
}
