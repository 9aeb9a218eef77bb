"""Widely deployed architectures that none of the four libraries holds, written from their papers."""

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, stride, 1)


def _doubled(x: Tensor) -> Tensor:
    return functional.interpolate(x, scale_factor=2.0)


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class _DenseBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.grow = nn.ModuleList(_conv(64 + 32 * count, 32) for count in range(4))
        self.merge = _conv(192, 64)

    def forward(self, x: Tensor) -> Tensor:
        parts = [x]
        for conv in self.grow:
            parts.append(functional.leaky_relu(conv(torch.cat(parts, 1)), 0.2))
        return x + 0.2 * self.merge(torch.cat(parts, 1))


class Esrgan(nn.Module):
    """Enlarges four times, with residual-in-residual dense blocks."""

    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.first, self.after = _conv(3, 64), _conv(64, 64)
        self.blocks = nn.ModuleList(nn.Sequential(*(_DenseBlock() for _ in range(3))) for _ in range(blocks))
        self.up = nn.ModuleList(_conv(64, 64) for _ in range(2))
        self.last = nn.Sequential(_conv(64, 64), nn.LeakyReLU(0.2), _conv(64, 3))

    def forward(self, image: Tensor) -> Tensor:
        x = first = self.first(image)
        for block in self.blocks:
            x = x + 0.2 * block(x)
        x = first + self.after(x)
        for conv in self.up:
            x = functional.leaky_relu(conv(_doubled(x)), 0.2)
        return self.last(x)


class Edsr(nn.Sequential):
    """The baseline model, which enlarges twice."""

    def __init__(self) -> None:
        blocks = (_Residual(_conv(64, 64), nn.ReLU(), _conv(64, 64)) for _ in range(16))
        body = _Residual(*blocks, _conv(64, 64))
        super().__init__(_conv(3, 64), body, _conv(64, 256), nn.PixelShuffle(2), _conv(64, 3))


def _warp(image: Tensor, flow: Tensor) -> Tensor:
    """Samples in float32, as float16 cannot tell neighbouring coordinates apart."""
    height, width = image.shape[2:]
    x = torch.linspace(-1, 1, width, device=flow.device) + flow[:, 0].float() * (2 / (width - 1))
    y = torch.linspace(-1, 1, height, device=flow.device)[:, None] + flow[:, 1].float() * (2 / (height - 1))
    grid = torch.stack([x, y], 3)
    return functional.grid_sample(image.float(), grid, padding_mode="border", align_corners=True).to(image.dtype)


def _flow_block(inputs: int, width: int, scale: int) -> nn.Module:
    def unit(a: int, b: int, stride: int = 1) -> nn.Module:
        return nn.Sequential(_conv(a, b, stride), nn.PReLU(b))

    return nn.Sequential(
        nn.Upsample(scale_factor=1 / scale, mode="bilinear"),
        unit(inputs, width // 2, 2),
        unit(width // 2, width, 2),
        _Residual(*(unit(width, width) for _ in range(8))),
        nn.ConvTranspose2d(width, 5, 4, 2, 1),
        nn.Upsample(scale_factor=2.0 * scale, mode="bilinear"),
    )


class Rife(nn.Module):
    """Makes the frame between two others, from flows that are refined at three scales."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList([_flow_block(6, 240, 4), _flow_block(17, 150, 2), _flow_block(17, 90, 1)])

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        known: list[Tensor] = []
        state = 0
        for block in self.blocks:
            flows = state = state + block(torch.cat([first, second, *known], 1))
            known = [_warp(first, flows[:, :2]), _warp(second, flows[:, 2:4]), flows]
        share = known[2][:, 4:].sigmoid()
        return known[0] * share + known[1] * (1 - share)


def _volume_stage(inputs: int, outputs: int, stride: int) -> nn.Module:
    convs = (nn.Conv3d(inputs, outputs, 3, stride, 1), nn.Conv3d(outputs, outputs, 3, 1, 1))
    return nn.Sequential(
        *(part for c in convs for part in (c, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU()))
    )


class UNet3d(nn.Module):
    """The default network of nnU-Net."""

    def __init__(self) -> None:
        super().__init__()
        steps = [(32, 64), (64, 128), (128, 256), (256, 320)]
        self.first, self.last = _volume_stage(4, 32, 1), nn.Conv3d(32, 3, 1)
        self.down = nn.ModuleList(_volume_stage(a, b, 2) for a, b in steps)
        self.up = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in reversed(steps))
        self.merge = nn.ModuleList(_volume_stage(2 * a, a, 1) for a, _ in reversed(steps))

    def forward(self, volume: Tensor) -> Tensor:
        x, skipped = self.first(volume), []
        for stage in self.down:
            skipped.append(x)
            x = stage(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skipped.pop()], 1))
        return self.last(x)


class _Transpose(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2)


class Vocos(nn.Module):
    """Gives the spectrum of the sound. Applications run the inverse Fourier transform outside the model."""

    def __init__(self) -> None:
        super().__init__()

        def block() -> nn.Module:
            mix = nn.LayerNorm(512), nn.Linear(512, 1536), nn.GELU(), nn.Linear(1536, 512)
            return _Residual(nn.Conv1d(512, 512, 7, padding=3, groups=512), _Transpose(), *mix, _Transpose())

        self.first = nn.Sequential(nn.Conv1d(100, 512, 7, padding=3), _Transpose(), nn.LayerNorm(512), _Transpose())
        self.blocks = nn.Sequential(*(block() for _ in range(8)))
        self.last = nn.Sequential(_Transpose(), nn.LayerNorm(512), nn.Linear(512, 1026), _Transpose())

    def forward(self, mel: Tensor) -> tuple[Tensor, Tensor]:
        level, phase = self.last(self.blocks(self.first(mel))).chunk(2, 1)
        magnitude = level.exp().clamp(max=100)
        return magnitude * phase.cos(), magnitude * phase.sin()


def _normed(conv: nn.Module) -> nn.Module:
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU())


class DbNet(nn.Module):
    """Finds text: the probability that each pixel belongs to some."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = timm.create_model("mobilenetv3_large_100", features_only=True, out_indices=(1, 2, 3, 4))
        self.lateral = nn.ModuleList(nn.Conv2d(width, 96, 1) for width in self.backbone.feature_info.channels())
        self.smooth = nn.ModuleList(nn.Sequential(_conv(96, 24), nn.Upsample(scale_factor=2.0**n)) for n in range(4))
        enlarge = _normed(nn.ConvTranspose2d(24, 24, 2, 2)), nn.ConvTranspose2d(24, 1, 2, 2)
        self.head = nn.Sequential(_normed(_conv(96, 24)), *enlarge, nn.Sigmoid())

    def forward(self, image: Tensor) -> Tensor:
        levels = [conv(x) for conv, x in zip(self.lateral, self.backbone(image), strict=True)]
        for level in (2, 1, 0):
            levels[level] = levels[level] + _doubled(levels[level + 1])
        return self.head(torch.cat([smooth(x) for smooth, x in zip(self.smooth, levels, strict=True)], 1))


class Crnn(nn.Module):
    """Reads a line of text, 32 pixels high."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(_normed(_conv(3, 64)), nn.MaxPool2d(2), _normed(_conv(64, 128)), nn.MaxPool2d(2)),
            *(_normed(_conv(128, 256)), _normed(_conv(256, 256)), nn.MaxPool2d((2, 1))),
            *(_normed(_conv(256, 512)), _normed(_conv(512, 512)), nn.MaxPool2d((2, 1))),
            _normed(nn.Conv2d(512, 512, 2)),
        )
        self.context = nn.LSTM(512, 256, 2, batch_first=True, bidirectional=True)
        self.characters = nn.Linear(512, 6625)

    def forward(self, image: Tensor) -> Tensor:
        return self.characters(self.context(self.features(image).flatten(2).transpose(1, 2))[0])
