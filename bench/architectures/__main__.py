"""python -m bench.architectures: its command line."""

import argparse
import json
import sys
from pathlib import Path

from bench.architectures import headline, new_shapes, report
from bench.flags import add_session_flags, list_of
from bench.report import table
from bench.subject import NATIVE
from bench.timing import Result
from bench.workers import ROOT
from zoo import seeding
from zoo.architectures import files
from zoo.architectures.table import Architecture, select
from zoo.models import EXPORTERS

IMAGINED_DEVICES = ",".join(f"{tier}_{size}" for tier in ("plain", "khr") for size in (8, 16, 32, 64)) + ",nv2_32"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.architectures")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str, rows: str = "development", folder: str = "zoo") -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
        sub.add_argument(
            "--rows", type=list_of(), default=rows, help="set-aside, development, all, or names with wildcards"
        )
        sub.add_argument("--models", type=Path, default=ROOT / ".tools" / folder, help="where the files are kept")
        return sub

    run = command("run", "export, check and time Tercel and the peers", "set-aside", "zoo-timed")
    shapes = command("shapes", "time session.run with a new shape on every call", "dbnet,crnn,mpnet", "zoo-shapes")
    make = command("make", "export development models")
    check = command("check", "compare development models with ONNX Runtime on the CPU")
    rank = command("rank", "profile development models, and rank the time lost by kind of kernel")
    vulkan = command("vulkan", "time development models on Vulkan, beside CUDA's kernels for sm_86")
    spills = command("spills", "assemble the kernels of development models, and list those that spill registers")
    shaders = command("shaders", "validate the SPIR-V of development models, and compile it in AMD's compiler")
    add = shaders.add_argument
    add("--target", type=list_of(), default=IMAGINED_DEVICES, help="tiers and subgroup sizes to validate")
    add("--radv", type=list_of(), default=[], help="AMD's families with their tiers, such as navi21:plain,navi31:khr")
    add("--build", type=Path, default=ROOT / "build", help="where print-spirv and compile-spirv are")
    add("--validator", type=Path, default=ROOT / ".tools/vulkan/bin/spirv-val", help="the command")
    add("--at-once", type=int, default=0, help="jobs at a time; 0 is one for each processor")
    add = spills.add_argument
    add("--target", type=list_of(), default="sm_75,sm_86,sm_89,sm_100,sm_120,sm_121", help="cards to compile for")
    add("--tercel", type=Path, default=ROOT / "build/tercel", help="the command")
    add("--at-once", type=int, default=0, help="jobs at a time; 0 is one for each processor")
    add("--keep", type=Path, metavar="FOLDER", help="write the kernels that spill there")
    add = run.add_argument
    add("--columns", type=list_of(headline.COLUMNS), default=",".join(headline.COLUMNS), help="what to measure")
    shapes.add_argument("--calls", type=int, default=20, help="shapes to time, after as many others")
    for add in (run.add_argument, shapes.add_argument):
        add("--limit", type=float, default=3600, help="seconds, after which what is unfinished is marked as missing")
        add("--at-once", type=int, default=0, help="jobs at a time; 0 is one for each processor")
    make.add_argument("--exporter", choices=EXPORTERS, help="in place of each row's own")
    rank.add_argument("--kernels", type=int, default=0, help="list so many of each model's worst kernels")
    for sub in (run, make):
        sub.add_argument("--layers", type=int, default=0, help="cut stacks of equal blocks to so many; 0 keeps all")
    for sub in (run, rank, vulkan):
        sub.add_argument("--seconds", type=float, default=0.08, help="of each timing, warm-up included")
    for sub in (run, shapes, check, rank, vulkan):
        add_session_flags(sub)
    for sub in (check, rank, vulkan):
        sub.add_argument("--target", type=list_of(), default=NATIVE, help="cards to compile for, such as native,sm_86")
    for sub in (make, check, rank, vulkan, spills, shaders):
        sub.add_argument("--files", type=list_of(files.TYPES), default="f32,f16", help="which of each model's files")
        sub.add_argument("--stripped", type=Path, metavar="DIR", help="a folder of the models without their weights")
    printer = commands.add_parser("report", help="print the results of `run` as Markdown")
    printer.add_argument("results", type=Path, nargs="+", help="JSON files; a later one replaces what it measured")
    return parser


def _make(settings: argparse.Namespace, rows: list[Architecture]) -> None:
    from zoo.architectures import build, export

    for row in rows:
        network = build.seeded(row, "cpu", settings.layers)
        for file in sorted(settings.files, reverse=True):
            network = build.halve(network) if file == "f16" else network
            facts = export.export(row, network, file, settings.models, settings.exporter)
            path = files.model_path(settings.models, row.name, file)
            if settings.stripped:
                seeding.strip_seeded(path, settings.stripped / f"{path.parent.name}.npz")
            print(path, *facts.values(), flush=True)


def _merged(paths: list[Path]) -> Result:
    rows: Result = {}
    for path in paths:
        for name, row in json.loads(path.read_text())["rows"].items():
            known = rows.setdefault(name, {})
            known |= {
                column: result for column, result in row.items() if "failure" not in result or column not in known
            }
    return rows


def main() -> int:
    parser = _parser()
    settings = parser.parse_args()
    if settings.command == "report":
        print(report.text(_merged(settings.results), table.piped))
        return 0
    sys.path.insert(0, str(ROOT / "python"))  # the checkout's package, which loads the checkout's library
    try:
        rows = select(settings.rows, for_development=settings.command not in ("run", "shapes"))
    except ValueError as error:
        parser.error(str(error))
    if settings.command == "make":
        _make(settings, rows)
        return 0
    if settings.command == "run":
        results = headline.run(settings, rows)
        print(report.text(results, table.aligned))
        return int(report.failed(results))
    if settings.command == "shapes":
        return 0 if new_shapes.run(settings, rows) else 1
    from bench.architectures import rank, shaders, spills, vulkan

    if not (cases := rank.cases(settings, rows)):
        parser.error(f"{settings.models} holds none of these models: `make` them, or give --stripped")
    commands = {"check": rank.check, "rank": rank.rank, "vulkan": vulkan.compare}
    commands |= {"spills": spills.check, "shaders": shaders.check}
    return int(not commands[settings.command](settings, cases))


if __name__ == "__main__":
    sys.exit(main())
