"""Runs a whole network as one CUDA graph, even if it makes some of its tensors on the host."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from bench.peers.pytorch import captured, waited
from bench.timing import Call


class _KeptUploads(TorchDispatchMode):
    """A graph cannot copy from pageable memory, so each such tensor is copied once and kept."""

    def __init__(self) -> None:
        super().__init__()
        self.kept: dict[str, Tensor] = {}

    def __torch_dispatch__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        is_upload = function is torch.ops.aten._to_copy.default and arguments[0].is_cpu
        if not is_upload or torch.device(keywords.get("device") or "cpu").type == "cpu":
            return function(*arguments, **keywords)
        key = str((arguments[0].tolist(), arguments[0].dtype, keywords))
        if key not in self.kept:
            self.kept[key] = function(*arguments, **keywords)
        return self.kept[key].clone()


def replayed(network: nn.Module, inputs: list[Any], device: str, compiles: bool) -> tuple[Call, Any, str]:
    """Returns a call that runs the network and waits, its outputs, and a note if it is not a graph on a GPU."""
    forward, last, note = torch.compile(network, dynamic=False) if compiles else network, {}, ""

    def call() -> None:
        last["outputs"] = forward(*inputs)

    timed: Call = call
    if device == "cuda":
        torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor's upload is seen too
        with _KeptUploads() as uploads:
            network(*inputs)
        torch._C._set_only_lift_cpu_tensors(bool(uploads.kept) and not compiles)
        remedy = torch.device(device) if compiles else uploads  # the compiler keeps constants by itself
        try:
            with remedy if uploads.kept else contextlib.nullcontext():
                timed = waited(captured(call))
        except RuntimeError as failure:
            if not last:
                raise
            note = f"timed without a CUDA graph: {failure}"[:400]
            torch.cuda.set_stream(torch.cuda.default_stream())
            timed = waited(call)
    timed()
    return timed, last["outputs"], note
