from common import finish
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig

name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json")))
quiet = SynthesisConfig(noise_scale=0, noise_w_scale=0)
finish(lambda: [chunk.audio_float_array for chunk in voice.synthesize("Hello there.", quiet)], 1e-3)
