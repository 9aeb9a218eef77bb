// Prefix scans and sorts along contiguous rows.
//
// A scan is Hillis-Steele within a warp, by shuffles, with the totals of the warps and a carry on top for long rows.
// A sort is a stable merge by ranking: each element finds its place by binary searches in the sorted runs of its row.
#include "kernels/core/element.h"
#include "kernels/core/gen.h"

enum {
  SORT_THREADS = 128,
  SORT_UNROLL = 8,
  LONG_SCAN = 256,
  LONG_SCAN_THREADS = 512,
  SHORT_SCAN_THREADS = 128,
  MANY_ROWS = 256
};

// An inclusive scan within each run of `row_threads` lanes, which is a power of two up to the warp size.
static Val scan_in_warp(KirBuilder *k, MapOp op, DType type, Val value, int row_threads) {
  Val lane = k_modulo(k, k_thread(k), WARP_SIZE);
  for (int distance = 1; distance < row_threads; distance *= 2) {
    Val earlier = k_shuffle(k, value, k_with(k, KIR_MAX, k_plus(k, lane, -distance), 0));
    value = k_select(k, k_with(k, KIR_LT, k_modulo(k, lane, row_threads), distance), value,
                     element_combine(k, op, type, earlier, value));
  }
  return value;
}

// A group takes many rows, each within one warp.
static void scan_short_rows(Gen *gen, int row_threads) {
  const Step *step = gen->step;
  DType type = step->rowwise.source->type;
  KirBuilder *k = gen_begin(gen, "scan_short", SHORT_SCAN_THREADS);
  int rows_per_group = SHORT_SCAN_THREADS / row_threads;
  gen_grid(gen, dim_ceil_div(step->rowwise.rows, dim_const(rows_per_group)), dim_const(1), dim_const(1));
  Val row = k_add(k, k_times(k, k_group(k, 0), rows_per_group), k_over(k, k_thread(k), row_threads));
  Val position = k_modulo(k, k_thread(k), row_threads), length = gen_size(gen, step->rowwise.length);
  Val inside =
      k_both(k, gen_below(gen, row, step->rowwise.rows, rows_per_group), k_binary(k, KIR_LT, position, length));
  Val index = k_add(k, k_mul(k, row, length), position);
  gen_await_inputs(gen);
  Val value = element_load(k, type, gen_element(gen, step->rowwise.source, index), inside);
  value = scan_in_warp(k, step->rowwise.scan.op, type, value, row_threads);
  elements_store(k, step->rowwise.result->type, gen_element_to_write(gen, step->rowwise.result, index), 1, &value,
                 inside);
}

// A group takes one row, a chunk at a time, and carries the total from chunk to chunk.
static void scan_long_rows(Gen *gen) {
  const Step *step = gen->step;
  DType type = step->rowwise.source->type, held = register_dtype(type);
  MapOp op = step->rowwise.scan.op;
  int threads = dim_hint(step->rowwise.length) > LONG_SCAN ? gen_limit_threads(gen, LONG_SCAN_THREADS) : WARP_SIZE;
  int warps = threads / WARP_SIZE;
  KirBuilder *k = gen_begin(gen, "scan", threads);
  gen_grid(gen, step->rowwise.rows, dim_const(1), dim_const(1));
  int totals = k_shared(k, warps * 8, 8);
  Val length = gen_size(gen, step->rowwise.length), thread = k_thread(k), warp = k_over(k, thread, WARP_SIZE);
  Val identity = element_literal(k, type, map_op_identity(op, type));
  Var carry = k_variables(k, register_type(type), 1);
  k_set(k, carry, identity);
  gen_await_inputs(gen);

  Val position = k_add(k, k_for(k, k_int(k, 0), length, k_int(k, threads)), thread);
  Val inside = k_binary(k, KIR_LT, position, length), index = k_add(k, k_mul(k, k_group(k, 0), length), position);
  Val value = element_load(k, type, gen_element(gen, step->rowwise.source, index), inside);
  value = scan_in_warp(k, op, type, k_select(k, inside, value, identity), WARP_SIZE);
  elements_store(k, held, (KirAddress){KIR_SHARED, warp, 8, totals}, 1, &value,
                 k_with(k, KIR_EQ, k_modulo(k, thread, WARP_SIZE), WARP_SIZE - 1));
  k_do(k, KIR_BARRIER);
  Val total = k_get(k, carry), before = total;
  for (int i = 0; i < warps; i++) {
    before = k_select(k, k_with(k, KIR_EQ, warp, i), total, before);
    total = element_combine(k, op, type, total, element_load(k, held, k_shared_at(k_int(k, totals + i * 8)), 0));
  }
  k_set(k, carry, total);
  value = element_combine(k, op, type, before, value);
  elements_store(k, step->rowwise.result->type, gen_element_to_write(gen, step->rowwise.result, index), 1, &value,
                 inside);
  k_do(k, KIR_BARRIER);
  k_end(k);
}

void generate_scan(Gen *gen) {
  Dim length = gen->step->rowwise.length;
  int row_threads = 2;
  while (row_threads < dim_hint(length) && row_threads <= WARP_SIZE) row_threads *= 2;
  bool has_many = dim_hint(gen->step->rowwise.rows) >= MANY_ROWS;
  if (row_threads <= WARP_SIZE && has_many && dim_decide_le(length, dim_const(row_threads)))
    scan_short_rows(gen, row_threads);
  else
    scan_long_rows(gen);
}

// In ascending order, with NaN last.
static Val comes_before(KirBuilder *k, DType type, Val a, Val b) {
  Val is_less = element_apply(k, MAP_LT, DT_BOOL, type, (Val[3]){a, b}, false);
  if (!dtype_is_float(type)) return is_less;
  return k_binary(k, KIR_OR, is_less, k_both(k, k_binary(k, KIR_EQ, a, a), k_binary(k, KIR_NE, b, b)));
}

typedef struct SortElement {
  Val row, position, value;
} SortElement;

static Val is_ahead(Gen *gen, const SortElement *own, Val rival, Val inside) {
  KirBuilder *k = gen->k;
  const Buffer *source = gen->step->rowwise.source;
  bool descending = gen->step->rowwise.sort.descending;
  Val other = element_load(k, source->type, gen_element(gen, source, k_add(k, own->row, rival)), inside);
  Val low = descending ? own->value : other, high = descending ? other : own->value;
  Val is_no_later = k_unary(k, KIR_NOT, comes_before(k, source->type, high, low));
  Val wins_tie = k_both(k, k_binary(k, KIR_LT, rival, own->position), is_no_later);
  return k_both(k, inside, k_binary(k, KIR_OR, comes_before(k, source->type, low, high), wins_tie));
}

// Searches SORT_UNROLL runs side by side, so that their loads overlap.
static Val count_ahead(Gen *gen, const SortElement *own, Val first) {
  KirBuilder *k = gen->k;
  int run = gen->step->rowwise.sort.run;
  Val inside[SORT_UNROLL], ends[SORT_UNROLL], count = k_int(k, 0);
  for (int i = 0; i < SORT_UNROLL; i++) {
    ends[i] = k_plus(k, first, i * run);
    inside[i] = gen_below(gen, ends[i], gen->step->rowwise.length, (int64_t)SORT_UNROLL * run);
  }
  for (int open = run; open; open /= 2) {
    int stride = MAX(open / 2, 1);
    for (int i = 0; i < SORT_UNROLL; i++) {
      Val passes = is_ahead(gen, own, k_plus(k, ends[i], stride - 1), inside[i]);
      ends[i] = k_select(k, passes, k_plus(k, ends[i], stride), ends[i]);
    }
  }
  for (int i = 0; i < SORT_UNROLL; i++) count = k_add(k, count, k_sub(k, ends[i], k_plus(k, first, i * run)));
  return count;
}

// Each element's rank is the number of elements that come before it in all the runs of its row.
void generate_sort(Gen *gen) {
  const Step *step = gen->step;
  DType type = step->rowwise.source->type;
  KirBuilder *k = gen_begin(gen, "sort", SORT_THREADS);
  Dim count = dim_mul(step->rowwise.rows, step->rowwise.length);
  gen_grid(gen, dim_ceil_div(count, dim_const(SORT_THREADS)), dim_const(1), dim_const(1));
  Val index = k_add(k, k_times(k, k_group(k, 0), SORT_THREADS), k_thread(k)),
      length = gen_size(gen, step->rowwise.length);
  Val position = k_binary(k, KIR_UREM, index, length), row = k_sub(k, index, position);
  gen_await_inputs(gen);

  k_if(k, gen_below(gen, index, count, 0));
  SortElement own = {row, position, element_load(k, type, gen_element(gen, step->rowwise.source, index), 0)};
  Var rank = k_variables(k, KIR_I32, 1);
  k_set(k, rank, k_int(k, 0));
  Val ahead = count_ahead(gen, &own, k_for(k, k_int(k, 0), length, k_int(k, SORT_UNROLL * step->rowwise.sort.run)));
  k_set(k, rank, k_add(k, k_get(k, rank), ahead));
  k_end(k);
  Val wide = k_convert(k, KIR_CONVERT, KIR_I64, position), place = k_get(k, rank), is_wanted = 0;
  if (!dim_same(step->rowwise.count, step->rowwise.length)) {
    is_wanted = gen_below(gen, place, step->rowwise.count, 0);
    row = k_mul(k, k_binary(k, KIR_UDIV, index, length), gen_size(gen, step->rowwise.count));
  }
  elements_store(k, DT_I64, gen_element_to_write(gen, step->rowwise.result, k_add(k, row, place)), 1, &wide, is_wanted);
  k_end(k);
}
