"""PyTorch as a peer: eager, eager in a CUDA graph, and compiled in a CUDA graph."""

from argparse import Namespace
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.cases import Case
from bench.rows import ROWS, AttentionRow, GenerationRow, MemoryRow, ModelRow, ProductRow, Row
from bench.timing import Call, Contender, generating
from zoo.models import FIRST_TOKEN, make_inputs

TYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
Noise = Callable[..., Tensor]


def to_channels_last(network: nn.Module) -> None:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d):
            module.weight.data = module.weight.data.contiguous(memory_format=formats[module.weight.dim()])


def _model(row: ModelRow, device: str, dtype: torch.dtype) -> partial[object]:
    """Masks are left out, which lets PyTorch take its fastest attention."""
    from zoo import networks  # slow to import, and operators do without

    network = networks.seeded(row.model.name, device).to(dtype)
    to_channels_last(network)
    inputs: list[Tensor | None] = []
    for spec, array in zip(row.model.inputs, make_inputs(row.model.inputs, row.sizes).values(), strict=True):
        tensor = torch.from_numpy(array).to(device)
        tensor = tensor.to(dtype) if tensor.is_floating_point() else tensor
        tensor = tensor.contiguous(memory_format=torch.channels_last) if spec.kind == "image" else tensor
        inputs.append(None if spec.kind == "mask" else tensor)
    return partial(network, *inputs)


def _memory(row: MemoryRow, noise: Noise) -> partial[object]:
    x = noise(row.height, row.width)
    match row.operator:
        case "copy":
            return partial(torch.clone, x)
        case "gather":
            return partial(torch.index_select, x, 0, torch.randperm(row.height, device=x.device)[: row.taken])
        case "transpose":
            return partial(x.t().contiguous)
        case "softmax":
            return partial(torch.softmax, x, -1)
        case "layernorm":
            return partial(functional.layer_norm, x, (row.width,), noise(row.width), noise(row.width))


@cache
def _eager(name: str, device: str, precision: str) -> partial[object]:
    row, noise = ROWS[name], partial(torch.randn, device=device, dtype=TYPES[precision])
    if isinstance(row, ModelRow):
        return _model(row, device, TYPES[precision])
    if isinstance(row, ProductRow) and row.linear:
        return partial(functional.linear, noise(row.m, row.k), noise(row.n, row.k) / row.k**0.5, noise(row.n))
    if isinstance(row, ProductRow):
        return partial(torch.matmul, noise(row.m, row.k), noise(row.k, row.n) / row.k**0.5)
    if isinstance(row, AttentionRow):
        query, key, value = (noise(row.batch, row.heads, row.tokens, row.depth) for _ in range(3))
        return partial(functional.scaled_dot_product_attention, query, key, value, is_causal=row.causal)
    assert isinstance(row, MemoryRow)
    return _memory(row, noise)


def captured(call: Call) -> Call:
    """The same work as one CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    graph.tensor_owner = call  # the graph holds only addresses
    replay: Call = graph.replay
    return replay


def _captured_attention(call: Call) -> list[Call]:
    calls = []
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        with sdpa_kernel([backend, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH], set_priority=True):
            calls.append(captured(call))
    return calls


def waited(call: Call) -> Call:
    wait = torch.cuda.current_stream().synchronize
    return lambda: (call(), wait())


def _device(settings: Namespace) -> str:
    return "cpu" if settings.provider == "cpu" else "cuda"


def load(settings: Namespace, row: Row, precision: str) -> bool:
    """Builds the row. True if its first run will let cuDNN search, which needs the card to itself."""
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    if isinstance(row, GenerationRow):
        return False
    network = _eager(row.name, _device(settings), precision).func
    torch.backends.cudnn.benchmark = True  # only now, or calibrating the batch norms would search too
    modules = network.modules() if isinstance(network, nn.Module) else ()
    return any(isinstance(module, nn.Conv1d | nn.Conv2d | nn.ConvTranspose2d) for module in modules)


def prepare(settings: Namespace, row: Row, _: Case | None, peer: str, precision: str) -> Contender:
    load(settings, row, precision)
    device = _device(settings)
    if isinstance(row, GenerationRow):
        from bench.peers.pytorch_generation import generate_in_torch

        generate = generate_in_torch(device, FIRST_TOKEN, row.tokens, peer)
        next(generate())
        contender = generating(generate, row.tokens)
    else:
        eager = _eager(row.name, device, precision)
        call = partial(torch.compile(eager.func, dynamic=False), *eager.args) if peer == "compile" else eager
        call()
        calls: list[Call] = [call]
        if device == "cuda" and peer != "eager":
            calls = _captured_attention(call) if isinstance(row, AttentionRow) else [captured(call)]
        contender = Contender([waited(call) for call in calls] if device == "cuda" else calls)
        contender.calls[0]()
    contender.facts = {"version": f"PyTorch {torch.__version__}"}
    return contender
