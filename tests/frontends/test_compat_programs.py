"""Published programs, unchanged, give the same results under tercel.compat as on onnxruntime."""

import json
import os
import wave
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.frontends import programs
from tests.support.harness import BUILD, ROOT, run

pytestmark = pytest.mark.full


@pytest.mark.parametrize("name", programs.NAMES)
def test_same_results(name, tmp_path):
    error, bound, _ = programs.compare(name, tmp_path)
    assert error <= bound


def test_sherpa_onnx_speaks_on_the_standin_library(tmp_path):
    """Its binary was linked against a later release than the stand-in's headers."""
    from huggingface_hub import hf_hub_download

    packages, name = ROOT / ".tools/programs", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice, config = (Path(hf_hub_download("rhasspy/piper-voices", name + end)) for end in ("", ".json"))
    config, model = json.loads(config.read_text()), onnx.load(voice)
    facts = {"model_type": "vits", "comment": "piper", "language": "English", "voice": config["espeak"]["voice"]}
    facts |= {"has_espeak": "1", "n_speakers": "1", "sample_rate": str(config["audio"]["sample_rate"])}
    onnx.helper.set_model_props(model, facts)
    onnx.save(model, tmp_path / "voice.onnx")
    tokens = [f"{phoneme} {ids[0]}\n" for phoneme, ids in config["phoneme_id_map"].items() if len(phoneme) == 1]
    (tmp_path / "tokens.txt").write_text("".join(tokens))
    (tmp_path / "lexicon.txt").write_text("hello h \u0259 l o \u028a\nthere \u00f0 \u025b \u0279\n")

    def speak(library, *words, **variables):
        files = "--vits-model=voice.onnx", "--vits-tokens=tokens.txt", "--vits-lexicon=lexicon.txt"
        quiet = "--vits-noise-scale=0", "--vits-noise-scale-w=0", "--output-filename=speech.wav"
        place = {"cwd": tmp_path, "env": os.environ | {"LD_LIBRARY_PATH": str(library), **variables}}
        done = run(packages / "bin/sherpa-onnx-offline-tts", *files, *quiet, *words, "Hello there.", **place)
        if done.returncode:
            return done.stderr
        with wave.open(str(tmp_path / "speech.wav")) as speech:
            return np.frombuffer(speech.readframes(speech.getnframes()), np.int16).astype(float)

    expected, standin = speak(packages / "sherpa_onnx/lib"), BUILD / "standin/capi"
    assert np.std(expected) > 100
    assert "Tercel" in speak(standin, TERCEL_PROVIDER="nothing")
    for actual in speak(standin), speak(standin, "--provider=cuda", TERCEL_PROVIDER="cpu"):
        assert np.linalg.norm(actual - expected) <= 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", programs.NATIVE)
def test_native_code_runs_its_models_on_the_standin_library(name, tmp_path):
    done = programs.start(name, tmp_path, "-m", "tercel.compat", TERCEL_PROVIDER="nothing")
    assert "Tercel: unknown provider 'nothing'" in done.stderr
