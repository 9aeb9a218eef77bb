"""Starts the tercel command, which lies beside the library. Its commands for language models are in Python."""

import os
import subprocess
import sys

from ._library import LIBRARY_PATH
from .llm import commands


def main() -> None:
    if sys.argv[1:] and sys.argv[1] in commands.COMMANDS:
        sys.exit(commands.main(sys.argv[1:]))
    if sys.platform == "win32":
        sys.exit(subprocess.call([LIBRARY_PATH.with_name("tercel.exe"), *sys.argv[1:]]))
    os.execv(LIBRARY_PATH.with_name("tercel"), ["tercel", *sys.argv[1:]])


if __name__ == "__main__":
    main()
