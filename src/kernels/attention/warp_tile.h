// A warp's share of S and O in the accumulator fragments of mma.sync and wgmma, and the online softmax on them.
//
// A fragment is 16 x 8. The four lanes of a quad share a row; lane l holds, with q = l % 4:
//
//                   columns 2q, 2q + 1
//   row l / 4           c0   c1
//   row l / 4 + 8       c2   c3
//
// Here `row` and `column` count a thread's own elements: its row r is query l / 4 + 8r of the warp, and its column c
// is column 8 (c / 2) + 2q + c % 2, whose key differs only with a longer `run`. Two neighbouring fragments of P have
// the layout of one A operand, so P goes into the second product without leaving registers.
#ifndef TERCEL_KERNELS_ATTENTION_WARP_TILE_H
#define TERCEL_KERNELS_ATTENTION_WARP_TILE_H

#include "kernels/attention/attention.h"

enum { MAX_SCORE_ROWS = 6, MAX_SCORE_COLUMNS = 32 }; // in a thread
enum { QUAD = 4, PAIR = 2 };                         // lanes that share a row, and adjacent columns in a lane

typedef struct WarpTile {
  const AttentionKernel *a;
  int rows; // that a thread holds, so the warp has 8 times as many queries
  int keys; // that the warp takes of each key block
  int run;  // adjacent keys in a thread; beyond a pair, the rows of K and V must lie as permuted_column orders them
  Evaluator *epilogue;
  Var s, o, row_max, row_sum;    // S becomes P in place
  Val first_query, thread_query; // the warp's first, and the thread's
  Val quad_lane;
  KeyRange limits[MAX_SCORE_ROWS];
} WarpTile;

WarpTile warp_tile_declare(const AttentionKernel *a, int rows, int keys);
// Starts on the warp's queries of the tile in hand. It reads memory if attention_keys_depend_on_data.
void warp_tile_start(WarpTile *tile, Val first_query);
Var warp_tile_s(const WarpTile *tile, int row, int column);
Var warp_tile_o(const WarpTile *tile, int row, int column);

// `first_key` is the first of the warp's keys.
Val warp_tile_key(const WarpTile *tile, Val first_key, int column);
void warp_tile_preload_bias(const WarpTile *tile, Val first_key);
// Computes the thread's share of Q K' from float32 operands in global memory. It is slow, but needs no other thread.
void warp_tile_multiply_by_fma(const WarpTile *tile, Val first_key);
// Adds P V to O likewise, with the whole warp.
void warp_tile_add_pv_by_fma(const WarpTile *tile, Val first_key);
// Turns Q K' into scores in place. `staged` has the thread's values of a staged_bias, row after row.
void warp_tile_score(const WarpTile *tile, Val first_key, const Val *staged);
// The same, where the caller knows whether the keys have a bias.
void warp_tile_set_scores(const WarpTile *tile, Val first_key, bool is_biased, const Val *staged);
// Masks the scores and turns them into P in place, and gives each row's factor for warp_tile_rescale.
void warp_tile_softmax(const WarpTile *tile, Val first_key, Val *rescales);
void warp_tile_mask(const WarpTile *tile, Val first_key); // its two halves
void warp_tile_masked_softmax(const WarpTile *tile, Val *rescales);
// The optimistic softmax takes the rows' maxima as they are, so it neither reduces over the keys nor rescales O. Where
// P then grows too large, the warp must multiply Q K' again and take the steps above. All conditions are the same in
// the whole warp.
//
// Whether those steps must be taken in any case, because a key is masked or biased. No value stands for never.
Val warp_tile_needs_full_softmax(const WarpTile *tile, Val first_key);
// Turns Q K' into P in place, and returns whether that failed. If not, it has updated the rows' sums.
Val warp_tile_try_softmax(const WarpTile *tile, Val first_key, const Val *staged);
// After a full softmax with these factors: whether an optimistic one would be inexact on the next block, or likely to
// fail.
Val warp_tile_is_unsettled(const WarpTile *tile, const Val *rescales);
void warp_tile_rescale(const WarpTile *tile, const Val *rescales);
// P for the 16 queries and 16 keys with these numbers, as the four words of an A operand.
void warp_tile_pack_p(const WarpTile *tile, int m_step, int k_step, Val *words);

RowStats warp_tile_stats(const WarpTile *tile, int row); // over the quad
Val warp_tile_denominator(const WarpTile *tile, int row, RowStats stats);
// Normalises and stores the thread's two outputs in one row of that fragment of O.
void warp_tile_store_pair(const WarpTile *tile, int row, Val fragment, const Val *pair, Val denominator);
void warp_tile_store(const WarpTile *tile);

#endif
