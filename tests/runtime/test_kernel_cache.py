"""The kernel cache, on the stand-in driver."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.engines import STAND_IN, flipped, layers, limit_file_size, loading

pytestmark = pytest.mark.skipif(not STAND_IN.exists(), reason="the stand-in driver is built on Linux only")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "not/yet/made"


@pytest.fixture
def load(tmp_path, cache):
    """Returns how many kernels were made, and how many came from the cache."""
    model = layers().write(tmp_path) / "model.onnx"

    def counts(*words, rows=3, env=None, **settings):
        env = {"TERCEL_CACHE_DIR": str(cache), **(env or {})}
        kernels = loading(model, f"--shape=n={rows}", *words, env=env, **settings)["kernels"]
        return kernels["made"], kernels["from_cache"]

    return counts


def test_the_second_start_compiles_nothing(load):
    made, cached = load()
    assert made > 0 and cached == 0
    assert load() == (0, made)
    assert load("--cache=off") == (made, 0)


def test_keys_follow_the_code_and_not_the_file(load, tmp_path):
    made, _ = load()
    assert load("--target=sm_86")[1] == 0
    assert load("--precision=fp16")[0] > 0
    case = layers()
    case.constants["first"] = case.constants["first"] * 2
    case.write(tmp_path)
    assert load() == (0, made)
    case.nodes[2].op_type = "Tanh"
    case.write(tmp_path)
    assert load()[0] == 1


def test_the_default_is_in_the_users_cache_folder(load, tmp_path):
    load(env={"TERCEL_CACHE_DIR": "", "XDG_CACHE_HOME": None, "HOME": str(tmp_path / "home")})
    load(env={"TERCEL_CACHE_DIR": "", "XDG_CACHE_HOME": str(tmp_path / "chosen")})
    assert os.listdir(tmp_path / "home/.cache/tercel") and os.listdir(tmp_path / "chosen/tercel")


@pytest.mark.parametrize("spoil", [lambda data: b"", lambda data: data[:-9], lambda data: flipped(data, 99)])
def test_damaged_entries_are_made_again(load, cache, spoil):
    made, _ = load()
    for entry in cache.iterdir():
        entry.write_bytes(spoil(entry.read_bytes()))
    assert load() == (made, 0)
    assert load() == (0, made)


def test_an_entry_under_another_name_is_not_taken(load, cache):
    load()
    first, second, *_ = cache.iterdir()
    second.write_bytes(first.read_bytes())
    assert load()[0] == 1


def test_a_full_disk_and_an_unusable_folder_cost_time_only(load, cache, tmp_path):
    made, _ = load(preexec_fn=lambda: limit_file_size(100))
    assert made > 0 and not os.listdir(cache)
    assert load("--cache", tmp_path / "model.onnx/below") == (made, 0)


def test_processes_share_the_folder(load, cache):
    with ThreadPoolExecutor(6) as pool:
        (total,) = {sum(counts) for counts in pool.map(lambda _: load(), range(6))}
    assert len(os.listdir(cache)) == total
    assert load() == (0, total)


def test_the_size_is_bounded_and_only_the_caches_own_files_go(load, cache):
    made, _ = load()
    abandoned, foreign = cache / f"{'0' * 32}.tercel-part.123.tmp", cache / "notes.txt"
    limit = 2 * sum(entry.stat().st_size for entry in cache.iterdir())
    for path in (abandoned, foreign):
        path.write_text("left behind")
        os.utime(path, (0, 0))
    for rows in (5, 70, 300, 1000, 3):
        load(f"--option=cache_limit={limit}", rows=rows)
        assert sum(entry.stat().st_size for entry in cache.glob("*.tercel-part")) <= limit
    assert foreign.exists() and not abandoned.exists()
    assert load() == (0, made)
