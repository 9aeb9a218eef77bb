// Attention on the CPU, by the FlashAttention algorithm. A task takes a tile of queries of one head through the keys, a
// block at a time, with an online softmax, so the scores never leave the core's cache. Both products are the CPU's
// GEMM.
#include <float.h>
#include <math.h>
#include <string.h>

#include "device/cpu/evaluator.h"
#include "device/cpu/gemm.h"

enum { BLOCK_QUERIES = 24 * MICRO_ROWS, BLOCK_KEYS = 256, BLOCK_VALUES = 512 };

// A worker's memory. The evaluator's own follows it.
typedef struct AttentionScratch {
  float scores[BLOCK_QUERIES * BLOCK_KEYS], outputs[BLOCK_QUERIES * BLOCK_VALUES];
  float row_max[BLOCK_QUERIES], row_sum[BLOCK_QUERIES];
  Workspace workspace;
} AttentionScratch;

// The descriptor's sizes in one run.
typedef struct AttentionJob {
  const CpuKernel *kernel;
  const AttentionDesc *desc;
  const CpuRun *run;
  int64_t extents[ATTENTION_AXES], tile_sizes[ATTENTION_AXES];
  int64_t keys, head_dim, causal_offset;
} AttentionJob;

typedef struct AttentionTask {
  const AttentionJob *job;
  const Simd *simd;
  AttentionScratch *scratch;
  int64_t origin[ATTENTION_AXES]; // of the tile
  GemmBlock output;
} AttentionTask;

// One past the last key that the query sees. It never falls from one query to the next, and may be negative.
static int64_t key_end(const AttentionJob *job, int64_t query) {
  return job->desc->rule.causal ? MIN(job->keys, query + job->causal_offset + 1) : job->keys;
}

// How many of a row's scores are not masked. They come first.
static int visible_scores(const AttentionJob *job, const GemmBlock *scores, int row) {
  int64_t visible = key_end(job, scores->first_row + row) - scores->first_column;
  return (int)MAX(0, MIN(visible, scores->columns));
}

// The matrix of the tile's head. The operand's offset does not depend on the tile's other coordinates.
static const LooseFloat *head_matrix(const AttentionTask *task, const Matrix *operand) {
  const AttentionJob *job = task->job;
  return matrix_start(job->run, &job->kernel->step->body, task->origin, operand->buffer, operand->offset);
}

static CpuTile tile_of_block(const GemmBlock *block) {
  return tile_of_floats(block->result, block->stride, block->rows, block->columns);
}

static void scale_block(const AttentionTask *task, const GemmBlock *block, TileOperand factors) {
  CpuTile tile = tile_of_block(block);
  task->simd->floats[MAP_MUL](&tile, (TileOperand[]){value_of_tile(tile), factors});
}

static void scale_output_rows(const AttentionTask *task, float *factors) {
  scale_block(task, &task->output, (TileOperand){(char *)factors, sizeof *factors, false});
}

// Runs the bias on a block of scores, or the epilogue on the outputs.
static void run_program(const AttentionTask *task, const TileProgram *program, const GemmBlock *block) {
  TileEvaluator evaluator = evaluator_start(program, task->job->run, task->scratch + 1);
  memcpy(evaluator.point, task->origin, sizeof task->origin);
  evaluator.point[ATTENTION_AXES - 1] = block->first_column;
  evaluator_finish(&evaluator, tile_of_block(block));
}

// S = scale * Q K' + bias, for one key block.
static GemmBlock compute_scores(const AttentionTask *task, int64_t first_key, int keys) {
  const AttentionJob *job = task->job;
  const AttentionDesc *desc = job->desc;
  GemmA q = {head_matrix(task, &desc->q), run_size(job->run, desc->q.row_stride), job->head_dim, NULL};
  GemmB k = {head_matrix(task, &desc->k), 1, run_size(job->run, desc->k.row_stride), job->head_dim, .panel = 0};
  GemmBlock scores = {.first_row = task->origin[ATTENTION_AXIS_QUERY],
                      .first_column = first_key,
                      .rows = task->output.rows,
                      .columns = keys,
                      .result = task->scratch->scores,
                      .stride = (ptrdiff_t)round_up(keys, task->simd->lanes),
                      .is_skinny = gemm_is_skinny(job->extents[ATTENTION_AXIS_QUERY], job->keys)};
  multiply_block(task->simd, &task->scratch->workspace, &q, &k, &scores);
  float scale = (float)desc->rule.scale;
  scale_block(task, &scores, (TileOperand){(char *)&scale, 0, false});
  if (job->kernel->bias) run_program(task, job->kernel->bias, &scores);
  return scores;
}

// One step of the online softmax: turns S into P in place, with zeros for masked keys, and rescales the outputs.
static void softmax_block(const AttentionTask *task, const GemmBlock *scores) {
  AttentionScratch *scratch = task->scratch;
  float rescales[BLOCK_QUERIES];
  // The maxima have a loop of their own, so that the work on one row need not wait for the row before.
  for (int row = 0; row < scores->rows; row++) {
    float max = task->simd->peak(scores->result + row * scores->stride, visible_scores(task->job, scores, row));
    max = MAX(max, scratch->row_max[row]);
    rescales[row] = scratch->row_max[row] - max;
    scratch->row_max[row] = max;
  }
  task->simd->floats[MAP_EXP](&(CpuTile){(char *)rescales, 0, 1, scores->rows},
                              &(TileOperand){(char *)rescales, 0, true});
  for (int row = 0; row < scores->rows; row++) {
    float *p = scores->result + row * scores->stride;
    int visible = visible_scores(task->job, scores, row);
    float sum = task->simd->exponentiate(p, visible, scratch->row_max[row]);
    scratch->row_sum[row] = scratch->row_sum[row] * rescales[row] + sum;
    if (visible < scores->columns) memset(p + visible, 0, (size_t)(scores->columns - visible) * sizeof *p);
  }
  if (task->output.accumulate) scale_output_rows(task, rescales);
}

// O += P V
static void multiply_pv(AttentionTask *task, const GemmBlock *block) {
  const Matrix *operand = &task->job->desc->v;
  int64_t stride = run_size(task->job->run, operand->row_stride);
  GemmA p = {block->result, block->stride, block->columns, NULL};
  GemmB v = {head_matrix(task, operand) + block->first_column * stride, stride, 1, block->columns, .panel = 0};
  multiply_block(task->simd, &task->scratch->workspace, &p, &v, &task->output);
  task->output.accumulate = true;
}

static void normalize(const AttentionTask *task) {
  float *sums = task->scratch->row_sum, if_all_masked = task->job->desc->rule.empty_row_is_nan ? NAN : 0;
  for (int row = 0; row < task->output.rows; row++) sums[row] = sums[row] == 0 ? if_all_masked : 1 / sums[row];
  scale_output_rows(task, sums);
}

// It visits at least one key, even a masked one, so that the outputs are written.
static void run_key_loop(AttentionTask *task) {
  AttentionScratch *scratch = task->scratch;
  int rows = task->output.rows;
  // A finite maximum gives scores of minus infinity no weight, even in a row that has no others.
  for (int row = 0; row < rows; row++) scratch->row_max[row] = -FLT_MAX, scratch->row_sum[row] = 0;
  int64_t end = MAX(1, key_end(task->job, task->origin[ATTENTION_AXIS_QUERY] + rows - 1));
  for (int64_t first_key = 0; first_key < end; first_key += BLOCK_KEYS) {
    GemmBlock scores = compute_scores(task, first_key, (int)MIN(BLOCK_KEYS, end - first_key));
    softmax_block(task, &scores);
    multiply_pv(task, &scores);
  }
}

static void run_tile(void *context, int64_t index, int worker) {
  const AttentionJob *job = context;
  AttentionTask task = {.job = job, .simd = job->run->simd, .scratch = run_scratch(job->run, worker)};
  int sizes[ATTENTION_AXES];
  for (int axis = ATTENTION_AXES - 1; axis >= 0; axis--) {
    int64_t tiles = ceil_div(job->extents[axis], job->tile_sizes[axis]);
    task.origin[axis] = index % tiles * job->tile_sizes[axis];
    sizes[axis] = (int)MIN(job->tile_sizes[axis], job->extents[axis] - task.origin[axis]);
    index /= tiles;
  }
  task.output = (GemmBlock){.first_column = task.origin[ATTENTION_AXIS_VALUE],
                            .rows = sizes[ATTENTION_AXIS_QUERY],
                            .columns = sizes[ATTENTION_AXIS_VALUE],
                            .result = task.scratch->outputs,
                            .stride = (ptrdiff_t)round_up(sizes[ATTENTION_AXIS_VALUE], task.simd->lanes)};
  run_key_loop(&task);
  normalize(&task);
  run_program(&task, job->kernel->body, &task.output);
}

static void run_attention(const CpuKernel *kernel, const CpuRun *run) {
  const AttentionDesc *desc = &kernel->step->attention;
  int64_t queries = run_size(run, desc->queries), tiles = 1;
  int64_t tile_queries = round_up(ceil_div(queries, ceil_div(queries, BLOCK_QUERIES)), MICRO_ROWS); // evenly divided
  AttentionJob job = {
      .kernel = kernel,
      .desc = desc,
      .run = run,
      .extents = {run_size(run, desc->batch), run_size(run, desc->heads), queries, run_size(run, desc->value_dim)},
      .tile_sizes = {1, 1, tile_queries, BLOCK_VALUES},
      .keys = run_size(run, desc->keys),
      .head_dim = run_size(run, desc->head_dim),
      .causal_offset = run_size(run, desc->rule.causal_offset)};
  for (int axis = 0; axis < ATTENTION_AXES; axis++) tiles *= ceil_div(job.extents[axis], job.tile_sizes[axis]);
  pool_run(run->pool, tiles, run_tile, &job);
}

CpuKernel cpu_compile_attention(Arena *arena, const Simd *simd, const Step *step) {
  const AttentionDesc *desc = &step->attention;
  CHECK(step->body.axis_count == ATTENTION_AXES);
  CHECK(!desc->k.panel && !desc->v.panel);
  CpuKernel kernel = {.step = step, .name = arena_printf(arena, "attention_%s", simd->name), .run = run_attention};
  kernel.body = tile_program_compile(arena, simd, &step->body, ATTENTION_AXIS_VALUE, ATTENTION_AXIS_QUERY, false, NULL);
  size_t bytes = evaluator_scratch_bytes(kernel.body);
  if (desc->bias) {
    kernel.bias = tile_program_compile(arena, simd, &desc->bias_body, ATTENTION_AXIS_KEY, ATTENTION_AXIS_QUERY, false,
                                       desc->bias);
    bytes = MAX(bytes, evaluator_scratch_bytes(kernel.bias));
  }
  kernel.scratch_bytes = sizeof(AttentionScratch) + bytes;
  return kernel;
}
