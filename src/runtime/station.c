// Finds the variant that fits the values of a run, or has one compiled.
#include "runtime/station.h"

#include <string.h>

#define UNSET_SIZE INT64_MIN

void use_clear(const Context *context, Use *use) {
  for (int i = 0; i < use->instance_count; i++)
    if (use->instances[i].recording) context->device->ops->recording_destroy(use->instances[i].recording);
  arena_destroy(use->arena);
  *use = (Use){.variant = use->variant};
}

static void drop_uses(const Context *context, Station *station) {
  for (Use *use = station->uses; use < station->uses + station->use_count; use++) {
    if (!use->variant) continue;
    use_clear(context, use);
    variant_release(use->variant);
  }
  station->use_count = 0;
}

void stations_destroy(Context *context) {
  for (int i = 0; i < context->stations.count; i++) drop_uses(context, context->stations.items[i]);
}

// Moves the station's use of the variant out, or starts one. Takes over a reference to the variant.
static Use take_use(Station *station, Variant *variant) {
  for (Use *use = station->uses; use < station->uses + station->use_count; use++) {
    if (use->variant != variant) continue;
    Use taken = *use;
    use->variant = NULL;
    variant_release(variant);
    return taken;
  }
  return (Use){.variant = variant};
}

static void refresh(Context *context, Station *station) {
  unsigned version = atomic_load_explicit(&station->site->version, memory_order_acquire);
  if (version == station->version) return;
  context_wait(context); // the queue may hold work of a variant that has made way
  VariantList list;
  site_copy_list(context->session->variants, station->site, &list);
  Use uses[MAX_VARIANTS];
  for (int i = 0; i < list.count; i++) uses[i] = take_use(station, list.items[i]);
  drop_uses(context, station);
  memcpy(station->uses, uses, (size_t)list.count * sizeof(Use));
  station->use_count = list.count;
  station->version = list.version;
}

Station *station_at(Context *context, const OnnxGraph *graph, int node) {
  const OnnxNode *key = &graph->nodes[node];
  Station *station = table_get(&context->stations_by_node, &key, sizeof(void *));
  if (!station) {
    station = NEW(context->arena, Station, 1);
    station->graph = graph;
    station->node = node;
    station->site = variant_cache_site(context->session->variants, key);
    LIST_PUSH(context->arena, &context->stations, station);
    table_put(context->arena, &context->stations_by_node, &key, sizeof(void *), station);
  }
  refresh(context, station);
  return station;
}

static bool premise_holds(const Context *context, const Premise *premise) {
  const Value *value = context->slots[premise->value].value;
  if (!value || !premise->exists) return !value && !premise->exists;
  if (value->kind != TERCEL_TENSOR) return !premise->is_tensor;
  SlotGrowth growth = slot_growth(context, premise->value), expected = premise->growth;
  return premise->is_tensor && value->type.element == premise->type && growth.into == expected.into &&
         growth.layout.axis == expected.layout.axis && growth.layout.capacity == expected.layout.capacity;
}

static bool unify(Dim dim, int64_t actual, int64_t *sizes) {
  if (dim_is_const(dim)) return dim.constant == actual;
  int64_t *size = &sizes[dim_as_atom(dim)->slot];
  if (*size == UNSET_SIZE) *size = actual;
  return *size == actual;
}

static bool shape_fits(const Context *context, const SegmentInput *input) {
  const Value *value = context->slots[input->value].value;
  if (!value || value->kind != TERCEL_TENSOR || value->type.element != input->type ||
      value->type.rank != input->shape.rank)
    return false;
  for (int axis = 0; axis < input->shape.rank; axis++)
    if (!unify(input->shape.dims[axis], value->type.sizes[axis], context->sizes)) return false;
  return true;
}

static bool contents_fit(Context *context, const SegmentInput *input) {
  if (!input->fixed && !input->symbols) return true;
  const Value *value = slot_on_host(context, input->value);
  if (input->fixed && value->bytes && memcmp(input->fixed, value->data, value->bytes) != 0) return false;
  for (int64_t i = 0; input->symbols && i < value->count; i++)
    if (!unify(input->symbols[i], scalar_load(input->type, value->data, i).integer, context->sizes)) return false;
  return true;
}

static bool variant_fits(Context *context, const Variant *variant) {
  for (int i = 0; i < variant->premises.count; i++)
    if (!premise_holds(context, &variant->premises.items[i])) return false;
  if (variant->is_host_step) return true;
  if (variant->size_count > context->size_capacity) {
    context->sizes = NEW(context->arena, int64_t, 2 * variant->size_count);
    context->size_capacity = 2 * variant->size_count;
  }
  for (int i = 0; i < variant->size_count; i++) context->sizes[i] = UNSET_SIZE;
  const Segment *segment = variant->segment;
  for (int i = 0; i < segment->inputs.count; i++)
    if (!shape_fits(context, &segment->inputs.items[i])) return false;
  for (int i = 0; variant->reads_contents && i < segment->inputs.count; i++)
    if (!contents_fit(context, &segment->inputs.items[i])) return false;
  return dim_pool_guards_hold(variant->plan->dims, context->sizes);
}

typedef struct Capture {
  Context *context;
  const Station *station;
  const Use *use;
  bool has_compiled;
} Capture;

// A loop that extends a cache takes the same one token or sequence each time, and is never specialised.
static bool stays_fixed(const Situation *situation, const KnownValue *known, int axis) {
  const AppendLayout *growth = &known->growth.layout;
  return situation->grows && known->live.sizes[axis] == 1 && !(growth->capacity && growth->axis == axis);
}

static void describe_place(Situation *situation, const Capture *capture, bool with_symbols) {
  const Ports *inputs = &capture->context->session->inputs;
  situation->context = capture->context;
  situation->graph = capture->station->graph;
  situation->first_node = capture->station->node;
  for (int i = 0; i < inputs->count; i++)
    situation->grows |= slot_growth(capture->context, inputs->items[i].value).into != 0;
  situation->with_symbols = with_symbols || (situation->grows && !capture->use);
}

static void describe_slot(Situation *situation, int number) {
  const Context *context = situation->context;
  const Slot *slot = &context->slots[number];
  if (!slot->value) return;
  KnownValue *known = situation_add(situation, number, slot->value->kind == TERCEL_TENSOR ? &slot->value->type : NULL);
  known->growth = slot_growth(context, number);
  for (int axis = 0; situation->with_symbols && axis < known->live.rank; axis++)
    if (!stays_fixed(situation, known, axis)) known->live.symbols[axis] = slot->symbols[axis];
}

static const void *read_slot(void *context, int value) { return slot_on_host(context, value)->data; }

static void compile_now(Arena *scratch, void *argument) {
  Capture *capture = argument;
  Session *session = capture->context->session;
  Situation situation = {
      .arena = scratch, .read = read_slot, .look_up = describe_slot, .progress = context_progress(capture->context)};
  describe_place(&situation, capture, session->settings.specialize != SPECIALIZE_EAGER);
  capture->has_compiled =
      site_compile(session->variants, capture->station->site, capture->station->version, &situation);
}

Use *station_choose(Context *context, Station *station) {
  unsigned asked_at = 0;
  for (Capture capture = {context, station, NULL, false};; refresh(context, station)) {
    for (Use *use = station->uses; use < station->uses + station->use_count; use++) {
      if (!variant_fits(context, use->variant)) continue;
      variant_cache_touch(context->session->variants, use->variant);
      return use;
    }
    if (capture.has_compiled && station->version == asked_at + 1) // in a later list it may have made way already
      fail(ERROR_INTERNAL, "internal error: the segment at node '%s' does not fit the values that it was compiled for",
           station->graph->nodes[station->node].name);
    context_wait(context); // so that a bad index of an earlier segment is not blamed on this one
    asked_at = station->version;
    with_scratch_arena(compile_now, &capture);
  }
}

static void capture_constants(Situation *situation, void *argument) {
  const Capture *capture = argument;
  describe_place(situation, capture, false);
  for (int i = 0; i < capture->context->live.count; i++) describe_slot(situation, capture->context->live.items[i]);
  const Segment *segment = capture->use->variant->segment;
  for (const SegmentInput *input = segment->inputs.items; input < segment->inputs.items + segment->inputs.count;
       input++) {
    if (!input->fixed && !input->symbols) continue;
    const Value *value = slot_on_host(capture->context, input->value);
    situation_find(situation, input->value)->contents = arena_copy(situation->arena, value->data, value->bytes);
  }
}

bool station_specialize(Context *context, Station *station, const Use *use) {
  return site_specialize(context->session->variants, station->site, station->version, capture_constants,
                         &(Capture){context, station, use, false});
}
