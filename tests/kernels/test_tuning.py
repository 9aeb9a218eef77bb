"""Tuning: what it leaves alone, and when its result is remembered. unit/test_tuning.c checks what it chooses."""

import json
import re

import numpy as np
import pytest

from tests.support.engines import STAND_IN, loading, on_stand_in
from tests.support.harness import Case, assert_refused, node, on_backend, succeeded, tercel

needs_stand_in = pytest.mark.skipif(not STAND_IN.exists(), reason="the stand-in driver is built on Linux only")


@pytest.fixture
def case(tmp_path):
    random = np.random.default_rng(0)
    x, first, second = (random.standard_normal(shape, np.float32) for shape in ((40, 32), (32, 48), (48, 16)))
    nodes = [
        node("MatMul", ["x", "first"], ["a"]),
        node("MatMul", ["a", "second"], ["b"]),
        node("Gather", ["b", "i"], ["y"]),
    ]
    inputs, constants = {"x": x, "i": np.array([39, 3])}, {"first": first, "second": second}
    return Case(nodes, inputs, {"y": (x @ first @ second)[[39, 3]]}, constants, shapes={"x": ["n", 32]}).write(tmp_path)


@pytest.mark.parametrize("backend", ["cpu", "sm_86", "sm_90"])
def test_tuned_results_are_right(case, backend):
    flags = "--tune=0.5", "--cache=off", "--precision=fp16", "--relative-l2=3e-3"
    assert "1 passed" in succeeded(on_backend(backend, "test", case, *flags))


@needs_stand_in
def test_the_cache_serves_only_those_who_ask(case):
    def source(*flags, rows=40):
        counts = loading(case / "model.onnx", f"--shape=n={rows}", f"--cache={case / 'cache'}", *flags)["tuning"]
        return [key for key, count in counts.items() if count]

    assert source("--tune=0.02") == ["made"]
    assert source("--tune=0.01") == ["from_cache"]
    assert source() == []
    assert source("--tune=0.01", rows=50) == source("--tune=0.01", "--target=sm_75") == ["made"]
    assert "made" in source("--tune=0.03")


@needs_stand_in
def test_an_engine_holds_the_result_but_not_the_trials(case):
    def compile_engine(*flags):
        succeeded(on_stand_in("compile", case / "model.onnx", "-o", case / "e.tercel", "--shape=n=40", *flags))
        return json.loads(succeeded(on_stand_in("inspect", case / "e.tercel", "--json", "--option=device_parts=on")))

    plain, tuned = compile_engine(), compile_engine("--tune=0.2")
    assert tuned["model"]["engine"]["kernels"]["count"] == plain["model"]["engine"]["kernels"]["count"]
    assert (plain["loading"]["tuning"]["from_engine"], tuned["loading"]["tuning"]["from_engine"]) == (0, 1)
    assert tuned["loading"]["kernels"]["made"] == 0


@pytest.mark.parametrize("seconds", ["-1", "soon", "1.5s", "", "99999999999"])
def test_bad_seconds(case, seconds):
    assert_refused(tercel("run", case / "model.onnx", f"--tune={seconds}"), "must be seconds", status=2)


def test_kernel_options_and_their_variables(case, monkeypatch):
    def kernels(*options, rows=40):
        flags = f"--shape=n={rows}", "--precision=fp16", "--cache=off", *(f"--option={text}" for text in options)
        return re.findall(
            r"\b(?:matmul|gemv)_\w+", succeeded(on_backend("sm_86", "inspect", case / "model.onnx", *flags))
        )

    best, worst = kernels(), kernels("tile_rank=-1")
    assert best != worst
    gemv, tiled = kernels(rows=1), kernels("gemv=off", rows=1)
    assert all("gemv" in name for name in gemv) and not any("gemv" in name for name in tiled) and gemv and tiled
    monkeypatch.setenv("TERCEL_TILING_RANK", "0")
    assert kernels(rows=1) == gemv
    monkeypatch.setenv("TERCEL_TILING_RANK", "-1")
    assert kernels() == worst != kernels("tile_rank=1")


@pytest.mark.parametrize("option", ["tile_rank=best", "tile_rank=-", "tile_rank=9999999999", "gemv=2", "size_block=x"])
def test_bad_kernel_options(case, option):
    assert_refused(
        tercel("run", case / "model.onnx", f"--option={option}"), option.split("=")[0] + " must be", status=2
    )
