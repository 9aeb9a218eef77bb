"""The commands `tercel chat` and `tercel serve`."""

import argparse
import contextlib
import ctypes
import io
import ipaddress
import os
import socket
import sys
from collections.abc import Sequence
from typing import Any

from .._library import Error, InvalidArgument, library
from .extra import chat_extra
from .model import LanguageModel

COMMANDS = ("chat", "serve")
_OPTIONS = ("provider", "device", "precision", "threads", "context_length", "max_batch", "memory_budget")
_SAMPLING = {"temperature": float, "top_k": int, "top_p": float, "min_p": float, "repetition_penalty": float}
_ESCAPE_LINES = 1


def printable(text: str) -> str:
    """Spells out what a terminal would obey, but keeps line feeds and tabs."""

    def escaped(piece: str) -> str:
        data = piece.replace("\0", "\\x00").encode(errors="backslashreplace")
        buffer = ctypes.create_string_buffer(library.tercel_escape(data, _ESCAPE_LINES, None, 0) + 1)
        library.tercel_escape(data, _ESCAPE_LINES, buffer, len(buffer))
        return buffer.value.decode()

    return "\t".join(map(escaped, text.split("\t")))


def _note(message: object) -> None:
    print(f"tercel: {printable(str(message))}", file=sys.stderr, flush=True)


def _whole_number(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, not {text!r}")
    return int(text)


def _option(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or key in ("folder", "providers", "file", "progress"):
        raise argparse.ArgumentTypeError(f"must be KEY=VALUE with an option of the library, not {text!r}")
    return key, value


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("folder", metavar="FOLDER", help="a model's folder, its ONNX file, or its name on the hub")
    shared.add_argument("--file", help="which of several ONNX files to take, such as model_q4f16.onnx")
    shared.add_argument("--provider", help="auto (default), cpu, cuda, vulkan or webgpu")
    shared.add_argument("--device", metavar="N", help="the provider's device number")
    shared.add_argument("--precision", help="fp32 (default), tf32, fp16 or bf16")
    shared.add_argument("--threads", metavar="N", help="CPU threads")
    shared.add_argument("--context-length", metavar="N", help="the most tokens of a conversation")
    shared.add_argument("--memory-budget", metavar="BYTES", help="the most of the device's memory to plan for")
    shared.add_argument(
        "--option", metavar="KEY=VALUE", type=_option, action="append", default=[], help="any option of the library"
    )
    parser = argparse.ArgumentParser(prog="tercel")
    commands = parser.add_subparsers(dest="command", required=True)

    chat = commands.add_parser("chat", parents=[shared], description="Talks with a language model.")
    chat.add_argument("--prompt", metavar="TEXT", help="answers this once, and exits")
    chat.add_argument("--system", metavar="TEXT", help="the system message")
    chat.add_argument("--max-new-tokens", metavar="N", type=_whole_number, help="the most tokens of an answer")
    chat.add_argument("--seed", metavar="N", type=int, help="makes sampling repeatable")
    for name, kind in _SAMPLING.items():
        chat.add_argument(f"--{name.replace('_', '-')}", metavar="X", type=kind, help="default: the model's own")

    serve = commands.add_parser("serve", parents=[shared], description="Serves a language model by OpenAI's protocol.")
    serve.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    serve.add_argument("--port", type=_whole_number, default=8000, help="default: %(default)s; 0 takes a free one")
    serve.add_argument("--api-key", metavar="KEY", help="what clients must send; default: TERCEL_API_KEY")
    serve.add_argument("--max-batch", metavar="N", default="16", help="requests that run at once; default: 16")
    serve.add_argument("--max-queue", metavar="N", type=_whole_number, help="requests that may wait; default: 64")
    serve.add_argument("--max-body-bytes", metavar="N", type=_whole_number, help="default: 4 MiB")
    return parser


def _given(arguments: argparse.Namespace, names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


class _ProgressBar:
    """Shows on a terminal how far the weights and kernels are, until it is closed before the first output."""

    def __init__(self) -> None:
        with chat_extra():
            from tqdm import tqdm
        form = "{desc} {percentage:3.0f}%|{bar}|"
        self._bar = tqdm(total=1, bar_format=form, leave=False, delay=0.5, miniters=0, disable=None)

    def __call__(self, stage: str, done: int, total: int) -> None:
        if total and not self._bar.disable:
            self._bar.set_description_str(stage, refresh=False)
            self._bar.update(done / total - self._bar.n)

    def close(self) -> None:
        self._bar.close()


def _load(arguments: argparse.Namespace, bar: _ProgressBar) -> LanguageModel:
    options = _given(arguments, _OPTIONS) | dict(arguments.option)
    return LanguageModel(arguments.folder, file=arguments.file, progress=bar, **options)


def _warm_up(model: LanguageModel, bar: _ProgressBar) -> None:
    """Loads the weights, and fails now if the model cannot run."""
    list(model.generate([0, 0], max_new_tokens=2, stop_tokens=()))
    bar.close()


def _answer(model: LanguageModel, messages: list[dict[str, str]], settings: dict[str, Any], bar: _ProgressBar) -> None:
    pieces, answer = model.chat(messages, **settings), {"role": "assistant", "content": ""}
    messages.append(answer)
    try:
        for piece in pieces:
            bar.close()
            answer["content"] += piece
            print(printable(piece), end="", flush=True)
    finally:
        print(flush=True)


def _chat(arguments: argparse.Namespace, bar: _ProgressBar) -> None:
    model = _load(arguments, bar)
    _ = model.tokenizer.chat_template  # a missing file is reported before anything is typed
    settings = _given(arguments, [*_SAMPLING, "seed", "max_new_tokens"])
    start = [{"role": "system", "content": arguments.system}] if arguments.system else []
    if arguments.prompt is not None:
        return _answer(model, [*start, {"role": "user", "content": arguments.prompt}], settings, bar)
    is_interactive, messages = sys.stdin.isatty(), list(start)
    if is_interactive:
        _warm_up(model, bar)
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` line editing)
        _note(f"{model.folder.name} on {model.provider}. /clear starts again, Ctrl-C ends an answer, Ctrl-D exits.")
    while True:
        try:
            line = input("> " if is_interactive else "").strip()
        except EOFError:
            return None
        if line == "/clear":
            messages = list(start)
        elif line:
            messages.append({"role": "user", "content": line})
            try:
                _answer(model, messages, settings, bar)
            except (KeyboardInterrupt, InvalidArgument) as interruption:
                if not is_interactive:
                    raise
                if messages[-1]["role"] == "user":
                    messages.pop()
                if isinstance(interruption, InvalidArgument):
                    _note(interruption)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # connections inherit it
    return listener


def _serve(arguments: argparse.Namespace, bar: _ProgressBar) -> None:
    with chat_extra():
        import uvicorn
    from .server import create_app

    key = os.environ.get("TERCEL_API_KEY") if arguments.api_key is None else arguments.api_key
    if key is not None and not key.strip():
        raise InvalidArgument("the API key is empty")
    model = _load(arguments, bar)
    app = create_app(model, key and key.strip(), **_given(arguments, ["max_queue", "max_body_bytes"]))
    _warm_up(model, bar)
    with _listen(arguments.host, arguments.port) as listener:
        host, port = listener.getsockname()[:2]
        if not key and not ipaddress.ip_address(host).is_loopback:
            _note("warning: without --api-key, anyone who can reach this address can use the model")
        limits = f"{model.max_batch} requests at once of {model.context_length} tokens each"
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        _note(f"serving {model.folder.name} on {model.provider}, {limits}, at {address}")
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5)
        uvicorn.Server(config).run([listener])


def main(words: Sequence[str]) -> int:
    arguments = _parser().parse_args(words)
    for stream in sys.stdin, sys.stdout:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with contextlib.closing(_ProgressBar()) as bar:
            (_chat if arguments.command == "chat" else _serve)(arguments, bar)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would complain again as it exits
        return 1
    except (Error, OSError, ImportError) as error:
        _note(error)
        return 1
    return 0
