// Attention steps. A task takes a block of queries through all keys, a block at a time, with a running softmax.
#include <float.h>
#include <math.h>
#include <string.h>

#include "device/cpu/evaluator.h"
#include "device/cpu/gemm.h"

enum { BLOCK_QUERIES = 24 * MICRO_ROWS, BLOCK_KEYS = 256, BLOCK_VALUES = 512 };
enum { AXIS_BATCH, AXIS_HEAD, AXIS_QUERY, AXIS_LAST, AXIS_COUNT };

typedef struct Scratch {
  float scores[BLOCK_QUERIES * BLOCK_KEYS], result[BLOCK_QUERIES * BLOCK_VALUES];
  float peaks[BLOCK_QUERIES], totals[BLOCK_QUERIES]; // of each row: the largest score, and the sum of the weights
  Workspace workspace;
} Scratch;

typedef struct Job {
  const CpuKernel *kernel;
  const CpuRun *run;
  int64_t extents[AXIS_COUNT], steps[AXIS_COUNT];
  int64_t keys, depth, causal_offset;
} Job;

typedef struct Task {
  const Job *job;
  const Simd *simd;
  Scratch *scratch;
  int64_t point[AXIS_COUNT];
  GemmBlock output;
} Task;

static const LooseFloat *start_of(const Task *task, const Matrix *matrix) {
  return matrix_start(task->job->run, &task->job->kernel->step->body, task->point, matrix->buffer, matrix->offset);
}

static void scale(const Simd *simd, CpuTile tile, TileOperand factors) {
  simd->floats[MAP_MUL](&tile, (TileOperand[]){value_of_tile(tile), factors});
}

static void run_routine(const Task *task, const TileProgram *program, int64_t first_column, const GemmBlock *block) {
  TileEvaluator evaluator = evaluator_start(program, task->job->run, task->scratch + 1);
  memcpy(evaluator.point, task->point, sizeof task->point);
  evaluator.point[AXIS_LAST] = first_column;
  evaluator_finish(&evaluator, tile_of_floats(block->result, block->stride, block->rows, block->columns));
}

static GemmBlock compute_scores(const Task *task, int64_t first_key, int keys) {
  const Job *job = task->job;
  const Step *step = job->kernel->step;
  GemmA q = {start_of(task, &step->attention.q), run_size(job->run, step->attention.q.row_stride), job->depth, NULL};
  GemmB k = {start_of(task, &step->attention.k), 1, run_size(job->run, step->attention.k.row_stride), job->depth,
             .panel = 0};
  GemmBlock scores = {.first_row = task->point[AXIS_QUERY],
                      .first_column = first_key,
                      .rows = task->output.rows,
                      .columns = keys,
                      .result = task->scratch->scores,
                      .stride = (ptrdiff_t)round_up(keys, task->simd->lanes),
                      .is_skinny = gemm_is_skinny(job->extents[AXIS_QUERY], job->keys)};
  multiply_block(task->simd, &task->scratch->workspace, &q, &k, &scores);
  float factor = (float)step->attention.rule.scale;
  scale(task->simd, tile_of_floats(scores.result, scores.stride, scores.rows, keys),
        (TileOperand){(char *)&factor, 0, false});
  if (job->kernel->bias) run_routine(task, job->kernel->bias, first_key, &scores);
  return scores;
}

static int64_t keys_seen(const Job *job, int64_t query) {
  return job->kernel->step->attention.rule.causal ? MIN(job->keys, query + job->causal_offset + 1) : job->keys;
}

static int scores_seen(const Job *job, const GemmBlock *scores, int row) {
  int64_t reach = keys_seen(job, scores->first_row + row) - scores->first_column;
  return (int)MAX(0, MIN(reach, scores->columns));
}

// Turns scores into weights relative to each row's peak so far, and rescales what was summed under earlier peaks.
static void weigh_scores(const Task *task, const GemmBlock *scores) {
  Scratch *scratch = task->scratch;
  float decays[BLOCK_QUERIES];
  // Two loops, so that the work on one row need not wait for the last.
  for (int row = 0; row < scores->rows; row++) {
    float peak = task->simd->peak(scores->result + row * scores->stride, scores_seen(task->job, scores, row));
    peak = MAX(peak, scratch->peaks[row]);
    decays[row] = scratch->peaks[row] - peak;
    scratch->peaks[row] = peak;
  }
  task->simd->floats[MAP_EXP](&(CpuTile){(char *)decays, 0, 1, scores->rows}, &(TileOperand){(char *)decays, 0, true});
  for (int row = 0; row < scores->rows; row++) {
    float *weights = scores->result + row * scores->stride;
    int seen = scores_seen(task->job, scores, row);
    float sum = task->simd->exponentiate(weights, seen, scratch->peaks[row]);
    scratch->totals[row] = scratch->totals[row] * decays[row] + sum;
    if (seen < scores->columns) memset(weights + seen, 0, (size_t)(scores->columns - seen) * sizeof *weights);
  }
  const GemmBlock *output = &task->output;
  if (output->accumulate)
    scale(task->simd, tile_of_floats(output->result, output->stride, output->rows, output->columns),
          (TileOperand){(char *)decays, sizeof *decays, false});
}

static void attend(Task *task) {
  const Job *job = task->job;
  const Matrix *v = &job->kernel->step->attention.v;
  Scratch *scratch = task->scratch;
  GemmBlock *output = &task->output;
  // A finite peak makes scores of minus infinity weigh nothing, even if there are no others.
  for (int row = 0; row < output->rows; row++) scratch->peaks[row] = -FLT_MAX, scratch->totals[row] = 0;
  int64_t end = MAX(1, keys_seen(job, task->point[AXIS_QUERY] + output->rows - 1));
  int64_t v_stride = run_size(job->run, v->row_stride);
  for (int64_t first_key = 0; first_key < end; first_key += BLOCK_KEYS) {
    GemmBlock scores = compute_scores(task, first_key, (int)MIN(BLOCK_KEYS, end - first_key));
    weigh_scores(task, &scores);
    GemmA weights = {scores.result, scores.stride, scores.columns, NULL};
    GemmB values = {start_of(task, v) + first_key * v_stride, v_stride, 1, scores.columns, .panel = 0};
    multiply_block(task->simd, &scratch->workspace, &weights, &values, output);
    output->accumulate = true;
  }
  float of_nothing = job->kernel->step->attention.rule.empty_row_is_nan ? NAN : 0;
  for (int row = 0; row < output->rows; row++)
    scratch->totals[row] = scratch->totals[row] == 0 ? of_nothing : 1 / scratch->totals[row];
  scale(task->simd, tile_of_floats(output->result, output->stride, output->rows, output->columns),
        (TileOperand){(char *)scratch->totals, sizeof(float), false});
}

static void run_block(void *context, int64_t index, int worker) {
  const Job *job = context;
  Task task = {.job = job, .simd = job->run->simd, .scratch = run_scratch(job->run, worker)};
  int sizes[AXIS_COUNT];
  for (int axis = AXIS_LAST; axis >= 0; axis--) {
    int64_t blocks = ceil_div(job->extents[axis], job->steps[axis]);
    task.point[axis] = index % blocks * job->steps[axis];
    sizes[axis] = (int)MIN(job->steps[axis], job->extents[axis] - task.point[axis]);
    index /= blocks;
  }
  task.output = (GemmBlock){.first_column = task.point[AXIS_LAST],
                            .rows = sizes[AXIS_QUERY],
                            .columns = sizes[AXIS_LAST],
                            .result = task.scratch->result,
                            .stride = (ptrdiff_t)round_up(sizes[AXIS_LAST], task.simd->lanes)};
  attend(&task);
  run_routine(&task, job->kernel->body, task.point[AXIS_LAST], &task.output);
}

static void run_attention(const CpuKernel *kernel, const CpuRun *run) {
  const Step *step = kernel->step;
  Job job = {.kernel = kernel,
             .run = run,
             .steps = {1, 1, 1, BLOCK_VALUES},
             .keys = run_size(run, step->attention.keys),
             .depth = run_size(run, step->attention.head_dim),
             .causal_offset = run_size(run, step->attention.rule.causal_offset)};
  for (int axis = 0; axis < AXIS_COUNT; axis++) job.extents[axis] = run_size(run, step->body.axes[axis].extent);
  int64_t queries = job.extents[AXIS_QUERY], tasks = 1;
  job.steps[AXIS_QUERY] = round_up(ceil_div(queries, ceil_div(queries, BLOCK_QUERIES)), MICRO_ROWS);
  for (int axis = 0; axis < AXIS_COUNT; axis++) tasks *= ceil_div(job.extents[axis], job.steps[axis]);
  pool_run(run->pool, tasks, run_block, &job);
}

CpuKernel cpu_compile_attention(Arena *arena, const Simd *simd, const Step *step) {
  CHECK(step->body.axis_count == AXIS_COUNT);
  CHECK(!step->attention.k.panel && !step->attention.v.panel);
  CpuKernel kernel = {.step = step, .name = arena_printf(arena, "attention_%s", simd->name), .run = run_attention};
  kernel.body = tile_program_compile(arena, simd, &step->body, AXIS_LAST, AXIS_QUERY, false, NULL);
  size_t bytes = evaluator_scratch_bytes(kernel.body);
  if (step->attention.bias) {
    kernel.bias = tile_program_compile(arena, simd, &step->attention.bias_body, AXIS_LAST, AXIS_QUERY, false,
                                       step->attention.bias);
    bytes = MAX(bytes, evaluator_scratch_bytes(kernel.bias));
  }
  kernel.scratch_bytes = sizeof(Scratch) + bytes;
  return kernel;
}
