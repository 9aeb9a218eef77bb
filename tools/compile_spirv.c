// Has the first Vulkan device's driver compile a model's kernels, and runs nothing. That suffices for the null device
// of RADV, which has AMD's shader compiler but no queues. Usage: compile-spirv MODEL PRECISION [SHAPES]
#include <stdio.h>

#include "device/vulkan/device.h"
#include "device/vulkan/provider.h"
#include "imagined.h"

static VulkanDevice *device;

static void open_device(void *unused) {
  (void)unused;
  device = (VulkanDevice *)vulkan_open((DeviceRequest){.threads = 1});
}

static void compile_kernels(Plan *plan, const KernelSet *set) {
  for (int i = 0; i < set->kernels.count; i++) {
    VulkanPipeline pipeline = vulkan_pipeline_create(device, set->kernels.items[i]);
    VULKAN_DESTROY(device, vkDestroyPipeline, pipeline.handle);
  }
  printf("%d kernels for %s, with subgroups of %d\n", set->kernels.count, device->base.name,
         plan->target.subgroup_size);
}

int main(int count, char **words) {
  if (count != 3 && count != 4) {
    fputs("usage: compile-spirv MODEL PRECISION [SHAPES]\n", stderr);
    return 2;
  }
  Error error;
  if (!try_call(open_device, NULL, &error)) {
    fprintf(stderr, "%s\n", error.message);
    return 1;
  }
  imagine_target(&device->base.target);
  bool succeeded = imagine(words[1], count == 4 ? words[3] : NULL, "plain", words[2], compile_kernels);
  device->base.ops->close(&device->base);
  return !succeeded;
}
