"""Two ranks on the simulated device give the run of CPUs, and resume exactly."""

import pytest

import truestep as ts
from support import layouts, ranks, simulated
from support.layouts import SAVED_AT, SHARDED, Job
from support.tiny import assert_identical, assert_near

pytestmark = pytest.mark.simulated

HALF = {"amp_level": "O2", "amp_dtype": "bfloat16"}


def jobs_for(name, strategy, device, folder):
    options = {"device": device}
    first, again = folder / name, folder / f"{name} again"
    return {
        (name, "whole"): (layouts.train, Job("plain", strategy, first, options=options)),
        (name, "resumed"): (layouts.train, Job("plain", strategy, again, first, options=options)),
        (name, "half"): (layouts.train, Job("plain", strategy, options=options | HALF)),
    }


@pytest.mark.parametrize(
    ("backend", "strategies"),
    [
        ("cuda", {"sharded": SHARDED, "split": ts.TensorParallel(2)}),
        ("sim", {"data parallel": ts.DataParallel()}),
    ],
    ids=["cuda", "sim"],
)
def test_a_layout_gives_the_run_of_one_cpu(backend, strategies, tmp_path):
    jobs = {}
    for name, strategy in strategies.items():
        jobs |= jobs_for(name, strategy, f"{backend}:0", tmp_path)
    (alone,) = ranks.run(1, layouts.train, Job("plain", "auto"))
    for results in simulated.run(backend, layouts.each, jobs, ranks=2):
        for name in strategies:
            whole, resumed, half = (results[name, run] for run in ("whole", "resumed", "half"))
            for part in ("weights", "ema", "scores"):
                assert_near(whole[part], alone[part])
            assert [row["skipped"] for row in whole["steps"]] == [False, True, False, False, False]
            assert_identical(resumed["steps"], whole["steps"][SAVED_AT:])
            assert_identical(resumed["weights"], whole["weights"])
            # bfloat16 has 8 bits, and a loss is the result of several roundings.
            assert half["scores"]["loss"] == pytest.approx(alone["scores"]["loss"], rel=2e-2)
            assert half["scores"]["loss"] != whole["scores"]["loss"]


def test_local_sgd_gives_the_run_of_cpus():
    def job(device):
        return Job("plain", ts.LocalSGD(2), options={"device": device})

    expected = ranks.run(2, layouts.train, job("cpu"))
    results = simulated.run("cuda", layouts.train, job("cuda:0"), ranks=2)
    assert_near([own["weights"] for own in results], [own["weights"] for own in expected])
