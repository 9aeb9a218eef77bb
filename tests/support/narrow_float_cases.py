"""Products of float8 and float4 tensors, whose values and scales are such that every sum is exact.

Usage: python -m tests.support.narrow_float_cases DIR. numpy computes the expected results.
"""

import sys
from pathlib import Path

import ml_dtypes
import numpy as np

from tests.support.harness import Case, node

E4M3, E5M2, E2M1, E8M0 = (
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e5m2,
    ml_dtypes.float4_e2m1fn,
    ml_dtypes.float8_e8m0fnu,
)
OPSET = 24
random = np.random.default_rng(0)


def levels(*shape):
    return random.choice([-2, -1, 0, 0, 1, 2], shape).astype(np.float32)


def powers(*shape):
    return random.choice([0.5, 1, 2], shape).astype(np.float32)


def rounded(name, source):
    """Nodes that quantise and dequantise with the constants of this name."""
    rule = [f"{name}_scale", f"{name}_zero"]
    return [
        node("QuantizeLinear", [source, *rule], [f"{name}_codes"]),
        node("DequantizeLinear", [f"{name}_codes", *rule], [name]),
    ]


def rule(name, scale, element, real=np.float32):
    return {f"{name}_scale": np.asarray(scale, real), f"{name}_zero": np.zeros(np.shape(scale), element)}


def dequantized(name, **attributes):
    return node("DequantizeLinear", [f"{name}_codes", f"{name}_scale", f"{name}_zero"], [name], **attributes)


def linear(rows, depth, columns, left=E4M3, right=E4M3, real=np.float32, requantizes=False):
    """The input needs rounding, and the weights have a scale for each column."""
    x, w, scales = levels(rows, depth), levels(depth, columns), powers(columns)
    nodes = [*rounded("a", "x"), dequantized("w", axis=1), node("MatMul", ["a", "w"], ["p" if requantizes else "y"])]
    constants = {"w_codes": w.astype(right), **rule("w", scales, right, real), **rule("a", 0.25, left, real)}
    y = x @ w * scales
    if requantizes:
        nodes += [node("Relu", ["p"], ["r"]), *rounded("q", "r"), node("MatMul", ["q", "v_real"], ["y"])]
        nodes.insert(0, node("Cast", ["v"], ["v_real"], to=1 if real == np.float32 else 10))
        v = np.eye(columns, dtype=np.float32)[::-1]
        constants |= {"v": v.astype(E4M3), **rule("q", 0.125, E4M3, real)}
        y = np.clip(8 * y, 0, 448).astype(E4M3).astype(np.float32) / 8 @ v
    return Case(nodes, {"x": (x * 1.01).astype(real)}, {"y": y.astype(real)}, constants, OPSET)


def siblings(rows, depth, columns):
    """Two products of one input, whose sums would overflow float16 before they are scaled."""
    x, constants, nodes, outputs = levels(rows, depth), rule("a", 2**-7, E4M3), rounded("a", "x"), {}
    for name in "uv":
        w = levels(depth, columns)
        constants |= {f"{name}_codes": (w * 128).astype(E4M3), **rule(name, 2**-7, E4M3)}
        nodes += [dequantized(name), node("MatMul", ["a", name], [f"y{name}"])]
        outputs[f"y{name}"] = x @ w
    return Case(nodes, {"x": x}, outputs, constants, OPSET)


def batched(batch, rows, depth, columns):
    x, w = levels(batch, rows, depth), levels(batch, depth, columns)
    nodes = [*rounded("a", "x"), *rounded("b", "w"), node("MatMul", ["a", "b"], ["y"])]
    return Case(nodes, {"x": x, "w": w}, {"y": x @ w}, rule("a", 0.5, E4M3) | rule("b", 2, E4M3), OPSET)


def conv(channels, side, filters):
    x, w, scales = levels(1, channels, side, side), levels(filters, channels, 3, 3), powers(filters)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x[0], [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))
    y = np.einsum("cyxij,ocij,o->oyx", windows, w, scales)[None]
    nodes = [*rounded("a", "x"), dequantized("w", axis=0), node("Conv", ["a", "w"], ["y"], pads=[1] * 4)]
    constants = {"w_codes": w.astype(E4M3), **rule("w", scales, E4M3), **rule("a", 0.5, E4M3)}
    return Case(nodes, {"x": x}, {"y": y}, constants, OPSET)


def every_code(element, rows):
    """Each row of the input picks one row of weights, which hold every finite value."""
    values = np.arange(16 if element == E2M1 else 256, dtype=np.uint8).view(element)
    w = np.resize(values[np.isfinite(values.astype(np.float32))], 64 * 272).reshape(64, 272)
    x = np.eye(64, dtype=np.float32)[random.permutation(64)[:rows]]
    nodes = [dequantized("w"), node("MatMul", ["x", "w"], ["y"])]
    return Case(nodes, {"x": x}, {"y": x @ w.astype(np.float32)}, {"w_codes": w, **rule("w", 1, element)}, OPSET)


def block_scaled(rows, depth, columns, element, scale, quantizes=True):
    """MXFP8 and MXFP4 have powers of two for blocks of 32. NVFP4 has float8 for blocks of 16, and one more scale."""
    block, blocks = (32, -(-depth // 32)) if scale == E8M0 else (16, -(-depth // 16))
    x, x_scales, w, w_scales = (
        levels(rows, depth),
        powers(rows, blocks),
        levels(columns, depth),
        powers(columns, blocks),
    )
    real_x, real_w = (v * s.repeat(block, 1)[:, :depth] for v, s in ((x, x_scales), (w, w_scales)))
    settings, overall = {"axis": 1, "block_size": block}, 1 if scale == E8M0 else 0.25
    constants = {"w_codes": w.astype(element), "w_blocks": (w_scales / overall).astype(scale)}
    inputs, nodes = {"x": real_x}, []
    for name in "wa" if quantizes else "w":
        if scale == E8M0:
            nodes.append(node("Cast", [f"{name}_blocks"], [f"{name}_scale"], to=1))
        else:
            nodes.append(node("DequantizeLinear", [f"{name}_blocks", "overall"], [f"{name}_scale"]))
            constants["overall"] = np.float32(overall)
    nodes.append(node("DequantizeLinear", ["w_codes", "w_scale"], ["w"], **settings))
    if quantizes:
        inputs["a_blocks"] = (x_scales / overall).astype(scale)
        code = {E4M3: 17, E5M2: 19, E2M1: 23}[element]
        nodes.append(node("QuantizeLinear", ["x", "a_scale"], ["a_codes"], output_dtype=code, **settings))
        nodes.append(node("DequantizeLinear", ["a_codes", "a_scale"], ["a"], **settings))
    nodes.append(node("Gemm", ["a" if quantizes else "x", "w"], ["y"], transB=1))
    return Case(nodes, inputs, {"y": real_x @ real_w.T}, constants, OPSET)


def dynamically_quantized(element, overall=2**-9, **attributes):
    """Nodes that take x to a and back, as NVIDIA's Model Optimizer writes MXFP8 and NVFP4, and their constants."""
    if element == E4M3:
        settings = {"domain": "trt", "axis": -1, "block_size": 32} | attributes
        return [
            node("TRT_MXFP8DynamicQuantize", ["x"], ["a_codes", "a_blocks"], output_dtype=17, **settings),
            node("TRT_MXFP8DequantizeLinear", ["a_codes", "a_blocks"], ["a"], output_dtype=1, **settings),
        ], {}
    settings, results = {"axis": -1, "block_size": 16} | attributes, ["a_codes", "a_blocks"]
    return [
        node("TRT_FP4DynamicQuantize", ["x", "a_overall"], results, domain="trt", scale_type=17, **settings),
        node("DequantizeLinear", ["a_blocks", "a_overall"], ["a_scale"]),
        node("DequantizeLinear", ["a_codes", "a_scale"], ["a"], **settings),
    ], {"a_overall": np.float32(overall)}


def dynamic_rounding(element, shape, axis):
    """Blocks of many magnitudes: of zeros, too small for a scale of float8, and too large for one."""
    block, overall = (32, 1) if element == E4M3 else (16, 2**-9)
    x = (random.standard_normal(shape) * 2.0 ** random.integers(-24, 6, (shape[0], 1, 1))).astype(np.float32)
    x[0] = 0
    lines = np.moveaxis(x, axis, -1)
    length = lines.shape[-1]
    blocks = np.pad(lines, [(0, 0), (0, 0), (0, -length % block)]).reshape(*lines.shape[:2], -1, block)
    top = np.float32(ml_dtypes.finfo(element).max)
    step = abs(blocks).max(-1, keepdims=True) / top
    if element == E4M3:
        step = np.exp2(np.ceil(np.log2(np.maximum(step, 2.0**-127), dtype=np.float64))).astype(np.float32)
    else:
        step = np.minimum(step / overall, 448).astype(E4M3).astype(np.float32) * np.float32(overall)
    values = np.clip(blocks / np.where(step == 0, 1, step), -top, top).astype(element).astype(np.float32) * step
    nodes, constants = dynamically_quantized(element, overall, axis=axis)
    a = np.moveaxis(values.reshape(*lines.shape[:2], -1)[..., :length], -1, axis)
    return Case(nodes, {"x": x}, {"a": a}, constants, OPSET)


def dynamic_linear(rows, depth, columns, element):
    """Each block of the input has a 6 times a power of two, so that its scale holds it exactly."""
    case = block_scaled(rows, depth, columns, element, E8M0 if element == E4M3 else E4M3, quantizes=False)
    block = 32 if element == E4M3 else 16
    x = levels(2, rows, depth)
    x[..., ::block] = 6
    x *= powers(2, rows, depth // block).repeat(block, -1)
    scales = case.constants["w_blocks"].astype(np.float32) * case.constants.get("overall", 1)
    y = x @ (case.constants["w_codes"].astype(np.float32) * scales.repeat(block, 1)).T
    nodes, constants = dynamically_quantized(element, 2**-6)
    if element == E4M3:
        case.constants["w_blocks"] = case.constants["w_blocks"].view(np.uint8)
        settings = {"domain": "trt", "axis": -1, "block_size": 32, "output_dtype": 1}
        nodes.append(node("TRT_MXFP8DequantizeLinear", ["w_codes", "w_blocks"], ["w"], **settings))
    else:
        nodes += case.nodes[:2]
    nodes += [node("Transpose", ["w"], ["columns"]), node("MatMul", ["a", "columns"], ["y"])]
    return Case(nodes, {"x": x}, {"y": y}, case.constants | constants, OPSET)


def linear_in_trt_domain(prefix):
    """The exporter's own nodes have a prefix and no zero point. Its later steps rename them, and keep the domain."""
    case = linear(70, 128, 64)
    for member in case.nodes[:-1]:
        member.domain, member.op_type = "trt", prefix + member.op_type
        if prefix:
            del member.input[2]
    return case


def pair_cases():
    return {
        "linear": linear(130, 384, 128),
        "linear_ragged": linear(37, 200, 45),
        "linear_one_row": linear(1, 256, 64),
        "linear_e5m2": linear(70, 128, 64, E5M2, E5M2),
        "linear_half": linear(70, 128, 64, real=np.float16),
        "linear_requantized": linear(70, 128, 64, requantizes=True),
        "linear_requantized_half": linear(70, 128, 64, real=np.float16, requantizes=True),
        "linear_trt": linear_in_trt_domain(""),
        "linear_trt_fp8": linear_in_trt_domain("TRT_FP8"),
        "siblings": siblings(40, 128, 64),
        "batched": batched(3, 40, 64, 48),
        "conv": conv(32, 9, 40),
    }


def weight_cases():
    formats = {"e4m3": E4M3, "e5m2": E5M2, "e2m1": E2M1}
    return {f"{name}_by_{rows}": every_code(element, rows) for name, element in formats.items() for rows in (1, 64)} | {
        "mixed_pair": linear(70, 128, 64, E5M2, E4M3),
        "nvfp4_weights": block_scaled(3, 256, 48, E2M1, E4M3, quantizes=False),
        "mxfp4_weights": block_scaled(70, 256, 48, E2M1, E8M0, quantizes=False),
    }


def block_cases():
    formats = {"mxfp8": (E4M3, E8M0), "mxfp4": (E2M1, E8M0), "nvfp4": (E2M1, E4M3)}
    sizes = {"": (130, 1280, 128), "_ragged": (37, 352, 45)}
    cases = {name + end: block_scaled(*size, *form) for name, form in formats.items() for end, size in sizes.items()}
    cases |= {"mxfp8_dynamic": dynamic_linear(35, 256, 48, E4M3), "nvfp4_dynamic": dynamic_linear(35, 256, 48, E2M1)}
    return cases | {"mxfp8_e5m2": block_scaled(70, 128, 64, E5M2, E8M0)}


if __name__ == "__main__":
    for case_name, case in (pair_cases() | weight_cases() | block_cases()).items():
        case.write(Path(sys.argv[1]) / case_name)
