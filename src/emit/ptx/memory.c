// PTX for addresses, loads, stores, atomics, cp.async, mbarriers and TMA.
#include "emit/ptx/printer.h"

int64_t ptx_split(const PtxPrinter *p, int operand, int step, Val *rest) {
  Val value = p->instruction->operands[operand];
  const KirInstruction *source = p->sources[value];
  int64_t constant = 0;
  *rest = value;
  if (ptx_is_constant(p, value, &constant))
    *rest = 0;
  else if (source->op == KIR_ADD && ptx_is_constant(p, source->operands[1], &constant))
    *rest = source->operands[0];
  if (constant % step == 0) return constant;
  *rest = value;
  return 0;
}

// The register that holds the buffer's start plus index * scale.
static const char *address_register(PtxPrinter *p, int64_t buffer, Val index, int64_t scale) {
  bool is_shared = buffer == KIR_SHARED;
  const char *start = is_shared ? "%shared" : arena_printf(p->arena, "%%base%d", (int)buffer), *name;
  int64_t constant;
  if (!index || (ptx_is_constant(p, index, &constant) && !constant)) return start;
  if (ptx_derive(p, (int64_t[]){buffer, index, scale}, is_shared ? KIR_I32 : KIR_I64, &name))
    ptx_emit(p, "mad.$?.s32 $?, $?, $?, $?", is_shared ? "lo" : "wide", name, ptx_register(p, index),
             ptx_number(p, scale), start);
  return name;
}

static const char *displace(PtxPrinter *p, const char *start, int64_t displacement) {
  if (displacement < INT32_MIN || displacement > INT32_MAX) {
    ptx_emit(p, "add.s64 %w, $?, $?", start, ptx_number(p, displacement));
    return "[%w]";
  }
  return arena_printf(p->arena, "[%s+%d]", start, (int)displacement);
}

const char *ptx_shared_address(PtxPrinter *p, int operand) {
  Val rest;
  int64_t constant = ptx_split(p, operand, 1, &rest);
  return displace(p, address_register(p, KIR_SHARED, rest, 1), constant);
}

static const char *own_address(PtxPrinter *p) {
  const KirAccess *access = &p->instruction->attributes.access;
  return displace(p, address_register(p, access->buffer, p->instruction->operands[0], access->scale),
                  access->displacement);
}

static const char *space(const PtxPrinter *p) {
  return p->instruction->attributes.access.buffer == KIR_SHARED ? "shared" : "global";
}

static const char *width(int64_t bytes) {
  return bytes == 1 ? "u8" : bytes == 2 ? "u16" : bytes == 4 ? "b32" : bytes == 8 ? "v2.b32" : "v4.b32";
}

static const char *words_from(const PtxPrinter *p, int first) {
  int count = p->instruction->operand_count - first;
  return count == 1 ? ptx_register(p, p->instruction->operands[first]) : ptx_operands(p, first, count);
}

static void clear_masked_results(PtxPrinter *p) {
  for (int i = 0; p->instruction->operands[1] && i < p->instruction->result_count; i++)
    ptx_emit(p, "mov.b32 $?, 0", ptx_register(p, p->instruction->result + i));
}

static const char *load_kind(const PtxPrinter *p) {
  int64_t buffer = p->instruction->attributes.access.buffer;
  bool is_coherent = p->instruction->attributes.access.load_kind == KIR_LOAD_COHERENT;
  if (buffer == KIR_SHARED) return is_coherent ? "volatile.shared" : "shared";
  if (is_coherent) return p->target->architecture >= 70 ? "relaxed.gpu.global" : "volatile.global";
  if (p->instruction->attributes.access.load_kind == KIR_LOAD_STREAMING && p->target->architecture >= 80)
    return "global.nc.L1::no_allocate.L2::256B";
  // The read-only path is wrong for what an earlier kernel may still be writing when this one starts.
  return p->kernel->buffers.items[buffer].is_constant ? "global.nc" : "global";
}

static void print_load(PtxPrinter *p) {
  const KirInstruction *instruction = p->instruction;
  const char *address = own_address(p);
  clear_masked_results(p);
  ptx_emit(p, "?ld.$?.$? $?, $?", load_kind(p), width(instruction->attributes.access.bytes),
           instruction->result_count == 1 ? ptx_register(p, instruction->result) : ptx_results(p), address);
}

static void print_atomic(PtxPrinter *p) {
  clear_masked_results(p);
  ptx_emit(p, "?atom.$?.add.s32 $r, $?, $2", space(p), own_address(p));
}

static void print_copy(PtxPrinter *p) {
  const char *to = ptx_shared_address(p, 2), *from = own_address(p);
  bool is_masked = p->instruction->operands[1];
  if (is_masked) ptx_emit(p, "selp.b32 %t0, #{access.bytes}, 0, $1");
  ptx_emit(p, "cp.async.$?.shared.global.L2::128B $?, $?, #{access.bytes}$?",
           p->instruction->attributes.access.bytes == 16 ? "cg" : "ca", to, from, is_masked ? ", %t0" : "");
}

// The address of a shared byte in the group whose rank is another operand.
static const char *remote_address(PtxPrinter *p, int operand, int rank_operand) {
  Val byte = p->instruction->operands[operand], rank = p->instruction->operands[rank_operand];
  const char *local = address_register(p, KIR_SHARED, byte, 1), *name;
  if (ptx_derive(p, (int64_t[]){PTX_KEY_REMOTE, byte, rank}, KIR_I32, &name))
    ptx_emit(p, "mapa.shared::cluster.u32 $?, $?, $?", name, local, ptx_register(p, rank));
  return displace(p, name, 0);
}

static void print_store_async(PtxPrinter *p) {
  const char *form = width(4 * (int64_t)(p->instruction->operand_count - 3)), *to = remote_address(p, 0, 1);
  ptx_emit(p, "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.$? $?, $?, $?", form, to, words_from(p, 3),
           remote_address(p, 2, 1));
}

static void print_arrival(PtxPrinter *p) {
  Val bytes = p->instruction->operands[1], rank = p->instruction->operands[2];
  ptx_emit(p, bytes ? "mbarrier.arrive.expect_tx.shared::$?.b64 _, $?, $1" : "mbarrier.arrive.shared::$?.b64 _, $?",
           rank ? "cluster" : "cta", rank ? remote_address(p, 0, 2) : ptx_shared_address(p, 0));
}

static void print_mbarrier_wait(PtxPrinter *p) {
  const char *address = ptx_shared_address(p, 0), *again = ptx_new_label(p);
  text_printf(&p->body, "%s:\n", again);
  ptx_emit(p, "mbarrier.try_wait.parity$?.shared::cta.b64 %q, $?, $1; @!%q bra $?",
           p->uses[KIR_STORE_ASYNC] ? ".acquire.cluster" : "", address, again);
}

// All loads are in flight together, and all are repeated if one finds an old tag. Only an element of 64 bits is sure to
// be read in one piece.
static void print_receive(PtxPrinter *p) {
  const KirInstruction *instruction = p->instruction;
  const KirAccess *access = &instruction->attributes.access;
  int count = instruction->operand_count - 1;
  const char **starts = NEW(p->arena, const char *, count), *again = ptx_new_label(p);
  for (int i = 0; i < count; i++)
    starts[i] = address_register(p, access->buffer, instruction->operands[1 + i], access->scale);
  text_printf(&p->body, "%s:\n  {\n  .reg .b64 message<%d>;\n", again, 2 * count);
  for (int i = 0; i < 2 * count; i += 2)
    ptx_emit(p, "ld.relaxed.gpu.global.v2.b64 {message$?, message$?}, $?", ptx_number(p, i), ptx_number(p, i + 1),
             displace(p, starts[i / 2], access->displacement));
  for (int i = 0; i < 2 * count; i++)
    ptx_emit(p,
             i ? "mov.b64 {$?, %t0}, message$?; setp.ne.or.b32 %q, %t0, $0, %q"
               : "mov.b64 {$?, %t0}, message$?; setp.ne.b32 %q, %t0, $0",
             ptx_register(p, instruction->result + i), ptx_number(p, i));
  text_printf(&p->body, "  }\n  @%%q bra %s;\n", again);
}

static void print_send(PtxPrinter *p) {
  const char *address = own_address(p);
  text_printf(&p->body, "  {\n  .reg .b64 message;\n");
  ptx_emit(p, "mov.b64 message, {$2, $3}; ?st.relaxed.gpu.global.b64 $?, message", address);
  text_printf(&p->body, "  }\n");
}

#define EVICT_FIRST_POLICY "0x12F0000000000000" // the L2 cache policy that marks every line evict-first

static void print_tma_load(PtxPrinter *p) {
  enum { OWN_DESTINATION = 100 }; // from here on PTX has .shared::cta, without which an RTX 50 calls a routine
  const KirInstruction *instruction = p->instruction;
  const KirTensorMap *map = &p->kernel->maps.items[instruction->attributes.tma.map];
  const char *tile = ptx_shared_address(p, 0), *barrier = ptx_shared_address(p, 1);
  int64_t multicast = instruction->attributes.tma.multicast_mask;
  bool evicts_first = instruction->attributes.tma.evicts_first;
  static const char *const OFFSETS[] = {"", ", {%h0}", ", {%h0, %h1}", ", {%h0, %h1, %h2}"};
  static const char *const NARROWINGS[] = {"", "cvt.u16.u32 %h0, $5", "cvt.u16.u32 %h0, $6; cvt.u16.u32 %h1, $7",
                                           "cvt.u16.u32 %h0, $7; cvt.u16.u32 %h1, $8; cvt.u16.u32 %h2, $9"};
  int axes = kir_im2col_axes(map);
  if (axes) ptx_emit(p, NARROWINGS[axes]);
  ptx_emit(p,
           "cp.async.bulk.tensor.$?d.shared::$?.global$?.mbarrier::complete_tx::bytes$?$? $?, "
           "[%map#{tma.map}, $?], $?$?$?$?",
           ptx_number(p, map->rank), multicast || p->target->architecture < OWN_DESTINATION ? "cluster" : "cta",
           map->is_im2col ? ".im2col" : "", multicast ? ".multicast::cluster" : "",
           evicts_first ? ".L2::cache_hint" : "", tile, ptx_operands(p, 2, map->rank), barrier, OFFSETS[axes],
           multicast ? arena_printf(p->arena, ", %d", (int)multicast) : "",
           evicts_first ? ", " EVICT_FIRST_POLICY : "");
}

bool ptx_print_memory(PtxPrinter *p) {
  switch (p->instruction->op) {
  case KIR_LOAD: print_load(p); break;
  case KIR_STORE:
    ptx_emit(p, "?st.$?.$? $?, $?", space(p), width(p->instruction->attributes.access.bytes), own_address(p),
             words_from(p, 2));
    break;
  case KIR_ATOMIC: print_atomic(p); break;
  case KIR_PREFETCH: ptx_emit(p, "?prefetch.global.L2 $?", own_address(p)); break;
  case KIR_FENCE: ptx_emit(p, p->target->architecture >= 70 ? "fence.acq_rel.gpu" : "membar.gl"); break;
  case KIR_COPY_ASYNC: print_copy(p); break;
  case KIR_MBARRIER_INIT:
    ptx_emit(p, "mbarrier.init.shared::cta.b64 $?, #{arrivals}", ptx_shared_address(p, 0));
    p->has_unfenced_mbarrier = true;
    break;
  case KIR_ASYNC_FENCE:
    if (p->has_unfenced_mbarrier) ptx_emit(p, "fence.mbarrier_init.release.cluster");
    ptx_emit(p, "fence.proxy.async.shared::cta");
    p->has_unfenced_mbarrier = false;
    break;
  case KIR_MBARRIER_ARRIVE: print_arrival(p); break;
  case KIR_MBARRIER_WAIT: print_mbarrier_wait(p); break;
  case KIR_TMA_LOAD: print_tma_load(p); break;
  case KIR_STORE_ASYNC: print_store_async(p); break;
  case KIR_SEND: print_send(p); break;
  case KIR_RECEIVE: print_receive(p); break;
  default: return false;
  }
  return true;
}
