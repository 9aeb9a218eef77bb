"""The demo page of the packed npm package, used with a mouse."""

import base64
import math
from contextlib import contextmanager

import pytest

from tests.support.web_harness import PACKAGE
from tests.support.web_models import MARKUP

RING = [(0.5 + 0.2 * math.sin(step * math.pi / 8), 0.5 - 0.32 * math.cos(step * math.pi / 8)) for step in range(17)]
STROKES = {"0": [RING], "7": [[(0.3, 0.2), (0.7, 0.2), (0.42, 0.85)], [(0.35, 0.52), (0.72, 0.52)]]}
DROP = """([name, text]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0))], name));
  document.body.dispatchEvent(new DragEvent('drop', { dataTransfer, bubbles: true, cancelable: true }));
}"""


def settle(page):
    page.wait_for_selector("main[aria-busy=false]", state="attached")


def drop(page, file, name=None):
    page.evaluate(DROP, [name or file.name, base64.b64encode(file.read_bytes()).decode()])
    settle(page)


def cells(page, table):
    return [row.locator("td").all_text_contents() for row in page.locator(f"#{table} tr").all()]


@contextmanager
def demo(chromium, provider):
    with chromium.page(f"{PACKAGE}/demo/") as page:
        page.select_option("#provider", provider)
        settle(page)
        yield page


@pytest.mark.parametrize(("provider", "label"), [("wasm", "WebAssembly"), ("webgpu", "WebGPU")])
def test_reads_what_is_drawn(chromium, provider, label):
    with demo(chromium, provider) as page:
        assert page.inner_text("#digit") == "3"
        for digit, strokes in STROKES.items():
            page.click("#clear")
            box = page.locator("#pad").bounding_box()
            for stroke in strokes:
                for step, (x, y) in enumerate(stroke):
                    page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
                    if not step:
                        page.mouse.down()
                page.mouse.up()
            settle(page)
            assert page.inner_text("#digit") == digit
        assert page.inner_text("#device").startswith(label)
        kernels = cells(page, "kernels")
        assert any("Conv" in nodes for _, nodes, _, _ in kernels)
        assert any(float(time.split()[0]) > 0 for _, _, time, _ in kernels)
        assert page.is_hidden("#error")


@pytest.mark.parametrize("provider", ["wasm", "webgpu"])
def test_runs_what_is_dropped(chromium, small_models, provider):
    with demo(chromium, provider) as page:
        drop(page, small_models / "affine.tercel")
        assert [row[1:3] for row in cells(page, "outputs")] == [["y", "float32[1,3]"], ["total", "float32[]"]]
        x, y = ([float(text) for text in cells(page, table)[0][4].split(",")] for table in ("inputs", "outputs"))
        assert y == pytest.approx([2 * value + 1 for value in x], abs=1e-3)
        page.set_input_files("#files", [small_models / "beside.data", small_models / "beside.onnx"])
        settle(page)
        page.get_by_label("batch").fill("5")
        page.click("text=Run again")
        settle(page)
        assert (page.inner_text("#name"), cells(page, "outputs")[0][2]) == ("beside.onnx", "float32[5,3]")
        assert cells(page, "kernels")
        drop(page, small_models / "beside.data")
        assert "ONNX" in page.inner_text("#error")
        page.click("#back")
        settle(page)
        assert page.is_hidden("#error")
        assert page.is_visible("#pad")


def test_names_stay_text(chromium, small_models):
    with demo(chromium, "wasm") as page:
        drop(page, small_models / "markup.onnx", f"{MARKUP}.onnx")
        for place in ("#name", "#symbols", "#inputs", "#outputs", "#kernels"):
            assert MARKUP in page.text_content(place)
        assert not page.locator("img, b").count()
        drop(page, small_models / "unknown_operator.onnx")
        assert MARKUP in page.inner_text("#error")
        assert not page.locator("img, b").count()
        assert page.title() == "Tercel in the browser"
