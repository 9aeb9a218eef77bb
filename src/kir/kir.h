// The kernel IR: a flat list of typed instructions with structured control flow. The interpreter defines its meaning.
//
// Values are scalars, set once, and visible until the end of the block that made them. Variables carry state out of
// blocks. Narrow data travels as packed KIR_I32 words. A group of threads is one-dimensional; groups form a 3D grid.
#ifndef TERCEL_KIR_KIR_H
#define TERCEL_KIR_KIR_H

#include "base/checksum.h"
#include "base/table.h"
#include "base/text.h"
#include "target/target.h"

typedef enum KirType { KIR_VOID, KIR_BOOL, KIR_I32, KIR_I64, KIR_F32, KIR_F64 } KirType;

typedef int32_t Val; // 0 is no value; the results of one instruction are consecutive
typedef int32_t Var; // consecutive when declared together

// Each comment gives (operands) [immediates] -> results. `mask` is a KIR_BOOL or no value.
typedef enum KirOp {
  KIR_CONST,  // [bits]
  KIR_PARAM,  // [slot] -> a KIR_I32 or KIR_I64 that the launch supplies
  KIR_THREAD, // -> the place in the group
  KIR_GROUP,  // [axis]; a cluster is a run of groups along axis 0
  KIR_CLOCK,  // -> the device's nanoseconds, modulo 2^32

  // Operands and result share a type. Integers wrap, and are signed unless the name starts with U. Floats round to
  // the nearest and are never contracted. Integer division by zero gives any value. Shift counts are KIR_I32, below the
  // width.
  KIR_ADD,
  KIR_SUB,
  KIR_MUL,
  KIR_DIV,
  KIR_UDIV,
  KIR_REM,
  KIR_UREM,
  KIR_UMULHI,
  KIR_FMA,
  KIR_MIN,
  KIR_MAX, // on floats a number wins over NaN
  KIR_NAN_MIN,
  KIR_NAN_MAX, // NaN wins
  KIR_UMIN,
  KIR_UMAX,
  KIR_NEG,
  KIR_ABS,
  KIR_AND,
  KIR_OR,
  KIR_XOR,
  KIR_NOT, // on booleans too
  KIR_SHL,
  KIR_SHR,
  KIR_USHR,
  KIR_FLOOR,
  KIR_CEIL,
  KIR_ROUND,
  KIR_TRUNC,
  KIR_SQRT,
  KIR_FAST_EXP2,
  KIR_FAST_RCP,
  KIR_FAST_RSQRT, // KIR_F32, to about 2 ulp, subnormals flushed
  KIR_FAST_TANH,  // to about 2^-11; needs tensor cores
  KIR_EQ,
  KIR_NE,
  KIR_LT,
  KIR_LE,
  KIR_ULT,    // -> KIR_BOOL; NaN is unequal to everything
  KIR_SELECT, // (condition, if true, if false)

  KIR_CONVERT,  // between numeric types; floats become integers toward zero, saturating, NaN as 0
  KIR_UCONVERT, // likewise, with the integers unsigned
  KIR_BITCAST,
  KIR_PACK_HALVES, // (low, high: KIR_F32) [DT_F16 or DT_BF16] -> a word
  KIR_UNPACK_HALF, // (word) [DT_F16 or DT_BF16, 0 for low or 1 for high] -> KIR_F32
  // (low, high: KIR_F32, word) [DT_I8 or DT_U8] -> the word moved up by two bytes, which the floats fill: rounded to
  // the nearest and saturated, NaN as 0. Needs tensor cores.
  KIR_PACK_BYTES,
  KIR_FMA_HALVES,    // (a, b, c: words of two halves) [DT_F16 or DT_BF16] -> a word; needs tensor cores
  KIR_AND_OR,        // (a, b, c: words) -> a & b | c
  KIR_PERMUTE_BYTES, // (low, high: words) [a hexadecimal digit for each byte of the result: which of the 8 it takes]
  KIR_JOIN_WORDS,    // (low, high) -> KIR_I64

  KIR_GET, // [variable]
  KIR_SET, // (value) [variable]
  KIR_FOR, // (first, end, step) -> the counter, while it is less than `end`; never unrolled
  KIR_IF,  // (condition)
  KIR_ELSE,
  KIR_END, // of the innermost KIR_FOR or KIR_IF

  // An address is the operand `index` (signed KIR_I32) with the immediates [buffer, scale, displacement]: the byte
  // index * scale + displacement of that buffer, a multiple of the access's size. Sizes are 1, 2, 4, 8 or 16 bytes.
  KIR_LOAD,     // (index, mask) [address, bytes, KirLoadKind] -> max(1, bytes / 4) words; zeros where masked
  KIR_STORE,    // (index, mask, words...) [address, bytes]
  KIR_ATOMIC,   // (index, mask, value, expected) [address, KirAtomic] -> the old word; relaxed, across the device
  KIR_PREFETCH, // (index, mask) [address]: asks the device's cache for the line
  KIR_FENCE,    // orders this thread's global accesses, and those it has seen through barriers, across the device

  KIR_BARRIER,       // the whole group
  KIR_NAMED_BARRIER, // (id from 1 to 15) [threads, 1 to wait or 0 only to arrive]
  KIR_SUBGROUP_BARRIER,
  KIR_SCHEDULE_FENCE, // only a hint: the device's compiler should move nothing across it
  KIR_SHUFFLE_XOR,    // (32-bit value) [lane mask]; every lane takes part in subgroup operations
  KIR_SHUFFLE,        // (32-bit value, lane)

  // has_cp_async
  KIR_COPY_ASYNC, // (index, mask, shared byte) [address, bytes: 4, 8 or 16]; writes zeros where masked
  KIR_COPY_COMMIT,
  KIR_COPY_WAIT, // [groups that may stay pending]

  // mma_k > 0. Fragments are laid out as in PTX. With an 8-bit operand type, B is DT_I8 and sums are KIR_I32.
  KIR_LDMATRIX, // (shared byte) [1, 2 or 4 matrices, transposed] -> words: ldmatrix
  KIR_MMA,      // (A words..., B words...) [first of 4 accumulators, operand type, K]: m16n8; DT_F32 means tf32

  // has_dependent_launch. Before the wait a kernel may touch only shared memory and KirBuffer.is_constant buffers.
  KIR_LAUNCH_WAIT,    // until earlier kernels have finished
  KIR_LAUNCH_TRIGGER, // lets the next kernel start

  // has_mbarriers, has_tma, has_wgmma, has_clusters. Barriers and tiles are given by their shared byte.
  KIR_MBARRIER_INIT,   // (barrier) [arrivals]
  KIR_MBARRIER_ARRIVE, // (barrier, bytes to expect or no value, rank in the cluster or no value for this group)
  KIR_MBARRIER_WAIT,   // (barrier, parity of the phase that must have completed)
  KIR_ASYNC_FENCE,     // makes this thread's shared stores and barrier set-up visible to tensor copies and wgmma
  KIR_TMA_PREFETCH,    // [map]: fetches the descriptor
  // (tile, barrier, coordinates innermost first..., and for im2col the window's x and y offsets) [map, multicast mask]
  KIR_TMA_LOAD,
  KIR_WGMMA_FENCE,
  // (accumulate: KIR_BOOL, B tile, then the A tile or 4 A words) [first of N / 2 accumulators, operand type, N,
  // B transposed, B's leading byte offset]: m64, 32 bytes deep. Tiles have 128-byte swizzled rows, 1024 bytes between
  // groups of 8 rows, and are 1024-byte aligned but for a step along the row.
  KIR_WGMMA,
  KIR_WGMMA_COMMIT,
  KIR_WGMMA_WAIT,     // [groups that may stay pending]
  KIR_SET_REGISTERS,  // [count, 1 to raise or 0 to lower]
  KIR_CLUSTER_ARRIVE, // [1 to release this thread's writes, 0 for relaxed]
  KIR_CLUSTER_WAIT,
  // (shared byte, rank, barrier, 1, 2 or 4 words...): likewise, counting its bytes at that group's mbarrier: st.async
  KIR_STORE_ASYNC,

  // subgroup_coopmat. Cooperative matrices are opaque variables, named by their place in KirKernel.matrices.
  KIR_COOPMAT_FILL,     // (value) [matrix]
  KIR_COOPMAT_LOAD,     // (16-byte piece of shared memory) [matrix, pieces from line to line, 1 if lines are columns]
  KIR_COOPMAT_STORE,    // likewise
  KIR_COOPMAT_MULTIPLY, // [sums, a, b]: adds the product
  KIR_COOPMAT_SCALE,    // [matrix, factors]: element by element

  // workgroup_coopmat. A slice has a size, a stride, a first place and a length for each axis, slowest first, and fills
  // the matrix row by row.
  KIR_COOPMAT_LOAD_SLICE,  // (index, no mask, slice...) [address, matrix, KirSliceFlags]
  KIR_COOPMAT_STORE_SLICE, // likewise
  KIR_COOPMAT_CONVERT,     // [to, from]
  KIR_COOPMAT_REDUCE,      // [to, from, KIR_ADD or KIR_MAX]: fills each row with the result for that row
  // [to, count of sources, sources...] -> row, column, and the bits of each source's element. Opens a block that runs
  // for each element, shares no variable with the rest of the kernel, and ends with KIR_COOPMAT_YIELD and KIR_END.
  KIR_COOPMAT_EACH,
  // As KIR_COOPMAT_LOAD_SLICE, from two axes of words that each hold 8 elements of the last -> the word, the line, the
  // word's place in it, and the element's place in the word. Opens a block like the above, but that uses no value from
  // outside other than constants.
  KIR_COOPMAT_DECODE_SLICE,
  KIR_COOPMAT_YIELD, // (the element's new value)
  KIR_OP_COUNT,
} KirOp;

typedef enum KirLoadKind {
  KIR_LOAD_PLAIN,
  KIR_LOAD_STREAMING, // a hint: constant data that is read once, and whose neighbours are read soon
  KIR_LOAD_COHERENT,  // sees what other groups of this launch wrote before a fence
} KirLoadKind;

typedef enum KirAtomic {
  KIR_ATOMIC_ADD,
  KIR_ATOMIC_AND, // these two only on portable targets
  KIR_ATOMIC_OR,
} KirAtomic;

typedef enum KirSliceFlags {
  KIR_SLICE_TRANSPOSED = 1, // its two axes are columns, then rows
  KIR_SLICE_CLIPPED = 2,    // it may reach outside the sizes, where loads give zeros and stores do nothing
} KirSliceFlags;

typedef enum KirCoopmatUse { KIR_COOPMAT_A, KIR_COOPMAT_B, KIR_COOPMAT_ACCUMULATOR } KirCoopmatUse;

typedef struct KirCoopmat {
  DType type;
  int rows, columns;
  KirCoopmatUse use;
  bool spans_group; // or else each subgroup has its own
} KirCoopmat;

static inline bool kir_yields_elements(KirOp op) { return op == KIR_COOPMAT_EACH || op == KIR_COOPMAT_DECODE_SLICE; }
static inline bool kir_opens_block(KirOp op) { return op == KIR_FOR || op == KIR_IF || kir_yields_elements(op); }

static inline bool kir_is_access(KirOp op) { return op == KIR_LOAD || op == KIR_STORE || op == KIR_ATOMIC; }

enum { KIR_DECODED_ELEMENTS = 8, KIR_SHARED = -1, KIR_MAX_MAP_RANK = 5, KIR_MAX_SOURCES = 3 };

// A memory access. Its address is byte `index * scale + displacement` of the buffer, where `index` is operand 0.
typedef struct KirAccess {
  int buffer; // in KirKernel.buffers, or KIR_SHARED
  int scale;
  int64_t displacement;
  int bytes;
  KirLoadKind load_kind;
  KirAtomic atomic;
  int matrix;           // the cooperative matrix that a slice is loaded into or stored from
  unsigned slice_flags; // KirSliceFlags
} KirAccess;

// The compile-time fields of an instruction. Each operation uses one member, and kir/attributes.c lists which.
typedef union KirAttributes {
  int64_t bits; // of a constant, zero-extended
  int param;    // in KirKernel.params
  int axis;     // of the grid
  Var variable;
  int selector;  // a hexadecimal digit for each byte of the result, which says which of the 8 source bytes it takes
  int lane_mask; // XORed with a lane's number to give the lane that it reads
  int pending;   // how many committed groups may still be in flight after a wait
  int arrivals;  // that complete a phase of an mbarrier
  bool releases; // whether an arrival publishes this thread's earlier writes
  KirAccess access;
  struct {
    DType type; // of the elements in the word
    int half;   // 0 for the low one, 1 for the high
  } packed;
  struct {
    int threads;
    bool waits; // or else it only arrives
  } barrier;
  struct {
    int count; // 1, 2 or 4 matrices of 8x8
    bool is_transposed;
  } ldmatrix;
  struct {
    int index;        // in the table of kir/mma.h
    Var accumulators; // the first of consecutive variables
    int n;
    bool b_is_transposed; // for wgmma: B is N-major in shared memory
    int b_leading_bytes;  // for wgmma: the leading byte offset of B's descriptor
  } mma;
  struct {
    int map;            // in KirKernel.maps
    int multicast_mask; // a bit for each rank of the cluster that receives the tile, or 0 for this group alone
  } tma;
  struct {
    int count;
    bool raises;
  } registers;
  struct {
    int matrix; // the result, or what is stored
    int sources[KIR_MAX_SOURCES], source_count;
    int stride; // between rows (or columns) in shared memory, in 16-byte vectors
    bool is_column_major;
    KirOp reduction; // KIR_ADD or KIR_MAX
  } coopmat;
} KirAttributes;

typedef struct KirInstruction {
  KirOp op;
  KirType type; // of the results
  Val result;
  int result_count, operand_count;
  const Val *operands;
  KirAttributes attributes;
} KirInstruction;

static inline int kir_access_bytes(const KirInstruction *access) { return access->attributes.access.bytes; }

// The matrix that a cooperative matrix instruction writes or stores.
static inline int kir_coopmat_of(const KirInstruction *instruction) {
  KirOp op = instruction->op;
  bool is_slice = op == KIR_COOPMAT_LOAD_SLICE || op == KIR_COOPMAT_STORE_SLICE || op == KIR_COOPMAT_DECODE_SLICE;
  return is_slice ? instruction->attributes.access.matrix : instruction->attributes.coopmat.matrix;
}

typedef struct KirBuffer {
  bool is_written;  // by this kernel
  bool is_constant; // no kernel ever writes it
} KirBuffer;

// The part of a tensor map that code depends on. The launch supplies its address, sizes and strides.
typedef struct KirTensorMap {
  DType type;
  int rank;
  int box[KIR_MAX_MAP_RANK]; // innermost first; for im2col: channels, pixels
  int swizzle_bytes;         // 0, 32, 64 or 128
  bool is_im2col;            // rank 4: channel, x, y, image
  bool is_constant;
} KirTensorMap;

// Arguments come in this order: tensor maps, buffers, params.
typedef struct KirKernel {
  const char *name;          // letters, digits and underscores
  int threads, cluster_size; // 0 or 1 without clusters
  int groups_per_sm;         // how many should fit at once, which caps registers; 0 for no wish
  bool wants_cache;          // it reads the same memory many times, and for long
  int shared_bytes;          // one block, aligned to 1024 bytes
  LIST(KirTensorMap) maps;
  LIST(KirBuffer) buffers;
  LIST(KirType) params;
  LIST(KirType) values; // by Val
  LIST(KirType) variables;
  LIST(KirCoopmat) matrices;
  LIST(KirInstruction) code;
} KirKernel;

static inline KirType kir_accumulator_type(DType operand) { return dtype_is_byte(operand) ? KIR_I32 : KIR_F32; }

// Fails, naming the instruction, if the kernel is ill-formed or needs what the target lacks.
void kir_verify(const KirKernel *kernel, const Target *target);
void kir_dump(Text *text, const KirKernel *kernel);
Digest kir_digest(Arena *scratch, const KirKernel *kernel); // equal for equal kernels alone
KirKernel *kir_copy(Arena *arena, const KirKernel *kernel);
bool *kir_touched_buffers(Arena *arena, const KirKernel *kernel); // by buffer: whether a kir_is_access names it

#endif
