// Runs a prologue of decoding attention: the step that makes a head's queries, or its new key or value. The rows go to
// shared memory, and a new key or value also to its cache.
#ifndef TERCEL_KERNELS_ATTENTION_DECODING_PROLOGUE_H
#define TERCEL_KERNELS_ATTENTION_DECODING_PROLOGUE_H

#include "kernels/attention/attention.h"

enum { MAX_PROLOGUE_TURNS = 16 };

typedef struct HeadPrologue {
  const AttentionKernel *a;
  const AttentionOperand *operand;
  const Body *body;
  Evaluator *evaluator;
  int rows, width, row_lanes; // a row is shared by a power of two of lanes, each with a vector of `width` elements
  int first_warp, warps, turns;
  Val vector, is_in_row;
  Val row[MAX_PROLOGUE_TURNS];
  Point points[MAX_PROLOGUE_TURNS];
} HeadPrologue;

// Shuffles across smaller subgroups take barriers, which every warp must reach.
static inline bool head_prologues_take_turns(const Target *target) { return target->subgroup_size < WARP_SIZE; }

// Emits all that can precede the wait for the inputs. It will take at most `warps` warps.
HeadPrologue head_prologue_prepare(const AttentionKernel *a, const AttentionOperand *operand, const Step *step,
                                   int first_warp, int warps);
// Writes the rows from this shared byte on.
void head_prologue_make_queries(const HeadPrologue *p, int byte);
// Writes the row at `byte`, and its number in the cache to the first of two words at `number_byte`. Only the one of
// `splits` workgroups that reads that row stores it in the cache.
void head_prologue_append(const HeadPrologue *p, int byte, int number_byte, Val split, Val splits);

#endif
