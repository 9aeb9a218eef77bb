// Opens the CUDA driver at run time.
#include "device/cuda/driver.h"

#include "base/os/os.h"

#ifdef _WIN32
#define LIBRARY_NAME "nvcuda.dll"
#else
#define LIBRARY_NAME "libcuda.so.1"
#endif

enum { OLDEST_VERSION = 11040 };

void cuda_check(const CudaDriver *driver, CudaResult result, const char *action, const char *detail) {
  if (!result) return;
  const char *name = NULL, *meaning = NULL;
  driver->cuGetErrorName(result, &name);
  driver->cuGetErrorString(result, &meaning);
  fail(result == CUDA_OUT_OF_MEMORY ? ERROR_MEMORY : ERROR_DEVICE, "CUDA: %s failed: %s (%s, %u)%s%s", action,
       meaning ? meaning : "no reason is given", name ? name : "unknown error", result, detail && *detail ? "\n" : "",
       detail ? detail : "");
}

// Notes the first required symbol that is absent in *missing.
static OsFunction find(void *library, const char *name, const char *symbol, CudaNeed need, const char **missing) {
  OsFunction function = os_find_function(library, symbol);
  if (!function && need == CUDA_OR_OLDER) function = os_find_function(library, name);
  if (!function && need != CUDA_OPTIONAL && !*missing) *missing = symbol;
  return function;
}

static const char *find_all(CudaDriver *driver, void *library) {
  const char *missing = NULL;
#define FIND(name, suffix, need, ...)                                                                                  \
  driver->name = (CudaResult(*)(__VA_ARGS__))find(library, #name, #name #suffix, need, &missing);
  CUDA_FUNCTIONS(FIND)
  return missing;
}

void cuda_driver_open(CudaDriver *driver) {
  if (sizeof(void *) < sizeof(CudaAddress)) fail(ERROR_DEVICE, "CUDA needs a 64-bit build of Tercel");
  char reason[512];
  void *library = os_open_library(LIBRARY_NAME, reason, sizeof reason);
  if (!library) fail(ERROR_DEVICE, "no NVIDIA driver was found (%s)", reason);
  const char *missing = find_all(driver, library);
  CudaResult result = driver->cuDriverGetVersion ? driver->cuDriverGetVersion(&driver->version) : 0;
  if (driver->version && driver->version < OLDEST_VERSION)
    fail(ERROR_DEVICE, "the NVIDIA driver is too old: it has CUDA %d.%d, and Tercel needs 11.4 (driver 470) or newer",
         driver->version / 1000, driver->version % 1000 / 10);
  if (missing) fail(ERROR_DEVICE, "the NVIDIA driver's " LIBRARY_NAME " lacks %s", missing);
  if (!result) result = driver->cuInit(0);
  if (result == CUDA_NO_DEVICE)
    fail(ERROR_DEVICE, "the NVIDIA driver sees no GPU%s",
         os_environment("CUDA_VISIBLE_DEVICES") ? " (CUDA_VISIBLE_DEVICES is set)" : "");
  cuda_check(driver, result, "starting the NVIDIA driver",
             os_fork_count() ? "This process was forked, and CUDA cannot serve it if its parent used CUDA." : NULL);
}
