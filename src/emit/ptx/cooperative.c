// PTX for what threads do together: barriers, shuffles and matrix products.
#include "emit/ptx/printer.h"

static const char *const PATTERNS[KIR_OP_COUNT] = {
    [KIR_BARRIER] = "bar.sync 0",
    [KIR_SUBGROUP_BARRIER] = "bar.warp.sync 0xffffffff",
    [KIR_SHUFFLE_XOR] = "shfl.sync.bfly.b32 $r, $0, #{lane_mask}, 31, 0xffffffff",
    [KIR_SHUFFLE] = "shfl.sync.idx.b32 $r, $0, $1, 31, 0xffffffff",
    [KIR_COPY_COMMIT] = "cp.async.commit_group",
    [KIR_COPY_WAIT] = "cp.async.wait_group #{pending}",
    [KIR_LAUNCH_WAIT] = "griddepcontrol.wait",
    [KIR_LAUNCH_TRIGGER] = "griddepcontrol.launch_dependents",
    [KIR_TMA_PREFETCH] = "prefetch.tensormap [%map#{tma.map}]",
    [KIR_TENSOR_STORE_WAIT] = "cp.async.bulk.wait_group.read #{pending}",
    [KIR_WGMMA_FENCE] = "wgmma.fence.sync.aligned",
    [KIR_WGMMA_COMMIT] = "wgmma.commit_group.sync.aligned",
    [KIR_WGMMA_WAIT] = "wgmma.wait_group.sync.aligned #{pending}",
    [KIR_CLUSTER_WAIT] = "barrier.cluster.wait.acquire",
};

// Of the sums, A and B.
static const char *product_types(int64_t type) {
  static const char *const NAMES[DT_COUNT] = {[DT_F16] = "f32.f16.f16",
                                              [DT_BF16] = "f32.bf16.bf16",
                                              [DT_F32] = "f32.tf32.tf32",
                                              [DT_I8] = "s32.s8.s8",
                                              [DT_U8] = "s32.u8.s8"};
  return NAMES[type];
}

static void print_named_barrier(PtxPrinter *p) {
  Val id = p->instruction->operands[0];
  int64_t number;
  ptx_emit(p, "bar.$? $?, #{barrier.threads}", p->instruction->attributes.barrier.waits ? "sync" : "arrive",
           ptx_is_constant(p, id, &number) ? ptx_number(p, number) : ptx_register(p, id));
}

static void print_mma(PtxPrinter *p) {
  const KirAttributes *attributes = &p->instruction->attributes;
  bool is_integer = dtype_is_byte(attributes->mma.type);
  int b_words = p->instruction->operand_count / 3;
  int parts = is_integer && p->target->mma_k == 8 ? 2 : 1; // Turing multiplies integers 8 rows at a time
  for (int i = 0; i < parts; i++) {
    const char *sums = ptx_variables(p, attributes->mma.accumulators + 2 * (int64_t)i, 4 / parts);
    ptx_emit(p, "mma.sync.aligned.m$?n8k#{mma.k}.row.col.$?.$? $?, $?, $?, $?", ptx_number(p, 16 / parts),
             product_types(attributes->mma.type), is_integer ? "s32" : "f32", sums,
             ptx_operands(p, i, 2 * b_words / parts), ptx_operands(p, 2 * b_words, b_words), sums);
  }
}

// The low word holds the tile's address within its group and the leading offset, and the high word the stride between
// groups of 8 rows and the swizzle. Offsets count 16 bytes. Tiles that differ by a constant cost one addition each.
static const char *descriptor(PtxPrinter *p, int operand, int64_t leading_bytes) {
  const int64_t stride = 1024 / 16, swizzle_128 = 1 << 30;
  Val rest;
  int64_t constant = ptx_split(p, operand, 16, &rest) / 16 + MAX(leading_bytes / 16, 1) * 65536;
  const char *start, *name;
  if (ptx_derive(p, (int64_t[]){PTX_KEY_DESCRIPTOR, rest, INT64_MIN}, KIR_I32, &start))
    ptx_emit(p, "and.b32 %t0, %shared, 0x3ffff; add.s32 %t0, %t0, $?; shr.s32 $?, %t0, 4",
             rest ? ptx_register(p, rest) : "0", start);
  if (ptx_derive(p, (int64_t[]){PTX_KEY_DESCRIPTOR, rest, constant}, KIR_I64, &name))
    ptx_emit(p, "add.s32 %t0, $?, $?; mov.b32 %t1, $?; mov.b64 $?, {%t0, %t1}", start, ptx_number(p, constant),
             ptx_number(p, swizzle_128 | stride), name);
  return name;
}

static void print_wgmma(PtxPrinter *p) {
  const KirAttributes *attributes = &p->instruction->attributes;
  int size = dtype_size(attributes->mma.type);
  bool a_is_tile = p->instruction->operand_count == 3;
  const char *b = descriptor(p, 1, attributes->mma.b_leading_bytes);
  const char *a = a_is_tile ? descriptor(p, 2, 0) : ptx_operands(p, 2, 4);
  const char *transposes =
      size == 2 ? arena_printf(p->arena, "%s, %d", a_is_tile ? ", 0" : "", (int)attributes->mma.b_is_transposed) : "";
  p->mixes_signs |= attributes->mma.type == DT_U8;
  ptx_emit(p, "wgmma.mma_async.sync.aligned.m64n#{mma.n}k$?.$? $?, $?, $?, $0$?$?", ptx_number(p, 32 / size),
           product_types(attributes->mma.type), ptx_variables(p, attributes->mma.accumulators, attributes->mma.n / 2),
           a, b, size == 1 ? "" : ", 1, 1", transposes);
}

// The assembler schedules within basic blocks, so this ends one, with a loop that no launch repeats.
static void print_schedule_fence(PtxPrinter *p) {
  const char *label = ptx_new_label(p);
  text_printf(&p->body, "%s:\n", label);
  ptx_emit(p, "mov.u32 %t0, %dynamic_smem_size; setp.eq.u32 %q, %t0, 0xffffffff; @%q pmevent 0; @%q bra.uni $?", label);
}

bool ptx_print_cooperative(PtxPrinter *p) {
  const KirAttributes *attributes = &p->instruction->attributes;
  switch (p->instruction->op) {
  case KIR_SCHEDULE_FENCE: print_schedule_fence(p); break;
  case KIR_NAMED_BARRIER: print_named_barrier(p); break;
  case KIR_LDMATRIX:
    ptx_emit(p, "ldmatrix.sync.aligned.m8n8.x#{ldmatrix.count}$?.shared.b16 $?, $?",
             attributes->ldmatrix.is_transposed ? ".trans" : "", ptx_results(p), ptx_shared_address(p, 0));
    break;
  case KIR_STORE_MATRIX:
    ptx_emit(p, "stmatrix.sync.aligned.m8n8.x4.shared.b16 $?, {$1, $2, $3, $4}", ptx_shared_address(p, 0));
    break;
  case KIR_MMA: print_mma(p); break;
  case KIR_WGMMA: print_wgmma(p); break;
  case KIR_SET_REGISTERS:
    ptx_emit(p, "setmaxnreg.$?.sync.aligned.u32 #{registers.count}", attributes->registers.raises ? "inc" : "dec");
    break;
  case KIR_CLUSTER_ARRIVE:
    ptx_emit(p, "barrier.cluster.arrive.$?", attributes->releases ? "release" : "relaxed");
    break;
  default:
    if (!PATTERNS[p->instruction->op]) return false;
    ptx_emit(p, PATTERNS[p->instruction->op]);
  }
  return true;
}
