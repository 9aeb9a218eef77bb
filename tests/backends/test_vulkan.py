"""The Vulkan provider on lavapipe under the validation layers, which also run spirv-val on every module."""

import json
import os
import re
import shutil
import sys

import numpy as np
import pytest

from tests.support import count_cases, narrow_float_cases, product_cases
from tests.support.bad_indices import assert_all_reported, write_bad_indices
from tests.support.conformance import CASES, DATA, KNOWN_FAILURES, with_exact_results
from tests.support.harness import BUILD, DIGITS, ROOT, Case, assert_refused, node, run, slow, succeeded
from tests.support.lavapipe import (
    ATTENTION,
    MANIFEST,
    PRODUCTS,
    SMALL_DEVICE,
    TOOLS,
    needs_lavapipe,
    on_lavapipe,
    passes,
    write_case,
)
from tests.support.pitfalls import PITFALLS
from tests.support.real_models import make_case
from tests.support.small_models import write_network
from zoo.reference import ERROR_BOUNDS

QUICK_PRODUCTS = ("conv_strided", "linear_ragged", "matmul_batched", "packed_4", "attention_padded")
BATCHES = 32
pytestmark = needs_lavapipe


def test_devices_lists_matrices_and_auto_passes_over_software():
    report = json.loads(succeeded(on_lavapipe("devices", "--json")))
    (device,) = next(provider["devices"] for provider in report["providers"] if provider["name"] == "vulkan")
    assert device["software"]
    assert report["auto"] != "vulkan"
    assert "A float16, B float16, C float32, result float32" in succeeded(on_lavapipe("devices"))
    assert json.loads(succeeded(on_lavapipe("bench", DIGITS, "--runs=1", "--json")))["provider"] != "vulkan"


@pytest.mark.parametrize(
    ("flag", "words"),
    [("--target=nv2", "cooperative matrices"), ("--device=9", "no Vulkan device 9"), ("--option=limits=x=1", "int64")],
)
def test_refusals_name_the_cause(flag, words):
    assert_refused(on_lavapipe("bench", DIGITS, "--provider=vulkan", flag), words)


def test_profile_times_every_kernel():
    report = json.loads(succeeded(on_lavapipe("profile", DIGITS, "--provider=vulkan", "--shape=batch=1", "--json")))
    assert min(kernel["microseconds"] for kernel in report["segments"][0]["kernels"]) > 0


@pytest.mark.parametrize("limits", ["", SMALL_DEVICE], ids=["whole", "small"])
@pytest.mark.parametrize("batch", [slow(batch, when=batch > 0) for batch in range(BATCHES)])
def test_node_cases(batch, limits):
    cases = [DATA / case for case in CASES if case not in KNOWN_FAILURES][batch::BATCHES]
    done = on_lavapipe("test", *cases, "--provider=vulkan", f"--option=limits={limits}")
    failures = [line for line in done.stdout.splitlines() if line.startswith("FAIL")]
    assert [line for line in failures if not (limits and "float64, which the device lacks" in line)] == []
    assert done.stdout.endswith(f"{len(cases) - len(failures)} passed, {len(failures)} failed\n")


def test_rounded_cases_against_their_exact_results(tmp_path):
    passes(*with_exact_results(tmp_path))


@pytest.mark.parametrize("batch", range(2))
def test_pitfalls(batch, tmp_path):
    passes(*(PITFALLS[name]().write(tmp_path / name) for name in list(PITFALLS)[batch::2]))


@pytest.mark.parametrize(("tier", "precision"), [("plain", "fp32"), ("khr", "fp16")])
@pytest.mark.parametrize("name", ["residual_network", slow("encoder_layer")])
def test_small_networks(name, tier, precision, tmp_path):
    flags = [f"--target={tier}", f"--precision={precision}", f"--relative-l2={ERROR_BOUNDS[precision]}"]
    passes(write_network(name, tmp_path), *flags)


def test_float32_is_split_only_where_that_is_asked_for_or_gains(tmp_path):
    random = np.random.default_rng(0)
    x, w = random.standard_normal((40, 48), np.float32), random.standard_normal((48, 24), np.float32)
    x *= 10 ** random.uniform(-3, 3, x.shape).astype(np.float32)
    exact = (x.astype(np.float64) @ w).astype(np.float32)
    case = Case([node("MatMul", ["x", "w"], ["y"])], {"x": x}, {"y": exact}, {"w": w}).write(tmp_path)
    for limits, kernel in (("", "matmul_fma"), ("split=1", "matmul_khr_fp32")):
        flag = f"--option=limits={limits}"
        assert kernel in succeeded(on_lavapipe("inspect", case / "model.onnx", "--provider=vulkan", flag))
        passes(case, flag, "--relative-l2=3e-7")


def write_negating_product(folder):
    numbers = np.ones(8, np.float32)
    nodes = [
        node("Expand", ["x", "rows"], ["a"]),
        node("MatMul", ["a", "w"], ["p"]),
        node("ReduceMax", ["p", "first"], ["y"], keepdims=0),
    ]
    constants = {"rows": np.int64([40, 8]), "w": -np.eye(8, dtype=np.float32), "first": np.int64([0])}
    return Case(nodes, {"x": numbers}, {"y": -numbers}, constants).write(folder)


@pytest.mark.parametrize("tier", [[], ["khr"]], ids=["bare", "khr"])
def test_an_application_brings_its_device_and_sessions_share_theirs(tier, tmp_path):
    case = write_negating_product(tmp_path)
    program, headers = tmp_path / "own-device", [f"-I{ROOT}/include", f"-I{TOOLS}/include"]
    libraries = [BUILD / "libtercel.so", TOOLS / "lib/libvulkan.so.1", f"-Wl,-rpath,{BUILD}:{TOOLS}/lib"]
    succeeded(run("cc", ROOT / "tests/backends/vulkan/own_device.c", *headers, *libraries, "-o", program))
    succeeded(on_lavapipe(case / "model.onnx", *tier, program=program))


@pytest.mark.parametrize("check", ["one_instance", "lent_device"])
def test_what_sessions_share(check):
    assert succeeded(on_lavapipe(check, program=BUILD / "sweep-vulkan")).endswith("1 passed, 0 failed\n")


@pytest.mark.parametrize(
    "check",
    ["tiers_give_way", "integrated_heaps", "short_submissions", "links_replace_barriers", "stalls_are_repaired"],
)
def test_traits_of_other_drivers(check):
    assert succeeded(on_lavapipe(check, program=BUILD / "sweep-vulkan")).endswith("1 passed, 0 failed\n")


def test_a_portability_driver_is_found(tmp_path):
    manifest = json.loads(MANIFEST.read_text())
    manifest["file_format_version"] = "1.0.1"
    manifest["ICD"] |= {"is_portability_driver": True, "library_path": str(TOOLS / "lib/libvulkan_lvp.so")}
    (tmp_path / "icd.json").write_text(json.dumps(manifest))
    passes(DATA / "node/test_add", VK_DRIVER_FILES=str(tmp_path / "icd.json"))


def test_matrices_without_an_explicit_layout_or_links(tmp_path):
    cases = [write_case(name, tmp_path) for name in ("linear_ragged", "conv_strided")]
    passes(*cases, "--target=khr", "--precision=fp16", "--option=limits=layout=0,links=0")


def test_vulkan_1_2_has_subgroups_and_matrices(tmp_path):
    cases = DATA / "node/test_softmax_axis_2", write_case("linear_ragged", tmp_path)
    passes(*cases, "--target=khr", "--precision=fp16", MESA_VK_VERSION_OVERRIDE="1.2")


@pytest.mark.parametrize("check", ["many_in_turn('vulkan', 3)", "after_a_fork('vulkan')"])
def test_sessions_come_and_go(check):
    program, paths = f"from tests.support import device_sessions; device_sessions.{check}", f"{ROOT}/python:{ROOT}"
    succeeded(on_lavapipe("-c", program, program=sys.executable, PYTHONPATH=paths))


def test_the_gpu_runner_tells_failures_and_refuses_software(tmp_path):
    for name, result in (("right", -1), ("wrong", 1), ("zeroth", -1)):
        Case([node("Neg", ["x"], ["y"])], {"x": np.float32([1])}, {"y": np.float32([result])}).write(tmp_path / name)
    words = "-m", "tests.gpu.on_gpus", tmp_path, "--providers=vulkan", "--suites=extra"
    done = on_lavapipe(*words, "--software", program=sys.executable, PYTHONPATH=str(ROOT))
    assert done.returncode == 1
    assert re.findall(r"^FAIL vulkan \S+ (\w+): y", done.stdout, re.M) == ["wrong"]
    assert re.search(r"^vulkan \S+ +2 +1 *$", done.stdout, re.M)
    done = on_lavapipe(*words, program=sys.executable, PYTHONPATH=str(ROOT))
    assert done.returncode == 1
    assert "vulkan: FAIL, no GPU" in done.stdout


@pytest.mark.parametrize("sweep", ["driver_calls", "device_loss", slow("allocations")])
def test_each_failure_gives_an_error_and_leaks_nothing(sweep):
    assert succeeded(on_lavapipe(sweep, program=BUILD / "sweep-vulkan")).endswith("1 passed, 0 failed\n")


@pytest.mark.parametrize("limits", ["", SMALL_DEVICE], ids=["whole", "small"])
def test_bad_indices_are_reported(limits, tmp_path):
    cases = write_bad_indices(tmp_path)
    assert_all_reported(on_lavapipe("test", *cases, "--provider=vulkan", f"--option=limits={limits}"), cases)


def test_tensors_may_be_larger_than_a_binding(tmp_path):
    """Lavapipe binds at most 128 MiB."""
    side = 6000
    line = np.arange(side, dtype=np.float32) % 251
    nodes = [
        node("Add", ["column", "row"], ["table"]),
        node("Relu", ["table"], ["large"]),
        node("ReduceMax", ["large", "last"], ["y"], keepdims=0),
    ]
    inputs = {"column": line[:, None], "row": line[None, ::-1]}
    outputs = {"large": inputs["column"] + inputs["row"], "y": line + 250}
    assert outputs["large"].nbytes > 128 << 20
    passes(Case(nodes, inputs, outputs, {"last": np.int64([1])}).write(tmp_path))


@pytest.mark.parametrize("switch", ["int64", "float16", "narrow", "subgroups"])
def test_each_feature_may_be_missing_alone(switch, tmp_path):
    cases = [DATA / "node" / name for name in ("test_add_uint8", "test_softmax_axis_2", "test_argmax_keepdims_random")]
    passes(*cases, write_case("linear_ragged", tmp_path), f"--option=limits={switch}=0", "--precision=fp16")


def test_an_engine_runs(tmp_path):
    case = write_network("ragged_product", tmp_path)
    succeeded(on_lavapipe("compile", case / "model.onnx", "--provider=vulkan", "-o", case / "model.tercel"))
    (case / "model.onnx").unlink()
    passes(case, "--relative-l2=1e-5")


@pytest.mark.parametrize(("tier", "precision"), [("plain", "fp32"), slow("plain", "fp16"), ("khr", "fp16")])
@pytest.mark.parametrize("name", [slow(name, when=name not in QUICK_PRODUCTS) for name in PRODUCTS | ATTENTION])
def test_products(name, tier, precision, tmp_path):
    bound = 0 if name in PRODUCTS else 3e-3 if precision == "fp16" else 1e-5
    passes(write_case(name, tmp_path), f"--target={tier}", f"--precision={precision}", f"--relative-l2={bound}")


@pytest.mark.full
@pytest.mark.parametrize("rank", range(1, 24, 2))
def test_other_tilings(rank, tmp_path):
    cases = [write_case(name, tmp_path) for name in ("linear_residual", "matmul")]
    passes(*cases, "--precision=fp16", "--relative-l2=0", "--option=limits=units=132", TERCEL_TILING_RANK=str(rank))


@pytest.mark.full
@pytest.mark.parametrize("bits", [128, 512])
def test_other_subgroup_sizes(bits):
    """No case has 64-bit elements: at 512 bits, lavapipe's own compiler crashes even on their sum."""
    cases = [
        DATA / "node" / name
        for name in ("test_softmax_axis_2", "test_cumsum_2d_int32", "test_reduce_l2_keep_dims_random")
    ]
    passes(*cases, LP_NATIVE_VECTOR_WIDTH=str(bits))


@pytest.mark.parametrize(("tier", "precision"), [("plain", "fp32"), ("khr", "fp16")])
@pytest.mark.parametrize(("name", "data_sets"), [("minilm", "0"), slow("minilm", "*"), slow("resnet18", "*")])
def test_models(name, data_sets, tier, precision, tmp_path):
    case = make_case(name)
    for file in [*case.glob("model.onnx*"), *case.glob(f"test_data_set_{data_sets}")]:
        (shutil.copytree if file.is_dir() else shutil.copy)(file, tmp_path / file.name)
    passes(tmp_path, f"--target={tier}", f"--precision={precision}", f"--relative-l2={ERROR_BOUNDS[precision]}")


VALIDATED = {
    "fp16": [
        "linear_ragged",
        "matmul",
        "conv_strided",
        "packed",
        "attention_padded",
        "attention_causal",
        "halo",
        "e4m3",
    ],
    "bf16": ["linear_ragged", "packed", "attention_padded"],
    "fp32": ["int8_linear", "int8_conv"],
}


@pytest.mark.parametrize(
    ("target", "rank", "precision"),
    [
        *((f"khr_{size}", 0, precision) for size in (8, 16, 32, 64) for precision in VALIDATED),
        *((f"plain_{size}", 0, "fp16") for size in (8, 16, 32, 64)),
        ("nv2_32", 0, "fp16"),
        ("nv2_32", -1, "fp16"),
        ("best_32", 0, "fp16"),
    ],
)
def test_modules_for_a_real_gpu_are_valid(target, rank, precision, tmp_path, monkeypatch):
    monkeypatch.setenv("TERCEL_TILING_RANK", str(rank))
    cases = PRODUCTS | ATTENTION | product_cases.integer_cases()
    cases["packed"] = product_cases.block_quantized([70], 72, 256, 4, 32, "packed")
    cases["halo"] = product_cases.conv([(2, 40, 75, 61)], (21, 40, 3, 3), pads=[1, 1, 1, 1])
    for name in VALIDATED[precision]:
        if name == "e4m3":
            narrow_float_cases.linear(70, 128, 64).write(tmp_path / name)
        else:
            product_cases.write(tmp_path / name, *cases[name])
        model = tmp_path / name / "model.onnx"
        modules = succeeded(run(BUILD / "print-spirv", model, f"{model.parent}/", target, precision)).split()
        assert target.startswith("plain") or any(
            re.search("_(khr|nv2|mma|fragments)_", os.path.basename(path)) for path in modules
        )
        for module in modules:
            succeeded(run(TOOLS / "bin/spirv-val", "--target-env", "vulkan1.3", module))


def test_spirv_codes_match_the_real_headers():
    headers = TOOLS / "include/spirv/unified1"
    text = (headers / "spirv.h").read_text() + (headers / "GLSL.std.450.h").read_text().replace("GLSLstd450", "SpvGLSL")
    real = {name.upper(): int(value, 0) for name, value in re.findall(r"Spv(\w+?)(?:Mask)? = (\w+)[,;]", text)}
    bodies = re.findall(r"enum \w* ?\{(.*?)\}", (ROOT / "src/emit/spirv/codes.h").read_text(), re.S)
    entries = [entry.split("=") for body in bodies for entry in body.split(",") if entry.strip()]
    ours = {name.strip().replace("_", ""): int(value, 0) for name, value in entries}
    assert len(ours) > 150
    assert ours == {name: real.get(name) for name in ours}


def test_declarations_match_the_real_headers(tmp_path):
    ours = (ROOT / "src/device/vulkan/driver.h").read_text().split("// clang-format")[1].split("\n", 1)[1]
    real = (TOOLS / "include/vulkan/vulkan_core.h").read_text()
    facts = [f"(long)VULKAN_{name} == (long)VK_{name}" for name in re.findall(r"VULKAN_(\w+) =", ours)]
    linked = re.findall(r"^VULKAN_STRUCT\((\w+), \d+,(.*?)\);", ours, re.S | re.M)
    for name, fields in linked + re.findall(r"^typedef struct Vulkan(\w+) \{(.*?)\}", ours, re.S | re.M):
        facts.append(f"sizeof(Vulkan{name}) == sizeof(Vk{name})")
        names = re.findall(r"(\w+)(?:\[\d+\])?\s*[,;]", fields + ";")
        facts += [f"offsetof(Vulkan{name}, {f}) == offsetof(Vk{name}, {f})" for f in names if "unused" not in f]
    types = {name.replace("_", ""): name for name in re.findall(r"VK_STRUCTURE_TYPE_(\w+) =", real)}
    facts += [f"(long)VulkanTypeOf{name} == (long)VK_STRUCTURE_TYPE_{types[name.upper()]}" for name, _ in linked]
    assert len(facts) > 250
    lines = ["#include <vulkan/vulkan_core.h>", '#include "device/vulkan/driver.h"']
    (tmp_path / "facts.c").write_text("\n".join(lines + [f'_Static_assert({fact}, "{fact}");' for fact in facts]))
    succeeded(run("cc", "-fsyntax-only", f"-I{ROOT}/src", f"-I{ROOT}/util", f"-I{TOOLS}/include", tmp_path / "facts.c"))


@pytest.mark.parametrize("limits", ["", SMALL_DEVICE], ids=["whole", "small"])
def test_counts_from_data(limits, tmp_path):
    for name in "masked_update", "joined", "best", "twice":
        count_cases.write_selection(tmp_path / name, count_cases.WHOLE[name])
    passes(tmp_path, "--rtol=1e-4", "--atol=1e-5", f"--option=limits={limits}")
