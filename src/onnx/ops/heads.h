// What the attention operators share. Heads are laid out as [batch, heads, tokens, size].
#ifndef TERCEL_ONNX_OPS_HEADS_H
#define TERCEL_ONNX_OPS_HEADS_H

#include "onnx/ops/parts.h"

int64_t head_count(const Op *op, const char *attribute);
Node *as_token_heads(Node *x, int64_t heads); // from [batch, tokens, heads * size] to [batch, tokens, heads, size]
Node *split_heads(Node *x, int64_t heads);    // from the same, to heads
Node *merge_heads(Node *x);
Node *after_past(Node *past, Node *x);           // joined along the tokens; `past` may be NULL
Node *shared_by_heads(Node *x, Dim heads);       // each head repeated, to that many
double score_scale(const Node *q, double given); // the usual one if 0 is given

// Turns pairs of elements of the last axis by the angles whose cosines and sines are given as [batch, tokens, pairs].
// Elements beyond those pairs stay. The heads are along axis 1 or 2, and the tokens along the other.
Node *rotate(Node *x, int head_axis, Node *cosines, Node *sines, bool interleaved);

typedef struct Attention {
  Node *q, *k, *v; // keys and values may have fewer heads than the queries
  Node *bias;      // or NULL
  Node *sink;      // or NULL: a score for each head that joins the softmax and has no value
  // NULL, or integers that broadcast to [batch, 1, queries, 1] and never fall from one query to the next. A query sees
  // the keys from its start up to its end, and rows from the last query's end on are never read.
  Node *key_start, *key_end;
  AttentionRule rule; // a scale of 0 is the usual one
  double softcap;     // 0 for none; it bounds the products before the bias is added
} Attention;

typedef struct Attended {
  Node *output;
  Node *products, *capped, *biased, *weights; // stages, which cost nothing unless they are used
} Attended;

void attention_add_bias(Attention *attention, Node *bias); // accepts NULL
// Adds `penalty` to the scores where `is_seen` is false.
void attention_mask(Attention *attention, Node *is_seen, double penalty);
Node *key_positions(const Attention *attention); // int64 [1, 1, 1, keys]
Node *per_sequence(Node *vector);                // int64 [batch, 1, 1, 1]
Attended attend(Attention attention);

#endif
