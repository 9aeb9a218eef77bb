"""Models of a single node, checked against ONNX Runtime."""

from dataclasses import dataclass

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support.harness import gpu_backends, make_model, node, on_backend, port, save, succeeded, write_data_set
from zoo.reference import Reference

MICROSOFT = "com.microsoft"
RANDOM = np.random.default_rng(0)
on_each_backend = pytest.mark.parametrize(
    ("backend", "symbolic"), [("cpu", False), *((backend, True) for backend in ("cpu", "sm_86", *gpu_backends()))]
)


def reference(model):
    """ONNX Runtime on the nodes as they stand."""
    return Reference(model.SerializeToString(), threads=1, optimize=False).session


def normal(*shape, scale=1.0):
    return (RANDOM.standard_normal(shape) * scale).astype(np.float32)


def positive(*shape, scale=1.0):
    return np.asarray(RANDOM.uniform(0.5, 1.5, shape) * scale, np.float32)


def integers(dtype, *shape, below=None):
    low, high = (0, below - 1) if below else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return RANDOM.integers(low, high, shape, dtype, endpoint=True)


@dataclass
class Weight:
    """An input that the model holds as an initialiser."""

    array: np.ndarray


class Call:
    """None leaves an input out. `outputs` is their number, or a flag for each."""

    def __init__(self, op, *inputs, domain="", opset=21, outputs=1, atol=2e-5, **attributes):
        self.op, self.domain, self.opset, self.atol = op, domain, opset, atol
        names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
        given = {name: value for name, value in zip(names, inputs, strict=True) if name}
        self.weights = {name: value.array for name, value in given.items() if isinstance(value, Weight)}
        self.feed = {name: np.asarray(value) for name, value in given.items() if name not in self.weights}
        flags = [True] * outputs if isinstance(outputs, int) else outputs
        results = [f"y{index}" if flag else "" for index, flag in enumerate(flags)]
        self.node = node(op, names, results, domain=domain, **attributes)

    def with_attributes(self, **attributes):
        """For those whose names the constructor keeps for itself."""
        self.node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
        return self

    def model(self, symbolic=False):
        inputs = [port(name, x, [None] * x.ndim if symbolic else None) for name, x in self.feed.items()]
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.node.output if name]
        model = make_model([self.node], inputs, outputs, self.weights, self.opset)
        if self.domain:
            model.opset_import.append(helper.make_opsetid(self.domain, 1))
        return model

    def write(self, folder, symbolic, expected):
        model = self.model(symbolic)
        for output, array in zip(model.graph.output, expected, strict=True):
            output.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        save(model, folder / "model.onnx")
        write_data_set(folder, self.feed.values(), expected)

    def check(self, folder, backend, symbolic, *flags, expected=None):
        self.write(folder, symbolic, expected or reference(self.model()).run(None, self.feed))
        report = succeeded(on_backend(backend, "test", folder, "--rtol=1e-4", f"--atol={self.atol}", *flags))
        assert report.endswith("1 passed, 0 failed\n")


def microsoft(op, *inputs, **settings):
    return Call(op, *inputs, domain=MICROSOFT, **settings)


def for_each(calls):
    return pytest.mark.parametrize("call", list(calls), ids=lambda call: call.op)


INT4 = helper.tensor_dtype_to_np_dtype(TensorProto.INT4)
