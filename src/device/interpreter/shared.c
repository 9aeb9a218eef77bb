// Shared memory, and its race detector, which records the last write and the reads of each cell.
#include <string.h>

#include "device/interpreter/machine.h"

void shared_require_range(const Warp *warp, int lane, int64_t byte, int bytes, int alignment) {
  int size = warp->routine->kernel->shared_bytes;
  if (byte < 0 || byte + bytes > size)
    fault(warp, lane, "out of range: %d bytes at byte %lld of shared memory, which has %d", bytes, (long long)byte,
          size);
  if (byte & (alignment - 1))
    fault(warp, lane, "misaligned: shared byte %lld is no multiple of %d", (long long)byte, alignment);
}

static bool is_ordinary(Stamp access) { return access.kind == ACCESS_PLAIN || access.kind == ACCESS_ATOMIC; }

static bool write_is_done(const Warp *warp, int lane, Stamp write, Plane plane) {
  if (is_ordinary(write)) return comes_before(write, warp, lane, plane);
  if (write.kind == ACCESS_COUNTED) return write.time <= *known_phases(warp, write.agent);
  return write.kind == ACCESS_NONE;
}

static bool read_is_done(const Warp *warp, int lane, Stamp read) {
  if (read.kind == ACCESS_WGMMA) return read.time <= *known(warp, PLANE_WGMMA, read.agent);
  if (read.agent == warp->id && (read.lane == WHOLE_WARP || lane == WHOLE_WARP)) return true;
  return comes_before(read, warp, lane, PLANE_ORDERED);
}

static const char *describe(const Warp *warp, Stamp access, const char *plain) {
  const Machine *machine = warp->machine;
  switch (access.kind) {
  case ACCESS_COPY: return "an asynchronous copy that its thread has not waited for";
  case ACCESS_COUNTED: return "a write whose mbarrier has not been waited for";
  case ACCESS_WGMMA: return "a read by a wgmma that may be in flight";
  case ACCESS_MBARRIER: return "an mbarrier";
  default: break;
  }
  int index = access.agent % machine->group_warps, rank = access.agent / machine->group_warps;
  if (access.lane >= LANES) return arena_printf(machine->arena, "%s by subgroup %d of rank %d", plain, index, rank);
  return arena_printf(machine->arena, "%s by thread %d of rank %d", plain, thread_of(warp, index, access.lane), rank);
}

_Noreturn static void report_write(const Warp *warp, int lane, const char *action, int byte, const SharedCell *cell) {
  fault(warp, lane, "race: %s of shared byte %d meets %s (instruction %d)", action, byte,
        describe(warp, cell->write, "a write"), cell->write_pc);
}

const uint8_t *shared_read(Warp *warp, int lane, int byte, int bytes, Stamp access) {
  Group *group = warp->group;
  int shift = warp->routine->cell_shift;
  uint32_t reader = 1U << warp->index;
  Stamp *reads = &group->reads[warp->index * warp->machine->cell_count];
  for (int i = byte >> shift, last = (byte + bytes - 1) >> shift; i <= last; i++) {
    SharedCell *cell = &group->cells[i];
    Stamp write = cell->write, read = access;
    if (!write_is_done(warp, lane, write, PLANE_VISIBLE)) report_write(warp, lane, "a read", i << shift, cell);
    if (access.kind != ACCESS_PLAIN) {
      if (is_ordinary(write) && write.time > *known(warp, PLANE_ASYNC_VISIBLE, write.agent))
        fault(warp, lane, "no async fence follows %s (instruction %d) of shared byte %d",
              describe(warp, write, "the write"), cell->write_pc, i << shift);
    } else if (cell->readers & reader && !read_is_done(warp, access.lane < LANES ? lane : SEVERAL_LANES, reads[i])) {
      if (reads[i].kind != ACCESS_PLAIN) continue; // the read in flight will end later than this one
      read.lane = SEVERAL_LANES;
    }
    cell->readers |= reader;
    reads[i] = read;
  }
  return group->shared + byte;
}

// A barrier lets a load stay queued, since later loads and stores queue behind it. TMA does not, and may overtake it.
static void require_reads_done(const Warp *warp, int lane, const Group *group, int cell) {
  uint32_t readers = group->cells[cell].readers;
  bool is_tma = warp->routine->kernel->code.items[warp->now.pc].op == KIR_TMA_LOAD;
  for (int index = 0; readers; index++, readers >>= 1) {
    if (!(readers & 1U)) continue;
    Stamp read = group->reads[index * warp->machine->cell_count + cell];
    if (!read_is_done(warp, lane, read))
      fault(warp, lane, "race: a write of shared byte %d meets %s", cell << warp->routine->cell_shift,
            describe(warp, read, "a read"));
    if (is_tma && is_ordinary(read) && read.time > *known(warp, PLANE_ASYNC_VISIBLE, read.agent))
      fault(warp, lane, "TMA overwrites shared byte %d, and no async fence follows %s",
            cell << warp->routine->cell_shift, describe(warp, read, "the read"));
  }
}

static void mark_dirty(Warp *warp, int lane) {
  LaneMask lanes = lane < LANES ? 1U << lane : warp->lanes;
  warp->now.dirty |= lanes;
  warp->now.unfenced |= lanes;
}

void shared_write(Warp *warp, int lane, Group *group, int byte, const void *data, int bytes, Stamp access) {
  int shift = warp->routine->cell_shift;
  for (int i = byte >> shift, end = (byte + bytes) >> shift; i < end; i++) {
    SharedCell *cell = &group->cells[i];
    if (!write_is_done(warp, lane, cell->write, PLANE_ORDERED)) {
      bool is_harmless = is_ordinary(access) && access.kind == cell->write.kind &&
                         (access.kind == ACCESS_ATOMIC || !memcmp(group->shared + byte, data, (size_t)bytes));
      if (!is_harmless) report_write(warp, lane, "a write", i << shift, cell);
    }
    require_reads_done(warp, lane, group, i);
    *cell = (SharedCell){access, warp->now.pc, 0};
  }
  memcpy(group->shared + byte, data, (size_t)bytes);
  if (is_ordinary(access)) mark_dirty(warp, lane);
}

void shared_land_copy(Warp *warp, PendingCopy copy) {
  int shift = warp->routine->cell_shift;
  for (int i = copy.byte >> shift; i < (copy.byte + copy.bytes) >> shift; i++)
    warp->group->cells[i].write = plain_stamp(warp, copy.lane);
  mark_dirty(warp, copy.lane);
}
