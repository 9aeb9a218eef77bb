"""The jobs that need PyTorch: the reference, the two files, and PyTorch as a peer."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import masking_utils

from bench.architectures.schedule import Link, describe
from bench.architectures.trial import Trial
from bench.peers.pytorch import to_channels_last
from bench.peers.pytorch_graph import replayed
from bench.timing import Result
from zoo.architectures import build, export
from zoo.models import Array
from zoo.networks import Adapter


def _device(trial: Trial) -> str:
    return "cpu" if trial.settings.provider == "cpu" else "cuda"


def _arrays(outputs: tuple[Tensor, ...]) -> list[Array]:
    return [output.cpu().numpy() for output in outputs]


def _seeded(trial: Trial) -> Adapter:
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    return build.seeded(trial.row, _device(trial), trial.settings.layers)


def _reference(trial: Trial, network: Adapter) -> Result:
    """Writes the results in float64. Returns PyTorch's own errors, and what shows whether the model is lively."""
    row, device = trial.row, _device(trial)
    wide, inputs = copy.deepcopy(network).double(), build.tensors(row, device, torch.float64)
    with build.InFloat64():
        expected = _arrays(wide(*inputs))
    np.savez(trial.expected, *expected)

    def error(subject: Adapter, dtype: Any, seed: int = 0) -> float:
        return trial.error(_arrays(subject(*build.tensors(row, device, dtype, seed=seed))))

    return {
        "f32": error(network, torch.float32),
        "f16": error(build.halve(copy.deepcopy(network)), torch.float16),
        "change": error(network, torch.float32, seed=2),
        "size": float(np.sqrt(np.mean(expected[0] ** 2))),
    }


def _peer(trial: Trial, link: Link, network: Adapter, compiles: bool) -> Result:
    """In float16 and channels-last, in a CUDA graph. A mask without padding is left out, for the fastest attention."""
    device, facts = _device(trial), {"version": f"PyTorch {torch.__version__}"}
    to_channels_last(build.halve(network))
    inputs: list[Any] = build.tensors(trial.row, device, torch.float16)
    for index, spec in enumerate(trial.row.inputs):
        if spec.kind == "image":
            inputs[index] = inputs[index].contiguous(memory_format=torch.channels_last)
        elif spec.kind == "mask" and inputs[index].all():
            inputs[index] = None
    # In a graph, transformers would make up a mask where it is given none, and so lose the fastest attention.
    masking_utils.is_tracing = lambda mask=None: mask is not None
    torch.backends.cudnn.benchmark = True
    timed, outputs, note = replayed(network, inputs, device, compiles)
    return facts | ({"note": note} if note else {}) | trial.measure(link, _arrays(outputs), timed)


def make(trial: Trial, files: list[str], link: Link) -> None:
    """The float32 file must come first, as the float16 one rounds the weights."""
    network = _seeded(trial)
    link.report("reference", _reference(trial, network))
    on_host = copy.deepcopy(network).cpu()
    torch.cuda.empty_cache()
    for file in files:
        try:
            result = export.export(
                trial.row, build.halve(on_host) if file == "f16" else on_host, file, trial.settings.models
            )
        except Exception as failure:  # the exporters' errors have no common base
            result = {"failure": describe(failure)}
        link.report(f"{file} file", result)
    if "eager" in trial.settings.columns:
        link.report("eager", _peer(trial, link, network, compiles=False))


def compiled(trial: Trial, link: Link) -> None:
    link.report("compile", _peer(trial, link, _seeded(trial), compiles=True))
