"""Assembles the kernels of development architectures for any NVIDIA card, and lists those that spill registers."""

import hashlib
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


class Assembled:
    """What earlier runs of the same ptxas found, by the digest of each kernel's code."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.version = subprocess.check_output(["ptxas", "--version"])
        self.spills: dict[str, int] = json.loads(path.read_text()) if path.exists() else {}

    def spilled_bytes(self, code: str) -> int:
        key = hashlib.sha256(self.version + code.encode()).hexdigest()[:20]
        if key not in self.spills:
            self.spills[key] = finally_spilled_bytes(code)
        return self.spills[key]

    def save(self) -> None:
        self.path.write_text(json.dumps(self.spills))


def kernels_of(settings: Namespace, case: Case, target: str) -> dict[str, str]:
    """The name of each kernel, by its code."""
    words = [settings.tercel, "inspect", case[2], f"--input={case[2].with_name('inputs.npz')}", "--code", "--json"]
    report = json.loads(subprocess.check_output([*words, "--provider=dry", f"--target={target}", "--cache=off"]))
    return {kernel["code"]: kernel["name"] for part in report["code"]["segments"] for kernel in part["kernels"]}


def check(settings: Namespace, chosen: list[Case]) -> bool:
    """True if no kernel spills."""
    spilling, assembled = 0, Assembled(settings.models / "spills.json")
    with ThreadPoolExecutor(settings.at_once or os.cpu_count()) as pool:
        for target in settings.target:
            jobs = [pool.submit(kernels_of, settings, case, target) for case in chosen]
            users = defaultdict(list)
            for case, job in zip(chosen, jobs, strict=True):
                for code, name in job.result().items():
                    users[code].append(f"{name} of {case[2].parent.name}")
            sizes = pool.map(assembled.spilled_bytes, users)
            spills = {code: size for code, size in zip(users, sizes, strict=True) if size}
            assembled.save()
            print(f"{target}: {len(users)} kernels of {len(chosen)} files assemble, and {len(spills)} spill")
            for place, code in enumerate(sorted(spills, key=lambda code: -spills[code])):
                print(f"{spills[code]:8} bytes: {users[code][0]}", flush=True)
                if settings.keep:
                    (settings.keep / f"{target} {place} {users[code][0]}.ptx".replace(" ", "_")).write_text(code)
            spilling += len(spills)
    return not spilling
