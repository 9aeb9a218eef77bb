// Turns what a Vulkan device offers, and what the user allows it, into a target.
#include <stdio.h>
#include <string.h>

#include "device/common/support.h"
#include "device/vulkan/card.h"

enum {
  PREFERRED_SUBGROUP_SIZE = 32,
  MAX_THREADS = 1024,
  MAX_PUSH_BYTES = 256,
  TYPICAL_SM_COUNT = 32,
  TYPICAL_L2_BYTES = 4 << 20
};
enum { TYPICAL_SM_SHARED_BYTES = 64 << 10 };

typedef enum Tier { TIER_PLAIN, TIER_KHR, TIER_NV2, TIER_BEST } Tier;
static const char *const TIERS[] = {"plain", "khr", "nv2"};

typedef enum VulkanLimit {
  INT64,
  FLOAT64,
  FLOAT16,
  NARROW,
  SUBGROUPS,
  THREADS,
  SHARED,
  GROUPS,
  ARGUMENTS,
  UNITS
} VulkanLimit;

// What the option `limits` may lower, in the order of VulkanLimit. The first five are switches.
static const LimitRule LIMITS[] = {{"int64", 0, 1},
                                   {"float64", 0, 1},
                                   {"float16", 0, 1},
                                   {"narrow", 0, 1},
                                   {"subgroups", 0, 1},
                                   {"threads", 128, MAX_THREADS},
                                   {"shared", 16 << 10, 1 << 20},
                                   {"groups", 1, INT32_MAX},
                                   {"arguments", 32, MAX_PUSH_BYTES},
                                   {"units", 1, 1024}};

static Tier parse_tier(const char *name) {
  if (!name) return TIER_BEST;
  for (int tier = 0; tier < COUNT_OF(TIERS); tier++)
    if (!strcmp(name, TIERS[tier])) return (Tier)tier;
  // A name such as sm_86 is meant for CUDA, so it only rules this provider out; any other name is the user's error.
  fail(strncmp(name, "sm_", 3) ? ERROR_ARGUMENT : ERROR_DEVICE,
       "unknown target '%s'; Vulkan's targets are plain, khr and nv2", name);
}

// Vulkan cannot tell which features an application enabled on its own device, so there the switches start as off.
static void parse_limits(DeviceRequest request, int *values) {
  for (int i = 0; i < COUNT_OF(LIMITS); i++) values[i] = i <= SUBGROUPS && request.external.device ? 0 : LIMITS[i].most;
  values[UNITS] = 0;
  limits_parse(request.limits, LIMITS, COUNT_OF(LIMITS), values);
}

void vulkan_check_request(DeviceRequest request) {
  int limits[COUNT_OF(LIMITS)];
  parse_tier(request.target);
  parse_limits(request, limits);
}

static int lesser(uint32_t offered, int allowed) { return (int)MIN(offered, (uint32_t)allowed); }

static void choose_subgroups(const VulkanCard *card, VulkanChoices *choices) {
  const VulkanPhysicalDeviceSubgroupSizeControlProperties *sizes = &card->subgroup_sizes;
  if (!(card->subgroups.supportedOperations & VULKAN_SUBGROUP_FEATURE_SHUFFLE_BIT) || !sizes->maxSubgroupSize) return;
  bool is_fixed = sizes->minSubgroupSize == sizes->maxSubgroupSize;
  choices->fixes_subgroup_size = !is_fixed && card->features.v13.subgroupSizeControl &&
                                 sizes->requiredSubgroupSizeStages & VULKAN_SHADER_STAGE_COMPUTE_BIT;
  if (!is_fixed && !choices->fixes_subgroup_size) return;
  Target *target = &choices->target;
  target->subgroup_size = (int)MAX(sizes->minSubgroupSize, MIN(sizes->maxSubgroupSize, PREFERRED_SUBGROUP_SIZE));
  if (!is_fixed && sizes->maxComputeWorkgroupSubgroups < MAX_THREADS)
    target->max_threads = MIN(target->max_threads, (int)sizes->maxComputeWorkgroupSubgroups * target->subgroup_size);
}

// The largest float16 cooperative matrix of subgroup scope. With `threads`, the granularity of the flexible ones of
// workgroup scope for a group of that size.
static CoopmatShape find_coopmat(const VulkanCard *card, int threads) {
  static const char *const TYPES[] = {"float16", "float16", "float32", "float32"};
  CoopmatShape best = {0};
  for (const CoopmatProperties *m = card->matrices.items; m < card->matrices.items + card->matrices.count; m++) {
    bool suits = threads ? m->is_flexible && m->threads == threads && !strcmp(m->scope, "workgroup")
                         : !m->is_flexible && !strcmp(m->scope, "subgroup");
    for (int i = 0; i < COUNT_OF(TYPES); i++) suits &= !strcmp(m->types[i], TYPES[i]);
    int sides[] = {m->sides.m, m->sides.n, m->sides.k};
    for (int i = 0; i < COUNT_OF(sides); i++) suits &= sides[i] == 8 || sides[i] == 16 || (threads && sides[i] == 32);
    if (suits && sides[0] * sides[1] * sides[2] > best.m * best.n * best.k) best = m->sides;
  }
  return best;
}

static void choose_coopmat_tier(const VulkanCard *card, Tier wanted, Target *target) {
  const VulkanPhysicalDeviceCooperativeMatrix2FeaturesNV *nv2 = &card->features.nv2;
  bool can_use_coopmat = target->subgroup_size >= 8 && target->subgroup_size <= 64 && !target->lacks_float16 &&
                         target->group_shared_bytes >= 32 << 10;
  if (wanted >= TIER_KHR && can_use_coopmat) target->subgroup_coopmat = find_coopmat(card, 0);
  Tier tier = target->subgroup_coopmat.m ? TIER_KHR : TIER_PLAIN;
  bool has_nv2 = nv2->cooperativeMatrixWorkgroupScope && nv2->cooperativeMatrixReductions &&
                 nv2->cooperativeMatrixConversions && nv2->cooperativeMatrixPerElementOperations &&
                 nv2->cooperativeMatrixTensorAddressing && nv2->cooperativeMatrixBlockLoads &&
                 !target->lacks_narrow_storage && target->max_threads >= 256;
  if (wanted >= TIER_NV2 && tier == TIER_KHR && has_nv2 && find_coopmat(card, 128).m) {
    tier = TIER_NV2;
    for (int i = 0; i < COUNT_OF(target->workgroup_coopmat); i++)
      target->workgroup_coopmat[i] = find_coopmat(card, 128 << i);
  }
  if (wanted != TIER_BEST && tier != wanted)
    fail(ERROR_DEVICE, "target %s needs cooperative matrices that %s lacks, or that the limits rule out", TIERS[wanted],
         card->properties.deviceName);
  target->forces_workgroup_coopmat = wanted == TIER_NV2;
  snprintf(target->name, sizeof target->name, "%s", tier == TIER_NV2 && wanted == TIER_BEST ? "khr+nv2" : TIERS[tier]);
}

static SpirvOptions float_controls(const VulkanPhysicalDeviceFloatControlsProperties *floats) {
  SpirvOptions options = {.keeps_specials = floats->shaderSignedZeroInfNanPreserveFloat16 |
                                            floats->shaderSignedZeroInfNanPreserveFloat32 << 1 |
                                            floats->shaderSignedZeroInfNanPreserveFloat64 << 2,
                          .keeps_subnormals = floats->shaderDenormPreserveFloat16 |
                                              floats->shaderDenormPreserveFloat32 << 1 |
                                              floats->shaderDenormPreserveFloat64 << 2};
  return options;
}

VulkanChoices vulkan_choose(const VulkanCard *card, DeviceRequest request) {
  int limits[COUNT_OF(LIMITS)];
  parse_limits(request, limits);
  const VulkanFeatures *has = &card->features;
  const VulkanPhysicalDeviceLimits *most = &card->properties.limits;
  bool is_software = card->properties.deviceType == VULKAN_PHYSICAL_DEVICE_TYPE_CPU;
  int shared_bytes = lesser(most->maxComputeSharedMemorySize, limits[SHARED]), units = (int)card->units.shaderSMCount;
  int groups = lesser(most->maxComputeWorkGroupCount[0], limits[GROUPS]);
  bool has_int64 = has->v10.features.shaderInt64 && limits[INT64];
  // Without int64 an address is a pair of words, and SPIR-V cannot cast that to a pointer to an 8- or 16-bit type.
  bool has_narrow = has_int64 && has->v11.storageBuffer16BitAccess && has->v12.storageBuffer8BitAccess;
  VulkanChoices choices = {
      .target = {.is_portable = true,
                 .family = &FAMILY_PORTABLE,
                 TYPICAL_REGISTER_FILE,
                 .subgroup_size = 1,
                 .max_threads = lesser(MIN(most->maxComputeWorkGroupInvocations, most->maxComputeWorkGroupSize[0]),
                                       limits[THREADS]),
                 .sm_count = limits[UNITS] ? limits[UNITS]
                             : units       ? units
                             : is_software ? 4
                                           : TYPICAL_SM_COUNT,
                 .group_shared_bytes = shared_bytes,
                 .sm_shared_bytes = MAX(2 * shared_bytes, TYPICAL_SM_SHARED_BYTES),
                 .sm_threads = units ? (int)card->units.shaderWarpsPerSM * 32 : MAX_THREADS,
                 .l2_bytes = TYPICAL_L2_BYTES,
                 .lacks_int64 = !has_int64,
                 .lacks_float64 = !(has_int64 && has->v10.features.shaderFloat64 && limits[FLOAT64]),
                 .lacks_float16 =
                     !(has->v12.shaderFloat16 && card->floats.shaderRoundingModeRTEFloat16 && limits[FLOAT16]),
                 .lacks_narrow_storage = !(has_narrow && limits[NARROW]),
                 .is_software = is_software,
                 .divides_roughly = !is_software,
                 .max_groups = groups < INT32_MAX ? groups : 0},
      .spirv = float_controls(&card->floats)};
  choices.spirv.push_words = lesser(most->maxPushConstantsSize, limits[ARGUMENTS]) / 4;
  if (limits[SUBGROUPS]) choose_subgroups(card, &choices);
  int *threads = &choices.target.max_threads;
  while (*threads & (*threads - 1)) *threads &= *threads - 1;
  choose_coopmat_tier(card, request.external.device && !request.target ? TIER_PLAIN : parse_tier(request.target),
                      &choices.target);
  return choices;
}
