// The protocol buffer wire format.
#include "onnx/read/protobuf.h"

#include <string.h>

typedef struct Field {
  WireType wire;
  uint64_t number, integer;
  Bytes bytes;
} Field;

static Bytes take_bytes(Bytes *rest, uint64_t size) {
  if (size > rest->size)
    fail(ERROR_MODEL, "truncated or not in ONNX's format: a field needs %llu bytes and %llu are left",
         (unsigned long long)size, (unsigned long long)rest->size);
  Bytes taken = {rest->data, (size_t)size};
  *rest = (Bytes){rest->data + size, rest->size - (size_t)size};
  return taken;
}

static uint64_t take_varint(Bytes *rest) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    uint8_t byte = *take_bytes(rest, 1).data;
    value |= (uint64_t)(byte & 127U) << shift;
    if (byte < 128) return value;
  }
  fail(ERROR_MODEL, "damaged or not in ONNX's format: a number has more than 64 bits");
}

static inline Field take_field(Bytes *rest) {
  uint64_t tag = take_varint(rest);
  Field field = {.wire = (WireType)(tag & 7U), .number = tag >> 3};
  if (!field.number) fail(ERROR_MODEL, "damaged or not in ONNX's format: a field has the number 0");
  switch (field.wire) {
  case WIRE_VARINT: field.integer = take_varint(rest); break;
  case WIRE_FIXED64: field.bytes = take_bytes(rest, 8); break;
  case WIRE_FIXED32: field.bytes = take_bytes(rest, 4); break;
  case WIRE_BYTES: field.bytes = take_bytes(rest, take_varint(rest)); break;
  default: fail(ERROR_MODEL, "damaged or not in ONNX's format: a field has the unknown wire type %d", field.wire);
  }
  return field;
}

// Moves on to the next field with this number.
static bool next_field(Bytes *rest, int number, Field *field) {
  while (rest->size) {
    Field found = take_field(rest);
    if (found.number != (uint64_t)number) continue;
    *field = found;
    return true;
  }
  return false;
}

static void require_wire(const Field *field, int number, WireType wire) {
  if (field->wire != wire) fail(ERROR_MODEL, "damaged or not in ONNX's format: field %d has the wrong type", number);
}

static Field last_field(Bytes message, int number, Field field) {
  WireType wire = field.wire;
  while (next_field(&message, number, &field)) require_wire(&field, number, wire);
  return field;
}

bool proto_has(Bytes message, int field) {
  Field found;
  return next_field(&message, field, &found);
}

int64_t proto_integer(Bytes message, int field, int64_t fallback) {
  return (int64_t)last_field(message, field, (Field){.wire = WIRE_VARINT, .integer = (uint64_t)fallback}).integer;
}

Bytes proto_bytes(Bytes message, int field) {
  return last_field(message, field, (Field){.wire = WIRE_BYTES, .bytes = {(const uint8_t *)"", 0}}).bytes;
}

Bytes bytes_terminated(Arena *arena, Bytes bytes) {
  uint8_t *copy = NEW(arena, uint8_t, bytes.size + 1);
  if (bytes.size) memcpy(copy, bytes.data, bytes.size);
  return (Bytes){copy, bytes.size};
}

const char *proto_string(Arena *arena, Bytes message, int field) {
  Bytes bytes = proto_bytes(message, field);
  return bytes.size ? (const char *)bytes_terminated(arena, bytes).data : "";
}

BytesList proto_all(Arena *arena, Bytes message, int field) {
  BytesList all = {0};
  for (Field found; next_field(&message, field, &found);) {
    require_wire(&found, field, WIRE_BYTES);
    LIST_PUSH(arena, &all, found.bytes);
  }
  return all;
}

IntegerList proto_integers(Arena *arena, Bytes message, int field) {
  IntegerList all = {0};
  for (Field found; next_field(&message, field, &found);) {
    if (found.wire == WIRE_VARINT) LIST_PUSH(arena, &all, (int64_t)found.integer);
    while (found.bytes.size) LIST_PUSH(arena, &all, (int64_t)take_varint(&found.bytes));
  }
  return all;
}

Bytes proto_fixed(Arena *arena, Bytes message, int field) {
  Field found = {0};
  size_t size = 0;
  for (Bytes rest = message; next_field(&rest, field, &found);) size += found.bytes.size;
  if (found.bytes.size == size) return found.bytes;
  uint8_t *joined = NEW(arena, uint8_t, size);
  for (size_t at = 0; next_field(&message, field, &found); at += found.bytes.size)
    if (found.bytes.size) memcpy(joined + at, found.bytes.data, found.bytes.size);
  return (Bytes){joined, size};
}

// Merging encoded messages is the same as joining their bytes.
Bytes proto_message(Arena *arena, Bytes message, int field) {
  Bytes last = proto_bytes(message, field), joined = proto_fixed(arena, message, field);
  return joined.size ? joined : last;
}

bool proto_take(Bytes *rest, ProtoField *field) {
  Bytes start = *rest;
  if (!start.size) return false;
  Field found = take_field(rest);
  *field = (ProtoField){found.number, found.bytes, {start.data, start.size - rest->size}};
  return true;
}

static void *allocate_in_arena(void *arena, size_t bytes) { return arena_allocate(arena, bytes, 1); }

ProtoWriter proto_writer_in(Arena *arena) { return (ProtoWriter){.allocate = allocate_in_arena, .owner = arena}; }

Bytes proto_written(const ProtoWriter *writer) {
  if (writer->has_failed) fail(ERROR_MEMORY, "a message is too large to encode");
  return (Bytes){writer->data, writer->size};
}
