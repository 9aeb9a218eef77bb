// Builds the cooperative matrix instructions of Vulkan, and the epilogue that stores such a matrix.
#include "kernels/primitives/coopmat.h"

int coopmat_declare(Gen *gen, KirCoopmat form, int count) {
  KirKernel *kernel = kir_kernel(gen->k);
  for (int i = 0; i < count; i++) LIST_PUSH(gen->plan->arena, &kernel->matrices, form);
  return kernel->matrices.count - count;
}

int coopmat_declare_workgroup(Gen *gen, DType type, int rows, int columns, KirCoopmatUse use) {
  return coopmat_declare(gen, (KirCoopmat){type, rows, columns, use, true}, 1);
}

void coopmat_fill(KirBuilder *k, int matrix, double value) {
  k_effect(k, KIR_COOPMAT_FILL, OPERANDS(k_real(k, KIR_F32, value)), ATTRIBUTES(.coopmat.matrix = matrix));
}

void coopmat_move(KirBuilder *k, KirOp op, int matrix, Val vector, int stride, bool is_column_major) {
  k_effect(k, op, OPERANDS(vector),
           ATTRIBUTES(.coopmat = {.matrix = matrix, .stride = stride, .is_column_major = is_column_major}));
}

void coopmat_multiply(KirBuilder *k, int accumulator, int a, int b) {
  k_effect(k, KIR_COOPMAT_MULTIPLY, NO_OPERANDS,
           ATTRIBUTES(.coopmat = {.matrix = accumulator, .sources[0] = a, .sources[1] = b}));
}

void coopmat_scale(KirBuilder *k, int matrix, int factors) {
  k_effect(k, KIR_COOPMAT_SCALE, NO_OPERANDS, ATTRIBUTES(.coopmat = {.matrix = matrix, .sources[0] = factors}));
}

void coopmat_add(KirBuilder *k, int matrix, int terms) {
  k_effect(k, KIR_COOPMAT_ADD, NO_OPERANDS, ATTRIBUTES(.coopmat = {.matrix = matrix, .sources[0] = terms}));
}

void coopmat_reduce_rows(KirBuilder *k, int to, int from, KirOp op) {
  k_effect(k, KIR_COOPMAT_REDUCE, NO_OPERANDS,
           ATTRIBUTES(.coopmat = {.matrix = to, .sources[0] = from, .reduction = op}));
}

void coopmat_convert(KirBuilder *k, int to, int from) {
  k_effect(k, KIR_COOPMAT_CONVERT, NO_OPERANDS, ATTRIBUTES(.coopmat = {.matrix = to, .sources[0] = from}));
}

// The masks change no value, but prove the alignment to the driver, which can then use 16-byte accesses.
static Val emit_slice(KirBuilder *k, KirOp op, int results, int matrix, Slice slice) {
  int64_t whole_vectors = -(VECTOR_BYTES / slice.start.scale);
  Val operands[2 + 4 * COUNT_OF(slice.axes)] = {slice.start.index}, *next = operands + 2;
  for (int i = 0; i < COUNT_OF(slice.axes); i++) {
    SliceAxis axis = slice.axes[i];
    bool is_last = i == COUNT_OF(slice.axes) - 1;
    *next++ = axis.size;
    *next++ = is_last ? k_int(k, 1) : k_with(k, KIR_AND, axis.stride, whole_vectors);
    *next++ = is_last ? k_with(k, KIR_AND, axis.first, results ? -KIR_DECODED_ELEMENTS : whole_vectors) : axis.first;
    *next++ = k_int(k, axis.length);
  }
  return kir_emit(k, op, results ? KIR_I32 : KIR_VOID, results, (int)(next - operands), operands,
                  ACCESS_AT(slice.start, .matrix = matrix, .slice_flags = slice.flags));
}

void coopmat_move_slice(KirBuilder *k, KirOp op, int matrix, Slice slice) { emit_slice(k, op, 0, matrix, slice); }

CodedElement coopmat_decode_slice(KirBuilder *k, int matrix, Slice slice) {
  Val first = emit_slice(k, KIR_COOPMAT_DECODE_SLICE, 4, matrix, slice);
  return (CodedElement){first, first + 1, first + 2, first + 3};
}

MatrixElement coopmat_each(KirBuilder *k, int to, int count, const int *sources) {
  KirAttributes attributes = {.coopmat = {.matrix = to, .source_count = count}};
  for (int i = 0; i < count; i++) attributes.coopmat.sources[i] = sources[i];
  Val first = kir_emit(k, KIR_COOPMAT_EACH, KIR_I32, 2 + count, NO_OPERANDS, &attributes);
  MatrixElement element = {first, first + 1, {0}};
  for (int i = 0; i < count; i++) element.values[i] = k_convert(k, KIR_BITCAST, KIR_F32, first + 2 + i);
  return element;
}

void coopmat_yield(KirBuilder *k, Val value) {
  k_effect(k, KIR_COOPMAT_YIELD, OPERANDS(value), NO_ATTRIBUTES);
  k_end(k);
}

bool body_stores_slices(const Body *body, Dim *origin, Dim *row_stride) {
  const Store *store = &body->stores.items[0];
  const Axis *rows = &body->axes[body->axis_count - 2], *columns = rows + 1;
  DType type = store->buffer->type;
  Dim column_stride;
  if (body->stores.count != 1 || store->mask || (type != DT_F16 && type != DT_F32)) return false;
  if (!dim_split_linear(store->index, columns->variable, &column_stride, origin) || !dim_is(column_stride, 1) ||
      !dim_split_linear(*origin, rows->variable, row_stride, origin) || dim_has_index(*row_stride))
    return false;
  int per_vector = VECTOR_BYTES / dtype_size(type);
  return dim_proves_multiple(*origin, per_vector) && dim_proves_multiple(*row_stride, per_vector) &&
         dim_proves_le(columns->extent, *row_stride);
}

void coopmat_yield_body(Gen *gen, const Point *point, bool by_slice) {
  const Body *body = &gen->step->body;
  Evaluator *evaluator = evaluator_create(gen, body, 1);
  Val value = by_slice ? evaluator_value(evaluator, point, body->stores.items[0].value).at[0] : point->result.at[0];
  for (int i = 0; !by_slice && i < body->stores.count; i++)
    evaluator_store(evaluator, point, &body->stores.items[i], 0);
  coopmat_yield(gen->k, value);
}

void coopmat_store_result(Gen *gen, int accumulator, Slice slice) {
  KirCoopmat form = kir_kernel(gen->k)->matrices.items[accumulator];
  form.type = gen->step->body.stores.items[0].buffer->type;
  int result = form.type == DT_F32 ? accumulator : coopmat_declare(gen, form, 1);
  if (result != accumulator) coopmat_convert(gen->k, result, accumulator);
  coopmat_move_slice(gen->k, KIR_COOPMAT_STORE_SLICE, result, slice);
}
