"""The fixture that forces each instruction set of x86 in turn."""

import platform
from pathlib import Path

import pytest

from tests.support.harness import INAPPLICABLE

FEATURES = {
    "amxfp16": "amx_fp16",
    "amx": "amx_int8",
    "avx512bf16": "avx512_bf16",
    "avx512vnni": "avx512_vnni",
    "avx512": "avx512bw",
    "avxvnni": "avx_vnni",
    "avx2": "avx2",
    "portable": None,
}


@pytest.fixture(params=FEATURES)
def isa(request, monkeypatch):
    isa = request.param
    if FEATURES[isa] and (
        platform.system() != "Linux" or FEATURES[isa] not in Path("/proc/cpuinfo").read_text().split()
    ):
        pytest.skip(f"{INAPPLICABLE}: it needs {isa}")
    monkeypatch.setenv("TERCEL_CPU_ISA", isa)
    return isa
