// Horizontal fusion: moves small independent steps next to each other, so that a GPU runs each bundle in one launch.
// They are maps, scatters and reductions of short rows, such as the norms, RoPE and cache updates before attention.
#include <string.h>

#include "plan/planner.h"

// Moving a step earlier keeps its result live for longer, so only small steps move, and at most MAX_DISTANCE bundles.
// A large step joins only a neighbour of its own form, whose kernel would need the same registers.
enum { MAX_BUNDLE = 8, MAX_DISTANCE = 8, SMALL_POINTS = 1 << 20, MAX_BUNDLE_EXPRS = 200, MAX_BUNDLED_ROW = 256 };

typedef struct Bundle {
  Step *steps[MAX_BUNDLE];
  int count, exprs;
  bool has_large, has_several_forms;
  const char *origin; // a launch can name only one cause of a bad index, so its steps must agree on it
} Bundle;

// Rows share a launch only if a warp can reduce each by itself, with the row in its registers.
static bool has_short_rows(const Body *body) {
  int64_t length = 1;
  for (int axis = 0; axis < body->axis_count; axis++)
    if (body->row_axes >> axis & 1U) length *= MIN(dim_high(body->axes[axis].extent), MAX_BUNDLED_ROW + 1);
  return body->row_axes >> (body->axis_count - 1) & 1U && length <= MAX_BUNDLED_ROW;
}

static bool is_small(const Step *step) {
  double points = 1;
  for (int axis = 0; axis < step->body.axis_count; axis++) points *= (double)dim_hint(step->body.axes[axis].extent);
  return points <= SMALL_POINTS;
}

static bool can_share_launch(const Step *step) {
  const Body *body = &step->body;
  bool is_map = step->kind == STEP_MAP || (step->kind == STEP_SCATTER && body->stores.items[0].combine == MAP_NONE);
  return is_map && (!body->row_axes || has_short_rows(body));
}

static bool have_same_form(const Body *a, const Body *b) {
  if (a->exprs.count != b->exprs.count || !a->row_axes != !b->row_axes) return false;
  for (int i = 0; i < a->exprs.count; i++)
    if (a->exprs.items[i]->kind != b->exprs.items[i]->kind || a->exprs.items[i]->op != b->exprs.items[i]->op)
      return false;
  return true;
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
  if (bundle->origin && step->origin && strcmp(bundle->origin, step->origin) != 0) return false;
  bool is_alike = !bundle->has_several_forms && have_same_form(&bundle->steps[0]->body, &step->body);
  if (!is_alike && (bundle->has_large || !is_small(step))) return false;
  return can_share_launch(bundle->steps[0]) && bundle->steps[0]->region == step->region && bundle->count < MAX_BUNDLE &&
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
    int position = MAX(bundles.count - (!can_share_launch(step) ? 0 : is_small(step) ? MAX_DISTANCE : 1), ready);
    while (position < bundles.count && !has_room(&bundles.items[position], step)) position++;
    if (position == bundles.count) LIST_PUSH(planner->arena, &bundles, (Bundle){0});
    Bundle *bundle = &bundles.items[position];
    bundle->steps[bundle->count++] = step;
    bundle->has_large |= !is_small(step);
    bundle->has_several_forms |= !have_same_form(&bundle->steps[0]->body, &step->body);
    bundle->exprs += step->body.exprs.count;
    if (step->origin) bundle->origin = step->origin;
    positions[i] = position;
    note_reads(step, position, after_last_read);
  }
  plan->steps.count = 0;
  for (int i = 0; i < bundles.count; i++) {
    const Bundle *bundle = &bundles.items[i];
    Step *first = bundle->steps[0];
    first->bundled_steps = bundle->count - 1;
    first->origin = bundle->origin;
    for (int j = 1; j < bundle->count; j++) step_add_origins(plan, first, bundle->steps[j]);
    for (int j = 0; j < bundle->count; j++) plan->steps.items[plan->steps.count++] = bundle->steps[j];
  }
}
