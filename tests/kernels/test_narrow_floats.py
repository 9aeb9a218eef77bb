"""Float8 and float4 stay narrow in memory, reach the tensor cores that take them, and give exact results."""

import json

import numpy as np
import pytest

from tests.support import narrow_float_cases
from tests.support.harness import Case, assert_refused, gpu_backends, node, on_backend, slow, succeeded
from tests.support.narrow_float_cases import E2M1, E4M3, E5M2, E8M0, OPSET

PAIRS, WEIGHTS = narrow_float_cases.pair_cases(), narrow_float_cases.weight_cases()
BLOCKS = narrow_float_cases.block_cases()
SETTINGS = [
    ("cpu", "fp32"),
    ("sm_75", "fp16"),
    ("sm_89", "fp16"),
    ("sm_90", "fp16"),
    ("sm_120", "fp16"),
    slow("sm_50", "fp32"),
    slow("sm_90", "fp32"),
    slow("sm_86", "tf32"),
    ("khr_32", "fp16"),
    slow("khr_8", "fp16"),
    slow("nv2_32", "fp16"),
    *((backend, precision) for backend in gpu_backends() for precision in ("fp32", "fp16")),
]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    root = tmp_path_factory.mktemp("narrow")
    for name, case in (PAIRS | WEIGHTS | BLOCKS).items():
        case.write(root / name)
    return root


def plan_of(backend, folder, precision="fp16"):
    words = "inspect", folder / "model.onnx", "--json", f"--precision={precision}"
    return json.loads(succeeded(on_backend(backend, *words)))["plan"]


def products_of(*arguments):
    (segment,) = plan_of(*arguments)["segments"]
    return [kernel["name"] for kernel in segment["kernels"] if kernel["step"] in ("matmul", "conv")]


@pytest.mark.parametrize(("backend", "precision"), SETTINGS)
@pytest.mark.parametrize("names", [PAIRS, WEIGHTS, BLOCKS], ids=["pairs", "weights", "blocks"])
def test_results_are_exact(cases, names, backend, precision):
    folders = [cases / name for name in names]
    succeeded(on_backend(backend, "test", *folders, f"--precision={precision}", "--rtol=0", "--atol=0"))


@pytest.mark.parametrize(("backend", "instruction"), [("sm_89", "_mma_"), ("sm_90", "_wgmma_"), ("khr_32", "_khr_")])
def test_pairs_run_on_tensor_cores(cases, backend, instruction):
    for name in PAIRS:
        products = products_of(backend, cases / name)
        assert products
        assert all("float8" in product and (instruction in product or name == "conv") for product in products), name


def test_float32_keeps_its_sums(cases):
    """Float8 tensor cores keep too few bits of them. A float16 model has no such claim."""
    assert "8bit" in products_of("sm_90", cases / "linear", "fp32")[0]
    assert "float8" in products_of("sm_90", cases / "linear_half", "fp32")[0]


def test_an_input_of_float8_is_read_in_place(tmp_path):
    case = narrow_float_cases.linear(70, 128, 64)
    case.nodes, case.inputs = case.nodes[1:], {"a_codes": (4 * case.inputs["x"]).astype(E4M3)}
    succeeded(on_backend("sm_90", "test", case.write(tmp_path), "--precision=fp16", "--rtol=0", "--atol=0"))
    assert plan_of("sm_90", tmp_path)["arena_bytes"] == 0


def test_an_epilogue_quantises(cases):
    plan = plan_of("sm_90", cases / "linear_requantized_half")
    assert [kernel["step"] for kernel in plan["segments"][0]["kernels"]] == ["map", "matmul", "matmul"]
    assert plan["arena_bytes"] < 1.1 * 70 * (128 + 64)


@pytest.mark.parametrize("backend", ["sm_86", "plain_32"])
@pytest.mark.parametrize(
    ("name", "bits"),
    [("linear", 8), ("e4m3_by_64", 8), ("e5m2_by_1", 8), ("e2m1_by_64", 4), ("mxfp8", 8), ("nvfp4", 4)],
)
def test_weights_stay_narrow(cases, name, bits, backend):
    count = (PAIRS | WEIGHTS | BLOCKS)[name].constants["w_codes"].size
    assert bits <= plan_of(backend, cases / name)["weight_bytes"] * 8 / count < bits + 1.5


@pytest.mark.parametrize("name", ["linear", "e5m2_by_1", "e2m1_by_64"])
def test_weights_take_a_byte_on_the_cpu(cases, name):
    count = (PAIRS | WEIGHTS)[name].constants["w_codes"].size
    assert 1 <= plan_of("cpu", cases / name)["weight_bytes"] / count < 1.3


@pytest.mark.parametrize("backend", ["cpu", "sm_86", "sm_89", "plain_32", *gpu_backends()])
def test_casts_of_every_code_and_of_what_lies_between(backend, tmp_path):
    nodes, inputs, outputs = [], {}, {}
    for name, element, code in (("e4m3", E4M3, 17), ("e5m2", E5M2, 19), ("e8m0", E8M0, 24)):
        inputs[name] = np.arange(256, dtype=np.uint8).view(element)
        outputs[f"{name}_values"] = values = inputs[name].astype(np.float32)
        nodes.append(node("Cast", [name], [f"{name}_values"], to=1))
        if element == E8M0:
            continue
        steps = np.unique(values[np.isfinite(values)])
        ties = (steps[1:] + steps[:-1]) / 2
        far = np.float32([np.inf, -np.inf, np.nan, 1e30, -1e-30, steps[-1] * 1.2])
        inputs[f"{name}_x"] = x = np.concatenate(
            [steps, ties, ties * np.float32(1.000001), ties / np.float32(1.000001), far]
        )
        outputs[f"{name}_y"] = np.clip(x, steps[0], steps[-1]).astype(element).astype(np.float32)
        nodes += [node("Cast", [f"{name}_x"], [f"{name}_q"], to=code), node("Cast", [f"{name}_q"], [f"{name}_y"], to=1)]
    folder = Case(nodes, inputs, outputs, opset=OPSET).write(tmp_path)
    succeeded(on_backend(backend, "test", folder, "--rtol=0", "--atol=0"))


@pytest.mark.parametrize("backend", ["cpu", "sm_75", "sm_90", *gpu_backends()])
def test_a_packed_weight_that_is_nan_stays_nan(backend, tmp_path):
    case = narrow_float_cases.every_code(E4M3, 1)
    case.constants["w_codes"][5, 7] = case.outputs["y"][:, 7] = np.nan
    succeeded(on_backend(backend, "test", case.write(tmp_path), "--precision=fp16", "--rtol=0", "--atol=0"))


@pytest.mark.parametrize("backend", ["cpu", "sm_86", "sm_120", "plain_32", *gpu_backends()])
@pytest.mark.parametrize("element", [E4M3, E2M1])
def test_blocks_of_activations_find_their_own_scales(backend, element, tmp_path):
    for name, shape, axis in (("whole", (40, 3, 64), -1), ("ragged", (40, 3, 70), -1), ("across", (40, 64, 5), 1)):
        narrow_float_cases.dynamic_rounding(element, shape, axis).write(tmp_path / name)
    succeeded(on_backend(backend, "test", tmp_path, "--rtol=0", "--atol=0"))


def test_a_block_must_have_a_length(tmp_path):
    case = narrow_float_cases.dynamic_rounding(E4M3, (2, 2, 32), -1)
    case.nodes, _ = narrow_float_cases.dynamically_quantized(E4M3, block_size=0)
    assert_refused(on_backend("cpu", "run", case.write(tmp_path) / "model.onnx"), "block_size cannot be 0")


@pytest.mark.parametrize(
    ("real", "top", "is_fused"), [(np.float16, 1, True), (np.float16, 0.01, False), (np.float32, 1, False)]
)
def test_attention_stays_fused_when_its_probabilities_are_float8(real, top, is_fused, tmp_path):
    """It then keeps more of their bits than the model does. A scale that clips them is no mere rounding."""
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal(shape).astype(real) for shape in ((2, 96, 32), (2, 32, 96), (2, 96, 32)))
    q, scale = q / real(8), real(top / 448)
    powers = np.exp(q.astype(np.float32) @ k.astype(np.float32))
    p = powers / powers.sum(-1, keepdims=True)
    if not is_fused:
        p = np.minimum(p.astype(real) / scale, 448).astype(E4M3).astype(np.float32) * scale
    nodes = [node("MatMul", ["q", "k"], ["s"]), node("Softmax", ["s"], ["exact"])]
    nodes += [*narrow_float_cases.rounded("p", "exact"), node("MatMul", ["p", "v"], ["y"])]
    constants = narrow_float_cases.rule("p", scale, E4M3, real)
    folder = Case(nodes, {"q": q, "k": k, "v": v}, {"y": (p @ v).astype(real)}, constants, OPSET).write(tmp_path)
    succeeded(on_backend("sm_89", "test", folder, "--relative-l2=5e-3"))
    assert (not products_of("sm_89", folder, "fp32")) == is_fused
