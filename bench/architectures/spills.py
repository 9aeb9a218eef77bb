"""Assembles the kernels of development architectures for any NVIDIA card, and lists those that spill registers."""

import functools
import hashlib
import json
import os
import re
import subprocess
import tempfile
from argparse import Namespace
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.architectures.rank import Case


def _spills(codes: list[str]) -> list[int]:
    """One run of ptxas takes all the kernels, since starting it costs as much as assembling a small one."""
    (architecture,) = re.findall(r"^\.target (\w+)", codes[0], re.MULTILINE)
    with tempfile.TemporaryDirectory() as folder:
        for number, code in enumerate(codes):
            (Path(folder) / f"{number}.ptx").write_text(code.replace(".entry ", f".entry k{number}_"))
        words = ["ptxas", "--verbose", f"--gpu-name={architecture}", *(f"{i}.ptx" for i in range(len(codes)))]
        done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    sizes = dict(re.findall(r"properties for k(\d+)_\w+\n.* (\d+) bytes spill stores", done.stderr))
    return [int(sizes[str(number)]) for number in range(len(codes))]


def spilled_bytes(code: str) -> int:
    """What a thread of the kernel stores in local memory for want of registers, by ptxas."""
    return _spills([code])[0]


def _for_one_group(code: str) -> str:
    """The provider assembles a kernel that spills again, for one group on each SM."""
    return re.sub(r"^(\.reqntid .*\n)(\.minnctapersm .*\n)?", r"\1.minnctapersm 1\n", code, flags=re.MULTILINE)


class Assembled:
    """What earlier runs of the same ptxas found, by the digest of each kernel's code."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.version = subprocess.check_output(["ptxas", "--version"])
        self.spills: dict[str, int] = json.loads(path.read_text()) if path.exists() else {}

    def spilling(self, codes: Iterable[str]) -> dict[str, int]:
        """Those that spill even for one group on each SM, with their bytes."""
        keys = {code: hashlib.sha256(self.version + code.encode()).hexdigest()[:20] for code in codes}
        if new := [code for code, key in keys.items() if key not in self.spills]:
            for code, size in zip(new, _spills(new), strict=True):
                self.spills[keys[code]] = size and spilled_bytes(_for_one_group(code))
        return {code: self.spills[key] for code, key in keys.items() if self.spills[key]}

    def save(self) -> None:
        self.path.write_text(json.dumps(self.spills.copy()))


def _fnv(code: str) -> str:
    return f"{functools.reduce(lambda state, byte: (state ^ byte) * 0x01000193 % 2**32, code.encode(), 0x811C9DC5):08x}"


def kernels_of(tercel: Path, target: str, spilling: Iterable[str], model: Path, *flags: str) -> dict[str, str]:
    """The name of each kernel by its code, on a card whose assembler finds that those given spill."""
    flags += "--code", "--json", "--provider=dry", f"--target={target}", "--cache=off"
    variables = os.environ | {"TERCEL_DRY_SPILLS": ",".join(map(_fnv, spilling))}
    report = json.loads(subprocess.check_output([tercel, "inspect", model, *flags], env=variables))
    return {kernel["code"]: kernel["name"] for part in report["code"]["segments"] for kernel in part["kernels"]}


def _settled_kernels(settings: Namespace, assembled: Assembled, target: str, case: Case) -> tuple[dict[str, str], int]:
    """The kernels that the provider ends with, and how many it has tried and given up."""
    spilling: set[str] = set()
    while True:
        inputs = f"--input={case[2].with_name('inputs.npz')}"
        kernels = kernels_of(settings.tercel, target, spilling, case[2], inputs)
        if not (found := assembled.spilling(kernels).keys() - spilling):
            return kernels, len(spilling - set(kernels))
        spilling |= found


def check(settings: Namespace, chosen: list[Case]) -> bool:
    """True if no kernel spills."""
    spilling, assembled = 0, Assembled(settings.models / "spills.json")
    with ThreadPoolExecutor(settings.at_once or os.cpu_count()) as pool:
        # Every job is queued at once, so that no processor waits for the slowest file of a target.
        jobs = {
            target: pool.map(functools.partial(_settled_kernels, settings, assembled, target), chosen)
            for target in settings.target
        }
        for target in settings.target:
            results = list(jobs[target])
            assembled.save()
            users = {
                code: f"{name} of {case[2].parent.name}"
                for case, (kernels, _) in zip(chosen, results, strict=True)
                for code, name in kernels.items()
            }
            spills = assembled.spilling(users)
            summary = f"{len(users)} kernels of {len(chosen)} files assemble, and {len(spills)} spill"
            print(f"{target}: {summary}, after {sum(count for _, count in results)} gave way", flush=True)
            for place, code in enumerate(sorted(spills, key=lambda code: -spills[code])):
                print(f"{spills[code]:8} bytes: {users[code]}", flush=True)
                if settings.keep:
                    (settings.keep / f"{target} {place} {users[code]}.ptx".replace(" ", "_")).write_text(code)
            spilling += len(spills)
    return not spilling
