// Schedules a finished kernel: removes dead code, places each pure instruction before its first use, and renumbers
// the values in order.
#include "kir/draft.h"

// A list of placed instructions, linked through Placer.next.
typedef struct InstructionList {
  int first, last;
} InstructionList;

typedef struct Placer {
  KirBuilder *k;
  bool *is_used, *is_placed, *is_ready; // by instruction
  int *next, *pending;
  InstructionList *lists; // one for each open block, outermost first
  int depth;
} Placer;

enum { EARLY_ACCESSES = 24 };

static const InstructionList EMPTY = {-1, -1};

static KirPurity purity_of(const KirInstruction *instruction) { return kir_op_info(instruction->op)->purity; }

static void mark_used(Placer *placer) {
  const KirBuilder *k = placer->k;
  for (int at = k->code.count - 1; at >= 0; at--) {
    const KirInstruction *instruction = &k->code.items[at];
    bool is_kept = at >= k->first_kept && (!k->first_dropped || at < k->first_dropped);
    placer->is_used[at] |= is_kept && purity_of(instruction) == KIR_EFFECT;
    CHECK(is_kept || !placer->is_used[at] || instruction->op != KIR_GET);
    for (int i = 0; placer->is_used[at] && i < instruction->operand_count; i++)
      if (instruction->operands[i]) placer->is_used[k->values.items[instruction->operands[i]].instruction] = true;
  }
}

static void extend(Placer *placer, int depth, InstructionList tail) {
  InstructionList *list = &placer->lists[depth];
  *(list->first < 0 ? &list->first : &placer->next[list->last]) = tail.first;
  list->last = tail.last;
}

static void place(Placer *placer, int depth, int at) {
  placer->is_placed[at] = true;
  placer->next[at] = -1;
  extend(placer, depth, (InstructionList){at, at});
}

static int first_unplaced_source(const Placer *placer, const KirInstruction *instruction) {
  for (int i = 0; i < instruction->operand_count; i++) {
    int source = placer->k->values.items[instruction->operands[i]].instruction;
    if (instruction->operands[i] && !placer->is_placed[source]) return source;
  }
  return -1;
}

// Places the operands that `user` still lacks, each in the block that defined it. An inner block's list is appended to
// its parent's only at its end, so whatever is added to the parent meanwhile comes before the block.
static void place_operands(Placer *placer, int user) {
  const KirBuilder *k = placer->k;
  placer->pending[0] = user;
  for (int top = 0;;) {
    const KirInstruction *instruction = &k->code.items[placer->pending[top]];
    int source = first_unplaced_source(placer, instruction);
    if (source >= 0)
      placer->pending[++top] = source;
    else if (top)
      place(placer, k->blocks.items[k->values.items[instruction->result].block].depth, placer->pending[top--]);
    else
      return;
  }
}

// Notes whether the instruction could be placed now: it is pure, and so are all of its operands that are not yet
// placed.
static void mark_ready(Placer *placer, int at) {
  const KirBuilder *k = placer->k;
  const KirInstruction *instruction = &k->code.items[at];
  bool is_ready = purity_of(instruction) == KIR_PURE &&
                  k->blocks.items[k->values.items[instruction->result].block].depth <= placer->depth;
  for (int i = 0; i < instruction->operand_count; i++)
    is_ready &= !instruction->operands[i] || placer->is_ready[k->values.items[instruction->operands[i]].instruction];
  placer->is_ready[at] = is_ready || placer->is_placed[at];
}

// With dependent launch a kernel is idle until the previous one ends, so the addresses of its first accesses are
// hoisted above the wait.
static void place_addresses_after(Placer *placer, int wait) {
  const KirBuilder *k = placer->k;
  for (int at = 0, accesses = 0; at < k->code.count && accesses < EARLY_ACCESSES; at++) {
    const KirInstruction *instruction = &k->code.items[at];
    KirOp op = instruction->op;
    mark_ready(placer, at);
    if (at < wait || !placer->is_used[at]) continue;
    if (kir_opens_block(op) || op == KIR_ELSE || op == KIR_END) return;
    if (op != KIR_LOAD && op != KIR_STORE && op != KIR_COPY_ASYNC) continue;
    accesses++;
    for (int i = 0; i < (op == KIR_COPY_ASYNC ? 3 : 2); i++) {
      int source = k->values.items[instruction->operands[i]].instruction;
      if (!instruction->operands[i] || !placer->is_ready[source] || placer->is_placed[source]) continue;
      place_operands(placer, source);
      place(placer, k->blocks.items[k->values.items[instruction->operands[i]].block].depth, source);
    }
  }
}

static void place_statement(Placer *placer, int at) {
  KirOp op = placer->k->code.items[at].op;
  if (op == KIR_SCHEDULE_FENCE && at + 1 < placer->k->code.count && placer->k->code.items[at + 1].op == KIR_LAUNCH_WAIT)
    place_addresses_after(placer, at);
  place_operands(placer, at);
  if (kir_opens_block(op)) placer->lists[++placer->depth] = EMPTY;
  place(placer, placer->depth, at);
  if (op != KIR_END) return;
  placer->depth--;
  extend(placer, placer->depth, placer->lists[placer->depth + 1]);
}

static void write_kernel(Arena *scratch, const Placer *placer) {
  KirBuilder *k = placer->k;
  KirKernel *kernel = k->kernel;
  Val *numbers = NEW(scratch, Val, k->values.count);
  kernel->values.count = 1;
  for (int at = placer->lists[0].first; at >= 0; at = placer->next[at]) {
    KirInstruction instruction = k->code.items[at];
    Val *operands = NEW(k->arena, Val, instruction.operand_count);
    for (int i = 0; i < instruction.operand_count; i++) operands[i] = numbers[instruction.operands[i]];
    for (int i = 0; i < instruction.result_count; i++) {
      numbers[instruction.result + i] = kernel->values.count;
      LIST_PUSH(k->arena, &kernel->values, instruction.type);
    }
    instruction.operands = operands;
    instruction.result = numbers[instruction.result];
    LIST_PUSH(k->arena, &kernel->code, instruction);
  }
}

static void finish(Arena *scratch, void *context) {
  KirBuilder *k = context;
  int count = k->code.count;
  Placer placer = {.k = k,
                   .is_used = NEW(scratch, bool, count),
                   .is_placed = NEW(scratch, bool, count),
                   .is_ready = NEW(scratch, bool, count),
                   .next = NEW(scratch, int, count),
                   .pending = NEW(scratch, int, count),
                   .lists = NEW(scratch, InstructionList, k->blocks.count)};
  placer.lists[0] = EMPTY;
  mark_used(&placer);
  for (int i = 0; i < k->opening.count; i++)
    if (placer.is_used[k->opening.items[i]]) place_statement(&placer, k->opening.items[i]);
  for (int at = 0; at < count; at++)
    if (placer.is_used[at] && !placer.is_placed[at] && purity_of(&k->code.items[at]) != KIR_PURE)
      place_statement(&placer, at);
  write_kernel(scratch, &placer);
}

void kir_drop_earlier(KirBuilder *k) {
  CHECK(!k->block);
  k->first_kept = k->code.count;
}

void kir_drop_later(KirBuilder *k) {
  CHECK(!k->block && k->code.count);
  k->first_dropped = k->code.count;
}

KirKernel *kir_finish(KirBuilder *k) {
  if (k->block) fail(ERROR_INTERNAL, "internal error in kernel %s: a block has no end", k->kernel->name);
  with_scratch_arena(finish, k);
  return k->kernel;
}
