"""Several ranks give the result of one. Each group of processes runs all of its jobs."""

import dataclasses
import functools

import pytest
import torch

import truestep as ts
from support import jobs, ranks
from support.tiny import assert_identical, assert_near

# An epoch has two full steps and a short one, and validation leaves some rank without a batch.
Job = functools.partial(jobs.Job, samples=29)
SHARDED = ts.Sharded(block_parameters=60)  # The larger layers are blocks of their own.
CLIPS = [ts.ClipValue(0.05), ts.ClipTensorNorm(0.1), ts.ClipNorm(0.15)]
TASKS = {
    "plain": Job(),
    "a last step of one sample": Job(samples=25),
    "stream": Job(data="stream"),
    "DistributedSampler": Job(data="sampler"),
    "a NaN on one rank": Job(poisoned=(3,)),
    "three clips": Job(options={"clip_grad": CLIPS}),
    "AdamW with a scale": Job(optimizer="AdamW", options={"loss_scale": 1024}),
    "an optimizer without a fused kernel": Job(optimizer="Adagrad"),
}
HALF = {
    level: Job(options={"amp_level": level, "amp_dtype": "float16", "loss_scale": 256})
    for level in ("O1", "O2", "O3")
} | {"bf16 weights": Job(half_weights=True, options={"amp_level": "O2", "amp_dtype": "bfloat16"})}
WIRES = {
    "fusion off": ts.DataParallel(fuse=False),
    "small buckets, copied": ts.DataParallel(bucket_mb=1e-4, gradient_as_bucket_view=False),
    "split indices": ts.DataParallel(split_indices=[2, 5]),
    "communicators": ts.DataParallel(fuse=False, communicators=2),
}
BATCHNORM = Job(accumulation=1, samples=26, network={"batchnorm": True})


def under(strategy, job):
    return dataclasses.replace(job, strategy=strategy)


def results(size):
    for result in outcomes(size):
        if not isinstance(result, dict):
            pytest.fail(
                "\n".join([f"A rank ended with {result!r}", *getattr(result, "__notes__", ())])
            )
    return outcomes(size)


@functools.cache
def outcomes(size):
    todo = {}
    for name, job in (TASKS | (HALF if size < 3 else {})).items():
        todo["data parallel", name] = job
        if size > 1:
            todo["sharded", name] = under(SHARDED, job)
    todo["synchronised"] = under(ts.DataParallel(sync_batchnorm=True), BATCHNORM)
    if size < 3:
        recomputed = dataclasses.replace(BATCHNORM, network={"batchnorm": True, "recompute": True})
        todo["recomputed"] = under(ts.DataParallel(sync_batchnorm=True), recomputed)
    if size == 2:
        todo |= {name: Job(strategy) for name, strategy in WIRES.items()}
        todo |= {dtype: Job(ts.DataParallel(wire_dtype=dtype)) for dtype in ("float16", "bfloat16")}
        todo["sum"] = Job(ts.DataParallel(reduction="sum"), max_steps=1)
        todo["unsynchronised"] = dataclasses.replace(BATCHNORM, poisoned=(3,))
        todo["local"] = Job(ts.LocalSGD(4, start_step=2), poisoned=(3,), samples=49)
        todo["stop"] = Job(event=(1, 3, "stop"), samples=53)
        for name, strategy in (("data parallel", "auto"), ("sharded", SHARDED)):
            todo[name, "own"] = Job(
                strategy, data="own streams", samples=30, options={"data_is_sharded": True}
            )
    return ranks.outcomes(size, jobs.train_each, todo)


def column(result, name):
    return [row[name] for row in result["steps"]]


def assert_same_run(each_rank, alone, tolerance=1e-5):
    for result in each_rank:
        assert not isinstance(result, Exception), result
        assert_near(result["weights"], alone["weights"], tolerance)
        assert_near(result["ema"], alone["ema"], tolerance)
        for name in ("lr", "skipped", "samples"):
            assert column(result, name) == column(alone, name)
        for name in ("loss", "grad_norm"):
            expected = pytest.approx(column(alone, name), abs=tolerance, nan_ok=True)
            assert column(result, name) == expected
        assert_identical(result["scores"], each_rank[0]["scores"])


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("strategy", ["data parallel", "sharded"])
@pytest.mark.parametrize("size", [2, 3])
def test_ranks_match_one_process(size, strategy, task):
    alone = results(1)[0]["data parallel", task]
    each_rank = [result[strategy, task] for result in results(size)]
    assert_same_run(each_rank, alone)
    assert_near(each_rank[0]["scores"], alone["scores"])
    assert alone["scores"][-1]["samples"] == TASKS[task].samples
    assert sum(column(alone, "skipped")) == (2 if TASKS[task].poisoned else 0)


@pytest.mark.parametrize("level", HALF)
@pytest.mark.parametrize("strategy", ["data parallel", "sharded"])
def test_ranks_match_one_process_in_half_precision(strategy, level):
    # Each batch's gradient is rounded to 11 or 8 bits, so the split shows at that size.
    tolerance = 3e-2 if "bf16" in level else 3e-3
    alone = results(1)[0]["data parallel", level]
    assert_same_run([result[strategy, level] for result in results(2)], alone, tolerance)
    assert column(alone, "loss") != column(results(1)[0]["data parallel", "plain"], "loss")


@pytest.mark.parametrize("name", WIRES)
def test_the_grouping_of_gradients_changes_nothing(name):
    assert_same_run(
        [result[name] for result in results(2)], results(1)[0]["data parallel", "plain"]
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2e-3), ("bfloat16", 2e-2)])
def test_half_precision_on_the_wire_rounds_the_gradient(dtype, tolerance):
    alone = results(1)[0]["data parallel", "plain"]
    assert_same_run([result[dtype] for result in results(2)], alone, tolerance)
    assert column(results(2)[0][dtype], "grad_norm") != pytest.approx(
        column(alone, "grad_norm"), abs=1e-6
    )


def test_summed_gradients_are_the_mean_times_the_ranks():
    mean = column(results(1)[0]["data parallel", "plain"], "grad_norm")[0]
    assert column(results(2)[0]["sum"], "grad_norm") == pytest.approx([2 * mean])


@pytest.mark.parametrize("size", [2, 3])
def test_synchronised_batchnorm_matches_one_large_batch(size):
    # The last step has two samples, so the other ranks' passes are weightless.
    assert_same_run([r["synchronised"] for r in results(size)], results(1)[0]["synchronised"])


def test_synchronised_batchnorm_under_activation_checkpointing():
    assert_same_run([r["recomputed"] for r in results(2)], results(1)[0]["recomputed"])


def test_ranks_hold_the_same_finite_statistics_after_a_skip():
    first, second = (result["unsynchronised"] for result in results(2))
    assert_identical(first["weights"], second["weights"])
    assert first["weights"]["body.1.running_var"].isfinite().all()
    assert first["weights"]["body.1.num_batches_tracked"] == column(first, "skipped").count(False)


@pytest.mark.parametrize("strategy", ["data parallel", "sharded"])
def test_a_stream_that_ends_early_on_one_rank(strategy):
    first, second = (result[strategy, "own"] for result in results(2))
    assert column(first, "samples") == [11, 6, 3] * 2
    assert_identical(first["weights"], second["weights"])


def test_local_sgd_skips_together_and_ends_in_agreement():
    first, second = (result["local"] for result in results(2))
    assert sum(column(first, "skipped")) == 2
    assert column(first, "skipped") == column(second, "skipped")
    assert column(first, "grad_norm")[-1] != column(second, "grad_norm")[-1]
    for part in ("weights", "ema", "scores"):
        assert_identical(first[part], second[part])


def test_stop_on_one_rank_stops_all_after_that_step():
    assert [column(result["stop"], "step") for result in results(2)] == [[1, 2, 3]] * 2


def test_local_sgd_matches_a_handwritten_one():
    strategies = [ts.LocalSGD(1), ts.LocalSGD(3), ts.LocalSGD(3, start_step=2)]
    averaged_after = [range(1, 8), (3, 6, 7), (1, 2, 5, 7)]
    for strategy, averaged, first, second in zip(
        strategies, averaged_after, *ranks.run(2, jobs.local_sgd, strategies), strict=True
    ):
        networks = [jobs.tiny.mlp() for _ in range(2)]
        batches = iter(jobs.tiny.batches(14))
        for step in range(1, 8):
            for network in networks:
                x, y = next(batches)
                loss = torch.nn.functional.cross_entropy(network(x), y)
                gradients = torch.autograd.grad(loss, list(network.parameters()))
                for parameter, gradient in zip(network.parameters(), gradients, strict=True):
                    parameter.data -= 0.1 * gradient
            if step in averaged:
                for a, b in zip(*(network.parameters() for network in networks), strict=True):
                    a.data, b.data = (a.data + b.data) / 2, (a.data + b.data) / 2
        assert_near(first["local"], networks[0].state_dict())
        assert_identical(first["local"], second["local"])
        if strategy.period == 1:
            assert_near(first["local"], first["data parallel"])


@pytest.mark.parametrize("strategy", ["data_parallel", "sharded"])
def test_own_loop_with_uneven_windows(strategy):
    for weights in ranks.run(2, jobs.own_loop, strategy):
        assert_near(weights, jobs.own_loop("auto"))


@pytest.mark.parametrize("kind", [jobs.Awkward, jobs.CheckpointedTwice])
def test_sparse_gradients_and_reentrant_checkpointing(kind):
    strategies = ["auto", ts.DataParallel(communicators=2)]
    assert_near(ranks.run(2, jobs.awkward, strategies, kind)[0], jobs.awkward(strategies, kind))


@pytest.mark.parametrize(("as_view", "buffers"), [(True, 1), (False, 4)])
def test_gradient_as_bucket_view_keeps_one_copy(as_view, buffers):
    assert ranks.run(2, jobs.gradient_buffers, as_view) == [buffers] * 2


@pytest.mark.parametrize(("least", "blocks"), [(40, ["0", "4"]), (60, ["0"]), (100, [])])
def test_layers_with_enough_parameters_are_blocks(least, blocks):
    assert ranks.run(2, jobs.blocks_of, least) == [blocks] * 2


def test_collectives_in_a_step():
    strategies = {
        "fused": ts.DataParallel(),
        "apart": ts.DataParallel(fuse=False),
        "small": ts.DataParallel(bucket_mb=200 / 2**20),
        "split": ts.DataParallel(split_indices=[1, 3]),
        "local": ts.LocalSGD(5),
    }
    counts = ranks.run(2, jobs.all_reduces, strategies)[0]
    sums = 2 * 2 * 8 + 4  # Each rank's two figures as bytes, and a flag for each parameter
    assert counts["fused"] == [114 + sums]
    assert counts["apart"] == sorted([60 + sums, 10, 40, 4])
    assert counts["small"] == [54, 60 + sums]
    assert counts["split"] == sorted([60, 50, 4, sums])
    assert counts["local"] == [2]


def test_all_reduces_take_turns_on_the_communicators():
    assert ranks.run(2, jobs.groups_used, 3) == [3, 3]


def test_local_sgd_sends_its_average_as_asked_with_the_same_result():
    strategies = {
        "fused": ts.LocalSGD(1),
        "apart": ts.LocalSGD(1, fuse=False),
        "small": ts.LocalSGD(1, bucket_mb=200 / 2**20),
        "in turn": ts.LocalSGD(1, fuse=False, communicators=3),
    }
    first, second = ranks.run(2, jobs.averaging_traffic, strategies)
    assert {name: (sizes, groups) for name, (sizes, groups, _) in first.items()} == {
        "fused": ([114], 1),
        "apart": ([60, 10, 40, 4], 1),
        "small": ([50, 50, 14], 1),
        "in turn": ([60, 10, 40, 4], 3),
    }
    for *_, weights in (*first.values(), *second.values()):
        assert_identical(weights, first["fused"][2])  # A sum of two values has only one order.


def test_each_rank_draws_its_own_dropout():
    first, second = ranks.run(2, jobs.dropout_mask)
    assert first == jobs.dropout_mask() != second


@pytest.mark.parametrize(("memory", "chosen"), [(2**30, "DataParallel"), (2000, "Sharded")])
def test_auto_shards_when_the_state_does_not_fit(memory, chosen):
    assert all(name.startswith(chosen) for name in ranks.run(2, jobs.auto_strategy, memory))
