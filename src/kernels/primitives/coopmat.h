// Cooperative matrices, whose layout in registers is opaque.
#ifndef TERCEL_KERNELS_PRIMITIVES_COOPMAT_H
#define TERCEL_KERNELS_PRIMITIVES_COOPMAT_H

#include "kernels/core/evaluator.h"

// Declares `count` matrices of one form, and returns the index of the first.
int coopmat_declare(Gen *gen, KirCoopmat form, int count);
int coopmat_declare_workgroup(Gen *gen, DType type, int rows, int columns, KirCoopmatUse use);
void coopmat_fill(KirBuilder *k, int matrix, double value);
// `op` is KIR_COOPMAT_LOAD or KIR_COOPMAT_STORE. `vector` and `stride` count 16-byte vectors of shared memory.
void coopmat_move(KirBuilder *k, KirOp op, int matrix, Val vector, int stride, bool is_column_major);
void coopmat_multiply(KirBuilder *k, int accumulator, int a, int b);
void coopmat_scale(KirBuilder *k, int matrix, int factors); // element by element
void coopmat_add(KirBuilder *k, int matrix, int terms);
// Fills each row of `to` with the KIR_ADD or KIR_MAX of that row of `from`, or with KIR_SELECT any of its elements.
void coopmat_reduce_rows(KirBuilder *k, int to, int from, KirOp op);
void coopmat_convert(KirBuilder *k, int to, int from);

typedef struct SliceAxis {
  Val size, stride, first;
  int length;
} SliceAxis;

// A 2D slice of a tensor in global memory. The last axis is contiguous, and its rows are aligned to 16 bytes.
typedef struct Slice {
  KirAddress start;
  SliceAxis axes[2];
  unsigned flags; // KirSliceFlags
} Slice;

// `op` is KIR_COOPMAT_LOAD_SLICE or KIR_COOPMAT_STORE_SLICE.
void coopmat_move_slice(KirBuilder *k, KirOp op, int matrix, Slice slice);

typedef struct CodedElement {
  Val word, line, word_place, place;
} CodedElement;

// Loads from words of KIR_DECODED_ELEMENTS each. Opens a block that runs for each element, up to coopmat_yield.
CodedElement coopmat_decode_slice(KirBuilder *k, int matrix, Slice slice);

typedef struct MatrixElement {
  Val row, column, values[3];
} MatrixElement;

// Opens a block that runs for each element, up to coopmat_yield.
MatrixElement coopmat_each(KirBuilder *k, int to, int count, const int *sources);
void coopmat_yield(KirBuilder *k, Val value);

// Whether a body's one store can take a whole matrix of its last two axes. Gives the index at their origin.
bool body_stores_slices(const Body *body, Dim *origin, Dim *row_stride);
// Ends a block of coopmat_each with the body at this point: with `by_slice` its value is yielded, and otherwise stored.
void coopmat_yield_body(Gen *gen, const Point *point, bool by_slice);
void coopmat_store_result(Gen *gen, int accumulator, Slice slice); // in the type of the body's one store

#endif
