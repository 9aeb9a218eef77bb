"""Tercel as an ONNX backend, for onnx.backend.test and the tools built on it. It needs the onnx package."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from ._library import Unsupported
from ._providers import get_available_providers, long_name
from ._session import InferenceSession


class BackendRep(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Takes inputs by name, in order, or the only one alone."""
        if not isinstance(inputs, Mapping):
            names = [port.name for port in self.session.get_inputs()]
            inputs = dict(zip(names, inputs if isinstance(inputs, list | tuple) else [inputs], strict=True))
        return tuple(self.session.run(None, inputs))


def supports_device(device: str) -> bool:
    return long_name(device.partition(":")[0].lower()) in get_available_providers()


def prepare(model: onnx.ModelProto | str | bytes, device: str = "CPU", **options: Any) -> BackendRep:
    """`device` is "CPU", "CUDA" or "CUDA:1"."""
    provider, _, index = device.partition(":")
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    options = {key: value for key, value in options.items() if key not in ("rtol", "atol")}  # the test runner's own
    return BackendRep(InferenceSession(source, providers=[(provider, {"device": index or 0})], **options))


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


run = run_model  # onnxruntime's name


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
    """Whether Tercel has what the model uses."""
    try:
        prepare(model, device, **options)
    except Unsupported:
        return False
    return True


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: object = None,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    feed = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feed.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opset = helper.make_opsetid(node.domain, opset_version or onnx.defs.onnx_opset_version())
    model = helper.make_model(helper.make_graph([node], node.op_type, declared, results), opset_imports=[opset])
    return run_model(model, feed, device, **options)
