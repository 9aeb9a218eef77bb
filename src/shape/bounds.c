// Bounds of dimensions: intervals, sharpened by eliminating one atom at a time.
#include "shape/pool.h"

static Interval interval_mul(Interval a, Interval b) {
  int64_t corners[] = {saturating_mul(a.low, b.low), saturating_mul(a.low, b.high), saturating_mul(a.high, b.low),
                       saturating_mul(a.high, b.high)};
  Interval result = {corners[0], corners[0]};
  for (int i = 1; i < COUNT_OF(corners); i++)
    result = (Interval){MIN(result.low, corners[i]), MAX(result.high, corners[i])};
  if (result.low == -INT64_MAX) result.low = INT64_MIN;
  return result;
}

Interval dim_interval(Dim dim) {
  Interval sum = {dim.constant, dim.constant};
  for (int i = 0; dim.sum && i < dim.sum->count; i++) {
    DimTerm term = dim.sum->terms[i];
    Interval range = {term.factor, term.factor};
    for (int j = 0; j < term.product->count; j++)
      range = interval_mul(range, (Interval){term.product->atoms[j]->low, term.product->atoms[j]->high});
    sum.low = sum.low == INT64_MIN || range.low == INT64_MIN ? INT64_MIN : saturating_add(sum.low, range.low);
    sum.high = sum.high == INT64_MAX || range.high == INT64_MAX ? INT64_MAX : saturating_add(sum.high, range.high);
  }
  return sum;
}

Interval operation_interval(DimAtomKind kind, Dim a, Dim b) {
  Interval x = {dim_low(a), dim_high(a)}, y = dim_interval(b);
  if (kind == ATOM_MIN) return (Interval){MIN(x.low, y.low), MIN(x.high, y.high)};
  if (kind == ATOM_MAX) return (Interval){MAX(x.low, y.low), MAX(x.high, y.high)};
  y = (Interval){MAX(y.low, 1), MAX(y.high, 1)};
  return (Interval){x.low == INT64_MIN ? x.low : floor_div(x.low, x.low < 0 ? y.low : y.high),
                    x.high == INT64_MAX ? x.high : floor_div(x.high, x.high < 0 ? y.high : y.low)};
}

// Operands are older than their atom and extents hold no index, so this order never meets an atom twice.
static const DimAtom *outermost_atom(Dim dim) {
  const DimAtom *best = dim.sum->terms[0].product->atoms[0];
  for (int i = 0; i < dim.sum->count; i++) {
    for (int j = 0; j < dim.sum->terms[i].product->count; j++) {
      const DimAtom *atom = dim.sum->terms[i].product->atoms[j];
      if (atom->has_index != best->has_index ? atom->has_index : atom->id > best->id) best = atom;
    }
  }
  return best;
}

static int term_count(Dim dim) { return dim.sum ? dim.sum->count : 0; }

// Finds x / m in `rest`, for the largest m that divides the constant divisor of `quotient`, x / n.
static Dim finer_quotient(const DimAtom *quotient, Dim rest, Dim *divisor) {
  Dim best = quotient->a;
  *divisor = quotient->b;
  for (int i = 0; dim_is_const(quotient->b) && i < term_count(rest); i++) {
    const DimAtom *atom = rest.sum->terms[i].product->atoms[0];
    if (atom->kind != ATOM_DIV || !dim_same(atom->a, quotient->a) || !dim_is_const(atom->b)) continue;
    int64_t ratio = quotient->b.constant / atom->b.constant;
    if (quotient->b.constant % atom->b.constant || ratio >= divisor->constant) continue;
    best = dim_of_atom(atom);
    *divisor = dim_const(ratio);
  }
  return best;
}

// Where rest + coefficient * (x / n) hides a remainder, bounds it by writing n * (x / n) as x - r.
static bool bound_remainder(const DimAtom *atom, Dim coefficient, Dim rest, bool atom_high, Dim *bound) {
  Dim divisor;
  Dim numerator = finer_quotient(atom, rest, &divisor);
  Dim multiple = dim_const(0);
  if (dim_is_const(divisor)) {
    if (!dim_proves_multiple(coefficient, divisor.constant)) return false;
    multiple = dim_div(coefficient, divisor);
  } else {
    for (int i = 0; i < term_count(coefficient); i++) {
      Dim part;
      if (term_divide(coefficient.sum->terms[i], divisor.sum->terms[divisor.sum->count - 1], &part))
        multiple = dim_add(multiple, part);
    }
    if (!dim_same(dim_mul(multiple, divisor), coefficient)) return false;
  }
  Dim exact = dim_add(rest, dim_mul(multiple, numerator));
  *bound = atom_high ? exact : dim_sub(exact, dim_mul(multiple, dim_plus(divisor, -1)));
  return term_count(exact) < term_count(rest);
}

static Dim bound_indices(Dim dim, bool high);

// A bound on the atom in terms of older atoms.
static bool bound_atom(const DimAtom *atom, bool high, Dim *bound) {
  if (atom->kind == ATOM_INDEX && high && !dim_is(atom->a, 0)) {
    *bound = dim_plus(atom->a, -1);
    return true;
  }
  if (atom->kind == ATOM_DIV && atom->has_index && !dim_has_index(atom->b)) {
    Dim numerator = bound_indices(atom->a, high);
    if (!dim_has_index(numerator)) {
      *bound = dim_div(numerator, atom->b);
      return true;
    }
  }
  if (atom->kind == (high ? ATOM_MIN : ATOM_MAX)) {
    *bound = dim_has_index(atom->b) ? atom->a : atom->b;
    return true;
  }
  // Large bounds would overflow in products; the interval saturates instead.
  *bound = dim_const(high ? atom->high : atom->low);
  return bound->constant > -(1 << 20) && bound->constant < 1 << 20;
}

// Replaces dim by a bound that lacks its outermost atom.
static bool eliminate(Dim *dim, bool high) {
  const DimAtom *atom = outermost_atom(*dim);
  Dim coefficient, rest, bound;
  if (!dim_split_atom(*dim, atom, &coefficient, &rest)) return false;
  Interval sign = dim_interval(coefficient);
  if (sign.low < 0 && sign.high > 0) return false;
  bool atom_high = (sign.low >= 0) == high;
  if (atom->kind == ATOM_DIV && bound_remainder(atom, coefficient, rest, atom_high, &bound)) {
    *dim = bound;
    return true;
  }
  if (!bound_atom(atom, atom_high, &bound)) return false;
  *dim = dim_add(rest, dim_mul(coefficient, bound));
  return true;
}

// Still holds an index if one cannot be eliminated.
static Dim bound_indices(Dim dim, bool high) {
  while (dim_has_index(dim) && eliminate(&dim, high)) continue;
  return dim;
}

static bool has_huge_numbers(Dim dim) {
  const int64_t huge = (int64_t)1 << 40;
  for (int i = 0; i < term_count(dim); i++)
    if (dim.sum->terms[i].factor > huge || dim.sum->terms[i].factor < -huge) return true;
  return dim.constant > huge || dim.constant < -huge;
}

static int64_t bound(Dim dim, bool high) {
  int64_t best = high ? INT64_MAX : INT64_MIN;
  do {
    Interval range = dim_interval(dim);
    best = high ? MIN(best, range.high) : MAX(best, range.low);
  } while (dim.sum && !has_huge_numbers(dim) && eliminate(&dim, high));
  return best;
}

int64_t dim_low(Dim dim) { return bound(dim, false); }
int64_t dim_high(Dim dim) { return bound(dim, true); }

// Only sizes from data stay in minima and maxima at length; for the others a guard makes the choice.
static const DimAtom *data_extremum(Dim dim, DimAtomKind kind) {
  const DimAtom *atom = dim_as_atom(dim);
  return atom && atom->kind == kind && atom->has_data && atom->nested < 16 ? atom : NULL;
}

bool dim_proves_le(Dim a, Dim b) {
  if (a.sum == b.sum) return a.constant <= b.constant;
  const DimAtom *least = data_extremum(a, ATOM_MIN), *most = data_extremum(b, ATOM_MAX);
  if (least && (dim_proves_le(least->a, b) || dim_proves_le(least->b, b))) return true;
  if (most && (dim_proves_le(a, most->a) || dim_proves_le(a, most->b))) return true;
  Interval x = dim_interval(a), y = dim_interval(b);
  if (x.high <= y.low) return true;
  return !has_huge_numbers(a) && !has_huge_numbers(b) && dim_low(dim_sub(b, a)) >= 0;
}
