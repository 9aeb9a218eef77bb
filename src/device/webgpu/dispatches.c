// Splits launches into dispatches that the device's limits allow, keeps their bind groups, and encodes them.
#include "device/common/watchdog.h"
#include "device/webgpu/recording.h"
#include "kir/reach.h"

enum { ARGUMENT_WORDS = WEBGPU_ALIGNMENT / 4, UNIT = 16 };

static void add_word(WebgpuRecording *r, uint32_t word) {
  if (r->word_count == r->words.count) LIST_PUSH(r->arena, &r->words, ~word);
  r->has_new_words |= r->words.items[r->word_count] != word;
  r->words.items[r->word_count++] = word;
}

static void add_arguments(WebgpuRecording *r, const BoundLaunch *launch, int64_t first_group) {
  for (int i = 0; i < launch->kernel->params.count; i++) {
    add_word(r, (uint32_t)launch->params[i]);
    if (launch->kernel->params.items[i] == KIR_I64) add_word(r, (uint32_t)((uint64_t)launch->params[i] >> 32));
  }
  if (first_group) add_word(r, (uint32_t)first_group);
  for (int i = 0; i < r->arrangement.words.count; i++) add_word(r, r->arrangement.words.items[i]);
  while (r->word_count % ARGUMENT_WORDS) add_word(r, 0);
}

// A bind group is reused as long as its bound ranges contain the new ones.
static bool serves(const WebgpuDispatch *old, const WebgpuArrangement *wanted) {
  if (old->bindings.count != wanted->bindings.count) return false;
  for (int i = 0; i < old->bindings.count; i++) {
    WebgpuSpan has = old->bindings.items[i], needs = wanted->bindings.items[i];
    if (has.serial != needs.serial || has.offset != needs.offset || has.bytes < needs.bytes) return false;
  }
  return true;
}

static void add_dispatch(WebgpuRecording *r, int number, int64_t first, int64_t end) {
  const BoundLaunch *launch = &r->launches[number];
  const WebgpuArrangement *wanted = &r->arrangement;
  WebgpuForm form = {{wanted->ranges.items, wanted->ranges.count}, first > 0};
  const WebgpuPipeline *pipeline = webgpu_program_pipeline(r->program, launch->launch->kernel, form);
  if (r->count == r->dispatches.count) LIST_PUSH(r->arena, &r->dispatches, (WebgpuDispatch){0});
  WebgpuDispatch *dispatch = &r->dispatches.items[r->count++];
  uint64_t arguments = 4 * (uint64_t)r->word_count;
  if (pipeline->argument_words) add_arguments(r, launch, first);
  if (dispatch->pipeline != pipeline || dispatch->arguments != arguments || !serves(dispatch, wanted)) {
    WEBGPU_RELEASE(r->gpu, BindGroup, dispatch->group);
    dispatch->bindings.count = 0;
    for (int i = 0; i < wanted->bindings.count; i++)
      LIST_PUSH(r->arena, &dispatch->bindings, wanted->bindings.items[i]);
  }
  const uint32_t grid[] = {(uint32_t)(end - first), (uint32_t)launch->grid[1], (uint32_t)launch->grid[2]};
  r->has_new_commands |=
      memcmp(grid, dispatch->grid, sizeof grid) != 0 || wanted->spills.count || dispatch->spills.count;
  memcpy(dispatch->grid, grid, sizeof grid);
  dispatch->launch = number;
  dispatch->pipeline = pipeline;
  dispatch->arguments = arguments;
  dispatch->spills.count = 0;
  for (int i = 0; i < wanted->spills.count; i++) LIST_PUSH(r->arena, &dispatch->spills, wanted->spills.items[i]);
  for (int i = 0; i < dispatch->bindings.count; i++)
    if (!dispatch->bindings.items[i].buffer)
      r->spilled_bytes = MAX(r->spilled_bytes, dispatch->bindings.items[i].bytes);
}

static WebgpuUse whole_use(const WebgpuRecording *r, const BoundLaunch *launch, int slot) {
  int id = launch->launch->buffers.items[slot];
  WebgpuUse use = {
      .slot = slot, .is_written = launch->kernel->buffers.items[slot].is_written, .stays_apart = id == LAUNCH_SIZES};
  if (id >= 0) {
    const Buffer *buffer = r->program->plan->buffers.items[id];
    use.place = r->places[id];
    if (use.place.block)
      use.end = (uint64_t)dim_evaluate(buffer->count, r->schedule.sizes) * (uint64_t)dtype_size(buffer->type);
  } else {
    use.place = webgpu_locate(r->gpu, launch->buffers[slot]);
    use.end = id == LAUNCH_SCRATCH ? (uint64_t)dim_evaluate(r->program->set->scratch_bytes, r->schedule.sizes)
                                   : use.place.block->bytes;
  }
  return use;
}

typedef struct Groups {
  WebgpuRecording *recording;
  const BoundLaunch *launch;
  int64_t first, end;
} Groups;

static void narrow_uses(Arena *scratch, void *context) {
  const Groups *g = context;
  const BoundLaunch *launch = g->launch;
  const KirInterval groups[] = {{g->first, g->end - 1}, {0, launch->grid[1] - 1}, {0, launch->grid[2] - 1}};
  const KirInterval *values = kir_intervals(scratch, launch->kernel, launch->params, groups);
  const KirInterval *bytes = kir_reach(scratch, launch->kernel, values);
  for (WebgpuUse *use = g->recording->uses.items; use < g->recording->uses.items + g->recording->uses.count; use++) {
    use->end = MIN(use->end, (uint64_t)round_up(MAX(bytes[use->slot].high + 1, 0), UNIT));
    use->first = MIN(use->end, (uint64_t)MAX(bytes[use->slot].low, 0) / UNIT * UNIT);
  }
}

// Where whole tensors do not fit the bindings, it tries the parts that these groups can reach.
static bool arrange(Groups groups) {
  WebgpuRecording *r = groups.recording;
  const BoundLaunch *launch = groups.launch;
  const WebgpuCapabilities *capabilities = &r->gpu->connection.capabilities;
  r->uses.count = 0;
  for (int slot = 0; slot < launch->kernel->buffers.count; slot++)
    if (r->program->is_touched[launch->launch->kernel][slot]) LIST_PUSH(r->arena, &r->uses, whole_use(r, launch, slot));
  if (webgpu_arrange(r->arena, capabilities, r->uses.items, r->uses.count, &r->arrangement)) return true;
  with_scratch_arena(narrow_uses, &groups);
  return webgpu_arrange(r->arena, capabilities, r->uses.items, r->uses.count, &r->arrangement);
}

static void add_launch(WebgpuRecording *r, int number) {
  const BoundLaunch *launch = &r->launches[number];
  const WebgpuCapabilities *capabilities = &r->gpu->connection.capabilities;
  LaunchShare share = launch_share(launch, r->program->plan, r->schedule.sizes, r->gpu->submission_work);
  int64_t most = share.most_groups;
  for (int64_t first = 0; first < launch->grid[0];) {
    int64_t end = MIN(first + most, launch->grid[0]);
    if (arrange((Groups){r, launch, first, end})) {
      add_dispatch(r, number, first, end);
      r->dispatches.items[r->count - 1].work = (double)(end - first) * share.group_work;
      first = end;
      continue;
    }
    most = (end - first) / 2;
    if (!most) {
      const Step *step = r->program->plan->steps.items[launch->launch->step];
      fail(ERROR_UNSUPPORTED,
           "%s: one group of kernel %s may touch more memory than the device's %d bindings of %lld bytes hold",
           step->origins.count ? step->origins.items[0] : "a step", launch->kernel->name, (int)capabilities->bindings,
           (long long)capabilities->binding_bytes);
    }
  }
}

static void create_group(WebgpuRecording *r, WebgpuDispatch *dispatch) {
  WebgpuBindGroupEntry entries[WEBGPU_MOST_BINDINGS + 1];
  uint32_t count = 0;
  for (; count < (uint32_t)dispatch->bindings.count; count++) {
    WebgpuSpan span = dispatch->bindings.items[count];
    Handle buffer = span.buffer ? span.buffer : r->spilled.handle;
    entries[count] = (WebgpuBindGroupEntry){.binding = count, buffer, span.offset, span.bytes};
  }
  uint64_t bytes = 4 * (uint64_t)round_up(dispatch->pipeline->argument_words, 4);
  entries[count] = (WebgpuBindGroupEntry){.binding = count, r->arguments.handle, dispatch->arguments, bytes};
  dispatch->group =
      WEBGPU_CREATE(r->gpu, BindGroup, .layout = dispatch->pipeline->layout, count + (bytes > 0), entries);
}

static void create_groups(void *context) {
  WebgpuRecording *r = context;
  for (int i = 0; i < r->count; i++)
    if (!r->dispatches.items[i].group) create_group(r, &r->dispatches.items[i]);
}

void webgpu_dispatches_update(WebgpuRecording *r) {
  int old_count = r->count;
  r->count = r->word_count = 0;
  r->spilled_bytes = 0;
  for (int block = 0; block < r->schedule.blocks.count; block++) {
    for (int i = r->schedule.blocks.items[block].first; i < r->schedule.blocks.items[block].end; i++) add_launch(r, i);
    r->block_starts[block + 1] = r->count;
  }
  size_t argument_bytes = 4 * (size_t)r->word_count;
  bool has_moved = webgpu_buffer_reserve(r->gpu, &r->arguments, argument_bytes, WEBGPU_UNIFORM | WEBGPU_COPY_TO);
  if (argument_bytes && (has_moved || r->has_new_words))
    webgpu_write(r->queue, r->arguments.handle, 0, r->words.items, argument_bytes);
  r->words.count = r->word_count;
  r->has_new_words = false;
  has_moved |= webgpu_buffer_reserve(r->gpu, &r->spilled, r->spilled_bytes, WEBGPU_TENSOR_USAGE);
  bool lacks_groups = false;
  for (int i = 0; i < r->dispatches.count; i++) {
    if (has_moved || i >= r->count) WEBGPU_RELEASE(r->gpu, BindGroup, r->dispatches.items[i].group);
    lacks_groups |= i < r->count && !r->dispatches.items[i].group;
  }
  r->has_new_commands |= lacks_groups || r->count != old_count;
  if (r->has_new_commands) WEBGPU_RELEASE(r->gpu, CommandBuffer, r->ahead);
  if (lacks_groups) webgpu_in_error_scope(r->gpu, create_groups, r);
}

int webgpu_dispatches_fitting(const WebgpuRecording *r, int first, int end, double *filled) {
  for (double next = *filled; first < end; first++, *filled = next)
    if (submission_overflows(&next, r->dispatches.items[first].work, r->gpu->submission_work)) break;
  return first;
}

static void encode_spills(const WebgpuRecording *r, Handle encoder, const WebgpuDispatch *dispatch, bool back) {
  for (int i = 0; i < dispatch->spills.count; i++) {
    const WebgpuSpill *spill = &dispatch->spills.items[i];
    WebgpuSpan own = spill->span, pool = {.buffer = r->spilled.handle, .offset = spill->at};
    WebgpuSpan from = back ? pool : own, to = back ? own : pool;
    if (!back || spill->is_writable)
      r->gpu->driver->wgpuCommandEncoderCopyBufferToBuffer(encoder, from.buffer, from.offset, to.buffer, to.offset,
                                                           own.bytes);
  }
}

// Copies cannot be part of a pass, so a dispatch with spills has a pass of its own.
void webgpu_dispatches_encode(const WebgpuRecording *r, Handle encoder, int first, int end, Handle clocks) {
  const WebgpuDriver *driver = r->gpu->driver;
  Handle pass = NULL;
  for (int i = first; i < end; i++) {
    const WebgpuDispatch *dispatch = &r->dispatches.items[i];
    encode_spills(r, encoder, dispatch, false);
    WebgpuComputePassTimestampWrites writes = {clocks, 2 * (uint32_t)(i - first), 2 * (uint32_t)(i - first) + 1};
    if (!pass)
      pass = driver->wgpuCommandEncoderBeginComputePass(
          encoder, &(WebgpuComputePassDescriptor){.timestampWrites = clocks ? &writes : NULL});
    driver->wgpuComputePassEncoderSetPipeline(pass, dispatch->pipeline->handle);
    driver->wgpuComputePassEncoderSetBindGroup(pass, 0, dispatch->group, 0, NULL);
    driver->wgpuComputePassEncoderDispatchWorkgroups(pass, dispatch->grid[0], dispatch->grid[1], dispatch->grid[2]);
    if (!clocks && i + 1 < end && !dispatch->spills.count && !dispatch[1].spills.count) continue;
    driver->wgpuComputePassEncoderEnd(pass);
    WEBGPU_RELEASE(r->gpu, ComputePassEncoder, pass);
    encode_spills(r, encoder, dispatch, true);
  }
}
