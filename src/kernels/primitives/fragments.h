// AsyncCopies into shared memory, and the subgroup's matrix instructions, on any card that has them.
#ifndef TERCEL_KERNELS_PRIMITIVES_FRAGMENTS_H
#define TERCEL_KERNELS_PRIMITIVES_FRAGMENTS_H

#include "kernels/core/gen.h"

// 16-byte copies from global to shared memory. Without asynchronous copies they wait in registers until committed.
typedef struct AsyncCopies {
  Gen *gen;
  LIST(Val) held; // triples: shared byte, first word, condition
} AsyncCopies;

void async_copy(AsyncCopies *copies, Val shared_byte, KirAddress from, Val mask); // zeros where masked
// Where `condition` is false, the thread writes nothing.
void async_copy_if(AsyncCopies *copies, Val condition, Val shared_byte, KirAddress from, Val mask);
void async_copies_commit(AsyncCopies *copies);
// Waits until at most `pending` commits are in flight, then for the whole group.
void async_copies_wait(const AsyncCopies *copies, int pending);

// Four 8x8 matrices of 16-bit elements; each lane gives the shared byte of one row. Returns the first of four words.
Val ldmatrix_x4(KirBuilder *k, Val shared_byte, bool transposed);
// Tensor cores cut float32 short, which would shrink every product a little. This makes them round the word instead.
static inline Val round_for_tf32(KirBuilder *k, DType type, Val word) {
  enum { TF32_HALF_ULP = 0x1000 };
  return type == DT_F32 ? k_plus(k, word, TF32_HALF_ULP) : word;
}
// Adds a product that is 32 bytes deep to four sums: `a` holds four words and `b` two.
void warp_mma(KirBuilder *k, Var sums, DType type, const Val *a, const Val *b);

#endif
