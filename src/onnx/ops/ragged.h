// Batches whose sequences lie end to end along axis 0, with their bounds given as cumulative lengths.
#ifndef TERCEL_ONNX_OPS_RAGGED_H
#define TERCEL_ONNX_OPS_RAGGED_H

#include "onnx/ops/parts.h"

// All tensors are int64.
typedef struct Ragged {
  Node *starts, *lengths;    // [batch, 1]
  Node *sequence, *position; // [tokens]: the sequence of each token, and its place in it
  int input;
} Ragged;

Ragged in_ragged(Op *op, int index, Dim tokens);
// The position in its sequence of each token of the padded batch, [batch, length]. Long batches read the longest length
// back from the device.
Node *padded_positions(Op *op, const Ragged *ragged);
// From [tokens, ...] to [batch, length, ...]. The padding repeats a sequence's last token.
Node *ragged_pad(const Ragged *ragged, Node *x, Node *padded_positions);
Node *ragged_pack(const Ragged *ragged, Node *padded); // the inverse

#endif
