// NVIDIA's targets, the costs of their families, and the check of their newer instructions.
#include "device/common/product_check.h"
#include "device/interpreter/provider.h"
#include "target/nvidia.h"
#include "unit.h"

static int mma_k_with_l2(int64_t bytes) {
  return nvidia_target_of_card(&(NvidiaCard){75, 22, 64 << 10, 64 << 10, 1024, bytes}, NULL).mma_k;
}

static void a_gtx_16_has_no_tensor_cores(Arena *arena) {
  (void)arena;
  EXPECT(!mma_k_with_l2(1 << 20) && !mma_k_with_l2(3 << 19) && mma_k_with_l2(3 << 20) == 8);
}

// Relative to FMA, an RTX 3080's tensor cores are far slower than an H100's.
static void each_family_has_its_own_costs(Arena *arena) {
  (void)arena;
  const GemmCosts *hopper = &family_costs(&FAMILY_HOPPER)->gemm, *ampere = &family_costs(&FAMILY_AMPERE)->gemm;
  EXPECT(ampere->mma_element_ns > 4 * hopper->mma_element_ns && ampere->fma_element_ns < 1.2 * hopper->fma_element_ns);
  EXPECT(family_costs(&FAMILY_ADA)->gemm.mma_element_ns < ampere->mma_element_ns);
  Target forced = nvidia_target_of_card(&(NvidiaCard){90, 132, 227 << 10, 228 << 10, 2048, 50 << 20}, "sm_86");
  EXPECT(&target_costs(&forced)->gemm == hopper);
}

static void close_device(void *context) {
  Device *device = context;
  device->ops->close(device);
}

static void right_instructions_pass_their_checks(Arena *arena) {
  static const ProductCheck CHECKS[] = {{DT_F16, DT_NONE, true},
                                        {DT_F8E4M3FN, DT_NONE, false},
                                        {DT_F8E4M3FN, DT_F8E8M0, false},
                                        {DT_F4E2M1, DT_F8E8M0, false},
                                        {DT_F4E2M1, DT_F8E4M3FN, false}};
  static const char *const TARGETS[] = {"sm_120", "sm_100", "sm_89"};
  for (int t = 0; t < COUNT_OF(TARGETS); t++) {
    Device *device = interpreter_open((DeviceRequest){.target = TARGETS[t]});
    arena_defer(arena, close_device, device);
    for (int i = !device->target.has_tma; i < COUNT_OF(CHECKS); i++)
      if (!CHECKS[i].scale || device->target.has_block_scales)
        product_check_run(device, CHECKS[i], device->ops->compile);
  }
}

int main(int argc, char **argv) {
  UnitTest tests[] = {TEST(a_gtx_16_has_no_tensor_cores), TEST(each_family_has_its_own_costs),
                      TEST(right_instructions_pass_their_checks)};
  return unit_run(tests, COUNT_OF(tests), argc > 1 ? argv[1] : "");
}
