"""Runs programs on wgpu-native over lavapipe."""

import os

import pytest

from tests.support.harness import BUILD, ROOT, run, succeeded
from tests.support.lavapipe import TOOLS as LAVAPIPE

TOOLS = ROOT / ".tools/webgpu"
LIBRARY = TOOLS / "lib/libwgpu_native.so"
DEFAULT, OFFERED = "default", ""
needs_wgpu = pytest.mark.skipif(
    not (LIBRARY.exists() and LAVAPIPE.joinpath("fetched").exists()), reason="`make test` fetches wgpu-native"
)


def on_wgpu(*words, program=BUILD / "tercel", **variables):
    defaults = {
        "LD_LIBRARY_PATH": f"{LAVAPIPE}/lib:{TOOLS}/lib",
        "VK_DRIVER_FILES": str(next((LAVAPIPE / "share/vulkan/icd.d").glob("lvp_icd*.json"))),
        "PYTHONPATH": f"{ROOT}/python:{ROOT}",
    }
    return run(program, *words, env=os.environ | defaults | variables, timeout=1800)


def run_cases(*words, limits=DEFAULT):
    return on_wgpu("test", *words, "--provider=webgpu", f"--option=limits={limits}")


def passes(*words, limits=DEFAULT):
    assert succeeded(run_cases(*words, limits=limits)).endswith(" 0 failed\n")
