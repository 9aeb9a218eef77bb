// The table of NVIDIA architectures, and the features that each has.
#include "target/nvidia.h"

#include <stdio.h>
#include <string.h>

#include "base/arena.h"

enum { KB = 1 << 10, MB = 1 << 20, HOPPER = 90, NEWER_CARD_PATH = 86, NEWEST_PTX_VERSION = 90 };

// One typical card of each architecture.
static const NvidiaCard CARDS[] = {
    {50, 5, 48 * KB, 64 * KB, 2048, 2 * MB},        {52, 16, 48 * KB, 96 * KB, 2048, 2 * MB},
    {53, 2, 48 * KB, 64 * KB, 2048, 256 * KB},      {60, 56, 48 * KB, 64 * KB, 2048, 4 * MB},
    {61, 20, 48 * KB, 96 * KB, 2048, 2 * MB},       {62, 2, 48 * KB, 64 * KB, 2048, 512 * KB},
    {70, 80, 96 * KB, 96 * KB, 2048, 6 * MB},       {72, 8, 96 * KB, 96 * KB, 2048, 512 * KB},
    {75, 40, 64 * KB, 64 * KB, 1024, 4 * MB},       {80, 108, 163 * KB, 164 * KB, 2048, 40 * MB},
    {86, 68, 99 * KB, 100 * KB, 1536, 5 * MB},      {87, 16, 163 * KB, 164 * KB, 1536, 4 * MB},
    {89, 76, 99 * KB, 100 * KB, 1536, 64 * MB},     {90, 132, 227 * KB, 228 * KB, 2048, 50 * MB},
    {100, 148, 227 * KB, 228 * KB, 2048, 126 * MB}, {103, 148, 227 * KB, 228 * KB, 2048, 126 * MB},
    {110, 20, 227 * KB, 228 * KB, 1536, 32 * MB},   {120, 84, 99 * KB, 100 * KB, 1536, 64 * MB},
    {121, 48, 99 * KB, 100 * KB, 1536, 24 * MB},
};

static Target target_of(const NvidiaCard *card) {
  int architecture = card->architecture;
  Target target = {
      .architecture = architecture,
      .ptx_version = NEWEST_PTX_VERSION,
      .subgroup_size = 32,
      .max_threads = 1024,
      TYPICAL_REGISTER_FILE,
      .sm_count = card->sm_count,
      .group_shared_bytes = card->group_shared_bytes,
      .sm_shared_bytes = card->sm_shared_bytes,
      .sm_threads = card->sm_threads,
      .l2_bytes = card->l2_bytes,
      .mma_k = architecture >= 80   ? 16
               : architecture >= 75 ? 8
                                    : 0,
      .has_bf16 = architecture >= 80,
      .has_cp_async = architecture >= 80,
      .has_dependent_launch = architecture >= HOPPER,
      // Later cards have the first three too, but only the wgmma kernels use them.
      .has_mbarriers = architecture == HOPPER,
      .has_tma = architecture == HOPPER,
      .has_clusters = architecture == HOPPER,
      .has_wgmma = architecture == HOPPER,
  };
  snprintf(target.name, sizeof target.name, "sm_%d", architecture);
  return target;
}

Target nvidia_target_named(const char *name) {
  char known[COUNT_OF(CARDS) * 10];
  size_t length = 0;
  for (int i = 0; i < COUNT_OF(CARDS); i++) {
    Target target = target_of(&CARDS[i]);
    if (!strcmp(name, target.name) || (target.has_wgmma && !strcmp(name, "sm_90a"))) return target;
    length += (size_t)snprintf(known + length, sizeof known - length, "%s%s", i ? ", " : "", target.name);
  }
  fail(ERROR_ARGUMENT, "unknown target '%s'; the targets are %s", name, known);
}

// A card that is newer than the table gets the kernels of sm_86, which every later one runs.
static Target own_target(const NvidiaCard *card) {
  if (card->architecture < CARDS[0].architecture)
    fail(ERROR_DEVICE, "the card is sm_%d, and Tercel needs sm_%d or newer", card->architecture, CARDS[0].architecture);
  NvidiaCard record = *card;
  record.architecture = NEWER_CARD_PATH;
  for (int i = 0; i < COUNT_OF(CARDS); i++)
    if (CARDS[i].architecture == card->architecture) record.architecture = card->architecture;
  return target_of(&record);
}

Target nvidia_target_of_card(const NvidiaCard *card, const char *forced) {
  if (!forced) return own_target(card);
  Target target = nvidia_target_named(forced);
  if (target.architecture > card->architecture || (target.has_wgmma && card->architecture != HOPPER))
    fail(ERROR_DEVICE, "the card is sm_%d, which lacks instructions of target %s", card->architecture, target.name);
  if (target.group_shared_bytes > card->group_shared_bytes)
    fail(ERROR_DEVICE, "target %s needs %d KB of shared memory, and the card has %d KB", target.name,
         target.group_shared_bytes / KB, card->group_shared_bytes / KB);
  target.sm_count = card->sm_count;
  target.l2_bytes = card->l2_bytes;
  return target;
}
