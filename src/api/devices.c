// The public calls about the process as a whole: its providers, their devices, and the logger.
#include "api/api.h"
#include "base/log.h"
#include "device/providers.h"

typedef struct ProviderFailure {
  const char *provider, *message;
} ProviderFailure;

struct tercel_devices {
  Arena *arena;
  LIST(tercel_device) native, emulated; // listed in this order
  LIST(ProviderFailure) failures;
};

void tercel_set_logger(tercel_logger log, void *user) { log_set(log, user); }

const char *tercel_provider_name(size_t index) {
  const Provider *provider = PROVIDERS;
  for (; provider->name && index; index--) provider++;
  return provider->name;
}

const char *tercel_provider_named(const char *name) { return name ? provider_own_name(name) : NULL; }

static void add_device(void *context, const Device *device, int index) {
  tercel_devices *devices = context;
  Arena *arena = devices->arena;
  tercel_device item = {.provider = device->provider,
                        .index = index,
                        .name = arena_printf(arena, "%s", device->name),
                        .driver = arena_printf(arena, "%s", device->driver),
                        .target = arena_printf(arena, "%s", device->target.name),
                        .memory_bytes = device->memory_bytes,
                        .is_software = device->target.is_software};
  if (item.is_software)
    LIST_PUSH(arena, &devices->emulated, item);
  else
    LIST_PUSH(arena, &devices->native, item);
}

static void list_devices(Arena *arena, void *unused, void *result) {
  (void)unused;
  tercel_devices *devices = NEW(arena, tercel_devices, 1);
  devices->arena = arena;
  for (const Provider *provider = PROVIDERS; provider->name; provider++) {
    Error error;
    if (!provider_visit_devices(provider, add_device, devices, &error))
      LIST_PUSH(arena, &devices->failures, (ProviderFailure){provider->name, arena_printf(arena, "%s", error.message)});
  }
  *(tercel_devices **)result = devices;
}

tercel_error *tercel_devices_list(tercel_devices **devices) {
  if (devices) *devices = NULL;
  return api_create(list_devices, NULL, (void *)devices);
}

const tercel_device *tercel_devices_item(const tercel_devices *devices, size_t index) {
  if (index < (size_t)devices->native.count) return &devices->native.items[index];
  index -= (size_t)devices->native.count;
  return index < (size_t)devices->emulated.count ? &devices->emulated.items[index] : NULL;
}

const char *tercel_devices_failure(const tercel_devices *devices, const char *provider) {
  for (int i = 0; provider && i < devices->failures.count; i++)
    if (same_word(provider, devices->failures.items[i].provider)) return devices->failures.items[i].message;
  return NULL;
}

void tercel_devices_release(tercel_devices *devices) {
  if (devices) arena_destroy(devices->arena);
}
