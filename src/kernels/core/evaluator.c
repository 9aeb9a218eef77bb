// Evaluates the expressions of a body in registers, with vectorised, masked and cached loads.
#include "kernels/core/evaluator.h"

#include "kernels/primitives/requantize.h"
#include "kir/math.h"

// What an expression or index depends on.
typedef struct Dependence {
  unsigned axes;
  bool on_element, on_data, on_accumulator; // on_data: memory that kernels write
} Dependence;

// An index whose last axis is split into the vector and the element within it.
typedef struct VectorIndex {
  Dim index;
  Dependence dependence;
  int run;         // elements in one aligned access; 1 unless they are adjacent in memory
  int cross_run;   // likewise along the cross axis
  bool is_shifted; // in a peeled row: the elements are adjacent, but not aligned
} VectorIndex;

typedef struct ExprFacts {
  VectorIndex index;
  Dependence dependence;
  int picks_from; // of a load: see vector_to_pick_from
  bool is_reduced;
  ValVector reduced;
  ValVector is_valid; // of a bind, at the current point
} ExprFacts;

typedef struct Loaded {
  const void *source; // a buffer, or a bind
  int run;
  Val index, mask, words;
} Loaded;

struct Evaluator {
  Gen *gen;
  const Body *body;
  int width;
  bool relaxed, is_ragged;
  Dim vector, element;
  bool is_peeled;
  Dim lead;                    // if so: this index at the vector's first element
  int cross_axis, cross_width; // -1 and 1 without one
  Dim cross_vector, cross_element, cross_coordinate;
  ExprFacts *facts;
  LIST(const Expr *) binds;
  LIST(Loaded) loaded;
  // The current point and its values.
  const Point *point;
  const IndexScope *scope;
  ValVector *values;
};

static Axis last_axis(const Body *body) { return body->axes[body->axis_count - 1]; }

int body_vector_width(const Body *body, int limit) {
  while (!dim_proves_multiple(last_axis(body).extent, limit)) limit /= 2;
  return limit;
}

static int full_width(const Body *body) {
  int narrowest = 8;
  for (int i = 0; i < body->stores.count; i++)
    narrowest = MIN(narrowest, dtype_size(body->stores.items[i].buffer->type));
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *expr = body->exprs.items[i];
    if (expr->kind == EXPR_LOAD && dim_uses(expr->index, last_axis(body).variable))
      narrowest = MIN(narrowest, dtype_size(expr->buffer->type));
  }
  return MIN(VECTOR_BYTES / narrowest, MAX_VECTOR_WIDTH);
}

int body_natural_width(const Body *body) { return body_vector_width(body, full_width(body)); }
int body_narrowing(const Body *body) { return full_width(body) / body_natural_width(body); }

static void depend(Dependence *into, Dependence more) {
  *into = (Dependence){into->axes | more.axes, into->on_element || more.on_element, into->on_data || more.on_data,
                       into->on_accumulator || more.on_accumulator};
}

static int aligned_run(Dim index, Dim element, int width) {
  Dim stride, rest;
  if (!dim_split_linear(index, element, &stride, &rest) || !dim_is(stride, 1)) return 1;
  while (!dim_proves_multiple(rest, width)) width /= 2;
  return width;
}

// With `clamps`, elements past the end of the last axis repeat its last one.
static VectorIndex analyse_index(const Evaluator *e, Dim index, bool clamps) {
  Dim variables[] = {last_axis(e->body).variable, e->body->axes[MAX(e->cross_axis, 0)].variable};
  Dim split[] = {dim_add(dim_times(e->vector, e->is_peeled ? 1 : e->width), e->element), e->cross_coordinate};
  if (clamps) split[0] = dim_min(split[0], dim_plus(last_axis(e->body).extent, -1));
  VectorIndex result = {
      .index = dim_substitute(index, e->cross_axis < 0 ? 1 : 2, variables, split), .run = 1, .cross_run = 1};
  for (int i = 0; i < e->binds.count; i++)
    if (dim_uses(index, e->binds.items[i]->index))
      depend(&result.dependence, e->facts[e->binds.items[i]->id].dependence);
  if (!result.dependence.on_element) result.run = aligned_run(dim_sub(result.index, e->lead), e->element, e->width);
  if (!result.dependence.on_element && e->is_peeled && result.run < e->width)
    result.is_shifted = dim_uses(result.index, e->element);
  // A strip may have any length, but a vector load takes a power of two.
  if (e->cross_axis >= 0 && !result.dependence.on_data && result.run == 1)
    result.cross_run = aligned_run(result.index, e->cross_element, e->cross_width & -e->cross_width);
  for (int axis = 0; axis < e->body->axis_count; axis++)
    if (dim_uses(index, e->body->axes[axis].variable)) result.dependence.axes |= 1U << axis;
  result.dependence.on_element |= dim_uses(result.index, e->element);
  return result;
}

static Dim at_element(const Evaluator *e, Dim index, int element) {
  return dim_substitute(index, 1, &e->element, &(Dim){.constant = element});
}

// Elements that are not adjacent may still lie at fixed places in two or three aligned vectors, as they do in swapped
// pairs, a reversal or a stride of 2. Returns the length of those vectors, or 0.
static int vector_to_pick_from(const Evaluator *e, const Expr *load) {
  const VectorIndex *at = &e->facts[load->id].index;
  int length = MIN(e->width, VECTOR_BYTES / dtype_size(load->buffer->type));
  if (length < 4 || at->run > 1 || e->cross_axis >= 0 || at->dependence.on_data || !at->dependence.on_element) return 0;
  if (e->is_peeled || load->buffer->alias || !dim_proves_multiple(load->buffer->count, length)) return 0;
  Dim first = at_element(e, at->index, 0);
  for (int element = 1; element < e->width; element++) {
    Dim distance = dim_sub(at_element(e, at->index, element), first);
    if (!dim_is_const(distance) || MAX(distance.constant, -distance.constant) >= 2 * e->width) return 0;
  }
  return dim_proves_multiple(dim_plus(first, -first.constant), length) ? length : 0;
}

// Whether a vector that has one element inside the buffer has them all there.
static bool reads_whole_vectors(const Evaluator *e, const Expr *expr) {
  return expr->kind == EXPR_LOAD && !expr->mask && e->facts[expr->id].index.run == e->width &&
         dim_proves_multiple(expr->buffer->count, e->width);
}

static void analyse(Evaluator *e, const Expr *expr) {
  ExprFacts *facts = &e->facts[expr->id];
  if (expr->kind != EXPR_BIND) facts->index = analyse_index(e, expr->index, false);
  if (expr->kind != EXPR_BIND && e->is_ragged && !reads_whole_vectors(e, expr))
    facts->index = analyse_index(e, expr->index, true);
  facts->dependence = facts->index.dependence;
  // An aligned vector lies wholly inside or outside an aligned range.
  if (expr->kind == EXPR_IN_RANGE && facts->index.run == e->width && dim_proves_multiple(expr->limit, e->width))
    facts->dependence.on_element = false;
  for (int i = 0; i < COUNT_OF(expr->operands) && expr->operands[i]; i++)
    depend(&facts->dependence, e->facts[expr->operands[i]->id].dependence);
  if (expr->mask) {
    depend(&facts->dependence, e->facts[expr->mask->id].dependence);
    if (e->facts[expr->mask->id].dependence.on_element) facts->index.run = 1, facts->index.is_shifted = false;
    if (e->cross_axis >= 0 && e->facts[expr->mask->id].dependence.axes >> e->cross_axis & 1U)
      facts->index.cross_run = 1;
  }
  if (expr->kind == EXPR_LOAD) facts->picks_from = vector_to_pick_from(e, expr);
  if (expr->kind == EXPR_ACCUMULATOR)
    facts->dependence = (Dependence){~0U, expr->index.constant < GIVEN_INVERSE_DEVIATION, true, true};
  if (expr->kind == EXPR_LOAD && expr->buffer->kind != BUFFER_WEIGHT) facts->dependence.on_data = true;
  if (expr->kind == EXPR_REDUCE) {
    bool vector_is_reduced = e->body->row_axes >> (e->body->axis_count - 1) & 1U;
    facts->dependence = (Dependence){~e->body->row_axes, !vector_is_reduced, true, true};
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

// Whether the body truncates or rounds floats to whole numbers, where a tiny error would change the result by one.
static bool makes_whole_numbers(const Body *body, bool may_requantize) {
  for (int i = 0; i < body->exprs.count; i++) {
    const Expr *expr = body->exprs.items[i];
    if (may_requantize && (expr->op == MAP_ROUND || requantization_match(expr, &(Requantization){0}))) continue;
    bool truncates = expr->op == MAP_CAST && !dtype_is_float(expr->type) && !dtype_is_float8(expr->type) &&
                     dtype_is_float(expr->operands[0]->type);
    bool wraps = expr->op == MAP_REM && dtype_is_float(expr->type);
    if (truncates || wraps || expr->op == MAP_FLOOR || expr->op == MAP_CEIL || expr->op == MAP_ROUND) return true;
  }
  return false;
}

// Whether it quantises to float8 in a model that has no halves of its own, where a tiny error would change a code.
static bool rounds_float32_to_float8(const Body *body) {
  bool has_float8 = false, has_halves = false;
  for (int i = 0; i < body->exprs.count; i++) {
    has_float8 |= dtype_is_float8(body->exprs.items[i]->type);
    has_halves |= dtype_is_half(body->exprs.items[i]->type);
  }
  return has_float8 && !has_halves;
}

// Fast approximate maths is allowed if the result is rounded to a half and either the user or a GEMM has already chosen
// halves. It is also allowed if an integer GEMM is requantised to 8 bits, except for the fast tanh, which would change
// quantised values.
static bool may_relax(const Gen *gen, const Body *body) {
  bool is_gemm = gen->step->kind == STEP_MATMUL || gen->step->kind == STEP_CONV;
  if (is_gemm && gen->step->gemm.b.buffer->type == DT_I8)
    return body->stores.count == 1 && dtype_is_byte(body->stores.items[0].buffer->type) &&
           !makes_whole_numbers(body, true) &&
           (gen->plan->precision >= PRECISION_FP16 || !(body_has(body, MAP_TANH) || body_has(body, MAP_ERF)));
  if (gen->step->kind == STEP_ATTENTION && !body->stores.count) // a bias, whose P is rounded to a half
    return dtype_is_half(gen->step->attention.v.buffer->type) && !makes_whole_numbers(body, false);
  bool has_halves = gen->target->mma_k || gen->target->is_portable;
  bool has_chosen_halves = gen->plan->precision >= PRECISION_FP16 || is_gemm || gen->step->is_between_gemms;
  if (gen->plan->precision < PRECISION_FP16 && rounds_float32_to_float8(body)) return false;
  if (!has_halves || !has_chosen_halves || !body_stores_halves(body)) return false;
  return body->stores.count > 0 && !makes_whole_numbers(body, false);
}

Evaluator *evaluator_create(Gen *gen, const Body *body, int width) {
  return evaluator_create_crossed(gen, body, width, -1, 1);
}

Evaluator *evaluator_create_crossed(Gen *gen, const Body *body, int width, int cross_axis, int cross_width) {
  return evaluator_create_strided(gen, body, width, cross_axis, cross_width, 0);
}

static Evaluator *create(Gen *gen, const Body *body, int width, bool is_ragged, int cross_axis, int cross_width,
                         int step, const Dim *lead) {
  Evaluator *e = NEW(gen->arena, Evaluator, 1);
  *e = (Evaluator){.gen = gen,
                   .body = body,
                   .width = width,
                   .relaxed = may_relax(gen, body),
                   .is_ragged = is_ragged,
                   .cross_axis = cross_axis,
                   .cross_width = cross_width};
  if (cross_axis >= 0) {
    Dim starts = dim_plus(body->axes[cross_axis].extent, (int64_t)step * (1 - cross_width));
    e->cross_vector = dim_index(gen->plan->dims, step ? starts : evaluator_extent(e, cross_axis));
    e->cross_element = dim_index(gen->plan->dims, dim_const(cross_width));
    e->cross_coordinate =
        dim_add(dim_times(e->cross_vector, step ? 1 : cross_width), dim_times(e->cross_element, MAX(step, 1)));
  }
  e->is_peeled = lead;
  e->vector = dim_index(gen->plan->dims, lead ? last_axis(body).extent : evaluator_extent(e, body->axis_count - 1));
  if (lead) e->lead = dim_substitute(*lead, 1, &body->axes[body->axis_count - 1].variable, &e->vector);
  e->element = dim_index(gen->plan->dims, dim_const(width));
  e->facts = NEW(gen->arena, ExprFacts, body->exprs.count);
  e->values = NEW(gen->arena, ValVector, body->exprs.count);
  for (int i = 0; i < body->exprs.count; i++) analyse(e, body->exprs.items[i]);
  return e;
}

Evaluator *evaluator_create_strided(Gen *gen, const Body *body, int width, int cross_axis, int cross_width, int step) {
  return create(gen, body, width, false, cross_axis, cross_width, step, NULL);
}

Evaluator *evaluator_create_peeled(Gen *gen, const Body *body, int width, Dim lead) {
  return create(gen, body, width, false, -1, 1, 0, &lead);
}

Evaluator *evaluator_create_ragged(Gen *gen, const Body *body, int width) {
  return create(gen, body, width, body_vector_width(body, width) < width, -1, 1, 0, NULL);
}

Dim evaluator_extent(const Evaluator *e, int axis) {
  Dim extent = e->body->axes[axis].extent;
  if (e->is_ragged && axis == e->body->axis_count - 1) extent = dim_round_up(extent, e->width);
  return dim_div(extent, dim_const(axis == e->body->axis_count - 1 ? e->width
                                   : axis == e->cross_axis         ? e->cross_width
                                                                   : 1));
}

static void move_to(Evaluator *e, const Point *point) {
  e->point = point;
  e->scope = NULL;
  for (int axis = 0; axis < e->body->axis_count; axis++) {
    Dim variable = axis == e->body->axis_count - 1 ? e->vector : e->body->axes[axis].variable;
    e->scope = scope_with(e->gen, e->scope, axis == e->cross_axis ? e->cross_vector : variable, point->at[axis]);
  }
  if (e->cross_axis >= 0)
    e->scope = scope_with(e->gen, e->scope, e->cross_element, k_int(e->gen->k, point->cross_element));
  for (int i = 0; i < e->body->exprs.count; i++) e->values[i] = (ValVector){{0}};
}

static Val value_of(Evaluator *e, const Expr *expr, int element);

static const IndexScope *scope_for(Evaluator *e, Dim index, int element) {
  const IndexScope *scope = scope_with(e->gen, e->scope, e->element, k_int(e->gen->k, element));
  for (int i = 0; i < e->binds.count; i++)
    if (dim_uses(index, e->binds.items[i]->index))
      scope = scope_with(e->gen, scope, e->binds.items[i]->index, value_of(e, e->binds.items[i], element));
  return scope;
}

// The cross element is folded into the constant, so that neighbouring windows get the same Val for an index they share.
static Dim at_cross_element(const Evaluator *e, Dim index) {
  Dim cross_element = dim_const(e->point->cross_element);
  return e->cross_axis >= 0 ? dim_substitute(index, 1, &e->cross_element, &cross_element) : index;
}

static Val index_at(Evaluator *e, Dim index, int element) {
  index = at_cross_element(e, index);
  return gen_dim(e->gen, scope_for(e, index, element), index);
}

// Within a strip most taps are provably in range. Only without their masks are they equal to the loads of neighbours.
static Val in_range(Evaluator *e, const Expr *expr, int element) {
  Dim index = at_cross_element(e, e->facts[expr->id].index.index);
  if (e->cross_axis >= 0 && dim_low(index) >= 0 && dim_proves_le(dim_plus(index, 1), expr->limit))
    return k_integer(e->gen->k, KIR_BOOL, true);
  return k_binary(e->gen->k, KIR_ULT, index_at(e, index, element), gen_size(e->gen, expr->limit));
}

static Val inside_mask(const Evaluator *e, unsigned axes) {
  Val mask = 0;
  for (int axis = 0; axis < e->body->axis_count; axis++)
    if (axes >> axis & 1U) mask = k_both(e->gen->k, mask, e->point->inside[axis]);
  return mask;
}

static Val access_mask(Evaluator *e, const Expr *expr, int element) {
  Val own = expr->mask ? value_of(e, expr->mask, element) : 0;
  int64_t holds = 0;
  if (own && k_is_const(e->gen->k, own, &holds) && holds) own = 0;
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

static Val cached_load(Evaluator *e, const Buffer *buffer, Val index, int run, Val mask) {
  const Loaded *known = find_loaded(e, (Loaded){buffer, run, index, mask, 0});
  if (known) return known->words;
  Val words = elements_load(e->gen->k, buffer->type, gen_element(e->gen, buffer, index), run, mask);
  LIST_PUSH(e->gen->arena, &e->loaded, (Loaded){buffer, run, index, mask, words});
  return words;
}

// Takes the element from the two aligned vectors that its own vector straddles.
static Val load_shifted(Evaluator *e, const Expr *expr, int element) {
  KirBuilder *k = e->gen->k;
  DType type = expr->buffer->type;
  int run = MIN(e->width, VECTOR_BYTES / dtype_size(type));
  Val first = index_at(e, e->facts[expr->id].index.index, 0), mask = access_mask(e, expr, 0);
  Val aligned = k_plus(k, k_with(k, KIR_AND, first, -run), element - element % run);
  Val low = cached_load(e, expr->buffer, aligned, run, mask);
  Val high = cached_load(e, expr->buffer, k_plus(k, aligned, run), run, mask);
  return element_unpack_shifted(k, type, low, high, run, k_with(k, KIR_AND, first, run - 1), element % run);
}

static Val load(Evaluator *e, const Expr *expr, int element) {
  const VectorIndex *at = &e->facts[expr->id].index;
  if (at->is_shifted) return load_shifted(e, expr, element);
  DType type = expr->buffer->type;
  int run = MIN(at->run, VECTOR_BYTES / dtype_size(type)), first = element / run * run;
  Val mask = access_mask(e, expr, first);
  int position = element - first;
  if (at->cross_run > 1) {
    run = MIN(at->cross_run, VECTOR_BYTES / dtype_size(type));
    position = e->point->cross_element % run;
  }
  Dim start = dim_plus(at->index, at->cross_run > 1 ? -position : 0);
  // Elements can share a vector only if they share its mask.
  bool has_own_mask = expr->mask && e->facts[expr->mask->id].dependence.on_element;
  int64_t holds = true;
  if (has_own_mask && k_is_const(e->gen->k, value_of(e, expr->mask, element), &holds)) has_own_mask = false;
  if (!holds) return element_literal(e->gen->k, type, (Scalar){0});
  if (e->facts[expr->id].picks_from && !has_own_mask) {
    run = e->facts[expr->id].picks_from;
    start = at_element(e, at->index, element);
    position = (int)(start.constant & (run - 1));
    start = dim_plus(start, -position);
  }
  Val words = cached_load(e, expr->buffer, index_at(e, start, first), run, mask);
  return element_unpack(e->gen->k, type, words, position);
}

// Checks an index that was read from data (a gather's, say) and wraps a negative one. A bad one is replaced by 0 and
// reported in the status word.
static Val bind(Evaluator *e, const Expr *expr, int element) {
  Gen *gen = e->gen;
  KirBuilder *k = gen->k;
  DType type = expr->operands[0]->type;
  Val given = value_of(e, expr->operands[0], element), limit = gen_size(gen, expr->limit);
  if (expr->is_in_range) return k_type(k, given) == KIR_I64 ? k_convert(k, KIR_CONVERT, KIR_I32, given) : given;
  Val mask = access_mask(e, expr, element);
  if (k_type(k, given) == KIR_I64) limit = k_convert(k, KIR_CONVERT, KIR_I64, limit);
  if (dtype_is_signed(type)) given = k_select(k, k_with(k, KIR_LT, given, 0), k_add(k, given, limit), given);
  Val is_valid = k_binary(k, KIR_ULT, given, limit);
  if (k_type(k, given) == KIR_I64) given = k_convert(k, KIR_CONVERT, KIR_I32, given);
  Val index = k_select(k, is_valid, given, k_int(k, 0));
  e->facts[expr->id].is_valid.at[element] = is_valid;
  if (find_loaded(e, (Loaded){expr, 0, index, mask, 0})) return index;
  LIST_PUSH(gen->arena, &e->loaded, (Loaded){expr, 0, index, mask, 0});
  Val number = gen_launch_number(gen);
  k_store(k, gen_launch_word(gen, LAUNCH_STATUS, k_int(k, 0)), 4, &number,
          k_both(k, mask, k_unary(k, KIR_NOT, is_valid)));
  return index;
}

static bool is_map(const Expr *expr, MapOp op) { return expr->kind == EXPR_MAP && expr->op == op; }

// A value that is about to be rounded. Its division is never the approximate one, which would round a tie the wrong
// way.
static Val before_rounding(Evaluator *e, const Expr *source, int element) {
  if (!e->relaxed || !is_map(source, MAP_DIV) || source->type != DT_F32) return value_of(e, source, element);
  const Expr *scale = source->operands[1];
  Val x = value_of(e, source->operands[0], element);
  return scale->kind == EXPR_LITERAL ? quotient_by_scale(e->gen->k, x, scale->literal.real)
                                     : k_binary(e->gen->k, KIR_DIV, x, value_of(e, scale, element));
}

// The quantised value before it is clamped. With a zero point of 0 it may be left unrounded.
static Val unclamped_quantized(Evaluator *e, const Requantization *rule, int element, bool must_round) {
  KirBuilder *k = e->gen->k;
  Val quantized = before_rounding(e, rule->source, element);
  return rule->zero || must_round ? requantize_unclamped(k, rule, quantized) : quantized;
}

// Whether the expression is a literal of at most 1 times something else, which is then set.
static const Expr *small_factor(const Expr *product, const Expr **other) {
  for (int side = 0; side < 2 && is_map(product, MAP_MUL); side++) {
    const Expr *factor = product->operands[side];
    if (factor->kind != EXPR_LITERAL || !(factor->literal.real > 0x1p-8 && factor->literal.real <= 1)) continue;
    *other = product->operands[1 - side];
    return factor;
  }
  return NULL;
}

// The same for a product or a quotient. It returns the factor's value, or 1.
static double small_scale(const Expr *expr, const Expr **other) {
  const Expr *factor = small_factor(expr, other), *divisor = expr->operands[1];
  if (factor) return factor->literal.real;
  if (!is_map(expr, MAP_DIV) || divisor->kind != EXPR_LITERAL) return 1;
  if (!(divisor->literal.real >= 1 && divisor->literal.real < 0x1p8)) return 1;
  *other = expr->operands[0];
  return 1 / divisor->literal.real;
}

// The tanh or erf to which the expression adds 1, or NULL.
static const Expr *raised_sigmoid(const Expr *sum) {
  for (int side = 0; side < 2 && is_map(sum, MAP_ADD); side++) {
    const Expr *curve = sum->operands[side], *one = sum->operands[1 - side];
    if ((is_map(curve, MAP_TANH) || is_map(curve, MAP_ERF)) && one->kind == EXPR_LITERAL && one->literal.real == 1)
      return curve;
  }
  return NULL;
}

// GELU's c * x * (1 + t) in any order, as x * (c * t + c). An epilogue's operations hardly overlap with wgmma.
static Val relaxed_gelu(Evaluator *e, const Expr *expr, int element) {
  const Expr *product = expr, *outer = small_factor(expr, &product);
  for (int side = 0; side < 2 && is_map(product, MAP_MUL); side++) {
    const Expr *x = product->operands[side], *curve = raised_sigmoid(product->operands[1 - side]);
    const Expr *factor = outer ? outer : small_factor(x, &x);
    if (!curve || !factor) continue;
    Val c = value_of(e, factor, element), t = value_of(e, curve, element);
    return k_mul(e->gen->k, value_of(e, x, element), k_fma(e->gen->k, t, c, c));
  }
  return 0;
}

// Fused forms of several operations under fast maths: requantisation, GELU, rsqrt and FMA. Returns no value if none
// applies.
static Val relaxed_pair(Evaluator *e, const Expr *expr, int element) {
  KirBuilder *k = e->gen->k;
  Requantization rule;
  if (expr->op == MAP_CAST && requantization_match(expr->operands[0], &rule)) {
    Val quantized = k_binary(k, KIR_MAX, unclamped_quantized(e, &rule, element, true), k_real(k, KIR_F32, rule.low));
    return k_binary(k, KIR_MIN, quantized, k_real(k, KIR_F32, rule.high));
  }
  if (expr->op == MAP_MUL) return relaxed_gelu(e, expr, element);
  if (expr->op == MAP_ERF && e->relaxed) {
    const Expr *x = expr->operands[0];
    double scale = small_scale(x, &x);
    return element_relaxed_erf(k, value_of(e, x, element), scale);
  }
  if (expr->op == MAP_ROUND) return k_unary(k, KIR_ROUND, before_rounding(e, expr->operands[0], element));
  if (expr->op == MAP_DIV && is_map(expr->operands[1], MAP_SQRT)) {
    Val dividend = value_of(e, expr->operands[0], element);
    return k_mul(k, dividend, k_unary(k, KIR_FAST_RSQRT, value_of(e, expr->operands[1]->operands[0], element)));
  }
  for (int side = 0; side < 2 && expr->op == MAP_ADD; side++) {
    const Expr *product = expr->operands[side];
    if (!is_map(product, MAP_MUL)) continue;
    Val addend = value_of(e, expr->operands[1 - side], element);
    Val a = value_of(e, product->operands[0], element);
    return k_fma(k, a, value_of(e, product->operands[1], element), addend);
  }
  return 0;
}

static Val map(Evaluator *e, const Expr *expr, int element) {
  Val fused =
      (e->relaxed || expr->sums_window) && register_type(expr->type) == KIR_F32 ? relaxed_pair(e, expr, element) : 0;
  if (fused) return fused;
  const Expr *curve = e->relaxed || expr->type != DT_F32 ? NULL : raised_sigmoid(expr);
  if (curve && curve->op == MAP_ERF) {
    const Expr *x = curve->operands[0];
    double scale = small_scale(x, &x);
    return k_one_plus_erf(e->gen->k, value_of(e, x, element), scale);
  }
  Val operands[3] = {0};
  int arity = map_op_arity(expr->op);
  for (int i = 0; i < arity; i++) operands[i] = value_of(e, expr->operands[i], element);
  return element_apply(e->gen->k, expr->op, expr->type, expr->operands[arity - 1]->type, operands, e->relaxed);
}

static Val compute(Evaluator *e, const Expr *expr, int element) {
  const ExprFacts *facts = &e->facts[expr->id];
  switch (expr->kind) {
  case EXPR_LITERAL: return element_literal(e->gen->k, expr->type, expr->literal);
  case EXPR_INDEX: return gen_wide_dim(e->gen, scope_for(e, facts->index.index, element), facts->index.index);
  case EXPR_IN_RANGE: return in_range(e, expr, element);
  case EXPR_LOAD: return expr == e->point->given ? e->point->result.at[element] : load(e, expr, element);
  case EXPR_MAP: return map(e, expr, element);
  case EXPR_REDUCE: CHECK(facts->is_reduced); return facts->reduced.at[element];
  case EXPR_ACCUMULATOR:
    if (expr->index.constant >= GIVEN_INVERSE_DEVIATION)
      return e->point->moments[expr->index.constant - GIVEN_INVERSE_DEVIATION];
    return (expr->index.constant ? e->point->partners[expr->index.constant - 1] : e->point->result).at[element];
  default: return bind(e, expr, element);
  }
}

static Val value_of(Evaluator *e, const Expr *expr, int element) {
  if (!e->facts[expr->id].dependence.on_element) element = 0;
  Val *value = &e->values[expr->id].at[element];
  if (!*value) *value = compute(e, expr, element);
  return *value;
}

ValVector evaluator_value(Evaluator *e, const Point *point, const Expr *expr) {
  move_to(e, point);
  ValVector vector = {{0}};
  for (int element = 0; element < e->width; element++) vector.at[element] = value_of(e, expr, element);
  return vector;
}

void evaluator_set_reduced(Evaluator *e, const Expr *reduce, ValVector value) {
  e->facts[reduce->id].is_reduced = true;
  e->facts[reduce->id].reduced = value;
}

void evaluator_preload(Evaluator *e, const Point *point, Preload which) {
  move_to(e, point);
  for (int i = 0; i < e->body->exprs.count; i++) {
    Dependence dependence = e->facts[i].dependence;
    if (e->body->exprs.items[i]->kind != EXPR_LOAD || dependence.on_accumulator) continue;
    if (which == PRELOAD_WEIGHTS && dependence.on_data) continue;
    for (int element = 0; element < e->width; element++) value_of(e, e->body->exprs.items[i], element);
  }
}

void evaluator_prefetch(Evaluator *e, const Point *point) {
  double points = 1;
  for (int axis = 0; axis < e->body->axis_count; axis++) points *= (double)dim_hint(e->body->axes[axis].extent);
  move_to(e, point);
  for (int i = 0; i < e->body->exprs.count; i++) {
    const Expr *load = e->body->exprs.items[i];
    const VectorIndex *at = &e->facts[i].index;
    if (load->kind != EXPR_LOAD || load->mask || at->dependence.on_data || at->run < e->width) continue;
    if ((double)dim_hint(load->buffer->count) < points) continue;
    k_prefetch(e->gen->k, gen_element(e->gen, load->buffer, index_at(e, at->index, 0)), access_mask(e, load, 0));
  }
}

Val evaluator_store_index(Evaluator *e, const Point *point, const Store *store) {
  move_to(e, point);
  return index_at(e, analyse_index(e, store->index, false).index, 0);
}

// A scatter drops an update whose index is out of range, as its target may be the caller's cache.
static Val has_valid_binds(const Evaluator *e, Dim index, int element) {
  Val mask = 0;
  for (int i = 0; i < e->binds.count; i++) {
    const ExprFacts *facts = &e->facts[e->binds.items[i]->id];
    if (dim_uses(index, e->binds.items[i]->index))
      mask = k_both(e->gen->k, mask, facts->is_valid.at[facts->dependence.on_element ? element : 0]);
  }
  return mask;
}

void evaluator_store(Evaluator *e, const Point *point, const Store *store, Val mask) {
  Requantization rule;
  bool saturates = e->gen->target->mma_k && requantization_match(store->value, &rule);
  const Expr *value = store->value;
  bool packs_float8 = target_has_float8(e->gen->target) && is_map(value, MAP_CAST) && dtype_is_float8(value->type);
  if (packs_float8) value = value->operands[0];
  ValVector values = {{0}};
  move_to(e, point);
  for (int element = 0; element < e->width; element++)
    values.at[element] = saturates ? unclamped_quantized(e, &rule, element, false) : value_of(e, value, element);
  VectorIndex at = analyse_index(e, store->index, false);
  DType type = store->buffer->type;
  int run = MIN(at.run, VECTOR_BYTES / dtype_size(type));
  if (store->mask && e->facts[store->mask->id].dependence.on_element) run = 1;
  mask = k_both(e->gen->k, inside_mask(e, store->once_per_row ? ~e->body->row_axes : ~0U), mask);
  int step = MAX(run, store->block_columns);
  // Of the elements that share an index, only the last is stored, as a scatter requires.
  for (int element = at.dependence.on_element ? 0 : e->width - 1; element < e->width; element += step) {
    Val index = index_at(e, at.index, element);
    KirAddress address = gen_element_to_write(e->gen, store->buffer, index);
    Val is_stored = k_both(e->gen->k, mask, has_valid_binds(e, at.index, element));
    if (store->mask) is_stored = k_both(e->gen->k, is_stored, value_of(e, store->mask, element));
    (saturates || packs_float8 ? store_saturated : elements_store)(e->gen->k, type, address, run, &values.at[element],
                                                                   is_stored);
  }
}

int evaluator_mark(const Evaluator *e) { return e->loaded.count; }
void evaluator_forget(Evaluator *e, int mark) { e->loaded.count = mark; }
