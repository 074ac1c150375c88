"""What is found, what `state=` adds and leaves out, and what is said of it."""

import collections
import copy
import itertools
import logging

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import truestep as ts
from support import simulated, tiny
from support.tiny import assert_identical, batches, mlp, poisoned, trainer_for
from support.tracing import Trace
from truestep.state import baseline, walker
from truestep.state.copies import TensorCopy


def with_shift(shift):
    """An objective that adds `shift()` to the network's output."""
    return ts.Objective(
        lambda network, batch: F.cross_entropy(network(batch[0]) + shift(), batch[1])
    )


def resumed_and_unbroken(build, folder, callbacks=list):
    def run(name, until=None):
        trainer = build()
        saving = [*callbacks(), ts.Checkpoint(folder / name)]
        trainer.train(1, batches(6), max_steps=until, callbacks=saving)
        return trainer.network.state_dict()

    run("stopped", until=3)
    return run("stopped"), run("unbroken")


def test_one_line_names_what_was_found_and_nothing_that_is_constant(caplog):
    calls, table = 0, torch.ones(4)

    def shift():
        nonlocal calls
        calls += 1
        network.centre += table
        return 0

    caplog.set_level("INFO", "truestep")
    network = mlp(batchnorm=True)
    network.centre = torch.zeros(4)
    trainer_for(network, loss=with_shift(shift)).train(1, batches(3))
    (line,) = caplog.messages
    assert set(line.rstrip(".").partition(": ")[2].split(", ")) == {"calls", "network.centre"}


@pytest.mark.parametrize("width", [4, 40_000], ids=["small", "large"])
def test_a_teacher_that_a_callback_moves_is_resumed(width, tmp_path):
    def build():
        network = mlp()
        teachers[:] = [teacher := nn.Linear(width, 4).requires_grad_(False)]
        return trainer_for(network, loss=with_shift(lambda: teacher.weight[:, 0]))

    def move(trainer, result):
        teachers[0].weight.data.lerp_(trainer.network[4].bias[:, None].detach(), 0.5)

    teachers = []
    assert_identical(
        *resumed_and_unbroken(build, tmp_path, lambda: [tiny.Calls("on_step_end", move)])
    )


class Schedule:
    """Keeps its place where no search can see it."""

    def __init__(self):
        self.places = itertools.count()

    def __call__(self):
        return next(self.places) * torch.arange(4.0)

    def state_dict(self):
        return {"place": next(copy.copy(self.places))}

    def load_state_dict(self, state):
        self.places = itertools.count(state["place"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_state_names_what_is_not_found(tmp_path):
    def build():
        schedule, network, seen = Schedule(), mlp(), {"rows": 0}

        def count(module, args, output):
            seen["rows"] += len(output)
            return output * (1 + seen["rows"] / 100)

        network.register_forward_hook(count)
        state = {"schedule": schedule, "seen": seen}
        return trainer_for(network, loss=with_shift(schedule), state=state)

    assert_identical(*resumed_and_unbroken(build, tmp_path))


def test_none_leaves_a_name_out():
    calls = 0

    def shift():
        nonlocal calls
        calls += 1
        return 0

    trainer = trainer_for(mlp(), loss=with_shift(shift), state={"calls": None})
    trainer.step(*batches(2))
    assert (calls, trainer.state_dict()["user_state"]) == (4, {})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"state": {"file": iter([1])}}, ts.InputError, r"state\['file'\] holds a list_iterator"),
        ({"state": {"all": [torch.ones(1), object()]}}, ts.InputError, "can't store"),
        ({"state": {"step": 3}}, ts.InputError, "Put it in a list or a dict"),
        ({"state": [torch.ones(1)]}, TypeError, "state must be a dict"),
        ({"local_buffers": "1.running_man"}, ts.InputError, "no buffer.*'1.running_mean'"),
        ({"local_buffers": [3]}, TypeError, "paths or globs"),
        ({"split_on_oom": "yes"}, ts.InputError, "True, False or 'auto'"),
    ],
)
def test_a_bad_option_is_refused_before_any_step(options, error, message):
    with pytest.raises(error, match=message):
        trainer_for(mlp(batchnorm=True), **options)


def test_what_cannot_be_stored_or_is_gone_is_named_and_stops_nothing(tmp_path, caplog):
    def first_shift():
        nonlocal latest, calls
        latest, calls = torch.distributions.Normal(0, 1), calls + 1
        return 0

    latest, calls = None, 0
    for until, shift in ((2, first_shift), (None, lambda: 0)):
        trainer = trainer_for(mlp(), loss=with_shift(shift))
        trainer.train(1, batches(4), max_steps=until, callbacks=[ts.Checkpoint(tmp_path)])
    assert trainer.global_step == 4
    unstored, gone = caplog.messages
    assert unstored.startswith("latest changes in training, but holds a Normal")
    assert gone.startswith("calls is in the checkpoint, but is gone")


def test_a_list_that_only_grows_is_cut_back_and_not_saved():
    def compute(network, batch):
        sizes.append(len(batch[0]))
        return network(batch[0]).square().mean()

    sizes = []
    trainer = trainer_for(mlp(), loss=ts.Objective(compute), gradient_accumulation_steps=2)
    for epoch in (1, 2):
        sizes.clear()
        trainer.train(epoch, batches(4), eval_data=batches(2, 3))
        assert sizes == [8] * 4 + [3] * 2
    assert trainer.state_dict()["user_state"] == {}


def test_an_evaluation_keeps_what_only_it_changes():
    def compute(network, batch):
        counts["training" if network.training else "evaluation"] += 1
        counts["both"] += 1
        return network(batch[0]).square().mean()

    counts = {"training": 0, "evaluation": 0, "both": 0}
    trainer_for(mlp(), loss=ts.Objective(compute)).train(2, batches(3), eval_data=batches(2))
    assert counts == {"training": 6, "evaluation": 4, "both": 6}


@pytest.mark.parametrize("raises", [False, True], ids=["skipped", "raised"])
def test_a_skip_and_an_error_undo_only_tensors(raises):
    def compute(network, batch):
        output = network(batch[0])
        state["centre"] += output.detach().mean(0)
        state["calls"] += 1
        if raises and output.isnan().any():
            raise ValueError
        return F.cross_entropy(output, batch[1])

    state, (good,) = {"centre": torch.zeros(4), "calls": 0}, batches(1)
    trainer = trainer_for(mlp(), loss=ts.Objective(compute))
    for batch in (poisoned(good), good, poisoned(good)):
        try:
            trainer.step(batch)
        except ValueError:
            assert raises
    assert_identical(state, {"centre": mlp()(good[0]).detach().mean(0), "calls": 3})


class Hooked(nn.Module):
    has_hook = False

    def forward(self, x):
        if not self.has_hook:
            self.register_forward_hook(lambda module, args, output: output * 2)
            self.has_hook = True
        return x


class Lazy(nn.Linear):
    """Sets its cache and its centre up in its first pass."""

    def __init__(self):
        super().__init__(tiny.FEATURES, tiny.CLASSES)
        self.length, self.table, self.centre = 0, None, torch.zeros(tiny.FEATURES)
        self.has_centre = False

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table = len(x), torch.arange(len(x))[:, None] / 10
        if not self.has_centre:
            self.has_centre = bool(self.centre.copy_(x.mean(0)).numel())
        return super().forward(x - self.centre) + self.table[: len(x)]


def test_what_a_module_sets_up_lazily_stays_consistent_through_trials_skips_and_resumes():
    (first, second), data = (nn.Sequential(Hooked(), Lazy()) for _ in range(2)), batches(4)
    trainer = trainer_for(first, loss=lambda output, y: output.square().mean())
    assert trainer.step(poisoned(data[0]), data[1]).skipped
    assert not trainer.step(*data[2:]).skipped
    resumed = trainer_for(second, loss=lambda output, y: output.square().mean())
    resumed.load_state_dict(trainer.state_dict())
    resumed.step(data[0])
    assert [len(each[0]._forward_hooks) for each in (first, second)] == [1, 1]
    assert first[1].centre.any() and torch.equal(first[1].centre, second[1].centre)


def test_loading_an_earlier_state_puts_back_what_had_not_changed_by_then():
    counter = collections.Counter(calls=0)
    trainer = trainer_for(mlp(), loss=with_shift(lambda: counter.update(calls=1) or 0))
    start = copy.deepcopy(trainer.state_dict())
    trainer.train(1, batches(3))
    trainer.load_state_dict(start)
    assert counter == {"calls": 0}


def test_the_walker_ends_soon_on_cycles_and_on_a_million_items(caplog, monkeypatch):
    def shift():
        return 0 * len(data) * len(loop) * len(vocabulary)

    data, vocabulary = [[0.0]] * 1_000_000, dict.fromkeys(range(100_000), 1)
    loop = {"self": None, "deep": (deep := [])}
    loop["self"] = loop
    for _ in range(10_000):
        deep.append(deep := [])
    entered, enter = [], walker.Walk._enter
    monkeypatch.setattr(walker.Walk, "_enter", lambda *args: entered.append(None) or enter(*args))
    trainer_for(mlp(), loss=with_shift(shift)).train(1, batches(20))
    assert len(entered) < 25_000
    assert caplog.text.count("data has over 1,000 items") == 1


def test_the_trainer_loaders_loggers_and_callbacks_are_not_searched():
    def shift():
        logger.debug("%s", (trainer.global_step, loader, steps, optimizer))
        return 0

    network, logger, steps = mlp(), logging.getLogger("mine"), tiny.Steps()
    optimizer, loader = (
        torch.optim.Adam(network.parameters()),
        torch.utils.data.DataLoader(tiny.Augmented(24), 8),
    )
    trainer = trainer_for(network, optimizer, with_shift(shift))
    trainer.train(1, loader, callbacks=[steps])
    assert trainer.state_dict()["user_state"] == {}


@pytest.mark.parametrize("make", [torch.zeros, np.zeros])
def test_a_limit_of_size_is_said_when_it_is_met(make, monkeypatch, caplog):
    def shift():
        nonlocal table
        table += 1
        return 0

    monkeypatch.setattr(baseline, "MOST_COPIED_BYTES", 1000)
    table = make(100_000)
    trainer_for(mlp(), loss=with_shift(shift)).step(poisoned(batches(1)[0]))
    assert any(line.startswith("table") and "too large" in line for line in caplog.messages)


def test_a_large_frozen_model_is_not_copied_and_leaves_room_for_other_state(monkeypatch):
    def shift():
        queue.add_(1)
        return 0

    monkeypatch.setattr(baseline, "MOST_COPIED_BYTES", 100_000)
    monkeypatch.setattr(baseline, "MOST_OF_A_LARGE_MODEL", 10_000)
    network, queue = mlp(), torch.zeros(10_000)
    network[1].base = nn.ParameterList(torch.zeros(2000) for _ in range(20)).requires_grad_(False)
    with Trace() as trace:
        trainer_for(network, loss=with_shift(shift)).step(poisoned(batches(1)[0]))
    copied = [args[0].numel() for func, args, *_ in trace.calls if "_to_copy" in func.__name__]
    assert copied.count(2000) == 1 and not queue.any()


def test_a_step_does_not_touch_frozen_weights():
    network, data = mlp(), batches(2)
    network.unused = nn.Linear(300, 300).requires_grad_(False)
    network.forward = nn.Sequential(*list(network)[:-1]).forward
    trainer = trainer_for(network)
    trainer.step(data[0])
    with Trace() as trace:
        trainer.step(data[1])
    sizes = [arg.numel() for _, args, *_ in trace.calls for arg in args if torch.is_tensor(arg)]
    assert max(sizes) < 300 * 300


@pytest.mark.simulated
def test_state_that_keeps_its_shape_makes_the_host_wait_for_nothing():
    def compute(network, batch):
        output = network(batch[0])
        network.centre.lerp_(output.detach().mean(0), 0.5)
        network.carried, network.latest = (output.detach(), output.detach()), output
        network.calls += 1
        return F.cross_entropy(output - network.centre, batch[1])

    network, data = mlp(batchnorm=True).cuda(), [[t.cuda() for t in each] for each in batches(2)]
    network[0].requires_grad_(False)
    network.centre, network.calls = torch.zeros(4, device="cuda"), 0
    trainer, bad = (
        trainer_for(network, loss=ts.Objective(compute), device="cuda"),
        poisoned(data[1]),
    )
    for batch in data:
        trainer.step(batch)
    expected, waits = (
        copy.deepcopy((network.centre, network.carried)),
        simulated.STATE.waits,
    )
    trainer.step(bad)
    assert simulated.STATE.waits == waits
    assert_identical((network.centre, network.carried), expected)


def test_a_trial_leaves_no_trace_in_a_trained_parameter_that_a_pass_replaces():
    class Moved(nn.Linear):
        def forward(self, x):
            output = super().forward(x)
            self.bias = nn.Parameter(self.bias + 1)
            return output

    network = Moved(tiny.FEATURES, tiny.CLASSES)
    expected = network.bias.detach() + 2
    trainer_for(network, loss=lambda output, y: output.mean()).step(*batches(2))
    torch.testing.assert_close(network.bias.detach(), expected)


def test_a_network_may_hold_a_module_whose_hash_follows_its_state():
    """Those of torchmetrics are such."""

    class Seen(nn.Module):
        total = 0

        def __hash__(self):
            return hash(self.total)

        def forward(self, x):
            self.total += len(x)
            return x

    class Scored(nn.Sequential):
        def forward(self, x, y):
            return super().forward(x).mean()

    network = Scored(mlp(), Seen())
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    ts.create_trainer(network, None, optimizer, device="cpu").train(1, batches(3))
    assert network[1].total == 24


def test_a_librarys_module_sets_its_helpers_up_again_after_a_resume(caplog):
    def trainer():
        def compute(network, x):
            boxes = [torch.tensor([[0.0, 0, 4, 4]])]
            return network["pool"]({"0": network["conv"](x)}, boxes, [(8, 8)]).square().mean()

        torch.manual_seed(0)
        pool = torchvision.ops.MultiScaleRoIAlign(["0"], 2, 1)
        network = nn.ModuleDict({"conv": nn.Conv2d(1, 2, 1), "pool": pool})
        return trainer_for(network, loss=ts.Objective(compute), channels_last=False)

    first, resumed, images = trainer(), trainer(), torch.ones(1, 1, 8, 8)
    first.step(images)
    resumed.load_state_dict(first.state_dict())
    assert first.step(images).loss == resumed.step(images).loss
    assert "afresh" not in caplog.text


def test_a_tensor_that_is_rewritten_between_steps_is_not_compared_in_each(monkeypatch):
    network, compared = tiny.mlp(), []
    network.table, differs = torch.ones(100_000), TensorCopy.differs
    trainer = tiny.trainer_for(network)
    for step in range(8):
        if step == 5:
            monkeypatch.setattr(TensorCopy, "differs", lambda c: compared.append(c) or differs(c))
        network.table.fill_(1 + (step == 7))
        trainer.step(*tiny.batches(1))
    assert not compared
    other = tiny.mlp()
    other.table = torch.ones(100_000)
    tiny.trainer_for(other).load_state_dict(trainer.state_dict())
    assert other.table.eq(2).all()
