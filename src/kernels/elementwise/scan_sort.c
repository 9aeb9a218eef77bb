// Scans and sorts along dense lines.
#include "kernels/core/element.h"
#include "kernels/core/gen.h"

enum {
  SORT_THREADS = 128,
  SORT_UNROLL = 8,
  LONG_SCAN = 256,
  LONG_SCAN_THREADS = 512,
  SHORT_SCAN_THREADS = 128,
  MANY_LINES = 256
};

// Within each team of neighbouring threads, which is a power of two up to a subgroup.
static Val scan_team(KirBuilder *k, MapOp op, DType type, Val value, int team) {
  Val lane = k_modulo(k, k_thread(k), WARP_SIZE);
  for (int distance = 1; distance < team; distance *= 2) {
    Val earlier = k_shuffle(k, value, k_with(k, KIR_MAX, k_plus(k, lane, -distance), 0));
    value = k_select(k, k_with(k, KIR_LT, k_modulo(k, lane, team), distance), value,
                     element_combine(k, op, type, earlier, value));
  }
  return value;
}

// A group takes many lines, each with a team of threads.
static void scan_short_lines(Gen *gen, int team) {
  const Step *step = gen->step;
  DType type = step->rowwise.source->type;
  KirBuilder *k = gen_begin(gen, "scan_short", SHORT_SCAN_THREADS);
  int lines = SHORT_SCAN_THREADS / team;
  gen_grid(gen, dim_ceil_div(step->rowwise.rows, dim_const(lines)), dim_const(1), dim_const(1));
  Val line = k_add(k, k_times(k, k_group(k, 0), lines), k_over(k, k_thread(k), team));
  Val position = k_modulo(k, k_thread(k), team), length = gen_size(gen, step->rowwise.length);
  Val inside = k_both(k, gen_below(gen, line, step->rowwise.rows, lines), k_binary(k, KIR_LT, position, length));
  Val index = k_add(k, k_mul(k, line, length), position);
  gen_await_inputs(gen);
  Val value = element_load(k, type, gen_element(gen, step->rowwise.source, index), inside);
  value = scan_team(k, step->rowwise.op, type, value, team);
  elements_store(k, step->rowwise.result->type, gen_element_to_write(gen, step->rowwise.result, index), 1, &value,
                 inside);
}

// A group takes a line, a chunk at a time, and carries the total from chunk to chunk.
static void scan_long_lines(Gen *gen) {
  const Step *step = gen->step;
  DType type = step->rowwise.source->type, held = register_dtype(type);
  MapOp op = step->rowwise.op;
  int threads = dim_hint(step->rowwise.length) > LONG_SCAN ? gen_limit_threads(gen, LONG_SCAN_THREADS) : WARP_SIZE;
  int subgroups = threads / WARP_SIZE;
  KirBuilder *k = gen_begin(gen, "scan", threads);
  gen_grid(gen, step->rowwise.rows, dim_const(1), dim_const(1));
  int totals = k_shared(k, subgroups * 8, 8);
  Val length = gen_size(gen, step->rowwise.length), thread = k_thread(k), subgroup = k_over(k, thread, WARP_SIZE);
  Val identity = element_literal(k, type, map_op_identity(op, type));
  Var carry = k_variables(k, register_type(type), 1);
  k_set(k, carry, identity);
  gen_await_inputs(gen);

  Val position = k_add(k, k_for(k, k_int(k, 0), length, k_int(k, threads)), thread);
  Val inside = k_binary(k, KIR_LT, position, length), index = k_add(k, k_mul(k, k_group(k, 0), length), position);
  Val value = element_load(k, type, gen_element(gen, step->rowwise.source, index), inside);
  value = scan_team(k, op, type, k_select(k, inside, value, identity), WARP_SIZE);
  elements_store(k, held, (KirAddress){KIR_SHARED, subgroup, 8, totals}, 1, &value,
                 k_with(k, KIR_EQ, k_modulo(k, thread, WARP_SIZE), WARP_SIZE - 1));
  k_do(k, KIR_BARRIER);
  Val total = k_get(k, carry), before = total;
  for (int i = 0; i < subgroups; i++) {
    before = k_select(k, k_with(k, KIR_EQ, subgroup, i), total, before);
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
  int team = 2;
  while (team < dim_hint(length) && team <= WARP_SIZE) team *= 2;
  bool has_many = dim_hint(gen->step->rowwise.rows) >= MANY_LINES;
  if (team <= WARP_SIZE && has_many && dim_decide_le(length, dim_const(team)))
    scan_short_lines(gen, team);
  else
    scan_long_lines(gen);
}

// In ascending order, with NaN last.
static Val comes_before(KirBuilder *k, DType type, Val a, Val b) {
  Val is_less = element_apply(k, MAP_LT, DT_BOOL, type, (Val[3]){a, b}, false);
  if (!dtype_is_float(type)) return is_less;
  return k_binary(k, KIR_OR, is_less, k_both(k, k_binary(k, KIR_EQ, a, a), k_binary(k, KIR_NE, b, b)));
}

typedef struct Ranked {
  Val line, position, value;
} Ranked;

static Val is_ahead(Gen *gen, const Ranked *own, Val rival, Val inside) {
  KirBuilder *k = gen->k;
  const Buffer *source = gen->step->rowwise.source;
  bool descending = gen->step->rowwise.sort.descending;
  Val other = element_load(k, source->type, gen_element(gen, source, k_add(k, own->line, rival)), inside);
  Val low = descending ? own->value : other, high = descending ? other : own->value;
  Val is_no_later = k_unary(k, KIR_NOT, comes_before(k, source->type, high, low));
  Val wins_tie = k_both(k, k_binary(k, KIR_LT, rival, own->position), is_no_later);
  return k_both(k, inside, k_binary(k, KIR_OR, comes_before(k, source->type, low, high), wins_tie));
}

// Bisects SORT_UNROLL runs side by side, so that their loads overlap.
static Val count_ahead(Gen *gen, const Ranked *own, Val first) {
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

// Each element counts those that come before it, in every run of its line.
void generate_sort(Gen *gen) {
  const Step *step = gen->step;
  DType type = step->rowwise.source->type;
  KirBuilder *k = gen_begin(gen, "sort", SORT_THREADS);
  Dim count = dim_mul(step->rowwise.rows, step->rowwise.length);
  gen_grid(gen, dim_ceil_div(count, dim_const(SORT_THREADS)), dim_const(1), dim_const(1));
  Val index = k_add(k, k_times(k, k_group(k, 0), SORT_THREADS), k_thread(k)),
      length = gen_size(gen, step->rowwise.length);
  Val position = k_binary(k, KIR_UREM, index, length), line = k_sub(k, index, position);
  gen_await_inputs(gen);

  k_if(k, gen_below(gen, index, count, 0));
  Ranked own = {line, position, element_load(k, type, gen_element(gen, step->rowwise.source, index), 0)};
  Var rank = k_variables(k, KIR_I32, 1);
  k_set(k, rank, k_int(k, 0));
  Val ahead = count_ahead(gen, &own, k_for(k, k_int(k, 0), length, k_int(k, SORT_UNROLL * step->rowwise.sort.run)));
  k_set(k, rank, k_add(k, k_get(k, rank), ahead));
  k_end(k);
  Val wide = k_convert(k, KIR_CONVERT, KIR_I64, position), place = k_add(k, line, k_get(k, rank));
  elements_store(k, DT_I64, gen_element_to_write(gen, step->rowwise.result, place), 1, &wide, 0);
  k_end(k);
}
