"""Its package holds the front ends of its recognisers, and its resamplers."""

import numpy as np
from common import finish, voice
from onnx_asr.preprocessors.preprocessor import OnnxPreprocessor
from onnx_asr.preprocessors.resampler import Resampler

waves, lengths = voice(2 * 48000).reshape(2, -1), np.array([48000, 30000])
names = "gigaam_v2", "gigaam_v3_conv", "kaldi", "nemo128", "nemo80_conv", "wespeaker", "whisper80"
front_ends, resampler = [OnnxPreprocessor(name, {}) for name in names], Resampler(16000, {})
finish(
    lambda: [
        *(part for front_end in front_ends for part in front_end(waves, lengths)[:1]),
        *(resampler(waves, lengths, rate)[0] for rate in (8000, 22050, 44100, 48000)),
    ]
)
