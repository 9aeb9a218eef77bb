// Matmul and conv: what the main loops (staged.c, warpgroup.c) share.
//
// A group computes a tile of the output. Its operands pass through shared memory a slab at a time: 128 bytes of K for
// every row, with the 16-byte pieces of row r exchanged by r % 8, which keeps readers off each other's banks.
#ifndef TERCEL_KERNELS_GEMM_GEMM_H
#define TERCEL_KERNELS_GEMM_GEMM_H

#include "kernels/core/evaluator.h"
#include "kernels/gemm/config.h"
#include "kernels/primitives/mbarrier.h"

enum { K_TILE_BYTES = 128, FRAGMENT_ROWS = 16, FRAGMENT_COLUMNS = 8, PANEL_COLUMNS = 64 };

enum { K_TILE_VECTORS = K_TILE_BYTES / VECTOR_BYTES };

static inline Val swizzled_byte(KirBuilder *k, Val row, Val piece) {
  return k_add(k, k_times(k, row, K_TILE_BYTES),
               k_times(k, k_binary(k, KIR_XOR, piece, k_modulo(k, row, K_TILE_VECTORS)), VECTOR_BYTES));
}

typedef struct GemmProblem {
  Gen *gen;
  const Step *step;
  Dim batch, m, n, k;
  int64_t typical_m, max_m; // that a tiling is chosen for, and that it must serve
  DType type;
  int vector_length, tile_k; // elements in 16 bytes, and in a slab's row
  bool uses_mma;             // tensor cores
  bool b_is_n_major;         // its columns are adjacent; it is then staged in panels of 64 columns
  TileConfig config;
} GemmProblem;

static inline int gemm_quant_bits(const GemmProblem *problem) { return problem->step->gemm.b.quant.bits; }
bool tma_can_load_operands(const GemmProblem *problem);
Dim gemm_k_tiles(const GemmProblem *problem, const TileConfig *config);          // for the whole of K
int64_t config_tile_count(const GemmProblem *problem, const TileConfig *config); // by the hints
double tiling_cost(const GemmProblem *problem, const TileConfig *config);
double tiling_overlap(double a, double b, double c); // work that overlaps never overlaps fully
TileConfig tiling_choose(const GemmProblem *problem);
TileConfig packed_tiling_choose(const GemmProblem *problem); // for packed weights in the warpgroup loop

typedef struct TileCandidate {
  TileConfig config;
  double nanoseconds;
} TileCandidate;

typedef LIST(TileCandidate) TileCandidates; // fastest first
void candidates_add(const GemmProblem *problem, TileCandidates *candidates, TileConfig config, double nanoseconds);
TileConfig gemm_choose(const GemmProblem *problem, const TileCandidates *candidates);

typedef struct TileOrigin {
  Val batch, row, column;
} TileOrigin;

static inline DType gemm_accumulator_type(const GemmProblem *problem) {
  return dtype_is_byte(problem->type) ? DT_I32 : DT_F32;
}
Dim gemm_tile_count(const GemmProblem *problem);
TileOrigin gemm_tile_origin(const GemmProblem *problem, Val number);
Val gemm_batch_offset(const GemmProblem *problem, const TileOrigin *tile, Dim offset);
KirBuilder *gemm_begin_kernel(const GemmProblem *problem, int threads);
// Asks the cache for the tile's weights in these slabs, which are not yet wanted in shared memory.
void gemm_prefetch_weights(const GemmProblem *problem, const TileOrigin *tile, Val first_k_tile, int k_tiles,
                           int threads);

// Whether the warpgroup loop beats the thin one at reading these weights.
bool gemm_streams_weights(const GemmProblem *problem);
bool thin_loop_suits(const GemmProblem *problem);
void generate_thin(const GemmProblem *problem); // has no tiling
void generate_staged(const GemmProblem *problem);
void generate_warpgroup(const GemmProblem *problem);

typedef struct SumsRow {
  Val at, inside;
} SumsRow;

// A thread's share of a tile, in mma fragments.
//
// A fragment gives a thread two adjacent columns. Staging B's columns in another order turns those of run / 2
// fragments into `run` adjacent ones, so the epilogue gets whole vectors with no exchange between threads.
//
// With swapped operands a fragment is transposed: it gives a thread two rows of two adjacent columns. `down` then
// counts blocks of columns, and `across` fragments of 8 rows.
typedef struct Sums {
  const GemmProblem *problem;
  Evaluator *evaluator;
  Var first;
  int down, across, pitch; // fragments, and the rows from one to the next below
  int run, lanes;
  bool is_swapped;
  int piece;           // adjacent values that are finished together
  TileOrigin corner;   // of the thread's first value
  const SumsRow *rows; // two for each fragment down, where they are not evenly spaced; else NULL
} Sums;

// The column of B that belongs in this row of a staged slab.
Val staged_column(KirBuilder *k, Val row, int run);
Sums sums_create(const GemmProblem *problem, int down, int across, int pitch, int run);
// `row` and `column` place the subgroup in the tile. Clears the sums.
void sums_start(Sums *sums, const TileOrigin *tile, Val row, Val column);
static inline Var sums_fragment(const Sums *sums, int down, int across) {
  return sums->first + (down * sums->across + across) * 4;
}
static inline int sums_piece_count(const Sums *sums) { return sums->down * sums->across * 4 / sums->piece; }
ValVector sums_piece(const Sums *sums, int piece);
// Where B could not be staged in that order, makes runs of 8 by exchanges within each quad instead.
void sums_exchange(const Sums *sums);
// Issues the epilogue's loads for these pieces, if they are few enough to wait in registers.
void sums_preload(const Sums *sums, Val first_piece, int count, Preload which);
// Runs the epilogue on consecutive pieces. Without `values`, takes the thread's own sums from piece 0 on.
void sums_finish(const Sums *sums, Val first_piece, int count, const ValVector *values);
// Adds a piece that memory holds as raw words, `stride` bytes between its 16-byte parts.
void sums_add_stored(const Sums *sums, ValVector *total, KirAddress address, int stride);

#endif
