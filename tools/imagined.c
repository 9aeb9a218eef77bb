#include "imagined.h"

#include <stdio.h>

#include "session/options.h"

static void (*visitor)(Plan *plan, const KernelSet *set);
static DeviceOps ops;

static Program *visit_kernels(Device *device, Plan *plan) {
  (void)device;
  visitor(plan, kernels_generate(plan));
  fail(ERROR_CANCELLED, "nothing is to run");
}

static Device *open_imagined(DeviceRequest request) {
  Device *device = interpreter_open(request);
  ops = *device->ops;
  ops.compile = visit_kernels;
  device->ops = &ops;
  return device;
}

bool imagine(const char *model, const char *target, const char *precision,
             void (*visit)(Plan *plan, const KernelSet *set)) {
  static const Provider IMAGINED = {.name = "imagined", .open = open_imagined};
  visitor = visit;
  const char *settings[][2] = {{"target", target}, {"precision", precision}, {"cache", "off"}};
  tercel_options *options = NULL;
  tercel_session *session = NULL;
  tercel_error *error = tercel_options_create(&options);
  for (int i = 0; i < COUNT_OF(settings) && !error; i++)
    error = tercel_options_set(options, settings[i][0], settings[i][1]);
  if (!error) {
    options->settings.provider = &IMAGINED;
    error = tercel_session_open(model, options, &session);
  }
  bool has_failed = error && (int)tercel_error_code(error) != ERROR_CANCELLED;
  if (has_failed) fprintf(stderr, "%s\n", tercel_error_message(error));
  tercel_error_release(error);
  tercel_session_release(session);
  tercel_options_release(options);
  return !has_failed;
}
