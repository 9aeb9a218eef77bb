// Matmul and conv: what the main loops (staged.c, warpgroup.c) share.
//
// A group computes a tile of the output. Its operands pass through shared memory a slab at a time: 128 bytes of K for
// every row, with the 16-byte pieces of row r exchanged by r % 8, which keeps readers off each other's banks.
#ifndef TERCEL_KERNELS_GEMM_GEMM_H
#define TERCEL_KERNELS_GEMM_GEMM_H

#include "kernels/core/evaluator.h"
#include "kernels/primitives/mbarrier.h"

enum { SLAB_BYTES = 128, FRAGMENT_ROWS = 16, FRAGMENT_COLUMNS = 8, PANEL_COLUMNS = 64 };

enum { SLAB_PIECES = SLAB_BYTES / VECTOR_BYTES };

static inline Val swizzled_byte(KirBuilder *k, Val row, Val piece) {
  return k_add(k, k_times(k, row, SLAB_BYTES),
               k_times(k, k_binary(k, KIR_XOR, piece, k_modulo(k, row, SLAB_PIECES)), VECTOR_BYTES));
}

typedef enum MainLoop { LOOP_STAGED, LOOP_WARPGROUP, LOOP_SUBGROUPS, LOOP_GROUP, LOOP_PATCH } MainLoop;

typedef struct Tiling {
  MainLoop loop;
  int rows, columns;
  int down, across; // the subgroups, or warpgroups, that share a tile
  int slices;       // sets of such subgroups that take turns along each slab
  int stages;       // slabs in shared memory
  int split;        // groups that share a tile's K
  bool persistent;  // a group goes on to further tiles
  bool alternates;  // two warpgroups take turns with whole tiles, so that one finishes while the other multiplies
  bool paired;      // two groups, one above the other, each load half of `b` for both
  int packed_bytes; // that a stage of the staged loop holds of interleaved weights; else 0
  // Of packed weights on Hopper, where a stage holds rows alone: its slabs, and the stages of the weights' own ring.
  int stage_slabs, stretches;
  int team;  // the subgroups of a group whose cooperative matrices span it; else 0
  int steps; // of the patch loop: the products, each 32 bytes of channels deep, that a stage holds for a tap
} Tiling;

typedef struct Product {
  Gen *gen;
  const Step *step;
  Dim batch, rows, columns, depth;
  int64_t typical_rows, most_rows; // that a tiling is chosen for, and that it must serve
  DType type;
  int unit, slab_depth; // elements in 16 bytes, and in a slab's row
  bool uses_matrices;   // tensor cores
  bool b_is_transposed; // its columns are adjacent; it is then staged in panels of 64 columns
  Tiling tiling;
} Product;

static inline int product_packed_bits(const Product *product) { return product->step->gemm.b.quant.bits; }
bool warpgroup_loop_fits(const Product *product);
Dim product_slabs(const Product *product, MainLoop loop); // for the whole of K
int tiling_threads(const Tiling *tiling);                 // that share a tile
int tiling_stage_bytes(const Tiling *tiling);
int tiling_shared_bytes(const Tiling *tiling);
int64_t tiling_tile_count(const Product *product, const Tiling *tiling); // by the hints
double tiling_cost(const Product *product, const Tiling *tiling);
double tiling_overlap(double a, double b, double c); // work that overlaps never overlaps fully
Tiling tiling_choose(const Product *product);
Tiling packed_tiling_choose(const Product *product); // for packed weights in the warpgroup loop

typedef struct Candidate {
  Tiling tiling;
  double nanoseconds;
} Candidate;

typedef LIST(Candidate) Ranking; // fastest first
void ranking_add(const Product *product, Ranking *ranking, Tiling tiling, double nanoseconds);
Tiling ranking_choice(const Product *product, const Ranking *ranking);

typedef struct Tile {
  Val batch, row, column;
} Tile;

static inline DType product_sum_type(const Product *product) { return dtype_is_byte(product->type) ? DT_I32 : DT_F32; }
Dim product_tile_count(const Product *product);
Tile product_tile(const Product *product, Val number);
Val product_offset(const Product *product, const Tile *tile, Dim offset);
KirBuilder *product_begin(const Product *product, int threads);
// Asks the cache for the tile's weights in these slabs, which are not yet wanted in shared memory.
void product_prefetch_weights(const Product *product, const Tile *tile, Val first_slab, int slabs, int threads);

// Whether the warpgroup loop beats the thin one at reading these weights.
bool product_streams_weights(const Product *product);
bool thin_loop_suits(const Product *product);
void generate_thin(const Product *product); // has no tiling
void generate_staged(const Product *product);
void generate_warpgroup(const Product *product);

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
  const Product *product;
  Evaluator *evaluator;
  Var first;
  int down, across, pitch; // fragments, and the rows from one to the next below
  int run, lanes;
  bool is_swapped;
  int piece;           // adjacent values that are finished together
  Tile corner;         // of the thread's first value
  const SumsRow *rows; // two for each fragment down, where they are not evenly spaced; else NULL
} Sums;

// The column of B that belongs in this row of a staged slab.
Val staged_column(KirBuilder *k, Val row, int run);
Sums sums_create(const Product *product, int down, int across, int pitch, int run);
// `row` and `column` place the subgroup in the tile. Clears the sums.
void sums_start(Sums *sums, const Tile *tile, Val row, Val column);
static inline Var sums_fragment(const Sums *sums, int down, int across) {
  return sums->first + (down * sums->across + across) * 4;
}
static inline int sums_piece_count(const Sums *sums) { return sums->down * sums->across * 4 / sums->piece; }
Lanes sums_piece(const Sums *sums, int piece);
// Where B could not be staged in that order, makes runs of 8 by exchanges within each quad instead.
void sums_exchange(const Sums *sums);
// Issues the epilogue's loads for these pieces, if they are few enough to wait in registers.
void sums_preload(const Sums *sums, Val first_piece, int count, Preload which);
// Runs the epilogue on consecutive pieces. Without `values`, takes the thread's own sums from piece 0 on.
void sums_finish(const Sums *sums, Val first_piece, int count, const Lanes *values);
// Adds a piece that memory holds as raw words, `stride` bytes between its 16-byte parts.
void sums_add_stored(const Sums *sums, Lanes *total, KirAddress address, int stride);

#endif
