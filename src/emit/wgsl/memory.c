// Arrays, addresses, loads, stores and atomics as WGSL.
#include "emit/wgsl/printer.h"

enum { WORD = 4, WIDEST = 16 };

// An array, and the offset that turns an index in the kernel's buffer into one in it, in units of 16 bytes (or NULL).
typedef struct ArrayView {
  const WgslArray *array;
  const char *shift;
} ArrayView;

static const char *words_type(int bytes) { return bytes == WORD ? "u32" : bytes == 2 * WORD ? "vec2u" : "vec4u"; }

typedef struct Widths {
  int widest, narrowest, narrowest_store;
  bool has_atomics;
} Widths;

static void note_access(Widths *widths, const KirInstruction *access) {
  int bytes = kir_access_bytes(access);
  if (!widths->widest) widths->narrowest = widths->narrowest_store = WIDEST;
  widths->widest = MAX(widths->widest, bytes);
  widths->narrowest = MIN(widths->narrowest, bytes);
  if (access->op != KIR_LOAD) widths->narrowest_store = MIN(widths->narrowest_store, bytes);
  widths->has_atomics |= access->op == KIR_ATOMIC;
}

// A store to part of a vector may write all of it, so no element is wider than a store.
static WgslArray array_for(Widths widths, const char *name, bool is_writable, bool is_padded) {
  int unit = is_padded ? MIN(widths.widest, widths.narrowest_store) : widths.narrowest;
  return (WgslArray){name, unit, widths.has_atomics, is_writable};
}

void wgsl_survey_memory(WgslPrinter *p) {
  const WgslRange *ranges = p->layout.ranges, *end = ranges + p->layout.count;
  for (const WgslRange *range = ranges; range < end; range++)
    p->binding_count = MAX(p->binding_count, range->binding + 1);
  Widths shared = {0}, *widths = NEW(p->arena, Widths, p->binding_count);
  for (int at = 0; at < p->kernel->code.count; at++) {
    const KirInstruction *access = &p->kernel->code.items[at];
    if (!kir_is_access(access->op)) continue;
    if (access->attributes.access.buffer == KIR_SHARED) note_access(&shared, access);
    for (const WgslRange *range = ranges; range < end; range++)
      if (range->buffer == access->attributes.access.buffer) note_access(&widths[range->binding], access);
  }
  p->shared = array_for(shared, "common_memory", true, true);
  p->bindings = NEW(p->arena, WgslArray, p->binding_count);
  for (const WgslRange *range = ranges; range < end; range++)
    p->bindings[range->binding] = array_for(widths[range->binding], arena_printf(p->arena, "m%d", range->binding),
                                            range->is_writable, range->is_padded);
  // Legalising can fold a buffer's last load away, and an automatic layout omits a binding that is never named.
  for (WgslArray *array = p->bindings; array < p->bindings + p->binding_count; array++) {
    if (array->unit) continue;
    array->unit = WORD;
    text_printf(&p->body, "_ = %s[0];\n", array->name);
  }
}

static const char *element_type(const WgslArray *array) {
  return array->is_atomic ? "atomic<u32>" : words_type(array->unit);
}

void wgsl_declare_memory(const WgslPrinter *p, Text *text) {
  for (int i = 0; i < p->binding_count; i++) {
    const WgslArray *array = &p->bindings[i];
    text_printf(text, "@group(0) @binding(%d) var<storage, %s> %s: array<%s>;\n", i,
                array->is_writable ? "read_write" : "read", array->name, element_type(array));
  }
  if (p->shared.unit)
    text_printf(text, "var<workgroup> %s: array<%s, %d>;\n", p->shared.name, element_type(&p->shared),
                (int)ceil_div(p->kernel->shared_bytes, p->shared.unit));
}

int wgsl_argument_words(const WgslPrinter *p, int ranges) {
  int words = p->kernel->params.count;
  for (int i = 0; i < ranges; i++) words += 2 * p->layout.ranges[i].is_shifted;
  return words;
}

// The current address in units of 4, 8 or 16 bytes. The constant comes last, for the driver to find.
static const char *index_in(const WgslPrinter *p, int unit, int further) {
  int64_t scale = p->instruction->attributes.access.scale,
          displacement = p->instruction->attributes.access.displacement;
  int64_t odd = displacement & (unit - 1);
  const char *place = wgsl_operand(p, 0);
  if (scale % unit || odd) {
    int64_t grain = unit;
    while ((scale | odd) % grain) grain /= 2;
    place = arena_printf(p->arena, "bitcast<u32>(bitcast<i32>(%s * %uu + %uu) >> %du)", place,
                         (unsigned)(scale / grain), (unsigned)(odd / grain), __builtin_ctz((unsigned)(unit / grain)));
  } else if (scale != unit) {
    place = arena_printf(p->arena, "%s * %uu", place, (unsigned)(scale / unit));
  }
  uint32_t constant = (uint32_t)((displacement - odd) / unit + further);
  return constant ? arena_printf(p->arena, "%s + %uu", place, constant) : place;
}

static const char *element(const WgslPrinter *p, ArrayView view, int further) {
  const WgslArray *array = view.array;
  const char *place = index_in(p, array->unit, further);
  if (!view.shift) return arena_printf(p->arena, "%s[%s]", array->name, place);
  return arena_printf(p->arena, "%s[%s * %du + %s]", array->name, view.shift, WIDEST / array->unit, place);
}

// A whole element, or a word of one that is wider than the access.
static const char *loaded_part(const WgslPrinter *p, ArrayView view, int part) {
  int unit = view.array->unit;
  if (view.array->is_atomic) return arena_printf(p->arena, "atomicLoad(&%s)", element(p, view, part));
  if (unit <= kir_access_bytes(p->instruction)) return element(p, view, part);
  return arena_printf(p->arena, "%s[(%s) & %du]", element(p, view, 0), index_in(p, WORD, part), unit / WORD - 1);
}

static const char *loaded(const WgslPrinter *p, ArrayView view) {
  int bytes = kir_access_bytes(p->instruction), parts = bytes / (view.array->unit > bytes ? WORD : view.array->unit);
  if (parts == 1) return loaded_part(p, view, 0);
  Text text = {.arena = p->arena};
  text_printf(&text, "%s(", words_type(bytes));
  for (int part = 0; part < parts; part++)
    text_printf(&text, "%s%s", loaded_part(p, view, part), part + 1 < parts ? ", " : ")");
  return text_string(&text);
}

static const char *atomic(const WgslPrinter *p, ArrayView view) {
  static const char *const NAMES[] = {[KIR_ATOMIC_ADD] = "Add", [KIR_ATOMIC_AND] = "And", [KIR_ATOMIC_OR] = "Or"};
  const char *name = NAMES[p->instruction->attributes.access.atomic];
  return arena_printf(p->arena, "atomic%s(&%s, %s)", name, element(p, view, 0), wgsl_operand(p, 2));
}

static void store(WgslPrinter *p, ArrayView view) {
  int words = view.array->unit / WORD;
  for (int part = 0; part < kir_access_bytes(p->instruction) / view.array->unit; part++) {
    const char *to = element(p, view, part);
    if (view.array->is_atomic)
      text_printf(&p->body, "atomicStore(&%s, ", to);
    else
      text_printf(&p->body, "%s = %s(", to, words > 1 ? words_type(view.array->unit) : "");
    for (int i = 0; i < words; i++)
      text_printf(&p->body, "%s%s", wgsl_operand(p, 2 + part * words + i), i + 1 < words ? ", " : ");\n");
  }
}

static void print_at(WgslPrinter *p, ArrayView view, const char *result) {
  if (p->instruction->op == KIR_STORE)
    store(p, view);
  else
    text_printf(&p->body, "%s = %s;\n", result, (p->instruction->op == KIR_LOAD ? loaded : atomic)(p, view));
}

static void print_in_ranges(WgslPrinter *p, int first, int count, const char *result) {
  for (int i = first; i < first + count; i++) {
    const WgslRange *range = &p->layout.ranges[i];
    int word = wgsl_argument_words(p, i);
    bool is_last = i + 1 == first + count;
    if (!is_last) text_printf(&p->body, "if (%s < %s) {\n", index_in(p, WIDEST, 0), wgsl_argument(p, word + 1));
    print_at(p, (ArrayView){&p->bindings[range->binding], range->is_shifted ? wgsl_argument(p, word) : NULL}, result);
    if (!is_last) text_printf(&p->body, "} else {\n");
  }
  for (int i = 1; i < count; i++) text_printf(&p->body, "}\n");
}

void wgsl_print_access(WgslPrinter *p) {
  const KirInstruction *access = p->instruction;
  int64_t buffer = access->attributes.access.buffer;
  int first = 0, count = 0;
  while (first < p->layout.count && p->layout.ranges[first].buffer != buffer) first++;
  while (first + count < p->layout.count && p->layout.ranges[first + count].buffer == buffer) count++;
  CHECK(count || buffer == KIR_SHARED);
  const char *name = arena_printf(p->arena, "v%d", access->result);
  bool is_masked = access->operands[1], is_straight = !is_masked && count <= 1;
  if (access->result_count && !is_straight)
    text_printf(&p->body, "var %s = %s();\n", name, words_type(kir_access_bytes(access)));
  const char *result = is_straight ? arena_printf(p->arena, "let %s", name) : name;
  if (is_masked) text_printf(&p->body, "if (%s) {\n", wgsl_operand(p, 1));
  if (count)
    print_in_ranges(p, first, count, result);
  else
    print_at(p, (ArrayView){&p->shared, NULL}, result);
  if (is_masked) text_printf(&p->body, "}\n");
  for (int i = 0; i < access->result_count; i++)
    p->names[access->result + i] = access->result_count > 1 ? arena_printf(p->arena, "%s.%c", name, "xyzw"[i]) : name;
}
