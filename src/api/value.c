// The public calls on values.
#include "api/api.h"
#include "onnx/read/formats.h"
#include "onnx/read/protobuf.h"
#include "runtime/transfer.h"

typedef struct ValueArguments {
  Value *(*make)(Arena *scratch, const struct ValueArguments *call);
  Value **result;
  Session *device;
  tercel_type type;
  int rank;
  const int64_t *shape;
  const void *data;
  size_t size;
  const Port *port;
  Value *storage;
  int axis;
} ValueArguments;

static void make_and_keep(Arena *scratch, void *context) {
  const ValueArguments *call = context;
  REQUIRE_ARGUMENT(call->result, "the place for the result");
  if (call->device) session_require_own(call->device);
  *call->result = value_retain(call->make(scratch, call));
}

static tercel_error *make_value(ValueArguments call) {
  if (call.result) *call.result = NULL;
  return api_call_with_scratch(make_and_keep, &call);
}

static Value *make_tensor(Arena *scratch, const ValueArguments *call) {
  TensorType type = tensor_type((DType)call->type, call->rank, call->shape);
  return value_create(scratch, call->device, &type, 0);
}

tercel_error *tercel_value_create(tercel_session *device, tercel_type type, int rank, const int64_t *shape,
                                  tercel_value **value) {
  return make_value((ValueArguments){make_tensor, value, device, type, rank, shape, .data = NULL});
}

static Value *make_pinned(Arena *scratch, const ValueArguments *call) {
  REQUIRE_ARGUMENT(call->device, "the session");
  TensorType type = tensor_type((DType)call->type, call->rank, call->shape);
  return value_create_pinned(scratch, call->device, &type);
}

tercel_error *tercel_value_create_pinned(tercel_session *session, tercel_type type, int rank, const int64_t *shape,
                                         tercel_value **value) {
  return make_value((ValueArguments){make_pinned, value, session, type, rank, shape, .data = NULL});
}

static Value *make_wrapper(Arena *scratch, const ValueArguments *call) {
  TensorType type = tensor_type((DType)call->type, call->rank, call->shape);
  if (type.element == DT_STRING) fail(ERROR_ARGUMENT, "strings cannot be wrapped: create the tensor and set each");
  if (tensor_bytes(&type)) REQUIRE_ARGUMENT(call->data, "the tensor's data");
  Value *value = value_wrap(scratch, call->device, &type, (void *)call->data);
  Device *device = value->device ? value->device->device : NULL;
  if (!device || !device->ops->adopt || !value->data) return value;
  session_require_own(value->device);
  value->data = device->ops->adopt(device, value->data, value->bytes);
  value->is_adopted = true;
  return value;
}

tercel_error *tercel_value_wrap(tercel_session *device, tercel_type type, int rank, const int64_t *shape, void *data,
                                tercel_value **value) {
  return make_value((ValueArguments){make_wrapper, value, device, type, rank, shape, .data = data});
}

static Value *make_pinned_wrapper(Arena *scratch, const ValueArguments *call) {
  REQUIRE_ARGUMENT(call->device, "the session");
  ValueArguments on_host = *call;
  on_host.device = NULL;
  Value *value = make_wrapper(scratch, &on_host);
  value_pin(value, call->device);
  return value;
}

tercel_error *tercel_value_wrap_pinned(tercel_session *session, tercel_type type, int rank, const int64_t *shape,
                                       void *data, tercel_value **value) {
  return make_value((ValueArguments){make_pinned_wrapper, value, session, type, rank, shape, .data = data});
}

static Value *make_growing(Arena *scratch, const ValueArguments *call) {
  Value *storage = call->storage;
  int axis = call->axis;
  REQUIRE_ARGUMENT(storage, "the storage");
  if (storage->kind != TERCEL_TENSOR || !dtype_size(storage->type.element) || !storage->count ||
      storage->growth.capacity)
    fail(ERROR_ARGUMENT, "a value cannot grow in %s: it needs a dense tensor that is not empty, of whole bytes",
         value_text(storage).chars);
  if (axis < 0 || axis >= storage->type.rank)
    fail(ERROR_ARGUMENT, "%s has no axis %d", value_text(storage).chars, axis);
  Value *value = value_wrap(scratch, storage->device, &storage->type, storage->data);
  value->storage = value_retain(storage);
  value->growth = (AppendLayout){axis, storage->type.sizes[axis]};
  value_set_length(value, 0);
  return value;
}

tercel_error *tercel_value_create_growing(tercel_value *storage, int axis, tercel_value **value) {
  return make_value((ValueArguments){make_growing, value, .storage = storage, .axis = axis});
}

typedef struct SetLengthArguments {
  Value *value;
  int64_t length;
} SetLengthArguments;

static void set_length(void *context) {
  const SetLengthArguments *call = context;
  Value *value = call->value;
  REQUIRE_ARGUMENT(value, "the value");
  if (!value->growth.capacity) fail(ERROR_ARGUMENT, "%s is not a growing value", value_text(value).chars);
  if (call->length < 0 || call->length > value->growth.capacity)
    fail(ERROR_ARGUMENT, "a length must be from 0 to the capacity, %lld, not %lld", (long long)value->growth.capacity,
         (long long)call->length);
  value_set_length(value, call->length);
}

tercel_error *tercel_value_set_length(tercel_value *value, int64_t length) {
  return api_call(set_length, &(SetLengthArguments){value, length});
}

enum { FIELD_TENSOR = 3, FIELD_SEQUENCE = 5 }; // in SequenceProto and in OptionalProto

static Value *parse_tensor(Arena *scratch, Bytes message) {
  OnnxTensor tensor = onnx_read_tensor(scratch, message);
  return value_from_onnx(scratch, &tensor, false);
}

static Value *sequence_of(Arena *scratch, DType element, Value *const *items, size_t count) {
  Value *sequence = value_create_sequence(scratch, element, (int64_t)count);
  for (size_t i = 0; i < count; i++) {
    REQUIRE_ARGUMENT(items[i], "an item");
    if (items[i]->growth.capacity) fail(ERROR_ARGUMENT, "a sequence cannot hold a growing value");
    value_set_item(sequence, (int64_t)i, items[i]);
  }
  return sequence;
}

static Value *parse_sequence(Arena *scratch, Bytes message, DType declared) {
  if (proto_has(message, FIELD_SEQUENCE)) fail(ERROR_UNSUPPORTED, "sequences of sequences are not supported");
  BytesList messages = proto_all(scratch, message, FIELD_TENSOR);
  Value **items = NEW(scratch, Value *, messages.count);
  for (int i = 0; i < messages.count; i++) items[i] = parse_tensor(scratch, messages.items[i]);
  return sequence_of(scratch, messages.count ? items[0]->type.element : declared, items, (size_t)messages.count);
}

static Value *make_parsed(Arena *scratch, const ValueArguments *call) {
  if (call->size) REQUIRE_ARGUMENT(call->data, "the message");
  Bytes message = {call->data, call->size};
  const char *placeholder = placeholder_description(message);
  if (placeholder) fail(ERROR_MODEL, "it is %s", placeholder);
  OnnxType type = call->port ? call->port->declared : (OnnxType){0};
  if (type.is_optional) {
    int field = type.is_sequence ? FIELD_SEQUENCE : FIELD_TENSOR;
    if (!proto_has(message, field)) return value_create_absent(scratch);
    message = proto_message(scratch, message, field);
  }
  return type.is_sequence ? parse_sequence(scratch, message, type.element) : parse_tensor(scratch, message);
}

tercel_error *tercel_value_parse(const void *bytes, size_t size, const tercel_port *port, tercel_value **value) {
  return make_value((ValueArguments){make_parsed, value, .data = bytes, .size = size, .port = port});
}

static Value *make_sequence(Arena *scratch, const ValueArguments *call) {
  if (call->size) REQUIRE_ARGUMENT(call->data, "the list of items");
  return sequence_of(scratch, tensor_type((DType)call->type, 0, NULL).element, call->data, call->size);
}

tercel_error *tercel_value_create_sequence(tercel_type type, size_t count, tercel_value *const *items,
                                           tercel_value **value) {
  return make_value((ValueArguments){make_sequence, value, .type = type, .data = items, .size = count});
}

static Value *copy_of_vector(Arena *scratch, const Value *vector) {
  REQUIRE_ARGUMENT(vector, "a map's keys or values");
  if (vector->kind != TERCEL_TENSOR || vector->type.rank != 1 || vector->device || vector->growth.capacity)
    fail(ERROR_ARGUMENT, "a map needs vectors on the host, not %s", value_text(vector).chars);
  Value *copy = value_create(scratch, NULL, &vector->type, 0);
  value_copy_elements(copy, 0, vector, 0, vector->count);
  return copy;
}

static Value *make_map(Arena *scratch, const ValueArguments *call) {
  const Value *const *given = call->data;
  Value *keys = copy_of_vector(scratch, given[0]), *values = copy_of_vector(scratch, given[1]);
  if ((keys->type.element != DT_I64 && keys->type.element != DT_STRING) || keys->count != values->count)
    fail(ERROR_ARGUMENT, "a map needs keys of int64 or strings and as many values, not %s and %s",
         value_text(keys).chars, value_text(values).chars);
  return value_create_map(scratch, keys, values);
}

tercel_error *tercel_value_create_map(const tercel_value *keys, const tercel_value *values, tercel_value **value) {
  return make_value((ValueArguments){make_map, value, .data = (const Value *[]){keys, values}});
}

typedef struct CopyArguments {
  Value *to;
  const Value *from;
} CopyArguments;

static void copy_between_devices(Arena *scratch, void *context) {
  const CopyArguments *call = context;
  const Value *to = call->to, *from = call->from;
  const Value *relay = value_create(scratch, NULL, &from->type, 0);
  session_copy(from->device, relay, from);
  session_copy(to->device, to, relay);
}

static void move_on_host(void *unused, Transfer transfer) {
  (void)unused;
  transfer_enqueue(NULL, NULL, &transfer);
}

static void copy_value(void *context) {
  const CopyArguments *call = context;
  Value *to = call->to;
  const Value *from = call->from;
  REQUIRE_ARGUMENT(to && from, "a value");
  if (to->kind != TERCEL_TENSOR || from->kind != TERCEL_TENSOR || !tensor_type_same(&to->type, &from->type))
    fail(ERROR_ARGUMENT, "cannot copy %s to %s", value_text(from).chars, value_text(to).chars);
  if (to == from || !to->bytes) return;
  if (to->type.element == DT_STRING)
    value_copy_elements(to, 0, from, 0, to->count);
  else if (!to->device && !from->device)
    transfers_between(to, from, move_on_host, NULL);
  else if (to->device && from->device && !sessions_share_memory(to->device, from->device))
    with_scratch_arena(copy_between_devices, context);
  else
    session_copy(to->device ? to->device : from->device, to, from);
}

tercel_error *tercel_value_copy(tercel_value *to, const tercel_value *from) {
  return api_call(copy_value, &(CopyArguments){to, from});
}

static bool has_strings(const Value *value) { return value->kind == TERCEL_TENSOR && value->type.element == DT_STRING; }
static bool has_data(const Value *value) { return value->kind == TERCEL_TENSOR && !has_strings(value); }

typedef struct StringSetting {
  Value *value;
  size_t index;
  Bytes text;
} StringSetting;

static void set_string(void *context) {
  const StringSetting *setting = context;
  REQUIRE_ARGUMENT(setting->value, "the value");
  if (setting->text.size) REQUIRE_ARGUMENT(setting->text.data, "the text");
  if (!has_strings(setting->value) || setting->index >= (uint64_t)setting->value->count)
    fail(ERROR_ARGUMENT, "%s has no string at index %zu", value_text(setting->value).chars, setting->index);
  value_set_string(setting->value, (int64_t)setting->index, setting->text);
}

tercel_error *tercel_value_set_string(tercel_value *value, size_t index, const char *text, size_t size) {
  return api_call(set_string, &(StringSetting){value, index, {(const uint8_t *)text, size}});
}

const char *tercel_value_string(const tercel_value *value, size_t index, size_t *size) {
  Bytes text = has_strings(value) && index < (uint64_t)value->count ? value_strings(value)[index] : (Bytes){0};
  if (size) *size = text.size;
  return (const char *)text.data;
}

const tercel_value *tercel_value_item(const tercel_value *value, size_t index) {
  return value_has_items(value) && index < (uint64_t)value->count ? value_items(value)[index] : NULL;
}

void tercel_value_release(tercel_value *value) { value_release(value); }
tercel_kind tercel_value_kind(const tercel_value *value) { return value->kind; }
tercel_type tercel_value_type(const tercel_value *value) { return (tercel_type)value->type.element; }
int tercel_value_rank(const tercel_value *value) { return value->type.rank; }
const int64_t *tercel_value_shape(const tercel_value *value) { return value->type.sizes; }
size_t tercel_value_bytes(const tercel_value *value) { return has_data(value) ? value->bytes : 0; }

void *tercel_value_data(const tercel_value *value) {
  if (!has_data(value)) return NULL;
  Device *device = value->device ? value->device->device : NULL;
  if (!device || !device->ops->handle_of) return value->data;
  return session_is_inherited(value->device) ? NULL : device->ops->handle_of(device, value->data);
}

const char *tercel_value_provider(const tercel_value *value, int *device) {
  if (device) *device = value->device ? value->device->settings.device : 0;
  return value->device ? value->device->device->provider : "cpu";
}
