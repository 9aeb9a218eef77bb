"""Norms whose statistics come from the epilogue of the GEMM before them, and that the GEMM after them applies."""

import json
import re

import numpy as np
import pytest

from tests.support import product_cases
from tests.support.harness import gpu_backends, on_backend, slow, succeeded, tercel
from tests.support.product_cases import node, normal


def weights(rows, columns):
    return normal(rows, columns) / np.float32(rows**0.5)


def block(rows, width, kind="before", depth=64, wide=96, offset=0.5, gain=1.0):
    """A projection, a norm and an MLP with a residual sum, which takes the norm's input or, `after` it, its result."""
    nodes = [node("MatMul", ["x", "first"], ["p"]), node("Add", ["p", "bias"], ["h"])]
    constants = {"first": weights(depth, width), "bias": normal(width) + offset, "gain": normal(width) * gain}
    constants |= {"up": weights(width, wide) / gain, "down": weights(wide, width)}
    if kind == "rms":
        nodes += [node("SimplifiedLayerNormalization", ["h", "gain"], ["n"], axis=-1, epsilon=1e-6)]
    else:
        nodes += [node("LayerNormalization", ["h", "gain", "shift"], ["n"])]
        constants["shift"] = normal(width) * gain
    nodes += [node("MatMul", ["n", "up"], ["v"]), node("Add", ["v", "up_bias"], ["u"])]
    constants["up_bias"] = normal(wide)
    if kind in ("rms", "gated"):
        nodes += [node("MatMul", ["n", "gate"], ["g"]), node("Sigmoid", ["g"], ["s"]), node("Mul", ["s", "u"], ["a"])]
        constants["gate"] = weights(width, wide)
    else:
        nodes += [node("Gelu", ["u"], ["a"])]
    nodes += [node("MatMul", ["a", "down"], ["d"]), node("Add", ["d", "n" if kind == "after" else "h"], ["y"])]
    return nodes, [{"x": normal(count, depth)} for count in rows], constants


def constant_rows(width):
    """Every other row is constant, and BERT's epsilon leaves its inverse deviation at a million."""
    nodes, runs, constants = block([40], width, "after")
    nodes[2] = node("LayerNormalization", ["h", "gain", "shift"], ["n"], epsilon=1e-12)
    runs[0]["x"][::2] = 0
    return nodes, runs, constants | {"bias": np.full(width, 3, np.float32)}


def grouped(image, channels, groups, window, offset=0):
    nodes, runs, constants = product_cases.group_norm([image], channels, groups)
    nodes[0] = node("Conv", ["x", "w", "b"], ["c"], pads=[window // 2] * 4)
    constants["w"] = normal(channels, image[1], window, window) / np.float32(window * image[1] ** 0.5)
    return nodes, runs, constants | {"b": normal(channels) + offset}


ROW_NORMS = {
    "before": lambda: block([77], 96),
    "after": lambda: block([130], 160, "after"),
    "rms": lambda: block([40], 128, "rms"),
    "gated": lambda: block([33], 64, "gated"),
    "any_rows": lambda: block([70, 19, 3], 32, "after"),
    "split_k": lambda: block([24], 1024, "after", depth=2048, wide=32),
    "far_from_zero": lambda: block([50], 64, "after", offset=10),
    "product_beyond_half": lambda: block([50], 64, offset=20, gain=4000),
    "constant_rows": lambda: constant_rows(224),
}
GROUP_NORMS = {
    "four_channels": lambda: grouped((2, 64, 16, 64), 64, 16, 3),
    "split_k": lambda: grouped((1, 256, 24, 24), 40, 2, 3),
    "three_stages": lambda: grouped((1, 16, 192, 240), 32, 4, 1),
    "far_from_zero": lambda: grouped((1, 16, 32, 32), 32, 4, 3, offset=20),
}
BACKENDS = ["sm_90", *gpu_backends()]
RANKS = [0, *(slow(rank) for rank in (1, 2, 5, 9, 14))]


def inspected(folder, case, target, flag):
    shape = "x".join(map(str, case[1][0]["x"].shape))
    flags = [flag, f"--target={target}", "--precision=fp16", f"--shape=x={shape}"]
    return succeeded(tercel("inspect", folder / "model.onnx", *flags))


def kernels(folder, case, target="sm_90"):
    (segment,) = json.loads(inspected(folder, case, target, "--json"))["plan"]["segments"]
    return segment["kernels"]


def require_close(backend, folder):
    succeeded(on_backend(backend, "test", folder, "--precision=fp16", "--relative-l2=5e-3"))


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("backend", [*BACKENDS, "sm_86", "best_32"])
@pytest.mark.parametrize("name", ROW_NORMS)
def test_a_norm_between_gemms_has_no_kernel(tmp_path, monkeypatch, name, backend, rank):
    monkeypatch.setenv("TERCEL_TILING_RANK", str(rank))
    case = ROW_NORMS[name]()
    product_cases.write(tmp_path, *case)
    target = backend if "_" in backend else "sm_90"
    assert [kernel["step"] for kernel in kernels(tmp_path, case, target)] == ["map", "matmul", "matmul", "matmul"]
    require_close(backend, tmp_path)


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("backend", [*BACKENDS, "sm_86", "best_32"])
@pytest.mark.parametrize("name", GROUP_NORMS)
def test_the_gemm_before_a_group_norm_starts_its_statistics(tmp_path, monkeypatch, name, backend, rank):
    monkeypatch.setenv("TERCEL_TILING_RANK", str(rank))
    case = GROUP_NORMS[name]()
    product_cases.write(tmp_path, *case)
    target = backend if "_" in backend else "sm_90"
    reductions = sum(kernel["name"] in ("rows", "columns") for kernel in kernels(tmp_path, case, target))
    assert reductions == 1 + (name == "three_stages")
    code = inspected(tmp_path, case, target, "--code")
    assert re.search(r"step 1: (conv|matmul)", code)
    assert code[code.index("step 1:") : code.index("step 2:")].count("reduce add") == 2
    require_close(backend, tmp_path)
