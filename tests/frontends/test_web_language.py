"""LanguageModel of the packed npm package, against ONNX Runtime and the native library."""

import pytest

import tercel
from tests.support import tiny_decoders as tiny
from tests.support.harness import slow
from tests.support.web_harness import provider_at

PLACES = ("node", "webgpu")
FILES = {"optimum": "onnx/model.onnx", "merged": "decoder_model_merged.onnx"}


def setting(site, folder, kind, place, **more):
    url = site.serve(tiny.write_folder(folder, kind))
    return {"folder": url, "file": FILES.get(kind, "model.onnx"), "provider": provider_at(place), **more}


@pytest.mark.parametrize(
    ("place", "kind"),
    [slow(place, kind, when=place == "webgpu" and kind != "genai") for place in PLACES for kind in tiny.KINDS],
)
def test_greedy_tokens_are_onnxruntimes(call, site, tmp_path, place, kind):
    prompts = [[9, 8, 7, 6, 5], [100, 3, 77], [40, 41, 42, 43, 44, 45, 46]]
    answers = call("language.js", "answers", setting(site, tmp_path, kind, place, prompts=prompts, count=10))
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(answer) == 10
        assert tiny.reference_logits(kind, prompt + answer)[len(prompt) - 1 : -1].argmax(-1).tolist() == answer


@pytest.mark.parametrize("place", ["node", slow("webgpu")])
def test_samples_as_the_native_library_does(call, site, tmp_path, place):
    given = {"maxNewTokens": 20, "temperature": 1.5, "topK": 30, "topP": 0.9, "minP": 0.02, "repetitionPenalty": 1.3}
    arguments = setting(site, tmp_path, "genai", place, prompt=[1, 2, 3], settings={**given, "seed": 2**40 + 1})
    native = tercel.LanguageModel(tmp_path, ["cpu"]).generate(
        [1, 2, 3], 20, (), temperature=1.5, top_k=30, top_p=0.9, min_p=0.02, repetition_penalty=1.3, seed=2**40 + 1
    )
    assert call("language.js", "sampled", arguments) == list(native)


@pytest.mark.parametrize("place", ["node", slow("webgpu")])
def test_endings_and_errors(call, site, tmp_path, small_models, place):
    call("language.js", "endings", setting(site, tmp_path, "genai", place))
    call("language.js", "refusal", {"model": f"{site.serve(small_models)}/affine.onnx", "provider": provider_at(place)})
