"""The hub's file takes the phase of rounding noise, as docs/models.md explains, so here that phase is left out."""

import numpy as np
import onnx
from common import MODELS, finish, snapshot
from kokoro_onnx import Kokoro

if not (path := MODELS / "kokoro.onnx").exists():
    model = onnx.load(snapshot("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx") / "onnx/model.onnx")
    (spectrum,) = (node for node in model.graph.node if node.name.endswith("decoder/generator/Concat_3"))
    spectrum.input[1] = spectrum.input[0]
    onnx.save(model, path)
np.savez("voices.npz", seeded=np.random.default_rng(0).normal(0, 0.1, (510, 1, 256)).astype(np.float32))
kokoro = Kokoro(str(path), "voices.npz")
# What remains is ill-conditioned too: ONNX Runtime moves by up to 3.2e-3 when its optimiser is turned off.
finish(lambda: [kokoro.create("Hello there.", "seeded", trim=False)[0]], 1e-2)
