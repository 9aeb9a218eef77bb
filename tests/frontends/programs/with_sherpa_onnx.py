"""Its extension module links to a copy of ONNX Runtime's library that lies beside it."""

from importlib.metadata import distribution

from common import finish, voice
from sherpa_onnx import VadModel, VadModelConfig

config = VadModelConfig()
config.silero_vad.model = str(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx"))
config.silero_vad.threshold = 0.1
detector = VadModel.create(config)
finish(lambda: [list(map(detector.is_speech, voice(detector.window_size() * 250).reshape(250, -1)))], 0)
