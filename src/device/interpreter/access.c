// Loads, stores, atomics and asynchronous copies, lane by lane.
#include <string.h>

#include "device/interpreter/machine.h"

// The byte that each active lane accesses.
typedef struct Addresses {
  LaneMask lanes;
  Region *region; // NULL for shared memory
  int64_t bytes[LANES];
} Addresses;

static void resolve(const Warp *warp, const KirInstruction *in, int bytes, Addresses *at) {
  int buffer = in->attributes.access.buffer;
  at->lanes = warp->now.active & (has_operand(in, 1) ? lanes_where(operand(warp, in, 1)) : UINT32_MAX);
  at->region = buffer == KIR_SHARED ? NULL : warp->machine->dispatch->buffers[buffer];
  // What earlier runs left in a cache is complete, so it may be fetched early unless an earlier launch writes it.
  bool is_settled = at->region && at->region->writes && in->op == KIR_COPY_ASYNC &&
                    (!at->region->last_launch || at->region->last_launch == warp->machine->dispatch->number);
  if (at->region && at->lanes && !is_settled)
    global_require_launch_wait(warp, warp->routine->kernel->buffers.items[buffer].is_constant);
  const Register *index = operand(warp, in, 0);
  EACH_LANE_IN(lane, at->lanes) {
    int64_t byte = at->bytes[lane] =
        (int64_t)index->i32[lane] * in->attributes.access.scale + in->attributes.access.displacement;
    if (!at->region)
      shared_require_range(warp, lane, byte, bytes, bytes);
    else if (byte & (bytes - 1))
      fault(warp, lane, "misaligned: %d bytes at byte %lld of %s", bytes, (long long)byte, at->region->name);
  }
}

static void gather_words(const Warp *warp, const KirInstruction *in, int first, int lane, uint32_t *words) {
  for (int i = first; i < in->operand_count; i++) words[i - first] = operand(warp, in, i)->u32[lane];
}

void execute_load(Warp *warp, const KirInstruction *in) {
  int bytes = in->attributes.access.bytes;
  GlobalAccess access = in->attributes.access.load_kind == KIR_LOAD_COHERENT ? GLOBAL_COHERENT : GLOBAL_PLAIN;
  Addresses at;
  resolve(warp, in, bytes, &at);
  uint32_t words[LANES][4] = {{0}};
  EACH_LANE_IN(lane, at.lanes) {
    if (at.region)
      global_read(warp, lane, at.region, at.bytes[lane], words[lane], bytes, access);
    else
      memcpy(words[lane], shared_read(warp, lane, (int)at.bytes[lane], bytes, plain_stamp(warp, lane)), (size_t)bytes);
  }
  for (int i = 0; i < in->result_count; i++) {
    Register *to = result(warp, in, i);
    EACH_LANE(lane) to->u32[lane] = words[lane][i];
  }
}

void execute_store(Warp *warp, const KirInstruction *in) {
  int bytes = in->attributes.access.bytes;
  Addresses at;
  resolve(warp, in, bytes, &at);
  EACH_LANE_IN(lane, at.lanes) {
    uint32_t words[4];
    gather_words(warp, in, 2, lane, words);
    if (at.region)
      global_write(warp, lane, at.region, at.bytes[lane], words, bytes, GLOBAL_PLAIN);
    else
      shared_write(warp, lane, warp->group, (int)at.bytes[lane], words, bytes, plain_stamp(warp, lane));
  }
}

static int32_t combine(const Warp *warp, const KirInstruction *in, int lane, int32_t old) {
  int32_t value = operand(warp, in, 2)->i32[lane];
  switch (in->attributes.access.atomic) {
  case KIR_ATOMIC_ADD: return (int32_t)((uint32_t)old + (uint32_t)value);
  case KIR_ATOMIC_AND: return old & value;
  default: return old | value;
  }
}

void execute_atomic(Warp *warp, const KirInstruction *in) {
  Addresses at;
  resolve(warp, in, 4, &at);
  Register *old = result(warp, in, 0);
  memset(old, POISON_BYTE, sizeof old->i32);
  EACH_LANE_IN(lane, at.lanes) {
    if (at.region)
      global_read(warp, lane, at.region, at.bytes[lane], &old->i32[lane], 4, GLOBAL_ATOMIC);
    else
      memcpy(&old->i32[lane], warp->group->shared + at.bytes[lane], 4);
    int32_t value = combine(warp, in, lane, old->i32[lane]);
    Stamp stamp = plain_stamp(warp, lane);
    stamp.kind = ACCESS_ATOMIC;
    if (at.region)
      global_write(warp, lane, at.region, at.bytes[lane], &value, 4, GLOBAL_ATOMIC);
    else
      shared_write(warp, lane, warp->group, (int)at.bytes[lane], &value, 4, stamp);
  }
  if (at.region && at.lanes) global_publish(warp);
}

void execute_copy(Warp *warp, const KirInstruction *in) {
  int bytes = in->attributes.access.bytes;
  Addresses at;
  resolve(warp, in, bytes, &at);
  EACH_LANE_IN(lane, warp->now.active) {
    uint32_t words[4] = {0};
    int byte = operand(warp, in, 2)->i32[lane];
    shared_require_range(warp, lane, byte, bytes, bytes);
    if (at.lanes >> lane & 1U) global_read(warp, lane, at.region, at.bytes[lane], words, bytes, GLOBAL_PLAIN);
    shared_write(warp, lane, warp->group, byte, words, bytes, (Stamp){.kind = ACCESS_COPY});
    LIST_PUSH(warp->machine->arena, &warp->copies, (PendingCopy){byte, bytes, lane, warp->now.copy_groups[lane] + 1});
  }
}

void execute_copy_wait(Warp *warp, const KirInstruction *in) {
  int kept = 0;
  for (int i = 0; i < warp->copies.count; i++) {
    PendingCopy copy = warp->copies.items[i];
    if (warp->now.active >> copy.lane & 1U &&
        (int64_t)copy.batch + in->attributes.pending <= warp->now.copy_groups[copy.lane])
      shared_land_copy(warp, copy);
    else
      warp->copies.items[kept++] = copy;
  }
  warp->copies.count = kept;
}

void execute_store_async(Warp *warp, const KirInstruction *in) {
  int first_word = 3, bytes = 4 * (in->operand_count - first_word);
  EACH_LANE_IN(lane, warp->now.active) {
    int byte = operand(warp, in, 0)->i32[lane];
    shared_require_range(warp, lane, byte, bytes, bytes);
    Group *group = reach_group(warp, lane, operand(warp, in, 1)->i32[lane]);
    Mbarrier *mbarrier = find_mbarrier(warp, lane, group, operand(warp, in, 2)->i32[lane]);
    Stamp stamp = mbarrier_count_bytes(warp, lane, mbarrier, bytes);
    uint32_t words[4];
    gather_words(warp, in, first_word, lane, words);
    shared_write(warp, lane, group, byte, words, bytes, stamp);
  }
}

void execute_send(Warp *warp, const KirInstruction *in) {
  uint32_t message[2];
  Addresses at;
  resolve(warp, in, sizeof message, &at);
  EACH_LANE_IN(lane, at.lanes) {
    gather_words(warp, in, 2, lane, message);
    global_write(warp, lane, at.region, at.bytes[lane], message, sizeof message, GLOBAL_ATOMIC);
  }
}

// A message that is overwritten before it is received shows as a deadlock.
bool execute_receive(Warp *warp, const KirInstruction *in) {
  const KirAccess *access = &in->attributes.access;
  const Region *region = warp->machine->dispatch->buffers[access->buffer];
  global_require_launch_wait(warp, false);
  for (int i = 0; i < in->result_count; i += 2) {
    EACH_LANE_IN(lane, warp->now.active) {
      int64_t byte = (int64_t)operand(warp, in, 1 + i / 2)->i32[lane] * access->scale + access->displacement;
      uint32_t messages[2][2], tag = operand(warp, in, 0)->u32[lane];
      if (byte & 15) fault(warp, lane, "misaligned: two messages at byte %lld of %s", (long long)byte, region->name);
      global_read(warp, lane, region, byte, messages, sizeof messages, GLOBAL_COHERENT);
      if (messages[0][1] != tag || messages[1][1] != tag) return false;
      for (int j = 0; j < 2; j++) result(warp, in, i + j)->u32[lane] = messages[j][0];
    }
  }
  return true;
}
