"""Small language models with seeded weights, exported by onnxruntime-genai's builder, against PyTorch."""

import numpy as np
import pytest
from onnx import helper

import tercel
from tests.models.test_genai_exports import export
from tests.support import genai
from tests.support.harness import gpu_backends

pytestmark = pytest.mark.full

COMMON = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 96,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
# The builder rounds the square root of the hidden size to two decimals.
GEMMA = {
    "hidden_size": 64,
    "query_pre_attn_scalar": 32,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 192}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 128}
# The class in transformers, its settings, and an operator that the export must hold.
FAMILIES = {
    "llama": ("LlamaForCausalLM", {}, "GroupQueryAttention"),
    "gemma3": ("Gemma3ForCausalLM", GEMMA, "GroupQueryAttention"),
    "phi3": ("Phi3ForCausalLM", {"original_max_position_embeddings": 512}, "GroupQueryAttention"),
    "lfm2_moe": (
        "Lfm2MoeForCausalLM",
        EXPERTS | {"num_dense_layers": 0, "layer_types": ["conv", "full_attention"]},
        "MoE",
    ),
    "qwen3.5": ("Qwen3_5ForConditionalGeneration", HYBRID, "LinearAttention"),
    "qwen3.5_moe": (
        "Qwen3_5MoeForConditionalGeneration",
        HYBRID | EXPERTS | {"shared_expert_intermediate_size": 64},
        "MoE",
    ),
}
# Runs the builder, which for Gemma 3 reads only the RoPE settings of transformers 4.
GEMMA_BUILDER = """
import runpy, sys
sys.path.insert(0, {folder!r})
from builders import Gemma3Model
import transformers
transformers.Gemma3TextConfig.rope_theta, transformers.Gemma3TextConfig.rope_local_base_freq = 1e6, 1e4
Gemma3Model.make_rope_init = lambda self, config: None
runpy.run_path({folder!r} + "/builder.py", run_name="__main__")
"""
STEPS = (19, 1, 1)  # the number of new tokens in each run


def seeded(family):
    import torch
    import transformers

    name, settings, _ = FAMILIES[family]
    kind, settings = getattr(transformers, name), COMMON | settings
    if "Conditional" in name:
        settings = {"text_config": settings, "vision_config": VISION}
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings)).eval().requires_grad_(False)
    for weight in model.parameters():
        fresh = weight.uniform_(0.5, 1.5) if weight.ndim == 1 else weight.normal_(0, weight.shape[-1] ** -0.5)
        weight.copy_(fresh.half())
    return model


def empty_state(port):
    kind = port.type.tensor_type
    sizes = {"batch_size": 1, "past_sequence_length": 0}
    shape = [size.dim_value or sizes.get(size.dim_param, COMMON["head_dim"]) for size in kind.shape.dim]
    return np.zeros(shape, helper.tensor_dtype_to_np_dtype(kind.elem_type))


def decode(session, graph, ids):
    """The logits of all tokens, from a prompt and then single tokens on the session's own states."""
    pasts = [port for port in graph.input if port.name.startswith("past")]
    ranks = {port.name: len(port.type.tensor_type.shape.dim) for port in graph.input}
    names, states, logits = [port.name for port in graph.output], {port.name: empty_state(port) for port in pasts}, []
    for count, end in zip(STEPS, np.cumsum(STEPS), strict=True):
        places = np.arange(end - count, end)[None]
        feed = {"input_ids": ids[:, places[0]], "attention_mask": np.ones((1, end), np.int64)}
        if "position_ids" in ranks:
            feed["position_ids"] = np.stack([places] * 3) if ranks["position_ids"] == 3 else places
        results = dict(zip(names, session.run(None, feed | states), strict=True))
        logits.append(results["logits"])
        states = {name: results["present" + name[name.index(".") :]] for name in states}
    return np.concatenate(logits, 1).astype(np.float32)


def check(folder, graph, ids, expected, bound):
    assert expected.std(axis=1).mean() > 0.1
    for provider in "cpu", *gpu_backends():
        logits = decode(tercel.InferenceSession(folder / "model.onnx", providers=[provider]), graph, ids)
        assert np.linalg.norm(logits - expected) < bound * np.linalg.norm(expected), provider


def check_generator(folder, model, rounding=1e-3):
    """Concurrent requests get tokens whose logits are the greatest by PyTorch, up to rounding."""
    import torch

    prompts = [token_ids()[0, -length:].tolist() for length in (21, 1, 9)]
    for provider in "cpu", *gpu_backends():
        generator = tercel.LanguageModel(folder, providers=[provider], max_batch=4, prefill_chunk=16)
        generations = [generator.generate(prompt, 12, stop_tokens=(), temperature=0) for prompt in prompts]
        for prompt, tokens in zip(prompts, map(list, generations), strict=True):
            logits = model(torch.tensor([prompt + tokens])).logits.numpy()[0, len(prompt) - 1 : -1]
            assert (logits.max(axis=1) - logits[range(12), tokens] < rounding).all(), provider


def token_ids():
    return np.random.default_rng(0).integers(2, COMMON["vocab_size"], (1, sum(STEPS)))


@pytest.mark.parametrize("family", FAMILIES)
def test_decoding_gives_pytorchs_logits(family, tmp_path, monkeypatch):
    import torch

    if family == "gemma3" and genai.BUILDER.exists():
        (tmp_path / "build.py").write_text(GEMMA_BUILDER.format(folder=str(genai.BUILDER.parent)))
        monkeypatch.setattr(genai, "BUILDER", tmp_path / "build.py")
    model, ids = seeded(family), token_ids()
    graph = export(model, tmp_path, "fp32", "cpu", "exclude_embeds=false")
    assert FAMILIES[family][2] in {node.op_type for node in graph.node}
    check(tmp_path, graph, ids, model(torch.from_numpy(ids)).logits.numpy(), 1e-4)
    check_generator(tmp_path, model)


@pytest.mark.parametrize(("family", "prunes"), [("llama", "false"), ("phi3", "true"), ("qwen3.5", "false")])
def test_an_export_for_paged_attention_generates_too(family, prunes, tmp_path):
    model, options = seeded(family), ("exclude_embeds=false", "use_paged_attention=true", f"prune_lm_head={prunes}")
    assert "PagedAttention" in {node.op_type for node in export(model, tmp_path, "fp16", "cuda", *options).node}
    check_generator(tmp_path, model, 2e-2)


def test_experts_prepacked_for_cuda_agree_with_onnx_runtime_on_plain_ones(tmp_path):
    import onnxruntime

    model, ids, plain, packed = seeded("qwen3.5_moe"), token_ids(), tmp_path / "plain", tmp_path / "packed"
    graph = export(model, plain, "int4", "cpu", "exclude_embeds=false", "accuracy_level=1")
    expected = decode(onnxruntime.InferenceSession(plain / "model.onnx"), graph, ids)
    check(plain, graph, ids, expected, 1e-4)
    graph = export(model, packed, "int4", "cuda", "exclude_embeds=false")
    assert "QMoE" in {node.op_type for node in graph.node}
    check(packed, graph, ids, expected, 2e-2)
