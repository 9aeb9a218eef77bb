// What ONNX's operators with a recurrent state share with those of com.microsoft.
#ifndef TERCEL_ONNX_OPS_LINEAR_ATTENTION_H
#define TERCEL_ONNX_OPS_LINEAR_ATTENTION_H

#include "onnx/ops/heads.h"

// Each is float32, and laid out as heads.
typedef struct Recurrence {
  Node *q, *k, *v;
  Node *decay, *rate; // either may be NULL
  Node *state;        // [batch, heads, key size, value size]
} Recurrence;

// Fails unless the node has just the decay and the rate, inputs `decay` and `decay + 1`, that its update rule needs.
void require_update_rule(Op *op, int decay);
// The inputs of LinearAttention. The past may be NULL.
Recurrence in_recurrence(Op *op, int64_t key_heads, int64_t value_heads, Node *past);
// Takes r->state through all tokens, and returns the scaled outputs as heads. Unless `states` is NULL, it receives the
// state after each token, as [batch, tokens, heads, key size, value size].
Node *run_recurrence(Op *op, Recurrence *r, Node **states);
// Convolves x [batch, channels, length] with the weights and bias of CausalConvWithState. `joined` receives x behind
// its past, which may be NULL.
Node *causal_conv(Op *op, Node *x, Node *past, Node **joined);

#endif
