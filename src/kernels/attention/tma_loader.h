// Loads K and V by TMA for attention on mma.sync, on cards that have TMA but no wgmma.
//
// Each operand has a ring of stages that mbarriers guard, so the loop has no barrier of the whole thread block, and one
// warp's softmax overlaps another's products. The first thread starts each load half an iteration after its own warp
// has left the stage, by when the others have too:
//
//   first thread    load K(i + 1) |             |         | load V(i + 1) |
//   every warp                    | Q K'(i)     | softmax |               | P V(i)
//
// A box is as wide as a padded row of shared memory, so the tile has the layout that cp.async would give it.
#ifndef TERCEL_KERNELS_ATTENTION_TMA_LOADER_H
#define TERCEL_KERNELS_ATTENTION_TMA_LOADER_H

#include "kernels/attention/head_map.h"
#include "kernels/primitives/mbarrier.h"

typedef struct TmaRing {
  const AttentionKernel *a;
  HeadMap map;
  MbarrierRing full, empty;
  int first_byte, stage_bytes, box_bytes;
} TmaRing;

static inline int tma_rings_barrier_bytes(int stages) { return 4 * stages * MBARRIER_BYTES; }

bool tma_ring_can_load(const AttentionKernel *a);
// The stages lie `stage_bytes` apart from `first_byte` on. A barrier must come before other threads use the ring.
TmaRing tma_ring_create(const AttentionKernel *a, const AttentionOperand *operand, int stages, int first_byte,
                        int stage_bytes);
// Starts to load a key block for that iteration, if `condition` holds or is no value.
void tma_ring_load(const TmaRing *ring, Val iteration, Val block, Val condition);
void tma_ring_wait(const TmaRing *ring, Val iteration);
void tma_ring_release(const TmaRing *ring, Val iteration);

#endif
