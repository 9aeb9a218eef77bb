// Hashes that files hold, so they never change. They tell accidents apart, and are no defence against forgery.
#ifndef TERCEL_BASE_CHECKSUM_H
#define TERCEL_BASE_CHECKSUM_H

#include "base/os/os.h"

enum { CHECKSUM_BLOCK_BYTES = 1 << 20 };

uint64_t xxh64(uint64_t seed, Bytes bytes);
// The sum of XXH64 over the blocks, each seeded with its number. `offset`, a multiple of the block's size, says where
// these bytes start in the whole: the checksums of the pieces add up to that of the whole.
uint64_t checksum_at(uint64_t offset, Bytes bytes);

// A cleared Digest is that of nothing.
typedef struct Digest {
  uint64_t words[2];
} Digest;

Digest digest_add(Digest digest, const void *bytes, size_t size);

#endif
