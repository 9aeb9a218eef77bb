"""Cross builds: for Windows, run under Wine, and for aarch64 Linux, run under qemu."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.frontends.test_packaging import DECLARED
from tests.support.conformance import CASES, DATA, KNOWN_FAILURES
from tests.support.harness import (
    DIGITS,
    ROOT,
    Case,
    assert_refused,
    build_once,
    node,
    require,
    run,
    save,
    succeeded,
    tercel,
)
from tests.support.nibbles import nibble_product

MINGW = "x86_64-w64-mingw32-gcc"
ARM = "aarch64-linux-gnu-gcc"
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
UNIT_TESTS = ["test_pool", "test_cpu_operations", "test_session_interface", "test_session_guards"]
os.environ["PATH"] += os.pathsep + str(ROOT / ".tools/mingw/bin")


def unit_tests(config):
    return UNIT_TESTS + ["test_cpu_products", "test_cpu_indexing"] * config.getoption("--full")


def cross_build(config, name, system, compiler, *settings):
    """Optimised only with --full."""
    require(compiler)
    settings += ("CMAKE_BUILD_TYPE=Release",) * config.getoption("--full")
    settings = [f"CMAKE_SYSTEM_NAME={system}", f"CMAKE_C_COMPILER={compiler}", "TERCEL_WERROR=ON", *settings]
    return build_once(name, [*settings, "TERCEL_TESTS=ON"], ["products", *unit_tests(config)])


@pytest.fixture(scope="module")
def windows(pytestconfig):
    return cross_build(pytestconfig, "windows", "Windows", MINGW)


@pytest.fixture(scope="module")
def wine(windows):
    require("wine", "wineserver")
    settings = {"WINEPREFIX": str(windows / "wine"), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": "mscoree,mshtml="}
    environment = {**os.environ, **settings, "LC_ALL": "C.UTF-8"}
    # Otherwise each command would start Wine's services, which hold its pipes open for seconds after it has ended.
    detached = {"env": environment, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "timeout": 600}
    Path(settings["WINEPREFIX"]).mkdir(exist_ok=True)
    subprocess.run(["wineserver", "--persistent=20"], **detached)  # which fails if another worker has started it
    subprocess.run(["wine", "wineboot"], check=True, **detached)
    return lambda program, *words, cwd=windows: run(
        "wine", windows / f"{program}.exe", *words, env=environment, cwd=cwd
    )


@pytest.fixture(scope="module")
def qemu(pytestconfig):
    require(QEMU[0])
    built = cross_build(pytestconfig, "aarch64", "Linux", ARM, "CMAKE_SYSTEM_PROCESSOR=aarch64")
    return lambda program, *words, cwd=built: run(*QEMU, built / program, *words, cwd=cwd)


def check_unit_tests(emulate, config):
    for name in unit_tests(config):
        assert succeeded(emulate(name)).endswith(" 0 failed\n")


def check_kernels(emulate):
    for op, size in {
        "Linear": "37x70x129",
        "Conv": "1x9x14x13x20x3",
        "Attention": "1x2x50x24",
        "Softmax": "5x99",
    }.items():
        flags = ["--op", op, "--size", size, "--types=fp32,fp16", "--runs=1", "--warmup=0", "--provider=cpu"]
        assert "PASSED" in succeeded(emulate("tercel", "bench", *flags))


def check_conformance(emulate, config):
    """Without --full, an eighth of the cases. The batches fit a Windows command line."""
    cases = [case for case in CASES if case not in KNOWN_FAILURES][:: 1 if config.getoption("--full") else 8]
    for first in range(0, len(cases), 250):
        batch = cases[first : first + 250]
        assert succeeded(emulate("tercel", "test", *batch, cwd=DATA)).endswith(f"{len(batch)} passed, 0 failed\n")


def check_files(emulate, folder):
    """External data and engines, under names with spaces and letters from beyond ASCII."""
    x, w = np.random.default_rng(0).standard_normal((2, 48, 48), np.float32)
    case = Case([node("MatMul", ["x", "w"], ["y"])], {"x": x}, {"y": x @ w}, {"w": w})
    model = save(case.model(), folder / "größe 模型/m.onnx", save_as_external_data=True, location="größe.bin")
    np.savez_compressed(folder / "größe 模型/x.npz", x=x)
    succeeded(tercel("compile", model, "--portable", "--output", folder / "native.tercel"))
    succeeded(emulate("tercel", "compile", "größe 模型/m.onnx", "--portable", "-o", "ü.tercel", cwd=folder))
    succeeded(emulate("tercel", "compile", "native.tercel", "--portable", "-o", "ü.tercel", cwd=folder))
    assert_refused(emulate("tercel", "compile", "ü.tercel", "-o", "./ü.tercel", cwd=folder), "would replace")
    assert (folder / "ü.tercel").read_bytes() == (folder / "native.tercel").read_bytes()
    succeeded(emulate("tercel", "run", "ü.tercel", "--input=x=größe 模型/x.npz", "--output-dir=ö", cwd=folder))
    np.testing.assert_allclose(np.load(folder / "ö/y.npy"), x @ w, atol=1e-4)
    assert_refused(emulate("tercel", "run", "ü.tercel", "--provider=cuda", cwd=folder), "no NVIDIA driver")


@pytest.mark.parametrize("sizes", [(1, 4400, 32), (7, 203, 16)])
def test_arm_multiplies_nibbles_by_bytes(qemu, sizes, tmp_path):
    call, expected = nibble_product(*sizes, level=4, is_quantized=True)
    call.write(tmp_path, False, [expected])
    succeeded(qemu("tercel", "test", tmp_path, "--provider=cpu", "--rtol=1e-4", "--atol=2e-5"))


@pytest.mark.parametrize("platform", ["wine", "qemu"])
def test_under_emulation(platform, request, tmp_path):
    emulate = request.getfixturevalue(platform)
    check_unit_tests(emulate, request.config)
    check_kernels(emulate)
    check_conformance(emulate, request.config)
    check_files(emulate, tmp_path)


def test_the_dll_stands_alone(windows):
    library = (windows / "libtercel.dll").read_bytes()
    assert not re.search(rb"lib(gcc|winpthread)[\w-]*\.dll", library)
    assert set(re.findall(r"tercel_\w+", (windows / "tercel.def").read_text())) == DECLARED


def test_the_import_library_serves_microsofts_abi(windows, wine, tmp_path):
    """With LLVM's versions of Microsoft's compiler and linker, and no C runtime."""
    require("clang", "lld-link")
    (tmp_path / "user.c").write_text(
        "#include <tercel.h>\nint start(void) { return *tercel_type_name(TERCEL_BOOL); }\n"
    )
    flags = ["--target=x86_64-pc-windows-msvc", "-ffreestanding", f"-I{ROOT / 'include'}"]
    succeeded(run("clang", *flags, "-c", "user.c", "-o", "user.obj", cwd=tmp_path))
    flags = ["/entry:start", "/subsystem:console", f"/out:{windows / 'user.exe'}"]
    succeeded(run("lld-link", *flags, "user.obj", windows / "tercel.lib", cwd=tmp_path))
    assert wine("user").returncode == ord("b")


def test_the_plugin_runs_in_onnx_runtime_for_windows(windows, wine, tmp_path):
    headers = next((ROOT / ".tools/onnxruntime/").glob("**/onnxruntime_c_api.h"), None)
    flags = ["--no-deps", "--only-binary=:all:", "--platform=win_amd64", "--dest", tmp_path]
    fetched = run(sys.executable, "-m", "pip", "download", *flags, f"onnxruntime=={onnxruntime.__version__}")
    if fetched.returncode or not headers:
        pytest.skip("ONNX Runtime's headers or its wheel for Windows could not be fetched")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        (windows / "onnxruntime.dll").write_bytes(wheel.read("onnxruntime/capi/onnxruntime.dll"))
    shutil.copy(DIGITS, windows)
    succeeded(
        run(MINGW, f"-I{headers.parent}", ROOT / "tests/backends/plugin_host.c", "-o", windows / "plugin_host.exe")
    )
    printed = succeeded(wine("plugin_host", onnx.load(DIGITS).graph.output[0].name))
    image = np.arange(64, dtype=np.float32).reshape(1, 1, 8, 8) / 64
    (expected,) = onnxruntime.InferenceSession(DIGITS).run(None, {"image": image})
    np.testing.assert_allclose(np.array(printed.split(), float), expected[0], atol=1e-5)
