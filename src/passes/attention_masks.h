// Turns the masks that a model applies to its attention scores into an AttentionRule and one bias.
#ifndef TERCEL_PASSES_ATTENTION_MASKS_H
#define TERCEL_PASSES_ATTENTION_MASKS_H

#include "graph/graph.h"

// A Where that puts this or less in place of scores is a mask.
#define MASKING_VALUE (-1e4)

// An additive mask adds factor * values to the scores. A Where has a condition, and puts factor * values, a literal, in
// place of the scores where the condition equals `masks_if`. A floor has neither, comes last, and raises scores
// below the lowest float32 to that.
typedef struct ScoreMask {
  Node *values, *condition;
  bool masks_if;
  double factor;
} ScoreMask;

// The bias at or below which a key has no weight beside one whose bias is zero. It is about the lowest value of the
// scores' type: a milder one, such as -10,000, can be outweighed by a score.
double dominating_bias(DType scores);

// `masks` are in the order in which the model applies them, and `shape` is [batch, heads, queries, keys]. Moves into
// `rule` what it can express, and returns the rest as a bias, which may be tagged (see BIAS_REPLACES), or NULL.
// `product` is Q K'.
Node *masks_to_bias(const Node *product, const ScoreMask *masks, int count, const Shape *shape, AttentionRule *rule);

// Works out ATTENTION_INPUT_BIAS_RANGES from the values of a bias that all heads share, however the model made it.
Node *find_bias_ranges(const AttentionInputs *inputs, const AttentionRule *rule);

// Whether the last two axes have these sizes. It may leave guards.
bool shape_has_matrices(const Shape *shape, Dim rows, Dim columns);

#endif
