"""The options --full and --no-skips, and the closing line with the totals."""

import os

import pytest

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, on cores that other workers need
pytest.register_assert_rewrite("tests.support")

from tests.support.harness import BUILD, INAPPLICABLE  # noqa: E402
from tests.support.one_node import RANDOM  # noqa: E402

pytest_plugins = ["tests.support.web_harness"]

os.environ.setdefault("TERCEL_LIBRARY", str(BUILD / "libtercel.so"))
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ["TERCEL_CACHE_DIR"] = "off"  # tests of the cache name a folder of their own


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the slow tests too")
    parser.addoption("--no-skips", action="store_true", help="fail a test that lacks a tool, a package or a model")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


def pytest_runtest_setup():
    """A test's random inputs must not depend on which tests ran before it."""
    RANDOM.bit_generator.state = type(RANDOM.bit_generator)(0).state


def fail_if_skipped(report, config):
    if config.getoption("--no-skips") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if INAPPLICABLE not in reason:
            report.outcome, report.longrepr = "failed", f"{reason} (--no-skips makes this a failure)"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return fail_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return fail_if_skipped((yield), collector.config)


@pytest.hookimpl(trylast=True)
def pytest_unconfigure(config):
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter and reporter.stats and not hasattr(config, "workerinput"):
        outcomes = ("passed", "failed", "error", "skipped")
        passed, failed, errors, skipped = (len(reporter.stats.get(outcome, [])) for outcome in outcomes)
        reporter.write_line(f"{passed} passed, {failed + errors} failed" + (f", {skipped} skipped" if skipped else ""))
