"""The manual agrees with the tree: its links, the paths and modules that it cites, and its environment variables."""

import re
from functools import cache

import pytest

from tercel.compat import OVERRIDES
from tests.support.harness import ROOT

FOLDERS = ["bench", "cli", "cmake", "docs", "examples", "include", "ort", "python", "src", "tests", "tools", "util"]
FOLDERS += ["web", "zoo"]
PAGES = sorted(page for pattern in ["*.md", "docs/*.md", "examples/*.md"] for page in ROOT.glob(pattern))
# Files of other projects, and the one that adding-a-kernel.md has its reader write.
NOT_IN_THE_TREE = {"cuda.h", "webgpu.h", "spirv.h", "src/kernels/gemm/mainloop/naive.c"}


@cache
def tree():
    return [f"/{path.relative_to(ROOT).as_posix()}" for folder in FOLDERS for path in (ROOT / folder).rglob("*")]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


def missing_paths(page):
    """A page may leave out the leading folders of a path."""
    for word in re.findall(r"`([\w./-]+)`", prose(page)):
        is_source = re.search(r"\w\.(c|h|cpp|py|sh|js|md)$", word)
        is_path = is_source or ("/" in word and word.split("/")[0] in FOLDERS)
        if not is_path or word in NOT_IN_THE_TREE or (ROOT / word).exists():
            continue
        if not any(path.endswith("/" + word.rstrip("/")) for path in tree()):
            yield word
    for module in re.findall(r"python3? -m ((?:bench|tests|zoo)[\w.]*)", page.read_text()):
        path = ROOT / module.replace(".", "/")
        if not (path / "__main__.py").exists() and not path.with_suffix(".py").exists():
            yield module


@pytest.mark.parametrize("check", [broken_links, missing_paths])
def test_references_resolve(check):
    assert [f"{page.name}: {fault}" for page in PAGES for fault in check(page)] == []


def test_the_checks_find_faults(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# It's here\n[a](#its-here) [b](#gone) [c](gone.md) `plan/plan.h` `plan/gone.h` python -m zoo.gone"
    )
    assert list(broken_links(page)) == ["#gone", "gone.md"]
    assert list(missing_paths(page)) == ["plan/gone.h", "zoo.gone"]


def test_every_page_is_linked_from_another():
    text = "".join(page.read_text() for page in PAGES)
    assert [page.name for page in ROOT.glob("docs/*.md") if not re.search(rf"[(/]{page.name}[)#]", text)] == []


def test_the_table_of_environment_variables_is_complete():
    sources = [ROOT / path[1:] for path in tree() if path.endswith((".c", ".h", ".py"))]
    reading = re.compile(r'(?:os_environment|getenv|environ\.get)\("(TERCEL_\w+)"')
    read = {name for source in sources for name in reading.findall(source.read_text())}
    read |= set(OVERRIDES.values())
    assert read == set(re.findall(r"^\| `(TERCEL_\w+)`", (ROOT / "docs/environment.md").read_text(), re.MULTILINE))
