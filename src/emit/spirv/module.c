// The sections of a SPIR-V module: types, constants, variables and functions.
#include <string.h>

#include "emit/spirv/printer.h"

enum { VERSION_1_5 = 0x10500, VERSION_1_6 = 0x10600, MAX_DECLARATION_WORDS = 256 };

static void extend(SpirvPrinter *p, SpirvWords *to, int count, const uint32_t *words) {
  for (int i = 0; i < count; i++) LIST_PUSH(p->arena, to, words[i]);
}

void spirv_append(SpirvPrinter *p, SpirvWords *to, SpirvOp op, int count, const uint32_t *words) {
  LIST_PUSH(p->arena, to, (uint32_t)(count + 1) << 16 | op);
  extend(p, to, count, words);
}

static Id append_result(SpirvPrinter *p, SpirvWords *to, SpirvOp op, Id type, int count, const uint32_t *words) {
  LIST_PUSH(p->arena, to, (uint32_t)(count + 2 + (type != 0)) << 16 | op);
  if (type) LIST_PUSH(p->arena, to, type);
  LIST_PUSH(p->arena, to, spirv_new_id(p));
  extend(p, to, count, words);
  return p->last_id;
}

static bool needs(const SpirvPrinter *p, uint32_t capability) {
  for (int i = 0; i < p->capabilities.count; i++)
    if (p->capabilities.items[i] == capability) return true;
  return false;
}

void spirv_need(SpirvPrinter *p, uint32_t capability) {
  if (!needs(p, capability)) LIST_PUSH(p->arena, &p->capabilities, capability);
}

Id *spirv_remembered(SpirvPrinter *p, int count, const uint32_t *key) {
  Id *id = table_get(&p->declared, key, (size_t)count * sizeof *key);
  if (id) return id;
  id = NEW(p->arena, Id, 1);
  table_put(p->arena, &p->declared, key, (size_t)count * sizeof *key, id);
  return id;
}

Id spirv_declare(SpirvPrinter *p, SpirvOp op, Id type, int count, const uint32_t *words) {
  uint32_t key[2 + MAX_DECLARATION_WORDS];
  CHECK(count <= MAX_DECLARATION_WORDS);
  key[0] = op;
  key[1] = type;
  for (int i = 0; i < count; i++) key[2 + i] = words[i];
  Id *id = spirv_remembered(p, 2 + count, key);
  if (!*id) *id = append_result(p, &p->declarations, op, type, count, words);
  return *id;
}

Id spirv_type(SpirvPrinter *p, KirType type) {
  if (type == KIR_VOID || type == KIR_BOOL)
    return spirv_declare(p, type == KIR_VOID ? OP_TYPE_VOID : OP_TYPE_BOOL, 0, 0, NULL);
  uint32_t bits = (uint32_t)kir_type_bits(type);
  if (bits == 64) spirv_need(p, type == KIR_I64 ? CAPABILITY_INT64 : CAPABILITY_FLOAT64);
  if (kir_is_float(type)) return spirv_declare(p, OP_TYPE_FLOAT, 0, WORDS(bits));
  return spirv_declare(p, OP_TYPE_INT, 0, WORDS(bits, 0));
}

Id spirv_half_type(SpirvPrinter *p) {
  spirv_need(p, CAPABILITY_FLOAT16);
  return spirv_declare(p, OP_TYPE_FLOAT, 0, WORDS(16));
}

Id spirv_words_type(SpirvPrinter *p, int count) {
  Id word = spirv_type(p, KIR_I32);
  return count == 1 ? word : spirv_declare(p, OP_TYPE_VECTOR, 0, WORDS(word, (uint32_t)count));
}

Id spirv_pointer_type(SpirvPrinter *p, uint32_t storage, Id type) {
  return spirv_declare(p, OP_TYPE_POINTER, 0, WORDS(storage, type));
}

Id spirv_block_type(SpirvPrinter *p, Id element, int stride, int length) {
  Id *block = spirv_remembered(p, WORDS(OP_DECORATE, element, (uint32_t)length));
  if (*block) return *block;
  Id array = length ? append_result(p, &p->declarations, OP_TYPE_ARRAY, 0, WORDS(element, spirv_word(p, length)))
                    : append_result(p, &p->declarations, OP_TYPE_RUNTIME_ARRAY, 0, WORDS(element));
  *block = append_result(p, &p->declarations, OP_TYPE_STRUCT, 0, WORDS(array));
  spirv_append(p, &p->decorations, OP_DECORATE, WORDS(array, DECORATION_ARRAY_STRIDE, (uint32_t)stride));
  spirv_append(p, &p->decorations, OP_MEMBER_DECORATE, WORDS(*block, 0, DECORATION_OFFSET, 0));
  spirv_append(p, &p->decorations, OP_DECORATE, WORDS(*block, DECORATION_BLOCK));
  return *block;
}

Id spirv_constant(SpirvPrinter *p, KirType type, uint64_t bits) {
  Id id = spirv_type(p, type);
  if (type == KIR_BOOL) return spirv_declare(p, bits ? OP_CONSTANT_TRUE : OP_CONSTANT_FALSE, id, 0, NULL);
  return spirv_declare(p, OP_CONSTANT, id, kir_type_bits(type) / 32, (uint32_t[]){(uint32_t)bits, bits >> 32});
}

Id spirv_global(SpirvPrinter *p, uint32_t storage, Id type) {
  Id id = append_result(p, &p->declarations, OP_VARIABLE, spirv_pointer_type(p, storage, type), WORDS(storage));
  LIST_PUSH(p->arena, &p->interface, id);
  return id;
}

Id spirv_built_in(SpirvPrinter *p, uint32_t which, Id type) {
  Id *variable = spirv_remembered(p, WORDS(OP_VARIABLE, which));
  if (!*variable) {
    *variable = spirv_global(p, STORAGE_CLASS_INPUT, type);
    spirv_append(p, &p->decorations, OP_DECORATE, WORDS(*variable, DECORATION_BUILT_IN, which));
  }
  return spirv_value(p, OP_LOAD, type, WORDS(*variable));
}

SpirvFunction *spirv_function_begin(SpirvPrinter *p, Id result, int count, const Id *parameter_types) {
  const KirKernel *kernel = p->kernel;
  SpirvFunction *function = p->function = NEW(p->arena, SpirvFunction, 1);
  *function = (SpirvFunction){.values = NEW(p->arena, Id, kernel->values.count),
                              .variables = NEW(p->arena, Id, kernel->variables.count),
                              .matrices = NEW(p->arena, Id, kernel->matrices.count),
                              .buffers = NEW(p->arena, Id, kernel->buffers.count)};
  SpirvWords signature = {0};
  extend(p, &signature, WORDS(result));
  extend(p, &signature, count, parameter_types);
  Id type = spirv_declare(p, OP_TYPE_FUNCTION, 0, signature.count, signature.items);
  function->id = append_result(p, &function->head, OP_FUNCTION, result, WORDS(0, type));
  for (int i = 0; i < count; i++) append_result(p, &function->head, OP_FUNCTION_PARAMETER, parameter_types[i], 0, NULL);
  function->label = append_result(p, &function->head, OP_LABEL, 0, 0, NULL);
  return function;
}

void spirv_function_end(SpirvPrinter *p) {
  const SpirvFunction *function = p->function;
  spirv_do(p, OP_FUNCTION_END, 0, NULL);
  extend(p, &p->functions, function->head.count, function->head.items);
  extend(p, &p->functions, function->opening.count, function->opening.items);
  extend(p, &p->functions, function->body.count, function->body.items);
  p->function = p->main;
}

void spirv_do(SpirvPrinter *p, SpirvOp op, int count, const uint32_t *words) {
  spirv_append(p, &p->function->body, op, count, words);
}

Id spirv_value(SpirvPrinter *p, SpirvOp op, Id type, int count, const uint32_t *words) {
  return append_result(p, &p->function->body, op, type, count, words);
}

void spirv_label(SpirvPrinter *p, Id label) {
  spirv_do(p, OP_LABEL, WORDS(label));
  p->function->label = label;
}

Id spirv_local(SpirvPrinter *p, Id *variable, Id type) {
  if (!*variable)
    *variable = append_result(p, &p->function->head, OP_VARIABLE, spirv_pointer_type(p, STORAGE_CLASS_FUNCTION, type),
                              WORDS(STORAGE_CLASS_FUNCTION));
  return *variable;
}

Id spirv_id_of(const SpirvPrinter *p, Val value) {
  return p->constants[value] ? p->constants[value] : p->function->values[value];
}

// An instruction whose operands are some words, a string, and the words of `after`.
static void append_named(SpirvPrinter *p, SpirvWords *to, SpirvOp op, int count, const uint32_t *before,
                         const char *name, SpirvWords after) {
  SpirvWords words = {0};
  extend(p, &words, count, before);
  for (size_t i = 0; i <= strlen(name); i++) {
    if (i % 4 == 0) LIST_PUSH(p->arena, &words, 0);
    words.items[words.count - 1] |= (uint32_t)name[i] << i % 4 * 8;
  }
  extend(p, &words, after.count, after.items);
  spirv_append(p, to, op, words.count, words.items);
}

static SpirvWords execution_modes(SpirvPrinter *p) {
  SpirvWords modes = {0};
  Id main = p->main->id;
  spirv_append(p, &modes, OP_EXECUTION_MODE,
               WORDS(main, EXECUTION_MODE_LOCAL_SIZE, (uint32_t)p->kernel->threads, 1, 1));
  for (uint32_t bits = 16; bits <= 64; bits *= 2) {
    if (bits != 32 && !needs(p, bits == 16 ? CAPABILITY_FLOAT16 : CAPABILITY_FLOAT64)) continue;
    const struct {
      bool is_wanted;
      uint32_t capability, mode;
    } controls[] = {
        {p->options.keeps_specials & bits / 16, CAPABILITY_SIGNED_ZERO_INF_NAN_PRESERVE,
         EXECUTION_MODE_SIGNED_ZERO_INF_NAN_PRESERVE},
        {p->options.keeps_subnormals & bits / 16, CAPABILITY_DENORM_PRESERVE, EXECUTION_MODE_DENORM_PRESERVE},
        {p->options.rounds_to_nearest & bits / 16, CAPABILITY_ROUNDING_MODE_RTE, EXECUTION_MODE_ROUNDING_MODE_RTE}};
    for (int i = 0; i < COUNT_OF(controls); i++) {
      if (!controls[i].is_wanted) continue;
      spirv_need(p, controls[i].capability);
      spirv_append(p, &modes, OP_EXECUTION_MODE, WORDS(main, controls[i].mode, bits));
    }
  }
  return modes;
}

SpirvWords spirv_assemble(SpirvPrinter *p) {
  static const struct {
    uint32_t capability;
    const char *name;
  } EXTENSIONS[] = {{CAPABILITY_COOPERATIVE_MATRIX_KHR, "SPV_KHR_cooperative_matrix"},
                    {CAPABILITY_COOPERATIVE_MATRIX_TENSOR_ADDRESSING_NV, "SPV_NV_cooperative_matrix2"},
                    {CAPABILITY_BFLOAT16_TYPE_KHR, "SPV_KHR_bfloat16"},
                    {CAPABILITY_FLOAT8_EXT, "SPV_EXT_float8"},
                    {CAPABILITY_WORKGROUP_MEMORY_EXPLICIT_LAYOUT_KHR, "SPV_KHR_workgroup_memory_explicit_layout"},
                    {CAPABILITY_TENSOR_ADDRESSING_NV, "SPV_NV_tensor_addressing"}};
  SpirvWords module = {0}, none = {0}, modes = execution_modes(p);
  bool needs_full_subgroups = needs(p, CAPABILITY_COOPERATIVE_MATRIX_KHR) ||
                              needs(p, CAPABILITY_GROUP_NON_UNIFORM); // which version 1.6 promises
  extend(p, &module,
         WORDS(MAGIC_NUMBER, needs_full_subgroups && !p->options.lacks_1_6 ? VERSION_1_6 : VERSION_1_5, 0,
               p->last_id + 1, 0));
  for (int i = 0; i < p->capabilities.count; i++) spirv_append(p, &module, OP_CAPABILITY, 1, &p->capabilities.items[i]);
  for (int i = 0; i < COUNT_OF(EXTENSIONS); i++)
    if (needs(p, EXTENSIONS[i].capability)) append_named(p, &module, OP_EXTENSION, 0, NULL, EXTENSIONS[i].name, none);
  append_named(p, &module, OP_EXT_INST_IMPORT, WORDS(p->glsl), "GLSL.std.450", none);
  spirv_append(p, &module, OP_MEMORY_MODEL, WORDS(ADDRESSING_MODEL_PHYSICAL_STORAGE_BUFFER64, MEMORY_MODEL_VULKAN));
  append_named(p, &module, OP_ENTRY_POINT, WORDS(EXECUTION_MODEL_GL_COMPUTE, p->main->id), "main", p->interface);
  const SpirvWords *sections[] = {&modes, &p->decorations, &p->declarations, &p->functions};
  for (int i = 0; i < COUNT_OF(sections); i++) extend(p, &module, sections[i]->count, sections[i]->items);
  return module;
}
