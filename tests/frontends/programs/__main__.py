"""Prints how the programs fare on Tercel and on onnxruntime."""

import argparse
import tempfile
from pathlib import Path

from tests.frontends.programs import NAMES, NATIVE, compare

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", default=[name for name in NAMES if name not in NATIVE])
parser.add_argument("--rounds", type=int, default=3, help="after the first")
settings = parser.parse_args()
print("processor ms inside sessions of one thread, Tercel / onnxruntime")
for name in settings.names:
    with tempfile.TemporaryDirectory() as scratch:
        error, _, (ours, theirs) = compare(name, Path(scratch), settings.rounds)
    times = (f"{key} {ours[key]:7.1f} /{theirs[key]:7.1f}" for key in ("until first result", "best"))
    print(f"{name:22} error {error:.1e}", *times, sep="   ", flush=True)
