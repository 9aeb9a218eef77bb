// Scan and sort steps on the CPU, with the rows divided among threads. A scan is serial along its
// axis, and takes the lines beside it as vectors. A sort is a bottom-up merge
// sort, and a partial one sorts only the candidates that beat the last of the best so far.
#include <string.h>

#include "device/cpu/access.h"

typedef struct RowwiseJob {
  const Step *step;
  const CpuRun *run;
  int64_t rows, length, count, rows_per_task;
  int64_t lines, parts; // of a scan: the lines of a row are cut into parts, each of which counts as a row
} RowwiseJob;

enum { LINES_AT_ONCE = 4096, FEW_LINES = 8 };

// The terms of some lines in the order in which they are combined, and where each total goes.
typedef struct ScanLines {
  const char *source;
  char *result;
  ptrdiff_t step; // in bytes of the result, as is the pitch
  int64_t length;
  int count;
  int64_t rows; // each has `count` lines side by side
  ptrdiff_t pitch;
} ScanLines;

ALWAYS_INLINE void sum_line(const char *source, char *result, ScanLines lines, DType type, size_t size) {
  double real = -0.0;
  uint64_t whole = 0;
  for (ptrdiff_t at = 0; lines.length > 0; lines.length--, at += lines.step) {
    Scalar term = {0};
    memcpy(&term, source + at, size);
    whole += (uint64_t)term.integer;
    real += type == DT_F32 ? *(const LooseFloat *)(source + at) : term.real;
    if (type == DT_F32)
      *(LooseFloat *)(result + at) = (float)real;
    else
      memcpy(result + at, type == DT_F64 ? (void *)&real : (void *)&whole, size);
  }
}

// For any operation, and for a source that is stored in another float type than the result.
static void scan_line(const ScanLines *lines, ptrdiff_t first, MapOp op, DType from, DType to) {
  DType wide = dtype_is_float(from) ? DT_F64 : from;
  Scalar total = {0};
  ptrdiff_t step = lines->step / dtype_size(to);
  for (int64_t i = 0, at = first / dtype_size(to); i < lines->length; i++, at += step) {
    Scalar next = scalar_load(from, lines->source + at * dtype_size(from), 0);
    total = i ? map_op_apply(op, wide, wide, (Scalar[]){total, next}) : next;
    scalar_store(to, lines->result + at * dtype_size(to), 0, total);
  }
}

static void scan_each_line(ScanLines lines, MapOp op, DType from, DType type) {
  ptrdiff_t size = dtype_size(type);
  for (int64_t row = 0; row < lines.rows; row++) {
    for (ptrdiff_t at = row * lines.pitch, end = at + lines.count * size; at < end; at += size) {
      if (op != MAP_ADD || size < 4 || from != type)
        scan_line(&lines, at, op, from, type);
      else if (type == DT_F32)
        sum_line(lines.source + at, lines.result + at, lines, DT_F32, 4);
      else if (type == DT_F64)
        sum_line(lines.source + at, lines.result + at, lines, DT_F64, 8);
      else if (size == 4)
        sum_line(lines.source + at, lines.result + at, lines, DT_I32, 4);
      else
        sum_line(lines.source + at, lines.result + at, lines, DT_I64, 8);
    }
  }
}

// Sums of float32 are carried in float64, as those of a single line are.
static void scan_side_by_side(const Simd *simd, ScanLines lines, ptrdiff_t first, MapOp op, DType type, double *sums) {
  Operation operation = operation_choose(simd, op, type, type);
  bool is_carried = type == DT_F32 && op == MAP_ADD && lines.length > 2;
  ptrdiff_t bytes = (ptrdiff_t)lines.count * dtype_size(type);
  for (int i = 0; is_carried && i < lines.count; i++) sums[i] = -0.0;
  for (int64_t i = 0; i < lines.length; i++) {
    const char *terms = lines.source + first + i * lines.step;
    char *totals = lines.result + first + i * lines.step;
    // The processor does not foresee a walk backwards through short rows.
    for (ptrdiff_t at = 0; lines.step < 0 && first + lines.pitch < lines.rows * lines.pitch && at < bytes; at += 64) {
      __builtin_prefetch(terms + lines.pitch + at);
      __builtin_prefetch(totals + lines.pitch + at);
    }
    if (is_carried)
      simd->carry(sums, (LooseFloat *)totals, (const LooseFloat *)terms, lines.count);
    else if (!i)
      memcpy(totals, terms, (size_t)bytes);
    else
      operation_apply(&operation, &(CpuTile){totals, 0, 1, lines.count},
                      (TileOperand[]){{totals - lines.step, 0, true}, {terms, 0, true}});
  }
}

// Several rows at once have only one part each.
static void scan_rows(const RowwiseJob *job, int64_t part, int64_t rows, double *sums) {
  const Buffer *source = job->step->rowwise.source, *result = job->step->rowwise.result;
  ScanRule rule = job->step->rowwise.scan;
  ptrdiff_t size = dtype_size(result->type), step = (ptrdiff_t)job->lines * size, pitch = (ptrdiff_t)job->length * step;
  int64_t line = part % job->parts * LINES_AT_ONCE;
  int64_t first = part / job->parts * pitch + (rule.is_reversed ? pitch - step : 0) + line * size;
  ScanLines lines = {job->run->buffers[source->id] + first / size * dtype_size(source->type),
                     job->run->buffers[result->id] + first,
                     rule.is_reversed ? -step : step,
                     job->length,
                     (int)MIN(LINES_AT_ONCE, job->lines - line),
                     rows,
                     pitch};
  if (rule.is_exclusive) {
    uint64_t identity;
    scalar_store(result->type, &identity, 0, map_op_identity(rule.op, result->type));
    TileAccess starts = {job->run->simd, lines.result, result->type,
                         &(Index){.column_stride = 1, .row_stride = pitch / size}, .extent = {(int)rows, lines.count}};
    access_store(&starts, (TileOperand){.data = (const char *)&identity});
    if (!--lines.length) return;
    lines.result += lines.step;
  }
  if (lines.count < FEW_LINES || size < 4 || source->type != result->type) {
    scan_each_line(lines, rule.op, source->type, result->type);
    return;
  }
  for (int64_t row = 0; row < rows; row++)
    scan_side_by_side(job->run->simd, lines, row * pitch, rule.op, result->type, sums);
}

typedef struct Entry {
  uint64_t key;
  int64_t position;
} Entry;

_Static_assert(2 * sizeof(Entry) <= SCRATCH_ITEM_BYTES, "a sort keeps two entries for each element");

// Only the rarer types take a call for each element.
ALWAYS_INLINE uint64_t key_at(DType type, const char *source, int64_t i) {
  Scalar value;
  if (type == DT_F32) return scalar_order_key(DT_F32, (Scalar){.real = ((const LooseFloat *)source)[i]});
  if (type == DT_I32) return scalar_order_key(DT_I32, (Scalar){.integer = ((const LooseWord *)source)[i]});
  if (type != DT_I64 && type != DT_F64) return scalar_order_key(type, scalar_load(type, source, i));
  memcpy(&value, source + i * 8, 8);
  return type == DT_I64 ? scalar_order_key(DT_I64, value) : scalar_order_key(DT_F64, value);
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

enum { SPARE_CANDIDATES = 8 };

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
  int64_t capacity = MIN(job->length, 2 * job->count + SPARE_CANDIDATES), held = 0, size = dtype_size(type);
  uint64_t reversal = descending ? UINT64_MAX : 0;
  Entry *spare = entries + capacity, last = {.position = -1};
  for (int64_t i = 0; i < job->length; i++) {
    if (last.position >= 0 && job->run->simd->search[type])
      i = job->run->simd->search[type](source, i, job->length, source + last.position * size, descending);
    if (i == job->length) break;
    uint64_t key = key_at(type, source, i) ^ reversal;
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
  if (job->count > FEW_RESULTS) sort_entries(&entries, &spare, held);
  for (int64_t i = 0; i < job->count; i++) memcpy(result + i * 8, &entries[i].position, 8);
}

static char *row_of(const RowwiseJob *job, const Buffer *buffer, int64_t length, int64_t row) {
  return job->run->buffers[buffer->id] + row * length * dtype_size(buffer->type);
}

static void run_rows(void *context, int64_t task, int worker) {
  const RowwiseJob *job = context;
  int64_t first = task * job->rows_per_task, count = MIN(job->rows - first, job->rows_per_task);
  if (job->step->kind == STEP_SCAN) {
    scan_rows(job, first, count, run_scratch(job->run, worker));
    return;
  }
  for (int64_t row = first; row < first + count; row++)
    sort_row(job, row_of(job, job->step->rowwise.source, job->length, row),
             row_of(job, job->step->rowwise.result, job->count, row), run_scratch(job->run, worker));
}

static void run_rowwise(const CpuKernel *kernel, const CpuRun *run) {
  RowwiseJob job = {kernel->step,
                    run,
                    run_size(run, kernel->step->rowwise.rows),
                    run_size(run, kernel->step->rowwise.length),
                    run_size(run, kernel->step->rowwise.count),
                    .lines = run_size(run, kernel->step->rowwise.lines)};
  job.parts = ceil_div(job.lines, LINES_AT_ONCE);
  job.rows *= job.parts;
  if (!job.rows) return;
  job.rows_per_task = job.parts > 1 ? 1 : ceil_div(TASK_ELEMENTS / 4, job.length * job.lines);
  pool_run(run->pool, ceil_div(job.rows, job.rows_per_task), run_rows, &job);
}

CpuKernel cpu_compile_rowwise(const Step *step) {
  bool sorts = step->kind == STEP_SORT;
  return (CpuKernel){.step = step,
                     .name = sorts ? "sort" : "scan",
                     .run = run_rowwise,
                     .scratch_bytes = sorts ? 0 : LINES_AT_ONCE * sizeof(double),
                     .scratch_items = sorts ? candidate_capacity(step) : dim_const(0)};
}
