"""Weights that are given at load, replaced in a live session, held in memory, or too many."""

import re
import sys

import numpy as np
import onnx
import pytest

import tercel as api
from engines import STAND_IN, expected, layers, on_stand_in, rows, weights
from harness import BUILD, Case, assert_refused, gpu_backends, make_model, node, port, run, save, succeeded

providers = pytest.mark.parametrize("provider", ["cpu", *gpu_backends()])


@pytest.fixture
def model(tmp_path):
    return layers().write(tmp_path) / "model.onnx"


def assert_follows(session, given, atol=1e-5):
    np.testing.assert_allclose(session.run(None, {"x": rows()})[0], expected(given, rows()), atol=atol)


def compilations(session):
    return session.io_binding().report("counters")["compilations"]


@providers
def test_a_weightless_engine_takes_weights_at_load(model, provider):
    engine = model.with_name("bare.tercel")
    api.compile(model, engine, weightless=True, provider=provider)
    assert engine.stat().st_size < 2000
    with pytest.raises(api.InvalidArgument, match="weightless and lacks 3 of its weights, such as 'first'"):
        api.InferenceSession(engine)
    assert_follows(api.InferenceSession(engine, provider=provider, weights=model), weights())
    assert_follows(api.InferenceSession(engine, provider=provider, weights=weights(1)), weights(1))


@providers
@pytest.mark.parametrize("form", ["file", "bytes", "fp16 engine"])
def test_weights_are_replaced_without_compiling(model, provider, form):
    atol = 1e-5
    if form == "fp16 engine":
        api.compile(
            model.rename(model.with_name("source.onnx")), model, precision="fp16", shapes="x:3x32", provider=provider
        )
        atol = 1e-2
    before = model.read_bytes()
    session = api.InferenceSession(before if form == "bytes" else model, provider=provider)
    assert_follows(session, weights(), atol)
    count = compilations(session)
    for seed in (1, 2):
        given = {**weights(seed), "gain": weights()["gain"]}
        session.set_weights(given)
        assert_follows(session, given, atol)
    assert compilations(session) == count and model.read_bytes() == before
    np.testing.assert_allclose(session.run(None, {"x": rows(1)})[0], expected(given, rows(1)), atol=atol)


@providers
def test_what_the_compiler_read_is_compiled_anew(model, provider):
    session = api.InferenceSession(model, provider=provider, shapes="x:3x32")
    for seed in range(3):
        session.set_weights(weights(seed))
        assert_follows(session, weights(seed))
    case = Case([node("Reshape", ["x", "to"], ["y"])], {"x": rows()}, {"y": rows()}, {"to": np.array([3, 32])})
    session = api.InferenceSession(case.model().SerializeToString(), provider=provider)
    session.set_weights({"to": np.array([32, 3])})
    assert session.run(None, {"x": rows()})[0].shape == (32, 3)


@providers
def test_a_host_step_sees_a_replaced_weight(provider):
    values = np.array([3, 1, 3], np.float32)
    source = make_model([node("Unique", ["w"], ["y"])], [], [port("y", values, ["n"])], {"w": values})
    session = api.InferenceSession(source.SerializeToString(), provider=provider)
    assert session.run(None, {})[0].tolist() == [1, 3]
    session.set_weights({"w": np.array([5, 4, 6], np.float32)})
    assert session.run(None, {})[0].tolist() == [4, 5, 6]


def test_a_wrong_weight_is_refused_and_nothing_changes(model):
    session = api.InferenceSession(model)
    wrong = {"no weight 'third'": {"third": rows()}, r"'bias' must be float32\[96\]": {"bias": np.zeros(96)}}
    for words, given in wrong.items():
        with pytest.raises(api.InvalidArgument, match=words):
            session.set_weights({"first": weights(1)["first"], **given})
        with pytest.raises(api.InvalidArgument, match=words):
            api.InferenceSession(model, weights=given)
    assert_follows(session, weights())


@providers
def test_models_that_differ_only_in_external_data_share_no_result(tmp_path, provider):
    for seed in (0, 1):
        path = tmp_path / str(seed) / "model.onnx"
        save(layers(seed).model(), path, save_as_external_data=True, location="data", size_threshold=0)
        assert path.read_bytes() == (tmp_path / "0/model.onnx").read_bytes()
        options = {"provider": provider, "cache": tmp_path / "cache"}
        assert_follows(api.InferenceSession(path, **options), weights(seed))
        files = {"data": path.with_name("data").read_bytes()}
        assert_follows(api.InferenceSession(path.read_bytes(), external_data=files, **options), weights(seed))
    with pytest.raises(api.Error, match="data is too short"):
        api.InferenceSession(path.read_bytes(), external_data={"data": b"few"})


def test_a_budget_refuses_with_the_bytes_that_are_needed(model):
    with pytest.raises(api.Error, match="memory_budget allows 1024") as refusal:
        api.InferenceSession(model, shapes="x:3x32", memory_budget="1K")
    needed = re.search(r"needs (\d+) bytes", str(refusal.value))[1]
    assert_follows(api.InferenceSession(model, shapes="x:3x32", memory_budget=needed), weights())


def hollow_model(folder, sizes, start=0):
    """Takes one element from each of some vectors of zeros, which a sparse file holds. The very last element is 7."""
    source = make_model([], [port("i", np.array(0))], [port("y", np.float32(0))])
    for number, size in enumerate(sizes):
        tensor = source.graph.initializer.add(name=f"w{number}", data_type=1, dims=[size // 4], data_location=1)
        for key, value in (("location", "data"), ("offset", start + sum(sizes[:number]))):
            tensor.external_data.add(key=key, value=str(value))
        source.graph.node.append(node("Gather", [tensor.name, "i"], [f"e{number}"]))
    source.graph.node.append(node("Sum", [f"e{number}" for number in range(len(sizes))], ["y"]))
    onnx.save(source, folder / "model.onnx")
    with open(folder / "data", "wb") as file:
        file.seek(start + sum(sizes) - 4)
        file.write(np.float32(7).tobytes())
    return folder / "model.onnx"


def test_data_beyond_4_gb_is_reached(tmp_path):
    session = api.InferenceSession(hollow_model(tmp_path, [1024], start=5 << 30))
    assert session.run(None, {"i": np.array(-1)})[0] == 7


@pytest.mark.skipif(not STAND_IN.exists(), reason="the stand-in driver is built on Linux only")
def test_a_model_beyond_the_device_is_refused(tmp_path):
    assert_refused(on_stand_in("inspect", hollow_model(tmp_path, [1 << 29] * 3)), 3 << 29, f"has {1 << 30}")


@pytest.mark.parametrize("megabytes", [256, pytest.param(2304, marks=pytest.mark.full)])
def test_a_large_engine_is_written_and_checked_in_little_memory(tmp_path, megabytes):
    model, engine = hollow_model(tmp_path, [megabytes << 19] * 2), tmp_path / "large.tercel"
    script = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"
    done = run(sys.executable, "-c", script, BUILD / "tercel", "compile", model, "-o", engine, "--portable")
    assert int(succeeded(done).split()[-1]) < 128 << 10
    assert api.InferenceSession(engine).run(None, {"i": np.array(-1)})[0] == 7
    engine.unlink()
