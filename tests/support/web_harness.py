"""Builds and installs the npm package, serves it on loopback, and calls the scripts of web/ in node or in Chromium."""

import base64
import fcntl
import functools
import json
import os
import shutil
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.support import web_models
from tests.support.harness import BUILD, ROOT, require, run, succeeded

TOOLS = ROOT / ".tools/emscripten"
SEARCHED = f"{os.environ['PATH']}{os.pathsep}{TOOLS / 'bin'}"
PACKAGE = "node_modules/tercel-web"
PAGE = f"""<link rel="icon" href="data:,">
<script type="importmap">{{"imports": {{"tercel-web": "/{PACKAGE}/src/index.js"}}}}</script>"""
CALL = "async ([script, name, argument]) => (await import(script))[name](argument)"
FROM_STDIN = f"""import {{ json }} from 'node:stream/consumers';
process.stdout.write(JSON.stringify(await ({CALL})(await json(process.stdin)) ?? null))"""


def find(program):
    return shutil.which(program, path=SEARCHED) or pytest.skip(f"{program} is missing: `make test` fetches it")


def pack():
    find("emcmake")
    BUILD.mkdir(exist_ok=True)
    with (BUILD / "web.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        said = succeeded(
            run("make", "-C", ROOT, "web", f"BUILD={BUILD}", "CMAKE_FLAGS=-DTERCEL_WERROR=ON", timeout=1800)
        )
        return (BUILD / "web" / next(word for word in reversed(said.split()) if word.endswith(".tgz"))).read_bytes()


class QuietHandler(SimpleHTTPRequestHandler):
    def end_headers(self):
        """A page with the query `isolated` is cross-origin isolated, and one with `strict` may not have workers."""
        query = self.path.partition("?")[2].split("&")
        if "isolated" in query:
            self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        if "strict" in query:
            self.send_header("Content-Security-Policy", "worker-src 'none'")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        super().end_headers()

    def log_message(self, *_):
        pass


class Site:
    """A project that has installed the packed package, with the scripts of web/ beside it."""

    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(ROOT / "tests/frontends/web", folder, dirs_exist_ok=True)
        (folder / "package.json").write_text('{"type": "module"}')
        (folder / "index.html").write_text(PAGE)
        (folder / "packed.tgz").write_bytes(pack())
        self.run("npm", "install", "--offline", "--no-audit", "--cache=.npm", "./packed.tgz")
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(QuietHandler, directory=folder))
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        self.links = 0
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def run(self, program, *words, **settings):
        environment = {**os.environ, "PATH": SEARCHED, "CONDA_PREFIX": str(TOOLS)}  # by which tsc finds itself
        return succeeded(run(find(program), *words, cwd=self.folder, env=environment, **settings))

    def serve(self, folder):
        """Returns its URL."""
        self.links += 1
        (self.folder / f"files{self.links}").symlink_to(folder.resolve())
        return f"{self.url}/files{self.links}"

    def in_node(self, script, name, argument=None):
        words = ("node", "--input-type=module", "--eval", FROM_STDIN)
        return json.loads(self.run(*words, input=json.dumps([f"./{script}", name, argument])))


class Browser:
    def __init__(self, site, browser):
        self.site, self.browser = site, browser

    @contextmanager
    def page(self, path=""):
        """The page must end without an uncaught exception or a complaint of WebGPU."""
        with self.browser.new_context() as context:
            page, complaints = context.new_page(), []
            page.set_default_timeout(120_000)
            page.on("pageerror", lambda error: complaints.append(str(error)))
            page.on("console", lambda line: line.type == "warning" and complaints.append(line.text))
            page.goto(f"{self.site.url}/{path}")
            yield page
            assert not complaints

    def call(self, script, name, argument=None, path=""):
        with self.page(path) as page:
            return json.loads(
                page.evaluate(
                    f"async (words) => JSON.stringify(await ({CALL})(JSON.parse(words)) ?? null)",
                    json.dumps([f"/{script}", name, argument]),
                )
            )


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    made = Site(tmp_path_factory.mktemp("site"))
    yield made
    made.server.shutdown()


@pytest.fixture(scope="session")
def small_models(tmp_path_factory):
    return web_models.write_all(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def chromium(site):
    require("chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # The first allows SwiftShader, which would spend most of its time compiling the clearing of shared memory.
        flags = ["--enable-unsafe-webgpu", "--enable-dawn-features=disable_workgroup_init"]
        with playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags) as browser:
            yield Browser(site, browser)


@pytest.fixture
def call(request, site, place):
    """Calls a function of a script where the test's parameter `place` says: node, or wasm, threads or webgpu in
    Chromium."""
    if place == "threads":
        return functools.partial(request.getfixturevalue("chromium").call, path="?isolated")
    return site.in_node if place == "node" else request.getfixturevalue("chromium").call


def provider_at(place):
    return "wasm" if place in ("node", "threads") else place


def encode(array):
    if array.dtype == object:
        data = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
        return {"type": "string", "dims": array.shape, "data": data}
    data = base64.b64encode(numpy_helper.from_array(array).raw_data).decode()
    return {"type": array.dtype.name, "dims": array.shape, "data": data}


def decode(tensor):
    if tensor["type"] == "string":
        return np.array(tensor["data"], object).reshape(tensor["dims"])
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(tensor["type"]))
    proto = onnx.TensorProto(data_type=element, dims=tensor["dims"], raw_data=base64.b64decode(tensor["data"]))
    return numpy_helper.to_array(proto)


def read_data_sets(case, prefix):
    def read(folder):
        count = len(list(folder.glob(f"{prefix}_*.pb")))
        return [numpy_helper.to_array(onnx.load_tensor(folder / f"{prefix}_{i}.pb")) for i in range(count)]

    return [read(folder) for folder in sorted(case.glob("test_data_set_*"))]


def run_cases(call, site, cases, provider, options=None):
    """Cases in ONNX's test layout. Gives for each its error, or the outputs of each data set."""
    jobs = [
        {
            "model": f"{site.serve(case)}/model.onnx",
            "options": {
                "executionProviders": [provider],
                "externalData": [
                    {"path": file.name, "data": f"{site.serve(case)}/{file.name}"} for file in case.glob("*.data")
                ],
                **(options or {}),
            },
            "runs": [[encode(array) for array in inputs] for inputs in read_data_sets(case, "input")],
        }
        for case in cases
    ]
    return [
        result if isinstance(result, str) else [[decode(tensor) for tensor in outputs] for outputs in result]
        for result in call("cases.js", "runCases", jobs)
    ]
