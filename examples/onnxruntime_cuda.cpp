// Times 1,000 runs on host tensors through ONNX Runtime's CUDA provider. It knows nothing of Tercel: swap the library
// as docs/compat.md says. Usage: onnxruntime_cuda MODEL. Inputs are zeros, and sizes that the model leaves open are 1.
#include <onnxruntime_cxx_api.h>

#include "onnxruntime_timing.h"

int main(int count, char **words) try {
  if (count != 2) throw std::invalid_argument("usage: onnxruntime_cuda MODEL");
  Ort::Env env;
  Ort::SessionOptions options;
  Ort::ThrowOnError(OrtSessionOptionsAppendExecutionProvider_CUDA(options, 0));
  Ort::Session session(env, std::filesystem::path(words[1]).c_str(), options);

  const std::vector<std::string> input_names = session.GetInputNames(), output_names = session.GetOutputNames();
  std::vector<const char *> fed, fetched;
  std::vector<Ort::Value> inputs;
  for (size_t i = 0; i < input_names.size(); i++) {
    fed.push_back(input_names[i].c_str());
    inputs.push_back(zeros(session.GetInputTypeInfo(i)));
  }
  for (const std::string &name : output_names) fetched.push_back(name.c_str());
  Ort::RunOptions run;
  time_runs(Ort::GetBuildInfoString().c_str(),
            [&] { session.Run(run, fed.data(), inputs.data(), fed.size(), fetched.data(), fetched.size()); });
} catch (const std::exception &error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
