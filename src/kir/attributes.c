// The table of each operation's attributes.
#include "kir/attributes.h"

#include <stddef.h>
#include <string.h>

#define FIELD(member)                                                                                                  \
  { #member, offsetof(KirAttributes, member), sizeof(((KirAttributes *)0)->member) }
#define ADDRESS FIELD(access.buffer), FIELD(access.scale), FIELD(access.displacement)
#define LIST_OF(...) ((const KirField[]){__VA_ARGS__, {NULL, 0, 0}})

static const KirField *const FIELDS[KIR_OP_COUNT] = {
    [KIR_CONST] = LIST_OF(FIELD(bits)),
    [KIR_PARAM] = LIST_OF(FIELD(param)),
    [KIR_GROUP] = LIST_OF(FIELD(axis)),
    [KIR_PACK_HALVES] = LIST_OF(FIELD(packed.type)),
    [KIR_UNPACK_HALF] = LIST_OF(FIELD(packed.type), FIELD(packed.half)),
    [KIR_PACK_BYTES] = LIST_OF(FIELD(packed.type)),
    [KIR_FMA_HALVES] = LIST_OF(FIELD(packed.type)),
    [KIR_PERMUTE_BYTES] = LIST_OF(FIELD(selector)),
    [KIR_GET] = LIST_OF(FIELD(variable)),
    [KIR_SET] = LIST_OF(FIELD(variable)),
    [KIR_LOAD] = LIST_OF(ADDRESS, FIELD(access.bytes), FIELD(access.load_kind)),
    [KIR_STORE] = LIST_OF(ADDRESS, FIELD(access.bytes)),
    [KIR_ATOMIC] = LIST_OF(ADDRESS, FIELD(access.atomic)),
    [KIR_PREFETCH] = LIST_OF(ADDRESS),
    [KIR_SEND] = LIST_OF(ADDRESS),
    [KIR_RECEIVE] = LIST_OF(ADDRESS),
    [KIR_NAMED_BARRIER] = LIST_OF(FIELD(barrier.threads), FIELD(barrier.waits)),
    [KIR_SHUFFLE_XOR] = LIST_OF(FIELD(lane_mask)),
    [KIR_COPY_ASYNC] = LIST_OF(ADDRESS, FIELD(access.bytes)),
    [KIR_COPY_WAIT] = LIST_OF(FIELD(pending)),
    [KIR_LDMATRIX] = LIST_OF(FIELD(ldmatrix.count), FIELD(ldmatrix.is_transposed), FIELD(ldmatrix.pitch),
                             FIELD(ldmatrix.goes_across)),
    [KIR_MMA] = LIST_OF(FIELD(mma.index), FIELD(mma.accumulators), FIELD(mma.n)),
    [KIR_MBARRIER_INIT] = LIST_OF(FIELD(arrivals)),
    [KIR_TMA_PREFETCH] = LIST_OF(FIELD(tma.map)),
    [KIR_TMA_LOAD] = LIST_OF(FIELD(tma.map), FIELD(tma.multicast_mask), FIELD(tma.evicts_first)),
    [KIR_WGMMA] = LIST_OF(FIELD(mma.index), FIELD(mma.accumulators), FIELD(mma.n), FIELD(mma.b_is_transposed),
                          FIELD(mma.b_leading_bytes), FIELD(mma.a_is_transposed), FIELD(mma.a_stride_bytes)),
    [KIR_WGMMA_WAIT] = LIST_OF(FIELD(pending)),
    [KIR_SET_REGISTERS] = LIST_OF(FIELD(registers.count), FIELD(registers.raises)),
    [KIR_CLUSTER_ARRIVE] = LIST_OF(FIELD(releases)),
    [KIR_COOPMAT_FILL] = LIST_OF(FIELD(coopmat.matrix)),
    [KIR_COOPMAT_LOAD] = LIST_OF(FIELD(coopmat.matrix), FIELD(coopmat.stride), FIELD(coopmat.is_column_major)),
    [KIR_COOPMAT_STORE] = LIST_OF(FIELD(coopmat.matrix), FIELD(coopmat.stride), FIELD(coopmat.is_column_major)),
    [KIR_COOPMAT_MULTIPLY] = LIST_OF(FIELD(coopmat.matrix), FIELD(coopmat.sources[0]), FIELD(coopmat.sources[1])),
    [KIR_COOPMAT_SCALE] = LIST_OF(FIELD(coopmat.matrix), FIELD(coopmat.sources[0])),
    [KIR_COOPMAT_ADD] = LIST_OF(FIELD(coopmat.matrix), FIELD(coopmat.sources[0])),
    [KIR_COOPMAT_LOAD_SLICE] = LIST_OF(ADDRESS, FIELD(access.matrix), FIELD(access.slice_flags)),
    [KIR_COOPMAT_STORE_SLICE] = LIST_OF(ADDRESS, FIELD(access.matrix), FIELD(access.slice_flags)),
    [KIR_COOPMAT_CONVERT] = LIST_OF(FIELD(coopmat.matrix), FIELD(coopmat.sources[0])),
    [KIR_COOPMAT_REDUCE] = LIST_OF(FIELD(coopmat.matrix), FIELD(coopmat.sources[0]), FIELD(coopmat.reduction)),
    [KIR_COOPMAT_EACH] = LIST_OF(FIELD(coopmat.matrix), FIELD(coopmat.source_count), FIELD(coopmat.sources[0]),
                                 FIELD(coopmat.sources[1]), FIELD(coopmat.sources[2])),
    [KIR_COOPMAT_DECODE_SLICE] = LIST_OF(ADDRESS, FIELD(access.matrix), FIELD(access.slice_flags)),
};

const KirField *kir_fields(KirOp op) {
  static const KirField NONE = {NULL, 0, 0};
  return FIELDS[op] ? FIELDS[op] : &NONE;
}

int64_t kir_field_value(const KirInstruction *instruction, const KirField *field) {
  union {
    bool flag;
    int32_t word;
    int64_t wide;
  } value = {.wide = 0};
  memcpy(&value, (const char *)&instruction->attributes + field->offset, field->size);
  return field->size == sizeof value.wide ? value.wide : field->size == sizeof value.word ? value.word : value.flag;
}
