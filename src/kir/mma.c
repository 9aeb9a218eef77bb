// The table of tensor-core instructions. The layouts are those of the PTX manual's "Matrix Fragments" sections.
#include "kir/mma.h"

// In every fragment, the four lanes of a quad share a row, each `step` columns after the last, and the eight quads take
// eight rows.
#define QUADS(step)                                                                                                    \
  {                                                                                                                    \
    {0, step}, {0, 2 * (step)}, {1, 0}, {2, 0}, { 4, 0 }                                                               \
  }

// Operand layouts depend only on `e`, the elements in a register. They are named by their rows and their bytes of K.
#define OPERAND_8X16(e) (&(const FragmentLayout){1, e, QUADS(e), {{0, 0}}})
#define OPERAND_8X32(e) (&(const FragmentLayout){2, e, QUADS(e), {{0, 4 * (e)}}})
#define OPERAND_16X16(e) (&(const FragmentLayout){2, e, QUADS(e), {{8, 0}}})
#define OPERAND_16X32(e) (&(const FragmentLayout){4, e, QUADS(e), {{8, 0}, {0, 4 * (e)}}})

static const FragmentLayout C_8X8 = {2, 1, QUADS(2), {{0, 1}}};
static const FragmentLayout C_16X8 = {4, 1, QUADS(2), {{0, 1}, {8, 0}}};
static const FragmentLayout C_HALF = {2, 2, QUADS(2), {{8, 0}}};

#define E4M3 DT_F8E4M3FN
#define E5M2 DT_F8E5M2
#define E2M1 DT_F4E2M1
#define E8M0 DT_F8E8M0
#define BLOCK_SCALED MMA_NEEDS_BLOCK_SCALES

// clang-format off
static const MmaInstruction TABLE[] = {
  // kind     m   n  k   A        B        C       needs             A layout          B layout         C layout max_n PTX scales
  {MMA_SYNC,  16, 8, 8,  DT_F16,  DT_F16,  DT_F32, MMA_NEEDS_TURING, OPERAND_16X16(2), OPERAND_8X16(2), &C_16X8, 8,   0,  0},
  {MMA_SYNC,  8,  8, 16, DT_I8,   DT_I8,   DT_I32, MMA_NEEDS_TURING, OPERAND_8X16(4),  OPERAND_8X16(4), &C_8X8,  8,   0,  0},
  {MMA_SYNC,  8,  8, 16, DT_U8,   DT_I8,   DT_I32, MMA_NEEDS_TURING, OPERAND_8X16(4),  OPERAND_8X16(4), &C_8X8,  8,   0,  0},
  {MMA_SYNC,  16, 8, 16, DT_F16,  DT_F16,  DT_F32, MMA_NEEDS_AMPERE, OPERAND_16X32(2), OPERAND_8X32(2), &C_16X8, 8,   0,  0},
  {MMA_SYNC,  16, 8, 16, DT_BF16, DT_BF16, DT_F32, MMA_NEEDS_AMPERE, OPERAND_16X32(2), OPERAND_8X32(2), &C_16X8, 8,   0,  0},
  {MMA_SYNC,  16, 8, 8,  DT_F32,  DT_F32,  DT_F32, MMA_NEEDS_AMPERE, OPERAND_16X32(1), OPERAND_8X32(1), &C_16X8, 8,   0,  0},
  {MMA_SYNC,  16, 8, 32, DT_I8,   DT_I8,   DT_I32, MMA_NEEDS_AMPERE, OPERAND_16X32(4), OPERAND_8X32(4), &C_16X8, 8,   0,  0},
  {MMA_SYNC,  16, 8, 32, DT_U8,   DT_I8,   DT_I32, MMA_NEEDS_AMPERE, OPERAND_16X32(4), OPERAND_8X32(4), &C_16X8, 8,   0,  0},
  {MMA_WGMMA, 64, 8, 16, DT_F16,  DT_F16,  DT_F32, MMA_NEEDS_WGMMA,  OPERAND_16X32(2), NULL,            &C_16X8, 256, 0,  0},
  {MMA_WGMMA, 64, 8, 16, DT_BF16, DT_BF16, DT_F32, MMA_NEEDS_WGMMA,  OPERAND_16X32(2), NULL,            &C_16X8, 256, 0,  0},
  {MMA_WGMMA, 64, 8, 8,  DT_F32,  DT_F32,  DT_F32, MMA_NEEDS_WGMMA,  OPERAND_16X32(1), NULL,            &C_16X8, 256, 0,  0},
  {MMA_WGMMA, 64, 8, 32, DT_I8,   DT_I8,   DT_I32, MMA_NEEDS_WGMMA,  OPERAND_16X32(4), NULL,            &C_16X8, 256, 0,  0},
  {MMA_WGMMA, 64, 8, 32, DT_U8,   DT_I8,   DT_I32, MMA_NEEDS_WGMMA,  OPERAND_16X32(4), NULL,            &C_16X8, 256, 84, 0},
  {MMA_SYNC,  16, 8, 32, E4M3,    E4M3,    DT_F32, MMA_NEEDS_FLOAT8, OPERAND_16X32(4), OPERAND_8X32(4), &C_16X8, 8,   84, 0},
  {MMA_SYNC,  16, 8, 32, E5M2,    E5M2,    DT_F32, MMA_NEEDS_FLOAT8, OPERAND_16X32(4), OPERAND_8X32(4), &C_16X8, 8,   84, 0},
  {MMA_WGMMA, 64, 8, 32, E4M3,    E4M3,    DT_F32, MMA_NEEDS_WGMMA,  OPERAND_16X32(4), NULL,            &C_16X8, 256, 0,  0},
  {MMA_WGMMA, 64, 8, 32, E5M2,    E5M2,    DT_F32, MMA_NEEDS_WGMMA,  OPERAND_16X32(4), NULL,            &C_16X8, 256, 0,  0},
  {MMA_SYNC,  16, 8, 8,  DT_F16,  DT_F16,  DT_F16, MMA_NEEDS_TURING, OPERAND_16X16(2), OPERAND_8X16(2), &C_HALF, 8,   0,  0},
  {MMA_SYNC,  16, 8, 16, DT_F16,  DT_F16,  DT_F16, MMA_NEEDS_AMPERE, OPERAND_16X32(2), OPERAND_8X32(2), &C_HALF, 8,   0,  0},
  {MMA_SYNC,  16, 8, 32, E4M3,    E4M3,    DT_F32, BLOCK_SCALED,     OPERAND_16X32(4), OPERAND_8X32(4), &C_16X8, 8,   87, E8M0},
  {MMA_SYNC,  16, 8, 32, E5M2,    E5M2,    DT_F32, BLOCK_SCALED,     OPERAND_16X32(4), OPERAND_8X32(4), &C_16X8, 8,   87, E8M0},
  {MMA_SYNC,  16, 8, 64, E2M1,    E2M1,    DT_F32, BLOCK_SCALED,     OPERAND_16X32(8), OPERAND_8X32(8), &C_16X8, 8,   87, E8M0},
  {MMA_SYNC,  16, 8, 64, E2M1,    E2M1,    DT_F32, BLOCK_SCALED,     OPERAND_16X32(8), OPERAND_8X32(8), &C_16X8, 8,   87, E4M3},
};
// clang-format on

int mma_count(void) { return COUNT_OF(TABLE); }

const MmaInstruction *mma_at(int index) {
  CHECK(index >= 0 && index < COUNT_OF(TABLE));
  return &TABLE[index];
}

bool mma_is_available(const Target *target, const MmaInstruction *mma) {
  if (target->has_fragments)
    return mma->kind == MMA_SYNC && mma->k == 16 && mma->a_type == DT_F16 && mma->accumulator_type == DT_F32;
  if (target->ptx_version < mma->ptx_version) return false;
  switch (mma->needs) {
  case MMA_NEEDS_TURING: return target->mma_k > 0;
  case MMA_NEEDS_AMPERE: return target->mma_k >= 16 && target->has_bf16;
  case MMA_NEEDS_FLOAT8: return target->has_float8;
  case MMA_NEEDS_BLOCK_SCALES: return target->has_block_scales;
  default: return target->has_wgmma;
  }
}

static int find(const Target *target, MmaKind kind, DType a_type, DType accumulator_type, DType scale_type) {
  int found = -1;
  for (int i = 0; i < COUNT_OF(TABLE); i++) {
    const MmaInstruction *mma = &TABLE[i];
    if (mma->kind != kind || mma->a_type != a_type || (target && !mma_is_available(target, mma))) continue;
    if (mma->accumulator_type != accumulator_type || mma->scale_type != scale_type) continue;
    if (found < 0 || mma->k > TABLE[found].k) found = i;
  }
  return found;
}

int mma_find(const Target *target, MmaKind kind, DType a_type) {
  return find(target, kind, a_type, dtype_is_byte(a_type) ? DT_I32 : DT_F32, DT_NONE);
}

int mma_find_form(const Target *target, DType a_type, DType accumulator_type, DType scale_type) {
  return find(target, MMA_SYNC, a_type, accumulator_type, scale_type);
}

bool mma_takes_n(const MmaInstruction *mma, int n) {
  if (n < mma->n || n > mma->max_n || n % mma->n) return false;
  return mma->accumulator_type != DT_I32 || n <= 24 || n % 16 == 0; // integer wgmma lacks the odd multiples beyond 24
}

static void add_bits(MmaOffset *sum, const MmaOffset *offsets, int count, int bits) {
  for (int i = 0; i < count; i++) {
    sum->row += (bits >> i & 1) * offsets[i].row;
    sum->column += (bits >> i & 1) * offsets[i].column;
  }
}

MmaOffset fragment_offset(const FragmentLayout *layout, int lane, int register_index) {
  MmaOffset offset = {0, 0};
  add_bits(&offset, layout->lane_bits, MMA_LANE_BITS, lane);
  add_bits(&offset, layout->register_bits, MMA_REGISTER_BITS, register_index);
  return offset;
}
