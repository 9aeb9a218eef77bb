"""python -m bench.operators: the sweep's command line."""

import argparse
import sys
from pathlib import Path

from bench.flags import add_session_flags, list_of


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench.operators",
        description="Times every operator family beside ONNX Runtime, and prints the worst first.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add_session_flags(parser)
    add = parser.add_argument
    add("--rows", type=list_of(), default="*", help="the cases, with wildcards")
    add("--random", type=int, default=0, metavar="COUNT", help="draw as many cases in place of the table's")
    add("--seed", type=int, default=0, help="of the first case that is drawn; each is named after its own")
    add("--usual-only", action="store_true", help="leave out the tenfold sizes")
    add("--seconds", type=float, default=0.03, help="of each timing, for both runtimes together")
    add("--jobs", type=int, default=1, help="cases at a time; on a GPU they take turns to be timed")
    add("--timeout", type=float, default=600, help="seconds after which it reports what it has")
    settings = parser.parse_args()
    sys.path.insert(0, str(Path(__file__).parents[2] / "python"))  # the checkout's package, with the checkout's library
    from bench.operators import sweep

    return 0 if sweep.run(settings) else 1


if __name__ == "__main__":
    sys.exit(main())
