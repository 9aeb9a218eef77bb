"""Makes an architecture a PyTorch network with seeded weights."""

import importlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from zoo.architectures import calls
from zoo.architectures.table import KIND_OF, Architecture
from zoo.models import Sizes, make_inputs
from zoo.networks import Adapter
from zoo.seeded_network import seed

RANDOM_FILLS = {"uniform_", "normal_", "kaiming_uniform_", "kaiming_normal_", "erfinv_"}


class _WithoutRandomFills(TorchFunctionMode):
    """Initialisation takes most of a constructor's time, and seeding overwrites it."""

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if getattr(function, "__name__", "") in RANDOM_FILLS:
            return arguments[0] if arguments else keywords["tensor"]
        return function(*arguments, **keywords)


class InFloat64(TorchFunctionMode):
    """Libraries ask for float32 around norms and softmax, which would narrow a float64 run.

    What they make of integers stays in float32, since its rounding decides in which bucket a relative position falls.
    """

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords, name = keywords or {}, getattr(function, "__name__", "")
        types = {value.dtype for value in (*arguments, *keywords.values()) if isinstance(value, Tensor)}
        if types and torch.float64 not in types:
            return function(*arguments, **keywords)
        writes = (name.endswith("_") and not name.endswith("__")) or name.startswith(("__i", "__set"))

        def widened(value: Any) -> Any:
            if isinstance(value, Tensor) and value.dtype is torch.float32 and not writes:
                return value.double()
            return torch.float64 if value is torch.float32 else value

        function = Tensor.double if function is Tensor.float else function
        return function(*map(widened, arguments), **{key: widened(value) for key, value in keywords.items()})


def _construct(source: str, settings: dict[str, Any]) -> nn.Module:
    library, name = source.split(".")
    module = importlib.import_module("zoo.architectures.local" if library == "local" else library)
    if library == "timm":
        return module.create_model(name, **settings)
    if library == "torchvision":
        return module.models.get_model(name, **settings)
    kind = getattr(module, name)
    return kind(kind.config_class(**settings)) if library == "transformers" else kind(**settings)


def construct(row: Architecture) -> Adapter:
    """Its weights are not yet set. Weight norms are folded, as applications do before they export."""
    with _WithoutRandomFills():
        network = _construct(row.source, row.settings)
    for module in list(network.modules()):
        if parametrize.is_parametrized(module, "weight"):
            with torch.enable_grad():  # or the weight becomes a buffer
                parametrize.remove_parametrizations(module, "weight")
    if row.call in ("encoder", "decoder"):
        network = nn.ModuleDict({row.call: getattr(network, row.call)})
    return Adapter(network, getattr(calls, row.call))


def _shorten(network: nn.Module, most: int) -> None:
    """Cuts each stack of four or more equal blocks to `most`. The first may differ, as it often changes the width."""
    for stack in list(network.modules()):
        if isinstance(stack, nn.ModuleList | nn.Sequential) and len(stack) >= max(4, most + 1):
            shapes = {tuple(weight.shape for weight in block.parameters()) for block in list(stack)[1:]}
            if len(shapes) == 1 and len(shapes.pop()) > 2:
                del stack[most:]


def tensors(row: Architecture, device: str, dtype: Any, sizes: Sizes | None = None, seed: int = 0) -> list[Tensor]:
    arrays = make_inputs(row.inputs, sizes or row.sizes, seed).values()
    return [torch.from_numpy(array).to(device, dtype if array.dtype.kind == "f" else None) for array in arrays]


def seeded(row: Architecture, device: str, layers: int = 0) -> Adapter:
    """In float32. `layers` shortens stacks of equal blocks."""
    network = construct(row)
    network.requires_grad_(False)
    if layers and KIND_OF[row.name] != "depth":  # whose decoders read particular layers
        _shorten(network, layers)
    few = {size: min(count, 8) if size == "batch" else count for size, count in row.sizes.items()}
    seed(network.to(device), lambda: tensors(row, device, torch.float32, few, seed=1), row.gain)
    return network


def halve(network: Adapter) -> Adapter:
    """As in a float16 checkpoint, the rotary frequencies stay in float32."""
    buffers = [(module, *buffer) for module in network.modules() for buffer in module.named_buffers(recurse=False)]
    network.half()
    for module, name, buffer in buffers:
        if name.endswith("inv_freq"):
            setattr(module, name, buffer)
    return network
