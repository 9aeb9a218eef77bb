"""Flags that the benchmark's commands share."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path


def list_of(choices: Iterable[str] = ()) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        words = [] if choices and text == "none" else text.split(",")
        if choices and (unknown := set(words) - set(choices)):
            raise argparse.ArgumentTypeError(f"{', '.join(unknown)} is not one of {', '.join(choices)}")
        return words

    return parse


def add_session_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--provider", default="cuda", help="Tercel's provider; with cpu any peers run there too")
    add("--option", action="append", default=[], metavar="KEY=VALUE", help="an option of the library")
    add("--json", type=Path, metavar="FILE", help="write every result there")
