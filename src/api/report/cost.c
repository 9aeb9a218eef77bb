// What a kernel computes and moves, for the profile.
#include <math.h>

#include "api/report/report.h"
#include "device/common/work.h"
#include "plan/memory_plan.h"

typedef struct BufferUse {
  const Buffer *buffer;
  bool is_written;
} BufferUse;

typedef struct BufferUses {
  Arena *arena;
  LIST(BufferUse) list;
} BufferUses;

static void note_buffer(void *context, Buffer *buffer, bool written) {
  BufferUses *uses = context;
  for (int i = 0; i < uses->list.count; i++)
    if (uses->list.items[i].buffer == buffer && uses->list.items[i].is_written == written) return;
  LIST_PUSH(uses->arena, &uses->list, (BufferUse){buffer, written});
}

static double body_reach(const Body *body, BufferUse use, const int64_t *sizes) {
  int accesses = 0;
  for (int i = 0; !use.is_written && i < body->exprs.count; i++) accesses += body->exprs.items[i]->buffer == use.buffer;
  for (int i = 0; use.is_written && i < body->stores.count; i++) accesses += body->stores.items[i].buffer == use.buffer;
  return accesses * body_points(body, sizes);
}

// The elements that the step asks of the buffer, with repeats. A gather or a slice asks for only part of it.
static double step_reach(const Step *step, BufferUse use, const int64_t *sizes) {
  if (!step->body.axis_count) return INFINITY;
  double reach = body_reach(&step->body, use, sizes);
  if (step->prologue) reach += body_reach(&step->prologue->body, use, sizes);
  for (int i = 0; step->kind == STEP_ATTENTION && i <= ATTENTION_INPUT_V; i++) {
    if (step->attention.prologues[i]) reach += body_reach(&step->attention.prologues[i]->body, use, sizes);
    if (step->attention.computed[i]) reach += body_reach(&step->attention.computed[i]->body, use, sizes);
  }
  if (use.is_written || step->kind == STEP_MAP || step->kind == STEP_SCATTER) return reach;
  if (step->kind == STEP_MATMUL && step->gemm.b.index.indices) {
    const Matrix *b = &step->gemm.b;
    double share = (double)dim_evaluate(step->body.axes[0].extent, sizes) / (double)b->index.count;
    if (use.buffer == b->buffer || use.buffer == b->quant.scales || use.buffer == b->quant.zero_points)
      return share * (double)dim_evaluate(use.buffer->count, sizes);
  }
  if (step->kind != STEP_ATTENTION) return reach > 0 ? reach : INFINITY;
  double extents[4], keys = (double)dim_evaluate(step->attention.keys, sizes);
  for (int axis = 0; axis < 4; axis++) extents[axis] = (double)dim_evaluate(step->body.axes[axis].extent, sizes);
  double depth = (double)dim_evaluate(step->attention.head_dim, sizes), per_head = 0;
  if (use.buffer == step->attention.q.buffer) per_head += extents[2] * depth;
  if (use.buffer == step->attention.k.buffer) per_head += keys * depth;
  if (use.buffer == step->attention.v.buffer) per_head += keys * extents[3];
  for (int i = 0; i < ATTENTION_INPUTS; i++)
    if (step->attention.functions[i]) reach += body_reach(&step->attention.functions[i]->body, use, sizes);
  return reach + extents[0] * extents[1] * per_head;
}

static void write_buffer(Json *json, BufferUse use, const int64_t *sizes) {
  static const char *const KINDS[] = {"input", "output", "weight", "temporary"};
  const Buffer *buffer = use.buffer;
  json_open(json, NULL, '{');
  json_string(json, "kind", KINDS[buffer->kind]);
  json_string(json, "type", dtype_name(buffer->type));
  json_open(json, "shape", '[');
  for (int axis = 0; axis < buffer->shape.rank; axis++)
    json_integer(json, NULL, dim_evaluate(buffer->shape.dims[axis], sizes));
  json_close(json, ']');
  json_integer(json, "count", dim_evaluate(buffer->count, sizes));
  json_boolean(json, "written", use.is_written);
  json_close(json, '}');
}

Work report_cost(Json *json, Step *const *steps, const int64_t *sizes, bool is_charged) {
  BufferUses uses = {.arena = json->text.arena};
  double flops = 0, bytes = 0;
  for (int i = 0; i <= steps[0]->bundled_steps; i++) {
    for (int j = 0; j < steps[i]->accesses.count; j++)
      note_buffer(&uses, steps[i]->accesses.items[j].buffer, steps[i]->accesses.items[j].mode != ACCESS_READ);
    flops += step_flops(steps[i], sizes);
  }
  json_open(json, "buffers", '[');
  for (const BufferUse *use = uses.list.items; use < uses.list.items + uses.list.count; use++) {
    write_buffer(json, *use, sizes);
    double reach = 0;
    for (int i = 0; i <= steps[0]->bundled_steps; i++) reach += step_reach(steps[i], *use, sizes);
    bytes += fmin(reach * dtype_size(use->buffer->type), (double)buffer_bytes(use->buffer, sizes));
  }
  json_close(json, ']');
  Work work = is_charged ? (Work){flops, bytes} : (Work){0};
  json_integer(json, "flops", (int64_t)fmin(work.flops, 9e18));
  json_integer(json, "bytes", (int64_t)work.bytes);
  return work;
}
