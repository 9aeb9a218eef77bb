"""python -m tercel.compat: runs a script or a module with Tercel in the place of onnxruntime."""

import argparse
import os
import runpy
import shutil
import sys

from .._library import Error
from . import install


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tercel.compat", description=__doc__, allow_abbrev=False)
    parser.add_argument("--provider", help="run every model here, whatever the program asks for: auto, cuda, vulkan...")
    parser.add_argument("--precision", help="fp32, tf32, fp16 or bf16, whatever the program asks for")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module and its arguments")
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, help="a script, which may be on the PATH, and its arguments"
    )
    settings = parser.parse_args()
    words = [*(settings.module or []), *settings.script]
    if not words:
        parser.error("name a script, or a module with -m")
    if not settings.module and not os.path.exists(words[0]):
        words[0] = shutil.which(words[0]) or parser.error(f"there is no script {words[0]!r}")
    try:
        install(settings.provider, settings.precision)
    except Error as error:
        parser.error(str(error))
    sys.argv = words
    if settings.module:
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(words[0]))  # as `python script.py` has it
        runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    main()
