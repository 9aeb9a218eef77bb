// Element-wise operations on known elements.
#ifndef TERCEL_ONNX_LOWER_KNOWN_MAP_H
#define TERCEL_ONNX_LOWER_KNOWN_MAP_H

#include "onnx/lower/known.h"

// How far an evaluation may narrow the sizes that the variant serves.
typedef enum Narrowing { NARROW_NOTHING, NARROW_BY_COMPARING, NARROW_BY_FIXING } Narrowing;

// As map_op_apply. False if the result cannot be had within that narrowing.
bool known_map(MapOp op, DType type, DType operand_type, const Known *operands, Narrowing allowed, Known *result);

#endif
