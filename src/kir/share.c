// The digest by which launches with equal code share one kernel, and the deep copy that outlives the builder.
#include "kir/attributes.h"

typedef LIST(int64_t) Words;

static void add_words(Arena *scratch, Words *words, const int64_t *added, int count) {
  for (int i = 0; i < count; i++) LIST_PUSH(scratch, words, added[i]);
}

#define ADD(...) add_words(scratch, &words, (int64_t[]){__VA_ARGS__}, COUNT_OF(((int64_t[]){__VA_ARGS__})))

Digest kir_digest(Arena *scratch, const KirKernel *kernel) {
  Words words = {0};
  for (const char *letter = kernel->name; *letter; letter++) ADD(*letter);
  ADD(0, kernel->threads, kernel->cluster_size, kernel->groups_per_sm, kernel->wants_cache, kernel->reads_once,
      kernel->shared_bytes, kernel->maps.count, kernel->buffers.count, kernel->params.count, kernel->variables.count,
      kernel->matrices.count);
  if (kernel->team_size) ADD(kernel->team_size);
  for (int i = 0; i < kernel->maps.count; i++) {
    const KirTensorMap *map = &kernel->maps.items[i];
    ADD(map->type, map->rank, map->swizzle_bytes, map->is_im2col, map->is_constant);
    for (int axis = 0; axis < KIR_MAX_MAP_RANK; axis++) ADD(map->box[axis]);
  }
  for (int i = 0; i < kernel->buffers.count; i++)
    ADD(kernel->buffers.items[i].is_written, kernel->buffers.items[i].is_constant);
  for (int i = 0; i < kernel->matrices.count; i++) {
    KirCoopmat matrix = kernel->matrices.items[i];
    ADD(matrix.type, matrix.rows, matrix.columns, matrix.use, matrix.spans_group);
  }
  for (int i = 0; i < kernel->params.count; i++) ADD(kernel->params.items[i]);
  for (int i = 0; i < kernel->variables.count; i++) ADD(kernel->variables.items[i]);
  for (int at = 0; at < kernel->code.count; at++) {
    const KirInstruction *instruction = &kernel->code.items[at];
    ADD(instruction->op, instruction->type, instruction->result_count, instruction->operand_count);
    for (int i = 0; i < instruction->operand_count; i++) ADD(instruction->operands[i]);
    for (const KirField *field = kir_fields(instruction->op); field->name; field++)
      ADD(kir_field_value(instruction, field));
  }
  return digest_add((Digest){{0}}, words.items, (size_t)words.count * sizeof(int64_t));
}

#define COPY_LIST(list)                                                                                                \
  ((list).items = arena_copy(arena, (list).items, (size_t)(list).count * sizeof *(list).items),                        \
   (list).capacity = (list).count)

KirKernel *kir_copy(Arena *arena, const KirKernel *kernel) {
  KirKernel *copy = arena_copy(arena, kernel, sizeof *kernel);
  copy->name = arena_printf(arena, "%s", kernel->name);
  COPY_LIST(copy->maps);
  COPY_LIST(copy->buffers);
  COPY_LIST(copy->params);
  COPY_LIST(copy->values);
  COPY_LIST(copy->variables);
  COPY_LIST(copy->matrices);
  COPY_LIST(copy->code);
  for (int at = 0; at < copy->code.count; at++) {
    KirInstruction *instruction = &copy->code.items[at];
    instruction->operands = arena_copy(arena, instruction->operands, (size_t)instruction->operand_count * sizeof(Val));
  }
  return copy;
}
