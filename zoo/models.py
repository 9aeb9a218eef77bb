"""The suite's models and their inputs. Needs numpy alone."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Sizes = Mapping[str, int]
EXPORTERS = ("dynamo", "torchscript")
FIRST_TOKEN = 1  # of a timed generation


@dataclass(frozen=True)
class Input:
    """An input of a model. A size is a number or the name of an open size; integers lie below `limit`."""

    name: str
    kind: Literal["image", "normal", "half", "pixels", "integers", "mask", "positions"]
    shape: tuple[int | str, ...]
    limit: int = 0

    def sizes(self, sizes: Sizes) -> tuple[int, ...]:
        known = {**sizes, "total": sizes.get("past", 0) + sizes.get("length", 0)}
        return tuple(known[size] if isinstance(size, str) else size for size in self.shape)


@dataclass(frozen=True)
class Model:
    """The first of `samples` serves to export and calibrate; each becomes a data set, and so does each run of
    `scenario`. A model is published as ONNX, or made of its `parts` by `conversions`, or else exported."""

    name: str
    inputs: tuple[Input, ...]
    outputs: tuple[str, ...]
    samples: tuple[Sizes, ...]
    published: tuple[str, str] | None = None  # the repository and file of a model that needs no export
    parts: tuple["Model", ...] = ()
    conversions: tuple[str, ...] = ()  # functions of conversions.py
    scenario: str | None = None  # a function of scenarios.py
    exporters: tuple[str, ...] = EXPORTERS
    bound: float = 0  # on the relative error, where the model's own arithmetic allows more than the precision does
    discrete: bool = False  # its results jump when a value crosses a threshold, so only fp32 can be compared
    needs_own_weights: bool = False  # with seeded ones its outputs hardly depend on its inputs

    def exporter(self, preferred: str) -> str:
        return preferred if preferred in self.exporters else self.exporters[0]

    def folder(self, exporter: str) -> str:
        exported = not all(part.published for part in self.parts or (self,))
        return f"{self.name}-{self.exporter(exporter)}" if exported else self.name


def _classifier(name: str) -> Model:
    return Model(name, (Input("image", "image", ("batch", 3, 224, 224)),), ("logits",), ({"batch": 2}, {"batch": 1}))


def _cache(prefix: str, layers: int, *sides: str) -> list[str]:
    names = [f"{prefix}.{layer}{side}" for layer in range(layers) for side in sides or ("",)]
    return [f"{name}.{part}" for name in names for part in ("key", "value")]


def _language_model(name: str, vocabulary: int, layers: int, heads: int) -> Model:
    inputs = (
        Input("input_ids", "integers", (1, "length"), vocabulary),
        Input("attention_mask", "mask", (1, "total")),
        Input("position_ids", "positions", (1, "length")),
        *(Input(name, "normal", (1, heads, "past", 64)) for name in _cache("past_key_values", layers)),
    )
    samples = ({"length": 3, "past": 5}, {"length": 1, "past": 31}, {"length": 7, "past": 0})
    return Model(name, inputs, ("logits", *_cache("present", layers)), samples, scenario="generation")


def _greedy(model: Model) -> Model:
    """In float16, cache and all, and with the likeliest token as its first output."""
    inputs = tuple(replace(spec, kind="half") if spec.kind == "normal" else spec for spec in model.inputs)
    outputs = ("token", *model.outputs)
    # A long cache of noise magnifies float16 rounding to several per cent, so long ones come from generation.
    samples = tuple(sizes for sizes in model.samples if sizes["length"] > 1)
    greedy = replace(model, name=f"{model.name}_greedy", inputs=inputs, outputs=outputs, samples=samples)
    return replace(greedy, exporters=("dynamo",), bound=1e-2, discrete=True)


def _whisper_decoder() -> Model:
    """One graph reads the prompt and the audio, another takes later tokens, and an If chooses between them."""
    tokens = (
        Input("input_ids", "integers", (1, "length"), 50257),
        Input("encoder_hidden_states", "normal", (1, "frames", 384)),
    )
    cache = (
        Input(name, "normal", (1, 6, "past" if ".decoder." in name else "frames", 64))
        for name in _cache("past_key_values", 4, ".decoder", ".encoder")
    )
    samples = ({"length": 3, "past": 5, "frames": 1500},)
    first = Model("whisper_prompt", tokens, ("logits", *_cache("present", 4, ".decoder", ".encoder")), samples)
    later = Model("whisper_step", (tokens[0], *cache), ("logits", *_cache("present", 4, ".decoder")), samples)
    return Model("whisper_decoder", (), (), (), None, (first, later), ("merged",), "transcription")


def _converted(model: Model, suffix: str, *conversions: str, bound: float = 0) -> Model:
    name = f"{model.name}_{suffix}"
    return replace(model, name=name, published=None, parts=(model,), conversions=conversions, bound=bound)


def _speech(name: str, scenario: str, repository: str, file: str, bound: float = 0) -> Model:
    return Model(name, (), (), (), (repository, file), scenario=scenario, bound=bound, discrete=True)


def _silero(name: str, scenario: str) -> Model:
    return _speech(name, scenario, "silero-vad==6.3", f"silero_vad/data/{name}.onnx")


_TOKENS = ("batch", "length")
_TEXT = (
    Input("input_ids", "integers", _TOKENS, 30522),
    Input("attention_mask", "mask", _TOKENS),
    Input("token_type_ids", "integers", _TOKENS, 2),
)
_TEXT_SAMPLES = ({"batch": 2, "length": 37}, {"batch": 1, "length": 128})
_MINILM_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
_MINILM = Model(
    "minilm",
    _TEXT,
    ("last_hidden_state",),
    (*_TEXT_SAMPLES, {"batch": 5, "length": 16}, {"batch": 1, "length": 1}, {"batch": 3, "length": 67}),
    (_MINILM_REPOSITORY, "onnx/model.onnx"),
)
_SMOLLM2 = _language_model("smollm2", 49152, 30, 3)
_PICTURE = ("batch", 3, "height", "width")

MODELS = {
    model.name: model
    for model in (
        _MINILM,
        # In 8 bits, a last-bit difference that moves one activation to the next level moves many in the layers after
        # it: ONNX Runtime's own results differ by 0.1 between its levels of optimisation.
        replace(_MINILM, name="minilm_int8", published=(_MINILM_REPOSITORY, "onnx/model_quantized.onnx"), bound=0.2),
        _converted(_MINILM, "fp16", "in_float16", bound=1e-2),
        _converted(_MINILM, "q4", "in_4_bits"),
        _converted(_MINILM, "q4f16", "in_4_bits", "in_float16", bound=1e-2),
        _converted(_MINILM, "fused", "fused"),
        _converted(_MINILM, "fused_fp16", "fused", "in_float16", bound=1e-2),
        _classifier("resnet18"),
        _classifier("resnet50"),
        _classifier("mobilenetv2"),
        Model("bert", _TEXT, ("last_hidden_state", "pooler_output"), _TEXT_SAMPLES),
        _classifier("vit"),
        _classifier("vit_torchvision"),
        _classifier("convnext"),
        Model("upscaler", (Input("image", "image", (1, 3, 360, 640)),), ("enlarged",), ({},)),
        Model("whisper_encoder", (Input("features", "normal", (1, 80, 3000)),), ("last_hidden_state",), ({},)),
        Model(
            "sam_decoder",
            (
                Input("embeddings", "normal", (1, 256, 64, 64)),
                Input("points", "pixels", (1, 1, 2, 2), 1024),
                Input("labels", "integers", (1, 1, 2), 2),
            ),
            ("masks", "scores"),
            ({},),
        ),
        Model(
            "sam_encoder", (Input("image", "image", (1, 3, 1024, 1024)),), ("embeddings",), ({},), exporters=("dynamo",)
        ),
        _language_model("gpt2", 50257, 12, 12),
        _SMOLLM2,
        _greedy(_SMOLLM2),
        _converted(_SMOLLM2, "q4", "in_4_bits"),
        _whisper_decoder(),
        Model(
            "detr",
            (Input("image", "image", (1, *_PICTURE[1:])),),
            ("logits", "boxes"),
            ({"height": 320, "width": 416}, {"height": 225, "width": 199}),
            exporters=("torchscript",),
            needs_own_weights=True,
        ),
        Model(
            "unet",
            (
                Input("sample", "image", ("batch", 4, "height", "width")),
                Input("timestep", "integers", ("batch",), 1000),
                Input("text", "normal", ("batch", "length", 96)),
            ),
            ("noise",),
            (
                {"batch": 2, "height": 32, "width": 24, "length": 77},
                {"batch": 1, "height": 16, "width": 16, "length": 9},
            ),
            exporters=("torchscript",),
        ),
        Model(
            "vae",
            (Input("image", "image", _PICTURE),),
            ("latent", "decoded"),
            ({"batch": 2, "height": 64, "width": 48}, {"batch": 1, "height": 40, "width": 72}),
        ),
        Model(
            "detector",
            (Input("image", "image", _PICTURE),),
            ("boxes", "scores"),
            ({"batch": 2, "height": 192, "width": 256}, {"batch": 1, "height": 320, "width": 320}),
            conversions=("with_suppression",),
            discrete=True,
        ),
        _speech(
            "piper", "phonemes", "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", 1e-3
        ),
        _silero("silero_vad", "chunks_at_both_rates"),
        _silero("silero_vad_16k_op15", "chunks"),
        _silero("silero_vad_16k_sequence", "long_audio"),
    )
}


def model_of(file: Path) -> Model:
    """The model that a folder or a stripped file is named after."""
    return MODELS[file.stem.split("-")[0]]


def _image(shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Noise at several scales: plain noise looks the same in every picture once a network has pooled it."""
    image = np.zeros(shape, np.float32)
    for cell in (1, 8, 32, max(shape[2:])):
        coarse = random.standard_normal((*shape[:2], -(-shape[2] // cell), -(-shape[3] // cell)), np.float32)
        image += coarse.repeat(cell, 2).repeat(cell, 3)[:, :, : shape[2], : shape[3]] / 2
    return image


def _array(spec: Input, sizes: Sizes, random: np.random.Generator) -> Array:
    shape = spec.sizes(sizes)
    match spec.kind:
        case "image":
            return _image(shape, random)
        case "normal":
            return random.standard_normal(shape, np.float32)
        case "half":
            return random.standard_normal(shape, np.float32).astype(np.float16)
        case "pixels":
            return random.uniform(0, spec.limit, shape).astype(np.float32)
        case "integers":
            return random.integers(0, spec.limit, shape, np.int64)
        case "positions":
            return np.arange(shape[1], dtype=np.int64)[None] + sizes["past"]
        case "mask":
            lengths = random.integers(1, shape[1] + 1, shape[0])
            lengths[0] = shape[1]
            return (np.arange(shape[1]) < lengths[:, None]).astype(np.int64)


def make_inputs(inputs: tuple[Input, ...], sizes: Sizes, seed: int = 0) -> dict[str, Array]:
    """Seeded inputs. Every row of a mask but the first is padded."""
    random = np.random.default_rng(seed)
    return {spec.name: _array(spec, sizes, random) for spec in inputs}
