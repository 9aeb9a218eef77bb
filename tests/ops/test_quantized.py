"""Operators on quantised tensors."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support import integer_gemm
from tests.support.harness import gpu_backends
from tests.support.one_node import (
    INT4,
    RANDOM,
    Call,
    Weight,
    for_each,
    integers,
    microsoft,
    normal,
    on_each_backend,
    positive,
    reference,
)


def levels(scale, zero_point=120):
    return Weight(np.float32(scale)), Weight(np.uint8(zero_point))


def quantized(*shape, scale=0.0213, zero_point=120):
    return integers(np.uint8, *shape), *levels(scale, zero_point)


def weights(*shape):
    return Weight(integers(np.int8, *shape))


def block_weights():
    for bits, zero_points in itertools.product([2, 4, 8], [False, True]):
        inputs = normal(2, 3, 80), Weight(integers(np.uint8, 7, 3, 4 * bits)), Weight(positive(7, 3, scale=0.01))
        points = Weight(integers(np.uint8, 7, -(-3 * bits // 8))) if zero_points else None
        yield microsoft("MatMulNBits", *inputs, points, None, Weight(normal(7)), K=80, N=7, bits=bits, block_size=32)
    inputs = normal(1, 64), Weight(integers(np.uint8, 6, 4, 8)), Weight(positive(24, scale=0.1))
    yield microsoft("MatMulNBits", *inputs, Weight(positive(24, scale=8)), K=64, N=6, bits=4, block_size=16)
    yield microsoft("MatMulNBits", *inputs, None, Weight(integers(np.int32, 64, below=4)), K=64, N=6, block_size=16)
    for book in (0, 1):
        inputs = normal(3, 24), Weight(integers(np.uint8, 60)), Weight(positive(8))
        yield microsoft("MatMulBnb4", *inputs, K=24, N=5, block_size=16, quant_type=book)

    def gather(data, zero_points, **settings):
        inputs = Weight(data), np.int64([[4, 0], [-1, 2]]), Weight(positive(9, 4)), zero_points
        return microsoft("GatherBlockQuantized", *inputs, block_size=16, **settings)

    for bits in (4, 8):
        yield gather(integers(np.uint8, 9, 8 * bits), None, bits=bits)
        yield gather(integers(np.uint8, 9, 8 * bits), Weight(integers(np.uint8, 9, bits // 2)), bits=bits)
    for width, axis in [(64, 0), (57, 0), (64, 1)]:
        data, points = ((integers(np.int8, 9, count) // 16).astype(INT4) for count in (width, 4))
        yield gather(data, Weight(points), gather_axis=axis)
    beyond = np.int32([[4, 9], [-9, -10]])
    yield microsoft(
        "GatherBlockQuantized", Weight(integers(np.uint8, 9, 8)), beyond, Weight(positive(9, 1)), bits=2, block_size=32
    )
    for kind in (TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2, TensorProto.FLOAT4E2M1):
        data = Weight(normal(9, 32).astype(helper.tensor_dtype_to_np_dtype(kind)))
        for scales, block in [((9, 2), 16), ((1, 1), 0)]:
            yield microsoft("GatherBlockQuantized", data, beyond, Weight(positive(*scales)), block_size=block)


def products():
    scales, points = Weight(positive(6, scale=0.01)), Weight(integers(np.int8, 6, below=5))
    a, a_scale, a_point = quantized(3, 700)
    yield Call("MatMulInteger", a, weights(700, 6), a_point, points)
    yield microsoft("DynamicQuantizeMatMul", normal(2, 3, 700), weights(700, 6), scales, points, Weight(normal(6)))
    yield microsoft("MatMulIntegerToFloat", a, weights(700, 6), a_scale, scales, a_point, points, Weight(normal(6)))
    square = integers(np.uint8, 6, 20), weights(20, 6)
    yield microsoft("MatMulIntegerToFloat", *square, scales, a_scale, a_point)
    yield microsoft("MatMulIntegerToFloat", *square, scales, positive(6, 1, scale=0.01))
    operands = a, a_scale, a_point, weights(6, 700), scales, points, Weight(integers(np.int32, 6, below=9000))
    yield microsoft("QGemm", *operands, transB=1, alpha=0.5)
    yield microsoft("QGemm", *operands, *levels(0.7), transB=1)
    filters = weights(6, 70, 3, 3), scales, Weight(np.zeros(6, np.int8))
    bias = Weight(integers(np.int32, 6, below=9000))
    yield Call("QLinearConv", *quantized(1, 140, 5, 5), *filters, *levels(0.7), bias, group=2, pads=[1, 0, 1, 2])
    inputs = integers(np.uint8, 2, 5, 16), weights(16, 48), Weight(normal(48)), levels(0.01)[0], levels(0.01)[0]
    yield microsoft("QAttention", *inputs, np.int32([5, 3]), a_point, Weight(np.int8(0)), num_heads=2)


def wrapped():
    """Those that dequantise, apply a plain operator and quantise."""
    for op in ("QLinearAdd", "QLinearMul"):
        yield microsoft(op, *quantized(3, 8), *quantized(8, scale=0.0171), *levels(0.0397))
    yield microsoft("QLinearSigmoid", *quantized(3, 8), *levels(1 / 256, 0))
    yield microsoft("QLinearLeakyRelu", *quantized(3, 8), *levels(0.0171), alpha=0.2)
    for opset in (11, 13):
        call = microsoft("QLinearSoftmax", *quantized(2, 3, 4), *levels(1 / 256, 0), axis=1)
        yield call.with_attributes(opset=opset)
    for last in (0, 1):
        inputs = *quantized(2, 3, 5, 6), *levels(0.01713)
        yield microsoft("QLinearGlobalAveragePool", *inputs, channels_last=last)
        yield microsoft("QLinearAveragePool", *inputs, channels_last=last, kernel_shape=[2, 3], pads=[1, 1, 0, 1])
        overhanging = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 0, 0, 0], "ceil_mode": 1}
        for counted in (0, 1):
            yield microsoft("QLinearAveragePool", *inputs, channels_last=last, count_include_pad=counted, **overhanging)
    yield microsoft("QLinearConcat", *levels(0.0171), *quantized(2, 3), *quantized(2, 4, scale=0.0111), axis=-1)
    yield microsoft("QLinearWhere", normal(3, 4) > 0, *quantized(3, 4), *quantized(4, scale=0.0111), *levels(0.0171))


def recurrent():
    parameters = [Weight(positive(1, 24, scale=0.005)), Weight(np.zeros((1, 24), np.int8))]
    inputs = normal(4, 2, 7), weights(1, 7, 24), weights(1, 6, 24), Weight(normal(1, 48)), *[None] * 4
    yield microsoft("DynamicQuantizeLSTM", *inputs, *parameters, *parameters, hidden_size=6, outputs=3)


@on_each_backend
@for_each([*products(), *recurrent()])
def test_integer_gemm_agrees_with_exact_sums(call, backend, symbolic, tmp_path):
    call.check(tmp_path, backend, symbolic, expected=integer_gemm.expected_outputs(call))


@on_each_backend
@for_each([*block_weights(), *wrapped(), Call("DynamicQuantizeLinear", np.zeros(4, np.float32), outputs=3)])
def test_agrees_with_onnxruntime(call, backend, symbolic, tmp_path):
    call.check(tmp_path, backend, symbolic)


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
@pytest.mark.parametrize("backend", ["cpu", "sm_86", *gpu_backends()])
@pytest.mark.parametrize("op", ["MatMulInteger", "ConvInteger"])
def test_sums_beyond_float32_are_exact(op, backend, precision, tmp_path):
    a, b = (255 - integers(np.uint8, *shape, below=8) for shape in [(9, 1000), (1000, 10)])
    sums = (a.astype(np.int32) - 1) @ b.astype(np.int32)
    assert sums.min() > 2**25
    if op == "ConvInteger":
        a, b, sums = a.reshape(9, 250, 2, 2), b.T.reshape(10, 250, 2, 2), sums.reshape(9, 10, 1, 1)
    Call(op, a, Weight(b), np.uint8(1)).check(tmp_path, backend, False, f"--precision={precision}", expected=[sums])


@on_each_backend
@pytest.mark.parametrize(("bits", "packs_points"), list(itertools.product([2, 4, 8], [False, True])))
def test_weights_in_shuffled_blocks(bits, packs_points, backend, symbolic, tmp_path):
    """Against the schema's formula, because ONNX Runtime's CPU kernel refuses or misreads most of these."""

    def unpacked(data):
        return np.stack([data >> shift & 2**bits - 1 for shift in range(0, 8, bits)], -1).reshape(7, -1).astype("f")

    x, data, scales = normal(3, 80), integers(np.uint8, 7, 3, 4 * bits), positive(7, 3, scale=2.0**-bits)
    points = integers(np.uint8, 7, -(-3 * bits // 8)) if packs_points else positive(7, 3, scale=2 ** (bits - 1))
    blocks = RANDOM.permutation(np.arange(80, dtype=np.int32) // 32)
    dense = (unpacked(data)[:, :80] - (unpacked(points) if packs_points else points)[:, blocks]) * scales[:, blocks]
    call = microsoft(
        "MatMulNBits", x, *map(Weight, (data, scales, points, blocks)), K=80, N=7, bits=bits, block_size=32
    )
    call.check(tmp_path, backend, symbolic, expected=[x @ dense.T])


@pytest.mark.full
@on_each_backend
@pytest.mark.parametrize(("bits", "layout"), list(itertools.product([4, 8], [1, 2])))
def test_prepacked_weights(bits, layout, backend, symbolic, tmp_path):
    import torch
    from onnxruntime.quantization.cuda_quantizer import CudaQuantizer

    def product(quantized_weights, **layout):
        inputs = (Weight(tensor.numpy()) for tensor in quantized_weights)
        return microsoft("MatMulNBits", x, *inputs, K=192, N=64, bits=bits, block_size=64, **layout)

    x, dense = normal(3, 192), torch.from_numpy(normal(64, 192, scale=0.1))
    plain = product(
        CudaQuantizer.matmulnbits_blockwise_quantize(dense, bits, 64, abs_scales=True, flatten_qweight=False)
    )
    packed = CudaQuantizer.matmulnbits_prepacked_blockwise_quantize(dense, bits, 64, 70 + 10 * layout)
    expected = reference(plain.model()).run(None, plain.feed)
    product(packed, weight_prepacked=layout).check(tmp_path, backend, symbolic, expected=expected)


def test_the_reference_never_reaches_onnxruntimes_integer_gemm():
    exact, *others = products()
    np.testing.assert_array_equal(reference(exact.model()).run(None, exact.feed), integer_gemm.expected_outputs(exact))
    for call in [*others, *recurrent()]:
        with pytest.raises(ValueError, match=call.op):
            reference(call.model())
