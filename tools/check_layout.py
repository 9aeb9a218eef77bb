"""Checks that includes point one way and that no folder grows too large. It prints each breach, and fails if any."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A folder of src/ may include only itself and those before it.
LAYERS = [
    *("base", "shape", "target", "graph", "passes", "onnx", "engine", "plan"),
    *("kir", "emit", "kernels", "device", "weights", "compiler", "runtime", "generate", "api"),
]
# These see the library through its public header alone.
OUTSIDE = ["cli", "examples", "ort", "python", "util"]
SOURCE_FOLDERS = [*OUTSIDE, "bench", "src", "tests", "tools", "web", "zoo"]
MAX_FILES = 30
UNBOUNDED = ["src/onnx/ops"]


def includes(root: Path, folder: str) -> Iterator[tuple[Path, str]]:
    """Yields each C file under the folder with each header of src/ that it includes, both relative to the root."""
    for path in sorted((root / folder).rglob("*.[ch]")):
        for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(encoding="utf-8"), re.MULTILINE):
            candidates = [(base / name).resolve() for base in (path.parent, root / folder, root / "src")]
            header = next((candidate for candidate in candidates if candidate.is_file()), None)
            if header and header.is_relative_to(root / "src"):
                yield path.relative_to(root), header.relative_to(root).as_posix()


def breaches(root: Path) -> Iterator[str]:
    for layer in sorted((root / "src").iterdir()):
        if layer.is_dir() and layer.name not in LAYERS:
            yield f"src/{layer.name} has no place in the order of layers"
    for path, header in includes(root, "src"):
        own, other = path.parts[1], header.split("/")[1]
        if own in LAYERS and other in LAYERS[LAYERS.index(own) + 1 :]:
            yield f"{path.as_posix()} includes {header}, which is in a higher layer"
    for folder in OUTSIDE:
        for path, header in includes(root, folder):
            yield f"{path.as_posix()} includes {header}, but may use only the public header"
    for folder in SOURCE_FOLDERS:
        for parent, children, files in os.walk(root / folder):
            children[:] = sorted(set(children) - {"__pycache__", "node_modules"})
            name = Path(parent).relative_to(root).as_posix()
            if len(files) > MAX_FILES and name not in UNBOUNDED:
                yield f"{name} holds {len(files)} files, but the limit is {MAX_FILES}"


if __name__ == "__main__":
    project = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent.parent
    sys.exit("\n".join(breaches(project.resolve())) or None)
