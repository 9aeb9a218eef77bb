"""Checks that need a real GPU. They use the Python package and the library of this tree, also outside pytest."""

import os
import sys

from tests.support.harness import BUILD, ROOT

sys.path.append(str(ROOT / "python"))
os.environ.setdefault("TERCEL_LIBRARY", str(BUILD / "libtercel.so"))
