// Turns the instructions of a tile program into passes: chains their kernels, drops the unused and assigns registers.
#include "device/cpu/tile_program.h"

static bool has_effect(const Instruction *instruction) {
  return instruction->code == OP_STORE || instruction->code == OP_SUM_TO_ACCUMULATOR || instruction->code == OP_BIND;
}

enum { EVERY_LEVEL = -1, LAST_LEVEL = -2 };

// The instructions that the reductions of one level need, or that the effects need.
static Pass select_pass(Arena *arena, const TileProgram *program, int level) {
  int count = program->instructions.count;
  bool *needed = NEW(arena, bool, count);
  for (int i = count - 1; i >= 0; i--) {
    const Instruction *instruction = &program->instructions.items[i];
    if (instruction->code == OP_REDUCE && level != EVERY_LEVEL) needed[i] = instruction->level == level;
    if (level < 0 && has_effect(instruction)) needed[i] = true;
    if (needed[i] && instruction->is_parked) needed[program->instructions.items[instruction->store].operands[0]] = true;
    if (instruction->is_parked && level == LAST_LEVEL) continue;
    for (int j = 0; needed[i] && j < instruction->operand_count; j++) needed[instruction->operands[j]] = true;
  }
  Pass pass = {0};
  for (int i = 0; i < count; i++)
    if (needed[i]) LIST_PUSH(arena, &pass, i);
  return pass;
}

static bool needs_register(Opcode code) {
  return code != OP_AXIS && code != OP_SIZE && code != OP_LITERAL && code != OP_ACCUMULATOR && code < OP_STORE;
}

// Every pass is a subsequence of the whole, so one assignment serves all. Reductions outlast passes and share nothing.
static void assign_registers(Arena *arena, TileProgram *program) {
  Instruction *all = program->instructions.items;
  int *last_use = NEW(arena, int, program->instructions.count);
  for (int i = 0; i < program->whole.count; i++) {
    int user = program->whole.items[i];
    for (int j = 0; j < all[user].operand_count; j++) last_use[all[user].operands[j]] = user;
  }
  LIST(int) vacant = {0};
  program->register_count = 1;
  for (int i = 0; i < program->whole.count; i++) {
    int user = program->whole.items[i];
    if (needs_register(all[user].code))
      all[user].result_register =
          vacant.count && all[user].code != OP_REDUCE ? vacant.items[--vacant.count] : program->register_count++;
    for (int j = 0; j < all[user].operand_count; j++) {
      int used = all[user].operands[j];
      if (last_use[used] != user || !all[used].result_register || all[used].code == OP_REDUCE) continue;
      last_use[used] = 0;
      LIST_PUSH(arena, &vacant, all[used].result_register);
    }
  }
}

static MapKernel chain_of(const Simd *simd, MapKernel first, MapKernel second, int place) {
  for (const KernelChain *chain = simd->chains; chain->both; chain++)
    if (chain->first == first && chain->second == second && (!place || chain->commutes)) return chain->both;
  return NULL;
}

// An operation takes in the one that gives its operand, if nothing else uses that and it has as many elements.
static void chain_kernels(Arena *arena, const Simd *simd, TileProgram *program) {
  Pass live = select_pass(arena, program, EVERY_LEVEL);
  Instruction *all = program->instructions.items;
  int *uses = NEW(arena, int, program->instructions.count);
  for (int i = 0; i < live.count; i++)
    for (int j = 0; j < all[live.items[i]].operand_count; j++) uses[all[live.items[i]].operands[j]]++;
  for (int i = 0; i < live.count; i++) {
    Instruction *second = &all[live.items[i]];
    for (int place = 0; second->code == OP_MAP && place < MIN(second->operand_count, 2); place++) {
      const Instruction *first = &all[second->operands[place]];
      if (first->code != OP_MAP || uses[second->operands[place]] > 1 || first->varies != second->varies) continue;
      MapKernel both = chain_of(simd, first->map.operation.kernel, second->map.operation.kernel, place);
      if (!both) continue;
      int *operands = NEW(arena, int, MAX_MAP_OPERANDS), count = 0;
      for (int j = 0; j < first->operand_count; j++) operands[count++] = first->operands[j];
      for (int j = 0; j < second->operand_count; j++)
        if (j != place) operands[count++] = second->operands[j];
      second->operands = operands;
      second->operand_count = count;
      second->map.operation = (Operation){.kernel = both};
      break;
    }
  }
}

static bool pass_has(Pass pass, int instruction) {
  for (int i = 0; i < pass.count; i++)
    if (pass.items[i] == instruction) return true;
  return false;
}

// The exponentials of a softmax whose rows exceed a tile wait in the result's memory until their sum is known.
static void park_exponentials(Arena *arena, TileProgram *program, int levels) {
  const Body *body = program->body;
  Instruction *all = program->instructions.items;
  int store = program->whole.items[program->whole.count - 1];
  if (body->stores.count != 1 || body->stores.items[0].once_per_row || all[store].size != sizeof(float) ||
      all[all[store].operands[1]].store != store)
    return;
  Pass summing = select_pass(arena, program, levels), last = select_pass(arena, program, LAST_LEVEL);
  for (int i = last.count - 1; i >= 0; i--) {
    Instruction *map = &all[last.items[i]];
    if (map->code != OP_MAP || map->map.operation.op != MAP_EXP || map->size != sizeof(float) || map->store ||
        !pass_has(summing, last.items[i]))
      continue;
    map->is_parked = true;
    map->store = store;
    return;
  }
}

void tile_program_schedule(Arena *arena, const Simd *simd, TileProgram *program) {
  chain_kernels(arena, simd, program);
  program->whole = select_pass(arena, program, EVERY_LEVEL);
  assign_registers(arena, program);
  int levels = 0;
  for (int i = 0; i < program->whole.count; i++)
    levels = MAX(levels, program->instructions.items[program->whole.items[i]].level);
  if (levels) park_exponentials(arena, program, levels);
  for (int level = 1; level <= levels + 1; level++) {
    Pass pass = levels ? select_pass(arena, program, level > levels ? LAST_LEVEL : level) : program->whole;
    LIST_PUSH(arena, &program->passes, pass);
  }
}
