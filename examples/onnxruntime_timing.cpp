// Times 1,000 runs of a model through stock ONNX Runtime and Tercel's plugin, with tensors bound on the best device.
// Usage: onnxruntime_timing PLUGIN MODEL. Inputs are zeros, and sizes that the model leaves open are 1.
#include <onnxruntime_cxx_api.h>

#include "onnxruntime_timing.h"

static Ort::ConstEpDevice best_device(const Ort::Env &env) {
  for (const Ort::ConstEpDevice &device : env.GetEpDevices())
    if (!std::strcmp(device.EpName(), "TercelExecutionProvider")) return device;
  throw std::runtime_error("the plugin offers no device");
}

static void time_model(Ort::Env &env, const std::filesystem::path &model) {
  Ort::ConstEpDevice device = best_device(env);
  Ort::SessionOptions options;
  options.AddConfigEntry("session.disable_cpu_ep_fallback", "1");
  options.AppendExecutionProvider_V2(env, {device},
                                     std::unordered_map<std::string, std::string>{{"specialize", "eager"}});
  Ort::Session session(env, model.c_str(), options);

  // Binding copies an input to the device once. The first run allocates the outputs there, and later runs reuse them.
  Ort::IoBinding binding(session);
  for (size_t i = 0; i < session.GetInputCount(); i++)
    binding.BindInput(session.GetInputNames()[i].c_str(), zeros(session.GetInputTypeInfo(i)));
  for (size_t i = 0; i < session.GetOutputCount(); i++)
    binding.BindOutput(session.GetOutputNames()[i].c_str(), session.GetMemoryInfoForOutputs()[i]);
  Ort::RunOptions run;
  time_runs(device.EpMetadata().GetValue("name"), [&] { session.Run(run, binding); });
}

int main(int count, char **words) try {
  if (count != 3) throw std::invalid_argument("usage: onnxruntime_timing PLUGIN MODEL");
  Ort::Env env;
  env.RegisterExecutionProviderLibrary("tercel", std::filesystem::absolute(words[1]).native());
  time_model(env, words[2]);
} catch (const std::exception &error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
