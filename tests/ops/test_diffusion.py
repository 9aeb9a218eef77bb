"""The operators of optimised diffusion models. ONNX Runtime has them only on GPUs, so it runs their plain forms."""

import numpy as np
import pytest

from tests.support.one_node import Call, Weight, microsoft, normal, on_each_backend, reference

IMAGES, CHANNELS = 2, 12
FIRST, LAST = (0, 3, 1, 2), (0, 2, 3, 1)


def plain(op, *inputs, **attributes):
    call = Call(op, *inputs, **attributes)
    return reference(call.model()).run(None, call.feed)[0]


def group_norm(x, gain, shift, activation):
    y = plain("GroupNormalization", x.transpose(FIRST), gain, shift, num_groups=3, epsilon=0.01).transpose(LAST)
    return y / (1 + np.exp(-y)) if activation else y


@on_each_backend
@pytest.mark.parametrize(("activation", "last"), [(0, 1), (1, 0)])
def test_group_norm(activation, last, backend, symbolic, tmp_path):
    x, affine, order = normal(IMAGES, 4, 5, CHANNELS), normal(2, CHANNELS), (0, 1, 2, 3) if last else FIRST
    settings = {"groups": 3, "epsilon": 0.01, "activation": activation, "channels_last": last}
    call = microsoft("GroupNorm", x.transpose(order), *map(Weight, affine), **settings)
    call.check(tmp_path, backend, symbolic, expected=[group_norm(x, *affine, activation).transpose(order)])


@on_each_backend
def test_group_norm_of_halves_whose_squares_overflow(backend, symbolic, tmp_path):
    x, affine = normal(IMAGES, 4, 5, CHANNELS, scale=3000).astype(np.float16), normal(2, CHANNELS)
    call = microsoft("GroupNorm", x, *map(Weight, affine), groups=3, activation=1)
    expected = group_norm(x.astype(np.float32), *affine, 1).astype(np.float16)
    call.check(tmp_path, backend, symbolic, "--relative-l2=1e-3", expected=[expected])


@on_each_backend
@pytest.mark.parametrize("pixels", [(4, 5), (1, 1), ()])
def test_skip_group_norm(pixels, backend, symbolic, tmp_path):
    x, skip = normal(IMAGES, 4, 5, CHANNELS), normal(IMAGES, *pixels, CHANNELS)
    gain, shift, bias = normal(3, CHANNELS)
    total = x + skip.reshape(IMAGES, *(pixels or (1, 1)), CHANNELS) + bias
    inputs = x, Weight(gain), Weight(shift), skip, Weight(bias)
    call = microsoft("SkipGroupNorm", *inputs, groups=3, epsilon=0.01, activation=1, outputs=2)
    call.check(tmp_path, backend, symbolic, expected=[group_norm(total, gain, shift, 1), total])


@on_each_backend
@pytest.mark.parametrize("window", [{"pads": [1, 0, 2, 1], "dilations": [2, 1]}, {"auto_pad": "SAME_UPPER"}])
def test_nhwc_conv(window, backend, symbolic, tmp_path):
    x, w, bias = normal(IMAGES, 7, 6, CHANNELS), normal(8, 3, 2, CHANNELS // 2), Weight(normal(8))
    window = window | {"group": 2, "strides": [1, 2]}
    y = plain("Conv", x.transpose(FIRST), w.transpose(FIRST), bias, **window).transpose(LAST)
    microsoft("NhwcConv", x, Weight(w), bias, **window).check(tmp_path, backend, symbolic, expected=[y])


@on_each_backend
def test_bias_add(backend, symbolic, tmp_path):
    (x, skip), bias = normal(2, IMAGES, 5, CHANNELS), normal(CHANNELS)
    microsoft("BiasAdd", x, Weight(bias), skip).check(tmp_path, backend, symbolic, expected=[x + bias + skip])


@on_each_backend
def test_bias_split_gelu(backend, symbolic, tmp_path):
    x, bias = normal(IMAGES, 5, CHANNELS), normal(CHANNELS)
    left, right = np.split(x + bias, 2, -1)
    call = microsoft("BiasSplitGelu", x, Weight(bias))
    call.check(tmp_path, backend, symbolic, expected=[left * plain("Gelu", right)])
