// Horizontal fusion: moves small independent maps next to each other, so that a GPU runs each bundle in one launch.
#include "plan/planner.h"

// Moving a step earlier keeps its result live for longer, so only small steps move, and at most MAX_DISTANCE bundles.
enum { MAX_BUNDLE = 8, MAX_DISTANCE = 8, SMALL_POINTS = 1 << 20, MAX_BUNDLE_EXPRS = 200 };

typedef struct Bundle {
  Step *steps[MAX_BUNDLE];
  int count, exprs;
} Bundle;

static bool can_share_launch(const Step *step) {
  double points = 1;
  for (int axis = 0; axis < step->body.axis_count; axis++) points *= (double)dim_hint(step->body.axes[axis].extent);
  return step_is_plain_map(step) && !step->body.row_axes && points <= SMALL_POINTS;
}

// The first bundle after all that read a buffer which the step writes. No dependency orders a fill after a read, but
// sharing a launch with the fill would cost the reader its read-only view of the buffer.
static int first_bundle_after_readers(const Step *step, const int *after_last_read) {
  int position = 0;
  for (int i = 0; i < step->accesses.count; i++)
    if (step->accesses.items[i].mode != ACCESS_READ)
      position = MAX(position, after_last_read[step->accesses.items[i].buffer->id]);
  return position;
}

static void note_reads(const Step *step, int position, int *after_last_read) {
  for (int i = 0; i < step->accesses.count; i++) {
    int *after = &after_last_read[step->accesses.items[i].buffer->id];
    if (step->accesses.items[i].mode == ACCESS_READ) *after = MAX(*after, position + 1);
  }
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
  plan_find_dependencies(plan, planner->arena);
  LIST(Bundle) bundles = {0};
  int *positions = NEW(planner->arena, int, plan->steps.count); // by step: its bundle
  int *after_last_read = NEW(planner->arena, int, plan->buffers.count);
  for (int i = 0; i < plan->steps.count; i++) {
    Step *step = plan->steps.items[i];
    int ready = MAX(step_latest_dependency(step, positions) + 1, first_bundle_after_readers(step, after_last_read));
    int position = can_share_launch(step) ? MAX(bundles.count - MAX_DISTANCE, ready) : bundles.count;
    while (position < bundles.count && !has_room(&bundles.items[position], step)) position++;
    if (position == bundles.count) LIST_PUSH(planner->arena, &bundles, (Bundle){0});
    Bundle *bundle = &bundles.items[position];
    bundle->steps[bundle->count++] = step;
    bundle->exprs += step->body.exprs.count;
    positions[i] = position;
    note_reads(step, position, after_last_read);
  }
  plan->steps.count = 0;
  for (int i = 0; i < bundles.count; i++) {
    const Bundle *bundle = &bundles.items[i];
    Step *first = bundle->steps[0];
    first->bundled_steps = bundle->count - 1;
    for (int j = 1; j < bundle->count; j++) step_add_origins(plan, first, bundle->steps[j]);
    for (int j = 0; j < bundle->count; j++) plan->steps.items[plan->steps.count++] = bundle->steps[j];
  }
}
