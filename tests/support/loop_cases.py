"""Cases of recurrent layers, loops and selections, with ONNX Runtime's results. operator_cases.py runs them."""

import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.harness import Case, node
from tests.support.one_node import Call, Weight, integers, normal, reference
from tests.support.text_models import parse

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
# Activations that make a layer a loop.
UNFUSED = {"RNN": ["Softsign"], "GRU": ["Sigmoid", "Softsign"], "LSTM": ["Sigmoid", "Softsign", "Tanh"]}


def case_of(model, feed):
    names = [output.name for output in model.graph.output]
    results = dict(zip(names, reference(model).run(None, feed), strict=True))
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    shapes = {name: [None] * np.ndim(x) for name, x in feed.items()}
    return Case(list(model.graph.node), feed, results, weights, model.opset_import[0].version, shapes)


def layer(op, size, steps=4, batch=1, direction="forward", lengths=None, constant=Weight, extra=(), **attributes):
    count, width = 1 + (direction == "bidirectional"), GATES[op] * size
    weights = normal(count, width, 5, scale=0.4), normal(count, width, size, scale=size**-0.5), normal(count, 2 * width)
    states = [normal(count, batch, size) for _ in range(1 + (op == "LSTM"))]
    inputs = normal(steps, batch, 5), *map(constant, weights), lengths and np.int32(lengths), *states, *extra
    return Call(op, *inputs, outputs=1 + len(states), hidden_size=size, direction=direction, **attributes)


def cells():
    """Sizes on both sides of each tiling, and each form that is not fused."""
    both, after = {"direction": "bidirectional"}, {"linear_before_reset": 1}
    for call in [
        layer("LSTM", 1, batch=2),
        layer("LSTM", 19, batch=15, **both),
        layer("LSTM", 100, batch=3, lengths=[4, 1, 3], **both),
        layer("LSTM", 33, direction="reverse", constant=np.asarray),
        layer("LSTM", 8, steps=1, batch=2, **both),
        layer("GRU", 21, batch=9, lengths=[4, 1, 3] * 3, **both, **after),
        layer("GRU", 130, steps=3, **after),
        layer("RNN", 17, batch=2, direction="reverse"),
        layer("RNN", 150, batch=2, activations=["Relu", "Relu"], **both),
        layer("GRU", 19, batch=15, lengths=[2, 4, 1] * 5, **both),
        layer("GRU", 6, activations=["HardSigmoid", "Softsign"], clip=0.8, **after),
        layer("LSTM", 7, batch=2, extra=[normal(2, 21)], input_forget=1, **both),
        layer("LSTM", 70, batch=2, extra=[normal(2, 210)], clip=0.7, **both),
        layer("LSTM", 7, batch=2, extra=[normal(2, 21)], activations=UNFUSED["LSTM"] * 2, input_forget=1, **both),
        layer("GRU", 19, batch=5, lengths=[2, 4, 1, 3, 4], activations=UNFUSED["GRU"]),
        layer("GRU", 80, batch=2, activations=["Sigmoid", "Relu"]),
        layer("RNN", 9, activations=["Sigmoid", "Tanh"], **both),
        layer(
            "LSTM", 20, activations=["HardSigmoid", "Relu", "Sigmoid"], activation_alpha=[0.3], activation_beta=[0.4]
        ),
    ]:
        yield case_of(call.model(), call.feed)


def large_cells():
    """Several rows for each cluster or team, weights beyond the registers and shared memory, and loops over GEMMs."""
    for call in [
        layer("LSTM", 256, steps=3, batch=9, direction="bidirectional"),
        layer("GRU", 210, steps=3, batch=61, lengths=[3, 2] * 30 + [1], linear_before_reset=1),
        layer("LSTM", 500, steps=3),
        layer("LSTM", 600, steps=3, batch=2, lengths=[3, 2], direction="bidirectional"),
        layer("GRU", 700, steps=3, direction="reverse", linear_before_reset=1),
        layer("GRU", 500, steps=3, batch=3, lengths=[3, 1, 2], direction="bidirectional"),
        layer("LSTM", 520, steps=2, batch=70, extra=[normal(1, 1560)], clip=1.0, input_forget=1),
        layer("RNN", 523, steps=5, batch=3),
        layer("LSTM", 520, steps=2, batch=70, lengths=[2, 1] * 35, direction="bidirectional"),
        layer("GRU", 600, steps=2, batch=70, direction="reverse", linear_before_reset=1),
    ]:
        yield case_of(call.model(), call.feed)


def cells_in_epilogues():
    """Small layers that are loops, with one row, a few, and enough for tiles."""
    for batch in 1, 5, 70:
        yield layer("LSTM", 40, batch=batch, activations=UNFUSED["LSTM"])
        yield layer(
            "LSTM",
            64,
            batch=batch,
            direction="reverse",
            lengths=np.resize([4, 2, 1], batch).tolist(),
            activations=UNFUSED["LSTM"],
        )


SCAN = """g (float[T,3] x, float[3,T] r, float[3] a, float[3] b) => (float[3] p, float[3] q, float[3,T] y, float[T] z) {
  p, q, y, z = Scan<num_scan_inputs=2, scan_input_axes=[0,1], scan_input_directions=[0,1], scan_output_axes=[1,0],
    scan_output_directions=[1,0], body=b (u, v, e, f) => (old, next, shown, total) {
      old = Identity(v)  fixed = Sin(a)  m = MatMul(u, w)  s = Sum(m, e, fixed)  next = Tanh(s)  shown = Mul(next, f)
      total = ReduceSum<keepdims=0>(v) }>(a, b, x, r) }"""

# The inner loop starts from a constant on each outer trip, and the scatter from a tensor that no trip changes.
NESTED = """g (float[T,4] x) => (float[4] y, float[T,4] z, float[T,4] marks) {
  n = Shape<end=1>(x)  trips = Squeeze(n)  twice = Add(x, x)  top = ReduceMax<keepdims=0>(twice, first)
  y, z, marks = Loop<body=outer (int64 i, bool c, float[4] a) => (bool d, float[4] sum, float[4] row, float[4] mark) {
    d = Identity(c)  row = Gather(twice, i)
    power = Loop<body=inner (int64 j, bool e, float[4] p) => (bool f, float[4] q) {
      f = Identity(e)  m = Mul(p, row)  q = Cos(m) }>(three, go, ones)
    sum = Add(a, power)  place = Mod(i, three)  at = Unsqueeze(place, first)  one = Gather(sum, at)
    mark = ScatterElements(top, at, one) }>(trips, go, top) }"""

# As Keras writes an RNN: the condition compares carried counters, and the results are scattered into a carried array.
WHILE = """g (float[T,1,4] x) => (int32 end, int32 same, float[1,4] y, float[T,1,4] all) {
  n = Shape<end=1>(x)  wide = Squeeze(n)  bound = Cast<to=6>(wide)  go = Less(zero, bound)  blank = Sub(x, x)
  end, same, y, all = Loop<body=b (int64 i, bool c, int32 t, int32 last, float[1,4] h, float[T,1,4] held)
      => (bool more, int32 later, int32 kept, float[1,4] next, float[T,1,4] filled) {
    kept = Identity(last)  row = Gather(x, t)  m = MatMul(h, w)  p = MatMul(row, w)  s = Add(m, p)
    next = Tanh(s)
    later = Add(t, stride)  a = Cast<to=1>(later)  z = Cast<to=1>(last)  inside = Less(a, z)
    early = Less(i, huge)  more = And(inside, early)
    place = Cast<to=7>(t)  at = Reshape(place, square)  slab = Unsqueeze(next, first)
    filled = ScatterND(held, at, slab)
  }>(endless, go, zero, bound, start, blank) }"""

AROUND_A_CELL = """g (float[T,1,5] x) => (float[T,1,5] y) {
  y = Loop<body=b (int64 i, bool c, float[T,1,5] a) => (bool d, float[T,1,5] next) {
    d = Identity(c)  fused = RNN<hidden_size=5>(a, w, r)  f = Squeeze(fused, axis)
    looped = RNN<hidden_size=5, activations=["Softsign"]>(f, w, r)  next = Squeeze(looped, axis) }>(three, "", x) }"""


def loop_models():
    """Each with a function that makes its inputs for a length."""
    three, w = np.int64(3), normal(4, 4, scale=0.5)
    scan = parse(SCAN, w=w[:3, :3])
    yield scan, lambda n: {"x": normal(n, 3), "r": normal(3, n), "a": normal(3), "b": normal(3)}
    yield parse(NESTED, three=three, go=True, ones=np.ones(4, np.float32), first=[0]), lambda n: {"x": normal(n, 4)}
    numbers = {"zero": np.int32(0), "endless": np.int64(2**63 - 1), "huge": np.int64(1 << 30), "square": [1, 1]}
    for stride in 1, 2:
        model = parse(WHILE, w=w, start=normal(1, 4), stride=np.int32(stride), first=[0], **numbers)
        yield model, lambda n: {"x": normal(n, 1, 4)}
    weights = {name: normal(1, 5, 5, scale=0.5) for name in "wr"}
    yield parse(AROUND_A_CELL, three=three, axis=[1], **weights), lambda n: {"x": normal(n, 1, 5)}


def loops():
    for (model, feed), length in itertools.product(loop_models(), [1, 5]):
        yield case_of(model, feed(length))


def selections():
    """Long rows with many ties. NumPy's stable sort, in which NaN is the largest value, gives the order."""
    special = np.float32([np.nan, np.inf, -np.inf, 0, 1])
    mostly_nan = np.where(np.arange(8300) % 2000 == 1999, np.inf, np.nan).astype(np.float32)[None]
    for x, k in [
        (normal(2, 9001), 7),
        (integers(np.int32, 1, 8500, below=900), 40),
        (special[integers(np.int64, 1, 8200, below=5)], 300),
        (normal(1, 2050), 9),
        (mostly_nan, 6),
        (np.arange(300, dtype=np.float32)[None], 3),
    ]:
        for largest in 0, 1:
            ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
            order = np.argsort(-ranks if largest else ranks, kind="stable")[:, :k]
            call = Call("TopK", x, Weight(np.int64([k])), outputs=2, largest=largest)
            results = {"y0": np.take_along_axis(x, order, 1), "y1": order}
            yield Case([call.node], call.feed, results, call.weights, shapes={"x0": [None, None]})


def wrap_in_loop(case, carries):
    """Makes a written case the body of a Loop of three trips, which must each give its outputs.

    The inputs for whose index `carries` holds are carried, though unchanged. What follows from the others is invariant.
    """
    model = onnx.load(case / "model.onnx")
    graph, untyped = model.graph, helper.make_empty_tensor_value_info
    carried = [port for index, port in enumerate(graph.input) if carries(index)]
    nodes = list(graph.node)
    for name in (port.name for port in carried):
        nodes += [node("Shape", [name], [f"{name}.shape"]), node("Expand", [name, f"{name}.shape"], [f"{name}.next"])]
    inputs = ["trip", "goes_on", *(port.name for port in carried)]
    outputs = ["goes_on", *(f"{port.name}.next" for port in carried), *(port.name for port in graph.output)]
    body = helper.make_graph(nodes, "body", list(map(untyped, inputs)), list(map(untyped, outputs)))
    for port in carried:
        port.name += ".first"
    for port in graph.output:
        port.name += ".all"
        port.type.tensor_type.ClearField("shape")
    results = [f"{port.name}.last" for port in carried] + [port.name for port in graph.output]
    del graph.node[:], graph.value_info[:]
    graph.node.append(node("Loop", ["trips", "", *(port.name for port in carried)], results, body=body))
    graph.initializer.append(numpy_helper.from_array(np.array(3), "trips"))
    onnx.save(model, case / "model.onnx")
    for path in case.glob("*/*put_*.pb"):
        tensor = numpy_helper.to_array(onnx.load_tensor(path))
        onnx.save_tensor(numpy_helper.from_array(np.stack([tensor] * 3) if "output" in path.name else tensor), path)


def start_loop_by_data(case):
    """Gives the Loop of `wrap_in_loop` a first condition that holds, but that a kernel must compute."""
    model = onnx.load(case / "model.onnx")
    graph, gate = model.graph, np.ones(100, np.float32)
    graph.node[0].input[1] = "starts"
    graph.node.insert(0, node("Cast", ["gate.sum"], ["starts"], to=onnx.TensorProto.BOOL))
    graph.node.insert(0, node("ReduceSum", ["gate"], ["gate.sum"], keepdims=0))
    for data in case.glob("test_data_set_*"):
        onnx.save_tensor(numpy_helper.from_array(gate), data / f"input_{len(graph.input)}.pb")
    graph.input.append(helper.make_tensor_value_info("gate", onnx.TensorProto.FLOAT, gate.shape))
    onnx.save(model, case / "model.onnx")
