// Barriers of every kind, which carry vector clocks from warp to warp, and the checks at a group's start and exit.
#include <string.h>

#include "device/interpreter/machine.h"

enum { MAX_MBARRIER_COUNT = (1 << 20) - 1 };

static void join(const Machine *machine, Clock to, const uint32_t *from) {
  for (int i = 0; i < machine->clock_size; i++) to[i] = MAX(to[i], from[i]);
}

void warp_converge(Warp *warp) {
  warp->now.converged = warp->now.epoch++;
  warp->now.dirty = 0;
}

// A lane's release covers the writes of other lanes only if the warp has converged since.
static void release(Warp *warp, Clock to, bool with_writes) {
  WarpState *now = &warp->now;
  uint32_t *visible = known(warp, PLANE_VISIBLE, warp->id);
  if (with_writes) *visible = now->dirty & ~now->active ? MAX(*visible, now->converged) : now->epoch;
  *known(warp, PLANE_ORDERED, warp->id) = now->epoch++;
  join(warp->machine, to, warp->clock);
}

void barrier_reset(Machine *machine, Barrier *barrier, int expected) {
  Clock clocks = barrier->gathering ? barrier->gathering : NEW(machine->arena, uint32_t, 2 * machine->clock_size);
  memset(clocks, 0, 2 * (size_t)machine->clock_size * sizeof *clocks);
  *barrier = (Barrier){.expected = expected, .gathering = clocks, .completed = clocks + machine->clock_size};
}

static void complete_phase(const Machine *machine, Barrier *barrier) {
  memcpy(barrier->completed, barrier->gathering, (size_t)machine->clock_size * sizeof(uint32_t));
  barrier->arrived = 0;
  barrier->phase++;
}

static Barrier *named_barrier(const Warp *warp, const KirInstruction *in) {
  if (in->op == KIR_BARRIER) return &warp->group->barriers[0];
  const int32_t *ids = operand(warp, in, 0)->i32;
  EACH_LANE_IN(lane, warp->lanes) {
    if (ids[lane] < 1 || ids[lane] >= NAMED_BARRIERS) fault(warp, lane, "there is no barrier %d", ids[lane]);
    if (ids[lane] != ids[0]) fault(warp, lane, "divergence: the lanes name different barriers");
  }
  return &warp->group->barriers[ids[0]];
}

// Those that wait take the clock at once, since the barrier may complete again before they run.
static void wake_waiters(Group *group, Barrier *barrier) {
  const Machine *machine = group->warps->machine;
  complete_phase(machine, barrier);
  memset(barrier->gathering, 0, (size_t)machine->clock_size * sizeof(uint32_t));
  for (Warp *warp = group->warps; warp < group->warps + machine->group_warps; warp++) {
    if (warp->now.awaited != barrier) continue;
    join(machine, warp->clock, barrier->completed);
    warp->now.awaited = NULL;
  }
}

static void arrive_at_barrier(Warp *warp, const KirInstruction *in, bool waits) {
  require_all_lanes(warp);
  Barrier *barrier = named_barrier(warp, in);
  int threads = in->op == KIR_BARRIER ? warp->machine->group_warps * LANES : in->attributes.barrier.threads;
  if (barrier->arrived && barrier->expected != threads)
    fault(warp, WHOLE_WARP, "the barrier is in use for %d threads, not %d", barrier->expected, threads);
  // In a warp-specialised kernel, producers and consumers reach one barrier at different instructions.
  if (barrier->arrived && in->op == KIR_BARRIER && barrier->pc != warp->now.pc && !warp->routine->target->has_mbarriers)
    fault(warp, WHOLE_WARP, "divergence: other threads wait at the barrier at instruction %d", barrier->pc);
  barrier->expected = threads;
  barrier->pc = warp->now.pc;
  warp_converge(warp);
  release(warp, barrier->gathering, true);
  if (waits) warp->now.awaited = barrier;
  barrier->arrived += LANES;
  if (barrier->arrived == threads) wake_waiters(warp->group, barrier);
}

bool execute_barrier(Warp *warp, const KirInstruction *in) {
  if (!warp->now.is_waiting) arrive_at_barrier(warp, in, in->op == KIR_BARRIER || in->attributes.barrier.waits);
  warp->now.is_waiting = warp->now.awaited != NULL;
  return !warp->now.is_waiting;
}

static void settle_cluster_barrier(Machine *machine) {
  Barrier *barrier = &machine->cluster_barrier;
  if (barrier->arrived && barrier->arrived == barrier->expected) complete_phase(machine, barrier);
}

void execute_cluster_arrive(Warp *warp, const KirInstruction *in) {
  require_all_lanes(warp);
  if (warp->now.has_arrived_at_cluster)
    fault(warp, WHOLE_WARP, "a second arrival at the cluster's barrier before a wait");
  Barrier *barrier = &warp->machine->cluster_barrier;
  if (in->attributes.releases) warp_converge(warp);
  release(warp, barrier->gathering, in->attributes.releases);
  warp->now.has_arrived_at_cluster = true;
  warp->now.cluster_phase = barrier->phase;
  barrier->arrived++;
  settle_cluster_barrier(warp->machine);
}

bool execute_cluster_wait(Warp *warp) {
  require_all_lanes(warp);
  if (!warp->now.has_arrived_at_cluster) fault(warp, WHOLE_WARP, "a wait at the cluster's barrier without an arrival");
  const Barrier *barrier = &warp->machine->cluster_barrier;
  if (barrier->phase == warp->now.cluster_phase) return false;
  join(warp->machine, warp->clock, barrier->completed);
  warp->now.has_arrived_at_cluster = false;
  return true;
}

Group *reach_group(Warp *warp, int lane, int rank) {
  const Machine *machine = warp->machine;
  if (rank < 0 || rank >= machine->cluster_size) fault(warp, lane, "the cluster has no rank %d", rank);
  Group *group = &machine->groups[rank];
  bool has_started = group == warp->group;
  for (int i = 0; i < machine->group_warps && !has_started; i++)
    has_started = *known(warp, PLANE_ORDERED, group->warps[i].id) > 0;
  if (!has_started) fault(warp, lane, "a remote access to rank %d, which may not have started", rank);
  if (!group->running_warps) fault(warp, lane, "a remote access to rank %d, which has exited", rank);
  return group;
}

void execute_mbarrier_init(Warp *warp, const KirInstruction *in) {
  Group *group = warp->group;
  EACH_LANE_IN(lane, warp->now.active) {
    int byte = operand(warp, in, 0)->i32[lane];
    shared_require_range(warp, lane, byte, 8, 8);
    if (group->mbarrier_count == MAX_MBARRIERS) fault(warp, lane, "too many mbarriers to interpret");
    shared_write(warp, lane, group, byte, &(uint64_t){0}, 8, (Stamp){.kind = ACCESS_MBARRIER});
    Mbarrier *mbarrier = &group->mbarriers[group->mbarrier_count];
    *mbarrier = (Mbarrier){.barrier = mbarrier->barrier, .byte = byte, .set_up = plain_stamp(warp, lane)};
    mbarrier->id = group->rank * MAX_MBARRIERS + group->mbarrier_count++;
    barrier_reset(warp->machine, &mbarrier->barrier, in->attributes.arrivals);
  }
}

Mbarrier *find_mbarrier(const Warp *warp, int lane, Group *group, int byte) {
  for (Mbarrier *mbarrier = group->mbarriers; mbarrier < group->mbarriers + group->mbarrier_count; mbarrier++) {
    if (mbarrier->byte != byte || !comes_before(mbarrier->set_up, warp, lane, PLANE_ORDERED)) continue;
    if (group != warp->group && !mbarrier->is_fenced)
      fault(warp, lane, "no async fence follows the set-up of the remote mbarrier at shared byte %d", byte);
    return mbarrier;
  }
  fault(warp, lane, "the mbarrier at shared byte %d of rank %d may not have been set up", byte, group->rank);
}

static void settle_mbarrier(const Warp *warp, int lane, Mbarrier *mbarrier) {
  Barrier *barrier = &mbarrier->barrier;
  if (barrier->arrived > barrier->expected)
    fault(warp, lane, "more than %d arrivals in a phase of the mbarrier at shared byte %d, which waits for %lld bytes",
          barrier->expected, mbarrier->byte, (long long)mbarrier->pending_bytes);
  if (mbarrier->pending_bytes > MAX_MBARRIER_COUNT || mbarrier->pending_bytes < -MAX_MBARRIER_COUNT)
    fault(warp, lane, "the byte count of the mbarrier at shared byte %d is out of range", mbarrier->byte);
  if (barrier->arrived < barrier->expected || mbarrier->pending_bytes) return;
  barrier->gathering[PLANE_COUNT * warp->machine->warp_count + mbarrier->id] = barrier->phase + 1;
  complete_phase(warp->machine, barrier);
}

Stamp mbarrier_count_bytes(Warp *warp, int lane, Mbarrier *mbarrier, int bytes) {
  if (!mbarrier->is_fenced)
    fault(warp, lane, "no async fence follows the set-up of the mbarrier at shared byte %d", mbarrier->byte);
  if (*known_phases(warp, mbarrier->id) < mbarrier->barrier.phase)
    fault(warp, lane,
          "these bytes may count towards the wrong phase of the mbarrier at shared byte %d: it expected "
          "too few, or this thread has not waited for its last phase",
          mbarrier->byte);
  mbarrier->counted_phase = mbarrier->barrier.phase + 1;
  mbarrier->pending_bytes -= bytes;
  // The bytes cannot land before they are sent, so whoever sees them land knows that the sender has come this far.
  release(warp, mbarrier->barrier.gathering, false);
  settle_mbarrier(warp, lane, mbarrier);
  return (Stamp){mbarrier->counted_phase, (uint16_t)mbarrier->id, 0, ACCESS_COUNTED};
}

void execute_mbarrier_arrive(Warp *warp, const KirInstruction *in) {
  if (warp->now.active == warp->lanes) warp_converge(warp);
  EACH_LANE_IN(lane, warp->now.active) {
    Group *group = has_operand(in, 2) ? reach_group(warp, lane, operand(warp, in, 2)->i32[lane]) : warp->group;
    Mbarrier *mbarrier = find_mbarrier(warp, lane, group, operand(warp, in, 0)->i32[lane]);
    if (has_operand(in, 1)) mbarrier->pending_bytes += operand(warp, in, 1)->u32[lane];
    group->remote_epochs[warp->id] = warp->now.epoch;
    release(warp, mbarrier->barrier.gathering, true);
    mbarrier->barrier.arrived++;
    settle_mbarrier(warp, lane, mbarrier);
  }
}

bool execute_mbarrier_wait(Warp *warp, const KirInstruction *in) {
  const Mbarrier *seen = NULL;
  EACH_LANE_IN(lane, warp->now.active) {
    int byte = operand(warp, in, 0)->i32[lane];
    uint32_t parity = operand(warp, in, 1)->u32[lane];
    if (parity > 1) fault(warp, lane, "a parity of %u", parity);
    const Mbarrier *mbarrier = seen && seen->byte == byte ? seen : find_mbarrier(warp, lane, warp->group, byte);
    if (mbarrier->barrier.phase % 2 == parity) return false;
    if (mbarrier != seen) join(warp->machine, warp->clock, mbarrier->barrier.completed);
    seen = mbarrier;
  }
  return true;
}

void execute_async_fence(Warp *warp) {
  WarpState *now = &warp->now;
  now->unfenced &= ~now->active;
  if (!now->unfenced) *known(warp, PLANE_ASYNC_VISIBLE, warp->id) = now->epoch++;
  for (int i = 0; i < warp->group->mbarrier_count; i++) {
    Mbarrier *mbarrier = &warp->group->mbarriers[i];
    if (mbarrier->set_up.agent == warp->id && now->active >> mbarrier->set_up.lane & 1U) mbarrier->is_fenced = true;
  }
}

// A warp that asks for more registers waits until others of its group have given them up.
bool execute_set_registers(Warp *warp, const KirInstruction *in) {
  require_all_lanes(warp);
  int count = in->attributes.registers.count, growth = count - warp->now.register_budget;
  if (in->attributes.registers.raises ? growth < 0 : growth > 0)
    fault(warp, WHOLE_WARP, "going from %d to %d registers is the wrong direction", warp->now.register_budget, count);
  if (growth > warp->group->spare_registers) return false;
  warp->group->spare_registers -= growth;
  warp->now.register_budget = count;
  return true;
}

// No write to a group's shared memory may be in flight when it exits, because the next group reuses that memory.
static void check_group_exit(const Warp *last) {
  const Machine *machine = last->machine;
  const Group *group = last->group;
  for (int i = 0; i < group->mbarrier_count; i++) {
    const Mbarrier *mbarrier = &group->mbarriers[i];
    if (group->at_exit[PLANE_COUNT * machine->warp_count + mbarrier->id] < mbarrier->counted_phase)
      fault(last, WHOLE_WARP, "the group exits with writes in flight to the mbarrier at shared byte %d",
            mbarrier->byte);
  }
  for (int id = 0; id < machine->warp_count; id++)
    if (group->at_exit[PLANE_ORDERED * machine->warp_count + id] < group->remote_epochs[id])
      fault(last, WHOLE_WARP, "the group may have exited before a remote access by subgroup %d of rank %d",
            id % machine->group_warps, id / machine->group_warps);
}

void warp_exit(Warp *warp) {
  Machine *machine = warp->machine;
  if (warp->now.finished_wgmma_groups < warp->now.last_wgmma_group)
    fault(warp, WHOLE_WARP, "the thread exits with a wgmma in flight");
  release(warp, warp->group->at_exit, true);
  if (!--warp->group->running_warps) check_group_exit(warp);
  // The cluster's barrier counts only threads that have not exited.
  Barrier *barrier = &machine->cluster_barrier;
  if (warp->now.has_arrived_at_cluster && warp->now.cluster_phase == barrier->phase) barrier->arrived--;
  barrier->expected--;
  settle_cluster_barrier(machine);
}
