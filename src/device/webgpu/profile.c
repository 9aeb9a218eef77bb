// Times each dispatch with timestamp queries around a compute pass of its own, and subtracts the time of an empty pass.
#include "device/webgpu/recording.h"

enum { ROUNDS = 9, MOST_PASSES = 2048, EMPTY_PASSES = 4 }; // a query set holds 4096 timestamps

typedef struct WebgpuProfiler {
  WebgpuRecording *recording;
  double *microseconds;
  Handle clocks;
  WebgpuBuffer ticks;
  int first, end; // the dispatches at hand
  uint64_t (*stamps)[2];
  double (*times)[ROUNDS]; // by launch
  int round;
} WebgpuProfiler;

static void tear_down_profiler(void *context) {
  WebgpuProfiler *profiler = context;
  WEBGPU_RELEASE(profiler->recording->gpu, QuerySet, profiler->clocks);
  webgpu_buffer_destroy(profiler->recording->gpu, &profiler->ticks);
}

static void create_clocks(void *context) {
  WebgpuProfiler *profiler = context;
  profiler->clocks =
      WEBGPU_CREATE(profiler->recording->gpu, QuerySet, .type = WEBGPU_TIMESTAMP, .count = 2 * MOST_PASSES);
}

static uint32_t pass_count(const WebgpuProfiler *p) { return (uint32_t)(p->end - p->first) + EMPTY_PASSES; }

static void encode_batch(void *context, Handle encoder) {
  const WebgpuProfiler *p = context;
  const WebgpuDriver *driver = p->recording->gpu->driver;
  webgpu_dispatches_encode(p->recording, encoder, p->first, p->end, p->clocks);
  for (uint32_t i = pass_count(p) - EMPTY_PASSES; i < pass_count(p); i++) {
    WebgpuComputePassTimestampWrites writes = {p->clocks, 2 * i, 2 * i + 1};
    Handle pass =
        driver->wgpuCommandEncoderBeginComputePass(encoder, &(WebgpuComputePassDescriptor){.timestampWrites = &writes});
    driver->wgpuComputePassEncoderEnd(pass);
    driver->wgpuComputePassEncoderRelease(pass);
  }
  driver->wgpuCommandEncoderResolveQuerySet(encoder, p->clocks, 0, 2 * pass_count(p), p->ticks.handle, 0);
}

static uint64_t excess(uint64_t a, uint64_t b) { return a > b ? a - b : 0; }

static void add_times(const WebgpuProfiler *p) {
  uint64_t(*ticks)[2] = p->stamps;
  const WebgpuRecording *r = p->recording;
  uint64_t empty = UINT64_MAX;
  for (uint32_t i = pass_count(p) - EMPTY_PASSES; i < pass_count(p); i++)
    empty = MIN(empty, excess(ticks[i][1], ticks[i][0]));
  for (int i = 0; i < p->end - p->first; i++)
    p->times[r->dispatches.items[p->first + i].launch][p->round] +=
        (double)excess(ticks[i][1], ticks[i][0] + empty) * r->gpu->connection.tick_nanoseconds / 1000;
}

static void time_block(void *context, int block) {
  WebgpuProfiler *p = context;
  WebgpuRecording *r = p->recording;
  for (p->first = r->block_starts[block]; p->first < r->block_starts[block + 1]; p->first = p->end) {
    p->end = MIN(p->first + MOST_PASSES - EMPTY_PASSES, r->block_starts[block + 1]);
    p->end = webgpu_dispatches_fitting(r, p->first, p->end, &(double){0});
    webgpu_submit(r->queue, webgpu_encode(r->gpu, encode_batch, p));
    webgpu_read(r->queue, p->stamps, NULL,
                (WebgpuSpan){.buffer = p->ticks.handle, .bytes = pass_count(p) * sizeof *p->stamps});
    webgpu_finish(r->queue);
    add_times(p);
  }
}

static void profile(Arena *scratch, void *context) {
  WebgpuProfiler *p = context;
  WebgpuRecording *r = p->recording;
  WebgpuGpu *gpu = r->gpu;
  if (!gpu->connection.tick_nanoseconds)
    fail(ERROR_DEVICE, "a profile needs the feature timestamp-query, which %s lacks", gpu->connection.name);
  bool repeats = run_is_repeatable(r->program->plan, r->buffers) && !gpu->connection.has_coarse_clock;
  int launches = r->program->set->launches.count, rounds = repeats ? ROUNDS : 1;
  p->times = arena_allocate(scratch, (size_t)launches, sizeof *p->times);
  p->stamps = arena_allocate(scratch, MOST_PASSES, sizeof *p->stamps);
  arena_defer(scratch, tear_down_profiler, p);
  webgpu_in_error_scope(gpu, create_clocks, p);
  webgpu_buffer_reserve(gpu, &p->ticks, MOST_PASSES * sizeof *p->stamps, WEBGPU_QUERY_RESOLVE | WEBGPU_COPY_FROM);
  webgpu_recording_start(r);
  for (; p->round < rounds; p->round++) schedule_run(&r->schedule, time_block, p);
  for (int i = 0; i < launches; i++) p->microseconds[i] = median_of(p->times[i], rounds);
}

void webgpu_profile(Recording *handle, double *microseconds) {
  with_scratch_arena(profile, &(WebgpuProfiler){.recording = (WebgpuRecording *)handle, .microseconds = microseconds});
}
