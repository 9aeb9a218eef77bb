// What the attention primitive computes. For each batch and head:
//
//   scores = mask(floor(score_ops(scale * Q K') + bias))   Q is [queries, head_dim], K is [keys, head_dim]
//   result = softmax(scores) V                             V is [keys, value_dim]
//
// The mask hides the keys outside the rule's two diagonals, and those outside each query's start and end.
//
// A node holds the AttentionRule, and the tensors as its inputs. The planner copies the rule into the AttentionDesc
// that kernels read. attention_in_stages is the definition against which every fused kernel is tested.
#ifndef TERCEL_GRAPH_ATTENTION_H
#define TERCEL_GRAPH_ATTENTION_H

#include "graph/map_op.h"
#include "shape/dim.h"

// Q and K share a float type, and the result has that of V. The inputs after V are optional. They broadcast to
// [batch, heads, queries, n], and kernels compute their elements where they need them.
typedef enum AttentionInput {
  ATTENTION_INPUT_Q,
  ATTENTION_INPUT_K,
  ATTENTION_INPUT_V,
  ATTENTION_INPUT_BIAS, // n = keys
  // Integers, with n = 1: a query sees a key only if start <= key < end. Neither may fall from one query to the next.
  // The rows of K and V from the last query's end on may hold anything, NaN included.
  ATTENTION_INPUT_KEY_START,
  ATTENTION_INPUT_KEY_END,
  ATTENTION_INPUT_SINK,        // n = 1: a score that joins the softmax and has no value
  ATTENTION_INPUT_BIAS_RANGES, // int32, with n = BIAS_RANGE_COLUMNS: facts about the bias, which change no result
  // A block table, for a paged KV cache: int32, with n = keys, and the same for all queries. K and V then have any
  // number of rows, and this gives the row of each key.
  ATTENTION_INPUT_KEY_ROWS,
  ATTENTION_INPUTS,
} AttentionInput;

// An int32 bias is a tagged one: the bits of a float32 whose lowest bit is a flag. Where the flag is set, the float
// replaces the score, as a Where does, so that not even a NaN is left of it. One load thus serves both kinds of mask.
enum { BIAS_REPLACES = 1 };

// A block mask in the manner of FlexAttention's. Keys outside the first range have no weight, and within the second the
// bias is zero. The ranges are the same for each aligned run of BIAS_RANGE_QUERIES queries.
enum { BIAS_WEIGHTED_START, BIAS_WEIGHTED_END, BIAS_ZERO_START, BIAS_ZERO_END, BIAS_RANGE_COLUMNS };
enum { BIAS_RANGE_QUERIES = 64 };

// One step of a score function such as soft-capping: op(score), or op(score, operand).
typedef struct ScoreOp {
  MapOp op;
  float operand;
} ScoreOp;

enum { MAX_SCORE_OPS = 6 };

// Every field is part of the node's identity, in graph/intern.c.
typedef struct AttentionRule {
  double scale;
  int score_op_count;
  ScoreOp score_ops[MAX_SCORE_OPS];
  float floor;           // unless it is 0, lower scores are raised to it once they have their bias
  bool empty_row_is_nan; // a row whose scores are all minus infinity gives NaN, as in a softmax, instead of zeros
  bool nan_row_is_zero;  // a row with a score of NaN or infinity gives zeros too, as if its NaN weights were replaced
  bool causal;           // a query sees a key only if key <= query + causal_offset
  bool has_window;       // and only if key >= query + window_offset
  Dim causal_offset, window_offset;
  unsigned given_inputs; // a bit for each AttentionInput that the node has, in order; the builder sets it
} AttentionRule;

struct Node;

typedef struct AttentionInputs {
  struct Node *at[ATTENTION_INPUTS]; // NULL where absent
} AttentionInputs;

// Sorts out a node's inputs, or their replacements.
AttentionInputs attention_inputs(const struct Node *node, struct Node *const *inputs);

// The number of keys, which is that of K's rows unless there is a block table.
Dim attention_key_count(const AttentionInputs *inputs);

// The same values from two matmuls and a softmax. The scores are float32 or wider.
typedef struct AttentionStages {
  struct Node *products, *scored, *masked, *weights, *output; // after the scale, the score ops, the mask...
} AttentionStages;

AttentionStages attention_in_stages(const AttentionInputs *inputs, const AttentionRule *rule);
// What the bias and the mask make of these scores.
struct Node *attention_masked(const AttentionInputs *inputs, const AttentionRule *rule, struct Node *scores);

// If a bias's floats come from a gather through a few maps and views, the type that they have before any widening to
// float32. Otherwise DT_NONE.
DType gathered_type(const struct Node *bias);

#endif
