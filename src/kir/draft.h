// A kernel while it is being built. Private to the builder's files.
#ifndef TERCEL_KIR_DRAFT_H
#define TERCEL_KIR_DRAFT_H

#include "kir/builder.h"
#include "kir/ops.h"

typedef struct DraftValue {
  int instruction, block;
  uint64_t bound; // an upper bound of the value, read as unsigned
} DraftValue;

typedef struct DraftBlock {
  int parent, depth;
  bool is_open;
} DraftBlock;

struct KirBuilder {
  Arena *arena;
  const Target *target;
  KirKernel *kernel;
  LIST(KirInstruction) code; // in the order of building
  LIST(DraftValue) values;   // by Val, as kernel->values is
  LIST(DraftBlock) blocks;
  LIST(int) opening; // the instructions that come before all others
  int block;
  int first_kept, first_dropped; // effects outside this range are left out; the second is 0 where it has no end
  Table pure_values;
};

// The pointer lasts until the next instruction is built.
static inline const KirInstruction *draft_source(const KirBuilder *k, Val value) {
  return &k->code.items[k->values.items[value].instruction];
}

// A value that equals the pure instruction and is cheaper or more regular, or no value.
Val draft_simplify(KirBuilder *k, const KirInstruction *instruction);
uint64_t draft_bound(const KirBuilder *k, const KirInstruction *instruction);
// Splits an integer into *rest + the result. *rest is no value if the whole is constant.
int64_t draft_split(const KirBuilder *k, Val value, Val *rest);

#endif
