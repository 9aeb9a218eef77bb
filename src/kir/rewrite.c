// Copies a kernel an instruction at a time, for the passes that replace some of them.
#include "kir/rewrite.h"

KirRewrite rewrite_begin(Arena *arena, const KirKernel *old, const Target *target) {
  KirBuilder *k = kir_begin(arena, target, old->name, old->threads);
  KirKernel *kernel = kir_kernel(k);
  kernel->shared_bytes = old->shared_bytes;
  kernel->reads_once = old->reads_once;
  for (int i = 0; i < old->buffers.count; i++) LIST_PUSH(arena, &kernel->buffers, old->buffers.items[i]);
  for (int i = 0; i < old->matrices.count; i++) LIST_PUSH(arena, &kernel->matrices, old->matrices.items[i]);
  for (int i = 0; i < old->variables.count; i++) k_variables(k, old->variables.items[i], 1);
  return (KirRewrite){.k = k,
                      .old = old,
                      .values = NEW(arena, Val, old->values.count),
                      .sources = NEW(arena, const KirInstruction *, old->values.count)};
}

void rewrite_visit(KirRewrite *rewrite, int at) {
  const KirInstruction *instruction = rewrite->instruction = &rewrite->old->code.items[at];
  for (int i = 0; i < instruction->result_count; i++) rewrite->sources[instruction->result + i] = instruction;
  CHECK(instruction->operand_count <= REWRITE_MAX_OPERANDS);
  for (int i = 0; i < instruction->operand_count; i++) rewrite->operands[i] = rewrite->values[instruction->operands[i]];
}

void rewrite_keep(KirRewrite *rewrite) {
  const KirInstruction *old = rewrite->instruction;
  Val first = kir_emit(rewrite->k, old->op, old->type, old->result_count, old->operand_count, rewrite->operands,
                       &old->attributes);
  for (int i = 0; i < old->result_count; i++) rewrite->values[old->result + i] = first + i;
}
