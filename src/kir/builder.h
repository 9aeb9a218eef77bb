// Builds kernels. Pure instructions get constant folding, common subexpression elimination within their scope, and
// dead code elimination.
//
// C leaves the order of a call's arguments open, so nested calls may build in either order. kir_finish places each pure
// instruction at its first use, so every C compiler gives the same kernel. Anything else, loads and k_get included,
// must be built in a statement of its own.
#ifndef TERCEL_KIR_BUILDER_H
#define TERCEL_KIR_BUILDER_H

#include "kir/kir.h"

typedef struct KirBuilder KirBuilder;

typedef struct KirAddress {
  int buffer; // or KIR_SHARED
  Val index;
  int scale;
  int64_t displacement; // in bytes; the builder moves a constant term of the index here
} KirAddress;

KirBuilder *kir_begin(Arena *arena, const Target *target, const char *name, int threads);
KirKernel *kir_kernel(KirBuilder *k); // for declaring buffers, tensor maps and launch attributes
const Target *kir_target(const KirBuilder *k);
// A pure instruction stays in the block where it was first built, just before its first use there.
KirKernel *kir_finish(KirBuilder *k);
// Each splits the kernel at this point, which must be outside all blocks, and discards one half. The later half may use
// values that the earlier has loaded (the loads are then kept), but not its variables.
void kir_drop_earlier(KirBuilder *k);
void kir_drop_later(KirBuilder *k);

// Builds any instruction and returns its first result. Generators should prefer the typed functions below.
Val kir_emit(KirBuilder *k, KirOp op, KirType type, int result_count, int operand_count, const Val *operands,
             const KirAttributes *attributes);
// Builds an instruction without results: k_effect(k, KIR_COPY_WAIT, NO_OPERANDS, ATTRIBUTES(.pending = 1)).
void k_effect(KirBuilder *k, KirOp op, int operand_count, const Val *operands, const KirAttributes *attributes);
void k_do(KirBuilder *k, KirOp op); // one without operands or attributes either
#define OPERANDS(...) COUNT_OF(((const Val[]){__VA_ARGS__})), ((const Val[]){__VA_ARGS__})
#define NO_OPERANDS 0, NULL
#define ATTRIBUTES(...) (&(const KirAttributes){__VA_ARGS__})
#define NO_ATTRIBUTES NULL
#define ACCESS_AT(at, ...)                                                                                             \
  ATTRIBUTES(.access = {.buffer = (at).buffer, .scale = (at).scale, .displacement = (at).displacement, __VA_ARGS__})

KirType k_type(const KirBuilder *k, Val value);
bool k_is_const(const KirBuilder *k, Val value, int64_t *bits); // integers come sign-extended
Val k_int(KirBuilder *k, int64_t value);                        // KIR_I32
Val k_integer(KirBuilder *k, KirType type, int64_t value);      // booleans too
Val k_real(KirBuilder *k, KirType type, double value);
Val k_param(KirBuilder *k, KirType type); // declares the next param, which is visible in every block
Val k_thread(KirBuilder *k);
Val k_group(KirBuilder *k, int axis);

// Unsigned division by a constant becomes shifts and multiplications.
Val k_unary(KirBuilder *k, KirOp op, Val x);
Val k_binary(KirBuilder *k, KirOp op, Val a, Val b);
Val k_with(KirBuilder *k, KirOp op, Val a, int64_t b); // b takes the type of a, or of a shift count
Val k_fma(KirBuilder *k, Val a, Val b, Val c);
Val k_select(KirBuilder *k, Val condition, Val if_true, Val if_false);
Val k_convert(KirBuilder *k, KirOp op, KirType type, Val x); // KIR_CONVERT, KIR_UCONVERT or KIR_BITCAST
Val k_pack_halves(KirBuilder *k, DType type, Val low, Val high);
Val k_unpack_half(KirBuilder *k, DType type, Val word, int half);
Val k_both(KirBuilder *k, Val mask_a, Val mask_b); // their AND; no value stands for true
static inline Val k_add(KirBuilder *k, Val a, Val b) { return k_binary(k, KIR_ADD, a, b); }
static inline Val k_sub(KirBuilder *k, Val a, Val b) { return k_binary(k, KIR_SUB, a, b); }
static inline Val k_mul(KirBuilder *k, Val a, Val b) { return k_binary(k, KIR_MUL, a, b); }
static inline Val k_plus(KirBuilder *k, Val a, int64_t b) { return k_with(k, KIR_ADD, a, b); }
static inline Val k_times(KirBuilder *k, Val a, int64_t b) { return k_with(k, KIR_MUL, a, b); }
static inline Val k_over(KirBuilder *k, Val a, int64_t b) { return k_with(k, KIR_UDIV, a, b); }
static inline Val k_modulo(KirBuilder *k, Val a, int64_t b) { return k_with(k, KIR_UREM, a, b); }

Var k_variables(KirBuilder *k, KirType type, int count); // returns the first; undefined until k_set
Val k_get(KirBuilder *k, Var variable);
void k_set(KirBuilder *k, Var variable, Val value);
Val k_for(KirBuilder *k, Val first, Val end, Val step);
void k_if(KirBuilder *k, Val condition);
void k_else(KirBuilder *k);
void k_end(KirBuilder *k);

int k_shared(KirBuilder *k, int bytes, int alignment); // reserves shared memory and returns its first byte
static inline KirAddress k_shared_at(Val byte) { return (KirAddress){KIR_SHARED, byte, 1, 0}; }
Val k_load(KirBuilder *k, KirAddress address, int bytes, Val mask);
Val k_load_streaming(KirBuilder *k, KirAddress address, int bytes, Val mask);
Val k_load_coherent(KirBuilder *k, KirAddress address, int bytes, Val mask);
// An integer at a constant address, read as the kernel starts and visible everywhere, as a param is.
Val k_load_at_start(KirBuilder *k, KirAddress address, KirType type);
void k_store(KirBuilder *k, KirAddress address, int bytes, const Val *words, Val mask);
Val k_atomic(KirBuilder *k, KirAtomic op, KirAddress address, Val value, Val mask);
void k_prefetch(KirBuilder *k, KirAddress address, Val mask);
void k_copy_async(KirBuilder *k, Val shared_byte, KirAddress from, int bytes, Val mask);
Val k_shuffle_xor(KirBuilder *k, Val value, int lane_mask); // of any type
Val k_shuffle(KirBuilder *k, Val value, Val lane);
// Combines the values of the lanes that lie first_distance, twice that and so on apart, short of end_distance.
Val k_reduce_lanes(KirBuilder *k, KirOp op, Val value, int first_distance, int end_distance);
Val k_any(KirBuilder *k, Val condition);

// Tensor cores, TMA and the synchronisation that goes with them (kir/tensor_cores.c).
Val k_ldmatrix(KirBuilder *k, Val shared_byte, int count, bool is_transposed); // returns the first of `count` words
// One mma.sync of the table in kir/mma.h, which says how many registers each fragment has.
void k_mma(KirBuilder *k, int index, Var accumulators, const Val *a, const Val *b);
void k_scaled_mma(KirBuilder *k, int index, Var accumulators, const Val *a, const Val *b, Val a_scales, Val b_scales);

// One wgmma: accumulators[64, n] += A[64, K] * B[K, n], where K is 32 bytes of elements.
typedef struct Wgmma {
  Var accumulators; // the first of n / 2
  DType type;       // of A
  int n;
  Val a_tile;             // A's shared byte, or no value if it is in registers
  const Val *a_registers; // otherwise, the 4 words of its fragment
  bool a_is_transposed;   // A is M-major
  int a_stride_bytes;     // or 0: from one group of 8 rows of A to the next, which may then start at any row
  Val b_tile;
  bool b_is_transposed; // B is N-major
  int b_leading_bytes;  // for a transposed B, from one panel of 64 columns to the next
  bool overwrites;      // the accumulators' old values are ignored
} Wgmma;

void k_wgmma(KirBuilder *k, Wgmma wgmma);
void k_wgmma_wait(KirBuilder *k, int pending); // until at most so many committed groups are in flight

// One TMA load of a tensor map's box, whose bytes are counted at an mbarrier.
typedef struct TmaLoad {
  int map;
  Val tile, barrier;                       // shared bytes
  Val coordinates[KIR_MAX_MAP_RANK];       // innermost first; those beyond the map's rank are ignored
  Val im2col_offsets[KIR_MAX_IM2COL_AXES]; // x, y and z within the window, for an im2col map
  int multicast_mask;                      // the ranks of the cluster that receive it, or 0 for this group alone
  bool evicts_first;                       // L2 gives up these lines before others
} TmaLoad;

void k_tma_load(KirBuilder *k, TmaLoad load);
void k_tma_prefetch(KirBuilder *k, int map); // fetches the map's descriptor
void k_named_barrier_sync(KirBuilder *k, Val id, int threads);
void k_named_barrier_arrive(KirBuilder *k, Val id, int threads);

#endif
