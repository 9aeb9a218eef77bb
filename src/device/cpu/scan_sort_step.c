// Scan and sort steps on the CPU, with the rows divided among threads. A scan is serial. A sort is a bottom-up merge
// sort, and a partial one sorts only the candidates that beat the last of the best so far.
#include <math.h>
#include <string.h>

#include "device/cpu/run.h"

typedef struct RowwiseJob {
  const Step *step;
  const CpuRun *run;
  int64_t rows, length, count, rows_per_task;
} RowwiseJob;

ALWAYS_INLINE void sum_integers(char *result, const char *source, int64_t length, size_t size) {
  uint64_t sum = 0;
  for (; length > 0; length--, source += size, result += size) {
    uint64_t term = 0;
    memcpy(&term, source, size);
    sum += term;
    memcpy(result, &sum, size);
  }
}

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
  if (from == to && op == MAP_ADD && !dtype_is_float(from) && dtype_size(from) >= 4) {
    if (dtype_size(from) == 4)
      sum_integers(result, source, job->length, 4);
    else
      sum_integers(result, source, job->length, 8);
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

enum { SPARE_CANDIDATES = 8, SKIPPED_AT_ONCE = 64 };

// The sorted entries end up in `*entries`, which may have changed places with `*spare`.
static void sort_entries(Entry **entries, Entry **spare, int64_t count) {
  for (int64_t width = 1; width < count; width *= 2) {
    Entry *from = *entries;
    for (int64_t at = 0; at < count; at += 2 * width)
      merge(*spare + at, from + at, from + MIN(at + width, count), from + MIN(at + 2 * width, count));
    *entries = *spare;
    *spare = from;
  }
}

// Whether one of these float32 elements may come before `last`. Only NaN makes it say so in vain.
static bool may_beat(const LooseFloat *elements, float last, bool descending) {
  int are_behind = 1;
  if (descending)
    for (int i = 0; i < SKIPPED_AT_ONCE; i++) are_behind &= elements[i] <= last;
  else
    for (int i = 0; i < SKIPPED_AT_ONCE; i++) are_behind &= elements[i] >= last;
  return !are_behind;
}

static Dim candidate_capacity(const Step *step) {
  return dim_min(step->rowwise.length, dim_plus(dim_times(step->rowwise.count, 2), SPARE_CANDIDATES));
}

enum { FEW_RESULTS = 16 };

// A few results stay in order all along, so that the one to beat is always known.
static void insert_entry(Entry *entries, int64_t held, Entry entry) {
  for (; held > 0 && entry.key < entries[held - 1].key; held--) entries[held] = entries[held - 1];
  entries[held] = entry;
}

static void sort_row(const RowwiseJob *job, const char *source, char *result, Entry *entries) {
  DType type = job->step->rowwise.source->type;
  bool descending = job->step->rowwise.sort.descending;
  const LooseFloat *floats = type == DT_F32 ? (const LooseFloat *)source : NULL;
  int64_t capacity = MIN(job->length, 2 * job->count + SPARE_CANDIDATES), held = 0;
  uint64_t reversal = descending ? UINT64_MAX : 0;
  Entry *spare = entries + capacity, last = {.position = -1};
  for (int64_t first = 0; first < job->length; first += SKIPPED_AT_ONCE) {
    int64_t end = MIN(first + SKIPPED_AT_ONCE, job->length);
    if (floats && last.position >= 0 && end - first == SKIPPED_AT_ONCE &&
        !may_beat(floats + first, floats[last.position], descending))
      continue;
    for (int64_t i = first; i < end; i++) {
      if (floats && last.position >= 0 &&
          (descending ? floats[i] <= floats[last.position] : floats[i] >= floats[last.position]))
        continue;
      uint64_t key = sort_key(type, floats ? (Scalar){.real = floats[i]} : scalar_load(type, source, i)) ^ reversal;
      if (last.position >= 0 && key >= last.key) continue;
      if (job->count <= FEW_RESULTS) {
        insert_entry(entries, MIN(held, job->count - 1), (Entry){key, i});
        held = MIN(held + 1, job->count);
        if (held == job->count) last = entries[held - 1];
        continue;
      }
      if (held == capacity) {
        sort_entries(&entries, &spare, held);
        held = job->count;
        last = entries[held - 1];
      }
      entries[held++] = (Entry){key, i};
    }
  }
  if (job->count > FEW_RESULTS) sort_entries(&entries, &spare, held);
  for (int64_t i = 0; i < job->count; i++) memcpy(result + i * 8, &entries[i].position, 8);
}

static char *row_of(const RowwiseJob *job, const Buffer *buffer, int64_t length, int64_t row) {
  return job->run->buffers[buffer->id] + row * length * dtype_size(buffer->type);
}

static void run_rows(void *context, int64_t task, int worker) {
  const RowwiseJob *job = context;
  for (int64_t row = task * job->rows_per_task; row < MIN(job->rows, (task + 1) * job->rows_per_task); row++) {
    char *source = row_of(job, job->step->rowwise.source, job->length, row);
    char *result = row_of(job, job->step->rowwise.result, job->count, row);
    if (job->step->kind == STEP_SORT)
      sort_row(job, source, result, run_scratch(job->run, worker));
    else
      scan_row(job, source, result);
  }
}

static void run_rowwise(const CpuKernel *kernel, const CpuRun *run) {
  RowwiseJob job = {kernel->step,
                    run,
                    run_size(run, kernel->step->rowwise.rows),
                    run_size(run, kernel->step->rowwise.length),
                    run_size(run, kernel->step->rowwise.count),
                    0};
  job.rows_per_task = ceil_div(TASK_ELEMENTS / 4, job.length);
  pool_run(run->pool, ceil_div(job.rows, job.rows_per_task), run_rows, &job);
}

CpuKernel cpu_compile_rowwise(const Step *step) {
  bool sorts = step->kind == STEP_SORT;
  return (CpuKernel){.step = step,
                     .name = sorts ? "sort" : "scan",
                     .run = run_rowwise,
                     .scratch_items = sorts ? candidate_capacity(step) : dim_const(0)};
}
