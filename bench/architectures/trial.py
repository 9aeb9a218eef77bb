"""What the contenders on one architecture share: its files, its reference, and the way to be checked and timed."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.architectures.schedule import Link
from bench.cases import Arrays
from bench.timing import Call, Contender, Result
from zoo.architectures import files
from zoo.architectures.table import Architecture
from zoo.models import Array, make_inputs
from zoo.reference import relative_l2

UNUSABLE = 1e9  # the error of a result that is not finite or has the wrong shape


def error_of(row: Architecture, outputs: Sequence[Array], expected: Sequence[Array]) -> float:
    """The relative L2 error of the worst output. What a model gives for padding tokens is left out."""
    if [output.shape for output in outputs] != [output.shape for output in expected]:
        return UNUSABLE
    kept = make_inputs(row.inputs, row.sizes)["attention_mask"] == 1 if row.call == "text" else ...
    errors = [relative_l2(actual[kept], wanted[kept]) for actual, wanted in zip(outputs, expected, strict=True)]
    return max(errors) if np.isfinite(errors).all() else UNUSABLE


@dataclass(frozen=True)
class Trial:
    settings: Namespace
    row: Architecture

    def model(self, file: str) -> Path:
        return files.model_path(self.settings.models, self.row.name, file)

    def inputs(self, file: str) -> Arrays:
        return dict(np.load(self.model(file).with_name("inputs.npz")))

    @property
    def expected(self) -> Path:
        return Path(self.settings.models, f"{self.row.name}.npz")

    def error(self, outputs: Sequence[Array]) -> float:
        return error_of(self.row, outputs, list(np.load(self.expected).values()))

    def measure(self, link: Link, outputs: Sequence[Array], call: Call) -> Result:
        """`outputs` are those that `call` gave."""
        from bench.architectures import idle

        error, probe = self.error(outputs), idle.shortest_call(self.settings.provider)
        with link.turn():
            waited = idle.wait_until_idle(probe)  # the GPU goes on with what the suspended jobs have queued
            call()
            return {"error": error, "waited_s": waited, "us": Contender([call]).microseconds(self.settings.seconds)}
