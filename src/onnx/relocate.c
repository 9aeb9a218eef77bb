// Copies a ModelProto field by field, and descends only where a tensor may lie.
#include "onnx/relocate.h"

#include <string.h>

#include "onnx/protobuf.h"
#include "onnx/tensor_proto.h"

typedef enum Message { MODEL, MAIN_GRAPH, GRAPH, FUNCTION, NODE, ATTRIBUTE, SPARSE, TENSOR, WEIGHT } Message;

enum { MAX_DEPTH = 256 };

typedef struct Nesting {
  Message outer;
  int field;
  Message inner;
  bool is_merged; // it holds one tensor, whose pieces mean nothing apart
} Nesting;

#define EACH(outer, field, inner)                                                                                      \
  { outer, field, inner, false }
#define MERGED(outer, field, inner)                                                                                    \
  { outer, field, inner, true }

static const Nesting NESTING[] = {
    EACH(MODEL, 7, MAIN_GRAPH),    EACH(MODEL, 25, FUNCTION),    EACH(MAIN_GRAPH, 1, NODE),
    EACH(MAIN_GRAPH, 5, WEIGHT),   EACH(MAIN_GRAPH, 15, SPARSE), EACH(GRAPH, 1, NODE),
    EACH(GRAPH, 5, TENSOR),        EACH(GRAPH, 15, SPARSE),      EACH(FUNCTION, 7, NODE),
    EACH(FUNCTION, 11, ATTRIBUTE), EACH(NODE, 5, ATTRIBUTE),     MERGED(ATTRIBUTE, 5, TENSOR),
    EACH(ATTRIBUTE, 6, GRAPH),     EACH(ATTRIBUTE, 10, TENSOR),  EACH(ATTRIBUTE, 11, GRAPH),
    MERGED(ATTRIBUTE, 22, SPARSE), EACH(ATTRIBUTE, 23, SPARSE),  MERGED(SPARSE, 1, TENSOR),
    MERGED(SPARSE, 2, TENSOR),
};

typedef struct Relocation {
  TensorSource source;
  const OnnxModel *model;
  TensorPlacer place;
  void *context;
} Relocation;

static const Nesting *find_nesting(Message outer, uint64_t field) {
  for (int i = 0; i < COUNT_OF(NESTING); i++)
    if (NESTING[i].outer == outer && (uint64_t)NESTING[i].field == field) return &NESTING[i];
  return NULL;
}

static Bytes relocate_tensor(Relocation *relocation, Bytes message, bool is_weight) {
  Arena *arena = relocation->source.arena;
  const OnnxValue *weight = is_weight ? onnx_weight(relocation->model, tensor_proto_name(arena, message)) : NULL;
  OnnxTensor tensor = weight ? *weight->initializer : read_tensor(&relocation->source, message);
  if (tensor.type == DT_STRING) return message;
  return encode_tensor(arena, &tensor, relocation->place(relocation->context, &tensor, weight));
}

static Bytes relocate(Relocation *relocation, Message kind, Bytes message, int depth) {
  if (kind == TENSOR || kind == WEIGHT) return relocate_tensor(relocation, message, kind == WEIGHT);
  if (depth == MAX_DEPTH) fail(ERROR_MODEL, "messages nest more than %d deep", MAX_DEPTH);
  ProtoWriter copy = {.arena = relocation->source.arena};
  uint32_t merged = 0; // a bit for each field
  Bytes rest = message;
  for (ProtoField field; proto_take(&rest, &field);) {
    const Nesting *nesting = find_nesting(kind, field.number);
    if (!nesting) proto_put_raw(&copy, field.whole);
    if (!nesting || merged >> nesting->field & 1) continue;
    merged |= (uint32_t)nesting->is_merged << nesting->field;
    Bytes inner = nesting->is_merged ? proto_message(copy.arena, message, nesting->field) : field.bytes;
    proto_put_bytes(&copy, nesting->field, relocate(relocation, nesting->inner, inner, depth + 1));
  }
  return proto_written(&copy);
}

Bytes onnx_relocate(Arena *arena, const OnnxFile *file, const OnnxModel *model, TensorPlacer place, void *context) {
  Relocation relocation = {{.arena = arena, .scratch = arena, .file = *file}, model, place, context};
  return relocate(&relocation, MODEL, file->bytes, 0);
}
