// What the compiler knows of a device, and what the user allows it.
#ifndef TERCEL_TARGET_TARGET_H
#define TERCEL_TARGET_TARGET_H

#include "base/dtype.h"

// The widest load or store of a GPU thread. Device tensors and the rows of GEMM operands are aligned to it.
enum { VECTOR_BYTES = 16 };

// The narrowest form that float32 work may take.
typedef enum Precision { PRECISION_FP32, PRECISION_TF32, PRECISION_FP16, PRECISION_BF16 } Precision;

// What every card that the cost models describe has: registers, and shared memory that each resident group forfeits.
enum { UNIT_REGISTERS = 65536, MAX_THREAD_REGISTERS = 255, RESERVED_SHARED_BYTES = 1024 };

// The sides of a product of float16 matrices with float32 sums. Cleared where there is none.
typedef struct MatrixSides {
  int rows, columns, depth;
} MatrixSides;

typedef struct Target {
  char name[16]; // "cpu", "sm_86"
  bool is_cpu;
  int weight_panel; // CPU: columns in a packed panel of constant weights

  int architecture; // the PTX target: 86
  int ptx_version;  // the newest that the driver assembles: 84 for PTX 8.4
  int subgroup_size, max_threads;
  int units; // multiprocessors
  int group_shared_bytes, unit_shared_bytes, unit_threads;
  int64_t cache_bytes;
  int matrix_depth; // K of the float16 subgroup product: 0 without tensor cores, 8 or 16
  bool has_bf16;    // conversions and products; tf32 products come with it
  bool has_async_copy;
  bool has_dependent_launch;
  bool has_warpgroups; // wgmma, tensor maps, mbarriers and clusters

  // Any vendor's GPU. Its kernels pass through kir_legalize. A subgroup_size of 1 means no subgroup operations.
  bool is_portable;
  bool lacks_int64, lacks_float64;
  bool lacks_float16;        // no conversion that rounds to the nearest
  bool lacks_narrow_storage; // memory is read and written in words
  bool lacks_high_product;   // KIR_UMULHI is slow, so the driver is left to divide by constants
  bool lacks_fences;         // the groups of a launch cannot see each other's writes
  bool is_software;          // a processor imitates the GPU
  bool divides_roughly;      // float32 quotients and roots may be a few ulp off
  int max_groups;            // along axis 0 of one dispatch; 0 for any number
  MatrixSides subgroup_matrix;
  MatrixSides group_matrix[2];    // the granules for groups of 128 and of 256 threads
  bool insists_on_group_matrices; // even where those of subgroups are faster
} Target;

// The type in which contract, conv and attention read operands of this type. DT_NONE where they must be decomposed.
static inline DType target_operand_type(const Target *target, Precision precision, DType type) {
  if (type != DT_F32 && !dtype_is_half(type)) return DT_NONE;
  if (type == DT_F32 && precision == PRECISION_FP16) type = DT_F16;
  if (type == DT_F32 && precision == PRECISION_BF16) type = DT_BF16;
  bool has_product = type == DT_F16 ? target->matrix_depth > 0 || target->is_portable : target->has_bf16;
  return has_product ? type : DT_F32;
}

// Whether products of this operand type run on mma or wgmma.
static inline bool target_uses_matrices(const Target *target, Precision precision, DType type) {
  return !target->is_portable && (type != DT_F32 || (precision != PRECISION_FP32 && target->has_bf16));
}

// Whether wgmma takes a left operand of this type. PTX has uint8 by int8 from version 8.4 on.
static inline bool target_has_wgmma_for(const Target *target, DType type) {
  return target->has_warpgroups && (type != DT_U8 || target->ptx_version >= 84);
}

// Whether a portable target has no matrices for operands of this type.
static inline bool target_multiplies_plainly(const Target *target, DType operand) {
  return target->is_portable && (operand != DT_F16 || !target->subgroup_matrix.rows);
}

#endif
