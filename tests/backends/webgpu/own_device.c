// An application with a WebGPU device and buffers of its own. The model must negate 6 floats.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tercel.h>
#include <wgpu.h>

enum { COUNT = 6, BYTES = COUNT * sizeof(float) };
static const int64_t SHAPE[] = {COUNT};
static const WGPUBufferUsage USAGE = WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst;

static void require(int holds, const char *what) {
  if (holds) return;
  fprintf(stderr, "%s\n", what);
  exit(1);
}

static void check(tercel_error *error) { require(!error, error ? tercel_error_message(error) : ""); }

static void expect_refusal(tercel_error *error, const char *words) {
  require(error && strstr(tercel_error_message(error), words), error ? tercel_error_message(error) : words);
  tercel_error_release(error);
}

static void take_device(WGPURequestDeviceStatus status, WGPUDevice device, WGPUStringView message, void *result,
                        void *unused) {
  (void)status, (void)message, (void)unused;
  *(WGPUDevice *)result = device;
}

static void ignore_loss(const WGPUDevice *device, WGPUDeviceLostReason reason, WGPUStringView message, void *first,
                        void *second) {
  (void)device, (void)reason, (void)message, (void)first, (void)second;
}

// It has the default limits, no features, and the library's own handler of errors, which aborts.
static WGPUDevice create_device(void) {
  WGPUInstanceExtras extras = {{.sType = (WGPUSType)WGPUSType_InstanceExtras}, .backends = WGPUInstanceBackend_Primary};
  WGPUInstance instance = wgpuCreateInstance(&(WGPUInstanceDescriptor){.nextInChain = &extras.chain});
  WGPUAdapter adapters[16];
  size_t count = wgpuInstanceEnumerateAdapters(instance, NULL, NULL);
  require(count >= 1 && count <= 16, "no adapter");
  wgpuInstanceEnumerateAdapters(instance, NULL, adapters);
  WGPUDevice device = NULL;
  wgpuAdapterRequestDevice(adapters[0], &(WGPUDeviceDescriptor){.deviceLostCallbackInfo.callback = ignore_loss},
                           (WGPURequestDeviceCallbackInfo){.callback = take_device, .userdata1 = (void *)&device});
  require(device != NULL, "no device");
  return device;
}

static WGPUBuffer create_buffer(WGPUDevice device, WGPUBufferUsage usage, uint64_t bytes) {
  return wgpuDeviceCreateBuffer(device, &(WGPUBufferDescriptor){.usage = usage, .size = bytes});
}

static tercel_error *wrap(tercel_session *session, WGPUBuffer buffer, tercel_value **value) {
  return tercel_value_wrap(session, TERCEL_FLOAT32, 1, SHAPE, buffer, value);
}

// Each run has new buffers. With `in_place`, the output is the input's.
static void run_once(WGPUDevice device, tercel_session *session, tercel_context *context, float first, int in_place) {
  float numbers[COUNT], results[COUNT];
  for (int i = 0; i < COUNT; i++) numbers[i] = first + (float)i;
  WGPUBuffer input = create_buffer(device, USAGE, BYTES), output = create_buffer(device, USAGE, BYTES);
  WGPUQueue queue = wgpuDeviceGetQueue(device);
  wgpuQueueWriteBuffer(queue, input, 0, numbers, BYTES);
  wgpuQueueRelease(queue);
  tercel_value *x, *y, *host;
  check(wrap(session, input, &x));
  check(wrap(session, in_place ? input : output, &y));
  require(tercel_value_data(x) == input, "a value does not give its buffer back");
  wgpuBufferRelease(input);
  wgpuBufferRelease(output);
  check(tercel_context_set_input(context, "x", x));
  check(tercel_context_set_output(context, "y", y));
  check(tercel_context_run(context));
  check(tercel_value_wrap(NULL, TERCEL_FLOAT32, 1, SHAPE, results, &host));
  check(tercel_value_copy(host, y));
  for (int i = 0; i < COUNT; i++) require(results[i] == -numbers[i], "a wrong result");
  check(tercel_context_set_input(context, "x", NULL));
  check(tercel_context_set_output(context, "y", NULL));
  tercel_value *values[] = {x, y, host};
  for (int i = 0; i < 3; i++) tercel_value_release(values[i]);
}

static void misuse(WGPUDevice device, tercel_session *session, tercel_context *context) {
  tercel_value *value, *host;
  expect_refusal(wrap(session, create_buffer(device, USAGE, BYTES - 4), &value), "24 bytes");
  expect_refusal(wrap(session, create_buffer(device, WGPUBufferUsage_CopyDst, BYTES), &value), "STORAGE");

  check(wrap(session, create_buffer(device, WGPUBufferUsage_Storage, BYTES), &value));
  check(tercel_value_create(NULL, TERCEL_FLOAT32, 1, SHAPE, &host));
  expect_refusal(tercel_value_copy(host, value), "COPY_SRC");
  expect_refusal(tercel_value_copy(value, host), "COPY_DST");
  tercel_value_release(host);
  tercel_value_release(value);

  WGPUBuffer destroyed = create_buffer(device, USAGE, BYTES);
  wgpuBufferDestroy(destroyed);
  check(wrap(session, destroyed, &value));
  check(tercel_context_set_input(context, "x", value));
  expect_refusal(tercel_context_run(context), "destroyed");
  tercel_value_release(value);
}

static void lose_device(WGPUDevice device, tercel_session *session, tercel_context *context) {
  tercel_value *value;
  check(wrap(session, create_buffer(device, USAGE, BYTES), &value));
  check(tercel_context_set_input(context, "x", value));
  for (int run = 0; run < 4; run++) check(tercel_context_run(context));
  wgpuDeviceDestroy(device);
  for (int run = 0; run < 2; run++) expect_refusal(tercel_context_run(context), "lost");
  tercel_value_release(value);
}

int main(int count, char **words) {
  require(count == 2, "usage: own-device MODEL");
  WGPUDevice device = create_device();
  char number[32];
  snprintf(number, sizeof number, "%llu", (unsigned long long)(uintptr_t)device);
  tercel_options *options;
  tercel_session *session;
  tercel_context *context;
  check(tercel_options_create(&options));
  check(tercel_options_set(options, "webgpu", number));
  check(tercel_session_open(words[1], options, &session));
  require(!strcmp(tercel_session_provider(session), "webgpu"), "another provider");
  check(tercel_context_create(session, NULL, &context));
  for (int run = 0; run < 6; run++) run_once(device, session, context, (float)run, run == 3);
  misuse(device, session, context);
  run_once(device, session, context, 9, 0);
  lose_device(device, session, context);
  tercel_context_release(context);
  tercel_session_release(session);
  check(tercel_options_set(options, "provider", "cpu"));
  expect_refusal(tercel_session_open(words[1], options, &session), "does not go with provider cpu");
  tercel_options_release(options);
  wgpuDeviceRelease(device);
  return 0;
}
