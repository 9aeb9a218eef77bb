"""What publishers do to an export before they upload it."""

import hashlib
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, compose, helper, numpy_helper

MICROSOFT = "com.microsoft"


def _require(model: ModelProto, *operators: str) -> ModelProto:
    if missing := set(operators) - {node.op_type for node in model.graph.node}:
        raise ValueError(f"the conversion made no {', '.join(sorted(missing))}")
    return model


def fused(model: ModelProto) -> ModelProto:
    from onnxruntime.transformers.optimizer import optimize_model

    optimized = optimize_model(model, "bert", num_heads=12, hidden_size=384, opt_level=0).model
    optimized.opset_import.append(helper.make_opsetid(MICROSOFT, 1))  # as the optimiser does when it saves
    return _require(optimized, "Attention", "SkipLayerNormalization", "BiasGelu")


def in_float16(model: ModelProto) -> Any:
    from onnxruntime.transformers.onnx_model import OnnxModel

    if all(opset.domain != MICROSOFT for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    wrapped = OnnxModel(model)
    wrapped.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    return wrapped.model


def in_4_bits(model: ModelProto) -> ModelProto:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(model, block_size=32)
    quantizer.process()
    return _require(quantizer.model.model, "MatMulNBits")


def with_suppression(model: ModelProto, most: int = 5, least: float = 0.85) -> ModelProto:
    """Adds the corners and the score of each box that survives non-maximum suppression, and which it is."""
    constants = {
        "most": np.array([most]),
        "overlap": np.array([0.45], np.float32),
        "least": np.array([least], np.float32),
        "image_and_box": np.array([0, 2]),
    }
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    model.graph.node.extend(
        [
            helper.make_node("NonMaxSuppression", ["boxes", "scores", "most", "overlap", "least"], ["kept"]),
            helper.make_node("Gather", ["kept", "image_and_box"], ["kept_places"], axis=1),
            helper.make_node("GatherND", ["boxes", "kept_places"], ["kept_boxes"]),
            helper.make_node("GatherND", ["scores", "kept"], ["kept_scores"]),
        ]
    )
    model.graph.output.append(helper.make_tensor_value_info("kept", TensorProto.INT64, ["count", 3]))
    model.graph.output.append(helper.make_tensor_value_info("kept_boxes", TensorProto.FLOAT, ["count", 4]))
    model.graph.output.append(helper.make_tensor_value_info("kept_scores", TensorProto.FLOAT, ["count"]))
    return model


def _branch(model: ModelProto, name: str, outputs: list[str], weights: dict[str, TensorProto]) -> onnx.GraphProto:
    """Moves the model's weights to `weights`, where equal ones meet. An output that it lacks is an empty tensor."""
    graph = compose.add_prefix_graph(model.graph, f"{name}/", rename_inputs=False, inplace=True)
    shared = {}
    for tensor in graph.initializer:
        old, tensor.name = tensor.name, ""
        shared[old] = tensor.name = f"weight_{hashlib.sha256(tensor.SerializeToString()).hexdigest()[:16]}"
        weights[tensor.name] = tensor
    for node in graph.node:
        node.input[:] = [shared.get(source, source) for source in node.input]
    results = [f"{name}/{output}" for output in outputs]
    made = {port.name for port in graph.output}
    empty = numpy_helper.from_array(np.zeros((0, 1, 1, 1), np.float32))
    fillers = [helper.make_node("Constant", [], [result], value=empty) for result in results if result not in made]
    ports = [helper.make_tensor_value_info(result, TensorProto.FLOAT, None) for result in results]
    return helper.make_graph([*graph.node, *fillers], name, [], ports)


def merged(first: ModelProto, later: ModelProto) -> ModelProto:
    """A decoder without a cache and one with it, as the branches of an If on the input `use_cache_branch`."""
    outputs = [port.name for port in first.graph.output]
    inputs = {port.name: port for model in (first, later) for port in model.graph.input}
    for size in inputs["encoder_hidden_states"].type.tensor_type.shape.dim:
        if size.dim_param:
            size.dim_param = "audio_frames"  # unlike their cache, never empty
    inputs["use_cache_branch"] = helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1])
    weights: dict[str, TensorProto] = {}
    without, cached = _branch(first, "first", outputs, weights), _branch(later, "later", outputs, weights)
    choice = helper.make_node("If", ["use_cache_branch"], outputs, then_branch=cached, else_branch=without)
    ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    graph = helper.make_graph([choice], "merged", list(inputs.values()), ports, list(weights.values()))
    return helper.make_model(graph, opset_imports=first.opset_import, ir_version=first.ir_version)
