// Arguments, addresses, loads, stores and atomics as SPIR-V.
#include "emit/spirv/printer.h"

static Id word_type(SpirvPrinter *p) { return spirv_type(p, KIR_I32); }
static Id on_words(SpirvPrinter *p, SpirvOp op, Id a, Id b) { return spirv_value(p, op, word_type(p), WORDS(a, b)); }
static Id part(SpirvPrinter *p, Id whole, int place) { return on_words(p, OP_COMPOSITE_EXTRACT, whole, (Id)place); }

static Id join(SpirvPrinter *p, Id low, Id high) {
  return spirv_value(p, OP_COMPOSITE_CONSTRUCT, spirv_words_type(p, 2), WORDS(low, high));
}

static Id pushed_word(SpirvPrinter *p, int word) {
  int length = MIN(spirv_argument_words(p->kernel, p->options), p->options.push_words);
  if (!p->pushed)
    p->pushed = spirv_global(p, STORAGE_CLASS_PUSH_CONSTANT, spirv_block_type(p, word_type(p), 4, length));
  Id type = spirv_pointer_type(p, STORAGE_CLASS_PUSH_CONSTANT, word_type(p)), zero = spirv_word(p, 0);
  Id pointer = spirv_value(p, OP_ACCESS_CHAIN, type, WORDS(p->pushed, zero, spirv_word(p, word)));
  return spirv_value(p, OP_LOAD, word_type(p), WORDS(pointer));
}

Id spirv_word_at(SpirvPrinter *p, Id low, Id high, Id index) {
  Id address = join(p, low, high);
  Id block_type = spirv_pointer_type(p, STORAGE_CLASS_PHYSICAL_STORAGE_BUFFER, spirv_block_type(p, word_type(p), 4, 0));
  Id block = spirv_value(p, OP_BITCAST, block_type, WORDS(address)), zero = spirv_word(p, 0);
  Id type = spirv_pointer_type(p, STORAGE_CLASS_PHYSICAL_STORAGE_BUFFER, word_type(p));
  return spirv_value(p, OP_ACCESS_CHAIN, type, WORDS(block, zero, index));
}

static Id argument_word(SpirvPrinter *p, int word) {
  int pushed = spirv_pushed_words(spirv_argument_words(p->kernel, p->options), p->options.push_words);
  if (word < pushed) return pushed_word(p, word);
  Id low = pushed_word(p, pushed), high = pushed_word(p, pushed + 1);
  Id pointer = spirv_word_at(p, low, high, spirv_word(p, word - pushed));
  return spirv_value(p, OP_LOAD, word_type(p), WORDS(pointer, MEMORY_ACCESS_ALIGNED, 4));
}

// Without 64-bit integers, a KIR_I64 is an address and comes as a vector of two words.
Id spirv_argument(SpirvPrinter *p, int word, KirType type) {
  Id low = argument_word(p, word);
  if (type == KIR_I32) return low;
  Id pair = join(p, low, argument_word(p, word + 1));
  return p->target->lacks_int64 ? pair : spirv_value(p, OP_BITCAST, spirv_type(p, KIR_I64), WORDS(pair));
}

static Id buffer_address(SpirvPrinter *p, int buffer) {
  SpirvFunction *function = p->function;
  if (function->buffers[buffer]) return function->buffers[buffer];
  SpirvWords body = function->body;
  function->body = function->opening;
  function->buffers[buffer] = spirv_argument(p, 2 * buffer, KIR_I64);
  function->opening = function->body;
  function->body = body;
  return function->buffers[buffer];
}

static Id two_word_result(SpirvPrinter *p, SpirvOp op, Id a, Id b) {
  Id word = word_type(p);
  return spirv_value(p, op, spirv_declare(p, OP_TYPE_STRUCT, 0, WORDS(word, word)), WORDS(a, b));
}

static Id add_to_pair(SpirvPrinter *p, Id pair, Id low, Id high) {
  Id sum = two_word_result(p, OP_I_ADD_CARRY, part(p, pair, 0), low);
  Id upper = on_words(p, OP_I_ADD, part(p, pair, 1), high);
  upper = on_words(p, OP_I_ADD, upper, part(p, sum, 1));
  return join(p, part(p, sum, 0), upper);
}

Id spirv_device_pointer(SpirvPrinter *p, Id pointee) {
  int64_t scale = p->instruction->attributes.access.scale,
          displacement = p->instruction->attributes.access.displacement;
  Id type = spirv_pointer_type(p, STORAGE_CLASS_PHYSICAL_STORAGE_BUFFER, pointee), index = spirv_operand(p, 0);
  Id address = buffer_address(p, p->instruction->attributes.access.buffer);
  if (p->target->lacks_int64) {
    Id bytes = two_word_result(p, OP_S_MUL_EXTENDED, index, spirv_word(p, scale)), low = part(p, bytes, 0);
    address = add_to_pair(p, address, low, part(p, bytes, 1));
    low = spirv_word(p, displacement);
    if (displacement) address = add_to_pair(p, address, low, spirv_word(p, displacement >> 32));
    return spirv_value(p, OP_BITCAST, type, WORDS(address));
  }
  Id wide = spirv_type(p, KIR_I64), bytes = spirv_value(p, OP_S_CONVERT, wide, WORDS(index));
  bytes = spirv_value(p, OP_I_MUL, wide, WORDS(bytes, spirv_constant(p, KIR_I64, (uint64_t)scale)));
  address = spirv_value(p, OP_I_ADD, wide, WORDS(address, bytes));
  if (displacement)
    address = spirv_value(p, OP_I_ADD, wide, WORDS(address, spirv_constant(p, KIR_I64, (uint64_t)displacement)));
  return spirv_value(p, OP_CONVERT_U_TO_PTR, type, WORDS(address));
}

static Id shared_pointer(SpirvPrinter *p, int words, int depth, Id element, Id component) {
  if (!p->shared) {
    Id unit = spirv_words_type(p, p->shared_element_bytes / 4);
    Id length = spirv_word(p, ceil_div(p->shared_bytes, p->shared_element_bytes));
    p->shared = spirv_global(p, STORAGE_CLASS_WORKGROUP, spirv_declare(p, OP_TYPE_ARRAY, 0, WORDS(unit, length)));
  }
  Id type = spirv_pointer_type(p, STORAGE_CLASS_WORKGROUP, spirv_words_type(p, words));
  return spirv_value(p, OP_ACCESS_CHAIN, type, 1 + depth, (Id[]){p->shared, element, component});
}

// With an explicit layout, arrays of words, pairs and vectors all lie over the same memory. Without one, a word must be
// picked from its vector, and each constant displacement then costs an address register.
static Id view_pointer(SpirvPrinter *p, int words, Id element) {
  Id unit = spirv_words_type(p, words), *view = &p->shared_views[words], zero = spirv_word(p, 0);
  if (!*view) {
    int length = (int)ceil_div(p->shared_bytes, 4 * (int64_t)words);
    spirv_need(p, CAPABILITY_WORKGROUP_MEMORY_EXPLICIT_LAYOUT_KHR);
    *view = spirv_global(p, STORAGE_CLASS_WORKGROUP, spirv_block_type(p, unit, 4 * words, length));
    spirv_append(p, &p->decorations, OP_DECORATE, WORDS(*view, DECORATION_ALIASED));
  }
  return spirv_value(p, OP_ACCESS_CHAIN, spirv_pointer_type(p, STORAGE_CLASS_WORKGROUP, unit),
                     WORDS(*view, zero, element));
}

Id spirv_shared_vector(SpirvPrinter *p, Id vector) {
  return p->options.has_shared_views ? view_pointer(p, 4, vector) : shared_pointer(p, 4, 1, vector, 0);
}

// The current address in units of 4, 8 or 16 bytes. The constant comes last, for the driver to find.
static Id shared_index(SpirvPrinter *p, int unit, int further) {
  int64_t scale = p->instruction->attributes.access.scale,
          displacement = p->instruction->attributes.access.displacement;
  int64_t odd = displacement & (unit - 1);
  Id place = spirv_operand(p, 0);
  if (scale % unit == 0 && !odd) {
    place = on_words(p, OP_I_MUL, place, spirv_word(p, scale / unit));
  } else {
    if (scale != 1) place = on_words(p, OP_I_MUL, place, spirv_word(p, scale));
    if (odd) place = on_words(p, OP_I_ADD, place, spirv_word(p, odd));
    place = on_words(p, OP_SHIFT_RIGHT_ARITHMETIC, place, spirv_word(p, unit / 8 + 2));
  }
  return on_words(p, OP_I_ADD, place, spirv_word(p, (displacement - odd) / unit + further));
}

Id spirv_shared_word(SpirvPrinter *p, Id word) {
  if (p->options.has_shared_views) return view_pointer(p, 1, word);
  if (p->shared_element_bytes == 4) return shared_pointer(p, 1, 1, word, 0);
  Id vector = on_words(p, OP_SHIFT_RIGHT_LOGICAL, word, spirv_word(p, 2));
  return shared_pointer(p, 1, 2, vector, on_words(p, OP_BITWISE_AND, word, spirv_word(p, 3)));
}

static Id shared_word(SpirvPrinter *p, int further) { return spirv_shared_word(p, shared_index(p, 4, further)); }

static Id access_type(SpirvPrinter *p, int bytes) {
  if (bytes >= 4) return spirv_words_type(p, bytes / 4);
  spirv_need(p, bytes == 1 ? CAPABILITY_STORAGE_BUFFER_8BIT_ACCESS : CAPABILITY_STORAGE_BUFFER_16BIT_ACCESS);
  return spirv_declare(p, OP_TYPE_INT, 0, WORDS(8 * (uint32_t)bytes, 0));
}

// Loads, or stores if there is a value.
static Id access_part(SpirvPrinter *p, int bytes, int further, Id value) {
  int64_t buffer = p->instruction->attributes.access.buffer;
  Id type = access_type(p, bytes), words[5] = {0, value};
  uint32_t sharing = MEMORY_ACCESS_NON_PRIVATE_POINTER |
                     (value ? MEMORY_ACCESS_MAKE_POINTER_AVAILABLE : MEMORY_ACCESS_MAKE_POINTER_VISIBLE);
  int count = value ? 2 : 1;
  if (buffer == KIR_SHARED) {
    words[0] = bytes == 4   ? shared_word(p, further)
               : bytes == 8 ? view_pointer(p, 2, shared_index(p, 8, 0))
                            : spirv_shared_vector(p, shared_index(p, 16, 0));
    words[count++] = sharing;
    words[count++] = spirv_word(p, SCOPE_WORKGROUP);
  } else {
    words[0] = spirv_device_pointer(p, type);
    bool crosses_links = p->options.has_links && !p->kernel->buffers.items[buffer].is_constant;
    bool is_coherent = p->is_coherent[buffer] || (crosses_links && !value && p->kernel->reads_once);
    words[count++] = MEMORY_ACCESS_ALIGNED | (is_coherent     ? sharing
                                              : crosses_links ? MEMORY_ACCESS_NON_PRIVATE_POINTER
                                                              : 0);
    words[count++] = (uint32_t)bytes;
    if (is_coherent) words[count++] = spirv_word(p, SCOPE_QUEUE_FAMILY);
  }
  if (!value) return spirv_value(p, OP_LOAD, type, count, words);
  spirv_do(p, OP_STORE, count, words);
  return 0;
}

static bool is_split_into_words(const SpirvPrinter *p) {
  return p->instruction->attributes.access.buffer == KIR_SHARED && p->instruction->attributes.access.bytes == 8 &&
         !p->options.has_shared_views;
}

static Id load(SpirvPrinter *p) {
  int bytes = p->instruction->attributes.access.bytes;
  if (is_split_into_words(p)) {
    Id low = access_part(p, 4, 0, 0);
    return join(p, low, access_part(p, 4, 1, 0));
  }
  Id value = access_part(p, bytes, 0, 0);
  return bytes < 4 ? spirv_value(p, OP_U_CONVERT, word_type(p), WORDS(value)) : value;
}

static Id store(SpirvPrinter *p) {
  int bytes = p->instruction->attributes.access.bytes, count = p->instruction->operand_count - 2;
  Id words[4] = {0};
  for (int i = 0; i < count; i++) words[i] = spirv_operand(p, 2 + i);
  if (is_split_into_words(p)) {
    access_part(p, 4, 0, words[0]);
    return access_part(p, 4, 1, words[1]);
  }
  if (bytes == 4) return access_part(p, 4, 0, words[0]);
  Id value = spirv_value(p, bytes < 4 ? OP_U_CONVERT : OP_COMPOSITE_CONSTRUCT, access_type(p, bytes), count, words);
  return access_part(p, bytes, 0, value);
}

static Id atomic(SpirvPrinter *p) {
  static const SpirvOp OPS[] = {
      [KIR_ATOMIC_ADD] = OP_ATOMIC_I_ADD, [KIR_ATOMIC_AND] = OP_ATOMIC_AND, [KIR_ATOMIC_OR] = OP_ATOMIC_OR};
  int64_t kind = p->instruction->attributes.access.atomic;
  bool is_shared = p->instruction->attributes.access.buffer == KIR_SHARED;
  Id pointer = is_shared ? shared_word(p, 0) : spirv_device_pointer(p, word_type(p));
  Id scope = spirv_word(p, is_shared ? SCOPE_WORKGROUP : SCOPE_QUEUE_FAMILY), relaxed = spirv_word(p, 0);
  Id value = spirv_operand(p, 2), type = word_type(p);
  return spirv_value(p, OPS[kind], type, WORDS(pointer, scope, relaxed, value));
}

// Gives zeros where the mask is false.
static Id masked(SpirvPrinter *p, Id (*print)(SpirvPrinter *p)) {
  if (!p->instruction->operands[1]) return print(p);
  Id before = p->function->label, inside = spirv_new_id(p), after = spirv_new_id(p);
  spirv_do(p, OP_SELECTION_MERGE, WORDS(after, 0));
  spirv_do(p, OP_BRANCH_CONDITIONAL, WORDS(spirv_operand(p, 1), inside, after));
  spirv_label(p, inside);
  Id value = print(p);
  spirv_do(p, OP_BRANCH, WORDS(after));
  spirv_label(p, after);
  if (!value) return 0;
  Id type = spirv_words_type(p, p->instruction->result_count),
     zeros = spirv_declare(p, OP_CONSTANT_NULL, type, 0, NULL);
  return spirv_value(p, OP_PHI, type, WORDS(value, inside, zeros, before));
}

void spirv_print_memory(SpirvPrinter *p) {
  const KirInstruction *instruction = p->instruction;
  Id value = masked(p, instruction->op == KIR_LOAD ? load : instruction->op == KIR_STORE ? store : atomic);
  for (int i = 0; i < instruction->result_count; i++)
    p->function->values[instruction->result + i] = instruction->result_count > 1 ? part(p, value, i) : value;
}
