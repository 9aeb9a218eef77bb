"""The stand-in for ONNX Runtime's C library, under programs that were linked against the real one."""

import ctypes
import json
import os
import re
from pathlib import Path

import onnx
import pytest

from tests.support.engines import STAND_IN as FAKE_DRIVER
from tests.support.engines import loading
from tests.support.harness import BUILD, DIGITS, ROOT, run, succeeded

FOLDER, REAL = BUILD / "standin/capi", ROOT / ".tools/onnxruntime"
HEADERS = f"-I{REAL}/include/onnxruntime/core/session"
pytestmark = pytest.mark.skipif(not FOLDER.exists() or not REAL.exists(), reason="`make plugin` got no headers")
MODEL = """
<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3], producer_name: "tests", model_version: 7,
 metadata_props: ["rate": "16000"]>
tour (float[n, 2] x, string[2] words, float gain)
  => (float[] y, string[2] same_words, seq(float[1, 2]) rows, seq(map(string, float)) maps) <float gain = {3}> {
  y = Mul(x, gain)
  same_words = Identity(words)
  rows = SplitToSequence(y)
  maps = ai.onnx.ml.ZipMap <classlabels_strings = ["a", "b"]> (y)
}"""
SQUARE = """
<ir_version: 10, opset_import: ["": 21]>
square (float[1, 2] x, string[2] words) => (float[512, 512] y) <int64[2] repeats = {512, 256}> {
  tiled = Tile(x, repeats)
  y = MatMul(tiled, tiled)
}"""


def using(*folders, **variables):
    return os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(map(str, folders))} | variables


@pytest.fixture(scope="module")
def tour(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tour")
    onnx.save(onnx.parser.parse_model(MODEL), model := folder / "tour.onnx")
    source, program = Path(__file__).with_name("standin_tour.cpp"), folder / "tour"
    succeeded(run("c++", "-std=c++17", "-pthread", source, HEADERS, f"-L{REAL}/lib", "-lonnxruntime", "-o", program))
    return lambda part, *words, env=None, model=model: run(program, part, model, *words, env=env or using(FOLDER))


def test_a_linked_program_prints_the_same(tour):
    theirs, ours = tour("all", env=using(REAL / "lib")), tour("all")
    assert "Tercel" not in theirs.stderr
    assert "Tercel" in ours.stderr
    assert succeeded(ours).splitlines() == succeeded(theirs).splitlines()
    assert "the model has no output named z" in ours.stderr


def test_a_session_survives_a_fork(tour):
    assert succeeded(tour("fork")).split() == ["9", "12", "15"]


def test_profiling(tour, tmp_path):
    path = Path(succeeded(tour("profile", tmp_path / "trace")).split()[-1])
    assert [event["name"] for event in json.loads(path.read_text())] == ["session_initialization", "model_run"]
    assert len(list(tmp_path.glob("trace_*.json"))) == 2  # the other session writes its own when it is released


def test_unavailable_providers_are_passed_over(tour):
    result = tour("cuda", "device_id", "99")
    assert succeeded(result).split()[-2:] == ["CPUExecutionProvider", "9"]
    assert "logged: passing over QNN" in result.stderr
    assert "logged: passing over CUDA" in result.stderr
    assert "no_such_option" in tour("cuda", "no_such_option", "1").stderr


def test_an_override_serves_every_request_or_fails(tour):
    result = tour("cuda", "device_id", "99", env=using(FOLDER, TERCEL_PROVIDER=" CPU "))
    assert {"CUDAExecutionProvider", "9"} <= set(succeeded(result).split())
    assert "passing over" not in result.stderr
    assert tour("cuda", "device_id", "99", env=using(FOLDER, TERCEL_PROVIDER="cuda")).returncode == 1


@pytest.mark.parametrize(
    ("key", "value", "override", "precision"),
    [("device_id", "0", "", "tf32"), ("use_tf32", "0", "", "fp32"), ("use_tf32", "1", "fp16", "fp16")],
)
def test_the_precision_on_cuda(tour, key, value, override, precision, tmp_path):
    """The kernels that the program has left in the cache are those of that precision, and of no other."""
    onnx.save(onnx.parser.parse_model(SQUARE), model := tmp_path / "square.onnx")
    # Some float32 kernels reach the cache only through the driver's assembler.
    environment = using(
        FOLDER,
        FAKE_DRIVER,
        FAKE_DRIVER / "assembler",
        TERCEL_CUDA_ASSEMBLER="on",
        TERCEL_CACHE_DIR=str(tmp_path / "cache"),
    )
    done = tour("cuda", key, value, env=environment | {"TERCEL_PRECISION": override}, model=model)
    assert succeeded(done).startswith("CUDAExecutionProvider")
    assert loading(model, f"--precision={precision}", env=environment)["kernels"]["made"] == 0
    other = "fp32" if precision == "tf32" else "tf32"
    assert loading(model, f"--precision={other}", env=environment)["kernels"]["made"] > 0


def test_weights_stream_under_nvidias_budget(tour, tmp_path):
    weighted = SQUARE.replace("256}>", "256}, float[2] w = {3, 4}>").replace("Tile(x,", "Tile(scaled,")
    weighted = weighted.replace("  tiled =", "  scaled = Mul(x, w)\n  tiled =")
    onnx.save(onnx.parser.parse_model(weighted), model := tmp_path / "weighted.onnx")
    environment = using(FOLDER, FAKE_DRIVER, TERCEL_CUDA_ASSEMBLER="off", TERCEL_CACHE_DIR="off")
    for budget, streams in (("0", False), ("0B", True)):
        done = tour("cuda", "nv_weight_streaming_budget", budget, env=environment, model=model)
        succeeded(done)
        assert ("stay in the host's memory" in done.stderr) == streams, done.stderr


def test_a_policy_can_prefer_the_gpu(tour):
    assert "opened cuda device" in tour("policy", env=using(FOLDER, FAKE_DRIVER)).stderr


def test_tensors_in_cuda_memory(tour):
    assert succeeded(tour("device", env=using(FOLDER, FAKE_DRIVER))).split() == ["Cuda", "4", "CudaPinned"]


def listed(form):
    return re.findall(rf"{form}\(OrtApi, (\w+)\)", (BUILD / "ort/capi/functions.h").read_text())


def test_other_functions_refuse_by_name():
    def call(table, index, result, *arguments):
        slot = ctypes.cast(table, ctypes.POINTER(ctypes.c_void_p))[index]
        return ctypes.CFUNCTYPE(result, *[ctypes.c_void_p] * len(arguments))(slot)(*arguments)

    def refusal(table, index):
        status = call(table, index, ctypes.c_void_p)
        assert call(api, names.index("GetErrorCode"), ctypes.c_int, status) == 9
        return call(api, names.index("GetErrorMessage"), ctypes.c_char_p, status).decode()

    entry = ctypes.CDLL(str(FOLDER / "libonnxruntime.so.1")).OrtGetApiBase
    entry.restype = ctypes.c_void_p
    api, names = call(entry(), 0, ctypes.c_void_p, 31), listed("[A-Z]+")
    assert all(ctypes.cast(api, ctypes.POINTER(ctypes.c_void_p))[: len(names) + 100])
    for name in listed("LACKING"):
        assert f"OrtApi::{name} " in refusal(api, names.index(name))
    assert "newer" in refusal(api, len(names) + 50)
    assert "OrtCompileApi::Create" in refusal(call(api, names.index("GetCompileApi"), ctypes.c_void_p), 1)


def test_the_manual_lists_what_is_lacking():
    section = (ROOT / "docs/compat.md").read_text().split("### Functions that are lacking")[1]
    patterns = [re.compile(word.replace("*", r"\w*")) for word in re.findall(r"`([\w*]+)`", section)]
    assert [name for name in listed("LACKING") if not any(pattern.fullmatch(name) for pattern in patterns)] == []
    served = listed("SERVED") + listed("ACCEPTED")
    assert [name for name in served if any(pattern.fullmatch(name) for pattern in patterns)] == []


@pytest.mark.full
def test_the_timing_example(tmp_path):
    source, program = ROOT / "examples/onnxruntime_cuda.cpp", tmp_path / "timing"
    link = [f"-L{FOLDER}", f"-Wl,-rpath-link,{BUILD}", "-lonnxruntime"]
    succeeded(run("c++", "-std=c++17", source, HEADERS, *link, "-o", program))
    assert re.match("1000 runs on .*Tercel", succeeded(run(program, DIGITS, env=using(FOLDER))))
