"""Compares the plans and generated kernels of small models with stored digests, so that no change goes unseen.

Usage: python -m tests.kernels.kernel_digests [--write]

After a change that is meant, store the new digests with --write, and commit them with it.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.support import product_cases
from tests.support.harness import BUILD, ROOT, run, succeeded
from tests.support.product_cases import attention, block_quantized, conv, linear, matmul
from tests.support.small_models import NETWORKS, Network

STORED = ROOT / "tests/data/kernel_digests.txt"
SETTINGS = [
    *(("sm_90", precision) for precision in ("fp16", "fp32")),
    *(("sm_86", precision) for precision in ("fp16", "tf32")),
    *((target, "fp16") for target in ("sm_75", "khr_32", "nv2_32", "webgpu")),
]


def network(build):
    net = Network()
    output = build(net)
    return [*net.nodes, product_cases.node("Identity", [output], ["y"])], [net.inputs], net.constants


def cases():
    """The cases of the kernels' tests, and shapes large enough for the kernels that those do not reach."""
    product_cases.random = np.random.default_rng(0)  # other tests in this process may have drawn from it
    large = {
        "large_linear": linear(4096, 1280, 768, residual=True),
        "large_matmul": matmul(((2200, 776), (776, 1000))),
        "large_4bit": block_quantized([70], 9000, 272, 4, 32),
        "large_gemv": linear(2, 2056, 4096),
        "large_conv": conv([(8, 128, 28, 28)], (128, 128, 3, 3), pads=[1, 1, 1, 1]),
        "large_narrow_conv": conv([(2, 40, 75, 61)], (21, 40, 3, 3), pads=[1, 1, 1, 1]),
        "large_attention": attention([(2, 16, 1024, 1024)], 64, 64),
    }
    small = product_cases.exact_cases() | product_cases.packed_cases() | product_cases.integer_cases()
    return small | product_cases.close_cases() | large | {name: network(build) for name, build in NETWORKS.items()}


def write_models(folder):
    """Returns each case's file and the shapes of its first run."""
    models = {}
    for name, (nodes, runs, constants) in cases().items():
        (path := folder / f"{name}.onnx").write_bytes(product_cases.serialized(nodes, runs, constants))
        models[name] = path, ",".join(f"{key}:{'x'.join(map(str, array.shape))}" for key, array in runs[0].items())
    return models


def digests(settings=SETTINGS):
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        models = write_models(Path(folder))
        for target, precision in settings:
            words = [word for model in models.values() for word in model]
            lines = succeeded(run(BUILD / "digest-kernels", target, precision, *words)).splitlines()
            found |= {f"{target} {precision} {name}": line for name, line in zip(models, lines, strict=True)}
    return found


def differences(found):
    stored = dict(line.split(": ") for line in STORED.read_text().splitlines())
    changed = (key for key in sorted(found | stored) if found.get(key) != stored.get(key))
    return [f"{key}: launches, plan and code were {stored.get(key)} and are {found.get(key)}" for key in changed]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="store the present digests")
    if parser.parse_args().write:
        STORED.write_text("".join(f"{key}: {line}\n" for key, line in sorted(digests().items())))
    elif changes := differences(digests()):
        sys.exit("\n".join([*changes, f"{len(changes)} changed"]))
