"""The benchmark's own machinery, on the CPU."""

import json
import os
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import tercel
from bench.cases import operator_case
from bench.report import chart, table
from bench.rows import AttentionRow, MemoryRow, ProductRow
from bench.studies import encoders
from bench.subject import judge
from tests.support.harness import BUILD, ROOT, run, succeeded
from zoo import seeding
from zoo.decoder import Noise
from zoo.models import Input, Model, make_inputs
from zoo.reference import Reference, relative_l2

DIGITS = Model("digits", (Input("image", "image", ("batch", 1, 8, 8)),), ("probabilities",), ({"batch": 4},))


@pytest.mark.parametrize("keep_weights", [False, True])
def test_strip_and_fill(keep_weights, tmp_path):
    original, stripped = ROOT / "examples/digits.onnx", tmp_path / "digits.npz"
    seeding.strip(DIGITS, original, stripped, keep_weights)
    assert stripped.stat().st_size < original.stat().st_size * (0.6 if keep_weights else 0.2)
    inputs = make_inputs(DIGITS.inputs, {"batch": 16})
    before, after = (
        Reference(path).run(inputs)["probabilities"] for path in (original, seeding.fill(stripped, tmp_path))
    )
    assert (relative_l2(after, before) < 1e-2) == keep_weights


SMALL_ROWS = [
    ProductRow(False, 4, 16, 32),
    AttentionRow(16, True, tokens=24),
    *(MemoryRow(operator, 600, 24, 600) for operator in ("copy", "gather", "transpose", "softmax", "layernorm")),
]


@pytest.mark.parametrize("row", SMALL_ROWS, ids=lambda row: row.name)
def test_a_wrong_output_fails_the_check(row, tmp_path):
    case = operator_case(row, tmp_path)
    (y,) = tercel.InferenceSession(case.model, providers=["cpu"]).run(None, dict(np.load(case.inputs)))
    assert "failure" not in judge({"y": y}, np.load(case.expected), "fp16", partial=True)
    assert "is above" in judge({"y": y * 1.02}, np.load(case.expected), "fp16", partial=True)["failure"]


def bench(folder, *flags):
    paths = ["--tercel", BUILD / "tercel", "--models", folder, "--json", folder / "results.json"]
    done = run(sys.executable, "-m", "bench", "run", "--provider=cpu", "--rows=linear-4x*", *flags, *paths, cwd=ROOT)
    (row,) = json.loads((folder / "results.json").read_text())["rows"]
    return succeeded(done), row


@pytest.mark.parametrize("peer", ["onnxruntime", pytest.param("eager", marks=pytest.mark.full)])
def test_command_goes_on_when_a_peer_fails(peer, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # so that ort-cuda fails on every machine
    text, row = bench(tmp_path, f"--peers={peer},ort-cuda", "--runs=5", "--profile")
    assert "geometric mean" in text
    assert 0 < row["checks"]["native fp16"]["relative_l2"] < 1e-2
    assert min(row["tercel"]["native"]["p50_us"], row["peers"][peer]["p50_us"]) > 0
    assert row["profiles"]["native"]["microseconds"] > 0
    assert "failure" in row["peers"]["ort-cuda"]


def test_quantized_rows(tmp_path):
    flags = "--provider=cpu", "--decoder=tiny", "--rows=token-*,linear-q4-1", "--runs=2", f"--tercel={BUILD / 'tercel'}"
    succeeded(run(sys.executable, "-m", "bench", "quantized", *flags, f"--json={tmp_path / 'rows.json'}", cwd=ROOT))
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert rows["token-q4"]["relative_l2"] < 1e-2
    embedding = 512 * 128 * 2  # in float16 in both files
    assert rows["token-q4"]["weight_bytes"] - embedding < (rows["token-fp16"]["weight_bytes"] - embedding) / 3
    assert rows["linear-q4-1"]["weight_bytes"] > 8 * 128 * 512 / 2, "equal weights were shared"


def result(name, own, peers, check=(), section="batch1", streamed_bytes=0):
    times = {"tercel": {"native": {"p50_us": own}}, "peers": {f"peer{time}": {"p50_us": time} for time in peers}}
    facts = {"name": name, "section": section, "precision": "fp16", "streamed_bytes": streamed_bytes}
    return facts | times | {"checks": {"native fp16": {"relative_l2": 1e-3, **dict(check)}}}


def test_report_counts_the_fastest_peer_and_only_right_results():
    rows = [result("a", 10, [80, 200]), result("b", 20, [10]), result("wrong", 1, [90], {"failure": "too far"})]
    rows += [result("copy-16384x4096", 5, [4], section="operators", streamed_bytes=4000)]
    text = table.markdown(rows)
    assert all(part in text for part in ("| 8.00x |", "| 0.50x |", "2.00x (2 of 3)", "| 80% |", "too far"))
    labels = {element.text for element in ElementTree.fromstring(chart.svg(rows))}
    assert labels >= {"a", "8.00", "b", "0.50"}
    assert "wrong" not in labels


@pytest.mark.skipif(not (BUILD / "libtercel_ep.so").exists(), reason="`make plugin` got no headers")
def test_the_benchmark_of_python_calls():
    flags = "--provider=cpu", "--runs=3", "--node-tests", "--every=100", "--jobs=1"
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    printed = succeeded(run(sys.executable, "-m", "bench.drop_in", *flags, cwd=ROOT, env=environment))
    assert printed.count("onnxruntime takes") == 4
    assert "through the plugin" in printed and " passed" in printed


def test_the_sweep_checks_and_times_an_operator_in_every_setting(tmp_path):
    flags = [
        "--provider=cpu",
        "--rows=MaxPool-2x2,MaxRoiPool",
        "--usual-only",
        "--seconds=0",
        f"--json={tmp_path}/rows",
    ]
    succeeded(run(sys.executable, "-m", "bench.operators", *flags, cwd=ROOT))
    rows = json.loads((tmp_path / "rows").read_text())["rows"]
    assert sorted(row["setting"] for row in rows) == ["alone", "alone", "convs", "convs", "nhwc", "nhwc"]
    assert all(size["us"] > 0 and size["error"] < 1e-5 for row in rows for size in row["sizes"])


def test_the_sweep_of_encoders_finds_a_kernel_far_below_its_neighbours(tmp_path):
    def kernel(name, share, microseconds=100):
        return {"kernels": [{"name": name, "microseconds": microseconds, "roofline_share": share}]}

    results = {f"usual{share}": kernel("matmul_mma_128x128_w4_s3", share) for share in (0.4, 0.45, 0.5, 0.55)}
    results |= {"slow": kernel("matmul_mma_96x64_w4_s2", 0.2), "short": kernel("matmul_mma_16x16_w1_s2", 0.01, 3)}
    results |= {"another kind": kernel("attention_mma_64x64_w4", 0.2)}
    assert [line[0] for line in encoders.cliffs(results)] == ["slow"]

    model, inputs = encoders.write(Noise(tmp_path, 64, 64 * 192), encoders.Encoder(2, 10, 2, 32, 128, 8))
    (tokens,) = tercel.InferenceSession(model, providers=["cpu"]).run(None, inputs)
    assert tokens.shape == (2, 10, 64) and 0.5 < tokens.std() < 2
