"""tercel.compat: programs written for onnxruntime run on Tercel, with or without the real package."""

import json
import os
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from tests.support.harness import BUILD, DIGITS, ROOT, assert_refused, run, succeeded

PRELUDE = f"""
import json, os, sys, warnings, numpy as np, onnxruntime as ort
MODEL, FEED = {str(DIGITS)!r}, {{"image": np.ones((2, 1, 8, 8), np.float32)}}
def has_native_module(): return "onnxruntime_pybind11_state" in open("/proc/self/maps").read()
"""
FAKE_CUDA = {"LD_LIBRARY_PATH": str(BUILD / "tests/fake_cuda")}
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
# Of what onnxruntime offers, these only leak from its modules.
NOT_ITS_INTERFACE = {
    "contextlib",
    "import_capi_exception",
    "onnxruntime_validation",
    "backend",
    "quantization",
    "tools",
}
LACKING_METHODS = {
    "InferenceSession": """create_ortvalue_from_shape_and_type get_input_epdevices get_input_memory_infos
        get_output_memory_infos get_provider_graph_assignment_info get_tuning_results release_captured_graph
        run_with_ortvaluevector set_ep_dynamic_options set_tuning_results""",
    "SessionOptions": """add_provider_for_devices clear_ep_context_data_read_func set_ep_context_data_read_func
        set_load_cancellation_flag set_provider_selection_policy_delegate""",
    "RunOptions": "add_active_adapter",
    "IOBinding": "get_outputs_as_ortvaluevector",
    "OrtValue": "as_sparse_tensor ort_value_from_sparse_tensor",
}


def compat(*words, python=(), **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")} | variables
    return run(sys.executable, *python, "-m", "tercel.compat", *words, env=environment)


def printed(folder, program, *flags, **settings):
    (folder / "program.py").write_text(PRELUDE + textwrap.dedent(program))
    return succeeded(compat(*flags, folder / "program.py", **settings)).splitlines()


@pytest.fixture
def without_the_real_package(tmp_path):
    (packages := tmp_path / "packages").mkdir()
    for entry in Path(np.__file__).parent.parent.glob("numpy*"):
        (packages / entry.name).symlink_to(entry)
    return {"python": ["-S"], "PYTHONPATH": os.pathsep.join([str(ROOT / "python"), str(packages)])}


@pytest.mark.parametrize("is_installed", [True, False])
def test_a_program_gets_tercel_and_the_same_results(tmp_path, is_installed, without_the_real_package):
    program = """
        import importlib.metadata, importlib.util
        from onnxruntime.capi import build_and_package_info
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, NoSuchFile
        class Mine(ort.InferenceSession): pass
        session = Mine(MODEL, providers=["CPUExecutionProvider"])
        print(session.run(None, FEED)[0].tolist())
        print(ort.__version__, importlib.metadata.version("onnxruntime"), build_and_package_info.__version__)
        for action, kind in ((lambda: session.run(None, {}), InvalidArgument), (lambda: Mine("no.onnx"), NoSuchFile)):
            try: action()
            except kind: print("refused")
        assert session._model_path == MODEL and importlib.util.find_spec("onnxruntime") and not has_native_module()"""
    results, versions, *refusals = printed(tmp_path, program, **({} if is_installed else without_the_real_package))
    (expected,) = onnxruntime.InferenceSession(DIGITS).run(None, {"image": np.ones((2, 1, 8, 8), np.float32)})
    np.testing.assert_allclose(json.loads(results), expected, atol=1e-5)
    assert versions.split() == [onnxruntime.__version__] * 3
    assert refusals == ["refused"] * 2


def test_the_type_helper_needs_no_real_package(tmp_path, without_the_real_package):
    program = """
        from onnxruntime.transformers.io_binding_helper import TypeHelper
        print(*(TypeHelper.ort_type_to_numpy_type(f"tensor({name})").__name__ for name in ("float", "int64")))"""
    assert printed(tmp_path, program, **without_the_real_package) == ["float32 int64"]


def test_public_names_are_those_of_onnxruntime(tmp_path):
    program = (
        f"print(json.dumps({{'': dir(ort)}} | {{name: dir(getattr(ort, name)) for name in {list(LACKING_METHODS)}}}))"
    )
    ours = json.loads(*printed(tmp_path, program))
    for owner, names in ours.items():
        theirs = {name for name in dir(getattr(onnxruntime, owner) if owner else onnxruntime) if name[0] != "_"}
        assert theirs - NOT_ITS_INTERFACE - {"transformers"} - set(names) == set(LACKING_METHODS.get(owner, "").split())


LOOSE_CALLS = """
    CPU = ["CPUExecutionProvider"]
    threads, policy = ort.SessionOptions(), ort.SessionOptions()
    threads.intra_op_num_threads = -1
    policy.set_provider_selection_policy(ort.OrtExecutionProviderDevicePolicy.PREFER_CPU)
    for keywords in (
        {"provider": CPU, "sess_opts": threads, "device": "cpu"},
        {"providers": [(*CPU, {"unknown": 1})], "sess_options": threads},
        *({"providers": CPU, "provider_options": listed} for listed in ([], [None], [{}, {}])),
        {"providers": [None]},
        {"sess_options": policy},
    ):
        session = ort.InferenceSession(MODEL, **keywords)
        print("=", session._providers, session._provider_options, session.run(None, FEED | {"no": None})[0].argmax())
    print("=", session._inputs_meta[0].name, session._outputs_meta[0].name, session._model_meta.graph_name)
    print("=", session._sess.run(["probabilities"], FEED, None)[0].shape, hasattr(session, "nothing"))
    print("=", len({threads, policy, ort.RunOptions(), *session.get_inputs()}))

    import onnx
    text = '<ir_version: 10, opset_import: ["": 21]> g () => (float[9] y) { y = RandomNormal <shape = [9]> () }'
    def draw(seed):
        ort.set_seed(seed)
        return ort.InferenceSession(onnx.parser.parse_model(text).SerializeToString()).run(None, {})[0].tobytes()
    print("=", draw(5) == draw(5) != draw(-5))"""


def test_calls_that_onnxruntime_tolerates_do_the_same(tmp_path):
    ours = printed(tmp_path, LOOSE_CALLS)
    theirs = succeeded(run(sys.executable, tmp_path / "program.py")).splitlines()
    assert len(ours) == 11
    assert ours == [line for line in theirs if line.startswith("=")]


def test_with_a_gpu_it_is_the_gpu_build_too(tmp_path):
    """ultralytics would otherwise install that, and kokoro-onnx would stay on the CPU."""
    program = """
        import importlib.metadata
        print(*(found.name for found in importlib.metadata.distributions(name="onnxruntime_gpu")))"""
    assert printed(tmp_path, program, **FAKE_CUDA)[0].startswith("onnxruntime-gpu")
    assert printed(tmp_path, program, "--provider=cpu")[0].startswith("onnxruntime-gpu")


def test_scripts_and_modules_get_their_arguments(tmp_path):
    (tmp_path / "sibling.py").write_text("")
    (tmp_path / "show.py").write_text("import sys, sibling; print(__name__, *sys.argv[1:]); sys.exit(3)")
    (tmp_path / "show.py").chmod(0o755)
    paths = os.pathsep.join([str(ROOT / "python"), str(tmp_path)])
    for start in ([tmp_path / "show.py"], ["show.py"], ["-m", "show"]):
        done = compat("--precision=fp16", *start, "--provider", "-m", "x", PYTHONPATH=paths, PATH=str(tmp_path))
        assert (done.returncode, done.stdout) == (3, "__main__ --provider -m x\n")
    assert_refused(compat("--provider=cdua", tmp_path / "show.py"), "cdua", status=2)
    assert_refused(compat(tmp_path / "absent.py"), "absent.py", status=2)


def test_children_get_it_too_and_keep_their_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['OWN'] = str(os.getpid())")
    program = """
        import subprocess
        child = "import os, onnxruntime as o; print(o.get_build_info()[:6], os.environ['OWN'] == str(os.getpid()))"
        subprocess.run([sys.executable, "-c", child], check=True)"""
    assert printed(tmp_path, program, PYTHONPATH=os.pathsep.join([str(ROOT / "python"), str(tmp_path)])) == [
        "Tercel True"
    ]


def test_installing_late_is_refused():
    program = "import onnxruntime, tercel.compat; tercel.compat.install()"
    assert_refused(run(sys.executable, "-c", program, env=os.environ | {"PYTHONPATH": str(ROOT / "python")}), "before")


def test_an_unavailable_provider_falls_back_with_a_warning(tmp_path):
    program = """
        with warnings.catch_warnings(record=True) as heard:
            session = ort.InferenceSession(MODEL, None, ["CUDAExecutionProvider", ("QNNExecutionProvider", {"a": 1})])
        print(*session.get_providers(), len(heard), session.run(None, FEED)[0].shape)"""
    assert printed(tmp_path, program, **NO_GPU) == ["CPUExecutionProvider 2 (2, 10)"]


PLACEMENT = """
    def show(*providers):
        session = ort.InferenceSession(MODEL, providers=list(providers))
        plan = session.io_binding().report("plan")
        print(plan["provider"], plan["precision"], session.get_providers()[0][:-17])
    show("CUDAExecutionProvider"), show(("CUDAExecutionProvider", {"use_tf32": "0"})), show()"""


@pytest.mark.parametrize(
    ("flags", "variables", "expected"),
    [
        ([], {}, ["cuda tf32 CUDA", "cuda fp32 CUDA", "cpu fp32 CPU"]),
        (["--provider=cuda", "--precision=fp16"], {}, ["cuda fp16 CUDA", "cuda fp16 CUDA", "cuda fp16 CPU"]),
        ([], {"TERCEL_PROVIDER": "cpu"}, ["cpu fp32 CUDA", "cpu fp32 CUDA", "cpu fp32 CPU"]),
    ],
)
def test_cuda_means_tf32_and_overrides_win(tmp_path, flags, variables, expected):
    assert printed(tmp_path, PLACEMENT, *flags, **FAKE_CUDA, **variables) == expected


def test_a_cpu_session_survives_a_fork(tmp_path):
    program = """
        session = ort.InferenceSession(MODEL)
        (before,) = session.run(None, FEED)
        if not os.fork():
            os._exit(0 if np.array_equal(session.run(None, FEED)[0], before) and session.get_modelmeta() else 1)
        print(os.wait()[1], np.array_equal(session.run(None, FEED)[0], before))"""
    assert printed(tmp_path, program) == ["0 True"]


def test_the_offline_tools_are_the_real_ones(tmp_path):
    program = """
        import onnx
        from onnxruntime.quantization import quantize_dynamic
        os.chdir(os.path.dirname(__file__))
        options = ort.SessionOptions()
        options.optimized_model_filepath = "optimized.onnx"
        ort.InferenceSession(MODEL, options)
        quantize_dynamic(MODEL, "int8.onnx")
        for path, op in (("optimized.onnx", "FusedConv"), ("int8.onnx", "ConvInteger")):
            (result,) = ort.InferenceSession(path).run(None, FEED)
            print(op in (node.op_type for node in onnx.load(path).graph.node), result.shape)
        print(has_native_module())
        from onnxruntime.quantization import matmul_bnb4_quantizer
        print(has_native_module(), ort.capi.onnxruntime_pybind11_state.InferenceSession is ort.InferenceSession)"""
    assert printed(tmp_path, program) == ["True (2, 10)", "True (2, 10)", "False", "True True"]
