"""python -m bench: the benchmark's command line."""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.compare import Comparison, obtain
from bench.flags import add_session_flags, list_of
from bench.report import chart, table
from bench.rows import GROUPS, ROWS
from bench.studies import agreement, cpu, float8, quantized, startup, streaming
from bench.subject import NATIVE
from bench.workers import PEERS, TORCH_PEERS, installed_peers
from zoo import export, seeding
from zoo.models import EXPORTERS, MODELS
from zoo.reference import ERROR_BOUNDS

ROOT = Path(__file__).parent.parent
LATENCY_PARTS = ("tails", "paced", "background", "idle", "shapes", "threads", "memory", "exhaustion")
CONTROL_PARTS = ("lstm", "sweep", "loops", "detectors", "lengths", "cpu")


def _add_stripped_flag(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--stripped", type=Path, metavar="DIR", help="fill the stripped models there instead of exporting")


def _add_generate_flags(parser: argparse.ArgumentParser) -> None:
    add_session_flags(parser)
    _add_stripped_flag(parser)
    add = parser.add_argument
    add("--tokens", type=int, default=256, help="in each generation")
    add("--profile", action="store_true", help="add each kernel's time to the JSON")
    add("--rounds", type=int, default=5, help="timed generations")
    add("--peers", type=list_of(TORCH_PEERS), default="graph", help=f"none, or of {', '.join(TORCH_PEERS)}")


def _add_tokens_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="+", metavar="MODEL", help="a folder, or seeded: llama-1b, qwen-600m-q4, llama-8b, llama-8b-q4")
    add("--provider", default="cuda", help="Tercel's; onnxruntime-genai takes CUDA unless this is cpu")
    add("--option", action="append", default=[], metavar="KEY=VALUE", help="an option of the library")
    add("--prompts", type=int, nargs="+", default=[128, 2048], help="their lengths; the batch takes the first")
    add("--tokens", type=int, default=256, help="in each answer")
    add("--context", type=int, default=4096, help="the capacity of the cache")
    add("--batch", type=int, default=16, help="concurrent requests")
    add("--rounds", type=int, default=3, help="timed generations")
    add("--runtimes", type=list_of(("tercel", "genai")), default="tercel,genai", help="which to time")
    add("--no-peer-graph", action="store_true", help="run onnxruntime-genai without CUDA graphs, which is its default")
    add("--greedy", action="store_true", help="leave out the row for sampling")
    add("--profile", action="store_true", help="list the kernels of a token, with their times")
    add("--json", type=Path, metavar="FILE", help="write the figures there")


def _add_latency_flags(parser: argparse.ArgumentParser) -> None:
    add_session_flags(parser)
    _add_stripped_flag(parser)
    add = parser.add_argument
    add("--parts", type=list_of(LATENCY_PARTS), default=",".join(LATENCY_PARTS), help="which to run")
    add("--scale", type=float, default=1, help="multiplies every count, and the time spent idle")
    add("--timeout", type=float, default=120, help="seconds for each part")


def _add_control_flags(parser: argparse.ArgumentParser) -> None:
    add_session_flags(parser)
    add = parser.add_argument
    add("--parts", type=list_of(CONTROL_PARTS), default=",".join(CONTROL_PARTS), help="which to run")
    add("--seconds", type=float, default=0.2, help="of each timing, warm-up included")
    add("--lengths", type=int, default=1000, help="new lengths for each model")
    add("--export", action="store_true", help="only export the detectors, which takes longer than timing them")


def _add_tercel_flags(parser: argparse.ArgumentParser, precisions: str) -> None:
    add_session_flags(parser)
    add = parser.add_argument
    add("--tercel", type=Path, default=ROOT / "build/tercel", help="the command, with its library beside it")
    add("--check", type=list_of(ERROR_BOUNDS), default=precisions, help="precisions to check besides any timed one")
    add("--timeout", type=float, default=60, help="seconds for each step of Tercel's")


def _add_check_flags(parser: argparse.ArgumentParser) -> None:
    _add_tercel_flags(parser, "fp32,fp16")
    parser.add_argument("stripped", type=Path, help="a folder of stripped models")
    parser.add_argument("--only", type=list_of(), default="*", help="which of them, with wildcards")
    parser.add_argument("--jobs", type=int, default=0, help="models at a time; 0 is one for each processor")


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    _add_stripped_flag(parser)
    _add_tercel_flags(parser, "none")
    add = parser.add_argument
    add("--rows", type=list_of(), default="suite", help=f"with wildcards, of {', '.join([*GROUPS, *ROWS])}")
    add(
        "--peers",
        type=list_of(PEERS),
        default=argparse.SUPPRESS,
        help=f"none, or of {', '.join(PEERS)} (default: those installed)",
    )
    add("--target", type=list_of(), default=NATIVE, help="cards to compile for, such as native,sm_86,sm_75")
    add("--precision", choices=ERROR_BOUNDS, default="fp16", help="of the timed models")
    add("--tune", type=float, default=0, metavar="SECONDS", help="also time the first target, tuned for so long a row")
    add("--seconds", type=float, default=0.24, help="of each timing, warm-up included")
    add("--runs", type=int, default=20000, help="the most in one timing; 0 only checks")
    add("--at-once", type=int, default=0, help="models kept on the card at a time; 0 is one for each processor")
    add("--profile", action="store_true", help="add each kernel's time to the JSON")
    add("--peer-timeout", type=float, default=120, help="seconds for each step of a peer")


def _add_quantized_flags(parser: argparse.ArgumentParser) -> None:
    _add_tercel_flags(parser, "fp16")
    _add_stripped_flag(parser)
    add = parser.add_argument
    add("--profile", action="store_true", help="add each kernel's time to the JSON, for one layer of a decoder")
    add("--rows", type=list_of(), default="*", help="with wildcards, of linear-*, token-*, prefill-*, resnet50-*")
    add("--decoder", choices=quantized.SIZES, default="7b", help="the sizes of the decoder and the linear layers")
    add("--target", type=list_of(), default=NATIVE, help="cards to compile for")
    add("--runs", type=int, default=30, help="timed runs")


def _add_encoders_flags(parser: argparse.ArgumentParser) -> None:
    add_session_flags(parser)
    add = parser.add_argument
    add("--count", type=int, default=40, help="of sizes")
    add("--seed", type=int, default=0, help="of the first size; the others have the following seeds")
    add("--seconds", type=float, default=0.02, help="of each timing, warm-up included")
    add("--against", type=Path, metavar="FILE", help="what --json wrote for another build")


def _add_float8_flags(parser: argparse.ArgumentParser) -> None:
    _add_tercel_flags(parser, "fp16")
    add = parser.add_argument
    add("--rows", type=list_of(("gemm", "decoder")), default="gemm,decoder", help="the first needs PyTorch")
    add("--size", type=int, default=4096, help="M, N and K of the GEMM")
    add("--decoder", choices=quantized.SIZES, default="7b", help="the sizes of the decoder's layers")
    add("--layers", type=int, default=2, help="of the decoder")
    add("--tokens", type=int, default=2048, help="of its prompt")
    add("--runs", type=int, default=200, help="timed runs of the GEMM, and four times those of the decoder")
    add("--keep", type=Path, metavar="FOLDER", help="leave the models there")


def _add_streaming_flags(parser: argparse.ArgumentParser) -> None:
    _add_tercel_flags(parser, "fp16")
    add = parser.add_argument
    add("--rows", type=list_of(streaming.TOKENS), default="token,prefill", help="one token, or a prompt of 512")
    add("--decoder", choices=quantized.SIZES, default="7b", help="the sizes of the decoder's layers")
    add("--layers", type=int, default=8, help="of the decoder")
    add("--rate", type=float, default=25, help="GB/s from the host, where the provider is not cuda and cannot say")
    add("--runs", type=int, default=10, help="timed runs")


def _add_startup_flags(parser: argparse.ArgumentParser) -> None:
    add_session_flags(parser)
    _add_stripped_flag(parser)
    add = parser.add_argument
    add("--tercel", type=Path, default=ROOT / "build/tercel", help="the command that writes the engines")
    add("--timeout", type=float, default=30, help="seconds for each start")
    add("--rows", type=list_of(), default="resnet50,bert", help="the models, as for `run`")
    add("--gigabytes", type=float, default=6, help="of the model whose loading is watched; 0 leaves it out")
    add("--torch-compile", action="store_true", help="time torch.compile too")


def _add_cpu_flags(parser: argparse.ArgumentParser) -> None:
    _add_stripped_flag(parser)
    add = parser.add_argument
    add("--rows", type=list_of(), default="*", help=f"with wildcards, of {', '.join(cpu.ROWS)}")
    add("--architectures", type=Path, metavar="DIR", help="time those stripped there instead, in several types")
    add("--batch", type=int, default=1, help="of the architectures whose batch is open")
    add("--avx2", action="store_true", help="hide later extensions from both runtimes; needs Linux and a C compiler")
    add("--threads", type=int, nargs="+", default=[1, 2], help="the numbers of threads to time")
    add("--seconds", type=float, default=2, help="of each timing, for both runtimes together")
    add("--no-memory", action="store_true", help="leave out the peak memory, which needs Linux")
    add("--option", action="append", default=[], metavar="KEY=VALUE", help="an option of the library")
    add("--json", type=Path, metavar="FILE", help="write the figures there")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description="Checks and times Tercel beside its peers.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
        sub.add_argument("--models", type=Path, default=ROOT / ".tools/models", help="where models are kept")
        sub.add_argument("--exporter", choices=EXPORTERS, default=EXPORTERS[0], help="which of PyTorch's exporters")
        return sub

    _add_run_flags(command("run", "check and time Tercel and the peers"))
    _add_check_flags(command("check", "fill stripped models and check Tercel against ONNX Runtime on each"))
    _add_generate_flags(command("generate", "check and time greedy generation with a cache that grows in place"))
    _add_tokens_flags(command("tokens", "time language models beside onnxruntime-genai"))
    _add_latency_flags(command("latency", "measure how steady latency and memory are"))
    _add_control_flags(command("control", "time recurrent layers, loops and detectors beside cuDNN and ONNX Runtime"))
    _add_encoders_flags(command("encoders", "profile a transformer layer at many sizes, and list the slow kernels"))
    _add_quantized_flags(command("quantized", "check and time 4-bit and 8-bit models beside float16"))
    _add_float8_flags(command("float8", "time float8 beside cuBLASLt and float16"))
    _add_streaming_flags(command("streaming", "check and time a model of twice its memory budget"))
    _add_startup_flags(command("startup", "time the first result from ONNX, the kernel cache and engines"))
    _add_cpu_flags(command("cpu", "time whole models on the CPU beside ONNX Runtime, and compare their peak memory"))
    report = commands.add_parser("report", help="print the results of `run` as Markdown, and draw them")
    report.add_argument("results", type=Path, nargs="+", help="JSON files; a later one replaces the rows that it has")
    report.add_argument("--svg", type=Path, metavar="FILE", help="write a chart of the models' rows there")
    make = command("make", "export models as cases for `tercel test`")
    strip = command("strip", "write models without their large weights")
    for sub in (make, strip):
        sub.add_argument("names", type=list_of(MODELS), help=f"of {', '.join(MODELS)}")
    strip.add_argument("stripped", type=Path, help="the folder to write to")
    strip.add_argument("--keep-weights", action="store_true", help="keep them, rounded to float16")
    fill = command("fill", "give stripped models seeded weights, as cases for `tercel test`")
    fill.add_argument("files", type=Path, nargs="+")
    return parser


def _report(settings: argparse.Namespace) -> None:
    rows = list(
        {row["name"]: row for file in settings.results for row in json.loads(file.read_text())["rows"]}.values()
    )
    print(table.markdown(rows))
    if settings.svg:
        settings.svg.write_text(chart.svg(rows))


def main() -> int:
    parser = _parser()
    settings = parser.parse_args()
    if "tercel" in settings and not settings.tercel.is_file():
        parser.error(f"{settings.tercel} is missing: run `make` first")
    if settings.command == "check":
        return 0 if agreement.run(settings) else 1
    if settings.command == "quantized":
        return 0 if quantized.run(settings) else 1
    if settings.command == "float8":
        return 0 if float8.run(settings) else 1
    if settings.command == "streaming":
        return 0 if streaming.run(settings) else 1
    if settings.command == "startup":
        return 0 if startup.run(settings) else 1
    if settings.command == "report":
        _report(settings)
        return 0
    if settings.command == "run":
        settings.peers = settings.peers if "peers" in settings else installed_peers(settings.provider)
        try:
            comparison = Comparison(settings)
        except ValueError as error:
            parser.error(str(error))
        return 0 if comparison.run() else 1
    sys.path.insert(0, str(ROOT / "python"))  # the checkout's package, which loads the checkout's library
    if settings.command == "generate":
        from bench.studies import generation

        return 0 if generation.run(settings, obtain(settings, generation.MODEL)) else 1
    if settings.command == "tokens":
        from bench.studies import tokens

        tokens.run(settings)
        return 0
    if settings.command == "cpu":
        cpu.run(settings)
        return 0
    if settings.command == "latency":
        from bench.studies import latency

        return 0 if latency.run(settings) else 1
    if settings.command == "control":
        from bench.studies import control

        return 0 if control.run(settings) else 1
    if settings.command == "encoders":
        from bench.studies import encoders

        return 0 if encoders.run(settings) else 1
    if settings.command == "fill":
        with ThreadPoolExecutor() as pool:
            print(*pool.map(lambda file: seeding.fill_case(file, settings.models / "filled"), settings.files), sep="\n")
        return 0
    for model in (MODELS[name] for name in settings.names):
        path = export.make(model, settings.exporter, settings.models)
        if settings.command == "strip":
            seeding.strip(model, path, settings.stripped / f"{path.parent.name}.npz", settings.keep_weights)
        print(path)
    return 0


if __name__ == "__main__":
    sys.exit(main())
