"""What sets cards apart: Blackwell's TMA kernel, sums in float16, and tiers that give way."""

import json

import numpy as np
import pytest

from bench.architectures import spills
from bench.architectures.spills import spilled_bytes
from tests.support import attention_cases, narrow_float_cases, product_cases
from tests.support.engines import STAND_IN, on_stand_in
from tests.support.harness import BUILD, Case, assert_refused, node, on_backend, slow, succeeded, tercel_json

PRODUCTS = {
    "linear": product_cases.linear(200, 136, 456, residual=True),
    "matmul": product_cases.matmul(((2, 150, 264), (2, 264, 192))),
    "gated": product_cases.gated([70], 128, 256),
    "conv": product_cases.conv([(2, 72, 11, 9)], (40, 72, 3, 3), pads=[1, 1, 1, 1], strides=[2, 1]),
    "integers": product_cases.integer_matmul((70, 272), (272, 80), np.uint8, np.int8),
}
BLOCKS = narrow_float_cases.block_cases()
needs_stand_in = pytest.mark.skipif(not STAND_IN.exists(), reason="the stand-in driver is built on Linux only")


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    root = tmp_path_factory.mktemp("cards")
    for name, case in PRODUCTS.items():
        product_cases.write(root / name, *case)
    for name, case in BLOCKS.items():
        case.write(root / name)
    product_cases.write(root / "large", *product_cases.linear(2048, 2048, 1024))
    narrow_float_cases.linear(70, 128, 64).write(root / "float8")
    return root


def kernels_of(folder, target, *flags, part="plan"):
    report = tercel_json("inspect", folder / "model.onnx", "--provider=dry", f"--target={target}", "--code", *flags)
    return [kernel for segment in report[part]["segments"] for kernel in segment["kernels"]]


def names_of(*arguments):
    return " ".join(kernel["name"] for kernel in kernels_of(*arguments))


@pytest.mark.parametrize("target", ["sm_100", "sm_120", "sm_121", "sm_120_on_90"])
def test_blackwell_loads_by_tma(cases, target):
    (product,) = (
        k for k in kernels_of(cases / "large", target, "--precision=fp16", part="code") if "matmul" in k["name"]
    )
    assert "tma_mma" in product["name"]
    assert all(word in product["code"] for word in ("cp.async.bulk.tensor", "griddepcontrol", "mma.sync"))
    assert spilled_bytes(product["code"]) == 0


@pytest.mark.parametrize("target", ["sm_100", "sm_120", "sm_120_on_90"])
def test_blackwell_attention_loads_by_tma(tmp_path, target):
    folder = attention_cases.cases()["prompts"].write(tmp_path)
    (kernel,) = (k for k in kernels_of(folder, target, "--precision=fp16", part="code") if "attention" in k["name"])
    assert all(word in kernel["code"] for word in ("cp.async.bulk.tensor", "mbarrier", "griddepcontrol", "mma.sync"))
    assert spilled_bytes(kernel["code"]) == 0


@pytest.mark.parametrize("rank", [0, 3, *map(slow, (1, 2, 5, 8, 13, 21, 34, 55, 89))])
@pytest.mark.parametrize(
    ("target", "precision"), [("sm_120", "fp16"), slow("sm_100", "tf32"), slow("sm_120", "fp16acc")]
)
def test_blackwell_tilings_are_exact(cases, target, precision, rank):
    folders = [cases / name for name in (*PRODUCTS, "mxfp8", "mxfp4_ragged", "nvfp4")]
    flags = f"--precision={precision}", f"--option=tile_rank={rank}", "--rtol=0", "--atol=0"
    succeeded(on_backend(target, "test", *folders, *flags))


@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_run_on_the_tensor_cores_that_have_them(cases, name):
    (product,) = (
        k for k in kernels_of(cases / name, "sm_120", "--precision=fp16", part="code") if "matmul" in k["name"]
    )
    assert name[:5] in product["name"]
    assert ".block_scale" in product["code"]
    assert spilled_bytes(product["code"]) == 0
    assert f"{name[4]}bit" in names_of(cases / name, "sm_89", "--precision=fp16")


def test_a_negative_block_scale_keeps_its_sign(tmp_path):
    case = narrow_float_cases.block_scaled(20, 64, 16, narrow_float_cases.E2M1, narrow_float_cases.E4M3)
    case.constants["w_blocks"][3] *= -1
    case.outputs["y"][:, 3] *= -1
    succeeded(on_backend("sm_120", "test", case.write(tmp_path), "--precision=fp16", "--rtol=0", "--atol=0"))


@pytest.mark.parametrize(("target", "doubles"), [("sm_75", True), ("sm_89", True), ("sm_120", True), ("sm_80", False)])
def test_sums_are_halves_only_by_name_and_where_that_is_faster(target, doubles, tmp_path):
    """Every sum is 90000, which float16 cannot hold."""
    x, w = np.zeros((64, 128), np.float32), np.zeros((128, 64), np.float32)
    x[:, 5] = w[5] = 300
    for precision in ("fp16", "fp16acc"):
        y = np.full((64, 64), np.inf if doubles and precision == "fp16acc" else 90000, np.float32)
        folder = Case([node("MatMul", ["x", "w"], ["y"])], {"x": x}, {"y": y}, {"w": w}).write(tmp_path)
        succeeded(on_backend(target, "test", folder, f"--precision={precision}", "--rtol=0", "--atol=0"))
    assert ("fp16acc" in names_of(folder, target, "--precision=fp16acc")) == doubles


@pytest.mark.parametrize("target", ["sm_75", "sm_86", "sm_120"])
def test_sums_of_halves_are_exact_while_they_are_small(cases, target):
    folders = [cases / name for name in (*PRODUCTS, "float8")]
    succeeded(on_backend(target, "test", *folders, "--precision=fp16acc", "--rtol=0", "--atol=0"))


def planned_on_stand_in(folder, architecture, *flags, **variables):
    words = "inspect", folder / "model.onnx", "--precision=fp16", "--cache=off", "--json", "--verbose", *flags
    return on_stand_in(
        *words, env={"FAKE_CUDA_ARCHITECTURE": architecture, "TERCEL_CUDA_ASSEMBLER": "off", **variables}
    )


def last_kernel(done):
    return json.loads(succeeded(done))["plan"]["segments"][0]["kernels"][-1]["name"]


@needs_stand_in
@pytest.mark.parametrize(
    ("name", "architecture", "refused", "lost", "kernel"),
    [
        ("large", "90", "wgmma", "TMA", "matmul_mma"),
        ("large", "86", "mma.sync", "tensor cores", "matmul_fma"),
        ("float8", "90", "e4m3", "float8", "8bit"),
        ("nvfp4", "120", "block_scale", "block-scaled", "4bit"),
    ],
)
def test_a_tier_that_does_not_compile_gives_way(cases, name, architecture, refused, lost, kernel):
    done = planned_on_stand_in(cases / name, architecture, FAKE_CUDA_REJECTS=refused, TERCEL_CUDA_CHECK="off")
    assert kernel in last_kernel(done)
    assert done.stderr.count("goes on without") == done.stderr.count(f"goes on without {lost}") == 1


@needs_stand_in
def test_a_forced_target_does_not_give_way(cases):
    assert_refused(
        planned_on_stand_in(cases / "large", "90", "--target=sm_90", FAKE_CUDA_REJECTS="wgmma"), "rejects this"
    )


@needs_stand_in
@pytest.mark.parametrize(("name", "architecture", "kernel"), [("large", "120", "matmul_mma"), ("float8", "89", "8bit")])
def test_a_tier_that_fails_its_check_gives_way(cases, name, architecture, kernel):
    """The stand-in computes nothing. Hopper is known, and is not checked."""
    done = planned_on_stand_in(cases / name, architecture)
    assert kernel in last_kernel(done)
    assert "a check gives a wrong product" in done.stderr
    assert "wgmma" in last_kernel(planned_on_stand_in(cases / name, "90"))


@needs_stand_in
def test_a_kernel_that_spills_gives_way_to_the_next_that_does_not(cases):
    def chosen(architecture, spilling, *flags):
        variables = {"FAKE_CUDA_SPILLS": spilling, "TERCEL_CUDA_CHECK": "off"}
        return last_kernel(planned_on_stand_in(cases / "large", architecture, *flags, **variables))

    best, second, on_hopper = chosen("86", "none"), chosen("86", "none", "--option=tile_rank=1"), chosen("90", "none")
    assert chosen("86", best) == second != best
    assert chosen("86", "matmul") == best  # none is any better
    assert chosen("86", second, "--option=tile_rank=1") == second
    assert chosen("90", on_hopper) == on_hopper


def test_a_map_that_spills_takes_fewer_values(tmp_path):
    x = np.zeros((64, 1024), np.float32)
    model = Case([node("Sin", ["x"], ["y"])], {"x": x}, {"y": x}).write(tmp_path) / "model.onnx"
    (first,) = spills.kernels_of(BUILD / "tercel", "sm_86", [], model)
    (second,) = spills.kernels_of(BUILD / "tercel", "sm_86", [first], model)
    assert ".v4." in first and ".v2." in second and ".v4." not in second


def test_the_spill_check_tells_apart_the_kernels_of_one_run_of_ptxas(cases, tmp_path):
    *_, roomy = spills.kernels_of(BUILD / "tercel", "sm_86", [], cases / "large" / "model.onnx")
    cramped = roomy.replace("\n{", "\n.maxnreg 24\n{", 1)
    assert list(spills.Assembled(tmp_path / "spills.json").spilling([roomy, cramped, roomy + "\n"])) == [cramped]
