"""Mixtures of experts, and the matmuls on weights that data selects."""

import json

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support.harness import gpu_backends, make_model, node, on_backend, port, save, succeeded, write_data_set
from tests.support.lavapipe import needs_lavapipe, passes
from tests.support.one_node import (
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

EXPERTS, HIDDEN, INNER = 4, 64, 32
GATED = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2, "normalize_routing_weights": 1}
FLOAT4 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3, E8M0 = (helper.tensor_dtype_to_np_dtype(kind) for kind in (TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E8M0))


def matrices(outputs, inputs):
    return normal(EXPERTS, outputs, inputs, scale=inputs**-0.5)


def biases(outputs):
    return Weight(normal(EXPERTS, outputs))


def dense(tokens, inner=INNER, held=Weight, **settings):
    wide = inner * (2 if settings.get("activation_type") == "swiglu" else 1)
    up, down = held(matrices(wide, HIDDEN)), held(matrices(HIDDEN, inner))
    routed = normal(1, tokens, HIDDEN), normal(tokens, EXPERTS)
    return microsoft("MoE", *routed, up, biases(wide), down, biases(HIDDEN), **settings)


def quantized(tokens, bits, block=0, zero_points=False, mixing=None, **settings):
    inputs, zeros = [normal(tokens, HIDDEN), normal(tokens, EXPERTS)], []
    for n, k in (2 * INNER, HIDDEN), (HIDDEN, INNER):
        blocks = (n, k // block) if block else (n,)
        scales = positive(EXPERTS, *blocks, scale=2.0 ** (-1 - bits))
        inputs += [Weight(integers(np.uint8, EXPERTS, n, k * bits // 8)), Weight(scales), biases(n)]
        packed = integers(np.uint8, EXPERTS, *blocks[:-1], -(-blocks[-1] * bits // 8))
        zeros.append(Weight(packed) if zero_points else None)
    settings = GATED | settings | ({"block_size": block} if block else {})
    return microsoft("QMoE", *inputs, None, None, None, *zeros, None, mixing, expert_weight_bits=bits, **settings)


def mixtures():
    yield dense(1, **GATED)
    yield dense(1, inner=20, activation_type="gelu")
    yield dense(9, **GATED, swiglu_limit=0.7, activation_alpha=1.702, activation_beta=1.0)
    yield dense(70, inner=20, activation_type="silu", k=3)
    yield dense(5, held=np.asarray, k=2)
    yield quantized(1, 4, 16, zero_points=True)
    yield quantized(2, 8)
    yield quantized(1, 2, 32)
    yield quantized(11, 4, 32)
    yield quantized(70, 4, zero_points=True)
    yield quantized(3, 4, 32, mixing=positive(3, EXPERTS))
    yield quantized(3, 4, 32, mixing=positive(3, EXPERTS), normalize_routing_weights=0)


@on_each_backend
@for_each(mixtures())
def test_agrees_with_onnx_runtime(call, backend, symbolic, tmp_path):
    call.check(tmp_path, backend, symbolic)


def mixture(x, logits, gate, linear, down, weigh=None):
    """Two experts for each token, with a SiLU gate."""
    y = np.zeros_like(x)
    for token, row in enumerate(x):
        order = np.argsort(-logits[token])
        ranked = logits[token, order]
        shares = weigh(ranked) if weigh else np.exp(ranked[:2]) / np.exp(ranked[:2]).sum()
        for expert, share in zip(order[:2], shares, strict=True):
            g = gate[expert] @ row
            y[token] += share * (down[expert] @ (g / (1 + np.exp(-g)) * (linear[expert] @ row)))
    return [y]


def sparse_mixer(ranked):
    near = [(top - ranked[i:]) <= 0.02 * np.maximum(abs(ranked[i:]), top) for i, top in enumerate(ranked[:2])]
    return [1 / np.exp(ranked[i:] - ranked[i])[near[i]].sum() for i in range(2)]


@on_each_backend
def test_separate_and_concatenated_gates(backend, symbolic, tmp_path):
    x, logits = normal(6, HIDDEN), 5 + normal(6, EXPERTS, scale=0.1)
    gate, linear, down = matrices(INNER, HIDDEN), matrices(INNER, HIDDEN), matrices(HIDDEN, INNER)
    weights = Weight(gate), None, Weight(down), None, Weight(linear)
    call = microsoft("MoE", x, logits, *weights, activation_type="silu", k=2, use_sparse_mixer=1)
    call.check(tmp_path, backend, symbolic, expected=mixture(x, logits, gate, linear, down, sparse_mixer))
    both = Weight(np.concatenate([gate, linear], 1))
    call = microsoft("MoE", x, logits, both, None, Weight(down), **GATED | {"swiglu_fusion": 2})
    call.check(tmp_path, backend, symbolic, expected=mixture(x, logits, gate, linear, down))


@on_each_backend
def test_quantised_experts_need_not_be_normalised(backend, symbolic, tmp_path):
    """ONNX Runtime's QMoE for the CPU ignores the attribute, but its MoE does not."""
    call = quantized(3, 8, normalize_routing_weights=0)
    up, up_scales, up_bias, down, down_scales, down_bias = call.weights.values()
    up, down = (up - np.float32(128)) * up_scales[..., None], (down - np.float32(128)) * down_scales[..., None]
    weights = map(Weight, (up, up_bias, down, down_bias))
    plain = microsoft("MoE", *call.feed.values(), *weights, **GATED | {"normalize_routing_weights": 0})
    call.check(tmp_path, backend, symbolic, expected=reference(plain.model()).run(None, plain.feed))


def nibbles(codes):
    return np.ascontiguousarray(codes[..., ::2] | codes[..., 1::2] << 4)


def narrow_floats(kind, n, k):
    """The weights and scales as the file has them, and their values."""
    if kind == "fp8":
        weights, scales = normal(EXPERTS, n, k).astype(E4M3), positive(EXPERTS, -(-n // 48), -(-k // 48), scale=0.1)
        return weights, scales, weights.astype(np.float32) * scales.repeat(48, 1).repeat(48, 2)[:, :n, :k]
    block, scale_type = (32, E8M0) if kind == "fp4" else (16, E4M3)
    codes, scales = integers(np.uint8, EXPERTS, n, k, below=16), positive(EXPERTS, n, k // block, scale=0.05)
    scales = scales.astype(scale_type)
    return nibbles(codes.swapaxes(1, 2)), scales, FLOAT4[codes] * scales.astype(np.float32).repeat(block, 2)


@on_each_backend
@pytest.mark.parametrize("kind", ["fp4", "nvfp4", "fp8"])
def test_experts_of_narrow_floats(kind, backend, symbolic, tmp_path):
    x, logits = normal(2, HIDDEN), normal(2, EXPERTS)
    (*fc1, up), (*fc2, down) = narrow_floats(kind, 2 * INNER, HIDDEN), narrow_floats(kind, HIDDEN, INNER)
    inputs, settings = [x, logits, *map(Weight, fc1), None, *map(Weight, fc2)], {"block_size": 48}
    if kind != "fp8":
        whole, settings = positive(2, EXPERTS), {}
        inputs += [None] * 8 + [Weight(whole[0]), Weight(whole[1])]
        up, down = up * whole[0, :, None, None], down * whole[1, :, None, None]
    call = microsoft("QMoE", *inputs, quant_type=kind, **GATED, **settings)
    call.check(tmp_path, backend, symbolic, expected=mixture(x, logits, up[:, ::2], up[:, 1::2], down))


@on_each_backend
def test_matmuls_on_narrow_floats(backend, symbolic, tmp_path):
    x, bias, scales = normal(3, 40), normal(24), positive(24, 3)
    weights, step = normal(24, 40).astype(E4M3), np.float32(0.03)
    inputs = x, Weight(weights), Weight(scales), Weight(step), Weight(bias)
    values = weights.astype(np.float32) * scales.repeat(16, 1)[:, :40]
    expected = (x / step).astype(E4M3).astype(np.float32) * step @ values.T + bias
    call = microsoft("MatMulBlockQuantizedFp8Weight", *inputs, block_size=16)
    call.check(tmp_path, backend, symbolic, expected=[expected])
    codes, scales = integers(np.uint8, 24, 40, below=16), scales.astype(E4M3)
    inputs = x, Weight(nibbles(codes)), Weight(scales.view(np.uint8)), Weight(step), None, Weight(bias)
    values = FLOAT4[codes] * scales.astype(np.float32).repeat(16, 1)[:, :40] * step
    call = microsoft("MatMulBlockQuantizedFp4Weight", *inputs)
    call.check(tmp_path, backend, symbolic, expected=[x @ values.T + bias])


def gathered_matmul(folder, x, table, indices):
    nodes = [node("Gather", ["table", "indices"], ["w"], name="choose"), node("MatMul", ["x", "w"], ["y"])]
    y = x @ table.take(indices, 0, mode="wrap")
    model = make_model(nodes, [port("x", x), port("indices", indices)], [port("y", y)], {"table": table}, 21)
    save(model, folder / "model.onnx")
    write_data_set(folder, [x, indices], [y])


def plan_of(backend, folder):
    return json.loads(succeeded(on_backend(backend, "inspect", folder / "model.onnx", "--json")))["plan"]


@pytest.mark.parametrize("backend", ["cpu", "sm_90", *gpu_backends()])
@pytest.mark.parametrize(("rows", "indices"), [(1, [-1, 0]), (37, [[2], [3]]), (3, 1), (1, [0, 3, 3, 3] * 5)])
def test_gathered_weights_are_read_in_place(backend, rows, indices, tmp_path):
    indices, table = np.int64(indices), matrices(136, 250)
    gathered_matmul(tmp_path, normal(*indices.shape, rows, 136), table, indices)
    assert succeeded(on_backend(backend, "test", tmp_path, "--atol=2e-5")).endswith("1 passed, 0 failed\n")
    assert plan_of(backend, tmp_path)["arena_bytes"] < min(indices.size, 2) * table[0].nbytes


@pytest.mark.parametrize("backend", ["cpu", "sm_86", *gpu_backends()])
@pytest.mark.parametrize("count", [2, 20])
def test_an_expert_out_of_range_is_reported(backend, count, tmp_path):
    gathered_matmul(tmp_path, normal(count, 1, 32), matrices(32, 32), np.int64([1, EXPERTS] * (count // 2)))
    result = on_backend(backend, "test", tmp_path)
    assert result.returncode
    assert "choose" in result.stdout + result.stderr


@on_each_backend
def test_grouped_matmul_on_constants(backend, symbolic, tmp_path):
    x, table, groups = normal(30, 32), matrices(24, 32), integers(np.int64, 30, 2, below=EXPERTS)
    call = Call("GroupedMatMul", x, Weight(table), groups, opset=29, transB=1)
    call.check(tmp_path, backend, symbolic, expected=[np.einsum("tk,tsnk->tsn", x, table[groups])])


@pytest.mark.parametrize("backend", ["sm_86", "sm_90", *gpu_backends()])
@pytest.mark.parametrize("tokens", [1, 9, 70])
def test_experts_on_tensor_cores(backend, tokens, tmp_path):
    for call in quantized(tokens, 4, 32, zero_points=True), dense(tokens, **GATED):
        call.atol = 2e-2
        call.check(tmp_path, backend, False, "--precision=fp16")


@pytest.mark.parametrize("backend", ["cpu", "sm_90"])
@pytest.mark.parametrize("prepacked", [0, 1])
def test_experts_stay_quantised(backend, prepacked, tmp_path):
    packed = [Weight(integers(np.uint8, EXPERTS, n, 64)) for n in (256, 128)]
    scales = [Weight(positive(EXPERTS, n, 2)) for n in (256, 128)]
    inputs = normal(1, 128), normal(1, EXPERTS), packed[0], scales[0], None, packed[1], scales[1]
    call = microsoft("QMoE", *inputs, block_size=64, weights_prepacked=prepacked, **GATED)
    model = call.model()
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT
    save(model, tmp_path / "model.onnx")
    assert plan_of(backend, tmp_path)["weight_bytes"] < 1.1 * sum(x.nbytes for x in call.weights.values())


@pytest.mark.parametrize("backend", ["cpu", "sm_90", *gpu_backends()])
def test_weights_dequantised_after_the_gather_stay_quantised(backend, tmp_path):
    x, indices = normal(3, 1, 128), np.int32([3, 0, 3])
    weights = {"codes": integers(np.int8, EXPERTS, 128, 128), "scales": positive(EXPERTS, 128, 1, scale=1e-3)}
    nodes = [
        *(node("Gather", [name, "indices"], [f"own_{name}"]) for name in weights),
        node("Cast", ["own_codes"], ["values"], to=TensorProto.FLOAT),
        node("Mul", ["values", "own_scales"], ["rows"]),
        node("Transpose", ["rows"], ["w"], perm=[0, 2, 1]),
        node("MatMul", ["x", "w"], ["y"]),
    ]
    y = x @ (weights["codes"] * weights["scales"])[indices].swapaxes(1, 2)
    save(
        make_model(nodes, [port("x", x), port("indices", indices)], [port("y", y)], weights, 21),
        tmp_path / "model.onnx",
    )
    write_data_set(tmp_path, [x, indices], [y])
    assert succeeded(on_backend(backend, "test", tmp_path, "--atol=2e-5")).endswith("1 passed, 0 failed\n")
    plan = plan_of(backend, tmp_path)
    assert plan["weight_bytes"] + plan["arena_bytes"] < 1.2 * weights["codes"].nbytes


@needs_lavapipe
@pytest.mark.full
@pytest.mark.parametrize("tokens", [1, 70])
def test_experts_on_vulkan(tokens, tmp_path):
    quantized(tokens, 4, 32, zero_points=True).check(tmp_path, "cpu", False)
    passes(tmp_path, "--atol=2e-5")
    passes(tmp_path, "--precision=fp16", "--atol=2e-2")
