// The dimension algebra: the forms that it must reach, and that its simplifications never change a value.
#include "shape/shape.h"
#include "unit.h"

static void reshapes_cancel(Arena *arena) {
  DimPool *pool = dim_pool_create(arena);
  Dim batch = dim_size(pool, "batch", 2, 1, INT32_MAX), length = dim_size(pool, "length", 7, 1, INT32_MAX);
  Shape heads = SHAPE(batch, length, dim_const(12), dim_const(64)),
        rows = SHAPE(dim_mul(batch, length), dim_const(768));
  Shape at = {0};
  for (int axis = 0; axis < heads.rank; axis++) shape_push(&at, dim_index(pool, heads.dims[axis]));
  Shape flat = shape_remap(&heads, &at, &rows), back = shape_remap(&rows, &flat, &heads);
  EXPECT(shape_same(&at, &back));
  Dim position = dim_index(pool, shape_count(&heads));
  Shape split = shape_unflatten(&heads, position);
  EXPECT(dim_same(shape_flatten(&heads, &split), position));
  EXPECT(dim_low(split.dims[2]) == 0 && dim_high(split.dims[2]) == 11);
  EXPECT(dim_low(split.dims[1]) == 0 && dim_proves_le(split.dims[1], dim_plus(length, -1)));
  EXPECT(dim_is(dim_div(shape_count(&heads), dim_times(rows.dims[0], 64)), 12));
  EXPECT(dim_proves_le(length, dim_round_up(length, 8)));
}

static void lanes_leave_divisions(Arena *arena) {
  DimPool *pool = dim_pool_create(arena);
  Dim vector = dim_index(pool, dim_const(96)), lane = dim_index(pool, dim_const(8)), stride, rest;
  Dim column = dim_add(dim_times(vector, 8), lane);
  Dim offset = dim_add(dim_times(dim_div(column, dim_const(64)), 1000), dim_mod(column, dim_const(64)));
  EXPECT(dim_split_linear(offset, lane, &stride, &rest) && dim_is(stride, 1) && dim_proves_multiple(rest, 8));
}

static void skewed_rows_need_no_division(Arena *arena) {
  DimPool *pool = dim_pool_create(arena);
  Dim query = dim_index(pool, dim_const(50)), key = dim_index(pool, dim_const(50));
  Dim position = dim_add(dim_times(query, 99), key);
  EXPECT(dim_same(dim_div(dim_plus(position, 50), dim_const(100)), query));
  EXPECT(!dim_same(dim_div(dim_plus(position, 48), dim_const(100)), query));
}

static void decisions_leave_guards(Arena *arena) {
  DimPool *pool = dim_pool_create(arena);
  Dim a = dim_size(pool, "a", 5, 1, INT32_MAX), b = dim_size(pool, "b", 5, 1, INT32_MAX);
  EXPECT(dim_decide_le(a, dim_const(512)) && dim_high(a) == 512);
  EXPECT(dim_decide_eq(a, b));
  EXPECT(dim_pool_guards_hold(pool, (int64_t[]){9, 9}));
  EXPECT(!dim_pool_guards_hold(pool, (int64_t[]){9, 8}));
  EXPECT(!dim_pool_guards_hold(pool, (int64_t[]){513, 513}));
}

typedef struct Sample {
  Dim dim;
  int64_t value;
} Sample;

static int64_t draw(uint64_t *state, int64_t count) {
  *state = *state * 6364136223846793005U + 1442695040888963407U;
  return (int64_t)(*state >> 33) % count;
}

static Sample combine(uint64_t *state, Sample a, Sample b, Sample divisor) {
  int64_t factor = draw(state, 13) - 4;
  int64_t quotient = a.value / divisor.value - (a.value % divisor.value < 0);
  switch (draw(state, 7)) {
  case 0: return (Sample){dim_add(dim_mul(a.dim, divisor.dim), b.dim), a.value * divisor.value + b.value};
  case 1: return (Sample){dim_plus(dim_sub(a.dim, b.dim), factor), a.value - b.value + factor};
  case 2: return (Sample){dim_div(a.dim, divisor.dim), quotient};
  case 3: return (Sample){dim_mod(a.dim, divisor.dim), a.value - quotient * divisor.value};
  case 4: return (Sample){dim_min(a.dim, b.dim), MIN(a.value, b.value)};
  case 5: return (Sample){dim_max(a.dim, b.dim), MAX(a.value, b.value)};
  default: return (Sample){dim_add(dim_times(a.dim, factor), b.dim), a.value * factor + b.value};
  }
}

static void random_expressions_keep_their_values(Arena *arena) {
  for (uint64_t seed = 0; seed < 4000; seed++) {
    uint64_t state = seed;
    DimPool *pool = dim_pool_create(arena);
    int64_t sizes[] = {1 + draw(&state, 9), 1 + draw(&state, 9)};
    Dim m = dim_size(pool, "m", 3, 1, INT32_MAX), n = dim_size(pool, "n", 4, 1, 9);
    Sample divisors[] = {{m, sizes[0]},
                         {dim_const(8), 8},
                         {dim_times(n, 2), 2 * sizes[1]},
                         {dim_const(4), 4},
                         {dim_const(6), 6},
                         {dim_plus(m, 2), sizes[0] + 2},
                         {dim_mul(m, n), sizes[0] * sizes[1]}};
    Sample samples[10];
    Dim variables[4], values[4];
    for (int i = 0; i < 4; i++) {
      samples[i] = (Sample){dim_index(pool, divisors[i].dim), draw(&state, divisors[i].value)};
      variables[i] = samples[i].dim;
      values[i] = dim_const(samples[i].value);
    }
    for (int i = 4; i < COUNT_OF(samples); i++) {
      Sample a = samples[i - 1 - draw(&state, 2)], b = samples[draw(&state, i)];
      Sample made = samples[i] = combine(&state, a, b, divisors[draw(&state, COUNT_OF(divisors))]);
      EXPECT(dim_evaluate(dim_substitute(made.dim, 4, variables, values), sizes) == made.value);
      EXPECT(dim_low(made.dim) <= made.value && made.value <= dim_high(made.dim));
    }
  }
}

UNIT_MAIN(TEST(reshapes_cancel), TEST(lanes_leave_divisions), TEST(skewed_rows_need_no_division),
          TEST(decisions_leave_guards), TEST(random_expressions_keep_their_values))
