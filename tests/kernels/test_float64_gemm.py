"""Large float64 products take the FMA tile on CUDA, and keep all their bits."""

import json

import numpy as np
import pytest

from tests.support.harness import gpu_backends, make_model, on_backend, port, save, slow, succeeded, write_data_set
from tests.support.product_cases import node, random


def whole(*shape):
    """Products and sums of these are exact in float64, and not in float32."""
    return random.integers(-(2**20), 2**20, shape).astype(np.float64)


def linear(rows, columns, depth):
    x, w, b = whole(rows, depth), whole(depth, columns), whole(columns)
    nodes = [node("MatMul", ["x", "w"], ["p"]), node("Add", ["p", "b"], ["y"])]
    return nodes, {"x": x}, {"w": w, "b": b}, x @ w + b


def batched():
    x, w = whole(3, 70, 45), whole(3, 45, 67)
    return [node("MatMul", ["x", "w"], ["y"])], {"x": x, "w": w}, {}, x @ w


def gated():
    nodes, feeds, constants, y = linear(130, 192, 40)
    nodes[-1].output[0] = "q"
    nodes += [node("Split", ["q"], ["l", "r"], axis=1, num_outputs=2), node("Max", ["l", "r"], ["y"])]
    return nodes, feeds, constants, np.maximum(y[:, :96], y[:, 96:])


CASES = {
    "linear": lambda: linear(200, 96, 300),
    "odd": lambda: linear(131, 133, 77),
    "batched": batched,
    "gated": gated,
}


@pytest.mark.parametrize("backend", ["sm_90", slow("sm_75"), *gpu_backends()])
@pytest.mark.parametrize("name", CASES)
def test_results_are_exact(tmp_path, name, backend):
    nodes, feeds, constants, y = CASES[name]()
    save(make_model(nodes, [port(*feed) for feed in feeds.items()], [port("y", y)], constants), tmp_path / "model.onnx")
    write_data_set(tmp_path, feeds.values(), [y])
    (segment,) = json.loads(succeeded(on_backend(backend, "inspect", tmp_path / "model.onnx", "--json")))["plan"][
        "segments"
    ]
    assert any(kernel["name"].startswith("matmul_fma") for kernel in segment["kernels"])
    for rank in 0, 3, -1:
        succeeded(on_backend(backend, "test", tmp_path, f"--option=tile_rank={rank}", "--rtol=0", "--atol=0"))
