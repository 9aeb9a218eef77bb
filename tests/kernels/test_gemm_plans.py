"""The kernels that gates, strided batches and tiny matrices get. test_gemm_and_attention.py checks their results."""

import numpy as np
import pytest

from tests.support import product_cases
from tests.support.harness import node, on_backend, succeeded, tercel_json

CASES = product_cases.exact_cases()


def kernels_of(name, folder, *flags):
    (folder / "model.onnx").write_bytes(product_cases.serialized(*CASES[name]))
    (segment,) = tercel_json("inspect", folder / "model.onnx", *flags)["plan"]["segments"]
    return [kernel["name"] for kernel in segment["kernels"]]


@pytest.mark.parametrize("target", ["sm_86", "sm_90", "khr", "plain"])
@pytest.mark.parametrize("name", ["gated", "gated_siblings", "gated_one_row", "gated_interleaved", "gated_conv"])
def test_no_kernel_follows_a_gated_gemm(name, target, tmp_path):
    shape = ["--shape=x=70x136"] if name == "gated_siblings" else []
    *before, last = kernels_of(name, tmp_path, f"--target={target}", *shape)
    assert last.startswith(("matmul", "conv")) and set(before) <= {"map"}


@pytest.mark.parametrize("name", ["matmul_by_heads", "matmul_shared_by_heads"])
def test_batches_of_heads_are_read_in_place_by_tma(name, tmp_path):
    (kernel,) = kernels_of(name, tmp_path, "--target=sm_90", "--precision=tf32", "--shape=a=2x70x3x64")
    assert "wgmma" in kernel


def test_a_large_batch_of_tiny_matrices_takes_no_tiles(tmp_path):
    assert kernels_of("matmul_tiny_batched", tmp_path, "--target=sm_90") == ["map"]


def test_a_small_product_with_a_long_k_is_summed_in_two_passes(tmp_path):
    product_cases.write(tmp_path, *product_cases.matmul(((40, 16400), (16400, 48))))
    (segment,) = tercel_json("inspect", tmp_path / "model.onnx", "--target=sm_90")["plan"]["segments"]
    assert [kernel["step"] for kernel in segment["kernels"]][-2:] == ["matmul", "map"]
    succeeded(on_backend("sm_90", "test", tmp_path, "--rtol=0", "--atol=0"))


@pytest.mark.parametrize("rank", range(6))
def test_deep_pipelines_take_only_tiles_that_suit_the_layout_of_b(rank, tmp_path):
    """B is an activation whose columns are adjacent, so a tile must hold whole panels of it."""
    inputs = {
        name: product_cases.integers(*shape).astype(np.float16) for name, shape in (("a", (24, 768)), ("b", (768, 64)))
    }
    nodes = [node("MatMul", ["a", "b"], ["half"]), node("Cast", ["half"], ["y"], to=1)]
    product_cases.write(tmp_path, nodes, [inputs], {})
    succeeded(on_backend("sm_86", "test", tmp_path, f"--option=tile_rank={rank}"))
