// Builds a kernel anew from another, an instruction at a time. Private to the legalising passes.
#ifndef TERCEL_KIR_REWRITE_H
#define TERCEL_KIR_REWRITE_H

#include "kir/builder.h"
#include "kir/ops.h"

enum { REWRITE_MAX_OPERANDS = 16 };

typedef struct KirRewrite {
  KirBuilder *k;
  const KirKernel *old;
  Val *values;                        // by old Val
  const KirInstruction **sources;     // by old Val: the old instruction that defines it
  const KirInstruction *instruction;  // the old one at hand
  Val operands[REWRITE_MAX_OPERANDS]; // its operands' new values
  Val hidden_zero;                    // or no value: a word that is 0, which the driver cannot know
} KirRewrite;

// The new kernel starts with the old one's declarations, but for its params.
KirRewrite rewrite_begin(Arena *arena, const KirKernel *old, const Target *target);
void rewrite_visit(KirRewrite *rewrite, int at);
void rewrite_keep(KirRewrite *rewrite); // copies the instruction at hand

// Float32 arithmetic and conversions in plainer terms. Returns no value if the instruction at hand may stay.
Val legalize_arithmetic(const KirRewrite *rewrite);
const KirKernel *legalize_int64(Arena *arena, const KirKernel *kernel, const Target *target);

#endif
