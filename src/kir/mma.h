// The tensor-core instructions of PTX as data: their shapes, types, requirements and fragment layouts.
//
// The verifier, the PTX printer and the generators' index arithmetic all read this table. The interpreter takes only
// the shapes and types from it and follows the PTX manual for the layouts, so a wrong layout here gives wrong products
// there. A new instruction is a new row, with its element types in the printer's and the interpreter's decoders.
#ifndef TERCEL_KIR_MMA_H
#define TERCEL_KIR_MMA_H

#include "kir/kir.h"

enum { MMA_LANE_BITS = 5, MMA_REGISTER_BITS = 2 };

// An offset in a tile, in elements. It is (m, k) in A, (n, k) in B and (m, n) in the accumulator.
typedef struct MmaOffset {
  int row, column;
} MmaOffset;

// Which elements of a tile each lane of a warp holds. The layout is linear: each bit that is set in the number of the
// lane or of the register adds its own offset. A register holds `per_register` adjacent columns, the first in its low
// bits.
typedef struct FragmentLayout {
  int registers, per_register;
  MmaOffset lane_bits[MMA_LANE_BITS], register_bits[MMA_REGISTER_BITS];
} FragmentLayout;

typedef enum MmaKind {
  MMA_SYNC,  // one warp, with all operands in registers
  MMA_WGMMA, // four warps, each with a quarter of the rows; B is in shared memory, and A may be
} MmaKind;

typedef enum MmaFeature {
  MMA_NEEDS_TURING, // any tensor cores with ldmatrix
  MMA_NEEDS_AMPERE, // 32 bytes of K, bfloat16 and tf32
  MMA_NEEDS_FLOAT8,
  MMA_NEEDS_BLOCK_SCALES,
  MMA_NEEDS_WGMMA,
} MmaFeature;

typedef struct MmaInstruction {
  MmaKind kind;
  int m, n, k;                            // a wgmma repeats its accumulator layout along N, up to `max_n`
  DType a_type, b_type, accumulator_type; // a DT_F32 operand is read as tf32
  MmaFeature needs;
  const FragmentLayout *a, *b, *accumulator; // of one warp; a wgmma has no `b`
  int max_n;
  int ptx_version; // that introduced it, where that is later than its feature: 84 for PTX 8.4
  // Of a block-scaled instruction, or DT_NONE. The scales of a row of A or a column of B lie in the low bytes of a
  // word. Lanes 4 g and 4 g + 1 supply those of rows g and g + 8, and lane 4 g those of column g.
  DType scale_type;
} MmaInstruction;

int mma_count(void);
const MmaInstruction *mma_at(int index);
bool mma_is_available(const Target *target, const MmaInstruction *mma);
// The index of the deepest instruction of this kind for A's type that the target has, or -1. Without a target, all are
// considered.
int mma_find(const Target *target, MmaKind kind, DType a_type);
// The same for an mma.sync that sums in float16 or takes scales, which mma_find passes over.
int mma_find_form(const Target *target, DType a_type, DType accumulator_type, DType scale_type);
// Whether the instruction can be issued with this N.
bool mma_takes_n(const MmaInstruction *mma, int n);
// The first of the elements that a lane holds in a register.
MmaOffset fragment_offset(const FragmentLayout *layout, int lane, int register_index);

static inline const MmaInstruction *mma_of(const KirInstruction *instruction) {
  return mma_at(instruction->attributes.mma.index);
}
static inline int mma_scale_count(const MmaInstruction *mma) { return mma->k / scale_block_length(mma->scale_type); }
static inline KirType mma_register_type(const MmaInstruction *mma) { // of its accumulators
  return mma->accumulator_type == DT_F32 ? KIR_F32 : KIR_I32;
}
static inline int mma_accumulator_count(const MmaInstruction *mma, int n) {
  return mma->accumulator->registers * n / mma->n;
}

#endif
