"""Dynamically quantised models, from end to end.

One last bit can move a value to the next level, and the layers after it magnify that. So Tercel runs the whole model
and gives every tensor that is about to be quantised, and ONNX Runtime computes each from Tercel's earlier ones.
"""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tercel
from bench.studies.cpu import KOKORO, ROWS
from tests.support.harness import node
from tests.support.real_models import make_case
from zoo import export
from zoo.reference import Reference, relative_l2

pytestmark = pytest.mark.full


def in_floats(conv):
    """ConvInteger, for which ONNX Runtime is no reference. Its float32 sums are good to 1e-6."""
    x, w, x_zero, w_zero = conv.input
    left, right, sums = (f"{conv.output[0]}/{part}" for part in ("left", "right", "sums"))
    for name, levels, zero in (left, x, x_zero), (right, w, w_zero):
        yield node("Cast", [levels], [f"{name}/levels"], to=TensorProto.FLOAT)
        yield node("Cast", [zero], [f"{name}/zero"], to=TensorProto.FLOAT)
        yield node("Sub", [f"{name}/levels", f"{name}/zero"], [name])
    yield node("Conv", [left, right], [sums], **{a.name: helper.get_attribute_value(a) for a in conv.attribute})
    yield node("Cast", [sums], conv.output, to=TensorProto.INT32)


def errors_of_stretches(path, feed, more_cuts=()):
    model = onnx.load(path)
    graph, ends = model.graph, [output.name for output in model.graph.output]
    # A quantised LSTM is chaotic within, and has its own tests.
    taken = [name for n in graph.node if n.op_type == "DynamicQuantizeLSTM" for name in n.output if name]
    quantized = [n.input[0] for n in graph.node if n.op_type.startswith("DynamicQuantize") and n.input[0] not in feed]
    more = [name for n in graph.node if n.name.endswith(more_cuts) for name in n.output]
    cuts = [name for name in dict.fromkeys(quantized + more + taken) if name not in ends]
    graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in cuts)
    session = tercel.InferenceSession(model.SerializeToString(), providers=["cpu"])
    found = dict(zip(ends + cuts, session.run(None, feed), strict=True))

    nodes = []
    for old in graph.node:
        old.input[:] = [f"given {name}" if name in cuts else name for name in old.input]
        if old.op_type != "DynamicQuantizeLSTM":
            nodes.extend(in_floats(old) if old.op_type == "ConvInteger" else [old])
    given = {f"given {name}": found[name] for name in cuts}
    inputs = [*graph.input, *(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in given)]
    outputs = [output for output in graph.output if output.name not in taken]
    model.graph.CopyFrom(helper.make_graph(nodes, "stretches", inputs, outputs, graph.initializer))
    wanted = Reference(model.SerializeToString(), threads=1, optimize=False).run(feed | given)
    return {name: relative_l2(found[name], array) for name, array in wanted.items()}


def test_minilm():
    errors = errors_of_stretches(make_case("minilm_int8") / "model.onnx", ROWS["minilm-int8"].inputs())
    assert len(errors) > 20
    assert np.max(list(errors.values())) < 1e-5


def test_kokoro():
    # The phase of an empty bin is noise, and so is the sine of a large angle.
    ill_conditioned = "generator/STFT", "l_sin_gen/Resize_1"
    errors = errors_of_stretches(export.download(*KOKORO.published), ROWS["kokoro-int8"].inputs(), ill_conditioned)
    assert len(errors) > 130
    assert np.max(list(errors.values())) < 1e-5
