"""Installs a tool from conda-forge into a folder, unless that has been done. It needs no root and no other client.

Usage: fetch_conda.py TOOL FOLDER
"""

import asyncio
import sys
from pathlib import Path

import rattler

PACKAGES = {
    "emscripten": ["emscripten=4.0.9", "typescript=5.9.3", "esbuild=0.28.0"],
    # What it links needs no C library newer than glibc 2.28.
    "manylinux": ["gcc_impl_linux-64=14.3.0", "sysroot_linux-64=2.28", "zlib=1.3.1"],
    "mingw": ["gcc_impl_win-64=15.2.0"],
    # ONNX Runtime's wheels lack its headers. The plugin is built against the oldest release that it serves.
    "onnxruntime": ["onnxruntime-cpp ==1.24.2 *cpu*"],
    "vulkan": [
        "mesa-lavapipe=26.2.3",
        "libvulkan-loader=1.4.341",
        "libvulkan-headers=1.4.341",
        "vulkan-validation-layers=1.4.341",
        "spirv-tools=2026.2",
        "spirv-headers=1.4.350.0",
    ],
    "webgpu": ["wgpu-native=27.0.4.0", "webgpu-headers=0.0.0.2024.11.12.bac5208"],
}


async def fetch(packages: list[str], prefix: Path) -> None:
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)


def main() -> None:
    if len(sys.argv) != 3 or sys.argv[1] not in PACKAGES:
        sys.exit(f"{__doc__}The tools are {', '.join(PACKAGES)}.")
    tool, prefix = sys.argv[1], Path(sys.argv[2]).absolute()
    if (prefix / "fetched").exists():
        return
    try:
        asyncio.run(fetch(PACKAGES[tool], prefix))
    except Exception as cause:  # rattler's errors share no base class
        sys.exit(f"{tool} could not be fetched from conda-forge: {cause}")
    (prefix / "fetched").touch()


if __name__ == "__main__":
    main()
