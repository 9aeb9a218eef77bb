"""What each ONNX operator computes, and what it refuses."""
