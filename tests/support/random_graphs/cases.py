"""Grows the graph of a seed and writes it, with its inputs and expected outputs, as a folder."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from .graph import HALF_TOLERANCE, RUNS, Graph, is_fixed, make_model
from .steps import EDGE_THEMES, LARGE_THEME, THEMES

SINGLE_TOLERANCE = {"rtol": 1e-4, "atol": 5e-5}
ATTEMPTS = 50


def grow(seed, step_limit):
    """Returns the graph and its outputs."""
    graph = Graph(seed)
    start, steps = LARGE_THEME if graph.is_large else graph.pick(*EDGE_THEMES.get(graph.edge, THEMES))
    while not graph.attempt(lambda g: g.at_edge(start(g)) if g.edge else start(g)):
        pass
    shown = []

    def step(g):
        source = g.results[-1] if g.chance(0.75) else g.pick(*g.results)
        return g.pick(*steps)(g, source)

    for _ in range(graph.random.randint(1, 2 if graph.is_large else 3 if graph.edge else 10))[:step_limit]:
        if any(graph.attempt(step) for _ in range(ATTEMPTS)) and graph.chance(0.15):
            shown.append(graph.results[-1])
    used = {name for node in graph.nodes for name in node.input}
    return graph, [x for x in graph.results if x in shown or x.name not in used]


def write_case(folder, seed, step_limit=None):
    graph, outputs = grow(seed, step_limit)

    def stored(tensor, run):
        value = tensor.values[run]
        is_narrowed = graph.is_half and value.dtype == np.float32
        return numpy_helper.from_array(value.astype(np.float16) if is_narrowed else value, tensor.name)

    def declared(tensor):
        shape = [size[0] if is_fixed(size) else "_".join(["n", *map(str, size)]) for size in tensor.shape]
        return helper.make_tensor_value_info(tensor.name, stored(tensor, 0).data_type, shape)

    for attribute in (attribute for node in graph.nodes for attribute in node.attribute):
        if graph.is_half and attribute.name == "to" and attribute.i == TensorProto.FLOAT:
            attribute.i = TensorProto.FLOAT16
    constants = [stored(x, 0) for x in graph.constants]
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(
        make_model(graph.nodes, map(declared, graph.inputs), map(declared, outputs), constants), folder / "model.onnx"
    )
    (folder / "data.json").write_text(json.dumps(HALF_TOLERANCE if graph.is_half else SINGLE_TOLERANCE))
    for run in range(RUNS if graph.open_sizes else 1):
        data_set = folder / f"test_data_set_{run}"
        data_set.mkdir(exist_ok=True)
        for prefix, tensors in (("input", graph.inputs), ("output", outputs)):
            for i, tensor in enumerate(tensors):
                (data_set / f"{prefix}_{i}.pb").write_bytes(stored(tensor, run).SerializeToString())
