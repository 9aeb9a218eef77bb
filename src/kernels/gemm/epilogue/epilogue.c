// Runs the fused expressions and stores of a GEMM step on its accumulators.
#include "kernels/gemm/epilogue/epilogue.h"

Epilogue epilogue_create(const GemmProblem *problem, int max_width) {
  const Body *body = &problem->step->body;
  int columns = gemm_columns_per_point(problem->step), width = body_vector_width(body, MAX(max_width / columns, 1));
  return (Epilogue){problem, evaluator_create(problem->gen, body, width), .width = width * columns};
}

static Val is_from(const Epilogue *epilogue, Val first, Val at) {
  return first ? k_binary(epilogue->problem->gen->k, KIR_LE, first, at) : 0;
}

Val epilogue_row_mask(const Epilogue *epilogue, Val row) {
  const GemmProblem *problem = epilogue->problem;
  return k_both(problem->gen->k, gen_below(problem->gen, row, problem->m, problem->config.tile_m),
                is_from(epilogue, epilogue->own_row, row));
}

Val epilogue_column_mask(const Epilogue *epilogue, Val column_vector) {
  const GemmProblem *problem = epilogue->problem;
  Val is_below = gen_below(problem->gen, column_vector, evaluator_extent(epilogue->evaluator, 2),
                           problem->config.tile_n / epilogue->width);
  return k_both(problem->gen->k, is_below, is_from(epilogue, epilogue->own_vector, column_vector));
}

void epilogue_preload(const Epilogue *epilogue, const Point *point, Preload which) {
  evaluator_preload(epilogue->evaluator, point, which);
}

void epilogue_run(const Epilogue *epilogue, Point point, const Val *values) {
  const Body *body = &epilogue->problem->step->body;
  int columns = gemm_columns_per_point(epilogue->problem->step);
  for (int i = 0; i < epilogue->width; i++)
    (i % columns ? &point.partners[i % columns - 1] : &point.result)->at[i / columns] = values[i];
  for (int i = 0; i < body->stores.count; i++) evaluator_store(epilogue->evaluator, &point, &body->stores.items[i], 0);
}

// The points that a lane holds of some blocks, and by expression and then by block the results of the reductions.
typedef struct Blocks {
  const Epilogue *epilogue;
  const Point *points;
  int count, points_each;
  ValVector *reduced;
} Blocks;

static void enter_block(const Blocks *b, int block, int expr_count) {
  Expr *const *exprs = b->epilogue->problem->step->body.exprs.items;
  for (int i = 0; i < expr_count; i++)
    if (exprs[i]->kind == EXPR_REDUCE)
      evaluator_set_reduced(b->epilogue->evaluator, exprs[i], b->reduced[i * b->count + block]);
}

// The bits in which the numbers of the lanes that share a block differ.
static int sharing_lanes(const Epilogue *epilogue) {
  ReducedBlock block = epilogue->problem->step->gemm.block;
  return (block.rows > 1 ? WARP_SIZE - 4 : 0) + MAX(block.columns / epilogue->width, 1) - 1;
}

static Val combine(KirBuilder *k, const Expr *reduce, Val a, Val b) {
  return a ? element_apply(k, reduce->op, reduce->type, reduce->type, (Val[]){a, b, 0}, false) : b;
}

// The shuffles of all the blocks take turns, so that each hides the latency of the others.
static void reduce_blocks(const Blocks *b, const Expr *reduce) {
  const Epilogue *epilogue = b->epilogue;
  KirBuilder *k = epilogue->problem->gen->k;
  int own = MIN(epilogue->problem->step->gemm.block.columns, epilogue->width);
  ValVector *totals = &b->reduced[reduce->id * b->count];
  for (int i = 0; i < b->count * b->points_each; i++) {
    enter_block(b, i / b->points_each, reduce->id);
    ValVector terms = evaluator_value(epilogue->evaluator, &b->points[i], reduce->operands[0]);
    Val *total = totals[i / b->points_each].at;
    for (int j = 0; j < epilogue->width; j++) total[j - j % own] = combine(k, reduce, total[j - j % own], terms.at[j]);
  }
  for (int bit = 1; bit < WARP_SIZE; bit *= 2)
    for (int block = 0; block < b->count && sharing_lanes(epilogue) & bit; block++)
      for (Val *total = totals[block].at; total < totals[block].at + epilogue->width; total += own)
        *total = combine(k, reduce, *total, k_shuffle_xor(k, *total, bit));
  for (int block = 0; block < b->count; block++)
    for (int j = 0; j < epilogue->width; j++) totals[block].at[j] = totals[block].at[j - j % own];
}

void epilogue_run_blocks(const Epilogue *epilogue, const Point *points, int count) {
  Gen *gen = epilogue->problem->gen;
  const Body *body = &gen->step->body;
  int each = MIN(gen->step->gemm.block.rows, 2);
  CHECK(count % each == 0 && gen->step->gemm.block.columns <= 4 * epilogue->width);
  Blocks b = {epilogue, points, count / each, each, NEW(gen->arena, ValVector, body->exprs.count * count / each)};
  for (int i = 0; i < body->exprs.count; i++)
    if (body->exprs.items[i]->kind == EXPR_REDUCE) reduce_blocks(&b, body->exprs.items[i]);
  Val is_first = k_with(gen->k, KIR_EQ, k_with(gen->k, KIR_AND, k_thread(gen->k), sharing_lanes(epilogue)), 0);
  for (int i = 0; i < count; i++) {
    enter_block(&b, i / each, body->exprs.count);
    for (const Store *store = body->stores.items; store < body->stores.items + body->stores.count; store++)
      if (!store->block_columns || i % each == 0)
        evaluator_store(epilogue->evaluator, &points[i], store, store->block_columns ? is_first : 0);
  }
}

void add_partial_sums(const GemmProblem *problem, ValVector *total, int count, KirAddress address, int stride) {
  KirBuilder *k = problem->gen->k;
  int width = MIN(count, 4);
  for (int first = 0; first < count; first += width, address.displacement += stride) {
    Val words =
        address.buffer == KIR_SHARED ? k_load(k, address, 4 * width, 0) : k_load_coherent(k, address, 4 * width, 0);
    for (int i = 0; i < width; i++) {
      Val value = element_unpack(k, gemm_accumulator_type(problem), words, i), *sum = &total->at[first + i];
      *sum = *sum ? k_add(k, *sum, value) : value;
    }
  }
}
