// Moves small independent maps next to each other, so that a GPU can run them in one launch.
#include "plan/planner.h"

// Moving a step keeps its result alive for longer, so it goes only this far back, and only if it is small.
enum { MAX_BUNDLE = 8, MAX_DISTANCE = 8, SMALL_POINTS = 1 << 20, MAX_BUNDLE_EXPRS = 200 };

typedef struct Bundle {
  Step *steps[MAX_BUNDLE];
  int count, exprs;
} Bundle;

typedef struct Bundler {
  LIST(Bundle) bundles;
  int *last_read, *last_written; // the bundle, by buffer, counting from 1
  int position;                  // of the step at hand: at first the earliest that it may take
} Bundler;

// Indices from data are left out, as a launch can blame only one step for a bad one.
static bool can_share_launch(const Step *step) {
  double points = 1;
  for (int axis = 0; axis < step->body.axis_count; axis++) points *= (double)dim_hint(step->body.axes[axis].extent);
  return step->kind == STEP_MAP && !step->body.row_axes && !step->origin && points <= SMALL_POINTS;
}

// Maps that write one buffer fill different parts of it, so they need not wait for each other.
static void follow_use(void *context, Buffer *buffer, bool written) {
  Bundler *bundler = context;
  int after = written ? bundler->last_read[buffer->id] : bundler->last_written[buffer->id];
  bundler->position = MAX(bundler->position, after);
}

static void note_use(void *context, Buffer *buffer, bool written) {
  Bundler *bundler = context;
  int *last = written ? &bundler->last_written[buffer->id] : &bundler->last_read[buffer->id];
  *last = MAX(*last, bundler->position + 1);
}

static bool has_room(const Bundle *bundle, const Step *step) {
  return can_share_launch(bundle->steps[0]) && bundle->count < MAX_BUNDLE &&
         bundle->exprs + step->body.exprs.count <= MAX_BUNDLE_EXPRS;
}

void step_add_origins(Plan *plan, Step *step, const Step *other) {
  for (int i = 0; i < other->origins.count; i++) LIST_PUSH(plan->arena, &step->origins, other->origins.items[i]);
}

void steps_bundle(Planner *planner) {
  Plan *plan = planner->plan;
  Bundler bundler = {.last_read = NEW(planner->arena, int, plan->buffers.count),
                     .last_written = NEW(planner->arena, int, plan->buffers.count)};
  for (int i = 0; i < plan->steps.count; i++) {
    Step *step = plan->steps.items[i];
    int end = bundler.bundles.count;
    bundler.position = can_share_launch(step) ? MAX(end - MAX_DISTANCE, 0) : end;
    step_visit_buffers(step, follow_use, &bundler);
    while (bundler.position < end && !has_room(&bundler.bundles.items[bundler.position], step)) bundler.position++;
    if (bundler.position == end) LIST_PUSH(planner->arena, &bundler.bundles, (Bundle){0});
    Bundle *bundle = &bundler.bundles.items[bundler.position];
    bundle->steps[bundle->count++] = step;
    bundle->exprs += step->body.exprs.count;
    step_visit_buffers(step, note_use, &bundler);
  }
  plan->steps.count = 0;
  for (int i = 0; i < bundler.bundles.count; i++) {
    const Bundle *bundle = &bundler.bundles.items[i];
    Step *first = bundle->steps[0];
    first->bundled_steps = bundle->count - 1;
    for (int j = 1; j < bundle->count; j++) step_add_origins(plan, first, bundle->steps[j]);
    for (int j = 0; j < bundle->count; j++) plan->steps.items[plan->steps.count++] = bundle->steps[j];
  }
}
