// The operators that move or compare elements, on strings. Each string gets a number, and the operator's
// ordinary lowering runs on those, so that it is written only once.
#include <string.h>

#include "runtime/host_ops/host.h"

// Number 0 is the empty string, which is what padding gives.
typedef struct Dictionary {
  Arena *arena;
  bool compares; // so equal strings must get equal numbers
  Table numbers;
  LIST(Bytes) words;
} Dictionary;

static int32_t number_of(Dictionary *dictionary, Bytes word) {
  if (!word.size) return 0;
  if (!dictionary->compares) {
    LIST_PUSH(dictionary->arena, &dictionary->words, word);
    return dictionary->words.count - 1;
  }
  int32_t *number = table_get(&dictionary->numbers, word.data, word.size);
  if (!number) {
    number = arena_copy(dictionary->arena, &(int32_t){dictionary->words.count}, sizeof *number);
    table_put(dictionary->arena, &dictionary->numbers, word.data, word.size, number);
    LIST_PUSH(dictionary->arena, &dictionary->words, word);
  }
  return *number;
}

static Value *encode(Dictionary *dictionary, const Value *strings) {
  Value *numbers = tensor_zeros(dictionary->arena, with_element(strings->type, DT_I32));
  for (int64_t i = 0; i < strings->count; i++)
    ((int32_t *)numbers->data)[i] = number_of(dictionary, value_strings(strings)[i]);
  return numbers;
}

static Value *decode(const Dictionary *dictionary, const Value *numbers) {
  HOST_REQUIRE(numbers->type.element == DT_I32, "strings cannot be used in this way");
  Value *strings = tensor_zeros(dictionary->arena, with_element(numbers->type, DT_STRING));
  for (int64_t i = 0; i < numbers->count; i++) {
    int32_t number = ((const int32_t *)numbers->data)[i];
    HOST_REQUIRE(number >= 0 && number < dictionary->words.count, "strings cannot be used in this way");
    value_set_string(strings, i, dictionary->words.items[number]);
  }
  return strings;
}

// Returns what each input's slot held, where a stand-in has taken its place.
static ValueSlot *substitute_inputs(const HostCall *call, Dictionary *dictionary) {
  const OnnxNode *node = call->node;
  ValueSlot *originals = NEW(call->scratch, ValueSlot, node->input_count);
  bool has_strings = false;
  for (int i = 0; i < node->input_count; i++) {
    const Value *input = host_has_input(call, i) ? host_input(call, i) : NULL;
    HOST_REQUIRE(!input || input->kind == TERCEL_TENSOR, "input %d must be a tensor, but is %s", i,
                 value_text(input).chars);
    if (!input || input->type.element != DT_STRING) continue;
    originals[i] = call->context->slots.items[node->inputs[i]];
    if (originals[i].value) value_keep(call->scratch, originals[i].value);
    slot_set(call->context, node->inputs[i], encode(dictionary, input), originals[i].symbols);
    has_strings = true;
  }
  if (!has_strings) fail(ERROR_UNSUPPORTED, "this form of the operator is not supported");
  return originals;
}

static void run_on_numbers(const HostCall *call, bool gives_strings) {
  Context *context = call->context;
  const OnnxNode *node = call->node;
  Dictionary dictionary = {.arena = call->scratch, .compares = !gives_strings};
  LIST_PUSH(call->scratch, &dictionary.words, (Bytes){0});
  int live_count = context->slots.live.count;
  const ValueSlot *originals = substitute_inputs(call, &dictionary);
  outputs_set_encoded(context, gives_strings);
  run_nodes(context, call->alone);
  outputs_set_encoded(context, false);
  Value **results = NEW(call->scratch, Value *, node->output_count);
  for (int i = 0; i < node->output_count; i++) {
    Value *result = node->outputs[i] >= 0 ? context->slots.items[node->outputs[i]].value : NULL;
    if (!result) continue;
    results[i] = gives_strings ? decode(&dictionary, host_slot_tensor(call, node->outputs[i]))
                               : value_keep(call->scratch, result);
  }
  slots_unwind(context, live_count);
  for (int i = 0; i < node->input_count; i++)
    if (originals[i].value) slot_set(context, node->inputs[i], originals[i].value, originals[i].symbols);
  for (int i = 0; i < node->output_count; i++)
    if (results[i]) host_set(call, i, results[i]);
}

static void move(HostCall *call) { run_on_numbers(call, true); }
static void measure(HostCall *call) { run_on_numbers(call, false); }

const HostOperator stand_in_steps[] = {
    {"Equal", "", measure},
    {"Shape", "", measure},
    {"Size", "", measure},
    {"ArrayFeatureExtractor", ML_DOMAIN, move},
    {"Compress", "", move},
    {"Concat", "", move},
    {"DepthToSpace", "", move},
    {"Expand", "", move},
    {"Flatten", "", move},
    {"Gather", "", move},
    {"GatherElements", "", move},
    {"GatherND", "", move},
    {"OneHot", "", move},
    {"Pad", "", move},
    {"Reshape", "", move},
    {"ReverseSequence", "", move},
    {"ScatterElements", "", move},
    {"ScatterND", "", move},
    {"Slice", "", move},
    {"SpaceToDepth", "", move},
    {"Split", "", move},
    {"Squeeze", "", move},
    {"Tile", "", move},
    {"Transpose", "", move},
    {"Trilu", "", move},
    {"Unsqueeze", "", move},
    {"Where", "", move},
    {0},
};
