// Chooses the kernel of an element-wise operation, and covers what no kernel does.
#ifndef TERCEL_DEVICE_CPU_OPERATION_H
#define TERCEL_DEVICE_CPU_OPERATION_H

#include "device/cpu/simd/simd.h"

// Works on held types. A result of a narrow integer type may still have to be wrapped.
typedef struct Operation {
  MapOp op;
  DType type, operand_type; // as for map_op_apply
  MapKernel kernel;         // NULL falls back on map_op_apply
} Operation;

Operation operation_choose(const Simd *simd, MapOp op, DType type, DType operand_type);
// For operands and a result that stay bytes. NULL if there is none, or if the type is no byte or bool.
MapKernel byte_kernel(const Simd *simd, MapOp op, DType type);
void operation_apply_slowly(const Operation *operation, const CpuTile *result, const TileOperand *operands);

static inline void operation_apply(const Operation *operation, const CpuTile *result, const TileOperand *operands) {
  if (operation->kernel)
    operation->kernel(result, operands);
  else
    operation_apply_slowly(operation, result, operands);
}

#endif
