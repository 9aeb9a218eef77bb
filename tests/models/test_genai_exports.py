"""Decoders with seeded weights, exported in float16 by onnxruntime-genai's builder for CUDA, against PyTorch."""

import json

import numpy as np
import onnx
import pytest

import tercel
from tests.support import genai
from tests.support.harness import gpu_backends, on_backend, succeeded, write_data_set

pytestmark = pytest.mark.full

BOUND = 1e-2
# Layers, hidden size, intermediate size, query heads, key heads, head size and vocabulary.
SHAPES = {"tiny": (2, 64, 128, 4, 2, 32, 96), "0.6B": (28, 1024, 3072, 16, 8, 128, 151936)}
STEPS = (37, 1, 1, 5, 1)  # the number of new tokens in each run


def seeded_qwen3(shape):
    import transformers

    layers, hidden, intermediate, heads, key_heads, head_size, vocabulary = SHAPES[shape]
    config = transformers.Qwen3Config(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        head_dim=head_size,
        vocab_size=vocabulary,
        max_position_embeddings=4096,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=1,
    )
    return seeded(transformers.Qwen3ForCausalLM, config)


def seeded(kind, config):
    import torch

    torch.manual_seed(0)
    model = kind(config).eval().requires_grad_(False)
    for weight in model.parameters():
        fresh = weight.uniform_(0.5, 1.5) if weight.ndim == 1 else weight.normal_(0, weight.shape[1] ** -0.5)
        weight.copy_(fresh.half())
    return model


def export(model, folder, precision="fp16", provider="cuda", *extra):
    import tokenizers
    import transformers

    model.save_pretrained(folder / "source")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"start": 0, "end": 1}, unk_token="start"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end").save_pretrained(folder / "source")
    genai.build(folder / "source", folder, precision, provider, *extra)
    return onnx.load(folder / "model.onnx", load_external_data=False).graph


class Export:
    """The file, with PyTorch's results for each step as `runs` and as data sets."""

    def __init__(self, shape, folder):
        import torch

        model = seeded_qwen3(shape)
        graph = export(model, folder)
        self.folder, self.layers = folder, model.config.num_hidden_layers
        self.attentions = [node for node in graph.node if node.op_type == "GroupQueryAttention"]
        ids = torch.randint(model.config.vocab_size, (1, sum(STEPS)))
        whole = model(ids, use_cache=True)
        logits = whole.logits.numpy()
        assert 0.3 < logits.std() < 3
        assert logits.std(axis=1).mean() > 0.3
        caches = {
            f"{number}.{kind}": tensor.half().numpy()
            for number, layer in enumerate(whole.past_key_values.layers)
            for kind, tensor in (("key", layer.keys), ("value", layer.values))
        }
        self.runs = []
        for number, end in enumerate(np.cumsum(STEPS)):
            start = end - STEPS[number]
            feed = {"input_ids": ids[:, start:end].numpy(), "attention_mask": np.ones((1, end), np.int64)}
            feed |= {f"past_key_values.{name}": cache[:, :, :start] for name, cache in caches.items()}
            results = {f"present.{name}": cache[:, :, :end] for name, cache in caches.items()}
            results["logits"] = logits[:, start:end].astype(np.float16)
            inputs, outputs = [feed[port.name] for port in graph.input], [results[port.name] for port in graph.output]
            write_data_set(folder, inputs, outputs, number)
            self.runs.append((feed, logits[:, start:end]))


@pytest.fixture(scope="module", params=["tiny", *(["0.6B"] if gpu_backends() else [])])
def shape(request):
    return request.param


@pytest.fixture(scope="module")
def qwen3(shape, tmp_path_factory):
    return Export(shape, tmp_path_factory.mktemp("qwen3"))


def gpus_for(shape):
    return [*gpu_backends(), *(["sm_90"] if shape == "tiny" else [])]


def test_the_norms_are_inputs_of_attention(qwen3):
    assert len(qwen3.attentions) == qwen3.layers
    assert all(node.input[14] and node.input[15] for node in qwen3.attentions)


def test_each_step_gives_pytorchs_logits_and_cache(qwen3, shape):
    for backend in gpus_for(shape):
        report = succeeded(on_backend(backend, "test", qwen3.folder, f"--relative-l2={BOUND}"))
        assert report.endswith("1 passed, 0 failed\n")


def test_decoding_from_its_own_cache_gives_pytorchs_logits(qwen3, shape):
    for provider in [*gpu_backends(), *(["cpu"] if shape == "tiny" else [])]:
        session = tercel.InferenceSession(qwen3.folder / "model.onnx", providers=[provider])
        names, cache = [port.name for port in session.get_outputs()], {}
        for feed, expected in qwen3.runs:
            results = dict(zip(names, session.run(None, feed | cache), strict=True))
            error = np.linalg.norm(results.pop("logits") - expected) / np.linalg.norm(expected)
            print(f"{shape} on {provider}, {expected.shape[1]} tokens: relative L2 error {error:.1e}")
            assert error < BOUND
            cache = {name.replace("present", "past_key_values"): value for name, value in results.items()}


def test_attention_is_fused(qwen3, shape):
    for backend in gpus_for(shape):
        for feed, _ in qwen3.runs[:2]:
            shapes = [f"--shape={name}={'x'.join(map(str, array.shape))}" for name, array in feed.items()]
            report = succeeded(on_backend(backend, "inspect", qwen3.folder / "model.onnx", *shapes, "--json"))
            segments = json.loads(report)["plan"]["segments"]
            steps = [kernel["step"] for segment in segments for kernel in segment["kernels"]]
            assert steps.count("attention") >= qwen3.layers, steps


WINDOW = 8
FAMILIES = {
    "Llama": {},
    "Phi3": {"original_max_position_embeddings": 256},
    # Soft-capping, and a layer whose cache is the size of its window.
    "Gemma2": {"head_dim": 32, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_caches_in_place_give_pytorchs_logits(family, tmp_path):
    import torch
    import transformers

    sizes = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256, "max_position_embeddings": 256}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 96}
    tokens = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
    config = getattr(transformers, f"{family}Config")(
        **sizes, **tokens, **FAMILIES[family], attn_implementation="eager"
    )
    model = seeded(getattr(transformers, f"{family}ForCausalLM"), config)
    graph, ids = export(model, tmp_path), torch.randint(2, 96, (1, 14))
    expected = model(ids).logits.numpy()
    sliding = {name for node in graph.node if "sliding_window_cache" in str(node.attribute) for name in node.input}
    assert bool(sliding) == (family == "Gemma2")
    for provider in ["cpu", *gpu_backends()]:
        session = tercel.InferenceSession(tmp_path / "model.onnx", providers=[provider])
        binding = session.io_binding()
        binding.bind_output("logits")
        for port in graph.input[2:]:
            cache = session.to_device(np.zeros((1, 2, WINDOW if port.name in sliding else 32, 32), np.float16))
            binding.bind_ortvalue_input(port.name, cache)
            binding.bind_ortvalue_output(port.name.replace("past_key_values", "present"), cache)
        for start, end in (0, 12), (12, 13), (13, 14):
            binding.bind_cpu_input("input_ids", ids[:, start:end].numpy())
            binding.bind_cpu_input("attention_mask", np.int64([np.arange(32) < end]))
            session.run_with_iobinding(binding)
            wanted = expected[:, start:end]
            assert np.linalg.norm(binding.copy_outputs_to_cpu()[0] - wanted) < BOUND * np.linalg.norm(wanted)
