#include "imagined.h"

#include <stdio.h>

#include "device/dry/provider.h"
#include "emit/ptx/ptx.h"
#include "emit/spirv/spirv.h"
#include "emit/wgsl/wgsl.h"
#include "kir/legalize.h"
#include "runtime/options.h"

static KernelVisitor visitor;
static DeviceOps ops;
static const Target *given_target;
static const DeviceOps *given_compiler;

void imagine_target(const Target *target) { given_target = target; }
void imagine_compiler(const DeviceOps *compiler) { given_compiler = compiler; }

static Program *visit_kernels(Device *device, Plan *plan) {
  (void)device;
  visitor(plan, kernels_generate(plan));
  fail(ERROR_CANCELLED, "nothing is to run");
}

static Device *open_imagined(DeviceRequest request) {
  Device *device = dry_open(request);
  if (given_target) device->target = *given_target;
  ops = *device->ops;
  ops.compile = given_compiler ? given_compiler->compile : visit_kernels;
  if (given_compiler) {
    ops.kernels = given_compiler->kernels;
    ops.record = given_compiler->record;
  }
  device->ops = &ops;
  return device;
}

void imagine_device(tercel_options *options, KernelVisitor visit) {
  static const Provider IMAGINED = {.name = "imagined", .open = open_imagined};
  visitor = visit;
  options->settings.provider = &IMAGINED;
}

static const char *print_wgsl(Arena *arena, const KirKernel *kernel, const Target *target) {
  WgslRange *ranges = NEW(arena, WgslRange, kernel->buffers.count);
  const bool *is_touched = kir_touched_buffers(arena, kernel);
  uint16_t count = 0;
  for (int i = 0; i < kernel->buffers.count; i++) {
    if (!is_touched[i]) continue;
    ranges[count] = (WgslRange){(uint16_t)i, count, .is_shifted = i % 2, kernel->buffers.items[i].is_written};
    count++;
  }
  return wgsl_print(arena, kir_legalize(arena, kernel, target), target, (WgslLayout){ranges, count}, false).text;
}

Bytes imagined_code(Plan *plan, const KirKernel *kernel) {
  const Target *target = &plan->target;
  if (target->is_portable && !target->lacks_narrow_storage) {
    kernel = kir_legalize(plan->arena, kernel, target);
    SpirvWords code = spirv_print(plan->arena, kernel, target, (SpirvOptions){.push_words = 32});
    return (Bytes){(const uint8_t *)code.items, 4 * (size_t)code.count};
  }
  Text text = {.arena = plan->arena};
  if (target->is_portable)
    text_printf(&text, "%s", print_wgsl(plan->arena, kernel, target));
  else
    ptx_print(&text, kernel, target);
  return (Bytes){(const uint8_t *)text.chars, text.length};
}

static tercel_error *run_on_zeros(tercel_session *session, const char *shapes) {
  tercel_options *options = NULL;
  tercel_context *context = NULL;
  tercel_error *error = tercel_options_create(&options);
  if (!error) error = tercel_options_set(options, "shapes", shapes);
  if (!error) error = tercel_context_create(session, NULL, &context);
  if (!error) error = tercel_context_warm_up(context, options);
  tercel_context_release(context);
  tercel_options_release(options);
  return error;
}

bool imagine(const char *model, const char *shapes, const char *target, const char *precision, KernelVisitor visit) {
  const char *settings[][2] = {{"target", target}, {"precision", precision}, {"cache", "off"}};
  tercel_options *options = NULL;
  tercel_session *session = NULL;
  tercel_error *error = tercel_options_create(&options);
  for (int i = 0; i < COUNT_OF(settings) && !error; i++)
    error = tercel_options_set(options, settings[i][0], settings[i][1]);
  if (!error) {
    imagine_device(options, visit);
    error = tercel_session_open(model, options, &session);
  }
  if (!error && shapes) error = run_on_zeros(session, shapes);
  bool has_failed = error && (int)tercel_error_code(error) != ERROR_CANCELLED;
  if (has_failed) fprintf(stderr, "%s\n", tercel_error_message(error));
  tercel_error_release(error);
  tercel_session_release(session);
  tercel_options_release(options);
  return !has_failed;
}
