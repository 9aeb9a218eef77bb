"""The cases of operator_cases.py on each provider, and what their operators refuse."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import tercel
from tests.support import lavapipe, operator_cases, wgpu
from tests.support.harness import Case, gpu_backends, on_backend, succeeded
from tests.support.one_node import Call, Weight, normal
from tests.support.text_models import open_model, parse

SOFTWARE = {"vulkan": lavapipe, "webgpu": wgpu}


@pytest.mark.parametrize(
    "backend",
    [
        "cpu",
        "sm_90",
        *gpu_backends(),
        pytest.param("vulkan", marks=lavapipe.needs_lavapipe),
        pytest.param("webgpu", marks=wgpu.needs_wgpu),
    ],
)
@pytest.mark.parametrize("kind", operator_cases.KINDS)
def test_cases(kind, backend, tmp_path):
    folder = operator_cases.write(kind, tmp_path)
    if backend in SOFTWARE:
        SOFTWARE[backend].passes(folder, "--quiet")
    else:
        succeeded(on_backend(backend, "test", folder, "--quiet"))


@pytest.mark.parametrize("backend", ["cpu", "sm_90", *gpu_backends()])
def test_elu_of_every_negative_half_is_within_one_ulp(backend, tmp_path):
    x = -np.arange(0x7C01, dtype=np.uint16).view(np.float16)
    expected = np.expm1(x.astype(np.float64)).astype(np.float16)
    Case([helper.make_node("Elu", ["x"], ["y"])], {"x": x}, {"y": expected}).write(tmp_path)
    succeeded(on_backend(backend, "test", tmp_path, "--rtol=0.001", "--atol=0"))


def result_of(call):
    return open_model(call.model()).run(None, call.feed)[0]


BYTES = np.zeros(66, np.uint8)
REFUSALS = [
    *(
        (Call(op, normal(1, 2, 1, 9), kernel_shape=[2, 2], strides=[2, 2]), "does not fit")
        for op in ("MaxPool", "AveragePool", "LpPool")
    ),
    (Call("Conv", normal(1, 1, 2), Weight(normal(1, 1, 3))), "does not fit"),
    (Call("Crop", normal(1, 1, 4, 4), opset=7, border=[1, 1, 0, 0], scale=[4, 2]), "within the input"),
    (Call("ImageScaler", normal(1, 1, 4, 4), opset=7, bias=[1.0, 2.0]), "'bias' has 2"),
    (Call("Gemm", normal(2, 3, 4), normal(4, 5), opset=28), "rank 2"),
    (Call("SwiGLU", normal(2, 3), normal(2, 1), opset=28), "differ"),
    (Call("Pack", BYTES, opset=29, radix=2, group_size=63), "does not fit int64"),
    (Call("Unpack", BYTES, np.int64(500), opset=29, bits=3), "does not hold 500 codes"),
    (Call("DequantizePacked", BYTES, opset=29, format="gguf:q4_0", shape=[64]), "needs 36 bytes"),
    (Call("DequantizePacked", BYTES, opset=29, format="gguf:iq2_xxs", shape=[256]), "iq2_xxs"),
]


@pytest.mark.parametrize(("call", "words"), REFUSALS, ids=[call.op for call, _ in REFUSALS])
def test_refusals_name_the_cause(call, words):
    with pytest.raises(tercel.Error, match=words):
        result_of(call)


def test_the_hamming_window_changed_in_opset_29():
    firsts = [result_of(Call("HammingWindow", np.int32(8), opset=opset))[0] for opset in (28, 29)]
    np.testing.assert_allclose(firsts, [4 / 46, 0.08], rtol=1e-5)


def test_an_integer_gemm_scales_by_fractions():
    call = Call("Gemm", np.int32([[3, 5]]), np.int32([[1, 2], [4, -3]]), np.int32([1, 1]), alpha=0.5, beta=1.5)
    np.testing.assert_array_equal(result_of(call), np.int32([[13, -3]]), strict=True)


def test_empty_thresholds_count_as_left_out():
    boxes, scores = np.float32([[[0, 0, 1, 1], [0, 0, 1, 2], [5, 5, 6, 6]]]), np.float32([[[-1, -2, -3]]])
    call = Call("NonMaxSuppression", boxes, scores, np.int64([9]), np.float32([]), np.float32([]))
    assert result_of(call)[:, 2].tolist() == [0, 2]


def test_float6_passes_through_python_and_integer_fields():
    values = np.array([0.125, -7.5, 3, 1, -0.5], ml_dtypes.float6_e2m3fn)
    passed = result_of(Call("Cast", values, opset=28, to=TensorProto.FLOAT6E3M2))
    np.testing.assert_array_equal(passed, values.astype(np.float32).astype(ml_dtypes.float6_e3m2fn), strict=True)
    model = parse("g () => (float[5] y) { y = Cast<to = 1>(w) }", 28)
    weight = helper.make_tensor("w", TensorProto.FLOAT6E2M3, [5], values)
    assert len(weight.int32_data) == 5
    model.graph.initializer.append(weight)
    np.testing.assert_array_equal(open_model(model).run(None, {})[0], values.astype(np.float32))
