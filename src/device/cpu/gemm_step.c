// Matmul and conv steps. A task computes one block and runs the epilogue on it while it is in the cache.
#include "device/cpu/evaluator.h"
#include "device/cpu/gemm.h"

enum { TASKS_PER_THREAD = 6, FEWEST_ROWS = 4 * MICRO_ROWS, TASK_PRODUCTS = 1 << 18, WIDEST_TAP = 64 };

typedef struct Scratch {
  float result[BLOCK_ROWS * BLOCK_COLUMNS];
  Workspace workspace;
} Scratch;

// The rows and columns of the product are the body's `down` and `across` axes; the others are its batch.
typedef struct Job {
  const CpuKernel *kernel;
  const Run *run;
  int64_t extents[MAX_AXES], rows, columns;
  Window window;
  Rows a;
  Columns b;
  int block_rows, block_columns;
  int64_t row_blocks, column_blocks, tasks;
  void (*compute)(const struct Job *job, Workspace *workspace, const int64_t *point, const Block *block);
} Job;

static Rows rows_at(const Job *job, const int64_t *point) {
  const Step *step = job->kernel->step;
  const Image *image = &step->gemm.image;
  Rows a = job->a;
  a.data = a.window ? matrix_start(job->run, &step->body, point, image->buffer, image->offset)
                    : matrix_start(job->run, &step->body, point, step->gemm.a.buffer, step->gemm.a.offset);
  if (a.window) a.data += point[0] * a.depth;
  return a;
}

static Columns columns_at(const Job *job, const int64_t *point) {
  const Step *step = job->kernel->step;
  Columns b = job->b;
  b.data = matrix_start(job->run, &step->body, point, step->gemm.b.buffer, step->gemm.b.offset);
  return b;
}

static void compute_dense(const Job *job, Workspace *workspace, const int64_t *point, const Block *block) {
  Rows a = rows_at(job, point);
  Columns b = columns_at(job, point);
  multiply_block(job->run->simd, workspace, &a, &b, block);
}

// Here the columns are groups of one input channel each.
static void compute_depthwise(const Job *job, Workspace *workspace, const int64_t *point, const Block *block) {
  const Simd *simd = job->run->simd;
  Rows a = rows_at(job, point);
  Columns b = columns_at(job, point);
  int64_t group_stride = columns_at(job, (int64_t[]){point[0] + 1, 0, 0}).data - b.data;
  PanelProduct product = {.a = workspace->pointers,
                          .b = b.data + point[2] * b.column_stride,
                          .c = block->result,
                          .b_stride = (ptrdiff_t)b.row_stride,
                          .c_stride = block->stride,
                          .rows = block->rows,
                          .columns = block->columns,
                          .taps = (int)b.depth};
  if (group_stride != 1) {
    for (ptrdiff_t tap = 0; tap < product.taps; tap++)
      for (int group = 0; group < block->columns; group++)
        workspace->panel[tap * BLOCK_COLUMNS + group] = product.b[tap * b.row_stride + group * group_stride];
    product.b = workspace->panel;
    product.b_stride = BLOCK_COLUMNS;
  }
  point_at_rows(workspace, &a, block, 0, product.taps, 0);
  simd->depthwise(&product);
}

static void run_block(void *context, int64_t task, int worker) {
  const Job *job = context;
  const Routine *routine = job->kernel->body;
  Scratch *scratch = run_scratch(job->run, worker);
  Evaluator evaluator = evaluator_start(routine, job->run, scratch + 1);
  // Consecutive tasks share their part of the larger factor.
  int64_t blocks = job->row_blocks * job->column_blocks, place = task % blocks, batch = task / blocks;
  bool rows_first = job->columns > job->rows;
  Block block = {.first_row = (rows_first ? place % job->row_blocks : place / job->column_blocks) * job->block_rows,
                 .first_column =
                     (rows_first ? place / job->row_blocks : place % job->column_blocks) * job->block_columns,
                 .result = scratch->result,
                 .is_thin = product_is_thin(job->rows, job->columns)};
  block.rows = (int)MIN(job->block_rows, job->rows - block.first_row);
  block.columns = (int)MIN(job->block_columns, job->columns - block.first_column);
  block.stride = (ptrdiff_t)round_up(block.columns, job->run->simd->lanes);
  for (int axis = routine->body->axis_count - 1; axis >= 0; axis--) {
    if (axis == routine->across || axis == routine->down) continue;
    evaluator.point[axis] = batch % job->extents[axis];
    batch /= job->extents[axis];
  }
  evaluator.point[routine->down] = block.first_row;
  evaluator.point[routine->across] = block.first_column;
  job->compute(job, &scratch->workspace, evaluator.point, &block);
  evaluator_finish(&evaluator, tile_of_floats(block.result, block.stride, block.rows, block.columns));
}

static void cut_blocks(Job *job, int64_t batch, int64_t most_rows, int64_t most_columns) {
  job->block_rows = (int)round_up(ceil_div(job->rows, ceil_div(job->rows, most_rows)), MICRO_ROWS);
  job->block_columns = (int)round_up(ceil_div(job->columns, ceil_div(job->columns, most_columns)), WIDEST_PANEL);
  job->row_blocks = ceil_div(job->rows, job->block_rows);
  job->column_blocks = ceil_div(job->columns, job->block_columns);
  job->tasks = batch * job->row_blocks * job->column_blocks;
}

// Blocks are as large as leaves every thread several of them.
static void choose_blocks(Job *job, int64_t batch) {
  int threads = pool_thread_count(job->run->pool);
  // Reading a factor costs about as much as a full set of rows does.
  double products = (double)batch * (double)MAX(job->rows, MICRO_ROWS) * (double)job->columns * (double)job->b.depth;
  double wanted = threads > 1 ? MIN((double)threads * TASKS_PER_THREAD, products / TASK_PRODUCTS) : 1;
  int64_t most_rows = BLOCK_ROWS, most_columns = BLOCK_COLUMNS;
  for (;;) {
    cut_blocks(job, batch, most_rows, most_columns);
    if ((double)job->tasks >= wanted) return;
    if (most_columns > WIDEST_PANEL)
      most_columns /= 2;
    else if (most_rows / 2 >= FEWEST_ROWS)
      most_rows /= 2;
    else
      return;
  }
}

static Window window_of(const Run *run, const Step *step) {
  const Image *image = &step->gemm.image;
  const ConvWindow *rule = &step->gemm.window;
  return (Window){.image_size = {run_size(run, image->height), run_size(run, image->width)},
                  .output_size = {run_size(run, step->gemm.output_height), run_size(run, step->gemm.output_width)},
                  .image_stride = run_size(run, image->batch_stride),
                  .pixel_stride = {run_size(run, image->row_stride), run_size(run, image->pixel_stride)},
                  .size = {step->gemm.window_height, step->gemm.window_width},
                  .stride = {rule->stride[0], rule->stride[1]},
                  .dilation = {rule->dilation[0], rule->dilation[1]},
                  .pad = {rule->pad[0], rule->pad[1]},
                  .span = 1};
}

// With few channels, a whole row of the window makes a better tap than each of its pixels.
static void widen_taps(Window *window, Rows *a) {
  if (window->dilation[1] != 1 || window->pixel_stride[1] != a->depth || a->depth * window->size[1] > WIDEST_TAP)
    return;
  window->span = window->size[1];
  window->size[1] = 1;
  a->depth *= window->span;
}

static void locate_packed(Columns *columns, const Run *run, const Matrix *b) {
  const Quantization *quant = &b->quant;
  columns->blocks = quant->block_count;
  columns->packed = (PackedPanel){(const void *)run->buffers[b->buffer->id],
                                  (const void *)run->buffers[quant->scales->id],
                                  quant->zero_points ? (const void *)run->buffers[quant->zero_points->id] : NULL,
                                  (float)quant->zero_point,
                                  quant->bits,
                                  quant->block_size};
}

static void run_product(const CpuKernel *kernel, const Run *run) {
  const Step *step = kernel->step;
  const Routine *routine = kernel->body;
  bool is_depthwise = routine->across < routine->down;
  Job job = {.kernel = kernel, .run = run, .compute = is_depthwise ? compute_depthwise : compute_dense};
  int64_t batch = 1, depth = run_size(run, step->gemm.k);
  for (int axis = 0; axis < step->body.axis_count; axis++) {
    job.extents[axis] = run_size(run, step->body.axes[axis].extent);
    if (axis != routine->across && axis != routine->down) batch *= job.extents[axis];
  }
  job.rows = job.extents[routine->down];
  job.columns = job.extents[routine->across];
  const Matrix *b = &step->gemm.b;
  job.b = (Columns){NULL, run_size(run, b->row_stride), run_size(run, b->column_stride), depth, .panel = b->panel};
  if (b->quant.bits) locate_packed(&job.b, run, b);
  if (step->kind == STEP_CONV) {
    job.window = window_of(run, step);
    job.a = (Rows){.depth = run_size(run, step->gemm.image.channels), .window = &job.window};
    if (step->gemm.window.groups == 1) widen_taps(&job.window, &job.a);
  } else {
    job.a = (Rows){.stride = run_size(run, step->gemm.a.row_stride), .depth = depth};
  }
  choose_blocks(&job, batch);
  pool_run(run->pool, job.tasks, run_block, &job);
}

static bool suits_depthwise(const Step *step) {
  if (step->kind != STEP_CONV || step->gemm.window.groups == 1 || step->gemm.b.panel) return false;
  Dim stride, rest;
  return dim_is(step->gemm.image.channels, 1) &&
         (int64_t)step->gemm.window_height * step->gemm.window_width <= BLOCK_TAPS &&
         dim_split_linear(step->gemm.b.offset, step->body.axes[0].variable, &stride, &rest);
}

CpuKernel cpu_compile_product(Arena *arena, const Simd *simd, const Step *step) {
  CHECK(step->gemm.b.panel == 0 || step->gemm.b.panel == simd->panel);
  bool is_depthwise = suits_depthwise(step);
  int last = step->body.axis_count - 1;
  const Routine *routine = routine_compile(arena, simd, &step->body, is_depthwise ? 0 : last, last - 1, false, NULL);
  const char *kind = is_depthwise ? "depthwise" : step->kind == STEP_CONV ? "conv" : "matmul";
  return (CpuKernel){.step = step,
                     .name = arena_printf(arena, "%s_%s", kind, simd->name),
                     .body = routine,
                     .run = run_product,
                     .scratch_bytes = sizeof(Scratch) + evaluator_scratch_bytes(routine)};
}
