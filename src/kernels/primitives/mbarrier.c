#include "kernels/primitives/mbarrier.h"

Mbarriers mbarriers_declare(KirBuilder *k, int count) {
  return (Mbarriers){k, k_shared(k, count * MBARRIER_BYTES, MBARRIER_BYTES), count, false};
}

void mbarriers_init(const Mbarriers *ring, int arrivals) {
  for (int i = 0; i < ring->count; i++)
    k_effect(ring->k, KIR_MBARRIER_INIT, OPERANDS(mbarrier_of(ring, k_int(ring->k, i))), IMMEDIATES(arrivals));
}

Val mbarrier_of(const Mbarriers *ring, Val turn) {
  return k_plus(ring->k, k_times(ring->k, k_modulo(ring->k, turn, ring->count), MBARRIER_BYTES), ring->first);
}

static void await_phase(const Mbarriers *ring, Val turn, int flip) {
  KirBuilder *k = ring->k;
  Val parity = k_with(k, KIR_XOR, k_modulo(k, k_over(k, turn, ring->count), 2), flip);
  k_effect(k, KIR_MBARRIER_WAIT, OPERANDS(mbarrier_of(ring, turn), parity), NO_IMMEDIATES);
}

void mbarrier_await(const Mbarriers *ring, Val turn) { await_phase(ring, turn, 0); }
void mbarrier_await_previous(const Mbarriers *ring, Val turn) { await_phase(ring, turn, 1); }

void mbarrier_expect(const Mbarriers *ring, Val turn, int bytes) {
  k_effect(ring->k, KIR_MBARRIER_ARRIVE, OPERANDS(mbarrier_of(ring, turn), k_int(ring->k, bytes), 0), NO_IMMEDIATES);
}

void mbarrier_release(const Mbarriers *ring, Val turn, Val condition) {
  KirBuilder *k = ring->k;
  Val lane = k_modulo(k, k_thread(k), SUBGROUP);
  k_if(k, k_both(k, ring->is_paired ? k_with(k, KIR_LT, lane, 2) : k_with(k, KIR_EQ, lane, 0), condition));
  k_effect(k, KIR_MBARRIER_ARRIVE, OPERANDS(mbarrier_of(ring, turn), 0, ring->is_paired ? lane : 0), NO_IMMEDIATES);
  k_end(k);
}

Val roles_begin_producer(KirBuilder *k, int consumers, int registers) {
  // Taken from one lane, so that the assembler knows that it is uniform.
  Val warpgroup = k_shuffle(k, k_over(k, k_thread(k), WARPGROUP), k_int(k, 0));
  k_if(k, k_with(k, KIR_EQ, warpgroup, consumers));
  int at_entry = kir_target(k)->sm_registers / WARPGROUP / (consumers + 1) / 8 * 8;
  if (registers)
    k_effect(k, KIR_SET_REGISTERS, NO_OPERANDS, IMMEDIATES(at_entry * (consumers + 1) - consumers * registers, 0));
  k_if(k, k_with(k, KIR_EQ, k_thread(k), (int64_t)consumers * WARPGROUP));
  return warpgroup;
}

void roles_begin_second_producer(KirBuilder *k, int consumers) {
  k_end(k);
  k_if(k, k_with(k, KIR_EQ, k_thread(k), (int64_t)consumers * WARPGROUP + SUBGROUP));
}

void roles_begin_consumers(KirBuilder *k, int registers) {
  k_end(k);
  k_else(k);
  if (registers) k_effect(k, KIR_SET_REGISTERS, NO_OPERANDS, IMMEDIATES(registers, 1));
}
