// Opens and closes sessions: reads the model, opens the device and compiles what needs no run.
#include "runtime/session.h"

#include <string.h>

#include "base/task_group.h"
#include "compiler/variant_cache.h"
#include "engine/binary_cache.h"
#include "onnx/lower/segment.h"
#include "onnx/read/prefix.h"
#include "runtime/keep_warm.h"
#include "runtime/supply.h"
#include "weights/store.h"

enum { DEFAULT_CACHE_BYTES = 256 << 20, MAX_KEPT_BYTES = 128 << 20, BYTES_FOR_A_THREAD = 4 << 20 };

void session_require_own(const Session *session) {
  if (session_is_inherited(session))
    fail(ERROR_ARGUMENT, "the session was opened before this process forked: open it again here, or use spawn");
}

bool sessions_share_memory(const Session *a, const Session *b) {
  return a == b || (a->device->ops == b->device->ops && a->settings.device == b->settings.device &&
                    a->device->memory_space == b->device->memory_space);
}

static void close_device(void *context) {
  Session *session = context;
  if (session->queue) session->device->ops->queue_destroy(session->queue);
  session->device->ops->close(session->device);
}

void session_open_device(Session *session, const tercel_options *options, bool collects) {
  int64_t start = os_now_ns();
  const Settings *settings = &session->settings;
  if (settings->vulkan.provider && settings->webgpu.provider)
    fail(ERROR_ARGUMENT, "option webgpu does not go with option vulkan");
  DeviceRequest request = {settings->device, settings->threads, *settings->target ? settings->target : NULL,
                           settings->limits, settings->vulkan.provider ? settings->vulkan : settings->webgpu};
  session->device = provider_open(settings->provider, request);
  arena_defer(session->arena, close_device, session);
  session->queue = session->device->ops->queue_create(session->device, NULL);
  session->queue_lock = os_mutex_create(session->arena);
  int64_t limit = options->cache_limit ? (int64_t)options->cache_limit : DEFAULT_CACHE_BYTES;
  DiskCache *cache = disk_cache_open(session->arena, options->cache, limit);
  const Engine *engine = options->device_parts == DEVICE_PARTS_OFF ? NULL : session->file.engine;
  // To tercel_compile, "on" asks for device parts to be written, and says nothing about those that the source holds.
  bool trusts_engine = options->device_parts == DEVICE_PARTS_ON && !collects;
  session->device->binaries = binary_cache_create(session->arena, engine, trusts_engine, cache, collects);
  session->device_ns = os_now_ns() - start;
}

const UserOperator *session_user_operator(const Session *session, const OnnxNode *node) {
  for (int i = session->operators.count; i--;) {
    const UserOperator *candidate = &session->operators.items[i];
    if (!strcmp(candidate->name, node->op) && !strcmp(candidate->domain, node->domain)) return candidate;
  }
  return NULL;
}

static void take_options(Session *session, const tercel_options *options) {
  session->settings = settings_read(session->arena, session->file.engine, options, &session->hints);
  session->run_defaults = options->run;
  for (int i = 0; i < options->operators.count; i++) {
    UserOperator copy = user_operator_copy(session->arena, options->operators.items[i]);
    LIST_PUSH(session->arena, &session->operators, copy);
  }
}

static bool is_users(const void *session, const OnnxNode *node) { return session_user_operator(session, node); }

static void refuse_unsupported(const Session *session, const char *name) {
  Text lines = {.arena = session->arena};
  int count = onnx_list_unsupported_except(session->model, (NodeFilter){is_users, session}, &lines);
  if (!count) return;
  int length = (int)MIN(lines.length, sizeof(Error));
  fail(ERROR_UNSUPPORTED, "%s has %d %s that Tercel does not support:\n%.*s", name, count,
       count == 1 ? "node" : "nodes", length - (lines.chars[length - 1] == '\n'), lines.chars);
}

static void create_ports(Session *session, const tercel_options *options) {
  const OnnxGraph *graph = session->model->graph;
  session->inputs = ports_create(session->arena, session->model, graph->inputs, graph->input_count);
  session->outputs = ports_create(session->arena, session->model, graph->outputs, graph->output_count);
  for (int i = 0; i < graph->input_count; i++)
    if (!session->inputs.items[i].has_default)
      LIST_PUSH(session->arena, &session->needed_inputs, &session->inputs.items[i]);
  for (int i = 0; i < options->shapes.count; i++) {
    const FixedShape *shape = &options->shapes.items[i];
    port_fix_shape(ports_find(&session->inputs, "input", shape->input), shape);
  }
  for (int i = 0; i < session->hints.count; i++) {
    Port *port = ports_find(&session->inputs, "input", session->hints.items[i].input);
    Port *hinted = arena_copy(session->arena, port, sizeof *port);
    port_fix_shape(hinted, &session->hints.items[i]);
    port->hinted = hinted;
  }
}

static Bytes copy_of(Arena *arena, Bytes bytes) {
  return (Bytes){arena_copy(arena, bytes.data, bytes.size), bytes.size};
}

static const Bytes *added_file(const tercel_options *options, const char *path) {
  for (int i = 0; i < options->files.count; i++)
    if (!strcmp(options->files.items[i].name, path)) return &options->files.items[i].bytes;
  return NULL;
}

static ModelFile read_model(Arena *arena, const SessionSource *source) {
  if (!source->from_memory) REQUIRE_ARGUMENT(source->path, "the path");
  if (source->bytes.size) REQUIRE_ARGUMENT(source->bytes.data, "the model");
  const Bytes *held = source->from_memory ? &source->bytes : added_file(source->options, source->path);
  OnnxFile file = held ? (OnnxFile){.bytes = copy_of(arena, *held)} : onnx_open_file(arena, source->path);
  if (held && source->options->data_folder) file.path = arena_printf(arena, "%s/", source->options->data_folder);
  file.file_count = source->options->files.count;
  NamedBytes *files = NEW(arena, NamedBytes, file.file_count);
  for (int i = 0; i < file.file_count; i++) {
    NamedBytes given = source->options->files.items[i];
    files[i] = (NamedBytes){arena_printf(arena, "%s", given.name), copy_of(arena, given.bytes)};
  }
  file.files = files;
  for (int i = 0; i < source->options->weights.count; i++) {
    const char *name = source->options->weights.items[i].name;
    table_put(arena, &file.replaced, name, strlen(name), arena);
  }
  return model_file_read(arena, file);
}

Session *session_read(Arena *arena, const SessionSource *source) {
  int64_t start = os_now_ns();
  Session *session = NEW(arena, Session, 1);
  atomic_init(&session->references, 1);
  session->arena = arena;
  session->forks = os_fork_count();
  session->file = read_model(arena, source);
  session->model = session->editable_model = session->file.model;
  take_options(session, source->options);
  session_supply_weights(session, source->options);
  if (session->settings.nodes)
    session->model = session->editable_model = onnx_prefix(arena, session->file.model, session->settings.nodes);
  refuse_unsupported(session, source->from_memory ? "the model" : source->path);
  if (source->rewrite) source->rewrite(session, source->rewrite_context);
  create_ports(session, source->options);
  session->read_ns = os_now_ns() - start;
  return session;
}

typedef struct SessionSetup {
  Session *session;
  const tercel_options *options;
} SessionSetup;

// Compiles the first segment ahead of any run, if all the inputs have fixed or hinted shapes.
static void precompile(Arena *scratch, void *context) {
  const SessionSetup *setup = context;
  const Session *session = setup->session;
  CompileInputs inputs = {.arena = scratch, .graph = session->model->graph, .progress = setup->options->progress};
  for (int i = 0; i < session->needed_inputs.count; i++) {
    const Port *port = session->needed_inputs.items[i];
    if (port->hinted) port = port->hinted;
    if (!port_is_fixed_tensor(port)) return;
    TensorType type = tensor_type(port->required.element, port->required.rank, port->required.sizes);
    known_value_set_tensor(compile_inputs_add(&inputs, port->value), type.element, type.rank, type.sizes);
  }
  variant_cache_precompile(session->variants, &inputs);
}

void session_prepare(Session *session, const tercel_options *options) {
  int64_t start = os_now_ns();
  const Settings *settings = &session->settings;
  session->weights =
      weight_store_create(session->arena, session->model, session->device, settings->threads, settings->budgets);
  Compiler compiler = {.model = session->model,
                       .device = session->device,
                       .weights = session->weights,
                       .precision = settings->precision,
                       .specialize = settings->specialize,
                       .fuses = !settings->unfused,
                       .kernels = settings->kernels,
                       .tune_ms = settings->tune_ms,
                       .has_engine = session->file.engine};
  session->variants = variant_cache_create(session->arena, compiler);
  if (session->model->graph->node_count) with_scratch_arena(precompile, &(SessionSetup){session, options});
  session->compile_ns = os_now_ns() - start;
}

// A later compilation may need any weight again. A small model is read whole, so that its session keeps working if the
// files change or go away.
static void preserve_small_model_weights(void *session, int64_t task, int worker) {
  (void)task, (void)worker;
  const OnnxModel *model = ((const Session *)session)->model;
  if (onnx_initializer_bytes(model) > MAX_KEPT_BYTES) return;
  for (const OnnxValue *value = model->values.items; value < model->values.items + model->values.count; value++)
    if (value->initializer) lazy_file_preserve(value->initializer->file, value->initializer->data);
}

// On the CPU they would lie in memory twice, as they came and packed.
static void allow_spills(const Session *session) {
  const OnnxModel *model = session->model;
  const Provider *provider = session->settings.provider;
  if ((provider && provider != provider_named("cpu")) || onnx_initializer_bytes(model) > MAX_KEPT_BYTES) return;
  for (const OnnxValue *value = model->values.items; value < model->values.items + model->values.count; value++)
    if (value->initializer) lazy_file_allow_spill(session->arena, value->initializer->file);
}

// Another thread reads the weights meanwhile.
static void open_device_and_prepare(Arena *scratch, void *context) {
  const SessionSetup *setup = context;
  Session *session = setup->session;
  allow_spills(session);
  TaskGroup *group = task_group_start(scratch, onnx_initializer_bytes(session->model) > BYTES_FOR_A_THREAD ? 2 : 1, 1,
                                      preserve_small_model_weights, session);
  session_open_device(session, setup->options, false);
  session_prepare(session, setup->options);
  task_group_finish(group);
}

// The arena tears the parts down in the reverse of this order.
Session *session_open(Arena *arena, const SessionSource *source) {
  Session *session = session_read(arena, source);
  with_scratch_arena(open_device_and_prepare, &(SessionSetup){session, source->options});
  keep_warm_start(session, source->options->keep_warm_ms * INT64_C(1000000));
  return session;
}

Session *session_retain(Session *session) {
  atomic_fetch_add_explicit(&session->references, 1, memory_order_relaxed);
  return session;
}

void session_release(Session *session) {
  if (session && !session_is_inherited(session) &&
      atomic_fetch_sub_explicit(&session->references, 1, memory_order_acq_rel) == 1)
    arena_destroy(session->arena);
}
