"""ONNX's own cases through the npm package: on wasm in node, and on WebGPU in Chromium, whose compiler is strict."""

import json
import zlib

import numpy as np
import onnx
import pytest

from tests.support.conformance import CASES, DATA, KNOWN_FAILURES
from tests.support.harness import slow
from tests.support.pitfalls import PITFALLS
from tests.support.web_harness import provider_at, read_data_sets, run_cases

SHARES = {"node": 4, "webgpu": 16}


def has_only_tensors(case):
    graph = onnx.load(case / "model.onnx").graph
    return all(port.type.HasField("tensor_type") for port in (*graph.input, *graph.output))


def mismatch(case, result):
    if isinstance(result, str):
        return result
    stated = json.loads((case / "data.json").read_text()) if (case / "data.json").exists() else {}
    try:
        for outputs, expected in zip(result, read_data_sets(case, "output"), strict=True):
            for got, wanted in zip(outputs, expected, strict=True):
                assert got.dtype == wanted.dtype, f"{got.dtype} is not {wanted.dtype}"
                if "float" in wanted.dtype.name:
                    # ONNX's own runner has this tolerance for bfloat16, and so has `tercel test`.
                    relative = max(stated.get("rtol", 1e-3), 2**-6 * (wanted.dtype.name == "bfloat16"))
                    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
                    np.testing.assert_allclose(got, wanted, relative, stated.get("atol", 1e-7), strict=True)
                else:
                    np.testing.assert_array_equal(got, wanted, strict=True)
    except AssertionError as error:
        return str(error)
    return None


def count_passes(call, site, place, cases):
    """Only a case in float64 may fail, and only on WebGPU."""
    results = run_cases(call, site, cases, provider_at(place))
    faults = {case.name: mismatch(case, result) for case, result in zip(cases, results, strict=True)}
    excuse = "computes in float64, which the device lacks"
    assert not "\n".join(f"{name}: {fault[:600]}" for name, fault in faults.items() if fault and excuse not in fault)
    return sum(not fault for fault in faults.values())


@pytest.mark.parametrize(
    ("place", "share"),
    [slow(place, share, when=place == "webgpu" and share > 0) for place in SHARES for share in range(SHARES[place])],
)
def test_cases(site, call, place, share):
    names = [
        name for name in CASES if zlib.crc32(name.encode()) % SHARES[place] == share and name not in KNOWN_FAILURES
    ]
    cases = [DATA / name for name in names if has_only_tensors(DATA / name)]
    assert count_passes(call, site, place, cases) > 0.8 * len(names)


@pytest.mark.parametrize("place", ["node", slow("webgpu")])
def test_pitfalls(site, call, place, tmp_path):
    cases = [make().write(tmp_path / name) for name, make in PITFALLS.items()]
    assert count_passes(call, site, place, cases) == len(cases)
