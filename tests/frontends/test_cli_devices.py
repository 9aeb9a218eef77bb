"""tercel devices --check."""

import json
import re

import pytest

from tests.support.engines import STAND_IN, on_stand_in
from tests.support.harness import assert_refused, succeeded, tercel
from tests.support.lavapipe import needs_lavapipe, on_lavapipe

needs_stand_in = pytest.mark.skipif(not STAND_IN.exists(), reason="the stand-in driver is built on Linux only")
EVERYWHERE = (
    "gemv _4bit conv_halo attention_mma attention_decoding recurrent rows columns map scatter_combine scan sort"
)
EVERYWHERE += " box_pool conv_gather"
FAMILIES = {
    "86": f"{EVERYWHERE} matmul_fma matmul_mma conv_fma conv_mma attention_fma _split",
    "90": f"{EVERYWHERE} _persistent matmul_wgmma_fp32 matmul_wgmma conv_wgmma attention_wgmma _float8",
    "120": "matmul_tma_mma conv_tma_mma attention_tma_mma _persistent _float8 _mxfp8 _nvfp4",
}


def test_the_cpu_passes():
    report = succeeded(tercel("devices", "--check", "--provider=CPUExecutionProvider"))
    assert re.search(r"auto takes \w+\ntercel [\d.]+ checks cpu ", report)
    assert re.search(rf"\n{report.count('PASSED')} passed, 0 failed, in \d+ s\n$", report)
    assert report.count("PASSED") > 15


@needs_stand_in
@pytest.mark.parametrize("architecture", FAMILIES)
def test_a_device_that_computes_nothing_fails_in_every_family(architecture):
    variables = {"FAKE_CUDA_ARCHITECTURE": architecture, "TERCEL_CUDA_CHECK": "off"}
    done = on_stand_in("devices", "--check", "--cache=off", env=variables)
    assert done.returncode == 1
    assert "PASSED" not in done.stdout
    assert re.search(r"\nMatMulInteger .* FAILED .* differ", done.stdout)
    assert re.search(r"\nNonMaxSuppression .* FAILED", done.stdout)
    assert [family for family in FAMILIES[architecture].split() if family not in done.stdout] == []


@pytest.mark.full
@needs_lavapipe
def test_lavapipe_passes():
    lines = succeeded(on_lavapipe("devices", "--check", "--provider=vulkan", "--json")).splitlines()
    rows = [json.loads(line) for line in lines]
    assert len(rows) > 30
    assert all(row["passed"] and row["provider"] == "vulkan" for row in rows)


def test_a_missing_device_is_named_once():
    done = tercel("devices", "--check", "--json", "--provider=vulkan", "--device=99")
    assert_refused(done, "ulkan")
    assert len(done.stderr.splitlines()) == 1


def test_a_provider_needs_check():
    assert_refused(tercel("devices", "--provider=cpu"), "--check", status=2)
