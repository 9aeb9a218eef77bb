// The parts of an mma.sync main loop: cp.async into shared memory, ldmatrix into fragments, and the MMA itself.
#ifndef TERCEL_KERNELS_PRIMITIVES_FRAGMENTS_H
#define TERCEL_KERNELS_PRIMITIVES_FRAGMENTS_H

#include "kernels/core/gen.h"

typedef struct HeldCopy {
  Val shared_byte, words, condition;
} HeldCopy;

// 16-byte copies from global to shared memory. Without cp.async they are held in registers until the commit.
typedef struct AsyncCopies {
  Gen *gen;
  LIST(HeldCopy) held;
} AsyncCopies;

void async_copy(AsyncCopies *copies, Val shared_byte, KirAddress from, Val mask); // zeros where masked
// Where `condition` is false, the thread writes nothing.
void async_copy_if(AsyncCopies *copies, Val condition, Val shared_byte, KirAddress from, Val mask);
void async_copies_commit(AsyncCopies *copies);
// Waits until at most `pending` commits are in flight, and then synchronises the group.
void async_copies_wait(const AsyncCopies *copies, int pending);

// What one ldmatrix_x4 loads, over 32 bytes of K.
typedef enum LdmatrixTile {
  LDMATRIX_A,                 // the A fragment, from 16 rows that run along K
  LDMATRIX_A_TRANSPOSED,      // the same from 16 rows that run along M, with `transposed`; for halves only
  LDMATRIX_B_PAIR,            // two B fragments that are adjacent along N, from 16 rows that run along K
  LDMATRIX_B_PAIR_TRANSPOSED, // the same from 16 rows that run along N, with `transposed`; for halves only
} LdmatrixTile;

// Where in that tile a lane points: a row, and a 16-byte vector within the row.
typedef struct LdmatrixLane {
  Val row, vector;
} LdmatrixLane;

LdmatrixLane ldmatrix_lane(KirBuilder *k, LdmatrixTile tile, DType type, Val lane);
// Loads four 8x8 matrices of 16-bit elements, each lane giving the shared byte of one row. Returns the first register.
Val ldmatrix_x4(KirBuilder *k, Val shared_byte, bool transposed);

// The same for a tile whose rows lie `pitch` bytes apart, from a byte that all lanes share. Vulkan has only this form.
Val ldmatrix_tile(KirBuilder *k, LdmatrixTile tile, DType type, Val shared_byte, int pitch);

// Tensor cores truncate float32 to tf32, which would bias every product toward zero. Adding half a unit makes it round.
static inline Val round_for_tf32(KirBuilder *k, DType type, Val word) {
  enum { TF32_HALF_ULP = 0x1000 };
  return type == DT_F32 ? k_plus(k, word, TF32_HALF_ULP) : word;
}

// Adds a 16x8 product over 32 bytes of K to four accumulators. `a` holds four registers and `b` two. On Turing this
// takes several smaller instructions.
void warp_mma(KirBuilder *k, Var accumulators, DType type, const Val *a, const Val *b);
// The same for float16, where the four sums are halves in two accumulators.
void warp_mma_into_halves(KirBuilder *k, Var accumulators, const Val *a, const Val *b);

// A lane holds the columns 2 * pair and 2 * pair + 1 of `row` in its first two accumulators, and the same columns of
// `row + 8` in the other two. Each warp of a wgmma has this layout too, for every 8 columns.
typedef struct AccumulatorLane {
  Val row, pair;
} AccumulatorLane;

AccumulatorLane accumulator_lane(KirBuilder *k, DType type, Val lane); // `type` is that of A

// Words that hold two halves of this type.
enum { BOTH_HALVES = 0x10001 };
Val halves_of(KirBuilder *k, DType type, double value);
Val fma_halves(KirBuilder *k, DType type, Val a, Val b, Val c);

#endif
