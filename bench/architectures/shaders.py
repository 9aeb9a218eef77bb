"""Validates the SPIR-V of development architectures at each subgroup size, and has AMD's compiler compile it."""

import hashlib
import os
import re
import subprocess
import tempfile
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from bench.architectures.rank import Case


def _shapes(case: Case) -> str:
    with np.load(case[2].with_name("inputs.npz")) as inputs:
        return ",".join(f"{name}:{'x'.join(map(str, array.shape))}" for name, array in inputs.items() if array.ndim)


def _invalid_modules(settings: Namespace, target: str, seen: set[bytes], case: Case) -> list[str]:
    """The faults of the modules whose digests are not among those `seen`, to which they are added."""
    with tempfile.TemporaryDirectory() as folder:
        words = [settings.build / "print-spirv", case[2], f"{folder}/", target, "fp32", _shapes(case)]
        printed = subprocess.run(words, capture_output=True, text=True)
        faults = [printed.stderr] if printed.returncode or not printed.stdout else []
        for module in map(Path, printed.stdout.splitlines()):
            if (digest := hashlib.sha256(module.read_bytes()).digest()) in seen:
                continue
            seen.add(digest)
            words = [settings.validator, "--target-env", "vulkan1.3", module]
            if (done := subprocess.run(words, capture_output=True, text=True)).returncode:
                faults.append(f"{module.stem}: {done.stderr}")
    return [f"{case[2].parent.name}: {fault.strip()}" for fault in faults]


def _spills_in_radv(settings: Namespace, device: str, case: Case) -> list[tuple[int, str]] | str:
    """How many vector registers each kernel spills, or else the failure. RADV's null device needs no card."""
    family, _, tier = device.partition(":")
    variables = {"RADV_FORCE_FAMILY": family, "MESA_SHADER_CACHE_DISABLE": "true"}
    words = [settings.build / "compile-spirv", case[2], tier or "plain", "fp32", _shapes(case)]
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | variables)
    if done.returncode or "RADV" not in done.stdout:
        return f"{case[2].parent.name}: status {done.returncode}, {done.stdout.strip()} {done.stderr[-300:].strip()}"
    found = re.findall(r"^(\w+) spills (\d+)$", done.stdout, re.MULTILINE)
    return [(int(count), f"{name} of {case[2].parent.name}") for name, count in found]


def check(settings: Namespace, chosen: list[Case]) -> bool:
    """True if every module is valid and compiles."""
    is_right = True
    with ThreadPoolExecutor(settings.at_once or os.cpu_count()) as pool:
        for target in settings.target:
            seen: set[bytes] = set()
            found = pool.map(partial(_invalid_modules, settings, target, seen), chosen)
            faults = [fault for each in found for fault in each]
            print(f"{target}: {len(seen)} modules of {len(chosen)} files, {len(faults)} faults", *faults, sep="\n")
            is_right &= not faults
        for device in settings.radv:
            results = list(pool.map(partial(_spills_in_radv, settings, device), chosen))
            faults = [result for result in results if isinstance(result, str)]
            kernels = sorted(kernel for result in results if isinstance(result, list) for kernel in result)
            spills = [f"{count:8} registers: {name}" for count, name in reversed(kernels) if count]
            summary = f"{len(kernels)} kernels compile, {len(spills)} spill, and {len(faults)} files fail"
            print(f"{device}: {summary}", *faults, *spills, sep="\n", flush=True)
            is_right &= not faults
    return is_right
