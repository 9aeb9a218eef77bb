import torch
from common import finish, voice
from silero_vad import load_silero_vad

models = [load_silero_vad(onnx=True, opset_version=opset) for opset in (15, 16)]
audio = torch.from_numpy(voice(512 * 100))
finish(lambda: [*(model.audio_forward(audio, 16000) for model in models), models[1].audio_forward(audio, 8000)])
