// Reads ModelProto: resolves names to numbers, inlines the model's functions and turns Constant nodes into
// initialisers.
#include "onnx/read/model.h"

#include <string.h>

#include "onnx/lower/operators.h"
#include "onnx/read/dataflow.h"
#include "onnx/read/formats.h"
#include "onnx/read/learned.h"
#include "onnx/read/reader.h"
#include "onnx/read/relocate.h"

// A level of subgraphs takes about 16 KB of the stack, of which a Windows thread has 1 MB.
enum { MAX_NESTING = 32, MAX_NODES = 1 << 19, MAX_INLINED_BYTES = 1 << 30 };

static void read_nodes(Reader *reader, NameScope *scope, BytesList messages);

const OnnxValue *onnx_weight(const OnnxModel *model, const char *name) {
  const int *value = table_get(&model->weights, name, strlen(name));
  return value ? &model->values.items[*value] : NULL;
}

uint64_t onnx_initializer_bytes(const OnnxModel *model) {
  uint64_t bytes = 0;
  for (int i = 0; i < model->values.count; i++)
    if (model->values.items[i].initializer) bytes += model->values.items[i].initializer->data.size;
  return bytes;
}

int new_value(Reader *reader, const NameScope *scope, const char *name) {
  LIST_PUSH(reader->arena, &reader->model->values,
            (OnnxValue){.name = name, .graph = scope->graph, .producer = -1, .last_use = -1});
  return reader->model->values.count - 1;
}

static const int *find_local(const NameScope *scope, Bytes name) {
  return table_get(&scope->names, name.data, name.size);
}

static void bind_name(Reader *reader, NameScope *scope, Bytes name, int value) {
  table_put(reader->scratch, &scope->names, name.data, name.size, arena_copy(reader->scratch, &value, sizeof value));
}

static int declare(Reader *reader, NameScope *scope, Bytes name) {
  const int *known = find_local(scope, name);
  if (known) return *known;
  int value = new_value(reader, scope, (const char *)bytes_terminated(reader->arena, name).data);
  bind_name(reader, scope, name, value);
  return value;
}

static int resolve(const NameScope *scope, Bytes name, const char *user) {
  for (; scope; scope = scope->outer)
    if (find_local(scope, name)) return *find_local(scope, name);
  fail(ERROR_MODEL, "'%s' needs the value '%.*s', which no input, initialiser or node provides", user,
       (int)MIN(name.size, 500), (const char *)name.data);
}

static const char *read_domain(Arena *arena, Bytes message, int field) {
  const char *domain = proto_string(arena, message, field);
  return strcmp(domain, "ai.onnx") ? domain : "";
}

static int bounded_opset(int64_t version) { return (int)MIN(MAX(version, 0), INT32_MAX); }

// Of a domain that is imported twice, the highest version counts, as onnx.proto says.
static Table read_opsets(Reader *reader, Bytes message, int field) {
  BytesList imports = proto_all(reader->scratch, message, field);
  int *versions = NEW(reader->scratch, int, imports.count);
  Table opsets = {0};
  for (int i = 0; i < imports.count; i++) {
    const char *domain = read_domain(reader->scratch, imports.items[i], OPSET_DOMAIN);
    versions[i] = bounded_opset(proto_integer(imports.items[i], OPSET_VERSION, 0));
    int *earlier = table_get(&opsets, domain, strlen(domain));
    if (earlier)
      *earlier = MAX(*earlier, versions[i]);
    else
      table_put(reader->scratch, &opsets, domain, strlen(domain), &versions[i]);
  }
  return opsets;
}

static int find_opset(const Table *opsets, const char *domain, int fallback) {
  const int *version = table_get(opsets, domain, strlen(domain));
  return version ? *version : fallback;
}

void add_unary_node(Reader *reader, NameScope *scope, OnnxNode node, int input, int output) {
  const int *ends = arena_copy(reader->arena, (int[]){input, output}, 2 * sizeof(int));
  node.opset = MAX(node.opset, 1);
  node.input_count = node.output_count = 1;
  node.inputs = ends;
  node.outputs = ends + 1;
  LIST_PUSH(reader->scratch, scope->nodes, node);
}

static void add_identity(Reader *reader, NameScope *scope, int input, int output) {
  OnnxNode node = {.name = value_at(reader, output)->name, .op = "Identity", .domain = ""};
  add_unary_node(reader, scope, node, input, output);
}

static int deeper(const NameScope *scope) {
  if (scope->depth == MAX_NESTING) fail(ERROR_MODEL, "subgraphs or functions nest more than %d deep", MAX_NESTING);
  return scope->depth + 1;
}

static void inline_call(Reader *reader, NameScope *caller, OnnxNode *call, Bytes function) {
  if (function.size > MAX_INLINED_BYTES - reader->inlined_bytes)
    fail(ERROR_UNSUPPORTED, "the model's calls of functions expand to more than %d bytes", MAX_INLINED_BYTES);
  reader->inlined_bytes += function.size;
  NameScope scope = {.graph = caller->graph, .nodes = caller->nodes, .call = call, .depth = deeper(caller)};
  scope.opsets = read_opsets(reader, function, FUNCTION_OPSETS);
  add_attributes(reader, &scope, call, proto_all(reader->scratch, function, FUNCTION_DEFAULTS));
  BytesList inputs = proto_all(reader->scratch, function, FUNCTION_INPUTS);
  BytesList outputs = proto_all(reader->scratch, function, FUNCTION_OUTPUTS);
  if (call->input_count > inputs.count || call->output_count > outputs.count)
    fail(ERROR_MODEL, "node '%s' has more inputs or outputs than the function %s", call->name, call->op);
  for (int i = 0; i < inputs.count; i++)
    bind_name(reader, &scope, inputs.items[i], i < call->input_count ? call->inputs[i] : -1);
  read_nodes(reader, &scope, proto_all(reader->scratch, function, FUNCTION_NODES));
  for (int i = 0; i < call->output_count; i++)
    if (call->outputs[i] >= 0)
      add_identity(reader, caller, resolve(&scope, outputs.items[i], call->op), call->outputs[i]);
}

static const char *function_key(Reader *reader, const char *domain, const char *name, const char *overload) {
  return arena_printf(reader->scratch, "%s %s %s", domain, name, overload);
}

static const int *resolve_all(Reader *reader, const NameScope *scope, BytesList names, const char *user) {
  int *values = NEW(reader->arena, int, names.count);
  for (int i = 0; i < names.count; i++) values[i] = names.items[i].size ? resolve(scope, names.items[i], user) : -1;
  return values;
}

static void read_node(Reader *reader, NameScope *scope, Bytes message) {
  if (++reader->node_count > MAX_NODES) fail(ERROR_UNSUPPORTED, "the model has more than %d nodes", MAX_NODES);
  BytesList inputs = proto_all(reader->scratch, message, NODE_INPUTS);
  BytesList outputs = proto_all(reader->scratch, message, NODE_OUTPUTS);
  OnnxNode node = {.name = proto_string(reader->arena, message, NODE_NAME),
                   .op = proto_string(reader->arena, message, NODE_OP),
                   .domain = read_domain(reader->arena, message, NODE_DOMAIN),
                   .input_count = inputs.count,
                   .output_count = outputs.count};
  node.is_unchecked = reader->tensors.file.is_unchecked;
  // Before IR 3, files had no imports. ONNX Runtime's optimiser may omit that of its own domain, which has one version.
  int implied = reader->model->ir_version < 3 || node.is_unchecked || !strcmp(node.domain, MICROSOFT_DOMAIN);
  node.opset = find_opset(&scope->opsets, node.domain, find_opset(&reader->opsets, node.domain, implied));
  node.outputs = resolve_all(reader, scope, outputs, node.name);
  if (!*node.name && outputs.count && node.outputs[0] >= 0) node.name = value_at(reader, node.outputs[0])->name;
  if (!*node.name) node.name = arena_printf(reader->arena, "%s_%d", node.op, reader->node_count);
  node.inputs = resolve_all(reader, scope, inputs, node.name);
  add_attributes(reader, scope, &node, proto_all(reader->scratch, message, NODE_ATTRIBUTES));

  const char *key = function_key(reader, node.domain, node.op, proto_string(reader->scratch, message, NODE_OVERLOAD));
  const Bytes *function = table_get(&reader->functions, key, strlen(key));
  if (function) {
    inline_call(reader, scope, &node, *function);
  } else if (!*node.domain && !strcmp(node.op, "Constant")) {
    const OnnxTensor *tensor = constant_tensor(reader, &node);
    value_at(reader, node.outputs[0])->initializer = tensor;
  } else {
    for (int i = 0; i < node.attribute_count; i++)
      if (node.attributes[i].tensor) keep_tensor(node.attributes[i].tensor);
    add_hidden_inputs(reader, scope, &node);
    LIST_PUSH(reader->scratch, scope->nodes, node);
  }
}

static const int *placeholders(Arena *arena, Bytes message, int field, int *count) {
  BytesList names = proto_all(arena, message, field);
  int *values = NEW(arena, int, names.count);
  *count = names.count;
  for (int i = 0; i < names.count; i++) values[i] = names.items[i].size ? 0 : -1;
  return values;
}

OnnxNode onnx_read_lone_node(Arena *arena, Bytes node_proto, int64_t opset) {
  OnnxNode node = {.name = proto_string(arena, node_proto, NODE_NAME),
                   .op = proto_string(arena, node_proto, NODE_OP),
                   .domain = read_domain(arena, node_proto, NODE_DOMAIN),
                   .opset = bounded_opset(opset)};
  node.inputs = placeholders(arena, node_proto, NODE_INPUTS, &node.input_count);
  node.outputs = placeholders(arena, node_proto, NODE_OUTPUTS, &node.output_count);
  add_attributes(&(Reader){.arena = arena, .scratch = arena}, &(NameScope){0}, &node,
                 proto_all(arena, node_proto, NODE_ATTRIBUTES));
  return node;
}

// Outputs are declared first because files do not always list nodes in an order that runs.
static void read_nodes(Reader *reader, NameScope *scope, BytesList messages) {
  for (int n = 0; n < messages.count; n++) {
    BytesList outputs = proto_all(reader->scratch, messages.items[n], NODE_OUTPUTS);
    for (int i = 0; i < outputs.count; i++) {
      Bytes name = outputs.items[i];
      if (!name.size) continue;
      if (find_local(scope, name))
        fail(ERROR_MODEL, "the value '%.*s' is defined twice", (int)MIN(name.size, 500), (const char *)name.data);
      declare(reader, scope, name);
    }
  }
  for (int n = 0; n < messages.count; n++) read_node(reader, scope, messages.items[n]);
}

static void read_initializers(Reader *reader, NameScope *scope, BytesList messages,
                              OnnxTensor (*read)(TensorSource *, Bytes), bool are_main) {
  for (int i = 0; i < messages.count; i++) {
    OnnxTensor declared = read(&reader->tensors, messages.items[i]);
    // What the caller replaces must not shape the graph, as the switch of a Dropout would.
    if (are_main && table_get(&reader->tensors.file.replaced, declared.name, strlen(declared.name)))
      declared.data.size = 0;
    const OnnxTensor *tensor = kept(reader, declared);
    int value = declare(reader, scope, (Bytes){(const uint8_t *)tensor->name, strlen(tensor->name)});
    value_at(reader, value)->initializer = tensor;
    value_at(reader, value)->is_main_initializer |= are_main;
    if (are_main)
      table_put(reader->arena, &reader->model->weights, tensor->name, strlen(tensor->name),
                arena_copy(reader->arena, &value, sizeof value));
  }
}

static void read_inputs(Reader *reader, NameScope *scope, BytesList infos) {
  int *inputs = NEW(reader->arena, int, infos.count);
  for (int i = 0; i < infos.count; i++) {
    inputs[i] = declare(reader, scope, proto_bytes(infos.items[i], INFO_NAME));
    value_at(reader, inputs[i])->type = read_type(reader, proto_message(reader->scratch, infos.items[i], INFO_TYPE));
  }
  scope->graph->inputs = inputs;
  scope->graph->input_count = infos.count;
}

// Up to IR 3 a subgraph lists its initialisers among its inputs, although its node passes nothing for them.
static void drop_initialized_inputs(Reader *reader, OnnxGraph *graph) {
  int *inputs = NEW(reader->arena, int, graph->input_count), count = 0;
  for (int i = 0; i < graph->input_count; i++)
    if (!value_at(reader, graph->inputs[i])->initializer) inputs[count++] = graph->inputs[i];
  graph->inputs = inputs;
  graph->input_count = count;
}

// An output that is a constant or an outer value gets a node, so that a run makes it like any other.
static void read_outputs(Reader *reader, NameScope *scope, BytesList infos) {
  int *outputs = NEW(reader->arena, int, infos.count);
  for (int i = 0; i < infos.count; i++) {
    int value = outputs[i] = resolve(scope, proto_bytes(infos.items[i], INFO_NAME), "the graph's output");
    if (value < 0) fail(ERROR_MODEL, "an output of graph '%s' is an argument that is left out", scope->graph->name);
    if (value_at(reader, value)->initializer || value_at(reader, value)->graph != scope->graph) {
      outputs[i] = new_value(reader, scope, value_at(reader, value)->name);
      add_identity(reader, scope, value, outputs[i]);
    }
    OnnxValue *output = value_at(reader, outputs[i]);
    if (!output->type) output->type = read_type(reader, proto_message(reader->scratch, infos.items[i], INFO_TYPE));
  }
  scope->graph->outputs = outputs;
  scope->graph->output_count = infos.count;
}

const OnnxGraph *read_graph(Reader *reader, const NameScope *outer, Bytes message) {
  Arena *scratch = reader->scratch;
  OnnxNodeList nodes = {0};
  OnnxGraph *graph = NEW(reader->arena, OnnxGraph, 1);
  graph->name = proto_string(reader->arena, message, GRAPH_NAME);
  NameScope scope = {.outer = outer, .graph = graph, .nodes = &nodes, .opsets = outer->opsets, .call = outer->call};
  scope.depth = deeper(outer);
  read_inputs(reader, &scope, proto_all(scratch, message, GRAPH_INPUTS));
  read_initializers(reader, &scope, proto_all(scratch, message, GRAPH_INITIALIZERS), read_tensor, !outer->graph);
  read_initializers(reader, &scope, proto_all(scratch, message, GRAPH_SPARSE_INITIALIZERS), read_sparse_tensor, false);
  if (outer->graph) drop_initialized_inputs(reader, graph);
  read_nodes(reader, &scope, proto_all(scratch, message, GRAPH_NODES));
  read_outputs(reader, &scope, proto_all(scratch, message, GRAPH_OUTPUTS));
  graph->nodes = nodes.items;
  graph->node_count = nodes.count;
  dataflow_order(reader->arena, scratch, reader->model, graph);
  return graph;
}

static void check_is_model(Bytes bytes) {
  if (!bytes.size) fail(ERROR_MODEL, "the model is empty (0 bytes)");
  if (!proto_has(bytes, MODEL_GRAPH)) fail(ERROR_MODEL, "truncated or not in ONNX's format: it has no graph");
}

static void read_functions(Reader *reader) {
  Arena *scratch = reader->scratch;
  BytesList functions = proto_all(scratch, reader->bytes, MODEL_FUNCTIONS);
  for (int i = 0; i < functions.count; i++) {
    Bytes *function = &functions.items[i];
    const char *key = function_key(reader, read_domain(scratch, *function, FUNCTION_DOMAIN),
                                   proto_string(scratch, *function, FUNCTION_NAME),
                                   proto_string(scratch, *function, FUNCTION_OVERLOAD));
    table_put(scratch, &reader->functions, key, strlen(key), function);
  }
}

static void read_model(Arena *scratch, void *context) {
  Reader *reader = context;
  Arena *arena = reader->arena;
  Bytes bytes = reader->bytes;
  onnx_keep_structure(&reader->tensors.file);
  check_is_model(bytes);
  reader->scratch = reader->tensors.scratch = scratch;
  OnnxModel *model = reader->model = NEW(arena, OnnxModel, 1);
  model->values.items = NEW(arena, OnnxValue, 0); // Loops add the count to it, which C forbids for NULL.
  model->producer = proto_string(arena, bytes, MODEL_PRODUCER);
  model->domain = proto_string(arena, bytes, MODEL_DOMAIN);
  model->description = proto_string(arena, bytes, MODEL_DESCRIPTION);
  Bytes graph = proto_message(arena, bytes, MODEL_GRAPH);
  model->graph_description = proto_string(arena, graph, GRAPH_DESCRIPTION);
  model->ir_version = proto_integer(bytes, MODEL_IR_VERSION, 0);
  model->version = proto_integer(bytes, MODEL_VERSION, 0);
  BytesList metadata = proto_all(scratch, bytes, MODEL_METADATA);
  for (int i = 0; i < metadata.count; i++)
    LIST_PUSH(arena, &model->metadata,
              (OnnxProperty){proto_string(arena, metadata.items[i], ENTRY_KEY),
                             proto_string(arena, metadata.items[i], ENTRY_VALUE)});
  reader->opsets = read_opsets(reader, bytes, MODEL_OPSETS);
  if (!reader->opsets.count && model->ir_version >= 3)
    fail(ERROR_MODEL, "truncated or not in ONNX's format: it imports no opset");
  read_functions(reader);
  model->graph = read_graph(reader, &(NameScope){0}, graph);
  dataflow_find_repeatable(scratch, model);
  onnx_find_weights(arena, scratch, model);
}

static void read_in_scratch(void *reader) { with_scratch_arena(read_model, reader); }

OnnxModel *onnx_read(Arena *arena, const OnnxFile *file) {
  Reader reader = {.arena = arena, .bytes = file->bytes, .tensors = {.arena = arena, .file = *file}};
  Error error;
  if (!try_call(read_in_scratch, &reader, &error)) {
    const char *format = error.code == ERROR_MODEL ? format_description(file->bytes) : NULL;
    if (format) fail(ERROR_MODEL, "not in ONNX's format: it is %s", format);
    rethrow(&error);
  }
  reader.model->sources = reader.tensors.paths;
  if (file->path) LIST_PUSH(arena, &reader.model->sources, file->path);
  reader.model->last_tensor_number = (unsigned)reader.tensors.numbers.count;
  return reader.model;
}

OnnxFile onnx_open_file(Arena *arena, const char *path) {
  OnnxFile file = {.path = arena_printf(arena, "%s", path)};
  file.lazy = lazy_file_open(arena, path, &file.bytes);
  return file;
}
