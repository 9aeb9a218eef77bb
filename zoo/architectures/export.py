"""Writes an architecture as an ONNX file, on the CPU and without doing its arithmetic."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from zoo.architectures import files
from zoo.architectures.build import tensors
from zoo.architectures.table import Architecture
from zoo.export import write_onnx
from zoo.models import EXPORTERS
from zoo.networks import Adapter

PRODUCTS = ("_convolution", "mm", "addmm", "bmm", "baddbmm", "_scaled_dot_product_flash_attention_for_cpu")


def _zero_results(name: str, *arguments: Any, **keywords: Any) -> Any:
    arguments, keywords = tree_map_only(Tensor, lambda x: x.detach().to("meta"), (arguments, keywords))
    if name == "_convolution":  # the tracer records this one, but only the public one works without data
        name, arguments = "convolution", arguments[:9]
    results = getattr(torch.ops.aten, name)(*arguments, **keywords)
    return tree_map_only(Tensor, lambda x: torch.zeros_like(x, device="cpu"), results)


def _without_products(call: Callable[..., Any], *arguments: Any) -> Any:
    """The TorchScript exporter runs the network to trace it, but needs only the shapes of the results."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in PRODUCTS:
            library.impl(name, partial(_zero_results, name), "CPU")
        return call(*arguments)


def _export(row: Architecture, network: Adapter, file: str, exporter: str, path: Path) -> None:
    sizes = {size: 2 if size == "batch" else count for size, count in row.sizes.items()}
    example = tensors(row, "cpu", torch.float16 if file == "f16" else torch.float32, sizes)
    subject = network if exporter == "dynamo" else Adapter(network.network, partial(_without_products, network.call))
    with torch.no_grad():
        write_onnx(subject, example, row.inputs, exporter, path)
    onnx.checker.check_model(path, full_check=file == "f16")  # from float16, TorchScript may mix types illegally


def export(row: Architecture, network: Adapter, file: str, root: Path, preferred: str | None = None) -> dict[str, Any]:
    """Returns which exporter wrote the file. If the row's own fails, it takes the other, and says so."""
    path, facts = files.model_path(root, row.name, file), {}
    path.parent.mkdir(parents=True, exist_ok=True)
    first = preferred or (row.exporter if file == "f16" else "torchscript")
    for exporter in sorted(EXPORTERS, key=lambda name: name != first):
        try:
            _export(row, network, file, exporter, path)
        except Exception as failure:  # the exporters' errors have no common base
            if exporter != first:
                path.unlink(missing_ok=True)
                raise
            facts["refused"] = f"{exporter}: {type(failure).__name__}: {failure}"[:300]
        else:
            break
    files.write_inputs(row, file, path)
    return {"exporter": exporter, **facts}
