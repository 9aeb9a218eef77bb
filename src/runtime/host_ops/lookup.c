#include "runtime/host_ops/lookup.h"

#include <math.h>

Bytes element_key(const Value *tensor, int64_t index, Scalar *room) {
  DType type = tensor->type.element;
  if (type == DT_STRING) return value_strings(tensor)[index];
  *room = scalar_load(type, tensor->data, index);
  if (dtype_is_float(type)) room->real = isnan(room->real) ? NAN : room->real + 0.0; // also joins the two zeros
  return (Bytes){(const uint8_t *)room, sizeof *room};
}

void check_comparable(const Value *input, const Value *keys) {
  DType given = input->type.element, wanted = keys->type.element;
  bool is_number = dtype_is_signed(given) || dtype_is_float(given);
  HOST_REQUIRE((given == wanted && (is_number || given == DT_STRING)) ||
                   (dtype_is_signed(given) && dtype_is_signed(wanted)),
               "cannot look %s up among %s", dtype_name(given), dtype_name(wanted));
}

const Value *any_attribute(const HostCall *call, const char *prefix, const char *const *suffixes) {
  for (; *suffixes; suffixes++) {
    const OnnxAttribute *attribute = host_attribute(call, arena_printf(call->scratch, "%s_%s", prefix, *suffixes));
    if (attribute && attribute->count) return host_attribute_value(call, attribute);
  }
  return NULL;
}

KeyIndex index_keys(Arena *arena, const Value *keys) {
  check_comparable(keys, keys);
  KeyIndex index = {.keys = keys};
  int64_t *positions = NEW(arena, int64_t, keys->count);
  for (int64_t i = 0; i < keys->count; i++) {
    Scalar room;
    Bytes key = element_key(keys, positions[i] = i, &room);
    table_put(arena, &index.positions, key.data, key.size, &positions[i]);
  }
  return index;
}

const int64_t *look_up(Arena *arena, const Value *input, const KeyIndex *index) {
  check_comparable(input, index->keys);
  int64_t *found = NEW(arena, int64_t, input->count);
  for (int64_t i = 0; i < input->count; i++) {
    Scalar room;
    Bytes key = element_key(input, i, &room);
    const int64_t *position = table_get(&index->positions, key.data, key.size);
    found[i] = position ? *position : -1;
  }
  return found;
}
