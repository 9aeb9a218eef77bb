"""A small detector in the manner of YOLOv8: split bottlenecks, a pooling pyramid, three scales and boxes as bins."""

import torch
from torch import Tensor, nn
from torch.nn import functional

BINS = 16
CLASSES = 80


def _unit(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class _Stage(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        half = outputs // 2
        self.enter, self.leave = _unit(inputs, outputs), _unit(3 * half, outputs)
        self.bottleneck = nn.Sequential(_unit(half, half, 3), _unit(half, half, 3))

    def forward(self, x: Tensor) -> Tensor:
        kept, worked = self.enter(x).chunk(2, 1)
        return self.leave(torch.cat([kept, worked, worked + self.bottleneck(worked)], 1))


class _Head(nn.Module):
    def __init__(self, inputs: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.predict = nn.Sequential(_unit(inputs, 32, 3), nn.Conv2d(32, 4 * BINS + CLASSES, 1))

    def forward(self, x: Tensor) -> Tensor:
        """For each cell, the corners of a box in units of 64 pixels and the logits of the classes."""
        bins, logits = self.predict(x).flatten(2).split([4 * BINS, CLASSES], 1)
        sides = (bins.reshape(x.shape[0], 4, BINS, -1).softmax(2) * torch.arange(BINS)[:, None]).sum(2)
        rows, columns = torch.meshgrid(torch.arange(x.shape[2]), torch.arange(x.shape[3]), indexing="ij")
        centres = torch.stack([columns, rows]).flatten(1) + 0.5
        corners = torch.cat([centres - sides[:, :2], centres + sides[:, 2:]], 1)
        return torch.cat([corners * self.stride / 64, logits], 1)


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_unit(3, 16, 3, 2), _unit(16, 32, 3, 2), _Stage(32, 32))
        widths = ((32, 48), (48, 64), (64, 96))
        self.down = nn.ModuleList(nn.Sequential(_unit(a, b, 3, 2), _Stage(b, b)) for a, b in widths)
        self.pyramid = _unit(4 * 96, 96)
        self.up = nn.ModuleList([_Stage(96 + 64, 64), _Stage(64 + 48, 48)])
        self.heads = nn.ModuleList([_Head(96, 32), _Head(64, 16), _Head(48, 8)])

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """Boxes and scores, laid out as NonMaxSuppression takes them."""
        levels = [self.stem(image)]
        for stage in self.down:
            levels.append(stage(levels[-1]))
        pooled = [levels.pop()]
        for _ in range(3):
            pooled.append(functional.max_pool2d(pooled[-1], 5, 1, 2))
        merged = [self.pyramid(torch.cat(pooled, 1))]
        for stage in self.up:
            merged.append(stage(torch.cat([functional.interpolate(merged[-1], scale_factor=2.0), levels.pop()], 1)))
        cells = torch.cat([head(level) for head, level in zip(self.heads, merged, strict=True)], 2)
        return cells[:, :4].transpose(1, 2), cells[:, 4:].sigmoid()
