// JavaScript cannot make a C function pointer, so this lends it one.
#include <tercel.h>

#ifdef __wasm__
__attribute__((import_module("runner"), import_name("placeOutput")))
#endif
tercel_value *
web_place_output(void *user, size_t output, tercel_type type, int rank, const int64_t *shape);

void tercel_web_place_outputs(tercel_context *context) {
  tercel_context_set_allocator(context, web_place_output, NULL);
}
