// Replaces the weights in a session's model. No other file changes a model after it has been read.
#include "runtime/supply.h"

#include <string.h>

#include "compiler/variant_cache.h"
#include "onnx/read/learned.h"
#include "weights/store.h"

static OnnxValue *editable_weight(OnnxModel *model, const char *name) {
  const OnnxValue *weight = onnx_weight(model, name);
  return weight ? &model->values.items[weight - model->values.items] : NULL;
}

static OnnxValue *find_weight(OnnxModel *model, const char *name) {
  REQUIRE_ARGUMENT(name, "a weight's name");
  OnnxValue *weight = editable_weight(model, name);
  if (!weight) fail(ERROR_ARGUMENT, "the model has no weight '%s'", name);
  return weight;
}

static TensorType type_of(const OnnxTensor *tensor) { return tensor_type(tensor->type, tensor->rank, tensor->sizes); }

static void require_type(const OnnxValue *weight, TensorType given) {
  TensorType wanted = type_of(weight->initializer);
  if (!tensor_type_same(&wanted, &given))
    fail(ERROR_ARGUMENT, "weight '%s' must be %s, but is given as %s", weight->weight_name,
         tensor_type_text(&wanted).chars, tensor_type_text(&given).chars);
}

static void require_fit(const OnnxValue *weight, const Value *value) {
  REQUIRE_ARGUMENT(value, "a weight's value");
  if (value->kind != TERCEL_TENSOR || value->device || value->growth.capacity || weight->initializer->type == DT_STRING)
    fail(ERROR_ARGUMENT, "weight '%s' can only be replaced by a dense tensor of numbers on the host",
         weight->weight_name);
  require_type(weight, value->type);
}

// A tensor's number must differ from those of all others that the session has had.
static unsigned take_numbers(Session *session, unsigned count) {
  OnnxModel *model = session->editable_model;
  model->last_tensor_number += count;
  return model->last_tensor_number - count;
}

// The session has only just read the model, and nothing else knows of it yet.
static void put_weight(Session *session, OnnxValue *weight, OnnxTensor tensor) {
  tensor.name = weight->initializer->name;
  tensor.origin = weight->initializer->origin;
  tensor.is_supplied = true;
  weight->initializer = arena_copy(session->arena, &tensor, sizeof tensor);
}

typedef struct WeightTally {
  int count;
  const char *first;
} WeightTally;

static void tally_add(WeightTally *tally, const OnnxValue *weight) {
  if (!tally->count++) tally->first = weight->weight_name;
}

static bool has_numbers(const OnnxValue *value) { return value->weight_name && value->initializer->type != DT_STRING; }

// Such as an epsilon in a Constant node. A file of weights may replace it, but need not.
static bool is_plain_constant(const OnnxValue *weight) { return !weight->is_main_initializer && !weight->is_learned; }

// Returns the file's weights for which the model has no place.
static WeightTally supply_from_file(Session *session, const char *path) {
  const OnnxModel *donor = model_file_read(session->arena, onnx_open_file(session->arena, path)).model;
  for (int i = 0; i < donor->sources.count; i++)
    LIST_PUSH(session->arena, &session->editable_model->sources, donor->sources.items[i]);
  unsigned base = take_numbers(session, donor->last_tensor_number);
  WeightTally unused = {0};
  int matches = 0;
  for (const OnnxValue *given = donor->values.items; given < donor->values.items + donor->values.count; given++) {
    if (!has_numbers(given) || given->initializer->is_missing) continue;
    OnnxValue *weight = editable_weight(session->editable_model, given->weight_name);
    if (!weight && given->is_learned) tally_add(&unused, given);
    if (!weight) continue;
    OnnxTensor tensor = *given->initializer;
    require_type(weight, type_of(&tensor));
    if (tensor.number) tensor.number += base;
    put_weight(session, weight, tensor);
    matches++;
  }
  if (!matches) fail(ERROR_ARGUMENT, "option weights: %s has no weight with a name that the model knows", path);
  return unused;
}

static void supply_value(Session *session, const char *name, const Value *value) {
  OnnxValue *weight = find_weight(session->editable_model, name);
  const OnnxTensor *old = weight->initializer;
  require_fit(weight, value);
  OnnxTensor tensor = {.type = old->type, .rank = old->rank, .count = old->count};
  memcpy(tensor.sizes, old->sizes, sizeof tensor.sizes);
  tensor.data = (Bytes){arena_copy(session->arena, value->data, value->bytes), value->bytes};
  tensor.number = take_numbers(session, 1) + 1;
  put_weight(session, weight, tensor);
}

#define PARTIAL_HINT "; set partial_weights=on to replace only those that match"

static void refuse_unmatched(Arena *arena, const OnnxModel *model, const char *path) {
  WeightTally unmatched = {0};
  for (const OnnxValue *value = model->values.items; value < model->values.items + model->values.count; value++)
    if (has_numbers(value) && !is_plain_constant(value) && !value->initializer->is_supplied)
      tally_add(&unmatched, value);
  if (unmatched.count)
    fail(ERROR_ARGUMENT, "option weights: %s lacks %d of the model's weights, such as '%s'" PARTIAL_HINT, path,
         unmatched.count, unmatched.first);
  const char *attribute = onnx_learned_attribute(arena, model->graph);
  if (attribute) fail(ERROR_ARGUMENT, "option weights cannot replace those in %s" PARTIAL_HINT, attribute);
}

static WeightTally missing_weights(const OnnxModel *model) {
  WeightTally missing = {0};
  for (const OnnxValue *value = model->values.items; value < model->values.items + model->values.count; value++)
    if (value->initializer && value->initializer->is_missing) tally_add(&missing, value);
  return missing;
}

void session_supply_weights(Session *session, const tercel_options *options) {
  const char *path = options->weights_path;
  // The first weightless engines kept their small weights, and asked only for the others.
  bool keeps_some = session->file.onnx.is_unchecked && missing_weights(session->model).count;
  WeightTally unused = path ? supply_from_file(session, path) : (WeightTally){0};
  for (int i = 0; i < options->weights.count; i++)
    supply_value(session, options->weights.items[i].name, options->weights.items[i].value);
  bool must_match = path && !options->has_partial_weights;
  if (must_match && !keeps_some) refuse_unmatched(session->arena, session->model, path);
  if (must_match && unused.count)
    fail(ERROR_ARGUMENT, "option weights: the model lacks %d of the weights in %s, such as '%s'" PARTIAL_HINT,
         unused.count, path, unused.first);
  WeightTally missing = missing_weights(session->model);
  if (missing.count)
    fail(ERROR_ARGUMENT,
         "the engine is weightless and lacks %d of its weights, such as '%s': option weights gives them", missing.count,
         missing.first);
}

typedef struct WeightReplacement {
  Session *session;
  const char *name;
  const Value *value;
} WeightReplacement;

static bool shares_bytes(const OnnxModel *model, const OnnxValue *weight) {
  uintptr_t start = (uintptr_t)weight->initializer->data.data, end = start + weight->initializer->data.size;
  for (const OnnxValue *other = model->values.items; other < model->values.items + model->values.count; other++) {
    Bytes data = other->initializer && other != weight ? other->initializer->data : (Bytes){0};
    if (data.size && (uintptr_t)data.data < end && start < (uintptr_t)data.data + data.size) return true;
  }
  return false;
}

// Overwriting a weight in place needs no recompilation: its recipes are only evaluated again. That is impossible if
// another initialiser shares its bytes, if graphs have copied them, or if the recipes' other inputs can no longer be
// read.
static bool can_overwrite(Session *session, const OnnxValue *weight) {
  return weight->initializer->number && !shares_bytes(session->model, weight) &&
         weights_keep_sources(session->weights, weight->initializer);
}

static bool has_infinity(const uint16_t *float16s, int64_t count) {
  bool found = false;
  for (int64_t i = 0; i < count; i++) found |= (float16s[i] & 0x7FFF) == 0x7C00;
  return found;
}

static void overwrite(Arena *scratch, void *context) {
  const WeightReplacement *replacement = context;
  Session *session = replacement->session;
  OnnxValue *weight = find_weight(session->editable_model, replacement->name);
  const OnnxTensor *old = weight->initializer;
  OnnxTensor like = *old;
  const void *data = replacement->value->data;
  if (!old->data.size) return;
  if (old->narrowed_to) {
    uint16_t *halves = NEW(scratch, uint16_t, old->count);
    halves_from_floats(old->narrowed_to, halves, data, (size_t)old->count);
    if (old->narrowed_to == DT_F16 && has_infinity(halves, old->count)) { // an engine would have kept it whole too
      like.narrowed_to = DT_NONE;
      like.data.size *= 2;
    } else {
      data = halves;
    }
  }
  if (like.narrowed_to == old->narrowed_to && can_overwrite(session, weight)) {
    if (weights_overwrite(session->weights, old, data)) variant_cache_retire(session->variants);
    return;
  }
  OnnxTensor *tensor = weights_add(session->weights, &like, data);
  tensor->number = take_numbers(session, 1) + 1;
  weight->initializer = tensor;
  variant_cache_retire(session->variants);
}

void session_replace_weights(Session *session, size_t count, const char *const *names, Value *const *values) {
  for (size_t i = 0; i < count; i++) {
    const OnnxValue *value = find_weight(session->editable_model, names[i]);
    require_fit(value, values[i]);
    const OnnxTensor *weight = value->initializer;
    if (weight->type == DT_BOOL && weight->count == 1 && memcmp(weight->data.data, values[i]->data, 1) != 0)
      fail(ERROR_ARGUMENT, "weight '%s' is a switch that may have shaped the graph: give it when opening the session",
           weight->name);
  }
  session_require_own(session);
  variant_cache_settle(session->variants);
  atomic_fetch_add(&session->replacements, 1);
  for (size_t i = 0; i < count; i++) with_scratch_arena(overwrite, &(WeightReplacement){session, names[i], values[i]});
  weights_refresh(session->weights);
}
