"""Vulkan's kernels in the interpreter: each tier, with subgroups of 8 to 64 threads and with none."""

import re

import onnx
import pytest

from tests.support import product_cases
from tests.support.conformance import CASES, DATA, KNOWN_FAILURES, with_exact_results
from tests.support.harness import on_backend, slow, succeeded
from tests.support.pitfalls import PITFALLS
from zoo.reference import ERROR_BOUNDS

PLAIN = [f"plain_{size}" for size in (1, 8, 16, 32, 64)]
COOPERATIVE = [*(f"khr_{size}" for size in (8, 16, 32, 64)), "nv2_32", "best_32"]
QUICK = ("plain_8", "plain_64", "khr_8", "khr_64", "nv2_32", "best_32")
HALO_CASES = {
    "ragged": lambda: product_cases.conv([(2, 72, 19, 21)], (72, 72, 3, 3), pads=[1, 1, 1, 1]),
    "deep": lambda: product_cases.conv([(1, 128, 9, 17)], (64, 128, 2, 5), pads=[0, 2, 1, 2]),
    "flat": lambda: product_cases.conv([(2, 64, 150)], (48, 64, 7), pads=[6, 6], dilations=[2]),
    "volume": lambda: product_cases.conv([(1, 40, 4, 6, 9)], (32, 40, 3, 3, 3), pads=[1] * 6),
    "grouped": lambda: product_cases.conv([(1, 96, 9, 9)], (96, 48, 3, 3), pads=[1, 1, 1, 1], group=2),
}


def sampled(targets):
    return [slow(target, when=target not in QUICK) for target in targets]


def shapes_option(case):
    names = [port.name for port in onnx.load(case / "model.onnx").graph.input]
    tensors = [onnx.load_tensor(case / f"test_data_set_0/input_{i}.pb") for i in range(len(names))]
    shapes = (f"{name}:{'x'.join(map(str, tensor.dims))}" for name, tensor in zip(names, tensors, strict=True))
    return "--option=shapes=" + ",".join(shapes)


@pytest.fixture(scope="module")
def products(tmp_path_factory):
    root = tmp_path_factory.mktemp("products")
    product_cases.write_all(root)
    return root


@pytest.mark.parametrize("target", sampled(PLAIN + COOPERATIVE))
def test_products_and_attention(products, target):
    precision, bound = ("fp32", 1e-5) if target in PLAIN else ("fp16", 3e-3)
    succeeded(on_backend(target, "test", products / "exact", f"--precision={precision}", "--relative-l2=0"))
    succeeded(on_backend(target, "test", products / "close", f"--precision={precision}", f"--relative-l2={bound}"))


@pytest.mark.parametrize("target", [slow("khr_8"), "khr_32", slow("khr_64"), slow("nv2_32")])
def test_bfloat16_matrices(products, target):
    cases = [products / "exact" / name for name in ("linear_ragged", "matmul", "conv_strided", "packed_4")]
    succeeded(on_backend(target, "test", *cases, "--precision=bf16", "--relative-l2=0"))
    cases = [products / "close" / name for name in ("attention_padded", "attention_causal")]
    succeeded(on_backend(target, "test", *cases, "--precision=bf16", f"--relative-l2={ERROR_BOUNDS['bf16']}"))


@pytest.mark.parametrize("rank", [-1, *map(slow, (-3, 1, 2, 5, 13, 34))])
@pytest.mark.parametrize("target", [slow("plain_32"), slow("khr_64"), "khr_32", "nv2_32"])
def test_other_tilings(products, target, rank, monkeypatch):
    monkeypatch.setenv("TERCEL_TILING_RANK", str(rank))
    succeeded(on_backend(target, "test", products / "exact", "--precision=fp16", "--relative-l2=0"))


@pytest.mark.parametrize(("name", "rank", "shape"), [("linear", -1, "128x512"), ("packed_blocks", 0, "18x200")])
def test_the_cases_reach_tensor_loads(products, name, rank, shape, monkeypatch):
    monkeypatch.setenv("TERCEL_TILING_RANK", str(rank))
    model = products / "exact" / name / "model.onnx"
    assert "nv2_tensors" in succeeded(on_backend("nv2_32", "inspect", model, "--precision=fp16", f"--shape=x={shape}"))


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        *((name, r"matmul_fragments_") for name in ("linear_ragged", "linear_residual", "gated")),
        ("conv_strided", r"conv_fragments_\d"),
        *((name, r"conv_fragments_halo_\w+_split") for name in ("ragged", "volume")),
        *((name, r"conv_fragments_halo_") for name in (*HALO_CASES, "conv_dilated")),
    ],
)
def test_the_loops_on_fragments(products, name, kernel, tmp_path, monkeypatch, pytestconfig):
    """The cost model takes them only for larger problems. Without --full, only the first of their tilings runs."""
    case, seen = products / "exact" / name, set()
    if name in HALO_CASES:
        product_cases.write(case := tmp_path / name, *HALO_CASES[name]())
    session = ["--precision=fp16", shapes_option(case)]
    for rank in range(600):
        monkeypatch.setenv("TERCEL_TILING_RANK", str(rank))
        found = re.search(kernel + r"\w+", succeeded(on_backend("best_32", "inspect", case / "model.onnx", *session)))
        if found and found[0] not in seen:
            seen.add(found[0])
            succeeded(on_backend("best_32", "test", case, *session, "--relative-l2=0"))
            if not pytestconfig.getoption("--full"):
                break
    assert seen


def test_pitfalls_on_integer_matrices(tmp_path):
    cases = [make().write(tmp_path / name) for name, make in PITFALLS.items() if "integer_product" in name]
    assert "int8" in succeeded(on_backend("khr_32", "inspect", cases[0] / "model.onnx")).partition("plan for")[2]
    succeeded(on_backend("khr_32", "test", *cases))


@pytest.mark.parametrize("target", sampled(PLAIN))
def test_node_cases_and_pitfalls(target, tmp_path, pytestconfig):
    """Without --full, each of ONNX's cases runs on one of the quick targets."""
    cases = [DATA / case for case in CASES if case not in KNOWN_FAILURES]
    if not pytestconfig.getoption("--full"):
        quick = [name for name in PLAIN if name in QUICK]
        cases = cases[quick.index(target) :: len(quick)]
    cases += with_exact_results(tmp_path)
    succeeded(on_backend(target, "test", *cases, *(make().write(tmp_path / name) for name, make in PITFALLS.items())))
