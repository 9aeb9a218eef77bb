"""SmolLM2-135M-Instruct with its published weights, from onnxruntime-genai's builder, on every provider."""

import json
import os
import sys

import filelock
import pytest

import tercel
from tests.support import genai
from tests.support.harness import MODELS, ROOT, gpu_backends, run, succeeded
from tests.support.lavapipe import needs_lavapipe
from tests.support.wgpu import needs_wgpu, on_wgpu

pytestmark = pytest.mark.full
REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "Explain why the sky is blue."}]
PROVIDERS = [
    "cpu",
    *gpu_backends(),
    pytest.param("vulkan", marks=needs_lavapipe),
    pytest.param("webgpu", marks=needs_wgpu),
]
IN_GENAI = """
import json, sys, onnxruntime_genai as genai
model, prompt = genai.Model(sys.argv[1]), json.loads(sys.argv[2])
parameters = genai.GeneratorParams(model)
parameters.set_search_options(max_length=len(prompt) + 48, do_sample=False)
generator = genai.Generator(model, parameters)
generator.append_tokens(prompt)
while not generator.is_done():
    generator.generate_next_token()
print(generator.get_sequence(0)[len(prompt) :].tolist())
"""
IN_TERCEL = """
import json, sys, tercel
model = tercel.LanguageModel(sys.argv[1], providers=[sys.argv[3]], context_length=256)
print(list(model.generate(json.loads(sys.argv[2]), max_new_tokens=int(sys.argv[4]), temperature=0)))
"""


def exported(precision):
    from huggingface_hub import snapshot_download

    folder = MODELS / f"smollm2-genai-{precision}"
    MODELS.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(MODELS / f".{folder.name}.lock"):
        if not (folder / "tokenizer.json").exists():
            try:
                source = snapshot_download(REPOSITORY, allow_patterns=["*.json", "*.safetensors"])
            except Exception as error:
                pytest.skip(f"the model hub did not serve {REPOSITORY}: {error}")
            genai.build(source, folder, precision, "cpu")
    return folder


def python_on(provider, *words):
    if provider in ("vulkan", "webgpu"):
        return succeeded(on_wgpu(*words, program=sys.executable))
    return succeeded(run(sys.executable, *words, env=os.environ | {"PYTHONPATH": str(ROOT / "python")}))


@pytest.fixture(scope="module")
def greedy():
    from transformers import AutoTokenizer

    folder = exported("fp32")
    prompt = tercel.LanguageModel(folder, providers=["cpu"]).tokenizer.encode_chat(QUESTION)
    assert (
        prompt
        == AutoTokenizer.from_pretrained(folder).apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    )
    return folder, prompt, json.loads(genai.with_genai("-c", IN_GENAI, folder, prompt))


def test_onnxruntime_genai_runs_on_the_standin_library(greedy, tmp_path):
    folder, prompt, expected = greedy
    (script := tmp_path / "program.py").write_text(f"{IN_GENAI}print(open('/proc/self/maps').read())")
    tokens, maps = genai.with_genai("-m", "tercel.compat", script, folder, prompt).split("\n", 1)
    assert json.loads(tokens) == expected
    assert maps.count("/standin/capi/libonnxruntime.so") == maps.count("/libonnxruntime.so") > 0


@pytest.mark.parametrize("provider", PROVIDERS)
def test_float32_gives_the_greedy_tokens_of_onnxruntime_genai(provider, greedy):
    folder, prompt, expected = greedy
    assert len(expected) == 48
    assert json.loads(python_on(provider, "-c", IN_TERCEL, folder, prompt, provider, 48)) == expected


@pytest.mark.parametrize("provider", PROVIDERS)
def test_four_bits_give_a_sensible_answer(provider):
    words = "chat", exported("int4"), "--prompt=What is the capital of France?", "--max-new-tokens=16"
    assert "Paris" in python_on(provider, "-m", "tercel", *words, f"--provider={provider}")
