// The types and shapes that lowering finds for a model's outputs, with no run: as ports, and as a report.
#include <string.h>

#include "api/api.h"
#include "api/report/report.h"
#include "onnx/lower/segment.h"

// Lowering needs a value for each open size, and may take either side of a comparison with it. So a size counts as
// fixed only if it is the same for a large and for a small value.
enum { LARGE_SIZE = 256, SMALL_SIZE = 32 };

typedef struct ShapeProbe {
  Arena *arena;
  const Session *session;
  int64_t open_size;
  LiveValue **live; // by the model's numbers for its values
  OnnxType *types;  // of the outputs
} ShapeProbe;

static bool describe(void *context, int value, LiveValue *live) {
  const LiveValue *known = ((const ShapeProbe *)context)->live[value];
  if (known) *live = *known;
  return known;
}

static const void *refuse_contents(void *context, int value) {
  (void)context, (void)value;
  fail(ERROR_INTERNAL, "the contents of a value are known only in a run");
}

static void add_input(ShapeProbe *probe, const Port *port) {
  const OnnxType *type = &port->required;
  if (type->rank < 0 || !type->element) fail(ERROR_MODEL, "an input has no type or no shape");
  LiveValue *live = probe->live[port->value] = NEW(probe->arena, LiveValue, 1);
  *live = (LiveValue){.is_tensor = !type->is_sequence && !type->key, .type = type->element, .rank = type->rank};
  for (int axis = 0; axis < type->rank; axis++) {
    live->sizes[axis] = type->sizes[axis] < 0 ? probe->open_size : type->sizes[axis];
    live->symbols[axis] = port->symbols[axis];
  }
}

// The name of an input's size that equals this one, or NULL.
static const char *symbol_for(const ShapeProbe *probe, const Segment *segment, Dim size) {
  for (const SegmentInput *input = segment->inputs.items; input < segment->inputs.items + segment->inputs.count;
       input++)
    for (int axis = 0; axis < input->shape.rank; axis++) {
      const char *symbol = probe->live[input->value]->symbols[axis];
      if (symbol && *symbol && dim_same(input->shape.dims[axis], size)) return symbol;
    }
  return NULL;
}

static OnnxType type_of(const ShapeProbe *probe, const Segment *segment, const SegmentOutput *output) {
  OnnxType type = {.element = output->type, .rank = output->shape.rank};
  for (int axis = 0; axis < type.rank; axis++) {
    Dim size = output->shape.dims[axis];
    type.sizes[axis] = dim_is_const(size) ? size.constant : -1;
    type.symbols[axis] = dim_is_const(size) ? NULL : symbol_for(probe, segment, size);
  }
  return type;
}

// What follows the first segment depends on data.
static void lower_first_segment(void *context) {
  ShapeProbe *probe = context;
  const Session *session = probe->session;
  for (int i = 0; i < session->needed_inputs.count; i++) add_input(probe, session->needed_inputs.items[i]);
  SegmentRequest request = {session->model, session->model->graph, 0, probe, describe, refuse_contents, NULL};
  const Segment *segment = segment_lower(probe->arena, &request);
  for (int i = 0; i < segment->outputs.count; i++)
    for (int k = 0; k < session->outputs.count; k++)
      if (session->outputs.items[k].value == segment->outputs.items[i].value)
        probe->types[k] = type_of(probe, segment, &segment->outputs.items[i]);
}

// An output's element type stays DT_NONE if it was not found.
static const OnnxType *try_size(Arena *arena, const Session *session, int64_t open_size) {
  ShapeProbe probe = {arena, session, open_size, NEW(arena, LiveValue *, session->model->values.count),
                      NEW(arena, OnnxType, session->outputs.count)};
  Error ignored;
  if (session->model->graph->node_count) try_call(lower_first_segment, &probe, &ignored);
  return probe.types;
}

static OnnxType common_type(const OnnxType *large, const OnnxType *small) {
  OnnxType type = large->element ? *large : *small;
  bool has_both = large->element && small->element;
  if (!type.element || (has_both && large->rank != small->rank)) type.rank = -1;
  for (int axis = 0; axis < type.rank; axis++) {
    if (!has_both || large->sizes[axis] != small->sizes[axis]) type.sizes[axis] = -1;
    if (!has_both || large->symbols[axis] != small->symbols[axis]) type.symbols[axis] = NULL;
  }
  return type;
}

void report_outputs(Json *json, const Session *session) {
  const OnnxType *large = try_size(json->text.arena, session, LARGE_SIZE);
  const OnnxType *small = try_size(json->text.arena, session, SMALL_SIZE);
  json_open(json, "outputs", '[');
  for (int i = 0; i < session->outputs.count; i++) {
    OnnxType type = common_type(&large[i], &small[i]);
    json_open(json, NULL, '{');
    json_string(json, "name", session->outputs.items[i].name);
    report_tensor_type(json, &type);
    json_close(json, '}');
  }
  json_close(json, ']');
}

struct tercel_ports {
  Arena *arena;
  const Session *session;
  Port *items;
};

static void complete_ports(Arena *scratch, void *context) {
  const tercel_ports *ports = context;
  const OnnxType *large = NULL, *small = NULL;
  for (int i = 0; i < ports->session->outputs.count; i++) {
    OnnxType *type = &ports->items[i].required;
    if ((type->element && type->rank >= 0) || type->is_sequence || type->key) continue;
    if (!large)
      large = try_size(scratch, ports->session, LARGE_SIZE), small = try_size(scratch, ports->session, SMALL_SIZE);
    OnnxType found = common_type(&large[i], &small[i]);
    if (!type->element) type->element = found.element;
    if (type->rank < 0) {
      type->rank = found.rank;
      memcpy(type->sizes, found.sizes, sizeof found.sizes);
      memcpy(type->symbols, found.symbols, sizeof found.symbols);
    }
    ports->items[i].declared = *type;
  }
}

static void infer_outputs(Arena *arena, void *context, void *result) {
  const Session *session = context;
  REQUIRE_ARGUMENT(session, "the session");
  tercel_ports *ports = NEW(arena, tercel_ports, 1);
  *ports = (tercel_ports){arena, session,
                          arena_copy(arena, session->outputs.items, (size_t)session->outputs.count * sizeof(Port))};
  with_scratch_arena(complete_ports, ports);
  *(tercel_ports **)result = ports;
}

tercel_error *tercel_session_infer_outputs(const tercel_session *session, tercel_ports **outputs) {
  if (outputs) *outputs = NULL;
  return api_create(infer_outputs, (void *)session, (void *)outputs);
}

const tercel_port *tercel_ports_item(const tercel_ports *ports, size_t index) {
  return index < (size_t)ports->session->outputs.count ? &ports->items[index] : NULL;
}

void tercel_ports_release(tercel_ports *ports) {
  if (ports) arena_destroy(ports->arena);
}
