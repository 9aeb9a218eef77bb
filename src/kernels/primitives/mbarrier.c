// Emits the phases of mbarrier rings, and the branches and register budgets of warp specialisation.
#include "kernels/primitives/mbarrier.h"

MbarrierRing mbarrier_ring_declare(KirBuilder *k, int count) {
  return (MbarrierRing){k, k_shared(k, count * MBARRIER_BYTES, MBARRIER_BYTES), count, false};
}

void mbarrier_ring_init(const MbarrierRing *ring, int arrivals) {
  for (int i = 0; i < ring->count; i++)
    k_effect(ring->k, KIR_MBARRIER_INIT, OPERANDS(mbarrier_of(ring, k_int(ring->k, i))),
             ATTRIBUTES(.arrivals = arrivals));
}

Val mbarrier_of(const MbarrierRing *ring, Val iteration) {
  return k_plus(ring->k, k_times(ring->k, k_modulo(ring->k, iteration, ring->count), MBARRIER_BYTES), ring->first);
}

static void wait_for_phase(const MbarrierRing *ring, Val iteration, int flip) {
  KirBuilder *k = ring->k;
  Val parity = k_with(k, KIR_XOR, k_modulo(k, k_over(k, iteration, ring->count), 2), flip);
  k_effect(k, KIR_MBARRIER_WAIT, OPERANDS(mbarrier_of(ring, iteration), parity), NO_ATTRIBUTES);
}

void mbarrier_wait(const MbarrierRing *ring, Val iteration) { wait_for_phase(ring, iteration, 0); }
void mbarrier_wait_previous(const MbarrierRing *ring, Val iteration) { wait_for_phase(ring, iteration, 1); }

void mbarrier_expect_tx(const MbarrierRing *ring, Val iteration, int bytes) {
  k_effect(ring->k, KIR_MBARRIER_ARRIVE, OPERANDS(mbarrier_of(ring, iteration), k_int(ring->k, bytes), 0),
           NO_ATTRIBUTES);
}

void mbarrier_release(const MbarrierRing *ring, Val iteration, Val condition) {
  KirBuilder *k = ring->k;
  Val lane = k_modulo(k, k_thread(k), WARP_SIZE);
  k_if(k, k_both(k, ring->is_multicast ? k_with(k, KIR_LT, lane, 2) : k_with(k, KIR_EQ, lane, 0), condition));
  k_effect(k, KIR_MBARRIER_ARRIVE, OPERANDS(mbarrier_of(ring, iteration), 0, ring->is_multicast ? lane : 0),
           NO_ATTRIBUTES);
  k_end(k);
}

void mbarrier_release_accessed(const MbarrierRing *ring, Val iteration) {
  k_do(ring->k, KIR_ASYNC_FENCE);
  k_do(ring->k, KIR_SUBGROUP_BARRIER);
  mbarrier_release(ring, iteration, 0);
}

Val roles_begin_producer(KirBuilder *k, int consumers, int registers) {
  // The shuffle tells ptxas that the value is uniform across the warp.
  Val warpgroup = k_shuffle(k, k_over(k, k_thread(k), WARPGROUP_THREADS), k_int(k, 0));
  int producers = (int)ceil_div(kir_kernel(k)->threads, WARPGROUP_THREADS) - consumers;
  k_if(k,
       producers > 1 ? k_binary(k, KIR_LE, k_int(k, consumers), warpgroup) : k_with(k, KIR_EQ, warpgroup, consumers));
  int group_registers = kir_target(k)->sm_registers / MAX(kir_kernel(k)->groups_per_sm, 1);
  int at_entry = group_registers / WARPGROUP_THREADS / (consumers + producers) / 8 * 8;
  int left = (at_entry * (consumers + producers) - consumers * registers) / producers / 8 * 8;
  if (registers) k_effect(k, KIR_SET_REGISTERS, NO_OPERANDS, ATTRIBUTES(.registers = {.count = left, .raises = false}));
  k_if(k, k_with(k, KIR_EQ, k_thread(k), (int64_t)consumers * WARPGROUP_THREADS));
  return warpgroup;
}

void roles_begin_second_producer(KirBuilder *k, int consumers) {
  k_end(k);
  k_if(k, k_with(k, KIR_EQ, k_thread(k), (int64_t)consumers * WARPGROUP_THREADS + WARP_SIZE));
}

Val roles_begin_spare_warps(KirBuilder *k, int consumers) {
  k_end(k);
  Val first = k_int(k, (int64_t)consumers * WARPGROUP_THREADS + WARP_SIZE);
  k_if(k, k_binary(k, KIR_LE, first, k_thread(k)));
  return k_sub(k, k_thread(k), first);
}

void roles_begin_consumers(KirBuilder *k, int registers) {
  k_end(k);
  k_else(k);
  if (registers)
    k_effect(k, KIR_SET_REGISTERS, NO_OPERANDS, ATTRIBUTES(.registers = {.count = registers, .raises = true}));
}
