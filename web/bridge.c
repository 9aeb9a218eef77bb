// What JavaScript cannot make for the public interface: a C function pointer, and a structure.
#include <tercel.h>

#ifdef __wasm__
__attribute__((import_module("runner"), import_name("placeOutput")))
#endif
tercel_value *
web_place_output(void *user, size_t output, tercel_type type, int rank, const int64_t *shape);

void tercel_web_place_outputs(tercel_context *context) {
  tercel_context_set_allocator(context, web_place_output, NULL);
}

tercel_error *tercel_web_submit(tercel_generator *generator, const int32_t *prompt, size_t prompt_length,
                                const int32_t *stop_tokens, size_t stop_token_count, int32_t max_new_tokens,
                                float repetition_penalty, float temperature, int32_t top_k, float top_p, float min_p,
                                uint64_t seed, int64_t *id) {
  tercel_request request = {sizeof request,
                            prompt,
                            prompt_length,
                            stop_tokens,
                            stop_token_count,
                            max_new_tokens,
                            repetition_penalty,
                            temperature,
                            top_k,
                            top_p,
                            min_p,
                            seed};
  return tercel_generator_submit(generator, &request, id);
}
