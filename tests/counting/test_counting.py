"""What a batch's mean covers: declared, or read from the loss."""

import copy
import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import truestep as ts
from support import tiny
from support.real_jobs import masked
from support.tiny import assert_identical, assert_near, batches, mlp, snapshot, trainer_for
from truestep._support.samples import count_samples

pytestmark = pytest.mark.filterwarnings("error")


def tagger():
    torch.manual_seed(0)
    return nn.Linear(3, 4)


def tags(*lengths, pad=-100, width=6):
    torch.manual_seed(sum(lengths))
    y = torch.randint(2, 4, (len(lengths), width))
    padding = torch.arange(width) >= torch.tensor(lengths)[:, None]
    return torch.randn(len(lengths), width, 3), y.masked_fill(padding, pad)


def tag_loss(ignored=-100, **options):
    return lambda output, y: F.cross_entropy(output.mT, y, ignore_index=ignored, **options)


def assert_steps_as_by_hand(loss, steps, by_hand=None):
    network, expected = tagger(), tagger()
    trainer, optimizer = (
        trainer_for(network, loss=loss),
        torch.optim.SGD(expected.parameters(), 0.1, 0.9),
    )
    for step in steps:
        trainer.step(*step)
        x, y = map(torch.cat, zip(*step, strict=True))
        optimizer.zero_grad()
        (by_hand or loss)(expected(x), y).backward()
        optimizer.step()
    assert_near(network.state_dict(), expected.state_dict())


@pytest.mark.parametrize("pad", [-100, 0, 1, -1, 255, 77])
def test_padding_that_first_appears_in_a_later_step_is_not_counted(pad):
    full, padded = [tags(6, 6), tags(6, 6, 6)], [tags(6, 1, 3, pad=pad), tags(2, 2, pad=pad)]
    assert_steps_as_by_hand(tag_loss(pad), [full, padded, full, padded])


@pytest.mark.parametrize(
    "loss",
    [
        tag_loss(),
        tag_loss(reduction="sum"),
        lambda output, y: tag_loss()(output[:, :-1], y[:, 1:]),
        lambda output, y: tag_loss(reduction="none")(output, y).sum(1).mean(),
        lambda output, y: (tag_loss(reduction="none")(output, y).sum(1) / (y >= 0).sum(1)).mean(),
    ],
    ids=["targets", "sum", "shifted", "sum for each sample", "mean for each sample"],
)
@pytest.mark.parametrize(
    "step",
    [[(6, 2, 3), (5, 2)], [(2, 2), (6, 6)], [(2,), (6,), (3,)]],
    ids=["unequal rows", "equal rows in each batch", "single rows"],
)
def test_each_kind_of_count_is_read(loss, step):
    assert_steps_as_by_hand(loss, [[tags(*lengths) for lengths in step]])


def test_a_mean_over_the_labels_that_are_not_missing():
    def loss(output, y):
        known = ~y.isnan()
        return F.binary_cross_entropy_with_logits(output[known], y[known])

    torch.manual_seed(0)
    y = torch.randint(2, (9, 4)).float().masked_fill(torch.rand(9, 4) < 0.4, torch.nan)
    assert_steps_as_by_hand(loss, [list(zip(torch.randn(9, 3).split(5), y.split(5), strict=True))])


def test_a_stock_elementwise_loss_counts_elements():
    short, long = [(torch.randn(2, n, 3), torch.randn(2, n, 4)) for n in (1, 7)]
    network, expected = tagger(), tagger()
    trainer_for(network, loss=nn.MSELoss()).step(short, long)
    trainer_for(expected, loss=nn.MSELoss()).step(
        [torch.cat(p, 1) for p in zip(short, long, strict=True)]
    )
    assert_near(network.state_dict(), expected.state_dict())


def test_a_subclass_of_a_stock_loss_is_read():
    class PerSentence(nn.CrossEntropyLoss):
        def forward(self, output, y):
            return tag_loss(reduction="sum")(output, y) / len(y)

    assert_steps_as_by_hand(PerSentence(), [[tags(6, 2, 3), tags(1, 2)]])


def test_an_edited_loss_is_read_afresh(tmp_path):
    step = [tags(6, 2, 3), tags(5, 2)]
    options = {"gradient_accumulation_steps": 2, "lr_schedule": [0.0]}
    trainer_for(tagger(), loss=tag_loss(), **options).train(
        1, step, callbacks=[ts.Checkpoint(tmp_path)]
    )

    def summed(output, y):
        return F.cross_entropy(output.mT, y, reduction="sum")

    history = trainer_for(tagger(), loss=summed, **options).train(
        2, step, callbacks=[ts.Checkpoint(tmp_path)]
    )
    assert history[1]["loss"] == pytest.approx(sum(summed(tagger()(x), y).item() for x, y in step))


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.calls, self.sizes = mlp(batchnorm=True, dropout=0.3), 0, []
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.sizes.append(len(x))
        self.level = self.level + random.random()
        return self.body(x.mul_(2))


def test_a_trial_leaves_no_trace():
    def run(**options):
        trainer = trainer_for(
            Restless(), loss=F.cross_entropy, gradient_accumulation_steps=2, **options
        )
        trainer.train(1, batches(4))
        return snapshot(trainer), trainer.network.calls, trainer.network.sizes

    assert_identical(run(), run(loss_weight=lambda batch: 8))


def test_a_random_loss_is_a_mean_over_its_targets():
    def noisy(output, y):
        return F.cross_entropy(output + 1e-7 * torch.randn_like(output), y)

    whole, split = (trainer_for(mlp(), loss=noisy) for _ in range(2))
    x, y = tiny.samples(11)
    whole.step((x, y))
    split.step((x[:8], y[:8]), (x[8:], y[8:]))
    assert_near(snapshot(split), snapshot(whole))


def test_a_random_loss_that_is_a_sum_is_still_added_up():
    def noisy(output, y):
        return F.cross_entropy(output + 0.01 * torch.randn_like(output), y, reduction="sum")

    x, y = tiny.samples(16)
    expected = F.cross_entropy(mlp()(x), y, reduction="sum").item()
    assert trainer_for(mlp(), loss=noisy).step(*batches(2)).loss == pytest.approx(
        expected, rel=0.01
    )


def test_batches_that_need_no_padding_count_their_targets():
    def pad(samples):
        x, y = zip(*samples, strict=True)
        return nn.utils.rnn.pad_sequence(x, True), nn.utils.rnn.pad_sequence(y, True, -100)

    samples = [[part[0] for part in tags(n, width=n)] for n in (2, 6, 3)]
    network, expected = tagger(), tagger()
    loader = DataLoader(samples, 1, collate_fn=pad)
    trainer_for(network, loss=tag_loss(), gradient_accumulation_steps=3).train(1, loader)
    trainer_for(expected, loss=tag_loss()).step(pad(samples))
    assert_near(network.state_dict(), expected.state_dict())


def test_a_batch_is_dropped_only_if_it_is_seen_to_have_no_loss():
    x, y = tags(0, 0)
    assert trainer_for(tagger(), loss=tag_loss(), loss_scale=8).step((x, y)).skipped
    assert_steps_as_by_hand(tag_loss(), [[(x, y), tags(3, 1, 2), (x, y)]])

    def ignores_labels(output, _):
        return output.square().mean()

    assert_steps_as_by_hand(ignores_labels, [[(x, y)], [(x, y), tags(3, 1, 2)]])


def test_a_gradient_penalty_is_read():
    def penalty(network, batch):
        x = batch[0].requires_grad_()
        (gradient,) = torch.autograd.grad(network(x).square().sum(), x, create_graph=True)
        return gradient.square().sum()

    whole, split = (trainer_for(mlp(), loss=ts.Objective(penalty)) for _ in range(2))
    whole.step(tiny.samples(16))
    split.step(*batches(2))
    assert_near(snapshot(split), snapshot(whole))


@dataclasses.dataclass
class Graph:
    nodes: torch.Tensor
    edges: torch.Tensor
    y: torch.Tensor


@pytest.mark.parametrize(
    "batch",
    [
        ([torch.ones(3, 4, 4)] * 5, [{"boxes": torch.ones(3, 4)}] * 5),
        ([torch.ones(3, 4, n) for n in range(1, 6)],),
        ([torch.ones(5, 3, 4, 4)] * 2, torch.ones(5)),
        {"positions": torch.ones(1, 7), "ids": torch.ones(5, 7), "names": list("abcde")},
        (torch.ones(7, 5, 2), torch.ones(5)),
        Graph(torch.ones(40, 3), torch.ones(2, 90), torch.ones(5)),
        nn.utils.rnn.pack_sequence([torch.ones(n, 2) for n in range(9, 4, -1)]),
    ],
    ids=["detection", "pictures", "two views", "shared part", "time first", "graphs", "packed"],
)
def test_the_samples_of_a_ready_batch(batch):
    assert count_samples(batch) == 5


def test_a_declared_count_of_samples_that_rests_on_a_guess_is_warned_of():
    objective = ts.Objective(lambda network, batch: network(batch.nodes).mean(), count="samples")
    batch = Graph(torch.ones(40, 3), torch.ones(2, 90), torch.ones(5))
    with pytest.warns(UserWarning, match="parts differ in length"):
        trainer_for(tagger(), loss=objective).step(batch, batch)


def test_a_late_count_needs_no_second_pass_and_keeps_the_usable_scale():
    def skips(objective, *steps):
        torch.manual_seed(0)
        options = {"amp_level": "O2", "amp_dtype": "float16", "loss_scale_type": "fixed"}
        network = nn.Linear(3, 3)
        network.register_forward_hook(lambda _, args, output: calls.append(len(output)))
        trainer = trainer_for(network, loss=objective, loss_scale=2**13, **options)
        return [trainer.step(*step).skipped for step in steps], network.state_dict()

    torch.manual_seed(0)
    calls, x = [], torch.randn(8, 2000, 3)
    late = skips(ts.Objective(masked), x.split(2), x.split(3))
    assert calls == [2, 2, 2, 2, 2, 3, 3, 2]
    assert late[0] == [False, False]
    assert_near(late[1], skips(ts.Objective(masked), [x], [x])[1], 1e-3)


def test_a_late_count_resumes_exactly(tmp_path):
    def run(folder, until=None):
        torch.manual_seed(0)
        options = {"amp_level": "O2", "amp_dtype": "float16", "gradient_accumulation_steps": 2}
        trainer = trainer_for(nn.Linear(3, 3), loss=ts.Objective(masked), **options)
        x = torch.randn(48, 50, 3)
        x[:4, 1:, 0] = 0
        trainer.train(
            1, list(x.split(4)), max_steps=until, callbacks=[ts.Checkpoint(tmp_path / folder)]
        )
        return snapshot(trainer), trainer.state_dict()["items_per_sample"]

    run("broken", until=3)
    assert_identical(run("broken"), run("whole"))


def returning(value):
    return lambda network, batch: value(network(batch[0]))


@pytest.mark.parametrize("step", [batches(1), batches(2)], ids=["one batch", "two"])
@pytest.mark.parametrize(
    ("compute", "count", "message"),
    [
        (returning(lambda y: y), "auto", r"compute must return.*got shape \(8, 4\)"),
        (returning(lambda y: None), "auto", "compute must return.*got None"),
        (returning(lambda y: y.sum().item()), "samples", "compute must return.*got -?[0-9]"),
        (returning(lambda y: (y.sum(), y)), "auto", "got a tuple"),
        (returning(lambda y: {}), "auto", "got an empty dict"),
        (returning(lambda y: {"a": y.sum(), "b": y}), "auto", r"'b' is shape \(8, 4\)"),
        (returning(lambda y: {"box": y.sum()}), {"boxes": "sum"}, "'boxes'.*Did you mean 'box'"),
        (returning(torch.sum), {"box": "sum"}, "'box', which is no term.*none"),
        (returning(torch.sum), lambda batch: -1, "count must give.*at least 0, got -1"),
        (returning(lambda y: {"a": y.sum()}), {"a": lambda b: b[1]}, r"count\['a'\] must give one"),
        (returning(lambda y: ts.Loss(y.sum(), -2)), "auto", "Loss must give.*at least 0, got -2"),
        (returning(lambda y: ts.Loss(y.sum(), y)), "auto", "count of a Loss must be one number"),
        (returning(lambda y: ts.Loss(y.sum(), 2)), "sum", "contradicts"),
        (returning(lambda y: ts.log("a", 1) or {"a": y.sum()}), "sum", "name of a term"),
        (returning(lambda y: ts.log("loss", 1)), "sum", "other than 'loss'"),
    ],
)
def test_a_bad_objective_is_named_with_the_weights_untouched(compute, count, message, step):
    trainer = trainer_for(mlp(batchnorm=True), loss=ts.Objective(compute, count=count))
    before = copy.deepcopy(trainer.network.state_dict())
    with pytest.raises(ts.InputError, match=message):
        trainer.step(*step)
    assert_identical(trainer.network.state_dict(), before)
    assert trainer.global_step == 0


def test_terms_whose_counts_are_declared_cost_no_extra_pass_and_one_left_out_is_named():
    def compute(network, batch):
        output = network(batch[0])
        return {"tags": tag_loss()(output, batch[1]), "size": output.square().mean()}

    def valid(batch):
        return (batch[1] >= 0).sum()

    passes, step = [], [tags(6, 2, 3), tags(0, 0)]
    both, one = (
        trainer_for(tagger(), loss=ts.Objective(compute, count={"tags": valid} | more))
        for more in ({"size": "samples"}, {})
    )
    both.network.register_forward_hook(lambda _, args, output: passes.append(len(output)))
    both.step(step[0])
    both.step(*step)
    assert passes == [3, 3, 2]
    with pytest.warns(UserWarning, match="no entry for the term 'size'"):
        one.step(step[0])
    one.step(*step)
    assert_identical(snapshot(one), snapshot(both))


def test_bad_arguments_of_an_objective_are_named():
    with pytest.raises(TypeError, match=r"compute must be a function of \(network, batch\)"):
        ts.Objective(3)
    with pytest.raises(ts.InputError, match="Did you mean 'samples'"):
        ts.Objective(masked, count="sample")
    with pytest.raises(TypeError, match=r"count\['a'\] must be.*-1"):
        ts.Objective(masked, count={"a": -1})
    with pytest.raises(ts.InputError, match="loss_weight contradicts Objective"):
        trainer_for(mlp(), loss=ts.Objective(masked, count="sum"), loss_weight=len)


def test_the_loader_knows_how_many_samples_a_batch_has():
    def time_first(samples):
        return torch.stack([x for (x,) in samples], 1)

    objective = ts.Objective(lambda network, x: network(x).square().mean(), count="samples")
    loader, steps = (
        DataLoader(TensorDataset(torch.randn(7, 5, 3)), 4, collate_fn=time_first),
        tiny.Steps(),
    )
    trainer_for(tagger(), loss=objective).train(1, loader, callbacks=[steps])
    assert steps.column("samples") == [4, 3]
