// The list of providers: the one file that differs between the library and the checked build.
#include "device/providers.h"

#include <stdio.h>
#include <string.h>

#include "base/log.h"
#include "device/cpu/device.h"
#include "device/cuda/provider.h"
#include "device/dry/provider.h"
#include "device/interpreter/provider.h"
#include "device/vulkan/provider.h"
#include "device/webgpu/provider.h"

const Provider PROVIDERS[] = {
    {"cuda", cuda_open, cuda_device_count, AUTO_STOPS_AT_BAD_OPTION},
    {"vulkan", vulkan_open, vulkan_device_count, AUTO_STOPS_AT_BAD_OPTION},
    {"webgpu", webgpu_open, webgpu_device_count, AUTO_SKIPS_BAD_OPTION},
    {"cpu", cpu_open, NULL, AUTO_LAST_RESORT},
#ifdef TERCEL_INTERPRETER
    {"interpreter", interpreter_open, NULL, AUTO_LAST_RESORT},
#endif
    {0},
};

// It has no device to list, and `auto` never takes it.
static const Provider DRY = {"dry", dry_open, NULL, AUTO_LAST_RESORT};

// ONNX Runtime's names may end in ExecutionProvider.
static bool is_name(const char *name, const char *stem) {
  char start[32];
  size_t length = strlen(stem);
  snprintf(start, sizeof start, "%.*s", (int)length, name);
  return same_word(start, stem) && (!name[length] || same_word(name + length, "executionprovider"));
}

const char *provider_own_name(const char *name) {
  static const char *const ALIASES[][2] = {
      {"auto", "auto"}, {"tercel", "auto"}, {"tensorrt", "cuda"}, {"nvtensorrtrtx", "cuda"}};
  for (int i = 0; i < COUNT_OF(ALIASES); i++)
    if (is_name(name, ALIASES[i][0])) return ALIASES[i][1];
  for (const Provider *provider = PROVIDERS; provider->name; provider++)
    if (is_name(name, provider->name)) return provider->name;
  return same_word(name, DRY.name) ? DRY.name : NULL;
}

const Provider *provider_named(const char *name) {
  const char *own = provider_own_name(name);
  if (!own) fail(ERROR_ARGUMENT, "unknown provider '%s': the providers are auto, cpu, cuda, vulkan and webgpu", name);
  for (const Provider *provider = PROVIDERS; provider->name; provider++)
    if (!strcmp(own, provider->name)) return provider;
  return own == DRY.name ? &DRY : NULL;
}

typedef struct Attempt {
  const Provider *provider;
  DeviceRequest request;
  Device *device;
} Attempt;

static void attempt_open(void *context) {
  Attempt *attempt = context;
  attempt->device = attempt->provider->open(attempt->request);
}

// Returns NULL if `auto` should go on to the next provider.
static Device *try_for_auto(const Provider *provider, DeviceRequest request) {
  Attempt attempt = {provider, request, NULL};
  Error error;
  if (!try_call(attempt_open, &attempt, &error)) {
    if (error.code == ERROR_ARGUMENT && provider->auto_rule == AUTO_STOPS_AT_BAD_OPTION) rethrow(&error);
    log_message(TERCEL_LOG_INFO, "auto passes over %s: %s", provider->name, error.message);
    return NULL;
  }
  if (!attempt.device->target.is_software) return attempt.device;
  log_message(TERCEL_LOG_INFO, "auto passes over %s: %s is emulated in software", provider->name, attempt.device->name);
  attempt.device->ops->close(attempt.device);
  return NULL;
}

static Device *open_first_usable(DeviceRequest request) {
  const Provider *provider = PROVIDERS;
  for (; provider->auto_rule != AUTO_LAST_RESORT; provider++) {
    Device *device = try_for_auto(provider, request);
    if (device) return device;
  }
  return provider->open(request);
}

Device *provider_open(const Provider *provider, DeviceRequest request) {
  if (request.external.provider) {
    const Provider *owner = provider_named(request.external.provider);
    if (provider && provider != owner)
      fail(ERROR_ARGUMENT, "option %s does not go with provider %s", owner->name, provider->name);
    provider = owner;
  }
  Device *device = provider ? provider->open(request) : open_first_usable(request);
  log_message(TERCEL_LOG_INFO, "opened %s device %d: %s, target %s", device->provider, request.index, device->name,
              device->target.name);
  return device;
}

typedef struct DeviceVisit {
  DeviceVisitor visit;
  void *context;
  const Attempt *attempt;
} DeviceVisit;

static void visit_device(void *context) {
  const DeviceVisit *call = context;
  call->visit(call->context, call->attempt->device, call->attempt->request.index);
}

bool provider_visit_devices(const Provider *provider, DeviceVisitor visit, void *context, Error *error) {
  int count = provider->count ? provider->count() : 1;
  for (int index = 0; index < MAX(count, 1); index++) { // if there is no device, trying to open one gives the reason
    Attempt attempt = {provider, {.index = index}, NULL};
    if (!try_call(attempt_open, &attempt, error)) return false;
    bool succeeded = try_call(visit_device, &(DeviceVisit){visit, context, &attempt}, error);
    attempt.device->ops->close(attempt.device);
    if (!succeeded) rethrow(error);
  }
  return true;
}
