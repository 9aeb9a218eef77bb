// Finds numbers and strings among the elements of a host tensor.
#ifndef TERCEL_RUNTIME_HOST_OPS_LOOKUP_H
#define TERCEL_RUNTIME_HOST_OPS_LOOKUP_H

#include "runtime/host_ops/host.h"

// Equal elements give equal bytes, whatever their width. `room` holds those of a number.
Bytes element_key(const Value *tensor, int64_t index, Scalar *room);
void check_comparable(const Value *input, const Value *keys);
// The first of the attributes PREFIX_SUFFIX that the node has, or NULL.
const Value *any_attribute(const HostCall *call, const char *prefix, const char *const *suffixes);

typedef struct KeyIndex {
  const Value *keys;
  Table positions;
} KeyIndex;

KeyIndex index_keys(Arena *arena, const Value *keys);
// For each element of `input`, its last position among the keys, or -1.
const int64_t *look_up(Arena *arena, const Value *input, const KeyIndex *index);

#endif
