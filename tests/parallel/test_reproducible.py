"""`reproducible=True` gives the same bits on any number of ranks, and they are the right ones."""

import copy
import io
import itertools
import logging
import math
import random

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import truestep as ts
from support import ranks, reproducible, simulated
from support.reproducible import JOBS, outcome
from truestep.checkpoint import newest_step
from truestep.parallel.tree_sum import TreeSum


def test_any_number_of_ranks_gives_the_same_bits_even_if_it_changes(tmp_path):
    expected, resumed_rows = None, {job.__name__: [] for job in JOBS}
    for size, threads, max_steps in ((1, 2, 1), (3, 1, 2), (2, 1, 4), (4, 1, None)):
        by_rank = ranks.run(size, reproducible.whole_and_in_part, threads, tmp_path, max_steps)
        expected = expected or {name: whole for name, (whole, _) in by_rank[0].items()}
        for results in by_rank:
            assert {name: whole for name, (whole, _) in results.items()} == expected
        for name, (_, (_, rows, _)) in by_rank[0].items():
            resumed_rows[name] += rows
    for name, (_, (weights, _, scores)) in by_rank[0].items():
        assert (weights, resumed_rows[name], scores) == expected[name]
    for name in ("fp16_cnn", "own_state"):
        assert {row["skipped"] for row in expected[name][1]} == {"True", "False"}


def test_the_sum_has_one_order_however_the_batches_are_divided():
    draw = random.Random(0)

    def new_tree(batches):
        return TreeSum(batches, "({} + {})".format)

    for batches in range(1, 40):
        whole = new_tree(batches)
        for place in range(batches):
            assert len(whole.subtrees) <= math.ceil(math.log2(batches))
            whole.push(range(place, place + 1), str(place))
        cuts = sorted(draw.choices(range(batches + 1), k=draw.randint(1, 6)))
        joined = new_tree(batches)
        for start, stop in itertools.pairwise([0, *cuts, batches]):
            of_rank = new_tree(batches)
            for place in range(start, stop):
                of_rank.push(range(place, place + 1), str(place))
            for subtree in of_rank.subtrees:
                joined.push(*subtree)
        assert joined.subtrees == whole.subtrees
        assert [places for places, _ in whole.subtrees] == [range(batches)]


def trainer_for(network, loss=None, optimizer=torch.optim.SGD, **options):
    options = {"reproducible": True, "samples_per_step": 12, "device": "cpu"} | options
    loss = loss or nn.MSELoss()
    return ts.create_trainer(network, loss, optimizer(network.parameters(), 0.1), **options)


def test_a_step_is_that_of_a_handwritten_loop_and_keeps_its_first_batchs_statistics():
    network = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    x, y, plain = torch.randn(24, 3), torch.randn(24, 1), copy.deepcopy(network)
    trainer_for(network).train(1, DataLoader(TensorDataset(x, y), 4))

    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for step in torch.arange(24).view(2, 3, 4):
        copies = [plain, copy.deepcopy(plain), copy.deepcopy(plain)]
        optimizer.zero_grad()
        for each, rows in zip(copies, step, strict=True):
            each.zero_grad()
            (nn.functional.mse_loss(each(x[rows]), y[rows]) / 3).backward()
        for first, *others in zip(*(each.parameters() for each in copies), strict=True):
            first.grad += sum(other.grad for other in others)
        optimizer.step()
    torch.testing.assert_close(network.state_dict(), plain.state_dict())


def test_a_loss_over_the_whole_step_has_the_gradient_of_one_large_batch():
    def loss(network, rows):
        return (network.temperature * rows @ rows.T).logsumexp(1).mean()

    network, x = nn.Linear(3, 4), torch.randn(12, 3)
    network.temperature = nn.Parameter(torch.tensor(0.5))
    plain = copy.deepcopy(network)
    result = trainer_for(network, ts.WholeStep(lambda n, batch: n(batch), loss)).step(*x.split(5))
    (expected := loss(plain, plain(x))).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    assert result.loss == result.local_loss == pytest.approx(expected.item())
    torch.testing.assert_close(network.state_dict(), plain.state_dict())


def test_each_batch_draws_other_numbers_even_from_the_networks_own_generator():
    class Noisy(nn.Linear):
        def forward(self, x):
            self.late = getattr(self, "late", None) or torch.Generator()
            for generator in (None, self.noise, self.late):
                print(float(torch.rand((), generator=generator)), file=notes)
            return super().forward(x)

    network, notes = Noisy(3, 1), io.StringIO()
    network.noise = torch.Generator()
    trainer_for(network).train(2, [(torch.ones(4, 3), torch.ones(4, 1))] * 3)
    # Each batch of the first step makes the late generator anew.
    assert len(set(notes.getvalue().split())) == 2 * 3 * 3 - 2


def test_the_threads_are_fixed_only_while_the_trainer_computes():
    seen, network = set(), nn.Linear(3, 1)
    network.register_forward_hook(lambda *_: seen.add(torch.get_num_threads()))
    trainer_for(network, reproducible_threads=2).step((torch.ones(4, 3), torch.ones(4, 1)))
    assert (seen, torch.get_num_threads()) == ({2}, 1)


@pytest.mark.parametrize(
    ("name", "network", "options"),
    [
        ("Sharded", None, {"strategy": "sharded"}),
        ("LocalSGD", None, {"strategy": ts.LocalSGD(2)}),
        ("TensorParallel", None, {"strategy": ts.TensorParallel(2)}),
        ("sync_batchnorm", None, {"strategy": ts.DataParallel(sync_batchnorm=True)}),
        ("wire_dtype", None, {"strategy": ts.DataParallel(wire_dtype="float16")}),
        ("reduction", None, {"strategy": ts.DataParallel(reduction="sum")}),
        ("compile", None, {"compile": True}),
        ("data_is_sharded", None, {"data_is_sharded": True}),
        ("split_on_oom", None, {"split_on_oom": True}),
        ("local_buffers", nn.BatchNorm1d(3), {"local_buffers": "running_mean"}),
        ("SyncBatchNorm", nn.SyncBatchNorm(3), {}),
        ("sparse", nn.Embedding(3, 3, sparse=True), {}),
        ("max_norm", nn.Embedding(3, 3, max_norm=1), {}),
    ],
)
def test_what_depends_on_the_ranks_is_refused_by_name(name, network, options):
    with pytest.raises(ts.InputError, match=f"can't hold with {name}"):
        trainer_for(network or nn.Linear(3, 1), **options)


def test_so_are_thor_and_steps_that_would_grow_with_the_ranks():
    class Shares(DistributedSampler):
        pass

    network, data = nn.Linear(3, 1), TensorDataset(torch.ones(8, 3), torch.ones(8, 1))
    with pytest.raises(ts.InputError, match="can't hold with THOR"):
        trainer_for(network, optimizer=lambda _, lr: ts.THOR(network, lr))
    with pytest.raises(ts.InputError, match=r"needs samples_per_step.* such as 4"):
        trainer_for(network, samples_per_step=None).train(1, DataLoader(data, 4))
    with pytest.raises(ts.InputError, match="can't hold with the Shares"):
        trainer_for(network).train(1, DataLoader(data, 4, sampler=Shares(data, 1, 0)))


def test_a_resume_on_another_pytorch_says_so(caplog):
    trainer = trainer_for(nn.Linear(3, 1))
    with caplog.at_level(logging.WARNING, "truestep"):
        trainer.load_state_dict(state := trainer.state_dict())
        assert not caplog.text
        trainer.load_state_dict(state | {"platform": state["platform"] | {"PyTorch": "2.11.0"}})
    assert f"PyTorch was 2.11.0 and is now {torch.__version__}" in caplog.text


def test_a_flipped_bit_stops_all_ranks_before_a_save_and_names_its_rank(tmp_path):
    for at_fingerprint, at_save in ranks.run(3, reproducible.with_a_flipped_bit, tmp_path):
        assert "After step 4, rank 1 differs from the other 2 in g.0.weight." in at_fingerprint
        assert "After step 3, rank 1 differs from the other 2 in g.0.weight." in at_save
    assert (newest_step(tmp_path / "4"), newest_step(tmp_path / "100")) == (None, 2)


@pytest.mark.cuda
def test_a_run_on_a_gpu_repeats_its_bits_through_a_resume(tmp_path):
    weights, rows, scores = outcome(reproducible.fp16_cnn, device="cuda")
    outcome(reproducible.fp16_cnn, tmp_path, 3, device="cuda")
    assert outcome(reproducible.fp16_cnn, tmp_path, device="cuda") == (weights, rows[3:], scores)


@pytest.mark.simulated
def test_two_simulated_gpus_give_the_bits_of_one():
    (alone,) = simulated.run("cuda", reproducible.on_device, "cuda:0", ranks=1)
    assert simulated.run("cuda", reproducible.on_device, "cuda:0", ranks=2) == [alone, alone]
