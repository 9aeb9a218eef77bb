// Public errors, and the calls that need no object.
#include "api/api.h"

#include "base/dtype.h"
#include "onnx/read/location.h"

static const tercel_error NO_MEMORY = {{ERROR_MEMORY, "out of host memory"}};

static void allocate_error(void *result) { *(tercel_error **)result = heap_allocate(sizeof(tercel_error)); }

tercel_error *api_error(const Error *error) {
  tercel_error *result;
  Error ignored;
  if (!try_call(allocate_error, &result, &ignored)) return (tercel_error *)&NO_MEMORY;
  result->error = *error;
  return result;
}

tercel_error *api_call(void (*body)(void *context), void *context) {
  Error error;
  return try_call(body, context, &error) ? NULL : api_error(&error);
}

tercel_error *api_call_with_scratch(void (*body)(Arena *scratch, void *context), void *context) {
  Error error;
  return try_with_scratch_arena(body, context, &error) ? NULL : api_error(&error);
}

typedef struct CreateArguments {
  void (*build)(Arena *arena, void *context, void *result);
  void *context, *result;
  Arena *arena;
} CreateArguments;

static void create(void *context) {
  CreateArguments *creation = context;
  REQUIRE_ARGUMENT(creation->result, "the place for the result");
  creation->arena = arena_create();
  creation->build(creation->arena, creation->context, creation->result);
}

tercel_error *api_create(void (*build)(Arena *arena, void *context, void *result), void *context, void *result) {
  CreateArguments creation = {build, context, result, NULL};
  tercel_error *error = api_call(create, &creation);
  if (error) arena_destroy(creation.arena);
  return error;
}

const char *tercel_version(void) { return TERCEL_VERSION; }
const char *tercel_type_name(tercel_type type) { return dtype_name((DType)type); }

static void check_location(Arena *scratch, void *context) {
  const char **paths = context;
  REQUIRE_ARGUMENT(paths[0] && paths[1], "a path");
  location_path(scratch, paths[0], paths[1]);
}

tercel_error *tercel_check_location(const char *model, const char *location) {
  return api_call_with_scratch(check_location, (const char *[]){model, location});
}

tercel_code tercel_error_code(const tercel_error *error) { return (tercel_code)error->error.code; }
const char *tercel_error_message(const tercel_error *error) { return error->error.message; }

void tercel_error_release(tercel_error *error) {
  if (error != &NO_MEMORY) heap_free(error);
}

void api_rethrow(tercel_error *error) {
  if (!error) return;
  Error copy = error->error;
  tercel_error_release(error);
  rethrow(&copy);
}
