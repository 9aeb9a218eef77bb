// The prologues of decoding attention. Each has warps of its own, so that their loads wait for memory together.
#include "kernels/attention/decoding_prologue.h"

#include "kernels/core/space.h"
#include "kernels/cost/attention.h"

static int row_vectors(const HeadPrologue *p) { return p->operand->columns / p->width; }

static void set_width(HeadPrologue *p, int width) {
  p->width = width;
  for (p->row_lanes = 1; p->row_lanes < row_vectors(p);) p->row_lanes *= 2;
}

// Narrow vectors leave each lane less to do, as long as there are lanes for all of them. But WGSL reads an array in
// pieces no wider than its narrowest store.
static void choose_width(HeadPrologue *p, int warps) {
  int widest = body_vector_width(p->body, MAX_VECTOR_WIDTH);
  set_width(p, p->a->gen->target->lacks_narrow_storage ? MIN(widest, VECTOR_BYTES / dtype_size(p->operand->type)) : 1);
  while (p->width < widest && (p->row_lanes > WARP_SIZE || p->rows * p->row_lanes > warps * WARP_SIZE))
    set_width(p, 2 * p->width);
  CHECK(p->row_lanes <= WARP_SIZE);
  p->warps = (int)MIN(warps, ceil_div((int64_t)p->rows * p->row_lanes, WARP_SIZE));
  if (head_prologues_take_turns(p->a->gen->target)) p->warps = warps;
  p->turns = (int)ceil_div((int64_t)p->rows * p->row_lanes, (int64_t)p->warps * WARP_SIZE);
}

// Spare lanes repeat the last vector or row, so that no load needs a mask.
HeadPrologue head_prologue_prepare(const AttentionKernel *a, const AttentionOperand *operand, const Step *step,
                                   int first_warp, int warps) {
  KirBuilder *k = a->k;
  HeadPrologue p = {a, operand, &step->body, .first_warp = first_warp};
  p.rows = operand == &a->query ? (int)a->desc->queries.constant : 1;
  choose_width(&p, warps);
  p.evaluator = evaluator_create(a->gen, p.body, p.width);
  Space space = space_of(p.body, ~0U, p.width);
  Val lane = k_modulo(k, k_thread(k), p.row_lanes);
  p.is_in_row = gen_below(a->gen, lane, dim_const(row_vectors(&p)), p.row_lanes);
  p.vector = p.is_in_row ? k_with(k, KIR_MIN, lane, row_vectors(&p) - 1) : lane;
  Val head = k_add(k, k_mul(k, a->batch, gen_size(a->gen, a->desc->heads)), a->head);
  for (int turn = 0; turn < p.turns; turn++) {
    Val thread = k_plus(k, k_thread(k), (int64_t)(turn * p.warps - first_warp) * WARP_SIZE);
    p.row[turn] = k_over(k, thread, p.row_lanes);
    Val row = k_add(k, k_times(k, head, p.rows), k_with(k, KIR_UMIN, p.row[turn], p.rows - 1));
    space_locate(a->gen, &space, k_add(k, k_times(k, row, row_vectors(&p)), p.vector), 1, &p.points[turn]);
    evaluator_preload(p.evaluator, &p.points[turn], PRELOAD_WEIGHTS);
  }
  return p;
}

static void reduce_row(const HeadPrologue *p, const Point *point, const Expr *reduce) {
  KirBuilder *k = p->a->k;
  ValVector values = evaluator_value(p->evaluator, point, reduce->operands[0]);
  Val total = values.at[0];
  for (int i = 1; i < p->width; i++) total = element_combine(k, reduce->op, reduce->type, total, values.at[i]);
  if (p->is_in_row)
    total =
        k_select(k, p->is_in_row, total, element_literal(k, reduce->type, map_op_identity(reduce->op, reduce->type)));
  for (int distance = 1; distance < p->row_lanes; distance *= 2)
    total = element_combine(k, reduce->op, reduce->type, total, k_shuffle_xor(k, total, distance));
  evaluator_set_reduced(p->evaluator, reduce, (ValVector){{total}});
}

static void begin_warps(const HeadPrologue *p) {
  KirBuilder *k = p->a->k;
  if (!head_prologues_take_turns(p->a->gen->target))
    k_if(k, k_with(k, KIR_ULT, k_plus(k, k_over(k, k_thread(k), WARP_SIZE), -p->first_warp), p->warps));
  for (int turn = 0; turn < p->turns; turn++) evaluator_preload(p->evaluator, &p->points[turn], PRELOAD_ALL);
  gen_issue_loads(p->a->gen);
}

static void end_warps(const HeadPrologue *p) {
  if (!head_prologues_take_turns(p->a->gen->target)) k_end(p->a->k);
}

// Returns the mask of the lanes that hold the turn's elements.
static Val make_rows(const HeadPrologue *p, int turn, int byte) {
  KirBuilder *k = p->a->k;
  const Point *point = &p->points[turn];
  for (int i = 0; i < p->body->exprs.count; i++)
    if (p->body->exprs.items[i]->kind == EXPR_REDUCE) reduce_row(p, point, p->body->exprs.items[i]);
  ValVector values = evaluator_value(p->evaluator, point, p->body->stores.items[0].value);
  Val mask = k_both(k, p->is_in_row, k_with(k, KIR_LT, p->row[turn], p->rows));
  Val place = k_add(k, k_times(k, p->row[turn], attention_pitch(p->operand)),
                    k_times(k, p->vector, (int64_t)p->width * dtype_size(p->operand->type)));
  elements_store(k, p->operand->type, k_shared_at(k_plus(k, place, byte)), p->width, values.at, mask);
  return mask;
}

void head_prologue_make_queries(const HeadPrologue *p, int byte) {
  begin_warps(p);
  for (int turn = 0; turn < p->turns; turn++) make_rows(p, turn, byte);
  end_warps(p);
}

void head_prologue_append(const HeadPrologue *p, int byte, int number_byte, Val split, Val splits) {
  const AttentionKernel *a = p->a;
  KirBuilder *k = a->k;
  const Store *store = &p->body->stores.items[0];
  begin_warps(p);
  Val index = evaluator_store_index(p->evaluator, &p->points[0], store);
  Val within_head = k_sub(k, index, attention_head_matrix(a, p->operand).start);
  Val number = k_binary(k, KIR_UDIV, within_head, gen_size(a->gen, p->operand->matrix->row_stride));
  Val mask = make_rows(p, 0, byte);
  k_store(k, k_shared_at(k_int(k, number_byte)), a->gen->target->lacks_narrow_storage ? 8 : 4, (Val[]){number, number},
          k_with(k, KIR_EQ, k_thread(k), p->first_warp * WARP_SIZE));
  Val reader = k_binary(k, KIR_UREM, k_over(k, k_sub(k, number, a->first_key), a->block_n), splits);
  evaluator_store(p->evaluator, &p->points[0], store, k_both(k, mask, k_binary(k, KIR_EQ, reader, split)));
  end_warps(p);
}
