// Without NVIDIA's driver the library still works, and says what CUDA would need.
#include "base/os/os.h"
#include "device/cuda/provider.h"
#include "device/providers.h"
#include "unit.h"

enum { SKIPPED = 77 };

static void open_cuda(void *unused) {
  (void)unused;
  provider_open(provider_named("cuda"), (DeviceRequest){0});
}

static void auto_takes_the_cpu_and_cuda_names_the_driver(Arena *arena) {
  (void)arena;
  EXPECT(!cuda_device_count() && fails_with(open_cuda, NULL, "no NVIDIA driver was found"));
  Device *device = provider_open(provider_named("auto"), (DeviceRequest){.threads = 1});
  bool is_cpu = device->target.is_cpu;
  device->ops->close(device);
  EXPECT(is_cpu);
}

int main(void) {
  char reason[256];
  if (os_open_library("libcuda.so.1", reason, sizeof reason) || os_open_library("nvcuda.dll", reason, sizeof reason)) {
    puts("skipped: this machine has a driver");
    return SKIPPED;
  }
  return unit_run(&TEST(auto_takes_the_cpu_and_cuda_names_the_driver), 1, "");
}
