"""Calls that must mean in the Python package what they mean in onnxruntime."""

import gc
import pickle
import sys
import weakref

import numpy as np
import onnx
import onnxruntime
import pytest

import tercel
from tests.support.harness import succeeded
from tests.support.text_models import normal, open_model, parse
from tests.support.wgpu import needs_wgpu, on_wgpu

NEG = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }").SerializeToString()
OrtValue = tercel.OrtValue


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def refuse_progress(*_):
    raise KeyError


@pytest.mark.parametrize(
    "call",
    [
        lambda session, x: session.run(None, {"x": x}),
        lambda session, x: session.run(None, {"x": x[0], "other": x}),
        lambda session, x: session.run(None, {"x": x[0]}, tercel.RunOptions(terminate=True)),
        lambda session, x: session.io_binding().bind_cpu_input("other", x),
        lambda session, x: session.set_weights({"other": x}),
        lambda session, x: session.warm_up({"x": [77]}, refuse_progress),
    ],
)
def test_a_failure_keeps_no_input_alive(call, no_collector):
    session, x = tercel.InferenceSession(NEG, providers=["cpu"]), np.ones((2, 3), np.float32)
    life = weakref.ref(x)
    try:
        call(session, x)
    except (tercel.Error, KeyError):
        del x
    assert life() is None


def test_deterministic_compute_gives_the_same_bits_every_time():
    options, feed = tercel.SessionOptions(), {"x": normal(16, 7)}
    options.use_deterministic_compute = True
    model = parse("g (float[N,M] x) => (float[N,M] y) { y = Softmax(x) }").SerializeToString()
    session, results = tercel.InferenceSession(model, options, ["cpu"]), set()
    for _ in range(3):
        results |= {session.run(None, feed)[0].tobytes() for _ in range(20)}
        session.settle()
    assert len(results) == 1


def test_a_missing_provider_is_passed_over_whatever_its_options():
    odd = {"device_id": 99, "trt_int8_calibration_table_name": "table"}
    with pytest.warns(RuntimeWarning, match="passing over"):
        session = tercel.InferenceSession(NEG, providers=[("TensorrtExecutionProvider", odd), "cpu"])
    assert session.get_providers() == ["CPUExecutionProvider"]
    with pytest.raises(tercel.InvalidArgument, match="trt_int8_enable"):
        tercel.InferenceSession(NEG, providers=[("cpu", {"trt_int8_enable": True}), "cpu"])
    tercel.InferenceSession(NEG, providers=[("cpu", {"trt_int8_enable": False})])


def test_a_model_in_memory_finds_its_data_in_the_named_folder(tmp_path):
    model = parse("g (float[300] x) => (float[300] y) { y = Add(x, w) }", w=normal(300))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    options, source = tercel.SessionOptions(), (tmp_path / "model.onnx").read_bytes()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    session = tercel.InferenceSession(source, options)
    for each in session, pickle.loads(pickle.dumps(session)):
        np.testing.assert_array_equal(each.run(None, {"x": np.zeros(300, np.float32)})[0], normal(300))
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/w.bin").symlink_to(tmp_path / "w.bin")
    with pytest.raises(tercel.Error, match="leads out"):
        tercel.InferenceSession(source, data_folder=tmp_path / "inner")


def test_initialisers_of_the_options_and_of_the_keyword_both_count():
    model = parse("g (float[3] x) => (float[3] y) { s = Add(x, a)  y = Add(s, b) }", a=normal(3), b=normal(3) + 1)
    options, one = tercel.SessionOptions(), np.ones(3, np.float32)
    options.add_initializer("a", OrtValue.ortvalue_from_numpy(one * 10))
    session = tercel.InferenceSession(model.SerializeToString(), options, weights={"b": one * 100})
    assert session.run(None, {"x": one})[0].tolist() == [111] * 3


@pytest.mark.parametrize("shape", ["2,3", "N,3"])
def test_outputs_without_a_type_are_described_as_in_onnxruntime(shape):
    graph = f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Neg(x)  m = MatMul(y, w)  i = ArgMax<axis=1>(m) }}"
    model = parse(graph, w=normal(3, 5))
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, "mi"))
    sessions = open_model(model), onnxruntime.InferenceSession(model.SerializeToString())
    ours, theirs = ([(port.name, port.type, port.shape) for port in session.get_outputs()] for session in sessions)
    assert ours == theirs


def test_an_inferred_size_that_holds_for_some_inputs_alone_stays_open():
    model = parse("g (float[N] x) => () { y = Slice(x, start, end) }", start=[0], end=[64])
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info("y"))
    assert open_model(model).get_outputs()[0].shape == [None]


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_a_capsule_is_taken_once_and_freed(version, no_collector):
    array = normal(3, 2)
    capsule, life = array.__dlpack__(max_version=version), weakref.ref(array)
    value = OrtValue.from_dlpack(capsule)
    assert value.data_ptr() == array.ctypes.data
    with pytest.raises(tercel.InvalidArgument, match="not yet used"):
        OrtValue.from_dlpack(capsule)
    del array, capsule
    assert life() is not None
    del value
    gc.collect()
    assert life() is None


def test_update_inplace_takes_the_older_name_of_its_parameter():
    value = OrtValue.ortvalue_from_shape_and_type([3], np.float32)
    value.update_inplace(np_arr=normal(3))
    np.testing.assert_array_equal(value.numpy(), normal(3))


def test_an_export_copies_when_asked_to():
    array = normal(3, 2)
    copy = np.from_dlpack(OrtValue.ortvalue_from_numpy(array), copy=True)
    np.testing.assert_array_equal(copy, array, strict=True)
    assert not np.shares_memory(copy, array)


@pytest.mark.parametrize("package", [onnxruntime, tercel])
def test_the_array_of_a_host_tensor_follows_its_runs(package):
    session = package.InferenceSession(NEG, providers=["CPUExecutionProvider"])
    x, y = (package.OrtValue.ortvalue_from_shape_and_type([2], np.float32) for _ in "xy")
    binding, result = session.io_binding(), y.numpy()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    x.numpy()[:] = 1, 2
    session.run_with_iobinding(binding)
    assert result.tolist() == [-1, -2]


ON_A_GPU = f"""
import numpy as np, pytest, tercel
session = tercel.InferenceSession({NEG!r}, providers=["vulkan"])
binding, staging = session.io_binding(), np.ones(2, np.float32)
binding.bind_cpu_input("x", staging)
binding.bind_output("y", "gpu")
staging[:] = 5
session.run_with_iobinding(binding)
(y,) = binding.get_outputs()
print(y.numpy(), np.from_dlpack(y, device="cpu"))
with pytest.raises(tercel.InvalidArgument, match="device 7"):
    binding.bind_input("x", "gpu", 7, np.float32, [2], y.data_ptr())
with pytest.raises(tercel.InvalidArgument, match="device 1"):
    binding.bind_output("y", "gpu", 1)
"""


@needs_wgpu
def test_a_gpu_binding_copies_a_host_array_and_refuses_another_device():
    assert succeeded(on_wgpu("-c", ON_A_GPU, program=sys.executable)).strip() == "[-1. -1.] [-1. -1.]"
