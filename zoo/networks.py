"""The suite's models in PyTorch, with published or seeded weights. The exports and the peers are both made of these."""

from collections.abc import Callable
from typing import Any

import torch
import torchvision
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import DynamicCache

from zoo.detector import Detector
from zoo.models import MODELS, make_inputs
from zoo.seeded_network import seed


class Adapter(nn.Module):
    """Gives a network positional inputs and a tuple of outputs."""

    def __init__(self, network: nn.Module, call: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.network = network
        self.call = call
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.call(self.network, *inputs)


def _torchvision(architecture: str, repository: str | None) -> nn.Module:
    network: nn.Module = torchvision.models.get_model(architecture)
    if repository:
        network.load_state_dict(load_file(hf_hub_download(repository, "model.safetensors")))
    return network


def _transformer(architecture: str, repository: str | None, attention: str | None = None, **settings: Any) -> Any:
    kind = getattr(transformers, architecture)
    if repository:
        return kind.from_pretrained(repository, dtype=torch.float32, attn_implementation=attention)
    return kind(kind.config_class(attn_implementation=attention, **settings))


def _classify(network: Any, image: Tensor) -> tuple[Tensor, ...]:
    result = network(image)
    return (result if isinstance(result, Tensor) else result.logits,)


def _encode_text(network: Any, ids: Tensor, mask: Tensor, types: Tensor) -> tuple[Tensor, ...]:
    return tuple(network(input_ids=ids, attention_mask=mask, token_type_ids=types).to_tuple())


def _segment(network: Any, embeddings: Tensor, points: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    result = network(image_embeddings=embeddings, input_points=points, input_labels=labels)
    return result.pred_masks, result.iou_scores


def _fill_cache(cache: Any, keys: tuple[Tensor, ...], values: tuple[Tensor, ...]) -> None:
    for layer, key, value in zip(cache.layers, keys, values, strict=True):
        layer.keys, layer.values, layer.is_initialized = key, value, True


def _read_caches(*caches: Any) -> list[Tensor]:
    layers = zip(*(cache.layers for cache in caches), strict=True)
    return [part for sides in layers for side in sides for part in (side.keys, side.values)]


def _decode(network: Any, ids: Tensor, mask: Tensor, positions: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
    cache = DynamicCache(config=network.config)
    _fill_cache(cache, past[::2], past[1::2])
    logits = network(input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
    return logits, *_read_caches(cache)


def _transcribe(network: Any, ids: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
    """`state` is the encoded audio for the prompt, and the cache after it."""
    from transformers import DynamicCache, EncoderDecoderCache

    own, cross = DynamicCache(config=network.config), DynamicCache(config=network.config)
    cached = len(state) > 1
    if cached:
        _fill_cache(own, state[::4], state[1::4])
        _fill_cache(cross, state[2::4], state[3::4])
    cache = EncoderDecoderCache(own, cross)
    audio = state[2].transpose(1, 2).flatten(2) if cached else state[0]  # once cached, only its presence matters
    hidden = network.model.decoder(input_ids=ids, encoder_hidden_states=audio, past_key_values=cache, use_cache=True)
    return network.proj_out(hidden.last_hidden_state), *(_read_caches(own) if cached else _read_caches(own, cross))


def _detect(network: Any, image: Tensor) -> tuple[Tensor, ...]:
    result = network(image)
    return result.logits, result.pred_boxes


def _unet() -> Adapter:
    """Stable Diffusion's blocks, fewer and narrower."""
    from diffusers import UNet2DConditionModel

    network = UNet2DConditionModel(
        block_out_channels=(64, 160, 160),
        down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=96,
        attention_head_dim=2,
    )
    return Adapter(network, lambda unet, *inputs: (unet(*inputs).sample,))


def _vae() -> Adapter:
    from diffusers import AutoencoderKL

    def round_trip(vae: Any, image: Tensor) -> tuple[Tensor, ...]:
        latent = vae.encode(image).latent_dist.mode()
        return latent, vae.decode(latent).sample

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 3, "up_block_types": ("UpDecoderBlock2D",) * 3}
    return Adapter(AutoencoderKL(block_out_channels=(32, 64, 128), **blocks), round_trip)


def _upscaler() -> Adapter:
    """Few channels at the picture's own size, as in networks that enlarge or denoise video."""
    layers = [layer for inputs in (3, *[32] * 8) for layer in (nn.Conv2d(inputs, 32, 3, padding=1), nn.PReLU(32))]
    return Adapter(nn.Sequential(*layers, nn.Conv2d(32, 12, 3, padding=1), nn.PixelShuffle(2)), _classify)


def _decode_greedily(network: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
    logits, *cache = _decode(network, *inputs)
    return logits[:, -1:].argmax(-1), logits, *cache


def _build(name: str, repository: str | None) -> Adapter:
    match name:
        case "resnet18" | "resnet50":
            return Adapter(_torchvision(name, repository), _classify)
        case "mobilenetv2":
            return Adapter(_torchvision("mobilenet_v2", repository), _classify)
        case "convnext":
            return Adapter(_torchvision("convnext_tiny", repository), _classify)
        case "upscaler":
            return _upscaler()
        case "vit_torchvision":
            return Adapter(_torchvision("vit_b_16", repository), _classify)
        case "vit":
            return Adapter(_transformer("ViTForImageClassification", repository, num_labels=1000), _classify)
        case "bert":
            return Adapter(_transformer("BertModel", repository), _encode_text)
        case "minilm":
            network = _transformer("BertModel", None, hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
            network.pooler = None
            return Adapter(network, _encode_text)
        case "whisper_encoder":
            encoder = _transformer("WhisperModel", repository).encoder
            return Adapter(encoder, lambda network, features: (network(features).last_hidden_state,))
        case "sam_decoder":
            vision = {"num_hidden_layers": 1, "global_attn_indexes": []}  # the image encoder never runs
            return Adapter(_transformer("SamModel", repository, vision_config=vision), _segment)
        case "sam_encoder":
            encoder = _transformer("SamModel", repository, "eager").vision_encoder  # the default form does not export
            return Adapter(encoder, lambda network, image: (network(image).last_hidden_state,))
        case "whisper_prompt" | "whisper_step":
            return Adapter(_transformer("WhisperForConditionalGeneration", repository), _transcribe)
        case "detr":
            return Adapter(_transformer("DetrForObjectDetection", repository), _detect)
        case "unet":
            return _unet()
        case "vae":
            return _vae()
        case "detector":
            return Adapter(Detector(), lambda network, image: network(image))
        case "gpt2":
            return Adapter(_transformer("GPT2LMHeadModel", repository), _decode)
        case "smollm2":
            network = _transformer(
                "LlamaForCausalLM",
                repository,
                vocab_size=49152,
                hidden_size=576,
                intermediate_size=1536,
                num_hidden_layers=30,
                num_attention_heads=9,
                num_key_value_heads=3,
                tie_word_embeddings=True,
            )
            return Adapter(network, _decode)
        case "smollm2_greedy":
            network = _build("smollm2", repository).network
            for parameter in network.parameters():  # as in a float16 checkpoint, the rotary frequencies stay float32
                parameter.data = parameter.data.half()
            return Adapter(network, _decode_greedily)
    raise KeyError(name)


REPOSITORIES = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "bert": "google-bert/bert-base-uncased",
    "vit": "google/vit-base-patch16-224",
    "whisper_encoder": "openai/whisper-tiny",
    "whisper_prompt": "openai/whisper-tiny",
    "whisper_step": "openai/whisper-tiny",
    "detr": "facebook/detr-resnet-50",
    "gpt2": "openai-community/gpt2",
    "sam_encoder": "facebook/sam-vit-base",
    "sam_decoder": "facebook/sam-vit-base",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2_greedy": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


def seeded(name: str, device: str = "cpu") -> Adapter:
    def sample() -> list[Tensor]:
        inputs = make_inputs(MODELS[name].inputs, {**MODELS[name].samples[0], "batch": 8})
        return [torch.from_numpy(array).to(device) for array in inputs.values()]

    with torch.device(device):
        network = _build(name, None)
    seed(network, sample)
    return network


def published(name: str) -> Adapter | None:
    """The network with its published weights, or None if the hub does not serve them."""
    try:
        return _build(name, REPOSITORIES[name]) if name in REPOSITORIES else None
    except OSError:
        return None
