// Writes small ONNX models, and wraps the public interface so that whatever a test makes is released with its arena.
#ifndef TERCEL_TESTS_SESSION_RIG_H
#define TERCEL_TESTS_SESSION_RIG_H

#include <stdlib.h>
#include <tercel.h>

#include "../unit.h"
#include "base/os/os.h"
#include "base/text.h"

typedef struct Message {
  Arena *arena;
  LIST(uint8_t) bytes;
} Message;

static inline void put_varint(Message *message, uint64_t number) {
  for (; number >= 128; number >>= 7) LIST_PUSH(message->arena, &message->bytes, (uint8_t)(number | 128));
  LIST_PUSH(message->arena, &message->bytes, (uint8_t)number);
}

static inline void put_number(Message *message, int field, int64_t number) {
  put_varint(message, (uint64_t)field << 3);
  put_varint(message, (uint64_t)number);
}

static inline void put_bytes(Message *message, int field, const void *bytes, size_t size) {
  put_varint(message, (uint64_t)field << 3 | 2);
  put_varint(message, size);
  for (size_t i = 0; i < size; i++) LIST_PUSH(message->arena, &message->bytes, ((const uint8_t *)bytes)[i]);
}

static inline void put_text(Message *message, int field, const char *text) {
  put_bytes(message, field, text, strlen(text));
}

static inline void put_message(Message *message, int field, Message inner) {
  put_bytes(message, field, inner.bytes.items, (size_t)inner.bytes.count);
}

static inline Message new_message(Arena *arena) { return (Message){.arena = arena}; }

static inline Message wrapped(int field, Message inner) {
  Message outer = new_message(inner.arena);
  put_message(&outer, field, inner);
  return outer;
}

// Takes the next of some words that single spaces part. NULL after the last.
static inline const char *next_word(Arena *arena, const char **words) {
  size_t length = strcspn(*words, " ");
  const char *word = length ? arena_printf(arena, "%.*s", (int)length, *words) : NULL;
  *words += length + ((*words)[length] == ' ');
  return word;
}

// `shape` is such as "n 4"; NULL leaves the rank open.
static inline void add_port(Message *graph, int field, const char *name, tercel_type type, const char *shape) {
  Message tensor = new_message(graph->arena), sizes = tensor;
  put_number(&tensor, 1, type);
  for (const char *word, *rest = shape; rest && (word = next_word(graph->arena, &rest));) {
    Message size = new_message(graph->arena);
    if (*word <= '9')
      put_number(&size, 1, strtol(word, NULL, 10));
    else
      put_text(&size, 2, word);
    put_message(&sizes, 1, size);
  }
  if (shape) put_message(&tensor, 2, sizes);
  Message port = wrapped(2, wrapped(1, tensor));
  put_text(&port, 1, name);
  put_message(graph, field, port);
}

static inline void add_input(Message *graph, const char *name, tercel_type type, const char *shape) {
  add_port(graph, 11, name, type, shape);
}

static inline void add_output(Message *graph, const char *name, tercel_type type) {
  add_port(graph, 12, name, type, NULL);
}

static inline void add_matrix(Message *graph, const char *name, int rows, int columns, const float *elements) {
  Message tensor = new_message(graph->arena);
  put_number(&tensor, 1, rows);
  put_number(&tensor, 1, columns);
  put_number(&tensor, 2, TERCEL_FLOAT32);
  put_text(&tensor, 8, name);
  put_bytes(&tensor, 9, elements, (size_t)(rows * columns) * sizeof *elements);
  put_message(graph, 5, tensor);
}

// Named after its outputs.
static inline Message new_node(Arena *arena, const char *op, const char *inputs, const char *outputs) {
  Message node = new_message(arena);
  put_text(&node, 3, arena_printf(arena, "makes %s", outputs));
  put_text(&node, 4, op);
  for (const char *word; (word = next_word(arena, &inputs));) put_text(&node, 1, word);
  for (const char *word; (word = next_word(arena, &outputs));) put_text(&node, 2, word);
  return node;
}

static inline void add_node(Message *graph, const char *op, const char *inputs, const char *outputs) {
  put_message(graph, 1, new_node(graph->arena, op, inputs, outputs));
}

static inline void succeed(tercel_error *error) {
  if (!error) return;
  Error copy = {.code = (ErrorCode)tercel_error_code(error)};
  snprintf(copy.message, sizeof copy.message, "%s", tercel_error_message(error));
  tercel_error_release(error);
  rethrow(&copy);
}

static inline bool refused(tercel_error *error, tercel_code code, const char *words) {
  bool is_expected = error && tercel_error_code(error) == code && strstr(tercel_error_message(error), words);
  if (error && !is_expected) printf("got error %d: %s\n", (int)tercel_error_code(error), tercel_error_message(error));
  tercel_error_release(error);
  return is_expected;
}

static inline void drop_options(void *options) { tercel_options_release(options); }
static inline void drop_session(void *session) { tercel_session_release(session); }
static inline void drop_context(void *context) { tercel_context_release(context); }
static inline void drop_value(void *value) { tercel_value_release(value); }

// `settings` are keys and values in turn: "provider cpu threads 2".
static inline tercel_options *new_options(Arena *arena, const char *settings) {
  tercel_options *options;
  succeed(tercel_options_create(&options));
  arena_defer(arena, drop_options, options);
  for (const char *key; (key = next_word(arena, &settings));)
    succeed(tercel_options_set(options, key, next_word(arena, &settings)));
  return options;
}

static inline tercel_error *try_open(Message graph, const tercel_options *options, tercel_session **session) {
  Message model = wrapped(7, graph), opset = new_message(graph.arena);
  put_number(&opset, 2, 18);
  put_number(&model, 1, 8);
  put_message(&model, 8, opset);
  return tercel_session_open_memory(model.bytes.items, (size_t)model.bytes.count, options, session);
}

static inline tercel_session *open_with(Message graph, const tercel_options *options) {
  tercel_session *session;
  succeed(try_open(graph, options, &session));
  arena_defer(graph.arena, drop_session, session);
  return session;
}

static inline tercel_session *open_graph(Message graph, const char *provider, const char *settings) {
  return open_with(graph, new_options(graph.arena, arena_printf(graph.arena, "provider %s %s", provider, settings)));
}

static inline tercel_context *new_context(Arena *arena, tercel_session *session) {
  tercel_context *context;
  succeed(tercel_context_create(session, NULL, &context));
  arena_defer(arena, drop_context, context);
  return context;
}

static inline tercel_value *new_tensor(Arena *arena, tercel_session *device, tercel_type type, int rank,
                                       const int64_t *shape) {
  tercel_value *value;
  succeed(tercel_value_create(device, type, rank, shape, &value));
  arena_defer(arena, drop_value, value);
  return value;
}

static inline tercel_value *new_index(Arena *arena, int64_t number) {
  tercel_value *value = new_tensor(arena, NULL, TERCEL_INT64, 0, NULL);
  *(int64_t *)tercel_value_data(value) = number;
  return value;
}

enum { COLUMNS = 4 };

// [rows, COLUMNS] of first, first + 1, ...
static inline tercel_value *new_ramp(Arena *arena, tercel_session *device, int64_t rows, float first) {
  const int64_t shape[] = {rows, COLUMNS};
  tercel_value *host = new_tensor(arena, NULL, TERCEL_FLOAT32, 2, shape);
  for (int64_t i = 0; i < rows * COLUMNS; i++) ((float *)tercel_value_data(host))[i] = first + (float)i;
  if (!device) return host;
  tercel_value *value = new_tensor(arena, device, TERCEL_FLOAT32, 2, shape);
  succeed(tercel_value_copy(value, host));
  return value;
}

static inline const float *floats_of(Arena *arena, const tercel_value *value) {
  EXPECT(value);
  tercel_value *host = new_tensor(arena, NULL, TERCEL_FLOAT32, tercel_value_rank(value), tercel_value_shape(value));
  succeed(tercel_value_copy(host, value));
  return tercel_value_data(host);
}

// The first number with this key in a report.
static inline int64_t reported(tercel_context *context, const char *topic, const char *key) {
  char *json, quoted[64];
  succeed(tercel_report_context(context, topic, &json));
  snprintf(quoted, sizeof quoted, "\"%s\": ", key);
  const char *at = strstr(json, quoted);
  int64_t number = !at ? -1 : at[strlen(quoted)] == 't' ? 1 : strtoll(at + strlen(quoted), NULL, 10);
  tercel_report_release(json);
  EXPECT(at);
  return number;
}

static inline int64_t counter(tercel_context *context, const char *key) { return reported(context, "counters", key); }

// y = x w w + x, where w moves each column one to the right, round the end. Small integers keep it exact.
static inline Message rotating_graph(Arena *arena, const char *shape) {
  float rotation[COLUMNS][COLUMNS] = {{0}};
  for (int i = 0; i < COLUMNS; i++) rotation[i][(i + 1) % COLUMNS] = 1;
  Message graph = new_message(arena);
  add_input(&graph, "x", TERCEL_FLOAT32, shape);
  add_matrix(&graph, "w", COLUMNS, COLUMNS, &rotation[0][0]);
  add_node(&graph, "MatMul", "x w", "once");
  add_node(&graph, "Abs", "once", "kept");
  add_node(&graph, "MatMul", "kept w", "twice");
  add_node(&graph, "Add", "twice x", "y");
  add_output(&graph, "y", TERCEL_FLOAT32);
  return graph;
}

// Whether this is rotating_graph's result for a ramp that is not negative.
static inline bool is_rotated(Arena *arena, const tercel_value *y, int64_t rows, float first) {
  const float *elements = floats_of(arena, y);
  if (tercel_value_rank(y) != 2 || tercel_value_shape(y)[0] != rows) return false;
  for (int64_t i = 0; i < rows * COLUMNS; i++)
    if (elements[i] != 2 * first + (float)(i + (i ^ 2))) return false;
  return true;
}

static inline void run_ramp(Arena *arena, tercel_context *context, int64_t rows, float first) {
  succeed(tercel_context_set_input(context, "x", new_ramp(arena, NULL, rows, first)));
  succeed(tercel_context_run(context));
  EXPECT(is_rotated(arena, tercel_context_output(context, 0), rows, first));
}

typedef struct Worker {
  void (*body)(Arena *arena, void *shared);
  void *shared;
  bool succeeded;
  Error error;
} Worker;

static inline void work_in_arena(void *worker) {
  with_scratch_arena(((Worker *)worker)->body, ((Worker *)worker)->shared);
}

static inline void work(void *argument) {
  Worker *worker = argument;
  worker->succeeded = try_call(work_in_arena, worker, &worker->error);
}

static inline void in_threads(Arena *arena, void (*body)(Arena *arena, void *shared), void *shared) {
  enum { THREADS = 8 };
  Worker *workers = NEW(arena, Worker, THREADS);
  OsThread *threads[THREADS];
  for (int i = 0; i < THREADS; i++) {
    workers[i] = (Worker){.body = body, .shared = shared};
    threads[i] = os_thread_start(arena, work, &workers[i]);
    if (!threads[i]) work(&workers[i]);
  }
  for (int i = 0; i < THREADS; i++)
    if (threads[i]) os_thread_join(threads[i]);
  for (int i = 0; i < THREADS; i++)
    if (!workers[i].succeeded) rethrow(&workers[i].error);
}

// Defines the test `name`, which runs on the CPU and on a device with memory of its own.
#define ON_BOTH(name)                                                                                                  \
  static void name##_on(Arena *arena, const char *provider);                                                           \
  static void name##_on_cpu(Arena *arena) { name##_on(arena, "cpu"); }                                                 \
  static void name##_on_interpreter(Arena *arena) { name##_on(arena, "interpreter"); }                                 \
  static void name##_on(Arena *arena, const char *provider)
#define BOTH(name) TEST(name##_on_cpu), TEST(name##_on_interpreter)

#endif
