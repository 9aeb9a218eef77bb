// Says why a kernel is off the fast paths: a copy, attention that is not fused, or a GEMM without tensor cores. The
// reasons are read off the finished plan, so they hold whichever pass or rule made the choice.
#include "api/report/report.h"
#include "target/attention_limits.h"

static bool is_gemm(const Step *step) { return step->kind == STEP_MATMUL || step->kind == STEP_CONV; }

static const char *first_origin(const Step *step) { return step->origins.count ? step->origins.items[0] : "?"; }

static bool has_map_op(const Step *step, ExprKind kind, MapOp op) {
  for (int i = 0; step->kind == STEP_MAP && i < step->body.exprs.count; i++)
    if (step->body.exprs.items[i]->kind == kind && step->body.exprs.items[i]->op == op) return true;
  return false;
}

static bool is_copy(const Step *step) {
  if (step->kind != STEP_MAP) return false;
  bool has_load = false;
  for (int i = 0; i < step->body.exprs.count; i++) {
    const Expr *expr = step->body.exprs.items[i];
    bool is_padding = expr->type == DT_BOOL || expr->op == MAP_SELECT;
    if (expr->kind == EXPR_REDUCE || expr->kind == EXPR_BIND) return false;
    if (expr->kind == EXPR_MAP && expr->op != MAP_CAST && !is_padding) return false;
    has_load |= expr->kind == EXPR_LOAD;
  }
  return has_load;
}

static const Buffer *first_read(const Step *step) {
  for (int i = 0; i < step->accesses.count; i++)
    if (step->accesses.items[i].mode == ACCESS_READ) return step->accesses.items[i].buffer;
  return NULL;
}

void explainer_init(Explainer *explainer, Arena *arena, const Plan *plan) {
  *explainer = (Explainer){arena, plan, NEW(arena, BufferSteps, plan->buffers.count)};
  for (int i = 0; i < plan->steps.count; i++) {
    const Step *step = plan->steps.items[i];
    for (const BufferAccess *access = step->accesses.items; access < step->accesses.items + step->accesses.count;
         access++) {
      BufferSteps *steps = &explainer->buffers[access->buffer->id];
      if (access->mode == ACCESS_FILL) steps->writer = step;
      if (access->mode != ACCESS_FILL && !steps->user_count++) steps->first_user = step;
    }
  }
}

static const char *why_copied(const Explainer *explainer, const Step *step) {
  const Buffer *to = step->body.stores.items[0].buffer, *from = first_read(step);
  const Step *user = explainer->buffers[to->id].first_user;
  Arena *arena = explainer->arena;
  if (user && user->kind == STEP_SCATTER)
    return arena_printf(arena, "a copy: '%s' scatters into it, and the original may not be overwritten",
                        first_origin(user));
  if (to->kind == BUFFER_OUTPUT) return "a copy: an output is dense, in the model's own axis order and type";
  if (!user || user->kind == STEP_MAP)
    return "a copy: it is read several times, or is too costly to index in its reader";
  const char *need = "dense rows";
  if (is_gemm(user) || user->kind == STEP_ATTENTION)
    need = from->type != to->type    ? arena_printf(arena, "%s, not %s", dtype_name(to->type), dtype_name(from->type))
           : user->kind == STEP_CONV ? "adjacent channels that fill whole 16-byte vectors"
                                     : "rows of adjacent elements that fill whole 16-byte vectors";
  return arena_printf(arena, "a copy: the %s of '%s' needs %s", step_kind_name(user->kind), first_origin(user), need);
}

// The GEMM whose result reaches this step through at most `hops` other maps.
static const Step *gemm_before(const Explainer *explainer, const Step *step, int hops) {
  for (int i = 0; i < step->accesses.count; i++) {
    const Step *writer = explainer->buffers[step->accesses.items[i].buffer->id].writer;
    if (!writer || writer == step || step->accesses.items[i].mode != ACCESS_READ) continue;
    const Step *found = writer->kind == STEP_MATMUL ? writer : hops ? gemm_before(explainer, writer, hops - 1) : NULL;
    if (found) return found;
  }
  return NULL;
}

// Attention that is not fused is a GEMM, a softmax and a GEMM. The second GEMM carries the note.
static const char *why_unfused(const Explainer *explainer, const Step *step) {
  const BufferSteps *weights = &explainer->buffers[step->gemm.a.buffer->id];
  const Step *softmax = weights->writer;
  if (!softmax || !has_map_op(softmax, EXPR_MAP, MAP_EXP) || !has_map_op(softmax, EXPR_REDUCE, MAP_ADD)) return NULL;
  const Step *scores = gemm_before(explainer, softmax, 1);
  if (!scores) return NULL;
  DType type = step->gemm.b.buffer->type;
  int limit = explainer->plan->target.is_cpu
                  ? INT32_MAX
                  : attention_max_head_dim(&explainer->plan->target, explainer->plan->precision, type);
  int64_t head_dim = MAX(dim_hint(scores->gemm.k), dim_hint(step->body.axes[step->body.axis_count - 1].extent));
  const char *reason = "its scores take a form that the fused kernels lack, or it has too few queries to gain";
  if (!limit)
    reason = arena_printf(explainer->arena, "the target has no fused kernel for %s", dtype_name(type));
  else if (head_dim > limit)
    reason =
        arena_printf(explainer->arena, "its heads have %lld elements, and the limit is %d", (long long)head_dim, limit);
  else if (weights->user_count > 1 || step->gemm.a.buffer->kind == BUFFER_OUTPUT)
    reason = "the model also uses the result of its softmax elsewhere";
  return arena_printf(explainer->arena, "attention from '%s' is not fused: %s", first_origin(scores), reason);
}

static const char *why_without_tensor_cores(const Explainer *explainer, const Step *step, const KernelInfo *kernel) {
  const Target *target = &explainer->plan->target;
  DType type = step_operand_type(step);
  if (strstr(kernel->name, "gemv")) return NULL; // It is bound by memory, which tensor cores would not change.
  if (step->gemm.image.is_direct) return NULL;   // It sums over too few channels to fill an MMA.
  if (!target->mma_k && !target->subgroup_coopmat.m) return "no tensor cores: the target has none that Tercel can use";
  if (type == DT_F32)
    return "no tensor cores: its operands are float32; a narrower precision or a float16 file would take them";
  return arena_printf(explainer->arena, "no tensor cores: the target has none for %s of this shape", dtype_name(type));
}

void report_notes(Json *json, const Explainer *explainer, const KernelInfo *kernel) {
  const Plan *plan = explainer->plan;
  const Step *step = plan->steps.items[kernel->step];
  json_open(json, "notes", '[');
  for (int i = 0; i <= step->bundled_steps; i++) {
    const Step *bundled = plan->steps.items[kernel->step + i];
    if (is_copy(bundled)) json_string(json, NULL, why_copied(explainer, bundled));
  }
  const char *note = step->kind == STEP_MATMUL ? why_unfused(explainer, step) : NULL;
  if (note) json_string(json, NULL, note);
  bool is_off_tensor_cores = step_operand_type(step) && !plan->target.is_cpu && !kernel->uses_tensor_cores;
  note = is_off_tensor_cores ? why_without_tensor_cores(explainer, step, kernel) : NULL;
  if (note) json_string(json, NULL, note);
  json_close(json, ']');
}
