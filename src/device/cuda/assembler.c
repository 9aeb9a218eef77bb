// Calls the library in which the driver keeps its PTX compiler, through NVIDIA's PTX Compiler API. Unlike the module
// loader it hands the binary back, and unlike the linker it compiles a kernel as a whole program.
#include <string.h>

#include "device/cuda/device.h"

#ifdef _WIN32
#define LIBRARY_NAME "nvptxJitCompiler64.dll"
#else
#define LIBRARY_NAME "libnvidia-ptxjitcompiler.so.1"
#endif

typedef struct Assembler {
  int (*get_version)(unsigned *major, unsigned *minor);
  int (*create)(void **handle, size_t length, const char *ptx);
  int (*compile)(void *handle, int option_count, const char *const *options);
  int (*get_size)(void *handle, size_t *size);
  int (*get_binary)(void *handle, void *binary);
  int (*destroy)(void **handle);
  void *handle;
} Assembler;

#define FIND(member, name, ...)                                                                                        \
  (assembler->member = (int (*)(__VA_ARGS__))os_find_function(library, "nvPTXCompiler" name))

// A library whose version differs from that of the running driver is ignored.
static bool find_assembler(Assembler *assembler, int driver_version) {
  const char *setting = os_environment("TERCEL_CUDA_ASSEMBLER");
  if (setting && !strcmp(setting, "off")) return false;
  char reason[512];
  void *library = os_open_library(LIBRARY_NAME, reason, sizeof reason);
#ifdef _WIN32
  // It lies in the driver's own folder in the driver store, which is not searched.
  if (!library) library = os_open_library_beside("nvcuda64.dll", LIBRARY_NAME);
#endif
  unsigned major = 0, minor = 0;
  return library && FIND(get_version, "GetVersion", unsigned *, unsigned *) &&
         FIND(create, "Create", void **, size_t, const char *) &&
         FIND(compile, "Compile", void *, int, const char *const *) &&
         FIND(get_size, "GetCompiledProgramSize", void *, size_t *) &&
         FIND(get_binary, "GetCompiledProgram", void *, void *) && FIND(destroy, "Destroy", void **) &&
         !assembler->get_version(&major, &minor) && 1000 * major + 10 * minor == (unsigned)driver_version;
}

static void destroy(void *context) {
  Assembler *assembler = context;
  if (assembler->handle) assembler->destroy(&assembler->handle);
}

Bytes cuda_assemble(Arena *arena, const CudaDevice *device, const Text *ptx) {
  Assembler *assembler = NEW(arena, Assembler, 1);
  if (!find_assembler(assembler, device->driver.version)) return (Bytes){0};
  arena_defer(arena, destroy, assembler);
  const char *card =
      arena_printf(arena, "--gpu-name=sm_%d%s", device->architecture, device->base.target.is_specific ? "a" : "");
  size_t size = 0;
  if (assembler->create(&assembler->handle, ptx->length, ptx->chars) ||
      assembler->compile(assembler->handle, 1, &card) || assembler->get_size(assembler->handle, &size))
    return (Bytes){0};
  uint8_t *binary = NEW(arena, uint8_t, size);
  return assembler->get_binary(assembler->handle, binary) ? (Bytes){0} : (Bytes){binary, size};
}
