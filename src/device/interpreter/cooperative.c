// Cooperative matrices. Their layout is hidden, so the first of the warps that share one does all of its work.
#include <math.h>
#include <string.h>

#include "device/interpreter/machine.h"

enum { LONGEST_LINE_BYTES = 1024 };

typedef struct HeldMatrix {
  KirCoopmat form;
  float *at; // NULL in the other warps; int32 accumulators keep their bits there
  int count;
} HeldMatrix;

void coopmat_create(Warp *warp) {
  const KirKernel *kernel = warp->routine->kernel;
  warp->matrices = NEW(warp->machine->arena, float *, kernel->matrices.count);
  for (int i = 0; i < kernel->matrices.count; i++) {
    KirCoopmat form = kernel->matrices.items[i];
    if (thread_of(warp, warp->index, 0) % (form.spans_group ? kernel->threads : warp->routine->target->subgroup_size))
      continue;
    size_t count = (size_t)form.rows * (size_t)form.columns;
    warp->matrices[i] = memset(NEW(warp->machine->arena, float, count), POISON_BYTE, count * sizeof(float));
  }
}

static HeldMatrix matrix_at(const Warp *warp, int place) {
  KirCoopmat form = warp->routine->kernel->matrices.items[place];
  return (HeldMatrix){form, warp->matrices[place], form.rows * form.columns};
}

static HeldMatrix subject_of(const Warp *warp, const KirInstruction *in) { return matrix_at(warp, kir_coopmat_of(in)); }

static HeldMatrix source_of(const Warp *warp, const KirInstruction *in, int i) {
  return matrix_at(warp, in->attributes.coopmat.sources[i]);
}

static void set_element(HeldMatrix matrix, int place, float value) {
  CHECK(matrix.form.type == DT_F16 || matrix.form.type == DT_F32 || value == 0);
  matrix.at[place] = matrix.form.type == DT_F16 ? f16_to_float(f16_from_float(value)) : value;
}

static float from_bytes(DType type, const uint8_t *bytes) {
  uint16_t half;
  float single;
  if (type == DT_I8) return (int8_t)*bytes;
  if (dtype_is_float8(type)) return code_to_float(type, *bytes);
  memcpy(dtype_is_half(type) ? (void *)&half : &single, bytes, (size_t)dtype_size(type));
  return type == DT_F16 ? f16_to_float(half) : type == DT_BF16 ? bf16_to_float(half) : single;
}

static void to_bytes(DType type, float single, uint8_t *bytes) {
  uint16_t half = f16_from_float(single);
  memcpy(bytes, type == DT_F16 ? (void *)&half : &single, (size_t)dtype_size(type));
}

static void require_uniform_operands(const Warp *warp, const KirInstruction *in) {
  for (int i = 0; i < in->operand_count; i++) {
    EACH_LANE_IN(lane, has_operand(in, i) ? warp->lanes : 0) {
      if (operand(warp, in, i)->u32[lane] != operand(warp, in, i)->u32[0])
        fault(warp, lane, "divergence: the lanes differ in operand %d of a matrix operation", i);
    }
  }
}

static void move_shared(Warp *warp, const KirInstruction *in, HeldMatrix matrix) {
  bool by_columns = in->attributes.coopmat.is_column_major;
  DType type = matrix.form.type;
  int length = by_columns ? matrix.form.rows : matrix.form.columns, size = dtype_size(type);
  int step = by_columns ? matrix.form.columns : 1;
  Stamp stamp = plain_stamp(warp, WHOLE_WARP);
  for (int line = 0; line < matrix.count / length; line++) {
    int64_t byte = (operand(warp, in, 0)->i32[0] + (int64_t)line * in->attributes.coopmat.stride) * 16;
    float *elements = matrix.at + (by_columns ? line : line * length);
    shared_require_range(warp, WHOLE_WARP, byte, length * size, 16);
    if (in->op == KIR_COOPMAT_LOAD) {
      const uint8_t *bytes = shared_read(warp, WHOLE_WARP, (int)byte, length * size, stamp);
      for (ptrdiff_t i = 0; i < length; i++) elements[i * step] = from_bytes(type, bytes + i * size);
    } else {
      uint8_t bytes[LONGEST_LINE_BYTES];
      CHECK(length * size <= LONGEST_LINE_BYTES);
      for (ptrdiff_t i = 0; i < length; i++) to_bytes(type, elements[i * step], bytes + i * size);
      shared_write(warp, WHOLE_WARP, warp->group, (int)byte, bytes, length * size, stamp);
    }
  }
}

VECTORIZED static void multiply(HeldMatrix accumulators, HeldMatrix a, HeldMatrix b) {
  ptrdiff_t columns = accumulators.form.columns, depth = a.form.columns;
  for (ptrdiff_t row = 0; row < accumulators.form.rows; row++)
    for (ptrdiff_t k = 0; k < depth; k++)
      for (ptrdiff_t column = 0; column < columns; column++)
        accumulators.at[row * columns + column] += a.at[row * depth + k] * b.at[k * columns + column];
}

static void multiply_integers(HeldMatrix accumulators, HeldMatrix a, HeldMatrix b) {
  ptrdiff_t columns = accumulators.form.columns, depth = a.form.columns;
  for (ptrdiff_t i = 0; i < accumulators.count; i++) {
    uint32_t sum;
    memcpy(&sum, &accumulators.at[i], sizeof sum);
    for (ptrdiff_t k = 0; k < depth; k++)
      sum += (uint32_t)(int32_t)(a.at[i / columns * depth + k] * b.at[k * columns + i % columns]);
    memcpy(&accumulators.at[i], &sum, sizeof sum);
  }
}

static void reduce(HeldMatrix to, HeldMatrix from, KirOp op) {
  for (int row = 0; row < to.form.rows; row++) {
    const float *line = from.at + (ptrdiff_t)row * from.form.columns;
    float total = line[0];
    for (int i = 1; i < from.form.columns; i++)
      total = op == KIR_ADD ? total + line[i] : op == KIR_MAX ? fmaxf(total, line[i]) : total == line[i] ? total : NAN;
    for (int i = 0; i < to.form.columns; i++) set_element(to, row * to.form.columns + i, total);
  }
}

typedef struct SlicePlace {
  bool is_inside;
  int64_t byte;
  int line, along; // on the first axis and the last
} SlicePlace;

static SlicePlace locate_in_slice(const Warp *warp, const KirInstruction *in, HeldMatrix matrix, int element) {
  int64_t scale = in->attributes.access.scale, flags = in->attributes.access.slice_flags;
  SlicePlace place = {true, operand(warp, in, 0)->i32[0] * scale + in->attributes.access.displacement, 0, 0};
  if (place.byte % 16) fault(warp, WHOLE_WARP, "misaligned: a tensor starts at byte %lld", (long long)place.byte);
  if (flags & KIR_SLICE_TRANSPOSED)
    element = element % matrix.form.columns * matrix.form.rows + element / matrix.form.columns;
  for (int first = in->operand_count - 4; first >= 2; first -= 4) {
    int size = operand(warp, in, first)->i32[0], stride = operand(warp, in, first + 1)->i32[0];
    int length = operand(warp, in, first + 3)->i32[0], at = operand(warp, in, first + 2)->i32[0] + element % length;
    bool is_last = first == in->operand_count - 4;
    element /= length;
    *(is_last ? &place.along : &place.line) = at;
    place.is_inside &= at >= 0 && at < size;
    place.byte += (is_last && in->op == KIR_COOPMAT_DECODE_SLICE ? at / KIR_DECODED_ELEMENTS : at) * scale * stride;
  }
  if (!place.is_inside && !(flags & KIR_SLICE_CLIPPED))
    fault(warp, WHOLE_WARP, "out of range: a slice that is not clipped reaches outside its tensor");
  return place;
}

static Region *region_of(const Warp *warp, const KirInstruction *in) {
  return warp->machine->dispatch->buffers[in->attributes.access.buffer];
}

static void move_slice(Warp *warp, const KirInstruction *in, HeldMatrix matrix) {
  DType type = matrix.form.type;
  for (int element = 0; element < matrix.count; element++) {
    SlicePlace place = locate_in_slice(warp, in, matrix, element);
    uint8_t bytes[4] = {0};
    if (in->op == KIR_COOPMAT_LOAD_SLICE) {
      if (place.is_inside) global_read(warp, 0, region_of(warp, in), place.byte, bytes, dtype_size(type), GLOBAL_PLAIN);
      matrix.at[element] = from_bytes(type, bytes);
    } else if (place.is_inside) {
      to_bytes(type, matrix.at[element], bytes);
      global_write(warp, 0, region_of(warp, in), place.byte, bytes, dtype_size(type), GLOBAL_PLAIN);
    }
  }
}

// Returns whether the block must run for it.
static bool present_coded_element(Warp *warp, const KirInstruction *in, HeldMatrix matrix, int lane) {
  SlicePlace place = locate_in_slice(warp, in, matrix, warp->now.first_element + lane);
  matrix.at[warp->now.first_element + lane] = 0;
  if (!place.is_inside) return false;
  global_read(warp, lane, region_of(warp, in), place.byte, &result(warp, in, 0)->u32[lane], 4, GLOBAL_PLAIN);
  result(warp, in, 1)->i32[lane] = place.line;
  result(warp, in, 2)->i32[lane] = place.along / KIR_DECODED_ELEMENTS;
  result(warp, in, 3)->i32[lane] = place.along % KIR_DECODED_ELEMENTS;
  return true;
}

static bool present_element(Warp *warp, const KirInstruction *in, HeldMatrix matrix, int lane) {
  if (in->op == KIR_COOPMAT_DECODE_SLICE) return present_coded_element(warp, in, matrix, lane);
  int element = warp->now.first_element + lane;
  result(warp, in, 0)->i32[lane] = element / matrix.form.columns;
  result(warp, in, 1)->i32[lane] = element % matrix.form.columns;
  for (int i = 2; i < in->result_count; i++) result(warp, in, i)->f32[lane] = source_of(warp, in, i - 2).at[element];
  return true;
}

// Runs the block that starts at `opening` for the next elements, a lane each, or leaves it after the last.
static void visit_elements(Warp *warp, int opening) {
  const KirInstruction *in = &warp->routine->kernel->code.items[opening];
  HeldMatrix matrix = subject_of(warp, in);
  WarpState *now = &warp->now;
  now->pc = opening;
  for (; matrix.at && now->first_element < matrix.count; now->first_element += LANES) {
    now->active = 0;
    EACH_LANE(lane) now->active |= (LaneMask)present_element(warp, in, matrix, lane) << lane;
    if (now->active) return;
  }
  now->active = warp->lanes;
  now->first_element = 0;
  now->pc = warp->routine->partner[opening];
}

static void yield(Warp *warp, const KirInstruction *in) {
  int opening = warp->routine->partner[warp->now.pc + 1];
  HeldMatrix matrix = subject_of(warp, &warp->routine->kernel->code.items[opening]);
  EACH_LANE_IN(lane, warp->now.active)
  set_element(matrix, warp->now.first_element + lane, operand(warp, in, 0)->f32[lane]);
  warp->now.first_element += LANES;
  visit_elements(warp, opening);
}

static void update(Warp *warp, const KirInstruction *in, HeldMatrix matrix) {
  switch (in->op) {
  case KIR_COOPMAT_LOAD:
  case KIR_COOPMAT_STORE: move_shared(warp, in, matrix); return;
  case KIR_COOPMAT_LOAD_SLICE:
  case KIR_COOPMAT_STORE_SLICE: move_slice(warp, in, matrix); return;
  case KIR_COOPMAT_MULTIPLY:
    (matrix.form.type == DT_I32 ? multiply_integers : multiply)(matrix, source_of(warp, in, 0), source_of(warp, in, 1));
    return;
  case KIR_COOPMAT_REDUCE: reduce(matrix, source_of(warp, in, 0), in->attributes.coopmat.reduction); return;
  default: break;
  }
  for (int i = 0; i < matrix.count; i++) {
    float value = in->op == KIR_COOPMAT_FILL ? operand(warp, in, 0)->f32[0] : source_of(warp, in, 0).at[i];
    if (in->op == KIR_COOPMAT_ADD) value += matrix.at[i];
    set_element(matrix, i, in->op == KIR_COOPMAT_SCALE ? matrix.at[i] * value : value);
  }
}

void execute_coopmat(Warp *warp, const KirInstruction *in) {
  if (in->op == KIR_COOPMAT_YIELD) {
    yield(warp, in);
    return;
  }
  require_all_lanes(warp);
  require_uniform_operands(warp, in);
  HeldMatrix matrix = subject_of(warp, in);
  if (kir_yields_elements(in->op))
    visit_elements(warp, warp->now.pc);
  else if (matrix.at)
    update(warp, in, matrix);
}
