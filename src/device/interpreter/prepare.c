// Readies a kernel: pairs the ends of blocks, and packs values into few registers so that a warp stays in the cache.
#include "device/interpreter/machine.h"

static void pair_blocks(Arena *arena, Routine *routine) {
  const KirKernel *kernel = routine->kernel;
  int *open = NEW(arena, int, kernel->code.count), depth = 0;
  for (int pc = 0; pc < kernel->code.count; pc++) {
    KirOp op = kernel->code.items[pc].op;
    if (op == KIR_ELSE || op == KIR_END) {
      int opening = open[--depth];
      routine->partner[opening] = pc;
      routine->partner[pc] = opening;
    }
    if (kir_opens_block(op) || op == KIR_ELSE) open[depth++] = pc;
    routine->depth = MAX(routine->depth, depth);
  }
}

static bool repeats(KirOp op) { return op == KIR_FOR || kir_yields_elements(op); }

// A value lives to the end of any loop that uses it and does not make it. A loop uses its own bounds and counter.
static int *find_last_uses(Arena *arena, const Routine *routine) {
  const KirKernel *kernel = routine->kernel;
  int *made = NEW(arena, int, kernel->values.count), *last = NEW(arena, int, kernel->values.count);
  int *loops = NEW(arena, int, routine->depth), loop_count = 0;
  for (int pc = 0; pc < kernel->code.count; pc++) {
    const KirInstruction *in = &kernel->code.items[pc];
    if (repeats(in->op)) loops[loop_count++] = pc;
    if (in->op == KIR_END && loop_count && loops[loop_count - 1] == routine->partner[pc]) loop_count--;
    for (int i = 0; i < in->operand_count; i++) {
      Val value = in->operands[i];
      int loop = 0;
      while (loop < loop_count && loops[loop] < made[value]) loop++;
      last[value] = MAX(last[value], loop < loop_count ? routine->partner[loops[loop]] : pc);
    }
    for (Val value = in->result; value < in->result + in->result_count; value++) {
      made[value] = pc;
      last[value] = repeats(in->op) ? routine->partner[pc] : pc;
    }
  }
  return last;
}

// A result never shares a register with an operand.
static void assign_registers(Arena *arena, void *context) {
  Routine *routine = context;
  const KirKernel *kernel = routine->kernel;
  pair_blocks(arena, routine);
  const int *last = find_last_uses(arena, routine);
  Val *first_dying = NEW(arena, Val, kernel->code.count), *next_dying = NEW(arena, Val, kernel->values.count);
  int *spare = NEW(arena, int, kernel->values.count), spare_count = 0;
  for (int pc = 0; pc < kernel->code.count; pc++) {
    const KirInstruction *in = &kernel->code.items[pc];
    for (Val value = in->result; value < in->result + in->result_count; value++) {
      routine->register_of[value] = spare_count ? spare[--spare_count] : routine->register_count++;
      next_dying[value] = first_dying[last[value]];
      first_dying[last[value]] = value;
    }
    for (Val value = first_dying[pc]; value; value = next_dying[value])
      spare[spare_count++] = routine->register_of[value];
  }
}

static int64_t shared_write_bytes(const KirInstruction *in) {
  switch (in->op) {
  case KIR_STORE: return in->attributes.access.buffer == KIR_SHARED ? in->attributes.access.bytes : 16;
  case KIR_ATOMIC: return in->attributes.access.buffer == KIR_SHARED ? 4 : 16;
  case KIR_COPY_ASYNC: return in->attributes.access.bytes;
  case KIR_MBARRIER_INIT: return 8;
  case KIR_STORE_ASYNC: return 4 * (int64_t)(in->operand_count - 3);
  default: return 16;
  }
}

const Routine *routine_prepare(Arena *arena, const KirKernel *kernel, const Target *target) {
  Routine *routine = NEW(arena, Routine, 1);
  *routine = (Routine){.kernel = kernel, .target = target, .cell_shift = 4};
  routine->width = target->subgroup_size > 1 ? MIN(target->subgroup_size, LANES) : LANES;
  routine->register_of = NEW(arena, int, kernel->values.count);
  routine->partner = NEW(arena, int, kernel->code.count);
  with_scratch_arena(assign_registers, routine);
  for (int pc = 0; pc < kernel->code.count; pc++) {
    const KirInstruction *in = &kernel->code.items[pc];
    routine->uses[in->op] = true;
    while (1 << routine->cell_shift > shared_write_bytes(in)) routine->cell_shift--;
  }
  if (routine->uses[KIR_MMA] || routine->uses[KIR_WGMMA]) {
    routine->f16_values = NEW(arena, float, UINT16_MAX + 1);
    for (int bits = 0; bits <= UINT16_MAX; bits++) routine->f16_values[bits] = f16_to_float((uint16_t)bits);
  }
  return routine;
}
