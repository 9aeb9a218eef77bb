// A matmul or convolution as a GEMM: C[batch, M, N] = A[batch, M, K] B[batch, K, N]. For a convolution the batch is the
// group, M the output pixels, N the output channels of a group, and K runs over (filter taps, input channel).
//
// A workgroup computes one tile of C. Its kernel is put together from three parts:
//
//     loader/     brings k-tiles of A and B into shared memory, and alone knows how the operands are addressed
//     mainloop/   owns the threads, the pipeline and the multiply instruction, and leaves the tile in accumulators
//     epilogue/   applies the step's fused expressions to the accumulators, and stores the results
//
// A k-tile is 128 bytes of K for each row of A and column of B. Each main loop exports a GemmGenerator, which is a row
// in kernels/registry.c.
#ifndef TERCEL_KERNELS_GEMM_GEMM_H
#define TERCEL_KERNELS_GEMM_GEMM_H

#include "kernels/gemm/config.h"
#include "kernels/primitives/split_float.h"

enum { K_TILE_BYTES = 128, K_TILE_VECTORS = K_TILE_BYTES / VECTOR_BYTES };
enum { FRAGMENT_ROWS = 16, FRAGMENT_COLUMNS = 8 }; // of an accumulator fragment
enum {
  LONG_LOOP_K_TILES = 8
}; // a shorter loop on mma.sync gains less from prefetched fragments than their registers cost
enum { PANEL_COLUMNS = 64 }; // an M-major A or an N-major B lies in shared memory in panels of this width

// The 128-byte swizzle: vector v of row r lies at place v ^ (r % 8) in its row, so ldmatrix has no bank conflicts.
static inline Val swizzled_byte(KirBuilder *k, Val row, Val vector) {
  return k_add(k, k_times(k, row, K_TILE_BYTES),
               k_times(k, k_binary(k, KIR_XOR, vector, k_modulo(k, row, K_TILE_VECTORS)), VECTOR_BYTES));
}

typedef struct GemmProblem {
  Gen *gen;
  const Step *step;
  Dim batch, m, n, k;
  int64_t typical_m, max_m;  // the M that a configuration is chosen for, and the largest that it must serve
  int64_t assumed_tiles;     // or 0; cost models take this count of tiles in place of the true one
  DType type;                // of A
  int vector_length, tile_k; // the elements in 16 bytes, and in one row of a k-tile
  bool uses_mma;             // the type runs on NVIDIA's tensor cores
  bool may_split;            // it is float32 that may run on them in split passes, or else on FMA
  bool a_is_m_major;         // A's rows are adjacent; otherwise its columns are
  bool b_is_n_major;         // B's columns are adjacent; otherwise its rows are
  TileConfig config;         // the chosen one; it is set only for `generate`
} GemmProblem;

GemmProblem gemm_problem_create(Gen *gen); // of gen->step, without typical_m and max_m
void gemm_bound_m(GemmProblem *problem);   // sets those two, and may leave guards on M

// 0 unless B is quantised.
static inline int gemm_quant_bits(const GemmProblem *problem) { return problem->step->gemm.b.quant.bits; }
static inline DType gemm_accumulator_type(const GemmProblem *problem) {
  return dtype_is_byte(problem->type) ? DT_I32 : problem->type == DT_F64 ? DT_F64 : DT_F32;
}
// Whether the main loops on mma.sync sum in float16.
static inline bool gemm_sums_halves(const GemmProblem *problem) {
  return problem->gen->plan->precision == PRECISION_FP16_ACC && problem->type == DT_F16 && problem->uses_mma &&
         problem->gen->target->family->doubles_half_sums;
}
// Of a block-scaled matmul: the scales of one row of a k-tile.
static inline int gemm_k_tile_scales(const GemmProblem *problem) {
  const BlockScaling *blocks = &problem->step->gemm.blocks;
  return K_TILE_BYTES * 8 / dtype_bits(blocks->element) / scale_block_length(blocks->scale);
}
// Whether the operands go to cooperative matrices.
static inline bool gemm_uses_coopmat(const GemmProblem *problem) {
  return target_coopmat(problem->gen->target, problem->type).m;
}
static inline bool gemm_has_split_weights(const GemmProblem *problem) { return problem->step->gemm.b.split_exponent; }
// Whether B is weights so large that, for a small M, TMA reads them faster than the GEMV does.
bool gemm_streams_weights(const GemmProblem *problem);
Dim gemm_k_tiles(const GemmProblem *problem, const TileConfig *config); // for the whole of K

// Where tiles are rectangles of the image: their counts over the images and along each axis.
Shape gemm_rectangles(const GemmProblem *problem, const TileConfig *config);
Dim gemm_tiles_m(const GemmProblem *problem, const TileConfig *config);

// ---- Generators ----

typedef struct TileCandidate {
  TileConfig config;
  double nanoseconds;
} TileCandidate;

typedef LIST(TileCandidate) TileCandidates; // fastest first

struct GemmGenerator {
  const char *name;         // in the names of kernels, and in tile_config_key
  bool uses_wgmma;          // it is warp-specialised and loads by TMA; warps_m and warps_n count warpgroups
  bool multiplies_by_warps; // it has the wgmma pipeline, but multiplies by mma.sync
  bool has_plain_consumers; // they only issue wgmma on the stages, and so can take any range of k-tiles
  bool splits_float32;      // see primitives/split_float.h
  // Whether it can compute the problem on this target. It may leave guards on sizes.
  bool (*accepts)(const GemmProblem *problem);
  // Calls candidates_add for each configuration that fits. A GEMV has neither configurations nor a cost.
  void (*enumerate)(const GemmProblem *problem, TileCandidates *candidates);
  // The expected time in nanoseconds, on one scale for all generators that compete for a problem.
  double (*cost)(const GemmProblem *problem, const TileConfig *config);
  // Emits the kernel for problem->config, and sets its grid.
  void (*generate)(const GemmProblem *problem);
};

static inline bool config_uses_wgmma(const TileConfig *config) { return config->generator->uses_wgmma; }
static inline int config_first_scale_byte(const TileConfig *config) {
  return (config->tile_m + config->tile_n) * K_TILE_BYTES;
}
static inline bool config_splits_float32(const TileConfig *config) { return config->generator->splits_float32; }
// The count of output tiles at typical_m and the hints of the other sizes.
int64_t config_tile_count(const GemmProblem *problem, const TileConfig *config);

// Prices the configuration and inserts it in order. Of equal ones, the earlier stays ahead. A persistent
// one may add its stream-K form too.
void candidates_add(const GemmProblem *problem, TileCandidates *candidates, TileConfig config);
// For mma.sync, FMA and wgmma. Adds the configuration with as many stages as fit when `occupancy` workgroups share an
// SM.
void candidates_add_pipelined(const GemmProblem *problem, TileCandidates *candidates, TileConfig config, int occupancy);
// The same for each split-K factor that is worth trying, at an occupancy of 1 and of 2.
void candidates_add_split_k(const GemmProblem *problem, TileCandidates *candidates, TileConfig config);
// The first candidate, unless tuning names another.
TileConfig gemm_choose(const GemmProblem *problem, const TileCandidates *candidates);

// A configuration for some sizes of a problem whose M is open.
typedef struct TileAlternative {
  TileConfig config;
  Dim nanoseconds;
} TileAlternative;

typedef LIST(TileAlternative) TileAlternatives;
typedef void (*GemmEnumeration)(const GemmProblem *problem, TileCandidates *candidates); // of all generators

// Returns problem->config and its alternatives, if the plan expects many sizes. Otherwise it returns none, and may
// leave a preference for the sizes that the configuration suits.
TileAlternatives gemm_find_alternatives(const GemmProblem *problem, GemmEnumeration enumerate);

// ---- For main loops ----

// The batch index, first row and first column of an output tile.
typedef struct TileOrigin {
  Val batch, row, column;
  Val selected_column;     // the first of an indexed B's columns in its table; otherwise no value
  Val own_row, own_column; // of a tile that overlaps the one before it: the first that it stores; otherwise no value
} TileOrigin;

static inline bool gemm_is_indexed(const GemmProblem *problem) { return problem->step->gemm.b.index.indices; }
// The columns that B's memory holds for one element of the batch, which for an indexed B are those of the whole table.
static inline Dim gemm_b_columns(const GemmProblem *problem) {
  const MatrixIndex *index = &problem->step->gemm.b.index;
  return index->indices ? dim_const(index->count * index->columns) : problem->n;
}
// The origin of a tile with these coordinates. For an indexed B it waits for earlier kernels, and loads the index.
TileOrigin gemm_tile_at(const GemmProblem *problem, Val batch, Val row, Val column);
// The column of B's memory, and of its scales, that gives this column of the result.
static inline Val gemm_b_column(KirBuilder *k, const TileOrigin *tile, Val column) {
  return tile->selected_column ? k_add(k, tile->selected_column, column) : column;
}

// Begins the kernel, with a name that spells out its configuration.
KirBuilder *gemm_begin_kernel(const GemmProblem *problem, int threads);
Dim gemm_tile_count(const GemmProblem *problem);
Val gemm_in_order(const GemmProblem *problem, Val turn, Dim count);  // which of `count` tiles has this turn
TileOrigin gemm_tile_origin(const GemmProblem *problem, Val number); // `number` is below gemm_tile_count
// Evaluates an operand's offset, which may depend on the batch index.
Val gemm_batch_offset(const GemmProblem *problem, const TileOrigin *tile, Dim offset);

// Coordinates in a convolution's input, or distances between them.
typedef struct ImagePosition {
  Val image, at[CONV_AXES], channel;
} ImagePosition;

ImagePosition gemm_window_corner(const GemmProblem *problem, Val row); // where the window of this row of M starts
// The distance from the corner at a position along K, which is counted as if each tap had this many channels.
ImagePosition gemm_window_tap(const GemmProblem *problem, Val position, Dim channels);
Val gemm_image_index(const GemmProblem *problem, Val index, const ImagePosition *position); // adds its pixel to `index`

// Prefetches into L2 the tile's weights in these k-tiles, for which shared memory has no room yet.
void gemm_prefetch_weights(const GemmProblem *problem, const TileOrigin *tile, Val first_k_tile, int k_tiles,
                           int threads);
// Without dependent launch, a kernel cannot load its weights early. The GEMM before it then brings them into L2. The
// grid must be set.
void gemm_prefetch_next_weights(const GemmProblem *problem, int threads);

#endif
