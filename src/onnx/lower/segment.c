// Lowers a graph's nodes in order until one cannot be lowered yet, and describes the segment's inputs and outputs.
#include <string.h>

#include "base/log.h"
#include "onnx/lower/lowering.h"
#include "onnx/lower/narrow.h"

enum { MAX_SYMBOLIC_ELEMENTS = 16 };
// In operations on elements. A GPU does about this much in the time that ending a segment costs.
#define MOST_PADDED_WORK 0x1p26
// Little of the work on capped sizes is in vain. This is enough for the second stage of a detector.
#define MOST_CAPPED_WORK 0x1p29

static const OnnxValue *value_info(const Lowering *lowering, int value) {
  return &lowering->request->model->values.items[value];
}

static const Tensor *find_tensor(const Lowering *lowering, int value) {
  return table_get(&lowering->tensors, &value, sizeof value);
}

void lowering_define(Lowering *lowering, int value, Tensor tensor) {
  if (find_tensor(lowering, value)) return;
  table_put(lowering->arena, &lowering->tensors, &value, sizeof value,
            arena_copy(lowering->arena, &tensor, sizeof tensor));
}

void lowering_redefine(Lowering *lowering, int value, Tensor tensor) {
  *(Tensor *)find_tensor(lowering, value) = tensor;
}

const Sequence *lowering_sequence(const Lowering *lowering, int value) {
  return table_get(&lowering->sequences, &value, sizeof value);
}

void lowering_define_sequence(Lowering *lowering, int value, const Sequence *sequence) {
  table_put(lowering->arena, &lowering->sequences, &value, sizeof value, (void *)sequence);
}

_Noreturn void lowering_end(Lowering *lowering, int awaited_value) {
  lowering->is_ending = true;
  lowering->awaited_value = awaited_value;
  fail(ERROR_INTERNAL, "the segment ends here");
}

static bool can_be_symbol(int64_t size) { return size >= 1 && size <= INT32_MAX; }

static Dim new_symbol(Lowering *lowering, const char *name, int64_t size) {
  return dim_size(lowering->segment->graph->dims, arena_printf(lowering->arena, "%s", name), size, 1, INT32_MAX);
}

static Dim live_size(Lowering *lowering, int value, const LiveValue *live, int axis) {
  const char *name = live->symbols[axis];
  int64_t size = live->sizes[axis];
  if (!name || !can_be_symbol(size)) return dim_const(size);
  if (!*name)
    return new_symbol(lowering, arena_printf(lowering->arena, "%s:%d", value_info(lowering, value)->name, axis), size);
  const char *key = arena_printf(lowering->arena, "%lld %s", (long long)size, name);
  Dim *symbol = table_get(&lowering->symbols, key, strlen(key));
  if (!symbol) {
    symbol = NEW(lowering->arena, Dim, 1);
    *symbol = new_symbol(lowering, name, size);
    table_put(lowering->arena, &lowering->symbols, key, strlen(key), symbol);
  }
  return *symbol;
}

static DType carrier_type(DType type) {
  if (type == DT_COMPLEX64 || type == DT_COMPLEX128)
    fail(ERROR_UNSUPPORTED, "%s tensors are not supported", dtype_name(type));
  return dtype_is_narrow(type) ? DT_U8 : type;
}

static Tensor tensor_of_live(Lowering *lowering, int value, const LiveValue *live) {
  Segment *segment = lowering->segment;
  Tensor tensor = {.type = live->type};
  for (int axis = 0; axis < live->rank; axis++) shape_push(&tensor.shape, live_size(lowering, value, live, axis));
  SegmentInput input = {
      .value = value, .type = live->type, .shape = tensor.shape, .port = segment->graph->inputs.count};
  tensor.node = g_input(segment->graph, carrier_type(tensor.type), storage_shape(tensor.type, tensor.shape));
  if (tensor.node->prim != PRIM_INPUT) input.port = -1;
  LIST_PUSH(lowering->arena, &segment->inputs, input);
  return tensor;
}

Tensor tensor_of_initializer(Graph *graph, const OnnxTensor *initializer) {
  Tensor tensor = {.type = initializer->type, .shape = shape_of_ints(initializer->rank, initializer->sizes)};
  DType stored = initializer->narrowed_to ? initializer->narrowed_to : carrier_type(tensor.type);
  tensor.node = g_named_constant(graph, stored, storage_shape(tensor.type, tensor.shape), initializer->data.data,
                                 initializer->number);
  if (tensor.node->prim == PRIM_CONSTANT) tensor.node->file = initializer->file;
  if (initializer->narrowed_to) tensor.node = g_cast(tensor.node, tensor.type);
  return tensor;
}

// Positive integers become symbols, so that another count or length needs no other variant.
static const Known *read_input(void *context, const Node *node, int64_t count) {
  Lowering *lowering = context;
  SegmentInput *input = lowering->segment->inputs.items;
  while (input->port != node->input_index) input++;
  const void *data = lowering->request->read(lowering->request->context, input->value);
  Known *elements = NEW(lowering->arena, Known, count);
  for (int64_t i = 0; i < count; i++) elements[i].number = scalar_load(node->type, data, i);
  if ((node->type != DT_I64 && node->type != DT_I32) || count > MAX_SYMBOLIC_ELEMENTS) {
    input->fixed = arena_copy(lowering->arena, data, (size_t)count * (size_t)dtype_size(node->type));
    return elements;
  }
  Dim *symbols = NEW(lowering->arena, Dim, count);
  for (int i = 0; i < count; i++) {
    int64_t seen = elements[i].number.integer;
    const char *name = arena_printf(lowering->arena, "%s[%d]", value_info(lowering, input->value)->name, i);
    symbols[i] = can_be_symbol(seen) ? new_symbol(lowering, name, seen) : dim_const(seen);
    elements[i] = known_of_dim(symbols[i]);
  }
  input->symbols = symbols;
  return elements;
}

static bool describe(const Lowering *lowering, int value, LiveValue *live) {
  *live = (LiveValue){0};
  return lowering->request->describe(lowering->request->context, value, live);
}

Sharing in_sharing(const Op *op, int index) {
  LiveValue live;
  return has_input(op, index) && describe(op->lowering, op->node->inputs[index], &live) ? live.sharing : NOT_SHARED;
}

static bool must_repeat(const Lowering *lowering, int value) {
  LiveValue live;
  return value >= 0 && value_info(lowering, value)->is_repeatable && !find_tensor(lowering, value) &&
         !describe(lowering, value, &live);
}

static void lower_node(Lowering *lowering, const OnnxNode *node);

typedef struct Repetition {
  int value, next_input;
} Repetition;

// Recomputes a value that the run does not hold, by lowering again its producers from an earlier segment.
static void rematerialize(Lowering *lowering, int value) {
  LIST(Repetition) stack = {0};
  LIST_PUSH(lowering->arena, &stack, (Repetition){value, 0});
  while (stack.count) {
    Repetition *top = &stack.items[stack.count - 1];
    const OnnxValue *info = value_info(lowering, top->value);
    const OnnxNode *producer = &info->graph->nodes[info->producer];
    if (top->next_input == producer->input_count) {
      lower_node(lowering, producer);
      stack.count--;
      continue;
    }
    int input = producer->inputs[top->next_input++];
    if (must_repeat(lowering, input)) LIST_PUSH(lowering->arena, &stack, (Repetition){input, 0});
  }
}

Tensor lowering_tensor(Lowering *lowering, int value) {
  if (find_tensor(lowering, value)) return *find_tensor(lowering, value);
  if (lowering_sequence(lowering, value)) lowering_end(lowering, -1);
  const OnnxValue *info = value_info(lowering, value);
  LiveValue live;
  if (describe(lowering, value, &live)) {
    if (!live.is_tensor || live.type == DT_STRING) lowering_end(lowering, -1);
    lowering_define(lowering, value, tensor_of_live(lowering, value, &live));
  } else if (info->initializer) {
    if (info->initializer->type == DT_STRING) lowering_end(lowering, -1);
    lowering_define(lowering, value, tensor_of_initializer(lowering->segment->graph, info->initializer));
  } else {
    REQUIRE(info->is_repeatable, "'%s' has no value", info->name);
    rematerialize(lowering, value);
  }
  return *find_tensor(lowering, value);
}

static void lower_node(Lowering *lowering, const OnnxNode *node) {
  const Operator *row = operator_find(node);
  if (!row || !row->lower) lowering_end(lowering, -1);
  for (int i = 0; i < node->input_count; i++)
    if (node->inputs[i] >= 0 && !lowering_sequence(lowering, node->inputs[i]))
      lowering_tensor(lowering, node->inputs[i]);
  Graph *graph = lowering->segment->graph;
  graph->origin = node->name;
  Account *account = account_open(lowering->arena, row, node);
  row->lower(&(Op){lowering, lowering->arena, graph, node, node->opset, row->variant, account});
  account_close(account);
  for (int i = 0; i < node->output_count; i++)
    if (node->outputs[i] >= 0 && !find_tensor(lowering, node->outputs[i]) &&
        !lowering_sequence(lowering, node->outputs[i]) && value_info(lowering, node->outputs[i])->last_use >= 0)
      fail(ERROR_UNSUPPORTED, "output %d is not supported", i);
}

typedef struct NodeAttempt {
  Lowering *lowering;
  const OnnxNode *node;
} NodeAttempt;

static void attempt_node(void *context) {
  const NodeAttempt *attempt = context;
  Lowering *lowering = attempt->lowering;
  Padding *padding = &lowering->padding;
  int earlier_sizes = padding->sizes.count;
  double earlier_work = padding->work, earlier_capped_work = padding->capped_work;
  lower_node(lowering, attempt->node);
  for (int i = 0; padding->sizes.count && i < attempt->node->output_count; i++) {
    const Tensor *tensor = attempt->node->outputs[i] < 0 ? NULL : find_tensor(lowering, attempt->node->outputs[i]);
    if (tensor) padding_apply(padding, tensor->node);
  }
  if (padding->sizes.count == earlier_sizes && (padding->work > MAX(earlier_work, MOST_PADDED_WORK) ||
                                                padding->capped_work > MAX(earlier_capped_work, MOST_CAPPED_WORK)))
    fail(ERROR_UNSUPPORTED, "the padding would take too much work");
}

// Whether the failure may come of a size from data. If it is the model's fault, it comes again once the size is known.
static bool may_need_counts(const Lowering *lowering, const Error *error) {
  return lowering->padding.sizes.count && error->code != ERROR_MEMORY && error->code != ERROR_CANCELLED;
}

// False if the segment ends before the node.
static bool try_node(Lowering *lowering, const OnnxNode *node) {
  Error error;
  int earlier_rules = lowering->padding.rules.count;
  if (try_call(attempt_node, &(NodeAttempt){lowering, node}, &error)) return true;
  lowering->padding.rules.count = earlier_rules;
  if (lowering->is_ending) return false;
  if (!may_need_counts(lowering, &error)) fail(error.code, "node '%s' (%s): %s", node->name, node->op, error.message);
  log_message(TERCEL_LOG_INFO, "counts are read back before node '%s' (%s): %s", node->name, node->op, error.message);
  return false;
}

void lowering_inline(Lowering *lowering, const OnnxGraph *graph) {
  for (int n = 0; n < graph->node_count; n++)
    if (!try_node(lowering, &graph->nodes[n])) lowering_end(lowering, -1);
}

typedef struct OpAttempt {
  Op *op;
  void (*lower)(Op *op);
} OpAttempt;

static void attempt_op(void *context) {
  const OpAttempt *attempt = context;
  attempt->lower(attempt->op);
}

void lowering_attempt(Op *op, int index, void (*lower)(Op *op)) {
  Error error;
  if (try_call(attempt_op, &(OpAttempt){op, lower}, &error)) return;
  if (error.code == ERROR_MEMORY || error.code == ERROR_CANCELLED) rethrow(&error);
  lowering_end(op->lowering, op->node->inputs[index]);
}

// A later segment can rematerialise a repeatable value, but could not then read back what a kernel computes for it.
static bool is_segment_output(Lowering *lowering, int value) {
  const OnnxValue *info = value_info(lowering, value);
  if (info->last_use < lowering->segment->end_node) return false;
  if (!info->is_repeatable || value == lowering->awaited_value) return true;
  Node *node = find_tensor(lowering, value)->node;
  return dim_hint(shape_count(&node->shape)) <= MAX_RANK && !known_peek(&lowering->known, node);
}

static void collect_outputs(Lowering *lowering) {
  Segment *segment = lowering->segment;
  for (int n = lowering->request->first_node; n < segment->end_node; n++) {
    const OnnxNode *node = &lowering->request->source->nodes[n];
    for (int i = 0; i < node->output_count; i++) {
      int value = node->outputs[i];
      if (value < 0 || !is_segment_output(lowering, value)) continue;
      const Tensor *tensor = find_tensor(lowering, value);
      Node *stored = (shape_has_data(&tensor->shape) ? padding_pack : padding_apply)(&lowering->padding, tensor->node);
      LIST_PUSH(lowering->arena, &segment->graph->outputs, stored);
      LIST_PUSH(
          lowering->arena, &segment->outputs,
          (SegmentOutput){value, tensor->type, tensor->shape, padding_bounds(&lowering->padding, &tensor->shape)});
    }
  }
}

static bool must_come_back(const Segment *segment, Dim size) {
  for (int i = 0; i < segment->rules.count; i++)
    if (dim_uses(segment->rules.items[i].slack, size)) return true;
  for (int i = 0; i < segment->outputs.count; i++)
    for (int axis = 0; axis < segment->outputs.items[i].shape.rank; axis++)
      if (dim_uses(segment->outputs.items[i].shape.dims[axis], size)) return true;
  return false;
}

static void collect_counts(Lowering *lowering) {
  Segment *segment = lowering->segment;
  NodeList counts = {0};
  if (segment->outputs.count) segment->rules = lowering->padding.rules;
  for (int i = 0; i < lowering->padding.sizes.count; i++) {
    const DataSize *size = &lowering->padding.sizes.items[i];
    if (!must_come_back(segment, size->size)) continue;
    LIST_PUSH(lowering->arena, &segment->counted_slots, dim_as_atom(size->size)->slot);
    LIST_PUSH(lowering->arena, &counts, g_reshape(size->count, SHAPE(dim_const(1))));
  }
  if (counts.count) LIST_PUSH(lowering->arena, &segment->graph->outputs, g_concat(counts.items, counts.count, 0));
}

static void close_segment(void *lowering) {
  collect_outputs(lowering);
  collect_counts(lowering);
}

// Removes the graph inputs that no kernel reads, because only their sizes or their compile-time contents were needed.
static void close_unread_ports(Arena *arena, Segment *segment) {
  Graph *graph = segment->graph;
  NodeList needed = graph_reachable(graph->node_arena, graph->outputs.items, graph->outputs.count), ports = {0};
  bool *is_read = NEW(arena, bool, graph->inputs.count);
  for (int i = 0; i < needed.count; i++)
    if (needed.items[i]->prim == PRIM_INPUT) is_read[needed.items[i]->input_index] = true;
  for (int i = 0; i < segment->inputs.count; i++) {
    SegmentInput *input = &segment->inputs.items[i];
    Node *node = input->port >= 0 && is_read[input->port] ? graph->inputs.items[input->port] : NULL;
    input->port = node ? ports.count : -1;
    if (!node) continue;
    node->input_index = input->port;
    LIST_PUSH(arena, &ports, node);
  }
  graph->inputs = ports;
}

// The first node that makes a sequence which the segment cannot hand on, or else `end`.
static int before_needed_sequences(const Lowering *lowering, int end) {
  for (int n = end - 1; lowering->sequences.count && n >= lowering->request->first_node; n--) {
    const OnnxNode *node = &lowering->request->source->nodes[n];
    for (int i = 0; i < node->output_count; i++)
      if (lowering_sequence(lowering, node->outputs[i]) && value_info(lowering, node->outputs[i])->last_use >= end)
        end = n;
  }
  return end;
}

// Lowers nodes up to `limit` at most, and sets the segment's end. Returns where it had better end, which is earlier if
// a stage on a capped size has proved too large, or if a sequence outlives it.
static int lower_nodes(Lowering *lowering, int limit) {
  const Padding *padding = &lowering->padding;
  int end = lowering->request->first_node, cheap_end = end;
  double earlier_stages = 0;
  for (int sizes = 0; end < limit && try_node(lowering, &lowering->request->source->nodes[end]); end++) {
    if (padding->sizes.count > sizes) earlier_stages = padding->capped_work;
    if (padding->capped_work - earlier_stages <= MOST_PADDED_WORK) cheap_end = end + 1;
    sizes = padding->sizes.count;
  }
  lowering->segment->end_node = end;
  return before_needed_sequences(lowering, end < limit && padding->capped_work > MOST_CAPPED_WORK ? cheap_end : end);
}

static Segment *lower_up_to(Arena *arena, const SegmentRequest *request, int limit) {
  Segment *segment = NEW(arena, Segment, 1);
  segment->graph = graph_create_droppable(arena);
  Lowering lowering = {.arena = arena, .request = request, .segment = segment, .awaited_value = -1};
  lowering.known = (KnownValues){.arena = arena, .context = &lowering, .read_input = read_input};
  lowering.padding.graph = segment->graph;
  const OnnxGraph *source = request->source;
  int end = lower_nodes(&lowering, limit);
  if (end < segment->end_node) return lower_up_to(arena, request, end);
  if (end == request->first_node && lowering.awaited_value >= 0)
    fail(ERROR_UNSUPPORTED, "node '%s' (%s): the contents of '%s' cannot be worked out while compiling",
         source->nodes[end].name, source->nodes[end].op, value_info(&lowering, lowering.awaited_value)->name);
  segment->graph->origin = NULL;
  segment->awaited_value = lowering.awaited_value;
  Error error;
  if (!try_call(close_segment, &lowering, &error)) {
    if (!may_need_counts(&lowering, &error)) rethrow(&error);
    SegmentRequest reading_back = *request;
    reading_back.target = NULL;
    return lower_up_to(arena, &reading_back, limit);
  }
  close_unread_ports(arena, segment);
  return segment;
}

Segment *segment_lower(Arena *arena, const SegmentRequest *request) {
  return lower_up_to(arena, request, request->source->node_count);
}
