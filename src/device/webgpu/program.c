// Makes pipelines of a plan's kernels. A kernel's text depends on how its buffers lie in memory, so compiling makes
// the likely form of each, in parallel, and a recording that meets another form adds it.
#include "base/task_group.h"
#include "device/webgpu/device.h"
#include "kir/legalize.h"

typedef struct WebgpuEntry {
  int kernel;
  WebgpuForm form;
  WebgpuPipeline pipeline;
  bool is_made;
  char *text; // of a likely form, for reports
} WebgpuEntry;

static WebgpuStringView view_of(const char *text) { return (WebgpuStringView){text, strlen(text)}; }

static WgslModule print(Arena *arena, const WebgpuGpu *gpu, const KirKernel *kernel, WebgpuForm form) {
  Target target = gpu->target;
  if (!form.starts_late) target.max_groups = 0;
  return wgsl_print(arena, kir_legalize(arena, kernel, &target), &target, form.layout,
                    gpu->connection.declares_subgroups);
}

static void create_from(const WebgpuGpu *gpu, const char *name, WgslModule printed, WebgpuPipeline *pipeline) {
  WebgpuShaderSourceWGSL source = {{NULL, WEBGPU_SOURCE_WGSL}, view_of(printed.text)};
  Handle module = WEBGPU_CREATE(gpu, ShaderModule, &source, view_of(name));
  pipeline->handle =
      WEBGPU_CREATE(gpu, ComputePipeline, .label = view_of(name), .compute = {.module = module, view_of("main")});
  pipeline->argument_words = printed.argument_words;
  WEBGPU_RELEASE(gpu, ShaderModule, module);
  pipeline->layout = gpu->driver->wgpuComputePipelineGetBindGroupLayout(pipeline->handle, 0);
}

typedef struct PipelineCreation {
  const WebgpuGpu *gpu;
  const KirKernel *kernel;
  WebgpuForm form;
  WebgpuPipeline *pipeline;
} PipelineCreation;

static void create_pipeline(Arena *scratch, void *context) {
  const PipelineCreation *c = context;
  create_from(c->gpu, c->kernel->name, print(scratch, c->gpu, c->kernel, c->form), c->pipeline);
}

void webgpu_pipeline_create(const WebgpuGpu *gpu, const KirKernel *kernel, WebgpuForm form, WebgpuPipeline *pipeline) {
  webgpu_pipeline_destroy(gpu, pipeline);
  with_scratch_arena(create_pipeline, &(PipelineCreation){gpu, kernel, form, pipeline});
}

void webgpu_pipeline_destroy(const WebgpuGpu *gpu, WebgpuPipeline *pipeline) {
  WEBGPU_RELEASE(gpu, BindGroupLayout, pipeline->layout);
  WEBGPU_RELEASE(gpu, ComputePipeline, pipeline->handle);
}

static WebgpuEntry *find_entry(WebgpuProgram *program, int kernel, WebgpuForm form) {
  size_t bytes = (size_t)form.layout.count * sizeof(WgslRange);
  const int header[] = {kernel, form.starts_late};
  Digest key = digest_add(digest_add((Digest){{0}}, header, sizeof header), form.layout.ranges, bytes);
  WebgpuEntry *entry = table_get(&program->by_form, &key, sizeof key);
  if (entry) return entry;
  entry = NEW(program->arena, WebgpuEntry, 1);
  *entry = (WebgpuEntry){.kernel = kernel, .form = form};
  entry->form.layout.ranges = arena_copy(program->arena, form.layout.ranges, bytes);
  LIST_PUSH(program->arena, &program->entries, entry);
  table_put(program->arena, &program->by_form, &key, sizeof key, entry);
  return entry;
}

typedef struct PipelineSearch {
  WebgpuProgram *program;
  int kernel;
  WebgpuForm form;
  WebgpuEntry *entry;
} PipelineSearch;

static void make_found(void *context) {
  const PipelineSearch *search = context;
  const WebgpuProgram *program = search->program;
  webgpu_pipeline_create(program->device->gpu, program->set->kernels.items[search->kernel], search->form,
                         &search->entry->pipeline);
}

static void find_or_make(void *context) {
  PipelineSearch *search = context;
  search->entry = find_entry(search->program, search->kernel, search->form);
  if (!search->entry->is_made) webgpu_in_unlocked_error_scope(search->program->device->gpu, make_found, search);
  search->entry->is_made = true;
}

const WebgpuPipeline *webgpu_program_pipeline(WebgpuProgram *program, int kernel, WebgpuForm form) {
  PipelineSearch search = {program, kernel, form, NULL};
  with_lock(program->lock, find_or_make, &search);
  return &search.entry->pipeline;
}

static bool is_temporary(const Plan *plan, int id) {
  return id >= 0 && plan->buffers.items[id]->kind == BUFFER_TEMPORARY;
}

// Each buffer has a binding of its own. Temporaries share a WGPUBuffer, which a dispatch cannot both read and write
// through bindings of different kinds.
static WebgpuForm likely_form(Arena *arena, const WebgpuProgram *program, const Launch *launch) {
  const KirKernel *kernel = program->set->kernels.items[launch->kernel];
  const bool *is_touched = program->is_touched[launch->kernel];
  WgslRange *ranges = NEW(arena, WgslRange, kernel->buffers.count);
  bool writes_temporary = false;
  for (int slot = 0; slot < kernel->buffers.count; slot++)
    writes_temporary |= is_touched[slot] && kernel->buffers.items[slot].is_written &&
                        is_temporary(program->plan, launch->buffers.items[slot]);
  int count = 0;
  for (int slot = 0; slot < kernel->buffers.count; slot++) {
    if (!is_touched[slot]) continue;
    bool is_writable = kernel->buffers.items[slot].is_written ||
                       (writes_temporary && is_temporary(program->plan, launch->buffers.items[slot]));
    ranges[count] = (WgslRange){(uint16_t)slot, (uint16_t)count, .is_writable = is_writable};
    count++;
  }
  return (WebgpuForm){.layout = {ranges, count}};
}

typedef struct Building {
  const WebgpuProgram *program;
  WebgpuEntry *entry;
} Building;

static void build_entry(Arena *scratch, void *context) {
  const WebgpuProgram *program = ((Building *)context)->program;
  WebgpuEntry *entry = ((Building *)context)->entry;
  const WebgpuGpu *gpu = program->device->gpu;
  const KirKernel *kernel = program->set->kernels.items[entry->kernel];
  WgslModule printed = print(scratch, gpu, kernel, entry->form);
  size_t size = strlen(printed.text) + 1;
  entry->text = memcpy(heap_allocate(size), printed.text, size);
  entry->is_made = entry->form.layout.count <= gpu->connection.capabilities.bindings;
  if (entry->is_made) create_from(gpu, kernel->name, printed, &entry->pipeline);
}

static void build_one(void *context, int64_t index, int worker) {
  const WebgpuProgram *program = context;
  if (!worker) progress_report(program->plan->progress, "kernels", index, program->entries.count);
  with_scratch_arena(build_entry, &(Building){program, program->entries.items[index]});
}

static void build_all(void *context) {
  const WebgpuProgram *program = context;
  task_group_run(program->device->threads, program->entries.count, build_one, context);
}

static void release_program(void *context) {
  WebgpuProgram *program = context;
  for (int i = 0; i < program->entries.count; i++) {
    webgpu_pipeline_destroy(program->device->gpu, &program->entries.items[i]->pipeline);
    heap_free(program->entries.items[i]->text);
  }
  arena_destroy(program->arena);
}

Program *webgpu_compile(Device *device, Plan *plan) {
  const KernelSet *set = kernels_generate(plan);
  WebgpuProgram *program = NEW(plan->arena, WebgpuProgram, 1);
  *program = (WebgpuProgram){(WebgpuDevice *)device,
                             plan,
                             set,
                             NEW(plan->arena, KernelInfo, set->launches.count),
                             NEW(plan->arena, bool *, set->kernels.count),
                             .lock = os_mutex_create(plan->arena)};
  arena_defer(plan->arena, release_program, program);
  program->arena = arena_create();
  for (int i = 0; i < set->kernels.count; i++)
    program->is_touched[i] = kir_touched_buffers(plan->arena, set->kernels.items[i]);
  const WebgpuEntry **likely = NEW(plan->arena, const WebgpuEntry *, set->launches.count);
  for (int i = 0; i < set->launches.count; i++) {
    const Launch *launch = &set->launches.items[i];
    likely[i] = find_entry(program, launch->kernel, likely_form(plan->arena, program, launch));
    for (int slot = 0; slot < launch->buffers.count; slot++)
      program->reports_indices |= launch->buffers.items[slot] == LAUNCH_STATUS;
  }
  webgpu_in_unlocked_error_scope(program->device->gpu, build_all, program);
  for (int i = 0; i < set->launches.count; i++) program->infos[i] = launch_info(set, i, likely[i]->text);
  return (Program *)program;
}

int webgpu_kernels(const Program *handle, const KernelInfo **kernels) {
  const WebgpuProgram *program = (const WebgpuProgram *)handle;
  *kernels = program->infos;
  return program->set->launches.count;
}
