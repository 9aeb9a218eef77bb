"""Published programs, unchanged, give the same results under tercel.compat as on onnxruntime."""

import json
import os
import sys
import textwrap
import wave
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support.harness import BUILD, ROOT, run, succeeded

pytestmark = pytest.mark.full

# Each leaves its numbers in `result`, and has the bound on their relative L2 error.
PROGRAMS = {
    "fastembed": (
        """
        from fastembed import TextEmbedding
        from fastembed.common.model_description import ModelSource, PoolingType
        name = "Xenova/all-MiniLM-L6-v2"
        folder = huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "onnx/model.onnx"])
        TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
        texts = ["A falcon hunts.", "The compiler fuses attention into one kernel, whatever its length."]
        result = list(TextEmbedding(name, specific_model_path=folder).embed(texts))""",
        1e-4,
    ),
    "faster_whisper": (
        """
        from faster_whisper.vad import get_vad_model
        time = np.arange(512 * 90) / 16000
        voice = np.sin(2 * np.pi * 140 * time + 9 * np.sin(2 * np.pi * 3 * time)) ** 7 * np.sin(5 * time) ** 2
        result = get_vad_model()(voice.astype(np.float32))""",
        1e-4,
    ),
    "piper": (
        """
        from piper import PiperVoice, SynthesisConfig
        name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
        model, config = (huggingface_hub.hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json"))
        quiet = SynthesisConfig(noise_scale=0, noise_w_scale=0)
        result = next(iter(PiperVoice.load(model, config).synthesize("Hello there.", quiet))).audio_float_array""",
        1e-3,
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_same_results(name, tmp_path):
    body, bound = PROGRAMS[name]
    ending = "import onnxruntime; np.save(sys.argv[1], result); print(onnxruntime.get_build_info())"
    (script := tmp_path / "program.py").write_text(
        f"import sys, huggingface_hub, numpy as np\n{textwrap.dedent(body)}\n{ending}"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "python"), str(ROOT / ".tools/programs")])}
    theirs, ours = tmp_path / "theirs.npy", tmp_path / "ours.npy"
    assert "Tercel" not in succeeded(run(sys.executable, script, theirs, env=environment))
    assert "Tercel" in succeeded(run(sys.executable, "-m", "tercel.compat", script, ours, env=environment))
    expected = np.load(theirs)
    assert expected.std() > 1e-3
    assert np.linalg.norm(np.load(ours) - expected) <= bound * np.linalg.norm(expected)


def test_sherpa_onnx_speaks_on_the_standin_library(tmp_path):
    """Its binary was linked against a later release than the stand-in's headers."""
    from huggingface_hub import hf_hub_download

    programs, name = ROOT / ".tools/programs", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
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
        done = run(programs / "bin/sherpa-onnx-offline-tts", *files, *quiet, *words, "Hello there.", **place)
        if done.returncode:
            return done.stderr
        with wave.open(str(tmp_path / "speech.wav")) as speech:
            return np.frombuffer(speech.readframes(speech.getnframes()), np.int16).astype(float)

    expected, standin = speak(programs / "sherpa_onnx/lib"), BUILD / "standin/capi"
    assert np.std(expected) > 100
    assert "Tercel" in speak(standin, TERCEL_PROVIDER="nothing")
    for actual in speak(standin), speak(standin, "--provider=cuda", TERCEL_PROVIDER="cpu"):
        assert np.linalg.norm(actual - expected) <= 1e-3 * np.linalg.norm(expected)
