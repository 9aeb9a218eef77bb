// Recognises the plain epilogues that microkernels apply themselves, and shapes the tiles of the others.
#include <math.h>
#include <string.h>

#include "device/cpu/evaluator.h"
#include "device/cpu/gemm/gemm.h"
#include "device/cpu/index.h"

// An access whose columns are adjacent.
typedef struct RowAccess {
  const Buffer *buffer; // or NULL
  Dim index, row_stride;
} RowAccess;

struct Epilogue {
  RowAccess to, bias, residual; // as in PlainEpilogue
  float low, high;
  LIST(RowAccess) large; // without row strides
};

static bool has_stride_of_one(const Body *body, int axis, Dim index) {
  Dim stride, rest;
  return dim_split_linear(index, body->axes[axis].variable, &stride, &rest) && dim_is(stride, 1);
}

static RowAccess row_access(const Body *body, Tiling tiling, const Buffer *buffer, Dim index) {
  RowAccess access = {buffer, index, dim_const(0)};
  Dim rest;
  bool has_rows = has_stride_of_one(body, tiling.x_axis, index) &&
                  dim_split_linear(index, body->axes[tiling.y_axis].variable, &access.row_stride, &rest);
  return has_rows && !dim_has_index(access.row_stride) ? access : (RowAccess){0};
}

// Tall tiles use whole cache lines of a transposed tensor, which matters once that exceeds the cache.
static void fit_tiling(const Body *body, Tiling *tiling, const Buffer *buffer, Dim index) {
  enum { CACHED_BYTES = 1 << 18, TRANSPOSED_COLUMNS = 32 };
  if (dim_hint(buffer->count) * dtype_size(buffer->type) > CACHED_BYTES &&
      dim_uses(index, body->axes[tiling->x_axis].variable) && !has_stride_of_one(body, tiling->x_axis, index))
    tiling->columns = TRANSPOSED_COLUMNS;
}

static bool is_float_map(const Expr *expr, MapOp op) {
  return expr->kind == EXPR_MAP && expr->op == op && expr->type == DT_F32;
}

static const Expr *without_bound(const Expr *value, MapOp op, float *bound) {
  if (!is_float_map(value, op) || value->operands[1]->kind != EXPR_LITERAL || isnan(value->operands[1]->literal.real))
    return value;
  *bound = (float)value->operands[1]->literal.real;
  return value->operands[0];
}

static const Expr *without_term(const Expr *value, const Body *body, Tiling tiling, bool is_bias, RowAccess *term) {
  for (int i = 0; i < 2 && is_float_map(value, MAP_ADD); i++) {
    const Expr *load = value->operands[i];
    if (load->kind != EXPR_LOAD || load->mask || load->buffer->type != DT_F32) continue;
    RowAccess access = row_access(body, tiling, load->buffer, load->index);
    if (!access.buffer || dim_is(access.row_stride, 0) != is_bias) continue;
    *term = access;
    return value->operands[1 - i];
  }
  return value;
}

static bool has_binds(const Body *body) {
  for (int i = 0; i < body->exprs.count; i++)
    if (body->exprs.items[i]->kind == EXPR_BIND) return true;
  return false;
}

static void find_plain_form(Epilogue *epilogue, const Body *body, Tiling tiling) {
  const Store *store = &body->stores.items[0];
  if (has_binds(body)) return;
  const Expr *value = without_bound(without_bound(store->value, MAP_MIN, &epilogue->high), MAP_MAX, &epilogue->low);
  value =
      without_term(without_term(value, body, tiling, false, &epilogue->residual), body, tiling, true, &epilogue->bias);
  if (body->stores.count == 1 && value->kind == EXPR_ACCUMULATOR && value->type == DT_F32 &&
      store->buffer->type == DT_F32)
    epilogue->to = row_access(body, tiling, store->buffer, store->index);
}

static void note_access(Arena *arena, Epilogue *epilogue, const Body *body, Tiling *tiling, const Buffer *buffer,
                        Dim index) {
  fit_tiling(body, tiling, buffer, index);
  if (dim_hint(buffer->count) * dtype_size(buffer->type) > UNCACHED_BYTES && !has_binds(body) &&
      has_stride_of_one(body, tiling->x_axis, index))
    LIST_PUSH(arena, &epilogue->large, ((RowAccess){.buffer = buffer, .index = index}));
}

const Epilogue *epilogue_analyze(Arena *arena, const Body *body, Tiling *tiling) {
  Epilogue *epilogue = NEW(arena, Epilogue, 1);
  *epilogue = (Epilogue){.low = -INFINITY, .high = INFINITY};
  note_access(arena, epilogue, body, tiling, body->stores.items[0].buffer, body->stores.items[0].index);
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *expr = body->exprs.items[i];
    if (expr->kind == EXPR_LOAD) note_access(arena, epilogue, body, tiling, expr->buffer, expr->index);
  }
  for (int i = 0; i < body->exprs.count; i++) // narrower tiles are cut only from results of 32 bits
    if (body->exprs.items[i]->kind == EXPR_ACCUMULATOR && body->exprs.items[i]->type == DT_F64) tiling->columns = 0;
  find_plain_form(epilogue, body, *tiling);
  return epilogue;
}

static LooseFloat *floats_at(const CpuKernel *kernel, const CpuRun *run, const int64_t *point,
                             const RowAccess *access) {
  if (!access->buffer) return NULL;
  return (LooseFloat *)run->buffers[access->buffer->id] +
         index_at_point(run, &kernel->step->body, point, access->index);
}

void epilogue_locate(const CpuKernel *kernel, const CpuRun *run, const int64_t *point, GemmBlock *block) {
  const Epilogue *epilogue = kernel->epilogue;
  if (!epilogue->to.buffer) return;
  block->epilogue = (PlainEpilogue){floats_at(kernel, run, point, &epilogue->to),
                                    epilogue->bias.buffer ? floats_at(kernel, run, point, &epilogue->bias) : GEMM_ZEROS,
                                    floats_at(kernel, run, point, &epilogue->residual),
                                    (ptrdiff_t)run_size(run, epilogue->to.row_stride),
                                    (ptrdiff_t)run_size(run, epilogue->residual.row_stride),
                                    epilogue->low,
                                    epilogue->high};
}

void epilogue_look_ahead(const CpuKernel *kernel, const CpuRun *run, const int64_t *point, const GemmBlock *block) {
  const Body *body = &kernel->step->body;
  int64_t below[MAX_AXES];
  memcpy(below, point, sizeof below);
  below[kernel->body->tiling.y_axis] += block->rows - 1;
  for (int i = 0; i < kernel->epilogue->large.count; i++) {
    const RowAccess *access = &kernel->epilogue->large.items[i];
    int64_t first = index_at_point(run, body, point, access->index), size = dtype_size(access->buffer->type);
    int64_t count = index_at_point(run, body, below, access->index) + block->columns - first;
    if (count > 0 && count <= (int64_t)2 * block->rows * block->columns) // a masked load's may lie outside the buffer
      look_ahead(block->lookahead, (uintptr_t)run->buffers[access->buffer->id] + (uintptr_t)(first * size),
                 (uint64_t)(count * size));
  }
}
