"""Every main loop and tiling of matmul and conv is exact on small whole numbers, and fused attention is close."""

import re

import numpy as np
import pytest
from onnx import TensorProto

from tests.support import product_cases
from tests.support.harness import gpu_backends, on_backend, slow, succeeded, tercel_json

PRODUCTS = ("linear", "gated", "matmul", "conv", "transposed")
EXACT = {name: case for name, case in product_cases.exact_cases().items() if name.startswith(PRODUCTS)}
CLOSE = {name: case for name, case in product_cases.close_cases().items() if name.startswith(("attention", "decoder"))}
SETTINGS = [
    ("sm_50", "fp32"),
    ("sm_75", "fp16"),
    ("sm_90", "fp16"),
    ("sm_90", "fp32"),
    slow("sm_86", "fp16"),
    slow("sm_90", "tf32"),
    slow("cpu", "fp32"),
    *((backend, precision) for backend in gpu_backends() for precision in ("fp32", "tf32", "fp16")),
]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    root = tmp_path_factory.mktemp("products")
    for kind, group in (("exact", EXACT), ("close", CLOSE)):
        for name, case in group.items():
            product_cases.write(root / kind / name, *case)
    return root


@pytest.mark.parametrize(("backend", "precision"), SETTINGS)
def test_products_are_exact(cases, backend, precision):
    succeeded(on_backend(backend, "test", cases / "exact", f"--precision={precision}", "--rtol=0", "--atol=0"))


@pytest.mark.parametrize("rank", [2, 13, *map(slow, (5, 8, 21, 34, 55))])
@pytest.mark.parametrize("backend", ["sm_86", "sm_90", *gpu_backends()])
def test_other_tilings_are_exact(cases, backend, rank, monkeypatch):
    monkeypatch.setenv("TERCEL_TILING_RANK", str(rank))
    succeeded(on_backend(backend, "test", cases / "exact", "--precision=fp16", "--rtol=0", "--atol=0"))


@pytest.mark.parametrize("backend", ["sm_86", *gpu_backends()])
def test_weights_beyond_the_cache_are_read_once_for_each_band_of_an_open_m(tmp_path, backend):
    nodes, _, constants = product_cases.linear(1, 328, 2048)
    product_cases.write(tmp_path, nodes, [{"x": product_cases.integers(m, 2048)} for m in (1170, 150)], constants)
    succeeded(on_backend(backend, "test", tmp_path, "--precision=fp16", "--rtol=0", "--atol=0"))


@pytest.mark.full
@pytest.mark.parametrize("name", ["linear_residual", "linear_odd_columns", "gated_conv"])
def test_each_tile_shape_of_mma_sync_is_exact(cases, name):
    folder, ranks = cases / "exact" / name, {}
    for rank in range(1, 250):
        flags = "--precision=fp16", f"--option=tile_rank={rank}"
        report = succeeded(on_backend("sm_86", "inspect", folder / "model.onnx", *flags))
        ranks.setdefault(re.sub(r"_s\d+|_split\d+", "", re.search(r"_(mma|halo)_\w+", report)[0]), flags)
    assert len(ranks) > 35
    for flags in ranks.values():
        succeeded(on_backend("sm_86", "test", folder, *flags, "--rtol=0", "--atol=0"))


@pytest.mark.parametrize("rank", [3, *map(slow, (8, 21, 55))])
@pytest.mark.parametrize("backend", ["sm_86", *gpu_backends()])
def test_other_tilings_of_attention_are_close(cases, backend, rank, monkeypatch):
    monkeypatch.setenv("TERCEL_TILING_RANK", str(rank))
    succeeded(on_backend(backend, "test", cases / "close", "--precision=fp16", "--relative-l2=2e-3"))


@pytest.mark.parametrize(("backend", "precision"), SETTINGS)
def test_attention_is_close(cases, backend, precision):
    bound = 1e-5 if precision == "fp32" else 2e-3
    succeeded(on_backend(backend, "test", cases / "close", f"--precision={precision}", f"--relative-l2={bound}"))


def halves(shape):
    return product_cases.integers(*shape).astype(np.float16)


def transposed(*shapes, weights=None):
    """Each pair holds the shapes of A and B as they lie in memory, with K before M. Weights may stand for B."""
    rank = len(shapes[0][0])
    nodes = [
        product_cases.node("Transpose", ["a"], ["left"], perm=[*range(rank - 2), rank - 1, rank - 2]),
        product_cases.node("MatMul", ["left", "b"], ["p"]),
        product_cases.node("Cast", ["p"], ["y"], to=TensorProto.FLOAT),
    ]
    runs = [{"a": halves(a)} | ({"b": halves(b)} if b else {}) for a, b in shapes]
    return nodes, runs, {"b": halves(weights)} if weights else {}


TRANSPOSED = {
    "ragged": transposed(((200, 136), None), weights=(200, 72)),
    "short": transposed(((24, 328), None), weights=(24, 40)),
    "both_transposed": transposed(((3, 136, 72), (3, 136, 80))),
    "long": transposed(((1600, 64), (1600, 64))),
    "any_batch": transposed(((2, 2, 72, 200), (2, 2, 72, 32)), ((1, 2, 72, 200), (1, 2, 72, 32))),
}
TRANSPOSED_RANKS = [0, slow(3), slow(-1), slow(-7), slow(-20)]


@pytest.mark.parametrize("rank", TRANSPOSED_RANKS)
@pytest.mark.parametrize("backend", ["sm_90", "sm_86", slow("sm_75"), slow("sm_120"), *gpu_backends()])
@pytest.mark.parametrize("name", TRANSPOSED)
def test_a_transposed_a_is_exact(tmp_path, name, backend, rank):
    product_cases.write(tmp_path, *TRANSPOSED[name])
    succeeded(on_backend(backend, "test", tmp_path, f"--option=tile_rank={rank}", "--rtol=0", "--atol=0"))


@pytest.mark.parametrize("target", ["sm_90", "sm_86"])
@pytest.mark.parametrize("name", TRANSPOSED)
def test_a_transposed_a_is_not_copied(tmp_path, name, target):
    product_cases.write(tmp_path, *TRANSPOSED[name])
    report = tercel_json("inspect", tmp_path / "model.onnx", f"--target={target}")
    assert [kernel["step"] for kernel in report["plan"]["segments"][0]["kernels"]] == ["matmul"]
