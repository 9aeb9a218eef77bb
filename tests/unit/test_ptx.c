// Every operation, printed for every kind of target, is accepted by NVIDIA's assembler without a warning.
#include <stdlib.h>

#include "base/lazy_file.h"
#include "base/os/os.h"
#include "emit/ptx/ptx.h"
#include "kir/math.h"
#include "kir/mma.h"
#include "kir/ops.h"
#include "target/nvidia.h"
#include "unit.h"

enum { INPUT, WEIGHTS, OUTPUT, SKIPPED = 77 };

typedef struct Sampler {
  Arena *arena;
  const Target *target;
  KirBuilder *k;
  int slot;
  bool is_printed[KIR_OP_COUNT];
} Sampler;

static const char *assembler(void) { return os_environment("TERCEL_PTXAS") ? os_environment("TERCEL_PTXAS") : "ptxas"; }

static KirBuilder *begin(Sampler *s, const char *name, int threads) {
  s->k = kir_begin(s->arena, s->target, name, threads);
  LIST_PUSH(s->arena, &kir_kernel(s->k)->buffers, (KirBuffer){0});
  LIST_PUSH(s->arena, &kir_kernel(s->k)->buffers, (KirBuffer){.is_constant = true});
  LIST_PUSH(s->arena, &kir_kernel(s->k)->buffers, (KirBuffer){.is_written = true});
  return s->k;
}

static KirAddress next_place(Sampler *s, int buffer) {
  return (KirAddress){buffer, k_plus(s->k, k_thread(s->k), s->slot++), 16, 0};
}

static Val unknown(Sampler *s, KirType type) {
  Val word = k_load(s->k, next_place(s, INPUT), 8, 0);
  if (type == KIR_BOOL) return k_with(s->k, KIR_NE, word, 0);
  if (kir_type_bits(type) == 64) word = k_binary(s->k, KIR_JOIN_WORDS, word, word + 1);
  return k_convert(s->k, KIR_BITCAST, type, word);
}

static void keep(Sampler *s, Val value) {
  KirType type = k_type(s->k, value);
  if (type == KIR_F64) value = k_convert(s->k, KIR_BITCAST, KIR_I64, value);
  if (type != KIR_F32) value = k_convert(s->k, KIR_CONVERT, KIR_I32, value);
  k_store(s->k, next_place(s, OUTPUT), 4, &value, 0);
}

// The assembler no longer makes code for cards before sm_75, but it still checks their PTX against its .target.
static void assemble(Sampler *s) {
  const KirKernel *kernel = kir_finish(s->k);
  kir_verify(kernel, s->target);
  for (int i = 0; i < kernel->code.count; i++) s->is_printed[kernel->code.items[i].op] = true;
  Text ptx = {.arena = s->arena};
  ptx_print(&ptx, kernel, s->target);
  const char *path = arena_printf(s->arena, "test_ptx_%s_%s.ptx", s->target->name, kernel->name);
  FILE *file = fopen(path, "w");
  EXPECT(file && fputs(text_string(&ptx), file) >= 0 && !fclose(file));
  int status =
      system(arena_printf(s->arena, "\"%s\" -arch=sm_%d%s %s -o test_ptx.cubin >test_ptx.log 2>&1", assembler(),
                          MAX(s->target->architecture, 75), s->target->is_specific ? "a" : "", path));
  Bytes log = read_whole_file(s->arena, "test_ptx.log");
  if (status || log.size) fail(ERROR_INTERNAL, "%s: %.*s", path, (int)log.size, (const char *)log.data);
  if (!os_environment("TERCEL_KEEP_PTX")) remove(path);
}

static void sample_arithmetic(Sampler *s, KirOp op, KirType type) {
  const KirOpInfo *info = kir_op_info(op);
  if (!(info->types >> type & 1) || !kir_target_has(s->target, info->capability)) return;
  Val operands[3];
  int count = (int)strlen(info->operands);
  for (int i = 0; i < count; i++)
    operands[i] = unknown(s, info->operands[i] == 'T' ? type : info->operands[i] == 'b' ? KIR_BOOL : KIR_I32);
  keep(s, kir_emit(s->k, op, info->result == 'b' ? KIR_BOOL : type, 1, count, operands, NO_ATTRIBUTES));
}

static void sample_scalars(Sampler *s) {
  KirBuilder *k = begin(s, "scalars", 64);
  for (KirType type = KIR_BOOL; type <= KIR_F64; type++) {
    for (KirOp op = KIR_ADD; op <= KIR_SELECT; op++) sample_arithmetic(s, op, type);
    for (KirType to = KIR_I32; to <= KIR_F64; to++) {
      keep(s, k_convert(k, KIR_CONVERT, to, unknown(s, type)));
      keep(s, k_convert(k, KIR_UCONVERT, to, unknown(s, type)));
    }
    Var variable = k_variables(k, type, 1);
    k_set(k, variable, k_integer(k, type, -1));
    k_if(k, unknown(s, KIR_BOOL));
    k_set(k, variable, unknown(s, type));
    k_else(k);
    keep(s, k_param(k, KIR_I64));
    k_end(k);
    keep(s, k_shuffle_xor(k, k_get(k, variable), 1));
  }
  for (int i = 0; i < 4; i++) {
    Val x = unknown(s, KIR_F32);
    DType type = i / 2 ? DT_F16 : DT_BF16;
    keep(s, k_pack_halves(k, type, x, k_unpack_half(k, type, x, i % 2)));
  }
  Val word = unknown(s, KIR_I32), other = unknown(s, KIR_I32);
  keep(s, kir_emit(k, KIR_AND_OR, KIR_I32, 1, OPERANDS(word, other, word), NO_ATTRIBUTES));
  keep(s, kir_emit(k, KIR_PERMUTE_BYTES, KIR_I32, 1, OPERANDS(word, other), ATTRIBUTES(.selector = 0x7610)));
  keep(s, k_for(k, k_group(k, 0), k_param(k, KIR_I32), k_group(k, 2)));
  k_end(k);
  assemble(s);
}

static void sample_functions(Sampler *s) {
  Val (*const functions[])(KirBuilder *, Val) = {k_exp, k_log, k_sin, k_cos, k_tanh, k_erf, k_sigmoid};
  KirBuilder *k = begin(s, "functions", 64);
  for (KirType type = KIR_F32; type <= KIR_F64; type++) {
    Val x = unknown(s, type), y = unknown(s, type);
    for (int i = 0; i < COUNT_OF(functions); i++) keep(s, functions[i](k, x));
    keep(s, k_pow(k, x, y));
    keep(s, k_fmod(k, x, y));
  }
  assemble(s);
}

static void sample_accesses(Sampler *s, int buffer, Val mask) {
  KirBuilder *k = s->k;
  for (int bytes = 1; bytes <= 16; bytes *= 2) {
    Val word = k_load(k, next_place(s, buffer), bytes, mask);
    k_store(k, next_place(s, buffer), bytes, (Val[]){word, word + 1, word + 2, word + 3}, mask);
    keep(s, k_load_coherent(k, next_place(s, buffer), bytes, mask));
    keep(s, k_load(k, (KirAddress){WEIGHTS, k_thread(k), 16, mask ? -16 : (int64_t)1 << 33}, bytes, mask));
    if (bytes >= 4 && s->target->has_cp_async) k_copy_async(k, k_int(k, 32), next_place(s, INPUT), bytes, mask);
  }
  keep(s, k_atomic(k, KIR_ATOMIC_ADD, next_place(s, buffer), k_int(k, 1), mask));
  k_prefetch(k, next_place(s, WEIGHTS), mask);
}

static void sample_mma(Sampler *s, Val fragment, int index) {
  KirType type = mma_register_type(mma_at(index));
  Var accumulators = k_variables(s->k, type, 4);
  for (int i = 0; i < 4; i++) k_set(s->k, accumulators + i, k_integer(s->k, type, 0));
  Val words[] = {fragment, fragment + 1, fragment + 2, fragment + 3};
  Val scales = mma_at(index)->scale_type ? fragment : 0;
  k_scaled_mma(s->k, index, accumulators, words, words, scales, scales);
  keep(s, k_get(s->k, accumulators));
}

static void sample_matrices(Sampler *s) {
  Val fragment = 0, row = k_plus(s->k, k_times(s->k, k_thread(s->k), 16), 64);
  for (int count = 1; count <= 4; count *= 2) {
    fragment = k_ldmatrix(s->k, row, count, count == 2);
    keep(s, fragment);
  }
  keep(s, kir_emit(s->k, KIR_FMA_HALVES, KIR_I32, 1, OPERANDS(fragment, fragment + 1, fragment + 2),
                   ATTRIBUTES(.packed.type = DT_F16)));
  Val pair = unknown(s, KIR_F32);
  if (s->target->has_bf16) keep(s, kir_emit(s->k, KIR_PACK_FINITE, KIR_I32, 1, OPERANDS(pair, pair), NO_ATTRIBUTES));
  for (DType type = DT_U8; type < DT_COUNT; type++) {
    if (!dtype_is_byte(type) && !(dtype_is_float8(type) && s->target->has_float8)) continue;
    Val x = unknown(s, KIR_F32);
    keep(s, kir_emit(s->k, KIR_PACK_BYTES, KIR_I32, 1, OPERANDS(x, x, fragment), ATTRIBUTES(.packed.type = type)));
  }
  for (int i = 0; i < mma_count(); i++)
    if (mma_at(i)->kind == MMA_SYNC && mma_is_available(s->target, mma_at(i))) sample_mma(s, fragment, i);
}

static void sample_memory(Sampler *s) {
  KirBuilder *k = begin(s, "memory", 64);
  kir_kernel(k)->groups_per_sm = 2;
  k_shared(k, 8192, 16);
  if (s->target->has_dependent_launch) k_do(k, KIR_LAUNCH_WAIT);
  if (s->target->has_dependent_launch) k_do(k, KIR_LAUNCH_TRIGGER);
  k_do(k, KIR_SCHEDULE_FENCE);
  k_store(k, k_shared_at(k_int(k, 0)), 4, (Val[]){kir_emit(k, KIR_CLOCK, KIR_I32, 1, NO_OPERANDS, NO_ATTRIBUTES)}, 0);
  for (int i = 0; i < 4; i++) sample_accesses(s, i / 2 ? KIR_SHARED : OUTPUT, i % 2 ? unknown(s, KIR_BOOL) : 0);
  if (s->target->has_cp_async) k_do(k, KIR_COPY_COMMIT);
  if (s->target->has_cp_async) k_effect(k, KIR_COPY_WAIT, NO_OPERANDS, ATTRIBUTES(.pending = 0));
  k_do(k, KIR_FENCE);
  k_do(k, KIR_BARRIER);
  k_do(k, KIR_SUBGROUP_BARRIER);
  k_named_barrier_arrive(k, k_int(k, 1), 64);
  k_named_barrier_sync(k, k_plus(k, k_over(k, k_thread(k), 32), 2), 32);
  keep(s, k_shuffle(k, unknown(s, KIR_F32), k_int(k, 0)));
  if (s->target->mma_k) keep(s, k_any(k, unknown(s, KIR_BOOL)));
  if (s->target->mma_k) sample_matrices(s);
  assemble(s);
}

enum { STAGE_BYTES = 32768, STAGES = 3, BARRIERS = STAGES * STAGE_BYTES, COLUMNS = 128 };

static void sample_producer(Sampler *s, Val steps) {
  int both = s->target->has_wgmma ? 3 : 0; // only Hopper's kernels multicast
  KirBuilder *k = s->k;
  k_effect(k, KIR_SET_REGISTERS, NO_OPERANDS, ATTRIBUTES(.registers = {.count = 40, .raises = false}));
  k_if(k, k_with(k, KIR_EQ, k_thread(k), 0));
  Val step = k_for(k, k_int(k, 0), steps, k_int(k, 1)), stage = k_modulo(k, step, STAGES), group = k_group(k, 0);
  Val full = k_plus(k, k_times(k, stage, 8), BARRIERS), tile = k_times(k, stage, STAGE_BYTES);
  k_effect(k, KIR_MBARRIER_ARRIVE, OPERANDS(full, k_int(k, STAGE_BYTES), 0), NO_ATTRIBUTES);
  k_tma_load(k, (TmaLoad){.map = 0, .tile = tile, .barrier = full, .coordinates = {step, group}});
  k_tma_load(k, (TmaLoad){.map = 0,
                          .tile = k_plus(k, tile, 8192),
                          .barrier = full,
                          .coordinates = {step, group},
                          .multicast_mask = both});
  k_tma_load(k, (TmaLoad){.map = 1,
                          .tile = k_plus(k, tile, 16384),
                          .barrier = full,
                          .coordinates = {step, group, group, group},
                          .im2col_offsets = {stage, stage},
                          .multicast_mask = both});
  k_end(k);
  k_end(k);
}

static void sample_consumer(Sampler *s, Val steps, DType type, bool a_in_registers) {
  KirBuilder *k = s->k;
  k_effect(k, KIR_SET_REGISTERS, NO_OPERANDS, ATTRIBUTES(.registers = {.count = 232, .raises = true}));
  Var sums = k_variables(k, kir_accumulator_type(type), COLUMNS / 2);
  Val a = k_load(k, next_place(s, INPUT), 16, 0);
  Val step = k_for(k, k_int(k, 0), steps, k_int(k, 1)), stage = k_modulo(k, step, STAGES);
  Val full = k_plus(k, k_times(k, stage, 8), BARRIERS), tile = k_times(k, stage, STAGE_BYTES);
  k_effect(k, KIR_MBARRIER_WAIT, OPERANDS(full, k_modulo(k, k_over(k, step, STAGES), 2)), NO_ATTRIBUTES);
  k_do(k, KIR_WGMMA_FENCE);
  for (int byte = 0; byte < 128; byte += 32) {
    Val a_tile = k_plus(k, k_add(k, tile, k_times(k, k_over(k, k_thread(k), 128), 8192)), 8192 + byte);
    Val operands[] = {byte ? k_integer(k, KIR_BOOL, 1) : k_with(k, KIR_NE, step, 0),
                      k_plus(k, tile, byte),
                      a_in_registers ? a : a_tile,
                      a + 1,
                      a + 2,
                      a + 3};
    k_effect(k, KIR_WGMMA, a_in_registers ? 6 : 3, operands,
             ATTRIBUTES(.mma = {.index = mma_find(s->target, MMA_WGMMA, type),
                                .accumulators = sums,
                                .n = COLUMNS,
                                .b_is_transposed = type == DT_BF16,
                                .b_leading_bytes = 8192}));
  }
  k_do(k, KIR_WGMMA_COMMIT);
  k_wgmma_wait(k, 1);
  k_effect(k, KIR_MBARRIER_ARRIVE, OPERANDS(k_plus(k, full, 32), 0, k_int(k, 1)), NO_ATTRIBUTES);
  k_end(k);
  k_wgmma_wait(k, 0);
  for (int i = 0; i < COLUMNS / 2; i++) keep(s, k_get(k, sums + i));
}

// The assembler warns if it must serialize the products, or ignores the register counts.
static void sample_pipeline(Sampler *s, DType type, bool a_in_registers) {
  KirBuilder *k = begin(s, arena_printf(s->arena, "pipeline_%s_%d", dtype_name(type), a_in_registers), 384);
  KirKernel *kernel = kir_kernel(k);
  kernel->cluster_size = 2;
  LIST_PUSH(s->arena, &kernel->maps, (KirTensorMap){DT_F16, 2, {64, 64}, 128, false, false});
  LIST_PUSH(s->arena, &kernel->maps, (KirTensorMap){DT_F16, 4, {64, 128}, 128, true, false});
  k_shared(k, BARRIERS + 64, 1024);
  k_if(k, k_with(k, KIR_EQ, k_thread(k), 0));
  k_tma_prefetch(k, 1);
  for (int i = 0; i < 2 * STAGES; i++)
    k_effect(k, KIR_MBARRIER_INIT, OPERANDS(k_int(k, BARRIERS + 8 * i)), ATTRIBUTES(.arrivals = 1));
  k_do(k, KIR_ASYNC_FENCE);
  k_end(k);
  k_effect(k, KIR_CLUSTER_ARRIVE, NO_OPERANDS, ATTRIBUTES(.releases = a_in_registers));
  k_do(k, KIR_CLUSTER_WAIT);
  Val steps = k_param(k, KIR_I32);
  k_if(k, k_with(k, KIR_LT, k_thread(k), 128));
  sample_producer(s, steps);
  k_else(k);
  if (type) sample_consumer(s, steps, type, a_in_registers);
  k_end(k);
  assemble(s);
}

static void sample_exchange(Sampler *s) {
  KirBuilder *k = begin(s, "exchange", 128);
  kir_kernel(k)->cluster_size = 4;
  Val barrier = k_int(k, k_shared(k, 4096, 8)), x = unknown(s, KIR_I32), byte = k_times(k, k_thread(k), 16);
  for (int words = 1; words <= 4; words *= 2) {
    k_effect(k, KIR_STORE_ASYNC, 3 + words, (Val[]){byte, x, barrier, x, x, x, x}, NO_ATTRIBUTES);
  }
  for (int i = 0; i < 4; i++) k_effect(k, KIR_MBARRIER_ARRIVE, OPERANDS(barrier, i % 2 * x, i / 2 * x), NO_ATTRIBUTES);
  k_effect(k, KIR_MBARRIER_WAIT, OPERANDS(barrier, k_int(k, 0)), NO_ATTRIBUTES);
  assemble(s);
}

static void sample_messages(Sampler *s) {
  KirBuilder *k = begin(s, "messages", 128);
  kir_kernel(k)->team_size = 4;
  Val tag = unknown(s, KIR_I32), thread = k_thread(k);
  KirAddress mailbox = {2, thread, 16, 256};
  k_effect(k, KIR_SEND, OPERANDS(thread, k_with(k, KIR_LT, thread, 5), thread, tag), ACCESS_AT(mailbox, .bytes = 8));
  Val words = kir_emit(k, KIR_RECEIVE, KIR_I32, 4, OPERANDS(tag, thread, tag), ACCESS_AT(mailbox, .bytes = 8));
  for (int i = 0; i < 4; i++) keep(s, words + i);
  assemble(s);
}

static void sample_target(Arena *arena, const char *name) {
  Target target = nvidia_target_named(name);
  Sampler s = {.arena = arena, .target = &target};
  sample_scalars(&s);
  sample_functions(&s);
  sample_memory(&s);
  if (target.has_wgmma) {
    const DType types[] = {DT_F16, DT_BF16, DT_F32, DT_I8, DT_U8, DT_F8E4M3FN, DT_F8E5M2};
    for (int i = 0; i < 2 * COUNT_OF(types); i++) sample_pipeline(&s, types[i / 2], i % 2);
  }
  if (target.has_tma && !target.has_wgmma) sample_pipeline(&s, DT_NONE, false);
  if (target.has_clusters) sample_exchange(&s);
  if (target_has_teams(&target)) sample_messages(&s);
  for (KirOp op = 0; op < KIR_OP_COUNT; op++)
    if (s.is_printed[op] != kir_target_has(&target, kir_op_info(op)->capability))
      fail(ERROR_INTERNAL, "no sample of %s for %s", kir_op_info(op)->name, name);
}

static void cards_without_tensor_cores(Arena *arena) {
  sample_target(arena, "sm_50");
  sample_target(arena, "sm_70");
}

static void cards_with_subgroup_products(Arena *arena) {
  const char *const names[] = {"sm_75", "sm_80", "sm_86", "sm_89", "sm_100", "sm_120"};
  for (int i = 0; i < COUNT_OF(names); i++) sample_target(arena, names[i]);
}

static void hopper(Arena *arena) { sample_target(arena, "sm_90"); }

int main(int argc, char **argv) {
  char probe[1024];
  snprintf(probe, sizeof probe, "\"%s\" --version >test_ptx.log 2>&1", assembler());
  if (!os_environment("TERCEL_PTXAS") && system(probe)) {
    puts("skipped: ptxas is not on PATH, and TERCEL_PTXAS is not set");
    return SKIPPED;
  }
  UnitTest tests[] = {TEST(cards_without_tensor_cores), TEST(cards_with_subgroup_products), TEST(hopper)};
  return unit_run(tests, COUNT_OF(tests), argc > 1 ? argv[1] : "");
}
