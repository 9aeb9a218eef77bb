// Turns what a Vulkan device offers, and what the user allows it, into a target.
#include <stdio.h>
#include <string.h>

#include "base/log.h"
#include "device/common/support.h"
#include "device/common/watchdog.h"
#include "device/vulkan/card.h"

enum {
  PREFERRED_SUBGROUP_SIZE = 32,
  MAX_THREADS = 1024,
  MAX_PUSH_BYTES = 256,
  TYPICAL_SM_COUNT = 32,
  TYPICAL_L2_BYTES = 4 << 20
};
enum { TYPICAL_SM_SHARED_BYTES = 64 << 10, TYPICAL_SM_L2_BYTES = 256 << 10 };
// What the kernels of the nv2 tier count on.
enum { NV2_THREADS = 256, NV2_LONGEST_SIDE = 256, NV2_RESERVED_SHARED_BYTES = 8 << 10 };
enum { FRAGMENT_SHARED_BYTES = 48 << 10 };

typedef enum Tier { TIER_PLAIN, TIER_KHR, TIER_NV2, TIER_BEST } Tier;
static const char *const TIERS[] = {"plain", "khr", "nv2"};

typedef enum VulkanLimit {
  INT64,
  FLOAT64,
  FLOAT16,
  NARROW,
  BFLOAT16,
  INT8,
  FLOAT8,
  LAYOUT,
  LINKS,
  SUBGROUPS,
  KNOWN,
  CHOICE,
  THREADS,
  SHARED,
  GROUPS,
  ARGUMENTS,
  UNITS,
  SPLIT,
  SUBMISSION
} VulkanLimit;

// What the option `limits` may lower, in the order of VulkanLimit. Those up to SUBGROUPS are features.
static const LimitRule LIMITS[] = {{"int64", 0, 1},
                                   {"float64", 0, 1},
                                   {"float16", 0, 1},
                                   {"narrow", 0, 1},
                                   {"bfloat16", 0, 1},
                                   {"int8", 0, 1},
                                   {"float8", 0, 1},
                                   {"layout", 0, 1},
                                   {"links", 0, 1},
                                   {"subgroups", 0, 1},
                                   {"known", 0, 1},
                                   {"choice", 0, 1},
                                   {"threads", 128, MAX_THREADS},
                                   {"shared", 16 << 10, 1 << 20},
                                   {"groups", 1, INT32_MAX},
                                   {"arguments", 32, MAX_PUSH_BYTES},
                                   {"units", 1, 1024},
                                   {"split", 0, 1},
                                   SUBMISSION_LIMIT};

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
  values[UNITS] = values[SUBMISSION] = 0;
  values[SPLIT] = -1;
  limits_parse(request.limits, LIMITS, COUNT_OF(LIMITS), values);
}

void vulkan_check_request(DeviceRequest request) {
  int limits[COUNT_OF(LIMITS)];
  parse_tier(request.target);
  parse_limits(request, limits);
}

static int lesser(uint32_t offered, int allowed) { return (int)MIN(offered, (uint32_t)allowed); }

static void choose_subgroups(const VulkanCard *card, bool is_adopted, VulkanChoices *choices) {
  if (choices->spirv.lacks_1_6 && (is_adopted || !card->features.sizes.computeFullSubgroups)) return;
  const VulkanPhysicalDeviceSubgroupSizeControlProperties *sizes = &card->subgroup_sizes;
  if (!(card->subgroups.supportedOperations & VULKAN_SUBGROUP_FEATURE_SHUFFLE_BIT) || !sizes->maxSubgroupSize) return;
  bool is_fixed = sizes->minSubgroupSize == sizes->maxSubgroupSize;
  choices->fixes_subgroup_size = !is_fixed && card->features.sizes.subgroupSizeControl &&
                                 sizes->requiredSubgroupSizeStages & VULKAN_SHADER_STAGE_COMPUTE_BIT;
  if (!is_fixed && !choices->fixes_subgroup_size) return;
  Target *target = &choices->target;
  target->subgroup_size = (int)MAX(sizes->minSubgroupSize, MIN(sizes->maxSubgroupSize, PREFERRED_SUBGROUP_SIZE));
  if (!is_fixed && sizes->maxComputeWorkgroupSubgroups < MAX_THREADS)
    target->max_threads = MIN(target->max_threads, (int)sizes->maxComputeWorkgroupSubgroups * target->subgroup_size);
}

// Whether it has these operands, and subgroup scope, or with `threads` the scope of a workgroup of that size.
static bool has_operands(const CoopmatProperties *m, DType operand, int threads) {
  const char *name = operand == DT_F8E4M3FN ? "float8_e4m3" : dtype_name(operand);
  const char *sums = operand == DT_I8 ? "int32" : "float32", *types[] = {name, name, sums, sums};
  bool suits = threads ? m->is_flexible && m->threads == threads && !strcmp(m->scope, "workgroup")
                       : !m->is_flexible && !strcmp(m->scope, "subgroup");
  for (int i = 0; i < COUNT_OF(types); i++) suits &= !m->saturates && !strcmp(m->types[i], types[i]);
  return suits;
}

// The largest cooperative matrix of subgroup scope with these operands. With `threads`, the granularity of the flexible
// ones of workgroup scope for a group of that size. Kernels address a matrix by its 16-byte vectors.
static CoopmatShape find_coopmat(const VulkanCard *card, DType operand, int threads) {
  CoopmatShape best = {0};
  for (const CoopmatProperties *m = card->matrices.items; m < card->matrices.items + card->matrices.count; m++) {
    bool suits = has_operands(m, operand, threads);
    int sides[] = {m->sides.m, m->sides.n, m->sides.k * dtype_size(operand) / 2};
    for (int i = 0; i < COUNT_OF(sides); i++) suits &= sides[i] == 8 || sides[i] == 16 || (threads && sides[i] == 32);
    if (suits && m->sides.m * m->sides.n * m->sides.k > best.m * best.n * best.k) best = m->sides;
  }
  return best;
}

// AMD's own drivers imitate matrices before RDNA 3, which also brought dot products of mixed signs. Intel's are slower
// than FMA before Xe2, which has no subgroups of 8.
static bool has_slow_matrices(const VulkanCard *card) {
  switch (card->driver.driverID) {
  case VULKAN_DRIVER_ID_AMD_PROPRIETARY:
  case VULKAN_DRIVER_ID_AMD_OPEN_SOURCE:
    return !card->dot_products.integerDotProduct4x8BitPackedMixedSignednessAccelerated;
  case VULKAN_DRIVER_ID_INTEL_PROPRIETARY_WINDOWS:
  case VULKAN_DRIVER_ID_INTEL_OPEN_SOURCE_MESA: return card->subgroup_sizes.minSubgroupSize < 16;
  default: return false;
  }
}

// Vulkan reports no rates. Of NVIDIA's cards, those for data centres, whose tensor cores are at least eight times as
// fast as FMA, are the ones with 64 warps on an SM.
static bool has_fast_matrices(const VulkanCard *card) {
  return card->driver.driverID == VULKAN_DRIVER_ID_NVIDIA_PROPRIETARY && card->units.shaderWarpsPerSM >= 64;
}

static bool suits_nv2(const VulkanCard *card, const Target *target) {
  const VulkanPhysicalDeviceCooperativeMatrix2FeaturesNV *nv2 = &card->features.nv2;
  return nv2->cooperativeMatrixWorkgroupScope && nv2->cooperativeMatrixReductions &&
         nv2->cooperativeMatrixConversions && nv2->cooperativeMatrixPerElementOperations &&
         nv2->cooperativeMatrixTensorAddressing && nv2->cooperativeMatrixBlockLoads && !target->lacks_narrow_storage &&
         lesser(card->nv2.cooperativeMatrixWorkgroupScopeMaxWorkgroupSize, target->max_threads) >= NV2_THREADS &&
         card->nv2.cooperativeMatrixFlexibleDimensionsMaxDimension >= NV2_LONGEST_SIDE &&
         card->nv2.cooperativeMatrixWorkgroupScopeReservedSharedMemory <= NV2_RESERVED_SHARED_BYTES &&
         find_coopmat(card, DT_F16, NV2_THREADS / 2).m;
}

// Whether it lists the shapes of mma.sync and of ldmatrix. matrix_check.c then finds out whether the layouts are
// theirs.
static bool lists_fragments(const VulkanCard *card, const Target *target) {
  CoopmatShape square = target->subgroup_coopmat;
  if (target->subgroup_size != 32 || square.m * square.n * square.k != 16 * 16 * 16) return false;
  if (target->group_shared_bytes < FRAGMENT_SHARED_BYTES) return false;
  for (const CoopmatProperties *m = card->matrices.items; m < card->matrices.items + card->matrices.count; m++)
    if (has_operands(m, DT_F16, 0) && m->sides.m == 16 && m->sides.n == 8 && m->sides.k == 16) return true;
  return false;
}

static Tier tier_of(const Target *target) {
  return target->workgroup_coopmat[0].m ? TIER_NV2 : target->subgroup_coopmat.m ? TIER_KHR : TIER_PLAIN;
}

static void name_target(Target *target) { snprintf(target->name, sizeof target->name, "%s", TIERS[tier_of(target)]); }

static void choose_other_operands(const VulkanCard *card, const int *limits, Target *target) {
  const VulkanFeatures *has = &card->features;
  if (limits[BFLOAT16] && has->bf16.shaderBFloat16Type && has->bf16.shaderBFloat16CooperativeMatrix)
    target->bf16_coopmat = find_coopmat(card, DT_BF16, 0);
  if (limits[INT8] && has->v12.shaderInt8) target->int8_coopmat = find_coopmat(card, DT_I8, 0);
  if (!limits[FLOAT8] || !has->float8.shaderFloat8 || !has->float8.shaderFloat8CooperativeMatrix) return;
  target->e4m3_coopmat = find_coopmat(card, DT_F8E4M3FN, 0);
  target->e5m2_coopmat = find_coopmat(card, DT_F8E5M2, 0);
}

static void choose_coopmat_tier(const VulkanCard *card, Tier wanted, const int *limits, Target *target) {
  enum { AMD_VENDOR = 0x1002 };
  bool can_use_coopmat = target->subgroup_size >= 8 && target->subgroup_size <= 64 && !target->lacks_float16 &&
                         target->group_shared_bytes >= 32 << 10 && !(wanted == TIER_BEST && has_slow_matrices(card));
  if (wanted >= TIER_KHR && can_use_coopmat) target->subgroup_coopmat = find_coopmat(card, DT_F16, 0);
  target->repeats_coopmat_operands = card->properties.vendorID == AMD_VENDOR; // as RDNA 3 does
  target->has_fast_coopmat = limits[SPLIT] < 0 ? has_fast_matrices(card) : limits[SPLIT];
  if (target->subgroup_coopmat.m) choose_other_operands(card, limits, target);
  if (wanted >= TIER_NV2 && target->subgroup_coopmat.m && suits_nv2(card, target))
    for (int i = 0; i < COUNT_OF(target->workgroup_coopmat); i++)
      target->workgroup_coopmat[i] = find_coopmat(card, DT_F16, NV2_THREADS / 2 << i);
  if (wanted != TIER_BEST && tier_of(target) != wanted)
    fail(ERROR_DEVICE, "target %s needs cooperative matrices that %s lacks, or that the limits rule out", TIERS[wanted],
         card->properties.deviceName);
  target->forces_workgroup_coopmat = target->workgroup_coopmat[0].m && !limits[CHOICE];
  target->has_fragments =
      target->workgroup_coopmat[0].m && !target->forces_workgroup_coopmat && lists_fragments(card, target);
  name_target(target);
}

void vulkan_give_up_matrices(Target *target, KirCoopmat form, const char *reason) {
  const CoopmatShape none = {0};
  bool loses_all = form.type == DT_F16 && !form.spans_group;
  if (loses_all) target->subgroup_coopmat = none;
  if (loses_all || form.spans_group) target->workgroup_coopmat[0] = target->workgroup_coopmat[1] = none;
  target->forces_workgroup_coopmat &= target->workgroup_coopmat[0].m > 0;
  target->has_fragments &= target->workgroup_coopmat[0].m > 0;
  if (loses_all || form.type == DT_BF16) target->bf16_coopmat = none;
  if (loses_all || form.type == DT_I8) target->int8_coopmat = none;
  if (loses_all || form.type == DT_F8E4M3FN) target->e4m3_coopmat = none;
  if (loses_all || form.type == DT_F8E5M2) target->e5m2_coopmat = none;
  target->losses++;
  name_target(target);
  log_message(TERCEL_LOG_WARNING, "Vulkan goes on in the tier %s, without %s matrices of %s scope: %s", target->name,
              dtype_name(form.type), form.spans_group ? "workgroup" : "subgroup", reason);
}

void vulkan_give_up_fragments(Target *target, const char *reason) {
  target->has_fragments = false;
  target->losses++;
  log_message(TERCEL_LOG_WARNING, "Vulkan goes on without taking its matrices for mma.sync's fragments: %s", reason);
}

enum { WIDTH_16 = 1, WIDTH_32 = 2, WIDTH_64 = 4 };

// The widths that can have a mode. A device may demand one mode of 16 and 64 bits, or of all the widths in use.
static unsigned settable_widths(uint32_t independence, unsigned in_use, uint32_t of_16, uint32_t of_32, uint32_t of_64,
                                unsigned wanted) {
  unsigned offered = of_16 * WIDTH_16 | of_32 * WIDTH_32 | of_64 * WIDTH_64;
  unsigned tied = independence == VULKAN_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL    ? 0
                  : independence == VULKAN_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE ? in_use
                                                                                   : in_use & ~(unsigned)WIDTH_32;
  return tied & ~offered ? wanted & offered & ~tied : (wanted & offered) | tied;
}

static SpirvOptions float_controls(const VulkanPhysicalDeviceFloatControlsProperties *f, bool has_float64) {
  unsigned all = WIDTH_16 | WIDTH_32 | (has_float64 ? WIDTH_64 : 0);
  return (SpirvOptions){
      .keeps_specials =
          settable_widths(VULKAN_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL, all, f->shaderSignedZeroInfNanPreserveFloat16,
                          f->shaderSignedZeroInfNanPreserveFloat32, f->shaderSignedZeroInfNanPreserveFloat64, all),
      .keeps_subnormals = settable_widths(f->denormBehaviorIndependence, all, f->shaderDenormPreserveFloat16,
                                          f->shaderDenormPreserveFloat32, f->shaderDenormPreserveFloat64, all),
      .rounds_to_nearest = settable_widths(f->roundingModeIndependence, all, f->shaderRoundingModeRTEFloat16,
                                           f->shaderRoundingModeRTEFloat32, f->shaderRoundingModeRTEFloat64, WIDTH_16)};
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
  bool has_float64 = has_int64 && has->v10.features.shaderFloat64 && limits[FLOAT64];
  SpirvOptions spirv = float_controls(&card->floats, has_float64);
  uint32_t driver = card->driver.driverID;
  Tier tier = request.external.device && !request.target ? TIER_PLAIN : parse_tier(request.target);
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
                 .l2_bytes = MAX(TYPICAL_L2_BYTES, (int64_t)units * TYPICAL_SM_L2_BYTES),
                 .lacks_int64 = !has_int64,
                 .lacks_float64 = !has_float64,
                 .lacks_float16 = !(has->v12.shaderFloat16 && spirv.rounds_to_nearest & WIDTH_16 && limits[FLOAT16]),
                 .lacks_narrow_storage = !(has_narrow && limits[NARROW]),
                 .is_software = is_software,
                 .divides_roughly = !is_software,
                 .max_groups = groups},
      .spirv = spirv,
      .is_tier_forced = tier != TIER_BEST,
      .is_driver_known =
          limits[KNOWN] && (driver == VULKAN_DRIVER_ID_NVIDIA_PROPRIETARY || driver == VULKAN_DRIVER_ID_MESA_LLVMPIPE),
      .reports_spills =
          driver == VULKAN_DRIVER_ID_MESA_RADV && has->statistics.pipelineExecutableInfo && !request.external.device,
      .submission_work = submission_work(limits[SUBMISSION], vulkan_is_integrated(card))};
  choices.spirv.has_shared_views = limits[LAYOUT] && has->views.workgroupMemoryExplicitLayout;
  choices.spirv.has_links = limits[LINKS] && choices.is_driver_known;
  choices.spirv.lacks_1_6 = !vulkan_has_1_3(card);
  choices.spirv.push_words = lesser(most->maxPushConstantsSize, limits[ARGUMENTS]) / 4;
  if (limits[SUBGROUPS]) choose_subgroups(card, request.external.device != NULL, &choices);
  int *threads = &choices.target.max_threads;
  while (*threads & (*threads - 1)) *threads &= *threads - 1;
  choose_coopmat_tier(card, tier, limits, &choices.target);
  return choices;
}
