// Compiles a body into instructions.
#include "device/cpu/tile_program.h"

#include <string.h>

#include "device/cpu/idioms.h"

typedef struct TileCompiler {
  Arena *arena;
  const Simd *simd;
  TileProgram *program;
  int *values; // the instruction of each expression
  Table known; // the instruction of each Dim and product compiled so far
} TileCompiler;

static Instruction *instruction_at(const TileCompiler *compiler, int number) {
  return &compiler->program->instructions.items[number];
}

static unsigned directions_of(const TileCompiler *compiler, unsigned axes) {
  Tiling tiling = compiler->program->tiling;
  axes &= (1U << compiler->program->body->axis_count) - 1;
  return (axes >> tiling.x_axis & 1U ? VARIES_ACROSS : 0) | (axes >> tiling.y_axis & 1U ? VARIES_DOWN : 0);
}

static int emit(TileCompiler *compiler, Instruction instruction, int count, const int *operands) {
  if (count > 0 && operands[count - 1] == NO_OPERAND) count--;
  instruction.operand_count = count;
  instruction.operands = arena_copy(compiler->arena, operands, (size_t)count * sizeof *operands);
  int varying = 0;
  for (int i = 0; i < count; i++) {
    const Instruction *operand = instruction_at(compiler, operands[i]);
    instruction.level = MAX(instruction.level, operand->level);
    instruction.varies |= operand->varies;
    instruction.axes |= operand->axes;
    instruction.is_tabled |= operand->is_tabled;
    varying += operand->varies != 0;
  }
  instruction.axes |= FIRST_TILE;
  if (instruction.code == OP_REDUCE) instruction.axes = ~compiler->program->body->row_axes;
  if (instruction.code == OP_ACCUMULATOR || instruction.code >= OP_STORE) instruction.axes = ~0U;
  if (instruction.code == OP_REDUCE) instruction.varies = directions_of(compiler, ~compiler->program->body->row_axes);
  if (instruction.code != OP_SUM) instruction.is_tabled |= varying > (instruction.code == OP_PRODUCT);
  instruction.level += instruction.code == OP_REDUCE;
  LIST_PUSH(compiler->arena, &compiler->program->instructions, instruction);
  return compiler->program->instructions.count - 1;
}

static int recall(const TileCompiler *compiler, int64_t constant, const void *address) {
  int64_t key[] = {constant, (int64_t)(uintptr_t)address};
  const int *number = table_get(&compiler->known, key, sizeof key);
  return number ? *number : NO_OPERAND;
}

static int remember(TileCompiler *compiler, int64_t constant, const void *address, int number) {
  int64_t key[] = {constant, (int64_t)(uintptr_t)address};
  table_put(compiler->arena, &compiler->known, key, sizeof key, arena_copy(compiler->arena, &number, sizeof number));
  return number;
}

static int compile_dim(TileCompiler *compiler, Dim dim);

static int compile_atom(TileCompiler *compiler, const DimAtom *atom) {
  int number = recall(compiler, 0, atom);
  if (number != NO_OPERAND) return number;
  if (!atom->has_index) return compile_dim(compiler, dim_of_atom(atom));
  CHECK(atom->kind != ATOM_INDEX);
  int operands[2];
  operands[0] = compile_dim(compiler, atom->a);
  operands[1] = compile_dim(compiler, atom->b);
  Opcode code = opcode_of_atom(atom);
  return remember(compiler, 0, atom, emit(compiler, (Instruction){.code = code}, 2, operands));
}

static int compile_product(TileCompiler *compiler, const DimProduct *product) {
  int number = recall(compiler, 0, product);
  if (number != NO_OPERAND) return number;
  number = compile_atom(compiler, product->atoms[0]);
  for (int i = 1; i < product->count; i++) {
    int factor = compile_atom(compiler, product->atoms[i]);
    number = emit(compiler, (Instruction){.code = OP_PRODUCT}, 2, (int[]){number, factor});
  }
  return remember(compiler, 0, product, number);
}

static int compile_sum(TileCompiler *compiler, Dim dim) {
  int count = dim.sum->count, *terms = NEW(compiler->arena, int, count);
  Instruction sum = {.code = OP_SUM, .sum = {dim.constant, NEW(compiler->arena, int64_t, count)}};
  for (int i = 0; i < count; i++) {
    terms[i] = compile_product(compiler, dim.sum->terms[i].product);
    sum.sum.factors[i] = dim.sum->terms[i].factor;
  }
  return dim_as_atom(dim) ? terms[0] : emit(compiler, sum, count, terms);
}

static int compile_dim(TileCompiler *compiler, Dim dim) {
  int number = recall(compiler, dim.constant, dim.sum);
  if (number != NO_OPERAND) return number;
  if (dim_has_index(dim))
    number = compile_sum(compiler, dim);
  else
    number = emit(compiler, (Instruction){.code = OP_SIZE, .dim = dim}, 0, NULL);
  return remember(compiler, dim.constant, dim.sum, number);
}

static int emit_literal(TileCompiler *compiler, DType type, Scalar value) {
  Instruction literal = {.code = OP_LITERAL, .size = dtype_size(held_type(type))};
  scalar_store(held_type(type), literal.literal, 0, value);
  return emit(compiler, literal, 0, NULL);
}

static int emit_kernel(TileCompiler *compiler, Operation operation, int size, int count, const int *operands) {
  Instruction map = {.code = OP_MAP, .size = size, .map = {.operation = operation}};
  return emit(compiler, map, count, operands);
}

static int emit_operation(TileCompiler *compiler, MapOp op, DType type, DType operand_type, const int *operands) {
  Operation operation = operation_choose(compiler->simd, op, type, operand_type);
  return emit_kernel(compiler, operation, dtype_size(held_type(type)), map_op_arity(op), operands);
}

// From elements as a buffer holds them to the held type.
static int widen(TileCompiler *compiler, int raw, DType type) {
  if (held_type(type) == type) return raw;
  int held = emit_kernel(compiler, (Operation){.kernel = compiler->simd->widen[type]}, 4, 1, &raw);
  instruction_at(compiler, held)->map.widened = type;
  return held;
}

static int narrow(TileCompiler *compiler, int held, DType type) {
  if (held_type(type) == type) return held;
  const Instruction *source = instruction_at(compiler, held);
  if (source->code == OP_MAP && source->map.widened == type) return source->operands[0];
  return emit_kernel(compiler, (Operation){.kernel = compiler->simd->narrow[type]}, dtype_size(type), 1, &held);
}

// Wraps a narrow integer, or rounds a half.
static int confine(TileCompiler *compiler, int held, DType type) {
  return widen(compiler, narrow(compiler, held, type), type);
}

// The bytes that a value was widened from, or a literal, whose first byte is its value; or else NO_OPERAND.
static int as_bytes(const TileCompiler *compiler, int value, DType type) {
  const Instruction *source = instruction_at(compiler, value);
  if (source->code == OP_MAP && source->map.widened == type) return source->operands[0];
  return source->code == OP_LITERAL ? value : NO_OPERAND;
}

static int emit_byte_kernel(TileCompiler *compiler, MapOp op, DType from, const int *bytes) {
  MapKernel kernel = byte_kernel(compiler->simd, op, from);
  return emit_kernel(compiler, (Operation){.kernel = kernel}, 1, map_op_arity(op), bytes);
}

static int byte_literal(TileCompiler *compiler, int64_t value) {
  return emit_literal(compiler, DT_U8, (Scalar){.integer = value});
}

// A true byte in memory may be other than 1.
static int limit_to_one(TileCompiler *compiler, int bytes) {
  return emit_byte_kernel(compiler, MAP_MIN, DT_U8, (int[]){bytes, byte_literal(compiler, 1)});
}

static bool is_one_byte(DType type) { return dtype_is_byte(type) || type == DT_BOOL; }

// An operation on values that lie in memory as bytes needs none to be widened.
static int emit_on_bytes(TileCompiler *compiler, MapOp op, DType type, DType from, const int *operands) {
  bool is_sign_change = from == DT_I8 && (op == MAP_NEG || op == MAP_ABS),
       is_cast = op == MAP_CAST && is_one_byte(type);
  if (!is_one_byte(from) || !(compiler->simd->bytes[op] || is_sign_change || is_cast)) return NO_OPERAND;
  int bytes[3] = {0};
  for (int i = op == MAP_SELECT; i < map_op_arity(op); i++) {
    bytes[i] = as_bytes(compiler, operands[i], from);
    if (bytes[i] == NO_OPERAND) return NO_OPERAND;
    if (from == DT_BOOL && instruction_at(compiler, bytes[i])->code == OP_LOAD)
      bytes[i] = limit_to_one(compiler, bytes[i]);
  }
  if (op == MAP_SELECT) bytes[0] = narrow(compiler, operands[0], DT_BOOL);
  if (is_cast) return widen(compiler, type == DT_BOOL ? limit_to_one(compiler, bytes[0]) : bytes[0], type);
  if (!is_sign_change) return widen(compiler, emit_byte_kernel(compiler, op, from, bytes), type);
  bytes[1] = emit_byte_kernel(compiler, MAP_SUB, from, (int[]){byte_literal(compiler, 0), bytes[0]});
  return widen(compiler, op == MAP_NEG ? bytes[1] : emit_byte_kernel(compiler, MAP_MAX, from, bytes), type);
}

static int negate_truth(TileCompiler *compiler, int truth) {
  int operands[] = {truth, emit_literal(compiler, DT_BOOL, (Scalar){.integer = 1})};
  int value = emit_on_bytes(compiler, MAP_XOR, DT_BOOL, DT_BOOL, operands);
  return value != NO_OPERAND ? value : emit_operation(compiler, MAP_XOR, DT_BOOL, DT_BOOL, operands);
}

static int change_held_type(TileCompiler *compiler, int value, DType from, DType to) {
  if (held_type(from) == held_type(to)) return value;
  const Instruction *source = instruction_at(compiler, value);
  bool is_position = source->code == OP_INDEX && source->size == 8 && !source->is_tabled;
  if (is_position && (held_type(to) == DT_I32 || to == DT_U32))
    return emit(compiler, (Instruction){.code = OP_INDEX, .size = 4}, 1, source->operands);
  // The kernels go by way of int64 or float64 where that changes no result.
  bool is_whole = !dtype_is_float(from) && !dtype_is_coded(from), to_whole = !dtype_is_float(to) && !dtype_is_coded(to);
  if (is_whole && to_whole && (from == DT_U64 || to == DT_U64))
    return change_held_type(compiler, value, from == DT_U64 ? DT_I64 : from, to == DT_U64 ? DT_I64 : to);
  if (from == DT_U32 && to == DT_F64)
    return change_held_type(compiler, change_held_type(compiler, value, from, DT_I64), DT_I64, to);
  if (from == DT_F64 && to == DT_U32) {
    value = change_held_type(compiler, value, from, DT_I64);
    for (MapOp op = MAP_MIN; op <= MAP_MAX; op++) {
      int bound = emit_literal(compiler, DT_I64, (Scalar){.integer = op == MAP_MIN ? UINT32_MAX : 0});
      value = emit_operation(compiler, op, DT_I64, DT_I64, (int[]){value, bound});
    }
    return change_held_type(compiler, value, DT_I64, to);
  }
  if ((is_whole && dtype_is_half(to)) || (held_type(from) == DT_F32 && to == DT_U64))
    return change_held_type(compiler, change_held_type(compiler, value, from, DT_F64), DT_F64, to);
  return emit_operation(compiler, MAP_CAST, to, from, &value);
}

static int compile_cast(TileCompiler *compiler, int value, DType from, DType to) {
  if (dtype_is_half(to) && dtype_size(from) < 4) {
    value = change_held_type(compiler, value, from, DT_F32);
    from = DT_F32;
  }
  if (from == DT_BOOL && !dtype_is_half(to)) return change_held_type(compiler, value, from, to);
  if (to != DT_BOOL) return confine(compiler, change_held_type(compiler, value, from, to), to);
  int zero = emit_literal(compiler, from, (Scalar){0});
  return negate_truth(compiler, emit_operation(compiler, MAP_EQ, DT_BOOL, from, (int[]){value, zero}));
}

static bool may_overflow(MapOp op, DType type) {
  bool grows = op == MAP_NEG || op == MAP_NOT || op == MAP_ADD || op == MAP_SUB || op == MAP_MUL || op == MAP_SHL;
  return grows && !dtype_is_float(type);
}

static bool is_float_map(const Expr *expr, MapOp op) {
  return expr->kind == EXPR_MAP && expr->op == op && expr->type == DT_F32;
}

static bool is_bounded_by(const Expr *expr, MapOp op, double bound) {
  return is_float_map(expr, op) && expr->operands[1]->kind == EXPR_LITERAL && expr->operands[1]->literal.real == bound;
}

// Emits the chain that quantises to bytes (divide, round, add, clamp, cast) as one instruction with the same results.
// Returns NO_OPERAND if the cast does not end such a chain.
static int compile_quantize(TileCompiler *compiler, const Expr *cast) {
  int low = cast->type == DT_I8 ? INT8_MIN : 0;
  const Expr *capped = cast->operands[0];
  if (!dtype_is_byte(cast->type) || !is_bounded_by(capped, MAP_MIN, low + UINT8_MAX) ||
      !is_bounded_by(capped->operands[0], MAP_MAX, low))
    return NO_OPERAND;
  const Expr *level = capped->operands[0]->operands[0];
  const Expr *rounded = is_float_map(level, MAP_ADD) ? level->operands[0] : level;
  if (!is_float_map(rounded, MAP_ROUND)) return NO_OPERAND;
  const Expr *scaled = rounded->operands[0];
  bool divides = is_float_map(scaled, MAP_DIV);
  int operands[3] = {compiler->values[(divides ? scaled->operands[0] : scaled)->id]};
  operands[1] =
      divides ? compiler->values[scaled->operands[1]->id] : emit_literal(compiler, DT_F32, (Scalar){.real = 1});
  operands[2] =
      rounded != level ? compiler->values[level->operands[1]->id] : emit_literal(compiler, DT_F32, (Scalar){0});
  MapKernel kernel = low ? compiler->simd->quantize_i8 : compiler->simd->quantize_u8;
  return widen(compiler, emit_kernel(compiler, (Operation){.kernel = kernel}, 1, 3, operands), cast->type);
}

enum { MAX_BOUNDS = 8 };

// Sorts the terms of a conjunction into the load's bounds, which cost nothing for each element, and its mask.
static void add_conditions(TileCompiler *compiler, const Expr *condition, Instruction *load, int *operands, int *mask) {
  if (condition->kind == EXPR_MAP && condition->op == MAP_AND) {
    for (int i = 0; i < 2; i++) add_conditions(compiler, condition->operands[i], load, operands, mask);
    return;
  }
  int value = compiler->values[condition->id];
  const Instruction *test = instruction_at(compiler, value);
  if (test->code == OP_IN_RANGE && load->memory.bound_count < MAX_BOUNDS && test->varies != VARIES_BOTH &&
      !instruction_at(compiler, test->operands[0])->is_tabled && !instruction_at(compiler, test->operands[1])->varies)
    memcpy(&operands[1 + 2 * load->memory.bound_count++], test->operands, 2 * sizeof *operands);
  else
    *mask = *mask == NO_OPERAND ? value : emit_operation(compiler, MAP_AND, DT_BOOL, DT_BOOL, (int[]){*mask, value});
}

static int column_step(const TileCompiler *compiler, Dim index) {
  Dim step, rest, column = compiler->program->body->axes[compiler->program->tiling.x_axis].variable;
  bool is_linear = dim_as_atom(column) && dim_split_linear(index, column, &step, &rest);
  return is_linear && (dim_is(step, 1) || dim_is(step, 2)) ? (int)step.constant : 0;
}

static int compile_load(TileCompiler *compiler, const Expr *expr, Scalar fill) {
  DType type = expr->buffer->type;
  Instruction load = {.code = OP_LOAD, .size = dtype_size(type), .memory = {.buffer = expr->buffer, .source = expr}};
  load.memory.step = column_step(compiler, expr->index);
  scalar_store(type, load.memory.fill, 0, fill);
  int operands[2 * MAX_BOUNDS + 2] = {compile_dim(compiler, expr->index)}, mask = NO_OPERAND;
  if (expr->mask) add_conditions(compiler, expr->mask, &load, operands, &mask);
  operands[1 + 2 * load.memory.bound_count] = mask;
  int raw = emit(compiler, load, 2 + 2 * load.memory.bound_count, operands);
  return change_held_type(compiler, widen(compiler, raw, type), type, expr->type);
}

// Whether each term of the conjunction `part` is one of `whole`, which may be NULL.
static bool implies(const Expr *whole, const Expr *part) {
  if (!whole || whole == part) return whole;
  if (part->kind == EXPR_MAP && part->op == MAP_AND)
    return implies(whole, part->operands[0]) && implies(whole, part->operands[1]);
  return whole->kind == EXPR_MAP && whole->op == MAP_AND &&
         (implies(whole->operands[0], part) || implies(whole->operands[1], part));
}

// Whether it only puts a number where a load's mask is false, as padding does.
static bool pads_load(const Expr *select) {
  const Expr *load = select->operands[1], *fill = select->operands[2];
  if (load->kind != EXPR_LOAD || fill->kind != EXPR_LITERAL || !implies(load->mask, select->operands[0])) return false;
  bool has_same_mask =
      implies(select->operands[0], load->mask) && load->type == load->buffer->type && !dtype_is_half(load->type);
  return has_same_mask || !fill->literal.integer;
}

static int compile_expr(TileCompiler *compiler, const Expr *expr);

static int compile_idiom(TileCompiler *compiler, const Idiom *idiom, DType type) {
  int operands[MAX_MAP_OPERANDS], count = 0;
  for (; count < idiom->operand_count; count++) {
    const Expr *operand = idiom->operands[count];
    int held = operand->id == NEW_EXPR ? compile_expr(compiler, operand) : compiler->values[operand->id];
    operands[count] = narrow(compiler, held, operand->type);
  }
  if (idiom->constants.size)
    operands[count++] = emit(compiler, (Instruction){.code = OP_CONSTANTS, .constants = idiom->constants}, 0, NULL);
  return widen(compiler, emit_kernel(compiler, (Operation){.kernel = idiom->kernel}, dtype_size(type), count, operands),
               type);
}

// With their top bits flipped, unsigned integers order as signed ones do.
static int flip_sign(TileCompiler *compiler, int value, DType type) {
  int bit = emit_literal(compiler, type, map_op_identity(MAP_MAX, type));
  return emit_operation(compiler, MAP_XOR, type, type, (int[]){value, bit});
}

static int compile_unsigned_order(TileCompiler *compiler, MapOp op, DType from, const int *operands) {
  DType type = from == DT_U32 ? DT_I32 : DT_I64;
  bool compares = op == MAP_LT || op == MAP_LE;
  int flipped[2];
  for (int i = 0; i < 2; i++) flipped[i] = flip_sign(compiler, operands[i], type);
  int value = emit_operation(compiler, op, compares ? DT_BOOL : type, type, flipped);
  return compares ? value : flip_sign(compiler, value, type);
}

static int emit_range_test(TileCompiler *compiler, Dim index, Dim limit) {
  int operands[2];
  operands[0] = compile_dim(compiler, index);
  operands[1] = compile_dim(compiler, limit);
  return emit(compiler, (Instruction){.code = OP_IN_RANGE, .size = 4}, 2, operands);
}

// Comparing a position with a number, as a diagonal or a triangle does, is a range test, which spells no positions out.
// Returns NO_OPERAND for any other map.
static int compile_position_test(TileCompiler *compiler, const Expr *expr) {
  const int64_t far = INT64_C(1) << 60;
  if (expr->op != MAP_EQ && expr->op != MAP_LT && expr->op != MAP_LE) return NO_OPERAND;
  bool is_second = expr->operands[1]->kind == EXPR_INDEX;
  const Expr *position = expr->operands[is_second], *number = expr->operands[!is_second];
  if (position->kind != EXPR_INDEX || number->kind != EXPR_LITERAL ||
      number->literal.integer != (int32_t)number->literal.integer ||
      instruction_at(compiler, compile_dim(compiler, position->index))->is_tabled)
    return NO_OPERAND;
  if (dim_low(position->index) < -far / 2 || dim_high(position->index) > far / 2) return NO_OPERAND;
  int64_t first = number->literal.integer;
  if (expr->op != MAP_EQ) first += is_second ? expr->op == MAP_LT : (expr->op == MAP_LE) - far;
  return emit_range_test(compiler, dim_plus(position->index, -first), dim_const(expr->op == MAP_EQ ? 1 : far));
}

static int compile_map(TileCompiler *compiler, const Expr *expr) {
  Idiom idiom = idiom_match(compiler->arena, compiler->simd, expr);
  if (idiom.kernel) return compile_idiom(compiler, &idiom, expr->type);
  int arity = map_op_arity(expr->op), operands[3] = {0};
  CHECK(arity >= 1 && arity <= COUNT_OF(operands));
  for (int i = 0; i < arity; i++) operands[i] = compiler->values[expr->operands[i]->id];
  DType from = expr->operands[arity - 1]->type;
  if (expr->op == MAP_SELECT && pads_load(expr))
    return compile_load(compiler, expr->operands[1], expr->operands[2]->literal);
  int value = expr->op == MAP_CAST ? compile_quantize(compiler, expr) : compile_position_test(compiler, expr);
  if (value == NO_OPERAND) value = emit_on_bytes(compiler, expr->op, expr->type, from, operands);
  if (value != NO_OPERAND) return value;
  if (expr->op == MAP_CAST) return compile_cast(compiler, operands[0], from, expr->type);
  if (expr->op == MAP_BITCAST) return widen(compiler, narrow(compiler, operands[0], from), expr->type);
  if (expr->op == MAP_NOT && from == DT_BOOL) return negate_truth(compiler, operands[0]);
  if (expr->op == MAP_ABS && !dtype_is_float(from) && !dtype_is_signed(from)) return operands[0];
  bool orders = expr->op == MAP_MIN || expr->op == MAP_MAX || expr->op == MAP_LT || expr->op == MAP_LE;
  if (orders && (from == DT_U32 || from == DT_U64)) return compile_unsigned_order(compiler, expr->op, from, operands);
  value = emit_operation(compiler, expr->op, expr->type, from, operands);
  return may_overflow(expr->op, expr->type) ? confine(compiler, value, expr->type) : value;
}

static const RowFold *row_fold(const Simd *simd, DType type, MapOp op) {
  for (const RowFold *fold = simd->row_folds; fold->kernel; fold++)
    if (fold->type == type && fold->op == op) return fold;
  return NULL;
}

static int compile_reduce(TileCompiler *compiler, const Expr *expr) {
  Instruction reduce = {.code = OP_REDUCE, .size = dtype_size(held_type(expr->type))};
  reduce.map.operation = operation_choose(compiler->simd, expr->op, expr->type, expr->type);
  int terms = compiler->values[expr->operands[0]->id];
  bool runs_across = compiler->program->body->row_axes >> compiler->program->tiling.x_axis & 1U;
  const Instruction *source = instruction_at(compiler, terms);
  const RowFold *on_bytes = runs_across && source->code == OP_MAP && dtype_is_byte(source->map.widened)
                                ? row_fold(compiler->simd, source->map.widened, expr->op)
                                : NULL;
  reduce.map.fold = on_bytes ? on_bytes : row_fold(compiler->simd, held_type(expr->type), expr->op);
  int value = emit(compiler, reduce, 1, on_bytes ? source->operands : &terms);
  return may_overflow(expr->op, expr->type) ? confine(compiler, value, expr->type) : value;
}

static int mask_of(const TileCompiler *compiler, const Expr *expr) {
  return expr->mask ? compiler->values[expr->mask->id] : NO_OPERAND;
}

static int compile_bind(TileCompiler *compiler, const Expr *expr) {
  const Expr *source = expr->operands[0];
  int value = compiler->values[source->id];
  if (held_type(source->type) != DT_I32) value = change_held_type(compiler, value, source->type, DT_I64);
  int operands[] = {value, compile_dim(compiler, expr->limit), mask_of(compiler, expr)};
  int number = emit(compiler, (Instruction){.code = OP_BIND}, 3, operands);
  const DimAtom *variable = dim_as_atom(expr->index);
  return variable ? remember(compiler, 0, variable, number) : number;
}

static int compile_expr(TileCompiler *compiler, const Expr *expr) {
  switch (expr->kind) {
  case EXPR_LITERAL: return emit_literal(compiler, expr->type, expr->literal);
  case EXPR_INDEX:
    return emit(compiler, (Instruction){.code = OP_INDEX, .size = 8}, 1, (int[]){compile_dim(compiler, expr->index)});
  case EXPR_IN_RANGE: return emit_range_test(compiler, expr->index, expr->limit);
  case EXPR_LOAD: return compile_load(compiler, expr, (Scalar){0});
  case EXPR_MAP: return compile_map(compiler, expr);
  case EXPR_REDUCE: return compile_reduce(compiler, expr);
  case EXPR_ACCUMULATOR:
    return emit(compiler,
                (Instruction){.code = OP_ACCUMULATOR, .size = expr->type == DT_F64 ? 8 : 4, .varies = VARIES_BOTH}, 0,
                NULL);
  default: return compile_bind(compiler, expr);
  }
}

static int keep_bits(TileCompiler *compiler, int value, int bits) {
  int mask = emit_literal(compiler, DT_I32, (Scalar){.integer = bits});
  return emit_operation(compiler, MAP_AND, DT_I32, DT_I32, (int[]){value, mask});
}

static void compile_bias(TileCompiler *compiler, const Expr *bias) {
  int value = compiler->values[bias->id], scores = compile_expr(compiler, &(Expr){.kind = EXPR_ACCUMULATOR});
  if (bias->type == DT_I32) {
    int replaces = keep_bits(compiler, value, BIAS_REPLACES), zero = emit_literal(compiler, DT_F32, (Scalar){0});
    scores = emit_operation(compiler, MAP_SELECT, DT_F32, DT_F32, (int[]){replaces, zero, scores});
    value = keep_bits(compiler, value, ~BIAS_REPLACES);
  }
  emit(compiler, (Instruction){.code = OP_SUM_TO_ACCUMULATOR}, 2, (int[]){scores, value});
}

bool body_reads(const Body *body, const Buffer *buffer) {
  for (int i = 0; i < body->exprs.count; i++)
    if (body->exprs.items[i]->kind == EXPR_LOAD && body->exprs.items[i]->buffer == buffer) return true;
  return false;
}

static void compile_store(TileCompiler *compiler, const Store *store) {
  DType type = store->buffer->type;
  int index = compile_dim(compiler, store->index);
  int held = change_held_type(compiler, compiler->values[store->value->id], store->value->type, type);
  int raw = narrow(compiler, held, type);
  Instruction write = {
      .code = OP_STORE, .size = dtype_size(type), .memory = {.buffer = store->buffer, .combine = store->combine}};
  write.memory.step = column_step(compiler, store->index);
  int number = emit(compiler, write, 2, (int[]){index, raw});
  Instruction *source = instruction_at(compiler, raw);
  if (index < raw && !compiler->program->ordered && !body_reads(compiler->program->body, store->buffer))
    source->store = number;
}

// Indices of stores come first where they can, so that an operation knows where its result is going.
static void compile_body(TileCompiler *compiler, const Body *body) {
  for (int axis = 0; axis < body->axis_count; axis++) {
    const DimAtom *variable = dim_as_atom(body->axes[axis].variable);
    if (!variable) continue;
    Instruction position = {
        .code = OP_AXIS, .varies = directions_of(compiler, 1U << axis), .axes = 1U << axis, .axis = axis};
    remember(compiler, 0, variable, emit(compiler, position, 0, NULL));
  }
  for (int i = 0; i < body->stores.count && !compiler->program->ordered; i++)
    compile_dim(compiler, body->stores.items[i].index);
  for (int i = 0; i < body->exprs.count; i++) compiler->values[i] = compile_expr(compiler, body->exprs.items[i]);
  for (int i = 0; i < body->stores.count; i++) compile_store(compiler, &body->stores.items[i]);
}

static void *copy_items(Arena *arena, const void *items, int count, size_t size) {
  return arena_copy(arena, items, (size_t)count * size);
}

static void renumber(Arena *arena, int **items, int count, const int *numbers) {
  *items = copy_items(arena, *items, count, sizeof **items);
  for (int i = 0; i < count; i++) (*items)[i] = numbers[(*items)[i]];
}

// Moves the instructions that are used out of the compiler's memory. A model may have thousands of programs.
static void keep_program(const TileCompiler *compiler, Arena *arena) {
  TileProgram *program = compiler->program;
  Instruction *kept = NEW(arena, Instruction, program->whole.count);
  int *numbers = NEW(compiler->arena, int, program->instructions.count);
  for (int i = 0; i < program->whole.count; i++) numbers[program->whole.items[i]] = i;
  for (int i = 0; i < program->whole.count; i++) {
    Instruction *own = &kept[i];
    *own = *instruction_at(compiler, program->whole.items[i]);
    own->store = numbers[own->store];
    renumber(arena, &own->operands, own->operand_count, numbers);
    if (own->code == OP_CONSTANTS) own->constants.data = arena_copy(arena, own->constants.data, own->constants.size);
    if (own->code == OP_SUM)
      own->sum.factors = copy_items(arena, own->sum.factors, own->operand_count, sizeof(int64_t));
  }
  program->instructions.items = kept;
  program->instructions.count = program->whole.count;
  renumber(arena, &program->whole.items, program->whole.count, numbers);
  program->passes.items = copy_items(arena, program->passes.items, program->passes.count, sizeof(Pass));
  for (Pass *pass = program->passes.items; pass < program->passes.items + program->passes.count; pass++)
    renumber(arena, &pass->items, pass->count, numbers);
}

typedef struct TileRequest {
  Arena *arena;
  TileCompiler compiler;
  const Expr *bias;
} TileRequest;

static void compile_program(Arena *scratch, void *context) {
  TileRequest *request = context;
  TileCompiler *compiler = &request->compiler;
  compiler->arena = scratch;
  compiler->values = NEW(scratch, int, compiler->program->body->exprs.count);
  compile_body(compiler, compiler->program->body);
  if (request->bias) compile_bias(compiler, request->bias);
  tile_program_schedule(scratch, compiler->simd, compiler->program);
  keep_program(compiler, request->arena);
}

const TileProgram *tile_program_compile(Arena *arena, const Simd *simd, const Body *body, Tiling tiling, bool ordered,
                                        const Expr *bias) {
  TileProgram *program = NEW(arena, TileProgram, 1);
  *program = (TileProgram){.body = body, .tiling = tiling, .ordered = ordered};
  with_scratch_arena(compile_program, &(TileRequest){arena, {.simd = simd, .program = program}, bias});
  return program;
}
