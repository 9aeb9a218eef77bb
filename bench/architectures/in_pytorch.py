"""The jobs that need PyTorch: the reference, the two files, and PyTorch as a peer."""

import contextlib
import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.architectures.schedule import Link, describe
from bench.architectures.trial import Trial
from bench.peers.pytorch import captured, to_channels_last, waited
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
    with build.in_float64():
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
    torch.backends.cudnn.benchmark = True
    forward, last = torch.compile(network, dynamic=False) if compiles else network, {}

    def call() -> None:
        last["outputs"] = forward(*inputs)

    timed = call if device == "cpu" else waited(call)
    # Some networks make tensors on the host and copy them over, which a graph cannot hold.
    for placement in (contextlib.nullcontext(), torch.device(device)) if device == "cuda" else ():
        try:
            with placement:
                timed = waited(captured(call))
        except RuntimeError as failure:
            facts["note"] = f"timed without a CUDA graph: {describe(failure)}"
            torch.cuda.set_stream(torch.cuda.default_stream())
            timed = waited(call)
        else:
            facts.pop("note", None)
            break
    timed()
    return facts | trial.measure(link, _arrays(last["outputs"]), timed)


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
