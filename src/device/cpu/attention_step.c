// Attention on the CPU, by the FlashAttention algorithm. A task takes a tile of queries of one head through the keys, a
// block at a time, with an online softmax, so the scores never leave the core's cache. Both products are the CPU's
// GEMM.
#include <float.h>
#include <math.h>
#include <string.h>

#include "device/cpu/evaluator.h"
#include "device/cpu/gemm/gemm.h"
#include "target/word_dot.h"

enum {
  BLOCK_QUERIES = 24 * MICRO_ROWS,
  BLOCK_KEYS = 256,
  BLOCK_VALUES = 512,
  WIDENED_ELEMENTS = 16 * LONGEST_WIDENED_HEAD
};

// The outputs are tiled alike, since the columns of V share the axis of the keys.
static const Tiling SCORE_TILING = {.x_axis = ATTENTION_AXIS_KEY, .y_axis = ATTENTION_AXIS_QUERY};

typedef struct KeySpan {
  int64_t start, end;
} KeySpan;

// A worker's memory. The evaluator's own follows it.
typedef struct AttentionScratch {
  float scores[BLOCK_QUERIES * BLOCK_KEYS], outputs[BLOCK_QUERIES * BLOCK_VALUES];
  float row_max[BLOCK_QUERIES], row_sum[BLOCK_QUERIES];
  float inputs[BLOCK_QUERIES * BIAS_RANGE_COLUMNS]; // of an optional input, for each row
  KeySpan visible[BLOCK_QUERIES];
  float widened[WIDENED_ELEMENTS]; // a block of keys or values
  Workspace workspace;
} AttentionScratch;

// The descriptor's sizes in one run.
typedef struct AttentionJob {
  const CpuKernel *kernel;
  const AttentionDesc *desc;
  const CpuRun *run;
  int64_t extents[ATTENTION_AXES], tile_sizes[ATTENTION_AXES];
  int64_t keys, head_dim, causal_offset, window_offset;
  int block_keys;
} AttentionJob;

typedef struct AttentionTask {
  const AttentionJob *job;
  const Simd *simd;
  AttentionScratch *scratch;
  int64_t origin[ATTENTION_AXES]; // of the tile
  GemmBlock output;
  KeySpan visited, unbiased; // the bias is zero for the latter
  float scale;               // that the block of scores still lacks
} AttentionTask;

// The columns of a row of scores that are not masked.
static KeySpan visible_scores(const AttentionTask *task, const GemmBlock *scores, int row) {
  KeySpan visible = task->scratch->visible[row];
  int64_t start = MAX(0, MIN(visible.start - scores->first_column, scores->columns));
  return (KeySpan){start, MAX(start, MIN(visible.end - scores->first_column, scores->columns))};
}

// The matrix of the tile's head. The operand's offset does not depend on the tile's other coordinates.
static const LooseFloat *head_matrix(const AttentionTask *task, const Matrix *operand) {
  const AttentionJob *job = task->job;
  return matrix_start(job->run, &job->kernel->step->body, task->origin, operand->buffer, operand->offset);
}

// A block of keys or values in float32, with a row for each key.
static GemmB key_rows(const AttentionTask *task, const Matrix *operand, int64_t first_key, int keys, int64_t width) {
  DType type = operand->buffer->type;
  int64_t stride = run_size(task->job->run, operand->row_stride);
  const LooseFloat *first = elements_after(head_matrix(task, operand), first_key * stride, dtype_size(type));
  if (type == DT_F32) return (GemmB){first, stride, 1, keys, .panel = 0};
  CpuTile tile = stride == width ? tile_of_floats(task->scratch->widened, 0, 1, keys * (int)width)
                                 : tile_of_floats(task->scratch->widened, (ptrdiff_t)width, keys, (int)width);
  task->simd->widen[type](&tile, &(TileOperand){(const char *)first, (ptrdiff_t)stride * 2, true});
  return (GemmB){task->scratch->widened, width, 1, keys, .panel = 0};
}

static CpuTile tile_of_block(const GemmBlock *block) {
  return tile_of_floats(block->result, block->stride, block->rows, block->columns);
}

static void scale_output_rows(const AttentionTask *task, float *factors) {
  CpuTile tile = tile_of_block(&task->output);
  task->simd->floats[MAP_MUL](&tile, (TileOperand[]){value_of_tile(tile), {(char *)factors, sizeof *factors, false}});
}

// Adds an optional input to a block, or runs the epilogue on the outputs.
static void run_program(const AttentionTask *task, const TileProgram *program, const GemmBlock *block) {
  TileEvaluator evaluator = evaluator_start(program, task->job->run, task->scratch + 1);
  memcpy(evaluator.point, task->origin, sizeof task->origin);
  evaluator.point[ATTENTION_AXES - 1] = block->first_column;
  evaluator_finish(&evaluator, tile_of_block(block));
}

// The input's elements for the tile's rows, or NULL if the step lacks it. The next call overwrites them.
static const float *evaluate_input(const AttentionTask *task, AttentionInput input, int columns) {
  const TileProgram *program = task->job->kernel->attention_inputs[input];
  if (!program) return NULL;
  GemmBlock block = {.rows = task->output.rows, .columns = columns, .result = task->scratch->inputs, .stride = columns};
  memset(block.result, 0, (size_t)block.rows * (size_t)columns * sizeof *block.result);
  run_program(task, program, &block);
  return block.result;
}

// Finds the keys that each row sees, and those that the tile visits.
static void find_keys(AttentionTask *task) {
  const AttentionJob *job = task->job;
  KeySpan *visible = task->scratch->visible;
  int rows = task->output.rows;
  for (int row = 0; row < rows; row++) {
    int64_t query = task->origin[ATTENTION_AXIS_QUERY] + row;
    visible[row].start = job->desc->rule.has_window ? MAX(0, query + job->window_offset) : 0;
    visible[row].end = job->desc->rule.causal ? MIN(job->keys, query + job->causal_offset + 1) : job->keys;
  }
  const float *starts = evaluate_input(task, ATTENTION_INPUT_KEY_START, 1);
  for (int row = 0; starts && row < rows; row++) visible[row].start = MAX(visible[row].start, (int64_t)starts[row]);
  const float *ends = evaluate_input(task, ATTENTION_INPUT_KEY_END, 1);
  for (int row = 0; ends && row < rows; row++) visible[row].end = MIN(visible[row].end, (int64_t)ends[row]);
  task->visited = (KeySpan){visible[0].start, visible[rows - 1].end};

  const float *ranges = evaluate_input(task, ATTENTION_INPUT_BIAS_RANGES, BIAS_RANGE_COLUMNS);
  if (!ranges) return;
  KeySpan weighted = {job->keys, 0}, zero = {0, job->keys};
  for (int row = 0; row < rows; row++, ranges += BIAS_RANGE_COLUMNS) {
    weighted.start = MIN(weighted.start, (int64_t)ranges[BIAS_WEIGHTED_START]);
    weighted.end = MAX(weighted.end, (int64_t)ranges[BIAS_WEIGHTED_END]);
    zero.start = MAX(zero.start, (int64_t)ranges[BIAS_ZERO_START]);
    zero.end = MIN(zero.end, (int64_t)ranges[BIAS_ZERO_END]);
  }
  task->visited = (KeySpan){MAX(task->visited.start, weighted.start), MIN(task->visited.end, weighted.end)};
  task->unbiased = zero;
}

static void apply_score_op(const AttentionTask *task, const GemmBlock *scores, ScoreOp op) {
  CpuTile tile = tile_of_block(scores);
  task->simd->floats[op.op](&tile, (TileOperand[]){value_of_tile(tile), {(char *)&op.operand, 0, false}});
}

// S = floor(score_ops(scale * Q K') + bias), for one key block.
static GemmBlock compute_scores(AttentionTask *task, int64_t first_key, int keys) {
  const AttentionJob *job = task->job;
  const AttentionDesc *desc = job->desc;
  GemmA q = {head_matrix(task, &desc->q), run_size(job->run, desc->q.row_stride), job->head_dim, NULL};
  GemmB rows = key_rows(task, &desc->k, first_key, keys, job->head_dim),
        k = {rows.data, 1, rows.row_stride, job->head_dim, .panel = 0};
  GemmBlock scores = {.first_row = task->origin[ATTENTION_AXIS_QUERY],
                      .rows = task->output.rows,
                      .columns = keys,
                      .result = task->scratch->scores,
                      .stride = (ptrdiff_t)round_up(keys, task->simd->lanes),
                      .is_skinny = gemm_is_skinny(job->extents[ATTENTION_AXIS_QUERY], job->keys)};
  multiply_block(task->simd, &task->scratch->workspace, &q, &k, &scores);
  scores.first_column = first_key;
  const TileProgram *bias = job->kernel->attention_inputs[ATTENTION_INPUT_BIAS];
  bool is_biased = bias && (first_key < task->unbiased.start || first_key + keys > task->unbiased.end);
  task->scale = (float)desc->rule.scale;
  if (!is_biased && !desc->rule.score_op_count && !desc->rule.floor && task->scale > 0) return scores;
  apply_score_op(task, &scores, (ScoreOp){MAP_MUL, task->scale});
  task->scale = 1;
  for (int i = 0; i < desc->rule.score_op_count; i++) apply_score_op(task, &scores, desc->rule.score_ops[i]);
  if (is_biased) run_program(task, bias, &scores);
  if (desc->rule.floor) apply_score_op(task, &scores, (ScoreOp){MAP_MAX, desc->rule.floor});
  return scores;
}

// One step of the online softmax: turns S into P in place, with zeros for masked keys, and rescales the outputs.
static void softmax_block(const AttentionTask *task, const GemmBlock *scores) {
  AttentionScratch *scratch = task->scratch;
  float rescales[BLOCK_QUERIES];
  // The maxima have a loop of their own, so that the work on one row need not wait for the row before.
  for (int row = 0; row < scores->rows; row++) {
    KeySpan visible = visible_scores(task, scores, row);
    float *p = scores->result + row * scores->stride;
    for (int column = 0; column < visible.start; column++) p[column] = -INFINITY;
    float max = task->simd->peak(p, (int)visible.end) * task->scale;
    max = MAX(max, scratch->row_max[row]);
    rescales[row] = scratch->row_max[row] - max;
    scratch->row_max[row] = max;
  }
  task->simd->floats[MAP_EXP](&(CpuTile){(char *)rescales, 0, 1, scores->rows},
                              &(TileOperand){(char *)rescales, 0, true});
  for (int row = 0; row < scores->rows; row++) {
    float *p = scores->result + row * scores->stride;
    int end = (int)visible_scores(task, scores, row).end;
    float sum = task->simd->exponentiate(p, end, task->scale, scratch->row_max[row]);
    scratch->row_sum[row] = scratch->row_sum[row] * rescales[row] + sum;
    if (end < scores->columns) memset(p + end, 0, (size_t)(scores->columns - end) * sizeof *p);
  }
  if (task->output.accumulate) scale_output_rows(task, rescales);
}

// O += P V
static void multiply_pv(AttentionTask *task, const GemmBlock *block) {
  const AttentionJob *job = task->job;
  GemmA p = {block->result, block->stride, block->columns, NULL};
  GemmB v = key_rows(task, &job->desc->v, block->first_column, block->columns, job->extents[ATTENTION_AXIS_VALUE]);
  multiply_block(task->simd, &task->scratch->workspace, &p, &v, &task->output);
  task->output.accumulate = true;
}

static void normalize(const AttentionTask *task) {
  float *sums = task->scratch->row_sum, if_all_masked = task->job->desc->rule.empty_row_is_nan ? NAN : 0;
  const float *sinks = evaluate_input(task, ATTENTION_INPUT_SINK, 1);
  for (int row = 0; row < task->output.rows; row++) {
    float sink = sinks ? expf(sinks[row] - task->scratch->row_max[row]) : 0;
    if (isnan(sums[row]) && task->job->desc->rule.nan_row_is_zero) {
      memset(task->output.result + row * task->output.stride, 0, (size_t)task->output.columns * sizeof(float));
      sums[row] = 0;
    }
    sums[row] = sums[row] == 0 ? if_all_masked : 1 / (sums[row] + sink);
  }
  scale_output_rows(task, sums);
}

static void run_key_loop(AttentionTask *task) {
  AttentionScratch *scratch = task->scratch;
  int rows = task->output.rows;
  // A finite maximum gives scores of minus infinity no weight, even in a row that has no others.
  for (int row = 0; row < rows; row++) scratch->row_max[row] = -FLT_MAX, scratch->row_sum[row] = 0;
  find_keys(task);
  int64_t end = task->visited.end;
  if (end <= task->visited.start) memset(scratch->outputs, 0, (size_t)(rows * task->output.stride) * sizeof(float));
  for (int64_t first_key = task->visited.start; first_key < end; first_key += task->job->block_keys) {
    GemmBlock scores = compute_scores(task, first_key, (int)MIN(task->job->block_keys, end - first_key));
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
      .causal_offset = run_size(run, desc->rule.causal_offset),
      .window_offset = run_size(run, desc->rule.window_offset),
      .block_keys = BLOCK_KEYS};
  // Few queries do so little with a widened block that it should stay in the first cache.
  int64_t widest = MAX(dtype_is_half(desc->k.buffer->type) * job.head_dim,
                       dtype_is_half(desc->v.buffer->type) * job.extents[ATTENTION_AXIS_VALUE]);
  while (job.block_keys * widest > WIDENED_ELEMENTS / (queries <= MICRO_ROWS ? 4 : 1)) job.block_keys /= 2;
  for (int axis = 0; axis < ATTENTION_AXES; axis++) tiles *= ceil_div(job.extents[axis], job.tile_sizes[axis]);
  pool_run(run->pool, tiles, run_tile, &job);
}

// The program adds the input to a block of floats, so key positions are converted.
static const TileProgram *compile_input(Arena *arena, const Simd *simd, AttentionInput input,
                                        const ElementFunction *function) {
  Body *body = arena_copy(arena, &function->body, sizeof *body);
  Expr *value = function->value;
  if (input != ATTENTION_INPUT_BIAS && value->type == DT_I32) {
    Expr cast = {.id = body->exprs.count, .kind = EXPR_MAP, .type = DT_F32, .op = MAP_CAST, .operands = {value}};
    value = arena_copy(arena, &cast, sizeof cast);
    memset(&body->exprs, 0, sizeof body->exprs);
    for (int i = 0; i <= cast.id; i++)
      LIST_PUSH(arena, &body->exprs, i < cast.id ? function->body.exprs.items[i] : value);
  }
  return tile_program_compile(arena, simd, body, SCORE_TILING, false, value);
}

CpuKernel cpu_compile_attention(Arena *arena, const Simd *simd, const Step *step) {
  const AttentionDesc *desc = &step->attention;
  CHECK(step->body.axis_count == ATTENTION_AXES);
  CHECK(!desc->k.panel && !desc->v.panel);
  CpuKernel kernel = {.step = step, .name = arena_printf(arena, "attention_%s", simd->name), .run = run_attention};
  kernel.body = tile_program_compile(arena, simd, &step->body, SCORE_TILING, false, NULL);
  size_t bytes = evaluator_scratch_bytes(kernel.body);
  for (int i = 0; i < ATTENTION_INPUTS; i++) {
    if (!desc->functions[i]) continue;
    kernel.attention_inputs[i] = compile_input(arena, simd, i, desc->functions[i]);
    bytes = MAX(bytes, evaluator_scratch_bytes(kernel.attention_inputs[i]));
  }
  kernel.scratch_bytes = sizeof(AttentionScratch) + bytes;
  return kernel;
}
