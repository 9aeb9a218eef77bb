// One kernel and its launch, being generated: its arguments, and dimensions as values.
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
  Var clock;
  bool has_reported_clock;
  bool has_split_reduction,
      is_reduction_launch;     // without fences, what follows a meeting is generated again as a launch of its own
  const Buffer *shared_buffer; // what the prologue makes, if this kernel runs it: it then lies in shared memory
  int shared_buffer_byte;
  LIST(Val) params;   // beside launch.params
  Table shared_sizes; // the Val of each that is loaded, by its place in the set
} Gen;

// The values of index variables.
typedef struct Scope {
  const struct Scope *outer;
  const DimAtom *variable;
  Val value;
} Scope;

KirBuilder *gen_begin(Gen *gen, const char *name, int threads);
static inline int gen_limit_threads(const Gen *gen, int wanted) { return MIN(wanted, gen->target->max_threads); }
void gen_grid(Gen *gen, Dim x, Dim y, Dim z);
KirAddress gen_element(Gen *gen, const Buffer *buffer, Val index); // for reading
KirAddress gen_element_to_write(Gen *gen, const Buffer *buffer, Val index);
KirAddress gen_launch_word(Gen *gen, int launch_memory, Val index); // in LAUNCH_STATUS or its fellows
int gen_tensor_map(Gen *gen, const Buffer *buffer, Dim offset, KirTensorMap code_part, LaunchMap launch_part);
Val gen_launch_number(Gen *gen);

// What to shape a kernel for. A size that is left open will not stay as small as it may first be seen.
static inline int64_t typical_size(Dim size) { return MIN(MAX(dim_hint(size), TYPICAL_OPEN_SIZE), dim_high(size)); }

const Scope *scope_with(Gen *gen, const Scope *outer, Dim variable, Val value);
Val gen_dim(Gen *gen, const Scope *scope, Dim dim);      // KIR_I32
Val gen_wide_dim(Gen *gen, const Scope *scope, Dim dim); // KIR_I64
static inline Val gen_size(Gen *gen, Dim size) { return gen_dim(gen, NULL, size); }
// The mask position < limit, or no value where `limit` is a multiple of `granule`, so that no tile crosses it.
Val gen_below(Gen *gen, Val position, Dim limit, int64_t granule);
// Splits a position over extents, slowest first.
void gen_unflatten(Gen *gen, Val position, int count, const Dim *extents, Val *coordinates);

// Waits for earlier kernels, and lets the next one start its own preparations.
void gen_await_inputs(Gen *gen);
// Stores when that was. It is done at the end of a kernel that has not called it at an idle moment.
void gen_report_clock(Gen *gen);

// Groups that share a tile meet through scratch memory: each leaves its part there, and the last to arrive, whichever
// it is, combines them in a fixed order. Arriving takes the whole group and the first word of shared memory.
// The parts must lie along axis 1 of the grid.
void gen_reserve_split_reduction(Gen *gen, Dim tiles, int64_t tile_bytes);
Val gen_arrives_last(Gen *gen, Val tile, int groups);

// A generator may run its step's prologue in each group: the first call before it awaits its inputs, the second after.
// Otherwise the prologue gets a launch of its own.
struct Rows *prologue_prepare(Gen *gen);
void prologue_run(struct Rows *rows);

// The generators.
void generate_map(Gen *gen);
void generate_rows(Gen *gen);
void generate_combining_scatter(Gen *gen);
void generate_scan(Gen *gen);
void generate_sort(Gen *gen);
void generate_product(Gen *gen);

#endif
