// Encodes protocol buffers. After the first failure a writer ignores every call, so it is checked once, at the end.
#ifndef TERCEL_UTIL_PROTO_WRITER_H
#define TERCEL_UTIL_PROTO_WRITER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum WireType { WIRE_VARINT = 0, WIRE_FIXED64 = 1, WIRE_BYTES = 2, WIRE_FIXED32 = 5 } WireType;

// A cleared writer uses realloc, and its owner frees `data`, also after a failure.
typedef struct ProtoWriter {
  uint8_t *data;
  size_t size, capacity;
  bool has_failed; // memory ran out, or a nested message reached 32 GiB
  // Optional: takes the place of realloc. The writer never frees what it returns.
  void *(*allocate)(void *owner, size_t bytes);
  void *owner;
} ProtoWriter;

void proto_put_raw(ProtoWriter *writer, const void *bytes, size_t size); // fields that are already encoded
void proto_put_integer(ProtoWriter *writer, int field, int64_t value);
void proto_put_float(ProtoWriter *writer, int field, float value);
void proto_put_bytes(ProtoWriter *writer, int field, const void *bytes, size_t size);
void proto_put_string(ProtoWriter *writer, int field, const char *text);

// The fields that are written between these two calls form a nested message. It is written in place, so its length is
// padded to five bytes. proto_end takes the result of proto_begin.
size_t proto_begin(ProtoWriter *writer, int field);
void proto_end(ProtoWriter *writer, size_t start);

#endif
