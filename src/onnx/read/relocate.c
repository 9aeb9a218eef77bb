// Walks a ModelProto field by field, and descends only where a tensor may lie.
#include "onnx/read/relocate.h"

#include <string.h>

#include "onnx/read/learned.h"
#include "onnx/read/protobuf.h"
#include "onnx/read/tensor_proto.h"

typedef enum Message { MODEL, MAIN_GRAPH, GRAPH, FUNCTION, NODE, ATTRIBUTE, SPARSE, TENSOR, WEIGHT } Message;

enum { MAX_DEPTH = 256, LONGEST_FIELD_HEADER = 20, LEAST_UNREAD_BYTES = 16 << 10 };
// A sparse initialiser and a sparse attribute both become a dense tensor in this field.
enum { DENSE_TENSOR = GRAPH_INITIALIZERS };
_Static_assert((int)DENSE_TENSOR == (int)ATTRIBUTE_TENSOR, "a graph and an attribute use the same field");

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
    EACH(MODEL, MODEL_GRAPH, MAIN_GRAPH),
    EACH(MODEL, MODEL_FUNCTIONS, FUNCTION),
    EACH(MAIN_GRAPH, GRAPH_NODES, NODE),
    EACH(MAIN_GRAPH, GRAPH_INITIALIZERS, WEIGHT),
    EACH(MAIN_GRAPH, GRAPH_SPARSE_INITIALIZERS, SPARSE),
    EACH(GRAPH, GRAPH_NODES, NODE),
    EACH(GRAPH, GRAPH_INITIALIZERS, TENSOR),
    EACH(GRAPH, GRAPH_SPARSE_INITIALIZERS, SPARSE),
    EACH(FUNCTION, FUNCTION_NODES, NODE),
    EACH(FUNCTION, FUNCTION_DEFAULTS, ATTRIBUTE),
    EACH(NODE, NODE_ATTRIBUTES, ATTRIBUTE),
    MERGED(ATTRIBUTE, ATTRIBUTE_TENSOR, TENSOR),
    EACH(ATTRIBUTE, ATTRIBUTE_GRAPH, GRAPH),
    EACH(ATTRIBUTE, ATTRIBUTE_TENSORS, TENSOR),
    EACH(ATTRIBUTE, ATTRIBUTE_GRAPHS, GRAPH),
    MERGED(ATTRIBUTE, ATTRIBUTE_SPARSE, SPARSE),
    EACH(ATTRIBUTE, ATTRIBUTE_SPARSES, SPARSE),
    MERGED(SPARSE, SPARSE_VALUES, TENSOR),
    MERGED(SPARSE, SPARSE_INDICES, TENSOR),
};

static const Nesting *find_nesting(Message outer, uint64_t field) {
  for (int i = 0; i < COUNT_OF(NESTING); i++)
    if (NESTING[i].outer == outer && (uint64_t)NESTING[i].field == field) return &NESTING[i];
  return NULL;
}

typedef struct Skimming {
  const OnnxFile *file;
  int depth;
} Skimming;

static bool is_tensor_data(Message kind, uint64_t field) {
  return (kind == TENSOR || kind == WEIGHT) &&
         (field == TENSOR_RAW || field == TENSOR_FLOATS || field == TENSOR_DOUBLES);
}

static void skim(Skimming *skimming, Message kind, Bytes message) {
  LazyFile *file = skimming->file->lazy;
  bool keeps_all = message.size < LEAST_UNREAD_BYTES || kind == SPARSE || skimming->depth == MAX_DEPTH;
  uint32_t seen = 0; // a bit for each field
  for (Bytes rest = message; rest.size && !keeps_all;) {
    lazy_file_keep(file, bytes_piece(rest, 0, LONGEST_FIELD_HEADER));
    ProtoField field;
    proto_take(&rest, &field);
    const Nesting *nesting = find_nesting(kind, field.number);
    bool is_data = is_tensor_data(kind, field.number);
    if (is_data || (nesting && (kind == ATTRIBUTE || nesting->inner == MAIN_GRAPH))) {
      keeps_all = seen >> field.number & 1; // the reader joins the pieces of such a field, and so touches them
      seen |= 1U << field.number;
    }
    if (nesting) {
      skimming->depth++;
      skim(skimming, nesting->inner, field.bytes);
      skimming->depth--;
    } else if (!is_data) {
      lazy_file_keep(file, field.whole);
    }
  }
  if (keeps_all) lazy_file_keep(file, message);
}

static void skim_model(void *skimming) { skim(skimming, MODEL, ((Skimming *)skimming)->file->bytes); }

// It is for the reader to complain of a malformed field. It meets one of the model's own before it looks any deeper.
void onnx_keep_structure(const OnnxFile *file) {
  Skimming skimming = {file, 0};
  Error error;
  if (!file->lazy || try_call(skim_model, &skimming, &error)) return;
  if (error.code != ERROR_MODEL) rethrow(&error);
  if (skimming.depth) lazy_file_keep(file->lazy, file->bytes);
}

// The initialiser that a message declares, as the engine is to have it.
typedef struct Declared {
  OnnxTensor tensor;
  bool is_changed, is_written;
} Declared;

typedef struct Relocation {
  TensorSource source;
  const OnnxModel *model;
  bool is_weightless;
  TensorPlacer place;
  void *context;
  Table declared; // by origin
} Relocation;

static Declared *find_declared(const Relocation *relocation, const void *origin) {
  return table_get(&relocation->declared, &origin, sizeof origin);
}

static const Declared *find_changed(const Relocation *relocation, Bytes message) {
  const Declared *declared = find_declared(relocation, message.data);
  return declared && declared->is_changed ? declared : NULL;
}

static Bytes relocate_tensor(Relocation *relocation, Bytes message, bool is_weight) {
  Arena *arena = relocation->source.arena;
  const OnnxValue *weight = is_weight ? onnx_weight(relocation->model, tensor_proto_name(arena, message)) : NULL;
  Declared *declared = find_declared(relocation, weight ? weight->initializer->origin : message.data);
  OnnxTensor tensor = declared ? declared->tensor : read_tensor(&relocation->source, message);
  if (tensor.type == DT_STRING) return message;
  if (declared) declared->is_written = true;
  if (!declared)
    tensor.is_missing |= relocation->is_weightless && onnx_looks_learned(&tensor); // as in an idle function
  return encode_tensor(arena, &tensor, relocation->place(relocation->context, &tensor, weight));
}

// A Constant's list of numbers cannot be external, so it becomes a tensor.
static Bytes list_as_tensor(Relocation *relocation, Bytes message) {
  ProtoWriter attribute = proto_writer_in(relocation->source.arena);
  proto_put_span(&attribute, ATTRIBUTE_NAME, proto_bytes(message, ATTRIBUTE_NAME));
  proto_put_span(&attribute, DENSE_TENSOR, relocate_tensor(relocation, message, false));
  proto_put_integer(&attribute, ATTRIBUTE_KIND, ATTRIBUTE_KIND_OF(ATTRIBUTE_TENSOR));
  return proto_written(&attribute);
}

// Only a function that is never called, or a default that is never taken, still has a long list of floats by now.
static bool is_idle_list(const Relocation *relocation, Bytes attribute) {
  return relocation->is_weightless &&
         proto_fixed(relocation->source.arena, attribute, ATTRIBUTE_FLOATS).size > MOST_SETTINGS * sizeof(float);
}

static Bytes relocate(Relocation *relocation, Message kind, Bytes message, int depth) {
  if (kind == TENSOR || kind == WEIGHT) return relocate_tensor(relocation, message, kind == WEIGHT);
  if (kind == ATTRIBUTE && find_changed(relocation, message)) return list_as_tensor(relocation, message);
  if (depth == MAX_DEPTH) fail(ERROR_MODEL, "messages nest more than %d deep", MAX_DEPTH);
  ProtoWriter copy = proto_writer_in(relocation->source.arena);
  bool drops_floats = kind == ATTRIBUTE && is_idle_list(relocation, message);
  uint32_t merged = 0; // a bit for each field
  Bytes rest = message;
  for (ProtoField field; proto_take(&rest, &field);) {
    if (drops_floats && field.number == ATTRIBUTE_FLOATS) continue;
    if (kind == MODEL && field.number == MODEL_TRAINING) continue; // it has weights of its own, and is never run
    const Nesting *nesting = find_nesting(kind, field.number);
    if (!nesting) proto_put_raw(&copy, field.whole.data, field.whole.size);
    if (!nesting || merged >> nesting->field & 1) continue;
    merged |= (uint32_t)nesting->is_merged << nesting->field;
    Bytes inner = nesting->is_merged ? proto_message(relocation->source.arena, message, nesting->field) : field.bytes;
    if (nesting->inner == SPARSE && find_changed(relocation, inner))
      proto_put_span(&copy, DENSE_TENSOR, relocate_tensor(relocation, inner, false));
    else
      proto_put_span(&copy, nesting->field, relocate(relocation, nesting->inner, inner, depth + 1));
  }
  return proto_written(&copy);
}

// The calls of a function share its messages, so they cannot have different weights.
static void declare_initializer(Relocation *relocation, const OnnxValue *value) {
  Declared declared = {.tensor = *value->initializer};
  declared.tensor.is_missing |= relocation->is_weightless && value->is_learned;
  declared.is_changed = declared.tensor.is_missing || declared.tensor.is_supplied;
  const Declared *earlier = find_declared(relocation, declared.tensor.origin);
  const OnnxTensor *a = &declared.tensor, *b = earlier ? &earlier->tensor : a;
  bool differ = (a->is_supplied || b->is_supplied) && !a->is_missing && !b->is_missing && a->data.data != b->data.data;
  if (differ && lazy_file_checksum(a->file, 0, a->data) != lazy_file_checksum(b->file, 0, b->data))
    fail(ERROR_UNSUPPORTED, "an engine cannot hold weight '%s', as other calls of its function have another value",
         value->weight_name);
  Arena *arena = relocation->source.arena;
  if (!earlier || !b->is_missing)
    table_put(arena, &relocation->declared, &a->origin, sizeof a->origin,
              arena_copy(arena, &declared, sizeof declared));
}

Bytes onnx_relocate(Arena *arena, const OnnxFile *file, const OnnxModel *model, bool is_weightless, TensorPlacer place,
                    void *context) {
  Relocation relocation = {
      {.arena = arena, .scratch = arena, .file = *file}, model, is_weightless, place, context, {0}};
  const OnnxValue *end = model->values.items + model->values.count;
  for (const OnnxValue *value = model->values.items; value < end; value++)
    if (value->initializer) declare_initializer(&relocation, value);
  Bytes encoded = relocate(&relocation, MODEL, file->bytes, 0);
  for (const OnnxValue *value = model->values.items; value < end; value++) {
    const Declared *declared = value->initializer ? find_declared(&relocation, value->initializer->origin) : NULL;
    if (declared && declared->is_changed && !declared->is_written)
      fail(ERROR_UNSUPPORTED,
           "weight '%s' lies in a message that is split in pieces: load and save the model with onnx",
           value->weight_name);
  }
  return encoded;
}
