// The public interface: what it refuses, what it survives, and how long its objects live.
#include "rigs/session_rig.h"
#include "runtime/session.h"

static void options_are_checked(Arena *arena) {
  static const char *const CASES[][3] = {
      {"colour", "red", "unknown option 'colour'"},
      {"provider", "tpu", "unknown provider 'tpu'"},
      {"precision", "fp8", "fp32, tf32, fp16, bf16 or fp16acc, not 'fp8'"},
      {"threads", "-1", "whole number"},
      {"device", "99999999999999999999", "whole number"},
      {"shapes", "x:1x", "'x:1x'"},
      {"shapes", "1x2", "'1x2'"},
      {"specialize", "", "lazy, eager or off"},
  };
  tercel_options *options = new_options(arena, "provider CPUExecutionProvider shapes in:0:2x3,scalar:");
  for (int i = 0; i < COUNT_OF(CASES); i++)
    EXPECT(refused(tercel_options_set(options, CASES[i][0], CASES[i][1]), TERCEL_ERROR_ARGUMENT, CASES[i][2]));
}

static void null_arguments_are_refused(Arena *arena) {
  tercel_session *session;
  tercel_context *context;
  EXPECT(refused(tercel_session_open(NULL, NULL, &session), TERCEL_ERROR_ARGUMENT, "path") && !session);
  EXPECT(refused(tercel_context_create(NULL, NULL, &context), TERCEL_ERROR_ARGUMENT, "session") && !context);
  EXPECT(refused(tercel_context_run(NULL), TERCEL_ERROR_ARGUMENT, "context"));
  EXPECT(refused(tercel_options_create(NULL), TERCEL_ERROR_ARGUMENT, "result"));
  EXPECT(refused(tercel_options_set(new_options(arena, ""), "fuse", NULL), TERCEL_ERROR_ARGUMENT, "value"));
}

static void values_are_checked(Arena *arena) {
  tercel_value *value;
  const int64_t negative[] = {2, -1}, huge[] = {INT64_MAX, 0, INT64_MAX};
  EXPECT(refused(tercel_value_create(NULL, 99, 0, NULL, &value), TERCEL_ERROR_ARGUMENT, "99 is not an element type"));
  EXPECT(refused(tercel_value_create(NULL, TERCEL_INT8, 2, negative, &value), TERCEL_ERROR_ARGUMENT, "axis 1"));
  EXPECT(refused(tercel_value_create(NULL, TERCEL_INT8, 3, huge, &value), TERCEL_ERROR_MEMORY, "too large"));
  EXPECT(refused(tercel_value_wrap(NULL, TERCEL_INT8, 0, NULL, NULL, &value), TERCEL_ERROR_ARGUMENT, "data"));
  EXPECT(refused(tercel_value_copy(new_ramp(arena, NULL, 1, 0), new_ramp(arena, NULL, 2, 0)), TERCEL_ERROR_ARGUMENT,
                 "cannot copy float32[2,4] to float32[1,4]"));
  tercel_value *items[] = {new_ramp(arena, NULL, 1, 0), new_index(arena, 1)};
  EXPECT(refused(tercel_value_create_sequence(TERCEL_FLOAT32, 2, items, &value), TERCEL_ERROR_ARGUMENT, "item 1"));
}

static void strings_are_copied(Arena *arena) {
  tercel_value *value = new_tensor(arena, NULL, TERCEL_STRING, 1, (int64_t[]){2});
  size_t size;
  succeed(tercel_value_set_string(value, 1, "longer", 6));
  succeed(tercel_value_set_string(value, 1, "a\0b", 3));
  EXPECT(!memcmp(tercel_value_string(value, 1, &size), "a\0b", 4) && size == 3);
  EXPECT(!*tercel_value_string(value, 0, NULL) && !tercel_value_string(value, 2, NULL) && !tercel_value_data(value));
  EXPECT(refused(tercel_value_set_string(value, 2, "", 0), TERCEL_ERROR_ARGUMENT, "no string at index 2"));
}

static void unsupported_nodes_are_listed_together(Arena *arena) {
  Message graph = rotating_graph(arena, "n 4");
  add_node(&graph, "Blur", "y", "a");
  add_node(&graph, "Sharpen", "a", "b");
  tercel_session *session;
  EXPECT(refused(try_open(graph, NULL, &session), TERCEL_ERROR_UNSUPPORTED, "operator Blur"));
  EXPECT(refused(try_open(graph, NULL, &session), TERCEL_ERROR_UNSUPPORTED, "operator Sharpen"));
}

static bool refuses_input(tercel_context *context, const char *name, tercel_value *value, const char *words) {
  return refused(tercel_context_set_input(context, name, value), TERCEL_ERROR_ARGUMENT, words);
}

static void inputs_are_checked(Arena *arena) {
  tercel_context *context = new_context(arena, open_graph(rotating_graph(arena, "n 4"), "cpu", ""));
  EXPECT(refused(tercel_context_run(context), TERCEL_ERROR_ARGUMENT, "input 'x' is missing"));
  EXPECT(refuses_input(context, "z", NULL, "no input 'z'; its inputs are: x"));
  EXPECT(refuses_input(context, "x", new_index(arena, 0), "must have the type float32, but is int64[]"));
  EXPECT(refuses_input(context, "x", new_tensor(arena, NULL, TERCEL_FLOAT32, 0, NULL), "rank 2, as in [n,4]"));
  EXPECT(refuses_input(context, "x", new_tensor(arena, NULL, TERCEL_FLOAT32, 2, (int64_t[]){1, 5}), "4 on axis 1"));
  tercel_session *other = open_graph(rotating_graph(arena, "n 4"), "interpreter", "");
  EXPECT(refuses_input(context, "x", new_ramp(arena, other, 1, 0), "but the session is on cpu"));
  run_ramp(arena, context, 2, 0);
  succeed(tercel_context_set_output(context, "y", new_ramp(arena, NULL, 3, 0)));
  EXPECT(refused(tercel_context_run(context), TERCEL_ERROR_ARGUMENT, "output 'y' is float32[2,4]"));
  EXPECT(!tercel_context_output(context, 0));
}

static void the_option_shapes_fixes_sizes(Arena *arena) {
  Message graph = rotating_graph(arena, "n 4");
  tercel_context *context = new_context(arena, open_graph(graph, "cpu", "shapes x:3x4"));
  EXPECT(counter(context, "compilations") == 1 && reported(context, "plan", "specialized"));
  EXPECT(refuses_input(context, "x", new_ramp(arena, NULL, 2, 0), "the option shapes"));
  run_ramp(arena, context, 3, 0);
  EXPECT(counter(context, "compilations") == 1);
  tercel_session *session;
  EXPECT(refused(try_open(graph, new_options(arena, "shapes x:3x5"), &session), TERCEL_ERROR_ARGUMENT, "on axis 1"));
  EXPECT(refused(try_open(graph, new_options(arena, "shapes q:3"), &session), TERCEL_ERROR_ARGUMENT, "no input 'q'"));
}

ON_BOTH(a_bad_index_names_its_node) {
  Message graph = new_message(arena);
  add_input(&graph, "x", TERCEL_FLOAT32, "3 4");
  add_input(&graph, "row", TERCEL_INT64, "");
  add_node(&graph, "Gather", "x row", "y");
  add_output(&graph, "y", TERCEL_FLOAT32);
  tercel_context *context = new_context(arena, open_graph(graph, provider, ""));
  tercel_value *row = new_index(arena, 0);
  succeed(tercel_context_set_input(context, "x", new_ramp(arena, NULL, 3, 0)));
  succeed(tercel_context_set_input(context, "row", row));
  succeed(tercel_context_run(context));
  *(int64_t *)tercel_value_data(row) = 3;
  EXPECT(refused(tercel_context_run(context), TERCEL_ERROR_ARGUMENT, "node 'makes y': an index is out of range"));
  *(int64_t *)tercel_value_data(row) = 2;
  succeed(tercel_context_run(context));
  EXPECT(floats_of(arena, tercel_context_output(context, 0))[0] == 8);
}

static const DeviceOps *real_ops;
static int allocations_left;

static void *allocate_until_none_left(Device *device, size_t bytes) {
  if (allocations_left-- == 0) fail(ERROR_MEMORY, "out of device memory");
  return real_ops->allocate(device, bytes);
}

ON_BOTH(each_lack_of_device_memory_is_survived) {
  for (int allowed = 0;; allowed++) {
    DeviceOps *ops = NEW(arena, DeviceOps, 1);
    tercel_session *session = open_graph(rotating_graph(arena, "n 4"), provider, "");
    *ops = *(real_ops = session->device->ops);
    ops->allocate = allocate_until_none_left;
    session->device->ops = ops;
    tercel_context *context = new_context(arena, session);
    succeed(tercel_context_set_input(context, "x", new_ramp(arena, NULL, 5, 0)));
    allocations_left = allowed;
    tercel_error *error = tercel_context_run(context);
    if (!error) {
      EXPECT(allowed > 0);
      return;
    }
    EXPECT(refused(error, TERCEL_ERROR_MEMORY, "out of device memory"));
    run_ramp(arena, context, 5, 1);
  }
}

ON_BOTH(objects_are_released_in_any_order) {
  tercel_session *session;
  tercel_context *context;
  tercel_value *x, *y;
  succeed(try_open(rotating_graph(arena, "n 4"), new_options(arena, arena_printf(arena, "provider %s", provider)),
                   &session));
  succeed(tercel_context_create(session, NULL, &context));
  succeed(tercel_value_create(session, TERCEL_FLOAT32, 2, (int64_t[]){2, COLUMNS}, &x));
  succeed(tercel_value_create(session, TERCEL_FLOAT32, 2, (int64_t[]){2, COLUMNS}, &y));
  tercel_session_release(session);
  succeed(tercel_value_copy(x, new_ramp(arena, NULL, 2, 5)));
  succeed(tercel_context_set_input(context, "x", x));
  succeed(tercel_context_set_output(context, "y", y));
  tercel_value_release(x);
  succeed(tercel_context_start(context));
  tercel_context_release(context);
  EXPECT(is_rotated(arena, y, 2, 5));
  tercel_value_release(y);
}

static const char *add_amount(void *user, tercel_call *call) {
  const tercel_value *x = tercel_call_input(call, 0), *amount = tercel_call_attribute(call, "amount");
  if (!amount || tercel_call_input(call, 1)) return "it needs an amount";
  tercel_value *y;
  tercel_error *error = tercel_value_create(NULL, TERCEL_FLOAT32, tercel_value_rank(x), tercel_value_shape(x), &y);
  tercel_error_release(error);
  if (!y) return "no memory";
  const float *from = tercel_value_data(x), added = (float)*(const int64_t *)tercel_value_data(amount);
  for (size_t i = 0; i < tercel_value_bytes(x) / sizeof *from; i++)
    ((float *)tercel_value_data(y))[i] = from[i] + added;
  tercel_call_set_output(call, 0, y);
  tercel_value_release(y);
  ++*(int *)user;
  return NULL;
}

static tercel_context *context_with_own_operator(Arena *arena, const char *provider, const char *attribute,
                                                 int *calls) {
  Message graph = new_message(arena), node = new_node(arena, "AddAmount", "negated", "moved"), amount = graph;
  put_text(&amount, 1, attribute);
  put_number(&amount, 3, 10);
  put_message(&node, 5, amount);
  add_input(&graph, "x", TERCEL_FLOAT32, "n 4");
  add_node(&graph, "Neg", "x", "negated");
  put_message(&graph, 1, node);
  add_node(&graph, "Mul", "moved x", "y");
  add_output(&graph, "y", TERCEL_FLOAT32);
  tercel_options *options = new_options(arena, arena_printf(arena, "provider %s", provider));
  succeed(tercel_options_add_operator(options, "", "AddAmount", add_amount, calls));
  tercel_context *context = new_context(arena, open_with(graph, options));
  succeed(tercel_context_set_input(context, "x", new_ramp(arena, NULL, 2, 0)));
  return context;
}

ON_BOTH(own_operators_run_once_a_run) {
  int calls = 0;
  tercel_context *context = context_with_own_operator(arena, provider, "amount", &calls);
  for (int run = 1; run <= 3; run++) {
    succeed(tercel_context_run(context));
    EXPECT(calls == run && floats_of(arena, tercel_context_output(context, 0))[7] == 21);
  }
  context = context_with_own_operator(arena, provider, "other", &calls);
  EXPECT(refused(tercel_context_run(context), TERCEL_ERROR_ARGUMENT, "'makes moved' (AddAmount): it needs an amount"));
}

UNIT_MAIN(TEST(options_are_checked), TEST(null_arguments_are_refused), TEST(values_are_checked),
          TEST(strings_are_copied), TEST(unsupported_nodes_are_listed_together), TEST(inputs_are_checked),
          TEST(the_option_shapes_fixes_sizes), BOTH(a_bad_index_names_its_node),
          BOTH(each_lack_of_device_memory_is_survived), BOTH(objects_are_released_in_any_order),
          BOTH(own_operators_run_once_a_run))
