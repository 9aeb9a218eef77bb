"""Norms and pools over the pixels of a convolution's result."""

import json
import re

import pytest

from tests.support import product_cases
from tests.support.harness import gpu_backends, on_backend, slow, succeeded

CASES = product_cases.spatial_cases()
SETTINGS = [("cpu", "fp32"), ("sm_90", "fp16"), slow("sm_75", "fp32"), *((gpu, "fp32") for gpu in gpu_backends())]


@pytest.mark.parametrize(("backend", "precision"), SETTINGS)
@pytest.mark.parametrize("name", CASES)
def test_results_agree_with_the_reference(tmp_path, name, backend, precision):
    product_cases.write(tmp_path, *CASES[name])
    bound = 1e-2 if precision == "fp16" else 1e-4
    succeeded(on_backend(backend, "test", tmp_path, f"--precision={precision}", f"--relative-l2={bound}"))


def inspected(folder, case, *flags):
    product_cases.write(folder, *case)
    return succeeded(on_backend("sm_90", "inspect", folder / "model.onnx", *flags))


def test_mean_and_variance_of_many_pixels_share_two_stages(tmp_path):
    report = json.loads(inspected(tmp_path, product_cases.instance_norm([(1, 8, 160, 160)], 16), "--json"))
    assert [kernel["name"] for kernel in report["plan"]["segments"][0]["kernels"]].count("columns") == 2


def test_groups_are_read_along_memory(tmp_path):
    code = inspected(tmp_path, product_cases.group_norm([(1, 8, 9, 7)], 40, 4), "--code")
    assert re.findall(r"row i\d+ < (\d+)", code) == ["63", "10"]
