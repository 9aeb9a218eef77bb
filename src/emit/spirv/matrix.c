// Cooperative matrices as SPIR-V: SPV_KHR_cooperative_matrix, and SPV_NV_cooperative_matrix2 for those of a group.
#include "emit/spirv/printer.h"

enum { MAX_SLICE_RANK = 3 };

static int subject(const SpirvPrinter *p) { return kir_coopmat_of(p->instruction); }
static int source(const SpirvPrinter *p, int i) { return p->instruction->attributes.coopmat.sources[i]; }

static KirCoopmat form_of(const SpirvPrinter *p, int matrix) { return p->kernel->matrices.items[matrix]; }

static Id scalar_type(SpirvPrinter *p, DType type) {
  switch (type) {
  case DT_F16: return spirv_half_type(p);
  case DT_F32: return spirv_type(p, KIR_F32);
  case DT_BF16:
    spirv_need(p, CAPABILITY_BFLOAT16_TYPE_KHR);
    spirv_need(p, CAPABILITY_BFLOAT16_COOPERATIVE_MATRIX_KHR);
    return spirv_declare(p, OP_TYPE_FLOAT, 0, WORDS(16, FP_ENCODING_BFLOAT16_KHR));
  case DT_I8:
  case DT_I32:
    if (type == DT_I8) spirv_need(p, CAPABILITY_INT8);
    return spirv_declare(p, OP_TYPE_INT, 0, WORDS((uint32_t)dtype_bits(type), true));
  default:
    spirv_need(p, CAPABILITY_FLOAT8_EXT);
    spirv_need(p, CAPABILITY_FLOAT8_COOPERATIVE_MATRIX_EXT);
    return spirv_declare(p, OP_TYPE_FLOAT, 0,
                         WORDS(8, type == DT_F8E5M2 ? FP_ENCODING_FLOAT8_E5M2_EXT : FP_ENCODING_FLOAT8_E4M3_EXT));
  }
}

static Id element_type(SpirvPrinter *p, int matrix) { return scalar_type(p, form_of(p, matrix).type); }

Id spirv_matrix_type(SpirvPrinter *p, KirCoopmat form) {
  int numbers[] = {form.spans_group ? SCOPE_WORKGROUP : SCOPE_SUBGROUP, form.rows, form.columns, (int)form.use};
  Id words[5] = {scalar_type(p, form.type)};
  for (int i = 0; i < COUNT_OF(numbers); i++) words[1 + i] = spirv_word(p, numbers[i]);
  spirv_need(p, CAPABILITY_COOPERATIVE_MATRIX_KHR);
  return spirv_declare(p, OP_TYPE_COOPERATIVE_MATRIX_KHR, 0, COUNT_OF(words), words);
}

static Id type_of(SpirvPrinter *p, int matrix) { return spirv_matrix_type(p, form_of(p, matrix)); }

static Id variable(SpirvPrinter *p, int matrix) {
  return spirv_local(p, &p->function->matrices[matrix], type_of(p, matrix));
}

static Id get(SpirvPrinter *p, int matrix) {
  Id pointer = variable(p, matrix);
  return spirv_value(p, OP_LOAD, type_of(p, matrix), WORDS(pointer));
}

static void set(SpirvPrinter *p, int matrix, SpirvOp op, int count, const uint32_t *words) {
  Id value = spirv_value(p, op, type_of(p, matrix), count, words);
  spirv_do(p, OP_STORE, WORDS(variable(p, matrix), value));
}

Id spirv_load_matrix(SpirvPrinter *p, Id type, Id vector, int stride, bool is_column_major) {
  Id pointer = spirv_shared_vector(p, vector), scope = spirv_word(p, SCOPE_WORKGROUP), pitch = spirv_word(p, stride);
  return spirv_value(p, OP_COOPERATIVE_MATRIX_LOAD_KHR, type,
                     WORDS(pointer, spirv_word(p, is_column_major), pitch,
                           MEMORY_ACCESS_NON_PRIVATE_POINTER | MEMORY_ACCESS_MAKE_POINTER_VISIBLE, scope));
}

static void load_shared(SpirvPrinter *p) {
  const KirAttributes *attributes = &p->instruction->attributes;
  Id value = spirv_load_matrix(p, type_of(p, subject(p)), spirv_operand(p, 0), attributes->coopmat.stride,
                               attributes->coopmat.is_column_major);
  spirv_do(p, OP_STORE, WORDS(variable(p, subject(p)), value));
}

static void store_shared(SpirvPrinter *p) {
  Id pointer = spirv_shared_vector(p, spirv_operand(p, 0)), scope = spirv_word(p, SCOPE_WORKGROUP);
  Id stride = spirv_word(p, p->instruction->attributes.coopmat.stride),
     layout = spirv_word(p, p->instruction->attributes.coopmat.is_column_major);
  spirv_do(p, OP_COOPERATIVE_MATRIX_STORE_KHR,
           WORDS(pointer, get(p, subject(p)), layout, stride,
                 MEMORY_ACCESS_NON_PRIVATE_POINTER | MEMORY_ACCESS_MAKE_POINTER_AVAILABLE, scope));
}

static Id slice_layout(SpirvPrinter *p, bool is_clipped) {
  int rank = (p->instruction->operand_count - 2) / 4;
  CHECK(rank <= MAX_SLICE_RANK);
  Id axes = spirv_word(p, rank),
     clamp = spirv_word(p, is_clipped ? TENSOR_CLAMP_MODE_CONSTANT : TENSOR_CLAMP_MODE_UNDEFINED);
  Id type = spirv_declare(p, OP_TYPE_TENSOR_LAYOUT_NV, 0, WORDS(axes, clamp));
  Id words[1 + 2 * MAX_SLICE_RANK] = {spirv_value(p, OP_CREATE_TENSOR_LAYOUT_NV, type, 0, NULL)};
  if (p->instruction->op == KIR_COOPMAT_DECODE_SLICE) {
    Id one = spirv_word(p, 1), length = spirv_word(p, KIR_DECODED_ELEMENTS);
    words[0] = spirv_value(p, OP_TENSOR_LAYOUT_SET_BLOCK_SIZE_NV, type, WORDS(words[0], one, length));
  }
  for (int field = 0; field < 2; field++) {
    for (int axis = 0; axis < rank; axis++) words[1 + axis] = spirv_operand(p, 2 + 4 * axis + field);
    words[0] = spirv_value(p, field ? OP_TENSOR_LAYOUT_SET_STRIDE_NV : OP_TENSOR_LAYOUT_SET_DIMENSION_NV, type,
                           1 + rank, words);
  }
  for (int i = 0; i < 2 * rank; i++) words[1 + i] = spirv_operand(p, 4 + i / 2 * 4 + i % 2);
  return spirv_value(p, OP_TENSOR_LAYOUT_SLICE_NV, type, 1 + 2 * rank, words);
}

static Id transposing_view(SpirvPrinter *p) {
  Id rank = spirv_word(p, 2), has_sizes = spirv_constant(p, KIR_BOOL, 0), one = spirv_word(p, 1);
  Id type = spirv_declare(p, OP_TYPE_TENSOR_VIEW_NV, 0, WORDS(rank, has_sizes, one, spirv_word(p, 0)));
  return spirv_value(p, OP_CREATE_TENSOR_VIEW_NV, type, 0, NULL);
}

// `decoder` is a function, or 0.
static void access_slice(SpirvPrinter *p, Id decoder) {
  int64_t flags = p->instruction->attributes.access.slice_flags;
  spirv_need(p, CAPABILITY_COOPERATIVE_MATRIX_TENSOR_ADDRESSING_NV);
  spirv_need(p, CAPABILITY_TENSOR_ADDRESSING_NV);
  spirv_need(p, CAPABILITY_STORAGE_BUFFER_16BIT_ACCESS);
  Id element = decoder ? spirv_type(p, KIR_I32) : element_type(p, subject(p)), zero = spirv_word(p, 0);
  Id block =
      spirv_device_pointer(p, spirv_block_type(p, element, decoder ? 4 : dtype_size(form_of(p, subject(p)).type), 0));
  Id pointer = spirv_value(p, OP_ACCESS_CHAIN, spirv_pointer_type(p, STORAGE_CLASS_PHYSICAL_STORAGE_BUFFER, element),
                           WORDS(block, zero, zero));
  Id layout = slice_layout(p, flags & KIR_SLICE_CLIPPED), view = flags & KIR_SLICE_TRANSPOSED ? transposing_view(p) : 0;
  Id words[8] = {
      pointer,
      get(p, subject(p)),
      layout,
      MEMORY_ACCESS_ALIGNED,
      16,
      (view ? TENSOR_ADDRESSING_OPERANDS_TENSOR_VIEW : 0) | (decoder ? TENSOR_ADDRESSING_OPERANDS_DECODE_FUNC : 0)};
  int count = 6;
  if (view) words[count++] = view;
  if (decoder) words[count++] = decoder;
  if (p->instruction->op == KIR_COOPMAT_STORE_SLICE)
    spirv_do(p, OP_COOPERATIVE_MATRIX_STORE_TENSOR_NV, count, words);
  else
    set(p, subject(p), OP_COOPERATIVE_MATRIX_LOAD_TENSOR_NV, count, words);
}

// The block becomes a function of a pointer to the word, the word's two coordinates, and the element's within it.
static void begin_decoding(SpirvPrinter *p) {
  Id word = spirv_type(p, KIR_I32), pair = spirv_declare(p, OP_TYPE_ARRAY, 0, WORDS(word, spirv_word(p, 2)));
  Id pointer_type = spirv_pointer_type(p, STORAGE_CLASS_PHYSICAL_STORAGE_BUFFER, spirv_block_type(p, word, 4, 1)),
     zero = spirv_word(p, 0);
  SpirvFunction *function = spirv_function_begin(p, spirv_half_type(p), WORDS(pointer_type, pair, pair));
  spirv_append(p, &p->decorations, OP_DECORATE, WORDS(function->id + 1, DECORATION_ALIASED));
  p->function = p->main;
  spirv_need(p, CAPABILITY_COOPERATIVE_MATRIX_BLOCK_LOADS_NV);
  access_slice(p, function->id);

  p->function = function;
  Id *results = &function->values[p->instruction->result];
  Id pointer = spirv_value(p, OP_ACCESS_CHAIN, spirv_pointer_type(p, STORAGE_CLASS_PHYSICAL_STORAGE_BUFFER, word),
                           WORDS(function->id + 1, zero, zero));
  results[0] = spirv_value(p, OP_LOAD, word, WORDS(pointer, MEMORY_ACCESS_ALIGNED, 4));
  results[1] = spirv_value(p, OP_COMPOSITE_EXTRACT, word, WORDS(function->id + 2, 0));
  results[2] = spirv_value(p, OP_COMPOSITE_EXTRACT, word, WORDS(function->id + 2, 1));
  results[3] = spirv_value(p, OP_COMPOSITE_EXTRACT, word, WORDS(function->id + 3, 1));
}

static void yield(SpirvPrinter *p) {
  Id value = spirv_operand(p, 0);
  if (p->blocks.items[p->blocks.count - 1].head->op == KIR_COOPMAT_DECODE_SLICE)
    value = spirv_value(p, OP_F_CONVERT, spirv_half_type(p), WORDS(value));
  spirv_do(p, OP_RETURN_VALUE, WORDS(value));
  spirv_function_end(p);
}

static void convert(SpirvPrinter *p) {
  if (form_of(p, subject(p)).use != form_of(p, source(p, 0)).use)
    spirv_need(p, CAPABILITY_COOPERATIVE_MATRIX_CONVERSIONS_NV);
  set(p, subject(p),
      form_of(p, subject(p)).type == form_of(p, source(p, 0)).type ? OP_COOPERATIVE_MATRIX_CONVERT_NV : OP_F_CONVERT,
      WORDS(get(p, source(p, 0))));
}

static void reduce(SpirvPrinter *p) {
  Id single = spirv_type(p, KIR_F32), function = spirv_function_begin(p, single, WORDS(single, single))->id;
  KirOp op = p->instruction->attributes.coopmat.reduction;
  Id result = function + 1;
  if (op == KIR_ADD) result = spirv_value(p, OP_F_ADD, single, WORDS(function + 1, function + 2));
  if (op == KIR_MAX)
    result = spirv_value(p, OP_EXT_INST, single, WORDS(p->glsl, GLSL_N_MAX, function + 1, function + 2));
  spirv_do(p, OP_RETURN_VALUE, WORDS(result));
  spirv_function_end(p);
  spirv_need(p, CAPABILITY_COOPERATIVE_MATRIX_REDUCTIONS_NV);
  set(p, subject(p), OP_COOPERATIVE_MATRIX_REDUCE_NV,
      WORDS(get(p, source(p, 0)), COOPERATIVE_MATRIX_REDUCE_ROW, function));
}

// Values are numbered in order, so those from outside the block are the ones below its first.
static SpirvWords captured_values(SpirvPrinter *p) {
  SpirvWords captured = {0};
  bool *is_seen = NEW(p->arena, bool, p->instruction->result);
  for (const KirInstruction *inner = p->instruction + 1; inner[-1].op != KIR_COOPMAT_YIELD; inner++) {
    for (int i = 0; i < inner->operand_count; i++) {
      Val value = inner->operands[i];
      if (!value || value >= p->instruction->result || p->constants[value] || is_seen[value]) continue;
      is_seen[value] = true;
      LIST_PUSH(p->arena, &captured, (uint32_t)value);
    }
  }
  return captured;
}

// The block becomes a function, which takes what it uses from outside as further parameters.
static void begin_each(SpirvPrinter *p) {
  const KirInstruction *each = p->instruction;
  SpirvWords captured = captured_values(p), types = {0}, call = {0};
  Id word = spirv_type(p, KIR_I32), single = spirv_type(p, KIR_F32);
  for (int i = 0; i < each->result_count; i++) LIST_PUSH(p->arena, &types, i < 2 ? word : single);
  for (int i = 0; i < captured.count; i++)
    LIST_PUSH(p->arena, &types, spirv_type(p, p->kernel->values.items[captured.items[i]]));
  SpirvFunction *function = spirv_function_begin(p, single, types.count, types.items);

  p->function = p->main;
  LIST_PUSH(p->arena, &call, get(p, source(p, 0)));
  LIST_PUSH(p->arena, &call, function->id);
  for (int i = 1; i < each->attributes.coopmat.source_count; i++) LIST_PUSH(p->arena, &call, get(p, source(p, i)));
  for (int i = 0; i < captured.count; i++) LIST_PUSH(p->arena, &call, spirv_id_of(p, (Val)captured.items[i]));
  spirv_need(p, CAPABILITY_COOPERATIVE_MATRIX_PER_ELEMENT_OPERATIONS_NV);
  set(p, subject(p), OP_COOPERATIVE_MATRIX_PER_ELEMENT_OP_NV, call.count, call.items);

  p->function = function;
  Id parameter = function->id + 1;
  for (int i = 0; i < each->result_count; i++, parameter++)
    function->values[each->result + i] = i < 2 ? parameter : spirv_value(p, OP_BITCAST, word, WORDS(parameter));
  for (int i = 0; i < captured.count; i++) function->values[captured.items[i]] = parameter++;
}

static void fill(SpirvPrinter *p) {
  Id value = spirv_operand(p, 0);
  if (form_of(p, subject(p)).type == DT_I32)
    value = spirv_value(p, OP_CONVERT_F_TO_S, element_type(p, subject(p)), WORDS(value));
  if (form_of(p, subject(p)).type == DT_F16) value = spirv_value(p, OP_F_CONVERT, spirv_half_type(p), WORDS(value));
  set(p, subject(p), OP_COMPOSITE_CONSTRUCT, WORDS(value));
}

static void combine(SpirvPrinter *p) {
  enum {
    ALL_SIGNED = COOPERATIVE_MATRIX_OPERANDS_MATRIX_A_SIGNED_COMPONENTS_KHR |
                 COOPERATIVE_MATRIX_OPERANDS_MATRIX_B_SIGNED_COMPONENTS_KHR |
                 COOPERATIVE_MATRIX_OPERANDS_MATRIX_C_SIGNED_COMPONENTS_KHR |
                 COOPERATIVE_MATRIX_OPERANDS_MATRIX_RESULT_SIGNED_COMPONENTS_KHR
  };
  Id own = get(p, subject(p)), other = get(p, source(p, 0));
  if (p->instruction->op != KIR_COOPMAT_MULTIPLY)
    set(p, subject(p), p->instruction->op == KIR_COOPMAT_SCALE ? OP_F_MUL : OP_F_ADD, WORDS(own, other));
  else if (form_of(p, subject(p)).type == DT_I32)
    set(p, subject(p), OP_COOPERATIVE_MATRIX_MUL_ADD_KHR, WORDS(other, get(p, source(p, 1)), own, ALL_SIGNED));
  else
    set(p, subject(p), OP_COOPERATIVE_MATRIX_MUL_ADD_KHR, WORDS(other, get(p, source(p, 1)), own));
}

void spirv_print_coopmat(SpirvPrinter *p) {
  switch (p->instruction->op) {
  case KIR_COOPMAT_FILL: fill(p); break;
  case KIR_COOPMAT_LOAD: load_shared(p); break;
  case KIR_COOPMAT_STORE: store_shared(p); break;
  case KIR_COOPMAT_MULTIPLY:
  case KIR_COOPMAT_ADD:
  case KIR_COOPMAT_SCALE: combine(p); break;
  case KIR_COOPMAT_LOAD_SLICE:
  case KIR_COOPMAT_STORE_SLICE: access_slice(p, 0); break;
  case KIR_COOPMAT_DECODE_SLICE: begin_decoding(p); break;
  case KIR_COOPMAT_CONVERT: convert(p); break;
  case KIR_COOPMAT_REDUCE: reduce(p); break;
  case KIR_COOPMAT_EACH: begin_each(p); break;
  default: yield(p);
  }
}
