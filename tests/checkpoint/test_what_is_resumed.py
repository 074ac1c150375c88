"""Whatever a run has saved, it resumes from. What it could not save is refused before a step."""

import collections
import copy
import enum
import functools
import io
import pathlib
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau, SequentialLR, StepLR

import truestep as ts
from support.tiny import FEATURES, Calls, assert_identical, batches, mlp, snapshot, trainer_for
from truestep.checkpoint import read_weights

DATA = batches(2)


def assert_resumes(run, tmp_path):
    """`run(folder, epochs)` builds all afresh and trains. Returns the resumed run's trainer."""
    whole = run(tmp_path / "whole", 4)
    for epochs in (2, 3, 4):
        resumed = run(tmp_path / "broken", epochs)
    assert_identical(snapshot(resumed), snapshot(whole))
    return resumed


def training(build, **options):
    def run(folder, epochs):
        trainer = trainer_for(build(), ema=True)
        trainer.train(epochs, DATA, callbacks=[ts.Checkpoint(folder, **options)])
        return trainer

    return run


def quantised():
    network = mlp()
    network.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    return torch.ao.quantization.prepare_qat(network)


class Centred(nn.Module):
    """Subtracts the mean of the rows in `seen`, which `change` sets before each training pass."""

    def __init__(self, change, **buffers):
        super().__init__()
        self.body, self._change = mlp(), change
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, x):
        if self.training:
            self.register_buffer("seen", self._change(getattr(self, "seen", None), x))
        return self.body(x if self.seen is None else x - self.seen.to_dense().mean(0))


def first_only(seen, x):
    return x.clone() if seen is None else seen


NETWORKS = {
    "quantised": quantised,
    "None at first": lambda: Centred(first_only, seen=None),
    "registered in a pass": lambda: Centred(first_only),
    "growing": lambda: Centred(lambda seen, x: torch.cat([seen, x]), seen=torch.ones(3, FEATURES)),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("kind", NETWORKS)
def test_buffers_that_get_their_shape_in_training(kind, tmp_path):
    trainer, fresh = assert_resumes(training(NETWORKS[kind]), tmp_path), NETWORKS[kind]()
    assert not ts.load_weights(fresh, tmp_path / "broken").problems()
    assert_identical(fresh.state_dict(), trainer.network.state_dict())


def test_a_buffer_that_training_unsets(tmp_path):
    build = functools.partial(Centred, lambda seen, x: None, seen=torch.ones(3, FEATURES))
    assert assert_resumes(training(build), tmp_path).network.seen is None


def test_a_constant_buffer_of_another_shape_is_still_refused(tmp_path):
    training(lambda: Centred(first_only, seen=torch.ones(3, FEATURES)))(tmp_path, 1)
    with pytest.raises(ts.CheckpointError, match=r"'seen' has shape \(3, 6\) there"):
        training(lambda: Centred(first_only, seen=torch.ones(4, FEATURES)))(tmp_path, 2)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_buffer_is_saved_without_its_zeros(layout, tmp_path):
    def build(scale=1.0):
        network = mlp()
        one = torch.sparse_coo_tensor([[0], [5]], [scale], (10, 10**12), check_invariants=True)
        network.register_buffer("graph", one.coalesce().to_sparse(layout=layout))
        return network

    training(build)(tmp_path, 1)
    graph = training(lambda: build(2.0))(tmp_path, 2).network.graph
    assert (graph.layout, graph.values().tolist()) == (layout, [1.0])


class WithExtraState(nn.Module):
    def __init__(self, state, change=lambda state: state):
        super().__init__()
        self.body, self.state, self._change = mlp(), copy.deepcopy(state), change

    def forward(self, x):
        self.state = self._change(self.state)
        return self.body(x)

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


Pair = collections.namedtuple("Pair", ["count", "path"])
Level = enum.IntEnum("Level", ["LOW", "HIGH"])
EXTRA_STATES = {
    "growing tensor": (torch.zeros(1), lambda s: torch.cat([s, s[-1:] + 1])),
    "None, then a tensor": (None, lambda s: torch.ones(2) if s is None else s + 1),
    "a tensor, then text": (torch.ones(2), lambda s: s + "a" if isinstance(s, str) else ""),
    "named tuple": (
        Pair(np.int32(0), pathlib.Path("a")),
        lambda s: Pair(s.count + 1, s.path / "b"),
    ),
    "defaultdict": (collections.defaultdict(int), lambda s: s | {len(s): s["missing"]}),
    "others": (
        [0j, Level.LOW, range(1), torch.device("cpu"), types.SimpleNamespace(a=bytearray(1))],
        lambda s: [s[0] + 1j, Level.HIGH, range(len(s[2]) + 1), *s[3:]],
    ),
}


@pytest.mark.parametrize("kind", EXTRA_STATES)
def test_extra_state_of_any_type_and_size(kind, tmp_path):
    first, change = EXTRA_STATES[kind]
    run = training(lambda: WithExtraState(first, change))
    expected = repr(run(tmp_path / "whole", 3).network.state)
    run(tmp_path / "broken", 2)
    assert repr(run(tmp_path / "broken", 3).network.state) == expected
    ts.load_weights(fresh := WithExtraState(first), tmp_path / "broken")
    assert repr(fresh.state) == expected


def test_extra_state_from_a_pytorch_file(tmp_path):
    torch.save(WithExtraState({"sizes": [1, 2]}).state_dict(), tmp_path / "weights.pt")
    ts.load_weights(fresh := WithExtraState(None), tmp_path / "weights.pt")
    assert fresh.state == {"sizes": [1, 2]}


class HoldsAFile(ts.Callback):
    def on_train_begin(self, trainer):
        self._file = io.StringIO()

    def state_dict(self):
        return {"file": self._file}


@pytest.mark.parametrize(
    ("state", "callbacks", "message"),
    [
        ({"rule": len}, [], "network/_extra_state/rule, which is a builtin"),
        (torch.zeros(2, dtype=torch.bits8), [], "a tensor of torch.bits8"),
        (None, [HoldsAFile()], "callbacks/HoldsAFile 1/file, which is a StringIO"),
    ],
)
def test_what_cannot_be_stored_is_refused_before_a_step(state, callbacks, message, tmp_path):
    trainer = trainer_for(WithExtraState(state))
    with pytest.raises(ts.CheckpointError, match=message):
        trainer.train(1, DATA, callbacks=[ts.Checkpoint(tmp_path), *callbacks])
    assert trainer.global_step == 0


class Distilled(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = mlp(), mlp(seed=1).requires_grad_(False)

    def forward(self, x):
        self.teacher[0].weight.data.lerp_(self.student[0].weight.data, 0.1)
        return self.student(x) + self.teacher(x)


def test_trainable_only_keeps_a_frozen_weight_that_moves(tmp_path):
    assert_resumes(training(Distilled, trainable_only=True), tmp_path)
    saved = [key for key in read_weights(tmp_path / "broken") if key.startswith("teacher")]
    assert saved == ["teacher.0.weight"]


def test_trainable_only_keeps_what_an_earlier_call_trained(tmp_path):
    def run(folder, epochs):
        trainer = trainer_for(mlp())
        for until, trains in ((1, True), (epochs, False)):
            trainer.network[0].requires_grad_(trains)
            trainer.train(until, DATA, callbacks=[ts.Checkpoint(folder, trainable_only=True)])
        return trainer

    assert_resumes(run, tmp_path)


@pytest.mark.parametrize("half", [False, True], ids=["fp32", "masters"])
@pytest.mark.parametrize("adds_group", [False, True], ids=["same group", "new group"])
@pytest.mark.parametrize("by", ["callback", "script"])
def test_a_backbone_that_is_unfrozen_after_an_epoch(by, adds_group, half, tmp_path):
    def run(folder, epochs):
        network = mlp(batchnorm=True).to(torch.bfloat16 if half else torch.float32)
        backbone = nn.ModuleList(network[:2])
        optimizer = torch.optim.Adam((network[4] if adds_group else network).parameters(), 0.05)
        options = {"amp_level": "O3", "amp_dtype": "bf16"} if half else {}
        trainer = trainer_for(network, optimizer, ema=True, lr_schedule=[0.05, 0.02], **options)

        def freeze(*_):
            backbone.requires_grad_(False).eval()

        def unfreeze(*_):
            backbone.requires_grad_(True).train()
            if adds_group:
                optimizer.add_param_group({"params": backbone.parameters(), "lr": 0.01})

        callbacks = [ts.Checkpoint(folder)]
        if by == "script":
            freeze()
            trainer.train(1, DATA, callbacks=callbacks)
            unfreeze()
        else:
            after_first = Calls("on_epoch_end", lambda t, _: t.epoch == 1 and unfreeze())
            callbacks += [Calls("on_train_begin", freeze), after_first]
        trainer.train(epochs, DATA, callbacks=callbacks)
        return trainer

    network = assert_resumes(run, tmp_path).network
    assert network[1].num_batches_tracked == 3 * len(DATA)
    assert not network[0].weight.float().allclose(mlp(batchnorm=True)[0].weight, atol=0.005)


def unfreezing_in_stages(folder, steps, by="script"):
    """Trains the head, and gives the optimizer one more layer after steps 1 and 3."""
    network = mlp(batchnorm=True)
    optimizer = torch.optim.Adam(network[4].parameters(), 0.05)
    trainer, callbacks = trainer_for(network, optimizer), [ts.Checkpoint(folder)]
    trainer.train(None, DATA, max_steps=1, callbacks=callbacks)
    for layer, until in ((1, 3), (0, steps)):
        group = {"params": list(network[layer].parameters())[: 1 if by == "part" else None]}
        add = Calls("on_train_begin", lambda _, group=group: optimizer.add_param_group(group))
        saved_groups = trainer.state_dict()["optimizers"][0]["state_dict"]["param_groups"]
        assert len(saved_groups) == 1 + (trainer.global_step > 1) + (trainer.global_step > 3)
        if by != "hook":
            add.on_train_begin(trainer)
        trainer.train(None, DATA, max_steps=until, callbacks=callbacks + [add] * (by == "hook"))
        assert any(each is group for each in optimizer.param_groups)
    assert "add_param_group" not in vars(optimizer)
    return trainer


@pytest.mark.parametrize("by", ["script", "hook"])
def test_groups_that_the_script_adds_again_get_their_saved_state(by, tmp_path):
    assert_resumes(lambda folder, steps: unfreezing_in_stages(folder, steps + 2, by), tmp_path)


def test_a_group_that_is_added_again_with_other_parameters_is_refused(tmp_path):
    unfreezing_in_stages(tmp_path, 4)
    with pytest.raises(ts.InputError, match="overlaps the checkpoint's parameter group 1"):
        unfreezing_in_stages(tmp_path, 5, by="part")


def test_a_layer_that_the_script_no_longer_freezes_trains(tmp_path):
    frozen = mlp()
    frozen[0].requires_grad_(False)
    training(lambda: frozen)(tmp_path, 1)
    assert not training(mlp)(tmp_path, 2).network[0].weight.equal(frozen[0].weight)


def test_a_group_that_is_added_to_a_phase_is_trained_and_resumed(tmp_path):
    def run(folder, epochs):
        network = mlp()
        optimizer = torch.optim.Adam(network[4].parameters())
        group = {"params": network[0].parameters()}
        add = Calls("on_epoch_end", lambda t, _: t.epoch == 1 and optimizer.add_param_group(group))
        phases = {"only": ts.Phase(nn.CrossEntropyLoss(), optimizer)}
        trainer = ts.create_trainer(network, phases, None, device="cpu")
        trainer.train(epochs, DATA, callbacks=[add, ts.Checkpoint(folder)])
        assert len(optimizer.param_groups) == 2
        return network[0].weight

    run(tmp_path / "broken", 2)
    run(tmp_path / "broken", 2)  # A finished run keeps the group too.
    assert_identical(resumed := run(tmp_path / "broken", 3), run(tmp_path / "whole", 3))
    assert not resumed.equal(mlp()[0].weight)


class Warmup(LRScheduler):
    """Holds the scheduler that follows it, as the common warm-up packages do."""

    def __init__(self, optimizer, after):
        self.after, self.table, self.shape = after, np.array([0.1, 0.5]), lambda share: share**2
        super().__init__(optimizer)

    def step(self):
        if self.last_epoch < 1:
            super().step()
        else:
            self.after.step()

    def get_lr(self):
        return [rate * self.shape(self.table[self.last_epoch]) for rate in self.base_lrs]


def scheduled(folder, epochs, period=3, in_sequence=False):
    network = mlp()
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    schedule = Warmup(optimizer, StepLR(optimizer, period, 0.5))
    if in_sequence:
        schedule = SequentialLR(optimizer, [schedule, StepLR(optimizer, 1)], [100])
    trainer = trainer_for(network, optimizer, lr_schedule=schedule)
    trainer.train(epochs, DATA, callbacks=[ts.Checkpoint(folder)])
    return trainer


@pytest.mark.parametrize("in_sequence", [False, True])
def test_a_scheduler_that_holds_another(in_sequence, tmp_path):
    trainer = assert_resumes(functools.partial(scheduled, in_sequence=in_sequence), tmp_path)
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.1 * 0.5**2 / 4)
    with pytest.raises(ts.CheckpointError, match="had other options"):
        scheduled(tmp_path / "broken", 5, period=2, in_sequence=in_sequence)


def test_a_plateau_schedule_without_its_metric_is_refused_before_a_step():
    network = mlp()
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    trainer = trainer_for(network, optimizer, lr_schedule=ReduceLROnPlateau(optimizer, "max"))
    with pytest.raises(ValueError, match="Pass metrics"):
        trainer.train(1, DATA, eval_data=DATA)
    assert trainer.global_step == 0


def test_the_users_tensors_can_still_be_resized_after_a_run(tmp_path):
    class Ordered(torch.utils.data.IterableDataset):
        def __init__(self):
            self.order, self.targets = torch.arange(2), torch.zeros(8, 3, dtype=torch.int64)

        def __iter__(self):
            return ((torch.ones(8, 2, 3), self.targets) for _ in self.order)

    network, data = nn.Conv1d(2, 2, 1), Ordered()
    network.bias.requires_grad_(False)
    loader = torch.utils.data.DataLoader(data, batch_size=None)
    trainer_for(network).train(2, loader, callbacks=[ts.Checkpoint(tmp_path, trainable_only=True)])
    for tensor in (network.bias, data.order, data.targets):
        assert len(tensor.resize_(100)) == 100
