// Looks up the fields of an encoded protocol buffer. Malformed bytes fail as a fault of the model.
#ifndef TERCEL_ONNX_READ_PROTOBUF_H
#define TERCEL_ONNX_READ_PROTOBUF_H

#include "base/os/os.h"
#include "onnx_fields.h"
#include "proto_writer.h"

typedef LIST(Bytes) BytesList;
typedef LIST(int64_t) IntegerList;

// Of a field that appears several times, these take the last.
bool proto_has(Bytes message, int field);
int64_t proto_integer(Bytes message, int field, int64_t fallback);
Bytes proto_bytes(Bytes message, int field);                      // empty if absent
const char *proto_string(Arena *arena, Bytes message, int field); // "" if absent

// The pieces of a message that appears several times are merged, which copies them. Empty if absent.
Bytes proto_message(Arena *arena, Bytes message, int field);

// Repeated fields, packed or not.
BytesList proto_all(Arena *arena, Bytes message, int field);
IntegerList proto_integers(Arena *arena, Bytes message, int field);
Bytes proto_fixed(Arena *arena, Bytes message, int field); // in place, where the elements lie together

Bytes bytes_terminated(Arena *arena, Bytes bytes); // a copy that a NUL follows

typedef struct ProtoField {
  uint64_t number;
  Bytes bytes; // of a string or a message
  Bytes whole; // as it is encoded
} ProtoField;

bool proto_take(Bytes *rest, ProtoField *field); // false at the end

ProtoWriter proto_writer_in(Arena *arena);      // its memory is the arena's
Bytes proto_written(const ProtoWriter *writer); // fails if the writer has

static inline void proto_put_span(ProtoWriter *writer, int field, Bytes bytes) {
  proto_put_bytes(writer, field, bytes.data, bytes.size);
}

#endif
