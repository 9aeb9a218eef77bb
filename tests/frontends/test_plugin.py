"""The plugin, through stock ONNX Runtime. The interpreter stands in for a GPU that has memory of its own."""

import os
import re
import shutil
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from packaging.version import Version

from tests.support import plugin_checks
from tests.support.harness import BUILD, DIGITS, ROOT, gpu_backends, make_model, node, port, run, slow, succeeded
from tests.support.real_models import make_case
from tests.support.text_models import ints, normal, parse
from tests.support.wgpu import needs_wgpu, on_wgpu
from zoo import plugin

pytestmark = pytest.mark.skipif(not (BUILD / "libtercel_ep.so").exists(), reason="`make plugin` got no headers")
IMAGE = {"image": normal(2, 1, 8, 8)}
OLDEST = ROOT / ".tools/oldest"
FROM_ENGINE_ALONE = r'"kernels": {"from_engine": [1-9]\d*, "from_cache": 0, "made": 0}'
DEVICES = ["cpu", "interpreter", *gpu_backends()]


def environment_for(release, **others):
    assert release == "newest" or OLDEST.exists(), "`make test` fetches the oldest onnxruntime"
    path = [*([OLDEST] if release == "oldest" else []), ROOT / "python"]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path)), **others}


def check(function, provider, *arguments, release="newest"):
    """Calls the function in a process with that release of ONNX Runtime, and returns what it gave, as text."""
    environment = environment_for(release)
    if provider == "interpreter":
        environment["LD_PRELOAD"] = environment["TERCEL_LIBRARY"] = str(BUILD / "libtercel-checked.so")
    call = f"{function.__module__}.{function.__name__}(*{(provider, *arguments)!r})"
    words = ["-c", f"from pathlib import PosixPath; import {function.__module__}; print({call})"]
    return succeeded(run(sys.executable, *words, cwd=ROOT, env=environment))


def agree(model, *feeds, **options):
    model = model.SerializeToString()
    session, reference = plugin.open_session(model, "cpu", **options), plugin.reference(model)
    for feed in feeds:
        for actual, expected in zip(session.run(None, feed), reference.run(None, feed), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, strict=True)


def assigned_parts(model, **options):
    config = {"session.record_ep_graph_assignment_info": 1}
    session = plugin.open_session(model.SerializeToString(), "cpu", config, fallback=True, **options)
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == plugin.NAME]
    return sorted(sorted(member.op_type for member in part.get_nodes()) for part in parts)


@pytest.mark.parametrize("release", ["newest", slow("oldest")])
@pytest.mark.parametrize("provider", DEVICES)
@pytest.mark.parametrize("name", ["shapes_and_threads", "split_model", "bound_tensors", "context_model"])
def test_on_each_device(name, provider, release):
    check(getattr(plugin_checks, name), provider, release=release)


def test_nvidias_budget_decides_whether_weights_stream():
    assert check(plugin_checks.streamed_weights, "interpreter", "0B") == "ran\n"
    assert "memory_budget" in check(plugin_checks.streamed_weights, "interpreter", "100%")


@pytest.mark.parametrize(
    ("provider", "release", "every"),
    [
        ("cpu", "newest", 10),
        *(slow(provider, release, 1) for provider in DEVICES for release in ("oldest", "newest")),
    ],
)
def test_node_tests(provider, release, every):
    counts = check(plugin.check_node_cases, provider, every, release=release)
    (passed,) = (int(part.split()[0]) for part in counts.strip().split(", ") if part.endswith(plugin.PASSED))
    assert passed * every > 1300


@pytest.mark.full
@pytest.mark.parametrize("release", ["oldest", "newest"])
@pytest.mark.parametrize("provider", ["cpu", *gpu_backends()])
@pytest.mark.parametrize("name", ["minilm", "resnet50"])
def test_real_models(name, provider, release):
    check(plugin.check_model, provider, make_case(name) / "model.onnx", release=release)


EACH_DEVICE = """
import sys, numpy, onnxruntime as ort, tercel
ort.register_execution_provider_library("tercel", tercel.ep.get_library_path())
for device in (device for device in ort.get_ep_devices() if device.ep_name in tercel.ep.get_ep_names()):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices([device], {})
    (result,) = ort.InferenceSession(sys.argv[1], options).run(None, {"image": numpy.ones((1, 1, 8, 8), "f4")})
    print(device.ep_metadata["provider"], f"{result.sum():.3f}")
print(*tercel.get_available_providers())
"""


@needs_wgpu
def test_every_device_is_offered_and_emulated_gpus_come_last():
    *offered, listed = succeeded(on_wgpu("-c", EACH_DEVICE, DIGITS, program=sys.executable)).splitlines()
    assert offered[-3:] == ["cpu 1.000", "vulkan 1.000", "webgpu 1.000"]
    assert listed.endswith("CPUExecutionProvider VulkanExecutionProvider WebGpuExecutionProvider")


def test_an_unknown_operator_splits_the_model():
    model = parse("""g (float[N,3,4] x) => (float[N,3,4] y) {
        a = Relu(x)  b = com.microsoft.Inverse(square)  c = Tanh(a)  d = MatMul(c, b)  y = Add(d, a) }""")
    model.graph.input.append(port("w", normal(4, 4)))
    model.graph.node.insert(0, node("Abs", ["w"], ["square"]))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    assert assigned_parts(model) == [["Abs", "Relu", "Tanh"], ["Add", "MatMul"]]
    agree(model, *({"x": normal(rows, 3, 4), "w": normal(4, 4)} for rows in (2, 5)), fallback=True)
    with pytest.raises(Exception, match="fallback to CPU EP has been explicitly disabled"):
        agree(model)


def test_a_node_that_tercel_would_refuse_is_left_to_onnxruntime():
    # ONNX Runtime lets this operator have any attribute.
    model = parse(
        """g (float[3,4] x) => (float[3,4] y) { a = Relu(x)  b = SimplifiedLayerNormalization<future = 1>(a, w)
        y = SimplifiedLayerNormalization(b, w) }""",
        w=normal(4),
    )
    assert assigned_parts(model) == [["Relu"], ["SimplifiedLayerNormalization"]]
    agree(model, {"x": normal(3, 4)}, fallback=True)


def test_a_sequence_stays_inside_a_part_or_outside():
    model = parse("""g (float[4,2] x, int64 i) => (float[1,2] y) {
        a = Relu(x)  s = SplitToSequence(a)  b = SequenceAt(s, i)  y = Neg(b) }""")
    assert assigned_parts(model) == [["Neg", "Relu", "SequenceAt", "SplitToSequence"]]
    assert assigned_parts(model, nv_op_types_to_exclude="Cos, SequenceAt") == [["Neg"], ["Relu"]]
    agree(model, {"x": normal(4, 2), "i": np.array(2)}, fallback=True, nv_op_types_to_exclude="SequenceAt")


@pytest.mark.parametrize("excluded", ["", "Sub", "Loop"])
def test_control_flow_with_outer_values(excluded):
    model = parse(
        """g (float[300] x, bool c, int64 n) => (float[300] y) { r = Relu(x)
        y = Loop(n, , r) <body = b (int64 i, bool go, float[300] s) => (bool on, float[300] t) { on = Identity(go)
          t = If(c) <then_branch = p () => (float[300] u) { u = Add(s, w) },
                     else_branch = q () => (float[300] v) <float k = {2.0}> { m = Mul(s, k)  v = Sub(m, x) }> }> }""",
        w=normal(300),
    )
    feeds = ({"x": normal(300) + 1, "c": np.array(c), "n": np.array(3)} for c in (True, False))
    is_split = bool(excluded) or Version(onnxruntime.__version__) < Version("1.28")
    agree(model, *feeds, fallback=is_split, nv_op_types_to_exclude=excluded)


@pytest.mark.full
def test_models_in_the_oldest_release():
    words = ["-m", "pytest", __file__, "-k", "not newest and not oldest"]
    succeeded(run(sys.executable, *words, cwd=ROOT, env=environment_for("oldest")))


def test_a_branch_with_an_outer_weight_is_taken_by_every_release():
    model = parse(
        """g (float[300] x, bool c) => (float[300] y) { r = Relu(x)
        y = If(c) <then_branch = p () => (float[300] u) { u = Add(r, w) },
                   else_branch = q () => (float[300] v) { v = Mul(x, w) }> }""",
        w=normal(300),
    )
    agree(model, *({"x": normal(300) + 1, "c": np.array(c)} for c in (True, False)))


@pytest.mark.parametrize("stale", [[1, 4], ["other", 4], [4, 1]])
def test_stale_inner_shapes_are_no_promise(stale):
    model = parse("g (float[N,4] x) => (float[N,4] y) { a = Neg(x)  b = Relu(a)  c = Tanh(b)  y = Add(c, a) }")
    model.graph.value_info.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, stale) for name in "abc")
    feeds = [{"x": normal(rows, 4)} for rows in (1, 2, 5)]
    agree(model, *feeds, fallback=True, nv_op_types_to_exclude="Relu")


def test_a_stale_size_that_follows_the_data_is_no_promise():
    model = parse("g (int64[3] x) => (int64[1,M] y) <int64[1,2] a> { a = NonZero(x)  y = Neg(a) }")
    feeds = [{"x": ints(*values)} for values in [(1, 0, 2), (1, 1, 1)]]
    agree(model, *feeds, fallback=True, nv_op_types_to_exclude="NonZero")


def test_output_shapes_may_follow_the_data():
    model = parse("g (int64[N] x) => (int64[1,M] y, int64[N] z) { y = NonZero(x)  z = Neg(x) }")
    agree(model, *({"x": ints(*values)} for values in [(1, 0, 2), (1, 0, 2), (0, 0, 0), (3, 4, 5), (7,)]))


def test_an_initialiser_that_is_an_input_can_be_overridden():
    model = parse("g (float[300] x, float[300] w) => (float[300] y) { y = Mul(x, w) }", w=normal(300))
    agree(model, {"x": normal(300)}, {"x": normal(300), "w": normal(300) + 1})


def test_a_failed_run_leaves_the_session_usable():
    model = parse("g (float[3] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }").SerializeToString()
    session = plugin.open_session(model, "cpu")
    with pytest.raises(Exception, match="out of range"):
        session.run(None, {"x": normal(3), "i": ints(7)})
    assert session.run(None, {"x": normal(3), "i": ints(1)}) == [normal(3)[1]]


def test_options():
    rtx = {"device_id": "0", "enable_cuda_graph": "1", "nv_profile_min_shapes": "image:1x1x8x8"}
    assert plugin.open_session(DIGITS, "cpu", **rtx).run(None, IMAGE)[0].shape == (2, 10)
    for key, value in {"nv_colour": "red", "precision": "fp7", "shapes": "image", "device_id": "1"}.items():
        with pytest.raises(Exception, match=key):
            plugin.open_session(DIGITS, "cpu", **{key: value})


def test_shapes_with_commas_reach_only_their_own_part():
    session = plugin.open_session(
        DIGITS, "cpu", fallback=True, nv_op_types_to_exclude="Relu", shapes="image:2, 1, 8, 8"
    )
    assert session.run(None, IMAGE)[0].shape == (2, 10)
    with pytest.raises(Exception, match="size 2 on axis 0"):
        session.run(None, {"image": normal(3, 1, 8, 8)})


def on_the_stand_in_driver(program, *arguments, release="newest"):
    driver = f"{BUILD}/tests/fake_cuda:{BUILD}/tests/fake_cuda/assembler"
    environment = environment_for(release, LD_LIBRARY_PATH=driver, TERCEL_CUDA_ASSEMBLER="on")
    done = run(sys.executable, "-c", program, *arguments, cwd=ROOT, env=environment)
    succeeded(done)
    return done


@pytest.mark.parametrize("release", ["oldest", "newest"])
def test_several_devices_may_be_chosen_beside_a_cuda_card(release):
    program = """if True:
        import sys, numpy, onnxruntime as ort
        from zoo import plugin
        devices = list(plugin.devices().values())
        by_policy, best_first, best_last = (ort.SessionOptions() for _ in range(3))
        by_policy.set_provider_selection_policy(ort.OrtExecutionProviderDevicePolicy.PREFER_GPU)
        best_first.add_provider_for_devices(devices[::-1], {})
        best_last.add_provider_for_devices(devices, {})
        for options in by_policy, best_first, best_last:
            session = ort.InferenceSession(sys.argv[1], options, enable_fallback=False)
            session.run(None, {"image": numpy.ones((1, 1, 8, 8), "f4")})
            print(session.get_providers()[0])"""
    assert on_the_stand_in_driver(program, DIGITS, release=release).stdout.split() == [plugin.NAME] * 3


@pytest.mark.parametrize("release", ["oldest", "newest"])
def test_alone_the_plugin_never_waits_for_the_whole_device(release):
    """Its copies wait for the user's stream alone, and a part waits for its own work alone."""
    program = """if True:
        import ctypes, sys, numpy
        from zoo.plugin import open_session
        stream, driver = ctypes.c_void_p(), ctypes.CDLL("libcuda.so.1")
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context := ctypes.c_void_p()), 0)
        driver.cuCtxPushCurrent_v2(context)
        driver.cuStreamCreate(ctypes.byref(stream), 1)
        for excluded, options in ("", {}), ("Relu", {}), ("Relu", {"user_compute_stream": str(stream.value)}):
            session = open_session(sys.argv[1], "cuda", fallback=True, nv_op_types_to_exclude=excluded, **options)
            for _ in range(3):
                session.run(None, {"image": numpy.ones((1, 1, 8, 8), "f4")})
        print(driver.fake_cuda_calls(b"cuCtxSynchronize"), driver.fake_cuda_calls(b"cuStreamSynchronize") > 0)"""
    assert on_the_stand_in_driver(program, DIGITS, release=release).stdout.split() == ["0", "True"]


def test_page_locked_tensors_are_not_staged():
    program = """if True:
        import ctypes, numpy, onnxruntime as ort
        from zoo import plugin
        info = plugin.devices()["cuda"].memory_info(ort.OrtDeviceMemoryType.HOST_ACCESSIBLE)
        calls, shape = ctypes.CDLL("libcuda.so.1").fake_cuda_calls, [1 << 20]
        there = ort.OrtValue.ortvalue_from_shape_and_type(shape, numpy.float32, "gpu", 0, 0x10DE)
        pinned = ort.OrtValue.ortvalue_from_shape_and_type(shape, numpy.float32, memory_info=info)
        ort.copy_tensors([pinned], [there])
        print(info.name, calls(b"cuMemcpyHtoDAsync_v2"))"""
    assert on_the_stand_in_driver(program).stdout.split() == ["CudaPinned", "1"]


BESIDE_A_QUEUEING_PROVIDER = """
import ctypes, sys, numpy, onnx.parser, onnxruntime as ort
from concurrent.futures import ThreadPoolExecutor
from zoo import plugin
ours = plugin.devices()
ort.register_execution_provider_library("other", sys.argv[1])
other = next(device for device in ort.get_ep_devices() if device.ep_name.startswith("Queueing"))
OPERATORS = {"C": "Relu", "T": "Unique", "H": "Abs"}
for case in sys.argv[2:]:
    order, layout = case.split(":")
    nodes = "  ".join(f"t{i + 1} = {OPERATORS[stage]}(t{i})" for i, stage in enumerate(layout))
    text = f'<ir_version: 10, opset_import: ["": 21]> g (float[N] t0) => (float[N] t{len(layout)}) {{ {nodes} }}'
    options = ort.SessionOptions()
    options.graph_optimization_level, options.enable_mem_reuse = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, False
    for name in order.split(","):
        own = {"nv_op_types_to_exclude": "Relu,Abs"} if name in ours else {}
        options.add_provider_for_devices([ours.get(name, other)], own)
    session = ort.InferenceSession(onnx.parser.parse_model(text).SerializeToString(), options, enable_fallback=False)
    inputs = [numpy.arange(64, dtype="f4") + i for i in range(300)]
    is_wrong = lambda x: not numpy.array_equal(session.run(None, {"t0": x})[0], x)
    with ThreadPoolExecutor(4) as pool:
        print(case, sum(pool.map(is_wrong, inputs)))
    calls = ctypes.CDLL("libcuda.so.1").fake_cuda_calls
    def copy_waits():
        before = calls(b"cuCtxSynchronize")
        ort.OrtValue.ortvalue_from_numpy(inputs[0], "gpu", 0, 0x10DE)
        return calls(b"cuCtxSynchronize") > before
    assert copy_waits() or order != "cuda,other", "the allocator has not noticed the other provider"
    del session
    assert not copy_waits(), "the device still counts as shared"
"""


@pytest.mark.parametrize("release", ["oldest", "newest"])
def test_beside_a_provider_that_queues_its_work(release):
    """C is a node of the other provider, and H one of ONNX Runtime's CPU provider. T is Tercel's, and a host step,
    since the stand-in driver runs no kernel."""
    cases = [f"cuda,other:{layout}" for layout in ("C", "CT", "TC", "CTC", "TCT", "CCCCT", "CHT", "TCHC")]
    cases += ["other,cuda:CT", "other,cuda:TCCT"] + ["cpu,other:C"] * (release == "newest")
    library = BUILD / "tests/fake_cuda/libfake_provider.so"
    done = on_the_stand_in_driver(BESIDE_A_QUEUEING_PROVIDER, library, *cases, release=release)
    assert done.stdout.splitlines() == [f"{case} 0" for case in cases]


def test_inner_parts_of_a_model_of_fixed_shapes_are_compiled_ahead(tmp_path):
    program = """if True:
        import sys, numpy
        from zoo.plugin import open_session
        config = {"ep.context_enable": 1, "ep.context_file_path": sys.argv[2]}
        open_session(sys.argv[1], "cuda", config, fallback=True, nv_op_types_to_exclude="Relu")
        options = {"device_parts": "on", "nv_op_types_to_exclude": "Relu"}
        open_session(sys.argv[2], "cuda", fallback=True, log_level=1, **options)"""
    model = parse("g (float[8,64] x) => (float[8,64] y) { a = Tanh(x)  b = Relu(a)  y = Softmax(b) }")
    onnx.save(model, tmp_path / "source.onnx")
    log = on_the_stand_in_driver(program, tmp_path / "source.onnx", tmp_path / "model.onnx").stderr
    assert len(re.findall(FROM_ENGINE_ALONE, log)) == 2


def test_an_engine_of_a_context_model_holds_its_kernels_on_the_stand_in_driver(tmp_path):
    program = """if True:
        import sys
        from zoo.plugin import open_session
        config = {"ep.context_enable": 1, "ep.context_file_path": sys.argv[2]}
        open_session(sys.argv[1], "cuda", config, nv_profile_opt_shapes="image:2x1x8x8")
        open_session(sys.argv[2], "cuda", log_level=1)
        open_session(sys.argv[2], "cuda", log_level=1, device_parts="on")"""
    log = on_the_stand_in_driver(program, DIGITS, tmp_path / "model.onnx").stderr
    assert len(re.findall(FROM_ENGINE_ALONE, log)) == 1 and re.search(FROM_ENGINE_ALONE, log.split("loading: ")[-1])


def write_context(model, path, embedded, **options):
    config = {"ep.context_enable": 1, "ep.context_file_path": path, "ep.context_embed_mode": int(embedded)}
    plugin.open_session(model, "cpu", config, **options)
    return onnx.load(path)


@pytest.mark.parametrize("embedded", [False, True])
def test_a_split_context_model_can_be_moved(embedded, tmp_path):
    (tmp_path / "here").mkdir()
    options = {"fallback": True, "nv_op_types_to_exclude": "Relu", "nv_profile_opt_shapes": "image:3x1x8x8"}
    model = write_context(DIGITS, tmp_path / "here/é.onnx", embedded, **options)
    operators = [member.op_type for member in model.graph.node]
    assert set(operators) == {"EPContext", "Relu"}
    assert len([*(tmp_path / "here").iterdir()]) == 1 + (0 if embedded else operators.count("EPContext"))
    shutil.move(tmp_path / "here", tmp_path / "there")
    actual = plugin.open_session(tmp_path / "there/é.onnx", "cpu", **options).run(None, IMAGE)[0]
    np.testing.assert_allclose(actual, plugin.reference(DIGITS).run(None, IMAGE)[0], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("link.tercel", "leads out"),
        ("../x.tercel", "folder"),
        ("/x.tercel", "folder"),
        ("gone.tercel", "gone"),
        ("other_0.tercel", "not those"),
    ],
)
def test_a_context_node_with_a_bad_location_is_refused(location, message, tmp_path):
    other = make_model(
        [node("Neg", ["a"], ["b"])], *([helper.make_tensor_value_info(n, TensorProto.FLOAT, [1])] for n in "ab")
    )
    write_context(other.SerializeToString(), tmp_path / "other.onnx", embedded=False)
    (engine,) = tmp_path.glob("*.tercel")
    engine.rename(tmp_path / "other_0.tercel")
    (tmp_path / "link.tercel").symlink_to(DIGITS)
    model = write_context(DIGITS, tmp_path / "model.onnx", embedded=False)
    next(item for item in model.graph.node[0].attribute if item.name == "ep_cache_context").s = location.encode()
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(Exception, match=message):
        plugin.open_session(tmp_path / "model.onnx", "cpu")
