"""Assembles the kernels of development architectures for any NVIDIA card, and lists those that spill registers."""

import json
import os
import re
import subprocess
import tempfile
from argparse import Namespace
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.architectures.rank import Case


def spilled_bytes(code: str) -> int:
    """What a thread of the kernel stores in local memory for want of registers, by ptxas."""
    (architecture,) = re.findall(r"^\.target (\w+)", code, re.MULTILINE)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "kernel.ptx").write_text(code)
        words = ["ptxas", "--verbose", f"--gpu-name={architecture}", "kernel.ptx"]
        done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return max(map(int, re.findall(r"(\d+) bytes spill stores", done.stderr)))


def finally_spilled_bytes(code: str) -> int:
    """The provider assembles a kernel that spills again, for one group on each SM."""
    unbounded = re.sub(r"^(\.reqntid .*\n)(\.minnctapersm .*\n)?", r"\1.minnctapersm 1\n", code, flags=re.MULTILINE)
    return spilled_bytes(code) and spilled_bytes(unbounded)


def kernels_of(settings: Namespace, case: Case, target: str) -> dict[str, str]:
    """The name of each kernel, by its code."""
    words = [settings.tercel, "inspect", case[2], f"--input={case[2].with_name('inputs.npz')}", "--code", "--json"]
    report = json.loads(subprocess.check_output([*words, "--provider=dry", f"--target={target}", "--cache=off"]))
    return {kernel["code"]: kernel["name"] for part in report["code"]["segments"] for kernel in part["kernels"]}


def check(settings: Namespace, chosen: list[Case]) -> bool:
    """True if no kernel spills."""
    spilling = 0
    with ThreadPoolExecutor(settings.at_once or os.cpu_count()) as pool:
        for target in settings.target:
            jobs = [pool.submit(kernels_of, settings, case, target) for case in chosen]
            users = defaultdict(list)
            for case, job in zip(chosen, jobs, strict=True):
                for code, name in job.result().items():
                    users[code].append(f"{name} of {case[2].parent.name}")
            spills = {
                code: size for code, size in zip(users, pool.map(finally_spilled_bytes, users), strict=True) if size
            }
            print(f"{target}: {len(users)} kernels of {len(chosen)} files assemble, and {len(spills)} spill")
            for code in sorted(spills, key=lambda code: -spills[code]):
                print(f"{spills[code]:8} bytes: {users[code][0]}", flush=True)
                if settings.keep:
                    (settings.keep / f"{target} {users[code][0]}.ptx".replace(" ", "_")).write_text(code)
            spilling += len(spills)
    return not spilling
