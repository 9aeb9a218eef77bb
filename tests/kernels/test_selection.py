"""Sorts and ArgMax over long lines, which a GPU takes in stages."""

import json

import numpy as np
import pytest

from tests.support import product_cases
from tests.support.harness import Case, gpu_backends, node, on_backend, slow, succeeded

SELECTIONS = product_cases.selection_cases()
on_each_backend = pytest.mark.parametrize("backend", ["cpu", "sm_90", slow("sm_50"), *gpu_backends()])


def check(backend, folder):
    succeeded(on_backend(backend, "test", folder, "--rtol=0", "--atol=0"))


@on_each_backend
@pytest.mark.parametrize("name", SELECTIONS)
def test_positions_agree_with_the_reference(tmp_path, name, backend):
    product_cases.write(tmp_path, *SELECTIONS[name])
    check(backend, tmp_path)


@on_each_backend
@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("element", [np.float16, np.uint8, slow(np.float64), slow(np.int64)])
def test_padding_never_displaces_an_extreme_value(tmp_path, element, largest, backend):
    if np.dtype(element).kind == "f":
        levels = np.array([-np.inf, -1, 2, np.inf, np.nan], element)
    else:
        levels = np.array([np.iinfo(element).min, 1, 2, 3, np.iinfo(element).max], element)
    ranks = np.random.default_rng(0).integers(0, len(levels), 1100)
    order = np.argsort(-ranks if largest else ranks, kind="stable")
    top_k = node("TopK", ["x", "k"], ["v", "i"], largest=largest)
    check(backend, Case([top_k], {"x": levels[ranks]}, {"i": order}, {"k": np.int64([len(ranks)])}).write(tmp_path))


@on_each_backend
@pytest.mark.parametrize(("op", "expected"), [("ArgMax", np.argmax), ("ArgMin", np.argmin)])
def test_long_rows_rank_zeros_infinities_and_nan(tmp_path, op, expected, backend):
    x = np.zeros((5, 17000), np.float32)
    x[0, ::2], x[1, 1::2], x[2], x[3, [9, 16999]] = -0.0, -0.0, -np.inf, (np.inf, -np.inf)
    x[4, [3, 5, 70, 900]] = np.inf, -np.inf, np.nan, np.nan
    case = Case([node(op, ["x"], ["i"], axis=1, keepdims=0)], {"x": x}, {"i": expected(x, 1)})
    check(backend, case.write(tmp_path))


def steps_of(folder, case):
    product_cases.write(folder, *case)
    (segment,) = json.loads(succeeded(on_backend("sm_90", "inspect", folder / "model.onnx", "--json")))["plan"][
        "segments"
    ]
    return [kernel["step"] for kernel in segment["kernels"]]


def test_a_vocabulary_is_sorted_in_three_stages(tmp_path):
    assert steps_of(tmp_path, product_cases.top_k([(1, 151936)], 151936)).count("sort") == 3


def test_the_best_of_a_vocabulary_are_selected_by_chunks(tmp_path):
    """Short sorts of the chunks' best and of the chosen chunks take the place of the three long ones."""
    assert steps_of(tmp_path, product_cases.top_k([(1, 151936)], 50)).count("sort") == 5


def test_a_long_arg_max_is_one_split_reduction(tmp_path):
    assert len(steps_of(tmp_path, SELECTIONS["arg_max_long"])) == 2
