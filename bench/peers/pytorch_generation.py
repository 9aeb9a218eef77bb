"""Greedy generation in PyTorch, with a static cache so that a step can be one CUDA graph."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from bench.peers.pytorch import captured
from zoo import networks


def _static_cache(config: Any, count: int, position: Tensor) -> Any:
    """Its layers write at `position`, which stays on the device."""
    shape = (config.num_hidden_layers, 2, 1, config.num_key_value_heads, count, config.head_dim)
    layers = [[part.clone() for part in layer] for layer in position.new_zeros(shape, dtype=torch.float16)]

    def update(keys: Tensor, values: Tensor, layer: int, *_: object) -> tuple[Tensor, Tensor]:
        return layers[layer][0].index_copy_(2, position, keys), layers[layer][1].index_copy_(2, position, values)

    cache: Any = DynamicCache(config=config)
    cache.update = update
    return cache


def generate_in_torch(device: str, first_token: int, count: int, peer: str) -> Callable[[], Iterator[int]]:
    torch.set_grad_enabled(False)
    network: Any = networks.seeded("smollm2_greedy", device).network
    token, position = (torch.zeros(shape, dtype=torch.int64, device=device) for shape in ((1, 1), (1,)))
    cache, places = _static_cache(network.config, count, position), torch.arange(count, device=device)

    def step() -> None:
        mask = (places <= position).view(1, 1, 1, count)
        logits = network(
            input_ids=token, attention_mask=mask, position_ids=position[None], past_key_values=cache
        ).logits
        token.copy_(logits.argmax(-1))
        position.copy_((position + 1) % count)

    call: Callable[[], object] = torch.compile(step, dynamic=False) if peer == "compile" else step
    call = captured(call) if peer != "eager" and device == "cuda" else call

    def generate() -> Iterator[int]:
        token.fill_(first_token)
        position.zero_()
        for _ in range(count):
            call()
            yield int(token.item())

    return generate
