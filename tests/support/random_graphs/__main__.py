"""Writes random cases for `tercel test`. Usage: python -m tests.support.random_graphs DIR --count 200"""

import argparse
from pathlib import Path

from . import write_case

parser = argparse.ArgumentParser(prog="random_graphs", description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--count", type=int, default=100)
parser.add_argument("--steps", type=int, help="stop each graph after this many steps, to shrink a failing case")
arguments = parser.parse_args()
for seed in range(arguments.first, arguments.first + arguments.count):
    write_case(arguments.folder / f"seed_{seed:05}", seed, arguments.steps)
