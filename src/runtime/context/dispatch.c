// Finds the variant that fits the values of a run, or has one compiled.
#include <string.h>

#include "runtime/context/context.h"

#define UNSET_SIZE INT64_MIN

static void drop_variants(const Context *context, DispatchEntry *entry) {
  for (BoundVariant *bound = entry->variants; bound < entry->variants + entry->variant_count; bound++) {
    if (!bound->variant) continue;
    bound_variant_clear(context, bound);
    variant_release(bound->variant);
  }
  entry->variant_count = 0;
  entry->version = 0; // so that its next use copies the list again
}

void dispatch_trim(Context *context) {
  for (int i = 0; i < context->dispatch.entries.count; i++) {
    DispatchEntry *entry = context->dispatch.entries.items[i];
    for (int k = 0; k < entry->variant_count; k++) bound_variant_clear(context, &entry->variants[k]);
  }
}

void dispatch_release_variants(Context *context) {
  for (int i = 0; i < context->dispatch.entries.count; i++) drop_variants(context, context->dispatch.entries.items[i]);
}

// Moves the variant's binding out of the entry, or makes a new one. Takes over a reference to the variant.
static BoundVariant take_bound_variant(DispatchEntry *entry, Variant *variant) {
  for (BoundVariant *bound = entry->variants; bound < entry->variants + entry->variant_count; bound++) {
    if (bound->variant != variant) continue;
    BoundVariant taken = *bound;
    bound->variant = NULL;
    variant_release(variant);
    return taken;
  }
  return (BoundVariant){.variant = variant};
}

static void refresh(Context *context, DispatchEntry *entry) {
  unsigned version = atomic_load_explicit(&entry->shared->version, memory_order_acquire);
  if (version == entry->version) return;
  run_queue_wait(context); // the queue may hold work of an evicted variant
  VariantList list;
  variant_cache_copy_list(context->session->variants, entry->shared, &list);
  BoundVariant variants[MAX_VARIANTS];
  for (int i = 0; i < list.count; i++) variants[i] = take_bound_variant(entry, list.items[i]);
  drop_variants(context, entry);
  memcpy(entry->variants, variants, (size_t)list.count * sizeof(BoundVariant));
  entry->variant_count = list.count;
  entry->version = list.version;
}

bool dispatch_is_stale(const Context *context) {
  for (int i = 0; i < context->dispatch.entries.count; i++) {
    const DispatchEntry *entry = context->dispatch.entries.items[i];
    if (entry->version != atomic_load(&entry->shared->version)) return true;
  }
  return false;
}

DispatchEntry *dispatch_entry(Context *context, const OnnxGraph *graph, int node) {
  const OnnxNode *key = &graph->nodes[node];
  DispatchEntry *entry = table_get(&context->dispatch.by_node, &key, sizeof(void *));
  if (!entry) {
    entry = NEW(context->arena, DispatchEntry, 1);
    entry->graph = graph;
    entry->node = node;
    entry->shared = variant_cache_entry(context->session->variants, key);
    LIST_PUSH(context->arena, &context->dispatch.entries, entry);
    table_put(context->arena, &context->dispatch.by_node, &key, sizeof(void *), entry);
  }
  refresh(context, entry);
  return entry;
}

static bool guard_holds(const Context *context, const InputGuard *guard) {
  const Value *value = context->slots.items[guard->value].value;
  if (!value || !guard->exists) return !value && !guard->exists;
  if (value->kind != TERCEL_TENSOR) return !guard->is_tensor;
  SlotGrowth growth = slot_growth(context, guard->value), expected = guard->growth;
  return guard->is_tensor && value->type.element == guard->type && growth.into == expected.into &&
         growth.layout.axis == expected.layout.axis && growth.layout.capacity == expected.layout.capacity;
}

static bool unify(Dim dim, int64_t actual, int64_t *sizes) {
  if (dim_is_const(dim)) return dim.constant == actual;
  int64_t *size = &sizes[dim_as_atom(dim)->slot];
  if (*size == UNSET_SIZE) *size = actual;
  return *size == actual;
}

static bool shape_fits(const Context *context, const SegmentInput *input) {
  const Value *value = context->slots.items[input->value].value;
  if (!value || value->kind != TERCEL_TENSOR || value->type.element != input->type ||
      value->type.rank != input->shape.rank)
    return false;
  for (int axis = 0; axis < input->shape.rank; axis++)
    if (!unify(input->shape.dims[axis], value->type.sizes[axis], context->dispatch.sizes)) return false;
  return true;
}

static bool contents_fit(Context *context, const SegmentInput *input) {
  if (!input->fixed && !input->symbols) return true;
  const Value *value = slot_on_host(context, input->value);
  if (input->fixed && value->bytes && memcmp(input->fixed, value->data, value->bytes) != 0) return false;
  for (int64_t i = 0; input->symbols && i < value->count; i++)
    if (!unify(input->symbols[i], scalar_load(input->type, value->data, i).integer, context->dispatch.sizes))
      return false;
  return true;
}

static bool variant_fits(Context *context, const Variant *variant) {
  for (int i = 0; i < variant->guards.count; i++)
    if (!guard_holds(context, &variant->guards.items[i])) return false;
  if (variant->is_host_step) return true;
  if (variant->size_count > context->dispatch.size_capacity) {
    context->dispatch.sizes = NEW(context->arena, int64_t, 2 * variant->size_count);
    context->dispatch.size_capacity = 2 * variant->size_count;
  }
  for (int i = 0; i < variant->size_count; i++) context->dispatch.sizes[i] = UNSET_SIZE;
  const Segment *segment = variant->segment;
  for (int i = 0; i < segment->inputs.count; i++)
    if (!shape_fits(context, &segment->inputs.items[i])) return false;
  for (int i = 0; variant->reads_contents && i < segment->inputs.count; i++)
    if (!contents_fit(context, &segment->inputs.items[i])) return false;
  return dim_pool_guards_hold(variant->plan->dims, context->dispatch.sizes);
}

typedef struct CompileRequest {
  Context *context;
  const DispatchEntry *entry;
  const BoundVariant *bound;
  bool has_compiled;
} CompileRequest;

// A decode loop is never specialised, so its axes of size 1 (one token, one sequence) are taken as constant at once.
// So are a cache's axes, such as its capacity and head size, but for the batch and the one along which it grows.
static bool stays_fixed(const CompileInputs *inputs, const KnownValue *known, int axis) {
  const AppendLayout *growth = &known->growth.layout;
  if (growth->capacity && growth->axis == axis) return false;
  return (inputs->grows && known->live.sizes[axis] == 1) || (known->growth.into && axis > 0);
}

static void describe_segment_start(CompileInputs *inputs, const CompileRequest *request, bool with_symbols) {
  const Ports *ports = &request->context->session->inputs;
  inputs->context = request->context;
  inputs->graph = request->entry->graph;
  inputs->first_node = request->entry->node;
  for (int i = 0; i < ports->count; i++)
    inputs->grows |= slot_growth(request->context, ports->items[i].value).into != 0;
  const Session *session = request->context->session;
  inputs->keeps_sizes = session->has_few_shapes && inputs->graph == session->model->graph && !inputs->first_node;
  inputs->with_symbols = with_symbols || (inputs->grows && !request->bound);
}

static void describe_slot(CompileInputs *inputs, int number) {
  const Context *context = inputs->context;
  const ValueSlot *slot = &context->slots.items[number];
  if (!slot->value) return;
  KnownValue *known = compile_inputs_add(inputs, number);
  const TensorType *type = &slot->value->type;
  if (slot->value->kind == TERCEL_TENSOR) known_value_set_tensor(known, type->element, type->rank, type->sizes);
  known->growth = slot_growth(context, number);
  for (int axis = 0; inputs->with_symbols && axis < known->live.rank; axis++)
    if (!stays_fixed(inputs, known, axis)) known->live.symbols[axis] = slot->symbols[axis];
}

static const void *read_slot(void *context, int value) { return slot_on_host(context, value)->data; }

static void compile_now(Arena *scratch, void *argument) {
  CompileRequest *request = argument;
  Session *session = request->context->session;
  CompileInputs inputs = {
      .arena = scratch, .read = read_slot, .look_up = describe_slot, .progress = run_progress(request->context)};
  describe_segment_start(&inputs, request, session->settings.specialize != SPECIALIZE_EAGER);
  request->has_compiled =
      variant_cache_compile(session->variants, request->entry->shared, request->entry->version, &inputs);
}

static void capture_inputs(CompileInputs *inputs, void *argument) {
  const CompileRequest *request = argument;
  describe_segment_start(inputs, request, inputs->with_symbols);
  for (int i = 0; i < request->context->slots.live.count; i++)
    describe_slot(inputs, request->context->slots.live.items[i]);
  const Segment *segment = request->bound->variant->segment;
  for (const SegmentInput *input = segment->inputs.items; input < segment->inputs.items + segment->inputs.count;
       input++) {
    if (!input->fixed && !input->symbols) continue;
    const Value *value = slot_on_host(request->context, input->value);
    compile_inputs_find(inputs, input->value)->contents = arena_copy(inputs->arena, value->data, value->bytes);
  }
}

static bool compile_in_background(Context *context, DispatchEntry *entry, const BoundVariant *bound,
                                  bool with_symbols) {
  return variant_cache_specialize(context->session->variants, entry->shared, entry->version, with_symbols,
                                  capture_inputs, &(CompileRequest){context, entry, bound, false});
}

bool dispatch_specialize(Context *context, DispatchEntry *entry, const BoundVariant *bound) {
  return compile_in_background(context, entry, bound, false);
}

// A variant whose preferences fail is right but may be slow, so it serves only until a better one has been compiled.
static BoundVariant *find_variant(Context *context, DispatchEntry *entry) {
  BoundVariant *unsuited = NULL;
  for (BoundVariant *bound = entry->variants; bound < entry->variants + entry->variant_count; bound++) {
    const Variant *variant = bound->variant;
    if (!variant_fits(context, variant)) continue;
    if (variant->is_host_step || dim_pool_preferences_hold(variant->plan->dims, context->dispatch.sizes)) return bound;
    if (!unsuited) unsuited = bound;
  }
  if (!unsuited) return NULL;
  compile_in_background(context, entry, unsuited, true);
  variant_fits(context, unsuited->variant); // for its sizes
  return unsuited;
}

BoundVariant *dispatch_choose(Context *context, DispatchEntry *entry) {
  unsigned asked_at = 0;
  for (CompileRequest request = {context, entry, NULL, false};; refresh(context, entry)) {
    BoundVariant *bound = find_variant(context, entry);
    if (bound) {
      variant_cache_touch(context->session->variants, bound->variant);
      return bound;
    }
    if (request.has_compiled && entry->version == asked_at + 1) // in a later list it may have been evicted already
      fail(ERROR_INTERNAL, "internal error: the segment at node '%s' does not fit the values that it was compiled for",
           entry->graph->nodes[entry->node].name);
    run_queue_wait(context); // so that a bad index of an earlier segment is not blamed on this one
    asked_at = entry->version;
    with_scratch_arena(compile_now, &request);
  }
}
