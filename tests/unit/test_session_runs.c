// Runs: replay, changing shapes and addresses, specialisation, and threads that share a session.
#include "compiler/variant_cache.h"
#include "rigs/session_rig.h"

static int64_t set_up_work(tercel_context *context) {
  return counter(context, "recordings") + counter(context, "rebinds") + counter(context, "compilations") +
         counter(context, "allocations");
}

static void check_steady_state(Arena *arena, tercel_session *session, tercel_session *device) {
  tercel_context *context = new_context(arena, session);
  tercel_value *x = new_ramp(arena, device, 3, 0), *y = new_ramp(arena, device, 3, 0);
  succeed(tercel_context_set_input(context, "x", x));
  succeed(tercel_context_set_output(context, "y", y));
  succeed(tercel_context_run(context));
  int64_t before = set_up_work(context);
  for (int run = 1; run < 20; run++) {
    succeed(tercel_value_copy(x, new_ramp(arena, NULL, 3, (float)run)));
    succeed(tercel_context_start(context));
    succeed(tercel_context_wait(context));
    EXPECT(tercel_context_output(context, 0) == y && is_rotated(arena, y, 3, (float)run));
  }
  EXPECT(set_up_work(context) == before && counter(context, "runs") == 20 && counter(context, "replays") == 20);
}

ON_BOTH(a_steady_state_only_replays) {
  tercel_session *session = open_graph(rotating_graph(arena, "3 4"), provider, "");
  check_steady_state(arena, session, session);
  check_steady_state(arena, session, NULL);
}

ON_BOTH(new_addresses_are_bound_without_recording) {
  tercel_session *session = open_graph(rotating_graph(arena, "3 4"), provider, "");
  tercel_context *context = new_context(arena, session);
  for (int run = 0; run < 4; run++) {
    succeed(tercel_context_set_input(context, "x", new_ramp(arena, session, 3, (float)run)));
    succeed(tercel_context_run(context));
    EXPECT(is_rotated(arena, tercel_context_output(context, 0), 3, (float)run));
  }
  EXPECT(counter(context, "recordings") == 1 && counter(context, "rebinds") == 3);
}

ON_BOTH(unseen_shapes_need_no_compilation) {
  tercel_context *context = new_context(arena, open_graph(rotating_graph(arena, "n 4"), provider, "specialize off"));
  for (int rows = 2; rows < 40; rows++) run_ramp(arena, context, rows, 1);
  int64_t compilations = counter(context, "compilations"), allocations = counter(context, "allocations");
  EXPECT(compilations <= 4 && !reported(context, "plan", "specialized"));
  for (int run = 0; run < 30; run++) run_ramp(arena, context, 2 + run * 17 % 38, 2);
  EXPECT(counter(context, "compilations") == compilations && counter(context, "allocations") == allocations);
  run_ramp(arena, context, 0, 0);
  run_ramp(arena, context, 1, 0);
}

ON_BOTH(a_hot_shape_is_specialised) {
  tercel_session *session = open_graph(rotating_graph(arena, "n 4"), provider, "");
  tercel_context *context = new_context(arena, session);
  run_ramp(arena, context, 5, 0);
  EXPECT(!reported(context, "plan", "specialized"));
  for (int run = 0; run < 20; run++) succeed(tercel_context_run(context));
  tercel_session_settle(session);
  succeed(tercel_context_run(context));
  EXPECT(reported(context, "plan", "specialized") && is_rotated(arena, tercel_context_output(context, 0), 5, 0));
  run_ramp(arena, context, 6, 0);
  EXPECT(!reported(context, "plan", "specialized") && counter(context, "compilations") == 2);
}

static void old_variants_make_way(Arena *arena) {
  tercel_context *context = new_context(arena, open_graph(rotating_graph(arena, "n 4"), "cpu", "specialize eager"));
  for (int rows = 2; rows <= 2 * MAX_VARIANTS; rows++) {
    run_ramp(arena, context, rows, 0);
    run_ramp(arena, context, 1, 0);
  }
  EXPECT(counter(context, "compilations") == 2 * MAX_VARIANTS && reported(context, "plan", "specialized"));
  run_ramp(arena, context, 2, 0);
  EXPECT(counter(context, "compilations") == 2 * MAX_VARIANTS + 1);
}

ON_BOTH(an_output_may_be_its_input) {
  tercel_session *session = open_graph(rotating_graph(arena, "2 4"), provider, "");
  tercel_context *context = new_context(arena, session);
  tercel_value *state = new_ramp(arena, session, 2, 0);
  succeed(tercel_context_set_input(context, "x", state));
  succeed(tercel_context_set_output(context, "y", state));
  for (int run = 0; run < 3; run++) succeed(tercel_context_run(context));
  for (int i = 0; i < 2 * COLUMNS; i++) EXPECT(floats_of(arena, state)[i] == (float)(4 * (i + (i ^ 2))));
}

ON_BOTH(an_input_is_passed_on_before_it_is_overwritten) {
  Message graph = rotating_graph(arena, "2 4");
  add_output(&graph, "x", TERCEL_FLOAT32);
  tercel_session *session = open_graph(graph, provider, "");
  for (int is_bound = 0; is_bound < 2; is_bound++) {
    tercel_context *context = new_context(arena, session);
    tercel_value *state = new_ramp(arena, session, 2, 1);
    succeed(tercel_context_set_input(context, "x", state));
    succeed(tercel_context_set_output(context, "y", state));
    if (is_bound) succeed(tercel_context_set_output(context, "x", new_ramp(arena, session, 2, 50)));
    succeed(tercel_context_run(context));
    EXPECT(is_rotated(arena, state, 2, 1) && floats_of(arena, tercel_context_output(context, 1))[7] == 8);
  }
}

static tercel_value *wrap_shifted(Arena *arena, tercel_session *device, size_t shift) {
  char *memory = tercel_value_data(new_ramp(arena, device, 3, 0));
  tercel_value *value;
  succeed(tercel_value_wrap(device, TERCEL_FLOAT32, 2, (int64_t[]){2, COLUMNS}, memory + shift, &value));
  arena_defer(arena, drop_value, value);
  return value;
}

ON_BOTH(unaligned_memory_is_staged) {
  tercel_session *session = open_graph(rotating_graph(arena, "2 4"), provider, "");
  tercel_context *context = new_context(arena, session);
  for (size_t shift = 1; shift <= 4; shift += 3) {
    tercel_value *x = wrap_shifted(arena, session, shift), *y = wrap_shifted(arena, session, shift);
    succeed(tercel_context_set_input(context, "x", x));
    succeed(tercel_context_set_output(context, "y", y));
    for (int run = 0; run < 2; run++) {
      succeed(tercel_value_copy(x, new_ramp(arena, NULL, 2, (float)run)));
      succeed(tercel_context_run(context));
      EXPECT(is_rotated(arena, y, 2, (float)run));
    }
  }
}

// Each pass doubles x and collects it.
static Message doubling_loop(Arena *arena) {
  Message body = new_message(arena), graph = body, attribute = body;
  add_input(&body, "i", TERCEL_INT64, "");
  add_input(&body, "more", TERCEL_BOOL, "");
  add_input(&body, "state", TERCEL_FLOAT32, NULL);
  add_node(&body, "Add", "state state", "next");
  add_output(&body, "more", TERCEL_BOOL);
  add_output(&body, "next", TERCEL_FLOAT32);
  add_output(&body, "next", TERCEL_FLOAT32);
  put_text(&attribute, 1, "body");
  put_message(&attribute, 6, body);
  Message loop = new_node(arena, "Loop", "trips", "last all");
  put_text(&loop, 1, "");
  put_text(&loop, 1, "x");
  put_message(&loop, 5, attribute);
  add_input(&graph, "x", TERCEL_FLOAT32, "n 4");
  add_input(&graph, "trips", TERCEL_INT64, "");
  put_message(&graph, 1, loop);
  add_output(&graph, "last", TERCEL_FLOAT32);
  add_output(&graph, "all", TERCEL_FLOAT32);
  return graph;
}

ON_BOTH(a_loop_replays_its_body) {
  tercel_context *context = new_context(arena, open_graph(doubling_loop(arena), provider, "specialize off"));
  succeed(tercel_context_set_input(context, "x", new_ramp(arena, NULL, 2, 1)));
  succeed(tercel_context_set_input(context, "trips", new_index(arena, 10)));
  succeed(tercel_context_run(context));
  EXPECT(floats_of(arena, tercel_context_output(context, 0))[2] == 3 * 1024);
  for (int pass = 0; pass < 10; pass++)
    EXPECT(floats_of(arena, tercel_context_output(context, 1))[pass * 2 * COLUMNS] == (float)(2 << pass));
  EXPECT(counter(context, "compilations") == 1 && counter(context, "recordings") == 1);
  EXPECT(counter(context, "replays") == 1);
}

typedef struct Crowd {
  tercel_session *session;
  int runs;
  atomic_int members;
} Crowd;

static void run_many_shapes(Arena *arena, void *shared) {
  Crowd *crowd = shared;
  int number = atomic_fetch_add(&crowd->members, 1);
  tercel_context *context = new_context(arena, crowd->session);
  for (int run = 0; run < crowd->runs; run++) {
    int rows = run % 2 ? 2 + number : 1 + (run * 7 + number * 31) % 90;
    succeed(tercel_context_set_input(context, "x", new_ramp(arena, crowd->session, rows, (float)run)));
    for (int repeat = 0; repeat < 2; repeat++) succeed(tercel_context_run(context));
    EXPECT(is_rotated(arena, tercel_context_output(context, 0), rows, (float)run));
  }
}

static void share_among_threads(Arena *arena, tercel_session *session, int runs) {
  in_threads(arena, run_many_shapes, &(Crowd){session, runs, 0});
}

ON_BOTH(threads_share_a_session) {
  share_among_threads(arena, open_graph(rotating_graph(arena, "n 4"), provider, "threads 2"), 24);
}

static void threads_share_variants_that_come_and_go(Arena *arena) {
  share_among_threads(arena, open_graph(rotating_graph(arena, "n 4"), "cpu", "specialize eager"), 200);
}

UNIT_MAIN(BOTH(a_steady_state_only_replays), BOTH(new_addresses_are_bound_without_recording),
          BOTH(unseen_shapes_need_no_compilation), BOTH(a_hot_shape_is_specialised), TEST(old_variants_make_way),
          BOTH(an_output_may_be_its_input), BOTH(an_input_is_passed_on_before_it_is_overwritten),
          BOTH(unaligned_memory_is_staged), BOTH(a_loop_replays_its_body), BOTH(threads_share_a_session),
          TEST(threads_share_variants_that_come_and_go))
