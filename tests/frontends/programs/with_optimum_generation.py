from common import MODELS, finish, snapshot, voice
from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForSpeechSeq2Seq
from transformers import AutoFeatureExtractor, AutoTokenizer


def load(kind, repository):
    source, folder = snapshot(repository, "model.safetensors"), MODELS / repository.partition("/")[2]
    if not folder.exists():
        kind.from_pretrained(source, export=True).save_pretrained(folder)
    return source, kind.from_pretrained(folder, use_io_binding=True)


source, writer = load(ORTModelForCausalLM, "distilbert/distilgpt2")
prompt = AutoTokenizer.from_pretrained(source)("The falcon is a bird that", return_tensors="pt")
source, listener = load(ORTModelForSpeechSeq2Seq, "openai/whisper-tiny")
audio = AutoFeatureExtractor.from_pretrained(source)(voice(32000), sampling_rate=16000, return_tensors="pt")
greedy = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
finish(lambda: [writer.generate(**prompt, **greedy), listener.generate(**audio, **greedy, language="en")], 0)
