// What the attention primitive computes. For each batch and head:
//
//   scores = mask(scale * Q K' + bias)        Q is [queries, head_dim], K is [keys, head_dim]
//   result = softmax(scores) V                V is [keys, value_dim]
//
// A node holds the AttentionRule, and the tensors as its inputs. The planner copies the rule into the AttentionDesc
// that kernels read. attention_decompose is the definition against which every fused kernel is tested.
#ifndef TERCEL_GRAPH_ATTENTION_H
#define TERCEL_GRAPH_ATTENTION_H

#include "shape/dim.h"

// The node's inputs. The bias is optional.
enum { ATTENTION_INPUT_Q, ATTENTION_INPUT_K, ATTENTION_INPUT_V, ATTENTION_INPUT_BIAS };

// An int32 bias is a tagged one: the bits of a float32 whose lowest bit is a flag. Where the flag is set, the float
// replaces the score, as a Where does, so that not even a NaN is left of it. One load thus serves both kinds of mask.
enum { BIAS_REPLACES = 1 };

// Every field is part of the node's identity, in graph/intern.c.
typedef struct AttentionRule {
  double scale;
  bool empty_row_is_nan; // a row whose scores are all minus infinity gives NaN, as in a softmax, instead of zeros
  bool causal;           // a query sees a key only if key <= query + causal_offset
  Dim causal_offset;
} AttentionRule;

struct Node;

struct Node *attention_bias(const struct Node *node); // or NULL
// The same values from two matmuls and a softmax. This is g_decompose for an attention node.
struct Node *attention_decompose(const struct Node *node);

#endif
