// Global memory: its bounds, and the record of who wrote each part of it.
#include <string.h>

#include "device/interpreter/machine.h"

// In place of a thread: the last write was atomic.
static const uint32_t ANY_THREAD = UINT32_MAX;

int64_t region_cell_count(const Region *region) {
  return ceil_div(round_up(region->bytes, 4), 1 << region->cell_shift);
}

void region_track(Region *region, GlobalWrite *writes) {
  if (region->bytes) memset(region->data, POISON_BYTE, (size_t)region->bytes);
  region->is_unwritten = true;
  region->writes = memset(writes, 0, (size_t)region_cell_count(region) * sizeof *writes);
}

int64_t region_first_unwritten_byte(const Region *region) {
  for (int64_t byte = 0; byte < region->bytes; byte += 1 << region->cell_shift)
    if (!region->writes[byte >> region->cell_shift].launch) return byte;
  return -1;
}

void global_require_launch_wait(const Warp *warp, bool is_constant) {
  if (warp->routine->target->has_dependent_launch && !is_constant && !*known(warp, PLANE_LAUNCH_WAIT, 0))
    fault(warp, SEVERAL_LANES, "an access to global memory comes before the launch wait");
}

// An atomic update of a narrow element takes its whole word, which may reach past the last element.
static void require_range(const Warp *warp, int lane, const Region *region, int64_t byte, int bytes,
                          GlobalAccess access) {
  int64_t size = access == GLOBAL_PLAIN ? region->bytes : round_up(region->bytes, 4);
  if (byte < 0 || byte + bytes > size)
    fault(warp, lane, "out of range: %d bytes at byte %lld of %s, which has %lld", bytes, (long long)byte, region->name,
          (long long)region->bytes);
}

static uint32_t grid_warp(const Machine *machine, const Group *group, int index) {
  return (uint32_t)(group->number * machine->group_warps + index);
}

// Whether a write of this launch is sure to have reached the thread. Only coherent loads look past an SM's L1.
static bool has_arrived(const Warp *warp, int lane, GlobalWrite write, bool is_coherent) {
  const Machine *machine = warp->machine;
  if (write.thread == ANY_THREAD) return is_coherent;
  uint32_t writer = write.thread / LANES, id = writer - grid_warp(machine, machine->groups, 0);
  if (id < (uint32_t)machine->warp_count) {
    Stamp stamp = {write.epoch, (uint16_t)id, (uint8_t)(write.thread % LANES), ACCESS_PLAIN};
    if (comes_before(stamp, warp, lane, PLANE_VISIBLE)) return true;
  }
  return is_coherent && machine->published && write.epoch <= machine->published[writer];
}

_Noreturn static void report_race(const Warp *warp, int lane, const char *action, const Region *region, int64_t cell) {
  uint32_t thread = region->writes[cell].thread, group_threads = (uint32_t)warp->machine->group_warps * LANES;
  const char *writer = thread == ANY_THREAD
                           ? "an atomic"
                           : arena_printf(warp->machine->arena, "thread %d of group number %u",
                                          thread_of(warp, (int)(thread % group_threads / LANES), (int)(thread % LANES)),
                                          thread / group_threads);
  fault(warp, lane, "race: %s byte %lld of %s, which %s wrote in this launch", action,
        (long long)cell << region->cell_shift, region->name, writer);
}

void global_read(Warp *warp, int lane, const Region *region, int64_t byte, void *data, int bytes, GlobalAccess access) {
  require_range(warp, lane, region, byte, bytes, access);
  if (region->is_unwritten) fault(warp, lane, "a read of %s, which no launch has written", region->name);
  memcpy(data, region->data + byte, (size_t)bytes);
  if (!region->writes || access == GLOBAL_ATOMIC || region->last_launch != warp->machine->dispatch->number) return;
  for (int64_t i = byte >> region->cell_shift; i <= (byte + bytes - 1) >> region->cell_shift; i++) {
    GlobalWrite write = region->writes[i];
    if (write.launch != region->last_launch || has_arrived(warp, lane, write, access == GLOBAL_COHERENT)) continue;
    report_race(warp, lane,
                access == GLOBAL_COHERENT ? "no fence and atomic come before the load of" : "a plain load of", region,
                i);
  }
}

void global_write(Warp *warp, int lane, Region *region, int64_t byte, const void *data, int bytes,
                  GlobalAccess access) {
  require_range(warp, lane, region, byte, bytes, access);
  if (region->is_read_only) fault(warp, lane, "a store to %s, which is read-only", region->name);
  uint32_t thread = grid_warp(warp->machine, warp->group, warp->index) * LANES + (uint32_t)lane;
  GlobalWrite write = {warp->machine->dispatch->number, access == GLOBAL_ATOMIC ? ANY_THREAD : thread, warp->now.epoch};
  for (int64_t i = byte >> region->cell_shift; region->writes && i <= (byte + bytes - 1) >> region->cell_shift; i++) {
    if (region->writes[i].launch == write.launch && !has_arrived(warp, lane, region->writes[i], true)) {
      int64_t from = MAX(byte, i << region->cell_shift), to = MIN(byte + bytes, (i + 1) << region->cell_shift);
      if (memcmp(region->data + from, (const uint8_t *)data + (from - byte), (size_t)(to - from)) != 0)
        report_race(warp, lane, "a store of a different value to", region, i);
    }
    region->writes[i] = write;
  }
  memcpy(region->data + byte, data, (size_t)bytes);
  region->is_unwritten = false;
  region->last_launch = write.launch;
  warp->now.dirty |= 1U << lane;
}

void global_fence(Warp *warp) {
  for (int id = 0; id < warp->machine->warp_count; id++)
    *known(warp, PLANE_DEVICE_VISIBLE, id) =
        MAX(*known(warp, PLANE_DEVICE_VISIBLE, id), *known(warp, PLANE_VISIBLE, id));
  WarpState *now = &warp->now;
  uint32_t *own = known(warp, PLANE_DEVICE_VISIBLE, warp->id);
  *own = now->dirty & ~now->active ? MAX(*own, now->converged) : now->epoch;
  now->epoch++;
}

void global_publish(Warp *warp) {
  const Machine *machine = warp->machine;
  uint32_t *published = &machine->published[grid_warp(machine, machine->groups, 0)];
  for (int id = 0; id < machine->warp_count; id++)
    published[id] = MAX(published[id], *known(warp, PLANE_DEVICE_VISIBLE, id));
}
