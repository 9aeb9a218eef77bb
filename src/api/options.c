// The public calls on options.
#include "runtime/options.h"
#include "api/api.h"
#include "onnx/lower/operators.h"
#include "runtime/value.h"

typedef struct SetOptionArguments {
  tercel_options *options;
  const char *key, *value;
} SetOptionArguments;

static void set_option(void *context) {
  const SetOptionArguments *call = context;
  REQUIRE_ARGUMENT(call->options, "options");
  REQUIRE_ARGUMENT(call->key, "the option's key");
  REQUIRE_ARGUMENT(call->value, "the option's value");
  options_set(call->options, call->key, call->value);
}

tercel_error *tercel_options_set(tercel_options *options, const char *key, const char *value) {
  return api_call(set_option, &(SetOptionArguments){options, key, value});
}

int tercel_has_operator(const char *domain, const char *name) {
  return domain && name && operator_find(&(OnnxNode){.op = name, .domain = domain});
}

typedef struct SupplyArguments {
  tercel_options *options;
  const char *name;
  tercel_value *weight;
  Bytes file;
} SupplyArguments;

static const char *supplied_name(const SupplyArguments *supply) {
  REQUIRE_ARGUMENT(supply->options, "options");
  REQUIRE_ARGUMENT(supply->name, "the name");
  return arena_printf(supply->options->arena, "%s", supply->name);
}

static void add_weight(void *context) {
  const SupplyArguments *supply = context;
  REQUIRE_ARGUMENT(supply->weight, "the weight");
  const char *name = supplied_name(supply);
  SuppliedWeight weight = {name, value_keep(supply->options->arena, supply->weight)};
  LIST_PUSH(supply->options->arena, &supply->options->weights, weight);
}

static void add_file(void *context) {
  const SupplyArguments *supply = context;
  if (supply->file.size) REQUIRE_ARGUMENT(supply->file.data, "the file's contents");
  NamedBytes file = {supplied_name(supply), supply->file};
  LIST_PUSH(supply->options->arena, &supply->options->files, file);
}

tercel_error *tercel_options_add_weight(tercel_options *options, const char *name, tercel_value *value) {
  return api_call(add_weight, &(SupplyArguments){.options = options, .name = name, .weight = value});
}

tercel_error *tercel_options_add_file(tercel_options *options, const char *location, const void *bytes, size_t size) {
  return api_call(add_file, &(SupplyArguments){.options = options, .name = location, .file = {bytes, size}});
}

typedef struct AddOperatorArguments {
  tercel_options *options;
  UserOperator added;
} AddOperatorArguments;

static void add_operator(void *context) {
  const AddOperatorArguments *registration = context;
  tercel_options *options = registration->options;
  REQUIRE_ARGUMENT(options, "options");
  REQUIRE_ARGUMENT(registration->added.domain && registration->added.name, "the operator's domain or name");
  REQUIRE_ARGUMENT(registration->added.run, "the operator's function");
  UserOperator added = user_operator_copy(options->arena, registration->added);
  LIST_PUSH(options->arena, &options->operators, added);
}

tercel_error *tercel_options_add_operator(tercel_options *options, const char *domain, const char *name,
                                          tercel_operator run, void *user) {
  return api_call(add_operator, &(AddOperatorArguments){options, {domain, name, run, user}});
}

static void require_options(void *options) { REQUIRE_ARGUMENT(options, "options"); }

tercel_error *tercel_options_set_progress(tercel_options *options, tercel_progress report, void *user) {
  if (options) options->progress = (Progress){report, user};
  return api_call(require_options, options);
}

static void create_options(Arena *arena, void *unused, void *result) {
  (void)unused;
  tercel_options *options = NEW(arena, tercel_options, 1);
  options->arena = arena;
  *(tercel_options **)result = options;
}

tercel_error *tercel_options_create(tercel_options **options) {
  if (options) *options = NULL;
  return api_create(create_options, NULL, options);
}

void tercel_options_release(tercel_options *options) {
  if (options) arena_destroy(options->arena);
}
