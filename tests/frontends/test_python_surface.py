"""What scripts written for onnxruntime, and other libraries, use of the Python package."""

import gc
import json
import os
import pickle
import queue
import signal
import sys
import threading
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import tercel
import tercel.backend
from tests.support import scaling
from tests.support.harness import BUILD, DIGITS, ROOT, identity, node, run, succeeded
from tests.support.text_models import agree, context_report, ints, normal, open_model, parse

IMAGE = normal(2, 1, 8, 8)


class Foreign:
    """Offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def everyday_script(ort, folder):
    ort.set_default_logger_severity(3)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_profiling, options.profile_file_prefix = True, str(folder / ort.__name__)
    assert "CPUExecutionProvider" in ort.get_available_providers()
    providers = [("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]
    session = ort.InferenceSession(str(DIGITS), sess_options=options, providers=providers)
    results = session.run(None, {"image": IMAGE}, ort.RunOptions())

    image, binding = ort.OrtValue.ortvalue_from_numpy(IMAGE.copy(), "cpu", 0), session.io_binding()
    binding.bind_ortvalue_input("image", image)
    binding.bind_output("probabilities", "cpu")
    image.update_inplace(IMAGE * 2)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    (value,) = binding.get_outputs()
    results += [value.numpy(), session.run_with_ort_values(["probabilities"], {"image": image})[0].numpy()]

    events = json.loads(Path(session.end_profiling()).read_text())
    facts = [value.shape(), value.data_type(), value.element_type(), value.device_name(), value.tensor_size_in_bytes()]
    facts += [session.get_providers(), sum(event["name"] == "model_run" for event in events)]
    facts += [session.get_profiling_start_time_ns() > 0]
    assert any(event["cat"] == "Node" and event["name"].endswith("_kernel_time") for event in events)
    copies = np.array(results)  # onnxruntime's values end with the binding's
    binding.clear_binding_inputs()
    binding.clear_binding_outputs()
    return copies, facts


def test_a_script_needs_only_a_new_import(tmp_path):
    (ours, our_facts), (theirs, their_facts) = (everyday_script(module, tmp_path) for module in (tercel, onnxruntime))
    np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-6)
    assert our_facts == their_facts


def rarer_script(ort, folder):
    model = parse("g (float[N] x, float[1] shift) => (float[N] y) { t = Mul(x, w)  y = Add(t, shift) }", w=normal(1))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(1, np.float32), "shift"))
    model.graph.doc_string = "scales and shifts"
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "absent.bin")
    model.graph.initializer[0].ClearField("raw_data")
    onnx.save(model, folder / "model.onnx")
    options, weight = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.full(1, 3, np.float32))
    options.intra_op_num_threads, options.execution_order = 2, ort.ExecutionOrder.PRIORITY_BASED
    options.add_external_initializers(["w"], [weight])
    options.add_free_dimension_override_by_name("N", 4)
    session = ort.InferenceSession(folder / "model.onnx", options, disabled_optimizers=["ConstantFolding"])
    session.set_providers(["CPUExecutionProvider"])
    session.disable_fallback()

    answers, x = queue.Queue(), np.arange(4, dtype=np.float32)
    session.run_async(["y"], {"x": x}, lambda outputs, tag, error: answers.put((outputs[0].tolist(), tag, error)), 7)
    feed = {"x": ort.OrtValue.ortvalue_from_numpy(x), "shift": weight}
    (shifted,) = session.run_with_ort_values(None, input_dict_ort_values=feed)
    bits = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.zeros(2, np.uint16), onnx.TensorProto.BFLOAT16)
    ports = [(port.name, port.shape) for port in session.get_inputs() + session.get_overridable_initializers()]
    facts = [ports, session.get_modelmeta().graph_description, bits.data_type(), bits.has_value()]
    return answers.get(timeout=60), shifted.numpy().tolist(), facts


def test_rarer_calls_need_only_a_new_import(tmp_path):
    assert rarer_script(tercel, tmp_path) == rarer_script(onnxruntime, tmp_path)


def test_a_file_that_will_not_be_written_is_warned_of():
    with pytest.warns(RuntimeWarning, match="tercel.compile"):
        tercel.InferenceSession(DIGITS, tercel.SessionOptions(optimized_model_filepath="optimized.onnx"))


def test_options_of_gpu_providers_are_translated():
    options = {"device_id": 0, "trt_fp16_enable": True, "cudnn_conv_algo_search": "DEFAULT"}
    options |= {"trt_builder_optimization_level": 5, "gpu_mem_limit": 2**64 - 1, "user_compute_stream": None}
    session = tercel.InferenceSession(DIGITS, providers=["TercelExecutionProvider"], provider_options=[options])
    assert [*session.get_provider_options().values()] == [{"device": "0", "precision": "fp16"}]


def test_the_narrowest_precision_wins_in_any_order_and_tercels_own_key_over_all():
    def settings(**options):
        return tercel.InferenceSession(DIGITS, providers=[("cpu", options)]).get_provider_options()[
            "CPUExecutionProvider"
        ]

    assert settings(trt_fp16_enable="True", use_tf32=1, nv_weight_streaming_budget=-1) == {"precision": "fp16"}
    assert settings(precision="fp32", trt_fp16_enable=True, nv_weight_streaming_budget="0") == {"precision": "fp32"}
    usual = {"nv_max_shared_mem_size": 0, "nv_use_external_data_initializer": 1, "nv_use_sync_gpu_allocator": 0}
    assert settings(nv_weight_streaming_budget="0B", **usual) == {"weight_budget": "0B"}


def test_options_may_be_numbers_of_numpy_and_paths(tmp_path):
    session = tercel.InferenceSession(DIGITS, providers=["cpu"], threads=np.int64(1), cache=tmp_path)
    assert [*session.get_provider_options().values()] == [{"threads": "1", "cache": str(tmp_path)}]
    with pytest.raises(tercel.InvalidArgument, match="no streams"):
        tercel.InferenceSession(DIGITS, providers=["cpu"], user_compute_stream=np.uint64(16))


def test_a_sequence_is_not_passed_off_as_a_tensor():
    session = open_model(parse("g (float[2] x) => (seq(float[2]) s) { s = SequenceConstruct(x, x) }"))
    with pytest.raises(tercel.Unsupported, match="sequences"):
        session.run_with_ort_values(None, {"x": tercel.OrtValue.ortvalue_from_numpy(normal(2))})


def test_a_binding_has_no_outputs_before_it_has_run():
    binding = tercel.InferenceSession(DIGITS).io_binding()
    binding.bind_output("probabilities")
    for outputs in (binding.copy_outputs_to_cpu, binding.get_outputs):
        with pytest.raises(tercel.InvalidArgument, match="no finished run"):
            outputs()


def test_a_signal_handler_may_set_terminate():
    program = """if True:
        import contextlib, signal, sys, numpy as np, tercel
        session, options = tercel.InferenceSession(sys.argv[1], providers=["cpu"]), tercel.RunOptions()
        feed, signals = {"image": np.ones((1, 1, 8, 8), np.float32)}, []
        session.run(None, feed)
        def toggle(number, frame):
            options.terminate = not options.terminate
            signals.append(number)
            if len(signals) < 300:
                signal.setitimer(signal.ITIMER_REAL, 1e-4)
        signal.signal(signal.SIGALRM, toggle)
        signal.raise_signal(signal.SIGALRM)
        while len(signals) < 300:
            with contextlib.suppress(tercel.Cancelled):
                session.run(None, feed, options)
        session.run(None, feed)"""
    succeeded(
        run(sys.executable, "-c", program, DIGITS, env=os.environ | {"PYTHONPATH": str(ROOT / "python")}, timeout=30)
    )


def test_terminate_stops_a_run():
    with pytest.raises(tercel.Cancelled):
        tercel.InferenceSession(DIGITS).run(None, {"image": IMAGE}, tercel.RunOptions(terminate=True))


@pytest.mark.parametrize("least", [3, 100_000])
def test_repeated_runs_give_arrays_that_never_change(least):
    session = open_model(parse("g (float[N] x) => (float[N] y, float[N] z) { y = Neg(x)  z = Abs(x) }"))
    feeds = [normal(size) + step for step, size in enumerate([least] * 6 + [least + 1] + [least] * 4)]
    names = [["y"]] * 4 + [["z", "y"]] * 7
    results = [session.run(chosen, {"x": x}) for chosen, x in zip(names, feeds, strict=True)]
    for x, chosen, result in zip(feeds, names, results, strict=True):
        np.testing.assert_array_equal(result, [{"y": -x, "z": abs(x)}[name] for name in chosen])
    assert context_report(session, "counters")["runs"] == len(feeds)
    with pytest.raises(tercel.InvalidArgument, match="float64"):
        session.run(None, {"x": np.zeros(3)})


@pytest.mark.parametrize(("steady", "copies"), [(1, 1), (4, 1), (4, 20_000)])
def test_repeated_runs_whose_output_shapes_follow_the_data(steady, copies):
    model = parse("g (int64[N] x) => (int64[1,M] y) { y = NonZero(x) }")
    feeds = [(1, 0, 2)] * steady + [(1, 1, 1), (0, 0, 0), (0, 5, 5)]
    agree(model, *({"x": ints(*values * copies)} for values in feeds))


@pytest.mark.parametrize("array", [IMAGE, IMAGE[:, :, ::-1], IMAGE.swapaxes(2, 3), IMAGE[:0]], ids=range(4))
def test_dlpack_inputs(array):
    session = tercel.InferenceSession(DIGITS)
    np.testing.assert_array_equal(*(session.run(None, {"image": data})[0] for data in (Foreign(array), array)))


def test_dlpack_shares_memory_and_keeps_it_alive_as_long_as_needed():
    array = normal(3, 2)
    address, life = array.ctypes.data, weakref.ref(array)
    view = np.from_dlpack(tercel.OrtValue.from_dlpack(array))
    del array
    gc.collect()
    assert view.ctypes.data == address and life() is not None
    np.testing.assert_array_equal(view, normal(3, 2), strict=True)
    del view
    gc.collect()
    assert life() is None


def test_dlpack_carries_types_that_numpy_lacks_and_refuses_what_it_cannot():
    value = tercel.OrtValue.ortvalue_from_numpy(normal(2, 3).astype(ml_dtypes.bfloat16))
    np.testing.assert_array_equal(tercel.OrtValue.from_dlpack(value).numpy(), value.numpy(), strict=True)
    for unfit in (value.growing(1), tercel.OrtValue.ortvalue_from_numpy(np.array(["text"]))):
        with pytest.raises(BufferError):
            unfit.__dlpack__()


@pytest.mark.full
def test_dlpack_with_torch():
    import torch

    session, tensor = tercel.InferenceSession(DIGITS), torch.from_numpy(IMAGE).transpose(2, 3)
    (value,) = session.run_with_ort_values(None, {"image": tensor})
    np.testing.assert_array_equal(torch.from_dlpack(value), session.run(None, {"image": tensor.numpy()})[0])


def test_device_tensors_are_ordered_and_described_on_the_stand_in_driver():
    program = """if True:
        import numpy as np, tercel
        value = tercel.OrtValue.ortvalue_from_numpy(np.arange(6.0), "cuda")
        class Producer:
            __dlpack_device__ = value.__dlpack_device__
            def __dlpack__(self, stream):
                print(stream)
                return value.__dlpack__()
        shared = tercel.OrtValue.from_dlpack(Producer())
        print(shared.__dlpack_device__(), shared.data_ptr() == value.data_ptr(), shared.numpy().sum())"""
    settings = {"PYTHONPATH": str(ROOT / "python"), "LD_LIBRARY_PATH": str(BUILD / "tests/fake_cuda")}
    assert succeeded(run(sys.executable, "-c", program, env=os.environ | settings)) == "1\n(2, 0) True 15.0\n"


def test_a_binding_keeps_outputs_where_each_was_asked_for():
    program = """if True:
        import sys, numpy as np, tercel
        session = tercel.InferenceSession(sys.argv[1], providers=["interpreter"])
        binding = session.io_binding()
        binding.bind_cpu_input("image", np.ones((1, 1, 8, 8), np.float32))
        for place in ("interpreter", "cpu"):
            binding.bind_output("probabilities", place)
            session.run_with_iobinding(binding)
            (value,) = binding.get_outputs()
            print(value.device_name(), f"{value.numpy().sum():.3f}")"""
    settings = {"PYTHONPATH": str(ROOT / "python"), "TERCEL_LIBRARY": str(BUILD / "libtercel-checked.so")}
    done = run(sys.executable, "-c", program, DIGITS, env=os.environ | settings)
    assert succeeded(done) == "interpreter 1.000\ncpu 1.000\n"


@pytest.mark.parametrize("source", [DIGITS, DIGITS.read_bytes()], ids=["path", "bytes"])
def test_sessions_pickle(source):
    session = tercel.InferenceSession(source, providers=[("cpu", {"threads": 1})], specialize="off")
    twin = pickle.loads(pickle.dumps(session))
    assert twin.get_provider_options() == session.get_provider_options()
    np.testing.assert_array_equal(twin.run(None, {"image": IMAGE}), session.run(None, {"image": IMAGE}))


class Labelled(tercel.InferenceSession):
    def __init__(self, label):
        super().__init__(DIGITS, memory_limit=1.5 * 2**30)
        self.label = label


def test_subclasses_pickle():
    twin = pickle.loads(pickle.dumps(Labelled("digits")))
    assert twin.label == "digits" and twin.run(None, {"image": IMAGE})[0].shape == (2, 10)


def test_ctrl_c_cancels_opening():
    stages = []

    def press(stage, done, total):
        stages.append(stage)
        signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            tercel.InferenceSession(DIGITS, shapes="image:1x1x8x8", progress=press)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert len(stages) <= 2


@pytest.fixture
def press_ctrl_c_soon():
    handler, timers = signal.signal(signal.SIGINT, signal.default_int_handler), []

    def press():
        timers.append(threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]))
        timers[-1].start()

    yield press
    for timer in timers:
        timer.cancel()
    signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize("by_ctrl_c", [True, False])
def test_a_compilation_inside_a_run_can_be_stopped(by_ctrl_c, press_ctrl_c_soon):
    model = scaling.deep_layers(10000)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    session, options = open_model(model), tercel.RunOptions()
    with pytest.raises(KeyboardInterrupt if by_ctrl_c else tercel.Cancelled):
        press_ctrl_c_soon() if by_ctrl_c else threading.Timer(0.05, setattr, [options, "terminate", True]).start()
        session.run(None, {"v0": scaling.X}, options)
    assert context_report(session, "counters")["compilations"] == 0
    np.testing.assert_allclose(session.run(None, {"v0": scaling.X})[0].sum(1), 1, rtol=1e-5)


def test_ctrl_c_ends_an_endless_loop_each_time(press_ctrl_c_soon):
    body = "b (int64 i, bool on, int64 x) => (bool still, int64 next) { still = Identity(on)  next = Identity(i) }"
    session = open_model(parse(f'g (int64 n) => (int64 y) {{ y = Loop<body = {body}>(n, "", n) }}'))
    for _ in range(2):
        assert [session.run(None, {"n": np.array(3)}) for _ in range(3)] == [[2]] * 3
        with pytest.raises(KeyboardInterrupt):
            press_ctrl_c_soon()
            session.run(None, {"n": np.array(2**62)})


def test_onnx_backend():
    x = normal(2, 3)
    assert tercel.backend.supports_device("CPU") and not tercel.backend.supports_device("ABACUS")
    assert tercel.backend.is_compatible(identity(x).model())
    assert not tercel.backend.is_compatible(parse("g (float x) => (float y) { y = local.Unknown(x) }"))
    for inputs in (x, [x], {"x": x}):
        np.testing.assert_array_equal(tercel.backend.run_model(identity(x).model(), inputs), [x])
    np.testing.assert_array_equal(tercel.backend.run_node(node("Sub", ["a", "b"], ["c"]), [3 * x, x]), [3 * x - x])


def test_a_pinned_value_is_a_host_array():
    session = tercel.InferenceSession(DIGITS)
    image = session.pinned_empty(IMAGE.shape, IMAGE.dtype).numpy()
    image[:] = IMAGE
    np.testing.assert_array_equal(session.run(None, {"image": image}), session.run(None, {"image": IMAGE}))
