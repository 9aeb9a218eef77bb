"""Reference results from ONNX Runtime on the CPU."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx.helper import make_node

from zoo import scenarios
from zoo.models import Array, Model, make_inputs

ERROR_BOUNDS = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 8e-2}  # relative L2 error
INTEGER_GEMM_OPERATORS = {
    *("ConvInteger", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat"),
    *("QAttention", "QGemm", "QLinearConv", "QLinearMatMul"),
}


def _in_float64(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """MatMulInteger, with one zero point for all rows as ONNX Runtime demands."""
    a, b, a_zero, b_zero = [*node.input, "", ""][:4]
    left, right, sums = (f"{node.output[0]}/{part}" for part in ("left", "right", "sums"))
    for name, levels, zero in ((left, a, a_zero), (right, b, b_zero)):
        yield make_node("Cast", [levels], [f"{name}/levels" if zero else name], to=onnx.TensorProto.DOUBLE)
        if zero:
            yield make_node("Cast", [zero], [f"{name}/zero"], to=onnx.TensorProto.DOUBLE)
            yield make_node("Sub", [f"{name}/levels", f"{name}/zero"], [name])
    yield make_node("MatMul", [left, right], [sums])
    yield make_node("Cast", [sums], node.output, to=onnx.TensorProto.INT32)


def _without_integer_gemm(model: Path | bytes) -> Path | bytes:
    """ONNX Runtime's integer GEMM depends on the processor: it saturates on AVX2, and has given wrong sums on AMX.

    So MatMulInteger is computed in float64, which is exact, and the other operators that would reach it are refused.
    """
    data = model.read_bytes() if isinstance(model, Path) else model
    if not any(name.encode() in data for name in INTEGER_GEMM_OPERATORS):
        return model
    copy = onnx.load(model) if isinstance(model, Path) else onnx.load_from_string(model)
    nodes = [new for old in copy.graph.node for new in (_in_float64(old) if old.op_type == "MatMulInteger" else [old])]
    if others := INTEGER_GEMM_OPERATORS & {node.op_type for node in nodes}:
        raise ValueError(f"ONNX Runtime is no reference for {others.pop()}, as its result depends on the processor")
    del copy.graph.node[:]
    copy.graph.node.extend(nodes)
    return bytes(copy.SerializeToString())


def error_bound(model: Model, precision: str) -> float:
    return max(model.bound, ERROR_BOUNDS[precision])


class Reference:
    def __init__(self, model: Path | bytes, threads: int = 0, spin: bool = False, optimize: bool = True) -> None:
        """Without `optimize`, ONNX Runtime runs the nodes as they stand."""
        options = onnxruntime.SessionOptions()
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spin)))
        self.session = onnxruntime.InferenceSession(_without_integer_gemm(model), options, ["CPUExecutionProvider"])

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, self.session.run(names, inputs), strict=True))


def relative_l2(actual: Array, expected: Array) -> float:
    wide = expected.astype(np.float64)
    return float(np.linalg.norm(actual.astype(np.float64) - wide) / max(float(np.linalg.norm(wide)), 1e-30))


def assert_lively(model: Model, path: Path) -> None:
    """A comparison proves little unless the outputs are of order 1 and change with the input."""
    reference = Reference(path, optimize=not model.conversions)
    first, second = (reference.run(make_inputs(model.inputs, model.samples[0], seed)) for seed in (1, 2))
    for name in model.outputs:
        value = first[name]
        if value.dtype.kind != "f":
            continue
        size, change = float(np.sqrt(np.mean(value.astype(np.float64) ** 2))), relative_l2(second[name], value)
        if not (0.02 < size < 50 and change > 0.02):
            raise ValueError(f"{path}: output {name} has RMS {size:.3g} and changes by {change:.3g} with the input")


def write_data_sets(model: Model, path: Path, threads: int = 0) -> None:
    """Makes the model's folder a case in ONNX's test layout."""
    # ONNX Runtime's optimiser fails on some converted models.
    reference, numbers = Reference(path, threads, optimize=not model.conversions), itertools.count()

    def record(inputs: Mapping[str, Array]) -> dict[str, Array]:
        folder = path.parent / f"test_data_set_{next(numbers)}"
        folder.mkdir(exist_ok=True)
        ordered = {port.name: inputs[port.name] for port in reference.session.get_inputs()}
        outputs = reference.run(ordered)
        for prefix, arrays in (("input", ordered), ("output", outputs)):
            for index, (name, array) in enumerate(arrays.items()):
                onnx.save_tensor(onnx.numpy_helper.from_array(array, name), folder / f"{prefix}_{index}.pb")
        return outputs

    for seed, sizes in enumerate(model.samples):
        record(make_inputs(model.inputs, sizes, seed))
    if model.scenario:
        getattr(scenarios, model.scenario)(model, record)
