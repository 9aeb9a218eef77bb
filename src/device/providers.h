// The providers that this build has, by name.
#ifndef TERCEL_DEVICE_PROVIDERS_H
#define TERCEL_DEVICE_PROVIDERS_H

#include "base/text.h"
#include "device/device.h"

// What `auto` does when a provider does not open.
typedef enum AutoRule {
  AUTO_STOPS_AT_BAD_OPTION, // it tries the next, unless an option was refused: a typo must not silently cost the GPU
  AUTO_SKIPS_BAD_OPTION,    // it always tries the next, since the option may be one that an earlier provider accepted
  AUTO_LAST_RESORT,         // it fails, and never reaches the providers that follow
} AutoRule;

typedef struct Provider {
  const char *name;
  Device *(*open)(DeviceRequest request);
  int (*count)(void); // NULL: it has one device
  AutoRule auto_rule;
} Provider;

// In the order in which `auto` tries them; it ends at the CPU. A cleared row follows the last.
extern const Provider PROVIDERS[];

const Provider *provider_named(const char *name); // NULL for "auto"; fails on an unknown name
const char *provider_own_name(const char *name);  // NULL if there is no such provider
// Opens a device of this provider, or with NULL the first that `auto` accepts.
Device *provider_open(const Provider *provider, DeviceRequest request);

// Opens each of the provider's devices in turn, calls `visit` on it and closes it. Returns false, with the reason, at
// the first that does not open, or if there is none. A failure in `visit` is passed on.
typedef void (*DeviceVisitor)(void *context, const Device *device, int index);
bool provider_visit_devices(const Provider *provider, DeviceVisitor visit, void *context, Error *error);

#endif
