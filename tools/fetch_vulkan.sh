#!/bin/sh
# Installs lavapipe, the Vulkan loader, its headers, the validation layers and the SPIR-V tools into the given folder.
# Where it cannot, it says so and succeeds: the Vulkan tests are then skipped.

"$(dirname "$0")/fetch_conda.sh" "$1" mesa-lavapipe=26.2.3 libvulkan-loader=1.4.341 libvulkan-headers=1.4.341 \
  vulkan-validation-layers=1.4.341 spirv-tools=2026.2 ||
  echo "lavapipe could not be fetched from conda-forge, so Vulkan will not be tested." >&2
