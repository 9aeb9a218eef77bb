// Turns what a WebGPU device offers, and what the user allows it, into a target.
#include "device/webgpu/device.h"

enum { LANES = 32, MOST_THREADS = 1024, TYPICAL_CACHE_BYTES = 4 << 20, TYPICAL_UNIT_SHARED_BYTES = 64 << 10 };

typedef enum Limit { FLOAT16, SUBGROUPS, THREADS, SHARED, GROUPS, BINDINGS, BINDING, BUFFER, UNITS } Limit;

static const LimitRule LIMITS[] = {{"float16", 0, 1},
                                   {"subgroups", 0, 1},
                                   {"threads", 128, MOST_THREADS},
                                   {"shared", 16 << 10, 1 << 20},
                                   {"groups", 1, INT32_MAX},
                                   {"bindings", 4, WEBGPU_MOST_BINDINGS},
                                   {"binding", 1 << 12, INT32_MAX},
                                   {"buffer", 1 << 16, INT32_MAX},
                                   {"units", 1, 1024}};
static const int DEFAULTS[COUNT_OF(LIMITS)] = {0, 0, 256, 16 << 10, 65535, 8, 128 << 20, 256 << 20, 0};
static const char DEFAULT[] = "default";

WebgpuWishes webgpu_read_request(DeviceRequest request) {
  // With `auto`, a card's name is meant for CUDA, and no mistake.
  if (request.target)
    fail(strncmp(request.target, "sm_", 3) ? ERROR_ARGUMENT : ERROR_DEVICE,
         "unknown target '%s'; WebGPU has no targets, but takes the option limits", request.target);
  const char *text = request.limits ? request.limits : "";
  size_t length = strcspn(text, ",");
  bool is_default = length == strlen(DEFAULT) && !strncmp(text, DEFAULT, length);
  int limits[COUNT_OF(LIMITS)];
  // WGSL lets shader-f16 round to either neighbour, so it is used only on request.
  for (int i = 0; i < COUNT_OF(LIMITS); i++)
    limits[i] = is_default || i == UNITS || i == FLOAT16 ? DEFAULTS[i] : LIMITS[i].most;
  limits_parse(is_default ? text + length + (text[length] == ',') : text, LIMITS, COUNT_OF(LIMITS), limits);
  return (WebgpuWishes){{limits[FLOAT16], limits[SUBGROUPS], limits[THREADS], limits[SHARED], limits[GROUPS],
                         limits[BINDINGS], limits[BINDING], limits[BUFFER]},
                        limits[UNITS]};
}

static int64_t aligned_minimum(int64_t a, int64_t b) { return MIN(a, b) / WEBGPU_ALIGNMENT * WEBGPU_ALIGNMENT; }

static void lower_offer(WebgpuOffer *offer, WebgpuOffer wanted) {
  offer->float16 = offer->float16 && wanted.float16;
  offer->subgroups = offer->subgroups && wanted.subgroups;
  offer->threads = MIN(offer->threads, wanted.threads);
  while (offer->threads & (offer->threads - 1)) offer->threads &= offer->threads - 1;
  offer->shared_bytes = MIN(offer->shared_bytes, wanted.shared_bytes);
  offer->groups = MIN(offer->groups, wanted.groups);
  offer->bindings = MIN(offer->bindings, wanted.bindings);
  offer->buffer_bytes = aligned_minimum(offer->buffer_bytes, wanted.buffer_bytes);
  offer->binding_bytes = aligned_minimum(MIN(offer->binding_bytes, wanted.binding_bytes), offer->buffer_bytes);
}

Target webgpu_choose_target(WebgpuConnection *connection, WebgpuWishes wishes) {
  // WebGPU does not tell how large a GPU is.
  static const int TYPICAL_UNITS[] = {[WEBGPU_INTEGRATED] = 16, [WEBGPU_DISCRETE] = 64, [WEBGPU_SOFTWARE] = 4};
  WebgpuOffer *offer = &connection->offer;
  lower_offer(offer, wishes.offer);
  return (Target){.name = "webgpu",
                  .is_portable = true,
                  TYPICAL_REGISTER_FILE,
                  .subgroup_size = offer->subgroups ? MIN(connection->least_subgroup_size, LANES) : 1,
                  .max_threads = (int)offer->threads,
                  .sm_count = wishes.units ? wishes.units : TYPICAL_UNITS[connection->kind],
                  .group_shared_bytes = (int)offer->shared_bytes,
                  .sm_shared_bytes = MAX(2 * (int)offer->shared_bytes, TYPICAL_UNIT_SHARED_BYTES),
                  .sm_threads = MOST_THREADS,
                  .l2_bytes = TYPICAL_CACHE_BYTES,
                  .lacks_int64 = true,
                  .lacks_float64 = true,
                  .lacks_float16 = !offer->float16,
                  .lacks_narrow_storage = true,
                  .lacks_high_product = true,
                  .lacks_fences = true,
                  .is_software = connection->kind == WEBGPU_SOFTWARE,
                  .divides_roughly = connection->kind != WEBGPU_SOFTWARE,
                  .max_groups = (int)offer->groups};
}
