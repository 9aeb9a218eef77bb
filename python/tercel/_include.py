"""Finds the C header, for extensions that are built against the package's library."""

from pathlib import Path


def get_include() -> str:
    """The folder of tercel.h, in the package or in the checkout."""
    package = Path(__file__).resolve().parent
    return str(package / "include" if (package / "include").exists() else package.parent.parent / "include")
