// What the compiler is told of NVIDIA cards.
#ifndef TERCEL_DEVICE_CUDA_TARGET_H
#define TERCEL_DEVICE_CUDA_TARGET_H

#include "target/target.h"

typedef struct CudaCard {
  int architecture; // 86
  int units, group_shared_bytes, unit_shared_bytes, unit_threads;
  int64_t cache_bytes;
} CudaCard;

// The record of a typical card: "sm_86". Fails with the known names.
Target cuda_target_named(const char *name);
// The card's own record, or with `forced` that of another card, which this one must be able to run.
Target cuda_target_of_card(const CudaCard *card, const char *forced);

#endif
