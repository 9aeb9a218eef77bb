"""Tells PyInstaller of what the package loads by name: its libraries, and the modules behind tercel.compat."""

import pkgutil
from pathlib import Path

import tercel.compat

binaries = [(str(path), "tercel") for path in Path(tercel.__file__).parent.glob("libtercel*")]
hiddenimports = [module.name for module in pkgutil.iter_modules(tercel.compat.__path__, "tercel.compat.")]
