"""Every integer microkernel of the CPU gives exact sums, in each form that its operands can take."""

import itertools

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from tests.support.harness import Case, node, save, succeeded, tercel, tercel_json, write_data_set
from tests.support.integer_gemm import exact_sums, quantize
from tests.support.nibbles import nibble_product
from tests.support.one_node import Call, Weight, integers, microsoft

TYPES = list(itertools.product([np.uint8, np.int8], repeat=2))
MATMULS = [
    ((1, 5), (5, 3)),
    ((2, 2051), (2051, 17)),
    ((151, 36), (36, 300)),
    ((2, 9, 22), (2, 22, 40)),
    ((3, 11, 64), (64, 64)),
    ((4, 12), (2, 12, 1)),
]
CONVS = [
    ((2, 3, 13, 14), (20, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
    ((1, 132, 5, 6), (70, 132, 3, 3), {"pads": [1, 0, 1, 2]}),
    ((1, 10, 9, 8), (6, 5, 3, 2), {"group": 2, "dilations": [2, 1], "pads": [1, 1, 1, 1]}),
    ((1, 4, 6, 6), (8, 2, 3, 3), {"group": 2}),
    ((2, 9, 7, 7), (5, 9, 1, 1), {"strides": [2, 2]}),
    ((2, 6, 19), (7, 6, 3), {"pads": [2, 1]}),
    ((1, 3, 4, 5, 6), (4, 3, 2, 3, 3), {"pads": [1] * 6}),
]
SPREADS = [(0, 8), (0, 60), (131, 4), (90, 20), (240, 9)]
DEPTHWISE = [
    ((2, 37, 13, 16), (37, 1, 3, 3), {"group": 37, "pads": [1] * 4}),
    ((1, 270, 9, 7), (270, 1, 5, 5), {"group": 270, "strides": [2, 2], "pads": [2] * 4}),
    ((1, 3, 8, 300), (6, 1, 2, 4), {"group": 3, "dilations": [2, 3], "strides": [1, 3]}),
    ((1, 48, 11, 30), (48, 1, 4, 4), {"group": 48, "dilations": [2, 2], "pads": [3] * 4}),
    ((2, 18, 40), (18, 1, 7), {"group": 18, "pads": [3, 0]}),
]


def conv_sums(x, w, window):
    return ReferenceEvaluator(helper.make_node("Conv", ["x", "w"], ["y"], **window)).run(None, {"x": x, "w": w})[0]


def calls():
    for index, (shapes, constant) in enumerate(itertools.product([*MATMULS, *CONVS], [True, False])):
        for a_type, b_type in TYPES[index // 2 % 2], TYPES[3 - index // 2 % 2]:
            a, b = integers(a_type, *shapes[0]), integers(b_type, *shapes[1])
            a_zero, b_zero = integers(a_type), integers(b_type)
            operands = a, Weight(b) if constant else b, Weight(a_zero), Weight(b_zero)
            if len(shapes) == 2:
                yield Call("MatMulInteger", *operands), exact_sums(a, b, a_zero, b_zero)
            else:
                sums = conv_sums(np.float64(a) - a_zero, np.float64(b) - b_zero, shapes[2])
                yield Call("ConvInteger", *operands, **shapes[2]), sums
    # Activations that are mostly near their zero point are summed in int16 without VNNI.
    for shapes, (zero, spread) in zip([*MATMULS[1:4], *CONVS[:3]] * 2, itertools.cycle(SPREADS)):
        noise = np.random.default_rng(zero).standard_t(3, shapes[0]) * spread
        a, b = np.uint8(np.clip(zero + noise, 0, 255)), integers(np.int8, *shapes[1])
        operands = a, Weight(b), Weight(np.uint8(zero))
        if len(shapes) == 2:
            yield Call("MatMulInteger", *operands), exact_sums(a, b, zero)
        else:
            yield Call("ConvInteger", *operands, **shapes[2]), conv_sums(np.float64(a) - zero, np.float64(b), shapes[2])
    # Only the first matrix is sampled, and the second has more outliers than there is room for.
    a, b = integers(np.uint8, 2, 140, 1024) * np.uint8([0, 1])[:, None, None], integers(np.int8, 2, 1024, 20)
    yield Call("MatMulInteger", a, b), exact_sums(a, b)
    # Two of these products overflow int16, and their sums are beyond float32.
    a, b = np.full((7, 4099), 255, np.uint8), np.tile(np.int8([-128, 127]), (4099, 9))
    yield Call("MatMulInteger", a, Weight(b)), exact_sums(a, b)
    yield Call("MatMulInteger", Weight(a), b), exact_sums(a, b)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = []
    for index, (call, sums) in enumerate(calls()):
        made.append(tmp_path_factory.mktemp(call.op))
        model = call.model(symbolic=index % 3 == 0 and index < 4 * len(MATMULS) and call.op == "MatMulInteger")
        model.graph.output[0].type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(np.int32))
        save(model, made[-1] / "model.onnx")
        write_data_set(made[-1], call.feed.values(), [np.int32(sums)])
    return made


def test_sums_are_exact(folders, isa):
    report = succeeded(tercel("test", *folders, "--provider=cpu", "--option=threads=2", "--rtol=0", "--atol=0"))
    assert report.endswith(f"{len(folders)} passed, 0 failed\n")
    for folder in folders[1], folders[-3], folders[-1]:
        (segment,) = tercel_json("inspect", folder / "model.onnx", "--provider=cpu")["plan"]["segments"]
        assert any(kernel["name"].endswith(f"_int8_{isa}") for kernel in segment["kernels"])


def test_depthwise_sums_are_exact(isa, tmp_path):
    pairs = [(integers(np.uint8, *image), integers(np.int8, *kernel), window) for image, kernel, window in DEPTHWISE]
    # The largest sums that this kernel takes.
    pairs.append((np.full((1, 2, 17, 33), 255, np.uint8), np.full((2, 1, 16, 32), -127, np.int8), {"group": 2}))
    folders = []
    for (x, w, window), zero in itertools.product(pairs, [0, 77]):
        inputs, constants = {"x": x} | ({"w": w} if zero else {}), {"zero": np.uint8(zero)} | ({} if zero else {"w": w})
        sums = np.int32(conv_sums(np.float64(x) - zero, np.float64(w), window))
        folders.append(tmp_path / str(len(folders)))
        Case([node("ConvInteger", ["x", "w", "zero"], ["y"], **window)], inputs, {"y": sums}, constants).write(
            folders[-1]
        )
    succeeded(tercel("test", *folders, "--provider=cpu", "--option=threads=2", "--rtol=0", "--atol=0"))
    for folder in folders[0], folders[1], folders[-2]:
        (segment,) = tercel_json("inspect", folder / "model.onnx", "--provider=cpu")["plan"]["segments"]
        assert f"depthwise_int8_{isa}" in [kernel["name"] for kernel in segment["kernels"]]


@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(131), np.int8(0), np.int8(-7)], ids=repr)
@pytest.mark.parametrize("scales", [[1], [0.5, 0.3, 3]], ids=len)
def test_quantising_rounds_ties_to_even_and_saturates(isa, scales, zero, tmp_path):
    x = np.float32([[*np.arange(-400, 400, 0.25), 1e30, -1e30, np.inf, -np.inf, 2**23 + 1]] * len(scales))
    scales, zeros = np.float32(scales), np.full(len(scales), zero)
    call = Call("QuantizeLinear", x, Weight(scales), Weight(zeros), axis=0, atol=0)
    call.check(tmp_path, "cpu", False, expected=[quantize(x, scales[:, None], zero)])


@pytest.mark.parametrize(("rows", "k", "block"), [(1, 4400, 32), (7, 200, 16), (150, 1100, 128), (5, 700, 256)])
@pytest.mark.parametrize(("level", "option"), [(0, "on"), (4, "on"), (4, "off")])
def test_accuracy_level_4_quantises_each_block_of_activations(isa, level, option, rows, k, block, tmp_path):
    call, expected = nibble_product(rows, k, block, level, level and option == "on" and isa != "portable")
    call.check(tmp_path, "cpu", False, f"--option=int8_activations={option}", expected=[expected])


@pytest.mark.parametrize(("rows", "level"), [(3, 0), (9, 4)])
def test_quantised_weights_keep_infinities(isa, rows, level, tmp_path):
    codes, x = integers(np.uint8, 70, 2, 16), np.ones((rows, 64), np.float32)
    x[0, 5], x[2, 40] = np.inf, -np.inf
    weights = np.stack([codes & 15, codes >> 4], -1).reshape(70, 64) - np.float32(8)
    operands = x, Weight(codes), Weight(np.ones((70, 2), np.float32))
    call = microsoft("MatMulNBits", *operands, K=64, N=70, bits=4, block_size=32, accuracy_level=level)
    with np.errstate(invalid="ignore"):
        call.check(tmp_path, "cpu", False, expected=[(x[:, None] * weights).sum(2)])


@pytest.mark.parametrize(("image", "kernel", "window"), CONVS)
def test_bfloat16_products_are_summed_in_float32(isa, image, kernel, window, tmp_path):
    x, w = (np.float32(integers(np.int8, *shape)) for shape in (image, kernel))  # which bfloat16 holds exactly
    Call("Conv", x, Weight(w), atol=0, **window).check(tmp_path, "cpu", False, "--precision=bf16", "--rtol=0")
    (segment,) = tercel_json("inspect", tmp_path / "model.onnx", "--provider=cpu", "--precision=bf16")["plan"][
        "segments"
    ]
    assert any("_bf16_" in kernel["name"] for kernel in segment["kernels"]) == (isa in ("amxfp16", "amx", "avx512bf16"))


@pytest.mark.parametrize(("image", "kernel", "window"), [*CONVS[:3], ((1, 40, 12, 13), (70, 40, 3, 3), {})])
def test_float16_weights_of_a_conv_stay_halves(isa, image, kernel, window, tmp_path):
    x, w = (np.float16(integers(np.int8, *shape) // 32) for shape in (image, kernel))
    sums = np.float16(conv_sums(np.float64(x), np.float64(w), window))
    Call("Conv", x, Weight(w), atol=0, **window).check(tmp_path, "cpu", False, "--rtol=0", expected=[sums])
    (segment,) = tercel_json("profile", tmp_path / "model.onnx", "--provider=cpu")["segments"]
    (conv,) = (kernel for kernel in segment["kernels"] if kernel["name"].startswith("conv"))
    assert [buffer["type"] for buffer in conv["buffers"] if buffer["kind"] == "weight"] == ["float16"]
