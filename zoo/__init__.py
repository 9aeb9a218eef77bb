"""The models that the tests and the benchmark share, with their reference results, and ONNX's own cases."""
