"""The Vulkan and WebGPU providers on a software driver, and the builds for Windows and Arm."""
