// Legalises and prints a plan's kernels, and makes pipelines of them, in parallel.
#include "base/task_group.h"
#include "device/vulkan/device.h"
#include "engine/binary_cache.h"
#include "kir/legalize.h"

typedef struct Creation {
  const VulkanDevice *device;
  const KirKernel *kernel;
  VulkanPipeline pipeline;
  Handle module, cache;
  bool is_complete;
} Creation;

static void tear_down_creation(void *context) {
  const Creation *creation = context;
  VULKAN_DESTROY(creation->device, vkDestroyShaderModule, creation->module);
  VULKAN_DESTROY(creation->device, vkDestroyPipelineCache, creation->cache);
  if (!creation->is_complete) VULKAN_DESTROY(creation->device, vkDestroyPipeline, creation->pipeline.handle);
}

static void compile(Arena *scratch, Creation *creation, SpirvWords code) {
  const VulkanDevice *device = creation->device;
  VULKAN_CALL(device, vkCreateShaderModule,
              &VULKAN_NEW(ShaderModuleCreateInfo, .codeSize = 4 * (size_t)code.count, .pCode = code.items), NULL,
              &creation->module);
  VulkanPipelineShaderStageRequiredSubgroupSizeCreateInfo size =
      VULKAN_NEW(PipelineShaderStageRequiredSubgroupSizeCreateInfo,
                 .requiredSubgroupSize = (uint32_t)device->base.target.subgroup_size);
  VulkanPipelineShaderStageCreateInfo stage =
      VULKAN_NEW(PipelineShaderStageCreateInfo, .pNext = device->choices.fixes_subgroup_size ? &size : NULL,
                 .stage = VULKAN_SHADER_STAGE_COMPUTE_BIT, .module = creation->module, .pName = "main");
  VulkanComputePipelineCreateInfo info =
      VULKAN_NEW(ComputePipelineCreateInfo, .stage = stage, .layout = device->layout);
  vulkan_check(device->driver.vkCreateComputePipelines(device->handle, creation->cache, 1, &info, NULL,
                                                       &creation->pipeline.handle),
               arena_printf(scratch, "compiling kernel %s", creation->kernel->name));
}

static Bytes cache_contents(Arena *scratch, const Creation *creation) {
  size_t size = 0;
  VULKAN_CALL(creation->device, vkGetPipelineCacheData, creation->cache, &size, NULL);
  uint8_t *data = NEW(scratch, uint8_t, size);
  VULKAN_CALL(creation->device, vkGetPipelineCacheData, creation->cache, &size, data);
  return (Bytes){data, size};
}

// Each kernel has a pipeline cache of its own, which is the part that engines and the cache keep.
static void create_pipeline(Arena *scratch, void *context) {
  Creation *creation = context;
  const VulkanDevice *device = creation->device;
  const KirKernel *kernel = kir_legalize(scratch, creation->kernel, &device->base.target);
  SpirvWords code = spirv_print(scratch, kernel, &device->base.target, device->choices.spirv);
  creation->pipeline.words = spirv_argument_words(kernel);
  creation->pipeline.pushed = spirv_pushed_words(creation->pipeline.words, device->choices.spirv.push_words);
  const VulkanPhysicalDeviceProperties *card = &device->card.properties;
  Digest key = device_cache_key(&device->base, code.items, 4 * (size_t)code.count);
  key = digest_add(key, card->pipelineCacheUUID, sizeof card->pipelineCacheUUID);
  Bytes kept = binary_cache_get(device->base.binaries, scratch, SECTION_KERNEL, key);
  arena_defer(scratch, tear_down_creation, creation);
  VULKAN_CALL(device, vkCreatePipelineCache,
              &VULKAN_NEW(PipelineCacheCreateInfo, .initialDataSize = kept.size, .pInitialData = kept.data), NULL,
              &creation->cache);
  compile(scratch, creation, code);
  if (!kept.data) binary_cache_put(device->base.binaries, SECTION_KERNEL, key, cache_contents(scratch, creation));
  creation->is_complete = true;
}

VulkanPipeline vulkan_pipeline_create(const VulkanDevice *device, const KirKernel *kernel) {
  Creation creation = {.device = device, .kernel = kernel};
  with_scratch_arena(create_pipeline, &creation);
  return creation.pipeline;
}

static void build_kernel(void *context, int64_t index, int worker) {
  VulkanProgram *program = context;
  if (!worker) progress_report(program->plan->progress, "kernels", index, program->set->kernels.count);
  program->pipelines[index] = vulkan_pipeline_create(program->device, program->set->kernels.items[index]);
}

static void release_program(void *context) {
  const VulkanProgram *program = context;
  for (int i = 0; i < program->set->kernels.count; i++)
    VULKAN_DESTROY(program->device, vkDestroyPipeline, program->pipelines[i].handle);
}

Program *vulkan_compile(Device *device, Plan *plan) {
  const KernelSet *set = kernels_generate(plan);
  VulkanProgram *program = NEW(plan->arena, VulkanProgram, 1);
  *program = (VulkanProgram){(VulkanDevice *)device, plan, set, NEW(plan->arena, VulkanPipeline, set->kernels.count),
                             NEW(plan->arena, KernelInfo, set->launches.count)};
  arena_defer(plan->arena, release_program, program);
  task_group_run(program->device->threads, set->kernels.count, build_kernel, program);
  for (int i = 0; i < set->launches.count; i++) {
    const Launch *launch = &set->launches.items[i];
    const KirKernel *kernel = set->kernels.items[launch->kernel];
    program->infos[i] = (KernelInfo){launch->step, kernel->name, NULL, kernel->shared_bytes};
  }
  return (Program *)program;
}

int vulkan_kernels(const Program *handle, const KernelInfo **kernels) {
  const VulkanProgram *program = (const VulkanProgram *)handle;
  *kernels = program->infos;
  return program->set->launches.count;
}
