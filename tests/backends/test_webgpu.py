"""The WebGPU provider on wgpu-native over lavapipe. The library checks every call against the device's limits."""

import json
import re
import sys
from fractions import Fraction

import numpy as np
import onnx
import pytest

from tests.support.bad_indices import assert_all_reported, write_bad_indices
from tests.support.conformance import CASES, DATA, KNOWN_FAILURES, with_exact_results
from tests.support.harness import BUILD, DIGITS, ROOT, Case, assert_refused, node, run, slow, succeeded
from tests.support.lavapipe import ATTENTION, PRODUCTS, write_case
from tests.support.pitfalls import PITFALLS, noise, single
from tests.support.real_models import make_case
from tests.support.small_models import NETWORKS, write_network
from tests.support.wgpu import DEFAULT, LIBRARY, OFFERED, TOOLS, needs_wgpu, on_wgpu, passes, run_cases
from zoo.reference import ERROR_BOUNDS

# Small tensors then meet what only huge ones would: several bindings each, several buffers, several dispatches.
TINY = "default,bindings=5,binding=16384,buffer=65536,groups=7"
BATCHES = 32
QUICK_PRODUCTS = ("linear_ragged", "attention_padded")
SAMPLED_PRODUCTS = sorted({*QUICK_PRODUCTS, "attention_shared_keys", *list(PRODUCTS | ATTENTION)[::4]})
pytestmark = needs_wgpu


def test_devices_lists_it_and_auto_passes_over_software():
    report = json.loads(succeeded(on_wgpu("devices", "--json")))
    (device,) = next(provider["devices"] for provider in report["providers"] if provider["name"] == "webgpu")
    assert device["software"]
    assert report["auto"] != "webgpu"
    succeeded(on_wgpu("bench", DIGITS, "--runs=1", "--option=limits=int64=0"))


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--target=khr", "no targets"),
        ("--device=9", "no WebGPU device 9"),
        ("--option=limits=default,x=1", "bindings"),
        ("--option=limits=bindings=1", "from 4"),
        ("--option=stream=0", "for CUDA"),
    ],
)
def test_refusals_name_the_cause(flag, words):
    assert_refused(on_wgpu("bench", DIGITS, "--provider=webgpu", flag), words)


@pytest.mark.parametrize(("library", "words"), [("nowhere.so", "was not found"), ("libm.so.6", "lacks wgpu")])
def test_a_missing_library_is_named(library, words):
    assert_refused(on_wgpu("bench", DIGITS, "--provider=webgpu", TERCEL_WGPU_LIBRARY=library), library, words)


def test_profile_times_every_kernel():
    report = json.loads(succeeded(on_wgpu("profile", DIGITS, "--provider=webgpu", "--shape=batch=1", "--json")))
    assert min(kernel["microseconds"] for kernel in report["segments"][0]["kernels"]) > 0


def holds_float64(case):
    return re.search(r"\b(elem_type|data_type|i): 11\b", str(onnx.load(case / "model.onnx")))


@pytest.mark.parametrize(
    ("batch", "limits"),
    [slow(batch, DEFAULT, when=batch > 0) for batch in range(BATCHES)]
    + [slow(batch, OFFERED, when=batch > 2) for batch in range(2, BATCHES, 8)],
)
def test_node_cases(batch, limits):
    cases = [DATA / case for case in CASES if case not in KNOWN_FAILURES][batch::BATCHES]
    done = run_cases(*cases, limits=limits)
    failures = [line for line in done.stdout.splitlines() if line.startswith("FAIL")]
    excused = tuple(f"FAIL {case}: " for case in cases if holds_float64(case))
    assert [line for line in failures if not (line.startswith(excused) and "the device lacks" in line)] == []
    assert done.stdout.endswith(f"{len(cases) - len(failures)} passed, {len(failures)} failed\n")


@pytest.mark.parametrize("limits", [DEFAULT, OFFERED])
def test_rounded_cases_against_their_exact_results(limits, tmp_path):
    succeeded(run_cases(*with_exact_results(tmp_path), limits=limits))


@pytest.mark.parametrize("limits", [DEFAULT, slow(OFFERED)])
@pytest.mark.parametrize("is_heavy", [False, slow(True)])
def test_pitfalls(is_heavy, limits, tmp_path):
    """Lavapipe takes long to compile the heavy ones."""
    names = [name for name in PITFALLS if name.startswith(("many_", "product_of")) == is_heavy]
    passes(*(PITFALLS[name]().write(tmp_path / name) for name in names), limits=limits)


def test_integers_take_fractional_powers_without_float64(tmp_path):
    roots = np.arange(2, 200)
    cases = [
        single("Pow", [roots**4, np.float32(0.25)], roots),
        single("Pow", [roots**2 - 1, np.float32(0.5)], roots - 1),
        single("Pow", [roots, np.float32(8)], roots**8),
    ]
    random = np.random.default_rng(0)
    bases = np.int64(2 ** random.uniform(1, 62, 2000))
    exponents = np.float32(random.uniform(0, 32, 2000) / np.log2(bases))
    cases.append(single("Pow", [bases, exponents], np.int64(np.float64(bases) ** np.float64(exponents))))
    passes(*write_all(cases, tmp_path), "--rtol=0", "--atol=0")


def test_float64_arithmetic_on_data_is_refused_by_name(tmp_path):
    nodes = [
        node("Cast", ["x"], ["wide"], to=onnx.TensorProto.DOUBLE),
        node("Sqrt", ["wide"], ["root"], name="wide_root"),
        node("Cast", ["root"], ["y"], to=onnx.TensorProto.FLOAT),
    ]
    done = run_cases(Case(nodes, {"x": noise(4)}, {"y": np.sqrt(noise(4))}).write(tmp_path))
    assert done.returncode == 1 and "node 'wide_root' computes in float64" in done.stdout


def thresholds_case(dtype):
    """Each result is cut toward zero and saturated as a cast would, which does so at 32 bits for narrower types."""
    own, word = np.iinfo(dtype), np.iinfo(dtype if np.iinfo(dtype).bits >= 32 else np.int32)
    near = [end + step for end in (own.min, own.max, 0, 2**24, 2**53) for step in range(-3, 4)]
    x = [number for number in near if own.min <= number <= own.max]
    nodes, outputs = [], {}
    for bias, bound in [
        (0, 0.5),
        (1.5, 1.5),
        (-2.25, -1.5),
        (3, 2),
        (-(2**31), 2**24),
        (2**63, 2**53),
        (2**70, -(2**70)),
    ]:
        shifts = [Fraction(bias) * (1 if number < -bound else -1) for number in x]
        sums = [
            int(number + shift) * (number < -bound or number > bound) for number, shift in zip(x, shifts, strict=True)
        ]
        outputs[f"shrunk{bias}"] = np.array([min(max(n, word.min), word.max) for n in sums], word.dtype).astype(dtype)
        outputs[f"above{bound}"] = np.array([number > bound for number in x], dtype)
        nodes.append(node("Shrink", ["x"], [f"shrunk{bias}"], bias=float(bias), lambd=float(bound)))
        nodes.append(node("Binarizer", ["x"], [f"above{bound}"], domain="ai.onnx.ml", threshold=float(bound)))
    return Case(nodes, {"x": np.array(x, dtype)}, outputs)


def test_integers_meet_real_thresholds_exactly(tmp_path):
    cases = write_all(map(thresholds_case, (np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64)), tmp_path)
    passes(*cases)
    assert succeeded(on_wgpu("test", *cases, "--provider=cpu")).endswith(" 0 failed\n")


def test_bad_indices_are_reported(tmp_path):
    cases = write_bad_indices(tmp_path)
    assert_all_reported(run_cases(*cases), cases)


@pytest.mark.parametrize(("precision", "limits"), [("fp32", DEFAULT), slow("fp16", OFFERED)])
@pytest.mark.parametrize("name", [slow(name, when=name != "residual_network") for name in NETWORKS])
def test_small_networks(name, precision, limits, tmp_path):
    flags = [f"--precision={precision}", f"--relative-l2={ERROR_BOUNDS[precision]}"]
    passes(write_network(name, tmp_path), *flags, limits=limits)


# With many units, products split K. The kernels are Vulkan's plain ones, whose tests take every case.
@pytest.mark.parametrize(
    ("name", "precision", "limits"),
    [slow(name, "fp32", f"{DEFAULT},units=132", when=name not in QUICK_PRODUCTS) for name in SAMPLED_PRODUCTS]
    + [slow(name, "fp16", OFFERED) for name in list(PRODUCTS | ATTENTION)[1::8]],
)
def test_products(name, precision, limits, tmp_path):
    bound = 0 if name in PRODUCTS else 3e-3 if precision == "fp16" else 1e-5
    passes(write_case(name, tmp_path), f"--precision={precision}", f"--relative-l2={bound}", limits=limits)


@pytest.mark.parametrize("name", ["minilm", slow("resnet18")])
def test_models(name):
    passes(make_case(name), "--relative-l2=1e-4")


def whole_numbers(*shape, dtype=np.float32):
    return (np.arange(np.prod(shape)) % 251).astype(dtype).reshape(shape)


def large_cases(binding):
    """For bindings of so many bytes, and buffers of twice or four times that."""
    rows = binding // 1024
    table, places = whole_numbers(5 * rows // 2, 256), np.array([0, rows - 1, rows, 2 * rows, -1])
    lookup = Case(
        [node("Gather", ["table", "places"], ["y"])], {"places": places}, {"y": table[places]}, {"table": table}
    )
    yield lookup
    x, weight = whole_numbers(2, 256) % 3, table[: 9 * rows // 8].reshape(256, -1)
    yield Case([node("MatMul", ["x", "weight"], ["y"])], {"x": x}, {"y": x @ weight}, {"weight": weight})
    yield single("Add", [table, table[::-1]], table + table[::-1])
    flags = whole_numbers(binding + 3, dtype=np.uint8) > 100
    yield single("Not", [flags], ~flags)


def crowded_cases():
    """More tensors meet in one kernel than it has bindings: inputs, outputs, weights and temporaries."""
    parts = {f"x{i}": whole_numbers(3, 40) + i for i in range(24)}
    total = sum(parts.values())
    yield Case([node("Sum", parts, ["y"])], parts, {"y": total})
    first, *others = parts
    biases = {name: parts[name] for name in others}
    yield Case([node("Sum", parts, ["y"])], {first: parts[first]}, {"y": total}, biases)
    scans = [node("CumSum", [name, "axis"], [f"{name}s"]) for name in parts]
    joined = node("Sum", [f"{name}s" for name in parts], ["y"])
    yield Case([*scans, joined], parts, {"y": total.cumsum(1)}, {"axis": np.int64(1)})
    data = whole_numbers(24, 5, dtype=np.int8)
    pieces = {f"y{i}": data[i : i + 1] for i in range(24)}
    yield Case([node("Split", ["x"], pieces, num_outputs=24)], {"x": data}, pieces)


def streamed_cases():
    """Each tensor alone is larger than all the tiny bindings together."""
    data, bias = whole_numbers(300, 200), whole_numbers(200)
    yield single("Add", [data, bias], data + bias)
    yield single("ReduceSum", [data, np.array([1])], data.sum(1, keepdims=True))
    yield single("Concat", [data, data], np.concatenate([data, data]), axis=0)
    yield single("Cast", [data], data.astype(np.int64), to=7)


def write_all(cases, folder):
    return [case.write(folder / str(number)) for number, case in enumerate(cases)]


@pytest.mark.parametrize("limits", [DEFAULT, TINY])
def test_kernels_with_more_tensors_than_bindings(limits, tmp_path):
    passes(*write_all(crowded_cases(), tmp_path), limits=limits)


def test_tensors_larger_than_tiny_bindings_and_buffers(tmp_path):
    passes(*write_all([*large_cases(16384), *streamed_cases()], tmp_path), limits=TINY)


@pytest.mark.parametrize("number", [0, *map(slow, range(1, 4))])
def test_tensors_larger_than_the_default_bindings_and_buffers(number, tmp_path):
    cases = large_cases(128 << 20)
    passes(next(case for place, case in enumerate(cases) if place == number).write(tmp_path))


def test_more_groups_than_a_dispatch_has(tmp_path):
    data = whole_numbers(70000, 300, dtype=np.int32)
    passes(single("CumSum", [data, np.int64(1)], data.cumsum(1, np.int32)).write(tmp_path))


def test_a_long_run_is_cut_into_submissions():
    assert succeeded(on_wgpu("short_submissions", program=BUILD / "sweep-webgpu")).endswith("1 passed, 0 failed\n")


def test_subgroups_pass_their_check():
    done = on_wgpu(
        "test", DATA / "node/test_softmax_axis_2", "--provider=webgpu", "--option=limits=known=0", "--verbose"
    )
    assert succeeded(done).endswith(" 0 failed\n")
    assert "without subgroups" not in done.stderr


def test_what_no_bindings_can_hold_is_refused(tmp_path):
    table, places = noise(300, 200), np.array([1])
    lookup = node("Gather", ["table", "places"], ["y"], "culprit")
    done = run_cases(
        Case([lookup], {"table": table, "places": places}, {"y": table[places]}).write(tmp_path), limits=TINY
    )
    assert re.search(r"culprit.*5 bindings of 16384 bytes", done.stdout), done.stdout


def test_an_engine_runs(tmp_path):
    case = write_network("ragged_product", tmp_path)
    succeeded(on_wgpu("compile", case / "model.onnx", "--provider=webgpu", "-o", case / "model.tercel"))
    (case / "model.onnx").unlink()
    passes(case, "--relative-l2=1e-5")


@pytest.mark.parametrize(
    "use",
    ["names", "growing_cache", slow("growing_caches"), "threads", "steady_runs", "parts_of_words", "too_much_memory"],
)
def test_from_python(use):
    succeeded(
        on_wgpu("-c", f"from tests.support import webgpu_sessions; webgpu_sessions.{use}()", program=sys.executable)
    )


@pytest.mark.parametrize(
    "sweep",
    [
        *("calls_of_opening", "calls_of_runs", "calls_of_copies", "mallocs", "device_loss"),
        *map(slow, ("calls_of_profiles", "calls_of_products", "allocations")),
    ],
)
def test_each_failure_gives_an_error_and_leaks_nothing(sweep):
    assert succeeded(on_wgpu(sweep, program=BUILD / "sweep-webgpu")).endswith("1 passed, 0 failed\n")


@pytest.mark.parametrize("check", ["one_instance", "lent_device"])
def test_what_sessions_share(check):
    assert succeeded(on_wgpu(check, program=BUILD / "sweep-webgpu")).endswith("1 passed, 0 failed\n")


@pytest.mark.parametrize("check", ["many_in_turn('webgpu', 3)", "after_a_fork('webgpu')"])
def test_sessions_come_and_go(check):
    succeeded(
        on_wgpu("-c", f"from tests.support import device_sessions; device_sessions.{check}", program=sys.executable)
    )


def code_of(case, limits):
    words = "inspect", case / "model.onnx", "--provider=webgpu", f"--option=limits={limits}", "--code"
    return succeeded(on_wgpu(*words))


def test_no_compiler_sees_an_infinite_constant(tmp_path):
    code = code_of(write_case("attention_padded", tmp_path), DEFAULT)
    names = re.findall(r"let (c\d+) = 0x[7f]f[89a-f]\w{5}u;", code)
    assert names
    assert len(re.findall(r"= 0x[7f]f[89a-f]\w{5}u;\n.*\(c\d+ \^ zero\)", code)) == len(names)


def test_halves_are_rounded_by_the_device_only_on_request(tmp_path):
    x = np.float32([1 + 2**-11, 1 + 3 * 2**-11, 1 + 1.5 * 2**-11, -65520, 65519, 1.5 * 2**-24])
    halves = np.float16([1, 1 + 2**-9, 1 + 2**-10, -np.inf, 65504, 2**-23])
    case = single("Cast", [x], halves, to=onnx.TensorProto.FLOAT16).write(tmp_path)
    passes(case, "--rtol=0", "--atol=0", limits=OFFERED)
    assert "enable f16" not in code_of(case, OFFERED)
    assert "enable f16" in code_of(case, "float16=1")


def test_an_application_brings_its_device_and_buffers(tmp_path):
    numbers = np.ones(6, np.float32)
    case = Case([node("Neg", ["x"], ["y"])], {"x": numbers}, {"y": -numbers}).write(tmp_path)
    program, headers = tmp_path / "own-device", [f"-I{ROOT}/include", f"-I{TOOLS}/include"]
    libraries = [BUILD / "libtercel.so", LIBRARY, f"-Wl,-rpath,{BUILD}:{TOOLS}/lib"]
    succeeded(run("cc", ROOT / "tests/backends/webgpu/own_device.c", *headers, *libraries, "-o", program))
    succeeded(on_wgpu(case / "model.onnx", program=program))


def test_declarations_match_the_real_headers(tmp_path):
    """Each function must also have the header's number of parameters, of the same sizes."""
    ours = "".join((ROOT / f"src/device/webgpu/{name}.h").read_text() for name in ("driver", "native"))
    headers = "".join(header.read_text() for header in TOOLS.glob("include/w*.h"))
    real = re.sub(r"/\*.*?\*/|WGPU_NULLABLE", "", headers, flags=re.S)
    declared = "".join(re.findall(r"// clang-format off(.*?)// clang-format on", ours, re.S))
    facts = [f"(long)WEBGPU_{a} == (long)WGPU{b}" for a, b in re.findall(r"X\(([A-Z_\d]+), (\w+), \w+\)", declared)]
    callbacks = [(name, "mode; callback; userdata1") for name in re.findall(r"INFO\(Webgpu(\w+),", declared)]
    for name, fields in callbacks + re.findall(r"^typedef struct Webgpu(\w+) \{(.*?)\}", declared, re.S | re.M):
        facts.append(f"sizeof(Webgpu{name}) == sizeof(WGPU{name})")
        names = re.findall(r"(\w+)(?:\[\d+\])?\s*[,;]", re.sub(r"\(\*(\w+)\)\(.*?\)", r"\1", fields) + ";")
        facts += [f"offsetof(Webgpu{name}, {f}) == offsetof(WGPU{name}, {f})" for f in names if "unused" not in f]
    for name, types in re.findall(r"X\((wgpu\w+), (.*?)\)", ours):
        result, parameters = re.search(rf"^(?:WGPU_EXPORT )?(.*) {name}\((.*?)\)", real, re.M).groups()
        theirs = [result, *(re.sub(r"(?<=[ *])\w+$", "", parameter.strip()) for parameter in parameters.split(","))]
        facts += [f"sizeof({a}) == sizeof({b})" for a, b in zip(types.split(","), theirs, strict=True)]
    assert len(facts) > 250
    checks = [f'if (!({fact})) puts("{fact}");' for fact in facts]  # flags are variables there, not constants
    lines = ["#include <stdio.h>", "#include <wgpu.h>", '#include "device/webgpu/native.h"', "int main(void) {"]
    (tmp_path / "facts.c").write_text("\n".join([*lines, *checks, "}"]))
    succeeded(
        run(
            "cc",
            f"-I{ROOT}/src",
            f"-I{ROOT}/util",
            f"-I{TOOLS}/include",
            tmp_path / "facts.c",
            "-o",
            tmp_path / "facts",
        )
    )
    assert succeeded(run(tmp_path / "facts")) == ""
