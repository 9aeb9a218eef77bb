// The state of the simulated GPU, shared by the files of the interpreter.
//
// One cluster or team runs at a time, and each of its warps runs until it blocks. An asynchronous operation moves its
// data at once, but nobody may touch the result before the matching wait, so a missing wait is a fault under every
// schedule.
//
// A subgroup narrower than 32 is a warp with fewer lanes, and a wider one is several warps.
//
// Races are found with vector clocks. A warp's epoch grows at each synchronisation, each access is stamped with the
// epoch, and a warp's clock says up to which epoch each other warp's accesses happen before its own.
#ifndef TERCEL_DEVICE_INTERPRETER_MACHINE_H
#define TERCEL_DEVICE_INTERPRETER_MACHINE_H

#include "device/interpreter/interpreter.h"

// Compiles a function a second time for processors with wide vectors.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define VECTORIZED __attribute__((target_clones("fma", "default")))
#else
#define VECTORIZED
#endif

enum {
  LANES = 32,
  WARPGROUP_WARPS = 4,
  MAX_CLUSTER_SIZE = 8,
  NAMED_BARRIERS = 16,
  MAX_MBARRIERS = 64,
  SEVERAL_LANES = LANES,  // in place of a lane: unordered with every lane of the warp
  WHOLE_WARP = LANES + 1, // in place of a lane: an access that the lanes make together
};

typedef uint32_t LaneMask;
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a name to declare
#define EACH_LANE(lane) for (int lane = 0; lane < LANES; lane++)
#define EACH_LANE_IN(lane, mask) EACH_LANE(lane) if ((mask) >> (lane)&1U)

// A boolean is 0 or all ones.
typedef union Register {
  uint32_t u32[LANES];
  int32_t i32[LANES];
  float f32[LANES];
  uint64_t u64[LANES];
  int64_t i64[LANES];
  double f64[LANES];
} Register;

struct Routine {
  const KirKernel *kernel;
  const Target *target;
  int *register_of; // by Val
  int *partner;     // by instruction: an IF's ELSE or END, the END of an ELSE or FOR, and the opening of an END
  int register_count, depth;
  int width;      // the threads of a warp
  int cell_shift; // every shared write covers whole cells of 1 << cell_shift bytes
  bool uses[KIR_OP_COUNT];
  float *f16_values; // by bits
};

// A clock has one epoch for each warp in each plane, followed by the completed phases of each mbarrier. Each plane
// tracks one kind of ordering.
typedef enum Plane {
  PLANE_ORDERED,        // accesses have happened
  PLANE_VISIBLE,        // writes can be read
  PLANE_ASYNC_VISIBLE,  // shared writes can be read by wgmma, and what was read can be overwritten by TMA
  PLANE_DEVICE_VISIBLE, // global writes have passed a fence
  PLANE_WGMMA,          // groups of wgmma have finished
  PLANE_LAUNCH_WAIT,    // the first count alone: earlier kernels have finished
  PLANE_COUNT,
} Plane;

typedef uint32_t *Clock;

typedef enum AccessKind {
  ACCESS_NONE,
  ACCESS_PLAIN,
  ACCESS_ATOMIC,
  ACCESS_COPY,    // an asynchronous copy that has not been waited for
  ACCESS_COUNTED, // a write that lands with a phase of an mbarrier; `time` is that phase, from 1
  ACCESS_WGMMA,   // a read by wgmma; `time` is its group, from 1
  ACCESS_MBARRIER,
} AccessKind;

typedef struct Stamp {
  uint32_t time;
  uint16_t agent; // a warp, or an mbarrier, of the cluster
  uint8_t lane, kind;
} Stamp;

typedef struct SharedCell {
  Stamp write;
  int write_pc;
  uint32_t readers; // the warps of the group that have read it since
} SharedCell;

typedef struct Barrier {
  int arrived, expected, pc;
  uint32_t phase;
  Clock gathering, completed;
} Barrier;

typedef struct Mbarrier {
  Barrier barrier;
  int byte, id;
  int64_t pending_bytes;
  Stamp set_up;
  bool is_fenced;
  uint32_t counted_phase; // the last one with a write in flight, from 1
} Mbarrier;

typedef struct Group {
  int rank, running_warps, spare_registers, mbarrier_count;
  int64_t position[3], number;
  struct Warp *warps;
  uint8_t *shared;
  SharedCell *cells;
  Stamp *reads; // by warp, then cell
  Barrier barriers[NAMED_BARRIERS];
  Mbarrier mbarriers[MAX_MBARRIERS];
  Clock at_exit;
  uint32_t *remote_epochs; // by warp of the cluster: its last access to this group
} Group;

typedef struct Frame {
  LaneMask outer, other; // the lanes around a block, and those that wait for its ELSE
} Frame;

typedef struct PendingCopy {
  int byte, bytes, lane;
  uint32_t batch;
} PendingCopy;

typedef struct VariableState {
  uint32_t wgmma_group;   // the last group of wgmma to write it
  uint32_t touched_after; // how many wgmma fences came before the last ordinary use
  int wgmma_pc;
} VariableState;

// The state of a warp that is reset when the next group starts.
typedef struct WarpState {
  int pc, depth;
  LaneMask active;
  bool lags, is_waiting, has_arrived_at_cluster, is_at_wgmma;
  const Barrier *awaited;
  uint32_t cluster_phase;
  uint32_t epoch, converged; // up to `converged`, the lanes see each other's accesses
  LaneMask dirty, unfenced;  // lanes with writes since then, and with shared writes since their async fence
  uint32_t copy_groups[LANES];
  uint32_t wgmma_groups, wgmma_fences, last_wgmma_group, finished_wgmma_groups;
  int register_budget;
  int first_element; // those that the lanes have, in a block that yields a matrix's elements
} WarpState;

typedef struct Warp {
  struct Machine *machine;
  const Routine *routine;
  Group *group;
  int index, id; // in the group, and in the cluster
  LaneMask lanes;
  WarpState now;
  Register *registers, *variables;
  float **matrices; // row by row; only the first warp of those that share one has it
  VariableState *variable_states;
  Frame *frames;
  Clock clock;
  LIST(PendingCopy) copies;
} Warp;

typedef struct Machine {
  Arena *arena;
  const Dispatch *dispatch;
  const Routine *routine;
  int cluster_size, group_warps, warp_count, clock_size, cell_count;
  Group *groups;
  Warp *warps;
  Barrier cluster_barrier;
  Clock common_clock;
  uint32_t *published; // by warp of the grid: the epoch up to which an atomic has announced its fenced writes
  bool has_waited_for_launch;
  uint64_t random;
} Machine;

static inline Register *operand(const Warp *warp, const KirInstruction *in, int i) {
  return &warp->registers[warp->routine->register_of[in->operands[i]]];
}
static inline Register *result(const Warp *warp, const KirInstruction *in, int i) {
  return &warp->registers[warp->routine->register_of[in->result + i]];
}
static inline bool has_operand(const KirInstruction *in, int i) { return i < in->operand_count && in->operands[i]; }
static inline uint32_t *known(const Warp *warp, Plane plane, int id) {
  return &warp->clock[(int)plane * warp->machine->warp_count + id];
}
static inline uint32_t *known_phases(const Warp *warp, int mbarrier) { return known(warp, PLANE_COUNT, mbarrier); }
static inline Stamp plain_stamp(const Warp *warp, int lane) {
  return (Stamp){warp->now.epoch, (uint16_t)warp->id, (uint8_t)lane, ACCESS_PLAIN};
}
// Whether an ordinary access by a warp of this cluster comes before what `lane` does now.
static inline bool comes_before(Stamp access, const Warp *warp, int lane, Plane plane) {
  if (access.agent != warp->id) return access.time <= *known(warp, plane, access.agent);
  return access.time <= warp->now.converged || (access.lane == lane && lane < LANES);
}
static inline int thread_of(const Warp *warp, int index, int lane) { return index * warp->routine->width + lane; }
static inline int swizzled(int byte, int span) { return span ? byte ^ (byte >> 3 & (span - 16)) : byte; }

// report.c. Names the kernel, the instruction, the group and the thread.
_Noreturn void fault(const Warp *warp, int lane, const char *format, ...) PRINTF_LIKE(3, 4);
_Noreturn void report_deadlock(const Machine *machine);

// execute.c
bool warp_run(Warp *warp); // until it blocks or ends; returns whether anything happened
LaneMask lanes_where(const Register *condition);
void require_all_lanes(const Warp *warp);

// arithmetic.c
void execute_arithmetic(const Warp *warp, const KirInstruction *in);

// shared.c. `access` describes the new access; a write of the bytes that are there already is harmless.
void shared_require_range(const Warp *warp, int lane, int64_t byte, int bytes, int alignment);
const uint8_t *shared_read(Warp *warp, int lane, int byte, int bytes, Stamp access);
void shared_write(Warp *warp, int lane, Group *group, int byte, const void *data, int bytes, Stamp access);
void shared_land_copy(Warp *warp, PendingCopy copy);

// global.c
typedef enum GlobalAccess { GLOBAL_PLAIN, GLOBAL_COHERENT, GLOBAL_ATOMIC } GlobalAccess;
void global_require_launch_wait(const Warp *warp, bool is_constant);
void global_read(Warp *warp, int lane, const Region *region, int64_t byte, void *data, int bytes, GlobalAccess access);
void global_write(Warp *warp, int lane, Region *region, int64_t byte, const void *data, int bytes, GlobalAccess access);
void global_fence(Warp *warp);
void global_publish(Warp *warp);

// access.c
void execute_load(Warp *warp, const KirInstruction *in);
void execute_store(Warp *warp, const KirInstruction *in);
void execute_atomic(Warp *warp, const KirInstruction *in);
void execute_copy(Warp *warp, const KirInstruction *in);
void execute_copy_wait(Warp *warp, const KirInstruction *in);
void execute_store_async(Warp *warp, const KirInstruction *in);
void execute_send(Warp *warp, const KirInstruction *in);
bool execute_receive(Warp *warp, const KirInstruction *in); // returns whether every message has come

// sync.c. Those that return bool say whether the warp may go on; if not, they are called again.
void warp_converge(Warp *warp);
void warp_exit(Warp *warp);
void barrier_reset(Machine *machine, Barrier *barrier, int expected);
bool execute_barrier(Warp *warp, const KirInstruction *in);
void execute_cluster_arrive(Warp *warp, const KirInstruction *in);
bool execute_cluster_wait(Warp *warp);
void execute_mbarrier_init(Warp *warp, const KirInstruction *in);
void execute_mbarrier_arrive(Warp *warp, const KirInstruction *in);
bool execute_mbarrier_wait(Warp *warp, const KirInstruction *in);
void execute_async_fence(Warp *warp);
bool execute_set_registers(Warp *warp, const KirInstruction *in);
Group *reach_group(Warp *warp, int lane, int rank);
Mbarrier *find_mbarrier(const Warp *warp, int lane, Group *group, int byte);
Stamp mbarrier_count_bytes(Warp *warp, int lane, Mbarrier *mbarrier, int bytes); // returns the stamp of those bytes

// matrix.c
void touch_variable(Warp *warp, Var variable);
void execute_ldmatrix(Warp *warp, const KirInstruction *in);
void execute_mma(Warp *warp, const KirInstruction *in);
bool execute_wgmma(Warp *warp, const KirInstruction *in);
void execute_wgmma_wait(Warp *warp, const KirInstruction *in);

// cooperative.c
void coopmat_create(Warp *warp);
void execute_coopmat(Warp *warp, const KirInstruction *in);

// tensor.c
void tensor_check_map(const KirKernel *kernel, int index, const TensorView *view);
void execute_tma_load(Warp *warp, const KirInstruction *in);

#endif
