"""Models with sizes from data, and ONNX Runtime's results for them."""

import json

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.harness import node, on_backend, save, succeeded, write_data_set
from tests.support.one_node import normal, reference
from tests.support.text_models import parse

NUMBERS = {"zero": [0], "one": [1], "two": [2], "minus": [-1], "far": [2**63 - 1], "five": [5], "none": [-(2**63)]}
ROWS = "first = ReduceMax<keepdims=0>(x, one)  mask = Greater(first, least)  rows = Compress<axis=0>(x, mask)"
PLACES = "mask = Greater(x, least)  at = NonZero(mask)  pairs = Transpose(at)"
NUMBERED = "at = NonZero(mask)  column = Transpose(at)  both = Shape(rows)  spread = Expand(column, both)"

# Each makes y from float[N,4] x, and runs as one segment whatever passes the threshold.
WHOLE = {
    "non_zero": f"{PLACES}  y = Identity(at)",
    "masked_select": f"{PLACES}  e = GatherND(x, pairs)  y = Exp(e)",
    "masked_update": f"{PLACES}  e = GatherND(x, pairs)  c = CumSum(e, axis)  y = ScatterND(x, pairs, c)",
    "histogram": f"{PLACES}  c = Gather(at, axis)  e = GatherND(x, pairs)  f = Reshape(x, minus)  "
    'y = ScatterElements<reduction="add">(f, c, e)',
    "sum": f"{ROWS}  y = ReduceSum(rows, zero)",
    "softmax": f"{ROWS}  y = Softmax<axis=0>(rows)",
    "gram": f"{ROWS}  t = Transpose(rows)  y = MatMul(t, rows)",
    "pairs": f"{ROWS}  t = Transpose(rows)  y = MatMul(rows, t)",
    "flattened": f"{ROWS}  t = Transpose(rows)  y = Reshape(t, minus)",
    "regrouped": f"{ROWS}  n = Shape<end=1>(rows)  s = Concat<axis=0>(n, two, two)  y = Reshape(rows, s)",
    "joined": f"{ROWS}  other = Not(mask)  rest = Compress<axis=0>(x, other)  y = Concat<axis=0>(rest, x, rows)",
    "reversed": f"{ROWS}  y = Slice(rows, minus, none, zero, minus)",
    "sliced": f"{ROWS}  y = Slice(rows, one, five, zero, two)",
    "last": f"{ROWS}  back = Neg(two)  y = Slice(rows, back, far)",
    "best": f"{ROWS}  n = Shape<end=1>(rows)  k = Min(n, five)  y, i = TopK<axis=0>(rows, k)",
    "padded": f"{ROWS}  top = Slice(rows, zero, five)  n = Shape<end=1>(top)  more = Sub(five, n)  "
    "pads = Concat<axis=0>(zero, zero, more, zero)  y = Pad(top, pads)",
    "numbered": f"{ROWS}  s = Size(rows)  y = Range(axis, s, step)",
    "rows put back": f"{ROWS}  {NUMBERED}  e = Exp(rows)  once = ScatterElements(x, spread, e)  "
    "t = Transpose(once)  u = Transpose(spread)  v = Transpose(rows)  w = ScatterElements<axis=1>(t, u, v)  "
    "y = Concat<axis=0>(t, w)",
    "rows put back into a selection": f"{ROWS}  low = Less(first, top)  keep = Or(low, mask)  "
    "more = Compress<axis=0>(x, keep)  n = Shape<end=1>(rows)  m = Squeeze(n)  r = Range(axis, m, unit)  "
    "c = Unsqueeze(r, one)  y = ScatterND(more, c, rows)",
    "twice": f"{ROWS}  low = Less(rows, top)  y = NonZero(low)",
}
# These need the count on the host.
PARTED = {
    "reshaped by a count of 0": f"{ROWS}  n = Shape<end=1>(rows)  s = Concat<axis=0>(minus, n)  y = Reshape(rows, s)",
    "squeezed": f"{ROWS}  y = Squeeze(rows)",
    "branched": f"{ROWS}  s = Size(rows)  is_empty = Equal(s, axis)  y = If(is_empty)"
    "<then_branch=a () => (float[] t) { t = Neg(x) }, else_branch=b () => (float[] e) { e = Abs(rows) }>",
}
# These are valid only while some row passes.
NEED_ROWS = {
    "edge": 'p = Concat<axis=0>(one, zero, one, zero)  [culprit] y = Pad<mode="edge">(rows, p)',
    "edge, then a fixed shape": 'p = Concat<axis=0>(one, zero, one, zero)  [culprit] e = Pad<mode="edge">(rows, p)  '
    "y = ReduceSum(e)",
    "inferred size": "n = Shape<end=1>(rows)  s = Concat<axis=0>(n, minus)  [culprit] y = Reshape(rows, s)",
    "copy of no axis": "n = Shape<end=1>(rows)  s = Concat<axis=0>(two, two, n)  [culprit] y = Reshape(rows, s)",
    "copy of a full axis": "n = Shape<end=1>(rows)  four = Add(two, two)  s = Concat<axis=0>(four, n)  "
    "[culprit] y = Reshape(rows, s)",
}


def write(folder, model, feeds):
    save(model, folder / "model.onnx")
    oracle = reference(model)
    for number, feed in enumerate(feeds):
        write_data_set(folder, feed.values(), oracle.run(None, feed), number)
    return folder


def segments_compiled(backend, folder):
    """Checks the results too."""
    done = on_backend(backend, "test", folder, "--verbose", "--rtol=1e-4", "--atol=1e-5")
    succeeded(done)
    return done.stderr.count(" nodes from "), done.stderr.count("runs on the host")


def write_selection(folder, nodes):
    """The thresholds let some rows pass, then none, one and all."""
    model = parse(f"g (float[N,4] x, float least) => (y) {{ {nodes} }}", 18, axis=0, step=3, unit=1, **NUMBERS)
    if "top =" not in nodes:
        model.graph.initializer.append(numpy_helper.from_array(np.float32(0.5), "top"))
    x = normal(11, 4)
    thresholds = [0.9, 100, np.sort(x, None)[-2], -100]
    feeds = [{"x": x, "least": np.asarray(least, np.float32)} for least in thresholds]
    return write(folder, model, [*feeds, feeds[0] | {"x": normal(70, 4)}])


def write_unranked_suppression(folder):
    """A score of NaN, of either sign, ranks as minus infinity. No boxes overlap."""
    nodes = "kept = NonMaxSuppression(boxes, scores, far)  y = Gather<axis=1>(kept, two)"
    save(parse(f"g (float[1,N,4] boxes, float[1,1,N] scores) => (y) {{ {nodes} }}", **NUMBERS), folder / "model.onnx")
    scores = np.float32([[[np.nan, -3, -np.inf, -np.nan, np.inf, 0, np.nan]]])
    boxes = np.float32(2 * np.arange(7)[None, :, None] + [0, 0, 1, 1])
    write_data_set(folder, [boxes, scores], [np.c_[[4, 5, 1, 0, 2, 3, 6]]])
    return folder


def write_suppression(folder, batch, classes, count, most, least, centered=0, overlap=0.3, uses=None):
    """The scores have many ties, and the corners come in either order. `uses` are nodes that make y from `kept`."""
    settings = {"most": [most], "overlap": np.float32([overlap]), "least": np.float32([least or 0])}
    inputs = "boxes, scores, most, overlap" + ", least" * (least is not None)
    ports = "(float[B,N,4] boxes, float[B,C,N] scores) => (int64[K,3] y, float[K] z)"
    nodes = f"y = NonMaxSuppression<center_point_box={centered}>({inputs})  z = GatherND(scores, y)"
    if uses:
        ports, nodes = ports.split("=>")[0] + "=> (y)", f"kept = NonMaxSuppression({inputs})  {uses}"
        settings |= NUMBERS
    feeds = []
    for length, shift in (count, 0), (count - 3, 0), (count - 3, -50):
        places, sides = normal(batch, length, 2, scale=2), normal(batch, length, 2) + normal(batch, 1, 1)
        boxes = np.concatenate([places, np.abs(sides) if centered else places + sides], 2)
        feeds.append({"boxes": boxes, "scores": np.round(normal(batch, classes, length) * 8 + shift) / 8})
    return write(folder, parse(f"g {ports} {{ {nodes} }}", **settings), feeds)


def write_roi_align(folder, channels, **attributes):
    """The boxes that pass a threshold. Some reach outside the image, far outside it, or have no extent."""
    settings = "".join(f", {name}={json.dumps(value)}" for name, value in attributes.items())
    ports = f"(float[B,{channels},H,W] x, float[N,4] boxes, int64[N] images, bool[N] passes) => (y)"
    nodes = "rois = Compress<axis=0>(boxes, passes)  at = Compress(images, passes)  "
    nodes += f"y = RoiAlign<output_height=2, output_width=3{settings}>(x, rois, at)"
    corners = normal(9, 2, scale=4) + 3
    boxes = np.concatenate([corners, corners + np.abs(normal(9, 2, scale=6))], 1)
    boxes[:3] = [[2, 2, 2, 2], [-190, -101, 83, 170], [300, 1, 500, 6]]
    feed = {"x": normal(2, channels, 7, 9), "boxes": boxes, "images": np.arange(9) % 2}
    return write(folder, parse(f"g {ports} {{ {nodes} }}", 16), [feed | {"passes": np.arange(9) != n} for n in (4, 9)])


def hide_size_in_data(case, choice):
    """Lengthens each input axis of one size with NaN, which a Compress removes. False if the case has no such axis."""
    model = onnx.load(case / "model.onnx")
    graph = model.graph
    if not all(port.type.HasField("tensor_type") for port in graph.input):
        return False
    paths = [case / f"test_data_set_0/input_{index}.pb" for index in range(len(graph.input))]
    arrays = [numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]
    is_data = [
        x.dtype.kind in "biuf" and x.dtype.isbuiltin == 1 and x.size > 0 and (x.ndim > 1 or x.dtype != np.int64)
        for x in arrays
    ]
    if not (sizes := sorted({n for x, takes in zip(arrays, is_data, strict=True) if takes for n in x.shape})):
        return False
    size, front = sizes[choice % len(sizes)], []
    for port, x, path, takes in zip(graph.input, arrays, paths, is_data, strict=True):
        for axis in np.flatnonzero(np.equal(x.shape, size))[::-1] if takes else []:
            x = np.insert(x, [0, size // 2, size], np.nan if x.dtype.kind == "f" else 99, axis)
            front.insert(0, node("Compress", [f"{port.name}+", "real"], [port.name], axis=axis))
            port.name += "+"
            port.type.tensor_type.ClearField("shape")
            onnx.save_tensor(numpy_helper.from_array(x), path)
    mask = np.insert(np.ones(size, bool), [0, size // 2, size], False)
    onnx.save_tensor(numpy_helper.from_array(mask), case / f"test_data_set_0/input_{len(paths)}.pb")
    graph.input.append(helper.make_tensor_value_info("real", onnx.TensorProto.BOOL, mask.shape))
    nodes = front + list(graph.node)
    del graph.node[:]
    graph.node.extend(nodes)
    onnx.save(model, case / "model.onnx")
    for path in case.glob("test_data_set_[1-9]*/*"):
        path.unlink()
    for path in case.glob("test_data_set_[1-9]*"):
        path.rmdir()
    return True
