"""The plugin and ONNX Runtime's CUDA provider in one session. It needs an NVIDIA GPU and onnxruntime-gpu.

A layout names the stages of a model: C is a chain of products that keeps the CUDA provider's stream busy long after it
is queued, T is a node for Tercel, and H is a node for the host. Inputs change from run to run, so a stale tensor shows.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

from tests.support.harness import gpu_backends, needs_gpu
from tests.support.text_models import parse
from zoo import plugin
from zoo.plugin import NVIDIA

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
pytestmark = needs_gpu(CUDA in onnxruntime.get_available_providers() and gpu_backends(), "a GPU and onnxruntime-gpu")
RUNS, ROWS, WIDTH, PRODUCTS, INPUTS = 1000, 256, 2048, 6, 7
SIGNATURE = f"g (float[{ROWS},{WIDTH}] t0) => (float[{ROWS},{WIDTH}] y)"
ORDERS = ["tercel_first", "cuda_first"]


def chain(operators):
    nodes = (f"t{i + 1} = {op}(t{i}{', w' * (op == 'MatMul')})" for i, op in enumerate(operators))
    text = "  ".join(nodes).replace(f"t{len(operators)} =", "y =")
    weights = {"w": np.eye(WIDTH, dtype=np.float32)} if "MatMul" in operators else {}
    return parse(f"{SIGNATURE} {{ {text} }}", **weights).SerializeToString()


def new_settings():
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return settings


def placement(session):
    parts = session.get_provider_graph_assignment_info()
    return {(member.op_type, part.ep_name) for part in parts for member in part.get_nodes()}


@functools.cache
def lacking_operators():
    """Two that the CUDA provider leaves to others even when it is listed first."""
    onnxruntime.preload_dlls()
    found = []
    for op in ("Atan", "Asinh", "Sinh", "Asin", "Tan", "LpNormalization", "Mean", "Hardmax"):
        session = onnxruntime.InferenceSession(chain([op]), new_settings(), [CUDA])
        assert CUDA in session.get_providers(), "the CUDA provider did not load"
        found += [op] * (placement(session) == {(op, CPU)})
        if len(found) == 2:
            return found
    raise AssertionError(f"the CUDA provider lacks only {found}")


class Case:
    def __init__(self, order, layout, device="cuda", own=None, theirs=None):
        for_tercel, for_host = lacking_operators()
        stages = {"C": ("MatMul", CUDA), "T": (for_tercel, plugin.NAME), "H": (for_host, CPU)}
        operators = [stages[stage][0] for stage in layout for _ in range(PRODUCTS if stage == "C" else 1)]
        settings, own = new_settings(), {"nv_op_types_to_exclude": f"MatMul,{for_host}", **(own or {})}
        steps = [
            lambda: settings.add_provider_for_devices([plugin.devices()[device]], own),
            lambda: settings.add_provider(CUDA, {"use_tf32": "0", **(theirs or {})}),
        ]
        for step in steps if order == "tercel_first" else reversed(steps):
            step()
        self.session = onnxruntime.InferenceSession(chain(operators), settings, enable_fallback=False)
        print(onnxruntime.__version__, self.session.get_providers(), sorted(placement(self.session)))
        assert placement(self.session) == {stages[stage] for stage in layout}
        self.inputs = list(np.random.default_rng(0).random((INPUTS, ROWS, WIDTH), np.float32) / 2)
        reference = plugin.reference(chain([op for op in operators if op != "MatMul"] or ["Identity"]))
        self.outputs = [reference.run(None, {"t0": x})[0] for x in self.inputs]

    def run(self, index):
        return self.session.run(None, {"t0": self.inputs[index]})[0]

    def check(self, run, threads=1):
        bound = 1e-4 * self.outputs[0].max()

        def judge(number):
            actual = run(number % INPUTS)
            if np.abs(actual - self.outputs[number % INPUTS]).max() <= bound:
                return None
            shares = [f"{np.mean(np.abs(actual - output) <= bound):.2f}" for output in self.outputs]
            return f"run {number}, input {number % INPUTS}: {np.mean(actual == 0):.2f} is 0; fits each input: {shares}"

        with ThreadPoolExecutor(threads) as pool:
            wrong = list(filter(None, pool.map(judge, range(RUNS))))
        assert not wrong, "\n".join([f"{len(wrong)} of {RUNS} runs are wrong", *wrong[:6]])


@pytest.mark.parametrize("layout", ["TC", "CT", "CTC", "TCT", "CHT", "TCHC", "C"])
@pytest.mark.parametrize("order", ORDERS)
def test_parts_before_between_and_after(order, layout):
    case = Case(order, layout)
    case.check(case.run)


@pytest.mark.parametrize("order", ORDERS)
def test_threads(order):
    case = Case(order, "CTCHC")
    case.check(case.run, threads=4)


@pytest.mark.parametrize("order", ORDERS)
def test_tercel_on_the_host(order):
    case = Case(order, "CTC", device="cpu", own={"threads": "2"})
    case.check(case.run)


@pytest.mark.parametrize("layout", ["CTC", "TCT"])
@pytest.mark.parametrize("order", ORDERS)
def test_bound_tensors(order, layout):
    case = Case(order, layout)
    x, y = (onnxruntime.OrtValue.ortvalue_from_numpy(case.inputs[0], "gpu", 0, NVIDIA) for _ in "xy")
    binding = case.session.io_binding()
    binding.bind_ortvalue_input("t0", x)
    binding.bind_ortvalue_output("y", y)

    def run(index):
        x.update_inplace(case.inputs[index])
        binding.synchronize_inputs()
        case.session.run_with_iobinding(binding)
        return y.numpy()

    case.check(run)


@pytest.mark.parametrize(("given_to", "layout"), [("both", "CTC"), ("cuda", "TCT"), ("tercel", "TCT")])
@pytest.mark.parametrize("order", ORDERS)
def test_user_streams(order, given_to, layout):
    """The input is written late on the user's stream."""
    torch = pytest.importorskip("torch")
    stream = torch.cuda.Stream()
    option = {"has_user_compute_stream": "1", "user_compute_stream": str(stream.cuda_stream)}
    case = Case(order, layout, own=option if given_to != "cuda" else {}, theirs=option if given_to != "tercel" else {})
    sources = [torch.from_numpy(array).cuda() for array in case.inputs]
    x, y = torch.empty_like(sources[0]), torch.empty_like(sources[0])
    torch.cuda.synchronize()
    binding = case.session.io_binding()
    binding.bind_input("t0", "cuda", 0, np.float32, tuple(x.shape), x.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, tuple(y.shape), y.data_ptr())

    def run(index):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(500_000)
            x.copy_(sources[index])
            case.session.run_with_iobinding(binding)
            return y.cpu().numpy()

    case.check(run)
