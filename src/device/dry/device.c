// A device that plans and generates kernels for a named target, so that they can be inspected on any machine. It has no
// memory, and a run fails when it reaches its first kernel or copy to the host, so it can never give a wrong result.
#include <stdatomic.h>
#include <stdio.h>

#include "base/os/os.h"
#include "device/common/launch.h"
#include "device/dry/provider.h"
#include "device/webgpu/device.h"
#include "emit/ptx/ptx.h"
#include "target/named.h"

struct Program {
  int count;
  KernelInfo *infos;
};

static _Noreturn void refuse_run(void) { fail(ERROR_DEVICE, "provider dry only compiles, and cannot run a model"); }

// Queues and recordings only need to be distinct.
static void *new_handle(void) { return heap_allocate(1); }

static void close_device(Device *device) { heap_free(device); }

// Blocks are never touched, but must not overlap, or a cache that is bound in place would be planned with a copy.
static void *allocate(Device *device, size_t bytes) {
  enum { ALIGNMENT = 256 };
  static atomic_size_t used;
  (void)device;
  uintptr_t address = ALIGNMENT + atomic_fetch_add(&used, (bytes / ALIGNMENT + 1) * ALIGNMENT);
  return (void *)address; // NOLINT(performance-no-int-to-ptr)
}

static void release(Device *device, void *block) { (void)device, (void)block; }
static Queue *queue_create(Device *device, void *stream) { return (void)device, (void)stream, new_handle(); }
static void queue_destroy(Queue *queue) { heap_free(queue); }
static const Step *wait_for_queue(Queue *queue) { return (void)queue, NULL; }

static void upload(Queue *queue, Memory to, const void *from, size_t bytes) {
  (void)queue, (void)to, (void)from, (void)bytes;
}

static void download(Queue *queue, void *to, Memory from, size_t bytes) {
  (void)queue, (void)to, (void)from, (void)bytes, refuse_run();
}

static void copy(Queue *queue, Memory to, Memory from, size_t bytes) { (void)queue, (void)to, (void)from, (void)bytes; }

// What the other targets' printers write depends on the device.
static void print_code(Text *text, const KirKernel *kernel, const Target *target) {
#ifndef TERCEL_WEBGPU_ONLY
  if (!target->is_portable) ptx_print(text, kernel, target);
#endif
  if (target->is_portable) kir_dump(text, kernel);
}

// There is no assembler here. A tool that runs one names the kernels that spill by the FNV-1a hashes of their code.
static bool is_said_to_spill(const char *code) {
  const char *listed = os_environment("TERCEL_DRY_SPILLS");
  if (!listed) return false;
  uint32_t hash = 0x811c9dc5U;
  for (; *code; code++) hash = (hash ^ (uint8_t)*code) * 0x01000193U;
  char digits[9];
  (void)snprintf(digits, sizeof digits, "%08x", (unsigned)hash);
  return strstr(listed, digits);
}

static Program *compile(Device *device, Plan *plan) {
  (void)device;
  const KernelSet *set = kernels_generate(plan);
  Program *program = NEW(plan->arena, Program, 1);
  *program = (Program){set->launches.count, NEW(plan->arena, KernelInfo, set->launches.count)};
  Text *dumps = NEW(plan->arena, Text, set->kernels.count);
  for (int i = 0; i < program->count; i++) {
    int kernel = set->launches.items[i].kernel;
    if (!dumps[kernel].arena) {
      dumps[kernel].arena = plan->arena;
      print_code(&dumps[kernel], set->kernels.items[kernel], &plan->target);
    }
    program->infos[i] = launch_info(set, i, text_string(&dumps[kernel]));
    program->infos[i].should_give_way = set->launches.items[i].has_fallback && is_said_to_spill(program->infos[i].code);
  }
  return program;
}

static int kernels(const Program *program, const KernelInfo **infos) {
  *infos = program->infos;
  return program->count;
}

static Recording *record(Queue *queue, const Program *program, Binding binding) {
  return (void)queue, (void)program, (void)binding, new_handle();
}

static void rebind(Recording *recording, Binding binding) { (void)recording, (void)binding; }
static void replay(Recording *recording) { (void)recording, refuse_run(); }
static void profile(Recording *recording, double *microseconds) { (void)recording, (void)microseconds, refuse_run(); }
static void recording_destroy(Recording *recording) { heap_free(recording); }

static HostBlock allocate_host(Device *device, size_t bytes) { return (HostBlock){allocate(device, bytes), NULL}; }
static Queue *copy_queue_create(Device *device) { return queue_create(device, NULL); }
static void follow(Queue *queue, Queue *leader) { (void)queue, (void)leader; }

static const StreamingOps STREAMING = {allocate_host, release, copy_queue_create, copy, follow, NULL};

static const DeviceOps OPS = {
    .streaming = &STREAMING,
    .close = close_device,
    .allocate = allocate,
    .release = release,
    .queue_create = queue_create,
    .queue_destroy = queue_destroy,
    .upload = upload,
    .download = download,
    .copy = copy,
    .wait = wait_for_queue,
    .compile = compile,
    .kernels = kernels,
    .record = record,
    .rebind = rebind,
    .replay = replay,
    .profile = profile,
    .recording_destroy = recording_destroy,
};

static Target default_webgpu_target(void) {
  WebgpuOptions defaults = webgpu_read_request((DeviceRequest){.limits = "default"});
  return webgpu_choose_target(&(WebgpuConnection){.kind = WEBGPU_DISCRETE, .capabilities = defaults.capabilities},
                              defaults);
}

Device *dry_open(DeviceRequest request) {
  if (!request.target) fail(ERROR_ARGUMENT, "provider dry needs the option target, such as sm_86");
  Target target = !strcmp(request.target, "webgpu") ? default_webgpu_target() : target_named(request.target);
  Device *device = heap_allocate(sizeof *device);
  *device = (Device){.ops = &OPS, .provider = "dry", .driver = "none", .target = target};
  (void)snprintf(device->name, sizeof device->name, "a typical card");
  return device;
}
