// Chooses whether to peel the rows of a body, and finds the vectors and the edges of each.
#include "kernels/core/peeling.h"

static const Axis *last_axis(const Body *body) { return &body->axes[body->axis_count - 1]; }

static bool is_contiguous(const Body *body, Dim index) {
  Dim stride, rest;
  return dim_split_linear(index, last_axis(body)->variable, &stride, &rest) && dim_is(stride, 1);
}

static bool uses_bind(const Body *body, Dim index) {
  for (int i = 0; i < body->exprs.count; i++)
    if (body->exprs.items[i]->kind == EXPR_BIND && dim_uses(index, body->exprs.items[i]->index)) return true;
  return false;
}

// A store cannot be shifted, so it leads if there is one along the row. Otherwise the largest load does.
static bool find_lead(const Body *body, Dim *lead) {
  for (int i = 0; i < body->stores.count; i++) {
    *lead = body->stores.items[i].index;
    if (!body->stores.items[i].once_per_row) return is_contiguous(body, *lead) && !uses_bind(body, *lead);
  }
  int64_t largest = 0;
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *load = body->exprs.items[i];
    if (load->kind != EXPR_LOAD || !is_contiguous(body, load->index) || uses_bind(body, load->index)) continue;
    if (dim_hint(load->buffer->count) > largest) *lead = load->index;
    largest = MAX(largest, dim_hint(load->buffer->count));
  }
  return largest;
}

// It pays only against accesses of single elements, and on long rows. A map's edges take groups of their own, so its
// rows must be longer still.
Peeling peeling_choose(const Gen *gen, const Body *body) {
  enum { LEAST_REDUCED_VECTORS = 32, LEAST_MAPPED_VECTORS = 256, LEAST_VECTORS_PER_SM = 512 };
  int width = body_narrowing(body);
  int64_t vectors = typical_size(last_axis(body)->extent) / width, all = vectors;
  for (int axis = 0; axis + 1 < body->axis_count; axis++) all *= dim_hint(body->axes[axis].extent);
  Peeling peeling = {.body = body, .width = width};
  if (gen->target->lacks_narrow_storage || body_natural_width(body) > 1 || width < 4 ||
      vectors < (body->row_axes ? LEAST_REDUCED_VECTORS : LEAST_MAPPED_VECTORS) ||
      all < (int64_t)gen->target->sm_count * LEAST_VECTORS_PER_SM || !find_lead(body, &peeling.lead))
    return (Peeling){0};
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *expr = body->exprs.items[i];
    if (!dim_uses(expr->index, last_axis(body)->variable) || expr->kind == EXPR_INDEX) continue;
    // Neighbouring threads serve strides and padding better with one element each.
    if (expr->kind != EXPR_LOAD || !is_contiguous(body, expr->index) || expr->buffer->alias) return (Peeling){0};
    if (!dim_proves_multiple(dim_sub(expr->index, peeling.lead), width)) peeling.margin = width;
  }
  peeling.edges = 2 * (width + peeling.margin);
  return peeling;
}

Evaluator *peeling_evaluator(Gen *gen, const Peeling *peeling) {
  return evaluator_create_peeled(gen, peeling->body, peeling->width, peeling->lead);
}

static Space with_row_of(const Peeling *peeling, unsigned axes, Dim length) {
  Body body = *peeling->body;
  body.axes[body.axis_count - 1].extent = length;
  return space_of(&body, axes, 1);
}

// At least one, as the rows are told apart by dividing by it.
Space peeling_vectors(const Peeling *peeling, unsigned axes) {
  Dim room = dim_plus(last_axis(peeling->body)->extent, -2 * (int64_t)peeling->margin);
  return with_row_of(peeling, axes, dim_max(dim_div(room, dim_const(peeling->width)), dim_const(1)));
}

Space peeling_edges(const Peeling *peeling, unsigned axes) {
  return with_row_of(peeling, axes, dim_const(peeling->edges));
}

// The vectors of a row cover `length` elements from `start` on.
typedef struct PeeledRow {
  Val start, length;
} PeeledRow;

static PeeledRow peel_row(Gen *gen, const Peeling *peeling, const Point *point) {
  KirBuilder *k = gen->k;
  const Body *body = peeling->body;
  const IndexScope *scope = NULL;
  for (int axis = 0; axis < body->axis_count; axis++)
    scope =
        scope_with(gen, scope, body->axes[axis].variable, axis + 1 < body->axis_count ? point->at[axis] : k_int(k, 0));
  Val skew = k_with(k, KIR_AND, k_unary(k, KIR_NEG, gen_dim(gen, scope, peeling->lead)), peeling->width - 1);
  Val room = k_sub(k, gen_size(gen, dim_plus(last_axis(body)->extent, -2 * (int64_t)peeling->margin)), skew);
  return (PeeledRow){k_plus(k, skew, peeling->margin),
                     k_with(k, KIR_AND, k_with(k, KIR_MAX, room, 0), -peeling->width)};
}

void peeling_place_vector(Gen *gen, const Peeling *peeling, Point *point) {
  KirBuilder *k = gen->k;
  int last = peeling->body->axis_count - 1;
  PeeledRow row = peel_row(gen, peeling, point);
  Val offset = k_times(k, point->at[last], peeling->width);
  point->at[last] = k_add(k, row.start, offset);
  point->inside[last] = k_binary(k, KIR_LT, offset, row.length);
}

void peeling_place_edge(Gen *gen, const Peeling *peeling, Point *point) {
  KirBuilder *k = gen->k;
  int last = peeling->body->axis_count - 1;
  PeeledRow row = peel_row(gen, peeling, point);
  Val number = point->at[last];
  point->at[last] = k_select(k, k_binary(k, KIR_LT, number, row.start), number, k_add(k, number, row.length));
  point->inside[last] = gen_below(gen, point->at[last], last_axis(peeling->body)->extent, 0);
}
