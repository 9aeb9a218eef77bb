"""A graph under construction, evaluated node by node at several sizes.

Every tensor also has a twin, computed with each result rounded to float16. A node whose twin strays is refused, so the
graphs are well-conditioned and fixed tolerances serve them all.
"""

import random
from dataclasses import dataclass

import numpy as np
import onnxruntime
from onnx import helper
from onnx.reference import ReferenceEvaluator

OPSET = 20
RUNS = 3
LARGEST_VALUE = 32
# From this seed on, each graph has inputs at one of the edges, and every other round of them is a float16 file.
FIRST_EDGE_SEED = 100_000
EDGES = ("magnitudes", "long axes", "non-finite", "ties")
HALF_TOLERANCE = {"rtol": 1e-2, "atol": 2e-2}
TWIN_SHARE = 0.2  # of that tolerance

# These give float results that no device rounds, if their inputs are such.
EXACT_OPERATORS = {
    *("Abs", "Cast", "Clip", "Floor", "Identity", "Max", "MaxPool", "Min", "Neg", "Relu", "Round", "TopK", "Where"),
    *("Concat", "Expand", "Gather", "GatherElements", "Pad", "Reshape", "Slice", "Split", "Tile", "Transpose"),
}

# What these make of NaN or infinity is not specified, or ONNX Runtime departs from the specification.
FINITE_OPERATORS = {
    *("ArgMax", "ArgMin", "Cast", "Clip", "GlobalMaxPool", "HardSigmoid", "HardSwish", "MaxPool", "ReduceLogSumExp"),
    *("ReduceMax", "ReduceMin", "Resize", "ScatterElements", "TopK"),
}


def fixed(length):
    """A size holds the length of one axis in each run."""
    return (length,) * RUNS


def is_fixed(size):
    return len(set(size)) == 1


class UnfitError(Exception):
    """The step does not suit the tensors that it was given."""


def require(condition):
    if not condition:
        raise UnfitError


@dataclass(eq=False)
class Tensor:
    name: str
    values: list
    twins: list
    is_exact: bool

    @property
    def shape(self):
        return list(zip(*(value.shape for value in self.values), strict=True))

    @property
    def rank(self):
        return self.values[0].ndim

    @property
    def dtype(self):
        return self.values[0].dtype

    @property
    def is_ever_empty(self):
        return any(value.size == 0 for value in self.values)


def make_model(nodes, inputs, outputs, initializers=()):
    graph = helper.make_graph(nodes, "random", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=9)


def rounded(value):
    return value.astype(np.float16).astype(np.float32) if value.dtype == np.float32 else value


def without_counted_pads(node):
    """ONNX Runtime miscounts the pads of some average pools, so it gets their input padded already."""
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    if not attributes.get("count_include_pad"):
        return node, None
    pads = np.reshape(attributes.pop("pads"), (2, -1)).T
    return helper.make_node(node.op_type, node.input, node.output, **attributes), [(0, 0), (0, 0), *pads]


class Oracle:
    """Runs one node in ONNX Runtime, or in ONNX's evaluator where an input is empty, which the former mishandles."""

    def __init__(self, node, inputs):
        node, self.pads = without_counted_pads(node)
        declared = {
            x.name: helper.make_tensor_value_info(x.name, helper.np_dtype_to_tensor_dtype(x.dtype), None)
            for x in inputs
        }
        self.model = make_model([node], declared.values(), map(helper.make_empty_tensor_value_info, node.output))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = onnxruntime.InferenceSession(self.model.SerializeToString(), options, ["CPUExecutionProvider"])

    def run(self, feeds):
        if self.pads:
            feeds = {name: np.pad(value, self.pads) for name, value in feeds.items()}
        is_empty = any(value.size == 0 for value in feeds.values())
        with np.errstate(all="ignore"):
            return list(
                map(np.asarray, (ReferenceEvaluator(self.model) if is_empty else self.session).run(None, feeds))
            )


def require_tame(value, twin, edge):
    if value.dtype.kind == "f":
        sizes = np.abs(value[np.isfinite(value)] if edge == "non-finite" else value)
        require(np.all(sizes <= LARGEST_VALUE * (1024 if edge == "magnitudes" else 1)))
        bounds = {key: bound * TWIN_SHARE for key, bound in HALF_TOLERANCE.items()}
        require(np.allclose(twin, value, equal_nan=True, **bounds))


class Graph:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.RandomState(seed)
        self.edge = EDGES[seed % len(EDGES)] if seed >= FIRST_EDGE_SEED else None
        self.is_half = seed // len(EDGES) % 2 == 1 if self.edge else seed % 5 == 4
        self.is_large = seed % 19 == 18 and not self.edge  # enough tiles for more than one round of a large card
        self.largest_count = 2_500_000 if self.is_large or self.edge == "long axes" else 120_000
        self.is_dynamic = self.chance(0.6)
        self.may_be_empty = self.chance(0.15)
        self.nodes, self.inputs, self.constants, self.results = [], [], [], []
        self.open_sizes = []
        self.name_count = 0

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return self.random.choice(choices)

    def size(self, *lengths):
        """A size among these lengths. It may differ from run to run, and then often is one that is in use."""
        lengths += (0,) * self.may_be_empty
        if not (self.is_dynamic and self.chance(0.4)):
            return fixed(self.pick(*lengths))
        known = [size for size in self.open_sizes if min(lengths) <= min(size) and max(size) <= max(lengths)]
        if known and self.chance(0.5):
            return self.pick(*known)
        self.open_sizes.append(tuple(self.pick(*lengths) for _ in range(RUNS)))
        return self.open_sizes[-1]

    def new_name(self):
        self.name_count += 1
        return f"t{self.name_count}"

    def leaf(self, shape, draw, is_constant=None):
        """An input or an initialiser, filled by draw(shape, run)."""
        shapes = [tuple(size[run] for size in shape) for run in range(RUNS)]
        require(all(np.prod(lengths) <= self.largest_count for lengths in shapes))
        is_constant = all(map(is_fixed, shape)) and (self.chance(0.5) if is_constant is None else is_constant)
        values = [np.asarray(draw(shapes[run], run)) for run in range(1 if is_constant else RUNS)]
        values = [rounded(value) if self.is_half else value for value in values] * (RUNS if is_constant else 1)
        twins = list(map(rounded, values))
        tensor = Tensor(self.new_name(), values, twins, all(map(np.array_equal, values, twins)))
        (self.constants if is_constant else self.inputs).append(tensor)
        return tensor

    def floats(self, shape, scale=1.0, is_constant=None):
        step = 1 if self.edge == "ties" else self.pick(1 / 8, 2**-20)
        return self.leaf(
            shape,
            lambda lengths, _: np.float32(np.round(self.numbers.standard_normal(lengths) / step) * step * scale),
            is_constant,
        )

    def at_edge(self, x):
        """Takes the graph's first input to its edge."""
        for value in x.values:
            if self.edge == "magnitudes":
                value[...] = rounded(np.abs(value) * 256 + 256)
            elif self.edge == "long axes":
                value[...] = rounded(value / 4 + 2)
            elif self.edge == "non-finite" and value.size:
                value.flat[self.numbers.randint(value.size)] = self.pick(np.nan, np.nan, np.inf, -np.inf)
        x.twins = list(map(rounded, x.values))
        return x

    def indices(self, shape, limit):
        """Indices into an axis of this size, negative ones too."""
        require(min(limit) > 0)
        return self.leaf(
            shape,
            lambda lengths, run: self.numbers.randint(-limit[run], limit[run], lengths, np.int64),
            None if is_fixed(limit) else False,
        )

    def constant(self, value, dtype=np.int64):
        array = np.array(value, dtype)
        return self.leaf([fixed(length) for length in array.shape], lambda *_: array, True)

    def scalar(self, value):
        return self.constant(value, np.float32)

    def node(self, operator, *inputs, outputs=1, **attributes):
        names = [self.new_name() for _ in range(outputs)]
        node = helper.make_node(operator, [x.name if x else "" for x in inputs], names, names[0], **attributes)
        inputs = [x for x in inputs if x]
        require(operator not in FINITE_OPERATORS or all(np.isfinite(value).all() for x in inputs for value in x.values))
        oracle = Oracle(node, inputs)
        values = [oracle.run({x.name: x.values[run] for x in inputs}) for run in range(RUNS)]
        twins = [oracle.run({x.name: x.twins[run] for x in inputs}) for run in range(RUNS)]
        keeps_exact = operator in EXACT_OPERATORS and all(x.is_exact for x in inputs)
        results = []
        for i, name in enumerate(names):
            result = Tensor(name, [run[i] for run in values], [run[i] for run in twins], keeps_exact)
            for value, twin in zip(result.values, result.twins, strict=True):
                require(value.size <= self.largest_count and value.ndim <= 6)
                require_tame(value, twin, self.edge)
            result.twins = list(map(rounded, result.twins))
            result.is_exact |= result.dtype.kind != "f"
            results.append(result)
        self.nodes.append(node)
        return results if outputs > 1 else results[0]

    def attempt(self, step):
        """Runs step(self) and keeps its result, or leaves the graph as it was."""
        lists = (self.nodes, self.inputs, self.constants)
        lengths = list(map(len, lists))
        try:
            self.results.append(step(self))
        except UnfitError:
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]
            return False
        return True
