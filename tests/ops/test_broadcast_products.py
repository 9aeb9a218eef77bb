"""A sum over the product of two broadcasts runs as a matmul, wherever that loses nothing."""

import json

import numpy as np
import pytest

from tests.support import product_cases
from tests.support.harness import gpu_backends, on_backend, succeeded
from tests.support.product_cases import node, normal


def summed_product(axes, *shape_pairs, keepdims=0, operator="ReduceSum"):
    nodes = [node("Mul", ["a", "b"], ["p"]), node(operator, ["p", "axes"], ["y"], keepdims=keepdims)]
    return nodes, [{"a": normal(*a), "b": normal(*b)} for a, b in shape_pairs], {"axes": np.int64(axes)}


# Each case, and whether it has a matmul.
CASES = {
    "last_axis": (summed_product([-1], ((2, 48, 1, 3, 32), (2, 1, 40, 3, 32))), True),
    "middle_axis": (summed_product([2], ((2, 48, 32, 3, 1), (2, 1, 32, 3, 40)), keepdims=1), True),
    "several_of_each": (summed_product([0, 3], ((5, 1, 9, 7, 1, 11), (5, 13, 1, 7, 6, 1))), True),
    "mean": (summed_product([1], ((67, 65, 1), (65, 69)), operator="ReduceMean"), True),
    "open_sizes": (summed_product([1], ((67, 65, 1), (65, 69)), ((3, 2, 1), (2, 5))), None),
    "summed_in_one_factor": (summed_product([1, 2], ((32, 32, 9, 1), (1, 32, 1, 32))), False),
    "few_columns": (summed_product([1], ((300, 300, 1), (300, 3))), False),
    "largest": (summed_product([1], ((67, 65, 1), (65, 69)), operator="ReduceMax"), False),
}


@pytest.mark.parametrize("backend", ["cpu", "sm_90", *gpu_backends()])
@pytest.mark.parametrize("name", CASES)
def test_results_agree_with_the_reference(tmp_path, name, backend):
    product_cases.write(tmp_path, *CASES[name][0])
    succeeded(on_backend(backend, "test", tmp_path, "--relative-l2=1e-6"))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", [name for name in CASES if CASES[name][1] is not None])
def test_a_lower_precision_narrows_no_term_of_a_sum(tmp_path, name, precision):
    case, has_matmul = CASES[name]
    product_cases.write(tmp_path, *case)
    flags = f"--precision={precision}", "--json"
    report = json.loads(succeeded(on_backend("sm_90", "inspect", tmp_path / "model.onnx", *flags)))
    steps = [kernel["step"] for kernel in report["plan"]["segments"][0]["kernels"]]
    assert ("matmul" in steps) == (has_matmul and precision == "fp32")
