"""ONNX Runtime's WebGPU provider as a peer: the plugin onnxruntime-ep-webgpu, with its tensors on the GPU."""

import functools
import os
from argparse import Namespace
from typing import Any

import numpy as np
import onnx
import onnxruntime

from bench.cases import Arrays, Case
from bench.rows import GenerationRow, ModelRow, Row
from bench.subject import judge
from bench.timing import Call, Contender, Result
from zoo.conversions import in_float16
from zoo.models import Array, make_inputs


@functools.cache
def _device() -> Any:
    # Where ONNX Runtime discovers no GPU, as in containers, this lets the plugin look for itself.
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    import onnxruntime_ep_webgpu as plugin

    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    return next(device for device in onnxruntime.get_ep_devices() if device.ep_name == plugin.get_ep_name())


def _on_device(array: Array) -> Any:
    memory = _device().memory_info(onnxruntime.OrtDeviceMemoryType.DEFAULT)
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype.type, memory_info=memory)
    onnxruntime.copy_tensors([onnxruntime.OrtValue.ortvalue_from_numpy(array)], [value])
    return value


def _with_fixed_shapes(model: onnx.ModelProto, inputs: Arrays) -> bytes:
    """So that the nodes which work on shapes are folded away."""
    for port in model.graph.input:
        for axis, size in zip(port.type.tensor_type.shape.dim, inputs[port.name].shape, strict=True):
            axis.dim_value = size
    serialized: bytes = model.SerializeToString()
    return serialized


def _session(model: bytes, captures: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.enable_mem_pattern = not captures
    options.add_provider_for_devices([_device()], {"enableGraphCapture": str(int(captures)), "enableInt64": "1"})
    return onnxruntime.InferenceSession(model, options)


def _call(session: Any, inputs: Arrays, outputs: Arrays) -> Call:
    """A run returns before the GPU is done, and reading one word back is the only way to wait for it."""
    binding, word = session.io_binding(), np.zeros(1, np.float32)
    values = {name: _on_device(array) for name, array in (inputs | outputs).items()}
    for name, value in values.items():
        (binding.bind_ortvalue_input if name in inputs else binding.bind_ortvalue_output)(name, value)
    source, result = [_on_device(word)], [onnxruntime.OrtValue.ortvalue_from_numpy(word)]

    def call() -> object:
        session.run_with_iobinding(binding)
        onnxruntime.copy_tensors(source, result)
        return values  # a binding does not keep them alive

    for _ in range(3):
        call()
    return call


def prepare(settings: Namespace, row: Row, case: Case, peer: str, precision: str) -> Contender:
    """It is timed with and without graph capture. A generation is its middle step, at fixed shapes."""
    model = onnx.load(case.model)
    if isinstance(row, GenerationRow):
        inputs = make_inputs(row.model.inputs, {"length": 1, "past": row.tokens // 2})
    else:
        inputs = dict(np.load(case.inputs))
    narrow = precision == "fp16" and isinstance(row, ModelRow)
    serialized = _with_fixed_shapes(in_float16(model) if narrow else model, inputs)
    session = _session(serialized, captures=False)
    outputs = dict(zip((port.name for port in session.get_outputs()), session.run(None, inputs), strict=True))
    facts: Result = {"version": f"ONNX Runtime {onnxruntime.__version__}"}
    if not isinstance(row, GenerationRow):
        facts["agreement"] = judge(outputs, np.load(case.expected), precision, partial=not isinstance(row, ModelRow))
    calls = [_call(session, inputs, outputs)]
    try:
        calls.append(_call(_session(serialized, captures=True), inputs, outputs))
    except Exception as refusal:  # it captures only a model with no node on the CPU; its errors have no common base
        facts["uncaptured"] = str(refusal)[:300]
    return Contender(calls, facts)
