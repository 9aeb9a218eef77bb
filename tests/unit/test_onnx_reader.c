// The reader and segment lowering, on models that are encoded here field by field.
#include "onnx/lower/segment.h"
#include "unit.h"

static Arena *storage;

static Bytes joined(const Bytes *parts, int count) {
  size_t size = 0, at = 0;
  for (int i = 0; i < count; i++) size += parts[i].size;
  uint8_t *data = NEW(storage, uint8_t, size);
  for (int i = 0; i < count; at += parts[i++].size)
    if (parts[i].size) memcpy(data + at, parts[i].data, parts[i].size);
  return (Bytes){data, size};
}
#define JOIN(...) joined((const Bytes[]){__VA_ARGS__}, COUNT_OF(((const Bytes[]){__VA_ARGS__})))

static Bytes varint(uint64_t value) {
  uint8_t *data = NEW(storage, uint8_t, 10);
  size_t size = 0;
  for (; value >= 128; value >>= 7) data[size++] = (uint8_t)(value | 128);
  data[size++] = (uint8_t)value;
  return (Bytes){data, size};
}

static Bytes integer(int field, int64_t value) { return JOIN(varint((uint64_t)field << 3), varint((uint64_t)value)); }
static Bytes nested(int field, Bytes bytes) {
  return JOIN(varint((uint64_t)field << 3 | 2), varint(bytes.size), bytes);
}
static Bytes string(int field, const char *text) { return nested(field, (Bytes){(const uint8_t *)text, strlen(text)}); }

// Values have names of one letter.
static Bytes names(int field, const char *letters) {
  Bytes all = {0};
  for (; *letters; letters++) all = JOIN(all, string(field, (char[]){*letters, 0}));
  return all;
}

static Bytes node_with(const char *op, const char *inputs, const char *outputs, Bytes attributes) {
  return nested(1, JOIN(names(1, inputs), names(2, outputs), string(4, op), attributes));
}
static Bytes node(const char *op, const char *inputs, const char *outputs) {
  return node_with(op, inputs, outputs, (Bytes){0});
}
static Bytes input(const char *name) { return nested(11, string(1, name)); }
static Bytes output(const char *name) { return nested(12, string(1, name)); }
static Bytes subgraph(const char *name, Bytes graph) { return nested(5, JOIN(string(1, name), nested(6, graph))); }
static Bytes encoded_model(Bytes graph) { return JOIN(integer(1, 10), nested(7, graph), nested(8, integer(2, 18))); }
static const OnnxModel *model_of(Bytes graph) { return onnx_read(storage, &(OnnxFile){.bytes = encoded_model(graph)}); }
static void read_bytes(void *bytes) { onnx_read(storage, &(OnnxFile){.bytes = *(Bytes *)bytes}); }
static bool is_refused(Bytes model, const char *words) { return fails_with(read_bytes, &model, words); }

static const OnnxValue *value_named(const OnnxModel *model, const char *name) {
  for (int i = 0; i < model->values.count; i++)
    if (!strcmp(model->values.items[i].name, name)) return &model->values.items[i];
  fail(ERROR_INTERNAL, "no value is named %s", name);
}

static void raw_data_stays_in_place(Arena *arena) {
  storage = arena;
  Bytes message = JOIN(integer(1, 3), integer(2, DT_U8), string(9, "abc"));
  OnnxTensor tensor = onnx_read_tensor(arena, message);
  EXPECT(tensor.count == 3 && tensor.data.data == message.data + message.size - 3);
}

static void typed_fields_may_be_packed_or_not(Arena *arena) {
  storage = arena;
  Bytes packed = nested(5, JOIN(varint(300), varint((uint64_t)-2)));
  OnnxTensor tensor = onnx_read_tensor(arena, JOIN(integer(1, 3), integer(2, DT_I16), packed, integer(5, 7)));
  EXPECT(tensor.data.size == 6 && !memcmp(tensor.data.data, (int16_t[]){300, -2, 7}, 6));
}

static void nodes_are_sorted(Arena *arena) {
  storage = arena;
  Bytes nodes = JOIN(node("Add", "ab", "y"), node("Neg", "a", "b"), node("Relu", "x", "a"));
  const OnnxModel *model = model_of(JOIN(nodes, input("x"), output("y")));
  EXPECT(value_named(model, "a")->producer == 0 && value_named(model, "b")->producer == 1);
  EXPECT(value_named(model, "x")->last_use == 0 && value_named(model, "a")->last_use == 2);
  EXPECT(value_named(model, "y")->last_use == 3 && !strcmp(model->graph->nodes[2].op, "Add"));
}

static void captures_count_as_uses(Arena *arena) {
  storage = arena;
  Bytes branch = subgraph("then_branch", JOIN(node("Neg", "a", "t"), output("t")));
  const OnnxModel *model =
      model_of(JOIN(node_with("If", "x", "y", branch), node("Relu", "x", "a"), input("x"), output("y")));
  const OnnxGraph *inner = onnx_attribute(&model->graph->nodes[1], "then_branch")->graph;
  EXPECT(inner->capture_count == 1 && &model->values.items[inner->captures[0]] == value_named(model, "a"));
  EXPECT(value_named(model, "a")->last_use == 1);
}

static void broken_graphs_are_refused(Arena *arena) {
  storage = arena;
  EXPECT(is_refused(encoded_model(JOIN(node("Neg", "a", "b"), node("Neg", "b", "a"), output("a"))), "cycle"));
  EXPECT(is_refused(encoded_model(JOIN(node("Neg", "q", "y"), output("y"))), "needs the value 'q'"));
  EXPECT(is_refused(encoded_model(JOIN(node("Neg", "x", "x"), input("x"), output("x"))), "'x' is defined twice"));
}

static void nesting_is_bounded(Arena *arena) {
  storage = arena;
  Bytes graph = {0};
  for (int depth = 0; depth < 200; depth++) graph = node_with("If", "", "y", subgraph("then_branch", graph));
  EXPECT(is_refused(encoded_model(graph), "nest more than"));
}

static void every_truncation_is_refused(Arena *arena) {
  storage = arena;
  Bytes whole = encoded_model(JOIN(node("Relu", "x", "y"), input("x"), output("y")));
  for (size_t size = 1; size < whole.size; size++)
    EXPECT(is_refused((Bytes){arena_copy(arena, whole.data, size), size}, "truncated"));
}

// The first value is a float32 [n=2, 3].
static bool describe_first(void *context, int value, LiveValue *live) {
  (void)context;
  *live = (LiveValue){.is_tensor = true, .type = DT_F32, .rank = 2, .sizes = {2, 3}, .symbols = {"n"}};
  return value == 0;
}

static Segment *segment_of(const OnnxModel *model) {
  return segment_lower(storage, &(SegmentRequest){.model = model, .source = model->graph, .describe = describe_first});
}

static void shape_arithmetic_dissolves(Arena *arena) {
  storage = arena;
  Bytes nodes = JOIN(node("Shape", "x", "s"), node("Add", "ss", "d"), node("ConstantOfShape", "d", "y"));
  Segment *segment = segment_of(model_of(JOIN(nodes, input("x"), output("y"))));
  const Node *result = segment->graph->outputs.items[0];
  EXPECT(segment->end_node == 3 && result->prim == PRIM_LITERAL && segment->inputs.items[0].port == -1);
  EXPECT(dim_same(node_dim(result, 0), dim_times(segment->inputs.items[0].shape.dims[0], 2)));
  EXPECT(dim_is(node_dim(result, 1), 6) && dim_pool_guards_hold(segment->graph->dims, (int64_t[]){1000}));
}

static void a_segment_ends_with_the_count(Arena *arena) {
  storage = arena;
  Segment *segment = segment_of(model_of(JOIN(node("NonZero", "x", "y"), input("x"), output("y"))));
  EXPECT(segment->end_node == 1 && segment->outputs.count == 1 && segment->outputs.items[0].type == DT_I64);
}

static void sizes_are_not_handed_on(Arena *arena) {
  storage = arena;
  Bytes nodes = JOIN(node("Shape", "x", "s"), node("Unique", "x", "u"), node("Expand", "us", "y"));
  const OnnxModel *model = model_of(JOIN(nodes, input("x"), output("y")));
  Segment *segment = segment_of(model);
  EXPECT(segment->end_node == 1 && segment->outputs.count == 0);
  EXPECT(value_named(model, "s")->is_repeatable && value_named(model, "x")->last_use == 2);
}

UNIT_MAIN(TEST(raw_data_stays_in_place), TEST(typed_fields_may_be_packed_or_not), TEST(nodes_are_sorted),
          TEST(captures_count_as_uses), TEST(broken_graphs_are_refused), TEST(nesting_is_bounded),
          TEST(every_truncation_is_refused), TEST(shape_arithmetic_dissolves), TEST(a_segment_ends_with_the_count),
          TEST(sizes_are_not_handed_on))
