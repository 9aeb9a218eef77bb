// Checks that a kernel is well-formed and uses only what its target has.
#include <string.h>

#include "kir/mma.h"
#include "kir/ops.h"

enum { LANES = 32, WARPGROUP_THREADS = 128, MAX_CLUSTER_SIZE = 16 };

typedef struct OpenBlock {
  KirOp op;
  int visible_before;
  bool had_waited, first_branch_waits;
} OpenBlock;

typedef struct Verifier {
  Arena *arena;
  const KirKernel *kernel;
  const Target *target;
  const KirInstruction *instruction; // NULL while the declarations are checked
  bool *is_visible;
  LIST(Val) visible;
  LIST(OpenBlock) blocks;
  Val last_value;
  bool has_waited; // every thread that gets here has passed a launch wait
} Verifier;

static void require(const Verifier *v, bool condition, const char *need) {
  if (condition) return;
  Text where = {.arena = v->arena};
  if (v->instruction) {
    text_printf(&where, ", instruction %d (", (int)(v->instruction - v->kernel->code.items));
    kir_dump_instruction(&where, v->instruction);
    text_printf(&where, ")");
  }
  fail(ERROR_INTERNAL, "internal error in kernel %s for %s%s: expected %s", v->kernel->name, v->target->name,
       text_string(&where), need);
}

static bool in_range(int64_t value, int64_t low, int64_t high) { return value >= low && value <= high; }

static bool is_power_of_two_in(int64_t value, int64_t low, int64_t high) {
  return in_range(value, low, high) && !(value & (value - 1));
}

static KirType operand_type(const Verifier *v, int place) {
  return v->kernel->values.items[v->instruction->operands[place]];
}

static void check_map(const Verifier *v, const KirTensorMap *map) {
  require(v, v->target->has_tma, "a target with tensor maps");
  require(v, in_range(map->rank, map->is_im2col ? 3 : 1, KIR_MAX_MAP_RANK), "a tensor map's rank to fit");
  for (int axis = 0; axis < (map->is_im2col ? 2 : map->rank); axis++)
    require(v, in_range(map->box[axis], 1, map->is_im2col && axis ? 1024 : 256), "a box within the hardware's limits");
  int row_bytes = map->box[0] * dtype_size(map->type);
  require(v, row_bytes && row_bytes % 16 == 0, "box rows of whole 16-byte vectors");
  require(v,
          !map->swizzle_bytes || (is_power_of_two_in(map->swizzle_bytes, 32, 128) && row_bytes <= map->swizzle_bytes),
          "a swizzle of 32, 64 or 128 bytes that spans a box row");
}

static void check_declarations(const Verifier *v) {
  const KirKernel *kernel = v->kernel;
  static const char LETTERS[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
  require(v, *kernel->name && !kernel->name[strspn(kernel->name, LETTERS)], "letters, digits and _ in the name");
  require(v, in_range(kernel->threads, 1, v->target->max_threads), "a thread count within the target's limit");
  require(v, in_range(kernel->shared_bytes, 0, v->target->group_shared_bytes), "shared memory within the target's");
  require(v, in_range(kernel->cluster_size, 0, v->target->has_clusters ? MAX_CLUSTER_SIZE : 1),
          "a cluster size that the target has");
  require(v, !kernel->team_size || kernel->cluster_size <= 1, "no clusters in a team");
  for (int i = 0; i < kernel->maps.count; i++) check_map(v, &kernel->maps.items[i]);
  for (int i = 0; i < kernel->buffers.count; i++)
    require(v, !kernel->buffers.items[i].is_written || !kernel->buffers.items[i].is_constant,
            "constant buffers not to be written");
  for (int i = 0; i < kernel->params.count; i++) require(v, kir_is_integer(kernel->params.items[i]), "integer params");
}

// The first T fixes *generic.
static bool fits_rule(const KirOpInfo *info, char rule, KirType type, KirType *generic) {
  switch (rule) {
  case 'b': return type == KIR_BOOL;
  case 'i':
  case 'w': return type == KIR_I32;
  case 'l': return type == KIR_I64;
  case 'f': return type == KIR_F32;
  case 'm': return type == KIR_BOOL || type == KIR_VOID;
  case 'o': return type == KIR_I32 || type == KIR_VOID;
  case 'a': return kir_is_float(type) || kir_is_integer(type);
  case '-': return type == KIR_VOID;
  case 'T':
    if (*generic == KIR_VOID) *generic = type;
    return type == *generic && info->types >> type & 1;
  default: return false;
  }
}

static void check_types(const Verifier *v) {
  const KirInstruction *instruction = v->instruction;
  const KirOpInfo *info = kir_op_info(instruction->op);
  KirType generic = KIR_VOID;
  require(v, kir_target_has(v->target, info->capability), "an operation that the target has");
  require(v, (size_t)instruction->operand_count >= strcspn(info->operands, "*"), "more operands");
  for (int i = 0; i < instruction->operand_count; i++) {
    Val operand = instruction->operands[i];
    require(v, !operand || (in_range(operand, 1, v->last_value) && v->is_visible[operand]), "operands in scope");
    require(v, fits_rule(info, kir_operand_rule(instruction->op, i), operand_type(v, i), &generic),
            "operands of the operation's number and types");
  }
  require(v, fits_rule(info, info->result, instruction->type, &generic), "a result of the operation's type");
  int results = instruction->op == KIR_LOAD                   ? (int)MAX(1, instruction->attributes.access.bytes / 4)
                : instruction->op == KIR_LDMATRIX             ? instruction->attributes.ldmatrix.count
                : instruction->op == KIR_RECEIVE              ? 2 * (instruction->operand_count - 1)
                : instruction->op == KIR_COOPMAT_DECODE_SLICE ? 4
                : instruction->op == KIR_COOPMAT_EACH         ? 2 + instruction->attributes.coopmat.source_count
                                                              : info->result != '-';
  require(v, instruction->result_count == results, "another number of results");
}

static void check_address(const Verifier *v, int64_t bytes, bool writes, bool may_be_shared) {
  const KirAccess *access = &v->instruction->attributes.access;
  require(v, in_range(access->buffer, may_be_shared ? KIR_SHARED : 0, v->kernel->buffers.count - 1),
          "a declared buffer");
  require(v, in_range(access->scale, INT32_MIN, INT32_MAX), "a scale of 32 bits");
  require(v, is_power_of_two_in(bytes, 1, 16), "a size of 1, 2, 4, 8 or 16 bytes");
  require(v, !writes || access->buffer == KIR_SHARED || v->kernel->buffers.items[access->buffer].is_written,
          "a buffer that is declared as written");
}

static void check_variables(const Verifier *v, int64_t first, int64_t count, KirType type) {
  require(v, in_range(first, 0, v->kernel->variables.count - count), "declared variables");
  for (int i = 0; i < count; i++)
    require(v, v->kernel->variables.items[first + i] == type, "variables of another type");
}

static const MmaInstruction *check_mma_row(const Verifier *v, MmaKind kind) {
  const KirAttributes *attributes = &v->instruction->attributes;
  require(v, in_range(attributes->mma.index, 0, mma_count() - 1), "a row of the MMA table");
  const MmaInstruction *mma = mma_of(v->instruction);
  require(v, mma->kind == kind && mma_is_available(v->target, mma), "an MMA instruction that the target has");
  require(v, mma_takes_n(mma, attributes->mma.n), "an N that the instruction takes");
  check_variables(v, attributes->mma.accumulators, mma_accumulator_count(mma, attributes->mma.n),
                  mma_register_type(mma));
  return mma;
}

static void check_mma(const Verifier *v) {
  const MmaInstruction *mma = check_mma_row(v, MMA_SYNC);
  require(v, v->instruction->operand_count == mma->a->registers + mma->b->registers + (mma->scale_type ? 2 : 0),
          "whole A and B fragments");
}

static void check_wgmma(const Verifier *v) {
  const MmaInstruction *mma = check_mma_row(v, MMA_WGMMA);
  int a_operands = v->instruction->operand_count - 2, leading_bytes = v->instruction->attributes.mma.b_leading_bytes;
  require(v, v->kernel->threads >= WARPGROUP_THREADS, "a whole warpgroup");
  require(v, a_operands == 1 || a_operands == mma->a->registers, "an A tile or a whole A fragment");
  require(v, !v->instruction->attributes.mma.b_is_transposed || dtype_is_half(mma->b_type),
          "only half types to be transposed");
  int stride_bytes = v->instruction->attributes.mma.a_stride_bytes;
  require(v,
          !v->instruction->attributes.mma.a_is_transposed ||
              (dtype_is_half(mma->a_type) && a_operands == 1 && !stride_bytes),
          "a transposed A to be a plain tile of halves");
  require(v, in_range(stride_bytes, 0, (1 << 18) - 1) && stride_bytes % 128 == 0, "a stride of whole rows");
  require(v, in_range(leading_bytes, 0, (1 << 18) - 1) && leading_bytes % 16 == 0, "a leading offset in 16-byte steps");
}

static void check_tma(const Verifier *v) {
  const KirInstruction *instruction = v->instruction;
  require(v, in_range(instruction->attributes.tma.map, 0, v->kernel->maps.count - 1), "a declared map");
  const KirTensorMap *map = &v->kernel->maps.items[instruction->attributes.tma.map];
  if (instruction->op == KIR_TMA_LOAD) {
    require(v, instruction->operand_count == 2 + map->rank + kir_im2col_axes(map), "a coordinate for each axis");
    require(v, in_range(instruction->attributes.tma.multicast_mask, 0, (1 << MAX(v->kernel->cluster_size, 1)) - 1),
            "a multicast mask within the cluster");
  }
}

static void check_memory(const Verifier *v) {
  const KirInstruction *instruction = v->instruction;
  const KirAccess *access = &instruction->attributes.access;
  switch (instruction->op) {
  case KIR_LOAD: check_address(v, access->bytes, false, true); break;
  case KIR_STORE:
    check_address(v, access->bytes, true, true);
    require(v, instruction->operand_count == 2 + MAX(1, access->bytes / 4), "a word for every 4 bytes");
    break;
  case KIR_ATOMIC:
    check_address(v, 4, true, true);
    require(v, in_range(access->atomic, KIR_ATOMIC_ADD, v->target->is_portable ? KIR_ATOMIC_OR : KIR_ATOMIC_ADD),
            "a known atomic operation");
    break;
  case KIR_SEND:
  case KIR_RECEIVE:
    check_address(v, 8, true, false);
    require(v, v->kernel->team_size, "a team");
    break;
  case KIR_PREFETCH: check_address(v, 1, false, false); break;
  case KIR_COPY_ASYNC:
    check_address(v, access->bytes, false, false);
    require(v, access->bytes >= 4, "a size of 4, 8 or 16 bytes");
    break;
  case KIR_LDMATRIX:
    require(v, is_power_of_two_in(instruction->attributes.ldmatrix.count, 1, 4), "1, 2 or 4 matrices");
    require(v,
            instruction->attributes.ldmatrix.pitch ? instruction->attributes.ldmatrix.count == 4
                                                   : !v->target->is_portable,
            "a whole tile with a pitch, or a target whose lanes give their own rows");
    break;
  case KIR_TMA_PREFETCH:
  case KIR_TMA_LOAD: check_tma(v); break;
  case KIR_STORE_ASYNC: require(v, is_power_of_two_in(instruction->operand_count - 3, 1, 4), "1, 2 or 4 words"); break;
  default: break;
  }
}

static KirCoopmat matrix_at(const Verifier *v, int place) {
  require(v, in_range(place, 0, v->kernel->matrices.count - 1), "a declared matrix");
  return v->kernel->matrices.items[place];
}

static void check_coopmat_multiply(const Verifier *v) {
  const int *sources = v->instruction->attributes.coopmat.sources;
  KirCoopmat c = matrix_at(v, kir_coopmat_of(v->instruction)), a = matrix_at(v, sources[0]),
             b = matrix_at(v, sources[1]);
  require(v, c.use == KIR_COOPMAT_ACCUMULATOR && a.use == KIR_COOPMAT_A && b.use == KIR_COOPMAT_B,
          "an accumulator, an A and a B");
  require(v, a.rows == c.rows && b.columns == c.columns && a.columns == b.rows, "matrices whose shapes agree");
  CoopmatShape granule =
      c.spans_group ? v->target->workgroup_coopmat[v->kernel->threads > 128] : target_coopmat(v->target, a.type);
  require(v, granule.m && a.rows % granule.m == 0 && b.columns % granule.n == 0 && b.rows % granule.k == 0,
          "a shape that the target has");
}

static void check_slice(const Verifier *v) {
  int words = v->instruction->operand_count - 2;
  check_address(v, dtype_size(matrix_at(v, kir_coopmat_of(v->instruction)).type),
                v->instruction->op == KIR_COOPMAT_STORE_SLICE, false);
  require(v, words > 0 && words % 4 == 0, "four numbers for each axis");
}

static void check_attributes(const Verifier *v) {
  const KirInstruction *instruction = v->instruction;
  const KirKernel *kernel = v->kernel;
  const KirAttributes *attributes = &instruction->attributes;
  switch (instruction->op) {
  case KIR_PARAM:
    require(v,
            in_range(attributes->param, 0, kernel->params.count - 1) &&
                kernel->params.items[attributes->param] == instruction->type,
            "a declared param");
    break;
  case KIR_GROUP: require(v, in_range(attributes->axis, 0, 2), "an axis of the grid"); break;
  case KIR_BITCAST:
    require(v, kir_type_bits(operand_type(v, 0)) == kir_type_bits(instruction->type), "types of one width");
    break;
  case KIR_FMA_HALVES:
  case KIR_PACK_HALVES:
  case KIR_UNPACK_HALF:
    require(v, dtype_is_half(attributes->packed.type) && in_range(instruction->attributes.packed.half, 0, 1),
            "a half type");
    break;
  case KIR_PACK_BYTES:
    require(v,
            dtype_is_byte(attributes->packed.type) ||
                (dtype_is_float8(attributes->packed.type) && target_has_float8(v->target)),
            "an 8-bit type that the target has");
    break;
  case KIR_PERMUTE_BYTES: require(v, !(attributes->selector & ~0x7777), "four choices among 8 bytes"); break;
  case KIR_GET: check_variables(v, attributes->variable, 1, instruction->type); break;
  case KIR_SET: check_variables(v, attributes->variable, 1, operand_type(v, 0)); break;
  case KIR_NAMED_BARRIER:
    require(v,
            in_range(attributes->barrier.threads, 1, kernel->threads) &&
                attributes->barrier.threads % v->target->subgroup_size == 0,
            "whole subgroups");
    break;
  case KIR_SHUFFLE_XOR: require(v, in_range(attributes->lane_mask, 0, LANES - 1), "a lane mask"); break;
  case KIR_MMA: check_mma(v); break;
  case KIR_COOPMAT_MULTIPLY: check_coopmat_multiply(v); break;
  case KIR_COOPMAT_LOAD_SLICE:
  case KIR_COOPMAT_DECODE_SLICE:
  case KIR_COOPMAT_STORE_SLICE: check_slice(v); break;
  case KIR_WGMMA: check_wgmma(v); break;
  case KIR_MBARRIER_INIT: require(v, in_range(attributes->arrivals, 1, (1 << 20) - 1), "a count of arrivals"); break;
  case KIR_SET_REGISTERS:
    require(v, in_range(attributes->registers.count, 24, 256) && attributes->registers.count % 8 == 0,
            "a multiple of 8 from 24 to 256");
    break;
  default: check_memory(v);
  }
}

// Whether the instruction touches global memory that other kernels write or read meanwhile. A prefetch into L2 does not
// count, since L2 is coherent.
static bool touches_changing_memory(const Verifier *v) {
  const KirAttributes *attributes = &v->instruction->attributes;
  KirOp op = v->instruction->op;
  if (op == KIR_TMA_LOAD) return !v->kernel->maps.items[attributes->tma.map].is_constant;
  if (!kir_is_access(op) && op != KIR_COPY_ASYNC && op != KIR_SEND && op != KIR_RECEIVE) return false;
  if (attributes->access.buffer == KIR_SHARED) return false;
  const KirBuffer *buffer = &v->kernel->buffers.items[attributes->access.buffer];
  return !buffer->is_constant && !(buffer->is_settled && op == KIR_COPY_ASYNC);
}

// With dependent launch, any number of earlier kernels may still run until the wait. The assembler is free to move a
// streaming load above it.
static void check_launch_order(Verifier *v) {
  v->has_waited |= v->instruction->op == KIR_LAUNCH_WAIT;
  if (!touches_changing_memory(v)) return;
  require(v, v->has_waited || !v->target->has_dependent_launch, "a launch wait on every path to this access");
  require(v, v->instruction->op != KIR_LOAD || v->instruction->attributes.access.load_kind != KIR_LOAD_STREAMING,
          "a constant buffer for a streaming load");
}

static void track_scope(Verifier *v) {
  const KirInstruction *instruction = v->instruction;
  KirOp op = instruction->op;
  bool branch_waits = v->has_waited;
  if (op == KIR_ELSE || op == KIR_END) {
    require(v, v->blocks.count, "an open block");
    OpenBlock block = v->blocks.items[--v->blocks.count];
    require(v, op == KIR_END || block.op == KIR_IF, "an open `if`");
    while (v->visible.count > block.visible_before) v->is_visible[v->visible.items[--v->visible.count]] = false;
    v->has_waited = block.had_waited || (block.first_branch_waits && branch_waits);
  }
  if (kir_opens_block(op) || op == KIR_ELSE)
    LIST_PUSH(v->arena, &v->blocks, (OpenBlock){op, v->visible.count, v->has_waited, op == KIR_ELSE && branch_waits});
  for (Val value = instruction->result; value < instruction->result + instruction->result_count; value++) {
    require(v, in_range(value, v->last_value + 1, v->kernel->values.count - 1), "new values, in order");
    require(v, v->kernel->values.items[value] == instruction->type, "results of their declared type");
    v->last_value = value;
    v->is_visible[value] = true;
    LIST_PUSH(v->arena, &v->visible, value);
  }
}

static void verify(Arena *scratch, void *context) {
  Verifier *v = context;
  v->arena = scratch;
  v->is_visible = NEW(scratch, bool, v->kernel->values.count);
  check_declarations(v);
  v->has_waited = true; // a kernel without a wait is never started early
  for (int at = 0; at < v->kernel->code.count; at++) v->has_waited &= v->kernel->code.items[at].op != KIR_LAUNCH_WAIT;
  for (int at = 0; at < v->kernel->code.count; at++) {
    v->instruction = &v->kernel->code.items[at];
    check_types(v);
    check_attributes(v);
    check_launch_order(v);
    track_scope(v);
  }
  require(v, !v->blocks.count, "every block to end");
}

void kir_verify(const KirKernel *kernel, const Target *target) {
  with_scratch_arena(verify, &(Verifier){.kernel = kernel, .target = target});
}
