// Fused attention: scores stay in registers, with a running maximum and total for each query.
// This is what its two main loops (attention_staged.c, attention_warpgroup.c) share.
#ifndef TERCEL_KERNELS_ATTENTION_ATTENTION_H
#define TERCEL_KERNELS_ATTENTION_ATTENTION_H

#include "kernels/core/evaluator.h"

enum { MAX_SCORE_ROWS = 4, MAX_SCORE_COLUMNS = 32 };

// A subgroup's scores and outputs, in mma fragments. A thread holds rows 8 apart, and columns in pairs 8 apart.
typedef struct Scores {
  Gen *gen;
  KirBuilder *k;
  const Step *step;
  DType type;
  int stored_depth, stored_width; // of a key, and of a value
  int depth, width;               // the same in whole fragments, which zeros fill up
  int rows, keys;                 // that a thread holds, and that a subgroup takes at once
  int block_queries, block_keys;  // that the group takes at once
  bool may_pass_end;              // whole blocks may lie past the last key
  Evaluator *bias, *epilogue;
  int bias_lanes;
  Point corner;          // batch, head and the thread's first query
  Val first_query, quad; // the subgroup's; the thread's place among the four that share a row
  Var scores, outputs, maxima, totals;
} Scores;

// These take a Scores with its fields set down to `width`.
bool warpgroup_attention_fits(const Scores *scores);
void generate_staged_attention(Scores scores);
void generate_warpgroup_attention(Scores scores);

bool group_attention_suits(const Scores *scores);
void generate_subgroup_attention(Scores scores);
void generate_group_attention(Scores scores);
void generate_plain_attention(Scores scores);

// For loops whose matrices hide their layout. Begins a kernel with a group for each block of queries in each head.
KirBuilder *scores_begin_blocks(Scores *scores, const char *loop, int threads, int most_bias_lanes);
Val scores_head_offset(const Scores *scores, Dim offset);
Point scores_query_point(const Scores *scores, Val row); // of the block
Point scores_bias_point(const Scores *scores, Point query, Val key_vector);
// Makes a product of a query and a key ready for scores_weight. `bias` may be no value.
Val scores_adjust(const Scores *scores, Val product, Val bias, Val query, Val key);
Val scores_inverse(const Scores *scores, Val total); // 0 or NaN, by the rule, for a row that saw no key

void scores_declare(Scores *scores);
// Starts on the subgroup's queries in one head.
void scores_start(Scores *scores, Val batch, Val head, Val first_query);
Var score_at(const Scores *scores, int row, int column);
Var output_at(const Scores *scores, int row, int column);
// The blocks of keys that a block of queries must visit: at least one.
Val scores_block_count(const Scores *scores, Val first_query);

void scores_preload_bias(const Scores *scores, Val first_key);
// Turns the scores into weights in place, and gives the factor by which each row's outputs must shrink.
void scores_soften(const Scores *scores, Val first_key, Val *shrink);
void scores_shrink_outputs(const Scores *scores, const Val *shrink);
// The weights of 16 keys as the four words of an A fragment.
void scores_pack(const Scores *scores, int fragment, int step, Val *words);
Val scores_weight(const Scores *scores, Val score, Val maximum);
Val scores_total(const Scores *scores, int row);

// Divides a pair of outputs by the row's total, and runs the epilogue on it.
void scores_store_pair(const Scores *scores, int row, Val fragment, const Val *pair, Val total);
void scores_finish(const Scores *scores);

#endif
