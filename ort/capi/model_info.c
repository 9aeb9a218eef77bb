// What a session says of its model: inputs, outputs, overridable initialisers and metadata.
#include "capi.h"

typedef const tercel_port *PortAt(const tercel_session *session, size_t index);

static const tercel_port *overridable_at(const tercel_session *session, size_t index) {
  const tercel_port *port;
  for (size_t i = 0; (port = tercel_session_declared_input(session, i)); i++)
    if (tercel_port_has_default(port) && !index--) break;
  return port;
}

static OrtStatus *count_ports(const OrtSession *session, PortAt *port_at, size_t *out) {
  Task task = NEW_TASK;
  const Instance *instance = session_instance(&task, session);
  for (*out = 0; instance && port_at(instance->session, *out);) ++*out;
  return task_finish(&task);
}

static const tercel_port *find_port(Task *task, const OrtSession *session, PortAt *port_at, size_t index) {
  const Instance *instance = session_instance(task, session);
  const tercel_port *port = instance ? port_at(instance->session, index) : NULL;
  if (!port) task_fail(task, ORT_FAIL, "index %zu is out of range", index);
  return port;
}

static OrtStatus *port_name(const OrtSession *session, PortAt *port_at, size_t index, OrtAllocator *allocator,
                            char **out) {
  Task task = NEW_TASK;
  const tercel_port *port = find_port(&task, session, port_at, index);
  if (port) task.status = allocator_give_text(allocator, tercel_port_name(port), out);
  return task_finish(&task);
}

static OrtStatus *port_type(const OrtSession *session, PortAt *port_at, size_t index, OrtTypeInfo **out) {
  Task task = NEW_TASK;
  const tercel_port *port = find_port(&task, session, port_at, index);
  *out = port ? type_of_port(&task, port, &session->options->sizes) : NULL;
  return task_finish(&task);
}

API(SessionGetInputCount, const OrtSession *session, size_t *out) {
  return count_ports(session, tercel_session_input, out);
}
API(SessionGetInputName, const OrtSession *session, size_t index, OrtAllocator *allocator, char **out) {
  return port_name(session, tercel_session_input, index, allocator, out);
}
API(SessionGetInputTypeInfo, const OrtSession *session, size_t index, OrtTypeInfo **out) {
  return port_type(session, tercel_session_input, index, out);
}

API(SessionGetOutputCount, const OrtSession *session, size_t *out) {
  return count_ports(session, tercel_session_output, out);
}
API(SessionGetOutputName, const OrtSession *session, size_t index, OrtAllocator *allocator, char **out) {
  return port_name(session, tercel_session_output, index, allocator, out);
}
API(SessionGetOutputTypeInfo, const OrtSession *session, size_t index, OrtTypeInfo **out) {
  Task task = NEW_TASK;
  Instance *instance =
      find_port(&task, session, tercel_session_output, index) ? session_instance(&task, session) : NULL;
  tercel_ports *made = NULL;
  if (instance && !instance->inferred_outputs &&
      TERCEL_CALL(&task, tercel_session_infer_outputs(instance->session, &made)) &&
      !atomic_compare_exchange_strong(&instance->inferred_outputs, &(tercel_ports *){NULL}, made))
    tercel_ports_release(made); // another thread was first
  *out = instance && !task.status
             ? type_of_port(&task, tercel_ports_item(instance->inferred_outputs, index), &session->options->sizes)
             : NULL;
  return task_finish(&task);
}

API(SessionGetOverridableInitializerCount, const OrtSession *session, size_t *out) {
  return count_ports(session, overridable_at, out);
}
API(SessionGetOverridableInitializerName, const OrtSession *session, size_t index, OrtAllocator *allocator,
    char **out) {
  return port_name(session, overridable_at, index, allocator, out);
}
API(SessionGetOverridableInitializerTypeInfo, const OrtSession *session, size_t index, OrtTypeInfo **out) {
  return port_type(session, overridable_at, index, out);
}

enum { FIELD_COUNT = TERCEL_MODEL_GRAPH_DESCRIPTION + 1 };

// A copy, since it may outlive the session.
struct OrtModelMetadata {
  char *fields[FIELD_COUNT];
  int64_t version;
  OrtKeyValuePairs entries;
};

void ort_ReleaseModelMetadata(OrtModelMetadata *metadata) {
  if (!metadata) return;
  for (int field = 0; field < FIELD_COUNT; field++) free(metadata->fields[field]);
  pairs_clear(&metadata->entries);
  free(metadata);
}

API(SessionGetModelMetadata, const OrtSession *session, OrtModelMetadata **out) {
  Task task = NEW_TASK;
  const Instance *instance = session_instance(&task, session);
  OrtModelMetadata *metadata = *out = task_allocate(&task, 1, sizeof *metadata);
  if (!instance || !metadata) return task_finish(&task);
  metadata->version = tercel_session_model_version(instance->session);
  for (int field = 0; field < FIELD_COUNT; field++)
    metadata->fields[field] = text_copy(&task, tercel_session_model_text(instance->session, (tercel_model_field)field));
  const char *key;
  for (size_t i = 0; (key = tercel_session_metadata_key(instance->session, i)); i++)
    pairs_set(&task, &metadata->entries, key, tercel_session_metadata_value(instance->session, i));
  if (task.status) ort_ReleaseModelMetadata(metadata), *out = NULL;
  return task_finish(&task);
}

API(ModelMetadataGetVersion, const OrtModelMetadata *metadata, int64_t *out) { return *out = metadata->version, NULL; }

API(ModelMetadataLookupCustomMetadataMap, const OrtModelMetadata *metadata, OrtAllocator *allocator, const char *key,
    char **out) {
  const char *value = ort_GetKeyValue(&metadata->entries, key);
  *out = NULL;
  return value ? allocator_give_text(allocator, value, out) : NULL;
}

API(ModelMetadataGetCustomMetadataMapKeys, const OrtModelMetadata *metadata, OrtAllocator *allocator, char ***out,
    int64_t *count) {
  Task task = NEW_TASK;
  char **keys = allocator_take(&task, allocator, metadata->entries.count * sizeof *keys);
  size_t done = 0;
  while (keys && done < metadata->entries.count &&
         !(task.status = allocator_give_text(allocator, metadata->entries.keys[done], &keys[done])))
    done++;
  if (keys && task.status) {
    while (done) allocator->Free(allocator, keys[--done]);
    allocator->Free(allocator, keys), keys = NULL;
  }
  *out = keys, *count = (int64_t)done;
  return task_finish(&task);
}

API(ModelMetadataGetProducerName, const OrtModelMetadata *metadata, OrtAllocator *allocator, char **out) {
  return allocator_give_text(allocator, metadata->fields[TERCEL_MODEL_PRODUCER], out);
}
API(ModelMetadataGetGraphName, const OrtModelMetadata *metadata, OrtAllocator *allocator, char **out) {
  return allocator_give_text(allocator, metadata->fields[TERCEL_MODEL_GRAPH_NAME], out);
}
API(ModelMetadataGetDomain, const OrtModelMetadata *metadata, OrtAllocator *allocator, char **out) {
  return allocator_give_text(allocator, metadata->fields[TERCEL_MODEL_DOMAIN], out);
}
API(ModelMetadataGetDescription, const OrtModelMetadata *metadata, OrtAllocator *allocator, char **out) {
  return allocator_give_text(allocator, metadata->fields[TERCEL_MODEL_DESCRIPTION], out);
}
API(ModelMetadataGetGraphDescription, const OrtModelMetadata *metadata, OrtAllocator *allocator, char **out) {
  return allocator_give_text(allocator, metadata->fields[TERCEL_MODEL_GRAPH_DESCRIPTION], out);
}
