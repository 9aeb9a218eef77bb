// Scan and sort steps on the CPU: a serial scan or a bottom-up merge sort of each row, with the rows divided among
// threads.
#include <math.h>
#include <string.h>

#include "device/cpu/run.h"

typedef struct RowwiseJob {
  const Step *step;
  const CpuRun *run;
  int64_t rows, length, rows_per_task;
} RowwiseJob;

static void scan_row(const RowwiseJob *job, const char *source, char *result) {
  DType from = job->step->rowwise.source->type, to = job->step->rowwise.result->type;
  MapOp op = job->step->rowwise.op;
  if (from == DT_F32 && to == DT_F32 && op == MAP_ADD) {
    double sum = 0;
    for (int64_t i = 0; i < job->length; i++) {
      sum += ((const LooseFloat *)source)[i];
      ((LooseFloat *)result)[i] = (float)sum;
    }
    return;
  }
  DType type = dtype_is_float(from) ? DT_F64 : from;
  Scalar total = {0};
  for (int64_t i = 0; i < job->length; i++) {
    Scalar next = scalar_load(from, source, i);
    total = i ? map_op_apply(op, type, type, (Scalar[]){total, next}) : next;
    scalar_store(to, result, i, total);
  }
}

typedef struct Entry {
  uint64_t key;
  int64_t position;
} Entry;

_Static_assert(2 * sizeof(Entry) <= SCRATCH_ITEM_BYTES, "a sort keeps two entries for each element");

// An unsigned integer that orders as the value does.
static uint64_t sort_key(DType type, Scalar value) {
  uint64_t sign = UINT64_C(1) << 63, bits = (uint64_t)value.integer;
  if (!dtype_is_float(type)) return dtype_is_signed(type) ? bits ^ sign : bits;
  if (isnan(value.real)) return UINT64_MAX;
  return value.real < 0 ? ~bits : bits | sign;
}

static void merge(Entry *to, const Entry *left, const Entry *middle, const Entry *end) {
  const Entry *right = middle;
  while (left < middle && right < end) {
    bool from_right = right->key < left->key;
    *to++ = *(from_right ? right : left);
    right += from_right;
    left += !from_right;
  }
  while (left < middle) *to++ = *left++;
  while (right < end) *to++ = *right++;
}

static void sort_row(const RowwiseJob *job, const char *source, char *result, Entry *entries) {
  DType type = job->step->rowwise.source->type;
  int64_t length = job->length;
  uint64_t reversal = job->step->rowwise.sort.descending ? UINT64_MAX : 0;
  for (int64_t i = 0; i < length; i++) entries[i] = (Entry){sort_key(type, scalar_load(type, source, i)) ^ reversal, i};
  Entry *merged = entries + length;
  for (int64_t width = 1; width < length; width *= 2) {
    for (int64_t at = 0; at < length; at += 2 * width)
      merge(merged + at, entries + at, entries + MIN(at + width, length), entries + MIN(at + 2 * width, length));
    Entry *vacated = entries;
    entries = merged;
    merged = vacated;
  }
  for (int64_t i = 0; i < length; i++) memcpy(result + i * 8, &entries[i].position, 8);
}

static char *row_of(const RowwiseJob *job, const Buffer *buffer, int64_t row) {
  return job->run->buffers[buffer->id] + row * job->length * dtype_size(buffer->type);
}

static void run_rows(void *context, int64_t task, int worker) {
  const RowwiseJob *job = context;
  for (int64_t row = task * job->rows_per_task; row < MIN(job->rows, (task + 1) * job->rows_per_task); row++) {
    char *source = row_of(job, job->step->rowwise.source, row), *result = row_of(job, job->step->rowwise.result, row);
    if (job->step->kind == STEP_SORT)
      sort_row(job, source, result, run_scratch(job->run, worker));
    else
      scan_row(job, source, result);
  }
}

static void run_rowwise(const CpuKernel *kernel, const CpuRun *run) {
  RowwiseJob job = {kernel->step, run, run_size(run, kernel->step->rowwise.rows),
                    run_size(run, kernel->step->rowwise.length), 0};
  job.rows_per_task = ceil_div(TASK_ELEMENTS / 4, job.length);
  pool_run(run->pool, ceil_div(job.rows, job.rows_per_task), run_rows, &job);
}

CpuKernel cpu_compile_rowwise(const Step *step) {
  bool sorts = step->kind == STEP_SORT;
  return (CpuKernel){.step = step,
                     .name = sorts ? "sort" : "scan",
                     .run = run_rowwise,
                     .scratch_items = sorts ? step->rowwise.length : dim_const(0)};
}
