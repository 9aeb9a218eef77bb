#include "imagined.h"

#include <stdio.h>

#include "device/webgpu/device.h"
#include "runtime/options.h"

static KernelVisitor visitor;
static DeviceOps ops;

static Program *visit_kernels(Device *device, Plan *plan) {
  (void)device;
  visitor(plan, kernels_generate(plan));
  fail(ERROR_CANCELLED, "nothing is to run");
}

static Device *open_imagined(DeviceRequest request) {
  bool is_webgpu = request.target && !strcmp(request.target, "webgpu");
  if (is_webgpu) request.target = NULL;
  Device *device = interpreter_open(request);
  if (is_webgpu) {
    WebgpuWishes wishes = webgpu_read_request((DeviceRequest){.limits = "default"});
    device->target = webgpu_choose_target(&(WebgpuConnection){.kind = WEBGPU_DISCRETE, .offer = wishes.offer}, wishes);
  }
  ops = *device->ops;
  ops.compile = visit_kernels;
  device->ops = &ops;
  return device;
}

void imagine_device(tercel_options *options, KernelVisitor visit) {
  static const Provider IMAGINED = {.name = "imagined", .open = open_imagined};
  visitor = visit;
  options->settings.provider = &IMAGINED;
}

bool imagine(const char *model, const char *target, const char *precision, KernelVisitor visit) {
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
  bool has_failed = error && (int)tercel_error_code(error) != ERROR_CANCELLED;
  if (has_failed) fprintf(stderr, "%s\n", tercel_error_message(error));
  tercel_error_release(error);
  tercel_session_release(session);
  tercel_options_release(options);
  return !has_failed;
}
