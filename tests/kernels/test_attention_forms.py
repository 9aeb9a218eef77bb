"""Masks, lengths, score functions and types stay inside the fused attention kernels, and give the right values."""

import json
import re

import numpy as np
import pytest

from tests.support import attention_cases
from tests.support.attention_cases import heads, masked, operator, uneven_bias, uneven_scores
from tests.support.harness import Case, gpu_backends, node, on_backend, slow, succeeded, tercel

SETTINGS = [
    ("cpu", "fp32"),
    ("sm_90", "fp16"),
    ("sm_90", "fp32"),
    ("sm_120", "fp16"),
    slow("sm_90", "tf32"),
    slow("sm_100", "fp32"),
    slow("sm_86", "fp32"),
    slow("sm_86", "tf32"),
    slow("sm_86", "fp16"),
    slow("sm_75", "fp16"),
    *(slow("best_32", precision) for precision in ("fp32", "tf32", "fp16")),
    *((backend, precision) for backend in gpu_backends() for precision in ("fp32", "tf32", "fp16")),
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("attention")
    groups = {
        "forms": attention_cases.cases,
        "floor": attention_cases.floor_cases,
        "short": attention_cases.short_cases,
        "wide": attention_cases.wide_cases,
        "float32": attention_cases.float32_cases,
    }
    for kind, make in groups.items():
        for name, case in make().items():
            case.write(root / kind / name)
    return root


def kernels(folder, backend, precision):
    report = on_backend(backend, "inspect", folder / "model.onnx", f"--precision={precision}", "--json")
    return json.loads(succeeded(report))["plan"]["segments"][0]["kernels"]


@pytest.mark.parametrize(("backend", "precision"), SETTINGS)
def test_results(root, backend, precision):
    bound = 2e-6 if precision == "fp32" else 1e-3
    succeeded(on_backend(backend, "test", root / "forms", f"--precision={precision}", f"--relative-l2={bound}"))


@pytest.mark.parametrize("backend", ["sm_90", *gpu_backends()])
def test_tf32_leaves_a_mask_of_the_lowest_float_finite(root, backend):
    case = root / "forms" / "staged_window_and_padding"
    succeeded(on_backend(backend, "test", case, "--precision=tf32", "--relative-l2=1e-3"))


@pytest.mark.parametrize(
    "backend", ["cpu", "sm_90", "sm_86", "best_32", slow("sm_75"), slow("khr_32"), *gpu_backends()]
)
def test_a_floor_raises_the_masked_scores_themselves(root, backend):
    succeeded(on_backend(backend, "test", root / "floor", "--relative-l2=2e-6"))
    for folder in (root / "floor").iterdir():
        assert "matmul" not in [kernel["step"] for kernel in kernels(folder, backend, "fp32")], folder.name


@pytest.mark.parametrize("backend", ["cpu", slow("sm_90"), *gpu_backends()])
def test_keys_are_skipped_under_a_floor_only_beside_moderate_scores(tmp_path, backend):
    succeeded(on_backend(backend, "test", attention_cases.floored_long_prompt().write(tmp_path), "--relative-l2=2e-6"))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_all_are_fused(root, precision):
    for folder in (root / "forms").iterdir():
        steps = [kernel["step"] for kernel in kernels(folder, "sm_90", precision)]
        assert "attention" in steps and "matmul" not in steps, folder.name


@pytest.mark.parametrize("backend", ["cpu", "sm_90"])
def test_weights_after_the_softmax_that_cannot_be_fused(tmp_path, backend):
    """Keys behind a mild mask still count in the softmax's sum, and a factor for each key could overflow V."""
    inputs = attention_cases.heads(2, 2, 30, 50)
    inputs["q"][..., 0], inputs["k"][..., 0] = 256, 0
    inputs["k"][0, :, :20, 0] = -256
    attention_cases.masked_twice(inputs, [20, 40], -1e4).write(tmp_path / "mild")
    factor = np.float32(np.arange(50) / 7)
    attention_cases.weighted_after_softmax(attention_cases.heads(2, 2, 30, 50), factor).write(tmp_path / "factor")
    succeeded(on_backend(backend, "test", tmp_path, "--relative-l2=2e-6"))


@pytest.mark.parametrize("rank", [1, *map(slow, (2, 5))])
@pytest.mark.parametrize("backend", ["sm_90", slow("sm_120"), slow("khr_32"), *gpu_backends()])
def test_other_tile_configurations(root, backend, rank):
    flags = "--precision=fp16", f"--option=tile_rank={rank}", "--relative-l2=1e-3"
    succeeded(on_backend(backend, "test", root / "forms", *flags))


@pytest.mark.parametrize(("precision", "bound"), [("fp32", 2e-6), ("fp16", 1e-3)])
@pytest.mark.parametrize("backend", ["sm_90", "sm_86", slow("sm_120"), slow("best_32"), *gpu_backends()])
def test_a_fixed_diagonal_that_leaves_kv_splits_idle(tmp_path, backend, precision, bound):
    """The keys are many enough to be split, but the queries see from one block of them to several."""
    for reach in (10, 40, 66, 130, 300, 600):
        operator(heads(1, 2, 3, 2000, 32), right_window_size=reach).write(tmp_path / str(reach))
    succeeded(on_backend(backend, "test", tmp_path, f"--precision={precision}", f"--relative-l2={bound}"))


LOOP_CASES = {
    "uneven": lambda: uneven_scores(heads(1, 4, 200, 1100)),
    "biased": lambda: uneven_bias(heads(2, 2, 200, 530)),
    "prompts": lambda: operator(heads(3, 2, 150, 512), [501, 150, 17], is_causal=1),
    "padded": lambda: masked(heads(3, 2, 150, 600), np.ones((1, 600), bool), [600, 70, 0]),
    "few_queries": lambda: operator(heads(1, 1, 20, 9000)),
}


@pytest.mark.parametrize("name", ["prompts", *map(slow, ("uneven", "biased", "padded", "few_queries"))])
@pytest.mark.parametrize("backend", ["sm_86", *gpu_backends()])
def test_each_loop_of_mma_sync(tmp_path, backend, name):
    """With three stages, with P V beside the next softmax, and with 48 queries in a warp."""
    folder, loops = LOOP_CASES[name]().write(tmp_path), {}
    for rank in range(1, 300, 3):
        flags = "--precision=fp16", "--target=sm_86", f"--option=tile_rank={rank}"
        report = succeeded(tercel("inspect", folder / "model.onnx", "--provider=dry", *flags))
        queries, warps, loop = re.search(r"attention_mma_(\d+)x\d+_w(\d+)(\w*)", report).groups()
        loops.setdefault((loop, int(queries) == 48 * int(warps)), flags)
    assert {loop for loop, _ in loops} == {"", "_s3", "_pipelined"}
    for flags in loops.values():
        succeeded(on_backend(backend, "test", folder, *flags, "--relative-l2=1e-3"))


@pytest.mark.parametrize("rank", [0, 7, *map(slow, (3, 20, 41))])
@pytest.mark.parametrize("backend", ["sm_86", *gpu_backends()])
def test_scores_that_outgrow_the_maximum_so_far(tmp_path, backend, rank):
    attention_cases.uneven_scores(attention_cases.heads(1, 4, 100, 1100)).write(tmp_path / "plain")
    attention_cases.uneven_bias(attention_cases.heads(2, 2, 70, 1100)).write(tmp_path / "biased")
    flags = "--precision=fp16", f"--option=tile_rank={rank}", "--relative-l2=1e-3"
    succeeded(on_backend(backend, "test", tmp_path, *flags))


@pytest.mark.parametrize("backend", ["sm_90", *gpu_backends()])
def test_stream_k_gives_the_same_bits_in_any_order(tmp_path, monkeypatch, backend):
    """The interpreter runs thread blocks in a seeded order, so only some find the tile that they should resume."""
    case = attention_cases.leaping_scores(41, 640)
    model, flags = case.write(tmp_path) / "model.onnx", ["--precision=fp16"]
    ranks = (f"--option=tile_rank={rank}" for rank in range(17))
    flags += [
        next(rank for rank in ranks if "_streamk" in succeeded(on_backend("sm_90", "inspect", model, *flags, rank)))
    ]
    np.savez(tmp_path / "inputs.npz", **case.inputs)
    results = []
    for seed in "12":
        monkeypatch.setenv("TERCEL_INTERPRETER_SEED", seed)
        succeeded(
            on_backend(backend, "run", model, *flags, "--input", tmp_path / "inputs.npz", "--output-dir", tmp_path)
        )
        results.append(np.load(tmp_path / "y.npy"))
    assert np.array_equal(*results)
    expected = case.outputs["y"]
    assert np.linalg.norm(results[0] - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize(("precision", "bound"), [("fp16", 1e-3), ("fp32", 2e-6), slow("tf32", 1e-3)])
@pytest.mark.parametrize("backend", ["sm_90", *gpu_backends()])
def test_thread_blocks_that_share_an_sm(root, backend, precision, bound):
    succeeded(on_backend(backend, "test", root / "short", f"--precision={precision}", f"--relative-l2={bound}"))
    for folder in (root / "short").iterdir():
        assert any("_resident" in kernel["name"] for kernel in kernels(folder, "sm_90", precision)), folder.name


@pytest.mark.parametrize("backend", ["sm_90", *gpu_backends()])
def test_three_thread_blocks_on_an_sm_with_a_staged_bias(tmp_path, backend):
    attention_cases.half_bias(heads(16, 6, 144, 144, 32)).write(tmp_path)
    succeeded(on_backend(backend, "test", tmp_path, "--precision=fp16", "--relative-l2=1e-3"))
    assert any("_resident3" in kernel["name"] for kernel in kernels(tmp_path, "sm_90", "fp16"))


@pytest.mark.parametrize("backend", ["sm_90", *gpu_backends()])
def test_wide_heads(root, backend):
    succeeded(on_backend(backend, "test", root / "wide", "--precision=fp16", "--relative-l2=1e-3"))
    for folder in (root / "wide").iterdir():
        assert "matmul" not in [kernel["step"] for kernel in kernels(folder, "sm_90", "fp16")]


@pytest.mark.parametrize("backend", ["sm_90", slow("sm_86"), "best_32", *gpu_backends()])
def test_split_passes_are_as_accurate_as_float32(root, backend):
    succeeded(on_backend(backend, "test", root / "float32", "--relative-l2=5e-7"))


@pytest.mark.parametrize("backend", ["sm_90", "best_32", *gpu_backends()])
def test_tf32_keeps_small_columns_of_values(root, backend):
    case = root / "float32" / "values_far_apart"
    succeeded(on_backend(backend, "test", case, "--precision=tf32", "--relative-l2=1e-3"))


@pytest.mark.parametrize(("target", "precision"), [("best_32", "fp32"), ("best_32", "tf32"), ("sm_86", "fp32")])
def test_float32_runs_on_fragments_of_halves(root, target, precision):
    assert kernels(root / "float32" / "long", target, precision)[-1]["name"].startswith("attention_split")


def test_large_heads_share_one_stage_among_several_warps(tmp_path):
    """Two stages would leave room in Vulkan's 48 KB for the queries of one warp."""
    attention_cases.operator(attention_cases.heads(1, 64, 96, 70, 256)).write(tmp_path)
    assert not kernels(tmp_path, "best_32", "fp16")[-1]["name"].endswith("_w1")
    succeeded(on_backend("best_32", "test", tmp_path, "--precision=fp16", "--relative-l2=1e-3"))


@pytest.mark.parametrize("backend", ["cpu", "sm_86", "sm_90", *gpu_backends()])
def test_each_product_has_its_own_type(tmp_path, backend):
    case = attention_cases.half_scores_for_float32_values(attention_cases.heads(1, 2, 50, 70))
    assert case.outputs["y"].dtype == np.float32
    succeeded(on_backend(backend, "test", case.write(tmp_path), "--relative-l2=1e-6"))


@pytest.mark.parametrize("backend", ["sm_90", slow("sm_86"), *gpu_backends()])
def test_a_bias_spread_from_small_tensors_is_not_stored(tmp_path, backend):
    case = attention_cases.layers_sharing_a_bias(attention_cases.heads(16, 4, 256, 256))
    succeeded(on_backend(backend, "test", case.write(tmp_path), "--precision=fp16", "--relative-l2=1e-3"))
    plan = json.loads(succeeded(on_backend(backend, "inspect", tmp_path / "model.onnx", "--precision=fp16", "--json")))
    assert plan["plan"]["arena_bytes"] < 16 * 4 * 256 * 256


@pytest.mark.parametrize("backend", ["sm_86", "khr_32", "plain_32", *gpu_backends()])
def test_pages_are_read_in_place(tmp_path, backend):
    case = attention_cases.paged(attention_cases.heads(2, 8, 1, 512, 64, kv_heads=2), [500, 70], 16, np.float16)
    succeeded(on_backend(backend, "test", case.write(tmp_path), "--relative-l2=1e-3"))
    plan = json.loads(succeeded(on_backend(backend, "inspect", tmp_path / "model.onnx", "--json")))["plan"]
    assert plan["arena_bytes"] < case.inputs["k_pool"].nbytes // 2


def test_the_paged_operator_reads_its_blocks_in_place(tmp_path):
    """All the blocks of the pool are in the table."""
    heads, pool = np.zeros((2, 128), np.float16), np.zeros((64, 16, 2, 64), np.float16)
    inputs = {"q": heads, "k": heads, "v": heads, "k_pool": pool, "v_pool": pool, "bounds": np.int32([0, 1, 2])}
    inputs |= {"past": np.int32([500, 70]), "table": np.arange(64, dtype=np.int32).reshape(2, 32)}
    outputs = {"y": heads, "new_k_pool": pool, "new_v_pool": pool}
    call = node("PagedAttention", [*inputs], [*outputs], domain="com.microsoft", num_heads=2, kv_num_heads=2)
    model = Case([call], inputs, outputs).write(tmp_path) / "model.onnx"
    plan = json.loads(succeeded(on_backend("sm_86", "inspect", model, "--json")))["plan"]
    assert plan["arena_bytes"] < pool.nbytes // 2
