// EPContext nodes, which hold a Tercel engine or name its file.
#include <limits.h>

#include "paths.h"
#include "provider.h"

#define OPERATOR "EPContext"
#define OPERATOR_DOMAIN "com.microsoft"
#define CONTENTS "ep_cache_context"

static Bytes read_attribute(Task *task, const OrtNode *node, const char *name, OrtOpAttrType type) {
  const OrtOpAttr *attribute = NULL;
  if (!task->status && !ORT_CALL(task, Node_GetAttributeByName(node, name, &attribute))) task_clear_failure(task);
  return attribute ? attribute_read(task, attribute, type) : (Bytes){"", 0};
}

bool ep_context_is_ours(Task *task, const OrtNode *node) {
  NodeNames names = node_names(task, node);
  return !strcmp(names.op, OPERATOR) && !strcmp(names.domain, OPERATOR_DOMAIN) &&
         !strcmp(read_attribute(task, node, "source", ORT_OP_ATTR_STRING).data, PROVIDER_NAME);
}

static const char *model_path(Task *task, const OrtGraph *graph) {
  const ORTCHAR_T *path = NULL;
  return ORT_CALL(task, Graph_GetModelPath(graph, &path)) && path ? path_from_native(task, path) : "";
}

static void require_place(Task *task, const char *model) {
  if (!*model)
    task_fail(task, ORT_INVALID_ARGUMENT, "an engine beside a model in memory needs ep.context_file_path to be set");
}

tercel_session *ep_context_open(Task *task, const ExecutionProvider *provider, const OrtGraph *graph,
                                const OrtNode *node, const tercel_options *options) {
  tercel_session *session = NULL;
  Bytes contents = read_attribute(task, node, CONTENTS, ORT_OP_ATTR_STRING);
  Bytes mode = read_attribute(task, node, "embed_mode", ORT_OP_ATTR_INT);
  if (mode.size != sizeof(int64_t) || *(const int64_t *)mode.data) {
    (void)TERCEL_CALL(task, tercel_session_open_memory(contents.data, contents.size, options, &session));
    return session;
  }
  const char *model = model_path(task, graph), *name = contents.data;
  if (!*model) model = config_text(provider, "ep.context_file_path");
  require_place(task, model);
  (void)TERCEL_CALL(task, tercel_check_location(model, name));
  const char *path = task_text(task, "%.*s%s", (int)(path_name(model) - model), model, name);
  (void)TERCEL_CALL(task, tercel_session_open(path, options, &session));
  return session;
}

static const char **names_of(Task *task, Values values) {
  const char **names = task_scratch(task, values.count, sizeof *names);
  for (size_t i = 0; names && i < values.count; i++) names[i] = value_name(task, values.items[i]);
  return names;
}

static OrtNode *create_node(Task *task, const char *name, const OrtNode *fused, Bytes contents, int64_t is_embedded) {
  enum { COUNT = 5 };
  OrtOpAttr *attributes[COUNT] = {0};
  const char *version = tercel_version();
  if (contents.size > INT_MAX) task_fail(task, ORT_INVALID_ARGUMENT, "an engine above 2 GB cannot be embedded");
  (void)ORT_CALL(task, CreateOpAttr(CONTENTS, contents.data, (int)contents.size, ORT_OP_ATTR_STRING, &attributes[0]));
  (void)ORT_CALL(task, CreateOpAttr("embed_mode", &is_embedded, 1, ORT_OP_ATTR_INT, &attributes[1]));
  (void)ORT_CALL(task, CreateOpAttr("main_context", &(int64_t){1}, 1, ORT_OP_ATTR_INT, &attributes[2]));
  (void)ORT_CALL(task,
                 CreateOpAttr("source", PROVIDER_NAME, sizeof PROVIDER_NAME - 1, ORT_OP_ATTR_STRING, &attributes[3]));
  (void)ORT_CALL(task,
                 CreateOpAttr("ep_sdk_version", version, (int)strlen(version), ORT_OP_ATTR_STRING, &attributes[4]));
  Values inputs = node_inputs(task, fused), outputs = node_outputs(task, fused);
  const char **input_names = names_of(task, inputs), **output_names = names_of(task, outputs);
  OrtNode *node = NULL;
  (void)ORT_CALL(task, GetModelEditorApi()->CreateNode(OPERATOR, OPERATOR_DOMAIN, name, input_names, inputs.count,
                                                       output_names, outputs.count, attributes, COUNT, &node));
  for (int i = 0; i < COUNT; i++) // ONNX Runtime clears those that it has taken
    if (attributes[i]) task->api->ReleaseOpAttr(attributes[i]);
  return node;
}

// The context model's path without its extension; "" if it goes to memory.
static const char *output_stem(Task *task, const ExecutionProvider *provider, const OrtGraph *graph) {
  const char *given = config_text(provider, "ep.context_file_path"), *path = *given ? given : model_path(task, graph);
  const char *dot = strrchr(path_name(path), '.');
  return task_text(task, "%.*s%s", (int)(dot ? (size_t)(dot - path) : strlen(path)), path,
                   *given || !*path ? "" : "_ctx");
}

tercel_session *ep_context_write(Task *task, const ExecutionProvider *provider, const OrtGraph *graph,
                                 const OrtNode *fused, Bytes model, tercel_options *options, OrtNode **node) {
  bool is_embedded = !strcmp(config_text(provider, "ep.context_embed_mode"), "1");
  const char *name =
      task_text(task, "%s%s", config_text(provider, "ep.context_node_name_prefix"), node_names(task, fused).name);
  const char *stem = output_stem(task, provider, graph);
  if (!is_embedded) require_place(task, stem);
  const char *path =
      is_embedded ? path_create_temporary(task) : task_text(task, "%s_%s.tercel", stem, node_names(task, fused).name);
  (void)TERCEL_CALL(task, tercel_check_output(path, NULL, 1, (const char *[]){model_path(task, graph)}));
  options_add_hints(task, provider, fused, options);
  (void)TERCEL_CALL(task, tercel_options_add_file(options, "model", model.data, model.size));
  (void)TERCEL_CALL(task, tercel_compile("model", options, path));

  tercel_session *session = NULL;
  tercel_options *plain = options_for_session(task, provider, fused);
  Bytes contents = is_embedded ? path_take_file(task, path) : (Bytes){(char *)path_name(path), strlen(path_name(path))};
  (void)TERCEL_CALL(task, is_embedded ? tercel_session_open_memory(contents.data, contents.size, plain, &session)
                                      : tercel_session_open(path, plain, &session));
  tercel_options_release(plain);
  *node = create_node(task, name, fused, contents, is_embedded);
  return session;
}
