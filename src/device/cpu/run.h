// The CPU's kernel for a step, and the state of the run that it is called with.
#ifndef TERCEL_DEVICE_CPU_RUN_H
#define TERCEL_DEVICE_CPU_RUN_H

#include <stdatomic.h>

#include "base/pool.h"
#include "device/cpu/simd/simd.h"
#include "plan/plan.h"

typedef struct CpuRun {
  const Simd *simd;
  Pool *pool;
  const int64_t *sizes;
  char *const *buffers;
  char *scratch; // `scratch_bytes` for each worker, 64-byte aligned
  size_t scratch_bytes;
  atomic_bool *bad_index;
} CpuRun;

typedef struct TileProgram TileProgram;

// A compiled step.
typedef struct CpuKernel CpuKernel;
struct CpuKernel {
  const Step *step;
  const char *name;
  const TileProgram *body, *attention_inputs[ATTENTION_INPUTS];
  void (*run)(const CpuKernel *kernel, const CpuRun *run);
  // A worker needs `scratch_bytes`, and `scratch_items` times 32 bytes more.
  size_t scratch_bytes;
  Dim scratch_items;
  const struct Epilogue *epilogue; // of a GEMM
  const struct PoolShape *pool;
  const Body *copy;
  bool is_serial; // a scatter that may write an element twice
};

enum { SCRATCH_ITEM_BYTES = 32 };

CpuKernel cpu_compile_map(const Plan *plan, const Simd *simd, const Step *step); // scatters too
CpuKernel cpu_compile_pool(Arena *arena, const Step *step); // has no `run` unless the step is one that it can do
// Lets a map that only moves elements run as strided copies. It keeps its tile program, for sizes that do not suit
// them.
void cpu_prefer_copy(const Plan *plan, CpuKernel *kernel);
void cpu_run_tiles(const CpuKernel *kernel, const CpuRun *run);
CpuKernel cpu_compile_gemm(const Plan *plan, const Simd *simd, const Step *step);
CpuKernel cpu_compile_attention(Arena *arena, const Simd *simd, const Step *step);
CpuKernel cpu_compile_cell(const Step *step);
CpuKernel cpu_compile_forest(const Step *step);
CpuKernel cpu_compile_rowwise(const Step *step);

// Below this many simple operations, handing work to another thread costs more than it saves.
enum { TASK_ELEMENTS = 1 << 14 };

// How many items of work, each of so many operations, make a task.
static inline int64_t cpu_items_per_task(const CpuRun *run, int64_t items, int64_t operations) {
  enum { TASKS_PER_THREAD = 8 };
  int threads = pool_thread_count(run->pool);
  return threads == 1 ? items : MAX(ceil_div(TASK_ELEMENTS, operations), items / threads / TASKS_PER_THREAD);
}

static inline int64_t run_size(const CpuRun *run, Dim dim) {
  return dim_is_const(dim) ? dim.constant : dim_evaluate(dim, run->sizes);
}

static inline void *run_scratch(const CpuRun *run, int worker) {
  return run->scratch + (size_t)worker * run->scratch_bytes;
}

#endif
