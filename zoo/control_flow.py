"""Models whose work depends on a length or on data: recurrent layers, loops and whole detectors."""

import io
import warnings
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper, parser

from zoo.models import Array

_HEADER = '<ir_version: 8, opset_import: ["" : 17]>'
_GATES = {"GRU": 3, "LSTM": 4}


def noise(*shape: int, scale: float = 1, seed: int = 0) -> Array:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32) * np.float32(scale)


def picture(side: int, seed: int = 0) -> Array:
    coarse = noise(3, side // 32, side // 32, seed=seed).repeat(32, 1).repeat(32, 2)
    return np.asarray(np.clip(0.5 + 0.2 * coarse + noise(3, side, side, scale=0.1, seed=seed), 0, 1))


def _parse(text: str, **weights: Any) -> bytes:
    model = parser.parse_model(_HEADER + text)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return bytes(model.SerializeToString())


def empty() -> bytes:
    """One kernel on one number: what is left is the machine's own floor."""
    return _parse("g (float[1] x) => (float[1] y) { y = Neg(x) }")


def recurrent(op: str, size: int, layers: int = 1, directions: int = 1) -> bytes:
    """As PyTorch exports its layers. The input is as wide as the hidden state."""
    nodes, weights = "x0 = Identity(x)", {"joined": np.array([0, 0, -1])}
    rule = f'hidden_size={size}, direction="{"bidirectional" if directions == 2 else "forward"}"'
    rule += ", linear_before_reset=1" * (op == "GRU")
    for n in range(layers):
        rows, width = _GATES[op] * size, size * (directions if n else 1)
        weights[f"w{n}"] = noise(directions, rows, width, scale=width**-0.5, seed=2 * n)
        weights[f"r{n}"] = noise(directions, rows, size, scale=size**-0.5, seed=2 * n + 1)
        weights[f"b{n}"] = noise(directions, 2 * rows, scale=0.1, seed=n)
        nodes += f" h{n} = {op}<{rule}>(x{n}, w{n}, r{n}, b{n})  t{n} = Transpose<perm=[0,2,1,3]>(h{n})"
        nodes += f" x{n + 1} = Reshape(t{n}, joined)"
    ports = f"(float[T,B,{size}] x) => (float[T,B,{size * directions}] y)"
    return _parse(f"g {ports} {{ {nodes} y = Identity(x{layers}) }}", **weights)


_KERAS = """g (float[B,T,{size}] x) => (float[B,T,{size}] y) {{
  steps = Transpose<perm=[1,0,2]>(x)  n = Shape<end=1>(steps)  wide = Squeeze(n)  bound = Cast<to=6>(wide)
  rest = Shape<start=1>(steps)  blank = ConstantOfShape(rest)  go = Less(zero, bound)
  end, last, memory, all = Loop<body=b (int64 i, bool c, int32 t, float[B,{size}] h, float[B,{size}] m)
      => (bool more, int32 later, float[B,{size}] next, float[B,{size}] kept, float[B,{size}] shown) {{
    row = Gather(steps, t)  p = MatMul(row, w)  q = MatMul(h, r)  s = Add(p, q)  z = Add(s, bias)
    zi, zf, zc, zo = Split<axis=1>(z)  admit = Sigmoid(zi)  keep = Sigmoid(zf)  new = Tanh(zc)  show = Sigmoid(zo)
    old = Mul(keep, m)  added = Mul(admit, new)  kept = Add(old, added)  squashed = Tanh(kept)
    next = Mul(show, squashed)  shown = Identity(next)
    later = Add(t, one)  a = Cast<to=1>(later)  e = Cast<to=1>(bound)  more = Less(a, e)
  }}>(wide, go, zero, blank, blank)
  y = Transpose<perm=[1,0,2]>(all) }}"""


def keras_lstm(size: int) -> bytes:
    """An LSTM cell in a while loop, as tf2onnx writes the layers of Keras that it does not recognise."""
    weights = {name: noise(size, 4 * size, scale=size**-0.5, seed=seed) for seed, name in enumerate("wr")}
    numbers = {"zero": np.int32(0), "one": np.int32(1)}
    return _parse(_KERAS.format(size=size), bias=noise(4 * size, scale=0.1), **weights, **numbers)


_FIXED_POINT = """g (float[1,{size}] x) => (float[1,{size}] y) {{
  y = Loop<body=b (int64 i, bool c, float[1,{size}] h) => (bool more, float[1,{size}] next) {{
    p = MatMul(h, w)  s = Add(p, x)  t = Tanh(s)  d = Sub(t, h)  step = Mul(d, rate)  next = Add(h, step)
    a = Abs(d)  most = ReduceMax<keepdims=0>(a)  more = Greater(most, tolerance) }}>(limit, go, x) }}"""


def fixed_point(size: int) -> bytes:
    """A loop that goes on until its state settles, after about a hundred trips."""
    numbers = {"rate": np.float32(0.1), "tolerance": np.float32(1e-4), "limit": np.int64(2**63 - 1), "go": True}
    return _parse(_FIXED_POINT.format(size=size), w=noise(size, size, scale=0.3 * size**-0.5), **numbers)


def _exported(network: Any, example: Any, **settings: Any) -> bytes:
    import torch

    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(network, (example,), file, input_names=["x"], dynamo=False, opset_version=17, **settings)
    return file.getvalue()


def _seeded(network: Any, sample: Array) -> Any:
    import torch

    from zoo.seeded_network import seed

    seed(network.eval(), lambda: [torch.from_numpy(sample)])
    return network


def yolo(side: int) -> bytes:
    """Suppresses each class apart in one node, as the YOLOv7 and MMDeploy exports do. About 2,000 scores pass."""
    import torch

    from zoo.conversions import with_suppression
    from zoo.detector import Detector

    image = picture(side)[None]
    network = _seeded(Detector(), image)
    least = np.sort(network(torch.from_numpy(image))[1].detach().numpy(), None)[-2000]
    model = onnx.load_from_string(_exported(network, torch.from_numpy(image), output_names=["boxes", "scores"]))
    model = with_suppression(model, most=100, least=least)
    del model.graph.output[:2]
    return bytes(model.SerializeToString())


def yolo_filtered(side: int) -> bytes:
    """Filters by a mask and then suppresses all classes at once, as Ultralytics does. About 500 boxes pass."""
    import torch
    import torchvision

    from zoo.detector import Detector

    image = picture(side)[None]
    network = _seeded(Detector(), image)
    least = float(network(torch.from_numpy(image))[1].detach().amax(1).flatten().sort().values[-500])

    class Filtered(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            boxes, scores = self.network(x)
            score, kind = scores[0].max(0)
            passes = score > least
            boxes, score, kind = boxes[0][passes], score[passes], kind[passes].float()
            kept = torchvision.ops.nms(boxes + 100 * kind[:, None], score, 0.45)[:300]
            found = torch.cat([boxes[kept], score[kept].view(-1, 1), kind[kept].view(-1, 1)], 1)
            return torch.nn.functional.pad(found, (0, 0, 0, 300 - found.shape[0]))[None]

    return _exported(Filtered().eval(), torch.from_numpy(image))


def faster_rcnn(side: int, backbone: str = "resnet50") -> bytes:
    """torchvision's, with a feature pyramid, 1,000 proposals and 100 detections."""
    import torch
    from torchvision.models import detection

    make = getattr(detection, f"fasterrcnn_{backbone}_fpn")
    network = make(weights=None, weights_backbone=None, min_size=side, max_size=side, box_score_thresh=0.03)
    image = picture(side)[None]
    return _exported(_seeded(network, image), torch.from_numpy(image))


def text_recogniser() -> bytes:
    """A CRNN: convolutions over a line that is 32 pixels high and of any width, and two bidirectional LSTM layers."""
    import torch
    from torch import nn

    class Recogniser(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            shapes = (1, 32, 2), (32, 64, 2), (64, 128, (2, 1)), (128, 128, (4, 1))
            self.features = nn.Sequential(
                *(nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(pool)) for a, b, pool in shapes)
            )
            self.context, self.letters = nn.LSTM(128, 256, 2, bidirectional=True), nn.Linear(512, 97)

        def forward(self, x: torch.Tensor) -> Any:
            return self.letters(self.context(self.features(x)[:, :, 0].permute(2, 0, 1))[0])

    line = noise(1, 1, 32, 64)
    return _exported(_seeded(Recogniser(), line), torch.from_numpy(line), dynamic_axes={"x": {3: "width"}})
