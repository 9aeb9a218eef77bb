"""The peers that read the same ONNX file as Tercel: ONNX Runtime's providers, and TensorRT."""

from argparse import Namespace
from functools import partial

import numpy as np
import onnx
import onnxruntime

from bench.cases import Case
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


def _onnxruntime(row: Row, case: Case, provider: str, precision: str, threads: int) -> Contender:
    """On the CPU it keeps the model's own precision. On the GPU it replays a CUDA graph."""
    device = "cpu" if provider == "CPUExecutionProvider" else "cuda"
    options = {
        "CUDAExecutionProvider": {"enable_cuda_graph": 1, "use_tf32": int(precision == "tf32"), "prefer_nhwc": 1},
        "TensorrtExecutionProvider": {"trt_cuda_graph_enable": True, "trt_fp16_enable": precision == "fp16"},
        "NvTensorRTRTXExecutionProvider": {"enable_cuda_graph": 1},
    }
    model = case.model if device == "cpu" else _serialized(row, case, precision)
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, session_options, providers=[(provider, options.get(provider, {}))])
    if session.get_providers()[0] != provider:
        raise RuntimeError(f"ONNX Runtime could not load {provider}")
    binding = session.io_binding()
    binding.inputs = {  # a binding does not keep them alive
        name: onnxruntime.OrtValue.ortvalue_from_numpy(array, device, 0) for name, array in np.load(case.inputs).items()
    }
    for name, value in binding.inputs.items():
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():
        binding.bind_output(output.name, device)
    session.run_with_iobinding(binding)
    facts = {"version": f"ONNX Runtime {onnxruntime.__version__}"}
    return Contender([partial(session.run_with_iobinding, binding)], facts)


def _tensorrt(row: Row, case: Case, precision: str) -> Contender:
    """PyTorch lends the memory and the CUDA graph."""
    import tensorrt
    import torch

    from bench.peers.pytorch import captured

    logger, inputs = tensorrt.Logger(tensorrt.Logger.ERROR), dict(np.load(case.inputs))
    builder = tensorrt.Builder(logger)
    network = builder.create_network(1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser, config = tensorrt.OnnxParser(network, logger), builder.create_builder_config()
    if not parser.parse(_serialized(row, case, precision)):
        raise RuntimeError(str(parser.get_error(0)))
    for port in map(network.get_input, range(network.num_inputs)):
        port.shape = inputs[port.name].shape
    if precision != "tf32":
        config.clear_flag(tensorrt.BuilderFlag.TF32)
    engine = tensorrt.Runtime(logger).deserialize_cuda_engine(builder.build_serialized_network(network, config))
    context, tensors = engine.create_execution_context(), {}
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        blank = np.zeros(tuple(context.get_tensor_shape(name)), tensorrt.nptype(engine.get_tensor_dtype(name)))
        tensors[name] = torch.from_numpy(inputs.get(name, blank).astype(blank.dtype)).cuda()
        context.set_tensor_address(name, tensors[name].data_ptr())
    replay = captured(lambda: (context.execute_async_v3(torch.cuda.current_stream().cuda_stream), engine, tensors))
    wait = torch.cuda.current_stream().synchronize
    return Contender([lambda: (replay(), wait())], {"version": f"TensorRT {tensorrt.__version__}"})


def prepare(settings: Namespace, row: Row, case: Case, peer: str, precision: str) -> Contender:
    if peer == "tensorrt":
        return _tensorrt(row, case, precision)
    threads = dict(option.split("=", 1) for option in settings.option).get("threads", 0)
    return _onnxruntime(row, case, ONNXRUNTIME_PROVIDERS[peer], precision, int(threads))
