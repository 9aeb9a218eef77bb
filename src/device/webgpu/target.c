// Turns what a WebGPU device offers, and what the user allows it, into a target.
#define DESCRIBES_WEBGPU // see target/absent_features.h

#include "device/common/watchdog.h"
#include "device/webgpu/device.h"

enum {
  PREFERRED_SUBGROUP_SIZE = 32,
  MAX_THREADS = 1024,
  TYPICAL_L2_BYTES = 4 << 20,
  TYPICAL_SM_SHARED_BYTES = 64 << 10
};

typedef enum WebgpuLimit {
  FLOAT16,
  SUBGROUPS,
  THREADS,
  SHARED,
  GROUPS,
  BINDINGS,
  BINDING,
  BUFFER,
  UNITS,
  SUBMISSION,
  KNOWN
} WebgpuLimit;

static const LimitRule LIMITS[] = {{"float16", 0, 1},
                                   {"subgroups", 0, 1},
                                   {"threads", 128, MAX_THREADS},
                                   {"shared", 16 << 10, 1 << 20},
                                   {"groups", 1, INT32_MAX},
                                   {"bindings", 4, WEBGPU_MOST_BINDINGS},
                                   {"binding", 1 << 12, INT32_MAX},
                                   {"buffer", 1 << 16, INT32_MAX},
                                   {"units", 1, 1024},
                                   SUBMISSION_LIMIT,
                                   {"known", 0, 1}};
static const int DEFAULTS[COUNT_OF(LIMITS)] = {0, 0, 256, 16 << 10, 65535, 8, 128 << 20, 256 << 20, 0, 0, 1};
static const char DEFAULT[] = "default";

WebgpuOptions webgpu_read_request(DeviceRequest request) {
  // A name such as sm_86 is meant for CUDA, so it only rules this provider out; any other name is the user's error.
  if (request.target)
    fail(strncmp(request.target, "sm_", 3) ? ERROR_ARGUMENT : ERROR_DEVICE,
         "unknown target '%s'; WebGPU has no targets, but takes the option limits", request.target);
  const char *text = request.limits ? request.limits : "";
  size_t length = strcspn(text, ",");
  bool is_default = length == strlen(DEFAULT) && !strncmp(text, DEFAULT, length);
  int limits[COUNT_OF(LIMITS)];
  // WGSL lets shader-f16 round to either neighbour, so it is used only on request.
  for (int i = 0; i < COUNT_OF(LIMITS); i++)
    limits[i] = is_default || i >= UNITS || i == FLOAT16 ? DEFAULTS[i] : LIMITS[i].most;
  limits_parse(is_default ? text + length + (text[length] == ',') : text, LIMITS, COUNT_OF(LIMITS), limits);
  return (WebgpuOptions){{limits[FLOAT16], limits[SUBGROUPS], limits[THREADS], limits[SHARED], limits[GROUPS],
                          limits[BINDINGS], limits[BINDING], limits[BUFFER]},
                         limits[UNITS],
                         limits[SUBMISSION],
                         limits[KNOWN]};
}

static int64_t aligned_minimum(int64_t a, int64_t b) { return MIN(a, b) / WEBGPU_ALIGNMENT * WEBGPU_ALIGNMENT; }

static void lower_offer(WebgpuCapabilities *capabilities, WebgpuCapabilities wanted) {
  capabilities->float16 = capabilities->float16 && wanted.float16;
  capabilities->subgroups = capabilities->subgroups && wanted.subgroups;
  capabilities->threads = MIN(capabilities->threads, wanted.threads);
  while (capabilities->threads & (capabilities->threads - 1)) capabilities->threads &= capabilities->threads - 1;
  capabilities->shared_bytes = MIN(capabilities->shared_bytes, wanted.shared_bytes);
  capabilities->groups = MIN(capabilities->groups, wanted.groups);
  capabilities->bindings = MIN(capabilities->bindings, wanted.bindings);
  capabilities->buffer_bytes = aligned_minimum(capabilities->buffer_bytes, wanted.buffer_bytes);
  capabilities->binding_bytes =
      aligned_minimum(MIN(capabilities->binding_bytes, wanted.binding_bytes), capabilities->buffer_bytes);
}

Target webgpu_choose_target(WebgpuConnection *connection, WebgpuOptions requested) {
  // WebGPU does not tell how large a GPU is.
  static const int TYPICAL_SM_COUNTS[] = {[WEBGPU_INTEGRATED] = 16, [WEBGPU_DISCRETE] = 64, [WEBGPU_SOFTWARE] = 4};
  WebgpuCapabilities *capabilities = &connection->capabilities;
  lower_offer(capabilities, requested.capabilities);
  return (Target){.name = "webgpu",
                  .is_portable = true,
                  .family = &FAMILY_PORTABLE,
                  TYPICAL_REGISTER_FILE,
                  .subgroup_size =
                      capabilities->subgroups ? MIN(connection->least_subgroup_size, PREFERRED_SUBGROUP_SIZE) : 1,
                  .max_threads = (int)capabilities->threads,
                  .sm_count = requested.units ? requested.units : TYPICAL_SM_COUNTS[connection->kind],
                  .group_shared_bytes = (int)capabilities->shared_bytes,
                  .sm_shared_bytes = MAX(2 * (int)capabilities->shared_bytes, TYPICAL_SM_SHARED_BYTES),
                  .sm_threads = MAX_THREADS,
                  .l2_bytes = TYPICAL_L2_BYTES,
                  .lacks_int64 = true,
                  .lacks_float64 = true,
                  .lacks_float16 = !capabilities->float16,
                  .lacks_narrow_storage = true,
                  .lacks_high_product = true,
                  .lacks_fences = true,
                  .is_software = connection->kind == WEBGPU_SOFTWARE,
                  .divides_roughly = true, // software adapters too: SwiftShader multiplies by a constant's reciprocal
                  .max_groups = (int)capabilities->groups};
}
