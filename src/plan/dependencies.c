// Lists what each step reads and writes, and derives the dependency edges between steps and the lifetimes of buffers.
//
//   earlier \ later   read   fill   overwrite
//   read               -      -      edge
//   fill              edge    -      edge
//   overwrite         edge   edge    edge
//
// Fills of one buffer cover different elements, none of which held a value, so they do not wait for each other or for
// reads. Buffers that alias each other share one history of reads and overwrites.
#include "plan/planner.h"

// A fill that finds this many before it waits for them and then stands for them all. Otherwise a chain of n steps that
// each read and fill one buffer, as an unrolled recurrence does, would have n^2 edges.
enum { MAX_UNORDERED_FILLS = 64 };

typedef void (*AccessVisitor)(void *context, BufferAccess access);

static void visit_read(Buffer *buffer, AccessVisitor visit, void *context) {
  if (buffer) visit(context, (BufferAccess){buffer, ACCESS_READ});
}

static void visit_body(const Body *body, AccessVisitor visit, void *context) {
  for (int i = 0; i < body->exprs.count; i++)
    if (body->exprs.items[i]->kind == EXPR_LOAD) visit_read(body->exprs.items[i]->buffer, visit, context);
  for (int i = 0; i < body->stores.count; i++) {
    const Store *store = &body->stores.items[i];
    visit(context, (BufferAccess){store->buffer, store->overwrites ? ACCESS_OVERWRITE : ACCESS_FILL});
  }
}

// Visits every load, store and operand of the step. A new kind of step or operand is declared here and nowhere else.
static void visit_step(const Step *step, AccessVisitor visit, void *context) {
  if (step->prologue) visit_body(&step->prologue->body, visit, context);
  if (step->kind == STEP_MATMUL || step->kind == STEP_CONV) {
    visit_read(step->kind == STEP_CONV ? step->gemm.image.buffer : step->gemm.a.buffer, visit, context);
    visit_read(step->gemm.norm.blocks, visit, context);
    if (step->gemm.norm.moments) visit(context, (BufferAccess){step->gemm.norm.moments, ACCESS_FILL});
    visit_read(step->gemm.b.buffer, visit, context);
    visit_read(step->gemm.b.index.indices, visit, context);
    visit_read(step->gemm.b.quant.scales, visit, context);
    visit_read(step->gemm.b.quant.zero_points, visit, context);
  } else if (step->kind == STEP_ATTENTION) {
    for (int i = ATTENTION_INPUT_Q; i <= ATTENTION_INPUT_V; i++) {
      if (step->attention.prologues[i]) visit_body(&step->attention.prologues[i]->body, visit, context);
      if (step->attention.computed[i])
        visit_body(&step->attention.computed[i]->body, visit, context);
      else
        visit_read(attention_matrix(&step->attention, i)->buffer, visit, context);
    }
    for (int i = 0; i < ATTENTION_INPUTS; i++)
      if (step->attention.functions[i]) visit_body(&step->attention.functions[i]->body, visit, context);
  } else if (step->kind == STEP_RECURRENT) {
    for (int i = 0; i < CELL_INPUTS; i++) visit_read(step->cell.inputs[i], visit, context);
    visit(context, (BufferAccess){step->cell.result, ACCESS_FILL});
  } else if (step->kind == STEP_DETECTOR) {
    for (int i = 0; i < step->detector.node->input_count; i++) visit_read(step->detector.inputs[i], visit, context);
    visit(context, (BufferAccess){step->detector.result, ACCESS_FILL});
  } else if (step_is_rowwise(step)) {
    visit_read(step->rowwise.source, visit, context);
    visit(context, (BufferAccess){step->rowwise.result, ACCESS_FILL});
  }
  visit_body(&step->body, visit, context);
}

static void count_use(void *uses, BufferAccess access) { ((int *)uses)[access.buffer->id]++; }

int *count_buffer_uses(const Planner *planner) {
  const Plan *plan = planner->plan;
  int *uses = NEW(planner->arena, int, plan->buffers.count);
  for (int i = 0; i < plan->steps.count; i++) visit_step(plan->steps.items[i], count_use, uses);
  return uses;
}

typedef LIST(int) StepIndices;

// The steps that have accessed a buffer since it was last overwritten.
typedef struct AccessHistory {
  StepIndices overwrites; // at most one
  StepIndices fills, reads;
} AccessHistory;

typedef struct DependencyScan {
  Arena *scratch;
  Plan *plan;
  int index;                // of the current step
  AccessHistory *histories; // by buffer
  int *latest_dependent;    // by step: the last step that was given an edge to it, or 0
} DependencyScan;

static void declare_access(void *context, BufferAccess access) {
  const DependencyScan *scan = context;
  Step *step = scan->plan->steps.items[scan->index];
  for (int i = 0; i < step->accesses.count; i++)
    if (step->accesses.items[i].buffer == access.buffer && step->accesses.items[i].mode == access.mode) return;
  LIST_PUSH(scan->plan->arena, &step->accesses, access);
}

static void wait_for(DependencyScan *scan, const StepIndices *steps) {
  for (int i = 0; i < steps->count; i++) {
    int earlier = steps->items[i];
    if (earlier == scan->index || scan->latest_dependent[earlier] == scan->index) continue;
    scan->latest_dependent[earlier] = scan->index;
    LIST_PUSH(scan->plan->arena, &scan->plan->steps.items[scan->index]->dependencies, earlier);
  }
}

// Makes the current step wait for the steps of a list, and empties it: whatever waits for this step now follows them.
static void supersede(DependencyScan *scan, StepIndices *steps) {
  wait_for(scan, steps);
  steps->count = 0;
}

static void order_access(DependencyScan *scan, BufferAccess access) {
  // Fills stay with their own buffer, since what is appended to an alias is no part of the input that it extends.
  StepIndices *fills = &scan->histories[access.buffer->id].fills;
  AccessHistory *shared = &scan->histories[buffer_base(access.buffer)->id];
  wait_for(scan, &shared->overwrites);
  switch (access.mode) {
  case ACCESS_READ:
    wait_for(scan, fills);
    LIST_PUSH(scan->scratch, &shared->reads, scan->index);
    break;
  case ACCESS_FILL:
    if (fills->count == MAX_UNORDERED_FILLS) supersede(scan, fills);
    LIST_PUSH(scan->scratch, fills, scan->index);
    break;
  case ACCESS_OVERWRITE:
    supersede(scan, fills);
    supersede(scan, &shared->reads);
    supersede(scan, &shared->overwrites);
    LIST_PUSH(scan->scratch, &shared->overwrites, scan->index);
  }
}

void plan_find_dependencies(Plan *plan, Arena *scratch) {
  DependencyScan scan = {.scratch = scratch,
                         .plan = plan,
                         .histories = NEW(scratch, AccessHistory, plan->buffers.count),
                         .latest_dependent = NEW(scratch, int, plan->steps.count)};
  for (; scan.index < plan->steps.count; scan.index++) {
    Step *step = plan->steps.items[scan.index];
    step->accesses.count = step->dependencies.count = 0;
    visit_step(step, declare_access, &scan);
    for (int i = 0; i < step->accesses.count; i++) order_access(&scan, step->accesses.items[i]);
  }
}

// Of a tensor that does not fit in L2, the part that was touched last is still there. A GEMM therefore starts where the
// latest step that touched one of its large inputs has ended.
void plan_choose_directions(Plan *plan, Arena *scratch) {
  enum { LARGE_BYTES = 8 << 20 };
  int *touched_by = NEW(scratch, int, plan->buffers.count); // the step's index plus 1
  bool *is_backward = NEW(scratch, bool, plan->steps.count + 1);
  for (int i = 0; i < plan->steps.count; i++) {
    Step *step = plan->steps.items[i];
    int latest = 0;
    for (const BufferAccess *at = step->accesses.items; at < step->accesses.items + step->accesses.count; at++) {
      const Buffer *buffer = at->buffer;
      if (buffer->kind == BUFFER_WEIGHT || dim_hint(buffer->count) < LARGE_BYTES / dtype_size(buffer->type)) continue;
      if (at->mode == ACCESS_READ && touched_by[buffer->id] <= i) latest = MAX(latest, touched_by[buffer->id]);
      touched_by[buffer->id] = i + 1;
    }
    if (step->kind == STEP_MATMUL || step->kind == STEP_CONV)
      step->gemm.walks_backward = is_backward[i + 1] = latest && !is_backward[latest];
  }
}

void plan_find_lifetimes(Plan *plan) {
  // The steps of a bundle run at once, so each of their buffers is live throughout the bundle.
  for (int index = 0, first = 0, last = -1; index < plan->steps.count; index++) {
    const Step *step = plan->steps.items[index];
    if (index > last) {
      first = index;
      last = index + step->bundled_steps;
    }
    for (int i = 0; i < step->accesses.count; i++) {
      Buffer *buffer = step->accesses.items[i].buffer;
      if (buffer->first_step < 0) buffer->first_step = first;
      buffer->last_step = last;
    }
  }
  for (int i = 0; i < plan->buffers.count; i++)
    plan->buffers.items[i]->first_step = MAX(plan->buffers.items[i]->first_step, 0);
}

int step_latest_dependency(const Step *step, const int *positions) {
  int latest = -1;
  for (int i = 0; i < step->dependencies.count; i++) latest = MAX(latest, positions[step->dependencies.items[i]]);
  return latest;
}

bool step_overwrites(const Step *step) {
  for (int i = 0; i < step->accesses.count; i++)
    if (step->accesses.items[i].mode == ACCESS_OVERWRITE) return true;
  return false;
}
