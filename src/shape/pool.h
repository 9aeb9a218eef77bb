// Internals shared by the files of the symbolic dimension algebra.
#ifndef TERCEL_SHAPE_POOL_H
#define TERCEL_SHAPE_POOL_H

#include "base/table.h"
#include "shape/dim.h"

enum { MAX_TERMS = 96, MAX_DEGREE = 24, MAX_WRITTEN_ATOMS = 1 << 15 };

typedef enum GuardKind { GUARD_ZERO, GUARD_NONZERO, GUARD_NONNEGATIVE } GuardKind;

typedef struct Guard {
  GuardKind kind;
  Dim dim;
} Guard;

struct DimPool {
  Arena *arena;
  Table atoms, products, sums, guarded;
  int atom_count, product_count;
  LIST(DimAtom *) sizes;
  LIST(Dim) placeholders;
  LIST(Guard) guards;
  bool takes_preferences;
  LIST(Dim) preferences; // each should not be negative
};

typedef struct Interval {
  int64_t low, high; // INT64_MIN and INT64_MAX stand for no bound
} Interval;

static inline DimPool *pool_of(Dim dim) { return dim.sum->terms[0].product->atoms[0]->pool; }

static inline int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }

static inline int64_t saturating_add(int64_t a, int64_t b) {
  int64_t sum;
  return __builtin_add_overflow(a, b, &sum) ? (a < 0 ? INT64_MIN : INT64_MAX) : sum;
}

static inline int64_t saturating_mul(int64_t a, int64_t b) {
  int64_t product;
  return __builtin_mul_overflow(a, b, &product) ? ((a < 0) != (b < 0) ? INT64_MIN : INT64_MAX) : product;
}

int dim_written_atoms(Dim dim); // the size of its expression tree, and so the cost of walking it
// The atom for a division, minimum or maximum, with no simplification.
Dim dim_operation(DimAtomKind kind, Dim a, Dim b);
// term / divisor, if every atom of the divisor is in the term and the factor divides.
bool term_divide(DimTerm term, DimTerm divisor, Dim *quotient);
// Splits dim into rest + coefficient * atom, looking only at the top level. False if the atom is raised to a power.
bool dim_split_atom(Dim dim, const DimAtom *atom, Dim *coefficient, Dim *rest);

Interval dim_interval(Dim dim);
Interval operation_interval(DimAtomKind kind, Dim a, Dim b);
int64_t operation_value(DimAtomKind kind, int64_t a, int64_t b);

#endif
