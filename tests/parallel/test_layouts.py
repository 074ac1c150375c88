"""Split layers, shards and replicas give the result of one process, and share checkpoints."""

import itertools

import pytest
import torch

import truestep as ts
from support import language_models, layouts, ranks
from support.layouts import LAYOUTS, Job, train
from support.tiny import assert_identical, assert_near

KINDS = ("plain", "llama")
OTHERS = [name for name in LAYOUTS if name != "one process"]
MIXED = ("split and sharded", "split and replicated")
OPTIMIZERS = ("Adagrad", "AdamWeightDecay", "THOR")
PAIRS = {"blocks.*.mlp.0": "ColwiseParallel", "blocks.*.mlp.3": "RowwiseParallel"}
REFUSED = {
    "blocks.0.mpl": ({"blocks.0.mpl": "ColwiseParallel"}, False, "matches no module"),
    "uneven": ({"head": "ColwiseParallel"}, False, "head has out_features=23"),
    "tied": ({"table": "ColwiseParallel"}, False, "table.weight and head.weight are tied"),
    "between": (PAIRS, True, "blocks.0.mlp.1.weight is whole on each rank"),
}


def first_runs(size, folder):
    jobs = {}
    for name, (needed, strategy) in LAYOUTS.items():
        if needed != size:
            continue
        for kind in KINDS:
            jobs[name, kind] = train, Job(kind, strategy, folder / f"{name} {kind}")
        if name in (*MIXED, "split"):
            jobs[name, "rounding"] = layouts.with_uneven_rounding, strategy
        if name in ("split", "one process"):
            jobs[name, "outside"] = layouts.outside_the_trace, strategy
        if name in (*MIXED, "one process"):
            jobs[name, "whole step"] = layouts.whole_step, strategy
            jobs[name, "counted"] = layouts.counted_samples, strategy
            for optimizer in OPTIMIZERS:
                job = Job("plain", strategy, optimizer=optimizer, evaluates=False)
                jobs[name, optimizer] = train, job
    if size == 2:
        split = LAYOUTS["split"][1]
        jobs |= {name: (layouts.with_plan, *given[:2]) for name, given in REFUSED.items()}
        jobs |= {
            "own plan": (layouts.with_plan, PAIRS),
            "own batches": (layouts.own_batches, split),
        }
        jobs["three"] = train, Job("plain", ts.TensorParallel(3))
        jobs["three replicas"] = train, Job("plain", ts.Sharded(replicas=3))
    if size == 4:
        for recomputed in (False, True):
            jobs["masks", recomputed] = layouts.dropout_masks, LAYOUTS[MIXED[0]][1], recomputed
        for name, start in (("copies", None), ("copies again", folder / "copies")):
            strategy = LAYOUTS["replicated and sharded"][1]
            job = Job("plain", strategy, folder / name, start, save_on="rank", evaluates=False)
            jobs[name] = train, job
    return jobs


def resumed_runs(size, folder):
    """The Llama goes between the layouts on four ranks and one process, the other between all."""
    return {
        (saved, name, kind): (
            train,
            Job(kind, strategy, folder / f"{saved} {name} {kind}", folder / f"{saved} {kind}"),
        )
        for name, (needed, strategy) in LAYOUTS.items()
        for saved, kind in itertools.product(LAYOUTS, KINDS)
        if needed == size and is_resumed(saved, name, kind)
    }


def is_resumed(saved, name, kind):
    asked_for = {"split", "split and sharded", "replicated and sharded"}
    return kind == "plain" or (saved != name and {saved, name} <= asked_for)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """By job, what each rank returned."""
    folder, found = tmp_path_factory.mktemp("layouts"), {}
    for size, stages in (
        (1, [first_runs]),
        (2, [first_runs]),
        (4, [first_runs, resumed_runs]),
        (2, [resumed_runs]),
        (1, [resumed_runs]),
    ):
        jobs = {name: job for stage in stages for name, job in stage(size, folder).items()}
        by_rank = ranks.run(size, layouts.each, jobs)
        found |= {name: [own[name] for own in by_rank] for name in jobs}
    return found | {"folder": folder}


def assert_same_run(result, alone, since=0):
    assert not isinstance(result, Exception), result
    assert_near(result["weights"], alone["weights"], 1e-5)
    assert_near(result["ema"], alone["ema"], 1e-5)
    for own, theirs in zip(result["steps"], alone["steps"][since:], strict=True):
        assert own == pytest.approx(theirs, abs=1e-5, nan_ok=True)


def check_training(results):
    for kind, name in itertools.product(KINDS, OTHERS):
        (alone,) = results["one process", kind]
        assert [row["skipped"] for row in alone["steps"]] == [False, True, False, False, False]
        assert [row["samples"] for row in alone["steps"]] == [6, 6, 6, 6, 2]
        for result in results[name, kind]:
            assert_same_run(result, alone)
            assert result["held"] < 0.85 * alone["held"]
    for name, optimizer in itertools.product(MIXED, OPTIMIZERS):
        for result in results[name, optimizer]:
            assert_same_run(result, results["one process", optimizer][0])
    for name in MIXED:
        assert_near(results[name, "whole step"], results["one process", "whole step"] * 4, 1e-5)


def check_evaluation(results):
    for kind, name in itertools.product(KINDS, OTHERS):
        (alone,) = results["one process", kind]
        assert_near(results[name, kind][0]["full"], alone["full"], 1e-5)
        for rank, result in enumerate(results[name, kind]):
            assert_near(result["scores"], alone["scores"], 1e-5)
            assert_near(result["logits"], alone["logits"], 1e-4)
            assert_near(result["predicted"][0], alone["logits"][rank], 1e-4)
            assert_near(result["alone"][0], alone["logits"][rank], 1e-4)
    for name in MIXED:
        assert results[name, "counted"][0]["samples"] == 11
        assert_near(results[name, "counted"], results["one process", "counted"] * 4)


def check_checkpoints(results):
    for saved, name, kind in itertools.product(LAYOUTS, LAYOUTS, KINDS):
        for result in results[saved, name, kind] if is_resumed(saved, name, kind) else ():
            assert_same_run(result, results["one process", kind][0], since=layouts.SAVED_AT)
            if saved == name:
                assert_identical(result["weights"], results[name, kind][0]["weights"])
    assert len(results["copies again"][3]["steps"]) == 2
    assert_identical(results["copies again"][3]["weights"], results["copies"][3]["weights"])
    for name in OTHERS:
        network = layouts.network_of("plain")
        ts.load_weights(network, results["folder"] / f"{name} plain", ema=True)
        assert_identical(dict(network.state_dict()), results[name, "plain"][0]["full"])


def check_replicas_are_saved_once(results):
    files = sorted(results["folder"].glob("replicated and sharded llama/step-*5/rank*.safetensors"))
    assert [path.stat().st_size > 1000 for path in files] == [True, True, False, False]


def check_dropout(results):
    masks = [own for own, _ in results["masks", False]]
    assert masks[0]["whole"] == masks[1]["whole"] != masks[2]["whole"] == masks[3]["whole"]
    split = [str(mask) for own in masks for mask in own["split"]]
    assert len(set(split)) == len(split) == 8
    weights = [own for recomputed in (False, True) for _, own in results["masks", recomputed]]
    assert_identical(weights, weights[:1] * 8)


def check_peers_do_not_drift_apart(results):
    for name in (*MIXED, "split"):
        by_rank = results[name, "rounding"]
        assert_identical(by_rank[::2], by_rank[1::2])


def check_plans(results):
    network = layouts.network_of("plain")
    expected, _ = language_models.by_hand(_WithLoss(network), language_models.tokens())
    expected = {name.removeprefix("network."): value for name, value in expected.items()}
    assert_near(results["own plan"], [expected] * 2, 1e-5)
    messages = {name: given[2] for name, given in REFUSED.items()}
    messages["own batches"] = "Ranks 0 and 1 share their layers"
    messages |= {"three": "TensorParallel(3) needs a multiple", "three replicas": "replicas=3"}
    for name, message in messages.items():
        assert all(message in str(error) for error in results[name]), results[name]


def check_layers_act_whole_outside_the_trace(results):
    ((_, alone),) = results["one process", "outside"]
    for is_split, weights in results["split", "outside"]:
        assert is_split
        assert_near(weights, alone, 1e-5)


class _WithLoss(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, **batch):
        return type("Output", (), self.network(**batch))


def test_every_layout(results, subtests):
    """One test, so that one worker starts the processes."""
    for check in (
        check_training,
        check_evaluation,
        check_checkpoints,
        check_replicas_are_saved_once,
        check_dropout,
        check_peers_do_not_drift_apart,
        check_plans,
        check_layers_act_whole_outside_the_trace,
    ):
        with subtests.test(check.__name__):
            check(results)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"size": 0}, ts.InputError),
        ({"size": 2, "plan": "mine"}, ts.InputError),
        ({"size": 2, "plan": {}}, ts.InputError),
        ({"size": 2, "plan": {"head": "colwise"}}, TypeError),
        ({"size": 2, "data": "sharded"}, TypeError),
    ],
)
def test_bad_arguments(arguments, error):
    with pytest.raises(error, match=list(arguments)[-1]):
        ts.TensorParallel(**arguments)
