// What the kernel of a step gets, and what it offers.
#ifndef TERCEL_DEVICE_CPU_RUN_H
#define TERCEL_DEVICE_CPU_RUN_H

#include <stdatomic.h>

#include "base/pool.h"
#include "device/cpu/simd/simd.h"
#include "plan/plan.h"

typedef struct Run {
  const Simd *simd;
  Pool *pool;
  const int64_t *sizes;
  char *const *buffers;
  char *scratch; // `scratch_bytes` for each worker, 64-byte aligned
  size_t scratch_bytes;
  atomic_bool *bad_index;
} Run;

typedef struct Routine Routine;

// A compiled step.
typedef struct CpuKernel CpuKernel;
struct CpuKernel {
  const Step *step;
  const char *name;
  const Routine *body, *bias;
  void (*run)(const CpuKernel *kernel, const Run *run);
  // A worker needs `scratch_bytes`, and `scratch_items` times 32 bytes more.
  size_t scratch_bytes;
  Dim scratch_items;
};

enum { SCRATCH_ITEM_BYTES = 32 };

CpuKernel cpu_compile_map(Arena *arena, const Simd *simd, const Step *step); // scatters too
CpuKernel cpu_compile_product(Arena *arena, const Simd *simd, const Step *step);
CpuKernel cpu_compile_attention(Arena *arena, const Simd *simd, const Step *step);
CpuKernel cpu_compile_line(const Step *step);

// Below this many simple operations, handing work to another thread costs more than it saves.
enum { TASK_ELEMENTS = 1 << 14 };

static inline int64_t run_size(const Run *run, Dim dim) {
  return dim_is_const(dim) ? dim.constant : dim_evaluate(dim, run->sizes);
}

static inline void *run_scratch(const Run *run, int worker) {
  return run->scratch + (size_t)worker * run->scratch_bytes;
}

#endif
