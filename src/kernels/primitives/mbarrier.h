// Rings of mbarriers that guard the stages of a pipeline, and the split of a group into producer and consumer
// warpgroups (warp specialisation).
#ifndef TERCEL_KERNELS_PRIMITIVES_MBARRIER_H
#define TERCEL_KERNELS_PRIMITIVES_MBARRIER_H

#include "kernels/core/gen.h"

enum { MBARRIER_BYTES = 8, WARPGROUP_THREADS = 128, WGMMA_M = 64, WGMMA_K_BYTES = 32 };
enum { SPARE_WARPS = WARPGROUP_THREADS / WARP_SIZE - 1 }; // of a producer warpgroup

// Iteration i of the pipeline uses barrier i % count, in phase i / count.
typedef struct MbarrierRing {
  KirBuilder *k;
  int first, count;  // first is a shared byte
  bool is_multicast; // a release reaches both groups of the cluster
} MbarrierRing;

MbarrierRing mbarrier_ring_declare(KirBuilder *k, int count);
void mbarrier_ring_init(const MbarrierRing *ring, int arrivals);
Val mbarrier_of(const MbarrierRing *ring, Val iteration);
// The first waits for the arrivals of this iteration. The second waits for those of the iteration that last used the
// same barrier, and returns at once in the first pass over the ring.
void mbarrier_wait(const MbarrierRing *ring, Val iteration);
void mbarrier_wait_previous(const MbarrierRing *ring, Val iteration);
void mbarrier_expect_tx(const MbarrierRing *ring, Val iteration, int bytes); // arrives, and expects these bytes
// Frees a stage: one lane of each warp arrives, if `condition` holds or is no value.
void mbarrier_release(const MbarrierRing *ring, Val iteration, Val condition);
// The same for a stage that the warp has loaded from, or stored to. TMA could otherwise overtake a load in flight.
void mbarrier_release_accessed(const MbarrierRing *ring, Val iteration);

// These open and close blocks for the caller, which emits each role's code in between:
//
//   roles_begin_producer()          if (warpgroup == consumers) { if (its first thread) {
//   roles_begin_second_producer()   } if (the first thread of its second warp) {           (optional)
//   roles_begin_spare_warps()       } if (any of its other warps) {                        (or else this)
//   roles_begin_consumers()         } } else {
//   k_end()                         }
//
// The first returns the warpgroup's index. If `registers` is not 0, the producer gives up enough registers for each
// consumer thread to have that many.
Val roles_begin_producer(KirBuilder *k, int consumers, int registers);
void roles_begin_second_producer(KirBuilder *k, int consumers);
Val roles_begin_spare_warps(KirBuilder *k, int consumers); // returns the thread's index among them
void roles_begin_consumers(KirBuilder *k, int registers);

#endif
