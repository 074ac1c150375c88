"""A loss that declares nothing gives the whole step's update, from unequal batches."""

import contextlib
import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import truestep as ts
from support import ranks, read_losses, simulated, tiny
from support.read_losses import LOSSES, batch, by_hand, by_trainer, computing, pieces
from support.tiny import assert_identical, assert_near, trainer_for

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def assert_as_by_hand(name, outcome, steps=2):
    (weights, losses), (expected, expected_losses) = outcome, by_hand(name, steps)
    torch.testing.assert_close(dict(weights), dict(expected), rtol=2e-5, atol=2e-6, msg=name)
    assert losses == pytest.approx(expected_losses, rel=1e-4), name


@pytest.mark.parametrize("name", LOSSES)
def test_training_and_evaluation_equal_those_of_whole_batches(name):
    assert_as_by_hand(name, by_trainer(name))


def test_so_they_do_on_two_ranks():
    first, second = ranks.run(2, read_losses.on_ranks, ["data_parallel", "sharded"])
    for (name, strategy), (weights, losses) in first.items():
        assert_as_by_hand(name, (weights, losses))
        assert second[name, strategy][1] == losses


@pytest.mark.parametrize(
    "name",
    [
        *("class weights", "clamped count", "tokens plus sum", "in place", "depth > 0"),
        "a vector of weights",
    ],
)
def test_so_they_do_when_compiled(name, monkeypatch):
    warnings.filterwarnings("ignore", "The .grad attribute")  # PyTorch gives it at a graph break.
    whole_graph = name != "depth > 0"
    compiler = functools.partial(torch.compile, backend="aot_eager", fullgraph=whole_graph)
    monkeypatch.setattr(torch, "compile", compiler)
    torch.compiler.reset()
    assert_as_by_hand(name, by_trainer(name, compile=True))


def overwritten(network, output, batch):
    losses = torch.stack([output.abs().mean(), output.square().mean()])
    losses[0] = 0
    return losses.sum()


def filled_in(network, output, batch):
    losses = output.new_zeros(2)
    losses[0] += output.abs().mean()
    losses[1] = 1e-3 * output.square().mean()
    return losses.sum()


@pytest.mark.parametrize("loss", [overwritten, filled_in])
def test_compiled_code_loses_no_assignment_to_an_item(loss, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    torch.compiler.reset()
    data = pieces(batch(), [4, 4, 3])[:2]
    assert_near(stepped(loss, data, compile=True), stepped(loss, data))


@pytest.mark.cuda
@pytest.mark.parametrize("name", LOSSES)
def test_so_they_do_on_a_gpu(name):
    assert_as_by_hand(name, by_trainer(name, device="cuda"))


@pytest.mark.cuda
@pytest.mark.parametrize(
    "name", ["class weights", "masked autoencoding", "mean plus sum", "named terms"]
)
def test_so_they_do_in_the_sink(name, replays):
    assert_as_by_hand(name, by_trainer(name, steps=6, device="cuda", sink=True), steps=6)
    assert replays


@pytest.mark.simulated
@pytest.mark.parametrize("name", ["pad id 2", "clamped count", "mean plus sum"])
@pytest.mark.parametrize("split", [[11], read_losses.SPLIT])
def test_reading_one_count_makes_the_host_wait_for_nothing(name, split):
    trainer = trainer_for(
        read_losses.network(), loss=ts.Objective(computing(LOSSES[name])), device="cuda"
    )
    data = pieces(batch(device="cuda"), split)
    trainer.step(*data)
    before = simulated.STATE.waits
    trainer.step(*data)
    assert simulated.STATE.waits == before


def counted_passes(name):
    network, passes = read_losses.network(), []
    network.register_forward_hook(lambda *_: passes.append(None))
    return trainer_for(network, loss=ts.Objective(computing(LOSSES[name]))), passes


@pytest.mark.parametrize("name", LOSSES)
def test_with_one_batch_a_step_there_is_no_hidden_pass_and_no_other_bit(name):
    trainer, passes = counted_passes(name)
    expected = read_losses.network()
    optimizer = torch.optim.SGD(expected.parameters(), 0.1, 0.9, fused=True)
    for seed in range(3):
        trainer.step(batch(seed))
        optimizer.zero_grad()
        read_losses.total(computing(LOSSES[name])(expected, batch(seed))).backward()
        optimizer.step()
    trainer.eval([batch()])
    assert len(passes) == 4
    assert_identical(trainer.network.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    "name",
    [
        "pad id 2",
        "plain divisor",
        "mean plus sum",
        "two heads in proportion",
        "tokens plus a penalty on weights",
    ],
)
def test_combined_batches_cost_two_hidden_passes_at_most_and_evaluations_two(name):
    trainer, passes = counted_passes(name)
    for seed in range(3):
        trainer.step(*pieces(batch(seed)))
    assert 12 < len(passes) <= 14
    passes.clear()
    for seed in range(3):
        trainer.eval(pieces(batch(seed)))
    assert 12 < len(passes) <= 14


def test_a_batch_of_one_sample_joins_the_others_in_a_loop_over_samples():
    loss, whole = LOSSES["sample by sample"], batch()
    assert_near(stepped(loss, pieces(whole, [4, 1, 6])), stepped(loss, [whole]))


def test_counts_out_of_proportion_are_said_once_and_resume_exactly(caplog):
    (whole, passes), (resumed, _) = (counted_passes("tokens plus sum") for _ in range(2))
    whole.step(*pieces(batch(0)))
    resumed.load_state_dict(whole.state_dict())
    passes.clear()
    for trainer in (whole, resumed):
        trainer.step(*pieces(batch(1)))
    assert len(passes) == 8
    assert caplog.text.count("out of proportion") == caplog.text.count("loss_weight") == 1
    assert_identical(tiny.snapshot(resumed), tiny.snapshot(whole))


def test_with_one_batch_on_each_rank_they_cost_no_counting_pass():
    for weights, passes in ranks.run(2, read_losses.with_one_batch_each, "tokens plus sum"):
        assert_near(weights, by_hand("tokens plus sum", 3)[0])
        assert passes == 3 + 2 + 1  # The steps, the trial, and the attempt that showed the counts.


def test_a_network_that_writes_to_its_batch_can_be_counted_first():
    def compute(network, batch):
        return LOSSES["tokens plus sum"](network, network(batch["x"].mul_(2)), batch)

    whole, split = (trainer_for(read_losses.network(), loss=ts.Objective(compute)) for _ in "ab")
    whole.step(batch())
    split.step(*pieces(batch()))
    assert_near(tiny.snapshot(split), tiny.snapshot(whole))


def dice(network, output, batch):
    guess, truth = output.sigmoid(), batch["depth"].clamp(max=1)
    return 1 - 2 * (guess * truth).sum() / (guess.sum() + truth.sum())


def rmse(network, output, batch):
    return F.mse_loss(output, batch["depth"]).sqrt()


def info_nce(network, output, batch):
    return F.cross_entropy(output[:, 0] @ output[:, 1].T, torch.arange(len(output)))


def entropy_of_the_mean(network, output, batch):
    mean = output.softmax(2).mean(0)
    return (mean * mean.log()).sum()


@pytest.mark.parametrize("loss", [dice, rmse, info_nce, entropy_of_the_mean])
def test_a_loss_that_is_no_weighted_mean_is_weighed_by_samples(loss):
    expected, data = read_losses.network(), pieces(batch())
    value = sum(computing(loss)(expected, each) * len(each["x"]) / 11 for each in data)
    value.backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()
    trainer = trainer_for(read_losses.network(), loss=ts.Objective(computing(loss)))
    with pytest.warns(match="WholeStep") if loss is info_nce else contextlib.nullcontext():
        assert trainer.eval(data)["loss"] == pytest.approx(value.item())
    assert trainer.step(*data).loss == pytest.approx(value.item())
    assert_near(trainer.network.state_dict(), expected.state_dict())


def test_an_ignore_index_that_is_edited_between_steps_takes_effect():
    def loss(output, y):
        return F.cross_entropy(output, y, ignore_index=ignored)

    whole, split = (trainer_for(tiny.mlp(), loss=loss) for _ in "ab")
    for ignored in (-100, 2, 0):  # noqa: B007
        whole.step(tiny.samples(16))
        split.step(*tiny.batches(2))
    assert_near(tiny.snapshot(split), tiny.snapshot(whole))


@pytest.mark.parametrize("options", [{}, {"kl_clip": 0.001}])
@pytest.mark.parametrize("name", ["pad id 2", "constant divisor", "depth > 0", "summed"])
def test_thors_factors_use_the_count_that_is_read(name, options):
    loss = LOSSES.get(name, lambda n, o, b: read_losses.tags(o, b, reduction="sum"))

    def weights(split, count="auto"):
        network = read_losses.network()
        objective = ts.Objective(computing(loss), count=count)
        trainer = trainer_for(
            network, ts.THOR(network, 0.01, refresh_steps=1, **options), objective
        )
        for seed in range(2):
            trainer.step(*pieces(batch(seed), split))
        return network.state_dict()

    counts = {"pad id 2": lambda b: b["valid"].sum(), "depth > 0": lambda b: (b["depth"] > 0).sum()}
    expected = weights([11], counts.get(name, "sum"))
    assert_near(weights(read_losses.SPLIT), expected)
    if name != "constant divisor":  # One batch alone can't show whether 100 is its size.
        assert_near(weights([11]), expected)


@pytest.mark.cuda
def test_no_trial_puts_an_index_out_of_range():
    """Doubled along its first dimension, this batch has more positions than the table."""

    class Positions(nn.Embedding):
        def forward(self, x):
            return super().forward(torch.arange(len(x), device=x.device))[:, None] * x

    def negatives(network, batch):
        return F.cross_entropy(network(batch[0]) @ network(batch[0] + 1).T, batch[1])

    warnings.simplefilter("ignore", UserWarning)
    by_time = ts.Objective(lambda network, x: network(x).square().mean())
    trainer = trainer_for(Positions(6, 3), loss=by_time, device="cuda")
    assert not trainer.step(*torch.randn(2, 6, 4, 3)).skipped
    data = [(torch.randn(8, 3), torch.arange(8))] * 3
    options = {"loss": ts.Objective(negatives), "device": "cuda"}
    assert not trainer_for(nn.Linear(3, 3), **options).step(*data).skipped
    with pytest.raises(ts.InputError, match="samples_per_step=12 cuts"):
        trainer_for(nn.Linear(3, 3), samples_per_step=12, **options).train(1, data)
    assert torch.ones(2, device="cuda").sum().item() == 2


def test_a_loss_that_differentiates_its_network_is_evaluated(caplog):
    def penalty(network, batch):
        x = batch[0].clone().requires_grad_()
        (gradient,) = torch.autograd.grad(network(x).square().sum(), x, create_graph=True)
        return gradient.square().mean()

    caplog.set_level("INFO", "truestep")
    trainer = trainer_for(tiny.mlp(), loss=ts.Objective(penalty))
    for _ in range(2):
        scores = trainer.eval(tiny.batches(3))
    assert scores["loss"] == pytest.approx(penalty(tiny.mlp(), tiny.samples(24)).item())
    assert caplog.text.count("with gradients on") == 1
    assert all(parameter.grad is None for parameter in trainer.network.parameters())


@pytest.mark.parametrize("name", read_losses.COUNTS_THAT_MAY_BE_ZERO)
@pytest.mark.parametrize("order", [[6, 7, 0, 1, 2, 3, 4], [0, 1, 6, 7, 2, 3, 4]])
def test_an_empty_mask_counts_for_nothing_in_the_trial_and_later(name, order):
    def loss(n, o, b):
        count = read_losses.COUNTS_THAT_MAY_BE_ZERO[name](b["valid"].sum())
        return (o.square() * b["depth"]).sum() / count

    whole = {key: value[order] for key, value in batch().items()}
    assert_near(stepped(loss, pieces(whole, [2, 2, 2, 1])), stepped(loss, [whole]))


def stepped(loss, batches, **options):
    trainer = trainer_for(read_losses.network(), loss=ts.Objective(computing(loss)), **options)
    loss_of_step = trainer.step(*batches).loss
    return trainer.network.state_dict(), loss_of_step, trainer.eval(batches)["loss"]


def first_token(o, b):
    return F.cross_entropy(o[:, 0], b["y"][:, 0])


AS_IN_A_PLAIN_LOOP = {
    "another loss": lambda n, o, b: first_token(o, b) if b["valid"].all() else o.square().mean(),
    "a penalty now and then": lambda n, o, b: (
        first_token(o, b) + (o.square().mean() if b["valid"].all() else 0)
    ),
    "after a check for NaN": lambda n, o, b: (
        o.abs().mean() if not o.isnan().any() and b["valid"].all() else o.square().mean()
    ),
    "the classes that a batch has": lambda n, o, b: sum(
        o[b["y"] == tag].square().mean() for tag in b["y"].unique()
    ),
    "over its own value": lambda n, o, b: (r := o.square().mean()) / r.detach(),
}


@pytest.mark.parametrize("name", AS_IN_A_PLAIN_LOOP)
def test_batches_that_take_other_branches_are_weighed_as_in_a_plain_loop(name, caplog):
    def plain():
        losses = (computing(loss)(network, own) * len(own["x"]) / 8 for own in batches)
        return sum(losses)

    loss, network = AS_IN_A_PLAIN_LOOP[name], read_losses.network()
    batches = pieces(batch(), [3, 2, 3, 3])[:3]
    (before := plain()).backward()
    torch.optim.SGD(network.parameters(), 0.1).step()
    assert_near(stepped(loss, batches), (network.state_dict(), before.item(), plain().item()))
    assert name != "a penalty now and then" or "out of proportion" not in caplog.text


class Balanced(nn.Module):
    """Its inner layer computes a part of the loss, but only for batches that ask for it."""

    class Inner(nn.Linear):
        def forward(self, batch):
            self.modes.append(torch.overrides.has_torch_function([batch["x"]]))
            output = super().forward(batch["x"])
            return output, output[batch["valid"]].square().mean() if batch["asks"].all() else 0

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.inner = self.Inner(3, 5)
        self.inner.modes = []

    def forward(self, **batch):
        output, extra = self.inner(batch)
        return output.square().mean() + extra


def test_the_watch_pauses_where_no_scalar_is_made_until_one_is():
    steps = [batch(seed) | {"asks": torch.full((11,), seed >= 2)} for seed in range(4)]
    network, expected = Balanced(), Balanced()
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (network, expected)]
    trainer = ts.create_trainer(network, None, optimizers[0], device="cpu")
    is_watched = []
    for whole in steps:
        trainer.step(*pieces(whole, [3, 3, 5]))
        is_watched.append(network.inner.modes[-1])
        optimizers[1].zero_grad()
        expected(**whole).backward()
        optimizers[1].step()
    assert_near(network.state_dict(), expected.state_dict())
    assert is_watched == [True, False, True, True]
