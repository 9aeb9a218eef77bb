// Weights that the caller gives by name: when a session opens, or while it lives.
#include <string.h>

#include "session/variant_cache.h"
#include "session/weights.h"

static const OnnxValue *find_weight(const OnnxModel *model, const char *name) {
  REQUIRE_ARGUMENT(name, "a weight's name");
  const OnnxValue *weight = onnx_weight(model, name);
  if (!weight) fail(ERROR_ARGUMENT, "the model has no weight '%s'", name);
  return weight;
}

static TensorType type_of(const OnnxTensor *tensor) { return tensor_type(tensor->type, tensor->rank, tensor->sizes); }

static void require_type(const OnnxTensor *weight, TensorType given) {
  TensorType wanted = type_of(weight);
  if (!tensor_type_same(&wanted, &given))
    fail(ERROR_ARGUMENT, "weight '%s' must be %s, but is given as %s", weight->name, tensor_type_text(&wanted).chars,
         tensor_type_text(&given).chars);
}

static void require_fit(const OnnxTensor *weight, const Value *value) {
  REQUIRE_ARGUMENT(value, "a weight's value");
  if (value->kind != TERCEL_TENSOR || value->device || value->growth.capacity || weight->type == DT_STRING)
    fail(ERROR_ARGUMENT, "weight '%s' can only be replaced by a dense tensor of numbers on the host", weight->name);
  require_type(weight, value->type);
}

// The session has only just read the model, and nothing else knows of it yet.
static void put_weight(Session *session, const OnnxValue *weight, OnnxTensor tensor) {
  tensor.number += session->model->last_tensor_number;
  ((OnnxValue *)weight)->initializer = arena_copy(session->arena, &tensor, sizeof tensor);
}

static void supply_from_file(Session *session, const char *path) {
  const OnnxModel *donor = model_file_read(session->arena, onnx_map_file(session->arena, path)).model;
  for (int i = 0; i < donor->sources.count; i++)
    LIST_PUSH(session->arena, &((OnnxModel *)session->model)->sources, donor->sources.items[i]);
  int matches = 0;
  for (const OnnxValue *given = donor->values.items; given < donor->values.items + donor->values.count; given++) {
    const OnnxValue *weight = onnx_weight(session->model, given->name);
    if (!weight || onnx_weight(donor, given->name) != given) continue;
    if (given->initializer->is_missing || given->initializer->type == DT_STRING) continue;
    require_type(weight->initializer, type_of(given->initializer));
    put_weight(session, weight, *given->initializer);
    matches++;
  }
  if (!matches) fail(ERROR_ARGUMENT, "option weights: %s has no weight with a name that the model knows", path);
  ((OnnxModel *)session->model)->last_tensor_number += donor->last_tensor_number;
}

static void refuse_missing(const OnnxModel *model) {
  const char *first = NULL;
  int count = 0;
  for (int i = 0; i < model->values.count; i++) {
    const OnnxTensor *tensor = model->values.items[i].initializer;
    if (tensor && tensor->is_missing && !count++) first = tensor->name;
  }
  if (count)
    fail(ERROR_ARGUMENT,
         "the engine is weightless and lacks %d of its weights, such as '%s': option weights gives them", count, first);
}

void session_supply_weights(Session *session, const tercel_options *options) {
  if (options->weights_path) supply_from_file(session, options->weights_path);
  for (int i = 0; i < options->weights.count; i++) {
    const Value *value = options->weights.items[i].value;
    const OnnxValue *weight = find_weight(session->model, options->weights.items[i].name);
    const OnnxTensor *old = weight->initializer;
    require_fit(old, value);
    OnnxTensor tensor = {.name = old->name, .type = old->type, .rank = old->rank, .count = old->count};
    memcpy(tensor.sizes, old->sizes, sizeof tensor.sizes);
    tensor.data = (Bytes){arena_copy(session->arena, value->data, value->bytes), value->bytes};
    tensor.number = (unsigned)i + 1;
    put_weight(session, weight, tensor);
  }
  refuse_missing(session->model);
}

typedef struct Replacement {
  Session *session;
  size_t count, index;
  const char *const *names;
  Value *const *values;
} Replacement;

static void overwrite(Arena *scratch, void *context) {
  const Replacement *replacement = context;
  Session *session = replacement->session;
  const OnnxTensor *weight = find_weight(session->model, replacement->names[replacement->index])->initializer;
  const void *data = replacement->values[replacement->index]->data;
  if (weight->narrowed_to) {
    uint16_t *halves = NEW(scratch, uint16_t, weight->count);
    halves_from_floats(weight->narrowed_to, halves, data, (size_t)weight->count);
    data = halves;
  }
  if (weights_overwrite(session->weights, weight, data)) variant_cache_retire(session->variants);
}

static void replace_weights(void *context) {
  Replacement *replacement = context;
  Session *session = replacement->session;
  REQUIRE_ARGUMENT(session, "the session");
  if (replacement->count) REQUIRE_ARGUMENT(replacement->names && replacement->values, "the list of names or values");
  for (size_t i = 0; i < replacement->count; i++) {
    const OnnxTensor *weight = find_weight(session->model, replacement->names[i])->initializer;
    require_fit(weight, replacement->values[i]);
    if (weight->type == DT_BOOL && weight->count == 1 &&
        memcmp(weight->data.data, replacement->values[i]->data, 1) != 0)
      fail(ERROR_ARGUMENT, "weight '%s' is a switch that may have shaped the graph: give it when opening the session",
           weight->name);
  }
  session_require_own(session);
  variant_cache_settle(session->variants);
  atomic_fetch_add(&session->replacements, 1);
  for (; replacement->index < replacement->count; replacement->index++) with_scratch_arena(overwrite, replacement);
  weights_refresh(session->weights);
}

tercel_error *tercel_session_set_weights(tercel_session *session, size_t count, const char *const *names,
                                         tercel_value *const *values) {
  return api_call(replace_weights, &(Replacement){session, count, 0, names, values});
}
