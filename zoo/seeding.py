"""Moves models to a machine without a network: `strip` drops the large weights and `fill` makes seeded ones.

A stripped model is an .npz file with the graph and, for the Nth large weight, either "scale N", its spread, or
"half N": the weight itself in float16, or "whole N".
Weights of whole numbers also have "mean N". A weight that was seeded in PyTorch has "seed N": the
number of its noise, and whether the exporter transposed it.
"""

import math
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from zoo.models import Array, Model, make_inputs, model_of
from zoo.reference import Reference, assert_lively, write_data_sets

LARGE = 4096
MOST_SEEDS = 2048
SEEDED_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
WEIGHTS_FILE = "weights.bin"


def _large_weights(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    return [
        tensor
        for tensor in graph.initializer
        if tensor.data_type in SEEDED_TYPES and len(tensor.dims) > 1 and math.prod(tensor.dims) > LARGE
    ]


def seeded_weight(number: int, shape: tuple[int, ...], scale: Array) -> Array:
    """Uniform noise, made of raw bits because only those are the same in every release of numpy."""
    count = math.prod(shape)
    bits = np.random.PCG64(number).random_raw(-(-count // 4)).view(np.int16)[:count].reshape(shape)
    weight: Array = bits.astype(np.float32)
    weight *= (scale * math.sqrt(3) / 32768).astype(np.float32)
    return weight


def _weight(number: int, tensor: onnx.TensorProto, recipe: Mapping[str, Array]) -> Array:
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    for kept in (f"half {number}", f"whole {number}"):
        if kept in recipe:
            return recipe[kept].astype(dtype)
    if f"seed {number}" in recipe:
        seed, transposed = map(int, recipe[f"seed {number}"])
        weight = seeded_weight(seed, tuple(tensor.dims)[:: -1 if transposed else 1], recipe[f"scale {number}"])
        return (weight.T if transposed else weight).astype(dtype, order="C", copy=False)
    weight = seeded_weight(number, tuple(tensor.dims), recipe[f"scale {number}"])
    if f"mean {number}" in recipe:
        weight = np.clip(np.rint(weight + recipe[f"mean {number}"]), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return weight.astype(dtype, copy=False)


def _run_node(source: onnx.ModelProto, node: onnx.NodeProto, values: dict[str, Array]) -> dict[str, Array]:
    inputs = {name: values[name] for name in node.input if name}
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for name, value in inputs.items()
    ]
    graph = helper.make_graph([node], "node", ports, [onnx.ValueInfoProto(name=name) for name in node.output])
    model = helper.make_model(graph, opset_imports=source.opset_import, ir_version=source.ir_version)
    return Reference(model.SerializeToString(), threads=1).run(inputs)


def _calibrate(model: Model, source: onnx.ModelProto, values: dict[str, Array]) -> dict[str, Array]:
    """Does for each convolution what its folded batch norm did: sets the mean and spread of each output channel.

    Updates `values`, and returns the factor that it applied to each weight.
    """
    nodes, constants = list(source.graph.node), set(values)
    convolutions = [n for n in nodes if n.op_type == "Conv" and len(n.input) == 3 and constants >= set(n.input[1:])]
    if not convolutions or not model.samples:
        return {}
    rectified = {node.input[0] for node in nodes if node.op_type in ("Relu", "Clip")}
    random, factors = np.random.default_rng(0), {}
    values.update(make_inputs(model.inputs, {**model.samples[0], "batch": 8}))
    for node in nodes[: nodes.index(convolutions[-1]) + 1]:
        values.update(_run_node(source, node, values))
        if node not in convolutions:
            continue
        output, weight, bias = values[node.output[0]], values[node.input[1]], values[node.input[2]]
        axes = (0, *range(2, output.ndim))
        # Centred on the ReLU's kink, a deep random network is chaotic; and residual sums must stay small.
        means, spreads = ((0.3, 1.3), (0.6, 1.1)) if node.output[0] in rectified else ((-0.2, 0.2), (0.2, 0.5))
        mean = random.uniform(*means, bias.shape)
        factor = random.uniform(*spreads, bias.shape) / np.maximum(output.std(axes), 1e-20)
        factors[node.input[1]] = factor.reshape(-1, *[1] * (weight.ndim - 1)).astype(np.float32)
        values[node.input[1]] = weight * factors[node.input[1]]
        values[node.input[2]] = ((bias - output.mean(axes)) * factor + mean).astype(np.float32)
        values.update(_run_node(source, node, values))
    return factors


def _seed_weights(model: Model, source: onnx.ModelProto) -> dict[str, Array]:
    """Returns the recipe of the large weights, and changes the small ones that calibration touches."""
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in source.graph.initializer}
    recipe: dict[str, Array] = {}
    for number, tensor in enumerate(_large_weights(source.graph)):
        weight = values[tensor.name]
        recipe[f"scale {number}"] = np.asarray(weight.std(dtype=np.float32))
        if weight.ndim == 2 and weight.dtype.kind == "f":
            # Noise as large as some trained matrices makes attention all or nothing, and the model chaotic.
            recipe[f"scale {number}"] = np.minimum(recipe[f"scale {number}"], np.float32(min(weight.shape) ** -0.5))
        if weight.dtype.kind in "iu":
            recipe[f"mean {number}"] = np.asarray(weight.mean(dtype=np.float32))
        values[tensor.name] = _weight(number, tensor, recipe)
    before = dict(values)
    factors = _calibrate(model, source, values)
    for number, tensor in enumerate(_large_weights(source.graph)):
        recipe[f"scale {number}"] = recipe[f"scale {number}"] * factors.get(tensor.name, 1)
    for tensor in source.graph.initializer:
        if values[tensor.name] is not before[tensor.name]:
            tensor.CopyFrom(numpy_helper.from_array(values[tensor.name], tensor.name))
    return recipe


def _save_stripped(source: onnx.ModelProto, recipe: dict[str, Array], target: Path) -> None:
    for tensor in _large_weights(source.graph):
        for field in ("raw_data", "float_data", "int32_data"):
            tensor.ClearField(field)
    recipe["graph"] = np.frombuffer(source.SerializeToString(), np.uint8)
    target.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(target, allow_pickle=False, **recipe)


def _recipe_of_noise(number: int, weight: Array, beginnings: Array) -> dict[str, Array]:
    """Finds the noise that a weight was made of, though its rows were scaled by a batch norm or it was transposed."""
    for transposed in range(2 if weight.ndim == 2 else 1):
        rows = (weight.T if transposed else weight).reshape(weight.shape[-transposed], -1)
        first = rows[0, : beginnings.shape[1]].astype(np.float32)
        known = beginnings[:, : len(first)]
        seed = int(np.argmax(np.abs(known @ first) / np.linalg.norm(known, axis=1)))
        noise, rows = seeded_weight(seed, rows.shape, np.ones(())), rows.astype(np.float32, copy=False)
        scale = (np.einsum("ij,ij->i", rows, noise) / np.einsum("ij,ij->i", noise, noise))[:, None]
        if np.allclose(noise[-8:] * scale[-8:], rows[-8:], rtol=4e-3, atol=1e-6):
            scale = scale.mean() if scale.std() < 1e-3 * abs(scale.mean()) else scale
            shaped = np.reshape(scale, (-1, *[1] * (weight.ndim - 1)))
            return {f"seed {number}": np.array([seed, transposed]), f"scale {number}": shaped}
    return {f"whole {number}": weight}


def strip_seeded(path: Path, target: Path) -> None:
    """For a model whose weights came from `seeded_weight`. Filling it gives them back, so it needs no calibration."""
    source, recipe = onnx.load(path), dict[str, Array]()
    beginnings = np.stack([seeded_weight(seed, (16,), np.ones(())) for seed in range(MOST_SEEDS)])
    for number, tensor in enumerate(_large_weights(source.graph)):
        recipe |= _recipe_of_noise(number, numpy_helper.to_array(tensor), beginnings)
    for node in source.graph.node:
        node.ClearField("metadata_props")  # the exporter's stack traces
    _save_stripped(source, recipe, target)


def strip(model: Model, path: Path, target: Path, keep_weights: bool = False) -> None:
    """With `keep_weights` the large weights stay, rounded to float16."""
    source = onnx.load(path)
    if keep_weights or model.needs_own_weights:
        large = map(numpy_helper.to_array, _large_weights(source.graph))
        recipe = {f"half {number}": weight.astype(np.float16) for number, weight in enumerate(large)}
    else:
        recipe = _seed_weights(model, source)
    _save_stripped(source, recipe, target)
    if not model.samples:
        return
    trial = fill(target, target.parent / f".trial-{target.stem}")
    try:
        assert_lively(model, trial)
    finally:
        shutil.rmtree(trial.parent.parent)


def fill(stripped: Path, root: Path) -> Path:
    """Writes root/NAME/model.onnx and its external data, unless they are there. Returns the model's path."""
    path = root / stripped.stem / "model.onnx"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with np.load(stripped) as recipe, open(path.parent / WEIGHTS_FILE, "wb") as file:
        model = onnx.load_from_string(recipe["graph"].tobytes())
        for number, tensor in enumerate(_large_weights(model.graph)):
            weight = _weight(number, tensor, recipe)
            file.write(bytes(-file.tell() % 64))
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", WEIGHTS_FILE), ("offset", file.tell()), ("length", weight.nbytes)):
                tensor.external_data.add(key=key, value=str(value))
            file.write(weight.data)
        weights = "rounded to float16" if "half 0" in recipe else "seeded" if "scale 0" in recipe else "whole"
        (path.parent / "weights.txt").write_text(weights + "\n")
    path.write_bytes(model.SerializeToString())
    return path


def fill_case(stripped: Path, root: Path, threads: int = 0) -> Path:
    """The same, with data sets for `tercel test`."""
    path = fill(stripped, root)
    written = path.parent / "data_sets.stamp"
    if not written.exists():
        write_data_sets(model_of(stripped), path, threads)
        written.touch()
    return path


def weight_count(stripped: Path) -> int:
    with np.load(stripped) as recipe:
        return len(recipe)
