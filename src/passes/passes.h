// Rewrites a lowered graph into the form that the planner takes.
//
// Afterwards every matmul, conv and attention has a type that target_operand_type accepts, and every conv has two
// spatial axes, or on a GPU perhaps three. On a GPU, where a vector is VECTOR_BYTES of operand elements:
// - the K of a matmul and the input channels of a conv's group are provably whole vectors;
// - depthwise convs are decomposed;
// - attention has constant head dimensions that are padded and within the limits of target/attention_limits.h.
#ifndef TERCEL_PASSES_PASSES_H
#define TERCEL_PASSES_PASSES_H

#include "graph/graph.h"
#include "target/target.h"

// Without `optimize`, does only what is promised above, and decomposes attention.
void passes_run(Graph *graph, const Target *target, Precision precision, bool optimize);

#endif
