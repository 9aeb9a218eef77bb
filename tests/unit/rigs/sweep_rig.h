// Fails each call of a kind in turn. The linker sends the library's allocations here: see CMakeLists.txt.
#ifndef TERCEL_TESTS_SWEEP_RIG_H
#define TERCEL_TESTS_SWEEP_RIG_H

#include <stdatomic.h>

#include "compiler/variant_cache.h"
#include "runtime/session.h"
#include "session_rig.h"

void *__real_malloc(size_t bytes);
void __real_free(void *block);
void *__real_arena_allocate(Arena *arena, uint64_t count, size_t size);
void *__real_arena_copy(Arena *arena, const void *source, size_t bytes);
void *__real_list_reserve(Arena *arena, void *items, int count, int *capacity, size_t size);

typedef enum Fault { FAULT_MALLOC, FAULT_ARENA, FAULT_DRIVER } Fault;

static atomic_long live_blocks, countdown; // the call that takes it from 1 to 0 fails
static atomic_bool stays_exhausted;
static Fault swept_fault;

static bool is_due(Fault fault) {
  if (fault != swept_fault) return false;
  long left = atomic_fetch_sub(&countdown, 1);
  return left == 1 || (left < 1 && stays_exhausted);
}

void *__wrap_malloc(size_t bytes) {
  void *block = is_due(FAULT_MALLOC) ? NULL : __real_malloc(bytes);
  live_blocks += block != NULL;
  return block;
}

void __wrap_free(void *block) {
  live_blocks -= block != NULL;
  __real_free(block);
}

// Any of these may be the one that needs a new block.
static void pass_arena_call(void) {
  if (is_due(FAULT_ARENA)) fail(ERROR_MEMORY, "out of host memory");
}

void *__wrap_arena_allocate(Arena *arena, uint64_t count, size_t size) {
  pass_arena_call();
  return __real_arena_allocate(arena, count, size);
}

void *__wrap_arena_copy(Arena *arena, const void *source, size_t bytes) {
  pass_arena_call();
  return __real_arena_copy(arena, source, bytes);
}

void *__wrap_list_reserve(Arena *arena, void *items, int count, int *capacity, size_t size) {
  if (count == *capacity) pass_arena_call();
  return __real_list_reserve(arena, items, count, capacity, size);
}

typedef struct Use Use;

typedef struct Trial {
  const char *provider;
  Message graph;
  void (*task)(Use *use);                  // NULL runs rotating_graph at two sizes
  void (*body)(Arena *arena, void *trial); // NULL fails the call, and then repeats the task
  bool allows_device_errors;               // besides a lack of memory
  long failing;                            // which call, from 1 on
  bool has_failed;
  const char *settings; // that lend a device
} Trial;

static void arm(const Trial *trial, bool for_good) {
  countdown = trial->failing;
  stays_exhausted = for_good;
}

static void disarm(Trial *trial) {
  stays_exhausted = false;
  trial->has_failed = atomic_exchange(&countdown, 0) <= 0;
}

static void expect_fitting_error(const Trial *trial, const Error *error) {
  bool fits = error->code == ERROR_MEMORY || (error->code == ERROR_DEVICE && trial->allows_device_errors);
  if (!fits || !trial->has_failed) fail(ERROR_INTERNAL, "it gave error %d: %s", (int)error->code, error->message);
}

struct Use {
  Arena *arena;
  Trial *trial;
  tercel_session *session;
  tercel_context *context;
};

static void run_two_sizes(Use *use) {
  run_ramp(use->arena, use->context, 3, 1);
  run_ramp(use->arena, use->context, 5, 2);
  EXPECT(counter(use->context, "runs") >= 2);
}

// Takes up where the last call failed, with the same session and context.
static void open_and_run(void *argument) {
  Use *use = argument;
  Message graph = use->trial->graph;
  graph.arena = use->arena;
  if (!use->session) use->session = open_graph(graph, use->trial->provider, "threads 2 cache off specialize off");
  if (!use->context) use->context = new_context(use->arena, use->session);
  (use->trial->task ? use->trial->task : run_two_sizes)(use);
}

static void fail_then_recover(Arena *arena, void *argument) {
  Use use = {.arena = arena, .trial = argument};
  Error error;
  arm(use.trial, use.trial->failing % 2);
  bool succeeded = try_call(open_and_run, &use, &error);
  disarm(use.trial);
  if (!succeeded) expect_fitting_error(use.trial, &error);
  open_and_run(&use);
}

static void try_once(void *argument) {
  Trial *trial = argument;
  long before = live_blocks;
  with_scratch_arena(trial->body ? trial->body : fail_then_recover, trial);
  EXPECT(live_blocks == before);
}

// What lasts as long as the process, such as a driver's instance, must exist before leaks are counted.
static inline void open_once(Arena *arena, void *provider) { open_graph(rotating_graph(arena, "n 4"), provider, ""); }

// Returns the number of calls that it has passed.
static long sweep_trial(Trial trial, Fault fault, long step) {
  with_scratch_arena(open_once, (void *)trial.provider);
  swept_fault = fault;
  Error error;
  for (trial.failing = 1, trial.has_failed = true; trial.has_failed; trial.failing += step)
    if (!try_call(try_once, &trial, &error))
      fail(ERROR_INTERNAL, "call %ld of kind %d: %s", trial.failing, (int)fault, error.message);
  printf("%s: swept %ld calls of kind %d\n", trial.provider, trial.failing - step, (int)fault);
  return trial.failing - step;
}

static void sweep_fault(const char *provider, Message graph, Fault fault, long step) {
  EXPECT(sweep_trial((Trial){.provider = provider, .graph = graph}, fault, step) + step > 50);
}

static inline void open_with_keep_warm(void *use) {
  const Use *u = use;
  open_graph(u->trial->graph, u->trial->provider, arena_printf(u->arena, "%s keep_warm 1", u->trial->settings));
}

// On a device that `settings` lends it, Tercel specialises a hot shape with no call to the driver between two runs.
static inline void expect_no_work_between_calls(Arena *arena, const char *provider, const char *settings) {
  Trial trial = {.provider = provider, .graph = rotating_graph(arena, "n 4"), .settings = settings};
  tercel_session *session = open_graph(trial.graph, provider, settings);
  tercel_context *context = new_context(arena, session);
  swept_fault = FAULT_DRIVER;
  for (int run = 0; run < 20; run++) {
    run_ramp(arena, context, 3, 1);
    long calls = countdown;
    tercel_session_settle(session);
    EXPECT(countdown == calls);
  }
  EXPECT(variant_cache_compilations(session->variants) == 2);
  EXPECT(fails_with(open_with_keep_warm, &(Use){.arena = arena, .trial = &trial}, "application's queue"));
}

// With TERCEL_SWEEP_ALL, every call to an arena fails in its turn too, and otherwise a sample of them.
static void sweep(const char *provider, Message graph) {
  sweep_fault(provider, graph, FAULT_MALLOC, 1);
  sweep_fault(provider, graph, FAULT_ARENA, os_environment("TERCEL_SWEEP_ALL") ? 1 : 23);
}

#endif
