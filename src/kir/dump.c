// Prints kernels as text, for error messages and tests.
#include <string.h>

#include "kir/attributes.h"
#include "kir/ops.h"

void kir_dump_instruction(Text *text, const KirInstruction *instruction) {
  const KirOpInfo *info = kir_op_info(instruction->op);
  for (int i = 0; i < instruction->result_count; i++)
    text_printf(text, "%sv%d", i ? ", " : "", instruction->result + i);
  if (instruction->result_count) text_printf(text, ": %s = ", kir_type_name(instruction->type));
  text_printf(text, "%s", info->name);
  for (int i = 0; i < instruction->operand_count; i++) {
    text_printf(text, "%s", i ? ", " : " ");
    if (instruction->operands[i])
      text_printf(text, "v%d", instruction->operands[i]);
    else
      text_printf(text, "-");
  }
  if (instruction->op == KIR_CONST) {
    uint64_t bits = (uint64_t)instruction->attributes.bits;
    if (kir_is_float(instruction->type))
      text_printf(text, " 0x%llx", (unsigned long long)bits);
    else
      text_printf(text, " %lld", (long long)kir_signed(instruction->type, bits));
    return;
  }
  const KirField *fields = kir_fields(instruction->op);
  for (const KirField *field = fields; field->name; field++) {
    const char *dot = strchr(field->name, '.');
    text_printf(text, "%s%s=%lld", field == fields ? " [" : ", ", dot ? dot + 1 : field->name,
                (long long)kir_field_value(instruction, field));
  }
  if (fields->name) text_printf(text, "]");
}

static void dump_types(Text *text, const char *title, const KirType *types, int count) {
  for (int first = 0, end = 0; first < count; first = end) {
    while (end < count && types[end] == types[first]) end++;
    text_printf(text, "  %s %d to %d: %s\n", title, first, end - 1, kir_type_name(types[first]));
  }
}

static void dump_declarations(Text *text, const KirKernel *kernel) {
  for (int i = 0; i < kernel->maps.count; i++) {
    const KirTensorMap *map = &kernel->maps.items[i];
    text_printf(text, "  map %d: %s, rank %d, box", i, dtype_name(map->type), map->rank);
    for (int axis = 0; axis < (map->is_im2col ? 2 : map->rank); axis++) text_printf(text, " %d", map->box[axis]);
    text_printf(text, ", swizzle %d%s%s\n", map->swizzle_bytes, map->is_im2col ? ", im2col" : "",
                map->is_constant ? ", constant" : "");
  }
  for (int i = 0; i < kernel->buffers.count; i++) {
    KirBuffer buffer = kernel->buffers.items[i];
    text_printf(text, "  buffer %d: %s\n", i, buffer.is_written ? "written" : buffer.is_constant ? "constant" : "read");
  }
  for (int i = 0; i < kernel->matrices.count; i++) {
    KirCoopmat matrix = kernel->matrices.items[i];
    text_printf(text, "  matrix %d: %s %c, %d x %d%s\n", i, dtype_name(matrix.type), "ABC"[matrix.use], matrix.rows,
                matrix.columns, matrix.spans_group ? ", of the group" : "");
  }
  dump_types(text, "params", kernel->params.items, kernel->params.count);
  dump_types(text, "variables", kernel->variables.items, kernel->variables.count);
}

void kir_dump(Text *text, const KirKernel *kernel) {
  text_printf(text, "kernel %s: %d threads, cluster %d, %d per SM, %d shared bytes\n", kernel->name, kernel->threads,
              kernel->cluster_size, kernel->groups_per_sm, kernel->shared_bytes);
  dump_declarations(text, kernel);
  for (int at = 0, depth = 1; at < kernel->code.count; at++) {
    KirOp op = kernel->code.items[at].op;
    depth -= op == KIR_ELSE || op == KIR_END;
    text_printf(text, "%*s", 2 * depth, "");
    kir_dump_instruction(text, &kernel->code.items[at]);
    text_printf(text, "\n");
    depth += kir_opens_block(op) || op == KIR_ELSE;
  }
}
