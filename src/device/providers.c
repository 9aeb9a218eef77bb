// The list of providers: the one file that differs between the library and the checked build.
#include "device/providers.h"

const Provider PROVIDERS[] = {
    {"cuda", cuda_open, cuda_device_count},
    {"vulkan", vulkan_open, vulkan_device_count},
    {"webgpu", webgpu_open, webgpu_device_count},
    {"cpu", cpu_open, NULL},
#ifdef TERCEL_INTERPRETER
    {"interpreter", interpreter_open, NULL},
#endif
    {0},
};

static const struct {
  const char *alias, *name;
} ALIASES[] = {
    {"cpuexecutionprovider", "cpu"},       {"cudaexecutionprovider", "cuda"},
    {"tensorrtexecutionprovider", "cuda"}, {"nvtensorrtrtxexecutionprovider", "cuda"},
    {"webgpuexecutionprovider", "webgpu"},
};

const Provider *provider_named(const char *name) {
  if (same_word(name, "auto")) return NULL;
  for (int i = 0; i < COUNT_OF(ALIASES); i++)
    if (same_word(name, ALIASES[i].alias)) name = ALIASES[i].name;
  for (const Provider *provider = PROVIDERS; provider->name; provider++)
    if (same_word(name, provider->name)) return provider;
  fail(ERROR_ARGUMENT, "unknown provider '%s': the providers are auto, cpu, cuda, vulkan and webgpu", name);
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

Device *provider_open(const Provider *provider, DeviceRequest request) {
  if (request.vulkan.device && provider && provider->open != vulkan_open)
    fail(ERROR_ARGUMENT, "option vulkan does not go with provider %s", provider->name);
  if (request.webgpu && (request.vulkan.device || (provider && provider->open != webgpu_open)))
    fail(ERROR_ARGUMENT, "option webgpu does not go with provider %s", provider ? provider->name : "vulkan");
  if (request.vulkan.device) return vulkan_open(request);
  if (request.webgpu) return webgpu_open(request);
  if (provider) return provider->open(request);
  for (provider = PROVIDERS; provider->open != cpu_open; provider++) {
    Attempt attempt = {provider, request, NULL};
    Error error;
    if (try_call(attempt_open, &attempt, &error)) {
      if (!attempt.device->target.is_software) return attempt.device;
      attempt.device->ops->close(attempt.device);
    } else if (error.code == ERROR_ARGUMENT && provider->open != webgpu_open) {
      rethrow(&error); // a mistyped option must not cost the GPU in silence; what Vulkan took is not mistyped
    }
  }
  return cpu_open(request);
}
