// The interpreter's control flow, memory checks and barriers. Most kernels run once as they should be, and once flawed.
#include <math.h>

#include "kernels/core/element.h"
#include "kir/legalize.h"
#include "kir/ops.h"
#include "rigs/interpreter_rig.h"

static void lanes_diverge_in_branches_and_loops(Arena *arena) {
  Rig *rig = rig_create(arena, "sm_50", 45, 3, 0, 135 * 4);
  KirBuilder *k = rig->k;
  Var sum = k_variables(k, KIR_I32, 1);
  k_set(k, sum, k_group(k, 0));
  Val step = k_for(k, k_int(k, 0), rig->thread, k_int(k, 3));
  Val old = k_get(k, sum);
  k_if(k, k_with(k, KIR_EQ, k_modulo(k, k_add(k, step, rig->thread), 2), 0));
  k_set(k, sum, k_add(k, old, step));
  k_else(k);
  k_set(k, sum, k_times(k, old, 2));
  k_end(k);
  k_end(k);
  Val total = k_get(k, sum);
  store_word(rig, OUTPUT, k_add(k, k_times(k, k_group(k, 0), 45), rig->thread), total);
  rig_expect(rig, NULL);
  for (int i = 0; i < 135; i++) {
    int expected = i / 45, thread = i % 45;
    for (int j = 0; j < thread; j += 3) expected = (j + thread) % 2 ? expected * 2 : expected + j;
    EXPECT(output_word(rig, i) == expected);
  }
}

static void compare_with_folding(Arena *arena, KirOp op, KirType type) {
  static const uint32_t SAMPLES[] = {0, 1, 31, 0x80000000, 0xffffffff, 0x7f800000, 0x3fc00000, 0xc2f6e979};
  Rig *rig = rig_create(arena, "sm_86", 512, 1, sizeof SAMPLES, 512 * 4);
  KirBuilder *k = rig->k;
  memcpy(rig->regions[INPUT].data, SAMPLES, sizeof SAMPLES);
  const KirOpInfo *info = kir_op_info(op);
  KirInstruction folded = {.op = op, .type = info->result == 'b' ? KIR_BOOL : type};
  Val operands[3];
  for (int i = 0; i < 3; i++) {
    Val word = k_load(k, word_at(INPUT, k_modulo(k, k_over(k, rig->thread, 1 << 3 * i), 8)), 4, 0);
    operands[i] = k_convert(k, KIR_BITCAST, type, word);
  }
  Val value = kir_emit(k, op, folded.type, 1, (int)strlen(info->operands), operands, NO_ATTRIBUTES);
  store_word(rig, OUTPUT, rig->thread, info->result == 'b' ? k_select(k, value, k_int(k, 1), k_int(k, 0)) : value);
  rig_expect(rig, NULL);
  for (int i = 0; i < 512; i++) {
    uint64_t expected = kir_fold(&folded, type, (uint64_t[]){SAMPLES[i % 8], SAMPLES[i / 8 % 8], SAMPLES[i / 64]});
    uint32_t actual = (uint32_t)output_word(rig, i);
    bool both_nan = folded.type == KIR_F32 && isnan(kir_real(type, expected)) && isnan(kir_real(type, actual));
    if (actual != expected && !both_nan) fail(ERROR_INTERNAL, "%s differs at sample %d", info->name, i);
  }
}

static void arithmetic_agrees_with_folding(Arena *arena) {
  for (KirOp op = KIR_ADD; op <= KIR_ULT; op++) {
    if (kir_op_info(op)->types & 1U << KIR_I32) compare_with_folding(arena, op, KIR_I32);
    if (kir_op_info(op)->types & 1U << KIR_F32) compare_with_folding(arena, op, KIR_F32);
  }
}

static void access_global(Arena *arena, KirAddress from, int to, int divisor, const char *report) {
  Rig *rig = rig_create(arena, "sm_86", 32, 1, 128, 128);
  from.index = rig->thread;
  Val word = k_load(rig->k, from, 4, 0);
  store_word(rig, to, k_over(rig->k, rig->thread, divisor), k_add(rig->k, word, rig->thread));
  if (rig_expect(rig, report))
    EXPECT(output_word(rig, 31) == 31 && region_first_unwritten_byte(&rig->regions[OUTPUT]) < 0);
}

static void global_accesses_are_checked(Arena *arena) {
  access_global(arena, word_at(INPUT, 0), OUTPUT, 1, NULL);
  access_global(arena, (KirAddress){INPUT, 0, 4, 4}, OUTPUT, 1, "group (0, 0, 0), thread 31: out of range");
  access_global(arena, (KirAddress){INPUT, 0, 4, -4}, OUTPUT, 1, "thread 0: out of range");
  access_global(arena, (KirAddress){INPUT, 0, 2, 0}, OUTPUT, 1, "misaligned");
  access_global(arena, word_at(INPUT, 0), INPUT, 1, "written");
  access_global(arena, word_at(INPUT, 0), OUTPUT, 2, "a store of a different value");
  access_global(arena, word_at(OUTPUT, 0), OUTPUT, 1, "no launch has written");
}

static void unwritten_memory_is_poisoned(Arena *arena) {
  Rig *rig = rig_create(arena, "sm_86", 1, 1, 0, 12);
  k_shared(rig->k, 4, 4);
  Val unset = k_get(rig->k, k_variables(rig->k, KIR_F32, 1));
  store_word(rig, OUTPUT, rig->thread, unset);
  Val unwritten = k_load(rig->k, word_at(KIR_SHARED, rig->thread), 4, 0);
  store_word(rig, OUTPUT, k_int(rig->k, 1), unwritten);
  rig_expect(rig, NULL);
  for (int i = 0; i < 3; i++) EXPECT(isnan(((float *)rig->regions[OUTPUT].data)[i]));
  EXPECT(region_first_unwritten_byte(&rig->regions[OUTPUT]) == 8);
}

// Twice, each thread writes a word and reads its partner's. KIR_FENCE stands for no barrier.
static void exchange(Arena *arena, int partner, KirOp after_write, KirOp after_read, const char *report) {
  Rig *rig = rig_create(arena, "sm_86", 128, 1, 0, 512);
  KirBuilder *k = rig->k;
  k_shared(k, 512, 4);
  Val round = k_for(k, k_int(k, 0), k_int(k, 2), k_int(k, 1));
  store_word(rig, KIR_SHARED, rig->thread, k_add(k, rig->thread, round));
  k_do(k, after_write);
  Val word = k_load(k, word_at(KIR_SHARED, k_with(k, KIR_XOR, rig->thread, partner)), 4, 0);
  store_word(rig, OUTPUT, rig->thread, word);
  k_do(k, after_read);
  k_end(k);
  if (rig_expect(rig, report)) EXPECT(output_word(rig, 5) == (5 ^ partner) + 1);
}

static void shared_races_are_found(Arena *arena) {
  exchange(arena, 64, KIR_BARRIER, KIR_BARRIER, NULL);
  exchange(arena, 64, KIR_FENCE, KIR_BARRIER, "race");
  exchange(arena, 64, KIR_BARRIER, KIR_FENCE, "race");
  exchange(arena, 64, KIR_SUBGROUP_BARRIER, KIR_SUBGROUP_BARRIER, "race");
  exchange(arena, 1, KIR_SUBGROUP_BARRIER, KIR_SUBGROUP_BARRIER, NULL);
  exchange(arena, 1, KIR_FENCE, KIR_SUBGROUP_BARRIER, "meets a write by thread");
  exchange(arena, 1, KIR_SUBGROUP_BARRIER, KIR_FENCE, "meets a read by thread");
  exchange(arena, 0, KIR_FENCE, KIR_FENCE, NULL);
  exchange(arena, 128, KIR_BARRIER, KIR_BARRIER, "out of range");
}

static void synchronize_some(Arena *arena, int threads, KirOp op, const char *report) {
  Rig *rig = rig_create(arena, "sm_86", 64, 1, 0, 256);
  if_thread_below(rig, threads);
  if (op == KIR_SHUFFLE_XOR)
    store_word(rig, OUTPUT, rig->thread, k_shuffle_xor(rig->k, rig->thread, 3));
  else if (op == KIR_ANY)
    store_word(
        rig, OUTPUT, rig->thread,
        k_select(rig->k, k_any(rig->k, k_with(rig->k, KIR_EQ, rig->thread, 20)), k_int(rig->k, 10), rig->thread));
  else
    k_do(rig->k, op);
  k_end(rig->k);
  if (rig_expect(rig, report)) EXPECT(output_word(rig, 9) == 10);
}

static void divergence_and_deadlock_are_found(Arena *arena) {
  synchronize_some(arena, 32, KIR_SHUFFLE_XOR, NULL);
  synchronize_some(arena, 16, KIR_SHUFFLE_XOR, "thread 16: divergence");
  synchronize_some(arena, 32, KIR_ANY, NULL);
  synchronize_some(arena, 16, KIR_ANY, "thread 16: divergence");
  synchronize_some(arena, 48, KIR_BARRIER, "thread 48: divergence");
  synchronize_some(arena, 32, KIR_BARRIER, "deadlock");
}

static void hand_over(Arena *arena, int reader_waits, const char *report) {
  Rig *rig = rig_create(arena, "sm_86", 64, 1, 0, 256);
  KirBuilder *k = rig->k;
  k_shared(k, 128, 4);
  if_thread_below(rig, 32);
  store_word(rig, KIR_SHARED, rig->thread, rig->thread);
  k_named_barrier_arrive(k, k_int(k, 3), 64);
  k_else(k);
  k_effect(k, KIR_NAMED_BARRIER, OPERANDS(k_int(k, 3)), ATTRIBUTES(.barrier = {.threads = 64, .waits = reader_waits}));
  store_word(rig, OUTPUT, rig->thread, k_load(k, word_at(KIR_SHARED, k_plus(k, rig->thread, -32)), 4, 0));
  k_end(k);
  if (rig_expect(rig, report)) EXPECT(output_word(rig, 40) == 8);
}

static void named_barriers_order_those_that_wait(Arena *arena) {
  hand_over(arena, 1, NULL);
  hand_over(arena, 0, "race");
}

// Every group stores a part, and the last to count itself adds them up.
static void add_parts(Arena *arena, bool fences, bool is_coherent, const char *report) {
  Rig *rig = rig_create(arena, "sm_86", 1, 5, 4, 24);
  KirBuilder *k = rig->k;
  kir_kernel(k)->buffers.items[INPUT].is_written = true;
  store_word(rig, OUTPUT, k_group(k, 0), k_plus(k, k_group(k, 0), 1));
  if (fences) k_do(k, KIR_FENCE);
  Val ticket = k_atomic(k, KIR_ATOMIC_ADD, word_at(INPUT, rig->thread), k_int(k, 1), 0);
  k_if(k, k_with(k, KIR_EQ, k_modulo(k, ticket, 5), 4));
  Val sum = k_int(k, 0);
  for (int i = 0; i < 5; i++)
    sum = k_add(k, sum, (is_coherent ? k_load_coherent : k_load)(k, word_at(OUTPUT, k_int(k, i)), 4, 0));
  store_word(rig, OUTPUT, k_int(k, 5), sum);
  k_end(k);
  if (rig_expect(rig, report)) EXPECT(output_word(rig, 5) == 15);
}

static void groups_meet_through_fences(Arena *arena) {
  add_parts(arena, true, true, NULL);
  add_parts(arena, false, true, "no fence and atomic");
  add_parts(arena, true, false, "a plain load");
}

static void shared_atomics_may_meet(Arena *arena) {
  Rig *rig = rig_create(arena, "sm_86", 64, 1, 0, 4);
  KirBuilder *k = rig->k;
  Val zero = k_int(k, k_shared(k, 4, 4));
  store_word(rig, KIR_SHARED, zero, zero);
  k_do(k, KIR_BARRIER);
  k_atomic(k, KIR_ATOMIC_ADD, k_shared_at(zero), rig->thread, 0);
  k_do(k, KIR_BARRIER);
  store_word(rig, OUTPUT, zero, k_load(k, k_shared_at(zero), 4, 0));
  rig_expect(rig, NULL);
  EXPECT(output_word(rig, 0) == 63 * 32);
}

static void dependent_launches_must_wait(Arena *arena) {
  Rig *early = rig_create(arena, "sm_90", 32, 1, 0, 128);
  store_word(early, OUTPUT, early->thread, early->thread);
  k_do(early->k, KIR_LAUNCH_WAIT);
  rig_expect(early, "a launch wait on every path");
  for (int branches = 1; branches <= 2; branches++) {
    Rig *forked = rig_create(arena, "sm_90", 32, 1, 0, 128);
    if_thread_below(forked, 32);
    k_do(forked->k, KIR_LAUNCH_WAIT);
    k_else(forked->k);
    if (branches == 2) k_do(forked->k, KIR_LAUNCH_WAIT);
    k_end(forked->k);
    store_word(forked, OUTPUT, forked->thread, forked->thread);
    rig_expect(forked, branches == 2 ? NULL : "a launch wait on every path");
  }
  Rig *idle = rig_create(arena, "sm_90", 32, 1, 0, 0);
  k_do(idle->k, KIR_LAUNCH_TRIGGER);
  rig_expect(idle, "never waits");
}

static void launches_keep_to_the_limits(Arena *arena) {
  Rig *tall = rig_create(arena, "sm_86", 32, 1, 0, 0);
  tall->dispatch.grid[1] = 65536;
  rig_expect(tall, "the grid is out of range");
  Rig *ragged = rig_create(arena, "sm_90", 32, 3, 0, 0);
  kir_kernel(ragged->k)->cluster_size = 2;
  rig_expect(ragged, "no multiple of the cluster");
}

static int count_ops(const KirKernel *kernel, KirOp op) {
  int count = 0;
  for (int i = 0; i < kernel->code.count; i++) count += kernel->code.items[i].op == op;
  return count;
}

// The values lie on ties, around the subnormals and around the overflow of the narrow type, with both signs.
static void check_round_trip(Arena *arena, DType wide, double unit, double least_normal, double overflow) {
  const double sizes[] = {0,
                          2.9,
                          1000.3,
                          1 + unit / 2,
                          1 + unit * 1.5,
                          2 - unit / 2,
                          least_normal * unit / 2,
                          least_normal * unit * 1.5,
                          least_normal * 0.3,
                          least_normal * (1 - unit / 2),
                          overflow * (1 - unit / 2),
                          overflow * (1 - unit / 4),
                          overflow * 3,
                          1e38 * overflow,
                          INFINITY,
                          NAN};
  int bytes = dtype_size(wide), count = 2 * COUNT_OF(sizes);
  Rig *rig = rig_create(arena, "khr_32", count, 1, count * bytes, count * bytes);
  KirBuilder *k = rig->k;
  for (int i = 0; i < count; i++)
    scalar_store(wide, rig->regions[INPUT].data, i, (Scalar){.real = i % 2 ? -sizes[i / 2] : sizes[i / 2]});
  Val x = element_load(k, wide, (KirAddress){INPUT, rig->thread, bytes, 0}, 0);
  DType narrow = wide == DT_F64 ? DT_F32 : DT_F16;
  x = element_apply(k, MAP_CAST, narrow, wide, &x, false);
  x = element_apply(k, MAP_CAST, wide, narrow, &x, false);
  elements_store(k, wide, (KirAddress){OUTPUT, rig->thread, bytes, 0}, 1, &x, 0);
  const KirKernel *legal = kir_legalize(arena, kir_finish(k), &rig->target);
  EXPECT(!count_ops(legal, KIR_PACK_HALVES));
  for (int i = 0; i < legal->code.count; i++)
    EXPECT(legal->code.items[i].op != KIR_CONVERT || !kir_is_float(legal->code.items[i].type));
  rig->dispatch.routine = routine_prepare(arena, legal, &rig->target);
  rig->dispatch.params = (int64_t[]){0};
  rig_expect(rig, NULL);
  for (int i = 0; i < count; i++) {
    double given = scalar_load(wide, rig->regions[INPUT].data, i).real,
           got = scalar_load(wide, rig->regions[OUTPUT].data, i).real;
    double expected = wide == DT_F64 ? (float)given : f16_to_float(f16_from_float((float)given));
    EXPECT(isnan(expected) ? isnan(got) : got == expected && !signbit(got) == !signbit(expected));
  }
}

static void round_trips_leave_a_driver_nothing_to_cancel(Arena *arena) {
  check_round_trip(arena, DT_F32, 0x1p-10, 0x1p-14, 0x1p16);
  check_round_trip(arena, DT_F64, 0x1p-23, 0x1p-126, 0x1p128);
}

static void a_stored_cast_is_one_conversion(Arena *arena) {
  Rig *rig = rig_create(arena, "khr_32", 32, 1, 128, 64);
  Val x = element_load(rig->k, DT_F32, word_at(INPUT, rig->thread), 0);
  x = element_apply(rig->k, MAP_CAST, DT_F16, DT_F32, &x, false);
  elements_store(rig->k, DT_F16, (KirAddress){OUTPUT, rig->thread, 2, 0}, 1, &x, 0);
  const KirKernel *legal = kir_legalize(arena, kir_finish(rig->k), &rig->target);
  EXPECT(count_ops(legal, KIR_PACK_HALVES) == 1 && !count_ops(legal, KIR_UNPACK_HALF));
}

UNIT_MAIN(TEST(round_trips_leave_a_driver_nothing_to_cancel), TEST(a_stored_cast_is_one_conversion),
          TEST(lanes_diverge_in_branches_and_loops), TEST(arithmetic_agrees_with_folding),
          TEST(global_accesses_are_checked), TEST(unwritten_memory_is_poisoned), TEST(shared_races_are_found),
          TEST(divergence_and_deadlock_are_found), TEST(named_barriers_order_those_that_wait),
          TEST(groups_meet_through_fences), TEST(shared_atomics_may_meet), TEST(dependent_launches_must_wait),
          TEST(launches_keep_to_the_limits))
