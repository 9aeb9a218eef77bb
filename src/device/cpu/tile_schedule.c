// Turns the instructions of a tile program into passes: finds windows, chains kernels, drops the unused and assigns
// registers.
#include <math.h>

#include "device/cpu/tile_program.h"

static bool has_effect(const Instruction *instruction) {
  return instruction->code == OP_STORE || instruction->code == OP_SUM_TO_ACCUMULATOR || instruction->code == OP_BIND;
}

bool has_few_terms(const Body *body) {
  enum { FEW_TERMS = 64 };
  int64_t terms = 1;
  for (int axis = 0; axis < body->axis_count && terms <= FEW_TERMS; axis++) {
    Dim extent = body->axes[axis].extent;
    if (body->row_axes >> axis & 1U)
      terms *= dim_is_const(extent) ? MIN(extent.constant, FEW_TERMS + 1) : FEW_TERMS + 1;
  }
  return terms <= FEW_TERMS;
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

static bool needs_register(const Instruction *instruction) {
  Opcode code = instruction->code;
  if (code <= OP_BIND) return instruction->is_tabled;
  return code != OP_TAP && code != OP_LITERAL && code != OP_CONSTANTS && code != OP_ACCUMULATOR && code < OP_STORE;
}

// Every pass is a subsequence of the whole, so one assignment serves all. Reductions outlast passes, and a result that
// is not renewed as often as it is used outlasts tiles, so those share nothing.
static void assign_registers(Arena *arena, TileProgram *program) {
  Instruction *all = program->instructions.items;
  int *last_use = NEW(arena, int, program->instructions.count);
  bool *is_kept = NEW(arena, bool, program->instructions.count);
  for (int i = 0; i < program->whole.count; i++) {
    const Instruction *user = &all[program->whole.items[i]];
    unsigned axes = user->code == OP_REDUCE ? ~0U : user->axes;
    is_kept[program->whole.items[i]] = user->code == OP_REDUCE;
    for (int j = 0; j < user->operand_count; j++) {
      last_use[user->operands[j]] = program->whole.items[i];
      is_kept[user->operands[j]] |= (axes & ~all[user->operands[j]].axes & program->moving_axes) != 0;
    }
  }
  LIST(int) vacant = {0};
  program->register_count = 1;
  for (int i = 0; i < program->whole.count; i++) {
    int user = program->whole.items[i];
    if (needs_register(&all[user]))
      all[user].result_register =
          vacant.count && !is_kept[user] ? vacant.items[--vacant.count] : program->register_count++;
    for (int j = 0; j < all[user].operand_count; j++) {
      int used = all[user].operands[j];
      if (last_use[used] != user || !all[used].result_register || is_kept[used]) continue;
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

static int *count_uses(Arena *arena, const TileProgram *program, Pass live) {
  const Instruction *all = program->instructions.items;
  int *uses = NEW(arena, int, program->instructions.count);
  for (int i = 0; i < live.count; i++)
    for (int j = 0; j < all[live.items[i]].operand_count; j++) uses[all[live.items[i]].operands[j]]++;
  return uses;
}

static bool is_float_operation(const Instruction *instruction, MapOp op) {
  return instruction->code == OP_MAP && instruction->map.operation.op == op &&
         instruction->map.operation.type == DT_F32;
}

// The load that a term of a window consists of, perhaps times a weight that is the same all over the tile; or NULL.
static const Instruction *tap_load(const Instruction *all, const Instruction *term, MapOp op) {
  if (op == MAP_ADD && is_float_operation(term, MAP_MUL) && !all[term->operands[1]].varies)
    term = &all[term->operands[0]];
  if (term->code != OP_LOAD || term->memory.buffer->type != DT_F32 || !term->memory.step ||
      all[term->operands[0]].is_tabled || term->operand_count > 1 + 2 * term->memory.bound_count)
    return NULL;
  bool fills_identity = scalar_load(DT_F32, term->memory.fill, 0).real == (op == MAP_ADD ? 0 : -INFINITY);
  return fills_identity || !term->memory.bound_count ? term : NULL;
}

static bool is_window(const Instruction *all, const int *uses, const int *terms, int count, MapOp op) {
  const Instruction *first = tap_load(all, &all[terms[0]], op);
  for (int i = 0; i < count; i++) {
    const Instruction *load = tap_load(all, &all[terms[i]], op);
    if (!load || uses[terms[i]] > 1 || load->memory.buffer != first->memory.buffer ||
        dim_has_index(dim_sub(load->memory.source->index, first->memory.source->index)))
      return false;
  }
  return true;
}

static void turn_into_tap(Arena *arena, const Instruction *all, Instruction *term, MapOp op) {
  const Instruction *load = tap_load(all, term, op);
  if (load != term) {
    int *operands = NEW(arena, int, load->operand_count + 1);
    for (int i = 0; i <= load->operand_count; i++)
      operands[i] = i < load->operand_count ? load->operands[i] : term->operands[1];
    term->operands = operands;
    term->operand_count = load->operand_count + 1;
    term->memory = load->memory;
  }
  term->code = OP_TAP;
}

// A running sum or maximum of loads that lie at fixed distances becomes one instruction, which keeps it in registers.
static void find_windows(Arena *arena, TileProgram *program) {
  Pass live = select_pass(arena, program, EVERY_LEVEL);
  Instruction *all = program->instructions.items;
  int *uses = count_uses(arena, program, live);
  for (int i = live.count - 1; i >= 0; i--) {
    Instruction *total = &all[live.items[i]];
    MapOp op = is_float_operation(total, MAP_ADD) ? MAP_ADD : MAP_MAX;
    int terms[MAX_WINDOW_TAPS], first = MAX_WINDOW_TAPS, rest = live.items[i];
    for (; first > 1 && is_float_operation(&all[rest], op) && (uses[rest] == 1 || &all[rest] == total);
         rest = all[rest].operands[0])
      terms[--first] = all[rest].operands[1];
    terms[--first] = rest;
    int count = MAX_WINDOW_TAPS - first;
    if (count < 2 || !is_window(all, uses, terms + first, count, op)) continue;
    for (int j = first; j < MAX_WINDOW_TAPS; j++) turn_into_tap(arena, all, &all[terms[j]], op);
    total->code = OP_WINDOW;
    total->operands = arena_copy(arena, terms + first, (size_t)count * sizeof *terms);
    total->operand_count = count;
  }
}

// An operation takes in the one that gives its operand, if nothing else uses that and it has as many elements.
static void chain_kernels(Arena *arena, const Simd *simd, TileProgram *program) {
  Pass live = select_pass(arena, program, EVERY_LEVEL);
  Instruction *all = program->instructions.items;
  int *uses = count_uses(arena, program, live);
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
        (all[all[store].operands[0]].axes & ~map->axes) || !pass_has(summing, last.items[i]))
      continue;
    map->is_parked = true;
    map->store = store;
    return;
  }
}

// Tiles are small so that values between kernels stay in the nearest cache. Where none is wider than a byte, larger
// tiles save dispatches, and a register still has room for any value.
static int most_elements(const TileProgram *program) {
  int wide_values = 0;
  for (int i = 0; i < program->whole.count; i++) {
    const Instruction *instruction = &program->instructions.items[program->whole.items[i]];
    Opcode code = instruction->code;
    bool has_large_table =
        instruction->is_tabled && instruction->varies == VARIES_BOTH && code < OP_BIND && code != OP_SUM;
    bool folds_words = code == OP_REDUCE && program->instructions.items[*instruction->operands].size > 1;
    if (has_large_table || folds_words || program->ordered) return TILE_ELEMENTS;
    if (instruction->varies != VARIES_BOTH || code < OP_BIND || code == OP_ACCUMULATOR) continue;
    bool is_in_place = (code == OP_LOAD || code == OP_STORE) && instruction->memory.step == 1 &&
                       instruction->operand_count == 1 + (code == OP_STORE);
    bool moves_bytes = (code == OP_LOAD || code == OP_STORE) && instruction->size == 1;
    if (instruction->size > 4 || (code != OP_MAP && !is_in_place && !moves_bytes)) return TILE_ELEMENTS;
    wide_values += code == OP_MAP && instruction->size > 1 && !instruction->store;
  }
  return wide_values ? TILE_ELEMENTS : 4 * TILE_ELEMENTS;
}

void tile_program_schedule(Arena *arena, const Simd *simd, TileProgram *program) {
  find_windows(arena, program);
  chain_kernels(arena, simd, program);
  program->whole = select_pass(arena, program, EVERY_LEVEL);
  for (int axis = 0; axis < program->body->axis_count; axis++)
    program->moving_axes |= (unsigned)!dim_is(program->body->axes[axis].extent, 1) << axis;
  assign_registers(arena, program);
  program->most_elements = most_elements(program);
  int levels = 0;
  for (int i = 0; i < program->whole.count; i++)
    levels = MAX(levels, program->instructions.items[program->whole.items[i]].level);
  if (levels) park_exponentials(arena, program, levels);
  for (int level = 1; level <= levels + 1; level++) {
    Pass pass = levels ? select_pass(arena, program, level > levels ? LAST_LEVEL : level) : program->whole;
    LIST_PUSH(arena, &program->passes, pass);
  }
}
