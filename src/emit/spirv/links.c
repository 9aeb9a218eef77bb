// The two ends of a link, which orders dispatches in place of a pipeline barrier. device/vulkan/links.h describes it.
#include "emit/spirv/printer.h"

enum { MOST_POLLS = 1 << 19 }; // a few tenths of a second, which is well within the watchdog's limit
enum {
  ACQUIRE = MEMORY_SEMANTICS_ACQUIRE | MEMORY_SEMANTICS_UNIFORM_MEMORY | MEMORY_SEMANTICS_MAKE_VISIBLE,
  RELEASE = MEMORY_SEMANTICS_RELEASE | MEMORY_SEMANTICS_UNIFORM_MEMORY | MEMORY_SEMANTICS_MAKE_AVAILABLE,
  HAND_OVER = MEMORY_SEMANTICS_ACQUIRE_RELEASE | MEMORY_SEMANTICS_UNIFORM_MEMORY | MEMORY_SEMANTICS_MAKE_AVAILABLE |
              MEMORY_SEMANTICS_MAKE_VISIBLE
};

static Id word_type(SpirvPrinter *p) { return spirv_type(p, KIR_I32); }

static Id argument(SpirvPrinter *p, LinkWord which) {
  return spirv_argument(p, spirv_argument_words(p->kernel, (SpirvOptions){0}) + (int)which, KIR_I32);
}

static Id compare(SpirvPrinter *p, SpirvOp op, Id a, Id b) {
  return spirv_value(p, op, spirv_type(p, KIR_BOOL), WORDS(a, b));
}
static Id is_set(SpirvPrinter *p, Id word) { return compare(p, OP_I_NOT_EQUAL, word, spirv_word(p, 0)); }
static Id with(SpirvPrinter *p, SpirvOp op, Id a, int b) {
  return spirv_value(p, op, word_type(p), WORDS(a, spirv_word(p, b)));
}
static Id thread(SpirvPrinter *p) { return spirv_built_in(p, BUILT_IN_LOCAL_INVOCATION_INDEX, word_type(p)); }

static Id group(SpirvPrinter *p) {
  Id all = spirv_built_in(p, BUILT_IN_WORKGROUP_ID, spirv_words_type(p, 3));
  return spirv_value(p, OP_COMPOSITE_EXTRACT, word_type(p), WORDS(all, 0));
}

static Id word_at(SpirvPrinter *p, LinkWord address, Id index) {
  Id low = argument(p, address), high = argument(p, (LinkWord)(address + 1));
  return spirv_word_at(p, low, high, index);
}

static Id counter(SpirvPrinter *p, Id number) {
  number = spirv_value(p, OP_I_ADD, word_type(p), WORDS(argument(p, LINK_FIRST), number));
  return word_at(p, LINK_COUNTERS, with(p, OP_I_MUL, number, LINK_COUNTER_BYTES / 4));
}

static Id atomic(SpirvPrinter *p, SpirvOp op, Id pointer, int order, Id value) {
  Id scope = spirv_word(p, SCOPE_QUEUE_FAMILY), semantics = spirv_word(p, order);
  return spirv_value(p, op, word_type(p), value ? 4 : 3, (Id[]){pointer, scope, semantics, value});
}

// Returns the label at which the branch ends.
static Id begin_if(SpirvPrinter *p, Id condition) {
  Id inside = spirv_new_id(p), after = spirv_new_id(p);
  spirv_do(p, OP_SELECTION_MERGE, WORDS(after, 0));
  spirv_do(p, OP_BRANCH_CONDITIONAL, WORDS(condition, inside, after));
  spirv_label(p, inside);
  return after;
}

static void continue_at(SpirvPrinter *p, Id label) {
  spirv_do(p, OP_BRANCH, WORDS(label));
  spirv_label(p, label);
}

// A loop of a single block, whose body runs at least once.
typedef struct CountedLoop {
  Id start, count, next;
} CountedLoop;

static CountedLoop begin_loop(SpirvPrinter *p, Id first) {
  Id before = p->function->label;
  CountedLoop loop = {.start = spirv_new_id(p)};
  loop.next = spirv_new_id(p);
  continue_at(p, loop.start);
  loop.count = spirv_value(p, OP_PHI, word_type(p), WORDS(first, before, loop.next, loop.start));
  return loop;
}

static void end_loop(SpirvPrinter *p, CountedLoop loop, int step, Id end, Id goes_on) {
  spirv_do(p, OP_I_ADD, WORDS(word_type(p), loop.next, loop.count, spirv_word(p, step)));
  Id has_more = compare(p, OP_U_LESS_THAN, loop.next, end), after = spirv_new_id(p);
  if (goes_on) has_more = compare(p, OP_LOGICAL_AND, has_more, goes_on);
  spirv_do(p, OP_LOOP_MERGE, WORDS(after, loop.start, LOOP_CONTROL_DONT_UNROLL));
  spirv_do(p, OP_BRANCH_CONDITIONAL, WORDS(has_more, loop.start, after));
  spirv_label(p, after);
}

static void hand_over(SpirvPrinter *p, int further_memory) {
  Id scope = spirv_word(p, SCOPE_WORKGROUP);
  spirv_do(p, OP_CONTROL_BARRIER, WORDS(scope, scope, spirv_word(p, HAND_OVER | further_memory)));
}

// Returns a word that is not 0 if this group or an earlier one has given up.
static Id poll(SpirvPrinter *p, Id awaited) {
  Id zero = spirv_word(p, 0), flag = word_at(p, LINK_COUNTERS, zero), stalled = atomic(p, OP_ATOMIC_LOAD, flag, 0, 0);
  Id arrivals = counter(p, with(p, OP_BITWISE_AND, group(p), LINK_COPIES - 1));
  CountedLoop polls = begin_loop(p, zero);
  Id is_early = compare(p, OP_U_LESS_THAN, atomic(p, OP_ATOMIC_LOAD, arrivals, 0, 0), with(p, OP_I_SUB, awaited, 1));
  end_loop(p, polls, 1, spirv_word(p, MOST_POLLS),
           compare(p, OP_LOGICAL_AND, is_early, compare(p, OP_I_EQUAL, stalled, zero)));
  Id gives_up = begin_if(p, is_early);
  spirv_do(p, OP_STORE, WORDS(word_at(p, LINK_STALLED, zero), awaited, MEMORY_ACCESS_ALIGNED, 4));
  atomic(p, OP_ATOMIC_OR, flag, 0, awaited);
  continue_at(p, gives_up);
  return spirv_value(p, OP_SELECT, word_type(p), WORDS(is_early, awaited, stalled));
}

// The first thread polls, and tells the others through a word of shared memory whether the group is to end here.
void spirv_link_wait(SpirvPrinter *p) {
  Id awaited = argument(p, LINK_AWAITED), linked = begin_if(p, is_set(p, awaited));
  Id verdict = spirv_shared_word(p, spirv_word(p, spirv_link_byte(p->kernel) / 4));
  Id is_first = begin_if(p, compare(p, OP_I_EQUAL, thread(p), spirv_word(p, 0)));
  spirv_do(p, OP_STORE, WORDS(verdict, poll(p, awaited), MEMORY_ACCESS_NON_PRIVATE_POINTER));
  Id scope = spirv_word(p, SCOPE_QUEUE_FAMILY);
  // The acquire takes NVIDIA's driver a full fence, to empty L1. A kernel that has no use for L1 loads past it instead.
  if (!p->kernel->reads_once) spirv_do(p, OP_MEMORY_BARRIER, WORDS(scope, spirv_word(p, ACQUIRE)));
  continue_at(p, is_first);
  hand_over(p, MEMORY_SEMANTICS_WORKGROUP_MEMORY);
  Id ends = spirv_value(p, OP_LOAD, word_type(p), WORDS(verdict, MEMORY_ACCESS_NON_PRIVATE_POINTER));
  Id goes_on = begin_if(p, is_set(p, ends));
  spirv_do(p, OP_RETURN, 0, NULL);
  spirv_label(p, goes_on);
  continue_at(p, linked);
}

static void clear_counters(SpirvPrinter *p) {
  Id count = argument(p, LINK_CLEARED), zero = spirv_word(p, 0), first = thread(p);
  Id has_some = compare(p, OP_U_LESS_THAN, first, count);
  Id after = begin_if(p, compare(p, OP_LOGICAL_AND, has_some, compare(p, OP_I_EQUAL, group(p), zero)));
  CountedLoop loop = begin_loop(p, first);
  atomic(p, OP_ATOMIC_AND, counter(p, loop.count), 0, zero);
  end_loop(p, loop, p->kernel->threads, count, 0);
  continue_at(p, after);
}

void spirv_link_signal(SpirvPrinter *p) {
  clear_counters(p);
  Id linked = begin_if(p, is_set(p, argument(p, LINK_SIGNALS)));
  hand_over(p, 0);
  Id copy = thread(p), has_copy = begin_if(p, compare(p, OP_U_LESS_THAN, copy, spirv_word(p, LINK_COPIES)));
  atomic(p, OP_ATOMIC_I_ADD, counter(p, with(p, OP_I_ADD, copy, LINK_COPIES)), RELEASE, spirv_word(p, 1));
  continue_at(p, has_copy);
  continue_at(p, linked);
}
