// Binds slots of the caches to the step model, and launches it.
#include "generate/runner.h"

#include "device/common/support.h"
#include "generate/paged_decoder.h"
#include "generate/step_model.h"
#include "runtime/context/context.h"

// A decoding step sees a multiple of KEY_MULTIPLE keys, so that one recording serves that many tokens unchanged.
enum { KEY_MULTIPLE = 256, ZERO_BYTES = 1 << 20 };
// A GPU pays for each pass over the vocabulary, and the CPU for each threshold that a pass tries.
enum { GPU_DIGIT_BITS = 3, CPU_DIGIT_BITS = 2 };

static void rewrite_model(Session *session, void *context) {
  StepRunner *runner = context;
  paged_decoder_unpage(session->arena, session->editable_model);
  runner->decoder = decoder_recognize(session->arena, session->model);
  step_model_rewrite(session->arena, session->editable_model, &runner->decoder, &runner->digit_bits);
  session->hints.count = 0;
  session->settings.specialize = SPECIALIZE_OFF; // a variant that arrives at any time would make seeds unrepeatable
}

static void open_in_own_arena(Arena *arena, void *result, void *source) {
  *(Session **)result = session_open(arena, source);
}

static void release_session(void *session) { session_release(session); }

static Session *open_session(Arena *owner, SessionSource source) {
  Session *session = *(Session **)object_create(sizeof(void *), open_in_own_arena, &source);
  arena_defer(owner, release_session, session);
  return session;
}

static const char *name_of(const StepRunner *runner, int value) {
  return runner->session->model->values.items[value].name;
}

// Only lengths are symbolic, so each batch size gets kernels of its own.
static void choose_symbols(StepRunner *runner) {
  runner->session->has_few_shapes = true;
  Ports *inputs = &runner->session->inputs;
  const Port *extent = ports_find(inputs, "input", STEP_EXTENT);
  for (Port *port = inputs->items; port < inputs->items + inputs->count; port++)
    for (int axis = 0; axis < MAX_RANK; axis++) port->symbols[axis] = port == extent ? "" : NULL;
  for (int i = 0; i < runner->decoder.caches.count; i++) {
    const DecoderCache *cache = &runner->decoder.caches.items[i];
    if (cache->kind == CACHE_GROWING)
      ports_find(inputs, "input", name_of(runner, cache->past))->symbols[cache->length_axis] = "past";
  }
}

static void enqueue(StepRunner *runner, TransferKind kind, void *to, const void *from, size_t bytes) {
  if (bytes) run_queue_enqueue(runner->context, &(Transfer){kind, to, from, bytes});
}

static void clear(StepRunner *runner, char *start, size_t bytes) {
  for (size_t done = 0; done < bytes; done += ZERO_BYTES)
    enqueue(runner, TRANSFER_ON_DEVICE, start + done, runner->zeros->data, MIN(bytes - done, ZERO_BYTES));
}

static Value *create_matrix(Arena *arena, const StepRunner *runner, DType element, int64_t rows, int64_t columns) {
  return value_create(arena, runner->session, &(TensorType){element, 2, {rows, columns}}, 0);
}

static void upload_zeros(Arena *scratch, void *context) {
  StepRunner *runner = context;
  enqueue(runner, TRANSFER_UPLOAD, runner->zeros->data, NEW(scratch, char, ZERO_BYTES), ZERO_BYTES);
  clear(runner, runner->history->data, runner->history->bytes);
  for (int slot = 0; slot < runner->capacity.slots; slot++) runner_clear_state(runner, slot);
  runner_wait(runner);
}

static void release_views(void *runner) { arena_destroy(((StepRunner *)runner)->view_arena); }

void runner_open(Arena *arena, StepRunner *runner, const char *path, const tercel_options *options) {
  runner->session = open_session(
      arena, (SessionSource){.path = path, .options = options, .rewrite = rewrite_model, .rewrite_context = runner});
  runner->digit_bits = session_is_on_host(runner->session) ? CPU_DIGIT_BITS : GPU_DIGIT_BITS;
  runner->capacity = capacity_choose(runner->session, &runner->decoder, options->generator);
  choose_symbols(runner);
  int slots = runner->capacity.slots, cache_count = runner->decoder.caches.count;
  runner->caches = NEW(arena, Value *, cache_count);
  runner->views = NEW(arena, Value *, cache_count);
  for (int i = 0; i < cache_count; i++) {
    size_t bytes = capacity_slot_bytes(&runner->capacity, &runner->decoder.caches.items[i]);
    runner->caches[i] = create_matrix(arena, runner, DT_U8, slots, (int64_t)bytes);
    if (weights_may_stream(runner->session->device, runner->session->settings.budgets))
      residency_set_aside(weight_store_residency(runner->session->weights), arena, runner->caches[i]->bytes);
  }
  runner->history = create_matrix(arena, runner, DT_I32, slots, runner_spare_position(runner) + 1);
  runner->rows = create_matrix(arena, runner, DT_I32, slots, STEP_COLUMNS);
  runner->tokens = create_matrix(arena, runner, DT_I32, slots, 1);
  runner->zeros = create_matrix(arena, runner, DT_U8, 1, ZERO_BYTES);
  runner->extent = value_wrap(arena, NULL, &(TensorType){DT_U8, 1, {0}}, NULL);
  arena_defer(arena, release_views, runner);
  runner->context = context_create(arena, runner->session, options);
  bindings_set_input(runner->context, STEP_HISTORY, runner->history);
  bindings_set_input(runner->context, STEP_ROWS, runner->rows);
  bindings_set_input(runner->context, STEP_EXTENT, runner->extent);
  bindings_set_output(runner->context, STEP_TOKENS, runner->tokens);
  bindings_set_output(runner->context, STEP_NEW_HISTORY, runner->history);
  with_scratch_arena(upload_zeros, runner);
}

static char *slot_start(const Value *matrix, int slot) {
  return (char *)matrix->data + (size_t)slot * (matrix->bytes / (size_t)matrix->type.sizes[0]);
}

void runner_write_history(StepRunner *runner, int slot, const int32_t *tokens, int64_t count) {
  enqueue(runner, TRANSFER_UPLOAD, slot_start(runner->history, slot), tokens, (size_t)count * sizeof *tokens);
}

void runner_clear_state(StepRunner *runner, int slot) {
  for (int i = 0; i < runner->decoder.caches.count; i++)
    if (runner->decoder.caches.items[i].kind == CACHE_STATE)
      clear(runner, slot_start(runner->caches[i], slot), (size_t)runner->caches[i]->type.sizes[1]);
}

static void view_slots(StepRunner *runner, int first, int count) {
  if (first == runner->first_viewed && count == runner->viewed_count) return;
  arena_destroy(runner->view_arena); // the bindings keep the old views
  runner->view_arena = NULL;
  runner->viewed_count = 0;
  runner->view_arena = arena_create();
  for (int i = 0; i < runner->decoder.caches.count; i++) {
    const DecoderCache *cache = &runner->decoder.caches.items[i];
    TensorType type = decoder_cache_type(cache, runner->capacity.positions);
    type.sizes[cache->batch_axis] = count;
    Value *view = value_wrap(runner->view_arena, runner->session, &type, slot_start(runner->caches[i], first));
    if (cache->kind == CACHE_GROWING)
      view->growth = (AppendLayout){.axis = cache->length_axis, .capacity = runner->capacity.positions};
    runner->views[i] = view;
    bindings_set_input(runner->context, name_of(runner, cache->past), view);
    bindings_set_output(runner->context, name_of(runner, cache->present), view);
  }
  runner->first_viewed = first;
  runner->viewed_count = count;
}

static void reshape(StepRunner *runner, Value *value, TensorType type) {
  if (tensor_type_same(&value->type, &type)) return;
  value_retype(value, &type);
  trace_invalidate(runner->context);
}

// Padding at the start costs a copy of the keys, so only a batch has it.
static int64_t key_count(const StepRunner *runner, const StepBatch *batch) {
  int64_t keys = 0;
  for (int row = 0; row < batch->row_count; row++)
    keys = MAX(keys, batch->rows[row * batch->column_count + STEP_PAST] + batch->token_count);
  if (batch->token_count == 1 && (batch->row_count > 1 || !runner->decoder.pads_left))
    keys = MIN(round_up(keys, KEY_MULTIPLE), runner->capacity.context_length);
  int64_t short_context = runner->decoder.short_context;
  return batch->is_long ? MAX(keys, short_context + 1) : short_context ? MIN(keys, short_context) : keys;
}

// The next step would otherwise read a cache that has dropped tokens as if it held them all.
static void check_growth(const StepRunner *runner, int64_t keys) {
  for (int i = 0; runner->decoder.growing && i < runner->decoder.caches.count; i++) {
    if (!runner->views[i]->growth.capacity) continue;
    const Ports *outputs = &runner->session->outputs;
    const Port *present = ports_find(outputs, "output", name_of(runner, runner->decoder.caches.items[i].present));
    int64_t length = runner->context->growth.lengths[present - outputs->items];
    if (length != keys)
      fail(ERROR_UNSUPPORTED, "output '%s' holds %lld of the sequence's %lld tokens, but a cache must keep them all",
           present->name, (long long)length, (long long)keys);
  }
}

bool runner_overlaps_steps(const StepRunner *runner) { return runner->session->device->ops->wait_for_previous; }

void runner_launch(StepRunner *runner, const StepBatch *batch) {
  int64_t keys = key_count(runner, batch);
  view_slots(runner, batch->first_slot, batch->row_count);
  for (int i = 0; runner->decoder.growing && i < runner->decoder.caches.count; i++)
    if (runner->views[i]->growth.capacity) value_set_length(runner->views[i], batch->rows[STEP_PAST]);
  reshape(runner, runner->extent, (TensorType){DT_U8, batch->token_count > 1 ? 2 : 1, {keys, batch->token_count}});
  reshape(runner, runner->rows, (TensorType){DT_I32, 2, {batch->row_count, batch->column_count}});
  reshape(runner, runner->tokens, (TensorType){DT_I32, 2, {batch->row_count, 1}});
  enqueue(runner, TRANSFER_UPLOAD, runner->rows->data, batch->rows, runner->rows->bytes);
  run_advance(runner->context, RUN_CHAINED);
  check_growth(runner, keys);
  enqueue(runner, TRANSFER_DOWNLOAD, batch->tokens, runner->tokens->data, runner->tokens->bytes);
  if (runner_overlaps_steps(runner)) runner->session->device->ops->wait_for_previous(runner->context->queue.handle);
}

void runner_wait(StepRunner *runner) { run_queue_wait(runner->context); }

void runner_recover(StepRunner *runner) { run_forget(runner->context); }
