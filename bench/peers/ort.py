"""ONNX Runtime's CPU and CUDA providers as peers. They read the same ONNX file as Tercel."""

from argparse import Namespace
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime

from bench.cases import Arrays, Case
from bench.rows import ModelRow, Row
from bench.timing import Contender
from bench.workers import ONNXRUNTIME_PROVIDERS
from zoo.conversions import in_float16


def _serialized(row: Row, case: Case, precision: str) -> bytes:
    if precision == "bf16":
        raise ValueError("this peer has no conversion to bf16")
    model = onnx.load(case.model)
    narrow = precision == "fp16" and isinstance(row, ModelRow)
    serialized: bytes = (in_float16(model) if narrow else model).SerializeToString()
    return serialized


def bound(session: Any, provider: str, inputs: Arrays) -> Any:
    """A binding whose tensors lie in the provider's memory."""
    if session.get_providers()[0] != provider:
        raise RuntimeError(f"ONNX Runtime could not load {provider}")
    binding, device = session.io_binding(), "cpu" if provider == "CPUExecutionProvider" else "cuda"
    binding.inputs = {  # a binding does not keep them alive
        name: onnxruntime.OrtValue.ortvalue_from_numpy(array, device, 0) for name, array in inputs.items()
    }
    for name, value in binding.inputs.items():
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():
        binding.bind_output(output.name, device)
    return binding


def prepare(settings: Namespace, row: Row, case: Case, peer: str, precision: str) -> Contender:
    """On the CPU it keeps the model's own precision. On the GPU it replays a CUDA graph."""
    provider = ONNXRUNTIME_PROVIDERS[peer]
    device = "cpu" if provider == "CPUExecutionProvider" else "cuda"
    options = (
        {} if device == "cpu" else {"enable_cuda_graph": 1, "use_tf32": int(precision == "tf32"), "prefer_nhwc": 1}
    )
    model = case.model if device == "cpu" else _serialized(row, case, precision)
    if device == "cuda":
        onnxruntime.preload_dlls()
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = int(
        dict(option.split("=", 1) for option in settings.option).get("threads", 0)
    )
    session = onnxruntime.InferenceSession(model, session_options, providers=[(provider, options)])
    binding = bound(session, provider, dict(np.load(case.inputs)))
    session.run_with_iobinding(binding)
    facts = {"version": f"ONNX Runtime {onnxruntime.__version__}"}
    return Contender([partial(session.run_with_iobinding, binding)], facts)
