// Sessions on the stand-in driver, which runs no kernel: failures of each call, streams, threads and leaks.
#include "device/cuda/device.h"
#include "fake_cuda.h"
#include "rigs/session_rig.h"
#include "runtime/context/context.h"

static void expect_good_order(const FakeCuda *fake) {
  if (*fake->misuse) fail(ERROR_INTERNAL, "with call %ld failing: %s", fake->failing_call, fake->misuse);
  EXPECT(!fake->live_objects && !fake_cuda_context_depth() && !fake_cuda_capture_mode());
}

// Binds rows of a ramp to a model that also passes its input on, so that there is a result to check.
static tercel_error *try_rows(Arena *arena, tercel_context *context, int rows) {
  succeed(tercel_context_set_input(context, "x", new_ramp(arena, NULL, rows, 1)));
  tercel_error *error = tercel_context_run(context);
  if (!error)
    EXPECT(floats_of(arena, tercel_context_output(context, 1))[rows * COLUMNS - 1] == (float)(rows * COLUMNS));
  return error;
}

static tercel_session *open_on_cuda(Arena *arena, const char *settings) {
  Message graph = rotating_graph(arena, "n 4");
  add_output(&graph, "x", TERCEL_FLOAT32);
  return open_graph(graph, "cuda", settings);
}

static void run_again_after_a_failure(Arena *arena, void *has_opened) {
  tercel_context *context = new_context(arena, open_on_cuda(arena, "specialize off"));
  *(bool *)has_opened = true;
  for (int rows = 2; rows < 30; rows += 3) {
    tercel_error *error = try_rows(arena, context, rows);
    tercel_error_release(error);
    if (error) succeed(try_rows(arena, context, rows));
  }
}

static void run_in_arena(void *has_opened) { with_scratch_arena(run_again_after_a_failure, has_opened); }

static void a_context_survives_the_failure_of_any_call(Arena *arena) {
  (void)arena;
  for (long call = 1;; call++) {
    FakeCuda *fake = fake_cuda_reset();
    fake->failing_call = call;
    bool has_opened = false;
    Error error;
    if (!try_call(run_in_arena, &has_opened, &error) && has_opened) rethrow(&error);
    expect_good_order(fake);
    if (fake->calls < call) return;
  }
}

static void count_steady_calls(Arena *arena, void *argument) {
  const FakeCuda *fake = argument;
  tercel_session *session = open_graph(rotating_graph(arena, "3 4"), "cuda", "");
  const CudaQueue *lender = (const CudaQueue *)session->queue;
  const char *setting = arena_printf(arena, "stream %llu", (unsigned long long)(uintptr_t)lender->stream);
  long streams = fake_cuda_calls("cuStreamCreate");
  tercel_context *context;
  succeed(tercel_context_create(session, new_options(arena, setting), &context));
  arena_defer(arena, drop_context, context);
  EXPECT(fake_cuda_calls("cuStreamCreate") == streams);
  succeed(tercel_context_set_input(context, "x", new_ramp(arena, session, 3, 0)));
  succeed(tercel_context_set_output(context, "y", new_ramp(arena, session, 3, 0)));
  for (int run = 0; run < 2; run++) succeed(tercel_context_run(context));
  long calls = fake->calls, launches = fake_cuda_calls("cuGraphLaunch");
  for (int run = 0; run < 100; run++) succeed(tercel_context_run(context));
  EXPECT(fake_cuda_calls("cuGraphLaunch") - launches == 100 && fake->calls - calls <= 400);
}

static void a_steady_run_is_one_launch_on_the_callers_stream(Arena *arena) {
  (void)arena;
  FakeCuda *fake = fake_cuda_reset();
  with_scratch_arena(count_steady_calls, fake);
  expect_good_order(fake);
}

static long waits_of_a_copy(Arena *arena, tercel_value *value) {
  long waits = fake_cuda_calls("cuStreamSynchronize");
  succeed(tercel_value_copy(new_ramp(arena, NULL, 3, 0), value));
  return fake_cuda_calls("cuStreamSynchronize") - waits;
}

static void a_copy_waits_for_the_callers_stream(Arena *arena) {
  fake_cuda_reset();
  tercel_session *session = open_graph(rotating_graph(arena, "3 4"), "cuda", "");
  tercel_value *value = new_ramp(arena, session, 3, 0);
  long alone = waits_of_a_copy(arena, value);
  const CudaQueue *lender = (const CudaQueue *)new_context(arena, session)->queue.handle;
  const char *setting = arena_printf(arena, "stream %llu", (unsigned long long)(uintptr_t)lender->stream);
  tercel_context *context;
  succeed(tercel_context_create(session, new_options(arena, setting), &context));
  long beside = waits_of_a_copy(arena, value);
  tercel_context_release(context);
  EXPECT(beside == alone + 1 && waits_of_a_copy(arena, value) == alone);
}

static void run_hot_shapes(Arena *arena, void *session) {
  tercel_context *context = new_context(arena, session);
  for (int run = 0; run < 200; run++) succeed(try_rows(arena, context, 2 + run / 40));
}

static void run_in_threads(Arena *arena, void *unused) {
  (void)unused;
  in_threads(arena, run_hot_shapes, open_on_cuda(arena, ""));
}

static void threads_and_the_background_leave_nothing_behind(Arena *arena) {
  (void)arena;
  FakeCuda *fake = fake_cuda_reset();
  with_scratch_arena(run_in_threads, NULL);
  expect_good_order(fake);
}

typedef struct Style {
  const char *settings, *used, *unused;
} Style;

static void run_in_style(Arena *arena, void *settings) {
  tercel_session *session = open_on_cuda(arena, settings);
  tercel_context *context = new_context(arena, session);
  for (int rows = 2; rows < 14; rows++) succeed(try_rows(arena, context, rows));
}

static void options_choose_how_to_launch_and_wait(Arena *arena) {
  static const Style STYLES[] = {{"replay off", "cuLaunchKernel", "cuGraphCreate"},
                                 {"wait spin", "cuStreamQuery", "cuEventSynchronize"},
                                 {"wait sleep", "cuEventSynchronize", "cuStreamQuery"}};
  for (int i = 0; i < COUNT_OF(STYLES); i++) {
    FakeCuda *fake = fake_cuda_reset();
    with_scratch_arena(run_in_style, arena_printf(arena, "%s", STYLES[i].settings));
    EXPECT(fake_cuda_calls(STYLES[i].used) >= 12 && !fake_cuda_calls(STYLES[i].unused));
    expect_good_order(fake);
  }
}

static void idle_until_stirred(Arena *arena, void *unused) {
  (void)unused;
  succeed(try_rows(arena, new_context(arena, open_on_cuda(arena, "keep_warm 1")), 2));
  long copies = fake_cuda_calls("cuMemcpyDtoDAsync_v2");
  int64_t deadline = os_now_ns() + INT64_C(20000000000);
  while (fake_cuda_calls("cuMemcpyDtoDAsync_v2") < copies + 3) {
    EXPECT(os_now_ns() < deadline);
    os_yield();
  }
}

static void keep_warm_works_until_the_session_ends(Arena *arena) {
  (void)arena;
  FakeCuda *fake = fake_cuda_reset();
  with_scratch_arena(idle_until_stirred, NULL);
  expect_good_order(fake);
}

static void no_thread_disturbs_a_graph_capture(Arena *arena) {
  (void)arena;
  FakeCuda *fake = fake_cuda_reset();
  fake->is_capturing = true;
  with_scratch_arena(run_in_threads, NULL);
  with_scratch_arena(idle_until_stirred, NULL);
  expect_good_order(fake);
}

static void count_calls_for_tokens(Arena *arena, void *unused) {
  (void)unused;
  enum { TOKENS = 50 };
  Message graph = new_message(arena), concat = new_node(arena, "Concat", "past x", "present");
  Message axis = new_message(arena);
  put_text(&axis, 1, "axis");
  put_number(&axis, 3, 0);
  put_number(&axis, 20, 2);
  put_message(&concat, 5, axis);
  put_message(&graph, 1, concat);
  add_input(&graph, "past", TERCEL_FLOAT32, "n 4");
  add_input(&graph, "x", TERCEL_FLOAT32, "1 4");
  add_output(&graph, "present", TERCEL_FLOAT32);
  tercel_session *session = open_graph(graph, "cuda", "");
  tercel_context *context = new_context(arena, session);
  tercel_value *cache;
  succeed(tercel_value_create_growing(new_ramp(arena, session, TOKENS + 1, 0), 0, &cache));
  arena_defer(arena, drop_value, cache);
  succeed(tercel_value_set_length(cache, 1));
  succeed(tercel_context_set_input(context, "x", new_ramp(arena, session, 1, 0)));
  succeed(tercel_context_set_input(context, "past", cache));
  succeed(tercel_context_set_output(context, "present", cache));
  for (int token = 0; token < TOKENS; token++) succeed(tercel_context_run(context));
  EXPECT(tercel_value_shape(cache)[0] == TOKENS + 1 && counter(context, "recordings") == 1);
  EXPECT(!fake_cuda_calls("cuMemcpyDtoDAsync_v2") && !fake_cuda_calls("cuGraphExecKernelNodeSetParams_v2"));
}

static void a_token_copies_no_cache_and_patches_no_node(Arena *arena) {
  (void)arena;
  FakeCuda *fake = fake_cuda_reset();
  with_scratch_arena(count_calls_for_tokens, NULL);
  expect_good_order(fake);
}

// Returns the driver calls that pass 16 MiB from one host tensor through the device to another.
static long calls_to_pass_on(Arena *arena, const FakeCuda *fake, bool is_pinned) {
  enum { ROWS = 1 << 20, LAST = ROWS * COLUMNS - 1 };
  float *own = NEW(arena, float, LAST + 1);
  tercel_session *session = open_on_cuda(arena, "specialize off");
  tercel_value *values[2];
  for (int i = 0; i < COUNT_OF(values); i++) {
    const int64_t shape[] = {ROWS, COLUMNS};
    succeed(!is_pinned ? tercel_value_create(NULL, TERCEL_FLOAT32, 2, shape, &values[i])
            : i        ? tercel_value_wrap_pinned(session, TERCEL_FLOAT32, 2, shape, own, &values[i])
                       : tercel_value_create_pinned(session, TERCEL_FLOAT32, 2, shape, &values[i]));
    memset(tercel_value_data(values[i]), 0, tercel_value_bytes(values[i]));
  }
  tercel_value *on_device = new_ramp(arena, session, ROWS, 0);
  ((float *)tercel_value_data(values[0]))[LAST] = 7;
  long before = fake->calls;
  succeed(tercel_value_copy(on_device, values[0]));
  succeed(tercel_value_copy(values[1], on_device));
  long calls = fake->calls - before;
  EXPECT(((float *)tercel_value_data(values[1]))[LAST] == 7);
  for (int i = 0; i < COUNT_OF(values); i++) tercel_value_release(values[i]);
  return calls;
}

static void compare_pinned_with_pageable(Arena *arena, void *fake) {
  EXPECT(2 * calls_to_pass_on(arena, fake, true) < calls_to_pass_on(arena, fake, false));
}

static void pinned_values_are_not_staged(Arena *arena) {
  (void)arena;
  FakeCuda *fake = fake_cuda_reset();
  with_scratch_arena(compare_pinned_with_pageable, fake);
  expect_good_order(fake);
}

// Doubles x once for each of its elements, while `condition` holds: "on", or "more" if its largest is to be a number.
static tercel_context *open_a_loop(Arena *arena, const char *condition, const char *settings) {
  Message body = new_message(arena), attribute = new_message(arena), graph = new_message(arena);
  add_input(&body, "trip", TERCEL_INT64, "");
  add_input(&body, "on", TERCEL_BOOL, "");
  add_input(&body, "old", TERCEL_FLOAT32, NULL);
  add_node(&body, "Add", "old old", "new");
  add_node(&body, "ReduceMax", "new", "most");
  add_node(&body, "Equal", "most most", "more");
  add_output(&body, condition, TERCEL_BOOL);
  add_output(&body, "new", TERCEL_FLOAT32);
  put_text(&attribute, 1, "body");
  put_message(&attribute, 6, body);
  Message loop = new_node(arena, "Loop", "count true x", "y");
  put_message(&loop, 5, attribute);
  add_input(&graph, "x", TERCEL_FLOAT32, "n 4");
  add_node(&graph, "Size", "x", "count");
  add_node(&graph, "Equal", "count count", "true");
  put_message(&graph, 1, loop);
  add_output(&graph, "y", TERCEL_FLOAT32);
  add_output(&graph, "x", TERCEL_FLOAT32);
  return new_context(arena, open_graph(graph, "cuda", settings));
}

static void run_a_while_loop(Arena *arena, void *unused) {
  (void)unused;
  tercel_context *context = open_a_loop(arena, "more", "specialize off");
  for (int rows = 2; rows < 14; rows++) succeed(try_rows(arena, context, rows));
}

static void loop_in_arena(void *unused) { with_scratch_arena(run_a_while_loop, unused); }

static void a_while_loop_is_one_launch_and_leaks_nothing_if_a_call_fails(Arena *arena) {
  (void)arena;
  for (long call = 1;; call++) {
    FakeCuda *fake = fake_cuda_reset();
    fake->failing_call = call;
    Error error;
    bool has_run = try_call(loop_in_arena, NULL, &error);
    expect_good_order(fake);
    if (fake->calls >= call) continue;
    EXPECT(has_run && fake_cuda_calls("cuGraphLaunch") == 12 && fake_cuda_calls("cuGraphAddNode_v2"));
    return;
  }
}

static void the_host_tests_conditions_for_an_older_driver(Arena *arena) {
  (void)arena;
  FakeCuda *fake = fake_cuda_reset();
  fake->version = 12020;
  loop_in_arena(NULL);
  EXPECT(!fake_cuda_calls("cuGraphAddNode_v2") && fake_cuda_calls("cuGraphLaunch") >= 24);
  expect_good_order(fake);
}

static void run_100_trips(Arena *arena, void *unused) {
  (void)unused;
  succeed(try_rows(arena, open_a_loop(arena, "on", "specialize eager"), 25));
}

static void constant_trips_share_launches(Arena *arena) {
  (void)arena;
  FakeCuda *fake = fake_cuda_reset();
  with_scratch_arena(run_100_trips, NULL);
  EXPECT(fake_cuda_calls("cuGraphLaunch") < 30);
  expect_good_order(fake);
}

static int cancel_a_loop(void *unused, const char *stage, int64_t done, int64_t total) {
  (void)unused, (void)done, (void)total;
  return !strcmp(stage, "loop");
}

static void cancel_an_endless_loop(Arena *arena, void *argument) {
  FakeCuda *fake = argument;
  tercel_context *context = open_a_loop(arena, "more", "wait sleep");
  tercel_context_set_progress(context, cancel_a_loop, NULL);
  fake->loops_forever = true;
  EXPECT(refused(try_rows(arena, context, 3), TERCEL_ERROR_CANCELLED, "cancelled") && !fake->cancel_word);
  fake->loops_forever = false;
  succeed(try_rows(arena, context, 3));
}

static void cancelling_reaches_a_loop_on_the_device(Arena *arena) {
  (void)arena;
  FakeCuda *fake = fake_cuda_reset();
  with_scratch_arena(cancel_an_endless_loop, fake);
  expect_good_order(fake);
}

UNIT_MAIN(TEST(constant_trips_share_launches), TEST(a_while_loop_is_one_launch_and_leaks_nothing_if_a_call_fails),
          TEST(the_host_tests_conditions_for_an_older_driver), TEST(cancelling_reaches_a_loop_on_the_device),
          TEST(pinned_values_are_not_staged), TEST(no_thread_disturbs_a_graph_capture),
          TEST(options_choose_how_to_launch_and_wait), TEST(keep_warm_works_until_the_session_ends),
          TEST(a_token_copies_no_cache_and_patches_no_node), TEST(a_context_survives_the_failure_of_any_call),
          TEST(a_steady_run_is_one_launch_on_the_callers_stream), TEST(threads_and_the_background_leave_nothing_behind),
          TEST(a_copy_waits_for_the_callers_stream))
