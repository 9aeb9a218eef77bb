// Legalises and prints a plan's kernels, and makes pipelines of them, in parallel.
#include "base/task_group.h"
#include "device/vulkan/device.h"
#include "engine/binary_cache.h"
#include "kir/legalize.h"
#include "kir/ops.h"

typedef struct PipelineBuild {
  const VulkanDevice *device;
  const KirKernel *kernel;
  VulkanPipeline pipeline;
  Handle module, cache;
  bool is_of_plan, is_complete;
} PipelineBuild;

static void tear_down_creation(void *context) {
  const PipelineBuild *build = context;
  VULKAN_DESTROY(build->device, vkDestroyShaderModule, build->module);
  VULKAN_DESTROY(build->device, vkDestroyPipelineCache, build->cache);
  if (!build->is_complete) VULKAN_DESTROY(build->device, vkDestroyPipeline, build->pipeline.handle);
}

static void compile(Arena *scratch, PipelineBuild *build, SpirvWords code) {
  const VulkanDevice *device = build->device;
  VULKAN_CALL(device, vkCreateShaderModule,
              &VULKAN_NEW(ShaderModuleCreateInfo, .codeSize = 4 * (size_t)code.count, .pCode = code.items), NULL,
              &build->module);
  VulkanPipelineShaderStageRequiredSubgroupSizeCreateInfo size =
      VULKAN_NEW(PipelineShaderStageRequiredSubgroupSizeCreateInfo,
                 .requiredSubgroupSize = (uint32_t)device->base.target.subgroup_size);
  VulkanPipelineShaderStageCreateInfo stage =
      VULKAN_NEW(PipelineShaderStageCreateInfo, .pNext = device->choices.fixes_subgroup_size ? &size : NULL,
                 .stage = VULKAN_SHADER_STAGE_COMPUTE_BIT, .module = build->module, .pName = "main");
  uint32_t lanes = size.requiredSubgroupSize;
  if (device->choices.spirv.lacks_1_6 && lanes > 1 && (uint32_t)build->kernel->threads % lanes == 0)
    stage.flags = VULKAN_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
  VulkanComputePipelineCreateInfo info =
      VULKAN_NEW(ComputePipelineCreateInfo, .stage = stage, .layout = device->layout);
  if (device->choices.reports_spills) info.flags = VULKAN_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR;
  vulkan_check(
      device->driver.vkCreateComputePipelines(device->handle, build->cache, 1, &info, NULL, &build->pipeline.handle),
      arena_printf(scratch, "compiling kernel %s", build->kernel->name));
  build->pipeline.spilled_registers = vulkan_spilled_registers(scratch, device, build->pipeline.handle);
}

static Bytes cache_contents(Arena *scratch, const PipelineBuild *build) {
  size_t size = 0;
  VULKAN_CALL(build->device, vkGetPipelineCacheData, build->cache, &size, NULL);
  uint8_t *data = NEW(scratch, uint8_t, size);
  VULKAN_CALL(build->device, vkGetPipelineCacheData, build->cache, &size, data);
  return (Bytes){data, size};
}

// Each kernel has its own VkPipelineCache, whose data is the binary that engines and the disk cache store.
static void create_pipeline(Arena *scratch, void *context) {
  PipelineBuild *build = context;
  const VulkanDevice *device = build->device;
  const KirKernel *kernel = kir_legalize(scratch, build->kernel, &device->base.target);
  SpirvOptions options = device->choices.spirv;
  options.has_links &= build->is_of_plan;
  SpirvWords code = spirv_print(scratch, kernel, &device->base.target, options);
  build->pipeline.can_link = options.has_links && spirv_can_link(kernel, &device->base.target);
  build->pipeline.words = spirv_argument_words(kernel, options);
  build->pipeline.pushed = spirv_pushed_words(build->pipeline.words, device->choices.spirv.push_words);
  const VulkanPhysicalDeviceProperties *card = &device->card.properties;
  Digest key = device_cache_key(&device->base, code.items, 4 * (size_t)code.count);
  key = digest_add(key, card->pipelineCacheUUID, sizeof card->pipelineCacheUUID);
  Bytes kept = binary_cache_get(device->base.binaries, scratch, SECTION_KERNEL, key);
  arena_defer(scratch, tear_down_creation, build);
  VULKAN_CALL(device, vkCreatePipelineCache,
              &VULKAN_NEW(PipelineCacheCreateInfo, .initialDataSize = kept.size, .pInitialData = kept.data), NULL,
              &build->cache);
  compile(scratch, build, code);
  if (!kept.data) binary_cache_put(device->base.binaries, SECTION_KERNEL, key, cache_contents(scratch, build));
  build->is_complete = true;
}

VulkanPipeline vulkan_pipeline_create(const VulkanDevice *device, const KirKernel *kernel) {
  PipelineBuild build = {.device = device, .kernel = kernel};
  with_scratch_arena(create_pipeline, &build);
  return build.pipeline;
}

typedef struct ProgramBuild {
  VulkanProgram *program;
  _Atomic(const KirKernel *) refused; // a kernel with cooperative matrices that the driver cannot compile
} ProgramBuild;

static void try_pipeline(void *build) { with_scratch_arena(create_pipeline, build); }

static void build_kernel(void *context, int64_t index, int worker) {
  ProgramBuild *all = context;
  VulkanProgram *program = all->program;
  if (!worker) progress_report(program->plan->progress, "kernels", index, program->set->kernels.count);
  PipelineBuild build = {.device = program->device, .kernel = program->set->kernels.items[index], .is_of_plan = true};
  Error error;
  if (!try_call(try_pipeline, &build, &error)) {
    if (error.code == ERROR_DEVICE && (build.kernel->matrices.count || kir_has_op(build.kernel, KIR_MMA)))
      all->refused = build.kernel;
    rethrow(&error);
  }
  program->pipelines[index] = build.pipeline;
}

static void build_kernels(void *context) {
  const VulkanProgram *program = ((ProgramBuild *)context)->program;
  task_group_run(program->device->threads, program->set->kernels.count, build_kernel, context);
}

// Where the target loses matrices, the compiler plans again for what is left.
static void build_or_give_way(VulkanProgram *program) {
  ProgramBuild build = {program, NULL};
  Error error;
  if (try_call(build_kernels, &build, &error)) return;
  const KirKernel *refused = build.refused;
  if (!refused || program->device->choices.is_tier_forced) rethrow(&error);
  if (!refused->matrices.count) vulkan_give_up_fragments(&program->device->base.target, error.message);
  for (int i = 0; i < refused->matrices.count; i++) {
    if (refused->matrices.items[i].use != KIR_COOPMAT_A) continue;
    vulkan_give_up_matrices(&program->device->base.target, refused->matrices.items[i], error.message);
    break;
  }
  rethrow(&error);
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
  build_or_give_way(program);
  for (int i = 0; i < set->launches.count; i++) {
    const Launch *launch = &set->launches.items[i];
    program->infos[i] = launch_info(set, i, NULL);
    program->infos[i].should_give_way = launch->has_fallback && program->pipelines[launch->kernel].spilled_registers;
  }
  return (Program *)program;
}

int vulkan_kernels(const Program *handle, const KernelInfo **kernels) {
  const VulkanProgram *program = (const VulkanProgram *)handle;
  *kernels = program->infos;
  return program->set->launches.count;
}
