"""Runs programs on lavapipe, a Vulkan driver in software, under the validation layers."""

import os

import pytest

from tests.support import product_cases
from tests.support.harness import BUILD, ROOT, run, succeeded

TOOLS = ROOT / ".tools/vulkan"
MANIFEST = next((TOOLS / "share/vulkan/icd.d").glob("lvp_icd*.json"), TOOLS)
SMALL_DEVICE = "int64=0,float16=0,narrow=0,subgroups=0,layout=0,threads=256,shared=16384,groups=7,arguments=32"
PRODUCTS = product_cases.exact_cases() | product_cases.packed_cases()
ATTENTION = product_cases.close_cases()
needs_lavapipe = pytest.mark.skipif(not (TOOLS / "bin/spirv-val").exists(), reason="`make test` fetches lavapipe")


def on_lavapipe(*words, program=BUILD / "tercel", **variables):
    variables = {
        "LD_LIBRARY_PATH": str(TOOLS / "lib"),
        "VK_DRIVER_FILES": str(MANIFEST),
        "VK_LAYER_PATH": str(TOOLS / "share/vulkan/explicit_layer.d"),
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    } | variables
    done = run(program, *words, env=os.environ | variables, timeout=1800)
    assert "Validation" not in done.stdout + done.stderr, (done.stdout + done.stderr)[:4000]
    return done


def passes(*words, **variables):
    assert succeeded(on_lavapipe("test", *words, "--provider=vulkan", **variables)).endswith(" 0 failed\n")


def write_case(name, folder):
    product_cases.write(folder / name, *(PRODUCTS | ATTENTION)[name])
    return folder / name
