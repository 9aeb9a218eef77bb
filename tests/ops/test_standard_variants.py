"""The forms of standard operators that ONNX's own cases leave out."""

import itertools

import numpy as np
import pytest

import tercel
from tests.support.one_node import Call, Weight, for_each, integers, normal, on_each_backend


def recurrent():
    for (op, gates), direction in itertools.product(
        [("RNN", 1), ("GRU", 3), ("LSTM", 4)], ["forward", "reverse", "bidirectional"]
    ):
        ways, size = 1 + (direction == "bidirectional"), 6
        weights = [Weight(normal(ways, gates * size, width, scale=0.4)) for width in (7, size)]
        inputs = [normal(5, 3, 7), *weights, Weight(normal(ways, 2 * gates * size)), np.int32([5, 2, 4])]
        inputs.append(normal(ways, 3, size))
        if op == "LSTM":
            inputs += [normal(ways, 3, size), Weight(normal(ways, 3 * size))]
        common = {"outputs": 2 + (op == "LSTM"), "direction": direction, "hidden_size": size}
        yield Call(op, *inputs, **common)
        if direction == "forward":
            special = {
                "RNN": {"activations": ["LeakyRelu"], "activation_alpha": [0.3], "activation_beta": [0.0]},
                "GRU": {"linear_before_reset": 1},
                "LSTM": {"input_forget": 1, "activations": ["HardSigmoid", "Softsign", "Tanh"]},
            }
            yield Call(op, *inputs, clip=1.5, **common, **special[op])


def resizes():
    image = normal(2, 3, 7, 10)
    transforms = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
    for transform, mode in itertools.product(transforms, ["nearest", "linear", "cubic"]):
        settings = {"coordinate_transformation_mode": transform, "mode": mode}
        yield Call("Resize", image, None, None, np.int64([2, 3, 12, 7]), **settings)
    for transform, rounding in itertools.product(["half_pixel", "asymmetric"], ["floor", "ceil", "round_prefer_ceil"]):
        settings = {"coordinate_transformation_mode": transform, "nearest_mode": rounding}
        yield Call("Resize", image, None, Weight(np.float32([1, 1, 2, 3])), **settings)
    yield Call("Resize", image, None, Weight(np.float32([1, 1, 1.5, 0.7])), mode="linear")
    yield Call("Resize", normal(1, 2, 40, 33), None, None, np.int64([1, 2, 7, 9]), mode="cubic", antialias=1)
    yield Call("Resize", integers(np.uint8, 1, 2, 5, 5), None, Weight(np.float32([1, 1, 0.5, 2.5])))
    for op, opset, scale in [("Resize", 10, 0.6), ("Upsample", 9, 1.5)]:
        for mode in ("nearest", "linear"):
            yield Call(op, image, Weight(np.float32([1, 1, scale, 2])), mode=mode, opset=opset)
    yield Call("Upsample", image, scales=[1.0, 1.0, 2.0, 2.0], opset=7)


def warps():
    for mode, padding, corners in itertools.product(["linear", "nearest"], ["zeros", "border", "reflection"], [0, 1]):
        settings = {"mode": mode, "padding_mode": padding, "align_corners": corners}
        yield Call("GridSample", normal(2, 3, 5, 6), normal(2, 4, 7, 2, scale=1.5), **settings)
    yield Call("GridSample", normal(2, 3, 5, 6), normal(2, 4, 7, 2), mode="cubic", padding_mode="reflection")
    regions = np.float32([[0, 0, 9, 9], [-7, 3, 40, 21], [4.5, 4.5, 4.6, 4.7], [30, 30, 50, 50]])
    for mode, ratio, opset in itertools.product(["avg", "max"], [0, 2], [10, 16]):
        settings = {"mode": mode, "sampling_ratio": ratio, "output_height": 3, "output_width": 2, "opset": opset}
        yield Call("RoiAlign", normal(2, 3, 11, 12), regions, np.int64([0, 1, 1, 0]), spatial_scale=0.5, **settings)
    window = {"strides": [2, 3], "dilations": [2, 1], "pads": [1, 0, 2, 1]}
    yield Call("Col2Im", normal(2, 18, 12), np.int64([7, 8]), np.int64([2, 3]), **window)
    # Blocks that tile the image, overlap unevenly and leave gaps.
    for block, stride in (4, 4), (5, 2), (2, 3):
        places = ((12 + 1 - block) // stride + 1) * ((16 + 3 - block) // stride + 1)
        inputs = normal(2, 3 * block * block, places), np.int64([12, 16]), np.int64([block, block])
        yield Call("Col2Im", *inputs, strides=[stride, stride], pads=[1, 2, 0, 1])
    for pool in "MaxPool", "AveragePool":
        yield Call(pool, normal(1, 70, 9, 33), kernel_shape=[5, 5], pads=[2, 1, 2, 2])


def algebra():
    for equation, *shapes in [
        ("bhqd,bhkd->bhqk", (2, 3, 4, 5), (2, 3, 6, 5)),
        ("bqhd,hdo->bqo", (2, 3, 4, 5), (4, 5, 6)),
        ("ab,bc,cd,a->db", (2, 3), (3, 4), (4, 5), (2,)),
        ("...ij,...jk", (2, 1, 3, 4), (1, 5, 4, 2)),
        ("iij,k->kj", (3, 3, 2), (4,)),
        ("ba", (2, 3)),
    ]:
        yield Call("Einsum", *(normal(*shape) for shape in shapes), equation=equation)
    yield Call("Einsum", *(integers(np.int64, 4, 4, below=100) for _ in range(2)), equation="ij,jk->ki")
    yield Call("Det", normal(3, 2, 6, 6))
    yield Call("Det", np.float32([[0, 1, 2], [0, 3, 4], [0, 5, 7]]))


def features():
    x = normal(4, 3)
    yield Call("Scaler", x, domain="ai.onnx.ml", offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, -1.0])
    yield from (Call("Normalizer", x, domain="ai.onnx.ml", norm=norm) for norm in ("MAX", "L1", "L2"))


@on_each_backend
@for_each([*recurrent(), *resizes(), *warps(), *algebra(), *features()])
def test_agrees_with_onnxruntime(call, backend, symbolic, tmp_path):
    call.check(tmp_path, backend, symbolic)


@on_each_backend
@pytest.mark.parametrize("inverse", [0, 1])
@pytest.mark.parametrize("length", [1, 7, 400, 521, 1024, 1563])
def test_fourier_transform_agrees_with_numpy(length, inverse, backend, symbolic, tmp_path):
    x = normal(2, length, 2)
    y = (np.fft.ifft if inverse else np.fft.fft)(x.astype(np.float64) @ [1, 1j])
    call = Call("DFT", x, inverse=inverse, atol=1e-5 * np.abs(y).max())
    call.check(tmp_path, backend, symbolic, expected=[np.stack([y.real, y.imag], -1).astype(np.float32)])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (Call("Einsum", normal(2, 3), normal(4, 5), equation="ij,jk"), "has the size 4, not 3"),
        (Call("Einsum", normal(2, 3), equation="ij,jk"), "one term for each"),
        (Call("Einsum", normal(2, 3), equation="ijk->i"), "'ijk' does not fit"),
        (Call("Resize", normal(2, 3), None, np.float32([1, -2])), "scale -2"),
        (Call("Resize", normal(2, 3), None, None, np.int64([4])), "1 sizes for 2 axes"),
        (Call("GRU", normal(2, 1, 3), normal(1, 8, 3), normal(1, 8, 2)), "3 gates of size 2"),
        (Call("Det", normal(2, 3)), "square"),
        (Call("STFT", normal(1, 8, 1), np.int64(2), normal(16)), "fewer than a frame"),
    ],
    ids=lambda value: getattr(value, "op", ""),
)
def test_a_faulty_node_is_named(call, words):
    with pytest.raises(Exception, match=rf"\({call.op}\).*{words}"):
        tercel.InferenceSession(call.model().SerializeToString(), providers=["cpu"]).run(None, call.feed)
