// Fits the caches into the memory that the weights leave.
#include "generate/capacity.h"

enum { USUAL_CONTEXT = 4096, POSITION_MULTIPLE = 64, SLOT_ALIGNMENT = 256, MAX_CACHE_ELEMENTS = 1 << 30 };
enum { SHARES_FOR_CACHES = 8 }; // where weights stream, the caches get one such share of the memory
// The memory that caches are planned for where the provider does not tell its size. The host's pages are taken only as
// tokens fill them.
#define ASSUMED_HOST_ROOM (INT64_C(16) << 30)
#define ASSUMED_GPU_ROOM (INT64_C(4) << 30)

typedef struct CacheCost {
  int64_t per_token, per_sequence; // bytes
  int64_t widest;                  // the most elements that a token adds to one tensor
} CacheCost;

static CacheCost cache_cost(const Decoder *decoder) {
  CacheCost cost = {1, 0, 1};
  for (int i = 0; i < decoder->caches.count; i++) {
    const DecoderCache *cache = &decoder->caches.items[i];
    *(cache->kind == CACHE_STATE ? &cost.per_sequence : &cost.per_token) += (int64_t)tensor_bytes(&cache->type);
    if (cache->kind != CACHE_STATE)
      cost.widest = MAX(cost.widest, sizes_product(cache->type.sizes, 0, cache->type.rank));
  }
  return cost;
}

static int64_t tokens_that_fit(CacheCost cost, int64_t bytes, int slots) {
  return MIN((bytes / slots - cost.per_sequence) / cost.per_token, MAX_CACHE_ELEMENTS / cost.widest / slots);
}

static int64_t weight_bytes(const Session *session) {
  bool narrows = session->settings.precision >= PRECISION_FP16 && !session_is_on_host(session);
  int64_t bytes = 0;
  for (int i = 0; i < session->model->values.count; i++) {
    const OnnxTensor *tensor = session->model->values.items[i].initializer;
    if (tensor) bytes += narrows && tensor->type == DT_F32 ? 2 * tensor->count : (int64_t)tensor->data.size;
  }
  return bytes;
}

static long long mebibytes(double bytes) { return (long long)(bytes / (1 << 20) + 0.999); }

// The bytes that are left for caches, of which a sequence of `tokens` must fit.
static int64_t room_for_caches(const Session *session, CacheCost cost, int64_t tokens) {
  int64_t memory = session->device->memory_bytes, budget = (int64_t)session->settings.budgets.memory_budget;
  bool is_budgeted = budget && (!memory || budget < memory);
  if (is_budgeted) memory = budget;
  if (!memory) return session_is_on_host(session) ? ASSUMED_HOST_ROOM : ASSUMED_GPU_ROOM;
  int64_t weights = weight_bytes(session);
  double cache = (double)cost.per_token * (double)tokens + (double)cost.per_sequence;
  bool is_too_large = (double)weights + cache > (double)memory;
  if (is_too_large && weights_may_stream(session->device, session->settings.budgets) && cache < (double)memory)
    return MAX((int64_t)cache, memory / SHARES_FOR_CACHES);
  if (is_too_large)
    fail(ERROR_MEMORY,
         "the model is too large: it needs %lld MiB for its weights and %lld MiB for a context of %lld tokens, but %s "
         "%s %lld MiB. Take a file with fewer bits a weight, or a smaller context_length.",
         mebibytes((double)weights), mebibytes(cache), (long long)tokens,
         is_budgeted ? "option memory_budget" : session->device->name, is_budgeted ? "allows" : "has",
         (long long)(memory >> 20));
  return memory - weights;
}

static size_t dense_slot_bytes(const Capacity *capacity, const DecoderCache *cache) {
  TensorType type = decoder_cache_type(cache, capacity->positions);
  return tensor_bytes(&type);
}

size_t capacity_slot_bytes(const Capacity *capacity, const DecoderCache *cache) {
  return (size_t)round_up((int64_t)dense_slot_bytes(capacity, cache), SLOT_ALIGNMENT);
}

// A usual context comes before a large batch, and may take half of the room. A longer one takes at most a quarter.
Capacity capacity_choose(const Session *session, const Decoder *decoder, GeneratorSettings settings) {
  int64_t limit = settings.max_context_length, asked = settings.context_length;
  if (decoder->position_limit && (!limit || decoder->position_limit < limit)) limit = decoder->position_limit;
  if (limit && asked > limit)
    fail(ERROR_ARGUMENT, "option context_length is %lld, but the model supports at most %lld tokens", (long long)asked,
         (long long)limit);
  int64_t most = asked ? asked : limit ? limit : USUAL_CONTEXT, usual = asked ? asked : MIN(most, USUAL_CONTEXT);
  CacheCost cost = cache_cost(decoder);
  int64_t least = asked ? asked : MIN(usual, POSITION_MULTIPLE), room = room_for_caches(session, cost, least);
  Capacity capacity = {.slots = MAX(settings.max_batch, 1), .can_batch = decoder->can_batch};
  while (capacity.slots > 1 && tokens_that_fit(cost, room / 2, capacity.slots) < usual) capacity.slots--;
  int64_t fitting =
      MAX(MIN(usual, tokens_that_fit(cost, room / 2, capacity.slots)), tokens_that_fit(cost, room / 4, capacity.slots));
  capacity.context_length = MIN(most, MAX(least, fitting / POSITION_MULTIPLE * POSITION_MULTIPLE));
  if (fitting >= most) capacity.context_length = most;
  capacity.positions = round_up(capacity.context_length, POSITION_MULTIPLE);
  for (int i = 0; i < decoder->caches.count; i++)
    capacity.can_batch &= dense_slot_bytes(&capacity, &decoder->caches.items[i]) % SLOT_ALIGNMENT == 0;
  return capacity;
}
