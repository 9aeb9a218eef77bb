"""The command, the Python and npm packages, and the plugin for ONNX Runtime."""
