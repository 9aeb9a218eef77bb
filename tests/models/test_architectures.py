"""The zoo of architectures, and the machinery that times it."""

import itertools
import json
import os
import sys
import time

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from bench.architectures import idle, rank, report
from bench.architectures.schedule import Job, Schedule
from bench.architectures.trial import UNUSABLE, error_of
from bench.report.table import piped
from tests.support.harness import ROOT, run, succeeded
from zoo import seeding
from zoo.architectures.table import ARCHITECTURES, KINDS, SET_ASIDE
from zoo.models import make_inputs


def command(*words):
    return run(sys.executable, "-m", "bench.architectures", *words, cwd=ROOT)


def test_a_third_of_each_kind_is_set_aside():
    assert len(ARCHITECTURES) == sum(map(len, KINDS.values())) >= 60
    for rows in KINDS.values():
        assert 3 * sum(row.name in SET_ASIDE for row in rows) == len(rows)


@pytest.mark.parametrize("name", ["rank", "check", "make"])
def test_what_is_set_aside_is_refused(name):
    done = command(name, f"--rows=esrgan,{SET_ASIDE[0]}")
    assert done.returncode == 2
    assert f"never profiled or inspected: {SET_ASIDE[0]}" in done.stderr


def test_the_error_leaves_out_only_padding():
    row = ARCHITECTURES["t5_small"]
    mask = make_inputs(row.inputs, row.sizes)["attention_mask"][..., None]
    ones = np.ones(mask.shape)
    assert error_of(row, [np.where(mask, 1.5, np.nan)], [ones]) == pytest.approx(0.5)
    assert error_of(row, [np.where(mask, np.nan, 1)], [ones]) == error_of(row, [ones[1:]], [ones]) == UNUSABLE


def test_filling_gives_back_scaled_and_transposed_weights(tmp_path):
    random = np.random.default_rng(0)
    weights = {
        "folded": seeding.seeded_weight(5, (64, 32, 3, 3), random.uniform(0.1, 2, (64, 1, 1, 1))),
        "transposed": seeding.seeded_weight(700, (96, 200), np.asarray(0.1)).T.astype(np.float16),
        "computed": random.standard_normal((50, 100), np.float32),
    }
    graph = helper.make_graph([], "weights", [], [], [numpy_helper.from_array(w, name) for name, w in weights.items()])
    onnx.save(helper.make_model(graph), tmp_path / "model.onnx")
    seeding.strip_seeded(tmp_path / "model.onnx", tmp_path / "stripped.npz")
    assert (tmp_path / "stripped.npz").stat().st_size < weights["computed"].nbytes + 4000
    for tensor in onnx.load(seeding.fill(tmp_path / "stripped.npz", tmp_path)).graph.initializer:
        np.testing.assert_allclose(numpy_helper.to_array(tensor), weights[tensor.name], rtol=2e-3, atol=1e-6)


def scheduled(jobs, seconds=20):
    results = {}
    Schedule(jobs, 8, time.monotonic() + seconds, lambda _, column, result: results.update({column: result})).run()
    return results


def test_the_schedule_says_why_each_result_is_missing():
    jobs = [
        Job("row", ("first", "raised"), lambda link: (link.report("first", {"us": 1}), 1 / 0)),
        Job("row", ("second",), lambda link: link.report("second", {"us": 2}), "first"),
        Job("row", ("orphan",), lambda link: None, "raised"),
        Job("row", ("crashed",), lambda link: os._exit(3)),
        Job("row", ("slow",), lambda link: time.sleep(60)),
        Job("row", ("late",), lambda link: None, "slow"),
    ]
    assert scheduled(jobs, seconds=2) == {
        "first": {"us": 1},
        "second": {"us": 2},
        "raised": {"failure": "ZeroDivisionError: division by zero"},
        "orphan": {"failure": "there is no raised"},
        "crashed": {"failure": "its process ended with status 3"},
        "slow": {"failure": "not finished within the time limit"},
        "late": {"failure": "not started within the time limit"},
    }


def test_other_jobs_stand_still_during_a_turn(tmp_path):
    ticks, end = tmp_path / "ticks", tmp_path / "end"

    def ticker(link):
        with open(ticks, "wb", buffering=0) as file:
            link.report("started", {})
            while not end.exists():
                file.write(b".")
                time.sleep(0.002)
        link.report("resumed", {})

    def timer(link):
        with link.turn():
            time.sleep(0.1)
            before = ticks.stat().st_size
            time.sleep(0.1)
            growth = ticks.stat().st_size - before
        end.touch()
        link.report("timer", {"growth": growth})

    jobs = [Job("row", ("started", "resumed"), ticker), Job("row", ("timer",), timer, "started")]
    assert scheduled(jobs) == {"started": {}, "timer": {"growth": 0}, "resumed": {}}


def test_a_timing_waits_until_short_calls_return_promptly():
    def waited(durations):
        now = [0.0]
        return idle.wait_until_idle(lambda: now.append(now[-1] + next(durations)), lambda: now[-1])

    shared = [0.002, 1e-5, 1e-5] * 100  # a call may fall within its own process's time slice
    assert waited(itertools.chain(shared, itertools.repeat(1e-5))) == pytest.approx(0.202, abs=0.001)
    with pytest.raises(TimeoutError):
        waited(itertools.cycle(shared))


def test_the_report_hides_nothing():
    def row(error=1e-3, **times):
        reference = {"f16": 1e-3, "f32": 1e-7, "size": 1, "change": 1}
        return {"reference": reference} | {column: {"us": us, "error": error} for column, us in times.items()}

    rows = {
        SET_ASIDE[0]: row(native=10, eager=90, compile=80, ort=100),
        SET_ASIDE[1]: row(native=10, eager=20, ort=30) | {"compile": {"failure": "too slow"}},
        SET_ASIDE[2]: row(0.5, native=1, eager=20, compile=20, ort=30),
        "esrgan": row(native=10, eager=1, compile=1, ort=1),
    }
    text = report.text(rows, piped)
    aside, development = text.split("| Development")
    assert "| 4.00x* (2 of 3) |" in aside
    assert f"| worst row |  |  |  |  |  | {SET_ASIDE[1]} |" in aside
    assert "| 1! |" in aside
    assert "0.10x" in development
    assert f"{SET_ASIDE[1]} compile: too slow" in text
    assert report.failed(rows)


def test_each_model_weighs_the_same_in_the_ranking():
    def profile(name, microseconds, lost):
        return {"microseconds": microseconds, "segments": [{"kernels": [{"name": name, "lost_microseconds": lost}]}]}

    profiles = {
        "a": profile("rows", 1000, 100),
        "b": profile("conv_mma_64x64", 10, 4),
        "c": profile("conv_mma_8x8", 10, 2),
    }
    assert rank.ranking(profiles)[1:] == [["conv_mma", "20.0%", "2", "b 40%, c 20%"], ["rows", "3.3%", "1", "a 10%"]]


def test_only_large_kernels_count_against_the_roofline():
    def kernel(size, microseconds, lost):
        times = {"microseconds": microseconds, "lost_microseconds": lost}
        return {"name": "map", "flops": 0, "bytes": size, "calls": 1} | times

    kernels = [kernel(1, 15, 8)] * 2 + [kernel(2, 4, 4)] * 9 + [kernel(3, 19, 19), kernel(4, 500, 200)]
    profiles = {"a": {"microseconds": 1000, "segments": [{"kernels": kernels}]}}
    assert rank.below_half_of_roofline(profiles)[1:] == [["map", "2", "1"]]


@pytest.mark.full
def test_every_architecture_can_be_constructed():
    import torch

    from zoo.architectures.build import construct

    with torch.device("meta"):
        for row in ARCHITECTURES.values():
            assert sum(weight.numel() for weight in construct(row).parameters()) > 100_000, row.name


@pytest.mark.full
def test_a_small_architecture_is_timed_and_ranked(tmp_path):
    flags = "--rows=shufflenet_v2", "--provider=cpu", f"--models={tmp_path}"
    columns = "--columns=eager,native,f32,ort,ort_f32,cold"
    succeeded(command("run", *flags, columns, "--layers=2", f"--json={tmp_path / 'rows.json'}"))
    row = json.loads((tmp_path / "rows.json").read_text())["rows"]["shufflenet_v2"]
    assert all(report.figure(row, heading) for heading in ("eager", "gain", "f32 gain", "f32 error", "cold s"))
    assert "geometric mean" in succeeded(command("report", tmp_path / "rows.json"))
    assert "shufflenet_v2-f16 native: error" in succeeded(command("check", *flags))
    assert "mean loss" in succeeded(command("rank", *flags, "--kernels=3"))


@pytest.mark.full
def test_new_shapes_are_timed_and_compared(tmp_path):
    table = succeeded(command("shapes", "--rows=dbnet", "--provider=cpu", "--calls=2", f"--models={tmp_path}"))
    name, *_, gain, difference = table.splitlines()[-1].split()
    assert name == "dbnet" and gain.endswith("x") and float(difference) < 1e-4
