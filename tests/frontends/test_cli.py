"""What each command prints, and its exit status."""

import json
import re
import time

import ml_dtypes
import numpy as np
import pytest

from tests.support.harness import (
    BUILD,
    DIGITS,
    Case,
    assert_refused,
    identity,
    node,
    run,
    succeeded,
    tercel,
    tercel_json,
    write_data_set,
)

RAMP = np.arange(1, 7, dtype=np.float32).reshape(2, 3)


def test_version_and_help():
    assert re.fullmatch(r"tercel \d+\.\d+\.\d+\n", succeeded(tercel("--version")))
    for command in ("run", "test", "bench", "profile", "inspect", "devices"):
        assert f"  {command} " in succeeded(tercel("--help"))
        assert f"usage: tercel {command}" in succeeded(tercel(command, "--help"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "usage"),
        (["fly"], "unknown command 'fly'"),
        (["run"], "needs MODEL"),
        (["run", DIGITS, "more"], "unexpected argument 'more'"),
        (["run", DIGITS, "--runs=3"], "unknown flag '--runs'"),
        (["run", DIGITS, "--input"], "needs a value"),
        (["run", DIGITS, "--provider=abacus"], "abacus"),
        (["run", DIGITS, "--precision=fp7"], "fp7"),
        (["run", DIGITS, "--option=colour=red"], "colour"),
        (["bench", DIGITS, "--runs=0"], "whole number"),
        (["bench", DIGITS, "--runs=2.5"], "whole number"),
        (["bench", DIGITS, "--rate=nan"], "number"),
        (["bench", DIGITS, "--io=disk"], "host or device"),
    ],
)
def test_misuse(words, message):
    assert_refused(tercel(*words), message, status=2)


def test_devices():
    report = tercel_json("devices")
    providers = {provider["name"]: provider for provider in report["providers"]}
    assert providers["cpu"]["devices"]
    assert report["auto"] == next(
        name for name, provider in providers.items() if any(not device["software"] for device in provider["devices"])
    )
    assert f"auto takes {report['auto']}" in succeeded(tercel("devices"))
    if not providers["cuda"]["devices"]:
        assert_refused(tercel("bench", DIGITS, "--provider=cuda"), providers["cuda"]["error"])


@pytest.mark.parametrize("io", ["host", "device"])
def test_bench_reports_its_runs(io):
    report = tercel_json("bench", DIGITS, "--shape", "image=4,1,8,8", "--runs", 20, "--threads", 3, "--io", io)
    assert (report["runs"], report["io"]) == (60, io)
    assert 0 < report["min_us"] <= report["p50_us"] <= report["p99_us"] <= report["p999_us"] <= report["max_us"]
    assert min(report["load_ms"], report["first_run_ms"], report["kernels"]) > 0


def test_bench_keeps_to_a_rate():
    start = time.monotonic()
    assert "p50" in succeeded(tercel("bench", DIGITS, "--runs=11", "--rate=20", "--warmup=0", "--provider=CPU"))
    assert time.monotonic() - start >= 0.5


@pytest.mark.parametrize(
    ("shape", "message"), [("picture=1x1x8x8", "'image'"), ("image=1xx8", "NAME="), ("image=1x1x9x8", "image")]
)
def test_bad_shape(shape, message):
    assert_refused(tercel("bench", DIGITS, "--shape", shape), message)


@pytest.mark.parametrize(
    "flag",
    [
        *(
            f"--shape=image={text}"
            for text in ("7,1,8,8", "7X1X8X8\r", "(7, 1, 8, 8)", "[7,1,8,8] ", "7 \xd7 1 \xd7 8x8")
        ),
        "--shape=batch=(7,)",
        "--option=shapes=image:7,1,8,8",
    ],
)
def test_shapes_as_people_type_them(flag):
    def memory(*flags):
        plan = tercel_json("inspect", DIGITS, "--provider=CPU", "--precision=FP32", "--option=memory_limit=1gb", *flags)
        return plan["plan"]["arena_bytes"]

    assert memory(flag) == memory("--shape=image=7x1x8x8") != memory("--shape=image=8x1x8x8")


def test_shape_sets_the_memory_plan():
    small, large = (tercel_json("inspect", DIGITS, f"--shape=batch={size}")["plan"] for size in (1, 64))
    assert large["arena_bytes"] > small["arena_bytes"] > 0


def test_inspect_and_profile_show_fused_nodes():
    text = succeeded(tercel("inspect", DIGITS))
    assert "image: float32 [batch, 1, 8, 8]" in text
    assert re.search(r"Conv.*Relu", text[text.index("plan for") :])
    assert re.search(r"Conv.*Relu", succeeded(tercel("profile", DIGITS)))
    assert tercel_json("profile", DIGITS)["microseconds"] > 0


def test_demo_reads_digits():
    text = succeeded(run(BUILD / "digits", DIGITS, DIGITS.with_suffix(".txt")))
    assert int(re.search(r"read (\d+) of 360", text)[1]) >= 340


def judge(folder, actual, expected, *flags):
    identity(actual).write(folder)
    write_data_set(folder, [actual], [expected])
    return tercel("test", folder, *flags)


@pytest.mark.parametrize(
    ("actual", "expected", "reason"),
    [
        (RAMP, RAMP * np.float32(1.002), "6 of 6 elements differ"),
        (RAMP, RAMP.reshape(3, 2), "the shape is 2x3, expected 3x2"),
        (RAMP, RAMP.astype(np.float64), "the type is float32, expected float64"),
        (np.float32([1, np.nan]), np.float32([1, 2]), "element 1 is"),
        (np.float32([np.inf]), np.float32([-np.inf]), "is inf, expected -inf"),
        (np.float16([1, 6e-8]), np.float16([1, 6e-7]), "element 1 is 5.96046e-08"),
        (np.int64([2**60 + 1]), np.int64([2**60]), f"is {2**60 + 1}, expected {2**60}"),
        (np.array([True, False]), np.array([True, True]), "element 1 is 0"),
        (np.array([1, -7, 3], ml_dtypes.int4), np.array([1, -8, 3], ml_dtypes.int4), "is -7, expected -8"),
        (np.array([448], ml_dtypes.float8_e4m3fn), np.array([416], ml_dtypes.float8_e4m3fn), "is 448, expected 416"),
        (np.array(["a", "b"], object), np.array(["a", "bc"], object), "is 'b', expected 'bc'"),
    ],
)
def test_test_says_why_a_case_fails(actual, expected, reason, tmp_path):
    succeeded(judge(tmp_path, actual, actual))
    done = judge(tmp_path, actual, expected)
    assert done.returncode == 1
    assert reason in done.stdout
    assert done.stdout.endswith("0 passed, 1 failed\n")


def test_test_tolerances(tmp_path):
    off = RAMP * np.float32(1.01)
    for flag, passes in (("--rtol=0.02", 1), ("--atol=0.1", 1), ("--relative-l2=0.02", 1), ("--relative-l2=0.005", 0)):
        assert judge(tmp_path, RAMP, off, flag).stdout.endswith(f"{passes} passed, {1 - passes} failed\n")
    assert judge(tmp_path, RAMP * np.float32("nan"), RAMP, "--relative-l2=9").returncode == 1
    (tmp_path / "data.json").write_text(json.dumps({"model_name": "x", "rtol": 0.02, "atol": 0}))
    succeeded(judge(tmp_path, RAMP, off))
    assert judge(tmp_path, RAMP, off, "--rtol=0").returncode == 1


def test_test_walks_folders_and_every_data_set(tmp_path):
    negation = Case([node("Neg", ["x"], ["y"])], {"x": RAMP}, {"y": -RAMP}, shapes={"x": ["n", 3]})
    write_data_set(negation.write(tmp_path / "cases/good"), [RAMP[:1]], [-RAMP[:1]], 1)
    write_data_set(negation.write(tmp_path / "cases/deeper/wrong"), [RAMP], [RAMP], 1)
    (negation.write(tmp_path / "cases/no output") / "test_data_set_0/output_0.pb").unlink()
    write_data_set(negation.write(tmp_path / "cases/no input"), [], [-RAMP], 1)
    (tmp_path / "empty").mkdir()
    done = tercel("test", tmp_path / "cases", tmp_path / "empty", tmp_path / "missing")
    assert done.returncode == 1
    assert "wrong: test_data_set_1: y: " in done.stdout
    assert done.stdout.endswith("1 passed, 5 failed\n")
