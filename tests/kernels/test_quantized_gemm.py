"""Products of quantised tensors stay narrow, and give exact results on small whole numbers."""

import json
import re
import shutil

import numpy as np
import pytest
from onnx import helper

from tests.support import product_cases
from tests.support.engines import on_stand_in
from tests.support.harness import BUILD, Case, gpu_backends, node, on_backend, run, save, slow, succeeded, tercel

PACKED = product_cases.packed_cases()
INTEGER = product_cases.integer_cases()
SETTINGS = [
    ("cpu", "fp32"),
    ("sm_50", "fp32"),
    ("sm_75", "fp16"),
    ("sm_90", "fp16"),
    slow("sm_86", "fp16"),
    slow("sm_86", "bf16"),
    slow("sm_90", "tf32"),
    *((backend, precision) for backend in gpu_backends() for precision in ("fp32", "fp16", "bf16")),
]


def plan_of(backend, folder, *flags):
    return json.loads(succeeded(on_backend(backend, "inspect", folder / "model.onnx", "--json", *flags)))["plan"]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    root = tmp_path_factory.mktemp("quantized")
    for name, case in (PACKED | INTEGER).items():
        product_cases.write(root / name, *case)
    return root


@pytest.mark.parametrize(("backend", "precision"), SETTINGS)
@pytest.mark.parametrize("name", PACKED | INTEGER)
def test_results_are_exact(cases, name, backend, precision):
    succeeded(on_backend(backend, "test", cases / name, f"--precision={precision}", "--rtol=0", "--atol=0"))


@pytest.mark.parametrize("name", PACKED | INTEGER)
def test_narrow_operands_reach_the_kernel(cases, name):
    form = "int8" if name in INTEGER else "8bit" if name in ("packed_8", "packed_tensor", "packed_columns") else "4bit"
    form = "2bit" if name.startswith("packed_2") else form
    (segment,) = plan_of("sm_90", cases / name, "--precision=fp16")["segments"]
    (product,) = (kernel["name"] for kernel in segment["kernels"] if kernel["step"] in ("matmul", "conv"))
    assert form in product


@pytest.mark.parametrize("rank", [3, 11, *map(slow, (19, 29, 41, 53))])
@pytest.mark.parametrize("backend", ["sm_86", "sm_90", *gpu_backends()])
def test_other_tilings_are_exact(cases, backend, rank, monkeypatch):
    monkeypatch.setenv("TERCEL_TILING_RANK", str(rank))
    folders = [cases / name for name in ("packed_4_ragged", "packed_4_layer", "packed_8", "int8_linear", "int8_conv")]
    succeeded(on_backend(backend, "test", *folders, "--precision=fp16", "--rtol=0", "--atol=0"))


@pytest.mark.parametrize("card", ["sm_75", "sm_90", slow("sm_86"), slow("sm_120")])
@pytest.mark.parametrize("name", ["packed_4_deep", "packed_4_ragged", "int8_linear", "int8_linear_ragged"])
def test_kernels_assemble(cases, name, card, tmp_path):
    assert shutil.which("ptxas"), "ptxas is not on PATH: `make test` fetches it"
    stand_in = {"LD_LIBRARY_PATH": str(BUILD / "tests/fake_cuda"), "FAKE_CUDA_ARCHITECTURE": card.removeprefix("sm_")}
    flags = "--provider=cuda", f"--target={card}", "--precision=fp16", "--code", "--json"
    (segment,) = json.loads(succeeded(tercel("inspect", cases / name / "model.onnx", *flags, env=stand_in)))["code"][
        "segments"
    ]
    assert segment["kernels"]
    for kernel in segment["kernels"]:
        (tmp_path / "kernel.ptx").write_text(kernel["code"])
        succeeded(
            run("ptxas", f"--gpu-name={card.replace('90', '90a').replace('120', '120a')}", "kernel.ptx", cwd=tmp_path)
        )


@pytest.mark.parametrize(("driver", "newest"), [(12010, 8.1), (12030, 8.3), (12040, 8.4)])
def test_the_ptx_is_no_newer_than_the_driver(driver, newest, tmp_path):
    """wgmma multiplies uint8 by int8 only from PTX 8.4 on."""
    weight = np.ones((512, 512), np.int8)
    product = Case([node("MatMulInteger", ["x", "w"], ["y"])], {"x": weight.view(np.uint8)}, {"y": np.int32(weight)})
    product.constants = {"w": weight}
    model = save(product.model(), tmp_path / "model.onnx")
    code = succeeded(on_stand_in("inspect", model, "--code", env={"FAKE_CUDA_VERSION": str(driver)}))
    assert max(map(float, re.findall(r"\.version (\S+)", code))) <= newest
    assert ".s32.u8.s8" in code
    assert ("wgmma.mma_async" in code) == (newest >= 8.4)


def test_a_gate_joins_the_epilogue_of_packed_weights(cases):
    (segment,) = plan_of("sm_90", cases / "packed_4_gated", "--precision=fp16", "--shape=x=70x256")["segments"]
    assert segment["kernels"][-1]["step"] == "matmul"


def test_activations_are_stored_as_bytes(tmp_path):
    """Even where the residual needs them as floats."""
    nodes, runs, constants = product_cases.static_product([(64, 256)], (256, 256), np.int8(-128), residual=True)
    product_cases.write(tmp_path, nodes, runs, constants)
    assert plan_of("sm_86", tmp_path)["arena_bytes"] == 64 * 256


@pytest.mark.parametrize("backend", ["cpu", "sm_86"])
def test_4_bit_weights_take_about_4_bits(tmp_path, backend):
    product_cases.write(tmp_path, *product_cases.block_quantized([1], 256, 1024, 4, 128))
    assert 4 < plan_of(backend, tmp_path)["weight_bytes"] * 8 / (256 * 1024) < 4.5


@pytest.mark.parametrize("layout", [1, 2])
def test_weights_prepacked_for_cutlass_stay_packed(tmp_path, layout):
    nodes, runs, constants = product_cases.block_quantized([1], 256, 1024, 4, 128, siblings=2)
    for matmul in nodes[:2]:
        matmul.attribute.append(helper.make_attribute("weight_prepacked", layout))
    product_cases.write(tmp_path, nodes, runs, constants)
    assert 4 < plan_of("sm_86", tmp_path)["weight_bytes"] * 8 / (2 * 256 * 1024) < 4.5
