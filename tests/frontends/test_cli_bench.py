"""What `tercel bench` reports of models and of single operators, and the details of `tercel profile`."""

import json
import os
import re
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.support.engines import STAND_IN, on_stand_in
from tests.support.harness import (
    BUILD,
    DIGITS,
    ROOT,
    Case,
    assert_refused,
    node,
    on_backend,
    succeeded,
    tercel,
    tercel_json,
)

needs_stand_in = pytest.mark.skipif(not STAND_IN.exists(), reason="the stand-in driver is built on Linux only")
ONCE = "--runs=1", "--warmup=0"
PROBLEMS = [
    "Linear 5x24x40",
    "linear 70x80x9 --no-bias",
    "MatMul 17x9x33",
    "Conv 2x3x9x8x5x3,1x8x7x6x4x2x2",
    "Attention 2x2x19x16",
    "Attention 1x2x19x16 --causal",
    "Gather 4x33x7",
    "MatMulNBits 1x24x64,20x16x40",
    "MatMulFloat8 17x9x33",
    "MatMulMXFP8 17x9x33",
    "MatMulNVFP4 17x9x33",
    "MatMulInteger 17x9x33",
    "DepthwiseConv 2x8x9x7x3,1x3x6x6x4",
    "DecodeAttention 2x2x19x16",
    "ScatterAdd 5x9",
    "CumSum 3x50",
    "TopK 3x50x4",
    "LSTM 3x2x8",
    "Transpose 13x70",
    "Softmax 3x50",
    "LayerNormalization 3x50",
]


@pytest.mark.parametrize("backend", ["cpu", "sm_86"])
@pytest.mark.parametrize("problem", PROBLEMS)
def test_operators_pass(problem, backend):
    op, sizes, *flags = problem.split()
    done = on_backend(backend, "bench", "--op", op, "--size", sizes, "--types=fp32,fp16,bf16", *flags, *ONCE, "--json")
    rows = [json.loads(line) for line in succeeded(done).splitlines()]
    assert [row["type"] for row in rows] == ["fp32", "fp16", "bf16"] * len(sizes.split(","))
    assert all(row["passed"] and row["p50_us"] > 0 for row in rows)
    assert rows[0]["relative_l2"] < 1e-6


@needs_stand_in
def test_a_wrong_result_fails_its_row_alone():
    done = on_stand_in("bench", "--op=Linear", "--size=4x8x8", "--providers=cuda,cpu", *ONCE)  # it runs no kernel
    assert done.returncode == 1
    assert re.search(r"cuda .* FAILED .*\n.* cpu .* PASSED +matmul", done.stdout)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--op=Spin", "LayerNormalization"),
        ("--op=Linear --size=4x8", "MxNxK"),
        ("--op=Linear --size=4x8x8x8", "MxNxK"),
        ("--op=Softmax --size=0x8", "ROWSxWIDTH"),
        ("--op=Softmax --size=99999x99999", "2^28"),
        ("--op=Softmax --types=fp8", "--types takes"),
    ],
)
def test_bad_requests(flags, words):
    assert_refused(tercel("bench", *flags.split()), words)


@needs_stand_in
def test_bench_names_faster_precisions_only_where_they_apply(tmp_path):
    x = np.ones((64, 64), np.float32)
    product = Case([node("MatMul", ["x", "x"], ["y"])], {"x": x}, {"y": x}).write(tmp_path / "product") / "model.onnx"
    other = Case([node("Relu", ["x"], ["y"])], {"x": x}, {"y": x}).write(tmp_path / "other") / "model.onnx"
    assert "--precision" in succeeded(on_stand_in("bench", product, *ONCE))
    assert "--precision" not in succeeded(on_stand_in("bench", product, *ONCE, "--precision=fp16"))
    assert "--precision" not in succeeded(on_stand_in("bench", other, *ONCE))


@pytest.mark.parametrize("backend", ["cpu", "sm_86"])
def test_a_gather_is_charged_for_what_it_takes(backend, tmp_path):
    table, rows = np.ones((500, 16), np.float32), np.array([3, 1])
    case = Case([node("Gather", ["table", "rows"], ["y"])], {"rows": rows}, {"y": table[rows]}, {"table": table})
    model = case.write(tmp_path) / "model.onnx"
    (kernel,) = json.loads(succeeded(on_backend(backend, "profile", model, "--json")))["segments"][0]["kernels"]
    assert sorted(buffer["shape"] for buffer in kernel["buffers"]) == [[2], [2, 16], [500, 16]]
    assert kernel["bytes"] == 2 * 8 + 2 * (2 * 16 * 4)
    assert re.search(r"float32\[500x16\].* -> float32\[2x16\]", succeeded(on_backend(backend, "profile", model)))


def test_trace(tmp_path):
    digits, path = ROOT / "examples/digits.onnx", tmp_path / "trace.json"
    report = tercel_json("profile", digits, "--trace", path)
    events = [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]
    assert len(events) == report["kernel_count"]
    assert events[-1]["ts"] + events[-1]["dur"] == pytest.approx(report["microseconds"], abs=0.1)
    assert any("Conv" in event["args"]["nodes"] for event in events)
    assert_refused(tercel("profile", digits, "--trace", tmp_path), "cannot write")


@pytest.mark.parametrize("flag", ["batch=1..40", "image=1..40x1x8x8"])
def test_bench_draws_shapes_and_plots_them(flag, tmp_path):
    page = tmp_path / "report.html"
    report = tercel_json("bench", DIGITS, "--random", flag, "--runs=60", "--warmup=0", "--threads=2", "--html", page)
    assert report["runs"] == 120 and 0 < report["host_p50_us"] <= report["p50_us"] <= report["p90_us"]
    text = page.read_text()
    plot = ElementTree.fromstring(text[text.index("<svg") : text.index("</svg>") + len("</svg>")])
    assert len(plot.findall("circle")) == sum(report["spikes"].values()) > 0


@pytest.mark.parametrize("flag", ["batch", "batch=3..1", "batch=1..", "batch=1x", "batch=1..99999999999", "batch="])
def test_bench_refuses_bad_ranges(flag):
    assert_refused(tercel("bench", DIGITS, "--random", flag), "--random takes")


def test_bench_says_where_it_cannot_write(tmp_path):
    assert_refused(tercel("bench", DIGITS, "--runs=3", "--warmup=0", "--html", tmp_path), "cannot write", tmp_path)


def test_bench_blames_the_compilation_of_a_new_shape():
    flags = ["--random=batch=1..3", "--runs=40", "--warmup=0", "--option=specialize=eager", "--option=threads=1"]
    report = tercel_json("bench", DIGITS, *flags)
    assert report["compilations"] == 2 and report["spikes"]["compilation"] >= 1


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in driver is built on Linux")
def test_bench_tells_host_from_device_time():
    environment = {**os.environ, "LD_LIBRARY_PATH": str(BUILD / "tests/fake_cuda")}
    done = tercel("bench", DIGITS, "--provider=cuda", "--shape=batch=1", "--runs=50", "--json", env=environment)
    report = json.loads(succeeded(done))
    assert report["driver"] == "CUDA 13.0" and report["device_p50_us"] == 125  # what its events always say
