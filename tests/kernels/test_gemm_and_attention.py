"""Every main loop and tiling of matmul and conv is exact on small whole numbers, and fused attention is close."""

import re

import pytest

from tests.support import product_cases
from tests.support.harness import gpu_backends, on_backend, slow, succeeded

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
