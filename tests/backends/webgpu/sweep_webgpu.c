// Fails each call to wgpu-native and each allocation in turn, or loses the device there.
#include "device/webgpu/device.h"
#include "device/webgpu/provider.h"
#include "faulty_wgpu.h"

enum { ROWS = 3 };

// y = x[at], in bytes. One small kernel keeps each trial short.
static Message picking_graph(Arena *arena) {
  Message graph = new_message(arena);
  add_input(&graph, "x", TERCEL_INT8, "n 3");
  add_input(&graph, "at", TERCEL_INT64, "");
  add_node(&graph, "Gather", "x at", "y");
  add_output(&graph, "y", TERCEL_INT8);
  return graph;
}

static tercel_value *new_bytes(Arena *arena, int64_t rows, int64_t columns) {
  tercel_value *value = new_tensor(arena, NULL, TERCEL_INT8, 2, (int64_t[]){rows, columns});
  for (int i = 0; i < rows * columns; i++) ((int8_t *)tercel_value_data(value))[i] = (int8_t)i;
  return value;
}

static tercel_error *pick(const Use *use, int64_t rows, int64_t at) {
  succeed(tercel_context_set_input(use->context, "x", new_bytes(use->arena, rows, 3)));
  succeed(tercel_context_set_input(use->context, "at", new_index(use->arena, at)));
  tercel_error *error = tercel_context_run(use->context);
  if (!error) EXPECT(((int8_t *)tercel_value_data(tercel_context_output(use->context, 0)))[2] == 3 * at + 2);
  return error;
}

// The second run rebinds, the third encodes ahead, and the last sets the status word.
static void run_and_blame(Use *use) {
  for (int run = 0; run < 3; run++) succeed(pick(use, run ? 300 : ROWS, run));
  tercel_error *error = pick(use, 300, 300);
  EXPECT(error);
  if (!strstr(tercel_error_message(error), "out of range")) succeed(error);
  tercel_error_release(error);
}

static void run_and_profile(Use *use) {
  succeed(tercel_context_set_input(use->context, "x", new_bytes(use->arena, ROWS, 3)));
  succeed(tercel_context_set_input(use->context, "at", new_index(use->arena, 1)));
  EXPECT(reported(use->context, "profile", "calls") == 1);
}

// Rows of one byte inside rows of three, which only the copy kernel can move.
static void copy_parts_of_words(Use *use) {
  tercel_value *storage = new_tensor(use->arena, use->session, TERCEL_INT8, 2, (int64_t[]){2, 3}), *growing;
  tercel_value *whole = new_bytes(use->arena, 2, 3);
  succeed(tercel_value_copy(storage, whole));
  succeed(tercel_value_create_growing(storage, 1, &growing));
  arena_defer(use->arena, drop_value, growing);
  succeed(tercel_value_set_length(growing, 1));
  succeed(tercel_value_copy(growing, new_bytes(use->arena, 2, 1)));
  succeed(tercel_value_copy(whole, storage));
  EXPECT(!memcmp(tercel_value_data(whole), (int8_t[]){0, 1, 2, 1, 4, 5}, 6));
}

static void run_once(Use *use) { succeed(pick(use, ROWS, 1)); }
static void do_nothing(Use *use) { (void)use; }

// Some failures, such as that of a wait, have no stated cause.
static Trial trial_of(Message graph, void (*task)(Use *use)) {
  return (Trial){.provider = "webgpu", .graph = graph, .task = task, .allows_device_errors = true};
}

// Sessions share the device, so this one spares each trial the making of another.
static void keep_device_open(Arena *arena) {
  Trial trial = trial_of(picking_graph(arena), run_once);
  open_and_run(&(Use){.arena = arena, .trial = &trial});
}

static void sweep_calls(Message graph, void (*task)(Use *use)) {
  keep_device_open(graph.arena);
  EXPECT(sweep_trial(trial_of(graph, task), FAULT_DRIVER, 1) > 30);
}

static void calls_of_runs(Arena *arena) { sweep_calls(picking_graph(arena), run_and_blame); }
static void calls_of_copies(Arena *arena) { sweep_calls(picking_graph(arena), copy_parts_of_words); }
static void calls_of_profiles(Arena *arena) { sweep_calls(picking_graph(arena), run_and_profile); }
static void calls_of_products(Arena *arena) { sweep_calls(rotating_graph(arena, "n 4"), NULL); }

static void calls_of_opening(Arena *arena) {
  EXPECT(sweep_trial(trial_of(picking_graph(arena), do_nothing), FAULT_DRIVER, 1) >= 5);
}

static void mallocs(Arena *arena) {
  keep_device_open(arena);
  EXPECT(sweep_trial((Trial){.provider = "webgpu", picking_graph(arena), run_once}, FAULT_MALLOC, 1) > 50);
}

// Here each trial makes a device too.
static void allocations(Arena *arena) { sweep("webgpu", rotating_graph(arena, "n 4")); }

static void lose_then_open_again(Arena *arena, void *trial) {
  Use use = {.arena = arena, .trial = trial}, again = use;
  Error error;
  victim = (Victim){.is_doomed = true};
  arm(trial, false);
  bool succeeded = try_call(open_and_run, &use, &error);
  disarm(trial);
  if (!victim.is_lost) EXPECT(succeeded);
  if (!succeeded && (error.code != ERROR_DEVICE || !strstr(error.message, "device is lost")))
    fail(ERROR_INTERNAL, "call %ld gave error %d: %s", use.trial->failing, (int)error.code, error.message);
  if (victim.is_lost && use.session) EXPECT(fails_with(open_and_run, &use, "device is lost"));
  open_and_run(&again);
}

static void device_loss(Arena *arena) {
  Trial trial = trial_of(picking_graph(arena), run_once);
  trial.body = lose_then_open_again;
  EXPECT(sweep_trial(trial, FAULT_DRIVER, 1) > 20);
}

static void one_instance(Arena *arena) {
  (void)arena;
  swept_fault = FAULT_DRIVER;
  countdown = 1;
  EXPECT(instances || !webgpu_device_count()); // a failure is not kept
  countdown = 0;
  for (int turn = 0; turn < 3; turn++) {
    EXPECT(webgpu_device_count() > 0);
    with_scratch_arena(open_once, "webgpu");
  }
  EXPECT(instances == 1);
}

static const WebgpuGpu *open_gpu(Arena *arena, const char *settings) {
  return ((const WebgpuDevice *)open_graph(picking_graph(arena), "webgpu", settings)->device)->gpu;
}

static void lent_device(Arena *arena) {
  const char *settings = arena_printf(arena, "webgpu %zu", (size_t)open_gpu(arena, "")->connection.device);
  expect_no_work_between_calls(arena, "webgpu", settings);
  const WebgpuGpu *other = open_gpu(arena, arena_printf(arena, "%s limits threads=128", settings));
  EXPECT(other->scope_lock == open_gpu(arena, settings)->scope_lock);
}

// Each of the two products has over 3 million operations. The later runs may have been encoded ahead.
static void short_submissions(Arena *arena) {
  int counts[2];
  for (int is_cut = 0; is_cut < 2; is_cut++) {
    const char *settings = is_cut ? "specialize off limits submission=1" : "specialize off";
    tercel_context *context = new_context(arena, open_graph(rotating_graph(arena, "n 4"), "webgpu", settings));
    for (int run = 0; run < 4; run++) {
      submissions = 0;
      run_ramp(arena, context, 100000, 1);
    }
    counts[is_cut] = submissions;
  }
  EXPECT(counts[1] >= counts[0] + 6);
}

UNIT_MAIN(TEST(short_submissions), TEST(one_instance), TEST(lent_device), TEST(calls_of_opening), TEST(calls_of_runs),
          TEST(calls_of_copies), TEST(calls_of_profiles), TEST(calls_of_products), TEST(mallocs), TEST(allocations),
          TEST(device_loss))
