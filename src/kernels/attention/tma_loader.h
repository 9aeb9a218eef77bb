// Loads K and V by TMA for attention on mma.sync, on cards that have TMA but no wgmma. One thread starts the load of a
// whole key block, and an mbarrier for each stage counts its bytes, so no other thread spends time on addresses.
//
// A box is as wide as a padded row of shared memory, so the tile has the layout that cp.async would give it. Stages
// are freed by a barrier at the top of the loop. Releasing K and V through mbarriers of their own was slower, since
// the assembler cannot move the softmax across their branches.
#ifndef TERCEL_KERNELS_ATTENTION_TMA_LOADER_H
#define TERCEL_KERNELS_ATTENTION_TMA_LOADER_H

#include "kernels/attention/head_map.h"
#include "kernels/primitives/mbarrier.h"

typedef struct KvLoader {
  const AttentionKernel *a;
  HeadMap keys, values;
  MbarrierRing full;
} KvLoader;

bool kv_loader_accepts(const AttentionKernel *a);
// A barrier must come before other threads than the first use it.
KvLoader kv_loader_create(const AttentionKernel *a, int stages);
// Starts to load a key block for that iteration into the stage at that byte: K, and V right after it.
void kv_loader_start(const KvLoader *loader, Val iteration, Val block, Val stage);

#endif
