"""Maps and reductions along an odd or open last axis access memory in full vectors or whole lines, and are right."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.support import product_cases
from tests.support.harness import gpu_backends, on_backend, slow, succeeded
from tests.support.product_cases import node, normal

OPEN = [(270, 2051), (3, 1), (9, 7), (8, 17), (9, 31), (11, 40), (5, 4099)]


def runs(shapes, dtype=np.float32, **others):
    """Each of `others` makes another input from the shape of x."""
    return [
        {"x": normal(*shape).astype(dtype)} | {name: make(*shape) for name, make in others.items()} for shape in shapes
    ]


def of_halves(shapes, *nodes, constants=None, **others):
    widened = node("Cast", ["x"], ["f"], to=TensorProto.FLOAT)
    return [widened, *nodes], runs(shapes, np.float16, **others), constants or {}


def masked_softmax(shapes):
    nodes = node("Where", ["seen", "f", "low"], ["s"]), node("Softmax", ["s"], ["y"])
    return of_halves(shapes, *nodes, constants={"low": np.float32(-30)}, seen=lambda _, n: np.arange(n) % 3 != 1)


CASES = {
    "bias": of_halves([(270, 2051)], node("Add", ["f", "bias"], ["y"]), constants={"bias": normal(2051)}),
    "flat": of_halves([(550001,), (1,), (23,)], node("Abs", ["f"], ["y"])),
    "open_scales": of_halves(
        OPEN,
        node("Mul", ["f", "scale"], ["m"]),
        node("Add", ["m", "shift"], ["y"]),
        scale=lambda rows, _: normal(rows, 1),
        shift=lambda _, n: normal(n),
    ),
    "wide_and_narrow_integers": (
        [
            node("Cast", ["wide"], ["a"], to=TensorProto.FLOAT),
            node("Cast", ["narrow"], ["b"], to=TensorProto.FLOAT),
            node("Sum", ["x", "a", "b"], ["y"]),
        ],
        runs(OPEN, wide=lambda _, n: np.arange(n) - 9, narrow=lambda _, n: (np.arange(n) * 7).astype(np.int8)),
        {},
    ),
    "slice": of_halves(
        [(270, 2060)],
        node("Slice", ["f", "start", "end", "axis"], ["y"]),
        constants={"start": np.int64([3]), "end": np.int64([2056]), "axis": np.int64([1])},
    ),
    "softmax_of_a_cluster": masked_softmax([(64, 40001)]),
    "short_softmax": masked_softmax([(2200, 257)]),
    "open_softmax": masked_softmax(OPEN),
    "norm": ([node("LayerNormalization", ["x", "gain"], ["y"])], runs([(300, 1001)]), {"gain": normal(1001)}),
    "open_maximum": of_halves(OPEN, node("ReduceMax", ["f", "axis"], ["y"]), constants={"axis": np.int64([1])}),
}


TRANSPOSES = {
    "odd_transpose": of_halves(
        [(2, 37, 133)], node("Sin", ["f"], ["s"]), node("Transpose", ["s"], ["y"], perm=[0, 2, 1])
    ),
    "open_transpose": of_halves([(70, 65), (1, 3), (33, 200)], node("Transpose", ["f"], ["y"])),
}


@pytest.mark.parametrize("backend", ["sm_90", slow("sm_75"), slow("plain_32"), *gpu_backends()])
@pytest.mark.parametrize("name", CASES | TRANSPOSES)
def test_results_agree_with_the_reference(tmp_path, name, backend):
    product_cases.write(tmp_path, *(CASES | TRANSPOSES)[name])
    succeeded(on_backend(backend, "test", tmp_path, "--relative-l2=1e-6"))


@pytest.mark.parametrize("backend", ["sm_90", *gpu_backends()])
@pytest.mark.parametrize("extreme", ["ReduceMax", "ReduceMin"])
def test_any_and_all_are_reduced_in_32_bits(tmp_path, extreme, backend):
    nodes = [node("Cast", ["x"], ["wide"], to=TensorProto.INT64), node(extreme, ["wide", "axis"], ["found"])]
    nodes += [node("Cast", ["found"], ["y"], to=TensorProto.FLOAT)]
    x = np.arange(40001) >= np.array([[0], [1], [40000], [40001]])
    product_cases.write(tmp_path, nodes, [{"x": x}], {"axis": np.int64([1])})
    succeeded(on_backend(backend, "test", tmp_path))
    assert "int64 reduce" not in succeeded(on_backend(backend, "inspect", tmp_path / "model.onnx", "--code"))


@pytest.mark.parametrize("name", CASES | TRANSPOSES)
def test_accesses_are_full_vectors_or_staged(tmp_path, name):
    nodes, feeds, constants = (CASES | TRANSPOSES)[name]
    product_cases.write(tmp_path, nodes, feeds[:1], constants)
    assert ("bytes=16" if name in CASES else " barrier") in succeeded(
        on_backend("sm_90", "inspect", tmp_path / "model.onnx", "--code")
    )


@pytest.mark.parametrize("backend", ["sm_90", *gpu_backends()])
@pytest.mark.parametrize(("channels", "sign"), [(12, "bytes=16"), (17, " barrier"), (48, "bytes=16")])
def test_a_large_image_of_few_channels_is_transposed_in_tiles(tmp_path, channels, sign, backend):
    pixels = 2**19 // channels // 4 * 4 + 4
    product_cases.write(tmp_path, [node("Transpose", ["x"], ["y"])], runs([(pixels, channels)]), {})
    succeeded(on_backend(backend, "test", tmp_path, "--rtol=0", "--atol=0"))
    code = succeeded(on_backend("sm_90", "inspect", tmp_path / "model.onnx", "--code"))
    assert any(sign in line and " store" not in line for line in code.splitlines())
