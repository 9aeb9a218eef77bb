// Sorts a decoder's inputs and outputs by their names, and finds the sizes that the file leaves open.
#include "generate/decoder.h"

#include <string.h>

#include "base/text.h"
#include "onnx/lower/segment.h"

#define NOT_A_DECODER "unknown kind of language model: "

enum { MAX_PORTS = 4096, MAX_CACHE_BYTES = 1 << 30 }; // the latter for one token
enum { GQA_PAST_KEY = 3, GQA_PAST_VALUE, GQA_COSINES = 7, GQA_OUTPUTS = 3 };

static const struct {
  const char *name;
  StepInputRole role;
} INPUT_NAMES[] = {{"input_ids", STEP_INPUT_IDS},          {"attention_mask", STEP_ATTENTION_MASK},
                   {"position_ids", STEP_POSITION_IDS},    {"cache_position", STEP_POSITION_IDS},
                   {"use_cache_branch", STEP_HAS_PAST},    {"num_logits_to_keep", STEP_LOGITS_TO_KEEP},
                   {"logits_to_keep", STEP_LOGITS_TO_KEEP}};

static const OnnxValue *value_of(const OnnxModel *model, int value) { return &model->values.items[value]; }

static int find_named(const OnnxModel *model, const int *values, int count, const char *name) {
  for (int i = 0; i < count; i++)
    if (!strcmp(value_of(model, values[i])->name, name)) return values[i];
  return -1;
}

// past_key_values.0.key goes with present.0.key, and past_conv.0 with present_conv.0. Returns -1 if there is none.
static int present_for(Arena *arena, const OnnxModel *model, const char *name) {
  static const char *const PREFIXES[] = {"past_key_values", "past"};
  for (int i = 0; i < COUNT_OF(PREFIXES); i++) {
    size_t length = strlen(PREFIXES[i]);
    if (strncmp(name, PREFIXES[i], length) != 0) continue;
    const char *wanted = arena_printf(arena, "present%s", name + length);
    int present = find_named(model, model->graph->outputs, model->graph->output_count, wanted);
    if (present >= 0) return present;
  }
  return -1;
}

static bool is_group_query_attention(const OnnxNode *node) {
  return !strcmp(node->op, "GroupQueryAttention") && node->input_count > GQA_PAST_VALUE;
}

static const OnnxNode *attention_updating(const OnnxModel *model, int past, int present) {
  int producer = value_of(model, present)->producer;
  const OnnxNode *node = producer < 0 ? NULL : &model->graph->nodes[producer];
  if (!node || !is_group_query_attention(node)) return NULL;
  return node->inputs[GQA_PAST_KEY] == past || node->inputs[GQA_PAST_VALUE] == past ? node : NULL;
}

static bool is_concatenated(const OnnxModel *model, const DecoderCache *cache) {
  int producer = value_of(model, cache->present)->producer;
  const OnnxNode *node = producer < 0 ? NULL : &model->graph->nodes[producer];
  if (!node || *node->domain || strcmp(node->op, "Concat") != 0 || node->input_count != 2) return false;
  const OnnxAttribute *axis = onnx_attribute(node, "axis");
  return node->inputs[0] == cache->past && !cache->batch_axis && axis && axis->ints && axis->count == 1 &&
         (axis->ints[0] == cache->length_axis || axis->ints[0] == cache->length_axis - cache->type.rank);
}

static void note_position_limit(Decoder *decoder, const OnnxModel *model, const OnnxNode *attention) {
  int cosines = attention->input_count > GQA_COSINES ? attention->inputs[GQA_COSINES] : -1;
  const OnnxTensor *table = cosines < 0 ? NULL : value_of(model, cosines)->initializer;
  if (table && table->rank == 2 && (!decoder->position_limit || table->sizes[0] < decoder->position_limit))
    decoder->position_limit = table->sizes[0];
}

static int next_open_axis(const OnnxType *type, int from) {
  while (from < type->rank && type->sizes[from] >= 0) from++;
  return from;
}

static int64_t integer_attribute(const OnnxNode *node, const char *name) {
  const OnnxAttribute *attribute = onnx_attribute(node, name);
  return attribute && attribute->ints && attribute->count == 1 ? attribute->ints[0] : 0;
}

// The head size of a shared cache may stay open, as -1.
static void add_cache(Arena *arena, Decoder *decoder, const OnnxModel *model, int past, int present) {
  const OnnxType *declared = value_of(model, past)->type;
  const OnnxNode *attention = attention_updating(model, past, present);
  DecoderCache cache = {.past = past, .present = present, .type = {declared->element, declared->rank, {0}}};
  memcpy(cache.type.sizes, declared->sizes, sizeof cache.type.sizes);
  bool has_open_batch = declared->sizes[0] < 0;
  if (declared->sizes[0] > 1) cache.batch_axis = next_open_axis(declared, 0) % declared->rank;
  cache.length_axis = attention ? 2 : next_open_axis(declared, cache.batch_axis + 1);
  cache.kind = attention ? CACHE_SHARED : cache.length_axis < declared->rank ? CACHE_GROWING : CACHE_STATE;
  if (cache.kind == CACHE_GROWING && is_concatenated(model, &cache)) cache.kind = CACHE_CONCATENATED;
  cache.type.sizes[cache.batch_axis] = 1;
  if (cache.kind != CACHE_STATE) cache.type.sizes[cache.length_axis] = 1;
  for (int axis = 0; axis < declared->rank; axis++)
    if (attention ? declared->rank != 4 || MIN(cache.type.sizes[0], cache.type.sizes[1]) < 0 || cache.batch_axis
                  : cache.type.sizes[axis] < 0)
      fail(ERROR_UNSUPPORTED,
           NOT_A_DECODER "the cache '%s' must be [batch, heads, tokens, head size], with known heads",
           value_of(model, past)->name);
  if (attention) note_position_limit(decoder, model, attention);
  if (attention && integer_attribute(attention, "sliding_window_cache"))
    cache.window = integer_attribute(attention, "local_window_size");
  decoder->has_state |= cache.kind == CACHE_STATE;
  decoder->pads_left |= cache.kind == CACHE_CONCATENATED || cache.kind == CACHE_GROWING;
  decoder->can_batch &= has_open_batch;
  LIST_PUSH(arena, &decoder->caches, cache);
}

static void add_input(Arena *arena, Decoder *decoder, const OnnxModel *model, int value) {
  const OnnxValue *input = value_of(model, value);
  bool is_tensor = input->type && !input->type->is_sequence && input->type->rank >= 0;
  for (int i = 0; is_tensor && i < COUNT_OF(INPUT_NAMES); i++) {
    if (strcmp(input->name, INPUT_NAMES[i].name) != 0) continue;
    StepInputRole role = INPUT_NAMES[i].role;
    if (role == STEP_INPUT_IDS && (input->type->rank != 2 || input->type->sizes[1] >= 0))
      fail(ERROR_UNSUPPORTED, NOT_A_DECODER "'input_ids' must be [batch, tokens], with the number of tokens left open");
    decoder->can_batch &=
        input->type->rank == 2 ? input->type->sizes[0] < 0 : role != STEP_POSITION_IDS || input->type->rank == 3;
    LIST_PUSH(arena, &decoder->inputs, (DecoderInput){value, role});
    return;
  }
  int present = is_tensor && input->type->rank ? present_for(arena, model, input->name) : -1;
  if (present >= 0)
    add_cache(arena, decoder, model, value, present);
  else if (!input->initializer)
    fail(ERROR_UNSUPPORTED,
         NOT_A_DECODER "it has the input '%s', but a decoder takes only input_ids, attention_mask, position_ids, and "
                       "caches named past* that have an output named present*",
         input->name);
}

TensorType decoder_input_type(const OnnxModel *model, DecoderInput input, int64_t past, int64_t tokens) {
  const OnnxType *declared = value_of(model, input.value)->type;
  TensorType type = {declared->element, declared->rank, {0}};
  for (int axis = 0; axis < type.rank; axis++) type.sizes[axis] = MAX(declared->sizes[axis], 1);
  if (type.rank && input.role <= STEP_POSITION_IDS)
    type.sizes[type.rank - 1] = tokens + (input.role == STEP_ATTENTION_MASK ? past : 0);
  return type;
}

TensorType decoder_cache_type(const DecoderCache *cache, int64_t length) {
  TensorType type = cache->type;
  if (cache->kind != CACHE_STATE) type.sizes[cache->length_axis] = length;
  return type;
}

// The builder leaves the head size of its caches open. Lowering one token without any past tells it.
typedef struct SizeProbe {
  Decoder *decoder;
  const OnnxModel *model;
} SizeProbe;

static bool describe_probe_input(void *context, int value, LiveValue *live) {
  const SizeProbe *probe = context;
  const Decoder *decoder = probe->decoder;
  TensorType type = {0};
  for (int i = 0; i < decoder->inputs.count; i++)
    if (decoder->inputs.items[i].value == value)
      type = decoder_input_type(probe->model, decoder->inputs.items[i], 0, 1);
  for (int i = 0; i < decoder->caches.count; i++)
    if (decoder->caches.items[i].past == value) type = decoder_cache_type(&decoder->caches.items[i], 0);
  *live = (LiveValue){.is_tensor = true, .type = type.element, .rank = type.rank};
  for (int axis = 0; axis < type.rank; axis++) live->sizes[axis] = MAX(type.sizes[axis], 0);
  return type.element != DT_NONE;
}

static const void *read_probe_input(void *context, int value) {
  fail(ERROR_UNSUPPORTED, NOT_A_DECODER "its shapes depend on the contents of '%s'",
       value_of(((const SizeProbe *)context)->model, value)->name);
}

static OnnxNode attention_without_past(Arena *scratch, OnnxNode node) {
  int *inputs = arena_copy(scratch, node.inputs, (size_t)node.input_count * sizeof *inputs);
  inputs[GQA_PAST_KEY] = inputs[GQA_PAST_VALUE] = -1;
  OnnxAttribute *heads = NEW(scratch, OnnxAttribute, node.attribute_count);
  int head_count = 0;
  for (int i = 0; i < node.attribute_count; i++)
    if (strstr(node.attributes[i].name, "num_heads")) heads[head_count++] = node.attributes[i];
  node.inputs = inputs;
  node.input_count = MIN(node.input_count, GQA_COSINES);
  node.output_count = MIN(node.output_count, GQA_OUTPUTS);
  node.attributes = heads;
  node.attribute_count = head_count;
  return node;
}

static int64_t last_size(const SizeProbe *probe, const Segment *segment, int value) {
  for (int i = 0; i < segment->outputs.count; i++) {
    const Shape *shape = &segment->outputs.items[i].shape;
    if (segment->outputs.items[i].value == value && shape->rank) return dim_hint(shape->dims[shape->rank - 1]);
  }
  fail(ERROR_UNSUPPORTED, NOT_A_DECODER "the last size of '%s' is left open, and depends on data",
       value_of(probe->model, value)->name);
}

static void probe_sizes(Arena *scratch, void *context) {
  SizeProbe *probe = context;
  Decoder *decoder = probe->decoder;
  OnnxGraph graph = *probe->model->graph;
  OnnxNode *nodes = arena_copy(scratch, graph.nodes, (size_t)graph.node_count * sizeof *nodes);
  for (int n = 0; n < graph.node_count; n++)
    if (is_group_query_attention(&nodes[n])) nodes[n] = attention_without_past(scratch, nodes[n]);
  graph.nodes = nodes;
  const Segment *segment = segment_lower(scratch, &(SegmentRequest){.model = probe->model,
                                                                    .source = &graph,
                                                                    .context = probe,
                                                                    .describe = describe_probe_input,
                                                                    .read = read_probe_input});
  if (decoder->vocabulary < 0) decoder->vocabulary = last_size(probe, segment, decoder->logits);
  for (DecoderCache *cache = decoder->caches.items; cache < decoder->caches.items + decoder->caches.count; cache++)
    if (cache->kind == CACHE_SHARED && cache->type.sizes[3] < 0)
      cache->type.sizes[3] = last_size(probe, segment, cache->present);
}

static int find_input(const OnnxModel *model, const char *name) {
  return find_named(model, model->graph->inputs, model->graph->input_count, name);
}

// Whether the contents of an input reach the logits. `skips_embeddings` leaves out the ways that embed a position.
static bool reaches_logits(Arena *arena, const Decoder *decoder, const OnnxModel *model, int input,
                           bool skips_embeddings) {
  bool *is_reached = NEW(arena, bool, model->values.count);
  is_reached[input] = true;
  for (const OnnxNode *node = model->graph->nodes; node < model->graph->nodes + model->graph->node_count; node++) {
    bool embeds = !strcmp(node->op, "Gather") || strstr(node->op, "RotaryEmbedding"), passes = false;
    if (!strcmp(node->op, "Shape") || (skips_embeddings && (!strcmp(node->op, "Sin") || !strcmp(node->op, "Cos"))))
      continue;
    for (int i = 0; i < node->input_count && !(i && skips_embeddings && embeds); i++)
      passes |= node->inputs[i] >= 0 && is_reached[node->inputs[i]];
    for (const OnnxAttribute *attribute = node->attributes; attribute < node->attributes + node->attribute_count;
         attribute++)
      for (int i = 0; attribute->graph && i < attribute->graph->capture_count; i++)
        passes |= is_reached[attribute->graph->captures[i]];
    for (int i = 0; passes && i < node->output_count; i++)
      if (node->outputs[i] >= 0) is_reached[node->outputs[i]] = true;
  }
  return is_reached[decoder->logits];
}

// Only the mask tells a sequence's length. Padding at the start also needs explicit positions, from which the model
// must not work out its causal mask.
static bool tolerates_padding(Arena *arena, const Decoder *decoder, const OnnxModel *model) {
  int mask = find_input(model, "attention_mask"), positions = find_input(model, "position_ids");
  if (mask < 0 || !reaches_logits(arena, decoder, model, mask, false)) return false;
  return !decoder->pads_left || (positions >= 0 && reaches_logits(arena, decoder, model, positions, false) &&
                                 !reaches_logits(arena, decoder, model, positions, true));
}

// Growing values have one length for all rows, and must agree on it with every other cache that is concatenated.
static void settle_batching(Arena *arena, Decoder *decoder, const OnnxModel *model) {
  DecoderCache *caches = decoder->caches.items, *end = caches + decoder->caches.count;
  for (const DecoderCache *cache = caches; cache < end && !decoder->growing; cache++)
    if (cache->kind == CACHE_GROWING) decoder->growing = cache;
  for (DecoderCache *cache = caches; cache < end; cache++) {
    if (decoder->growing && cache->kind == CACHE_CONCATENATED) cache->kind = CACHE_GROWING;
    decoder->can_batch &= !decoder->pads_left || cache->kind == CACHE_CONCATENATED;
  }
  decoder->can_batch &= tolerates_padding(arena, decoder, model);
}

// The builder chooses LongRoPE's tables by If(Greater(the mask's width, a constant)). Where the mask cannot be wider
// than the sequence, the chunks of a long prompt could not all select the long tables.
static void find_short_context(Decoder *decoder, const OnnxModel *model) {
  const OnnxGraph *graph = model->graph;
  for (const OnnxNode *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
    if (strcmp(node->op, "If") != 0 || !node->input_count || node->inputs[0] < 0) continue;
    int producer = value_of(model, node->inputs[0])->producer;
    const OnnxNode *test = producer < 0 ? NULL : &graph->nodes[producer];
    if (!test || strcmp(test->op, "Greater") != 0 || test->input_count != 2 || test->inputs[1] < 0) continue;
    const OnnxTensor *bound = value_of(model, test->inputs[1])->initializer;
    if (!bound || bound->type != DT_I64 || bound->data.size != sizeof(int64_t)) continue;
    int64_t length = scalar_load(DT_I64, bound->data.data, 0).integer;
    if (length > 1) *(decoder->pads_left ? &decoder->position_limit : &decoder->short_context) = length;
  }
}

Decoder decoder_recognize(Arena *arena, const OnnxModel *model) {
  const OnnxGraph *graph = model->graph;
  Decoder decoder = {.logits = find_named(model, graph->outputs, graph->output_count, "logits"), .can_batch = true};
  if (graph->input_count > MAX_PORTS || graph->output_count > MAX_PORTS)
    fail(ERROR_UNSUPPORTED, NOT_A_DECODER "it has more than %d inputs or outputs", MAX_PORTS);
  if (find_input(model, "inputs_embeds") >= 0)
    fail(ERROR_UNSUPPORTED, NOT_A_DECODER "it takes 'inputs_embeds' in place of tokens; onnxruntime-genai's builder "
                                          "keeps the embedding table with the option exclude_embeds=false");
  if (find_input(model, "input_ids") < 0) fail(ERROR_UNSUPPORTED, NOT_A_DECODER "it has no input 'input_ids'");
  if (decoder.logits < 0) fail(ERROR_UNSUPPORTED, NOT_A_DECODER "it has no output 'logits'");
  for (int i = 0; i < graph->input_count; i++) add_input(arena, &decoder, model, graph->inputs[i]);
  if (!decoder.caches.count)
    fail(ERROR_UNSUPPORTED,
         NOT_A_DECODER "it has no KV cache; Optimum exports one with the task text-generation-with-past");
  const OnnxType *logits = value_of(model, decoder.logits)->type;
  decoder.vocabulary = logits && logits->rank > 0 ? logits->sizes[logits->rank - 1] : -1;
  bool has_open_size = decoder.vocabulary < 0;
  for (int i = 0; i < decoder.caches.count; i++)
    has_open_size |= decoder.caches.items[i].type.sizes[decoder.caches.items[i].type.rank - 1] < 0;
  settle_batching(arena, &decoder, model);
  find_short_context(&decoder, model);
  if (has_open_size) with_scratch_arena(probe_sizes, &(SizeProbe){&decoder, model});
  for (const DecoderCache *cache = decoder.caches.items; cache < decoder.caches.items + decoder.caches.count; cache++)
    if (dtype_bits(cache->type.element) < 8 || tensor_bytes(&cache->type) > MAX_CACHE_BYTES)
      fail(ERROR_UNSUPPORTED, NOT_A_DECODER "the cache '%s' would be %s", value_of(model, cache->past)->name,
           tensor_type_text(&cache->type).chars);
  return decoder;
}
