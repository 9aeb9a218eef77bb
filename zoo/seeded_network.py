"""Gives a PyTorch network seeded weights, and its batch norms the statistics that go with them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from zoo.seeding import seeded_weight


def _seed_parameters(network: nn.Module, gain: float) -> None:
    """Default initialisation hides faults: it leaves biases, and some heads, at zero."""
    random, number = np.random.default_rng(0), 0
    for module in network.modules():
        for name, parameter in module.named_parameters(recurse=False):
            shape = tuple(parameter.shape)
            if name == "alpha" or (len(shape) < 2 and name == "weight"):  # a gain, or the frequency of a snake
                values = random.uniform(*((0.1, 0.4) if isinstance(module, nn.PReLU) else (0.6, 1.1)), shape)
            elif len(shape) > 1:
                fan_in = math.prod(shape[1:])
                if getattr(module, "transposed", False):
                    fan_in = math.prod(shape) / shape[1] / math.prod(module.stride)
                values = seeded_weight(number, shape, np.asarray(gain * fan_in**-0.5))
                number += 1
            elif isinstance(module, _BatchNorm):
                values = random.uniform(0.3, 1.3, shape)  # centred on the ReLU's kink, a deep random network is chaotic
            else:
                values = random.normal(0, 0.1, shape)
            parameter.copy_(torch.from_numpy(np.asarray(values, np.float32)))


def _calibrate(norm: Any, inputs: tuple[Tensor, ...]) -> None:
    """Takes a batch norm's statistics from its input. Pooled features are too few for those of each channel."""
    x = inputs[0].transpose(0, 1).flatten(1)
    mean = x.mean(1) if x.shape[1] >= 32 else x.new_zeros(len(x))
    variance = (x - mean[:, None]).square().mean(1)
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance + 0.1 * variance.mean())


@torch.no_grad()
def seed(network: nn.Module, sample: Callable[[], list[Tensor]], gain: float = 1) -> None:
    """Every call gives the same weights. `sample` makes inputs, and is called only if there are batch norms."""
    _seed_parameters(network, gain)
    hooks = [norm.register_forward_pre_hook(_calibrate) for norm in network.modules() if isinstance(norm, _BatchNorm)]
    if hooks:
        network(*sample())
    for hook in hooks:
        hook.remove()
