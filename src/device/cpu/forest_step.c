// Tree ensembles on the CPU. A task takes a block of rows through one tree after another, so that each tree is read
// from memory once. Several walks advance together and without branches: their loads overlap, and no test of a feature
// can be mispredicted. The votes of a row are combined in the order of the trees, whatever the block.
#include "device/cpu/run.h"
#include "graph/forest/forest.h"

enum { WALKS = 8, BLOCK_SCORES = 4096, BLOCK_FEATURES = 1 << 14, TASKS_PER_THREAD = 4 };

typedef double LooseDouble __attribute__((aligned(1), may_alias));

typedef struct ForestJob {
  const CpuRun *run;
  const Forest *forest;
  const char *source;
  char *result;
  int64_t rows, features, block_rows;
} ForestJob;

ALWAYS_INLINE int32_t step_down(const Forest *forest, int32_t at, const char *row, bool is_wide) {
  const ForestPlace *place = &forest->places[at];
  if (is_wide) {
    double value = ((const LooseDouble *)row)[place_feature(place)], split = forest->wide_splits[at];
    return place_after(place, (value <= split) + 2U * (value >= split));
  }
  float value = ((const LooseFloat *)row)[place_feature(place)];
  return place_after(place, (value <= place->split) + 2U * (value >= place->split));
}

ALWAYS_INLINE void descend(const Forest *forest, int32_t *places, const char *const *rows, bool is_wide) {
  for (int32_t all = 0; all >= 0;) { // only leaves are negative
    all = -1;
    _Pragma("GCC unroll 8") for (int i = 0; i < WALKS; i++) all &= places[i] =
        step_down(forest, places[i], rows[i], is_wide);
  }
}

ALWAYS_INLINE void score_rows(const ForestJob *job, const char *source, int count, double *scores, bool is_wide) {
  const Forest forest = *job->forest;
  size_t pitch = (size_t)job->features * (is_wide ? sizeof(double) : sizeof(float));
  for (int tree = 0, row = 0; tree < forest.tree_count;) {
    int32_t places[WALKS];
    const char *rows[WALKS];
    double *own_scores[WALKS];
    int walks = 0;
    for (; walks < WALKS && tree < forest.tree_count; walks++) {
      places[walks] = forest.roots[tree];
      rows[walks] = source + (size_t)row * pitch;
      own_scores[walks] = scores + (ptrdiff_t)row * forest.target_count;
      if (++row == count) row = 0, tree++;
    }
    for (int i = walks; i < WALKS; i++) places[i] = -1, rows[i] = source;
    descend(&forest, places, rows, is_wide);
    for (int i = 0; i < walks; i++) {
      const int *first = &forest.first_vote[~places[i]];
      for (const Vote *vote = forest.votes + first[0]; vote < forest.votes + first[1]; vote++)
        own_scores[i][vote->target] = forest_combine(forest.combine, own_scores[i][vote->target], vote->weight);
    }
  }
}

static void run_block(void *context, int64_t block, int worker) {
  const ForestJob *job = context;
  int64_t first = block * job->block_rows, targets = job->forest->target_count;
  int count = (int)MIN(job->block_rows, job->rows - first);
  double *scores = run_scratch(job->run, worker), nothing = map_op_identity(job->forest->combine, DT_F64).real;
  for (int64_t i = 0; i < count * targets; i++) scores[i] = nothing;
  if (job->forest->wide_splits) {
    score_rows(job, job->source + first * job->features * sizeof(double), count, scores, true);
    for (int64_t i = 0; i < count * targets; i++) ((LooseDouble *)job->result)[first * targets + i] = scores[i];
  } else {
    score_rows(job, job->source + first * job->features * sizeof(float), count, scores, false);
    for (int64_t i = 0; i < count * targets; i++) ((LooseFloat *)job->result)[first * targets + i] = (float)scores[i];
  }
}

static int64_t most_block_rows(const Forest *forest) { return MAX(BLOCK_SCORES / forest->target_count, 1); }

static void run_forest(const CpuKernel *kernel, const CpuRun *run) {
  const Step *step = kernel->step;
  const Forest *forest = step->rowwise.forest;
  ForestJob job = {.run = run,
                   .forest = forest,
                   .source = run->buffers[step->rowwise.source->id],
                   .result = run->buffers[step->rowwise.result->id],
                   .rows = run_size(run, step->rowwise.rows),
                   .features = run_size(run, step->rowwise.length)};
  int64_t threads = pool_thread_count(run->pool), work = (int64_t)forest->tree_count * (forest->depth + 1);
  int64_t share =
      threads > 1 ? MAX(ceil_div(job.rows, threads * TASKS_PER_THREAD), TASK_ELEMENTS / 4 / work) : job.rows;
  job.block_rows = MIN(MIN(share, MAX(BLOCK_FEATURES / job.features, WALKS)), most_block_rows(forest));
  pool_run(run->pool, ceil_div(job.rows, job.block_rows), run_block, &job);
}

CpuKernel cpu_compile_forest(const Step *step) {
  const Forest *forest = step->rowwise.forest;
  size_t scratch_bytes = (size_t)round_up(most_block_rows(forest) * forest->target_count, 8) * sizeof(double);
  return (CpuKernel){.step = step, .name = "forest", .run = run_forest, .scratch_bytes = scratch_bytes};
}
