// The few calls of NVML that the benchmark uses, found at run time. Each returns 0 on success.
#include "bench/gpu_monitor.h"

#include <string.h>

#include "platform.h"

#ifdef _WIN32
#define LIBRARY "nvml.dll"
#else
#define LIBRARY "libnvidia-ml.so.1"
#endif
#define FIND(name, ...) ((int (*)(__VA_ARGS__))os_find_function(nvml, name))

enum { SM_CLOCK = 1, POWER_AND_HEAT = 0x4 | 0x8 | 0x20 | 0x40 | 0x80 };

static void *only_card_named(void *nvml, const char *wanted) {
  int (*card_at)(unsigned, void **) = FIND("nvmlDeviceGetHandleByIndex_v2", unsigned, void **);
  int (*name_of)(void *, char *, unsigned) = FIND("nvmlDeviceGetName", void *, char *, unsigned);
  void *found = NULL, *card = NULL;
  for (unsigned i = 0; card_at && name_of && !card_at(i, &card); i++) {
    char name[96] = "";
    if (name_of(card, name, sizeof name) || strcmp(name, wanted) != 0) continue;
    if (found) return NULL;
    found = card;
  }
  return found;
}

GpuMonitor gpu_monitor_open(const char *card_name) {
  GpuMonitor monitor = {0};
  char reason[256];
  void *nvml = os_open_library(LIBRARY, reason, sizeof reason);
  if (!nvml) return monitor;
  int (*start)(void) = FIND("nvmlInit_v2", void);
  if (!start || start()) return monitor;
  int (*version)(char *, unsigned) = FIND("nvmlSystemGetDriverVersion", char *, unsigned);
  if (!version || version(monitor.driver, sizeof monitor.driver)) *monitor.driver = 0;
  monitor.clock = FIND("nvmlDeviceGetClockInfo", void *, int, unsigned *);
  monitor.throttles = FIND("nvmlDeviceGetCurrentClocksThrottleReasons", void *, unsigned long long *);
  monitor.card = only_card_named(nvml, card_name);
  return monitor;
}

GpuState gpu_monitor_read(const GpuMonitor *monitor) {
  GpuState state = {0};
  unsigned long long reasons = 0;
  if (!monitor->card) return state;
  if (monitor->clock && monitor->clock(monitor->card, SM_CLOCK, &state.megahertz)) state.megahertz = 0;
  state.is_throttled = monitor->throttles && !monitor->throttles(monitor->card, &reasons) && reasons & POWER_AND_HEAT;
  return state;
}
