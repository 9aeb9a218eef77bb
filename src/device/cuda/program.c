// Compiles a plan's kernels with the driver, in parallel. Programs share the kernels whose PTX is the same.
#include <string.h>

#include "base/log.h"
#include "base/task_group.h"
#include "device/cuda/conditions.h"
#include "emit/ptx/ptx.h"
#include "engine/binary_cache.h"
#include "kir/ops.h"

enum { LOG_BYTES = 4096 };

static const KirKernel LOOP_TEST = {.name = LOOP_TEST_NAME, .threads = 1};

struct LoadedKernel {
  CudaDevice *device;
  Arena *arena;
  Text ptx;
  uint64_t hash;
  CudaModule module;
  CudaFunction function;
  bool spills; // and should not
  int users;
  LoadedKernel *next;
};

static bool uses(const KirKernel *kernel, bool (*test)(const KirInstruction *instruction)) {
  for (int i = 0; i < kernel->code.count; i++)
    if (test(&kernel->code.items[i])) return true;
  return false;
}

static bool is_launch_wait(const KirInstruction *instruction) { return instruction->op == KIR_LAUNCH_WAIT; }

// Code that is compiled for the linker ignores setmaxnreg. It also reaches the routines behind division and roots by
// external calls, which take registers and make every wgmma wait for the one before.
static bool is_slower_when_linked(const KirInstruction *instruction) {
  KirOp op = instruction->op;
  bool divides = op >= KIR_DIV && op <= KIR_UREM;
  return op == KIR_SET_REGISTERS || op == KIR_SQRT || (divides && instruction->type != KIR_I32);
}

static bool may_link(const KirKernel *kernel) {
  const char *setting = os_environment("TERCEL_CUDA_LINKER");
  return !(setting && !strcmp(setting, "off")) && !uses(kernel, is_slower_when_linked);
}

static void unload(void *context) {
  const LoadedKernel *loaded = context;
  CUDA_RELEASE(loaded->device, cuModuleUnload, loaded->module);
}

typedef struct Loading {
  LoadedKernel *loaded;
  const KirKernel *kernel;
  const Text *ptx;
  CudaLinker linker;
} Loading;

static void end_linking(void *context) {
  const Loading *loading = context;
  CUDA_RELEASE(loading->loaded->device, cuLinkDestroy, loading->linker);
}

// The driver's linker can compile on many threads at once, whereas its module loader serialises them.
static Bytes link_binary(Arena *scratch, Loading *loading) {
  const CudaDevice *device = loading->loaded->device;
  const Text *ptx = loading->ptx;
  void *binary = NULL;
  size_t size = 0;
  arena_defer(scratch, end_linking, loading);
  bool failed = CUDA_TRY(device, cuLinkCreate, 0, NULL, NULL, &loading->linker) ||
                CUDA_TRY(device, cuLinkAddData, loading->linker, CUDA_INPUT_PTX, ptx->chars, ptx->length + 1,
                         loading->kernel->name, 0, NULL, NULL) ||
                CUDA_TRY(device, cuLinkComplete, loading->linker, &binary, &size);
  return failed ? (Bytes){0} : (Bytes){binary, size};
}

static bool load_binary(LoadedKernel *loaded, Bytes binary) {
  return binary.data && !CUDA_TRY(loaded->device, cuModuleLoadDataEx, &loaded->module, binary.data, 0, NULL, NULL);
}

static void load_from_ptx(const Loading *loading) {
  LoadedKernel *loaded = loading->loaded;
  const KirKernel *kernel = loading->kernel;
  CudaDevice *device = loaded->device;
  char log[LOG_BYTES] = "";
  CudaEnum options[] = {CUDA_ERROR_LOG, CUDA_ERROR_LOG_BYTES};
  void *values[] = {log, cuda_pointer(sizeof log - 1)};
  CudaResult result =
      CUDA_TRY(device, cuModuleLoadDataEx, &loaded->module, loading->ptx->chars, COUNT_OF(options), options, values);
  if (result == CUDA_INVALID_PTX || result == CUDA_UNSUPPORTED_PTX)
    cuda_kernel_was_refused(device, kernel,
                            arena_printf(loaded->arena, "the driver refuses kernel %s: %s", kernel->name, log));
  cuda_check(&device->driver, result, arena_printf(loaded->arena, "compiling kernel %s", kernel->name), log);
}

// Tries the binary cache, the PTX compiler library, the linker and the module loader, in that order. The last returns
// no cubin to cache, but it is the one that gives an error log.
static void load_module(Arena *scratch, void *context) {
  Loading *loading = context;
  LoadedKernel *loaded = loading->loaded;
  const Device *device = &loaded->device->base;
  Digest key = device_cache_key(device, loading->ptx->chars, loading->ptx->length);
  if (load_binary(loaded, binary_cache_get(device->binaries, scratch, SECTION_KERNEL, key))) return;
  Bytes binary = cuda_assemble(scratch, loaded->device, loading->ptx);
  if (!load_binary(loaded, binary)) {
    binary = may_link(loading->kernel) ? link_binary(scratch, loading) : (Bytes){0};
    if (!load_binary(loaded, binary)) binary = (Bytes){0};
  }
  if (!binary.data) {
    log_message(TERCEL_LOG_INFO, "kernel %s is compiled by the driver's module loader, so its binary is not cached",
                loading->kernel->name);
    load_from_ptx(loading);
  }
  binary_cache_put(device->binaries, SECTION_KERNEL, key, binary);
}

static void load_function(LoadedKernel *loaded, const KirKernel *kernel, const Text *ptx) {
  with_scratch_arena(load_module, &(Loading){loaded, kernel, ptx, NULL});
  CUDA_CALL(loaded->device, cuModuleGetFunction, &loaded->function, loaded->module, kernel->name);
}

// Spilling has been seen to pay only on Hopper.
static bool spills_to_its_cost(const LoadedKernel *loaded, const Target *target) {
  int local_bytes = 0;
  if (!target->has_wgmma)
    CUDA_CALL(loaded->device, cuFuncGetAttribute, &local_bytes, CUDA_FUNCTION_LOCAL_BYTES, loaded->function);
  return local_bytes > 0;
}

// The assembler spills registers to reach an occupancy, whether the generator's or one of its own choice. Such a kernel
// is assembled again for one group on each SM.
static void reload_if_it_spills(LoadedKernel *loaded, const KirKernel *kernel, const Target *target) {
  loaded->spills = spills_to_its_cost(loaded, target);
  if (!loaded->spills || kernel->groups_per_sm == 1) return;
  KirKernel unbounded = *kernel;
  unbounded.groups_per_sm = 1;
  Text ptx = {.arena = loaded->arena};
  ptx_print(&ptx, &unbounded, target);
  unload(loaded);
  loaded->module = NULL;
  load_function(loaded, kernel, &ptx);
  loaded->spills = spills_to_its_cost(loaded, target);
}

static void load(LoadedKernel *loaded, const KirKernel *kernel, const Target *target) {
  const CudaDevice *device = loaded->device;
  arena_defer(loaded->arena, unload, loaded);
  load_function(loaded, kernel, &loaded->ptx);
  reload_if_it_spills(loaded, kernel, target);
  if (kernel->shared_bytes)
    CUDA_CALL(device, cuFuncSetAttribute, loaded->function, CUDA_FUNCTION_SHARED_BYTES, kernel->shared_bytes);
  // With PDL, two kernels can be resident on an SM together only if they have the same shared memory carveout.
  if (device->base.target.has_dependent_launch && !kernel->wants_cache)
    CUDA_CALL(device, cuFuncSetAttribute, loaded->function, CUDA_FUNCTION_CARVEOUT, 100);
}

// Returns a loaded kernel with the same PTX, with one more user, or NULL.
static LoadedKernel *share_identical(CudaDevice *device, const LoadedKernel *wanted) {
  os_lock(device->lock);
  LoadedKernel *identical = device->kernels;
  while (identical && (identical->hash != wanted->hash || strcmp(identical->ptx.chars, wanted->ptx.chars) != 0))
    identical = identical->next;
  if (identical) identical->users++;
  os_unlock(device->lock);
  return identical;
}

typedef struct KernelRequest {
  CudaDevice *device;
  const KirKernel *kernel;
  const Target *target;
  LoadedKernel *identical;
} KernelRequest;

static void print_and_load(Arena *arena, void *object, void *context) {
  KernelRequest *request = context;
  const KirKernel *kernel = request->kernel;
  LoadedKernel *loaded = object;
  *loaded = (LoadedKernel){.device = request->device, .arena = arena, .ptx = {.arena = arena}, .users = 1};
  // The limit on shared memory belongs to the loaded function, so it must be part of what tells kernels apart.
  text_printf(&loaded->ptx, "// %d bytes of shared memory\n", kernel->shared_bytes);
  if (kernel == &LOOP_TEST)
    cuda_print_loop_test(&loaded->ptx, request->target);
  else
    ptx_print(&loaded->ptx, kernel, request->target);
  loaded->hash = hash_bytes(0, loaded->ptx.chars, loaded->ptx.length);
  request->identical = share_identical(loaded->device, loaded);
  if (!request->identical) load(loaded, kernel, request->target);
}

static LoadedKernel *acquire(CudaDevice *device, const KirKernel *kernel, const Target *target) {
  KernelRequest request = {device, kernel, target, NULL};
  LoadedKernel *loaded = object_create(sizeof *loaded, print_and_load, &request);
  if (request.identical) {
    arena_destroy(loaded->arena);
    return request.identical;
  }
  os_lock(device->lock);
  loaded->next = device->kernels;
  device->kernels = loaded;
  os_unlock(device->lock);
  return loaded;
}

static void release(CudaDevice *device, LoadedKernel *loaded) {
  os_lock(device->lock);
  bool is_unused = !--loaded->users;
  if (is_unused) {
    LoadedKernel **link = &device->kernels;
    while (*link != loaded) link = &(*link)->next;
    *link = loaded->next;
  }
  os_unlock(device->lock);
  if (is_unused) arena_destroy(loaded->arena);
}

static void release_program(void *context) {
  const CudaProgram *program = context;
  if (program->loop_test.loaded) release(program->device, program->loop_test.loaded);
  for (int i = 0; i < program->set->kernels.count; i++)
    if (program->kernels[i].loaded) release(program->device, program->kernels[i].loaded);
}

static void build_kernel(void *context, int64_t index, int worker) {
  const CudaProgram *program = context;
  if (!worker) progress_report(program->plan->progress, "kernels", index, program->set->kernels.count);
  const KirKernel *kernel = program->set->kernels.items[index];
  LoadedKernel *loaded = acquire(program->device, kernel, &program->plan->target);
  program->kernels[index] = (CudaKernel){loaded, loaded->function, uses(kernel, is_launch_wait)};
}

static Program *compile_kernels(Device *device, Plan *plan, const KernelSet *set) {
  CudaProgram *program = NEW(plan->arena, CudaProgram, 1);
  *program = (CudaProgram){.device = (CudaDevice *)device,
                           .plan = plan,
                           .set = set,
                           .kernels = NEW(plan->arena, CudaKernel, set->kernels.count),
                           .infos = NEW(plan->arena, KernelInfo, set->launches.count)};
  arena_defer(plan->arena, release_program, program);
  task_group_run(program->device->threads, set->kernels.count, build_kernel, program);
  if (cuda_wants_conditions(program->device, plan)) {
    LoadedKernel *loaded = acquire(program->device, &LOOP_TEST, &plan->target);
    program->loop_test = (CudaKernel){loaded, loaded->function, false};
  }
  for (int i = 0; i < set->launches.count; i++) {
    const LoadedKernel *loaded = program->kernels[set->launches.items[i].kernel].loaded;
    program->infos[i] = launch_info(set, i, loaded->ptx.chars);
    program->infos[i].should_give_way = loaded->spills && set->launches.items[i].has_fallback;
  }
  return (Program *)program;
}

Program *cuda_compile_unchecked(Device *device, Plan *plan) {
  return compile_kernels(device, plan, kernels_generate(plan));
}

Program *cuda_compile(Device *device, Plan *plan) {
  const KernelSet *set = kernels_generate(plan);
  cuda_check_tiers((CudaDevice *)device, set);
  return compile_kernels(device, plan, set);
}

int cuda_kernels(const Program *handle, const KernelInfo **kernels) {
  const CudaProgram *program = (const CudaProgram *)handle;
  *kernels = program->infos;
  return program->set->launches.count;
}
