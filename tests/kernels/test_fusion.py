"""Common blocks of networks take few launches on a GPU, and are right."""

import json

import numpy as np
import pytest

from tests.support import product_cases
from tests.support.harness import gpu_backends, on_backend, slow, succeeded
from tests.support.product_cases import after_conv, node, normal


def split_and_rejoined():
    nodes = [
        node("Split", ["c"], ["first", "second"], axis=1, num_outputs=2),
        node("Conv", ["second", "w2"], ["third"], pads=[1, 1, 1, 1]),
        node("Concat", ["first", "second", "third"], ["all"], axis=1),
        node("Conv", ["all", "w3"], ["y"]),
    ]
    return after_conv([(1, 8, 9, 7)], 32, *nodes, w2=normal(16, 16, 3, 3), w3=normal(8, 48, 1, 1))


def depthwise(image, channels, side, *nodes, **constants):
    conv = node("Conv", ["c", "taps"], ["d"], group=channels, pads=[side // 2] * 4)
    return after_conv([image], channels, conv, *nodes, taps=normal(channels, 1, side, side), **constants)


def depthwise_and_norm():
    nodes = [node("Transpose", ["d"], ["t"], perm=[0, 2, 3, 1]), node("LayerNormalization", ["t", "gain"], ["y"])]
    return depthwise((1, 8, 9, 7), 24, 7, *nodes, gain=normal(24))


def recurrence():
    constants = {"w": normal(1, 64, 8) / 3, "r": normal(1, 64, 16) / 4}
    return [node("LSTM", ["x", "w", "r"], ["", "y"], hidden_size=16)], [{"x": normal(4, 2, 8)}], constants


def resized():
    nodes = [node("Resize", ["c", "", "scales"], ["r"], mode="linear"), node("Conv", ["r", "w2"], ["y"])]
    return after_conv([(1, 8, 5, 7)], 16, *nodes, scales=np.float32([1, 1, 2, 2]), w2=normal(8, 16, 1, 1))


# Each case, and the steps that it takes after the map that makes its input narrow and channels-last.
CASES = {
    "split_and_rejoined": (split_and_rejoined(), "matmul conv matmul"),
    "depthwise_strips": (
        depthwise((1, 8, 28, 28), 360, 3, node("Conv", ["d", "w2"], ["y"]), w2=normal(8, 360, 1, 1)),
        "matmul map matmul",
    ),
    "large_depthwise": (
        depthwise((1, 8, 16, 16), 128, 9, node("Conv", ["d", "w2"], ["y"]), w2=normal(8, 128, 1, 1)),
        "matmul map matmul",
    ),
    "depthwise_and_norm": (depthwise_and_norm(), "matmul map map"),
    "recurrence": (recurrence(), "matmul recurrent map"),
    "resized": (resized(), "matmul map matmul"),
}


@pytest.mark.parametrize("backend", ["sm_90", slow("sm_75"), *gpu_backends()])
@pytest.mark.parametrize("name", CASES)
def test_results_agree_with_the_reference(tmp_path, name, backend):
    product_cases.write(tmp_path, *CASES[name][0])
    succeeded(on_backend(backend, "test", tmp_path, "--precision=fp16", "--relative-l2=3e-3"))


@pytest.mark.parametrize("name", CASES)
def test_steps_are_few(tmp_path, name):
    case, steps = CASES[name]
    product_cases.write(tmp_path, *case)
    report = json.loads(
        succeeded(on_backend("sm_90", "inspect", tmp_path / "model.onnx", "--precision=fp16", "--json"))
    )
    assert [kernel["step"] for kernel in report["plan"]["segments"][0]["kernels"]] == ["map", *steps.split()]
