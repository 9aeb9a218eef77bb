// Inputs and timing for the two C++ examples.
#pragma once
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <vector>

inline Ort::Value zeros(const Ort::TypeInfo &declared) {
  auto tensor = declared.GetTensorTypeAndShapeInfo();
  std::vector<int64_t> shape = tensor.GetShape();
  std::replace(shape.begin(), shape.end(), -1, 1);
  Ort::AllocatorWithDefaultOptions host;
  Ort::Value value = Ort::Value::CreateTensor(host, shape.data(), shape.size(), tensor.GetElementType());
  std::memset(value.GetTensorMutableRawData(), 0, value.GetTensorSizeInBytes());
  return value;
}

// The first run is not timed.
template <typename Run> void time_runs(const char *label, Run run) {
  run();

  std::vector<double> times(1000);
  for (double &time : times) {
    auto start = std::chrono::steady_clock::now();
    run();
    time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }
  std::sort(times.begin(), times.end());
  std::printf("%zu runs on %s: median %.1f us, 99th percentile %.1f us\n", times.size(), label, times[times.size() / 2],
              times[times.size() * 99 / 100]);
}
