"""The Python package."""

import gc
import os
import shutil
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import tercel
from tests.support.engines import STAND_IN
from tests.support.harness import (
    BUILD,
    DIGITS,
    ROOT,
    Case,
    gpu_backends,
    identity,
    make_model,
    node,
    port,
    run,
    succeeded,
)

X = np.arange(12, dtype=np.float32).reshape(4, 3)


def open_model(model, **options):
    return tercel.InferenceSession(model.SerializeToString(), **options)


@pytest.fixture
def session():
    nodes = [node("Add", ["a", "b"], ["sum"]), node("Sub", ["a", "b"], ["difference"])]
    shapes = {name: ["rows", 3] for name in ("a", "b", "sum", "difference")}
    return open_model(Case(nodes, {"a": X, "b": X}, {"sum": X, "difference": X}, shapes=shapes).model())


@pytest.mark.parametrize("source", [DIGITS, str(DIGITS), DIGITS.read_bytes()], ids=["path", "text", "bytes"])
def test_stands_in_for_onnxruntime(source):
    feed = {"image": np.random.default_rng(0).random((5, 1, 8, 8), np.float32)}
    ours, theirs = (
        module.InferenceSession(source, providers=["CPUExecutionProvider"]) for module in (tercel, onnxruntime)
    )
    np.testing.assert_allclose(ours.run(None, feed)[0], theirs.run(None, feed)[0], rtol=1e-3, strict=True)
    for a, b in zip(ours.get_inputs() + ours.get_outputs(), theirs.get_inputs() + theirs.get_outputs(), strict=True):
        assert (a.name, a.type, a.shape) == (b.name, b.type, b.shape)
    assert ours.get_modelmeta().producer_name == theirs.get_modelmeta().producer_name
    assert ours.get_providers() == theirs.get_providers()


def test_outputs_come_in_the_order_asked_and_outlive_later_runs(session):
    difference, total = session.run(["difference", "sum"], {"a": 3 * X, "b": X})
    session.run(None, {"a": X, "b": X})
    np.testing.assert_array_equal([difference, total], [2 * X, 4 * X])


@pytest.mark.parametrize("rows", [4, 10_000])
def test_plain_arrays_take_one_call_and_nothing_keeps_them(session, rows, monkeypatch):
    monkeypatch.delattr("tercel._context.Context._run_bound")
    for size in (rows, rows, rows + 1):
        a, b = np.full((size, 3), 3, np.float32), np.ones((3, size), np.float32).T
        feed = {"a": a, "b": b}
        results = session.run(["difference", "sum", "difference"], feed)
        np.testing.assert_array_equal(results, [a - b, a + b, a - b], strict=True)
        assert feed["b"] is b and results[0] is not results[2]
        assert all(result.flags.owndata and result.flags.writeable for result in results)
        lives = [weakref.ref(array) for array in (a, b, *results)]
        del a, b, feed, results
        assert not any(life() is not None for life in lives)


def test_a_run_that_fails_leaves_earlier_results_alone_and_nothing_bound():
    table, indices = np.arange(3, dtype=np.float32), np.ones(10_000, np.int64)
    case = Case([node("Gather", ["table", "i"], ["y"])], {"table": table, "i": indices}, {"y": table[indices]})
    session = open_model(case.model())
    first = session.run(None, case.inputs)
    with pytest.raises(tercel.InvalidArgument, match="out of range"):
        session.run(None, {"table": table, "i": 7 * indices})
    with pytest.raises(tercel.InvalidArgument, match="NUL"):
        session.run(None, {"table": table, "i\0": indices})
    with pytest.raises(tercel.InvalidArgument, match="'table' is missing"):
        session.run(None, {"i": indices})
    np.testing.assert_array_equal(first + session.run(None, {"table": table, "i": 2 * indices}), [indices, 2 * indices])


def test_on_the_stand_in_driver_a_run_on_new_arrays_only_copies_and_replays():
    program = """if True:
        import ctypes, sys, numpy as np, tercel
        from tercel._library import library, report
        calls = ctypes.CDLL("libcuda.so.1").fake_cuda_all_calls
        session = tercel.InferenceSession(sys.argv[1], providers=["cuda"], specialize="off")
        binding = session.io_binding()

        def cost(call, context):
            def counts():
                return {"calls": calls(), **report(library.tercel_report_context, context, b"counters")}
            before, _, after = counts(), call(), counts()
            return {key: after[key] - before[key] for key in after if after[key] != before[key]}

        for _ in range(3):
            costs = []
            for count in (1, 1, 3, 1000, 1000, 1001):
                image = np.ones((count, 1, 8, 8), np.float32)
                binding.bind_cpu_input("image", image)
                session.run_with_iobinding(binding)
                replay = cost(lambda: session.run_with_iobinding(binding), binding._context)
                costs.append((cost(lambda: session.run(None, {"image": image}), session._idle[0]), replay))
        assert all(ours == replay and set(ours) == {"calls", "runs", "replays"} for ours, replay in costs), costs"""
    settings = {"PYTHONPATH": str(ROOT / "python"), "LD_LIBRARY_PATH": str(BUILD / "tests/fake_cuda")}
    succeeded(run(sys.executable, "-c", program, DIGITS, env=os.environ | settings))


def test_a_forked_child_is_told_and_can_open_its_own_session():
    program = """if True:
        import os, pickle, sys, numpy as np, tercel
        session = tercel.InferenceSession(sys.argv[1], providers=["cpu"], specialize="off")
        feed = {"image": np.ones((1000, 1, 8, 8), np.float32)}
        (expected,) = session.run(None, feed)
        if os.fork():
            sys.exit(os.wait()[1] != 0)
        try:
            session.run(None, feed)
        except tercel.Error as error:
            print("fork" in str(error), (pickle.loads(pickle.dumps(session)).run(None, feed)[0] == expected).all())"""
    done = run(sys.executable, "-c", program, DIGITS, env=os.environ | {"PYTHONPATH": str(ROOT / "python")})
    assert succeeded(done) == "True True\n"


def test_the_library_alone_is_enough(tmp_path):
    shutil.copytree(ROOT / "python/tercel", tmp_path / "python/tercel")
    program = """if True:
        import sys, numpy as np, tercel
        (result,) = tercel.InferenceSession(sys.argv[1]).run(None, {"image": np.ones((1, 1, 8, 8), np.float32)})
        print(tercel._native.run_on_arrays, f"{result.sum():.3f}")"""
    library = shutil.copy(BUILD / "libtercel.so", tmp_path)
    settings = {"PYTHONPATH": str(tmp_path / "python"), "TERCEL_LIBRARY": library}
    assert succeeded(run(sys.executable, "-c", program, DIGITS, env=os.environ | settings)) == "None 1.000\n"


UNALIGNED = np.frombuffer(b"." + X.tobytes(), np.float32, offset=1).reshape(X.shape)


@pytest.mark.parametrize(
    "array",
    [X[::-2], np.asfortranarray(X), np.broadcast_to(X[0], (5, 3)), UNALIGNED, X.astype(">f4"), X[:0], X.tolist()],
    ids=["reversed", "fortran", "broadcast", "unaligned", "big-endian", "empty", "list"],
)
def test_any_layout(session, array):
    np.testing.assert_array_equal(session.run(["sum"], {"a": array, "b": array})[0], 2 * np.asarray(array))


@pytest.mark.parametrize(
    "array",
    [
        np.array(2**60 + 1),
        np.array([True, False]),
        np.array(["é", "", "a\0b"], object),
        *(np.array([1, -2, 0], dtype) for dtype in ("f2", ml_dtypes.bfloat16, ml_dtypes.int4, ml_dtypes.int2)),
    ],
    ids=lambda array: array.dtype.name,
)
def test_any_type(array):
    np.testing.assert_array_equal(open_model(identity(array).model()).run(None, {"x": array})[0], array, strict=True)


def test_an_input_without_axes_takes_any_shape():
    text = '<ir_version: 10, opset_import: ["": 21]> g (float x) => (float y) { y = Neg(x) }'
    session = tercel.InferenceSession(onnx.parser.parse_model(text).SerializeToString(), providers=["cpu"])
    for x in np.float32(1), np.float32([2]), np.float32([[3, 4]]), np.float32(5):
        np.testing.assert_array_equal(session.run(None, {"x": np.asarray(x)})[0], -x, strict=True)


def test_sequences():
    before, after = (helper.make_tensor_sequence_value_info(name, TensorProto.FLOAT, None) for name in "st")
    session = open_model(make_model([node("SequenceInsert", ["s", "x"], ["t"])], [before, port("x", X)], [after]))
    assert session.get_inputs()[0].type == "seq(tensor(float))"
    for items in ([], [X[0], X.T]):
        (result,) = session.run(None, {"s": items, "x": X})
        assert [item.tolist() for item in result] == [item.tolist() for item in (*items, X)]


@pytest.mark.parametrize(
    ("outputs", "feed", "message"),
    [
        (None, {"a": X}, "'b'"),
        (None, {"a": X, "b": X, "c": X}, "'c'"),
        (None, {"a": X, "b": X.astype(np.float64)}, "float64"),
        (None, {"a": X, "b": X.T}, "'b'"),
        (["product"], {"a": X, "b": X}, "'product'"),
    ],
)
def test_a_bad_call_raises_and_leaves_the_session_usable(session, outputs, feed, message):
    session.run(None, {"a": X, "b": X})
    with pytest.raises(tercel.InvalidArgument, match=message):
        session.run(outputs, feed)
    np.testing.assert_array_equal(session.run(None, {"a": X, "b": X})[0], 2 * X)


def test_a_bad_model_raises():
    with pytest.raises(tercel.InvalidModel):
        tercel.InferenceSession(b"not a model")
    with pytest.raises(tercel.Unsupported, match="Teleport"):
        open_model(Case([node("Teleport", ["x"], ["y"])], {"x": X}, {"y": X}).model())


def test_providers():
    assert tercel.get_available_providers() == [f"{name.upper()}ExecutionProvider" for name in (*gpu_backends(), "cpu")]
    with pytest.raises(tercel.InvalidArgument, match="colour"):
        tercel.InferenceSession(DIGITS, providers=[("cpu", {"colour": "red"})])
    missing = ("CUDAExecutionProvider", {"device_id": 99})
    with pytest.raises(tercel.Error):
        tercel.InferenceSession(DIGITS, providers=[missing])
    with pytest.warns(RuntimeWarning, match="passing over"):
        session = tercel.InferenceSession(DIGITS, providers=["AbacusExecutionProvider", missing, "cpu"])
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_threads_share_a_session(session):
    def work(seed):
        for rows in np.random.default_rng(seed).integers(1, 5000, 200):
            data = np.full((rows, 3), seed, np.float32)
            np.testing.assert_array_equal(session.run(None, {"a": data, "b": data})[0], 2 * data)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_bound_buffers_are_read_and_written_in_place(session):
    data, total, binding = X.copy(), np.zeros_like(X), session.io_binding()
    binding.bind_input("a", "cpu", 0, np.float32, data.shape, data.ctypes.data)
    binding.bind_cpu_input("b", X + 1)
    binding.bind_output("difference")
    binding.bind_output("sum", "cpu", 0, np.float32, total.shape, total.ctypes.data)
    gc.collect()
    for _ in range(3):
        data += 1
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(total, data + X + 1)
        np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [data - X - 1, total])
    assert binding.report("counters")["runs"] == 3


def test_metadata_is_as_onnxruntime_gives_it():
    x = np.float32([1])
    model = Case([node("Neg", ["x"], ["y"])], {"x": x}, {"y": -x}).model()
    model.producer_name, model.domain, model.doc_string, model.model_version = "maker", "", "caf\u00e9", 1 << 40
    model.graph.name, model.graph.doc_string = "main", "of the graph"
    helper.set_model_props(model, {"": "no key", "empty": "", "bird": "\U0001f985"})
    ours, theirs = (ort.InferenceSession(model.SerializeToString()).get_modelmeta() for ort in (tercel, onnxruntime))
    assert vars(ours) == {key: getattr(theirs, key) for key in vars(ours)}


@pytest.mark.skipif(not STAND_IN.exists(), reason="the stand-in driver is built on Linux only")
@pytest.mark.parametrize(
    "call",
    [
        "large_outputs('cuda', computes=False)",
        "outputs_that_are_held_through_the_next_run()",
        "outputs_beyond_the_pinned_limit()",
        "outputs_across_a_fork()",
    ],
)
def test_large_outputs_are_page_locked_on_cuda(call):
    check = f"from tests.support import device_sessions; device_sessions.{call}"
    variables = {"LD_LIBRARY_PATH": str(STAND_IN), "PYTHONPATH": str(ROOT / "python")}
    succeeded(run(sys.executable, "-c", check, env=os.environ | variables, cwd=ROOT))
