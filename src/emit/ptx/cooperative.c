// PTX for collective instructions: barriers, shuffles, ldmatrix, mma.sync and wgmma.
#include "emit/ptx/printer.h"
#include "kir/mma.h"

static const char *const PATTERNS[KIR_OP_COUNT] = {
    [KIR_BARRIER] = "bar.sync 0",
    [KIR_SUBGROUP_BARRIER] = "bar.warp.sync 0xffffffff",
    [KIR_SHUFFLE_XOR] = "shfl.sync.bfly.b32 $r, $0, #{lane_mask}, 31, 0xffffffff",
    [KIR_SHUFFLE] = "shfl.sync.idx.b32 $r, $0, $1, 31, 0xffffffff",
    [KIR_ANY] = "vote.sync.any.pred $r, $0, 0xffffffff",
    [KIR_COPY_COMMIT] = "cp.async.commit_group",
    [KIR_COPY_WAIT] = "cp.async.wait_group #{pending}",
    [KIR_LAUNCH_WAIT] = "griddepcontrol.wait",
    [KIR_LAUNCH_TRIGGER] = "griddepcontrol.launch_dependents",
    [KIR_TMA_PREFETCH] = "prefetch.tensormap [%map#{tma.map}]",
    [KIR_WGMMA_FENCE] = "wgmma.fence.sync.aligned",
    [KIR_WGMMA_COMMIT] = "wgmma.commit_group.sync.aligned",
    [KIR_WGMMA_WAIT] = "wgmma.wait_group.sync.aligned #{pending}",
    [KIR_CLUSTER_WAIT] = "barrier.cluster.wait.acquire",
};

const char *ptx_element_name(DType type) {
  static const char *const NAMES[DT_COUNT] = {
      [DT_F16] = "f16", [DT_BF16] = "bf16",     [DT_F32] = "f32",     [DT_I8] = "s8",       [DT_U8] = "u8",
      [DT_I32] = "s32", [DT_F8E4M3FN] = "e4m3", [DT_F8E5M2] = "e5m2", [DT_F4E2M1] = "e2m1", [DT_F8E8M0] = "e8m0"};
  return NAMES[type];
}

static const char *operand_name(DType type) { return type == DT_F32 ? "tf32" : ptx_element_name(type); }

// The types of the accumulator, A and B, as both kinds of instruction spell them.
static const char *mma_types(PtxPrinter *p, const MmaInstruction *mma) {
  p->least_version = MAX(p->least_version, mma->ptx_version);
  return arena_printf(p->arena, "%s.%s.%s", ptx_element_name(mma->accumulator_type), operand_name(mma->a_type),
                      operand_name(mma->b_type));
}

static const char *mma_shape(const PtxPrinter *p, const MmaInstruction *mma) {
  return arena_printf(p->arena, "m%dn%dk%d", mma->m, p->instruction->attributes.mma.n, mma->k);
}

static const char *mma_accumulators(const PtxPrinter *p, const MmaInstruction *mma) {
  const KirAttributes *attributes = &p->instruction->attributes;
  return ptx_variables(p, attributes->mma.accumulators, mma_accumulator_count(mma, attributes->mma.n));
}

static void print_named_barrier(PtxPrinter *p) {
  Val id = p->instruction->operands[0];
  int64_t number;
  ptx_emit(p, "bar.$? $?, #{barrier.threads}", p->instruction->attributes.barrier.waits ? "sync" : "arrive",
           ptx_is_constant(p, id, &number) ? ptx_number(p, number) : ptx_register(p, id));
}

static void print_mma(PtxPrinter *p) {
  const MmaInstruction *mma = mma_of(p->instruction);
  const char *accumulators = mma_accumulators(p, mma);
  const char *form = "", *scale_type = "", *scales = "";
  int words = mma->a->registers + mma->b->registers;
  if (mma->scale_type) {
    const char *kind = mma->a_type != DT_F4E2M1 ? "mxf8f6f4" : mma->scale_type == DT_F8E8M0 ? "mxf4" : "mxf4nvf4";
    form = arena_printf(p->arena, ".kind::%s.block_scale.scale_vec::%dX", kind, mma_scale_count(mma));
    scale_type = arena_printf(p->arena, ".u%s", ptx_element_name(mma->scale_type));
    // The zeros select the first bytes of each word, and the first lanes of each quad.
    scales =
        arena_printf(p->arena, ", %s, {0, 0}, %s, {0, 0}", ptx_operands(p, words, 1), ptx_operands(p, words + 1, 1));
  }
  ptx_emit(p, "mma.sync.aligned.$?.row.col$?.$?.$?$? $?, $?, $?, $?$?", mma_shape(p, mma), form, mma_types(p, mma),
           ptx_element_name(mma->accumulator_type), scale_type, accumulators, ptx_operands(p, 0, mma->a->registers),
           ptx_operands(p, mma->a->registers, mma->b->registers), accumulators, scales);
}

// A wgmma matrix descriptor. Its low word holds the tile's address and the leading offset, and its high word the stride
// between groups of 8 rows and the swizzle mode. Offsets are in units of 16 bytes. Descriptors of tiles that differ by
// a constant cost one addition each.
static const char *descriptor(PtxPrinter *p, int operand, int64_t leading_bytes, int64_t stride_bytes) {
  const int64_t stride = (stride_bytes ? stride_bytes : 1024) / 16, swizzle_128 = 1 << 30;
  Val rest;
  int64_t constant = ptx_split(p, operand, 16, &rest) / 16 + MAX(leading_bytes / 16, 1) * 65536;
  const char *start, *name;
  if (ptx_derive(p, (int64_t[]){PTX_KEY_DESCRIPTOR, rest, INT64_MIN}, KIR_I32, &start))
    ptx_emit(p, "and.b32 %t0, %shared, 0x3ffff; add.s32 %t0, %t0, $?; shr.s32 $?, %t0, 4",
             rest ? ptx_register(p, rest) : "0", start);
  if (ptx_derive(p, (int64_t[]){PTX_KEY_DESCRIPTOR, rest, constant + (stride << 32)}, KIR_I64, &name))
    ptx_emit(p, "add.s32 %t0, $?, $?; mov.b32 %t1, $?; mov.b64 $?, {%t0, %t1}", start, ptx_number(p, constant),
             ptx_number(p, swizzle_128 | stride), name);
  return name;
}

static void print_wgmma(PtxPrinter *p) {
  const KirAttributes *attributes = &p->instruction->attributes;
  const MmaInstruction *mma = mma_of(p->instruction);
  bool a_is_tile = p->instruction->operand_count == 3;
  const char *b = descriptor(p, 1, attributes->mma.b_leading_bytes, 0);
  const char *a =
      a_is_tile ? descriptor(p, 2, 0, attributes->mma.a_stride_bytes) : ptx_operands(p, 2, mma->a->registers);
  // Float instructions take a sign for each operand, and those on halves a transposition for each tile.
  const char *signs = dtype_is_float(mma->accumulator_type) ? ", 1, 1" : "";
  const char *a_transpose = !a_is_tile ? "" : attributes->mma.a_is_transposed ? ", 1" : ", 0";
  const char *transposes =
      dtype_is_half(mma->a_type) ? arena_printf(p->arena, "%s, %d", a_transpose, attributes->mma.b_is_transposed) : "";
  ptx_emit(p, "wgmma.mma_async.sync.aligned.$?.$? $?, $?, $?, $0$?$?", mma_shape(p, mma), mma_types(p, mma),
           mma_accumulators(p, mma), a, b, signs, transposes);
}

// ptxas schedules within basic blocks, so this ends the block with a loop that is never taken.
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
