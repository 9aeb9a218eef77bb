"""Small models in ONNX's text syntax, run on the CPU beside ONNX Runtime."""

import numpy as np
import onnx

import tercel
from tercel._library import library, report
from tests.support.one_node import reference


def parse(graph, opset=22, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items())
    return model


def open_model(model):
    return tercel.InferenceSession(model.SerializeToString(), providers=["cpu"])


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def ints(*values):
    return np.array(values, np.int64)


def context_report(session, topic):
    return report(library.tercel_report_context, session._idle[0], topic.encode())


def agree(model, *feeds):
    """Checks each feed against ONNX Runtime in one session, and returns that session."""
    oracle = reference(model)
    session = open_model(model)
    for feed in feeds:
        for actual, expected in zip(session.run(None, feed), oracle.run(None, feed), strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
            else:
                np.testing.assert_array_equal(actual, expected)
    return session
