// Makes, counts and frees values.
#include "runtime/value.h"

#include <stdio.h>
#include <string.h>

#include "runtime/session.h"

enum { LEAST_BYTES = 16 };

TensorType tensor_type(DType element, int rank, const int64_t *sizes) {
  if (element != DT_STRING && !dtype_bits(element)) fail(ERROR_ARGUMENT, "%d is not an element type", (int)element);
  if (rank < 0 || rank > MAX_RANK) fail(ERROR_ARGUMENT, "a rank must be from 0 to %d, not %d", MAX_RANK, rank);
  if (rank) REQUIRE_ARGUMENT(sizes, "the shape");
  TensorType type = {element, rank, {0}};
  for (int axis = 0; axis < rank; axis++) {
    if (sizes[axis] < 0) fail(ERROR_ARGUMENT, "axis %d has the negative size %lld", axis, (long long)sizes[axis]);
    type.sizes[axis] = sizes[axis];
  }
  return type;
}

size_t tensor_bytes(const TensorType *type) {
  const int64_t bits = type->element == DT_STRING ? 8 * (int64_t)sizeof(Bytes) : dtype_bits(type->element);
  int64_t span = bits; // leaves out the zeros, so that no product of some of the sizes can overflow either
  bool is_empty = false, fits = true;
  for (int axis = 0; axis < type->rank && fits; axis++) {
    is_empty |= type->sizes[axis] == 0;
    fits = !__builtin_mul_overflow(span, MAX(type->sizes[axis], 1), &span);
  }
  if (!fits || (!is_empty && (uint64_t)span / 8 > SIZE_MAX / 4))
    fail(ERROR_MEMORY, "out of memory: a tensor of %s is too large", tensor_type_text(type).chars);
  return is_empty ? 0 : (size_t)(span / 8 + (span % 8 != 0));
}

int64_t sizes_product(const int64_t *sizes, int first, int end) {
  int64_t product = 1;
  for (int axis = first; axis < end; axis++) product *= sizes[axis];
  return product;
}

bool tensor_type_same(const TensorType *a, const TensorType *b) {
  return a->element == b->element && a->rank == b->rank &&
         !memcmp(a->sizes, b->sizes, (size_t)a->rank * sizeof *a->sizes);
}

TypeText tensor_type_text(const TensorType *type) {
  TypeText text;
  char *end = text.chars + sizeof text.chars, *at = text.chars;
  at += snprintf(at, (size_t)(end - at), "%s[", dtype_name(type->element));
  for (int axis = 0; axis < type->rank; axis++)
    at += snprintf(at, (size_t)(end - at), "%s%lld", axis ? "," : "", (long long)type->sizes[axis]);
  snprintf(at, (size_t)(end - at), "]");
  return text;
}

TypeText value_text(const Value *value) {
  if (value->kind == TERCEL_TENSOR) return tensor_type_text(&value->type);
  TypeText text = {"an absent optional"};
  if (value->kind == TERCEL_MAP)
    snprintf(text.chars, sizeof text.chars, "a map from %s to %s", dtype_name(value_items(value)[0]->type.element),
             dtype_name(value->type.element));
  if (value->kind == TERCEL_SEQUENCE)
    snprintf(text.chars, sizeof text.chars, "a sequence of %s", dtype_name(value->type.element));
  return text;
}

Value *value_retain(Value *value) {
  if (value) atomic_fetch_add_explicit(&value->references, 1, memory_order_relaxed);
  return value;
}

void value_release(Value *value) {
  if (!value || atomic_fetch_sub_explicit(&value->references, 1, memory_order_acq_rel) != 1) return;
  if (value_has_items(value))
    for (int64_t i = 0; i < value->count; i++) value_release(value_items(value)[i]);
  if ((value->capacity || value->is_adopted) && value->device && !session_is_inherited(value->device))
    value->device->device->ops->release(value->device->device, value->data);
  if (value->capacity && !value->device) heap_free(value->data);
  Device *pinner = value->pinned_by && !session_is_inherited(value->pinned_by) ? value->pinned_by->device : NULL;
  if (pinner) (value->is_adopted ? pinner->ops->unpin : pinner->ops->release_pinned)(pinner, value->data);
  session_release(value->pinned_by);
  arena_destroy(value->text);
  value_release(value->storage);
  session_release(value->device);
  heap_free(value);
}

void value_assign(Value **place, Value *value) {
  Value *old = *place;
  *place = value_retain(value);
  value_release(old);
}

void values_release(Value **values, int count) {
  for (int i = 0; values && i < count; i++) value_assign(&values[i], NULL);
}

void value_retype(Value *value, const TensorType *type) {
  value->bytes = tensor_bytes(type);
  value->type = *type;
  value->count = sizes_product(type->sizes, 0, type->rank);
}

void value_set_length(Value *growing, int64_t length) {
  growing->type.sizes[growing->growth.axis] = length;
  growing->count = sizes_product(growing->type.sizes, 0, growing->type.rank);
}

bool values_overlap(const Value *tensor, const Value *other) {
  if (other && other->kind == TERCEL_SEQUENCE) {
    for (int64_t i = 0; i < other->count; i++)
      if (values_overlap(tensor, value_items(other)[i])) return true;
    return false;
  }
  if (!other || !tensor->device != !other->device) return false;
  uintptr_t first = (uintptr_t)tensor->data, second = (uintptr_t)other->data;
  return first < second + other->bytes && second < first + tensor->bytes;
}

static void release_owned(void *value) { value_release(value); }

Value *value_keep(Arena *owner, Value *value) {
  arena_defer(owner, release_owned, value_retain(value));
  return value;
}

static Value *create_empty(Arena *owner, tercel_kind kind) {
  Value *value = heap_allocate(sizeof *value);
  *value = (Value){.references = 1, .kind = kind};
  arena_defer(owner, release_owned, value);
  return value;
}

Value *value_wrap(Arena *owner, Session *device, const TensorType *type, void *data) {
  Value *value = create_empty(owner, TERCEL_TENSOR);
  value_retype(value, type);
  value->data = data;
  if (device && !session_is_on_host(device)) value->device = session_retain(device);
  if (value->device && type->element == DT_STRING) fail(ERROR_ARGUMENT, "strings cannot be on a device");
  return value;
}

Value *value_create_pinned(Arena *owner, Session *session, const TensorType *type) {
  Device *device = session->device;
  if (!device->ops->allocate_pinned || type->element == DT_STRING) return value_create(owner, NULL, type, 0);
  Value *value = value_wrap(owner, NULL, type, NULL);
  value->data = device->ops->allocate_pinned(device, MAX(value->bytes, LEAST_BYTES));
  value->pinned_by = session_retain(session);
  return value;
}

void value_pin(Value *value, Session *session) {
  Device *device = session->device;
  if (!device->ops->pin || !value->bytes) return;
  session_require_own(session);
  device->ops->pin(device, value->data, value->bytes);
  value->pinned_by = session_retain(session);
  value->is_adopted = true;
}

Value *value_create(Arena *owner, Session *device, const TensorType *type, size_t least_capacity) {
  Value *value = value_wrap(owner, device, type, NULL);
  size_t capacity = MAX(MAX(value->bytes, least_capacity), LEAST_BYTES);
  Device *holder = value->device ? value->device->device : NULL;
  value->data = holder ? holder->ops->allocate(holder, capacity) : heap_allocate(capacity);
  value->capacity = capacity;
  if (type->element == DT_STRING)
    for (int64_t i = 0; i < value->count; i++) ((Bytes *)value->data)[i] = (Bytes){(const uint8_t *)"", 0};
  return value;
}

Value *value_create_sequence(Arena *owner, DType element, int64_t count) {
  if ((uint64_t)count > SIZE_MAX / 4 / sizeof(Value *)) fail(ERROR_MEMORY, "out of memory: a sequence is too long");
  Value *value = create_empty(owner, TERCEL_SEQUENCE);
  size_t capacity = MAX((size_t)count * sizeof(Value *), LEAST_BYTES);
  value->data = memset(heap_allocate(capacity), 0, capacity);
  value->capacity = capacity;
  value->type = (TensorType){element, 1, {count}};
  value->count = count;
  return value;
}

Value *value_create_map(Arena *owner, Value *keys, Value *values) {
  Value *map = value_create_sequence(owner, values->type.element, 2);
  value_items(map)[0] = value_retain(keys);
  value_items(map)[1] = value_retain(values);
  map->kind = TERCEL_MAP;
  map->type.sizes[0] = keys->count;
  map->is_private = true;
  return map;
}

Value *value_create_maps(Arena *owner, Value *keys, const Value *table) {
  TensorType type = {table->type.element, 1, {keys->count}};
  Value *maps = value_create_sequence(owner, type.element, table->count / keys->count);
  size_t row_bytes = tensor_bytes(&type);
  for (int64_t row = 0; row < maps->count; row++) {
    // A batch has thousands of rows, so each value shares a block with its data.
    Value *map = value_items(maps)[row] = heap_allocate(sizeof *map + 2 * sizeof(Value *));
    *map = (Value){.references = 1, .kind = TERCEL_MAP, .type = type, .data = map + 1, .is_private = true};
    Value *values = heap_allocate(sizeof *values + row_bytes);
    *values = (Value){.references = 1,
                      .kind = TERCEL_TENSOR,
                      .type = type,
                      .count = keys->count,
                      .data = values + 1,
                      .bytes = row_bytes};
    memcpy(values->data, (const char *)table->data + (size_t)row * row_bytes, row_bytes);
    value_items(map)[0] = value_retain(keys);
    value_items(map)[1] = values;
    map->count = 2;
  }
  return maps;
}

Value *value_create_absent(Arena *owner) { return create_empty(owner, TERCEL_ABSENT); }

Value *value_from_onnx(Arena *owner, const OnnxTensor *tensor, bool borrow) {
  TensorType type = tensor_type(tensor->type, tensor->rank, tensor->sizes);
  lazy_file_keep(tensor->file, tensor->data);
  borrow &= !tensor->narrowed_to;
  if (borrow && tensor->type != DT_STRING && (uintptr_t)tensor->data.data % MAX(element_size(tensor->type), 1) == 0)
    return value_wrap(owner, NULL, &type, (void *)tensor->data.data);
  Value *value = value_create(owner, NULL, &type, 0);
  if (tensor->type == DT_STRING)
    for (int64_t i = 0; i < value->count; i++) value_set_string(value, i, tensor->strings[i]);
  else if (tensor->narrowed_to)
    for (int64_t i = 0; i < value->count; i++)
      scalar_store(tensor->type, value->data, i, scalar_load(tensor->narrowed_to, tensor->data.data, i));
  else if (value->bytes)
    memcpy(value->data, tensor->data.data, value->bytes);
  return value;
}

void value_set_item(Value *sequence, int64_t index, Value *item) {
  if (item->kind != TERCEL_TENSOR || item->type.element != sequence->type.element)
    fail(ERROR_ARGUMENT, "item %lld of %s is %s", (long long)index, value_text(sequence).chars, value_text(item).chars);
  value_assign(&value_items(sequence)[index], item);
}

void value_set_string(Value *value, int64_t index, Bytes text) {
  Bytes *place = (Bytes *)value->data + index;
  if (!text.size) {
    *place = (Bytes){(const uint8_t *)"", 0};
    return;
  }
  if (!value->text) value->text = arena_create();
  uint8_t *chars = text.size <= place->size ? (uint8_t *)place->data : NEW(value->text, uint8_t, text.size + 1);
  memmove(chars, text.data, text.size);
  chars[text.size] = 0;
  *place = (Bytes){chars, text.size};
}

void value_copy_elements(Value *to, int64_t to_index, const Value *from, int64_t from_index, int64_t count) {
  size_t size = element_size(to->type.element);
  if (!size) fail(ERROR_UNSUPPORTED, "host steps cannot move %s elements", dtype_name(to->type.element));
  if (to->type.element == DT_STRING)
    for (int64_t i = 0; i < count; i++) value_set_string(to, to_index + i, value_strings(from)[from_index + i]);
  else if (count)
    memcpy((char *)to->data + (size_t)to_index * size, (const char *)from->data + (size_t)from_index * size,
           (size_t)count * size);
}
