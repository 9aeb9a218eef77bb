#include "kernels/core/evaluator.h"

#include "kernels/primitives/requantize.h"

// What an expression or index depends on.
typedef struct Dependence {
  unsigned axes;
  bool on_lane, on_data, on_result; // on_data: memory that kernels write
} Dependence;

// An index with the last axis split into vector and lane.
typedef struct LaneIndex {
  Dim index;
  Dependence dependence;
  int run;       // lanes in one aligned access; 1 unless they are adjacent in memory
  int cross_run; // likewise along the cross axis
} LaneIndex;

typedef struct ExprFacts {
  LaneIndex index;
  Dependence dependence;
  bool is_reduced;
  ValVector reduced;
} ExprFacts;

typedef struct Loaded {
  const void *source; // a buffer, or a bind
  int run;
  Val index, mask, words;
} Loaded;

struct Evaluator {
  Gen *gen;
  const Body *body;
  int lanes;
  bool relaxed;
  Dim vector, lane;
  int cross_axis, cross_lanes; // -1 and 1 without one
  Dim cross_vector, crossing;
  ExprFacts *facts;
  LIST(const Expr *) binds;
  LIST(Loaded) loaded;
  // Of the point at hand.
  const Point *point;
  const Scope *scope;
  ValVector *values;
};

static Axis last_axis(const Body *body) { return body->axes[body->axis_count - 1]; }

int body_vector_width(const Body *body, int limit) {
  while (!dim_proves_multiple(last_axis(body).extent, limit)) limit /= 2;
  return limit;
}

int body_natural_width(const Body *body) {
  int narrowest = 8;
  for (int i = 0; i < body->stores.count; i++)
    narrowest = MIN(narrowest, dtype_size(body->stores.items[i].buffer->type));
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *expr = body->exprs.items[i];
    if (expr->kind == EXPR_LOAD && dim_uses(expr->index, last_axis(body).variable))
      narrowest = MIN(narrowest, dtype_size(expr->buffer->type));
  }
  return body_vector_width(body, MIN(VECTOR_BYTES / narrowest, MAX_VECTOR_WIDTH));
}

static void depend(Dependence *into, Dependence more) {
  *into = (Dependence){into->axes | more.axes, into->on_lane || more.on_lane, into->on_data || more.on_data,
                       into->on_result || more.on_result};
}

static int aligned_run(Dim index, Dim lane, int lanes) {
  Dim stride, rest;
  if (!dim_split_linear(index, lane, &stride, &rest) || !dim_is(stride, 1)) return 1;
  while (!dim_proves_multiple(rest, lanes)) lanes /= 2;
  return lanes;
}

static LaneIndex analyse_index(const Evaluator *e, Dim index) {
  Dim variables[] = {last_axis(e->body).variable, e->body->axes[MAX(e->cross_axis, 0)].variable};
  Dim split[] = {dim_add(dim_times(e->vector, e->lanes), e->lane),
                 dim_add(dim_times(e->cross_vector, e->cross_lanes), e->crossing)};
  LaneIndex result = {
      .index = dim_substitute(index, e->cross_axis < 0 ? 1 : 2, variables, split), .run = 1, .cross_run = 1};
  for (int i = 0; i < e->binds.count; i++)
    if (dim_uses(index, e->binds.items[i]->index))
      depend(&result.dependence, e->facts[e->binds.items[i]->id].dependence);
  if (!result.dependence.on_lane) result.run = aligned_run(result.index, e->lane, e->lanes);
  if (e->cross_axis >= 0 && !result.dependence.on_data && result.run == 1)
    result.cross_run = aligned_run(result.index, e->crossing, e->cross_lanes);
  for (int axis = 0; axis < e->body->axis_count; axis++)
    if (dim_uses(index, e->body->axes[axis].variable)) result.dependence.axes |= 1U << axis;
  result.dependence.on_lane |= dim_uses(result.index, e->lane);
  return result;
}

static void analyse(Evaluator *e, const Expr *expr) {
  ExprFacts *facts = &e->facts[expr->id];
  if (expr->kind != EXPR_BIND) facts->index = analyse_index(e, expr->index);
  facts->dependence = facts->index.dependence;
  // An aligned vector lies wholly inside or outside an aligned range.
  if (expr->kind == EXPR_IN_RANGE && facts->index.run == e->lanes && dim_proves_multiple(expr->limit, e->lanes))
    facts->dependence.on_lane = false;
  for (int i = 0; i < COUNT_OF(expr->operands) && expr->operands[i]; i++)
    depend(&facts->dependence, e->facts[expr->operands[i]->id].dependence);
  if (expr->mask) {
    depend(&facts->dependence, e->facts[expr->mask->id].dependence);
    if (e->facts[expr->mask->id].dependence.on_lane) facts->index.run = 1;
    if (e->cross_axis >= 0 && e->facts[expr->mask->id].dependence.axes >> e->cross_axis & 1U)
      facts->index.cross_run = 1;
  }
  if (expr->kind == EXPR_ACCUMULATOR) facts->dependence = (Dependence){~0U, true, true, true};
  if (expr->kind == EXPR_LOAD && expr->buffer->kind != BUFFER_WEIGHT) facts->dependence.on_data = true;
  if (expr->kind == EXPR_REDUCE) {
    bool lanes_are_summed = e->body->row_axes >> (e->body->axis_count - 1) & 1U;
    facts->dependence = (Dependence){~e->body->row_axes, !lanes_are_summed, true, true};
  }
  if (expr->kind == EXPR_BIND) {
    facts->dependence.on_data = true; // it may write the status word
    LIST_PUSH(e->gen->arena, &e->binds, expr);
  }
}

static bool body_has(const Body *body, MapOp op) {
  for (int i = 0; i < body->exprs.count; i++)
    if (body->exprs.items[i]->op == op) return true;
  return false;
}

// Whether a float that is a little short of a whole number would give the one below, or the like.
static bool makes_whole_numbers(const Body *body) {
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *expr = body->exprs.items[i];
    bool truncates = expr->op == MAP_CAST && !dtype_is_float(expr->type) && dtype_is_float(expr->operands[0]->type);
    bool wraps = expr->op == MAP_REM && dtype_is_float(expr->type);
    if (truncates || wraps || expr->op == MAP_FLOOR || expr->op == MAP_CEIL || expr->op == MAP_ROUND) return true;
  }
  return false;
}

// Quick maths is allowed where its result is rounded to a half, and the user or a product has already chosen halves.
// Likewise where an integer product is rounded to 8 bits again, but for the quick tanh, which would move levels.
static bool may_relax(const Gen *gen, const Body *body) {
  bool has_product = gen->step->kind == STEP_MATMUL || gen->step->kind == STEP_CONV;
  if (has_product && gen->step->gemm.b.buffer->type == DT_I8)
    return body->stores.count == 1 && dtype_is_byte(body->stores.items[0].buffer->type) &&
           (gen->plan->precision >= PRECISION_FP16 || !(body_has(body, MAP_TANH) || body_has(body, MAP_ERF)));
  bool has_halves = gen->target->mma_k || gen->target->is_portable;
  if (!has_halves || (gen->plan->precision < PRECISION_FP16 && !has_product) || !body_stores_halves(body)) return false;
  return body->stores.count > 0 && !makes_whole_numbers(body);
}

Evaluator *evaluator_create(Gen *gen, const Body *body, int lanes) {
  return evaluator_create_crossed(gen, body, lanes, -1, 1);
}

Evaluator *evaluator_create_crossed(Gen *gen, const Body *body, int lanes, int cross_axis, int cross_lanes) {
  Evaluator *e = NEW(gen->arena, Evaluator, 1);
  *e = (Evaluator){.gen = gen,
                   .body = body,
                   .lanes = lanes,
                   .relaxed = may_relax(gen, body),
                   .cross_axis = cross_axis,
                   .cross_lanes = cross_lanes};
  if (cross_axis >= 0) {
    e->cross_vector = dim_index(gen->plan->dims, evaluator_extent(e, cross_axis));
    e->crossing = dim_index(gen->plan->dims, dim_const(cross_lanes));
  }
  e->vector = dim_index(gen->plan->dims, evaluator_extent(e, body->axis_count - 1));
  e->lane = dim_index(gen->plan->dims, dim_const(lanes));
  e->facts = NEW(gen->arena, ExprFacts, body->exprs.count);
  e->values = NEW(gen->arena, ValVector, body->exprs.count);
  for (int i = 0; i < body->exprs.count; i++) analyse(e, body->exprs.items[i]);
  return e;
}

Dim evaluator_extent(const Evaluator *e, int axis) {
  Dim extent = e->body->axes[axis].extent;
  return dim_div(extent, dim_const(axis == e->body->axis_count - 1 ? e->lanes
                                   : axis == e->cross_axis         ? e->cross_lanes
                                                                   : 1));
}

static void move_to(Evaluator *e, const Point *point) {
  e->point = point;
  e->scope = NULL;
  for (int axis = 0; axis < e->body->axis_count; axis++) {
    Dim variable = axis == e->body->axis_count - 1 ? e->vector : e->body->axes[axis].variable;
    e->scope = scope_with(e->gen, e->scope, axis == e->cross_axis ? e->cross_vector : variable, point->at[axis]);
  }
  if (e->cross_axis >= 0) e->scope = scope_with(e->gen, e->scope, e->crossing, k_int(e->gen->k, point->crossing));
  for (int i = 0; i < e->body->exprs.count; i++) e->values[i] = (ValVector){{0}};
}

static Val value_of(Evaluator *e, const Expr *expr, int lane);

static const Scope *scope_for(Evaluator *e, Dim index, int lane) {
  const Scope *scope = scope_with(e->gen, e->scope, e->lane, k_int(e->gen->k, lane));
  for (int i = 0; i < e->binds.count; i++)
    if (dim_uses(index, e->binds.items[i]->index))
      scope = scope_with(e->gen, scope, e->binds.items[i]->index, value_of(e, e->binds.items[i], lane));
  return scope;
}

// With the crossing in the constant, neighbouring windows get the same value for an index that they share.
static Val index_at(Evaluator *e, Dim index, int lane) {
  Dim crossing = dim_const(e->point->crossing);
  if (e->cross_axis >= 0) index = dim_substitute(index, 1, &e->crossing, &crossing);
  return gen_dim(e->gen, scope_for(e, index, lane), index);
}

static Val inside_mask(const Evaluator *e, unsigned axes) {
  Val mask = 0;
  for (int axis = 0; axis < e->body->axis_count; axis++)
    if (axes >> axis & 1U) mask = k_both(e->gen->k, mask, e->point->inside[axis]);
  return mask;
}

static Val access_mask(Evaluator *e, const Expr *expr, int lane) {
  Val own = expr->mask ? value_of(e, expr->mask, lane) : 0;
  return k_both(e->gen->k, inside_mask(e, e->facts[expr->id].dependence.axes), own);
}

static const Loaded *find_loaded(const Evaluator *e, Loaded wanted) {
  for (int i = e->loaded.count - 1; i >= 0; i--) {
    const Loaded *loaded = &e->loaded.items[i];
    if (loaded->index == wanted.index && loaded->source == wanted.source && loaded->mask == wanted.mask &&
        loaded->run == wanted.run)
      return loaded;
  }
  return NULL;
}

static Val load(Evaluator *e, const Expr *expr, int lane) {
  const LaneIndex *at = &e->facts[expr->id].index;
  DType type = expr->buffer->type;
  int run = MIN(at->run, VECTOR_BYTES / dtype_size(type)), first = lane / run * run;
  Val mask = access_mask(e, expr, first);
  int position = lane - first;
  if (at->cross_run > 1) {
    run = MIN(at->cross_run, VECTOR_BYTES / dtype_size(type));
    position = e->point->crossing % run;
  }
  Val index = index_at(e, dim_plus(at->index, at->cross_run > 1 ? -position : 0), first);
  const Loaded *known = find_loaded(e, (Loaded){expr->buffer, run, index, mask, 0});
  Val words =
      known ? known->words : elements_load(e->gen->k, type, gen_element(e->gen, expr->buffer, index), run, mask);
  if (!known) LIST_PUSH(e->gen->arena, &e->loaded, (Loaded){expr->buffer, run, index, mask, words});
  return element_unpack(e->gen->k, type, words, position);
}

static Val bind(Evaluator *e, const Expr *expr, int lane) {
  Gen *gen = e->gen;
  KirBuilder *k = gen->k;
  DType type = expr->operands[0]->type;
  Val given = value_of(e, expr->operands[0], lane), limit = gen_size(gen, expr->limit);
  Val mask = access_mask(e, expr, lane);
  if (k_type(k, given) == KIR_I64) limit = k_convert(k, KIR_CONVERT, KIR_I64, limit);
  if (dtype_is_signed(type)) given = k_select(k, k_with(k, KIR_LT, given, 0), k_add(k, given, limit), given);
  Val is_valid = k_binary(k, KIR_ULT, given, limit);
  if (k_type(k, given) == KIR_I64) given = k_convert(k, KIR_CONVERT, KIR_I32, given);
  Val index = k_select(k, is_valid, given, k_int(k, 0));
  if (find_loaded(e, (Loaded){expr, 0, index, mask, 0})) return index;
  LIST_PUSH(gen->arena, &e->loaded, (Loaded){expr, 0, index, mask, 0});
  Val number = gen_launch_number(gen);
  k_store(k, gen_launch_word(gen, LAUNCH_STATUS, k_int(k, 0)), 4, &number,
          k_both(k, mask, k_unary(k, KIR_NOT, is_valid)));
  return index;
}

static bool is_map(const Expr *expr, MapOp op) { return expr->kind == EXPR_MAP && expr->op == op; }

// The level before it is clamped. With a zero of 0 it may be left unrounded. Its division is never the quick one,
// which would move a tie to the wrong level.
static Val unclamped_level(Evaluator *e, const Requantization *rule, int lane, bool must_round) {
  KirBuilder *k = e->gen->k;
  const Expr *source = rule->source;
  Val level;
  if (e->relaxed && is_map(source, MAP_DIV)) {
    const Expr *scale = source->operands[1];
    Val x = value_of(e, source->operands[0], lane);
    level = scale->kind == EXPR_LITERAL ? quotient_by_scale(k, x, scale->literal.real)
                                        : k_binary(k, KIR_DIV, x, value_of(e, scale, lane));
  } else {
    level = value_of(e, source, lane);
  }
  return rule->zero || must_round ? requantized_level(k, rule, level) : level;
}

// Shortcuts that span several operations.
static Val relaxed_pair(Evaluator *e, const Expr *expr, int lane) {
  KirBuilder *k = e->gen->k;
  Requantization rule;
  if (expr->op == MAP_CAST && requantization_match(expr->operands[0], &rule)) {
    Val level = k_binary(k, KIR_MAX, unclamped_level(e, &rule, lane, true), k_real(k, KIR_F32, rule.low));
    return k_binary(k, KIR_MIN, level, k_real(k, KIR_F32, rule.high));
  }
  if (expr->op == MAP_DIV && is_map(expr->operands[1], MAP_SQRT)) {
    Val dividend = value_of(e, expr->operands[0], lane);
    return k_mul(k, dividend, k_unary(k, KIR_FAST_RSQRT, value_of(e, expr->operands[1]->operands[0], lane)));
  }
  for (int side = 0; side < 2 && expr->op == MAP_ADD; side++) {
    const Expr *product = expr->operands[side];
    if (!is_map(product, MAP_MUL)) continue;
    Val addend = value_of(e, expr->operands[1 - side], lane);
    Val a = value_of(e, product->operands[0], lane);
    return k_fma(k, a, value_of(e, product->operands[1], lane), addend);
  }
  return 0;
}

static Val map(Evaluator *e, const Expr *expr, int lane) {
  Val fused = e->relaxed && register_type(expr->type) == KIR_F32 ? relaxed_pair(e, expr, lane) : 0;
  if (fused) return fused;
  Val operands[3] = {0};
  int arity = map_op_arity(expr->op);
  for (int i = 0; i < arity; i++) operands[i] = value_of(e, expr->operands[i], lane);
  return element_apply(e->gen->k, expr->op, expr->type, expr->operands[arity - 1]->type, operands, e->relaxed);
}

static Val compute(Evaluator *e, const Expr *expr, int lane) {
  const ExprFacts *facts = &e->facts[expr->id];
  switch (expr->kind) {
  case EXPR_LITERAL: return element_literal(e->gen->k, expr->type, expr->literal);
  case EXPR_INDEX: return gen_wide_dim(e->gen, scope_for(e, facts->index.index, lane), facts->index.index);
  case EXPR_IN_RANGE: {
    Val index = index_at(e, facts->index.index, lane);
    return k_binary(e->gen->k, KIR_ULT, index, gen_size(e->gen, expr->limit));
  }
  case EXPR_LOAD: return load(e, expr, lane);
  case EXPR_MAP: return map(e, expr, lane);
  case EXPR_REDUCE: CHECK(facts->is_reduced); return facts->reduced.at[lane];
  case EXPR_ACCUMULATOR: return e->point->result.at[lane];
  default: return bind(e, expr, lane);
  }
}

static Val value_of(Evaluator *e, const Expr *expr, int lane) {
  if (!e->facts[expr->id].dependence.on_lane) lane = 0;
  Val *value = &e->values[expr->id].at[lane];
  if (!*value) *value = compute(e, expr, lane);
  return *value;
}

ValVector evaluator_value(Evaluator *e, const Point *point, const Expr *expr) {
  move_to(e, point);
  ValVector lanes = {{0}};
  for (int lane = 0; lane < e->lanes; lane++) lanes.at[lane] = value_of(e, expr, lane);
  return lanes;
}

void evaluator_set_reduced(Evaluator *e, const Expr *reduce, ValVector value) {
  e->facts[reduce->id].is_reduced = true;
  e->facts[reduce->id].reduced = value;
}

void evaluator_preload(Evaluator *e, const Point *point, Preload which) {
  move_to(e, point);
  for (int i = 0; i < e->body->exprs.count; i++) {
    Dependence dependence = e->facts[i].dependence;
    if (e->body->exprs.items[i]->kind != EXPR_LOAD || dependence.on_result) continue;
    if (which == PRELOAD_WEIGHTS && dependence.on_data) continue;
    for (int lane = 0; lane < e->lanes; lane++) value_of(e, e->body->exprs.items[i], lane);
  }
}

Val evaluator_store_index(Evaluator *e, const Point *point, const Store *store) {
  move_to(e, point);
  return index_at(e, analyse_index(e, store->index).index, 0);
}

void evaluator_store(Evaluator *e, const Point *point, const Store *store, Val mask) {
  Requantization rule;
  bool saturates = e->gen->target->mma_k && requantization_match(store->value, &rule);
  ValVector values = {{0}};
  move_to(e, point);
  for (int lane = 0; lane < e->lanes; lane++)
    values.at[lane] = saturates ? unclamped_level(e, &rule, lane, false) : value_of(e, store->value, lane);
  LaneIndex at = analyse_index(e, store->index);
  DType type = store->buffer->type;
  int run = MIN(at.run, VECTOR_BYTES / dtype_size(type));
  mask = k_both(e->gen->k, inside_mask(e, store->once_per_row ? ~e->body->row_axes : ~0U), mask);
  // ValVector that share an index keep the last value, as a scatter must.
  for (int lane = at.dependence.on_lane ? 0 : e->lanes - 1; lane < e->lanes; lane += run) {
    Val index = index_at(e, at.index, lane);
    KirAddress address = gen_element_to_write(e->gen, store->buffer, index);
    (saturates ? store_saturated : elements_store)(e->gen->k, type, address, run, &values.at[lane], mask);
  }
}

int evaluator_mark(const Evaluator *e) { return e->loaded.count; }
void evaluator_forget(Evaluator *e, int mark) { e->loaded.count = mark; }
