"""inspect plans for any target and says why a kernel is off the fast paths; profile shows the time that each loses."""

import json
import os

import numpy as np
import onnx
import pytest

from tests.support.harness import BUILD, DIGITS, assert_refused, succeeded, tercel, tercel_json
from tests.support.text_models import parse


def saved(folder, text, **weights):
    onnx.save(parse(text, **weights), folder / "model.onnx")
    return folder / "model.onnx"


def notes(model, target):
    (segment,) = tercel_json("inspect", model, f"--target={target}")["plan"]["segments"]
    return "\n".join(note for kernel in segment["kernels"] for note in kernel["notes"])


def attention(width, outputs=""):
    return f"""g (float16[1,8,256,{width}] q, float16[1,8,{width},256] k, float16[1,8,256,{width}] v)
        => (float16[1,8,256,{width}] y{outputs}) {{ s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }}"""


@pytest.mark.parametrize(
    ("target", "kernel"), [("sm_90", "wgmma"), ("sm_120", "mma"), ("khr", "matmul"), ("webgpu", "matmul")]
)
def test_any_target_is_planned_whatever_the_machine(tmp_path, target, kernel):
    text = "g (float16[N,512] x) => (float16[N,512] y) { y = MatMul(x, w) }"
    model = saved(tmp_path, text, w=np.ones((512, 512), np.float16))
    report = tercel_json("inspect", model, f"--target={target}", "--shape=N=2048", "--code")
    assert report["plan"]["provider"] != "cpu"
    assert kernel in report["plan"]["segments"][0]["kernels"][0]["name"]
    assert report["code"]["segments"][0]["kernels"][0]["code"]


def test_a_plan_without_a_device_stops_where_it_needs_data(tmp_path):
    text = "g (float[8] x) => (int64[] y) { n = NonZero(x)  y = Squeeze(n) }"
    assert "depends on data" in succeeded(tercel("inspect", saved(tmp_path, text), "--target=sm_86", "--provider=dry"))


def test_provider_dry_never_gives_results(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((1, 1, 8, 8), np.float32))
    words = "run", DIGITS, f"--input=image={tmp_path / 'x.npy'}", "--provider=dry"
    assert_refused(tercel(*words, "--target=sm_86"), "cannot run")
    assert_refused(tercel(*words), "needs the option target")


def test_attention_that_is_not_fused_says_why(tmp_path):
    assert "not fused" not in notes(saved(tmp_path, attention(64)), "sm_86")
    assert "its heads have 1024 elements" in notes(saved(tmp_path, attention(1024)), "sm_86")
    assert "result of its softmax" in notes(saved(tmp_path, attention(64, ", float16[1,8,256,256] p")), "sm_86")


def test_copies_and_gemms_without_tensor_cores_say_why(tmp_path):
    text = "g (float16[250,251] x, float16[251,256] w) => (float16[250,256] y) { y = MatMul(x, w) }"
    assert "a copy: the matmul of" in notes(saved(tmp_path, text), "sm_86")
    assert "no tensor cores: the target has none" in notes(tmp_path / "model.onnx", "sm_61")
    text = "g (float[64,32] x) => (float[32,64] y) { y = Transpose(x) }"
    assert "an output is dense" in succeeded(tercel("inspect", saved(tmp_path, text), "--target=sm_86"))


def test_rooflines_follow_the_cards_rates(tmp_path):
    """The stand-in driver's memory moves 2,560 GB/s."""
    model = saved(tmp_path, "g (float[1000,1280] x) => (float[1000,1280] y) { y = Neg(x) }")
    driver = os.environ | {"LD_LIBRARY_PATH": str(BUILD / "tests/fake_cuda")}
    report = json.loads(succeeded(tercel("profile", model, "--provider=cuda", "--json", env=driver)))
    ((kernel,),) = (segment["kernels"] for segment in report["segments"])
    assert kernel["bound"] == "memory"
    assert kernel["roofline_share"] == pytest.approx(4 / max(kernel["microseconds"], 1e-3), rel=1e-2, abs=1e-3)
    assert kernel["lost_microseconds"] == pytest.approx(max(kernel["microseconds"] - 4, 0), abs=2e-3)
    assert "roofline_share" not in tercel_json("profile", model, "--provider=cpu")["segments"][0]["kernels"][0]


def test_the_page_keeps_names_as_text_and_spares_the_model(tmp_path):
    model = parse("g (float[4] x) => (float[4] y) { y = Exp(x) }")
    model.graph.node[0].name = "<script>"
    onnx.save(model, path := tmp_path / "model.onnx")
    succeeded(tercel("profile", path, f"--html={tmp_path / 'page.html'}"))
    assert "&#60;script&#62;" in (tmp_path / "page.html").read_text()
    assert_refused(tercel("profile", path, f"--html={path}"), "would replace")
