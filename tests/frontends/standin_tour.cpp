// Goes through ONNX Runtime's interface and prints what it finds, so that two libraries can be compared line by line.
// Usage: standin_tour PART MODEL, with the model of test_standin.py.
#include <onnxruntime_cxx_api.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <future>
#include <iostream>
#include <thread>

#pragma weak OrtSessionOptionsAppendExecutionProvider_CUDA // the CPU build that this is linked against lacks it

static Ort::Env env(
    ORT_LOGGING_LEVEL_WARNING, "tour",
    [](void *, OrtLoggingLevel, const char *, const char *, const char *, const char *message) {
      std::cerr << "logged: " << message << "\n";
    },
    nullptr);
static Ort::AllocatorWithDefaultOptions host;
static const char *const INPUTS[] = {"x", "words"}, *const OUTPUTS[] = {"y", "same_words", "rows", "maps"};

template <typename... Items> static void say(const Items &...items) { ((std::cout << items << " "), ...) << std::endl; }

template <typename Call> static void attempt(const char *what, Call call) try {
  call();
  say(what, "succeeds");
} catch (const Ort::Exception &error) {
  say(what, "fails");
  std::cerr << what << ": " << error.GetOrtErrorCode() << " " << error.what() << "\n";
}

static void show_type(const Ort::TypeInfo &type) {
  say("kind", type.GetONNXType());
  if (type.GetONNXType() == ONNX_TYPE_SEQUENCE) return show_type(type.GetSequenceTypeInfo().GetSequenceElementType());
  if (type.GetONNXType() == ONNX_TYPE_MAP)
    return say(type.GetMapTypeInfo().GetMapKeyType(),
               type.GetMapTypeInfo().GetMapValueType().GetTensorTypeAndShapeInfo().GetElementType());
  auto tensor = type.GetTensorTypeAndShapeInfo();
  say("type", tensor.GetElementType());
  for (size_t i = 0; i < tensor.GetDimensionsCount(); i++) say(tensor.GetShape()[i], tensor.GetSymbolicDimensions()[i]);
}

static void show(const Ort::Value &value) {
  if (!value.IsTensor()) {
    say("kind", value.GetTypeInfo().GetONNXType(), "of", value.GetCount());
    for (size_t i = 0; i < value.GetCount(); i++) show(value.GetValue(int(i), host));
    return;
  }
  show_type(value.GetTypeInfo());
  auto tensor = value.GetTensorTypeAndShapeInfo();
  for (size_t i = 0; i < tensor.GetElementCount(); i++)
    if (tensor.GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING)
      say(value.GetStringTensorElement(i), value.GetStringTensorDataLength());
    else
      say(value.GetTensorData<float>()[i]);
}

static std::vector<Ort::Value> feed(int64_t rows, float first) {
  std::vector<Ort::Value> values;
  int64_t shape[] = {rows, 2};
  values.push_back(Ort::Value::CreateTensor<float>(host, shape, 2));
  for (int64_t i = 0; i < 2 * rows; i++) values[0].At<float>({i / 2, i % 2}) = first + float(i);
  values.push_back(Ort::Value::CreateTensor(host, shape + 1, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING));
  const char *words[] = {"falcon", ""};
  values[1].FillStringTensor(words, 2);
  std::memcpy(values[1].GetResizedStringTensorElementBuffer(1, 3), "owl", 3);
  return values;
}

static std::vector<Ort::Value> run(Ort::Session &session, int64_t rows, float first, size_t outputs = 1,
                                   const Ort::RunOptions &options = {}) {
  return session.Run(options, INPUTS, feed(rows, first).data(), 2, OUTPUTS, outputs);
}

static void describe(Ort::Session &session) {
  for (size_t i = 0; i < session.GetInputCount(); i++)
    say(session.GetInputNames()[i]), show_type(session.GetInputTypeInfo(i));
  for (size_t i = 0; i < session.GetOutputCount(); i++)
    say(session.GetOutputNames()[i]), show_type(session.GetOutputTypeInfo(i));
  for (const std::string &name : session.GetOverridableInitializerNames()) say("overridable", name);
  Ort::ModelMetadata metadata = session.GetModelMetadata();
  say(metadata.GetProducerNameAllocated(host).get(), metadata.GetGraphNameAllocated(host).get(), metadata.GetVersion());
  for (auto &key : metadata.GetCustomMetadataMapKeysAllocated(host))
    say(key.get(), metadata.LookupCustomMetadataMapAllocated(key.get(), host).get());
  say(!metadata.LookupCustomMetadataMapAllocated("absent", host));
}

static void runs(Ort::Session &session) {
  auto first = run(session, 2, 1, 4), second = run(session, 2, 10, 4), empty = run(session, 0, 0);
  for (auto *results : {&first, &second, &empty})
    for (const Ort::Value &value : *results) show(value);
  std::vector<Ort::Value> inputs = feed(2, 5), parts = feed(1, 3);
  session.Run({}, INPUTS, inputs.data(), 2, OUTPUTS, first.data(), 1);
  show(first[0]), show(run(session, 2, 7)[0]), show(first[0]);

  // A default that one run overrides is back in the next.
  float gain = -4;
  const char *names[] = {"x", "words", "gain"};
  inputs.push_back(Ort::Value::CreateTensor(host.GetInfo(), &gain, 1, nullptr, 0));
  show(session.Run({}, names, inputs.data(), 3, OUTPUTS, 1)[0]), show(run(session, 2, 5)[0]);

  int64_t two = 2;
  show(Ort::Value::CreateMap(
      parts[1], Ort::Value::CreateTensor(host.GetInfo(), parts[0].GetTensorMutableData<float>(), 2, &two, 1)));
  parts.pop_back();
  show(Ort::Value::CreateSequence(parts));

  std::promise<void> done;
  Ort::Value later(nullptr);
  Ort::RunOptions options;
  session.RunAsync(
      options, INPUTS, inputs.data(), 2, OUTPUTS, &later, 1,
      [](void *user, OrtValue **, size_t, OrtStatus *) { static_cast<std::promise<void> *>(user)->set_value(); },
      &done);
  done.get_future().wait();
  show(later);

  std::vector<std::future<float>> sums;
  for (int thread = 1; thread <= 4; thread++)
    sums.push_back(std::async(std::launch::async, [&session, thread] {
      float sum = 0;
      for (int i = 0; i < 50; i++) sum += run(session, thread, float(i))[0].GetTensorData<float>()[2 * thread - 1];
      return sum;
    }));
  for (auto &sum : sums) say(sum.get());

  attempt("a missing input", [&] { session.Run({}, INPUTS + 1, &inputs[1], 1, OUTPUTS, 1); });
  attempt("an unknown output", [&] { session.Run({}, INPUTS, inputs.data(), 2, std::vector{"z"}.data(), 1); });
  attempt("a short buffer", [&] { Ort::Value::CreateTensor(host.GetInfo(), &gain, 1, &two, 1); });
  attempt("a terminated run", [&] { run(session, 1, 0, 1, options.SetTerminate()); });
  attempt("the next run", [&] { run(session, 1, 0, 1, options.UnsetTerminate()); });
}

static void bindings(Ort::Session &session) {
  Ort::IoBinding binding(session);
  std::vector<Ort::Value> inputs = feed(2, 1);
  for (int i = 0; i < 2; i++) binding.BindInput(INPUTS[i], inputs[i]);
  binding.BindOutput("y", feed(2, 0)[0]);
  for (float first : {8.F, 9.F}) {
    binding.BindOutput("rows", Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault));
    inputs[0].At<float>({0, 0}) = first;
    session.Run({}, binding);
    for (const Ort::Value &value : binding.GetOutputValues()) show(value);
  }
  for (const std::string &name : binding.GetOutputNames()) say(name);
}

// The stand-in driver runs no kernel, so this shows only where tensors are.
static void on_device(const char *model) {
  Ort::SessionOptions options;
  Ort::ThrowOnError(OrtSessionOptionsAppendExecutionProvider_CUDA(options, 0));
  Ort::Session session(env, model, options);
  Ort::MemoryInfo memory("Cuda", OrtDeviceAllocator, 0, OrtMemTypeDefault);
  Ort::Allocator allocator(session, memory);
  std::vector<Ort::Value> inputs = feed(2, 1), there, back;
  int64_t shape[] = {2, 2};
  there.push_back(Ort::Value::CreateTensor<float>(allocator, shape, 2));
  Ort::Allocator pinned(session, Ort::MemoryInfo("CudaPinned", OrtDeviceAllocator, 0, OrtMemTypeCPUOutput));
  back.push_back(Ort::Value::CreateTensor<float>(pinned, shape, 2));
  Ort::IoBinding binding(session);
  binding.BindInput("words", inputs[1]), inputs.pop_back();
  Ort::ThrowOnError(env.CopyTensors(inputs, there, nullptr));
  binding.BindInput("x", there[0]), binding.BindOutput("y", memory);
  session.Run({}, binding);
  Ort::ThrowOnError(env.CopyTensors(there, back, nullptr));
  say(binding.GetOutputValues()[0].GetTensorMemoryInfo().GetAllocatorName(), back[0].At<float>({1, 1}),
      back[0].GetTensorMemoryInfo().GetAllocatorName());
}

int main(int, char **words) try {
  const std::string part = words[1];
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(2);
  std::cerr << Ort::GetBuildInfoString() << "\n";
  if (part == "device") return on_device(words[2]), 0;
  if (part == "cuda") {
    env.UpdateEnvWithCustomLogLevel(ORT_LOGGING_LEVEL_INFO);
    for (const std::string &name : Ort::GetAvailableProviders()) say(name);
    Ort::CUDAProviderOptions cuda;
    cuda.Update({{"cudnn_conv_algo_search", "HEURISTIC"}, {words[3], words[4]}});
    options.AppendExecutionProvider("QNN").AppendExecutionProvider_CUDA_V2(*cuda);
  }
  if (part == "policy") {
    env.UpdateEnvWithCustomLogLevel(ORT_LOGGING_LEVEL_INFO);
    options.SetEpSelectionPolicy(OrtExecutionProviderDevicePolicy_PREFER_GPU);
  }
  if (part == "profile") options.EnableProfiling(words[3]);
  std::ifstream file(words[2], std::ios::binary);
  std::string bytes(std::istreambuf_iterator<char>(file), {});
  Ort::Session session(env, words[2], options), twin(env, bytes.data(), bytes.size(), options);
  bytes.assign(bytes.size(), 0);
  if (part == "all") describe(session), runs(session), bindings(twin);
  say(run(session, 1, 2)[0].GetTensorData<float>()[1]);
  if (part == "profile") say(session.EndProfilingAllocated(host).get());
  if (part == "fork") {
    int status = 0;
    if (fork()) return wait(&status), status != 0;
    say(run(session, 1, 3)[0].GetTensorData<float>()[1], run(twin, 1, 4)[0].GetTensorData<float>()[1]);
  }
} catch (const std::exception &error) {
  std::cerr << error.what() << "\n";
  return 1;
}
