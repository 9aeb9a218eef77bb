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
      .has_mbarriers = architecture >= HOPPER,
      .has_tma = architecture >= HOPPER,
      .has_clusters = architecture >= HOPPER,
      .has_wgmma = architecture == HOPPER,
      .has_block_scales = family == &FAMILY_BLACKWELL,
      .is_specific = architecture >= HOPPER,
  };
  snprintf(target.name, sizeof target.name, "sm_%d", architecture);
  return target;
}

// The kernels of an RTX 50, as far as Hopper has their instructions.
static Target hopper_as_blackwell(const char *name) {
  Target target = nvidia_target_named("sm_120");
  target.architecture = HOPPER;
  target.has_block_scales = false;
  snprintf(target.name, sizeof target.name, "%s", name);
  return target;
}

Target nvidia_target_named(const char *name) {
  if (!strcmp(name, "sm_120_on_90")) return hopper_as_blackwell(name);
  char known[COUNT_OF(CARDS) * 10];
  size_t length = 0;
  for (int i = 0; i < COUNT_OF(CARDS); i++) {
    Target target = target_of(CARDS[i].family, &CARDS[i].card);
    if (!strcmp(name, target.name) || (target.has_wgmma && !strcmp(name, "sm_90a"))) return target;
    length += (size_t)snprintf(known + length, sizeof known - length, "%s%s", i ? ", " : "", target.name);
  }
  fail(ERROR_ARGUMENT, "unknown target '%s'; the targets are %s", name, known);
}

// The GTX 16 cards and their relatives are sm_75, but only imitate mma.sync. No attribute says so, and they go by many
// names. Their two chips have at most 1.5 MB of L2, whereas every chip with tensor cores has at least 2.
static bool lacks_tensor_cores(const NvidiaCard *card) {
  return card->architecture == 75 && card->l2_bytes < 2 * (int64_t)MB;
}

// A card that is newer than the table gets the kernels of sm_86, which every later one runs.
static Target own_target(const NvidiaCard *card) {
  if (card->architecture < CARDS[0].card.architecture)
    fail(ERROR_DEVICE, "the card is sm_%d, and Tercel needs sm_%d or newer", card->architecture,
         CARDS[0].card.architecture);
  int row = 0;
  for (int i = 0; i < COUNT_OF(CARDS); i++) {
    int architecture = CARDS[i].card.architecture;
    if (architecture == card->architecture) {
      Target target = target_of(CARDS[i].family, card);
      if (lacks_tensor_cores(card)) target.mma_k = 0;
      return target;
    }
    if (architecture == NEWER_CARD_PATH) row = i;
  }
  NvidiaCard unknown = *card;
  unknown.architecture = NEWER_CARD_PATH;
  return target_of(CARDS[row].family, &unknown);
}

Target nvidia_target_of_card(const NvidiaCard *card, const char *forced) {
  if (!forced) return own_target(card);
  Target target = nvidia_target_named(forced);
  if (target.architecture > card->architecture || (target.is_specific && card->architecture != target.architecture))
    fail(ERROR_DEVICE, "the card is sm_%d, which lacks instructions of target %s", card->architecture, target.name);
  if (target.group_shared_bytes > card->group_shared_bytes)
    fail(ERROR_DEVICE, "target %s needs %d KB of shared memory, and the card has %d KB", target.name,
         target.group_shared_bytes / KB, card->group_shared_bytes / KB);
  target.sm_count = card->sm_count;
  target.l2_bytes = card->l2_bytes;
  target.host_shared_bytes = card->sm_shared_bytes;
  target.host_family = own_target(card).family;
  return target;
}

const char *nvidia_tier_name(NvidiaTier tier) {
  static const char *const NAMES[] = {"FMA", "tensor cores", "TMA and clusters", "float8", "block-scaled tensor cores"};
  return NAMES[tier];
}

bool nvidia_has_tier(const Target *target, NvidiaTier tier) {
  const bool has[] = {true, target->mma_k > 0, target->has_tma, target_has_float8(target), target->has_block_scales};
  return has[tier];
}

void nvidia_give_up(Target *target, NvidiaTier tier) {
  target->losses++;
  target->has_block_scales = false;
  if (tier == TIER_FLOAT8 || tier == TIER_TENSOR_CORES) target->has_float8 = false;
  if (tier <= TIER_TMA) target->has_wgmma = target->has_tma = target->has_mbarriers = target->has_clusters = false;
  if (tier > TIER_TENSOR_CORES) return;
  target->mma_k = 0;
  target->has_bf16 = target->has_cp_async = false;
}
