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

static Program *compile(Device *imagined, Plan *plan) { return (void)imagined, vulkan_compile(&device->base, plan); }

// By now, the kernels that spill have given way where they could.
static Recording *print_kernels(Queue *queue, const Program *handle, Binding binding) {
  (void)queue, (void)binding;
  const VulkanProgram *program = (const VulkanProgram *)handle;
  const KernelSet *set = program->set;
  printf("%d kernels for %s, with subgroups of %d\n", set->kernels.count, device->base.name,
         device->base.target.subgroup_size);
  for (int i = 0; i < set->kernels.count; i++)
    printf("%s spills %d\n", set->kernels.items[i]->name, program->pipelines[i].spilled_registers);
  fail(ERROR_CANCELLED, "nothing is to run");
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
  imagine_compiler(&(DeviceOps){.compile = compile, .kernels = vulkan_kernels, .record = print_kernels});
  bool succeeded = imagine(words[1], count == 5 ? words[4] : NULL, "plain", words[3], NULL);
  device->base.ops->close(&device->base);
  return !succeeded;
}
