// Collects a kernel's instructions, and eliminates common subexpressions among the pure ones within their scope.
#include <string.h>

#include "kir/attributes.h"
#include "kir/draft.h"

enum { MAX_PURE_OPERANDS = 3, MAX_PURE_FIELDS = 2, LARGEST_DISPLACEMENT = 1 << 28 };

KirBuilder *kir_begin(Arena *arena, const Target *target, const char *name, int threads) {
  KirBuilder *k = NEW(arena, KirBuilder, 1);
  *k = (KirBuilder){.arena = arena, .target = target, .kernel = NEW(arena, KirKernel, 1)};
  *k->kernel = (KirKernel){.name = name, .threads = threads};
  LIST_PUSH(arena, &k->kernel->values, KIR_VOID);
  LIST_PUSH(arena, &k->values, (DraftValue){0});
  LIST_PUSH(arena, &k->blocks, (DraftBlock){.is_open = true});
  return k;
}

KirKernel *kir_kernel(KirBuilder *k) { return k->kernel; }
const Target *kir_target(const KirBuilder *k) { return k->target; }

KirType k_type(const KirBuilder *k, Val value) {
  CHECK(value >= 0 && value < k->values.count);
  return k->kernel->values.items[value];
}

bool k_is_const(const KirBuilder *k, Val value, int64_t *bits) {
  if (!value || draft_source(k, value)->op != KIR_CONST) return false;
  if (bits) *bits = kir_signed(k_type(k, value), (uint64_t)draft_source(k, value)->attributes.bits);
  return true;
}

static bool is_visible(const KirBuilder *k, Val value) { return k->blocks.items[k->values.items[value].block].is_open; }

static Val append(KirBuilder *k, KirInstruction instruction) {
  bool is_global = kir_op_info(instruction.op)->purity == KIR_PURE && !instruction.operand_count;
  DraftValue value = {k->code.count, is_global ? 0 : k->block, 0};
  if (instruction.result_count) {
    instruction.result = k->values.count;
    value.bound = draft_bound(k, &instruction);
  }
  for (int i = 0; i < instruction.result_count; i++) {
    LIST_PUSH(k->arena, &k->values, value);
    LIST_PUSH(k->arena, &k->kernel->values, instruction.type);
  }
  instruction.operands = arena_copy(k->arena, instruction.operands, (size_t)instruction.operand_count * sizeof(Val));
  LIST_PUSH(k->arena, &k->code, instruction);
  return instruction.result;
}

static Val build_pure(KirBuilder *k, const KirInstruction *instruction) {
  CHECK(instruction->result_count == 1 && instruction->operand_count <= MAX_PURE_OPERANDS);
  Val value = kir_can_fold(instruction->op) ? draft_simplify(k, instruction) : 0;
  if (value) return value;
  struct {
    int64_t fields[MAX_PURE_FIELDS];
    int32_t op, type;
    Val operands[MAX_PURE_OPERANDS + 1];
  } key = {{0}, instruction->op, instruction->type, {0}};
  const KirField *fields = kir_fields(instruction->op);
  for (int i = 0; fields[i].name; i++) {
    CHECK(i < MAX_PURE_FIELDS);
    key.fields[i] = kir_field_value(instruction, &fields[i]);
  }
  for (int i = 0; i < instruction->operand_count; i++) key.operands[i] = instruction->operands[i];
  const Val *known = table_get(&k->pure_values, &key, sizeof key);
  if (known && is_visible(k, *known)) return *known;
  value = append(k, *instruction);
  table_put(k->arena, &k->pure_values, &key, sizeof key, arena_copy(k->arena, &value, sizeof value));
  return value;
}

static void open_block(KirBuilder *k) {
  DraftBlock block = {k->block, k->blocks.items[k->block].depth + 1, true};
  k->block = k->blocks.count;
  LIST_PUSH(k->arena, &k->blocks, block);
}

static void close_block(KirBuilder *k) {
  if (!k->block) fail(ERROR_INTERNAL, "internal error in kernel %s: no block is open", k->kernel->name);
  k->blocks.items[k->block].is_open = false;
  k->block = k->blocks.items[k->block].parent;
}

static Val take_operand(KirBuilder *k, KirOp op, int place, Val value) {
  char rule = kir_operand_rule(op, place);
  KirType type = k_type(k, value);
  if (value ? !is_visible(k, value) : rule != 'm' && rule != 'o')
    fail(ERROR_INTERNAL, "internal error in kernel %s: operand %d of %s %s", k->kernel->name, place,
         kir_op_info(op)->name, value ? "comes from a block that has ended" : "is missing");
  int64_t bits;
  if (rule == 'm' && k_is_const(k, value, &bits) && bits) return 0;
  return rule == 'w' && type == KIR_F32 ? k_convert(k, KIR_BITCAST, KIR_I32, value) : value;
}

static void move_constant_to_displacement(KirBuilder *k, Val *index, KirAccess *access) {
  Val rest;
  int64_t constant = draft_split(k, *index, &rest), displacement = access->displacement + constant * access->scale;
  if (displacement < -LARGEST_DISPLACEMENT || displacement > LARGEST_DISPLACEMENT) return;
  *index = rest ? rest : k_int(k, 0);
  access->displacement = displacement;
}

static bool has_address(KirOp op) { return !strncmp(kir_op_info(op)->operands, "im", 2); }

Val kir_emit(KirBuilder *k, KirOp op, KirType type, int result_count, int operand_count, const Val *operands,
             const KirAttributes *attributes) {
  Val taken[16];
  CHECK(operand_count <= COUNT_OF(taken));
  KirInstruction instruction = {op, type, 0, result_count, operand_count, taken, {0}};
  if (attributes) instruction.attributes = *attributes;
  for (int i = 0; i < operand_count; i++) taken[i] = take_operand(k, op, i, operands[i]);
  if (op == KIR_CONST) instruction.attributes.bits = (int64_t)kir_truncate(type, (uint64_t)instruction.attributes.bits);
  if (kir_op_info(op)->purity == KIR_PURE) return build_pure(k, &instruction);
  if (has_address(op)) {
    CHECK(operand_count >= 2 && k_type(k, taken[0]) == KIR_I32);
    move_constant_to_displacement(k, &taken[0], &instruction.attributes.access);
  }
  if (op == KIR_ELSE || op == KIR_END) close_block(k);
  if (kir_opens_block(op) || op == KIR_ELSE) open_block(k);
  return append(k, instruction);
}

void k_effect(KirBuilder *k, KirOp op, int operand_count, const Val *operands, const KirAttributes *attributes) {
  kir_emit(k, op, KIR_VOID, 0, operand_count, operands, attributes);
}

void k_do(KirBuilder *k, KirOp op) { k_effect(k, op, NO_OPERANDS, NO_ATTRIBUTES); }

Val k_int(KirBuilder *k, int64_t value) { return k_integer(k, KIR_I32, value); }

static Val constant(KirBuilder *k, KirType type, int64_t bits) {
  return kir_emit(k, KIR_CONST, type, 1, NO_OPERANDS, ATTRIBUTES(.bits = bits));
}

Val k_integer(KirBuilder *k, KirType type, int64_t value) {
  if (kir_is_float(type)) return constant(k, type, (int64_t)kir_real_bits(type, (double)value));
  return constant(k, type, type == KIR_BOOL ? value != 0 : value);
}

Val k_real(KirBuilder *k, KirType type, double value) {
  CHECK(kir_is_float(type));
  return constant(k, type, (int64_t)kir_real_bits(type, value));
}

Val k_param(KirBuilder *k, KirType type) {
  LIST_PUSH(k->arena, &k->kernel->params, type);
  return kir_emit(k, KIR_PARAM, type, 1, NO_OPERANDS, ATTRIBUTES(.param = k->kernel->params.count - 1));
}

Val k_thread(KirBuilder *k) { return kir_emit(k, KIR_THREAD, KIR_I32, 1, NO_OPERANDS, NO_ATTRIBUTES); }
Val k_group(KirBuilder *k, int axis) {
  return kir_emit(k, KIR_GROUP, KIR_I32, 1, NO_OPERANDS, ATTRIBUTES(.axis = axis));
}

Val k_unary(KirBuilder *k, KirOp op, Val x) { return kir_emit(k, op, k_type(k, x), 1, OPERANDS(x), NO_ATTRIBUTES); }

Val k_binary(KirBuilder *k, KirOp op, Val a, Val b) {
  char result = kir_op_info(op)->result;
  KirType type = result == 'b' ? KIR_BOOL : result == 'l' ? KIR_I64 : k_type(k, a);
  return kir_emit(k, op, type, 1, OPERANDS(a, b), NO_ATTRIBUTES);
}

Val k_with(KirBuilder *k, KirOp op, Val a, int64_t b) {
  return k_binary(k, op, a, k_integer(k, kir_operand_rule(op, 1) == 'i' ? KIR_I32 : k_type(k, a), b));
}

Val k_fma(KirBuilder *k, Val a, Val b, Val c) {
  return kir_emit(k, KIR_FMA, k_type(k, a), 1, OPERANDS(a, b, c), NO_ATTRIBUTES);
}

Val k_select(KirBuilder *k, Val condition, Val if_true, Val if_false) {
  return kir_emit(k, KIR_SELECT, k_type(k, if_true), 1, OPERANDS(condition, if_true, if_false), NO_ATTRIBUTES);
}

Val k_convert(KirBuilder *k, KirOp op, KirType type, Val x) {
  return kir_emit(k, op, type, 1, OPERANDS(x), NO_ATTRIBUTES);
}

Val k_pack_halves(KirBuilder *k, DType type, Val low, Val high) {
  return kir_emit(k, KIR_PACK_HALVES, KIR_I32, 1, OPERANDS(low, high), ATTRIBUTES(.packed.type = type));
}

Val k_unpack_half(KirBuilder *k, DType type, Val word, int half) {
  return kir_emit(k, KIR_UNPACK_HALF, KIR_F32, 1, OPERANDS(word), ATTRIBUTES(.packed = {.type = type, .half = half}));
}

Val k_both(KirBuilder *k, Val mask_a, Val mask_b) {
  return !mask_a ? mask_b : !mask_b ? mask_a : k_binary(k, KIR_AND, mask_a, mask_b);
}

Var k_variables(KirBuilder *k, KirType type, int count) {
  Var first = k->kernel->variables.count;
  for (int i = 0; i < count; i++) LIST_PUSH(k->arena, &k->kernel->variables, type);
  return first;
}

Val k_get(KirBuilder *k, Var variable) {
  CHECK(variable >= 0 && variable < k->kernel->variables.count);
  return kir_emit(k, KIR_GET, k->kernel->variables.items[variable], 1, NO_OPERANDS, ATTRIBUTES(.variable = variable));
}

void k_set(KirBuilder *k, Var variable, Val value) {
  k_effect(k, KIR_SET, OPERANDS(value), ATTRIBUTES(.variable = variable));
}

Val k_for(KirBuilder *k, Val first, Val end, Val step) {
  return kir_emit(k, KIR_FOR, k_type(k, first), 1, OPERANDS(first, end, step), NO_ATTRIBUTES);
}

void k_if(KirBuilder *k, Val condition) { k_effect(k, KIR_IF, OPERANDS(condition), NO_ATTRIBUTES); }
void k_else(KirBuilder *k) { k_do(k, KIR_ELSE); }
void k_end(KirBuilder *k) { k_do(k, KIR_END); }

int k_shared(KirBuilder *k, int bytes, int alignment) {
  int first = (int)round_up(k->kernel->shared_bytes, alignment);
  k->kernel->shared_bytes = first + bytes;
  return first;
}

static Val load(KirBuilder *k, KirAddress address, int bytes, Val mask, KirLoadKind kind) {
  return kir_emit(k, KIR_LOAD, KIR_I32, MAX(1, bytes / 4), OPERANDS(address.index, mask),
                  ACCESS_AT(address, .bytes = bytes, .load_kind = kind));
}

Val k_load(KirBuilder *k, KirAddress address, int bytes, Val mask) {
  return load(k, address, bytes, mask, KIR_LOAD_PLAIN);
}

Val k_load_streaming(KirBuilder *k, KirAddress address, int bytes, Val mask) {
  return load(k, address, bytes, mask, KIR_LOAD_STREAMING);
}

Val k_load_coherent(KirBuilder *k, KirAddress address, int bytes, Val mask) {
  return load(k, address, bytes, mask, KIR_LOAD_COHERENT);
}

Val k_load_at_start(KirBuilder *k, KirAddress address, KirType type) {
  int block = k->block;
  k->block = 0;
  Val value = k_load(k, address, type == KIR_I64 ? 8 : 4, 0);
  LIST_PUSH(k->arena, &k->opening, k->values.items[value].instruction);
  if (type == KIR_I64) value = kir_emit(k, KIR_JOIN_WORDS, type, 1, OPERANDS(value, value + 1), NO_ATTRIBUTES);
  k->block = block;
  return value;
}

void k_store(KirBuilder *k, KirAddress address, int bytes, const Val *words, Val mask) {
  CHECK(bytes <= 16);
  if (k_is_const(k, mask, NULL) && !k->values.items[mask].bound) return;
  Val operands[6] = {address.index, mask};
  int count = MAX(1, bytes / 4);
  memcpy(operands + 2, words, (size_t)count * sizeof *words);
  k_effect(k, KIR_STORE, 2 + count, operands, ACCESS_AT(address, .bytes = bytes));
}

Val k_atomic(KirBuilder *k, KirAtomic op, KirAddress address, Val value, Val mask) {
  return kir_emit(k, KIR_ATOMIC, KIR_I32, 1, OPERANDS(address.index, mask, value),
                  ACCESS_AT(address, .bytes = 4, .atomic = op));
}

void k_prefetch(KirBuilder *k, KirAddress address, Val mask) {
  k_effect(k, KIR_PREFETCH, OPERANDS(address.index, mask), ACCESS_AT(address, .bytes = 1));
}

void k_copy_async(KirBuilder *k, Val shared_byte, KirAddress from, int bytes, Val mask) {
  k_effect(k, KIR_COPY_ASYNC, OPERANDS(from.index, mask, shared_byte), ACCESS_AT(from, .bytes = bytes));
}

// Reads from `lane`, or without one from the lane that differs by `lane_mask`.
static Val shuffle_word(KirBuilder *k, Val word, Val lane, int lane_mask) {
  if (lane) return kir_emit(k, KIR_SHUFFLE, k_type(k, word), 1, OPERANDS(word, lane), NO_ATTRIBUTES);
  return kir_emit(k, KIR_SHUFFLE_XOR, k_type(k, word), 1, OPERANDS(word), ATTRIBUTES(.lane_mask = lane_mask));
}

static Val shuffle(KirBuilder *k, Val value, Val lane, int lane_mask) {
  KirType type = k_type(k, value);
  if (k_is_const(k, value, NULL)) return value;
  if (kir_type_bits(type) == 32) return shuffle_word(k, value, lane, lane_mask);
  if (type == KIR_BOOL)
    return k_with(k, KIR_NE, shuffle_word(k, k_convert(k, KIR_CONVERT, KIR_I32, value), lane, lane_mask), 0);
  Val bits = k_convert(k, KIR_BITCAST, KIR_I64, value);
  Val low = shuffle_word(k, k_convert(k, KIR_CONVERT, KIR_I32, bits), lane, lane_mask);
  Val high = shuffle_word(k, k_convert(k, KIR_CONVERT, KIR_I32, k_with(k, KIR_USHR, bits, 32)), lane, lane_mask);
  return k_convert(k, KIR_BITCAST, type, k_binary(k, KIR_JOIN_WORDS, low, high));
}

Val k_shuffle_xor(KirBuilder *k, Val value, int lane_mask) { return shuffle(k, value, 0, lane_mask); }
Val k_shuffle(KirBuilder *k, Val value, Val lane) { return shuffle(k, value, lane, 0); }

Val k_reduce_lanes(KirBuilder *k, KirOp op, Val value, int first_distance, int end_distance) {
  for (int distance = first_distance; distance < end_distance; distance *= 2)
    value = k_binary(k, op, value, k_shuffle_xor(k, value, distance));
  return value;
}

Val k_any(KirBuilder *k, Val condition) {
  return kir_emit(k, KIR_ANY, KIR_BOOL, 1, OPERANDS(condition), NO_ATTRIBUTES);
}
