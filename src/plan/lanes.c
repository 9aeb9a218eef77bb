// Deals the launches of a plan to lanes, which a GPU runs side by side, so that independent branches of small kernels
// overlap. It is list scheduling in the plan's own order, on rough durations. That order stays valid, so a device may
// ignore the lanes.
//
// A launch's vector clock holds, for each lane, the last step that is known to have finished before it starts. The
// clocks show which waits are redundant, and how long a temporary must outlive its last use.
#include "plan/planner.h"

// In microseconds. A launch with more work than FILLS_CARD gains nothing beside another such.
static const double LAUNCH = 3, CROSSING = 1.5, FILLS_CARD = 12, LEAST_GAIN = 10;
// Launches overlap only within so many bytes of results, since those cannot share memory.
enum { WINDOW_BYTES = 96 << 20 };

typedef struct VectorClock {
  int done[MAX_LANES];
} VectorClock;

typedef struct PlacedLaunch {
  int lane, waits[MAX_LANES];
  VectorClock clock;
  double end, bytes_so_far;
} PlacedLaunch;

typedef struct LaneScheduler {
  const Plan *plan;
  PlacedLaunch *placed; // by the first step of each launch
  int *heads;           // by step: the first step of its launch
  VectorClock tails;    // the last launch in each lane
  VectorClock settled;  // what all later launches must follow
  int last_large, window_start;
} LaneScheduler;

static double points_of(const Step *step) {
  double points = 1;
  for (int axis = 0; axis < step->body.axis_count; axis++) points *= (double)dim_hint(step->body.axes[axis].extent);
  return points;
}

// What the step would take on the whole card, at half of the peak rates.
static double work_microseconds(const Plan *plan, const Step *step) {
  const PeakRates *peak = &plan->target.family->peak;
  double points = points_of(step), bytes = 0, depth = 0;
  for (int i = 0; i < step->accesses.count; i++) {
    const Buffer *buffer = step->accesses.items[i].buffer;
    double count = (double)dim_hint(buffer->count);
    bytes += (step_has_tiles(step) ? count : MIN(count, points)) * dtype_size(buffer->type);
  }
  const Buffer *operand = step->kind == STEP_ATTENTION ? step->attention.k.buffer : step->gemm.b.buffer;
  if (step_has_tiles(step))
    depth = (double)dim_hint(step->kind == STEP_ATTENTION ? dim_times(step->attention.keys, 2) : step->gemm.k);
  double tflops =
      depth && operand->type == DT_F32 ? MAX(peak->fma_tflops, peak->tensor_tflops / 4) : peak->tensor_tflops;
  return 2 * MAX(bytes / (1e3 * peak->memory_gb_per_s), 2 * points * depth / (1e6 * tflops));
}

static double temporary_bytes_written(const Step *step) {
  double bytes = 0;
  for (const BufferAccess *access = step->accesses.items; access < step->accesses.items + step->accesses.count;
       access++)
    if (access->mode != ACCESS_READ && access->buffer->kind == BUFFER_TEMPORARY)
      bytes += (double)dim_hint(access->buffer->count) * dtype_size(access->buffer->type);
  return bytes;
}

static void require(const LaneScheduler *s, VectorClock *needed, int step) {
  if (step < 0) return;
  int head = s->heads[step], *done = &needed->done[s->placed[head].lane];
  *done = MAX(*done, head);
}

// The launch as it would run in that lane.
static PlacedLaunch place_in_lane(const LaneScheduler *s, VectorClock needed, int lane) {
  PlacedLaunch launch = {.lane = lane, .clock = needed};
  launch.clock.done[lane] = needed.done[lane] = s->tails.done[lane];
  for (int own = 0; own < MAX_LANES; own++) launch.waits[own] = needed.done[own];
  for (int own = 0; own < MAX_LANES; own++) {
    if (needed.done[own] < 0) continue;
    const PlacedLaunch *earlier = &s->placed[needed.done[own]];
    launch.end = MAX(launch.end, earlier->end + (own == lane ? 0 : CROSSING));
    for (int other = 0; other < MAX_LANES; other++) {
      launch.clock.done[other] = MAX(launch.clock.done[other], earlier->clock.done[other]);
      if (other != own && earlier->clock.done[other] >= needed.done[other]) launch.waits[other] = -1;
    }
  }
  return launch;
}

// Loops replay their launches as graphs of their own, and a persistent kernel needs all its groups to be resident.
static bool runs_alone(const Step *step) { return step->region || step->kind == STEP_RECURRENT; }

// Returns its duration.
static double place_launch(LaneScheduler *s, int first) {
  Step *const *steps = s->plan->steps.items;
  const PlacedLaunch *before = first ? &s->placed[s->heads[first - 1]] : &(PlacedLaunch){0};
  VectorClock needed;
  for (int lane = 0; lane < MAX_LANES; lane++) needed.done[lane] = runs_alone(steps[first]) ? s->tails.done[lane] : -1;
  double work = 0, bytes = before->bytes_so_far;
  for (int i = first; i <= first + steps[first]->bundled_steps; i++) {
    s->heads[i] = first;
    work += work_microseconds(s->plan, steps[i]);
    bytes += temporary_bytes_written(steps[i]);
    for (int j = 0; j < steps[i]->dependencies.count; j++) require(s, &needed, steps[i]->dependencies.items[j]);
  }
  while (s->window_start < first && bytes - s->placed[s->heads[s->window_start]].bytes_so_far > WINDOW_BYTES)
    require(s, &s->settled, s->window_start++);
  for (int lane = 0; lane < MAX_LANES; lane++) require(s, &needed, s->settled.done[lane]);
  if (work > FILLS_CARD) require(s, &needed, s->last_large);

  PlacedLaunch best = place_in_lane(s, needed, before->lane);
  for (int lane = 0; lane < MAX_LANES; lane++) {
    PlacedLaunch other = place_in_lane(s, needed, lane);
    // Leaving the lane of the launch before costs a crossing later, when the two lanes meet.
    if (other.end + (best.lane == before->lane ? CROSSING / 2 : 0) < best.end) best = other;
  }
  best.end += LAUNCH + work;
  best.bytes_so_far = bytes;
  s->placed[first] = best;
  s->tails.done[best.lane] = first;
  if (work > FILLS_CARD) s->last_large = first;
  if (runs_alone(steps[first])) require(s, &s->settled, first);
  return LAUNCH + work;
}

// A temporary may give its memory to another only when every later step is sure to follow all of its users.
static void extend_lifetimes(const LaneScheduler *s, Arena *scratch) {
  const Plan *plan = s->plan;
  int count = plan->steps.count, *last_overlapping = NEW(scratch, int, count);
  for (int lane = 0; lane < MAX_LANES; lane++) {
    // Going backwards, `last` is the last step that does not follow step i of this lane.
    for (int i = count - 1, last = count - 1; i >= 0; i--) {
      if (s->placed[s->heads[i]].lane != lane) continue;
      while (last > i && s->placed[s->heads[last]].clock.done[lane] >= s->heads[i]) last--;
      last_overlapping[i] = last;
    }
  }
  for (int i = 0; i < count; i++) {
    const Step *step = plan->steps.items[i];
    for (int j = 0; j < step->accesses.count; j++) {
      Buffer *buffer = step->accesses.items[j].buffer;
      buffer->last_step = MAX(buffer->last_step, last_overlapping[i]);
    }
  }
}

void plan_deal_to_lanes(Plan *plan, Arena *scratch) {
  int count = plan->steps.count;
  LaneScheduler s = {plan, NEW(scratch, PlacedLaunch, count), NEW(scratch, int, count), .last_large = -1};
  for (int lane = 0; lane < MAX_LANES; lane++) s.tails.done[lane] = s.settled.done[lane] = -1;
  double serial = 0, parallel = 0;
  for (int i = 0; i < count; i += 1 + plan->steps.items[i]->bundled_steps) {
    serial += place_launch(&s, i);
    parallel = MAX(parallel, s.placed[i].end);
  }
  // A driver launches a chain faster than any other graph.
  if (serial - parallel < LEAST_GAIN) return;
  for (int i = 0; i < count; i++) {
    const PlacedLaunch *launch = &s.placed[s.heads[i]];
    plan->steps.items[i]->lane = launch->lane;
    plan->side_lanes = MAX(plan->side_lanes, launch->lane);
    for (int lane = 0; lane < MAX_LANES; lane++) plan->steps.items[i]->waits[lane] = launch->waits[lane];
  }
  extend_lifetimes(&s, scratch);
}
