// The targets of NVIDIA cards. They come from a table, so a tool can plan for any card without a device or a driver.
#ifndef TERCEL_TARGET_NVIDIA_H
#define TERCEL_TARGET_NVIDIA_H

#include "target/target.h"

// What the driver reports of a card. The fields mean the same as in Target.
typedef struct NvidiaCard {
  int architecture;
  int sm_count, group_shared_bytes, sm_shared_bytes, sm_threads;
  int64_t l2_bytes;
} NvidiaCard;

// The target of a typical card of an architecture such as "sm_86". An unknown name fails with the known ones.
Target nvidia_target_named(const char *name);
// The card's own target. With `forced` it is the named target instead, with this card's SM count and L2 size; that
// fails if the card cannot run its kernels.
Target nvidia_target_of_card(const NvidiaCard *card, const char *forced);

// The sets of instructions that a card can do without. Each builds on the tensor cores, and the last on all others.
typedef enum NvidiaTier { TIER_FMA, TIER_TENSOR_CORES, TIER_TMA, TIER_FLOAT8, TIER_BLOCK_SCALES } NvidiaTier;

const char *nvidia_tier_name(NvidiaTier tier);
bool nvidia_has_tier(const Target *target, NvidiaTier tier);
void nvidia_give_up(Target *target, NvidiaTier tier); // and those that build on it

#endif
