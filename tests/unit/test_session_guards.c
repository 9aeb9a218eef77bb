// Cancelling a run, and what a forked process may do with its parent's objects.
#ifndef _WIN32
#define _POSIX_C_SOURCE 200809L
#include <sys/wait.h>
#include <unistd.h>
#endif

#include "rigs/session_rig.h"

// Loops for as many passes as `n` says, and negates `n` in each. A loop that changed nothing could be left out.
static Message negating_loop(Arena *arena) {
  Message body = new_message(arena), attribute = new_message(arena), graph = new_message(arena);
  add_input(&body, "pass", TERCEL_INT64, "");
  add_input(&body, "on", TERCEL_BOOL, "");
  add_input(&body, "kept", TERCEL_INT64, "");
  add_node(&body, "Neg", "kept", "negated");
  add_output(&body, "on", TERCEL_BOOL);
  add_output(&body, "negated", TERCEL_INT64);
  put_text(&attribute, 1, "body");
  put_message(&attribute, 6, body);
  Message loop = new_node(arena, "Loop", "n true n", "y");
  put_message(&loop, 5, attribute);
  add_input(&graph, "n", TERCEL_INT64, "");
  add_node(&graph, "Equal", "n n", "true");
  put_message(&graph, 1, loop);
  add_output(&graph, "y", TERCEL_INT64);
  return graph;
}

static void cancel_soon(void *context) {
  for (int64_t end = os_now_ns() + 100000000; os_now_ns() < end;) os_yield();
  tercel_context_set_cancelled(context, 1);
}

ON_BOTH(another_thread_ends_an_endless_loop) {
  tercel_context *context = new_context(arena, open_graph(negating_loop(arena), provider, ""));
  succeed(tercel_context_set_input(context, "n", new_index(arena, INT64_MAX)));
  OsThread *thread = os_thread_start(arena, cancel_soon, context);
  EXPECT(thread);
  bool is_cancelled = refused(tercel_context_run(context), TERCEL_ERROR_CANCELLED, "cancelled");
  os_thread_join(thread);
  EXPECT(is_cancelled && !tercel_context_output(context, 0));
  tercel_context_set_cancelled(context, 0);
  succeed(tercel_context_set_input(context, "n", new_index(arena, 3)));
  succeed(tercel_context_run(context));
  EXPECT(*(const int64_t *)tercel_value_data(tercel_context_output(context, 0)) == -3);
}

static int cancel_at_second_report(void *count, const char *stage, int64_t done, int64_t total) {
  return !strcmp(stage, "loop") && !done && !total && ++*(int *)count == 2;
}

ON_BOTH(a_progress_function_hears_a_long_loop_and_ends_it) {
  tercel_context *context = new_context(arena, open_graph(negating_loop(arena), provider, ""));
  int count = 0;
  tercel_context_set_progress(context, cancel_at_second_report, &count);
  succeed(tercel_context_set_input(context, "n", new_index(arena, INT64_MAX)));
  int64_t start = os_now_ns();
  EXPECT(refused(tercel_context_run(context), TERCEL_ERROR_CANCELLED, "cancelled"));
  EXPECT(count == 2 && os_now_ns() - start >= 100000000);
}

ON_BOTH(no_run_starts_while_cancelled) {
  tercel_context *context = new_context(arena, open_graph(rotating_graph(arena, "2 4"), provider, ""));
  run_ramp(arena, context, 2, 0);
  tercel_context_set_cancelled(context, 1);
  for (int i = 0; i < 2; i++) EXPECT(refused(tercel_context_run(context), TERCEL_ERROR_CANCELLED, "cancelled"));
  tercel_context_set_cancelled(context, 0);
  run_ramp(arena, context, 2, 1);
}

#ifdef _WIN32
UNIT_MAIN(BOTH(another_thread_ends_an_endless_loop), BOTH(no_run_starts_while_cancelled),
          BOTH(a_progress_function_hears_a_long_loop_and_ends_it))
#else

typedef struct Heirloom {
  tercel_session *session;
  tercel_context *context;
  tercel_value *value;
} Heirloom;

static bool names_the_fork(tercel_error *error) { return refused(error, TERCEL_ERROR_ARGUMENT, "forked"); }

static void use_in_child(Arena *arena, void *argument) {
  Heirloom *old = argument;
  EXPECT(names_the_fork(tercel_context_run(old->context)));
  EXPECT(names_the_fork(tercel_context_warm_up(old->context, NULL)));
  EXPECT(names_the_fork(tercel_context_create(old->session, NULL, &(tercel_context *){NULL})));
  EXPECT(names_the_fork(tercel_value_create(old->session, TERCEL_FLOAT32, 0, NULL, &(tercel_value *){NULL})));
  EXPECT(names_the_fork(tercel_session_set_weights(old->session, 0, NULL, NULL)));
  EXPECT(names_the_fork(tercel_report_context(old->context, "plan", &(char *){NULL})));
  tercel_session_settle(old->session);
  tercel_context_trim(old->context);
  tercel_context_release(old->context);
  tercel_value_release(old->value);
  tercel_session_release(old->session);
  run_ramp(arena, new_context(arena, open_graph(rotating_graph(arena, "2 4"), "cpu", "threads 1")), 2, 0);
}

static void live_as_child(void *heirloom) { with_scratch_arena(use_in_child, heirloom); }

ON_BOTH(a_forked_process_is_told_and_does_not_hang) {
  Heirloom old = {.session = open_graph(rotating_graph(arena, "2 4"), provider, "threads 4 keep_warm 1")};
  old.context = new_context(arena, old.session);
  old.value = new_ramp(arena, old.session, 2, 0);
  run_ramp(arena, old.context, 2, 0);
  fflush(stdout);
  pid_t child = fork();
  if (!child) {
    alarm(60);
    Error error;
    bool succeeded = try_call(live_as_child, &old, &error);
    if (!succeeded) fprintf(stderr, "%s\n", error.message);
    _exit(!succeeded);
  }
  int status = -1;
  EXPECT(child > 0 && waitpid(child, &status, 0) == child && status == 0);
  run_ramp(arena, old.context, 2, 1);
}

UNIT_MAIN(BOTH(another_thread_ends_an_endless_loop), BOTH(no_run_starts_while_cancelled),
          BOTH(a_progress_function_hears_a_long_loop_and_ends_it), BOTH(a_forked_process_is_told_and_does_not_hang))
#endif
