"""Builds every file of a release into a folder. `make release` fetches what this needs, and runs it.

All files are made from the source archive, which shows that the archive is whole.
"""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOOLS = ROOT / ".tools"
HEADERS = f"-DONNXRUNTIME_ROOT={TOOLS}/onnxruntime"
MINGW = ["-DCMAKE_SYSTEM_NAME=Windows", f"-DCMAKE_C_COMPILER={TOOLS}/mingw/bin/x86_64-w64-mingw32-gcc"]


def run(*words: object) -> None:
    folders = os.path.dirname(sys.executable), TOOLS / "emscripten/bin", os.environ["PATH"]
    if subprocess.call([*map(str, words)], env=os.environ | {"PATH": os.pathsep.join(map(str, folders))}):
        sys.exit(f"this failed: {' '.join(map(str, words))}")


def manylinux(work: Path) -> list[str]:
    """conda-forge's own specs would put the compiler's folder on the RPATH of every file, so GCC's replace them."""
    compiler = TOOLS / "manylinux/bin/x86_64-conda-linux-gnu-gcc"
    (specs := work.with_suffix(".specs")).write_bytes(subprocess.check_output([compiler, "-dumpspecs"]))
    return [
        f"-DCMAKE_C_COMPILER={compiler}",
        f"-DCMAKE_C_FLAGS=-specs={specs}",
        f"-DZLIB_LIBRARY={TOOLS}/manylinux/lib/libz.a",
        f"-DZLIB_INCLUDE_DIR={TOOLS}/manylinux/include",
    ]


def build_wheel(source: Path, work: Path, target: Path) -> None:
    """auditwheel gives it the tag, or fails if a file needs a newer C library."""
    settings = [f"-Ccmake.define.{setting.removeprefix('-D')}" for setting in (HEADERS, *manylinux(work))]
    run(
        sys.executable, "-m", "build", "--wheel", "--no-isolation", f"-Cbuild-dir={work}", *settings, "-o", work, source
    )
    (wheel,) = work.glob("*.whl")
    run(
        sys.executable, "-m", "auditwheel", "repair", "--plat=manylinux_2_28_x86_64", "--only-plat", "-w", target, wheel
    )


def pack_installation(source: Path, work: Path, archive: Path, form: str, settings: list[str]) -> None:
    run("cmake", "-S", source, "-B", work, "-DCMAKE_INSTALL_LIBDIR=lib", HEADERS, *settings)
    run("cmake", "--build", work, "--target", "products")
    run("cmake", "--install", work, "--strip", "--prefix", work / archive.name)
    shutil.make_archive(str(archive), form, work, archive.name)


def build_linux(source: Path, work: Path, target: Path) -> None:
    pack_installation(source, work, target / f"{source.name}-linux-x86_64", "gztar", manylinux(work))


def build_windows(source: Path, work: Path, target: Path) -> None:
    pack_installation(source, work, target / f"{source.name}-windows-x86_64", "zip", MINGW)


def build_npm(source: Path, work: Path, target: Path) -> None:
    run("emcmake", "cmake", "-S", source / "web", "-B", work)
    run("cmake", "--build", work)
    run("npm", "pack", "--offline", "--silent", "--pack-destination", target, work / "package")


PARTS = {"wheel": build_wheel, "linux": build_linux, "windows": build_windows, "npm": build_npm}


def build_all(parts: list[str], work: Path) -> Path:
    (made := work / "made").mkdir()
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "-o", made, ROOT)
    (archive,) = made.iterdir()
    run("tar", "-xf", archive, "-C", work)
    for part in parts:
        PARTS[part](work / archive.name.removesuffix(".tar.gz"), work / part, made)
    sums = "".join(f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in sorted(made.iterdir()))
    (made / "SHA256SUMS").write_text(sums)
    return made


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    settings = parser.parse_args()
    os.environ.setdefault("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count()))
    with tempfile.TemporaryDirectory() as work:
        shutil.copytree(build_all(settings.parts, Path(work)), settings.folder, dirs_exist_ok=True)
    print((settings.folder / "SHA256SUMS").read_text(), end="")


if __name__ == "__main__":
    main()
