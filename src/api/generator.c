// The public calls on generators.
#include "generate/generator.h"
#include "api/api.h"

typedef struct GeneratorArguments {
  Generator *generator;
  const char *path;
  const tercel_options *options;
  const tercel_request *request;
  int64_t *id;
} GeneratorArguments;

static void open_generator(Arena *arena, void *context, void *result) {
  static const tercel_options DEFAULTS;
  const GeneratorArguments *call = context;
  *(Generator **)result = generator_open(arena, call->path, call->options ? call->options : &DEFAULTS);
}

tercel_error *tercel_generator_open(const char *path, const tercel_options *options, tercel_generator **generator) {
  if (generator) *generator = NULL;
  return api_create(open_generator, &(GeneratorArguments){.path = path, .options = options}, generator);
}

void tercel_generator_release(tercel_generator *generator) {
  if (generator && !session_is_inherited(generator->runner.session)) arena_destroy(generator->arena);
}

tercel_context *tercel_generator_context(tercel_generator *generator) { return generator->runner.context; }

const char *tercel_generator_provider(const tercel_generator *generator) {
  return tercel_session_provider(generator->runner.session);
}

int64_t tercel_generator_count(const tercel_generator *generator, tercel_generator_quantity quantity) {
  switch (quantity) {
  case TERCEL_GENERATOR_CONTEXT_LENGTH: return generator->runner.capacity.context_length;
  case TERCEL_GENERATOR_MAX_BATCH: return generator->runner.capacity.slots;
  case TERCEL_GENERATOR_VOCABULARY: return generator->runner.decoder.vocabulary;
  case TERCEL_GENERATOR_REQUESTS: return generator->request_count;
  }
  return -1;
}

static void submit(void *context) {
  const GeneratorArguments *call = context;
  REQUIRE_ARGUMENT(call->generator, "the generator");
  REQUIRE_ARGUMENT(call->request, "the request");
  int64_t id = generator_submit(call->generator, call->request);
  if (call->id) *call->id = id;
}

tercel_error *tercel_generator_submit(tercel_generator *generator, const tercel_request *request, int64_t *id) {
  return api_call(submit, &(GeneratorArguments){.generator = generator, .request = request, .id = id});
}

void tercel_generator_cancel(tercel_generator *generator, int64_t id) {
  if (generator) generator_cancel(generator, id);
}

static void step(void *generator) {
  REQUIRE_ARGUMENT(generator, "the generator");
  generator_step(generator);
}

tercel_error *tercel_generator_step(tercel_generator *generator) { return api_call(step, generator); }

const tercel_token *tercel_generator_token(const tercel_generator *generator, size_t index) {
  return index < (size_t)generator->made_count ? &generator->made[index] : NULL;
}
