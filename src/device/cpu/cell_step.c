// Fused recurrent cells on the CPU. A chain is one direction of a block of the batch, and no chain needs another. A
// task takes a chain through all time steps, unless the cell is large and the chains few: then threads share out each
// step.
//
// The state needs no memory of its own. A step reads the hidden state that the last one left in the result, and an
// LSTM's cell state is updated where its final value belongs.
#include <string.h>

#include "device/cpu/run.h"
#include "graph/cell.h"

// The rows of a chain are the same for any number of threads, and so is the order of every sum.
enum { CHAIN_ROWS = QUANTIZED_CELL_BATCH, TASK_FMAS = 1 << 17 };

typedef struct CellJob {
  const CpuRun *run;
  CellRule rule;
  const LooseFloat *inputs[CELL_LENGTHS];
  const char *lengths; // or NULL
  LooseFloat *result;
  int64_t steps, batch, directions, size, groups;
  int64_t parts;           // into which the groups of a chain's step are divided
  int64_t first_step, end; // that the tasks take
} CellJob;

static int64_t length_of(const CellJob *job, int64_t entry) {
  int64_t length = job->lengths ? scalar_load(DT_I32, job->lengths, entry).integer : job->steps;
  return MIN(MAX(length, 0), job->steps);
}

// Of an entry's state, in the result or among the initial states.
static int64_t state_offset(const CellJob *job, int64_t time, int64_t entry, int64_t direction) {
  return ((time * job->batch + entry) * job->directions + direction) * job->size;
}

// The hidden state after the step at `time`, or the initial one if the entry has no such step.
static const LooseFloat *hidden_after(const CellJob *job, int64_t time, int64_t entry, int64_t direction) {
  if (time < 0 || time >= length_of(job, entry))
    return job->inputs[CELL_INITIAL] + state_offset(job, 0, entry, direction);
  return job->result + state_offset(job, time, entry, direction);
}

// Leaves the products of the rounded state with one group of a quantised cell's weights in `args`.
static void multiply_bytes(const Simd *simd, const CellArgs *args, const LooseFloat *const *rows, int64_t group) {
  int width = cell_gate_count(CELL_LSTM) * simd->lanes, words = (int)ceil_div(args->size, 4);
  for (int first = 0; first < width; first += simd->panel)
    (simd->multiply_bytes_by_rows ? simd->multiply_bytes_by_rows : simd->multiply[GEMM_U8_I8])(
        &(MicrokernelArgs){.a = rows,
                           .b = args->weights + group * words * width + first,
                           .c = args->products + first,
                           .b_stride = width,
                           .c_stride = width,
                           .rows = args->row_count,
                           .columns = simd->panel,
                           .taps = 1,
                           .k_size = words});
}

static void run_chain(void *context, int64_t task, int worker) {
  const CellJob *job = context;
  const Simd *simd = job->run->simd;
  int64_t part = task % job->parts, chain = task / job->parts, direction = chain % job->directions;
  int64_t first_entry = chain / job->directions * CHAIN_ROWS, gates = cell_gate_count(job->rule.kind);
  int64_t first_group = job->groups * part / job->parts, end_group = job->groups * (part + 1) / job->parts;
  bool is_reversed = cell_is_reversed(job->rule, (int)direction);
  int passes = job->rule.kind == CELL_GRU_RESET_FIRST ? 2 : 1, extras = cell_extra_count(job->rule);
  CellRow rows[CHAIN_ROWS];
  int64_t depth = job->rule.is_quantized ? ceil_div(job->size, 4) : job->size, pitch = round_up(job->size, 16);
  float products[CHAIN_ROWS * WIDEST_PANEL];
  uint8_t *bytes = (uint8_t *)run_scratch(job->run, worker);
  const LooseFloat *rounded[CHAIN_ROWS];
  for (int row = 0; row < CHAIN_ROWS; row++) rounded[row] = (const LooseFloat *)(bytes + row * pitch);
  CellArgs args = {.rule = job->rule,
                   .size = (ptrdiff_t)job->size,
                   .weights = job->inputs[CELL_WEIGHTS] + direction * job->groups * depth * gates * simd->lanes,
                   .extras = extras ? job->inputs[CELL_EXTRAS] + direction * extras * job->size : NULL,
                   .rows = rows,
                   .products = products};
  for (int64_t step = job->first_step; step < job->end; step++) {
    int64_t time = is_reversed ? job->steps - 1 - step : step;
    args.row_count = 0;
    for (int64_t entry = first_entry; entry < MIN(first_entry + CHAIN_ROWS, job->batch); entry++) {
      int64_t offset = state_offset(job, time, entry, direction);
      LooseFloat *memory = job->rule.kind == CELL_LSTM
                               ? job->result + state_offset(job, job->steps + 1, entry, direction)
                           : passes > 1 ? (LooseFloat *)run_scratch(job->run, worker) + args.row_count * job->size
                                        : NULL;
      if (time < length_of(job, entry))
        rows[args.row_count++] =
            (CellRow){job->inputs[CELL_GATES] + offset * gates,
                      hidden_after(job, time + (is_reversed ? 1 : -1), entry, direction), job->result + offset, memory};
      else if (!part)
        memset(job->result + offset, 0, (size_t)job->size * sizeof(float));
    }
    if (!args.row_count) continue;
    if (job->rule.is_quantized) simd->round_cell_state(&args, bytes, (ptrdiff_t)pitch);
    // Every other step walks the weights backwards, and so starts with those that the cache still holds.
    for (int pass = 0; pass < passes; pass++) {
      args.is_second_pass = pass;
      for (int64_t i = first_group; i < end_group; i++) {
        int64_t group = step % 2 ? end_group - 1 - (i - first_group) : i;
        if (job->rule.is_quantized) multiply_bytes(simd, &args, rounded, group);
        simd->cell_step(&args, group);
      }
    }
  }
}

static void run_cell(const CpuKernel *kernel, const CpuRun *run) {
  const Step *step = kernel->step;
  Buffer *const *inputs = step->cell.inputs;
  CellJob job = {.run = run,
                 .rule = step->cell.rule,
                 .lengths = inputs[CELL_LENGTHS] ? run->buffers[inputs[CELL_LENGTHS]->id] : NULL,
                 .result = (LooseFloat *)run->buffers[step->cell.result->id],
                 .steps = run_size(run, step->cell.steps),
                 .batch = run_size(run, step->cell.batch),
                 .directions = step->cell.directions,
                 .size = step->cell.size,
                 .groups = ceil_div(step->cell.size, run->simd->lanes)};
  for (int i = 0; i < CELL_LENGTHS; i++)
    job.inputs[i] = inputs[i] ? (const LooseFloat *)run->buffers[inputs[i]->id] : NULL;
  int64_t plane = state_offset(&job, 1, 0, 0), chains = job.directions * ceil_div(job.batch, CHAIN_ROWS);
  if (job.rule.kind == CELL_LSTM)
    memcpy(job.result + (job.steps + 1) * plane, job.inputs[CELL_INITIAL] + plane, (size_t)plane * sizeof(float));
  int64_t fmas = MIN(job.batch, CHAIN_ROWS) * cell_gate_count(job.rule.kind) * job.size * job.size;
  if (job.rule.is_quantized) fmas /= 4;
  job.parts = MAX(MIN(MIN(pool_thread_count(run->pool) / chains, fmas / TASK_FMAS), job.groups), 1);
  if (job.rule.kind == CELL_GRU_RESET_FIRST) job.parts = 1;
  for (; job.first_step < job.steps; job.first_step = job.end) {
    job.end = job.parts > 1 ? job.first_step + 1 : job.steps;
    pool_run(run->pool, chains * job.parts, run_chain, &job);
  }
  for (int64_t entry = 0; entry < job.batch; entry++) {
    for (int direction = 0; direction < job.directions; direction++) {
      int64_t last = cell_is_reversed(job.rule, direction) ? 0 : length_of(&job, entry) - 1;
      memcpy(job.result + state_offset(&job, job.steps, entry, direction), hidden_after(&job, last, entry, direction),
             (size_t)job.size * sizeof(float));
    }
  }
}

CpuKernel cpu_compile_cell(const Step *step) {
  size_t scratch_bytes = (size_t)round_up(step->cell.size, 16) * CHAIN_ROWS * sizeof(float);
  return (CpuKernel){.step = step, .name = "recurrent", .run = run_cell, .scratch_bytes = scratch_bytes};
}
