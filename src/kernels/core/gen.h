// The state of one kernel and its launch while they are generated, and what every generator needs: arguments, symbolic
// sizes as values, dependent launch and split reductions.
#ifndef TERCEL_KERNELS_CORE_GEN_H
#define TERCEL_KERNELS_CORE_GEN_H

#include "kernels/kernels.h"
#include "kir/builder.h"

enum { WARP_SIZE = 32, CACHE_LINE_BYTES = 128, TYPICAL_OPEN_SIZE = 256 };

typedef struct Gen {
  Arena *arena; // lasts for this kernel only
  Plan *plan;
  const Target *target;
  const Step *step;
  KernelSet *set;
  KirBuilder *k;
  Launch launch;
  TileRanking ranking; // what the generator chose its tile configuration from, if it has any
  // A generator that leaves some of these is run again for each.
  const struct TileAlternative *next_alternative;
  int alternatives_left;
  Var clock;
  bool has_reported_clock;
  // Without device-scope fences, a generator runs twice: for the part before its split reduction, and for the rest.
  bool has_split_reduction, is_reduction_launch;
  const Buffer *shared_buffer; // the result of the step's prologue, which lives in shared memory
  int shared_buffer_byte;
  LIST(Val) params;   // the Val of each of launch.params
  Table shared_sizes; // the Val of each size that has been loaded, by its index in KernelSet.sizes
} Gen;

// A linked list that gives index variables their values.
typedef struct IndexScope {
  const struct IndexScope *outer;
  const DimAtom *variable;
  Val value;
} IndexScope;

static inline int gen_spills(const Gen *gen) { return gen->plan->spills ? gen->plan->spills[gen->launch.step] : 0; }

KirBuilder *gen_begin(Gen *gen, const char *name, int threads);
KirKernel *gen_finish(Gen *gen); // kernels.c calls it when the generator has returned
static inline int gen_limit_threads(const Gen *gen, int wanted) { return MIN(wanted, gen->target->max_threads); }
void gen_grid(Gen *gen, Dim x, Dim y, Dim z);
KirAddress gen_element(Gen *gen, const Buffer *buffer, Val index); // for reading
KirAddress gen_element_to_write(Gen *gen, const Buffer *buffer, Val index);
KirAddress gen_launch_word(Gen *gen, int launch_memory, Val index); // in LAUNCH_STATUS, LAUNCH_SCRATCH...
int gen_tensor_map(Gen *gen, const Buffer *buffer, Dim offset, KirTensorMap code_part, LaunchMap launch_part);
Val gen_param(Gen *gen, int value); // in place of a constant, so that steps which differ only in it share a kernel
Val gen_launch_number(Gen *gen);

// The size to tune a kernel for. An open size is assumed to grow beyond a small first value.
static inline int64_t typical_size(Dim size) { return MIN(MAX(dim_hint(size), TYPICAL_OPEN_SIZE), dim_high(size)); }

const IndexScope *scope_with(Gen *gen, const IndexScope *outer, Dim variable, Val value);
Val gen_dim(Gen *gen, const IndexScope *scope, Dim dim);      // KIR_I32
Val gen_wide_dim(Gen *gen, const IndexScope *scope, Dim dim); // KIR_I64
static inline Val gen_size(Gen *gen, Dim size) { return gen_dim(gen, NULL, size); }
// The bounds mask `position < limit`, or no value if `limit` is a multiple of `granule`, so that no tile crosses it.
Val gen_below(Gen *gen, Val position, Dim limit, int64_t granule);
// Splits a flat position into coordinates over the extents, slowest first.
void gen_unflatten(Gen *gen, Val position, int count, const Dim *extents, Val *coordinates);

// Programmatic dependent launch: waits for earlier kernels and lets the next one start. Only weights may be read
// before.
void gen_await_inputs(Gen *gen);
// Keeps the loads so far together. NVIDIA's Vulkan driver would put each off until its first use, and so wait in turn.
static inline void gen_issue_loads(Gen *gen) {
  if (gen->target->has_fragments) k_do(gen->k, KIR_SCHEDULE_FENCE);
}
// Stores the time at which that wait ended, for the profiler. A generator may call this at an idle moment; otherwise it
// is called at the end of the kernel.
void gen_report_clock(Gen *gen);

// The reduction of split-K and split-KV. Each group writes its partial tile to scratch memory, and the last to arrive
// combines them in a fixed order, so the result is deterministic. The splits must lie along axis 1 of the grid. The
// whole group must call gen_arrives_last, which overwrites the first word of shared memory.
void gen_reserve_split_reduction(Gen *gen, Dim tiles, int64_t tile_bytes);
Val gen_arrives_last(Gen *gen, Val tile, int groups);

// A GEMV runs its step's prologue (a norm, say) in every group: call the first before gen_await_inputs, the second
// after.
struct RowReducer *prologue_prepare(Gen *gen);
void prologue_run(struct RowReducer *rows);

// The generators of kernels/elementwise.
void generate_map(Gen *gen);
void generate_rows(Gen *gen);
// A body with short rows as one part of a launch that has begun: the workgroups that it takes, and the code of one.
Dim bundled_rows_groups(Gen *gen, const Body *body);
void bundled_rows_emit(Gen *gen, const Body *body, Val group);
void generate_combining_scatter(Gen *gen);
void generate_scan(Gen *gen);
void generate_sort(Gen *gen);

void generate_recurrent(Gen *gen);
void generate_suppress(Gen *gen);
void generate_box_pool(Gen *gen);

#endif
