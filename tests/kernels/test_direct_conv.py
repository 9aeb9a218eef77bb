"""Convs whose outputs each read few channels take the direct kernel, and are exact on small whole numbers."""

import pytest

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
