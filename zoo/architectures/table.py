"""The architectures, their inputs and the rule that sets a third aside. Needs numpy alone."""

import hashlib
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Any

from zoo.models import Input, Sizes

VOCABULARY = 30000  # token ids lie below this


@dataclass(frozen=True)
class Architecture:
    """`source` is LIBRARY.NAME, which is given `settings`. `call` names a function of calls.py."""

    name: str
    source: str
    settings: dict[str, Any]
    call: str
    inputs: tuple[Input, ...]
    sizes: Sizes  # at which the open sizes are timed
    exporter: str  # of the float16 file
    gain: float  # of the weights. Below 1 where a network would otherwise be chaotic, or its sums grow


def _row(
    name: str, source: str, inputs: str, call: str = "plain", by: str = "dynamo", gain: float = 1, **settings: Any
) -> Architecture:
    """Each word of `inputs` is NAME:KIND:SIZES, in which an open size is written NAME=TIMED."""
    specs, sizes = [], dict[str, int]()
    for word in inputs.split():
        port, kind, axes = word.split(":")
        shape = [axis.partition("=") for axis in axes.split(",")]
        sizes |= {size: int(timed) for size, _, timed in shape if timed}
        extents = tuple(size if timed else int(size) for size, _, timed in shape)
        specs.append(Input(port, kind, extents, VOCABULARY if port == "input_ids" else 1000))  # type: ignore[arg-type]
    return Architecture(name, source, settings, call, tuple(specs), sizes, by, gain)


def _image(batch: int | str, height: int | str, width: int | str | None = None, name: str = "image") -> str:
    return f"{name}:image:{batch},3,{height},{width or height}"


def _text(batch: int | str, length: int | str) -> str:
    return f"input_ids:integers:{batch},{length} attention_mask:mask:{batch},{length}"


def _layers(count: int, width: int, heads: int, hidden: int) -> dict[str, Any]:
    return {"num_hidden_layers": count, "hidden_size": width, "num_attention_heads": heads, "intermediate_size": hidden}


def _blocks(widths: tuple[int, ...], down: str, up: str) -> dict[str, Any]:
    types = {"down_block_types": down, "up_block_types": up}
    return {"block_out_channels": widths, **{key: [f"{n}Block2D" for n in types[key].split()] for key in types}}


TS = "torchscript"
_FRAMES = f"{_image(1, 360, 640, 'first')} {_image(1, 360, 640, 'second')}"
_WAVE = "audio:normal:1,samples=160000"
_CLIP = "video:normal:batch=2,3,16,112,112"
_LATENT = "latent:normal:1,4,height=64,width=64"
_STEP = "sample:normal:2,4,64,64 timestep:integers:2"
_AUTOENCODER = _blocks((128, 256, 512, 512), "DownEncoder " * 4, "UpDecoder " * 4)
_AUTOENCODER["layers_per_block"] = 2

# Add architectures in threes, at the end of their kind, so that none already here changes sides.
# fmt: off
KINDS = {
    "convolutional": [
        _row("resnext50", "timm.resnext50_32x4d", _image("batch=32", 224), by=TS),
        _row("densenet121", "torchvision.densenet121", _image(1, 224), by=TS),
        _row("efficientnet_b0", "timm.efficientnet_b0", _image("batch=64", 224)),
        _row("shufflenet_v2", "torchvision.shufflenet_v2_x1_0", _image(1, 224), by=TS),
        _row("inception_v3", "timm.inception_v3", _image(1, 299), by=TS),
        _row("convmixer", "timm.convmixer_1024_20_ks9_p14", _image("batch=8", 224), gain=0.3),
    ],
    "windowed": [
        _row("swin_tiny", "timm.swin_tiny_patch4_window7_224", _image(1, 224), by=TS),
        _row("beit_base", "timm.beit_base_patch16_224", _image("batch=16", 224)),
        _row("maxvit_pico", "timm.maxvit_rmlp_pico_rw_256", _image(1, 256), by=TS),
        _row("eva02_small", "timm.eva02_small_patch14_336", _image(1, 336)),
        _row("xcit_small", "timm.xcit_small_12_p16_224", _image(8, 224), by=TS),
        _row("deit_small", "timm.deit_small_patch16_224", _image("batch=64", 224)),
    ],
    "detection": [
        _row("retinanet", "torchvision.retinanet_resnet50_fpn_v2", _image(1, 800), "dense_heads", TS,
             weights_backbone=None),
        _row("ssdlite", "torchvision.ssdlite320_mobilenet_v3_large", _image(1, 320), "dense_heads", TS,
             weights_backbone=None),
        _row("yolos_tiny", "transformers.YolosForObjectDetection", _image(1, 512, 864), **_layers(12, 192, 3, 768),
             num_labels=91),
    ],
    "segmentation": [
        _row("deeplabv3", "torchvision.deeplabv3_resnet50", _image(1, "height=520", "width=520"), by=TS,
             weights_backbone=None),
        _row("segformer_b0", "transformers.SegformerForSemanticSegmentation", _image(1, 512), num_labels=150),
        _row("lraspp", "torchvision.lraspp_mobilenet_v3_large", _image("batch=8", 520), weights_backbone=None),
    ],
    "depth": [
        _row("depth_anything", "transformers.DepthAnythingForDepthEstimation", _image(1, 518)),
        _row("glpn", "transformers.GLPNForDepthEstimation", _image(1, 480, 640), by=TS),
        _row("dpt_base", "transformers.DPTForDepthEstimation", _image(1, 384), by=TS),
    ],
    "optical flow": [
        _row("raft_small", "torchvision.raft_small", _FRAMES, "refined_flow", TS),
        _row("raft_large", "torchvision.raft_large", _FRAMES, "refined_flow", TS),
        _row("rife", "local.Rife", f"{_image(1, 448, 768, 'first')} {_image(1, 448, 768, 'second')}"),
    ],
    "super-resolution": [
        _row("esrgan", "local.Esrgan", _image(1, "height=256", "width=256"), by=TS, blocks=6),
        _row("edsr", "local.Edsr", _image(1, "height=360", "width=640"), gain=0.8),
        _row("swin2sr", "transformers.Swin2SRForImageSuperResolution", _image(1, 128), by=TS, embed_dim=60,
             depths=[4] * 2, num_heads=[6] * 2, upsampler="pixelshuffledirect"),
    ],
    "volumetric": [
        _row("unet3d", "local.UNet3d", "volume:normal:1,4,depth=96,height=96,width=96"),
        _row("r3d_18", "torchvision.r3d_18", _CLIP, by=TS),
        _row("r2plus1d_18", "torchvision.r2plus1d_18", _CLIP),
    ],
    "speech": [
        _row("wav2vec2", "transformers.Wav2Vec2ForCTC", _WAVE, by=TS),
        _row("wavlm", "transformers.WavLMModel", "audio:normal:1,160000", by=TS),
        _row("whisper_base", "transformers.WhisperModel", "features:normal:1,80,3000", "encoder", d_model=512,
             encoder_layers=6, encoder_attention_heads=8, encoder_ffn_dim=2048, decoder_layers=0),
        _row("conformer", "transformers.Wav2Vec2ConformerModel", "audio:normal:1,160000", by=TS,
             **_layers(6, 512, 8, 2048)),
        _row("moonshine", "transformers.MoonshineModel", _WAVE, "encoder", decoder_num_hidden_layers=0),
        _row("ast", "transformers.ASTForAudioClassification", "features:normal:batch=4,1024,128"),
    ],
    "vocoders": [
        _row("hifigan", "transformers.SpeechT5HifiGan", "mel:normal:1,frames=500,80", by=TS, normalize_before=False),
        _row("dac", "transformers.DacModel", "latent:normal:1,1024,frames=250", "decoder", gain=0.6),
        _row("vocos", "local.Vocos", "mel:normal:batch=8,100,frames=937"),
    ],
    "text in images": [
        _row("dbnet", "local.DbNet", _image(1, "height=736", "width=1280"), by=TS),
        _row("crnn", "local.Crnn", _image("batch=16", 32, "width=320"), by=TS),
        _row("mgp_str", "transformers.MgpstrModel", _image("batch=16", 32, 128)),
    ],
    "text encoders": [
        _row("deberta_v3", "transformers.DebertaV2Model", _text(8, 512), "text", **_layers(6, 768, 12, 3072),
             vocab_size=VOCABULARY, relative_attention=True, position_buckets=256, pos_att_type=["p2c", "c2p"],
             norm_rel_ebd="layer_norm", share_att_key=True, position_biased_input=False),
        _row("modernbert", "transformers.ModernBertModel", _text("batch=2", "length=2048"), "text",
             num_hidden_layers=12),
        _row("t5_small", "transformers.T5EncoderModel", _text("batch=8", "length=512"), "text"),
        _row("mpnet", "transformers.MPNetModel", _text("batch=32", "length=128"), "text", TS),
        _row("xlm_roberta", "transformers.XLMRobertaModel", _text(1, "length=8192"), "text",
             **_layers(6, 1024, 16, 4096), max_position_embeddings=8194),
        _row("roformer", "transformers.RoFormerModel", _text(1, "length=128"), "text", TS),
    ],
    "embedders": [
        _row("qwen3", "transformers.Qwen3Model", _text("batch=4", "length=512"), "text", **_layers(8, 1024, 16, 3072),
             vocab_size=VOCABULARY, num_key_value_heads=8, use_cache=False),
        _row("gemma2", "transformers.Gemma2Model", _text(1, "length=1024"), "text", **_layers(4, 2304, 8, 9216),
             vocab_size=VOCABULARY, sliding_window=512, attn_implementation="eager", use_cache=False),
        _row("mistral", "transformers.MistralModel", _text(1, 4096), "text", **_layers(6, 1024, 16, 3584),
             num_key_value_heads=4, sliding_window=1024, use_cache=False),
    ],
    "diffusion U-Nets": [
        _row("tiny_sd", "diffusers.UNet2DConditionModel", f"{_STEP} text:normal:2,77,768", by=TS, layers_per_block=1,
             **_blocks((320, 640, 1280), "CrossAttnDown " * 3, "CrossAttnUp " * 3), mid_block_type=None,
             cross_attention_dim=768),
        _row("ddpm", "diffusers.UNet2DModel", "sample:normal:16,3,32,32 timestep:integers:16", by=TS,
             **_blocks((128, 256, 256, 256), "Down AttnDown Down Down", "Up Up AttnUp Up"), attention_head_dim=None),
        _row("ldm", "diffusers.UNet2DModel", "sample:normal:1,3,64,64 timestep:integers:1", layers_per_block=1,
             attention_head_dim=32),
    ],
    "diffusion transformers": [
        _row("dit_base", "diffusers.DiTTransformer2DModel",
             "sample:normal:8,4,32,32 timestep:integers:8 label:integers:8", num_layers=12, num_attention_heads=12,
             attention_head_dim=64),
        _row("pixart", "diffusers.PixArtTransformer2DModel",
             "sample:normal:2,4,64,64 text:normal:2,120,4096 timestep:integers:2", num_layers=6, sample_size=64,
             caption_channels=4096),
        _row("sd3", "diffusers.SD3Transformer2DModel",
             "sample:normal:1,16,128,128 text:normal:1,154,4096 pooled:normal:1,2048 timestep:integers:1", by=TS,
             num_layers=4, num_attention_heads=24, caption_projection_dim=1536, qk_norm="rms_norm"),
    ],
    "autoencoders": [
        _row("kl_decoder", "diffusers.AutoencoderKL", _LATENT, "decoder", **_AUTOENCODER),
        _row("vq_encoder", "diffusers.VQModel", _image(1, "height=512", "width=512"), "encoder", TS, **_AUTOENCODER),
        _row("taesd", "diffusers.AutoencoderTiny", _LATENT, "decoder"),
    ],
}
# fmt: on
ARCHITECTURES = {row.name: row for rows in KINDS.values() for row in rows}
KIND_OF = {row.name: kind for kind, rows in KINDS.items() for row in rows}

# Of each three of a kind, the one whose name has the lowest hash: a choice that nobody made.
SET_ASIDE = [
    min((row.name for row in rows[first : first + 3]), key=lambda name: hashlib.sha256(name.encode()).digest())
    for rows in KINDS.values()
    for first in range(0, len(rows), 3)
]
DEVELOPMENT = [name for name in ARCHITECTURES if name not in SET_ASIDE]
GROUPS = {"set-aside": SET_ASIDE, "development": DEVELOPMENT, "all": list(ARCHITECTURES)}


def select(patterns: list[str], for_development: bool = False) -> list[Architecture]:
    """Each pattern is a group, or a name with wildcards. `for_development` refuses whatever is set aside."""
    names = []
    for pattern in patterns:
        matches = GROUPS.get(pattern) or [name for name in ARCHITECTURES if fnmatch(name, pattern)]
        if not matches:
            raise ValueError(f"no architecture matches {pattern!r}; there are {', '.join([*GROUPS, *ARCHITECTURES])}")
        names += matches
    if for_development and (refused := [name for name in names if name in SET_ASIDE]):
        raise ValueError(f"set aside, and so only timed, never profiled or inspected: {', '.join(refused)}")
    return [ARCHITECTURES[name] for name in dict.fromkeys(names)]
