// A workload: the plan of one GEMM, convolution or attention, made from a line of text without any model file.
//
//   gemm TYPE M N K EPILOGUE
//   gemm4 TYPE M N K EPILOGUE       with 4-bit weights in blocks of 128
//   conv TYPE BATCH SIDE CHANNELS FILTERS WINDOW STRIDE EPILOGUE
//   grouped TYPE BATCH SIDE CHANNELS FILTERS WINDOW STRIDE EPILOGUE GROUPS
//   attention TYPE HEADS QUERIES KEYS HEAD_DIM MASK
//
// TYPE is f16 or f32. The epilogue adds a bias, and then 0: nothing, 1: applies ReLU, 2: adds a residual, 3: applies
// GELU. MASK is 0: none, 1: causal, 2: a matrix of biases for each of 12 heads, which the batch shares.
#ifndef TERCEL_TOOLS_REFIT_WORKLOAD_H
#define TERCEL_TOOLS_REFIT_WORKLOAD_H

#include "kernels/kernels.h"

enum { MAX_COPIES = 4, MAX_SAMPLED_TILES = 14 };

typedef struct Workload {
  Plan *plan;
  int steps[MAX_COPIES]; // of the copies, in the plan's order
  TileRanking ranking;   // empty where the kernel has no tile configurations
} Workload;

// The plan runs the operation `copies` times, each with tensors of its own. With `flush_bytes`, one more kernel reads
// that much of input 0. Weights have no contents.
Workload workload_create(Arena *arena, const Target *target, const char *line, int copies, int64_t flush_bytes);

// Picks the candidates to time: the model's favourites, and a spread over the others that it does not rule out.
// Returns how many ranks it wrote.
int workload_sample_ranks(const Workload *workload, const char *line, int ranks[MAX_SAMPLED_TILES]);

#endif
