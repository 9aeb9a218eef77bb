// What an operator that the caller has registered sees of its node.
#ifndef TERCEL_RUNTIME_HOST_OPS_USER_H
#define TERCEL_RUNTIME_HOST_OPS_USER_H

#include "runtime/value.h"

struct tercel_call {
  const OnnxNode *node;
  Value **inputs, **attributes, **outputs; // in the node's order, and all on the host
};

#endif
