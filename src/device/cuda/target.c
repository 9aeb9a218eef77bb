// What the compiler is told of NVIDIA cards.
#include "device/cuda/target.h"

#include <stdio.h>
#include <string.h>

#include "base/arena.h"

enum { KB = 1 << 10, MB = 1 << 20, HOPPER = 90, NEWER_CARD_PATH = 86, NEWEST_PTX_VERSION = 90 };

static const CudaCard CARDS[] = {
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

static Target target_of(const CudaCard *card) {
  int architecture = card->architecture;
  Target target = {
      .architecture = architecture,
      .ptx_version = NEWEST_PTX_VERSION,
      .subgroup_size = 32,
      .max_threads = 1024,
      .units = card->units,
      .group_shared_bytes = card->group_shared_bytes,
      .unit_shared_bytes = card->unit_shared_bytes,
      .unit_threads = card->unit_threads,
      .cache_bytes = card->cache_bytes,
      .matrix_depth = architecture >= 80   ? 16
                      : architecture >= 75 ? 8
                                           : 0,
      .has_bf16 = architecture >= 80,
      .has_async_copy = architecture >= 80,
      .has_dependent_launch = architecture >= HOPPER,
      .has_warpgroups = architecture == HOPPER,
  };
  snprintf(target.name, sizeof target.name, "sm_%d", architecture);
  return target;
}

Target cuda_target_named(const char *name) {
  char known[COUNT_OF(CARDS) * 10];
  size_t length = 0;
  for (int i = 0; i < COUNT_OF(CARDS); i++) {
    Target target = target_of(&CARDS[i]);
    if (!strcmp(name, target.name) || (target.has_warpgroups && !strcmp(name, "sm_90a"))) return target;
    length += (size_t)snprintf(known + length, sizeof known - length, "%s%s", i ? ", " : "", target.name);
  }
  fail(ERROR_ARGUMENT, "unknown target '%s'; the targets are %s", name, known);
}

static Target own_target(const CudaCard *card) {
  if (card->architecture < CARDS[0].architecture)
    fail(ERROR_DEVICE, "the card is sm_%d, and Tercel needs sm_%d or newer", card->architecture, CARDS[0].architecture);
  CudaCard record = *card;
  record.architecture = NEWER_CARD_PATH;
  for (int i = 0; i < COUNT_OF(CARDS); i++)
    if (CARDS[i].architecture == card->architecture) record.architecture = card->architecture;
  return target_of(&record);
}

Target cuda_target_of_card(const CudaCard *card, const char *forced) {
  if (!forced) return own_target(card);
  Target target = cuda_target_named(forced);
  if (target.architecture > card->architecture || (target.has_warpgroups && card->architecture != HOPPER))
    fail(ERROR_DEVICE, "the card is sm_%d, which lacks instructions of target %s", card->architecture, target.name);
  if (target.group_shared_bytes > card->group_shared_bytes)
    fail(ERROR_DEVICE, "target %s needs %d KB of shared memory, and the card has %d KB", target.name,
         target.group_shared_bytes / KB, card->group_shared_bytes / KB);
  target.units = card->units;
  target.cache_bytes = card->cache_bytes;
  return target;
}
