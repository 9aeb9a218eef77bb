// Has the first Vulkan device's driver compile a model's kernels, and runs nothing. That suffices for the null device
// of RADV, which has AMD's shader compiler but no queues. The tier is forced, so that no check runs.
// Usage: compile-spirv MODEL TIER PRECISION [SHAPES]
#include <stdio.h>

#include "device/vulkan/device.h"
#include "device/vulkan/provider.h"
#include "imagined.h"

static VulkanDevice *device;

static void open_device(void *tier) {
  device = (VulkanDevice *)vulkan_open((DeviceRequest){.threads = 1, .target = tier});
}

static void compile_kernels(Plan *plan, const KernelSet *set) {
  for (int i = 0; i < set->kernels.count; i++) {
    fprintf(stderr, "kernel %s\n", set->kernels.items[i]->name); // ahead of what the driver logs about it
    VulkanPipeline pipeline = vulkan_pipeline_create(device, set->kernels.items[i]);
    VULKAN_DESTROY(device, vkDestroyPipeline, pipeline.handle);
  }
  printf("%d kernels for %s, with subgroups of %d\n", set->kernels.count, device->base.name,
         plan->target.subgroup_size);
}

int main(int count, char **words) {
  if (count != 4 && count != 5) {
    fputs("usage: compile-spirv MODEL TIER PRECISION [SHAPES]\n", stderr);
    return 2;
  }
  Error error;
  if (!try_call(open_device, words[2], &error)) {
    fprintf(stderr, "%s\n", error.message);
    return 1;
  }
  imagine_target(&device->base.target);
  bool succeeded = imagine(words[1], count == 5 ? words[4] : NULL, "plain", words[3], compile_kernels);
  device->base.ops->close(&device->base);
  return !succeeded;
}
