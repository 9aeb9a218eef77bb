// Walks a kernel, and prints its control flow and synchronisation.
#include "emit/spirv/printer.h"

static int words_before_param(const KirKernel *kernel, int64_t slot) {
  int words = 2 * kernel->buffers.count;
  for (int i = 0; i < slot; i++) words += kir_type_bits(kernel->params.items[i]) / 32;
  return words;
}

int spirv_argument_words(const KirKernel *kernel, SpirvOptions options) {
  return words_before_param(kernel, kernel->params.count) + (options.has_links ? LINK_WORDS : 0);
}

// The driver makes the accesses of workgroup matrices, and a link does not order those.
bool spirv_can_link(const KirKernel *kernel, const Target *target) {
  for (int i = 0; i < kernel->matrices.count; i++)
    if (kernel->matrices.items[i].spans_group) return false;
  return kernel->threads >= LINK_COPIES && spirv_link_byte(kernel) + VECTOR_BYTES <= target->group_shared_bytes;
}

static SpirvBlock open_block(SpirvPrinter *p) {
  Id first = p->last_id + 1;
  p->last_id += 4;
  SpirvBlock block = {p->instruction, first, first + 1, first + 2, first + 3};
  LIST_PUSH(p->arena, &p->blocks, block);
  return block;
}

static Id begin_loop(SpirvPrinter *p) {
  SpirvBlock block = open_block(p);
  Id before = p->function->label, body = spirv_new_id(p);
  spirv_do(p, OP_BRANCH, WORDS(block.start));
  spirv_label(p, block.start);
  Id count = spirv_value(p, OP_PHI, spirv_type(p, p->instruction->type),
                         WORDS(spirv_operand(p, 0), before, block.next_count, block.other));
  Id goes_on = spirv_value(p, OP_S_LESS_THAN, spirv_type(p, KIR_BOOL), WORDS(count, spirv_operand(p, 1)));
  spirv_do(p, OP_LOOP_MERGE, WORDS(block.merge, block.other, LOOP_CONTROL_DONT_UNROLL));
  spirv_do(p, OP_BRANCH_CONDITIONAL, WORDS(goes_on, body, block.merge));
  spirv_label(p, body);
  return count;
}

static void begin_if(SpirvPrinter *p) {
  SpirvBlock block = open_block(p);
  spirv_do(p, OP_SELECTION_MERGE, WORDS(block.merge, 0));
  spirv_do(p, OP_BRANCH_CONDITIONAL, WORDS(spirv_operand(p, 0), block.start, block.other));
  spirv_label(p, block.start);
}

static void begin_else(SpirvPrinter *p) {
  SpirvBlock *block = &p->blocks.items[p->blocks.count - 1];
  spirv_do(p, OP_BRANCH, WORDS(block->merge));
  spirv_label(p, block->other);
  block->other = 0;
}

static void end_block(SpirvPrinter *p) {
  SpirvBlock block = p->blocks.items[p->blocks.count - 1];
  const KirInstruction *head = block.head;
  if (head->op == KIR_FOR) {
    spirv_do(p, OP_BRANCH, WORDS(block.other));
    spirv_label(p, block.other);
    Id count = spirv_id_of(p, head->result), step = spirv_id_of(p, head->operands[2]);
    spirv_do(p, OP_I_ADD, WORDS(spirv_type(p, head->type), block.next_count, count, step));
    spirv_do(p, OP_BRANCH, WORDS(block.start));
  } else if (head->op == KIR_IF) {
    if (block.other) begin_else(p);
    spirv_do(p, OP_BRANCH, WORDS(block.merge));
  }
  if (!kir_yields_elements(head->op)) spirv_label(p, block.merge);
  p->blocks.count--;
}

static void barrier(SpirvPrinter *p, uint32_t scope) {
  uint32_t order = MEMORY_SEMANTICS_ACQUIRE_RELEASE | MEMORY_SEMANTICS_WORKGROUP_MEMORY;
  if (p->first_global_sync && p->instruction >= p->first_global_sync) order |= MEMORY_SEMANTICS_UNIFORM_MEMORY;
  Id who = spirv_word(p, scope);
  spirv_do(p, OP_CONTROL_BARRIER, WORDS(who, who, spirv_word(p, order)));
}

static void fence(SpirvPrinter *p, uint32_t scope, uint32_t memory) {
  Id who = spirv_word(p, scope);
  spirv_do(p, OP_MEMORY_BARRIER, WORDS(who, spirv_word(p, MEMORY_SEMANTICS_ACQUIRE_RELEASE | memory)));
}

static Id shuffle(SpirvPrinter *p) {
  bool is_xor = p->instruction->op == KIR_SHUFFLE_XOR;
  spirv_need(p, CAPABILITY_GROUP_NON_UNIFORM);
  spirv_need(p, CAPABILITY_GROUP_NON_UNIFORM_SHUFFLE);
  Id type = spirv_type(p, p->instruction->type), scope = spirv_word(p, SCOPE_SUBGROUP);
  Id lane = is_xor ? spirv_word(p, p->instruction->attributes.lane_mask) : spirv_operand(p, 1);
  return spirv_value(p, is_xor ? OP_GROUP_NON_UNIFORM_SHUFFLE_XOR : OP_GROUP_NON_UNIFORM_SHUFFLE, type,
                     WORDS(scope, spirv_operand(p, 0), lane));
}

static bool uses_subgroups(const KirKernel *kernel) {
  return kernel->matrices.count || kir_has_op(kernel, KIR_MMA) || kir_has_op(kernel, KIR_SHUFFLE) ||
         kir_has_op(kernel, KIR_SHUFFLE_XOR) || kir_has_op(kernel, KIR_SUBGROUP_BARRIER);
}

// Kernels take consecutive threads for the lanes of a subgroup, and Vulkan does not promise that of the local index.
static Id thread_index(SpirvPrinter *p) {
  Id type = spirv_type(p, KIR_I32);
  int size = p->target->subgroup_size;
  if (size == 1 || p->kernel->threads % size || !uses_subgroups(p->kernel))
    return spirv_built_in(p, BUILT_IN_LOCAL_INVOCATION_INDEX, type);
  spirv_need(p, CAPABILITY_GROUP_NON_UNIFORM);
  Id subgroup = spirv_built_in(p, BUILT_IN_SUBGROUP_ID, type),
     lane = spirv_built_in(p, BUILT_IN_SUBGROUP_LOCAL_INVOCATION_ID, type);
  Id first = spirv_value(p, OP_I_MUL, type, WORDS(subgroup, spirv_word(p, size)));
  return spirv_value(p, OP_I_ADD, type, WORDS(first, lane));
}

static Id group_index(SpirvPrinter *p) {
  Id all = spirv_built_in(p, BUILT_IN_WORKGROUP_ID, spirv_words_type(p, 3));
  return spirv_value(p, OP_COMPOSITE_EXTRACT, spirv_type(p, KIR_I32), WORDS(all, p->instruction->attributes.axis));
}

static Id variable(SpirvPrinter *p) {
  int64_t place = p->instruction->attributes.variable;
  return spirv_local(p, &p->function->variables[place], spirv_type(p, p->kernel->variables.items[place]));
}

// Returns the result, unless there is none or it has been noted.
static Id print_instruction(SpirvPrinter *p) {
  const KirInstruction *instruction = p->instruction;
  KirOp op = instruction->op;
  const KirAttributes *attributes = &instruction->attributes;
  switch (op) {
  case KIR_CONST:
    return p->constants[instruction->result] = spirv_constant(p, instruction->type, (uint64_t)attributes->bits);
  case KIR_PARAM: return spirv_argument(p, words_before_param(p->kernel, attributes->param), instruction->type);
  case KIR_THREAD: return thread_index(p);
  case KIR_GROUP: return group_index(p);
  case KIR_GET: return spirv_value(p, OP_LOAD, spirv_type(p, instruction->type), WORDS(variable(p)));
  case KIR_SET: spirv_do(p, OP_STORE, WORDS(variable(p), spirv_operand(p, 0))); break;
  case KIR_FOR: return begin_loop(p);
  case KIR_IF: begin_if(p); break;
  case KIR_ELSE: begin_else(p); break;
  case KIR_END: end_block(p); break;
  case KIR_LOAD:
  case KIR_STORE:
  case KIR_ATOMIC: spirv_print_memory(p); break;
  case KIR_LDMATRIX: spirv_print_ldmatrix(p); break;
  case KIR_MMA: spirv_print_mma(p); break;
  case KIR_FENCE: fence(p, SCOPE_QUEUE_FAMILY, MEMORY_SEMANTICS_UNIFORM_MEMORY); break;
  // NVIDIA's driver needs no instruction for this one, but moves no access across it.
  case KIR_SCHEDULE_FENCE: fence(p, SCOPE_SUBGROUP, MEMORY_SEMANTICS_WORKGROUP_MEMORY); break;
  case KIR_LAUNCH_WAIT: break;
  case KIR_BARRIER: barrier(p, SCOPE_WORKGROUP); break;
  case KIR_SUBGROUP_BARRIER: barrier(p, SCOPE_SUBGROUP); break;
  case KIR_SHUFFLE:
  case KIR_SHUFFLE_XOR: return shuffle(p);
  default:
    if (op < KIR_COOPMAT_FILL || op > KIR_COOPMAT_YIELD) return spirv_print_scalar(p);
    if (kir_yields_elements(op)) open_block(p);
    spirv_print_coopmat(p);
  }
  return 0;
}

static void survey_memory(SpirvPrinter *p) {
  for (int at = 0; at < p->kernel->code.count; at++) {
    const KirInstruction *instruction = &p->kernel->code.items[at];
    const KirAccess *access = &instruction->attributes.access;
    KirOp op = instruction->op;
    bool is_access = op == KIR_LOAD || op == KIR_STORE;
    if (op == KIR_COOPMAT_LOAD || op == KIR_LDMATRIX ||
        (is_access && access->buffer == KIR_SHARED && access->bytes == 16))
      p->shared_element_bytes = 16;
    if (op == KIR_LOAD && access->load_kind == KIR_LOAD_COHERENT) p->is_coherent[access->buffer] = true;
  }
}

// The first point at which groups exchange data through device memory. Only barriers from there on order that memory,
// because such a barrier waits for all loads in flight and would stall a main loop.
static const KirInstruction *find_first_global_sync(const SpirvPrinter *p) {
  const KirInstruction *code = p->kernel->code.items, *loop = NULL;
  int depth = 0;
  for (const KirInstruction *at = code; at < code + p->kernel->code.count; at++) {
    if (!loop && at->op == KIR_FOR) loop = at;
    if (loop) depth += kir_opens_block(at->op) - (at->op == KIR_END);
    if (!depth) loop = NULL;
    bool shares = at->op == KIR_STORE && at->attributes.access.buffer != KIR_SHARED &&
                  p->is_coherent[at->attributes.access.buffer];
    if (shares || at->op == KIR_FENCE) return loop ? loop : at;
  }
  return NULL;
}

// Where a link waits, unless the kernel says so: before the first access to memory that kernels write, or the outermost
// block around that.
static int find_link_wait(const KirKernel *kernel) {
  for (int at = 0; at < kernel->code.count; at++)
    if (kernel->code.items[at].op == KIR_LAUNCH_WAIT) return at;
  int statement = 0;
  for (int at = 0, depth = 0; at < kernel->code.count; at++) {
    const KirInstruction *instruction = &kernel->code.items[at];
    if (!depth) statement = at;
    depth += kir_opens_block(instruction->op) - (instruction->op == KIR_END);
    int buffer = kir_is_access(instruction->op) ? instruction->attributes.access.buffer : KIR_SHARED;
    if (buffer != KIR_SHARED && !kernel->buffers.items[buffer].is_constant) break;
  }
  return statement;
}

SpirvWords spirv_print(Arena *arena, const KirKernel *kernel, const Target *target, SpirvOptions options) {
  SpirvPrinter printer = {.arena = arena,
                          .kernel = kernel,
                          .target = target,
                          .options = options,
                          .constants = NEW(arena, Id, kernel->values.count),
                          .shared_element_bytes = 4,
                          .is_coherent = NEW(arena, bool, kernel->buffers.count)},
               *p = &printer;
  p->glsl = spirv_new_id(p);
  spirv_need(p, CAPABILITY_SHADER);
  spirv_need(p, CAPABILITY_VULKAN_MEMORY_MODEL);
  spirv_need(p, CAPABILITY_PHYSICAL_STORAGE_BUFFER_ADDRESSES);
  survey_memory(p);
  p->first_global_sync = find_first_global_sync(p);
  p->main = spirv_function_begin(p, spirv_type(p, KIR_VOID), 0, NULL);
  bool is_linked = options.has_links && spirv_can_link(kernel, target);
  p->shared_bytes = is_linked ? spirv_link_byte(kernel) + VECTOR_BYTES : kernel->shared_bytes;
  int link_wait = is_linked ? find_link_wait(kernel) : -1;
  for (int at = 0; at < kernel->code.count; at++) {
    if (at == link_wait) spirv_link_wait(p);
    p->instruction = &kernel->code.items[at];
    Id result = print_instruction(p);
    if (result) p->function->values[p->instruction->result] = result;
  }
  if (is_linked && !kernel->code.count) spirv_link_wait(p);
  if (options.has_links) spirv_link_signal(p);
  spirv_do(p, OP_RETURN, 0, NULL);
  spirv_function_end(p);
  return spirv_assemble(p);
}
