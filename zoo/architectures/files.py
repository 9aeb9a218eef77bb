"""An architecture's files: FOLDER/NAME-f16/ and NAME-f32/, each with model.onnx and inputs.npz. Needs no PyTorch."""

from pathlib import Path

import numpy as np

from zoo import seeding
from zoo.architectures.table import ARCHITECTURES, Architecture
from zoo.models import make_inputs

TYPES = {"f32": np.float32, "f16": np.float16}


def model_path(root: Path, name: str, file: str) -> Path:
    return root / f"{name}-{file}" / "model.onnx"


def write_inputs(row: Architecture, file: str, model: Path) -> None:
    arrays = make_inputs(row.inputs, row.sizes)
    typed = {name: array.astype(TYPES[file]) if array.dtype.kind == "f" else array for name, array in arrays.items()}
    np.savez(model.with_name("inputs.npz"), allow_pickle=False, **typed)


def fill(stripped: Path, root: Path) -> Path:
    name, file = stripped.stem.split("-")
    model = seeding.fill(stripped, root)
    write_inputs(ARCHITECTURES[name], file, model)
    return model
