// Integer expressions for sizes and indices: interned polynomials over atoms, so equal forms compare equal at once.
//
// A size is a symbol whose value is known only when a run is bound. It carries a hint: the value seen at compile time.
// Where dim_decide_* cannot prove an answer, they take it from the hints and record a guard in the pool, as PyTorch's
// symbolic shapes do. A compiled variant serves all sizes that pass its guards.
// A size from data has no value until its kernels have run, so a decision that would need a guard on it fails.
// An index is a loop variable in [0, extent). A remainder has no atom: x % n is x - n * (x / n).
#ifndef TERCEL_SHAPE_DIM_H
#define TERCEL_SHAPE_DIM_H

#include "base/text.h"

typedef struct DimPool DimPool;
typedef struct DimSum DimSum;

#ifdef __wasm__
// WebAssembly passes a structure through a copy on the stack, and a transparent union as its first member. That saves a
// thirtieth of the download.
typedef __int128 DimBits __attribute__((aligned(8)));
typedef union __attribute__((transparent_union)) Dim {
  DimBits bits;
  struct {
    int64_t constant;
    const DimSum *sum;
  };
} Dim;
#else
typedef struct Dim {
  int64_t constant;
  const DimSum *sum; // NULL in a constant
} Dim;
#endif

typedef enum DimAtomKind { ATOM_SIZE, ATOM_INDEX, ATOM_DIV, ATOM_MIN, ATOM_MAX } DimAtomKind;

typedef struct DimAtom {
  DimAtomKind kind;
  int id;     // unique in the pool
  int slot;   // of a size: its index among the values that dim_evaluate takes
  int nested; // how many atoms its operands have when written out
  bool has_index, has_data;
  Dim a, b; // the operands; of an index, `a` is the extent
  int64_t low, high, hint;
  const char *name;
  DimPool *pool;
  struct DimProduct *alone; // its product with nothing else, once that is interned
} DimAtom;

typedef struct DimProduct {
  int id, count;
  bool has_index;
  DimSum *alone; // the sum that is only this, once that is interned
  const DimAtom *atoms[];
} DimProduct;

typedef struct DimTerm {
  int64_t factor;
  const DimProduct *product;
} DimTerm;

struct DimSum {
  int count;
  bool has_index;
  DimTerm terms[];
};

DimPool *dim_pool_create(Arena *arena);
int dim_pool_size_count(const DimPool *pool);
int64_t dim_pool_hint(const DimPool *pool, int slot);
// The sizes must lie in their ranges too. Reads the pool only, so any thread may call it.
bool dim_pool_guards_hold(const DimPool *pool, const int64_t *sizes);
// A preference is a condition on which only speed depends. A pool records none until it is told to.
void dim_pool_take_preferences(DimPool *pool);
bool dim_pool_preferences_hold(const DimPool *pool, const int64_t *sizes);

static inline Dim dim_const(int64_t value) { return (Dim){.constant = value}; }
Dim dim_size(DimPool *pool, const char *name, int64_t hint, int64_t low, int64_t high); // takes the next slot
Dim dim_data_size(DimPool *pool, const char *name, Dim bound); // in [0, bound]; takes the next slot too
Dim dim_index(DimPool *pool, Dim extent);                      // a new variable each time
Dim dim_placeholder(DimPool *pool, int number); // an index of unknown extent, the same one for each number
Dim dim_of_atom(const DimAtom *atom);
Dim dim_of_term(DimTerm term);

// Overflow fails as a fault of the model.
Dim dim_add(Dim a, Dim b);
Dim dim_sub(Dim a, Dim b);
Dim dim_mul(Dim a, Dim b);
Dim dim_div(Dim a, Dim b); // rounds down; b is positive
Dim dim_mod(Dim a, Dim b);
Dim dim_ceil_div(Dim a, Dim b);
Dim dim_min(Dim a, Dim b);
Dim dim_max(Dim a, Dim b);
static inline Dim dim_plus(Dim a, int64_t b) { return dim_add(a, dim_const(b)); }
static inline Dim dim_times(Dim a, int64_t b) { return dim_mul(a, dim_const(b)); }
static inline Dim dim_round_up(Dim a, int64_t b) { return dim_times(dim_ceil_div(a, dim_const(b)), b); }
// Replaces each of the variables `from` by its counterpart in `to`, all at once.
Dim dim_substitute(Dim dim, int count, const Dim *from, const Dim *to);

// Queries that answer only what can be proved, and record no guard.
static inline bool dim_is_const(Dim dim) { return !dim.sum; }
static inline bool dim_is(Dim dim, int64_t value) { return !dim.sum && dim.constant == value; }
static inline bool dim_same(Dim a, Dim b) { return a.sum == b.sum && a.constant == b.constant; }
static inline bool dim_has_index(Dim dim) { return dim.sum && dim.sum->has_index; }
bool dim_has_data(Dim dim);
const DimAtom *dim_as_atom(Dim dim); // NULL unless the whole is one atom
int64_t dim_low(Dim dim);
int64_t dim_high(Dim dim);
bool dim_proves_le(Dim a, Dim b);
bool dim_proves_multiple(Dim dim, int64_t divisor);
bool dim_uses(Dim dim, Dim variable);
// Splits dim into rest + stride * variable, where neither part uses the variable. False if it has no such form.
bool dim_split_linear(Dim dim, Dim variable, Dim *stride, Dim *rest);

// Queries that answer for the hints, and record a guard where they have no proof. The operands must hold no index.
bool dim_decide_eq(Dim a, Dim b);
bool dim_decide_le(Dim a, Dim b);
static inline bool dim_decide_lt(Dim a, Dim b) { return !dim_decide_le(b, a); }
// The same, but these answer `otherwise` where the answer depends on a size from data.
bool dim_decide_eq_or(Dim a, Dim b, bool otherwise);
bool dim_decide_le_or(Dim a, Dim b, bool otherwise);
// One of the two, chosen under a guard, or the minimum or maximum itself where they have sizes from data.
Dim dim_decide_min(Dim a, Dim b);
Dim dim_decide_max(Dim a, Dim b);
int64_t dim_specialize(Dim dim);
// For a choice that is right at any size. Both record a preference. If the pool takes none, only the second guards.
bool dim_expect_le(Dim a, Dim b);
bool dim_prefer_le(Dim a, Dim b);

int64_t dim_hint(Dim dim);                           // no guard: for costs and messages only
int64_t dim_evaluate(Dim dim, const int64_t *sizes); // saturates; any thread may call it
void dim_print(Text *text, Dim dim);

#endif
