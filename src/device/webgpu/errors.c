// Error scopes. Without them wgpu-native aborts, and a browser goes on in silence.
#include "device/webgpu/device.h"

static const uint32_t FILTERS[] = {WEBGPU_FILTER_VALIDATION, WEBGPU_FILTER_MEMORY};

static void note_answer(uint32_t status, uint32_t type, WebgpuStringView message, void *context, void *unused) {
  (void)unused;
  WebgpuGpu *gpu = context;
  if (status == WEBGPU_POPPED && type != WEBGPU_NO_ERROR && !gpu->fault.code) {
    webgpu_copy_text(gpu->fault.message, sizeof gpu->fault.message, message);
    // wgpu-native reports it as an invalid call.
    bool lacks_memory = type == WEBGPU_OUT_OF_MEMORY || strstr(gpu->fault.message, "Not enough memory");
    gpu->fault.code = lacks_memory ? ERROR_MEMORY : ERROR_DEVICE;
  }
  gpu->open_scopes--;
}

static void push_scopes(WebgpuGpu *gpu) {
  for (int i = 0; i < COUNT_OF(FILTERS); i++) gpu->driver->wgpuDevicePushErrorScope(gpu->connection.device, FILTERS[i]);
}

// An out-of-memory error takes precedence, since it causes validation errors in later calls.
static void pop_scopes(WebgpuGpu *gpu) {
  gpu->open_scopes += COUNT_OF(FILTERS);
  for (int i = 0; i < COUNT_OF(FILTERS); i++)
    gpu->driver->wgpuDevicePopErrorScope(
        gpu->connection.device, (WebgpuPopErrorScopeCallbackInfo){NULL, WEBGPU_SPONTANEOUS, note_answer, gpu, NULL});
}

static void unlock_and_report(WebgpuGpu *gpu, const Error *failure) {
  WebgpuFault fault;
  fault.code = gpu->fault.code;
  if (fault.code) fault = gpu->fault;
  if (fault.code) gpu->faults++;
  gpu->fault.code = 0;
  os_unlock(gpu->scope_lock);
  if (failure) rethrow(failure);
  if (fault.code == ERROR_MEMORY)
    fail(ERROR_MEMORY, "out of GPU memory on %s: %s", gpu->connection.name, fault.message);
  if (fault.code && webgpu_is_lost(gpu)) webgpu_fail_for_loss(gpu, "");
  if (fault.code) fail(fault.code, "WebGPU refused a call on %s: %s", gpu->connection.name, fault.message);
}

static void run_scoped(WebgpuGpu *gpu, void (*body)(void *context), void *context, bool keeps_lock) {
  Error error;
  os_lock(gpu->scope_lock);
  push_scopes(gpu);
  if (!keeps_lock) os_unlock(gpu->scope_lock);
  bool succeeded = try_call(body, context, &error);
  if (!keeps_lock) os_lock(gpu->scope_lock);
  pop_scopes(gpu);
  unlock_and_report(gpu, succeeded ? NULL : &error);
}

void webgpu_in_error_scope(WebgpuGpu *gpu, void (*body)(void *context), void *context) {
  run_scoped(gpu, body, context, true);
}

// Without the lock, an error may be caught by another thread's scope. The invalid object is still never submitted,
// because encoding has a scope of its own.
void webgpu_in_unlocked_error_scope(WebgpuGpu *gpu, void (*body)(void *context), void *context) {
  run_scoped(gpu, body, context, false);
  webgpu_await_error_scopes(gpu);
}

void webgpu_await_error_scopes(WebgpuGpu *gpu) {
  if (gpu->open_scopes) webgpu_block(&gpu->connection, &gpu->open_scopes, INT64_MAX);
  os_lock(gpu->scope_lock);
  unlock_and_report(gpu, NULL);
}

bool webgpu_is_lost(WebgpuGpu *gpu) {
  if (!gpu->connection.is_lost) return false;
  os_lock(gpu->scope_lock);
  bool is_lost = gpu->connection.is_lost(gpu->connection.own);
  os_unlock(gpu->scope_lock);
  return is_lost;
}

void webgpu_fail_for_loss(WebgpuGpu *gpu, const char *reason) {
  gpu->sharing.is_lost = true;
  fail(ERROR_DEVICE, "the WebGPU device is lost; open a new session%s%s", *reason ? ": " : "", reason);
}
