// Grouped convolutions with narrow groups, which the halo kernel runs several groups at a time.
#ifndef TERCEL_GRAPH_NARROW_GROUPS_H
#define TERCEL_GRAPH_NARROW_GROUPS_H

#include "graph/graph.h"
#include "target/target.h"

enum { MERGED_GROUP_CHANNELS = 16 };
enum { MAX_GATHERED_TAPS = 30 }; // summed over the axes

// How many neighbouring groups of a conv run as one group with block-diagonal weights; 1 if they stay apart. Groups of
// fewer channels than one MMA takes would waste most of each MMA and of each sector of memory.
int conv_merged_groups(const Node *conv, const Target *target, DType operand);
// Whether the conv reads the colours of an image, and a GPU gathers them into the fragments of its tensor cores.
bool conv_is_gathered(const Node *conv, const Target *target, DType operand);
// Whether a GPU reads the conv's input in any layout, because each output reads too few channels for a tiled GEMM.
// Unless it is gathered, it then runs on FMA.
bool conv_is_direct(const Node *conv, const Target *target, DType operand);
// The conv's weights [O, window..., C / groups] as those of the merged groups.
Node *block_diagonal_weights(const Node *conv, int merged);

// A conv whose groups fill at most a quarter of a CPU's vector, as a depthwise one. Each line of the image becomes one
// for each of a group's inputs, in which all the group's outputs find that input. Any other conv is returned as it is.
Node *conv_as_depthwise(Node *conv, int lanes);

#endif
