// Asks the driver what it made of a kernel. The statistics have no standard names, so only RADV's are read.
#include <string.h>

#include "device/vulkan/device.h"

int vulkan_spilled_registers(Arena *scratch, const VulkanDevice *device, Handle pipeline) {
  if (!device->choices.reports_spills) return 0;
  VulkanPipelineExecutableInfoKHR executable = VULKAN_NEW(PipelineExecutableInfoKHR, .pipeline = pipeline);
  uint32_t count = 0;
  VULKAN_CALL(device, vkGetPipelineExecutableStatisticsKHR, &executable, &count, NULL);
  VulkanPipelineExecutableStatisticKHR *all = NEW(scratch, VulkanPipelineExecutableStatisticKHR, count);
  for (uint32_t i = 0; i < count; i++) all[i].sType = VulkanTypeOfPipelineExecutableStatisticKHR;
  VULKAN_CALL(device, vkGetPipelineExecutableStatisticsKHR, &executable, &count, all);
  for (uint32_t i = 0; i < count; i++)
    if (!strcmp(all[i].name, "Spilled VGPRs")) return (int)all[i].value;
  return 0;
}
