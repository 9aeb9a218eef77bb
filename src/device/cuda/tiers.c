// Gives up a tier of instructions that the driver cannot compile, or that fails a check on a card that Tercel has never
// run on. The compilation that found it out fails, and its caller then plans again for the lower target.
#include <string.h>

#include "base/log.h"
#include "device/common/product_check.h"
#include "device/cuda/device.h"
#include "kir/mma.h"
#include "kir/ops.h"

enum { PROVEN_ARCHITECTURE = 90 };

static NvidiaTier tier_of_instruction(const KirInstruction *instruction) {
  KirOp op = instruction->op;
  if (op == KIR_MMA && mma_of(instruction)->scale_type) return TIER_BLOCK_SCALES;
  if ((op == KIR_MMA || op == KIR_WGMMA) && dtype_is_float8(mma_of(instruction)->a_type)) return TIER_FLOAT8;
  if (op == KIR_PACK_BYTES && dtype_is_float8(instruction->attributes.packed.type)) return TIER_FLOAT8;
  switch (kir_op_info(op)->capability) {
  case KIR_NEEDS_MBARRIERS:
  case KIR_NEEDS_TMA:
  case KIR_NEEDS_WGMMA:
  case KIR_NEEDS_CLUSTERS: return TIER_TMA;
  case KIR_NEEDS_FRAGMENTS:
  case KIR_NEEDS_TENSOR_CORES: return TIER_TENSOR_CORES;
  default: return TIER_FMA;
  }
}

// A bit for each tier that it uses.
static unsigned tiers_of(const KirKernel *kernel) {
  unsigned tiers = 0;
  for (int i = 0; i < kernel->code.count; i++) tiers |= 1U << tier_of_instruction(&kernel->code.items[i]);
  return tiers;
}

static void give_up(CudaDevice *device, NvidiaTier tier, const char *reason) {
  os_lock(device->lock);
  bool is_first = nvidia_has_tier(&device->base.target, tier);
  if (is_first) nvidia_give_up(&device->base.target, tier);
  os_unlock(device->lock);
  if (is_first) log_message(TERCEL_LOG_WARNING, "CUDA goes on without %s: %s", nvidia_tier_name(tier), reason);
}

void cuda_kernel_was_refused(CudaDevice *device, const KirKernel *kernel, const char *reason) {
  NvidiaTier tier = TIER_BLOCK_SCALES;
  while (tier > TIER_FMA && !(tiers_of(kernel) >> tier & 1U)) tier--;
  if (tier > TIER_FMA && !device->is_target_forced) give_up(device, tier, reason);
}

typedef struct TierCheck {
  CudaDevice *device;
  NvidiaTier tier;
} TierCheck;

static void check_tier(void *context) {
  static const struct {
    NvidiaTier tier;
    ProductCheck product;
  } CHECKS[] = {{TIER_TMA, {DT_F16, DT_NONE, true}},
                {TIER_FLOAT8, {DT_F8E4M3FN, DT_NONE, false}},
                {TIER_BLOCK_SCALES, {DT_F8E4M3FN, DT_F8E8M0, false}},
                {TIER_BLOCK_SCALES, {DT_F4E2M1, DT_F8E8M0, false}},
                {TIER_BLOCK_SCALES, {DT_F4E2M1, DT_F8E4M3FN, false}}};
  const TierCheck *check = context;
  for (int i = 0; i < COUNT_OF(CHECKS); i++)
    if (CHECKS[i].tier == check->tier)
      product_check_run(&check->device->base, CHECKS[i].product, cuda_compile_unchecked);
  log_message(TERCEL_LOG_INFO, "the check of %s has passed", nvidia_tier_name(check->tier));
}

static bool needs_checks(const CudaDevice *device) {
  const char *setting = os_environment("TERCEL_CUDA_CHECK");
  if (setting) return strcmp(setting, "off") != 0;
  return !device->is_target_forced && device->architecture != PROVEN_ARCHITECTURE;
}

void cuda_check_tiers(CudaDevice *device, const KernelSet *set) {
  if (!needs_checks(device)) return;
  unsigned tiers = 0;
  for (int i = 0; i < set->kernels.count; i++) tiers |= tiers_of(set->kernels.items[i]);
  // Where there are block-scaled instructions, plain float8 uses them too. They in turn are fed by TMA.
  static const NvidiaTier ORDER[] = {TIER_TMA, TIER_BLOCK_SCALES, TIER_FLOAT8};
  if (tiers >> TIER_FLOAT8 & 1U && device->base.target.has_block_scales) tiers |= 1U << TIER_BLOCK_SCALES;
  if (tiers >> TIER_BLOCK_SCALES & 1U) tiers |= 1U << TIER_TMA;
  for (int i = 0; i < COUNT_OF(ORDER); i++) {
    TierCheck check = {device, ORDER[i]};
    if (!((tiers & ~device->checked_tiers) >> check.tier & 1U)) continue;
    Error error;
    if (!try_call(check_tier, &check, &error)) {
      if (error.code == ERROR_DEVICE && !device->is_target_forced) give_up(device, check.tier, error.message);
      rethrow(&error);
    }
    device->checked_tiers |= 1U << check.tier;
  }
}
