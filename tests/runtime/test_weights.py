"""Weights that are given at load, replaced in a live session, held in memory, or too many."""

import re
import sys

import numpy as np
import onnx
import pytest

import tercel as api
from tests.support.engines import KERNEL, STAND_IN, expected, layers, on_stand_in, rows, sections, weights
from tests.support.harness import (
    BUILD,
    Case,
    assert_refused,
    gpu_backends,
    make_model,
    node,
    port,
    run,
    save,
    succeeded,
)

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
    done = on_stand_in("inspect", hollow_model(tmp_path, [1 << 29] * 3), "--option=weight_budget=100%")
    assert_refused(done, 3 << 29, f"has {1 << 30}")


@pytest.mark.parametrize("megabytes", [256, pytest.param(2304, marks=pytest.mark.full)])
def test_a_large_engine_is_written_and_checked_in_little_memory(tmp_path, megabytes):
    model, engine = hollow_model(tmp_path, [megabytes << 19] * 2), tmp_path / "large.tercel"
    script = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"
    done = run(sys.executable, "-c", script, BUILD / "tercel", "compile", model, "-o", engine, "--portable")
    assert int(succeeded(done).split()[-1]) < 128 << 10
    assert api.InferenceSession(engine).run(None, {"i": np.array(-1)})[0] == 7
    engine.unlink()


def kept_in(place, w):
    """A model of x + w that keeps w in this place."""
    tensor, add = onnx.numpy_helper.from_array(w, "w"), node("Add", ["x", "w"], ["y"])
    indices = onnx.numpy_helper.from_array(np.arange(w.size), "indices")
    sparse = onnx.helper.make_sparse_tensor(tensor, indices, w.shape)
    constants = {
        "constant": {"value": tensor},
        "list": {"value_floats": w},
        "sparse constant": {"sparse_value": sparse},
    }
    source = make_model([add], [port("x", w)], [port("y", w)])
    graph = source.graph
    if place == "initialiser":
        graph.initializer.append(tensor)
    elif place == "sparse":
        graph.sparse_initializer.append(sparse)
    elif place == "subgraphs":
        branches = {
            name: make_model([node("Add", ["x", "w"], ["o"])], [], [port("o", w)], {"w": part}).graph
            for name, part in (("then_branch", w), ("else_branch", -w))
        }
        graph.node[0].CopyFrom(node("If", ["flag"], ["y"], **branches))
        graph.initializer.append(onnx.numpy_helper.from_array(np.array(True), "flag"))
    elif place == "function":
        body = [node("Constant", [], ["w"], value=tensor), add]
        source.functions.append(onnx.helper.make_function("own", "Shift", ["x"], ["y"], body, source.opset_import))
        source.opset_import.add(domain="own", version=1)
        graph.node[0].CopyFrom(onnx.helper.make_node("Shift", ["x"], ["y"], domain="own"))
    else:
        graph.node.insert(0, node("Constant", [], ["w"], **constants[place]))
    source.training_info.add().initialization.initializer.append(tensor)
    return source


@pytest.mark.parametrize("size", [3, 100])
@pytest.mark.parametrize(
    "place", ["initialiser", "constant", "list", "sparse", "sparse constant", "subgraphs", "function"]
)
def test_a_weight_is_left_out_and_replaced_wherever_the_model_keeps_it(tmp_path, place, size):
    old, new = np.random.default_rng(0).standard_normal((2, size), np.float32)
    base, tuned = (save(kept_in(place, w), tmp_path / name) for w, name in ((old, "base"), (new, "tuned")))
    bare, filled = tmp_path / "bare", tmp_path / "filled"
    api.compile(base, bare, weightless=True, device_parts=False)
    assert not any(number.tobytes() in bare.read_bytes() for number in (*old, *-old))
    with pytest.raises(api.InvalidArgument, match="weightless"):
        api.InferenceSession(bare)
    sessions = [api.InferenceSession(source, weights=tuned) for source in (base, bare)]
    for source in base, bare:
        api.compile(source, filled, weights=tuned, device_parts=False)
        sessions.append(api.InferenceSession(filled))
    for session in sessions:
        assert np.array_equal(session.run(None, {"x": old})[0], old + new)
        session.set_weights({"w": old, **({"w#2": old} if place == "subgraphs" else {})})
        assert np.array_equal(session.run(None, {"x": old})[0], old + old)


def test_weights_in_attributes_are_neither_kept_nor_passed_over(tmp_path):
    x = np.ones(4, np.float32)
    scaler = onnx.helper.make_node("Scaler", ["x"], ["s"], domain="ai.onnx.ml", scale=[1.0, 2, 3, 4], offset=[0.0] * 4)
    source = make_model([scaler, node("Add", ["s", "w"], ["y"])], [port("x", x)], [port("y", x)], {"w": x})
    if "ai.onnx.ml" not in [opset.domain for opset in source.opset_import]:
        source.opset_import.add(domain="ai.onnx.ml", version=1)
    path = save(source, tmp_path / "model.onnx")
    with pytest.raises(api.Error, match=r"cannot leave out the weights in the attribute 'offset' .*Scaler"):
        api.compile(path, tmp_path / "bare", weightless=True)
    with pytest.raises(api.InvalidArgument, match="cannot replace those in the attribute 'offset'"):
        api.InferenceSession(path, weights=path)


@pytest.mark.skipif(not STAND_IN.exists(), reason="the stand-in driver is built on Linux only")
def test_a_weightless_engine_has_no_kernel_with_a_weight_as_a_literal(tmp_path):
    source = make_model(
        [node("Add", ["x", "w"], ["y"])], [port("x", rows())], [port("y", rows())], {"w": rows()[0, :1]}
    )
    succeeded(on_stand_in("compile", save(source, tmp_path / "model.onnx"), "-o", tmp_path / "bare", "--weightless"))
    assert KERNEL not in {section[0] for section in sections((tmp_path / "bare").read_bytes())}


def test_a_file_of_weights_must_match_whole(model):
    def donor(given):
        return save(make_model([], [], [], given), model.with_name("donor.onnx"))

    renamed = {name.replace("second", "other"): value for name, value in weights(1).items()}
    with pytest.raises(api.InvalidArgument, match="lacks 1 of the model's weights, such as 'second'"):
        api.InferenceSession(model, weights=donor(renamed))
    session = api.InferenceSession(model, weights=donor(renamed), partial_weights=True)
    assert_follows(session, weights(1) | {"second": weights()["second"]})
    with pytest.raises(api.InvalidArgument, match=r"the model lacks 1 of the weights in .*, such as 'other'"):
        api.InferenceSession(model, weights=donor(renamed | weights(1)))


@providers
@pytest.mark.parametrize("offset", [0, 64])
def test_weights_that_share_bytes_are_replaced_apart(tmp_path, provider, offset):
    x, data = np.eye(16, dtype=np.float32), np.arange(272, dtype=np.float32)
    nodes = [node("MatMul", ["x", "a"], ["y"]), node("MatMul", ["x", "b"], ["z"])]
    source = make_model(nodes, [port("x", x)], [port("y", x), port("z", x)])
    for name, start in ("a", 0), ("b", offset):
        tensor = source.graph.initializer.add(name=name, data_type=1, dims=[16, 16], data_location=1)
        tensor.external_data.add(key="location", value="data")
        tensor.external_data.add(key="offset", value=str(start))
    data.tofile(tmp_path / "data")
    (tmp_path / "model.onnx").write_bytes(source.SerializeToString())
    session = api.InferenceSession(tmp_path / "model.onnx", provider=provider)
    now = {"a": data[:256].reshape(16, 16), "b": data[offset // 4 :][:256].reshape(16, 16)}
    for factor, name in enumerate("aba"):
        now[name] = x * factor
        session.set_weights({name: now[name]})
        assert np.array_equal(session.run(None, {"x": x}), list(now.values()))


def test_a_switch_that_is_given_on_opening_shapes_the_graph():
    x = np.ones(1000, np.float32)
    given = {"ratio": np.float32(0.5), "training": np.array(False)}
    source = make_model([node("Dropout", ["x", "ratio", "training"], ["y"])], [port("x", x)], [port("y", x)], given)
    session = api.InferenceSession(source.SerializeToString(), weights={"training": np.array(True)})
    assert 400 < np.count_nonzero(session.run(None, {"x": x})[0]) < 600


@providers
def test_a_budget_covers_the_temporaries_of_open_sizes(provider):
    x = np.ones((1024, 1), np.float32)
    nodes = [node("Transpose", ["x"], ["t"]), node("MatMul", ["x", "t"], ["p"]), node("MatMul", ["p", "p"], ["q"])]
    source = make_model([*nodes, node("MatMul", ["q", "x"], ["y"])], [port("x", x, ["n", 1])], [port("y", x, ["n", 1])])
    session = api.InferenceSession(source.SerializeToString(), provider=provider, memory_budget="1M")
    with pytest.raises(api.Error, match="memory_budget allows 1048576"):
        session.run(None, {"x": x})
    assert session.run(None, {"x": x[:4]})[0].ravel().tolist() == [16] * 4


@providers
def test_a_limit_covers_outputs_together(provider):
    x = np.ones(150_000, np.float32)
    nodes = [node("Neg", ["x"], ["y"]), node("Abs", ["x"], ["z"])]
    source = make_model(nodes, [port("x", x, ["n"])], [port("y", x, ["n"]), port("z", x, ["n"])])
    session = api.InferenceSession(source.SerializeToString(), provider=provider, memory_limit="1M")
    with pytest.raises(api.Error, match="memory_limit is 1048576"):
        session.run(None, {"x": x})
    for _ in range(3):
        assert session.run(None, {"x": x[:80_000]})[0][-1] == -1


def test_a_weightless_engine_has_no_weights_of_idle_functions(tmp_path):
    listed, whole = np.random.default_rng(0).standard_normal((2, 20), np.float32)
    source = kept_in("function", whole)
    source.functions[0].node.append(node("Constant", [], ["v"], value_floats=listed))
    source.graph.node[0].CopyFrom(node("Neg", ["x"], ["y"]))
    api.compile(save(source, tmp_path / "model.onnx"), tmp_path / "bare", weightless=True, device_parts=False)
    assert not any(number.tobytes() in (tmp_path / "bare").read_bytes() for number in (*listed, *whole))
    assert np.array_equal(api.InferenceSession(tmp_path / "bare").run(None, {"x": whole})[0], -whole)


def test_a_replacement_beyond_float16_stays_whole(tmp_path):
    table, x = np.ones((64, 32), np.float32), np.array([1, 2])
    case = Case([node("Gather", ["table", "x"], ["y"])], {"x": x}, {"y": table[x]}, {"table": table})
    api.compile(case.write(tmp_path) / "model.onnx", tmp_path / "engine", precision="fp16", device_parts=False)
    session = api.InferenceSession(tmp_path / "engine", provider="cpu")
    session.set_weights({"table": table * 1e6})
    assert np.array_equal(session.run(None, {"x": x})[0], table[x] * 1e6)
