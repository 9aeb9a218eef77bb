"""The --full option, and the closing line with the totals."""

import os

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.harness import BUILD  # noqa: E402

pytest_plugins = ["tests.support.web_harness"]

os.environ.setdefault("TERCEL_LIBRARY", str(BUILD / "libtercel.so"))
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ["TERCEL_CACHE_DIR"] = "off"  # tests of the cache name a folder of their own


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the slow tests too")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.hookimpl(trylast=True)
def pytest_unconfigure(config):
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter and reporter.stats and not hasattr(config, "workerinput"):
        passed, failed, errors = (len(reporter.stats.get(outcome, [])) for outcome in ("passed", "failed", "error"))
        reporter.write_line(f"{passed} passed, {failed + errors} failed")
