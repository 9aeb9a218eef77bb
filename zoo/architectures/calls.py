"""How an application calls each kind of network."""

from typing import Any

import torch
from torch import Tensor
from torchvision.models.optical_flow._utils import make_coords_grid, upsample_flow

FLOW_UPDATES = 6


def _tensors(result: Any) -> tuple[Tensor, ...]:
    """Of a library's record of results, the first."""
    if isinstance(result, dict):
        return (next(iter(result.values())),)
    return (result,) if isinstance(result, Tensor) else tuple(result)


def plain(network: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
    return _tensors(network(*inputs))


def encoder(network: Any, x: Tensor) -> tuple[Tensor, ...]:
    return _tensors(network.encoder(x))


def decoder(network: Any, x: Tensor) -> tuple[Tensor, ...]:
    return _tensors(network.decoder(x))


def text(network: Any, ids: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
    return _tensors(network(input_ids=ids, attention_mask=mask))


def dense_heads(network: Any, image: Tensor) -> tuple[Tensor, ...]:
    """A detector's scores and boxes for every anchor, before any is chosen."""
    return tuple(network.head(list(network.backbone(image).values())).values())


def refined_flow(network: Any, first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
    """RAFT's last estimate. As in its authors' mixed precision, correlations and coordinates stay in float32."""
    dtype, block = first.dtype, network.corr_block
    block.build_pyramid(*network.feature_encoder(torch.cat([first, second])).float().chunk(2))
    both, width = network.context_encoder(first), network.update_block.hidden_state_size
    state, context = both[:, :width].tanh(), both[:, width:].relu()
    start = end = make_coords_grid(both.shape[0], *both.shape[2:], device=both.device)
    for _ in range(FLOW_UPDATES):
        state, step = network.update_block(state, context, block.index_pyramid(end).to(dtype), (end - start).to(dtype))
        end = end + step
    mask = network.mask_predictor(state) if network.mask_predictor else None
    return (upsample_flow((end - start).to(dtype), mask),)
