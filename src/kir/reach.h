// Bounds the memory that some of a launch's groups can touch, by arithmetic on intervals.
#ifndef TERCEL_KIR_REACH_H
#define TERCEL_KIR_REACH_H

#include "kir/kir.h"

typedef struct KirInterval {
  int64_t low, high; // both included; empty if low > high
} KirInterval;

// By Val: what each KIR_I32 may be in the groups in these ranges. One that is read from memory may be anything.
const KirInterval *kir_intervals(Arena *arena, const KirKernel *kernel, const int64_t *params,
                                 const KirInterval groups[3]);
// By buffer: the bytes that the kernel may touch with such values.
const KirInterval *kir_reach(Arena *arena, const KirKernel *kernel, const KirInterval *values);

#endif
