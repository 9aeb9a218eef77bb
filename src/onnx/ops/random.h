// Random numbers for the nodes to which the reader has appended a draw.
#ifndef TERCEL_ONNX_OPS_RANDOM_H
#define TERCEL_ONNX_OPS_RANDOM_H

#include "onnx/lower/lower.h"

// Float32 in [0, 1), fresh in each run. The streams of one node are independent.
Node *random_fractions(Op *op, Shape shape, int stream);
// The same as a function of integer positions and two unrelated uint32 keys, which broadcast.
Node *keyed_fractions(Node *position, Node *first_key, Node *second_key);

#endif
