"""Published weights on real text, speech and photographs: the results are ONNX Runtime's, and they make sense."""

import shutil
import wave
from itertools import islice, takewhile

import numpy as np
import onnx
import pytest

import tercel
from tests.support.harness import gpu_backends, on_backend, port, run, succeeded, write_data_set
from tests.support.one_node import reference
from tests.support.real_models import make_case
from zoo import scenarios
from zoo.models import MODELS, make_inputs
from zoo.reference import Reference, relative_l2

pytestmark = [pytest.mark.full, pytest.mark.parametrize("backend", ["cpu", *gpu_backends()])]

BOUND = 1e-4
MINILM = MODELS["minilm"]


class Runner:
    """Runs a model in one context of Tercel, and beside it in ONNX Runtime."""

    def __init__(self, name, backend, exporter="torchscript"):
        case = make_case(name, exporter)
        if (case / "weights.txt").read_text().strip() != "published":
            pytest.skip(f"the model hub did not serve the weights of {name}")
        self.session = tercel.InferenceSession(case / "model.onnx", providers=[backend], specialize="off", threads=2)
        self.binding = self.session.io_binding()
        self.names = [output.name for output in self.session.get_outputs()]
        for output in self.names:
            self.binding.bind_output(output)
        self.reference = Reference(case / "model.onnx", threads=2).run

    def __call__(self, inputs):
        for name, value in inputs.items():
            self.binding.bind_cpu_input(name, value)
        self.session.run_with_iobinding(self.binding)
        return dict(zip(self.names, self.binding.copy_outputs_to_cpu(), strict=True))

    def agreed(self, **inputs):
        outputs = self(inputs)
        for name, expected in self.reference(inputs).items():
            assert outputs[name].shape == expected.shape
            assert relative_l2(outputs[name], expected) < BOUND, name
        return outputs

    def agreed_tokens(self, decode):
        """Each side decodes with its own cache. A longer cache must not need new kernels."""
        tokens = []
        for (token, logits), (expected_token, expected) in zip(decode(self), decode(self.reference), strict=True):
            assert token == expected_token
            assert relative_l2(logits, expected) < BOUND
            tokens.append(token)
        assert self.binding.report("counters")["compilations"] <= 4
        return tokens


def companion(kind, name):
    """The tokeniser or processor that was published with the model."""
    import transformers

    from zoo.networks import REPOSITORIES

    return getattr(transformers, kind).from_pretrained(REPOSITORIES[name])


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
@pytest.mark.parametrize(("name", "original"), [("gpt2", "gpt2"), ("smollm2", "smollm2"), ("smollm2_q4", "smollm2")])
def test_generating_64_tokens(name, original, exporter, backend):
    runner, tokenizer = Runner(name, backend, exporter), companion("AutoTokenizer", original)
    prompt = tokenizer.encode("The days of the week are Monday, Tuesday,")
    tokens = runner.agreed_tokens(lambda run: islice(scenarios.generate(MODELS[name], run, prompt), 64))
    assert len(tokens) == 64
    assert tokenizer.decode(tokens).startswith(" Wednesday, Thursday")


def speak(sentence, folder):
    """The sound at 16 kHz."""
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    succeeded(run("espeak-ng", "-v", "en-us", "-s", "150", "-w", folder / "speech.wav", sentence))
    with wave.open(str(folder / "speech.wav")) as file:
        sound, rate = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768, file.getframerate()
    return np.interp(np.arange(0, sound.size, rate / 16000), np.arange(sound.size), sound)


def test_transcribing_speech(backend, tmp_path):
    encoder, decoder = Runner("whisper_encoder", backend), Runner("whisper_decoder", backend)
    processor = companion("WhisperProcessor", "whisper_encoder")
    sentence = "good morning, my name is John and I live in London"
    features = processor(speak(sentence, tmp_path), sampling_rate=16000, return_tensors="np").input_features
    audio = encoder.agreed(features=features)["last_hidden_state"]
    tokenizer = processor.tokenizer
    prompt = tokenizer.convert_tokens_to_ids(["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"])

    def decode(run):
        steps = islice(scenarios.transcribe(MODELS["whisper_decoder"], run, audio, prompt), 64)
        return takewhile(lambda step: step[0] != tokenizer.eos_token_id, steps)

    text = tokenizer.decode(decoder.agreed_tokens(decode))
    assert text.strip(" .").lower() == sentence.lower()


def photograph(name, size=None):
    """One of scikit-image's photographs, normalised as for ImageNet."""
    from skimage import data, transform

    pixels = getattr(data, name)() / 255
    pixels = transform.resize(pixels, size) if size else pixels
    return ((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)[None].astype(np.float32)


def test_detecting_objects(backend):
    runner, labels = Runner("detr", backend), companion("AutoConfig", "detr").id2label
    for name, label in (("chelsea", "cat"), ("coffee", "cup")):
        logits = runner.agreed(image=photograph(name))["logits"][0]
        assert label in {labels.get(int(found)) for found in logits.argmax(-1)}


def test_segmenting_at_a_point(backend):
    """Points on the astronaut's face give a mask that holds them, and not the corners of the picture."""
    encoder, decoder = Runner("sam_encoder", backend), Runner("sam_decoder", backend)
    embeddings = encoder.agreed(image=photograph("astronaut", (1024, 1024)))["embeddings"]
    points = np.float32([[[[440, 220], [460, 280]]]])
    outputs = decoder.agreed(embeddings=embeddings, points=points, labels=np.ones((1, 1, 2), np.int64))
    mask = outputs["masks"][0, 0, outputs["scores"].argmax()] > 0
    assert all(mask[int(y) // 4, int(x) // 4] for x, y in points[0, 0])
    assert not mask[0, 0] and not mask[0, -1]


def test_minilm_in_8_bits_between_roundings(backend, tmp_path):
    """Cuts the model at each rounding, and feeds each piece the levels that ONNX Runtime found."""
    model = onnx.load(make_case("minilm_int8") / "model.onnx")
    graph, feed = model.graph, make_inputs(MINILM.inputs, MINILM.samples[0])
    roundings = [node for node in graph.node if node.op_type == "DynamicQuantizeLinear"]
    cut = [node.output[0] for node in roundings]
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, cut))
    levels = dict(zip(cut, reference(model).run(cut, feed), strict=True))
    del graph.output[-len(cut) :]
    for node, name in zip(roundings, cut, strict=True):
        node.output[0] = f"{name}/unused"
        graph.input.append(port(name, levels[name]))
        graph.output.append(onnx.helper.make_tensor_value_info(node.input[0], onnx.TensorProto.FLOAT, None))
    onnx.save(model, tmp_path / "model.onnx")
    session, feed = reference(model), feed | levels
    write_data_set(tmp_path, [feed[declared.name] for declared in session.get_inputs()], session.run(None, feed))
    succeeded(on_backend(backend, "test", tmp_path, "--relative-l2=1e-4"))
