// The builder's rewrites are exact and its order is canonical; the verifier names what is wrong.
#include "kir/builder.h"
#include "kir/ops.h"
#include "target/nvidia.h"
#include "unit.h"

enum { THREADS = 128, POINTS = 24, EXPRESSIONS = 40 };

static KirBuilder *begin(Arena *arena, const char *name) {
  Target target = nvidia_target_named(name);
  KirBuilder *k = kir_begin(arena, arena_copy(arena, &target, sizeof target), "sample", THREADS);
  LIST_PUSH(arena, &kir_kernel(k)->buffers, (KirBuffer){.is_written = true});
  LIST_PUSH(arena, &kir_kernel(k)->buffers, (KirBuffer){0});
  return k;
}

static void keep(KirBuilder *k, Val value) { k_set(k, k_variables(k, k_type(k, value), 1), value); }

static const char *finished_text(Arena *arena, KirBuilder *k) {
  Text text = {.arena = arena};
  kir_verify(kir_finish(k), kir_target(k));
  kir_dump(&text, kir_kernel(k));
  return text_string(&text);
}

static int occurrences(const char *text, const char *words) {
  int count = 0;
  for (; (text = strstr(text, words)); text++) count++;
  return count;
}

static uint64_t next_random(uint64_t *state) { return *state = hash_bytes(*state, "", 0); }

static uint64_t interesting_number(uint64_t *state, KirType type) {
  uint64_t bits = next_random(state), power = (uint64_t)1 << next_random(state) % (uint64_t)kir_type_bits(type);
  const uint64_t choices[] = {bits % 9, bits % 9 * 16, 0 - bits % 9, bits % 1000, power, power - 1, bits % power, bits};
  return kir_truncate(type, choices[next_random(state) % COUNT_OF(choices)]);
}

// A value, and what it must be at each of a few choices of the thread and the param.
typedef struct Expression {
  Val value;
  uint64_t expected[POINTS];
} Expression;

static Expression constant_expression(KirBuilder *k, KirType type, uint64_t bits) {
  Expression result = {k_integer(k, type, (int64_t)bits), {0}};
  for (int point = 0; point < POINTS; point++) result.expected[point] = bits;
  return result;
}

static Expression combine(KirBuilder *k, KirOp op, const Expression *a, const Expression *b) {
  KirType type = k_type(k, a->value);
  Expression result = {k_convert(k, KIR_CONVERT, type, k_binary(k, op, a->value, b->value)), {0}};
  for (int point = 0; point < POINTS; point++)
    result.expected[point] =
        kir_fold(&(KirInstruction){.op = op, .type = type}, type, (uint64_t[]){a->expected[point], b->expected[point]});
  return result;
}

static Expression random_expression(KirBuilder *k, const Expression *earlier, int count, uint64_t *state) {
  static const KirOp OPS[] = {KIR_ADD, KIR_ADD,  KIR_ADD,    KIR_SUB,  KIR_MUL, KIR_MUL,  KIR_DIV,  KIR_UDIV, KIR_UDIV,
                              KIR_REM, KIR_UREM, KIR_UMULHI, KIR_MIN,  KIR_MAX, KIR_UMIN, KIR_UMAX, KIR_AND,  KIR_OR,
                              KIR_XOR, KIR_SHL,  KIR_SHR,    KIR_USHR, KIR_LT,  KIR_LE,   KIR_ULT};
  KirOp op = OPS[next_random(state) % COUNT_OF(OPS)];
  KirType type = k_type(k, earlier->value);
  Expression a = earlier[next_random(state) % (uint64_t)count], b = earlier[next_random(state) % (uint64_t)count];
  if (op >= KIR_SHL && op <= KIR_USHR) {
    b = constant_expression(k, KIR_I32, interesting_number(state, type) % (uint64_t)kir_type_bits(type));
    return combine(k, op, &a, &b);
  }
  if (next_random(state) % 3) b = constant_expression(k, type, interesting_number(state, type));
  return next_random(state) % 5 ? combine(k, op, &a, &b) : combine(k, op, &b, &a);
}

static void check_point(Arena *arena, const KirKernel *kernel, const Expression *all, int point) {
  uint64_t *values = NEW(arena, uint64_t, kernel->values.count);
  for (const KirInstruction *at = kernel->code.items; at < kernel->code.items + kernel->code.count; at++) {
    uint64_t operands[3] = {0};
    for (int i = 0; i < at->operand_count; i++) operands[i] = values[at->operands[i]];
    if (at->op == KIR_SET)
      EXPECT(operands[0] == all[at->attributes.variable].expected[point]);
    else if (kir_can_fold(at->op))
      values[at->result] = kir_fold(at, kernel->values.items[at->operands[0]], operands);
    else
      values[at->result] =
          at->op == KIR_CONST ? (uint64_t)at->attributes.bits : all[at->op == KIR_PARAM].expected[point];
  }
}

static void check_random_kernel(Arena *arena, void *context) {
  uint64_t *state = context;
  KirType type = next_random(state) % 4 ? KIR_I32 : KIR_I64;
  KirBuilder *k = begin(arena, "sm_86");
  Expression all[EXPRESSIONS] = {{k_convert(k, KIR_CONVERT, type, k_thread(k)), {0}}};
  all[1].value = k_param(k, type);
  for (int point = 0; point < POINTS; point++) {
    all[0].expected[point] = point < 2 ? (uint64_t)point * (THREADS - 1) : next_random(state) % THREADS;
    all[1].expected[point] = interesting_number(state, type);
  }
  for (int i = 2; i < EXPRESSIONS; i++) all[i] = random_expression(k, all, i, state);
  for (int i = 0; i < EXPRESSIONS; i++) keep(k, all[i].value);
  kir_verify(kir_finish(k), kir_target(k));
  for (int point = 0; point < POINTS; point++) check_point(arena, kir_kernel(k), all, point);
}

static void integer_rewrites_are_exact(Arena *arena) {
  (void)arena;
  uint64_t state = 1;
  for (int i = 0; i < 10000; i++) with_scratch_arena(check_random_kernel, &state);
}

static void constants_reach_displacements(Arena *arena) {
  KirBuilder *k = begin(arena, "sm_86");
  Val start = k_param(k, KIR_I32);
  for (int i = 0; i < 4; i++) {
    Val piece = k_plus(k, k_thread(k), (int64_t)i * THREADS);
    Val index = k_add(k, k_add(k, k_times(k, k_over(k, piece, 8), 100), k_modulo(k, piece, 8)), start);
    keep(k, k_load(k, (KirAddress){1, index, 4, 0}, 4, 0));
  }
  const char *text = finished_text(arena, k);
  EXPECT(occurrences(text, "= add") == 2 && occurrences(text, "= mul") == 1 &&
         strstr(text, "[buffer=1, scale=4, displacement=19200, bytes=4, load_kind=0]"));
}

static const char *product_of_two(Arena *arena, bool sum_first) {
  KirBuilder *k = begin(arena, "sm_86");
  Val parts[2];
  for (int i = 0; i < 2; i++)
    parts[i ^ sum_first] = i ^ sum_first ? k_add(k, k_group(k, 0), k_group(k, 1)) : k_with(k, KIR_XOR, k_thread(k), 5);
  keep(k, k_mul(k, parts[0], parts[1]));
  return finished_text(arena, k);
}

static void the_order_of_building_leaves_no_trace(Arena *arena) {
  EXPECT(!strcmp(product_of_two(arena, false), product_of_two(arena, true)));
}

static void values_are_shared_within_their_scope_and_dropped_if_unused(Arena *arena) {
  KirBuilder *k = begin(arena, "sm_86");
  Val thread = k_thread(k), square = k_mul(k, thread, thread);
  k_load(k, (KirAddress){1, k_unary(k, KIR_NOT, thread), 4, 0}, 4, 0);
  k_if(k, k_with(k, KIR_EQ, thread, 3));
  EXPECT(k_mul(k, thread, thread) == square);
  keep(k, k_unary(k, KIR_NEG, square));
  k_else(k);
  keep(k, k_unary(k, KIR_NEG, square));
  k_end(k);
  const char *text = finished_text(arena, k);
  EXPECT(strstr(text, "= mul") < strstr(text, "if v") && occurrences(text, "= mul") == 1);
  EXPECT(occurrences(text, "= neg") == 2 && !strstr(text, "load") && !strstr(text, "= not"));
}

static void long_chains_need_no_deep_stack(Arena *arena) {
  enum { LENGTH = 200000 };
  KirBuilder *k = begin(arena, "sm_86");
  Val value = k_thread(k);
  for (int i = 0; i < LENGTH; i++) value = k_mul(k, value, value);
  keep(k, value);
  EXPECT(kir_finish(k)->code.count == LENGTH + 2);
}

static void verify(void *k) { kir_verify(kir_finish(k), kir_target(k)); }

static void use_after_its_block(void *k) {
  Val counter = k_for(k, k_int(k, 0), k_int(k, 4), k_int(k, 1));
  k_end(k);
  keep(k, counter);
}

static void faults_are_named(Arena *arena) {
  EXPECT(fails_with(use_after_its_block, begin(arena, "sm_86"), "a block that has ended"));
  KirBuilder *k = begin(arena, "sm_75");
  k_do(k, KIR_COPY_COMMIT);
  EXPECT(fails_with(verify, k, "(copy_commit): expected an operation that the target has"));
  k = begin(arena, "sm_75");
  k_shared(k, 65 << 10, 16);
  EXPECT(fails_with(verify, k, "shared memory"));
  k = begin(arena, "sm_86");
  Val thread = k_thread(k);
  k_store(k, (KirAddress){1, thread, 4, 0}, 4, &thread, 0);
  EXPECT(fails_with(verify, k, "declared as written"));
  k = begin(arena, "sm_86");
  keep(k, k_unary(k, KIR_SQRT, k_thread(k)));
  EXPECT(fails_with(verify, k, "sqrt"));
}

UNIT_MAIN(TEST(integer_rewrites_are_exact), TEST(constants_reach_displacements),
          TEST(the_order_of_building_leaves_no_trace), TEST(values_are_shared_within_their_scope_and_dropped_if_unused),
          TEST(long_chains_need_no_deep_stack), TEST(faults_are_named))
