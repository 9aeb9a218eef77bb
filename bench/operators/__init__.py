"""Times every operator family beside ONNX Runtime, to find the ones that fall off their fast paths."""
