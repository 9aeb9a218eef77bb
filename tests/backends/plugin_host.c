// Runs the example network through ONNX Runtime's Windows DLL and the plugin, which stand in the current folder.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <windows.h>

#include <onnxruntime_c_api.h>

#define PROVIDER "TercelExecutionProvider"
enum { PIXELS = 64, CLASSES = 10 };

static const OrtApi *ort;

static void check(OrtStatus *status) {
  if (!status) return;
  fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
  exit(EXIT_FAILURE);
}

static void use_plugin_alone(OrtEnv *environment, OrtSessionOptions *options) {
  const OrtEpDevice *const *devices;
  size_t count;
  check(ort->RegisterExecutionProviderLibrary(environment, PROVIDER, L"libtercel_ep.dll"));
  check(ort->GetEpDevices(environment, &devices, &count));
  while (count && strcmp(ort->EpDevice_EpName(devices[count - 1]), PROVIDER) != 0) count--;
  if (!count) check(ort->CreateStatus(ORT_FAIL, "the plugin offers no device"));
  check(ort->SessionOptionsAppendExecutionProvider_V2(options, environment, &devices[count - 1], 1, NULL, NULL, 0));
  check(ort->AddSessionConfigEntry(options, "session.disable_cpu_ep_fallback", "1"));
}

static void print_answer(OrtSession *session, const char *output_name) {
  OrtAllocator *allocator;
  OrtValue *input, *output = NULL;
  float *numbers;
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
  check(
      ort->CreateTensorAsOrtValue(allocator, (int64_t[]){1, 1, 8, 8}, 4, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &input));
  check(ort->GetTensorMutableData(input, (void **)&numbers));
  for (int i = 0; i < PIXELS; i++) numbers[i] = (float)i / PIXELS;
  check(ort->Run(session, NULL, (const char *[]){"image"}, (const OrtValue *[]){input}, 1, &output_name, 1, &output));
  check(ort->GetTensorMutableData(output, (void **)&numbers));
  for (int i = 0; i < CLASSES; i++) printf("%.9g\n", numbers[i]);
  ort->ReleaseValue(output);
  ort->ReleaseValue(input);
}

int main(int argc, char **argv) {
  HMODULE library = LoadLibraryW(L"onnxruntime.dll");
  if (!library || argc != 2) return EXIT_FAILURE;
  ort = ((const OrtApiBase *(*)(void))GetProcAddress(library, "OrtGetApiBase"))()->GetApi(ORT_API_VERSION);
  OrtEnv *environment;
  OrtSessionOptions *options;
  OrtSession *session;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "host", &environment));
  check(ort->CreateSessionOptions(&options));
  use_plugin_alone(environment, options);
  check(ort->CreateSession(environment, L"digits.onnx", options, &session));
  print_answer(session, argv[1]);
  ort->ReleaseSession(session);
  ort->ReleaseSessionOptions(options);
  ort->ReleaseEnv(environment);
  return EXIT_SUCCESS;
}
