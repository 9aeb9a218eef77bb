"""Checks and times Tercel through its command."""

import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.cases import Case
from bench.subject import NATIVE, judge
from bench.timing import Result
from zoo.models import Array


@dataclass(frozen=True)
class Tercel:
    executable: Path
    flags: tuple[str, ...]
    timeout: float

    def _call(self, command: str, case: Case, target: str, precision: str, *flags: str) -> str:
        words = [str(self.executable), command, str(case.model), f"--input={case.inputs}", f"--precision={precision}"]
        with np.load(case.inputs) as inputs:
            words += [f"--shape={name}={'x'.join(map(str, inputs[name].shape))}" for name in inputs]
        words += [] if target == NATIVE else [f"--target={target}"]
        try:
            done = subprocess.run([*words, *self.flags, *flags], capture_output=True, text=True, timeout=self.timeout)
        except subprocess.TimeoutExpired:
            raise RuntimeError(f"no result after {self.timeout:g} s") from None
        if done.returncode:
            raise RuntimeError(done.stderr.strip() or f"tercel ended with status {done.returncode}")
        return done.stdout

    def outputs(self, case: Case, target: str, precision: str, *flags: str) -> dict[str, Array]:
        with tempfile.TemporaryDirectory() as folder:
            self._call("run", case, target, precision, f"--output-dir={folder}", *flags)
            return {path.stem: np.load(path) for path in Path(folder).glob("*.npy")}

    def check(self, case: Case, target: str, precision: str, partial: bool) -> Result:
        try:
            outputs = self.outputs(case, target, precision)
            with np.load(case.expected) as expected:
                return judge({name: outputs[name] for name in expected}, expected, precision, partial)
        except RuntimeError as failure:
            return {"failure": str(failure)}

    def measure(self, command: str, case: Case, target: str, precision: str, *flags: str) -> Result:
        try:
            result: Result = json.loads(self._call(command, case, target, precision, "--json", *flags))
        except RuntimeError as failure:
            return {"failure": str(failure)}
        return result
