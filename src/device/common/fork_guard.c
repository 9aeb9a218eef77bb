// Remembers which process started the graphics drivers. A child inherits a driver's state but none of its threads.
// Mesa's drivers serve such a child through a new instance. NVIDIA's does not, so it is not called at all.
#include "device/common/fork_guard.h"

#include <stdatomic.h>
#include <string.h>

#include "base/os/os.h"

#define CAUSE "this process was forked after its parent had used Vulkan or WebGPU"
#define REMEDY "start the child with spawn, or fork before the first session or list of devices"

// The fork count plus 1 of the first process that started any driver, and of the first that started NVIDIA's; or 0.
static atomic_uint any_driver_starter, nvidia_starter;

static void note_start(atomic_uint *starter) {
  atomic_compare_exchange_strong(starter, &(unsigned){0}, os_fork_count() + 1);
}

static bool is_ancestor(unsigned starter) { return starter && starter != os_fork_count() + 1; }

void fork_guard_note_vendor(uint32_t vendor) {
  note_start(&any_driver_starter);
  if (vendor == VENDOR_NVIDIA) note_start(&nvidia_starter);
}

void fork_guard_check(const char *api) {
  if (is_ancestor(nvidia_starter))
    fail(ERROR_DEVICE, "%s is unavailable: " CAUSE ", and NVIDIA's driver cannot serve such a child; " REMEDY, api);
}

void fork_guard_rethrow(const Error *error) {
  if (error->code != ERROR_DEVICE || !is_ancestor(any_driver_starter) || strstr(error->message, CAUSE)) rethrow(error);
  fail(ERROR_DEVICE, "%s (" CAUSE ", and some drivers cannot serve such a child; " REMEDY ")", error->message);
}
