// Fused attention, O = softmax(score(Q K')) V, by the FlashAttention algorithm. A thread block takes a tile of block_m
// queries of one head through the keys, block_n at a time, and the scores never reach global memory:
//
//   for each key block that the tile visits         key_loop.c   which blocks, and which keys in them are masked
//     S = Q K'                                      operands.c   where the rows of Q, K and V lie
//     S = mask(score(S))                            scores.c     the score function
//     P, rescale = online softmax(S)                softmax.c    the running maximum and sum of each row
//     O = O * rescale + P V
//   epilogue(O / sum)                               softmax.c    the final normalisation
//
// Those files hold all that depends on what the AttentionDesc means. The five generators (fma.c, mma_sync.c, wgmma.c,
// coopmat_khr.c and coopmat_nv2.c) decide only how the two products run and which thread holds which element.
#ifndef TERCEL_KERNELS_ATTENTION_ATTENTION_H
#define TERCEL_KERNELS_ATTENTION_ATTENTION_H

#include "kernels/core/evaluator.h"

// Q, K or V: a matrix for each head, whose columns are adjacent.
typedef struct AttentionOperand {
  const Matrix *matrix;
  Dim rows;
  int columns;
  DType type;
} AttentionOperand;

// The keys from `start` up to `end`. No value stands for no bound.
typedef struct KeyRange {
  Val start, end;
} KeyRange;

// An attention kernel that is being generated.
typedef struct AttentionKernel {
  Gen *gen;
  const AttentionDesc *desc;
  AttentionOperand query, key, value; // only mma_sync.c takes a `value` of another type than the other two
  int head_dim, value_dim; // the columns of K and of V, rounded up to HEAD_DIM_MULTIPLE; the rest reads as zeros

  // The generator chooses these.
  int block_m, block_n;   // queries in a tile, and keys in a key block
  bool may_pass_last_key; // a block may hold keys past the last one even if block_n divides their number
  // The last block ends exactly at the tile's last key, and the first may start below key 0. That suits loads which
  // cannot stop at ATTENTION_INPUT_KEY_END, but give zeros outside the matrix.
  bool ends_blocks_at_end;
  bool has_ragged_bias;     // its vectors have their full width even where that does not divide the keys
  bool is_bound_by_softmax; // even in float32, so that it takes the short cuts of halves that cost no accuracy
  bool may_be_lazy;         // see softmax_is_lazy
  const Expr *staged_bias;  // or NULL: a load in the bias, which the generator serves from shared memory

  // attention_begin sets these.
  KirBuilder *k;
  Evaluator *bias; // or NULL
  int bias_width;  // adjacent keys whose bias is evaluated as one vector

  Val batch, head, first_query; // of the tile in hand

  // attention_find_keys sets these for that tile.
  Val first_key, key_blocks; // it visits at least one block, even if all keys are masked
  Val readable_keys;         // no later row of K or V may be used; no value if all may
  KeyRange unbiased;         // keys whose bias is zero for all its queries, if the step knows any
} AttentionKernel;

// A row of the tables in kernels/registry.c, where the first generator that accepts a step takes it. Both functions
// are given what attention_kernel returns.
typedef struct AttentionGenerator {
  bool (*accepts)(const AttentionKernel *a); // NULL if it takes whatever the rows before it leave
  void (*generate)(const AttentionKernel *a);
} AttentionGenerator;

// ---- attention.c

// Describes gen->step, and emits nothing. The kernel is specialised on the head dimensions.
AttentionKernel attention_kernel(Gen *gen);
// Begins the kernel. `max_bias_width` is the number of adjacent keys of a query that one thread holds.
KirBuilder *attention_begin(AttentionKernel *a, const char *name, int threads, int max_bias_width);
// The same, with a thread block for each tile along axis 0 of the grid, which becomes the tile in hand.
KirBuilder *attention_begin_tiled(AttentionKernel *a, const char *generator, int threads, int max_bias_width);
// Whether P is rounded to a half, so that approximations of that size do no harm.
bool attention_is_half(const AttentionKernel *a);
// Whether the last tiles of a head are likely to see more keys than the first.
bool attention_is_triangular(const AttentionKernel *a);
Dim attention_tiles_per_head(const AttentionKernel *a);
Dim attention_tiles(const AttentionKernel *a);
// How many tiles of that many queries there are at the hinted sizes.
int64_t attention_tile_count(const AttentionKernel *a, int block_m);
// The coordinates of a query of the head in hand, or of a row of the tile, masked where it may lie past the last query.
Point attention_query_point(const AttentionKernel *a, Val query);
Point attention_row_point(const AttentionKernel *a, Val row);

// ---- operands.c

// An operand's matrix for the head in hand.
typedef struct HeadMatrix {
  const AttentionKernel *a;
  const Matrix *matrix;
  Val start;
} HeadMatrix;

HeadMatrix attention_head_matrix(const AttentionKernel *a, const AttentionOperand *operand);
// The caller keeps `row` in range, or masks the access. A row of K or V is looked up in the block table, if there is
// one.
KirAddress head_matrix_element(const HeadMatrix *head, Val row, Val column);
// How many of the operand's rows may be used.
Val attention_row_count(const AttentionKernel *a, const AttentionOperand *operand);
// `row`, or the last of those if it lies past them.
Val attention_clamp_row(const AttentionKernel *a, const AttentionOperand *operand, Val row);
// An element of an optional input for a query of the head in hand, or for the last query if it lies past that. Gives no
// value if the step lacks the input.
Val attention_input_at(const AttentionKernel *a, AttentionInput input, Val query, int column);
// Evaluates an offset that is written in terms of the batch and head axes.
Val attention_head_offset(const AttentionKernel *a, Dim offset);

// A head's matrix starts at offset + batch * batch_stride + head / group_size * head_stride.
typedef struct HeadStrides {
  Dim offset, batch_stride, head_stride;
  Dim group_size; // query heads that share one KV head, in grouped-query attention; else 1
} HeadStrides;

// Returns whether the matrix's addresses have that form, as a TMA tensor map needs.
bool attention_head_strides(const AttentionKernel *a, const Matrix *matrix, HeadStrides *strides);

// Finds the largest matrix that the bias reads whose rows are aligned to VECTOR_BYTES. Returns its load, or NULL.
const Expr *attention_bias_matrix(const AttentionKernel *a, Matrix *matrix);

// ---- key_loop.c

// Whether the functions below read memory, so that they must follow gen_await_inputs.
bool attention_keys_depend_on_data(const AttentionKernel *a);
// Finds the key blocks that the tile in hand visits.
void attention_find_keys(AttentionKernel *a);
// The first key of one of those blocks, which are numbered from 0.
Val attention_block_start(const AttentionKernel *a, Val block);
// Loads a query's ATTENTION_INPUT_KEY_START and ATTENTION_INPUT_KEY_END.
KeyRange attention_key_limits(const AttentionKernel *a, Val query);
// Whether any key block can hold a masked key.
bool attention_needs_mask(const AttentionKernel *a);
// Whether any of these keys is masked for any of these queries, given the latest start and earliest end among them.
Val attention_any_masked(const AttentionKernel *a, Val first_query, int queries, KeyRange limits, Val first_key,
                         int keys);
// Whether any of these keys has a bias other than zero in the tile. No value if that must always be assumed.
Val attention_any_biased(const AttentionKernel *a, Val first_key, int keys);
// Minus infinity if the key base + offset is masked, and otherwise the score. The keys of a thread that share a base
// cost one comparison with a constant for each bound.
Val attention_mask_score(const AttentionKernel *a, Val score, Val query, KeyRange limits, Val base, int offset);

// ---- scores.c

// The scores of one query that a thread holds in one key block. The generator fills in `keys` and `key_vectors`.
typedef struct ScoreRow {
  Point query;
  KeyRange limits; // for score_row_masked
  int count;
  Val *keys;
  Val *key_vectors;  // each key over bias_width; the keys of a vector are consecutive columns
  const Val *staged; // by column, if there is a staged_bias: its values
  // Of the vector that was evaluated last: the bias, and where it replaces the score, if that is known apart.
  ValVector bias, replaces;
} ScoreRow;

ScoreRow score_row(const AttentionKernel *a, Point query, int count);
// Issues the loads of the score function, so that Q K' hides their latency.
void score_row_preload(const AttentionKernel *a, const ScoreRow *row);
// Applies the scale and the score ops to an element of Q K', but for a last factor, which it returns for a later FMA.
double score_apply_ops(const AttentionKernel *a, Val *score);
// Turns an element of Q K' into a score where the bias is zero.
Val score_without_bias(const AttentionKernel *a, Val product);
// Turns an element of Q K' into a score, without or with the mask. Columns must be taken in order.
Val score_row_unmasked(const AttentionKernel *a, ScoreRow *row, int column, Val product);
Val score_row_masked(const AttentionKernel *a, ScoreRow *row, int column, Val product);
// Whether the score function does anything. If not, scores are bare products, and softmax_exp applies the scale.
bool attention_has_score_function(const AttentionKernel *a);

// ---- softmax.c

// The online softmax's state for one query: the largest score so far, and the sum of exp(score - max).
typedef struct RowStats {
  Val max, sum;
} RowStats;

RowStats softmax_initial(const AttentionKernel *a);
// exp(score - max). It is 0 in a row whose maximum is still minus infinity.
Val softmax_exp(const AttentionKernel *a, Val score, Val max);
// exp(value * factor - max) in one FMA and one power. It agrees with softmax_exp where the maximum is moderate.
Val softmax_optimistic_exp(const AttentionKernel *a, Val value, double factor, Val max);
Val softmax_is_moderate(const AttentionKernel *a, Val max);
// The factor that turns such powers for the maximum `old_max` into those for `max`.
Val softmax_rescale(const AttentionKernel *a, Val old_max, Val max);
// Combines `start` with the values, in 1 or 2 dependency chains. Two shorten the latency.
Val softmax_reduce(KirBuilder *k, KirOp op, Val start, const Val *values, int count, int chains);
// On tensor cores in half precision, the maximum is raised only when a score exceeds it by far, as in FlashAttention-4.
// Most key blocks then need no rescaling. The second function returns what stands in for the new maximum.
bool softmax_is_lazy(const AttentionKernel *a);
Val softmax_lazy_max(const AttentionKernel *a, Val old_max, Val new_max);
// One step of the online softmax, given the row's new maximum over all threads that hold it. Replaces the scores with
// their probabilities, updates `stats`, and returns the factor by which the row's outputs must be rescaled.
Val softmax_step(const AttentionKernel *a, RowStats *stats, Val new_max, Val *scores, int count, int chains);
// Merges the statistics of KV splits, and gives the factor by which each split's outputs must be rescaled.
RowStats softmax_merge(const AttentionKernel *a, const RowStats *splits, int count, Val *rescales);
// What a finished row's outputs are divided by: its sum and the sink's weight, or 0 if all its keys are masked.
Val softmax_denominator(const AttentionKernel *a, Val query, RowStats stats);
Val softmax_normalize(const AttentionKernel *a, Val output, Val denominator);
// Normalises `count` adjacent outputs of a finished row, and runs the epilogue on them at `point`.
void attention_store(const AttentionKernel *a, Evaluator *epilogue, Point point, const Val *outputs, int count,
                     Val denominator);

#endif
