"""Convs whose outputs each read few channels take the direct or the gathering kernel, and are exact."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.support import product_cases
from tests.support.harness import gpu_backends, on_backend, slow, succeeded
from tests.support.product_cases import conv, integers, node


def depthwise(images, *window, multiplier=1, **attributes):
    channels = images[0][1]
    return conv(images, (channels * multiplier, 1, *window), group=channels, **attributes)


def with_weights_from_data():
    nodes, runs, constants = depthwise([(1, 12, 15, 15)], 7, 7)
    return nodes, [runs[0] | {"w": constants.pop("w")}], constants


def between_pointwise_convs():
    nodes = [
        node("Conv", ["x", "first"], ["a"]),
        node("Conv", ["a", "w"], ["d"], group=16, pads=[4] * 4),
        node("Add", ["d", "a"], ["r"]),
        node("Conv", ["r", "last"], ["y"]),
    ]
    constants = {"first": integers(16, 4, 1, 1), "w": integers(16, 1, 9, 9), "last": integers(8, 16, 1, 1)}
    return nodes, [{"x": integers(2, 4, 10, 13)}], constants


CASES = {
    "residual": between_pointwise_convs(),
    "larger_than_image": depthwise([(1, 8, 7, 9)], 31, 31, pads=[15] * 4),
    "line": depthwise([(2, 10, 90)], 75, pads=[74, 0]),
    "strided": depthwise([(2, 7, 23, 19)], 7, 9, strides=[2, 3], pads=[3, 0, 1, 5]),
    "dilated": depthwise([(1, 4, 21, 30)], 7, 7, dilations=[3, 2], pads=[9, 6, 9, 6]),
    "dilated_beyond_the_end": depthwise([(2, 4, 9, 13), (1, 4, 2, 7)], 6, 5, dilations=[4, 3], pads=[10, 6, 10, 6]),
    "multiplied": depthwise([(1, 3, 12, 12)], 6, 6, multiplier=2),
    "volume": depthwise([(2, 4, 5, 6, 7)], 5, 3, 5, strides=[2, 1, 1], pads=[2, 1, 2] * 2),
    "any_size": depthwise([(1, 8, 11, 14), (2, 8, 3, 5)], 11, 11, pads=[5] * 4),
    "narrow_groups": conv([(2, 24, 13, 11)], (48, 4, 3, 3), group=6, strides=[2, 2], pads=[1] * 4),
    "odd_groups": conv([(1, 15, 9, 10)], (10, 3, 3, 2), group=5, pads=[1, 0, 1, 1]),
    "colours": conv([(2, 3, 19, 22)], (24, 3, 3, 3), strides=[2, 2], pads=[1] * 4),
    "waveform": conv([(2, 1, 300), (1, 1, 47)], (32, 1, 10), strides=[5]),
    "weights_from_data": with_weights_from_data(),
}
SETTINGS = [
    ("sm_86", "fp32", 0),
    slow("sm_90", "fp16", 3),
    slow("sm_86", "fp16", -1),
    slow("sm_75", "fp32", -9),
    *((gpu, precision, rank) for gpu in gpu_backends() for precision, rank in (("fp32", 0), ("fp16", -5))),
]


@pytest.mark.parametrize(("backend", "precision", "rank"), SETTINGS)
@pytest.mark.parametrize("name", CASES)
def test_results_are_exact(tmp_path, name, backend, precision, rank):
    product_cases.write(tmp_path, *CASES[name])
    flags = [f"--precision={precision}", f"--option=tile_rank={rank}", "--rtol=0", "--atol=0"]
    succeeded(on_backend(backend, "test", tmp_path, *flags))


@pytest.mark.parametrize("name", CASES)
def test_the_direct_kernel_is_chosen(tmp_path, name):
    product_cases.write(tmp_path, *CASES[name])
    shape = "x".join(map(str, CASES[name][1][0]["x"].shape))
    assert "conv_direct" in succeeded(on_backend("sm_86", "inspect", tmp_path / "model.onnx", f"--shape=x={shape}"))


def stem(images, weights, channels_last=False, weights_from_data=False, **attributes):
    """A conv on the colours of a float16 image."""
    nodes = [
        node("Cast", ["image"], ["half"], to=TensorProto.FLOAT16),
        node("Transpose", ["half"], ["x"], perm=[0, 3, 1, 2]) if channels_last else node("Identity", ["half"], ["x"]),
        node("Cast", ["filters"], ["w"], to=TensorProto.FLOAT16),
        node("Conv", ["x", "w", "b"], ["c"], **attributes),
        node("Cast", ["c"], ["y"], to=TensorProto.FLOAT),
    ]
    filters, bias = {"filters": integers(*weights)}, {"b": integers(weights[0]).astype(np.float16)}
    runs = [{"image": integers(*shape)} | (filters if weights_from_data else {}) for shape in images]
    return nodes, runs, bias | ({} if weights_from_data else filters)


# Each has just the 2^20 outputs from which it is gathered.
STEMS = {
    "seven_taps": stem([(2, 3, 181, 183)], (64, 3, 7, 7), strides=[2, 2], pads=[3] * 4),
    "three_taps": stem([(6, 3, 150, 149)], (32, 3, 3, 3), strides=[2, 2], pads=[1] * 4),
    "channels_last": stem([(1, 211, 210, 4)], (24, 4, 3, 4), channels_last=True, pads=[0, 2, 1, 1]),
    "odd_filters": stem([(1, 2, 87, 89)], (141, 2, 3, 2), pads=[2] * 4),
    "pads_beyond_the_window": stem([(250, 1, 4, 3)], (32, 1, 5, 5), pads=[7, 6, 8, 5]),
    "any_size": stem([(1, 3, 330, 321), (2, 3, 9, 7)], (40, 3, 6, 6), strides=[2, 2], pads=[2] * 4),
    "patches": stem([(4, 3, 224, 200)], (96, 3, 4, 4), strides=[4, 4]),
    "line": stem([(2, 2, 33000)], (48, 2, 21), strides=[3], pads=[10, 4]),
    "volume": stem([(2, 3, 11, 59, 50)], (32, 3, 3, 2, 3), strides=[1, 2, 1], pads=[1, 1, 0, 1, 0, 2]),
    "weights_from_data": stem([(1, 3, 128, 129)], (64, 3, 3, 3), weights_from_data=True, pads=[1] * 4),
}


@pytest.mark.parametrize("backend", ["sm_90", slow("sm_86"), slow("sm_75"), *gpu_backends()])
@pytest.mark.parametrize("name", STEMS)
def test_stems_are_exact(tmp_path, name, backend):
    product_cases.write(tmp_path, *STEMS[name])
    succeeded(on_backend(backend, "test", tmp_path, "--rtol=0", "--atol=0"))


@pytest.mark.parametrize("name", STEMS)
def test_stems_gather_their_image(tmp_path, name):
    product_cases.write(tmp_path, *STEMS[name])
    shape = "x".join(map(str, STEMS[name][1][0]["image"].shape))
    assert "conv_gather" in succeeded(on_backend("sm_86", "inspect", tmp_path / "model.onnx", f"--shape=image={shape}"))
