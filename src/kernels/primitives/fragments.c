#include "kernels/primitives/fragments.h"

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
  LIST_PUSH(gen->arena, &copies->held, shared_byte);
  LIST_PUSH(gen->arena, &copies->held, words);
  LIST_PUSH(gen->arena, &copies->held, condition);
}

void async_copies_commit(AsyncCopies *copies) {
  KirBuilder *k = copies->gen->k;
  if (copies->gen->target->has_cp_async) k_do(k, KIR_COPY_COMMIT);
  for (int i = 0; i < copies->held.count; i += 3) {
    Val first = copies->held.items[i + 1];
    k_store(k, k_shared_at(copies->held.items[i]), VECTOR_BYTES, (Val[]){first, first + 1, first + 2, first + 3},
            copies->held.items[i + 2]);
  }
  copies->held.count = 0;
}

void async_copies_wait(const AsyncCopies *copies, int pending) {
  if (copies->gen->target->has_cp_async)
    k_effect(copies->gen->k, KIR_COPY_WAIT, NO_OPERANDS, ATTRIBUTES(.pending = pending));
  k_do(copies->gen->k, KIR_BARRIER);
}

Val ldmatrix_x4(KirBuilder *k, Val shared_byte, bool transposed) { return k_ldmatrix(k, shared_byte, 4, transposed); }

void warp_mma(KirBuilder *k, Var sums, DType type, const Val *a, const Val *b) {
  int depth = 32 / dtype_size(type);
  if (kir_target(k)->mma_k == 8) {
    k_effect(k, KIR_MMA, OPERANDS(a[0], a[1], b[0]),
             ATTRIBUTES(.mma = {.accumulators = sums, .type = type, .k = depth / 2}));
    k_effect(k, KIR_MMA, OPERANDS(a[2], a[3], b[1]),
             ATTRIBUTES(.mma = {.accumulators = sums, .type = type, .k = depth / 2}));
    return;
  }
  k_effect(k, KIR_MMA, OPERANDS(a[0], a[1], a[2], a[3], b[0], b[1]),
           ATTRIBUTES(.mma = {.accumulators = sums, .type = type, .k = depth}));
}
