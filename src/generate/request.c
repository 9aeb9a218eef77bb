// Checks requests, and translates their settings for the sampler.
#include "generate/request.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "base/checksum.h"
#include "device/common/support.h"
#include "onnx/ops/generation.h"

static void require_between(const char *name, float value, float high, const char *range) {
  if (!(value >= 0 && value <= high)) fail(ERROR_ARGUMENT, "%s must be %s, not %g", name, range, (double)value);
}

static void check_settings(const tercel_request *request) {
  require_between("temperature", request->temperature, FLT_MAX, "0 or more");
  require_between("top_p", request->top_p, 1, "from 0 to 1");
  require_between("min_p", request->min_p, 1, "from 0 to 1");
  require_between("repetition_penalty", request->repetition_penalty, FLT_MAX, "0 or more");
  if (request->top_k < 0) fail(ERROR_ARGUMENT, "top_k must be 0 or more, not %lld", (long long)request->top_k);
  if (request->max_new_tokens < 0)
    fail(ERROR_ARGUMENT, "max_new_tokens must be 0 or more, not %lld", (long long)request->max_new_tokens);
  if (request->stop_token_count) REQUIRE_ARGUMENT(request->stop_tokens, "the list of stop tokens");
}

static void check_prompt(const tercel_request *request, int64_t context_length, int64_t vocabulary) {
  if (!request->prompt_length) fail(ERROR_ARGUMENT, "the prompt is empty");
  REQUIRE_ARGUMENT(request->prompt, "the prompt");
  if (request->prompt_length >= (uint64_t)context_length)
    fail(ERROR_ARGUMENT, "the prompt has %zu tokens, but the context length is %lld, which must also hold the answer",
         request->prompt_length, (long long)context_length);
  for (size_t i = 0; i < request->prompt_length; i++)
    if (request->prompt[i] < 0 || request->prompt[i] >= vocabulary)
      fail(ERROR_ARGUMENT, "token %zu of the prompt is %d, but the vocabulary has %lld tokens", i,
           (int)request->prompt[i], (long long)vocabulary);
}

static void copy_request(Arena *arena, void *object, void *context) {
  Request *request = object;
  *request = *(const Request *)context;
  tercel_request *given = &request->given;
  request->arena = arena;
  given->prompt = arena_copy(arena, given->prompt, given->prompt_length * sizeof(int32_t));
  int32_t *stop_tokens = NEW(arena, int32_t, given->stop_token_count);
  for (size_t i = 0; i < given->stop_token_count; i++) stop_tokens[i] = given->stop_tokens[i];
  given->stop_tokens = stop_tokens;
}

Request *request_create(const tercel_request *given, int64_t context_length, int64_t vocabulary) {
  if (given->size != sizeof *given)
    fail(ERROR_ARGUMENT, "the request's size is %zu, but sizeof(tercel_request) is %zu", given->size, sizeof *given);
  check_settings(given);
  check_prompt(given, context_length, vocabulary);
  Request request = {.given = *given, .prompt_length = (int64_t)given->prompt_length, .end = context_length};
  if (given->max_new_tokens && given->max_new_tokens < context_length - request.prompt_length)
    request.end = request.prompt_length + given->max_new_tokens;
  if (given->top_k == 1) request.given.temperature = 0;
  if (!given->repetition_penalty) request.given.repetition_penalty = 1;
  return object_create(sizeof request, copy_request, &request);
}

bool request_is_greedy(const Request *request) {
  return !request->given.temperature && request->given.repetition_penalty == 1;
}

bool request_stops_at(const Request *request, int32_t token) {
  for (size_t i = 0; i < request->given.stop_token_count; i++)
    if (request->given.stop_tokens[i] == token) return true;
  return false;
}

// A target that no sum reaches turns a filter off. The random key depends on the seed and the position alone, and not
// on the slot or the rest of the batch.
void request_write_sampling(const Request *request, int64_t position, int32_t *row) {
  const tercel_request *given = request ? &request->given : &(tercel_request){.repetition_penalty = 1};
  float reals[] = {given->temperature ? fminf(fmaxf(1 / given->temperature, FLT_MIN), FLT_MAX) : 0,
                   given->top_k ? (float)given->top_k : FLT_MAX, given->top_p && given->top_p < 1 ? given->top_p : 2,
                   given->min_p, given->repetition_penalty};
  uint64_t words[] = {given->seed, (uint64_t)position};
  Digest key = digest_add((Digest){{0}}, words, sizeof words);
  memcpy(row + STEP_INVERSE_TEMPERATURE, reals, sizeof reals);
  memcpy(row + STEP_RANDOM_KEY, key.words, 2 * sizeof *row);
}
