"""Expected values for the operators that multiply 8-bit integers, with the sums taken exactly by numpy.

ONNX Runtime's integer GEMM depends on the processor: it saturates on AVX2, and has given wrong sums on AMX. Each
function here takes the inputs and attributes of the operator that ORACLES maps to it.
"""

import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator


def exact_sums(a, b, a_zero=0, b_zero=0):
    return (a.astype(np.int64) - a_zero) @ (b.astype(np.int64) - b_zero)


def quantize(x, scale, zero):
    limits = np.iinfo(zero.dtype)
    return np.clip(np.rint(x / scale) + zero, limits.min, limits.max).astype(zero.dtype)


def matmul_integer_to_float(a, b, a_scale, b_scale, a_zero=0, b_zero=0, bias=0):
    return np.float32(exact_sums(a, b, a_zero, b_zero) * (a_scale * b_scale) + bias)


def dynamic_quantize_matmul(x, b, b_scale, b_zero=0, bias=0):
    low, high = np.minimum(x.min(), 0), np.maximum(x.max(), 0)
    scale = (high - low) / 255 if high > low else np.float32(1)
    zero = np.uint8(np.rint(-low / scale))
    return matmul_integer_to_float(quantize(x, scale, zero), b, scale, b_scale, zero, b_zero, bias)


def qgemm(a, a_scale, a_zero, b, b_scale, b_zero, bias, y_scale=None, y_zero=None, transB=0, alpha=1.0):
    y = (exact_sums(a, b.T if transB else b, a_zero, b_zero) + bias) * (alpha * a_scale * b_scale)
    return np.float32(y) if y_scale is None else quantize(y, y_scale, y_zero)


def qlinear_conv(x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias, **window):
    """In two dimensions. The sums are far too small for float64 to round them."""
    operands = {"x": np.float64(x) - x_zero, "w": np.float64(w) - w_zero.reshape(-1, 1, 1, 1), "b": np.float64(bias)}
    (sums,) = ReferenceEvaluator(helper.make_node("Conv", operands, ["y"], **window)).run(None, operands)
    return quantize(sums * (x_scale * w_scale).reshape(-1, 1, 1), y_scale, y_zero)


def qattention(x, w, bias, x_scale, w_scale, lengths, x_zero, w_zero, num_heads):
    batch, length, _ = x.shape
    packed = matmul_integer_to_float(x, w, x_scale, w_scale, x_zero, w_zero, bias)
    q, k, v = np.float64(packed).reshape(batch, length, 3, num_heads, -1).transpose(2, 0, 3, 1, 4)
    is_valid = np.arange(length) < lengths[:, None, None, None]
    weights = np.exp(q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3])) * is_valid
    return np.float32(weights @ v / weights.sum(3, keepdims=True)).swapaxes(1, 2).reshape(batch, length, -1)


def dynamic_quantize_lstm(x, w, r, bias, lengths, h, c, peepholes, w_scale, w_zero, r_scale, r_zero, hidden_size):
    """Forwards from a zero state. The whole input is quantised at once, and the hidden state at each step."""
    assert lengths is h is c is peepholes is None
    h = c = np.zeros((x.shape[1], hidden_size), np.float32)
    outputs = []
    for row in dynamic_quantize_matmul(x, w[0], w_scale, w_zero, bias.reshape(2, -1).sum(0)):
        gates = dynamic_quantize_matmul(h, r[0], r_scale, r_zero, row)
        (admit, emit, keep, _), cell = np.split(1 / (1 + np.exp(-gates)), 4, 1), np.tanh(gates[:, 3 * hidden_size :])
        c = keep * c + admit * cell
        h = emit * np.tanh(c)
        outputs.append(h)
    return [np.stack(outputs)[:, None], h[None], c[None]]


ORACLES = {
    "MatMulInteger": lambda *operands: np.int32(exact_sums(*operands)),
    "MatMulIntegerToFloat": matmul_integer_to_float,
    "DynamicQuantizeMatMul": dynamic_quantize_matmul,
    "QGemm": qgemm,
    "QLinearConv": qlinear_conv,
    "QAttention": qattention,
    "DynamicQuantizeLSTM": dynamic_quantize_lstm,
}


def expected_outputs(call):
    """For a one_node.Call."""
    inputs = [(call.feed | call.weights).get(name) for name in call.node.input]
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in call.node.attribute}
    outputs = ORACLES[call.op](*inputs, **attributes)
    return outputs if isinstance(outputs, list) else [outputs]
