// Builds the instructions of tensor cores and TMA, and the barriers that warp-specialised kernels use.
#include "kir/builder.h"
#include "kir/mma.h"

Val k_ldmatrix(KirBuilder *k, Val shared_byte, int count, bool is_transposed) {
  return kir_emit(k, KIR_LDMATRIX, KIR_I32, count, OPERANDS(shared_byte),
                  ATTRIBUTES(.ldmatrix = {.count = count, .is_transposed = is_transposed}));
}

enum { MAX_FRAGMENT_REGISTERS = 1 << MMA_REGISTER_BITS };

void k_mma(KirBuilder *k, int index, Var accumulators, const Val *a, const Val *b) {
  k_scaled_mma(k, index, accumulators, a, b, 0, 0);
}

void k_scaled_mma(KirBuilder *k, int index, Var accumulators, const Val *a, const Val *b, Val a_scales, Val b_scales) {
  const MmaInstruction *mma = mma_at(index);
  CHECK(mma->kind == MMA_SYNC);
  Val operands[2 * MAX_FRAGMENT_REGISTERS + 2];
  int count = 0;
  for (int i = 0; i < mma->a->registers; i++) operands[count++] = a[i];
  for (int i = 0; i < mma->b->registers; i++) operands[count++] = b[i];
  if (a_scales) operands[count++] = a_scales;
  if (b_scales) operands[count++] = b_scales;
  k_effect(k, KIR_MMA, count, operands, ATTRIBUTES(.mma = {.index = index, .accumulators = accumulators, .n = mma->n}));
}

void k_wgmma(KirBuilder *k, Wgmma wgmma) {
  enum { IGNORED_LEADING_BYTES = 16 }; // a K-major tile with a 128-byte swizzle has no leading offset
  Val operands[2 + MAX_FRAGMENT_REGISTERS] = {k_integer(k, KIR_BOOL, !wgmma.overwrites), wgmma.b_tile, wgmma.a_tile};
  int index = mma_find(kir_target(k), MMA_WGMMA, wgmma.type);
  int a_count = wgmma.a_tile ? 1 : mma_at(index)->a->registers;
  for (int i = 0; !wgmma.a_tile && i < a_count; i++) operands[2 + i] = wgmma.a_registers[i];
  k_effect(
      k, KIR_WGMMA, 2 + a_count, operands,
      ATTRIBUTES(.mma = {.index = index,
                         .accumulators = wgmma.accumulators,
                         .n = wgmma.n,
                         .a_is_transposed = wgmma.a_is_transposed,
                         .a_stride_bytes = wgmma.a_stride_bytes,
                         .b_is_transposed = wgmma.b_is_transposed,
                         .b_leading_bytes = wgmma.b_is_transposed ? wgmma.b_leading_bytes : IGNORED_LEADING_BYTES}));
}

void k_wgmma_wait(KirBuilder *k, int pending) {
  k_effect(k, KIR_WGMMA_WAIT, NO_OPERANDS, ATTRIBUTES(.pending = pending));
}

void k_tma_load(KirBuilder *k, TmaLoad load) {
  CHECK(load.map >= 0 && load.map < kir_kernel(k)->maps.count);
  const KirTensorMap *map = &kir_kernel(k)->maps.items[load.map];
  CHECK(map->rank <= KIR_MAX_MAP_RANK);
  Val operands[2 + KIR_MAX_MAP_RANK + KIR_MAX_IM2COL_AXES] = {load.tile, load.barrier};
  int count = 2;
  for (int axis = 0; axis < map->rank; axis++) operands[count++] = load.coordinates[axis];
  for (int axis = 0; axis < kir_im2col_axes(map); axis++) operands[count++] = load.im2col_offsets[axis];
  k_effect(
      k, KIR_TMA_LOAD, count, operands,
      ATTRIBUTES(.tma = {.map = load.map, .multicast_mask = load.multicast_mask, .evicts_first = load.evicts_first}));
}

void k_tma_prefetch(KirBuilder *k, int map) { k_effect(k, KIR_TMA_PREFETCH, NO_OPERANDS, ATTRIBUTES(.tma.map = map)); }

void k_named_barrier_sync(KirBuilder *k, Val id, int threads) {
  k_effect(k, KIR_NAMED_BARRIER, OPERANDS(id), ATTRIBUTES(.barrier = {.threads = threads, .waits = true}));
}

void k_named_barrier_arrive(KirBuilder *k, Val id, int threads) {
  k_effect(k, KIR_NAMED_BARRIER, OPERANDS(id), ATTRIBUTES(.barrier = {.threads = threads, .waits = false}));
}
