"""Norms and pools over the pixels of a convolution's result."""

import json
import re

import numpy as np
import pytest

from tests.support import product_cases
from tests.support.harness import gpu_backends, on_backend, slow, succeeded
from tests.support.product_cases import after_conv, node

SUM_OF_HALVES = [
    node("Reshape", ["c", "halves"], ["both"]),
    node("ReduceSum", ["both", "one"], ["sum"], keepdims=0),
    node("GlobalAveragePool", ["sum"], ["y"]),
]
ENLARGEMENT = node("Resize", ["c", "", "scales"], ["y"], mode="linear")
NORM_AND_POOL = [
    node("ReduceMean", ["c", "axes"], ["mean"]),
    node("Sub", ["c", "mean"], ["centred"]),
    node("AveragePool", ["centred"], ["pooled"], kernel_shape=[3, 3], pads=[1] * 4),
    node("Sub", ["pooled", "centred"], ["mixed"]),
    node("Conv", ["mixed", "last"], ["y"]),
]
CASES = product_cases.spatial_cases() | {
    "pool_of_a_norm": after_conv(
        [(2, 8, 7, 7)], 64, *NORM_AND_POOL, axes=np.int64([1, 2, 3]), last=product_cases.normal(8, 64, 1, 1)
    ),
    "one_group_of_few_pixels": product_cases.group_norm([(2, 8, 14, 14)], 200, 1),
    "one_group_of_any_size": product_cases.group_norm([(1, 8, 13, 14), (2, 8, 17, 15), (1, 8, 2, 3)], 200, 1),
    "mean_of_a_sum": after_conv(
        [(2, 8, 50, 48)], 32, *SUM_OF_HALVES, halves=np.int64([2, 2, 16, 50, 48]), one=np.int64([1])
    ),
    "enlarged_scores": after_conv([(2, 8, 9, 12)], 21, ENLARGEMENT, scales=np.float32([1, 1, 4, 4])),
}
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


def test_one_group_of_few_pixels_is_read_along_memory(tmp_path):
    assert re.search(r"row i\d+ < 196, i\d+ < 200", inspected(tmp_path, CASES["one_group_of_few_pixels"], "--code"))


def test_the_mean_of_a_sum_takes_two_stages(tmp_path):
    rows = re.findall(r"row i\d+ < (\d+)", inspected(tmp_path, CASES["mean_of_a_sum"], "--code"))
    assert rows and max(map(int, rows)) <= 256


def test_scores_are_stored_as_planes_before_they_are_enlarged(tmp_path):
    code = inspected(tmp_path, CASES["enlarged_scores"], "--code")
    channel = re.search(r"(i\d+) < 21\n", code)[1]
    assert re.search(rf"store .*216\*{channel}\b", code)


def test_the_windows_of_a_pool_stay_out_of_a_row(tmp_path):
    steps = inspected(tmp_path, CASES["pool_of_a_norm"], "--code").split("// ----")[0].split("  step ")
    assert ["row i" in step for step in steps if "in_range" in step] == [False]
