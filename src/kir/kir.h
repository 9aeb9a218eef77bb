// The kernel IR (KIR): a flat list of typed instructions with structured control flow. Generators build it, the
// printers turn it into PTX, SPIR-V or WGSL, and the interpreter defines its meaning.
//
// Values are scalars in SSA form, visible until the end of the block that defines them. Mutable variables carry state
// out of blocks. Narrow data travels packed in KIR_I32 words. A group (a CUDA thread block, a Vulkan workgroup) is
// one-dimensional, and groups form a 3D grid. A subgroup is a warp.
#ifndef TERCEL_KIR_KIR_H
#define TERCEL_KIR_KIR_H

#include "base/checksum.h"
#include "base/table.h"
#include "base/text.h"
#include "target/target.h"

typedef enum KirType { KIR_VOID, KIR_BOOL, KIR_I32, KIR_I64, KIR_F32, KIR_F64 } KirType;

typedef int32_t Val; // 0 is no value; the results of one instruction are consecutive
typedef int32_t Var; // consecutive when declared together

// Each comment gives (operands) [the member of KirAttributes] -> results. `mask` is a KIR_BOOL or no value.
typedef enum KirOp {
  KIR_CONST,  // [bits]
  KIR_PARAM,  // [param] -> a KIR_I32 or KIR_I64 that the launch supplies
  KIR_THREAD, // -> the thread's index in its group
  KIR_GROUP,  // [axis] -> the group's index; a cluster is a run of groups along axis 0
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
  KIR_NAN_MAX,   // NaN wins
  KIR_CLAMP_ABS, // (x, limit: KIR_F32) -> x within [-limit, limit], and either bound for NaN; needs tensor cores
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
  KIR_FAST_SIN,   // to about 2^-21 absolute between -pi and pi; needs fragments, like KIR_FAST_COS
  KIR_FAST_COS,
  KIR_FAST_TANH, // to about 2^-11; needs tensor cores
  KIR_EQ,
  KIR_NE,
  KIR_LT,
  KIR_LE,
  KIR_ULT,    // -> KIR_BOOL; NaN is unequal to everything
  KIR_SELECT, // (condition, if true, if false)

  KIR_CONVERT,  // between numeric types; floats become integers toward zero, saturating, NaN as 0
  KIR_UCONVERT, // likewise, with the integers unsigned
  KIR_BITCAST,
  KIR_PACK_HALVES, // (low, high: KIR_F32) [packed] -> a word
  KIR_PACK_FINITE, // the same in float16, with the largest finite value for any beyond it; see KIR_NEEDS_SPLITS
  KIR_UNPACK_HALF, // (word) [packed] -> KIR_F32
  // (low, high: KIR_F32, word) [packed] -> the word moved up by two bytes, which the floats fill: rounded to
  // the nearest and saturated, NaN as 0 in an integer and 0x7f in a float8. Needs tensor cores for that type.
  KIR_PACK_BYTES,
  KIR_FMA_HALVES,    // (a, b, c: words of two halves) [packed] -> a word; needs tensor cores
  KIR_AND_OR,        // (a, b, c: words) -> a & b | c
  KIR_PERMUTE_BYTES, // (low, high: words) [selector]: prmt
  KIR_JOIN_WORDS,    // (low, high) -> KIR_I64

  KIR_GET, // [variable]
  KIR_SET, // (value) [variable]
  KIR_FOR, // (first, end, step) -> the counter, while it is less than `end`; never unrolled
  KIR_IF,  // (condition)
  KIR_ELSE,
  KIR_END, // of the innermost KIR_FOR or KIR_IF

  // KirAccess says how an address is formed from `index`, a signed KIR_I32. An access has 1, 2, 4, 8 or 16 bytes and
  // is aligned to its size.
  KIR_LOAD,     // (index, mask) [access] -> max(1, bytes / 4) words; zeros where masked
  KIR_STORE,    // (index, mask, words...) [access]
  KIR_ATOMIC,   // (index, mask, value) [access] -> the old word; relaxed, at device scope
  KIR_PREFETCH, // (index, mask) [access]: fetches the line into L2
  KIR_FENCE,    // orders this thread's global accesses, and those it has seen through barriers, at device scope

  KIR_BARRIER,       // of the whole group
  KIR_NAMED_BARRIER, // (id from 1 to 15) [barrier]
  KIR_SUBGROUP_BARRIER,
  KIR_SCHEDULE_FENCE, // only a hint: the device's compiler should move nothing across it
  KIR_SHUFFLE_XOR,    // (32-bit value) [lane_mask]; every lane takes part in subgroup operations
  KIR_SHUFFLE,        // (32-bit value, lane)
  KIR_ANY,            // (condition): whether it holds in any lane; only beside mma.sync

  // cp.async.
  KIR_COPY_ASYNC, // (index, mask, shared byte) [access] of 4, 8 or 16 bytes; writes zeros where masked
  KIR_COPY_COMMIT,
  KIR_COPY_WAIT, // [pending]

  // ldmatrix and mma.sync. kir/mma.h has the shapes, types and fragment layouts.
  KIR_LDMATRIX, // (shared byte) [ldmatrix] -> a word for each matrix
  KIR_MMA,      // (A registers..., B registers..., then if it is block-scaled a word of scales for each) [mma]

  // Programmatic dependent launch. Before the wait, a kernel may touch only shared memory and constant buffers.
  KIR_LAUNCH_WAIT,    // until earlier kernels have finished
  KIR_LAUNCH_TRIGGER, // lets the next kernel start

  // mbarriers, TMA, wgmma and clusters. Barriers and tiles are given by their byte in shared memory.
  KIR_MBARRIER_INIT,   // (barrier) [arrivals]
  KIR_MBARRIER_ARRIVE, // (barrier, bytes to expect or no value, rank in the cluster or no value for this group)
  KIR_MBARRIER_WAIT,   // (barrier, parity of the phase that must have completed)
  KIR_ASYNC_FENCE,     // the proxy fence: puts this thread's shared accesses and barrier set-up before TMA and wgmma
  KIR_TMA_PREFETCH,    // [tma]: fetches the tensor map's descriptor
  KIR_TMA_LOAD,        // (tile, barrier, coordinates innermost first..., im2col offsets from x on, if any) [tma]
  KIR_WGMMA_FENCE,
  // (accumulate: KIR_BOOL, B tile, then the A tile or the A registers) [mma]. Tiles have 128-byte swizzled rows and
  // 1024 bytes between groups of 8 rows. They are aligned to 1024 bytes, apart from a step along the row.
  KIR_WGMMA,
  KIR_WGMMA_COMMIT,
  KIR_WGMMA_WAIT,     // [pending]
  KIR_SET_REGISTERS,  // [registers]: setmaxnreg
  KIR_CLUSTER_ARRIVE, // [releases]
  KIR_CLUSTER_WAIT,
  // (shared byte, rank, barrier, 1, 2 or 4 words...): st.async into the shared memory of another group of the cluster.
  // The bytes are counted at that group's mbarrier.
  KIR_STORE_ASYNC,

  // Messages between the groups of a team. Each is a word and a tag in 8 bytes of global memory, which arrive together
  // and so need no fence. They order no other access.
  KIR_SEND,    // (index, mask, word, tag) [access]
  KIR_RECEIVE, // (tag, indices...) [access] -> the words of two adjacent messages at each index, once all have the tag

  // SPV_KHR_cooperative_matrix. The matrices are opaque variables, named by their index in KirKernel.matrices.
  KIR_COOPMAT_FILL,     // (value) [coopmat]
  KIR_COOPMAT_LOAD,     // (the index of a 16-byte vector of shared memory) [coopmat]
  KIR_COOPMAT_STORE,    // likewise
  KIR_COOPMAT_MULTIPLY, // [coopmat]: matrix += sources[0] * sources[1]
  KIR_COOPMAT_SCALE,    // [coopmat]: matrix *= sources[0], element by element
  KIR_COOPMAT_ADD,      // likewise with +=

  // SPV_NV_cooperative_matrix2, whose matrices span the group. A slice of a tensor has a size, a stride, a start and a
  // length for each axis, slowest first, and fills the matrix row by row.
  KIR_COOPMAT_LOAD_SLICE,  // (index, no mask, slice...) [access]
  KIR_COOPMAT_STORE_SLICE, // likewise
  KIR_COOPMAT_CONVERT,     // [coopmat]: from sources[0]
  KIR_COOPMAT_REDUCE,      // [coopmat]: fills each row with the reduction of that row of sources[0]
  // [coopmat] -> row, column, and the bits of each source's element. Opens a block that runs for each element, shares
  // no variable with the rest of the kernel, and ends with KIR_COOPMAT_YIELD and KIR_END.
  KIR_COOPMAT_EACH,
  // Loads a 2D slice of quantised words, each of which holds 8 elements of the last axis -> the word, its row, its
  // index in the row, and the element's index in the word. Opens a block as KIR_COOPMAT_EACH does, but this one may use
  // only constants from outside.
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
    // If not 0, all lanes give the same byte, where a tile of 16 rows by 32 bytes starts. This is its pitch in bytes.
    int pitch;
    bool goes_across; // the tile's second matrix lies beside the first, and not below it
  } ldmatrix;
  struct {
    int index;        // in the table of kir/mma.h
    Var accumulators; // the first of consecutive variables
    int n;
    bool a_is_transposed; // for wgmma: A is M-major in shared memory
    int a_stride_bytes;   // for wgmma: the stride byte offset of A's descriptor, or 0 for whole blocks of 1024 bytes
    bool b_is_transposed; // for wgmma: B is N-major in shared memory
    int b_leading_bytes;  // for wgmma: the leading byte offset of B's descriptor
  } mma;
  struct {
    int map;            // in KirKernel.maps
    int multicast_mask; // a bit for each rank of the cluster that receives the tile, or 0 for this group alone
    bool evicts_first;  // a hint to L2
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
    KirOp reduction; // KIR_ADD, KIR_MAX, or KIR_SELECT for any one of elements that are all the same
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
  bool is_settled;  // no other launch of the run writes it, so cp.async may fetch it before the launch wait
} KirBuffer;

// The part of a tensor map that code depends on. The launch supplies its address, sizes and strides.
typedef struct KirTensorMap {
  DType type;
  int rank;
  int box[KIR_MAX_MAP_RANK]; // innermost first; for im2col: channels, pixels
  int swizzle_bytes;         // 0, 32, 64 or 128
  bool is_im2col;            // rank 3 to 5: channel, x, perhaps y and z, image
  bool is_constant;
} KirTensorMap;

enum { KIR_MAX_IM2COL_AXES = KIR_MAX_MAP_RANK - 2 };

// The spatial axes of an im2col map, and 0 for a tiled one.
static inline int kir_im2col_axes(const KirTensorMap *map) { return map->is_im2col ? map->rank - 2 : 0; }

// Arguments come in this order: tensor maps, buffers, params.
typedef struct KirKernel {
  const char *name;          // letters, digits and underscores
  int threads, cluster_size; // 0 or 1 without clusters
  int team_size;             // 0, or the groups in each run along axis 0 that may wait for one another's messages
  int groups_per_sm;         // the occupancy to compile for, which caps registers; 0 for none
  bool reads_once;           // L1 would save it few reads of what other kernels have written
  bool wants_cache;          // it rereads much memory, so L1 should be preferred to shared memory
  int shared_bytes;          // one block, aligned to 1024 bytes
  LIST(KirTensorMap) maps;
  LIST(KirBuffer) buffers;
  LIST(KirType) params;
  LIST(KirType) values; // by Val
  LIST(KirType) variables;
  LIST(KirCoopmat) matrices;
  LIST(KirInstruction) code;
} KirKernel;

static inline KirType kir_accumulator_type(DType operand) {
  return dtype_is_byte(operand) ? KIR_I32 : operand == DT_F64 ? KIR_F64 : KIR_F32;
}

// Fails, naming the instruction, if the kernel is ill-formed or needs what the target lacks.
void kir_verify(const KirKernel *kernel, const Target *target);
void kir_dump(Text *text, const KirKernel *kernel);
Digest kir_digest(Arena *scratch, const KirKernel *kernel); // equal only for equal kernels
KirKernel *kir_copy(Arena *arena, const KirKernel *kernel);
bool *kir_touched_buffers(Arena *arena, const KirKernel *kernel); // by buffer: whether it is loaded, stored or updated

#endif
