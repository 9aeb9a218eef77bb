"""The examples give sensible results."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.support import tiny_decoders
from tests.support.harness import BUILD, ROOT, run, succeeded
from tests.support.real_models import make_case

pytestmark = pytest.mark.full
EXAMPLES = ROOT / "examples"


def with_package(variables=None):
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT / "python"), *sys.path]), **(variables or {})}


def example(name, *words, environment=None, **settings):
    return succeeded(run(sys.executable, EXAMPLES / name, *words, env=with_package(environment), **settings))


def published(name):
    case = make_case(name)
    if (case / "weights.txt").read_text().strip() != "published":
        pytest.skip(f"the model hub did not serve the weights of {name}")
    return case / "model.onnx"


def tokenizer(repository):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, "tokenizer.json")


def test_timing_through_onnxruntime(tmp_path):
    prefix, program = ROOT / ".tools/onnxruntime", tmp_path / "timing"
    if not prefix.exists():
        pytest.skip("`make plugin` got no headers")
    flags = [f"-I{prefix}/include/onnxruntime/core/session", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    succeeded(run("c++", "-std=c++17", EXAMPLES / "onnxruntime_timing.cpp", *flags, "-lonnxruntime", "-o", program))
    assert succeeded(run(program, BUILD / "libtercel_ep.so", EXAMPLES / "digits.onnx")).startswith("1000 runs on")


def test_searching_sentences():
    lines = "Interest rates rose again.\nA kitten sleeps on the sofa.\nThe train leaves at noon."
    words = published("minilm"), tokenizer("Xenova/all-MiniLM-L6-v2"), "a resting cat"
    assert "kitten" in example("search_sentences.py", *words, input=lines).splitlines()[0]


def test_classifying_an_image(tmp_path):
    from PIL import Image
    from skimage import data

    Image.fromarray(data.chelsea()).save(tmp_path / "cat.png")
    domestic_cats = range(281, 286)
    assert int(example("classify_image.py", published("resnet50"), tmp_path / "cat.png").split()[1]) in domestic_cats


def test_generating_text():
    prompt = "The days of the week are Monday, Tuesday,"
    words = published("smollm2"), tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"), prompt, 6
    assert example("generate_text.py", *words).startswith(f"{prompt} Wednesday, Thursday")


@pytest.fixture
def local_ray(tmp_path):
    # Without a cluster's description, Ray asks the clouds' metadata services where it is, even with statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    on_loopback = {"RAY_ADDRESS": "local", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    return {**on_loopback, "HOME": str(tmp_path)}


def test_batches_on_ray(local_ray):
    printed = example("batch_with_ray.py", 2, environment=local_ray)
    right, _, total = printed.splitlines()[-1].split()[:3]
    assert int(right) > 0.9 * int(total) == 0.9 * 360


def test_a_language_model_behind_ray_serve(local_ray, tmp_path):
    import openai

    folder = tiny_decoders.write_folder(tmp_path / "tiny", table=tiny_decoders.reciting("Ready."))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="sesame", http_client=direct)
    words = sys.executable, EXAMPLES / "serve_with_ray.py", folder, "2", str(port)
    environment = with_package({**local_ray, "TERCEL_API_KEY": "sesame"})
    with subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any(line.startswith("serving") for line in server.stdout)
            ask = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}]}
            assert client.chat.completions.create(**ask).choices[0].message.content == "Ready."
            chunks = client.chat.completions.create(**ask, stream=True)
            assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "Ready."
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="wrong").models.list()
        finally:
            server.send_signal(signal.SIGINT)
