"""What gets shipped: the library's dependencies and exports, and the Python package."""

import os
import re
import shutil
import sys
import sysconfig

import numpy as np
import pytest

from tests.support.harness import BUILD, DIGITS, ROOT, run, succeeded

C_RUNTIME = re.compile(r"linux-vdso|ld-linux|lib(c|m|dl|pthread)\.so")
DECLARED = set(re.findall(r"TERCEL_API [^;(]*?(tercel_\w+)\(", (ROOT / "include/tercel.h").read_text()))


def test_the_library_needs_only_the_c_runtime():
    needed = succeeded(run("ldd", BUILD / "libtercel.so")).splitlines()
    assert needed
    assert [line for line in needed if not C_RUNTIME.search(line)] == []


def test_the_library_exports_its_header_and_never_prints_or_exits():
    def symbols(which):
        lines = succeeded(run("nm", "--dynamic", which, BUILD / "libtercel.so")).splitlines()
        return {line.split()[-1].split("@")[0] for line in lines}

    assert symbols("--defined-only") == DECLARED
    assert not symbols("--undefined-only") & {"abort", "exit", "printf", "puts", "stderr", "stdout", "__assert_fail"}


def test_a_c_program_builds_against_a_moved_installation(tmp_path):
    succeeded(run("cmake", "--install", BUILD, "--prefix", tmp_path / "first"))
    prefix = (tmp_path / "first").rename(tmp_path / "prefix")
    (library,) = prefix.glob("**/libtercel.so.0")
    source, data = ROOT / "examples/digits.c", (DIGITS, DIGITS.with_suffix(".txt"))
    succeeded(run(prefix / "bin/tercel", "inspect", DIGITS))

    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.18)\nproject(user C)\nfind_package(tercel 0.1 REQUIRED)\n"
        f'add_executable(user "{source}")\ntarget_link_libraries(user tercel::tercel)\n'
    )
    succeeded(run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}"))
    succeeded(run("cmake", "--build", tmp_path / "build"))
    assert "360" in succeeded(run(tmp_path / "build/user", *data))

    if not shutil.which("pkg-config"):
        pytest.skip("pkg-config is missing")
    flags = succeeded(run("pkg-config", "--cflags", "--libs", library.parent / "pkgconfig/tercel.pc")).split()
    succeeded(run("cc", source, *flags, f"-Wl,-rpath,{library.parent}", "-o", tmp_path / "user"))
    assert "360" in succeeded(run(tmp_path / "user", *data))


DECLARATIONS = """
#define Py_LIMITED_API 0x030a0000
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <numpy/ndarraytypes.h>
#include <stddef.h>
#include "cpython.h"

#define SAME_FUNCTION(Result, name, ...) Result (*our_##name)(__VA_ARGS__) = name;
PYTHON_FUNCTIONS(SAME_FUNCTION)
#define SAME(ours, theirs) _Static_assert((ours) == (theirs), #ours);
#define SAME_FIELD(ours, theirs) SAME(offsetof(ArrayView, ours), offsetof(PyArrayInterface, theirs))
SAME_FIELD(rank, nd) SAME_FIELD(flags, flags) SAME_FIELD(shape, shape) SAME_FIELD(data, data)
SAME(ARRAY_IS_ROW_MAJOR, NPY_ARRAY_C_CONTIGUOUS) SAME(ARRAY_IS_ALIGNED, NPY_ARRAY_ALIGNED)
SAME(sizeof(FastMethod), sizeof(PyMethodDef)) SAME(offsetof(FastMethod, flags), offsetof(PyMethodDef, ml_flags))
SAME(METHOD_IS_FAST, METH_FASTCALL)
"""


def test_the_package_declares_only_what_the_stable_abi_and_numpy_have():
    folders = (ROOT / "python/native", sysconfig.get_path("include"), np.get_include())
    flags = ["-fsyntax-only", "-Werror", *(f"-I{folder}" for folder in folders)]
    succeeded(run("cc", *flags, "-xc", "-", input=DECLARATIONS))


def check_installed(python, command, folder, **settings):
    """Runs a model from Python and from the command, outside the checkout."""
    program = (
        "import sys, numpy, tercel; assert tercel._native.run_on_arrays; print(tercel.__file__);"
        "print(tercel.InferenceSession(sys.argv[1]).run(None, {'image': numpy.ones((1, 1, 8, 8), 'f4')})[0].sum())"
    )
    place = {"cwd": folder, "env": {**os.environ, "PYTHONPATH": "", "TERCEL_LIBRARY": "", **settings}}
    location, total = succeeded(run(python, "-c", program, DIGITS, **place)).splitlines()
    assert location.startswith(str(folder))
    assert float(total) == pytest.approx(1, abs=1e-5)
    succeeded(run(command, "bench", DIGITS, "--shape=batch=1", "--runs=2", **place))
    if (BUILD / "libtercel_ep.so").exists():
        program = "import ctypes, tercel; ctypes.CDLL(tercel.ep.get_library_path()).CreateEpFactories"
        succeeded(run(python, "-c", program, **place))
        standin = succeeded(run(python, "-c", "import tercel.compat as c; print(c.get_library_dir())", **place)).strip()
        for name in "libonnxruntime.so", "libonnxruntime.so.1":
            succeeded(run(python, "-c", f"import ctypes; ctypes.CDLL('{standin}/{name}').OrtGetApiBase", **place))
    include = succeeded(run(python, "-c", "import tercel; print(tercel.get_include())", **place)).strip()
    assert include.startswith(str(folder))
    assert os.path.isfile(f"{include}/tercel.h")


def check_frozen(environment):
    """A PyInstaller application, made in this virtual environment, runs a model through the Python stand-in."""
    (environment / "app.py").write_text(
        "import sys, numpy, tercel.compat; tercel.compat.install(); import onnxruntime as ort;"
        "print(ort.InferenceSession(sys.argv[1]).run(None, {'image': numpy.ones((1, 1, 8, 8), 'f4')})[0].sum())"
    )
    place = {"cwd": environment, "env": {**os.environ, "PYTHONPATH": "", "TERCEL_LIBRARY": ""}}
    succeeded(run(environment / "bin/pip", "install", "pyinstaller==6.22.3", **place))
    succeeded(run(environment / "bin/pyinstaller", "app.py", timeout=600, **place))
    assert float(succeeded(run(environment / "dist/app/app", DIGITS, **place))) == pytest.approx(1, abs=1e-5)


def test_the_wheel_installs(tmp_path):
    """Unoptimised, which is quicker to build. The next tests build it as users do."""
    pip, site = (sys.executable, "-m", "pip"), tmp_path / "site"
    flags = "--no-build-isolation", "--no-deps", "--config-settings=cmake.build-type=None"
    succeeded(run(*pip, "wheel", *flags, "--wheel-dir", tmp_path, ROOT, timeout=900))
    (wheel,) = tmp_path.glob("tercel-*-cp310-abi3-*.whl")
    succeeded(run(*pip, "install", "--no-deps", "--no-index", "--target", site, wheel))
    check_installed(sys.executable, site / "bin/tercel", tmp_path, PYTHONPATH=str(site))


@pytest.mark.full
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this copy is no git repository")
def test_a_git_url_installs_into_a_clean_environment(tmp_path):
    succeeded(run(sys.executable, "-m", "venv", tmp_path))
    succeeded(run(tmp_path / "bin/pip", "install", f"git+{ROOT.as_uri()}", timeout=1200))
    check_installed(tmp_path / "bin/python", tmp_path / "bin/tercel", tmp_path)


@pytest.mark.full
@pytest.mark.skipif(not (ROOT / ".tools/manylinux").exists(), reason="`make fetch-manylinux` got no compiler")
def test_the_wheel_of_a_release_installs_into_a_clean_environment_and_freezes(tmp_path):
    succeeded(run(sys.executable, ROOT / "tools/release.py", tmp_path / "release", "--parts=wheel", timeout=1200))
    (wheel,) = tmp_path.glob("release/tercel-*-cp310-abi3-manylinux_2_28_x86_64.whl")
    succeeded(run(sys.executable, "-m", "venv", tmp_path))
    succeeded(run(tmp_path / "bin/pip", "install", wheel, env=os.environ | {"PYTHONPATH": ""}))
    binaries = list(tmp_path.glob("lib/*/site-packages/tercel/**/*.so*"))
    paths = re.findall(r"Library r(?:un)?path: \[(.*)\]", succeeded(run("readelf", "--dynamic", *binaries)))
    assert set(paths) == {"$ORIGIN", "$ORIGIN/../.."}
    check_installed(tmp_path / "bin/python", tmp_path / "bin/tercel", tmp_path)
    check_frozen(tmp_path)
