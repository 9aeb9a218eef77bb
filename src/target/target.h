// A target: the resources and features of a device as the compiler sees them, after any limits that the user has set.
#ifndef TERCEL_TARGET_TARGET_H
#define TERCEL_TARGET_TARGET_H

#include "base/dtype.h"
#include "target/family.h"

// The widest load or store of a GPU thread. Device tensors and the rows of GEMM operands are aligned to it.
enum { VECTOR_BYTES = 16 };

// The narrowest form that float32 work may take. The last is fp16 that also lets a GEMM keep its sums in float16.
typedef enum Precision { PRECISION_FP32, PRECISION_TF32, PRECISION_FP16, PRECISION_BF16, PRECISION_FP16_ACC } Precision;

static inline bool precision_is_fp16(Precision precision) {
  return precision == PRECISION_FP16 || precision == PRECISION_FP16_ACC;
}

// The M, N and K of a cooperative-matrix multiply into 32-bit accumulators. Zeros mean none.
typedef struct CoopmatShape {
  int m, n, k;
} CoopmatShape;

// A group is a CUDA thread block or a Vulkan workgroup, and a subgroup is a warp. SM stands for any vendor's
// equivalent of NVIDIA's streaming multiprocessor.
typedef struct Target {
  char name[16]; // "cpu", "sm_86"
  bool is_cpu;
  int vector_lanes;               // CPU: floats in a SIMD vector
  int weight_panel;               // CPU: columns in a packed panel of constant weights
  bool has_bf16_dot, has_f16_dot; // CPU: its GEMM multiplies these halves
  bool has_tile_registers;        // CPU: it does so many times as fast as float32

  const CardFamily *family;      // of a GPU: its cost parameters and peak rates
  const CardFamily *host_family; // or NULL: that of the card on which this target is forced, whose costs then apply

  // Resources, which bound tile sizes and occupancy.
  int subgroup_size, max_threads; // threads in a subgroup, and the most in a group
  int sm_count;
  int sm_threads;                         // the most that are resident on one SM
  int sm_registers, max_thread_registers; // 32-bit registers
  int sm_shared_bytes, group_shared_bytes;
  int host_shared_bytes;     // or 0: what an SM has on the card on which this target is forced
  int reserved_shared_bytes; // what each resident group takes from sm_shared_bytes beyond what it declares
  int64_t l2_bytes;

  // NVIDIA's instruction sets. A feature is set only where Tercel's kernels may use it.
  int architecture;          // the PTX target: 86
  int ptx_version;           // the newest that the driver assembles: 84 for PTX 8.4
  int mma_k;                 // K of the float16 mma.sync: 8 or 16, and 0 without tensor cores
  bool has_bf16;             // conversions and mma.sync; tf32 mma.sync comes with it
  bool has_cp_async;         // asynchronous copies from global to shared memory
  bool has_float8;           // conversions and mma.sync
  bool has_block_scales;     // mma.sync on MXFP8, MXFP4 and NVFP4
  bool has_dependent_launch; // programmatic dependent launch (PDL)
  bool has_mbarriers;        // with transaction counts; warp-specialised kernels synchronise through them
  bool has_tma;              // tensor maps, bulk tensor copies and the async proxy
  bool has_clusters;         // thread block clusters and distributed shared memory
  bool has_wgmma;            // Hopper's alone
  bool is_specific;          // its PTX target is such as sm_90a, which has setmaxnreg and runs on no other architecture

  // Vulkan and WebGPU, on any vendor's GPU. The kernels of a portable target pass through kir_legalize, and a
  // subgroup_size of 1 means that it has no subgroup operations.
  bool is_portable;
  bool lacks_int64, lacks_float64;
  bool lacks_float16;            // there is no conversion that rounds to the nearest
  bool lacks_narrow_storage;     // memory is read and written in 32-bit words
  bool lacks_high_product;       // KIR_UMULHI is slow, so the driver is left to divide by constants
  bool lacks_fences;             // the groups of a launch cannot see each other's writes
  bool is_software;              // a CPU imitates the GPU
  bool divides_roughly;          // float32 quotients and roots may be a few ulp off
  int max_groups;                // along axis 0 of one dispatch; 0 for any number
  CoopmatShape subgroup_coopmat; // VK_KHR_cooperative_matrix, of float16; without it there are no others
  CoopmatShape bf16_coopmat, int8_coopmat, e4m3_coopmat, e5m2_coopmat;
  CoopmatShape workgroup_coopmat[2]; // VK_NV_cooperative_matrix2: the granularity for groups of 128 and 256 threads
  // Its float16 matrices lie in registers as mma.sync's fragments do, so it has KIR_MMA and the strided KIR_LDMATRIX.
  bool has_fragments;
  int losses;                    // how often it has given up features that failed
  bool has_fast_coopmat;         // they are so much faster than FMA that float32 gains from split passes
  bool repeats_coopmat_operands; // both halves of a subgroup hold each A and B, in twice the registers
  bool forces_workgroup_coopmat; // use those even where subgroup matrices are expected to be faster
} Target;

#ifdef TERCEL_WEBGPU_ONLY
#include "target/absent_features.h"
#endif

// Designated initialisers of a Target. Every NVIDIA card since sm_50 has this register file. Vulkan and WebGPU do not
// report theirs, so portable targets assume the same.
#define TYPICAL_REGISTER_FILE .sm_registers = 65536, .max_thread_registers = 255, .reserved_shared_bytes = 1024

// The cooperative matrices of subgroup scope whose two operands have this type.
static inline CoopmatShape target_coopmat(const Target *target, DType operand) {
  switch (operand) {
  case DT_F16: return target->subgroup_coopmat;
  case DT_BF16: return target->bf16_coopmat;
  case DT_I8: return target->int8_coopmat;
  case DT_F8E4M3FN: return target->e4m3_coopmat;
  case DT_F8E5M2: return target->e5m2_coopmat;
  default: return (CoopmatShape){0};
  }
}

static inline const CostParameters *target_costs(const Target *target) {
  return family_costs(target->host_family ? target->host_family : target->family);
}

// The type in which matmul, conv and attention read operands of this type. DT_NONE where they must be decomposed.
static inline DType target_operand_type(const Target *target, Precision precision, DType type) {
  if (type != DT_F32 && !dtype_is_half(type)) return DT_NONE;
  if (type == DT_F32 && precision_is_fp16(precision)) type = DT_F16;
  if (type == DT_F32 && precision == PRECISION_BF16) type = DT_BF16;
  bool is_supported = type == DT_F16 ? target->mma_k > 0 || target->is_portable : target->has_bf16;
  return is_supported || target_coopmat(target, type).m ? type : DT_F32;
}

// Whether kernels convert to float8 by an instruction, and multiply it by mma.sync, which PTX has from version 8.4 on.
static inline bool target_has_float8(const Target *target) {
  return target->mma_k && target->has_float8 && target->ptx_version >= 84;
}

// Whether it has GEMM kernels for two operands of this float8 type.
static inline bool target_multiplies_float8(const Target *target, DType type) {
  return dtype_is_float8(type) && (target_has_float8(target) || target_coopmat(target, type).m);
}

// Whether GEMMs of this operand type run on mma.sync or wgmma.
static inline bool target_uses_mma(const Target *target, Precision precision, DType type) {
  return !target->is_portable && type != DT_F64 &&
         (type != DT_F32 || (precision != PRECISION_FP32 && target->has_bf16));
}

// Whether GEMMs of this operand type can leave 16-bit products in the registers of mma.sync, whose layout is known.
static inline bool target_has_half_fragments(const Target *target, DType type) {
  return target->is_portable ? target->has_fragments && type == DT_F16 : dtype_is_half(type);
}

// Whether any float32 product may run on tensor cores, in split passes that keep float32's accuracy. Those take up to
// six times as long as a float16 product, so they beat FMA only on the cards whose tensor cores are far faster than
// that.
static inline bool target_splits_float32(const Target *target, Precision precision) {
  if (target->is_portable) return target->has_fast_coopmat && target->subgroup_coopmat.m;
  return precision == PRECISION_FP32 && target->has_bf16 &&
         target->family->peak.tensor_tflops > 8 * target->family->peak.fma_tflops;
}

// Whether those may whose operands can be split into float16 parts. With the half sums of a GeForce, they take twice
// as long as a float16 product, which is what FMA would take at a peak that it never reaches.
static inline bool target_splits_into_halves(const Target *target, Precision precision) {
  return target->is_portable ? target_splits_float32(target, precision)
                             : precision == PRECISION_FP32 && target->has_bf16;
}

// Whether the fastest loops are the multistage ones on cp.async and mma.sync, as on Ampere and Ada.
static inline bool target_is_multistage(const Target *target) { return target->has_cp_async && !target->has_tma; }

// Whether the target has all that warp-specialised GEMMs use: TMA feeds them through mbarriers, they move registers
// between warps, and they form clusters for split-K.
static inline bool target_has_tma_pipeline(const Target *target) {
  return target->has_tma && target->has_mbarriers && target->has_clusters && target->is_specific;
}

// Whether a launch can ask that all its groups run at once, so that they may wait for one another. That is CUDA's
// cooperative launch. Before Volta, lanes that wait could starve the rest of their warp.
static inline bool target_has_teams(const Target *target) { return target->architecture >= 70; }

static inline bool target_has_tma_wgmma(const Target *target) {
  return target->has_wgmma && target_has_tma_pipeline(target);
}

// The most weights for which the persistent GEMV is the fastest kernel, or 0 where it cannot run. Beyond that, what it
// saves at its start is less than it loses to the wgmma kernels, which stream and dequantise faster.
static inline int64_t target_persistent_gemv_weights(const Target *target, bool are_quantized) {
  bool can_run = target->has_dependent_launch && target->has_tma && target->has_mbarriers;
  return !can_run ? 0 : are_quantized ? 1 << 24 : 1 << 25;
}

// Whether the wgmma kernels take an A operand of this type. PTX has uint8 by int8 from version 8.4 on.
static inline bool target_has_wgmma_for(const Target *target, DType type) {
  return target_has_tma_wgmma(target) && (type != DT_U8 || target->ptx_version >= 84);
}

// Whether a portable target has no cooperative matrices for operands of this type, and so uses FMA.
static inline bool target_lacks_coopmat(const Target *target, DType operand) {
  return target->is_portable && !target_coopmat(target, operand).m;
}

#endif
