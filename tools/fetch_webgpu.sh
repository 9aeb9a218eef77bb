#!/bin/sh
# Installs wgpu-native and its webgpu.h into the given folder.
# Where it cannot, it says so and succeeds: the WebGPU tests are then skipped.

"$(dirname "$0")/fetch_conda.sh" "$1" wgpu-native=27.0.4.0 webgpu-headers=0.0.0.2024.11.12.bac5208 ||
  echo "wgpu-native could not be fetched from conda-forge, so WebGPU will not be tested." >&2
