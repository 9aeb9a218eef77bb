// Removes the step of a layer norm or RMS norm that lies between GEMMs. With y = (x - mean) * inverse * gain + shift,
//
//     y W = inverse * ((x * gain) W - mean * (gain W)) + shift W
//
// The GEMM that makes x also stores x * gain in place of y, and the moments of each block of a row. A matmul that
// multiplied y merges those moments for its rows, and its epilogue does the rest. The weights stay as they are. Any
// other reader of y, such as a residual sum, computes it again from x.
#include "graph/build.h"
#include "plan/planner.h"

// On a larger tensor the epilogues gain more work than the norm's own step takes. That step also gives the next GEMM
// time to fetch its first weights, which matters more with long rows.
enum { LONGEST_ROW = 4096, MOST_ELEMENTS = 1 << 20, MOST_ELEMENTS_TIMES_LENGTH = 1 << 28 };

typedef struct Norm {
  Planner *planner;
  const Expr *x, *gain, *shift; // loads; the last two may be NULL
  Dim column, rows, length;
  bool is_centred;
  double epsilon;
  Buffer *result;
} Norm;

// ---- Recognising the norm ----

static const Expr *uncast(const Expr *expr) {
  while (expr->kind == EXPR_MAP && expr->op == MAP_CAST && (expr->type == DT_F32 || dtype_is_half(expr->type)))
    expr = expr->operands[0];
  return expr;
}

// The operand of a map, or NULL if the expression is NULL or another one.
static const Expr *operand_of(const Expr *expr, MapOp op, int which) {
  return expr && expr->kind == EXPR_MAP && expr->op == op ? uncast(expr->operands[which]) : NULL;
}

static bool is_literal(const Expr *expr, double value) {
  return expr && expr->kind == EXPR_LITERAL && dtype_is_float(expr->type) && expr->literal.real == value;
}

// What the expression is the mean of, or NULL.
static const Expr *averaged(const Norm *norm, const Expr *expr) {
  const Expr *sum = operand_of(expr, MAP_DIV, 0);
  if (!sum || sum->kind != EXPR_REDUCE || sum->op != MAP_ADD) return NULL;
  return is_literal(operand_of(expr, MAP_DIV, 1), (double)norm->length.constant) ? uncast(sum->operands[0]) : NULL;
}

static bool match_deviation(Norm *norm, const Expr *deviation, const Expr *root) {
  const Expr *sum = operand_of(root, MAP_SQRT, 0), *epsilon = operand_of(sum, MAP_ADD, 1);
  const Expr *square = averaged(norm, operand_of(sum, MAP_ADD, 0));
  if (!square || epsilon->kind != EXPR_LITERAL || !(epsilon->literal.real > 0)) return false;
  if (operand_of(square, MAP_MUL, 0) != deviation || operand_of(square, MAP_MUL, 1) != deviation) return false;
  norm->epsilon = epsilon->literal.real;
  norm->is_centred = operand_of(deviation, MAP_SUB, 0);
  norm->x = norm->is_centred ? operand_of(deviation, MAP_SUB, 0) : deviation;
  return norm->x->kind == EXPR_LOAD &&
         (!norm->is_centred || averaged(norm, operand_of(deviation, MAP_SUB, 1)) == norm->x);
}

static bool is_vector(const Expr *load, Dim column, Dim length) {
  return load->kind == EXPR_LOAD && !load->mask && load->buffer->kind == BUFFER_WEIGHT &&
         dtype_widened(load->buffer->type) == DT_F32 && dim_same(load->index, column) &&
         dim_same(load->buffer->count, length);
}

// If the value combines something with a constant for each column, moves on to that something.
static const Expr *take_vector(const Norm *norm, const Expr **value, MapOp op) {
  for (int side = 0; side < 2; side++) {
    const Expr *load = operand_of(*value, op, side);
    if (!load || load != (*value)->operands[side] || !is_vector(load, norm->column, norm->length)) continue;
    *value = operand_of(*value, op, 1 - side);
    return load;
  }
  return NULL;
}

static bool match_norm(Norm *norm, const Step *step) {
  const Body *body = &step->body;
  if (!step_is_plain_map(step) || step->region || body->axis_count != 2 || body->row_axes != 2) return false;
  if (body->stores.count != 1 || !body_is_unconditional(body)) return false;
  const Store *store = &body->stores.items[0];
  norm->rows = body->axes[0].extent, norm->length = body->axes[1].extent, norm->column = body->axes[1].variable;
  norm->result = store->buffer;
  if (!dim_is_const(norm->length) || norm->length.constant % NORM_BLOCK || norm->length.constant > LONGEST_ROW)
    return false;
  int64_t elements = dim_hint(norm->rows) * norm->length.constant;
  // The epilogues of other loops than wgmma's hide less.
  const Target *target = &norm->planner->plan->target;
  if (elements > MOST_ELEMENTS / (target->is_portable ? 4 : 1)) return false;
  if (elements * norm->length.constant > MOST_ELEMENTS_TIMES_LENGTH / (target_is_multistage(target) ? 4 : 1))
    return false;
  const Expr *value = uncast(store->value);
  norm->shift = take_vector(norm, &value, MAP_ADD);
  norm->gain = take_vector(norm, &value, MAP_MUL);
  const Expr *inverse = operand_of(value, MAP_MUL, 1);
  if (!(is_literal(operand_of(inverse, MAP_DIV, 0), 1)
            ? match_deviation(norm, operand_of(value, MAP_MUL, 0), operand_of(inverse, MAP_DIV, 1))
            : match_deviation(norm, operand_of(value, MAP_DIV, 0), operand_of(value, MAP_DIV, 1))))
    return false;
  Dim index = dim_add(dim_mul(body->axes[0].variable, norm->length), norm->column);
  Dim count = dim_mul(norm->rows, norm->length);
  const Buffer *x = norm->x->buffer, *y = norm->result;
  return dim_same(norm->x->index, index) && dim_same(store->index, index) && dim_same(x->count, count) &&
         dim_same(y->count, count) && y->kind == BUFFER_TEMPORARY && !x->alias && x->type == y->type;
}

// ---- Who makes x and who reads y ----

// The step's store of all of x, by rows.
static const Store *store_of_x(const Norm *norm, const Step *step) {
  const Axis *axes = step->body.axes;
  if (!step_can_reduce_blocks(norm->planner->plan, step) || step->gemm.block.rows || step->region) return NULL;
  if (!dim_is(axes[0].extent, 1) || !dim_same(axes[1].extent, norm->rows) || !dim_same(axes[2].extent, norm->length))
    return NULL;
  for (const Store *store = step->body.stores.items; store < step->body.stores.items + step->body.stores.count;
       store++) {
    Dim row_start = dim_sub(store->index, axes[2].variable);
    if (store->buffer == norm->x->buffer && !store->mask && dim_is(step->gemm.b.row_stride, 1) &&
        !dim_uses(row_start, axes[2].variable) && dim_proves_multiple(row_start, norm->length.constant))
      return store;
  }
  return NULL;
}

static bool multiplies_result(const Norm *norm, const Step *step) {
  const Matrix *a = &step->gemm.a, *b = &step->gemm.b;
  if (step->kind != STEP_MATMUL || a->buffer != norm->result || step->region || step->prologue) return false;
  const Axis *axes = step->body.axes;
  Dim columns = dim_times(axes[2].extent, gemm_columns_per_point(step));
  return dim_is(axes[0].extent, 1) && dim_same(axes[1].extent, norm->rows) && dim_same(step->gemm.k, norm->length) &&
         dim_is(a->offset, 0) && dim_same(a->row_stride, norm->length) && dim_is(a->column_stride, 1) &&
         b->buffer->kind == BUFFER_WEIGHT && dtype_is_half(b->buffer->type) && !b->index.indices &&
         dim_is(b->row_stride, 1) && dim_same(b->buffer->count, dim_mul(columns, norm->length)) &&
         dim_proves_multiple(columns, VECTOR_BYTES / 2);
}

static bool loads_result(const Norm *norm, const Expr *expr) {
  return expr->kind == EXPR_LOAD && expr->buffer == norm->result && !expr->mask;
}

// ---- Rewriting the bodies ----

typedef struct Rewrite {
  const Norm *norm;
  Body *body;
} Rewrite;

static Expr *add(const Rewrite *r, Expr expr) {
  Arena *arena = r->norm->planner->plan->arena;
  expr.id = r->body->exprs.count;
  LIST_PUSH(arena, &r->body->exprs, arena_copy(arena, &expr, sizeof expr));
  return r->body->exprs.items[expr.id];
}

static Expr *apply(const Rewrite *r, MapOp op, Expr *a, Expr *b) {
  return add(r, (Expr){.kind = EXPR_MAP, .type = DT_F32, .op = op, .operands = {a, b}});
}

static Expr *load(const Rewrite *r, Buffer *buffer, Dim index) {
  return add(r, (Expr){.kind = EXPR_LOAD, .type = DT_F32, .buffer = buffer, .index = index});
}

static Expr *load_constant(const Rewrite *r, Node *recipe, Dim index) {
  return load(r, weight_buffer(r->norm->planner, recipe), index);
}

static Expr *given(const Rewrite *r, int which) {
  return add(r, (Expr){.kind = EXPR_ACCUMULATOR, .type = DT_F32, .index = dim_const(which)});
}

static Node *vector_of(const Norm *norm, const Expr *vector) {
  if (!vector) return g_literal(norm->planner->graph, DT_F32, SHAPE(norm->length), (Scalar){.real = 1});
  return g_cast(g_reshape(vector->buffer->recipe, SHAPE(norm->length)), DT_F32);
}

// The gain is divided by this, so that x * gain cannot overflow.
static Node *largest_gain(const Norm *norm) {
  return g_with_number(MAP_MAX, g_reduce(MAP_MAX, g_unary(MAP_ABS, vector_of(norm, norm->gain)), 1), 0x1p-40);
}

static Expr *sum_of_block(const Rewrite *r, Expr *terms) {
  return add(r, (Expr){.kind = EXPR_REDUCE, .type = DT_F32, .op = MAP_ADD, .operands = {terms}});
}

static void store_moments(const Norm *norm, Step *step, Store x, Buffer *blocks) {
  Arena *arena = norm->planner->plan->arena;
  Rewrite r = {norm, &step->body};
  Dim column = step->body.axes[2].variable, row = dim_div(dim_sub(x.index, column), norm->length);
  Expr *value = add(&r, (Expr){.kind = EXPR_MAP, .type = x.buffer->type, .op = MAP_CAST, .operands = {x.value}});
  Store scaled = {.buffer = norm->result, .index = x.index, .value = value};
  if (norm->gain)
    scaled.value =
        apply(&r, MAP_MUL, value, load_constant(&r, g_div(vector_of(norm, norm->gain), largest_gain(norm)), column));
  LIST_PUSH(arena, &step->body.stores, scaled);
  Dim block = dim_add(dim_mul(dim_div(column, dim_const(NORM_BLOCK)), norm->rows), row);
  Store moment = {.buffer = blocks, .index = block, .block_columns = NORM_BLOCK};
  if (norm->is_centred) {
    Expr *share = add(&r, (Expr){.kind = EXPR_LITERAL, .type = DT_F32, .literal.real = 1.0 / NORM_BLOCK});
    Store mean = moment;
    mean.index = dim_add(block, dim_div(blocks->count, dim_const(2)));
    mean.value = apply(&r, MAP_MUL, sum_of_block(&r, value), share);
    LIST_PUSH(arena, &step->body.stores, mean);
    value = apply(&r, MAP_SUB, value, mean.value);
  }
  moment.value = sum_of_block(&r, apply(&r, MAP_MUL, value, value));
  LIST_PUSH(arena, &step->body.stores, moment);
  step->gemm.block = (ReducedBlock){1, NORM_BLOCK};
}

static Node *times_weights(const Norm *norm, const Step *step, const Expr *vector) {
  const Buffer *b = step->gemm.b.buffer;
  Node *columns = g_cast(g_reshape(b->recipe, SHAPE(dim_div(b->count, norm->length), norm->length)), DT_F32);
  return g_reduce(MAP_ADD, g_mul(columns, vector_of(norm, vector)), 2);
}

// The result of a plain GEMM to which the expression adds a bias, which is then set; or NULL.
static const Expr *biased_result(const Step *step, const Expr *sum, const Expr **bias) {
  Axis columns = step->body.axes[2];
  for (int side = 0; side < 2 && operand_of(sum, MAP_ADD, 0) && !step->gemm.paired_columns; side++) {
    *bias = sum->operands[1 - side];
    if (sum->operands[side]->kind == EXPR_ACCUMULATOR && is_vector(*bias, columns.variable, columns.extent))
      return sum->operands[side];
  }
  *bias = NULL;
  return NULL;
}

static Expr *normalised_product(const Rewrite *r, const Step *step, const Expr *accumulator, const Expr *bias) {
  const Norm *norm = r->norm;
  Dim column = dim_add(dim_times(axis_at(step->body.axes[2]), gemm_columns_per_point(step)), accumulator->index);
  Expr *product = given(r, (int)accumulator->index.constant), *inverse = given(r, GIVEN_INVERSE_DEVIATION);
  Node *shifts = norm->shift ? times_weights(norm, step, norm->shift) : NULL;
  if (bias) shifts = g_add(shifts, g_cast(g_reshape(bias->buffer->recipe, shifts->shape), DT_F32));
  Expr *rest = shifts ? load_constant(r, shifts, column) : NULL;
  if (norm->is_centred) {
    Expr *sums = load_constant(r, g_unary(MAP_NEG, times_weights(norm, step, norm->gain)), column);
    Expr *centring = apply(r, MAP_MUL, apply(r, MAP_MUL, given(r, GIVEN_MEAN), inverse), sums);
    rest = rest ? apply(r, MAP_ADD, centring, rest) : centring;
  }
  if (norm->gain) inverse = apply(r, MAP_MUL, inverse, load_constant(r, largest_gain(norm), dim_const(0)));
  product = apply(r, MAP_MUL, product, inverse);
  return rest ? apply(r, MAP_ADD, product, rest) : product;
}

static Expr *recomputed(const Rewrite *r, Buffer *moments, Dim index) {
  const Norm *norm = r->norm;
  Dim row = dim_div(index, norm->length), column = dim_mod(index, norm->length);
  Expr *value = load(r, norm->x->buffer, index);
  if (norm->is_centred) value = apply(r, MAP_SUB, value, load(r, moments, dim_add(row, norm->rows)));
  value = apply(r, MAP_MUL, value, load(r, moments, row));
  if (norm->gain) value = apply(r, MAP_MUL, value, load(r, norm->gain->buffer, column));
  return norm->shift ? apply(r, MAP_ADD, value, load(r, norm->shift->buffer, column)) : value;
}

static int count_users(const Body *body, const Expr *expr) {
  int count = 0;
  for (int i = 0; i < body->stores.count; i++) count += body->stores.items[i].value == expr;
  for (int i = 0; i < body->exprs.count * COUNT_OF(expr->operands); i++)
    count += body->exprs.items[i / COUNT_OF(expr->operands)]->operands[i % COUNT_OF(expr->operands)] == expr;
  return count;
}

// A replaced expression takes the contents of the last one that was added, so that its users need no change.
static void rewrite_reader(const Norm *norm, Step *step, Buffer *moments) {
  Rewrite r = {norm, &step->body};
  Body old = step->body;
  bool multiplies = multiplies_result(norm, step);
  // A bias joins the shifts, if nothing else uses it or the result without it.
  Expr *biased = NULL;
  const Expr *result = NULL, *bias = NULL;
  for (int i = 0; i < old.exprs.count && multiplies && norm->shift && !result; i++)
    result = biased_result(step, biased = old.exprs.items[i], &bias);
  if (!result || count_users(&old, result) + count_users(&old, bias) > 2) result = bias = biased = NULL;
  r.body->exprs.items = NULL, r.body->exprs.count = r.body->exprs.capacity = 0;
  for (int i = 0; i < old.exprs.count; i++) {
    Expr *expr = old.exprs.items[i];
    if (expr == result || expr == bias) continue;
    const Expr *replacement = expr == biased ? normalised_product(&r, step, result, bias)
                              : multiplies && expr->kind == EXPR_ACCUMULATOR ? normalised_product(&r, step, expr, NULL)
                              : loads_result(norm, expr)                     ? recomputed(&r, moments, expr->index)
                                                                             : add(&r, *expr);
    *expr = *replacement;
    r.body->exprs.items[expr->id] = expr;
  }
}

static int count_loads(const Norm *norm, const Step *step) {
  int count = 0;
  for (int i = 0; i < step->body.exprs.count; i++) count += loads_result(norm, step->body.exprs.items[i]);
  return count;
}

static bool try_to_fold(Planner *planner, int position) {
  Plan *plan = planner->plan;
  Step **steps = plan->steps.items, *first_matmul = NULL;
  Norm norm = {.planner = planner};
  if (!match_norm(&norm, steps[position])) return false;
  int producer = position, matmuls = 0, loads = 0;
  const Store *x = NULL;
  while (!x && producer > 0) x = store_of_x(&norm, steps[--producer]);
  if (!x) return false;
  for (int i = position + 1; i < plan->steps.count; i++) {
    // The first matmul stores the moments for the other readers.
    if (count_loads(&norm, steps[i]) && !first_matmul) return false;
    loads += count_loads(&norm, steps[i]);
    if (multiplies_result(&norm, steps[i]) && !matmuls++) first_matmul = steps[i];
  }
  if (!first_matmul || count_buffer_uses(planner)[norm.result->id] != 1 + matmuls + loads) return false;

  Shape shape = SHAPE(dim_const(1 + norm.is_centred), dim_div(norm.length, dim_const(NORM_BLOCK)), norm.rows);
  Buffer *blocks = buffer_add(planner, BUFFER_TEMPORARY, DT_F32, &shape);
  shape = SHAPE(shape.dims[0], norm.rows);
  Buffer *moments = loads ? buffer_add(planner, BUFFER_TEMPORARY, DT_F32, &shape) : NULL;
  store_moments(&norm, steps[producer], *x, blocks);
  step_add_origins(plan, first_matmul, steps[position]);
  for (int i = position + 1; i < plan->steps.count; i++) {
    bool multiplies = multiplies_result(&norm, steps[i]);
    if (multiplies || count_loads(&norm, steps[i])) rewrite_reader(&norm, steps[i], moments);
    if (multiplies)
      steps[i]->gemm.norm =
          (FoldedNorm){blocks, steps[i] == first_matmul ? moments : NULL, norm.is_centred, norm.epsilon};
  }
  return true;
}

void steps_fold_norms(Planner *planner) {
  Plan *plan = planner->plan;
  if (!planner->folds || !(plan->target.has_wgmma || plan->target.has_fragments || target_is_multistage(&plan->target)))
    return;
  for (int i = 0; i < plan->steps.count; i++) {
    if (!try_to_fold(planner, i)) continue;
    plan->steps.count--;
    for (int j = i--; j < plan->steps.count; j++) plan->steps.items[j] = plan->steps.items[j + 1];
  }
}
