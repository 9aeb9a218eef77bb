// Opens and closes sessions.
#include "runtime/session.h"

#include <string.h>

#include "base/task_group.h"
#include "compiler/variant_cache.h"
#include "engine/binary_cache.h"
#include "onnx/lower/segment.h"
#include "onnx/read/prefix.h"
#include "runtime/keep_warm.h"
#include "weights/store.h"

enum { DEFAULT_CACHE_BYTES = 256 << 20, MAX_KEPT_BYTES = 128 << 20, BYTES_FOR_A_THREAD = 4 << 20 };

// Where a row starts, of those that the axes before `axis` count.
static char *row_start(const Value *tensor, const TensorType *type, int axis, int64_t row) {
  int64_t offset = 0, stride = 1;
  for (int i = type->rank; i--;) {
    int64_t size = type->sizes[i];
    if (i < axis) {
      offset += row % size * stride;
      row /= size;
    }
    stride *= tensor->growth.capacity && i == tensor->growth.axis ? tensor->growth.capacity : size;
  }
  return (char *)tensor->data + (size_t)offset * element_size(tensor->type.element);
}

void transfers_between(const Value *to, const Value *from, void (*take)(void *context, Transfer transfer),
                       void *context) {
  TransferKind kind = to->device     ? (from->device ? TRANSFER_ON_DEVICE : TRANSFER_UPLOAD)
                      : from->device ? TRANSFER_DOWNLOAD
                                     : TRANSFER_ON_HOST;
  int axis = MAX(to->growth.axis, from->growth.axis);
  int64_t rows = from->count ? sizes_product(from->type.sizes, 0, axis) : 0;
  size_t bytes = rows ? tensor_bytes(&from->type) / (size_t)rows : 0;
  for (int64_t row = 0; row < rows; row++)
    take(context,
         (Transfer){kind, row_start(to, &from->type, axis, row), row_start(from, &from->type, axis, row), bytes});
}

void transfer_enqueue(const Device *device, Queue *queue, const Transfer *transfer) {
  Memory to = {transfer->to, 0}, from = {(void *)transfer->from, 0};
  switch (transfer->kind) {
  case TRANSFER_UPLOAD: device->ops->upload(queue, to, transfer->from, transfer->bytes); break;
  case TRANSFER_DOWNLOAD: device->ops->download(queue, transfer->to, from, transfer->bytes); break;
  case TRANSFER_ON_DEVICE: device->ops->copy(queue, to, from, transfer->bytes); break;
  case TRANSFER_ON_HOST: memmove(transfer->to, transfer->from, transfer->bytes); break;
  }
}

void session_require_own(const Session *session) {
  if (session_is_inherited(session))
    fail(ERROR_ARGUMENT, "the session was opened before this process forked: open it again here, or use spawn");
}

typedef struct CallersStream {
  Session *session;
  void *stream;
  struct CallersStream *next;
} CallersStream;

static void link_stream(void *context) {
  CallersStream *entry = context;
  entry->next = entry->session->callers_streams;
  entry->session->callers_streams = entry;
}

static void unlink_stream(void *context) {
  CallersStream *entry = context, **link = &entry->session->callers_streams;
  while (*link != entry) link = &(*link)->next;
  *link = entry->next;
}

static void forget_stream(void *entry) {
  with_lock(((CallersStream *)entry)->session->queue_lock, unlink_stream, entry);
}

void session_follow_stream(Session *session, Arena *owner, void *stream) {
  CallersStream *entry = arena_copy(owner, &(CallersStream){session, stream, NULL}, sizeof *entry);
  with_lock(session->queue_lock, link_stream, entry);
  arena_defer(owner, forget_stream, entry);
}

static void wait_for_streams(void *context) {
  Session *session = context;
  Device *device = session->device;
  for (CallersStream *entry = session->callers_streams; entry && device->ops->synchronize; entry = entry->next)
    device->ops->synchronize(device, entry->stream);
}

typedef struct SharedCopy {
  Session *session;
  const Value *to, *from;
} SharedCopy;

static void enqueue_shared(void *context, Transfer transfer) {
  const Session *session = context;
  transfer_enqueue(session->device, session->queue, &transfer);
}

static void enqueue_copy(void *context) {
  const SharedCopy *copy = context;
  transfers_between(copy->to, copy->from, enqueue_shared, copy->session);
}

static void wait_for_copy(void *context) {
  const Session *session = ((const SharedCopy *)context)->session;
  session->device->ops->wait(session->queue);
}

// After a failure the caller may free its memory, so no part of the copy can stay in the queue.
static void copy_and_wait(void *context) {
  Error error, ignored;
  if (!try_call(enqueue_copy, context, &error)) {
    try_call(wait_for_copy, context, &ignored);
    rethrow(&error);
  }
  wait_for_copy(context);
}

void session_copy(Session *session, const Value *to, const Value *from) {
  session_require_own(session);
  Session *owners[] = {from->device, to->device == from->device ? NULL : to->device};
  for (int i = 0; i < COUNT_OF(owners); i++) {
    if (!owners[i]) continue;
    session_require_own(owners[i]);
    with_lock(owners[i]->queue_lock, wait_for_streams, owners[i]);
  }
  with_lock(session->queue_lock, copy_and_wait, &(SharedCopy){session, to, from});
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
  DeviceRequest request = {settings->device, settings->threads, *settings->target ? settings->target : NULL,
                           settings->limits, settings->vulkan,  settings->webgpu};
  session->device = provider_open(settings->provider, request);
  arena_defer(session->arena, close_device, session);
  session->queue = session->device->ops->queue_create(session->device, NULL);
  session->queue_lock = os_mutex_create(session->arena);
  int64_t limit = options->cache_limit ? (int64_t)options->cache_limit : DEFAULT_CACHE_BYTES;
  DiskCache *cache = disk_cache_open(session->arena, options->cache, limit);
  const Engine *engine = options->device_parts == DEVICE_PARTS_OFF ? NULL : session->file.engine;
  // To tercel_compile, "on" asks for parts to be written, and says nothing about those that the source holds.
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

static ModelFile read_model(Arena *arena, const Opening *opening) {
  if (!opening->from_memory) REQUIRE_ARGUMENT(opening->path, "the path");
  if (opening->bytes.size) REQUIRE_ARGUMENT(opening->bytes.data, "the model");
  const Bytes *held = opening->from_memory ? &opening->bytes : added_file(opening->options, opening->path);
  OnnxFile file = held ? (OnnxFile){.bytes = copy_of(arena, *held)} : onnx_open_file(arena, opening->path);
  if (held && opening->options->data_folder) file.path = arena_printf(arena, "%s/", opening->options->data_folder);
  file.file_count = opening->options->files.count;
  NamedBytes *files = NEW(arena, NamedBytes, file.file_count);
  for (int i = 0; i < file.file_count; i++) {
    NamedBytes given = opening->options->files.items[i];
    files[i] = (NamedBytes){arena_printf(arena, "%s", given.name), copy_of(arena, given.bytes)};
  }
  file.files = files;
  for (int i = 0; i < opening->options->weights.count; i++) {
    const char *name = opening->options->weights.items[i].name;
    table_put(arena, &file.replaced, name, strlen(name), arena);
  }
  return model_file_read(arena, file);
}

Session *session_read(Arena *arena, const Opening *opening) {
  int64_t start = os_now_ns();
  Session *session = NEW(arena, Session, 1);
  atomic_init(&session->references, 1);
  session->arena = arena;
  session->forks = os_fork_count();
  session->file = read_model(arena, opening);
  session->model = session->file.model;
  take_options(session, opening->options);
  session_supply_weights(session, opening->options);
  if (session->settings.nodes) session->model = onnx_prefix(arena, session->model, session->settings.nodes);
  refuse_unsupported(session, opening->from_memory ? "the model" : opening->path);
  create_ports(session, opening->options);
  session->read_ns = os_now_ns() - start;
  return session;
}

void session_prepare(Session *session, Progress progress) {
  int64_t start = os_now_ns();
  session->weights = weight_store_create(session);
  session->variants = variant_cache_create(session);
  variant_cache_prepare(session->variants, progress);
  session->compile_ns = os_now_ns() - start;
}

// A later compilation may need any weight again. Where they are few, the session owns them all, and goes on whatever
// becomes of the files.
static void keep_few_weights(void *session, int64_t task, int worker) {
  (void)task, (void)worker;
  const OnnxModel *model = ((const Session *)session)->model;
  if (onnx_initializer_bytes(model) > MAX_KEPT_BYTES) return;
  for (const OnnxValue *value = model->values.items; value < model->values.items + model->values.count; value++)
    if (value->initializer) lazy_file_keep(value->initializer->file, value->initializer->data);
}

typedef struct Starting {
  Session *session;
  const tercel_options *options;
} Starting;

// Another thread reads the weights meanwhile.
static void open_device_and_prepare(Arena *scratch, void *context) {
  const Starting *starting = context;
  Session *session = starting->session;
  TaskGroup *group = task_group_start(scratch, onnx_initializer_bytes(session->model) > BYTES_FOR_A_THREAD ? 2 : 1, 1,
                                      keep_few_weights, session);
  session_open_device(session, starting->options, false);
  session_prepare(session, starting->options->progress);
  task_group_finish(group);
}

// The arena tears the parts down in the reverse of this order.
static void open_session(Arena *arena, void *context, void *result) {
  static const tercel_options DEFAULTS;
  Opening *opening = context;
  if (!opening->options) opening->options = &DEFAULTS;
  Session *session = session_read(arena, opening);
  with_scratch_arena(open_device_and_prepare, &(Starting){session, opening->options});
  warmer_start(session, opening->options->keep_warm_ms * INT64_C(1000000));
  *(Session **)result = session;
}

tercel_error *tercel_session_open(const char *path, const tercel_options *options, tercel_session **session) {
  if (session) *session = NULL;
  return api_create(open_session, &(Opening){.path = path, .options = options}, session);
}

tercel_error *tercel_session_open_memory(const void *bytes, size_t size, const tercel_options *options,
                                         tercel_session **session) {
  if (session) *session = NULL;
  return api_create(open_session, &(Opening){NULL, {bytes, size}, true, options}, session);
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

void tercel_session_release(tercel_session *session) { session_release(session); }
void tercel_session_settle(tercel_session *session) {
  if (!session_is_inherited(session)) variant_cache_settle(session->variants);
}

const char *tercel_session_provider(const tercel_session *session) { return session->device->provider; }

const tercel_port *tercel_session_input(const tercel_session *session, size_t index) {
  return index < (size_t)session->needed_inputs.count ? session->needed_inputs.items[index] : NULL;
}

const tercel_port *tercel_session_output(const tercel_session *session, size_t index) {
  return index < (size_t)session->outputs.count ? &session->outputs.items[index] : NULL;
}
