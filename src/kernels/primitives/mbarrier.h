// Hopper's barriers in shared memory, and rings of them that guard stages.
#ifndef TERCEL_KERNELS_PRIMITIVES_MBARRIER_H
#define TERCEL_KERNELS_PRIMITIVES_MBARRIER_H

#include "kernels/core/gen.h"

enum { MBARRIER_BYTES = 8, WARPGROUP_THREADS = 128, WGMMA_M = 64, WGMMA_K_BYTES = 32 };

// Turn t uses barrier t % count.
typedef struct MbarrierRing {
  KirBuilder *k;
  int first, count;  // first is a shared byte
  bool is_multicast; // a release reaches both groups of the cluster
} MbarrierRing;

MbarrierRing mbarrier_ring_declare(KirBuilder *k, int count);
void mbarrier_ring_init(const MbarrierRing *ring, int arrivals);
Val mbarrier_of(const MbarrierRing *ring, Val turn);
// Waits for all arrivals of this turn, or of the turn that used its barrier before it, if there was one.
void mbarrier_wait(const MbarrierRing *ring, Val turn);
void mbarrier_wait_previous(const MbarrierRing *ring, Val turn);
void mbarrier_expect_tx(const MbarrierRing *ring, Val turn, int bytes); // arrives too
// One lane of each subgroup arrives, where `condition` holds or is no value.
void mbarrier_release(const MbarrierRing *ring, Val turn, Val condition);

// Splits the group by role, and returns the number of the warpgroup. What follows is for the one producer thread, up
// to roles_begin_consumers, which k_end closes. With `registers` above 0, the producer frees that many for consumers.
Val roles_begin_producer(KirBuilder *k, int consumers, int registers);
void roles_begin_second_producer(KirBuilder *k, int consumers); // a thread of the next subgroup
void roles_begin_consumers(KirBuilder *k, int registers);

#endif
