// The table of NVIDIA architectures, and the features that each has.
#include "target/nvidia.h"

#include <stdio.h>
#include <string.h>

#include "base/arena.h"

enum { KB = 1 << 10, MB = 1 << 20, HOPPER = 90, NEWER_CARD_PATH = 86, NEWEST_PTX_VERSION = 90 };

// One typical card of each architecture.
static const struct {
  const CardFamily *family;
  NvidiaCard card;
} CARDS[] = {
    {&FAMILY_TURING, {50, 5, 48 * KB, 64 * KB, 2048, 2 * MB}},
    {&FAMILY_TURING, {52, 16, 48 * KB, 96 * KB, 2048, 2 * MB}},
    {&FAMILY_TURING, {53, 2, 48 * KB, 64 * KB, 2048, 256 * KB}},
    {&FAMILY_TURING, {60, 56, 48 * KB, 64 * KB, 2048, 4 * MB}},
    {&FAMILY_TURING, {61, 20, 48 * KB, 96 * KB, 2048, 2 * MB}},
    {&FAMILY_TURING, {62, 2, 48 * KB, 64 * KB, 2048, 512 * KB}},
    {&FAMILY_TURING, {70, 80, 96 * KB, 96 * KB, 2048, 6 * MB}},
    {&FAMILY_TURING, {72, 8, 96 * KB, 96 * KB, 2048, 512 * KB}},
    {&FAMILY_TURING, {75, 40, 64 * KB, 64 * KB, 1024, 4 * MB}},
    {&FAMILY_AMPERE_SERVER, {80, 108, 163 * KB, 164 * KB, 2048, 40 * MB}},
    {&FAMILY_AMPERE, {86, 68, 99 * KB, 100 * KB, 1536, 5 * MB}},
    {&FAMILY_AMPERE_SERVER, {87, 16, 163 * KB, 164 * KB, 1536, 4 * MB}},
    {&FAMILY_ADA, {89, 76, 99 * KB, 100 * KB, 1536, 64 * MB}},
    {&FAMILY_HOPPER, {90, 132, 227 * KB, 228 * KB, 2048, 50 * MB}},
    {&FAMILY_BLACKWELL_SERVER, {100, 148, 227 * KB, 228 * KB, 2048, 126 * MB}},
    {&FAMILY_BLACKWELL_SERVER, {103, 148, 227 * KB, 228 * KB, 2048, 126 * MB}},
    {&FAMILY_BLACKWELL_SERVER, {110, 20, 227 * KB, 228 * KB, 1536, 32 * MB}},
    {&FAMILY_BLACKWELL, {120, 84, 99 * KB, 100 * KB, 1536, 64 * MB}},
    {&FAMILY_BLACKWELL, {121, 48, 99 * KB, 100 * KB, 1536, 24 * MB}},
};

static Target target_of(const CardFamily *family, const NvidiaCard *card) {
  int architecture = card->architecture;
  Target target = {
      .family = family,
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
      .has_float8 = architecture >= 89,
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
    Target target = target_of(CARDS[i].family, &CARDS[i].card);
    if (!strcmp(name, target.name) || (target.has_wgmma && !strcmp(name, "sm_90a"))) return target;
    length += (size_t)snprintf(known + length, sizeof known - length, "%s%s", i ? ", " : "", target.name);
  }
  fail(ERROR_ARGUMENT, "unknown target '%s'; the targets are %s", name, known);
}

// A card that is newer than the table gets the kernels of sm_86, which every later one runs.
static Target own_target(const NvidiaCard *card) {
  if (card->architecture < CARDS[0].card.architecture)
    fail(ERROR_DEVICE, "the card is sm_%d, and Tercel needs sm_%d or newer", card->architecture,
         CARDS[0].card.architecture);
  int row = 0;
  for (int i = 0; i < COUNT_OF(CARDS); i++) {
    int architecture = CARDS[i].card.architecture;
    if (architecture == card->architecture) return target_of(CARDS[i].family, card);
    if (architecture == NEWER_CARD_PATH) row = i;
  }
  NvidiaCard unknown = *card;
  unknown.architecture = NEWER_CARD_PATH;
  return target_of(CARDS[row].family, &unknown);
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
