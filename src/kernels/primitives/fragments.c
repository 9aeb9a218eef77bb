// cp.async with its fallback, and mma.sync with the lane maps that follow from the layouts of kir/mma.h.
#include "kernels/primitives/fragments.h"

#include "narrow_float.h"

#include "kir/mma.h"

void async_copy(AsyncCopies *copies, Val shared_byte, KirAddress from, Val mask) {
  async_copy_if(copies, 0, shared_byte, from, mask);
}

void async_copy_if(AsyncCopies *copies, Val condition, Val shared_byte, KirAddress from, Val mask) {
  Gen *gen = copies->gen;
  if (gen->target->has_cp_async) {
    if (condition) k_if(gen->k, condition);
    k_copy_async(gen->k, shared_byte, from, VECTOR_BYTES, mask);
    if (condition) k_end(gen->k);
    return;
  }
  Val words = k_load(gen->k, from, VECTOR_BYTES, k_both(gen->k, condition, mask));
  LIST_PUSH(gen->arena, &copies->held, ((HeldCopy){shared_byte, words, condition}));
}

void async_copies_commit(AsyncCopies *copies) {
  KirBuilder *k = copies->gen->k;
  if (copies->gen->target->has_cp_async) k_do(k, KIR_COPY_COMMIT);
  for (int i = 0; i < copies->held.count; i++) {
    HeldCopy copy = copies->held.items[i];
    k_store(k, k_shared_at(copy.shared_byte), VECTOR_BYTES,
            (Val[]){copy.words, copy.words + 1, copy.words + 2, copy.words + 3}, copy.condition);
  }
  copies->held.count = 0;
}

void async_copies_wait(const AsyncCopies *copies, int pending) {
  if (copies->gen->target->has_cp_async)
    k_effect(copies->gen->k, KIR_COPY_WAIT, NO_OPERANDS, ATTRIBUTES(.pending = pending));
  k_do(copies->gen->k, KIR_BARRIER);
}

Val ldmatrix_x4(KirBuilder *k, Val shared_byte, bool transposed) { return k_ldmatrix(k, shared_byte, 4, transposed); }

// The instruction whose fragments warp_mma takes, whether or not the target has it.
static const MmaInstruction *full_mma(DType type) { return mma_at(mma_find(NULL, MMA_SYNC, type)); }

// The register of a fragment that holds the element at this offset in lane 0.
static int register_at(const FragmentLayout *layout, int row, int column) {
  for (int i = 0; i < layout->registers; i++) {
    MmaOffset offset = fragment_offset(layout, 0, i);
    if (offset.row == row && offset.column == column) return i;
  }
  fail(ERROR_INTERNAL, "internal error: no register of the fragment starts at (%d, %d)", row, column);
}

static void multiply_in_pieces(KirBuilder *k, Var accumulators, DType type, DType sum_type, const Val *a,
                               const Val *b) {
  int index = mma_find_form(kir_target(k), type, sum_type, DT_NONE);
  const MmaInstruction *full = mma_at(mma_find_form(NULL, type, sum_type, DT_NONE)), *own = mma_at(index);
  for (int depth = 0; depth < full->k; depth += own->k)
    for (int row = 0; row < full->m; row += own->m)
      k_mma(k, index, accumulators + register_at(full->accumulator, row, 0), a + register_at(full->a, row, depth),
            b + register_at(full->b, 0, depth));
}

void warp_mma(KirBuilder *k, Var accumulators, DType type, const Val *a, const Val *b) {
  enum { E8M0_ONE = 127 };
  // An RTX 50 runs float8 at its full rate only through the block-scaled instruction.
  int scaled = mma_find_form(kir_target(k), type, DT_F32, DT_F8E8M0);
  if (scaled >= 0)
    k_scaled_mma(k, scaled, accumulators, a, b, k_int(k, E8M0_ONE), k_int(k, E8M0_ONE));
  else
    multiply_in_pieces(k, accumulators, type, full_mma(type)->accumulator_type, a, b);
}

void warp_mma_into_halves(KirBuilder *k, Var accumulators, const Val *a, const Val *b) {
  multiply_in_pieces(k, accumulators, DT_F16, DT_F16, a, b);
}

Val halves_of(KirBuilder *k, DType type, double value) {
  return k_int(k, (int32_t)((type == DT_F16 ? f16_from_float : bf16_from_float)((float)value) * (uint32_t)BOTH_HALVES));
}

Val fma_halves(KirBuilder *k, DType type, Val a, Val b, Val c) {
  return kir_emit(k, KIR_FMA_HALVES, KIR_I32, 1, OPERANDS(a, b, c), ATTRIBUTES(.packed.type = type));
}

// The sum of the weights of the bits that are set in `lane`. A run of bits whose weights double is one bit field.
static Val weigh_lane_bits(KirBuilder *k, Val lane, const int weights[MMA_LANE_BITS]) {
  Val sum = 0;
  for (int end = MMA_LANE_BITS, first; end > 0; end = first) {
    first = end - 1;
    if (!weights[first]) continue;
    while (first && 2 * weights[first - 1] == weights[first]) first--;
    Val field = k_over(k, lane, 1 << first);
    if (end < MMA_LANE_BITS) field = k_modulo(k, field, 1 << (end - first));
    field = k_times(k, field, weights[first]);
    sum = sum ? k_add(k, sum, field) : field;
  }
  return sum ? sum : k_int(k, 0);
}

// Lane 8 * i + r addresses row r of matrix i, and matrix i fills register i. So the lane's two high bits move as the
// register's two bits do in the layout.
LdmatrixLane ldmatrix_lane(KirBuilder *k, LdmatrixTile tile, DType type, Val lane) {
  const MmaInstruction *mma = full_mma(type);
  MmaOffset matrices[] = {mma->a->register_bits[0], mma->a->register_bits[1]};
  if (tile != LDMATRIX_A && tile != LDMATRIX_A_TRANSPOSED) {
    matrices[0] = mma->b->register_bits[0];
    matrices[1] = (MmaOffset){mma->n, 0};
  }
  bool is_transposed = tile == LDMATRIX_A_TRANSPOSED || tile == LDMATRIX_B_PAIR_TRANSPOSED;
  CHECK(!is_transposed || dtype_is_half(type));
  int rows[MMA_LANE_BITS] = {1, 2, 4}, vectors[MMA_LANE_BITS] = {0};
  for (int i = 0; i < COUNT_OF(matrices); i++) {
    rows[3 + i] = is_transposed ? matrices[i].column : matrices[i].row;
    vectors[3 + i] = (is_transposed ? matrices[i].row : matrices[i].column) * dtype_size(type) / VECTOR_BYTES;
  }
  Val row = weigh_lane_bits(k, lane, rows);
  return (LdmatrixLane){row, weigh_lane_bits(k, lane, vectors)};
}

Val ldmatrix_tile(KirBuilder *k, LdmatrixTile tile, DType type, Val shared_byte, int pitch) {
  bool is_transposed = tile == LDMATRIX_B_PAIR_TRANSPOSED;
  if (kir_target(k)->has_fragments)
    return kir_emit(k, KIR_LDMATRIX, KIR_I32, 4, OPERANDS(shared_byte),
                    ATTRIBUTES(.ldmatrix = {4, is_transposed, pitch, tile == LDMATRIX_B_PAIR}));
  LdmatrixLane lane = ldmatrix_lane(k, tile, type, k_modulo(k, k_thread(k), WARP_SIZE));
  Val offset = k_add(k, k_times(k, lane.row, pitch), k_times(k, lane.vector, VECTOR_BYTES));
  return ldmatrix_x4(k, k_add(k, offset, shared_byte), is_transposed);
}

AccumulatorLane accumulator_lane(KirBuilder *k, DType type, Val lane) {
  const FragmentLayout *layout = full_mma(type == DT_F64 ? DT_F32 : type)->accumulator;
  int rows[MMA_LANE_BITS], pairs[MMA_LANE_BITS];
  for (int bit = 0; bit < MMA_LANE_BITS; bit++) {
    rows[bit] = layout->lane_bits[bit].row;
    pairs[bit] = layout->lane_bits[bit].column / 2;
  }
  Val row = weigh_lane_bits(k, lane, rows);
  return (AccumulatorLane){row, weigh_lane_bits(k, lane, pairs)};
}
