// Legalises memory accesses, shuffles and the grid, and runs the other passes.
#include "kir/legalize.h"

#include "kir/rewrite.h"

enum { LANES = 32 };

typedef struct Legalizer {
  KirRewrite rewrite;
  const Target *target;
  Val first_group;
  int exchange; // shared byte, or -1 until a shuffle needs it
} Legalizer;

static bool is_narrow(const Legalizer *l) {
  const KirAccess *access = &l->rewrite.instruction->attributes.access;
  return access->bytes < 4 && (access->buffer == KIR_SHARED || l->target->lacks_narrow_storage);
}

// The word that holds a narrow access, and the first of its bits there.
static KirAddress containing_word(const KirRewrite *r, Val *shift) {
  KirBuilder *k = r->k;
  const KirAccess *access = &r->instruction->attributes.access;
  int buffer = access->buffer, scale = access->scale;
  if (scale % 4 == 0) {
    *shift = k_int(k, (access->displacement & 3) * 8);
    return (KirAddress){buffer, r->operands[0], scale, access->displacement & ~(int64_t)3};
  }
  CHECK(scale <= 2 && access->displacement % scale == 0);
  Val element = k_plus(k, r->operands[0], access->displacement / scale);
  *shift = k_times(k, k_with(k, KIR_AND, element, 4 / scale - 1), (int64_t)8 * scale);
  return (KirAddress){buffer, k_with(k, KIR_SHR, element, 2 / scale), 4, 0};
}

static int64_t field_mask(const KirRewrite *r) {
  return ((int64_t)1 << 8 * r->instruction->attributes.access.bytes) - 1;
}

static Val load_narrow(const KirRewrite *r) {
  Val shift, word = k_load(r->k, containing_word(r, &shift), 4, r->operands[1]);
  return k_with(r->k, KIR_AND, k_binary(r->k, KIR_USHR, word, shift), field_mask(r));
}

// Other threads may be writing the rest of the word, so the field is cleared and then set with atomics.
static void store_narrow(const KirRewrite *r) {
  KirBuilder *k = r->k;
  Val shift;
  KirAddress word = containing_word(r, &shift);
  Val others = k_unary(k, KIR_NOT, k_binary(k, KIR_SHL, k_int(k, field_mask(r)), shift));
  Val field = k_binary(k, KIR_SHL, k_with(k, KIR_AND, r->operands[2], field_mask(r)), shift);
  if (r->operands[1]) k_if(k, r->operands[1]);
  k_atomic(k, KIR_ATOMIC_AND, word, others, 0);
  k_atomic(k, KIR_ATOMIC_OR, word, field, 0);
  if (r->operands[1]) k_end(k);
}

static Val read_other_thread(Legalizer *l, Val value, Val thread) {
  KirBuilder *k = l->rewrite.k;
  if (l->exchange < 0) l->exchange = k_shared(k, 4 * l->rewrite.old->threads, 4);
  k_store(k, (KirAddress){KIR_SHARED, k_thread(k), 4, l->exchange}, 4, &value, 0);
  k_do(k, KIR_BARRIER);
  Val word = k_load(k, (KirAddress){KIR_SHARED, thread, 4, l->exchange}, 4, 0);
  k_do(k, KIR_BARRIER);
  return k_type(k, value) == KIR_F32 ? k_convert(k, KIR_BITCAST, KIR_F32, word) : word;
}

static Val shuffle(Legalizer *l) {
  const KirRewrite *r = &l->rewrite;
  KirBuilder *k = r->k;
  int size = l->target->subgroup_size;
  if (r->instruction->op == KIR_SHUFFLE_XOR) {
    int64_t lanes = r->instruction->attributes.lane_mask;
    return lanes < size ? 0 : read_other_thread(l, r->operands[0], k_with(k, KIR_XOR, k_thread(k), lanes));
  }
  if (size == LANES) return 0;
  Val thread = k_add(k, k_with(k, KIR_AND, k_thread(k), -LANES), k_modulo(k, r->operands[1], LANES));
  if (size > LANES) return k_shuffle(k, r->operands[0], k_modulo(k, thread, size));
  return read_other_thread(l, r->operands[0], thread);
}

// The value that replaces the current instruction's result, or no value if the instruction is not replaced.
static Val replacement(Legalizer *l) {
  const KirRewrite *r = &l->rewrite;
  const KirInstruction *instruction = r->instruction;
  if (instruction->type == KIR_F64 && l->target->lacks_float64)
    fail(ERROR_UNSUPPORTED, "the model computes in float64, which the device lacks");
  switch (instruction->op) {
  case KIR_GROUP:
    return l->first_group && !instruction->attributes.axis ? k_add(r->k, k_group(r->k, 0), l->first_group) : 0;
  case KIR_LOAD: return is_narrow(l) ? load_narrow(r) : 0;
  case KIR_SHUFFLE:
  case KIR_SHUFFLE_XOR: return shuffle(l);
  default: return kir_can_fold(instruction->op) ? legalize_arithmetic(r) : 0;
  }
}

static void legalize_instruction(Legalizer *l) {
  KirRewrite *r = &l->rewrite;
  KirOp op = r->instruction->op;
  if (op == KIR_PREFETCH || (op == KIR_SCHEDULE_FENCE && !l->target->has_fragments)) return;
  if (op == KIR_LAUNCH_WAIT && l->target->lacks_fences) return;
  Val value = replacement(l);
  if (value)
    r->values[r->instruction->result] = value;
  else if (op == KIR_STORE && is_narrow(l))
    store_narrow(r);
  else if (op == KIR_SUBGROUP_BARRIER && l->target->subgroup_size < LANES)
    k_do(r->k, KIR_BARRIER);
  else
    rewrite_keep(r);
}

const KirKernel *kir_legalize(Arena *arena, const KirKernel *kernel, const Target *target) {
  Legalizer l = {rewrite_begin(arena, kernel, target), target, .exchange = -1};
  for (int i = 0; i < kernel->params.count; i++) k_param(l.rewrite.k, kernel->params.items[i]);
  if (target->max_groups) {
    l.first_group = k_param(l.rewrite.k, KIR_I32);
    l.rewrite.hidden_zero = k_with(l.rewrite.k, KIR_USHR, l.first_group, 31);
  }
  for (int at = 0; at < kernel->code.count; at++) {
    rewrite_visit(&l.rewrite, at);
    legalize_instruction(&l);
  }
  const KirKernel *legal = kir_finish(l.rewrite.k);
  if (target->lacks_int64) legal = legalize_int64(arena, legal, target);
  kir_verify(legal, target);
  return legal;
}
