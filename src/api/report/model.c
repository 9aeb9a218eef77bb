// The report of what a model file holds.
#include <string.h>

#include "api/report/report.h"
#include "generate/decoder.h"
#include "onnx/lower/segment.h"

void report_tensor_type(Json *json, const OnnxType *type) {
  json_string(json, "type", type->element == DT_NONE ? NULL : dtype_name(type->element));
  if (type->rank < 0) {
    json_string(json, "shape", NULL);
    return;
  }
  json_open(json, "shape", '[');
  for (int axis = 0; axis < type->rank; axis++) {
    if (type->sizes[axis] >= 0)
      json_integer(json, NULL, type->sizes[axis]);
    else
      json_string(json, NULL, type->symbols[axis]);
  }
  json_close(json, ']');
}

typedef enum PortRole { ROLE_INPUT, ROLE_OVERRIDABLE, ROLE_OUTPUT } PortRole;

static void write_ports(Json *json, const char *key, const OnnxModel *model, PortRole role) {
  const OnnxGraph *graph = model->graph;
  bool of_inputs = role != ROLE_OUTPUT;
  Ports ports = of_inputs ? ports_create(json->text.arena, model, graph->inputs, graph->input_count)
                          : ports_create(json->text.arena, model, graph->outputs, graph->output_count);
  json_open(json, key, '[');
  for (const Port *port = ports.items; port < ports.items + ports.count; port++) {
    if (of_inputs && port->has_default != (role == ROLE_OVERRIDABLE)) continue;
    const OnnxType *type = &port->declared;
    json_open(json, NULL, '{');
    json_string(json, "name", port->name);
    json_string(json, "kind", onnx_kind_name(type));
    if (type->key) json_string(json, "key_type", dtype_name(type->key));
    json_boolean(json, "optional", type->is_optional);
    report_tensor_type(json, type);
    int producer = model->values.items[port->value].producer;
    if (producer >= 0) {
      json_string(json, "node", graph->nodes[producer].name);
      json_string(json, "op", graph->nodes[producer].op);
    }
    json_close(json, '}');
  }
  json_close(json, ']');
}

typedef struct OperatorCount {
  const char *name;
  int64_t count;
} OperatorCount;

typedef struct Census {
  Arena *arena;
  Table by_name;
  LIST(OperatorCount *) tallies;
  int64_t nodes;
} Census;

static void count_node(Census *census, const OnnxNode *node) {
  const char *name = *node->domain ? arena_printf(census->arena, "%s.%s", node->domain, node->op) : node->op;
  OperatorCount *tally = table_get(&census->by_name, name, strlen(name));
  if (!tally) {
    tally = NEW(census->arena, OperatorCount, 1);
    tally->name = name;
    table_put(census->arena, &census->by_name, name, strlen(name), tally);
    LIST_PUSH(census->arena, &census->tallies, tally);
  }
  tally->count++;
  census->nodes++;
}

static void count_nodes(Census *census, const OnnxGraph *graph) {
  for (int i = 0; i < graph->node_count; i++) {
    const OnnxNode *node = &graph->nodes[i];
    count_node(census, node);
    for (int k = 0; k < node->attribute_count; k++)
      if (node->attributes[k].graph) count_nodes(census, node->attributes[k].graph);
  }
}

static void write_contents(Json *json, const OnnxModel *model) {
  Census census = {.arena = json->text.arena};
  count_nodes(&census, model->graph);
  json_integer(json, "nodes", census.nodes);
  json_integer(json, "initializer_bytes", (int64_t)onnx_initializer_bytes(model));
  json_open(json, "operators", '{');
  for (int i = 0; i < census.tallies.count; i++)
    json_integer(json, census.tallies.items[i]->name, census.tallies.items[i]->count);
  json_close(json, '}');
}

static void write_unsupported(Json *json, const OnnxModel *model) {
  Text lines = {.arena = json->text.arena};
  onnx_list_unsupported(model, &lines);
  json_open(json, "unsupported", '[');
  for (const char *line = text_string(&lines); *(line += strspn(line, " \n"));) {
    int length = (int)strcspn(line, "\n");
    json_string(json, NULL, arena_printf(lines.arena, "%.*s", length, line));
    line += length;
  }
  json_close(json, ']');
}

typedef struct DecoderReport {
  Json *json;
  const OnnxModel *model;
} DecoderReport;

static void write_shape(const DecoderReport *report, int value, TensorType type) {
  json_open(report->json, report->model->values.items[value].name, '[');
  for (int axis = 0; axis < type.rank; axis++) json_integer(report->json, NULL, type.sizes[axis]);
  json_close(report->json, ']');
}

// It fails, if at all, before it has written anything.
static void write_decoder(Arena *scratch, void *context) {
  enum { TYPICAL_TOKENS = 128 };
  const DecoderReport *report = context;
  Json *json = report->json;
  Decoder decoder = decoder_recognize(scratch, report->model);
  int64_t past = MIN(decoder.position_limit ? decoder.position_limit : TYPICAL_TOKENS, TYPICAL_TOKENS) - 1;
  json_open(json, "decoder", '{');
  json_integer(json, "vocabulary", decoder.vocabulary);
  json_open(json, "shapes", '{');
  for (const DecoderInput *input = decoder.inputs.items; input < decoder.inputs.items + decoder.inputs.count; input++)
    write_shape(report, input->value, decoder_input_type(report->model, *input, past, 1));
  for (const DecoderCache *cache = decoder.caches.items; cache < decoder.caches.items + decoder.caches.count; cache++)
    write_shape(report, cache->past, decoder_cache_type(cache, MAX(past, cache->window)));
  json_close(json, '}');
  json_open(json, "shared_caches", '{');
  const OnnxValue *values = report->model->values.items;
  for (const DecoderCache *cache = decoder.caches.items; cache < decoder.caches.items + decoder.caches.count; cache++)
    if (cache->kind == CACHE_SHARED) json_string(json, values[cache->past].name, values[cache->present].name);
  json_close(json, '}');
  json_close(json, '}');
}

static void write_decoder_if_any(Json *json, const OnnxModel *model) {
  Error error;
  if (!try_with_scratch_arena(write_decoder, &(DecoderReport){json, model}, &error) && error.code == ERROR_MEMORY)
    rethrow(&error);
}

static const char *or_empty(const char *text) { return text ? text : ""; }

void report_model(Json *json, const OnnxModel *model, const Engine *engine) {
  json_string(json, "producer", or_empty(model->producer));
  json_string(json, "graph", or_empty(model->graph->name));
  json_string(json, "domain", or_empty(model->domain));
  json_string(json, "description", or_empty(model->description));
  json_string(json, "graph_description", or_empty(model->graph_description));
  json_integer(json, "ir_version", model->ir_version);
  json_integer(json, "version", model->version);
  json_open(json, "metadata", '{');
  for (int i = 0; i < model->metadata.count; i++)
    json_string(json, or_empty(model->metadata.items[i].key), or_empty(model->metadata.items[i].value));
  json_close(json, '}');
  write_ports(json, "inputs", model, ROLE_INPUT);
  write_ports(json, "overridable", model, ROLE_OVERRIDABLE);
  write_ports(json, "outputs", model, ROLE_OUTPUT);
  write_contents(json, model);
  write_unsupported(json, model);
  write_decoder_if_any(json, model);
  report_engine(json, model, engine);
}
