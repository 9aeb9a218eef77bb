"""The process behind `workers.Worker`. It keeps the contenders that one module makes, and answers line by line."""

import importlib
import json
import os
import sys
from argparse import Namespace
from pathlib import Path

from bench.cases import Case
from bench.rows import ROWS
from bench.timing import Contender, Result


class Server:
    def __init__(self, module: str, settings: str) -> None:
        self.module = importlib.import_module(f".{module}", __package__)
        self.settings = Namespace(**json.loads(settings))
        self.contenders: dict[tuple[str, str, str], Contender] = {}

    def answer(self, step: str, row: str, name: str, precision: str, case: list[str], **limits: int) -> Result:
        if step == "load":
            return {"searches": self.module.load(self.settings, ROWS[row], precision)}
        key = (row, name, precision)
        if key not in self.contenders:
            files = Case(*map(Path, case)) if case else None
            self.contenders[key] = self.module.prepare(self.settings, ROWS[row], files, name, precision)
        contender = self.contenders[key]
        if step == "time":
            return {"us": contender.microseconds(**limits)}
        return contender.profile() if step == "profile" else contender.facts


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what libraries print must not be taken for an answer
    server = Server(*sys.argv[1:])
    for line in sys.stdin:
        try:
            answer = server.answer(**json.loads(line))
        except Exception as failure:
            answer = {"failure": f"{type(failure).__name__}: {failure}"[:500]}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
