"""python -m bench.browser: times the npm package's CPU provider in Chromium, beside the native one."""

import argparse
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from bench.flags import list_of
from bench.report.table import aligned
from bench.workers import ROOT
from zoo import export
from zoo.models import EXPORTERS, MODELS, Array, make_inputs

SIZES = {"batch": 1, "length": 128}
OPEN = """async ([[name, ...data], sizes, threads, inputs]) => {
  const { InferenceSession, Tensor } = await import('/package/src/index.js');
  const options = { executionProviders: ['wasm'], freeDimensionOverrides: sizes, intraOpNumThreads: threads };
  options.externalData = data.map((path) => ({ path: path.split('/').at(-1), data: `/models/${path}` }));
  const session = await InferenceSession.create(`/models/${name}`, options);
  const feeds = Object.fromEntries(inputs.map(([key, ...rest]) => [key, new Tensor(...rest)]));
  globalThis.run = async () => {
    const start = performance.now();
    await session.run(feeds);
    return (performance.now() - start) / 1000;
  };
  if (session.numThreads !== threads) throw new Error(`the session has ${session.numThreads} threads`);
}"""


class _Handler(SimpleHTTPRequestHandler):
    def end_headers(self) -> None:
        """Pages are cross-origin isolated, so that they may have threads."""
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        super().end_headers()

    def log_message(self, *_: object) -> None:
        pass


def _elapsed(clock: Callable[[], float], work: Callable[[], object]) -> float:
    start = clock()
    work()
    return clock() - start


def _in_page(page: Any, files: list[str], inputs: dict[str, Array], threads: int) -> Callable[[], float]:
    arrays = [[key, array.dtype.name, array.ravel().tolist(), list(array.shape)] for key, array in inputs.items()]
    page.evaluate(OPEN, [files, SIZES, threads, arrays])
    tools = page.context.new_cdp_session(page)
    tools.send("Performance.enable")

    def thread_time() -> float:
        metrics = tools.send("Performance.getMetrics")["metrics"]
        return next(float(metric["value"]) for metric in metrics if metric["name"] == "ThreadTime")

    run = partial(page.evaluate, "run()")
    return run if threads > 1 else partial(_elapsed, thread_time, run)


def _native(path: Path, inputs: dict[str, Array], threads: int) -> Callable[[], float]:
    import tercel
    from bench.tercel_contender import shapes_of

    session = tercel.InferenceSession(path, providers=[("cpu", {"threads": threads, "shapes": shapes_of(inputs)})])
    return partial(_elapsed, time.perf_counter if threads > 1 else time.thread_time, partial(session.run, None, inputs))


def main() -> None:
    from playwright.sync_api import sync_playwright

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("names", nargs="?", type=list_of(MODELS), default="minilm,mobilenetv2", help="models of the zoo")
    add("--threads", type=int, default=1, help="one is timed by its processor time, and more by the clock")
    add("--runs", type=int, default=30, help="of each in turn; the fastest counts")
    add("--package", type=Path, default=ROOT / "build/web/package", help="what `make web` built")
    add("--models", type=Path, default=ROOT / ".tools/models", help="where the files are kept")
    settings = parser.parse_args()
    sys.path.insert(0, str(ROOT / "python"))
    grid = [["", "Chromium, ms", "native, ms", "ratio"]]
    with tempfile.TemporaryDirectory() as site, sync_playwright() as playwright:
        for folder in ("package", "models"):
            Path(site, folder).symlink_to(getattr(settings, folder).resolve())
        server = ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=site))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for name in settings.names:
            path, inputs = (
                export.make(MODELS[name], EXPORTERS[0], settings.models),
                make_inputs(MODELS[name].inputs, SIZES),
            )
            with browser.new_page() as page:
                page.goto(f"http://127.0.0.1:{server.server_port}/")
                served = sorted(
                    file.relative_to(settings.models).as_posix() for file in path.parent.glob("model.onnx*")
                )
                timers = _in_page(page, served, inputs, settings.threads), _native(path, inputs, settings.threads)
                web, native = map(min, zip(*([timer() for timer in timers] for _ in range(settings.runs)), strict=True))
            grid.append([name, f"{web * 1e3:.1f}", f"{native * 1e3:.1f}", f"{web / native:.2f}"])
    print(aligned(grid))


if __name__ == "__main__":
    main()
