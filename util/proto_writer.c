// Encodes protocol buffers.
#include "proto_writer.h"

#include <stdlib.h>
#include <string.h>

enum { PADDED_LENGTH_BYTES = 5 };

static bool reserve(ProtoWriter *writer, size_t more) {
  if (more <= writer->capacity - writer->size) return true;
  if (writer->size > SIZE_MAX / 2 || more > SIZE_MAX - 2 * writer->size) return false;
  size_t capacity = 2 * writer->size + more;
  uint8_t *grown = writer->allocate ? writer->allocate(writer->owner, capacity) : realloc(writer->data, capacity);
  if (!grown) return false;
  if (writer->allocate && writer->size) memcpy(grown, writer->data, writer->size);
  writer->data = grown;
  writer->capacity = capacity;
  return true;
}

void proto_put_raw(ProtoWriter *writer, const void *bytes, size_t size) {
  writer->has_failed = writer->has_failed || !reserve(writer, size);
  if (writer->has_failed || !size) return;
  memcpy(writer->data + writer->size, bytes, size);
  writer->size += size;
}

static void put_varint(ProtoWriter *writer, uint64_t value) {
  uint8_t bytes[10];
  size_t count = 0;
  for (; value >= 128; value >>= 7) bytes[count++] = (uint8_t)(value | 128U);
  bytes[count++] = (uint8_t)value;
  proto_put_raw(writer, bytes, count);
}

static void put_tag(ProtoWriter *writer, int field, WireType wire) { put_varint(writer, (uint64_t)field << 3 | wire); }

void proto_put_integer(ProtoWriter *writer, int field, int64_t value) {
  put_tag(writer, field, WIRE_VARINT);
  put_varint(writer, (uint64_t)value);
}

void proto_put_float(ProtoWriter *writer, int field, float value) {
  put_tag(writer, field, WIRE_FIXED32);
  proto_put_raw(writer, &value, sizeof value);
}

void proto_put_bytes(ProtoWriter *writer, int field, const void *bytes, size_t size) {
  put_tag(writer, field, WIRE_BYTES);
  put_varint(writer, size);
  proto_put_raw(writer, bytes, size);
}

void proto_put_string(ProtoWriter *writer, int field, const char *text) {
  proto_put_bytes(writer, field, text, strlen(text));
}

size_t proto_begin(ProtoWriter *writer, int field) {
  put_tag(writer, field, WIRE_BYTES);
  proto_put_raw(writer, (uint8_t[PADDED_LENGTH_BYTES]){0}, PADDED_LENGTH_BYTES);
  return writer->size;
}

void proto_end(ProtoWriter *writer, size_t start) {
  uint64_t length = writer->size - start;
  if (length >> 7 * PADDED_LENGTH_BYTES) writer->has_failed = true;
  for (int i = 0; !writer->has_failed && i < PADDED_LENGTH_BYTES; i++, length >>= 7)
    writer->data[start - PADDED_LENGTH_BYTES + i] = (uint8_t)((length & 127) | (i + 1 < PADDED_LENGTH_BYTES ? 128 : 0));
}
