// Each tensor gets a window of its own where it can. One that is larger than a binding, or lies in two buffers, gets
// several. Where bindings run out, windows on one buffer are joined, and then the smallest are copied into one.
#include "device/webgpu/windows.h"

enum { UNIT = 16 };

typedef struct Part {
  int slot, window;
  uint64_t first;  // in the tensor
  WebgpuSpan span; // in the spill buffer, once it is spilled
} Part;

typedef struct BindingWindow {
  WebgpuSpan span;
  bool is_open, is_written, is_writable, is_joined, stays_apart;
  int binding; // -1 until a part needs it
} BindingWindow;

typedef struct Arranger {
  Arena *arena;
  const WebgpuCapabilities *capabilities;
  WebgpuArrangement *result;
  BindingWindow *windows; // as many as parts, and then the one on the spill buffer
  int count, open;
} Arranger;

static uint64_t end_of(WebgpuSpan span) { return span.offset + span.bytes; }

// Windows have whole blocks of the alignment, so that they last while a tensor grows a little.
static void add_part(Arranger *a, const WebgpuUse *use, uint64_t first, WebgpuSpan span) {
  BindingWindow window = {span, true, use->is_written, .stays_apart = use->stays_apart, .binding = -1};
  window.span.offset -= span.offset % WEBGPU_ALIGNMENT;
  window.span.bytes = MIN((uint64_t)round_up((int64_t)end_of(span), WEBGPU_ALIGNMENT), span.room) - window.span.offset;
  LIST_PUSH(a->arena, &a->result->parts, (Part){use->slot, a->count++, first, span});
  LIST_PUSH(a->arena, &a->result->windows, window);
}

static void cut_into_parts(Arranger *a, const WebgpuUse *use) {
  if (use->first == use->end) add_part(a, use, 0, (WebgpuSpan){0});
  for (uint64_t at = use->first; at < use->end;) {
    WebgpuSpan span = webgpu_span(use->place, at, use->end - at);
    span.bytes = MIN(span.bytes, (uint64_t)a->capabilities->binding_bytes - span.offset % WEBGPU_ALIGNMENT);
    add_part(a, use, at, span);
    at += span.bytes;
  }
}

static void move_parts(const Arranger *a, int from, int to) {
  for (int i = 0; i < a->count; i++)
    if (a->result->parts.items[i].window == from) a->result->parts.items[i].window = to;
}

static bool join(Arranger *a, int kept, int closed) {
  BindingWindow *one = &a->windows[kept], *other = &a->windows[closed];
  uint64_t first = MIN(one->span.offset, other->span.offset), end = MAX(end_of(one->span), end_of(other->span));
  if (end - first > (uint64_t)a->capabilities->binding_bytes) return false;
  one->span.offset = first;
  one->span.bytes = end - first;
  one->is_written |= other->is_written;
  one->is_joined = true;
  other->is_open = false;
  a->open--;
  move_parts(a, closed, kept);
  return true;
}

static bool are_neighbours(const Arranger *a, int one, int other) {
  const BindingWindow *x = &a->windows[one], *y = &a->windows[other];
  return one != other && x->is_open && y->is_open && x->span.buffer && x->span.serial == y->span.serial;
}

// A dispatch may not bind a buffer both read-only and writable, nor through writable windows that overlap.
static bool join_overlaps(Arranger *a) {
  for (int i = 0; i < a->count; i++)
    for (int j = 0; j < a->count; j++)
      a->windows[i].is_writable |= a->windows[j].is_written && (i == j || are_neighbours(a, i, j));
  for (int i = 0; i < a->count; i++) {
    for (int j = 0; j < a->count && a->windows[i].is_writable; j++) {
      WebgpuSpan x = a->windows[i].span, y = a->windows[j].span;
      if (!are_neighbours(a, i, j) || x.offset >= end_of(y) || y.offset >= end_of(x)) continue;
      if (!join(a, i, j)) return false;
      j = -1;
    }
  }
  return true;
}

// The open window on the same buffer that starts next, or -1.
static int next_window(const Arranger *a, int window) {
  int next = -1;
  for (int i = 0; i < a->count; i++)
    if (are_neighbours(a, window, i) && a->windows[i].span.offset >= a->windows[window].span.offset &&
        (next < 0 || a->windows[i].span.offset < a->windows[next].span.offset))
      next = i;
  return next;
}

// It joins all that it can, so that a kernel has the same form wherever its tensors lie.
static void join_neighbours(Arranger *a, bool writable) {
  if (a->open <= a->capabilities->bindings) return;
  for (int i = 0; i < a->count; i++)
    for (int next; a->windows[i].is_writable == writable && (next = next_window(a, i)) >= 0 && join(a, i, next);) {
    }
}

static bool spill(Arranger *a, int number) {
  BindingWindow *window = &a->windows[number], *pool = &a->windows[a->count];
  uint64_t at = pool->span.bytes;
  pool->span.bytes += (uint64_t)round_up((int64_t)MAX(window->span.bytes, 1), UNIT);
  pool->is_writable |= window->is_written;
  if (window->span.bytes) LIST_PUSH(a->arena, &a->result->spills, (WebgpuSpill){window->span, at, window->is_written});
  for (Part *part = a->result->parts.items; part < a->result->parts.items + a->count; part++)
    if (part->window == number) part->span.offset += at - window->span.offset;
  move_parts(a, number, a->count);
  a->open -= pool->is_open;
  pool->is_open = true;
  window->is_open = false;
  return pool->span.bytes <= (uint64_t)a->capabilities->binding_bytes;
}

// Empty tensors have no memory to bind, so they go there in any case.
static bool spill_smallest(Arranger *a) {
  for (;;) {
    int smallest = -1;
    for (int i = 0; i < a->count; i++)
      if (a->windows[i].is_open && !a->windows[i].stays_apart &&
          (smallest < 0 || a->windows[i].span.bytes < a->windows[smallest].span.bytes))
        smallest = i;
    if (smallest < 0 || (a->windows[smallest].span.bytes && a->open <= a->capabilities->bindings)) return true;
    if (!spill(a, smallest)) return false;
  }
}

static void describe(const Arranger *a) {
  WebgpuArrangement *result = a->result;
  for (int i = 0; i < a->count; i++) {
    const Part *part = &result->parts.items[i];
    BindingWindow *window = &a->windows[part->window];
    if (window->binding < 0) {
      window->binding = result->bindings.count;
      LIST_PUSH(a->arena, &result->bindings, window->span);
    }
    uint64_t shift = part->span.offset - window->span.offset - part->first;
    bool is_alone = (!i || part[-1].slot != part->slot) && (i + 1 == a->count || part[1].slot != part->slot);
    WgslRange range = {(uint16_t)part->slot, (uint16_t)window->binding, shift || window->is_joined || !is_alone,
                       window->is_writable, window->is_joined && window->span.bytes % UNIT == 0};
    LIST_PUSH(a->arena, &result->ranges, range);
    if (!range.is_shifted) continue;
    LIST_PUSH(a->arena, &result->words, (uint32_t)(shift / UNIT));
    LIST_PUSH(a->arena, &result->words, (uint32_t)((part->first + part->span.bytes) / UNIT));
  }
}

bool webgpu_arrange(Arena *arena, const WebgpuCapabilities *capabilities, const WebgpuUse *uses, int count,
                    WebgpuArrangement *arrangement) {
  Arranger arranger = {.arena = arena, .capabilities = capabilities, .result = arrangement}, *a = &arranger;
  arrangement->ranges.count = arrangement->words.count = arrangement->bindings.count = arrangement->spills.count = 0;
  arrangement->parts.count = arrangement->windows.count = 0;
  uint64_t largest = 0;
  for (int i = 0; i < count; i++) largest = MAX(largest, uses[i].end - uses[i].first);
  if (largest > (uint64_t)(capabilities->bindings * capabilities->binding_bytes)) return false;
  for (int i = 0; i < count; i++) cut_into_parts(a, &uses[i]);
  LIST_PUSH(arena, &arrangement->windows, (BindingWindow){.is_joined = true, .binding = -1});
  a->windows = arrangement->windows.items;
  a->open = a->count;
  if (!join_overlaps(a)) return false;
  join_neighbours(a, false);
  join_neighbours(a, true);
  if (!spill_smallest(a)) return false;
  describe(a);
  return true;
}
