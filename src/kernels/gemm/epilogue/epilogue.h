// The epilogue of a GEMM: the step's fused expressions and stores, applied to vectors of adjacent columns of the
// output. It knows nothing of where a main loop keeps its accumulators. A Point's axes are the batch, the row, and the
// column counted in vectors.
#ifndef TERCEL_KERNELS_GEMM_EPILOGUE_EPILOGUE_H
#define TERCEL_KERNELS_GEMM_EPILOGUE_EPILOGUE_H

#include "kernels/core/evaluator.h"
#include "kernels/gemm/gemm.h"

typedef struct Epilogue {
  const GemmProblem *problem;
  Evaluator *evaluator;
  int width;               // the columns in a vector
  Val own_row, own_vector; // as in TileOrigin
} Epilogue;

// Takes the widest vectors, up to `max_width`, that provably divide N. A vector holds whole pairs of columns, if the
// step has those, so it may then be 2 or 4 wide where 1 was asked for.
Epilogue epilogue_create(const GemmProblem *problem, int max_width);
// The masks for Point.inside. Each is no value where whole tiles cover that axis.
Val epilogue_row_mask(const Epilogue *epilogue, Val row);
Val epilogue_column_mask(const Epilogue *epilogue, Val column_vector);
// Issues the point's loads, such as of a bias or a residual, ahead of epilogue_run.
void epilogue_preload(const Epilogue *epilogue, const Point *point, Preload which);
// Finishes and stores the point, whose `width` accumulators are in `values`.
void epilogue_run(const Epilogue *epilogue, Point point, const Val *values);
// The same for an epilogue that reduces blocks. The points have their results set, and come in pairs for the two rows
// that a lane holds of a fragment, unless a block is one row. The whole warp must call it.
void epilogue_run_blocks(const Epilogue *epilogue, const Point *points, int count);
// For a folded norm: the first loads the moments of blocks for points that have a row and its mask, which take so many
// registers for each row. The second merges them into the points' moments. A quad of lanes must have the same rows.
const Val *epilogue_load_moments(const Epilogue *epilogue, const Point *rows, int count);
int epilogue_moment_words(const Epilogue *epilogue);
void epilogue_merge_moments(const Epilogue *epilogue, Point *rows, int count, const Val *loaded);
void epilogue_store_moments(const Epilogue *epilogue, const Point *row, Val mask); // to FoldedNorm.moments

// For sliced-K and split-K: adds `count` partial sums from memory to `total`, whose elements may be no value at first.
// `stride` bytes lie between their 16-byte vectors. Global memory is read coherently, as other workgroups wrote it.
void add_partial_sums(const GemmProblem *problem, ValVector *total, int count, KirAddress address, int stride);

#endif
