// Finds the key blocks in which float16 parts, with one scale for each row of V, would cost a column its accuracy.
//
// Any data has a few elements far below their row's largest, and what they lose is nothing beside the rest of their
// column. So the rows vote: an ordinary one against, a row of zeros not at all, and one with a small element in favour,
// the more so the smaller that is. A block whose sum is positive takes warp_tile_add_pv_by_fma.
#ifndef TERCEL_KERNELS_ATTENTION_SMALL_VALUES_H
#define TERCEL_KERNELS_ATTENTION_SMALL_VALUES_H

#include "kernels/core/gen.h"

// A lane's share of a row of V.
typedef struct ValueRow {
  const Val *values;
  int count;
  int first_distance, end_distance; // between the lanes of the row, as powers of two
  Val scale;
  int parts;
  Val exists;    // no value stands for true
  Val is_padded; // whether the values from `unpadded` on lie past the last column; no value stands for false
  int unpadded;
} ValueRow;

// The whole warp takes part in both.
Var small_values_vote(Gen *gen, const ValueRow *rows, int count); // a KIR_I32 for each row, which a byte holds
// The votes lie `pitch` bytes apart in shared memory.
Val small_values_matter(Gen *gen, DType type, Val first_byte, int pitch, int rows);

#endif
