// The providers that this build has, by name.
#ifndef TERCEL_DEVICE_PROVIDERS_H
#define TERCEL_DEVICE_PROVIDERS_H

#include "base/text.h"
#include "device/device.h"

typedef struct Provider {
  const char *name;
  Device *(*open)(DeviceRequest request);
  int (*count)(void); // NULL: it has one device
} Provider;

// In the order in which `auto` tries them; it ends at the CPU. A cleared row follows the last.
extern const Provider PROVIDERS[];

const Provider *provider_named(const char *name); // NULL for "auto"; fails on an unknown name
Device *provider_open(const Provider *provider, DeviceRequest request);

#endif
