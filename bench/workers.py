"""Keeps contenders in processes of their own, so that they get ready at once and one's failure spares the rest."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

import onnxruntime

from bench.timing import Result

ROOT = Path(__file__).parent.parent
TORCH_PEERS = ("eager", "graph", "compile")
ONNXRUNTIME_PROVIDERS = {"onnxruntime": "CPUExecutionProvider", "ort-cuda": "CUDAExecutionProvider"}
WEBGPU_PEER = "ort-webgpu"
PEERS = (*TORCH_PEERS, *ONNXRUNTIME_PROVIDERS, WEBGPU_PEER)


def installed_peers(provider: str) -> list[str]:
    if provider == "webgpu":
        return [WEBGPU_PEER] if find_spec("onnxruntime_ep_webgpu") else []
    peers = list(TORCH_PEERS) if find_spec("torch") else []
    if provider == "cpu":
        return [*peers, "onnxruntime"]
    return peers + ["ort-cuda"] * (ONNXRUNTIME_PROVIDERS["ort-cuda"] in onnxruntime.get_available_providers())


def _environment(command: Path) -> dict[str, str]:
    """Names the library beside the command, and the Python package of the checkout that holds it."""
    packages = [str(folder / "python") for folder in (*command.parents, ROOT) if (folder / "python/tercel").is_dir()]
    defaults = {"TORCHINDUCTOR_FREEZING": "1", "TORCHINDUCTOR_COMPILE_THREADS": "4"}
    library = command.with_name("libtercel.so")
    defaults |= {"TERCEL_LIBRARY": str(library)} if library.exists() else {}
    path = os.pathsep.join([*packages[:1], *filter(None, [os.environ.get("PYTHONPATH")])])
    return {**defaults, **os.environ, "PYTHONPATH": path}


class Worker:
    """After any failure its process ends, since the card's context may be spoilt. The next request starts another."""

    def __init__(self, module: str, settings: Namespace, timeout: float) -> None:
        self.words = [sys.executable, "-m", "bench.worker_main", module, json.dumps(vars(settings), default=str)]
        self.environment, self.timeout, self.lock = _environment(settings.tercel.absolute()), timeout, threading.Lock()
        self._start()

    def ask(self, **request: object) -> Result:
        with self.lock:
            if self.process.returncode is not None:
                self._start()
            line = self._exchange(json.dumps(request, default=str))
            answer: Result = json.loads(line) if line else {"failure": self._last_words()}
            if "failure" in answer:
                self.close()
            return answer

    def close(self) -> None:
        if self.process.returncode is None:
            self._kill()
            self.process.communicate()
            self.log.close()

    def _start(self) -> None:
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (closed in `close`)
        self.process = subprocess.Popen(
            self.words,
            cwd=ROOT,
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            start_new_session=True,
        )

    def _exchange(self, line: str) -> bytes:
        assert self.process.stdin and self.process.stdout
        timer = threading.Timer(self.timeout, self._kill)
        timer.start()
        try:
            os.write(self.process.stdin.fileno(), f"{line}\n".encode())
            return self.process.stdout.readline()
        except BrokenPipeError:
            return b""
        finally:
            timer.cancel()

    def _last_words(self) -> str:
        self.log.seek(0)
        return f"the process ended, or took over {self.timeout:g} s: {self.log.read()[-400:].strip()}"

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # the compiler's own workers too
