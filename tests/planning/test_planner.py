"""The planner, against PyTorch's own count of a real step's memory and against sums by hand."""

import copy
import platform
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import truestep as ts
from support import language_models, planned_runs, ranks
from support.planned_runs import allocated_peak, mlp, pictures, tokens
from truestep.planning.cost import PER_LAUNCH

AMPLE = 1e15


def plan_for(job, memory_bytes=AMPLE, ranks=1, **options):
    return ts.plan_parallelism(*job, ranks=ranks, memory_bytes=memory_bytes, headroom=0, **options)


def find(plan, strategy, recomputes=False, passes=1):
    wanted = (strategy, recomputes, passes)
    return next(
        e for e in plan.weighed if (e.strategy, e.layout.recomputes, e.layout.passes) == wanted
    )


@pytest.mark.parametrize(
    ("job", "options"),
    [
        (mlp, {}),
        (mlp, {"activation_checkpointing": True, "ema": True}),
        (mlp, {"amp_level": "O1", "amp_dtype": "bfloat16"}),
        (tokens, {}),
        (pictures, {"channels_last": False}),
    ],
)
def test_the_estimate_is_the_peak_of_a_real_step(job, options):
    plan = plan_for(job(), **options)
    unseen = 0.12 if job is pictures else 0.03  # Convolutions copy their operands.
    assert plan.bytes_per_rank == pytest.approx(allocated_peak(job, plan), rel=unseen)


def test_so_it_is_for_smaller_batches_than_the_traced_one():
    whole = plan_for(mlp(), activation_checkpointing=False).bytes_per_rank
    plan = plan_for(mlp(), 0.6 * whole, activation_checkpointing=False)
    assert plan.batch_size < 512 == plan.options["samples_per_step"]
    assert f"batch_size={plan.batch_size}" in str(plan)
    # The estimate has a step's batches, and here they are all the same tensors.
    assert plan.bytes_per_rank == pytest.approx(allocated_peak(mlp, plan), rel=0.07)


def test_so_it_is_for_half_a_batch_of_tokens():
    half = find(plan_for(tokens()), ts.DataParallel(), passes=2)
    assert half.bytes_per_rank == pytest.approx(allocated_peak(tokens, half), rel=0.05)


def test_a_rank_of_split_layers_needs_what_a_network_of_its_slices_does():
    split = find(plan_for(mlp(), ranks=4), ts.TensorParallel(4), passes=4)
    narrow = plan_for(mlp(growth=1), gradient_accumulation_steps=4)
    assert split.bytes_per_rank == pytest.approx(narrow.bytes_per_rank, rel=0.01)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads and tunes glibc's memory")
def test_so_it_is_on_two_ranks_under_each_strategy():
    for estimated, measured in ranks.run(2, planned_runs.under_each_strategy)[0]:
        assert estimated == pytest.approx(measured, rel=0.08)


def test_state_and_traffic_are_those_of_a_sum_by_hand():
    with torch.device("meta"):
        network = nn.Sequential(
            nn.Linear(1000, 2000, False), nn.ReLU(), nn.Linear(2000, 500, False)
        )
    job, weights = (network, F.mse_loss, (torch.ones(6, 1000), torch.ones(6, 500))), 4 * 3e6
    plan = plan_for(job, ranks=4, ema=True)
    replicated, sharded = find(plan, ts.DataParallel()), find(plan, ts.Sharded())
    both, split = find(plan, ts.Sharded(replicas=2)), find(plan, ts.TensorParallel(4), passes=4)
    assert [e.state_bytes / weights for e in (replicated, sharded, both, split)] == [4, 1, 2, 1]
    assert [e.traffic_bytes / weights for e in (replicated, sharded, both)] == [1.5, 2.25, 2]
    assert split.traffic_bytes == 4 * (6 * 500 * 4) * 1.5

    # As it is scattered, a gradient is there whole, in a buffer and as a shard.
    alone = network[0], F.mse_loss, (torch.ones(6, 1000), torch.ones(6, 2000))
    on_gpus = find(plan_for(alone, ranks=4, device="cuda"), ts.Sharded())
    assert on_gpus.bytes_per_rank / 8e6 == pytest.approx(3 / 4 + 2.25, rel=0.01)

    network[0].requires_grad_(False)
    sgd = torch.optim.SGD(network.parameters(), momentum=0.9)
    assert plan_for(job, optimizer=sgd).state_bytes == weights + 4e6
    assert plan_for((network.bfloat16(), *job[1:]), amp_level="O1").state_bytes == 6e6 + 12e6


def test_the_plan_is_the_cheapest_that_fits_and_with_room_the_simplest():
    with torch.device("meta"):
        job = mlp(width=1024, depth=4, samples=2**16)
    plans = [plan_for(job, ranks=4)]
    assert (plans[0].strategy, plans[0].options) == (ts.DataParallel(), {})
    least = min(each.bytes_per_rank for each in plans[0].weighed)
    for room in (plans[0].bytes_per_rank - 1, 1.5 * least, least):
        plans.append(plan_for(job, room, ranks=4))
        assert plans[-1].bytes_per_rank <= room
        assert plans[-1].cost <= 1.1 * min(
            e.cost for e in plans[0].weighed if e.bytes_per_rank <= room
        )


def test_where_nothing_fits_what_it_says_would_does():
    with torch.device("meta"):
        job = mlp(width=2048, depth=4, samples=2)
    with pytest.raises(ts.InputError, match="No layout fits in 1 x 1 GB") as raised:
        plan_for(job, 1e9)
    text = " ".join(str(raised.value).split())
    assert plan_for(job, 1e9 * float(re.search(r"Ranks of ([\d.]+) GB would do", text)[1]))
    enough = int(re.search(r"So would (\d+) ranks", text)[1])
    assert plan_for(job, 1e9, ranks=enough)
    with pytest.raises(ts.InputError, match="No layout fits"):
        plan_for(job, 1e9, ranks=enough // 2)


def test_batchnorm_keeps_its_batch_while_recomputing_is_enough():
    with torch.device("meta"):
        job = pictures(2**22)
    first = plan_for(job)
    recomputed, halved = (find(first, ts.DataParallel(), *how) for how in ((True, 1), (False, 2)))
    assert halved.cost < recomputed.cost / 1.1
    plan = plan_for(job, max(recomputed.bytes_per_rank, halved.bytes_per_rank))
    assert (plan.batch_size, plan.options) == (2**22, {"activation_checkpointing": True})
    assert "BatchNorm will see" in str(plan_for(job, recomputed.bytes_per_rank - 1))


def test_a_batch_that_may_not_shrink_is_accumulated_for_split_layers():
    plan = plan_for(mlp(), ranks=2, smaller_batches=False)
    assert {each.batch_size for each in plan.weighed} == {512}
    assert find(plan, ts.TensorParallel(2), passes=2).options == {"gradient_accumulation_steps": 2}


def test_a_gpu_keeps_no_attention_scores_even_with_dropout():
    class Attention(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            return F.scaled_dot_product_attention(x, x, x, dropout_p=0.1).sum()

    job, scores = (Attention(8, 8), None, torch.ones(1, 1, 2048, 8)), 4 * 2048**2
    assert plan_for(job, device="cuda").bytes_per_rank < scores / 10
    assert plan_for(job, device="cpu").bytes_per_rank > 2 * scores


def test_attention_costs_its_six_products():
    class Attention(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            return F.scaled_dot_product_attention(x, x, x).sum()

    def cost(sequences, length):
        job = Attention(8, 8), None, torch.ones(1, sequences, length, 8)
        return plan_for(job).cost % PER_LAUNCH

    assert cost(1, 64) - cost(2, 32) == 6 * 2 * 8 * (64**2 - 2 * 32**2)


def test_a_real_network_and_the_generator_are_left_as_they_were():
    network, loss, batch = pictures()
    teacher = nn.Linear(10, 10)

    def compute(network, batch):
        network.calls.append(torch.rand(()))
        return loss(teacher(network(batch[0])), batch[1])

    network.eval().calls = []
    before, parameters = copy.deepcopy(network.state_dict()), list(network.parameters())
    state = torch.get_rng_state()
    plan_for((network, ts.Objective(compute), batch), ranks=2)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert all(a is b for a, b in zip(parameters, network.parameters(), strict=True))
    assert all(p.grad is None for p in (*parameters, *teacher.parameters()))
    assert not network.training and not network.calls
    assert torch.equal(state, torch.get_rng_state())


def test_causal_lm_is_planned_without_all_the_logits():
    with torch.device("meta"):
        network = language_models.model(vocab_size=2**16)
    ids = torch.ones(4, 256, dtype=torch.long)
    own, chunked = (
        plan_for((network, loss, {"input_ids": ids, "labels": ids})).bytes_per_rank
        for loss in (None, ts.CausalLM())
    )
    logits = 4 * 256 * 2**16 * 4
    assert chunked < logits / 4 and own > 2 * logits


def test_phases_count_one_phases_gradients_and_a_whole_step_all_rows():
    pair = nn.Sequential(nn.Linear(1000, 1000), nn.Linear(1000, 1000))
    objective = ts.Objective(lambda network, x: network(x).sum())
    phases = {
        n: ts.Phase(objective, torch.optim.SGD(m.parameters())) for n, m in pair.named_children()
    }
    assert plan_for((pair, phases, torch.ones(1, 1000))).bytes_per_rank == pytest.approx(12e6, 0.01)

    contrast = ts.WholeStep(lambda network, x: network(x), lambda _, rows: (rows @ rows.T).sum())
    plan = plan_for((nn.Linear(2, 2), contrast, torch.ones(10, 2)), samples_per_step=1000)
    assert plan.bytes_per_rank > 4 * 1000**2


def test_a_pass_that_reads_its_values_is_planned_with_a_warning():
    def compute(network, batch):
        scores = network(batch)
        if scores.isnan().any():
            raise ValueError("NaN")
        return scores[scores > 0].sum() + scores.sum()

    job = nn.Linear(4, 4), ts.Objective(compute), torch.ones(2, 4)
    assert "reads values" in str(plan_for(job))
    assert "reads values" not in str(plan_for(tokens()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 0}, "ranks must be a whole number"),
        ({"memory_bytes": "80GB"}, "memory_bytes must be a finite number"),
        ({"amp_levle": "O1"}, "Did you mean 'amp_level'"),
        ({"strategy": "sharded"}, "The planner chooses the strategy"),
        ({}, "without values, and that raised"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises((ts.InputError, TypeError), match=message):
        plan_for((nn.Linear(4, 4), F.mse_loss, (torch.ones(2, 5), torch.ones(2, 4))), **options)


def test_the_manuals_example_runs():
    page = (Path(__file__).parents[2] / "docs" / "planner.md").read_text(encoding="utf-8")
    exec(re.search(r"(?s)```python\n(.*?)```", page)[1], names := {})
    assert names["plan"].strategy != ts.DataParallel()
