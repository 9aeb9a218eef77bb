"""The tool that refits the cost models, on timings made by the models themselves under other parameters."""

import os
import re
import shutil
import sys

import numpy as np
import pytest

from tests.support.engines import STAND_IN
from tests.support.harness import BUILD, ROOT, run, succeeded
from tools import refit_costs

PROBE = BUILD / "tile-probe"


def tool(folder, *flags, **settings):
    return run(
        sys.executable, ROOT / "tools/refit_costs.py", f"--probe={PROBE}", f"--samples={folder}", *flags, **settings
    )


def synthetic_samples(path, target, spread):
    """Times with 1% of noise, of a card whose parameters differ from the library's by factors of about e^spread."""
    listed = run(PROBE, "list", target, input="\n".join(refit_costs.workloads(seed=5, count=90)) + "\n")
    succeeded(listed)
    path.write_text(listed.stdout)
    samples, rng = refit_costs.read_samples(path), np.random.default_rng(3)
    with refit_costs.cost_model(PROBE, samples) as model:
        np.testing.assert_allclose(model.predict(model.parameters), samples.nanoseconds, atol=0.5)
        assert len(refit_costs.parameter_names(ROOT / "src/target")) == len(model.parameters)
        assert (model.parameters > 0).all()
        times = model.predict(model.parameters * np.exp(rng.normal(0, spread, len(model.parameters))))
    times = (times + 1500) * rng.normal(1, 0.01, len(times))
    rows = [f"{name}\t{key}\t{ns:.0f}" for name, key, ns in zip(samples.workloads, samples.keys, times, strict=True)]
    path.write_text("\n".join([samples.card, samples.target, *rows, f"{samples.workloads[-1]}\tretired\t1"]) + "\n")


@pytest.mark.parametrize(("target", "family"), [("sm_90", "hopper"), ("sm_86", "ampere"), ("best_32", "portable")])
def test_a_fit_lowers_the_held_out_regret_and_is_stored(tmp_path, target, family):
    synthetic_samples(tmp_path / f"{target}.tsv", target, spread=0.8)
    source = shutil.copytree(ROOT / "src/target", tmp_path / "target")
    result = tool(tmp_path, f"--target={target}", "--write", f"--source={source}")
    succeeded(result)
    before, after = map(float, re.search(r"held out +all +\d+ +([\d.]+)% -> +([\d.]+)%", result.stdout).groups())
    assert before > 1 and after < before / 2, result.stdout
    assert "1 samples have no time or are not candidates" in result.stdout
    assert f'{{"{family}", &{family.upper()}_COSTS' in (source / "family.c").read_text()
    written = source / "costs" / f"{family}.c", source / "family.c"
    succeeded(
        run(
            "cc",
            "-fsyntax-only",
            "-Wall",
            "-Werror",
            *(f"-I{path}" for path in (tmp_path, ROOT / "src", ROOT / "util")),
            *written,
        )
    )


def test_measuring_writes_samples_that_the_fit_can_read(tmp_path):
    lines = ["gemm f16 32 32 64 3", "no such workload", "attention f16 1 16 32 16 1"]
    (tmp_path / "workloads").write_text("\n".join(lines))
    flags = "--provider=interpreter", "--target=sm_86", "--seconds=60", "--flush-mb=0", "--no-fit"
    result = tool(tmp_path, *flags, f"--workloads={tmp_path / 'workloads'}")
    succeeded(result)
    assert "'no such workload' is not a workload" in result.stderr
    samples = refit_costs.read_samples(tmp_path / "sm_86.tsv")
    assert set(samples.workloads) == {lines[0], lines[2]}
    assert len(set(zip(samples.workloads, samples.keys, strict=True))) == len(samples.keys) > 14
    with refit_costs.cost_model(PROBE, samples) as model:
        assert np.isfinite(model.predict(model.parameters)).all()


@pytest.mark.skipif(not STAND_IN.exists(), reason="the stand-in driver is built on Linux only")
def test_seeded_workloads_reach_the_cuda_driver(tmp_path):
    lines = refit_costs.workloads(seed=1, count=4)
    (tmp_path / "workloads").write_text("\n".join(lines))
    flags = "--target=sm_86", "--seconds=120", "--no-fit", f"--workloads={tmp_path / 'workloads'}"
    result = tool(tmp_path, *flags, env={**os.environ, "LD_LIBRARY_PATH": str(STAND_IN)})
    assert not result.returncode and not result.stderr, result.stderr
    assert set(refit_costs.read_samples(tmp_path / "sm_86.tsv").workloads) == set(lines)


def test_a_failed_measurement_keeps_the_earlier_samples(tmp_path):
    (tmp_path / "sm_1.tsv").write_text("earlier")
    result = tool(tmp_path, "--provider=interpreter", "--target=sm_1", "--seconds=5")
    assert result.returncode and "unknown target 'sm_1'" in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
