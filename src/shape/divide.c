// Division, minimum and maximum of dimensions, simplified so that reshapes cancel.
#include "shape/pool.h"

static int64_t gcd(int64_t a, int64_t b) {
  while (b) {
    int64_t remainder = a % b;
    a = b;
    b = remainder;
  }
  return a < 0 ? -a : a;
}

// Splits dim into divisor * quotient + rest, taking only the terms that divide exactly.
static Dim take_multiples(Dim dim, int64_t divisor, Dim *rest) {
  Dim quotient = dim_const(floor_div(dim.constant, divisor));
  for (int i = 0; dim.sum && i < dim.sum->count; i++) {
    DimTerm term = dim.sum->terms[i];
    if (term.factor % divisor == 0)
      quotient = dim_add(quotient, dim_of_term((DimTerm){term.factor / divisor, term.product}));
  }
  *rest = dim_sub(dim, dim_times(quotient, divisor));
  return quotient;
}

// Whether dim / divisor is the same constant over the whole range of dim.
static bool has_fixed_quotient(Dim dim, int64_t divisor, int64_t *quotient) {
  int64_t low = dim_low(dim), high = dim_high(dim);
  *quotient = floor_div(low, divisor);
  return low != INT64_MIN && high != INT64_MAX && *quotient == floor_div(high, divisor);
}

static Dim divide_by_constant(Dim dim, int64_t divisor) {
  Dim rest;
  Dim quotient = take_multiples(dim, divisor, &rest);
  int64_t fixed;
  if (!rest.sum) return quotient;
  if (has_fixed_quotient(rest, divisor, &fixed)) return dim_plus(quotient, fixed);

  // Reading rows of n elements as rows of n - 1 skews them, as the shift of relative positions does:
  // ((n - 1) i + j + c) / n is i while j - i + c stays within a row.
  for (int i = 0; i < rest.sum->count; i++) {
    DimTerm term = rest.sum->terms[i];
    if (term.factor != divisor - 1 || !term.product->has_index) continue;
    Dim row = dim_of_term((DimTerm){1, term.product});
    if (has_fixed_quotient(dim_sub(rest, dim_times(row, divisor)), divisor, &fixed))
      return dim_plus(dim_add(quotient, row), fixed);
  }

  // (8 i + lane) / 64 is i / 8 while lane < 8.
  for (int i = 0; i < rest.sum->count; i++) {
    int64_t common = gcd(rest.sum->terms[i].factor, divisor);
    if (common == 1) continue;
    Dim fine;
    Dim coarse = take_multiples(rest, common, &fine);
    if (has_fixed_quotient(fine, common, &fixed))
      return dim_add(quotient, divide_by_constant(dim_plus(coarse, fixed), divisor / common));
  }

  // Swapping two digits of a position, as a transpose does, leaves terms such as 4 i - 63 (i / 16). Only what is left
  // of that factor after its multiples of the divisor can carry.
  for (int i = 0; i < rest.sum->count; i++) {
    DimTerm term = rest.sum->terms[i];
    if (term.factor > -divisor || term.product->count > 1 || term.product->atoms[0]->kind != ATOM_DIV ||
        !term.product->has_index)
      continue;
    Dim whole = dim_of_term((DimTerm){floor_div(term.factor, divisor), term.product});
    Dim reduced = dim_sub(rest, dim_times(whole, divisor));
    if (dim_low(reduced) >= 0 && (double)dim_high(reduced) < (double)dim_high(rest) - (double)dim_low(rest))
      return dim_add(dim_add(quotient, whole), divide_by_constant(reduced, divisor));
  }

  const DimAtom *inner = dim_as_atom((Dim){.sum = rest.sum});
  if (inner && inner->kind == ATOM_DIV && dim_is_const(inner->b)) {
    Dim numerator = dim_add(inner->a, dim_times(inner->b, rest.constant));
    return dim_add(quotient, dim_div(numerator, dim_times(inner->b, divisor)));
  }
  return dim_add(quotient, dim_operation(ATOM_DIV, rest, dim_const(divisor)));
}

static DimTerm leading_term(Dim dim) {
  DimTerm lead = dim.sum->terms[0];
  for (int i = 1; i < dim.sum->count; i++)
    if (dim.sum->terms[i].product->count >= lead.product->count) lead = dim.sum->terms[i];
  return lead;
}

static Dim long_divide(Dim dim, Dim divisor, Dim *rest) {
  DimTerm lead = leading_term(divisor);
  Dim quotient = dim_const(0), part;
  *rest = dim;
  for (int i = 0, rounds = 0; rest->sum && i < rest->sum->count && rounds < MAX_TERMS; i++) {
    if (!term_divide(rest->sum->terms[i], lead, &part)) continue;
    quotient = dim_add(quotient, part);
    *rest = dim_sub(*rest, dim_mul(part, divisor));
    i = -1;
    rounds++;
  }
  return quotient;
}

static bool is_remainder(Dim dim, Dim divisor) {
  return dim_is(dim, 0) || (dim_low(dim) >= 0 && dim_proves_le(dim_plus(dim, 1), divisor));
}

static Dim divide_by_symbolic(Dim dim, Dim divisor) {
  if (is_remainder(dim, divisor)) return dim_const(0);
  Dim rest;
  Dim quotient = long_divide(dim, divisor, &rest);
  if (is_remainder(rest, divisor)) return quotient;

  int64_t factor = divisor.constant;
  for (int i = 0; i < divisor.sum->count; i++) factor = gcd(divisor.sum->terms[i].factor, factor);
  if (factor > 1) return dim_div(divide_by_constant(dim, factor), divide_by_constant(divisor, factor));
  if (divisor.constant || divisor.sum->count > 1) return dim_operation(ATOM_DIV, dim, divisor);

  // (S i + j) / (B S) is i / B while j < S.
  DimTerm term = divisor.sum->terms[0];
  for (int i = 0; term.product->count > 1 && i < term.product->count; i++) {
    Dim atom = dim_of_atom(term.product->atoms[i]), fine, others;
    Dim coarse = long_divide(rest, atom, &fine);
    if (dim_low(atom) > 0 && is_remainder(fine, atom) && term_divide(term, atom.sum->terms[0], &others))
      return dim_add(quotient, dim_div(coarse, others));
  }
  return dim_add(quotient, dim_operation(ATOM_DIV, rest, divisor));
}

Dim dim_div(Dim a, Dim b) {
  if (b.sum) return divide_by_symbolic(a, b);
  if (b.constant <= 0) fail(ERROR_MODEL, "a size is divided by %lld", (long long)b.constant);
  return b.constant == 1 ? a : divide_by_constant(a, b.constant);
}

Dim dim_mod(Dim a, Dim b) { return dim_sub(a, dim_mul(b, dim_div(a, b))); }
Dim dim_ceil_div(Dim a, Dim b) { return dim_div(dim_add(a, dim_plus(b, -1)), b); }

static Dim extremum(DimAtomKind kind, Dim a, Dim b) {
  if (dim_proves_le(a, b)) return kind == ATOM_MIN ? a : b;
  if (dim_proves_le(b, a)) return kind == ATOM_MIN ? b : a;
  bool swap = !a.sum || (b.sum && b.sum->terms[0].product->id < a.sum->terms[0].product->id);
  return swap ? dim_operation(kind, b, a) : dim_operation(kind, a, b);
}

Dim dim_min(Dim a, Dim b) { return extremum(ATOM_MIN, a, b); }
Dim dim_max(Dim a, Dim b) { return extremum(ATOM_MAX, a, b); }
