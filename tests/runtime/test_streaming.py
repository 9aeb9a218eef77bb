"""Weights that do not fit the device stream from the host, and give the bits that resident ones give."""

import json
import os
import re
import sys

import numpy as np
import pytest
from onnx import helper

import tercel as api
from tests.support.engines import STAND_IN, on_stand_in
from tests.support.harness import (
    BUILD,
    assert_refused,
    gpu_backends,
    make_model,
    node,
    on_backend,
    port,
    run,
    save,
    succeeded,
)
from tests.support.lavapipe import needs_lavapipe, on_lavapipe

WIDTH = 64
MATRIX_BYTES = 4 * WIDTH * WIDTH


def matrices(count, width=WIDTH):
    random = np.random.default_rng(0)
    return {f"w{i}": random.standard_normal((width, width), np.float32) / np.float32(width**0.5) for i in range(count)}


def layers(order, source="x", result="y"):
    names = [source, *(f"{result}{i}" for i in range(1, len(order))), result]
    nodes = []
    for i, weight in enumerate(order):
        product = f"{names[i + 1]}_product"
        nodes += [node("MatMul", [names[i], f"w{weight}"], [product]), node("Sin", [product], [names[i + 1]])]
    return nodes


def rows(count, width=WIDTH):
    return np.random.default_rng(1).standard_normal((count, width), np.float32)


def model_of(nodes, constants, x, shape=None):
    y = helper.make_tensor_value_info("y", 1, None)
    return make_model(nodes, [port("x", x, shape)], [y], constants)


def chain():
    return model_of(layers(range(12)), matrices(12), rows(3)), rows(3)


def twice_through():
    return model_of(layers([*range(8), *range(8), 5, 2, 7]), matrices(8), rows(3)), rows(3)


def two_segments():
    cut = [node("Greater", ["h", "zero"], ["on"]), node("Compress", ["h", "keep"], ["some"], axis=0)]
    cut.insert(1, node("Gather", ["on", "first"], ["keep"], axis=1))
    constants = matrices(12) | {"zero": np.float32(-2), "first": np.int64(0)}
    return model_of([*layers(range(6), result="h"), *cut, *layers(range(6, 12), "some")], constants, rows(3)), rows(3)


def a_loop():
    x = rows(3)
    go = np.array(True)
    body = helper.make_graph(
        [*layers([4], "state", "next"), node("Identity", ["go"], ["on"])],
        "body",
        [port("trip", np.array(0)), port("go", go), port("state", x)],
        [port("on", go), port("next", x)],
    )
    loop = node("Loop", ["trips", "", "h"], ["looped"], body=body)
    nodes = [*layers(range(4), result="h"), loop, *layers(range(5, 10), "looped")]
    return model_of(nodes, matrices(10) | {"trips": np.int64(20)}, x), x


def a_table():
    x = np.array([3, 999, 500])
    nodes = [node("Gather", ["table", "x"], ["h"]), *layers(range(2), "h")]
    return model_of(nodes, matrices(2) | {"table": rows(1000)}, x), x


def run_with(command, folder, *options):
    output = folder / str(len(options))
    flags = (f"--input=x={folder / 'x.npy'}", *(f"--option={option}" for option in options))
    succeeded(command("run", folder / "model.onnx", *flags, f"--output-dir={output}"))
    return np.load(output / "y.npy")


def write(folder, model, x):
    save(model, folder / "model.onnx")
    np.save(folder / "x.npy", x)


def interpreter(*words):
    return on_backend("sm_90", *words)


def lavapipe(*words):
    return on_lavapipe(*words, "--provider=vulkan", VK_LAYER_VALIDATE_SYNC="1")


def card(*words):
    return on_backend("cuda", *words)


DEVICES = [interpreter, pytest.param(lavapipe, marks=[needs_lavapipe, pytest.mark.full]), *[card] * len(gpu_backends())]


@pytest.mark.parametrize("command", DEVICES)
@pytest.mark.parametrize("make", [chain, twice_through, two_segments, a_loop, a_table])
def test_streamed_weights_give_the_same_bits(make, command, tmp_path):
    write(tmp_path, *make())
    resident = run_with(command, tmp_path)
    assert resident.std() > 0.1
    for budget in (4.5, 1.5):  # with copies beside the kernels, and with room for one matrix only
        streamed = run_with(command, tmp_path, f"memory_budget={int(budget * MATRIX_BYTES)}")
        np.testing.assert_array_equal(streamed, resident)


def plan_of(path, *options):
    flags = (f"--option={option}" for option in options)
    return json.loads(succeeded(interpreter("bench", path, "--runs=2", "--warmup=0", "--json", *flags)))


def test_what_fits_stays_and_the_reports_say_how_much_streams(tmp_path):
    path = save(chain()[0], tmp_path / "model.onnx")
    assert plan_of(path)["streamed_bytes"] == 0
    budget = int(6.5 * MATRIX_BYTES)
    plan = plan_of(path, f"memory_budget={budget}")
    assert plan["streamed_bytes"] == 8 * MATRIX_BYTES  # two of the six that fit make the window
    assert plan["weight_bytes"] - plan["streamed_bytes"] + plan["arena_bytes"] <= budget
    assert plan_of(path, "weight_budget=25%")["streamed_bytes"] == 9 * MATRIX_BYTES
    assert plan_of(path, f"weight_budget={2 * MATRIX_BYTES}")["streamed_bytes"] == 10 * MATRIX_BYTES
    assert plan_of(path, f"weight_budget={2 * MATRIX_BYTES}B")["streamed_bytes"] == 10 * MATRIX_BYTES
    for nothing in ("1", "0B", "0M"):
        assert plan_of(path, f"weight_budget={nothing}")["streamed_bytes"] == 12 * MATRIX_BYTES
    text = succeeded(interpreter("inspect", path, "--option=weight_budget=0%"))
    assert "192.0 KiB of weights, of which 192.0 KiB stream from the host" in text
    assert_refused(interpreter("run", path, "--option=weight_budget=101%"), "weight_budget", "101%", status=2)


@pytest.mark.skipif(not STAND_IN.exists(), reason="the stand-in driver is built on Linux only")
def test_weights_stream_when_other_programs_hold_the_cards_memory(tmp_path):
    path = save(chain()[0], tmp_path / "model.onnx")
    taken = {"FAKE_CUDA_FOREIGN_BYTES": str((1 << 30) - 8 * MATRIX_BYTES)}
    plan = json.loads(succeeded(on_stand_in("bench", path, "--runs=2", "--json", env=taken)))
    assert 5 * MATRIX_BYTES < plan["streamed_bytes"] < 10 * MATRIX_BYTES


def test_only_a_step_that_cannot_fit_is_refused(tmp_path):
    path = save(chain()[0], tmp_path / "model.onnx")
    done = interpreter("run", path, f"--option=memory_budget={MATRIX_BYTES}")
    assert_refused(done, f"{MATRIX_BYTES} of the weights of one step", f"memory_budget allows {MATRIX_BYTES}")
    needed = int(re.search(r"needs (\d+) bytes", done.stderr)[1])
    succeeded(interpreter("bench", path, "--runs=1", "--warmup=0", f"--option=memory_budget={needed}"))


@pytest.mark.parametrize("provider", ["interpreter", *gpu_backends()])
def test_weights_give_way_to_larger_shapes_and_can_be_replaced(provider, tmp_path):
    path = save(model_of(layers(range(6)), matrices(6), rows(1), ["n", WIDTH]), tmp_path / "model.onnx")
    script = f"from tests.runtime.test_streaming import *; check_eviction({str(path)!r}, {provider!r})"
    library = BUILD / ("libtercel-checked.so" if provider == "interpreter" else "libtercel.so")
    variables = {"TERCEL_LIBRARY": str(library), "PYTHONPATH": os.pathsep.join(sys.path)}
    succeeded(run(sys.executable, "-c", script, env=os.environ | variables))


def check_eviction(path, provider):
    resident = api.InferenceSession(path, provider=provider)
    session = api.InferenceSession(path, provider=provider, memory_budget=7 * MATRIX_BYTES)
    idle, busy = session.io_binding(), session.io_binding()

    def streamed_after_run(binding, count):
        binding.bind_cpu_input("x", rows(count))
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], resident.run(None, {"x": rows(count)})[0])
        return binding.report("plan")["streamed_bytes"]

    assert streamed_after_run(idle, 2) == 0
    by_busy, by_idle = streamed_after_run(busy, 80), streamed_after_run(idle, 2)
    assert min(by_busy, by_idle) >= 2 * MATRIX_BYTES
    for each in (session, resident):
        each.set_weights({name: -matrix for name, matrix in matrices(5).items()})
    assert streamed_after_run(idle, 2) == by_idle
    assert streamed_after_run(busy, 80) == by_busy


@needs_lavapipe
@pytest.mark.full
def test_128_mb_of_weights_run_under_a_budget_of_48_mb(tmp_path):
    x = rows(2, 1024)
    write(tmp_path, model_of(layers(range(32)), matrices(32, 1024), x), x)
    np.testing.assert_array_equal(run_with(lavapipe, tmp_path, "memory_budget=48M"), run_with(lavapipe, tmp_path))
