// Says where in a kernel a fault lies. Instructions count from 0.
#include <stdarg.h>
#include <stdio.h>

#include "device/interpreter/machine.h"
#include "kir/ops.h"

static void print_instruction(Text *text, const Warp *warp) {
  const KirKernel *kernel = warp->routine->kernel;
  if (warp->now.pc == kernel->code.count) {
    text_printf(text, "the end");
    return;
  }
  text_printf(text, "instruction %d (", warp->now.pc);
  kir_dump_instruction(text, &kernel->code.items[warp->now.pc]);
  text_printf(text, ")");
}

static void print_group(Text *text, const Group *group) {
  const int64_t *at = group->position;
  text_printf(text, "group (%lld, %lld, %lld)", (long long)at[0], (long long)at[1], (long long)at[2]);
}

void fault(const Warp *warp, int lane, const char *format, ...) {
  char problem[512];
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(problem, sizeof problem, format, arguments);
  va_end(arguments);
  if (lane >= LANES)
    for (lane = 0; lane < LANES - 1 && !(warp->now.active >> lane & 1U);) lane++;
  Text place = {.arena = warp->machine->arena};
  print_instruction(&place, warp);
  text_printf(&place, ", ");
  print_group(&place, warp->group);
  fail(ERROR_DEVICE, "kernel %s, %s, thread %d: %s", warp->routine->kernel->name, text_string(&place),
       thread_of(warp, warp->index, lane), problem);
}

static void print_mbarriers(Text *text, const Group *group) {
  for (const Mbarrier *mbarrier = group->mbarriers; mbarrier < group->mbarriers + group->mbarrier_count; mbarrier++) {
    const Barrier *barrier = &mbarrier->barrier;
    text_printf(text, "\n    mbarrier at byte %d: phase %u, %d of %d arrivals, %lld bytes to come", mbarrier->byte,
                barrier->phase, barrier->arrived, barrier->expected, (long long)mbarrier->pending_bytes);
  }
}

void report_deadlock(const Machine *machine) {
  Text text = {.arena = machine->arena};
  for (const Group *group = machine->groups; group < machine->groups + machine->cluster_size; group++) {
    text_printf(&text, "\n  ");
    print_group(&text, group);
    for (int first = 0, end = 1; first < machine->group_warps; first = end++) {
      while (end < machine->group_warps && group->warps[end].now.pc == group->warps[first].now.pc) end++;
      text_printf(&text, "\n    threads %d to %d are at ", thread_of(group->warps, first, 0),
                  thread_of(group->warps, end, -1));
      print_instruction(&text, &group->warps[first]);
    }
    print_mbarriers(&text, group);
  }
  fail(ERROR_DEVICE, "kernel %s: deadlock%s", machine->routine->kernel->name, text_string(&text));
}
