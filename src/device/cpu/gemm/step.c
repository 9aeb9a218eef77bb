// Matmul and conv steps. A task computes one block and runs the epilogue on it while it is in the cache.
#include <string.h>

#include "device/cpu/evaluator.h"
#include "device/cpu/gemm/gemm.h"
#include "target/word_dot.h"

enum { TASKS_PER_THREAD = 6, FEWEST_ROWS = 4 * MICRO_ROWS, ENOUGH_TASKS = 4, FEW_CHANNELS = 22, LONG_LINE = 12 };
enum { TALL_ELEMENTS = BLOCK_ROWS * BLOCK_COLUMNS / 2 };

typedef struct GemmScratch {
  float result[BLOCK_ROWS * BLOCK_COLUMNS];
  Workspace workspace;
} GemmScratch;

// M and N are the tile program's y axis and x axis. The body's other axes are the batch.
typedef struct GemmJob {
  const CpuKernel *kernel;
  const CpuRun *run;
  int64_t extents[MAX_AXES], rows, columns;
  ConvGeometry window;
  GemmA a;
  GemmB b;
  bool is_depthwise;
  bool rows_first; // consecutive tasks share their columns
  int block_rows, block_columns;
  ShortRuns runs;
  int64_t row_blocks, column_blocks, tasks;
  int64_t pixels[3], box[3]; // of Winograd's convolution: the images, lines and columns in all, and in a task
} GemmJob;

static DType operand_type(const Step *step) {
  return (step->kind == STEP_CONV ? step->gemm.image.buffer : step->gemm.a.buffer)->type;
}

static GemmTypes gemm_types(const Step *step) {
  switch (operand_type(step)) {
  case DT_F32: return GEMM_F32;
  case DT_F64: return GEMM_F64;
  case DT_BF16: return GEMM_BF16;
  case DT_F16: return GEMM_F16;
  default: return GEMM_U8_I8;
  }
}

static bool suits_depthwise(const Step *step) {
  if (step->kind != STEP_CONV || step->gemm.image.groups == 1 || step->gemm.b.panel) return false;
  Dim stride, rest;
  return dim_is(step->gemm.image.channels, 1) && image_taps(&step->gemm.image) <= MAX_DEPTHWISE_TAPS &&
         step->gemm.image.axes[CONV_Y].taps <= MAX_DEPTHWISE_LINES &&
         dim_split_linear(step->gemm.b.offset, step->body.axes[0].variable, &stride, &rest);
}

// A length or stride of an operand, in the elements or words that the microkernels read.
static int64_t in_words(const CpuRun *run, const Step *step, Dim elements) {
  bool is_single =
      step->kind == STEP_CONV && dim_is(step->gemm.image.channels, 1); // only a depthwise conv's may be narrow
  return run_size(run, elements) / (is_single ? 1 : word_length(operand_type(step)));
}

// Results of float64 take the room of two floats.
static int result_width(const Step *step) { return gemm_types(step) == GEMM_F64 ? 2 : 1; }

static GemmA rows_at(const GemmJob *job, const int64_t *point) {
  const Step *step = job->kernel->step;
  const Image *image = &step->gemm.image;
  GemmA a = job->a;
  a.data = a.window ? matrix_start(job->run, &step->body, point, image->buffer, image->offset)
                    : matrix_start(job->run, &step->body, point, step->gemm.a.buffer, step->gemm.a.offset);
  if (a.window)
    a.data = elements_after(a.data, point[0] * a.k_size, job->is_depthwise ? dtype_size(image->buffer->type) : 4);
  return a;
}

static GemmB columns_at(const GemmJob *job, const int64_t *point) {
  const Step *step = job->kernel->step;
  GemmB b = job->b;
  b.data = matrix_start(job->run, &step->body, point, step->gemm.b.buffer, step->gemm.b.offset);
  const MatrixIndex *index = &step->gemm.b.index;
  if (!index->indices) return b;
  int64_t column = ((const int32_t *)(const void *)job->run->buffers[index->indices->id])[point[0]] * index->columns;
  if (b.quant.bits)
    b.quant = quant_panel(&b, column);
  else
    b.data += column * b.k_size;
  return b;
}

static bool compute_dense(const GemmJob *job, Workspace *workspace, const int64_t *point, const GemmBlock *block) {
  GemmA a = rows_at(job, point);
  GemmB b = columns_at(job, point);
  GemmBlock part = *block;
  bool is_finished = false;
  for (int done = 0; done < block->rows; done += part.rows) {
    part.rows = MIN(BLOCK_ROWS, block->rows - done);
    is_finished = multiply_block(job->run->simd, workspace, &a, &b, &part);
    part.first_row += part.rows;
    part.result += part.rows * part.stride;
    part.epilogue = epilogue_after(part.epilogue, part.rows, 0);
  }
  return is_finished;
}

// Here the columns are groups of one input channel each.
static bool compute_depthwise(const GemmJob *job, Workspace *workspace, const int64_t *point, const GemmBlock *block) {
  GemmA a = rows_at(job, point);
  GemmB b = columns_at(job, point);
  int size = dtype_size(operand_type(job->kernel->step));
  ptrdiff_t group_pitch = (const char *)columns_at(job, (int64_t[]){point[0] + 1, 0, 0}).data - (const char *)b.data;
  b.data = elements_after(b.data, point[2] * b.column_stride, size);
  b.column_stride = group_pitch / size;
  return depthwise_multiply(job->run->simd, workspace, &a, &b, block);
}

// Sets the point of a task, but for its row, and the block's columns. Returns the number of its block of rows.
static int64_t start_task(const GemmJob *job, int64_t task, int64_t *point, GemmBlock *block) {
  const TileProgram *program = job->kernel->body;
  int64_t blocks = job->row_blocks * job->column_blocks, place = task % blocks, batch = task / blocks;
  bool rows_first = job->rows_first;
  block->first_column = (rows_first ? place / job->row_blocks : place % job->column_blocks) * job->block_columns;
  block->columns = (int)MIN(job->block_columns, job->columns - block->first_column);
  block->stride = (ptrdiff_t)round_up((int64_t)block->columns * result_width(job->kernel->step), job->run->simd->lanes);
  for (int axis = program->body->axis_count - 1; axis >= 0; axis--) {
    if (axis == program->tiling.x_axis || axis == program->tiling.y_axis) continue;
    point[axis] = batch % job->extents[axis];
    batch /= job->extents[axis];
  }
  point[program->tiling.x_axis] = block->first_column;
  return rows_first ? place % job->row_blocks : place / job->column_blocks;
}

static void run_block(void *context, int64_t task, int worker) {
  const GemmJob *job = context;
  const TileProgram *program = job->kernel->body;
  GemmScratch *scratch = run_scratch(job->run, worker);
  TileEvaluator evaluator = evaluator_start(program, job->run, scratch + 1);
  GemmBlock block = {.result = scratch->result,
                     .is_skinny = gemm_is_skinny(job->rows, job->columns),
                     .types = gemm_types(job->kernel->step),
                     .runs = job->runs};
  block.first_row = start_task(job, task, evaluator.point, &block) * job->block_rows;
  block.rows = (int)MIN(job->block_rows, job->rows - block.first_row);
  evaluator.point[program->tiling.y_axis] = block.first_row;
  epilogue_locate(job->kernel, job->run, evaluator.point, &block);
  block.lookahead = &(Lookahead){0};
  if (!job->is_depthwise) epilogue_look_ahead(job->kernel, job->run, evaluator.point, &block);
  if ((job->is_depthwise ? compute_depthwise : compute_dense)(job, &scratch->workspace, evaluator.point, &block))
    return;
  evaluator_finish(&evaluator, tile_of_floats(block.result, block.stride, block.rows, block.columns));
}

// The pixels that the following box adds to those of this one, which is one line or whole lines.
static void look_at_next_box(const GemmA *a, const PixelBox *box, Lookahead *ahead) {
  const ConvGeometry *window = a->window;
  int axis = box->count[2] == window->output_size[1] ? 0 : 1;
  int64_t pitch = window->pixel_stride[axis] * 4, step = window->stride[axis];
  if (window->image_size[axis] * pitch <= UNCACHED_BYTES || window->pixel_stride[1] > 2 * a->k_size) return;
  int64_t first = (box->first[1 + axis] + box->count[1 + axis] - 1) * step - window->pad[axis] +
                  (int64_t)(window->size[axis] - 1) * window->dilation[axis] + 1;
  int64_t count = MIN(box->count[1 + axis] * step, window->image_size[axis] - first);
  if (count > 0)
    look_ahead(ahead, (uintptr_t)a->data + (uintptr_t)(box->first[0] * window->image_stride * 4 + first * pitch),
               (uint64_t)(count * pitch));
}

static void run_box(void *context, int64_t task, int worker) {
  const GemmJob *job = context;
  const TileProgram *program = job->kernel->body;
  GemmScratch *scratch = run_scratch(job->run, worker);
  TileEvaluator evaluator = evaluator_start(program, job->run, scratch + 1);
  WinogradScratch *winograd = (WinogradScratch *)(evaluator.registers + evaluator_scratch_bytes(program));
  GemmBlock block = {.result = winograd->outputs, .rows = 1};
  int64_t rest = start_task(job, task, evaluator.point, &block);
  PixelBox box;
  for (int axis = 2; axis >= 0; axis--) {
    int64_t boxes = ceil_div(job->pixels[axis], job->box[axis]);
    box.first[axis] = rest % boxes * job->box[axis];
    box.count[axis] = MIN(job->box[axis], job->pixels[axis] - box.first[axis]);
    block.rows *= (int)box.count[axis];
    rest /= boxes;
  }
  GemmA a = rows_at(job, evaluator.point);
  GemmB b = columns_at(job, evaluator.point);
  int rows = box.count[2] == job->pixels[2] ? block.rows : (int)box.count[2]; // that follow one another
  block.lookahead = &(Lookahead){0};
  if (rows == block.rows) {
    evaluator.point[program->tiling.y_axis] = box_line_start(a.window, &box, 0);
    look_at_next_box(&a, &box, block.lookahead);
    epilogue_look_ahead(job->kernel, job->run, evaluator.point, &block);
  }
  winograd_multiply(job->run->simd, &scratch->workspace, winograd, &a, &b, &box, &block);
  for (int line = 0; line * rows < block.rows; line++) {
    evaluator.point[program->tiling.y_axis] = box_line_start(a.window, &box, line);
    evaluator_finish(&evaluator,
                     tile_of_floats(block.result + line * rows * block.stride, block.stride, rows, block.columns));
  }
}

// Each cut repeats a transform, so the boxes are only as small as it takes to load all threads evenly.
static void choose_boxes(GemmJob *job, int64_t batch) {
  enum { FEWEST_PAIRS = 32 };
  int threads = pool_thread_count(job->run->pool);
  job->rows_first = job->columns > job->rows;
  int most_pairs = winograd_most_pairs(job->run->simd), most_results = most_pairs * WINOGRAD_COLUMNS;
  for (int most_columns = BLOCK_COLUMNS;;) {
    int pairs = winograd_box(&job->window, job->pixels[0], most_pairs, job->box);
    while (most_columns * pairs > most_results) most_columns /= 2;
    job->block_columns = (int)round_up(ceil_div(job->columns, ceil_div(job->columns, most_columns)), WIDEST_PANEL);
    job->column_blocks = ceil_div(job->columns, job->block_columns);
    job->row_blocks = 1;
    for (int axis = 0; axis < 3; axis++) job->row_blocks *= ceil_div(job->pixels[axis], job->box[axis]);
    job->tasks = batch * job->row_blocks * job->column_blocks;
    if (job->tasks % threads == 0 || job->tasks >= (int64_t)ENOUGH_TASKS * threads) return;
    if (most_columns > WIDEST_PANEL)
      most_columns /= 2;
    else if (most_pairs / 2 >= FEWEST_PAIRS)
      most_pairs /= 2;
    else
      return;
  }
}

static void cut_blocks(GemmJob *job, int64_t batch, int64_t most_rows, int64_t most_columns) {
  int multiple = job->run->simd->gather_rows && gemm_types(job->kernel->step) != GEMM_F32 ? TILE_SIDE : MICRO_ROWS;
  if (job->is_depthwise) {
    int64_t line = job->window.output_size[1];
    multiple = line <= most_rows ? (int)line : DEPTHWISE_PIXELS;
    most_rows -= most_rows % multiple;
  }
  job->block_rows = (int)round_up(ceil_div(job->rows, ceil_div(job->rows, most_rows)), multiple);
  job->block_columns = (int)round_up(ceil_div(job->columns, ceil_div(job->columns, most_columns)), WIDEST_PANEL);
  job->row_blocks = ceil_div(job->rows, job->block_rows);
  job->column_blocks = ceil_div(job->columns, job->block_columns);
  job->tasks = batch * job->row_blocks * job->column_blocks;
}

// Chooses the largest blocks that load all threads evenly. Where the weights are small, each thread takes a range of
// rows, whose inputs it is likely to have computed itself.
static void choose_blocks(GemmJob *job, int64_t batch) {
  enum { SMALL_WEIGHTS = 1 << 16, LEAST_FMAS = 1 << 13, TASK_FMAS = 1 << 17, EPILOGUE_FMAS = 8 }; // of whole vectors
  int threads = pool_thread_count(job->run->pool), lanes = job->run->simd->lanes;
  // Fewer than MICRO_ROWS rows take about as long as that many, since reading B dominates.
  double fmas = (double)batch * (double)MAX(job->rows, MICRO_ROWS) * (double)ceil_div(job->columns, lanes) *
                (double)(job->b.k_size + EPILOGUE_FMAS);
  int64_t takers = (int64_t)MAX(MIN(threads, fmas / LEAST_FMAS), 1);
  int64_t wanted = takers > 1 ? takers * (int64_t)MAX(MIN(TASKS_PER_THREAD, fmas / TASK_FMAS / threads), 1) : 1;
  bool keeps_rows =
      job->columns * job->b.k_size <= SMALL_WEIGHTS && job->rows >= takers * FEWEST_ROWS * (job->is_depthwise ? 1 : 2);
  job->rows_first = job->columns > job->rows && !keeps_rows;
  int64_t most_rows = BLOCK_ROWS, most_columns = BLOCK_COLUMNS / result_width(job->kernel->step);
  // A narrow block is tall, so that what a task and its epilogue cost to start is spread over enough elements.
  while (2 * most_rows * round_up(job->columns, lanes) <= TALL_ELEMENTS) most_rows *= 2;
  for (;;) {
    cut_blocks(job, batch, most_rows, most_columns);
    if (job->tasks >= wanted && (job->tasks % takers == 0 || job->tasks >= ENOUGH_TASKS * takers)) return;
    bool cuts_rows = most_rows > BLOCK_ROWS || (keeps_rows && job->row_blocks < takers) || most_columns == WIDEST_PANEL;
    if (!cuts_rows)
      most_columns /= 2;
    else if (most_rows / 2 >= FEWEST_ROWS)
      most_rows /= 2;
    else
      return;
  }
}

static int64_t random_below(uint32_t *state, int64_t limit) {
  *state = *state * 1664525U + 1013904223U;
  return (int64_t)((uint64_t)*state * (uint64_t)MIN(limit, UINT32_MAX) >> 32);
}

// The samples come from the first matrix or image. The sums are exact whatever they suggest.
static ShortRuns sample_runs(const GemmJob *job) {
  enum { FEWEST_SAMPLES = 16, PRODUCTS_PER_SAMPLE = 1 << 15 };
  const ConvGeometry *window = job->a.window;
  int64_t lines = window ? window->image_size[0] : job->rows,
          width = window ? window->image_size[1] - window->span + 1 : 1;
  int64_t length = job->a.k_size;
  if (!job->tasks || lines < 1 || width < 1 || length < 1) return (ShortRuns){0};
  double products = (double)job->rows * (double)job->columns * (double)job->b.k_size;
  RunSamples samples = {.count = (int)MIN(MAX(products / PRODUCTS_PER_SAMPLE, FEWEST_SAMPLES), MOST_SAMPLES),
                        .words = (int)MIN(length, job->run->simd->lanes),
                        // No run may span two taps.
                        .longest = (int)MIN(length < job->b.k_size ? length & -length : length, BLOCK_K),
                        .rows = (int)MIN(job->rows, MIN(job->block_rows, BLOCK_ROWS)),
                        .columns = (int)MIN(job->columns, job->block_columns)};
  const LooseFloat *first = rows_at(job, (int64_t[MAX_AXES]){0}).data;
  uint32_t state = 0;
  for (int i = 0; i < samples.count; i++) {
    int64_t at = random_below(&state, lines) * (window ? window->pixel_stride[0] : job->a.stride);
    if (window) at += random_below(&state, width) * window->pixel_stride[1];
    samples.at[i] = first + at + random_below(&state, length - samples.words + 1);
  }
  return job->run->simd->choose_runs(&samples);
}

static ConvGeometry window_of(const CpuRun *run, const Step *step) {
  const Image *image = &step->gemm.image;
  const ConvAxis *y = &image->axes[CONV_Y], *x = &image->axes[CONV_X];
  return (ConvGeometry){.image_size = {run_size(run, y->size), run_size(run, x->size)},
                        .output_size = {run_size(run, y->outputs), run_size(run, x->outputs)},
                        .image_stride = in_words(run, step, image->batch_stride),
                        .pixel_stride = {in_words(run, step, y->pitch), in_words(run, step, x->pitch)},
                        .size = {y->taps, x->taps},
                        .stride = {y->stride, x->stride},
                        .dilation = {y->dilation, x->dilation},
                        .pad = {y->pad, x->pad},
                        .span = 1};
}

// With few channels or few pixels at the border, a row of the window or a part of it makes a better tap than each of
// its pixels.
static void widen_taps(ConvGeometry *window, GemmA *a) {
  if (window->dilation[1] != 1 || window->pixel_stride[1] != a->k_size || a->k_size > BLOCK_K / 2 ||
      (a->k_size >= FEW_CHANNELS && window->output_size[1] < LONG_LINE * window->size[1]))
    return;
  int span = (int)MIN(window->size[1], BLOCK_K / a->k_size);
  while (window->size[1] % span) span--;
  window->span = window->dilation[1] = span;
  window->size[1] /= span;
  a->k_size *= span;
}

static void locate_quantized(GemmB *columns, const CpuRun *run, const Matrix *b) {
  const Quantization *quant = &b->quant;
  columns->takes_bytes = quant->takes_bytes;
  columns->blocks = quant->block_count;
  columns->quant = (QuantPanel){(const void *)run->buffers[b->buffer->id],
                                (const void *)run->buffers[quant->scales->id],
                                quant->zero_points ? (const void *)run->buffers[quant->zero_points->id] : NULL,
                                (float)quant->zero_point,
                                quant->bits,
                                quant->block_size,
                                quant->format};
}

static bool may_take_winograd(const Step *step) {
  return step->kind == STEP_CONV && step->gemm.b.panel && gemm_types(step) == GEMM_F32;
}

static void run_gemm(const CpuKernel *kernel, const CpuRun *run) {
  const Step *step = kernel->step;
  const TileProgram *program = kernel->body;
  GemmJob job = {.kernel = kernel, .run = run, .is_depthwise = program->tiling.x_axis < program->tiling.y_axis};
  int64_t batch = 1, k_size = in_words(run, step, step->gemm.k);
  for (int axis = 0; axis < step->body.axis_count; axis++) {
    job.extents[axis] = run_size(run, step->body.axes[axis].extent);
    if (axis != program->tiling.x_axis && axis != program->tiling.y_axis) batch *= job.extents[axis];
  }
  job.rows = job.extents[program->tiling.y_axis];
  job.columns = job.extents[program->tiling.x_axis];
  const Matrix *b = &step->gemm.b;
  job.b = (GemmB){NULL, run_size(run, b->row_stride), in_words(run, step, b->column_stride), k_size, .panel = b->panel};
  if (gemm_types(step) == GEMM_F32 && dtype_is_half(b->buffer->type)) job.b.half = b->buffer->type;
  if (b->quant.bits) locate_quantized(&job.b, run, b);
  if (step->kind == STEP_CONV) {
    job.window = window_of(run, step);
    job.a = (GemmA){.k_size = in_words(run, step, step->gemm.image.channels), .window = &job.window};
    job.pixels[0] = run_size(run, step->gemm.image.batch);
    memcpy(job.pixels + 1, job.window.output_size, sizeof job.window.output_size);
    if (may_take_winograd(step) && winograd_pays(run->simd, &job.a, job.pixels[0], job.columns)) {
      choose_boxes(&job, batch);
      pool_run(run->pool, job.tasks, run_box, &job);
      return;
    }
    if (step->gemm.image.groups == 1) widen_taps(&job.window, &job.a);
  } else {
    job.a = (GemmA){.stride = in_words(run, step, step->gemm.a.row_stride), .k_size = k_size};
  }
  choose_blocks(&job, batch);
  if (gemm_types(step) == GEMM_U8_I8 && run->simd->choose_runs && !job.is_depthwise) job.runs = sample_runs(&job);
  pool_run(run->pool, job.tasks, run_block, &job);
}

CpuKernel cpu_compile_gemm(const Plan *plan, const Simd *simd, const Step *step) {
  Arena *arena = plan->arena;
  CHECK(step->gemm.b.panel == 0 || step->gemm.b.panel == simd->panel);
  const Body *body = &step->body;
  bool is_depthwise = suits_depthwise(step);
  int last = body->axis_count - 1;
  Tiling tiling = {.x_axis = is_depthwise ? 0 : last, .y_axis = last - 1};
  const Epilogue *epilogue = epilogue_analyze(arena, body, &tiling);
  const TileProgram *program = tile_program_compile(arena, simd, body, tiling, false, NULL);
  static const char *const TAGS[] = {"", "_int8", "_bf16", "_f16", "_f64"};
  const char *types = step->gemm.b.quant.takes_bytes && simd->multiply_nibbles ? "_int4" : TAGS[gemm_types(step)];
  const char *kind = is_depthwise ? "depthwise" : step->kind == STEP_CONV ? "conv" : "matmul";
  CpuKernel kernel = {.step = step,
                      .name = arena_printf(arena, "%s%s_%s", kind, types, simd->name),
                      .body = program,
                      .epilogue = epilogue,
                      .run = run_gemm,
                      .scratch_bytes = sizeof(GemmScratch) + evaluator_scratch_bytes(program)};
  if (may_take_winograd(step)) kernel.scratch_bytes += sizeof(WinogradScratch);
  return kernel;
}
