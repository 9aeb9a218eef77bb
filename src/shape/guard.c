// Evaluates dimensions, and records a guard for each decision that holds only for the sizes seen at compile time.
#include "shape/pool.h"

int64_t operation_value(DimAtomKind kind, int64_t a, int64_t b) {
  if (kind == ATOM_DIV) return b > 0 ? floor_div(a, b) : 0;
  return kind == ATOM_MIN ? MIN(a, b) : MAX(a, b);
}

// Without `sizes`, takes the hints.
static int64_t atom_value(const DimAtom *atom, const int64_t *sizes) {
  if (!sizes || atom->kind == ATOM_INDEX) return atom->hint;
  if (atom->kind == ATOM_SIZE) return sizes[atom->slot];
  return operation_value(atom->kind, dim_evaluate(atom->a, sizes), dim_evaluate(atom->b, sizes));
}

int64_t dim_evaluate(Dim dim, const int64_t *sizes) {
  int64_t sum = dim.constant;
  for (int i = 0; dim.sum && i < dim.sum->count; i++) {
    DimTerm term = dim.sum->terms[i];
    int64_t value = term.factor;
    for (int j = 0; j < term.product->count; j++)
      value = saturating_mul(value, atom_value(term.product->atoms[j], sizes));
    sum = saturating_add(sum, value);
  }
  return sum;
}

int64_t dim_hint(Dim dim) { return dim_evaluate(dim, NULL); }

bool dim_pool_guards_hold(const DimPool *pool, const int64_t *sizes) {
  for (int i = 0; i < pool->sizes.count; i++) {
    const DimAtom *size = pool->sizes.items[i];
    if (!size->has_data && (sizes[i] < size->low || sizes[i] > size->high)) return false;
  }
  for (int i = 0; i < pool->guards.count; i++) {
    Guard guard = pool->guards.items[i];
    int64_t value = dim_evaluate(guard.dim, sizes);
    if (guard.kind == GUARD_ZERO ? value != 0 : guard.kind == GUARD_NONZERO ? value == 0 : value < 0) return false;
  }
  return true;
}

void dim_pool_take_preferences(DimPool *pool) { pool->takes_preferences = true; }

bool dim_pool_preferences_hold(const DimPool *pool, const int64_t *sizes) {
  for (int i = 0; i < pool->preferences.count; i++)
    if (dim_evaluate(pool->preferences.items[i], sizes) < 0) return false;
  return true;
}

// A guard on one size narrows its range instead, so that later proofs can use it.
static bool narrow_range(GuardKind kind, Dim dim) {
  DimTerm term = dim.sum->terms[0];
  if (dim.sum->count > 1 || term.product->count > 1 || term.product->atoms[0]->kind != ATOM_SIZE) return false;
  if (term.factor == INT64_MIN || dim.constant == INT64_MIN) return false;
  DimAtom *size = pool_of(dim)->sizes.items[term.product->atoms[0]->slot];
  if (kind == GUARD_ZERO) {
    size->low = size->high = size->hint;
  } else if (kind == GUARD_NONZERO) {
    if (saturating_add(saturating_mul(term.factor, size->low), dim.constant) != 0) return false;
    size->low++;
  } else if (term.factor > 0) {
    size->low = MAX(size->low, -floor_div(dim.constant, term.factor));
  } else {
    size->high = MIN(size->high, floor_div(dim.constant, -term.factor));
  }
  return true;
}

static void add_guard(GuardKind kind, Dim dim) {
  CHECK(!dim_has_index(dim));
  if (dim_has_data(dim)) fail(ERROR_UNSUPPORTED, "a decision depends on a size from data");
  DimPool *pool = pool_of(dim);
  int64_t key[] = {kind, dim.constant, (intptr_t)dim.sum};
  if (narrow_range(kind, dim) || table_get(&pool->guarded, key, sizeof key)) return;
  table_put(pool->arena, &pool->guarded, key, sizeof key, pool);
  LIST_PUSH(pool->arena, &pool->guards, (Guard){kind, dim});
}

bool dim_decide_eq(Dim a, Dim b) {
  if (a.sum == b.sum) return a.constant == b.constant;
  Interval x = dim_interval(a), y = dim_interval(b);
  if (x.high < y.low || y.high < x.low) return false;
  Dim difference = dim_sub(a, b);
  bool equal = dim_hint(difference) == 0;
  int64_t low = dim_low(difference), high = dim_high(difference);
  if (equal ? low != high : low <= 0 && high >= 0) add_guard(equal ? GUARD_ZERO : GUARD_NONZERO, difference);
  return equal;
}

bool dim_decide_le(Dim a, Dim b) {
  if (a.sum == b.sum) return a.constant <= b.constant;
  bool holds = dim_hint(a) <= dim_hint(b);
  Dim smaller = holds ? a : dim_plus(b, 1), larger = holds ? b : a;
  if (!dim_proves_le(smaller, larger)) add_guard(GUARD_NONNEGATIVE, dim_sub(larger, smaller));
  return holds;
}

bool dim_expect_le(Dim a, Dim b) {
  bool holds = dim_hint(a) <= dim_hint(b);
  Dim margin = holds ? dim_sub(b, a) : dim_sub(a, dim_plus(b, 1));
  if (dim_low(margin) >= 0 || dim_has_data(margin) || !pool_of(margin)->takes_preferences) return holds;
  DimPool *pool = pool_of(margin);
  for (int i = 0; i < pool->preferences.count; i++)
    if (dim_same(pool->preferences.items[i], margin)) return holds;
  LIST_PUSH(pool->arena, &pool->preferences, margin);
  return holds;
}

bool dim_prefer_le(Dim a, Dim b) {
  bool may_prefer = a.sum != b.sum && pool_of(a.sum ? a : b)->takes_preferences;
  return may_prefer ? dim_expect_le(a, b) : dim_decide_le(a, b);
}

bool dim_decide_eq_or(Dim a, Dim b, bool otherwise) {
  if (a.sum == b.sum || (!dim_has_data(a) && !dim_has_data(b))) return dim_decide_eq(a, b);
  return otherwise && !dim_proves_le(dim_plus(a, 1), b) && !dim_proves_le(dim_plus(b, 1), a);
}

bool dim_decide_le_or(Dim a, Dim b, bool otherwise) {
  if (!dim_has_data(a) && !dim_has_data(b)) return dim_decide_le(a, b);
  return otherwise ? !dim_proves_le(dim_plus(b, 1), a) : dim_proves_le(a, b);
}

Dim dim_decide_min(Dim a, Dim b) {
  return dim_has_data(a) || dim_has_data(b) ? dim_min(a, b) : dim_decide_le(a, b) ? a : b;
}
Dim dim_decide_max(Dim a, Dim b) {
  return dim_has_data(a) || dim_has_data(b) ? dim_max(a, b) : dim_decide_le(b, a) ? a : b;
}

int64_t dim_specialize(Dim dim) {
  int64_t value = dim_hint(dim);
  dim_decide_eq(dim, dim_const(value));
  return value;
}
