"""What a plain loop does by itself: read data when it is due, and follow others' conventions."""

import copy
import inspect
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import truestep as ts
from support import tiny
from support.tiny import assert_identical, assert_near, batches, mlp, trainer_for
from truestep.precision.levels import Precision


class Episodes(IterableDataset):
    """Each holds the policy's bias at the time that it was played."""

    def __init__(self, policy, count=6):
        self.policy, self.count, self.played = policy, count, 0

    def __iter__(self):
        while self.played < self.count:
            self.played += 1
            yield self.policy.bias.detach().clone()
        self.played = 0


class WithLength(Episodes):
    def __len__(self):
        return self.count


class WithState(Episodes):
    def state_dict(self):
        return {"played": self.played}

    def load_state_dict(self, state):
        self.played = state["played"]


def on_policy(policy, episodes):
    assert torch.equal(episodes.reshape(-1, 3)[0], policy.bias)
    return policy(episodes).square().mean()


@pytest.mark.parametrize("wrap", [iter, lambda data: data, lambda data: DataLoader(data, 2)])
@pytest.mark.parametrize("kind", [Episodes, WithLength, WithState])
def test_episodes_come_from_the_policy_of_their_step(kind, wrap, tmp_path):
    def nudge(trainer, result):
        policy.bias.data += 1

    policy = nn.Linear(3, 3)
    trainer = trainer_for(policy, loss=ts.Objective(on_policy))
    callbacks = [tiny.Calls("on_step_end", nudge), ts.Checkpoint(tmp_path, every_steps=2)]
    data = wrap(kind(policy))
    (summary,) = trainer.train(1, data, eval_data=[policy.bias.detach()], callbacks=callbacks)
    assert summary["step"] == (3 if isinstance(data, DataLoader) else 6) and "eval" in summary


def test_no_episode_is_played_that_is_not_trained_on():
    episodes = Episodes(policy := nn.Linear(3, 3))
    trainer_for(policy, loss=ts.Objective(on_policy)).train(1, iter(episodes), max_steps=4)
    assert episodes.played == 4


def first_inputs(script_seed, folder=None, until=None, **options):
    network, seen = nn.Sequential(nn.Dropout(0.5), nn.Linear(tiny.FEATURES, 4)), []
    network[1].register_forward_pre_hook(lambda _, args: seen.append(args[0].tolist()))
    torch.seed() if script_seed is None else torch.manual_seed(script_seed)
    trainer = trainer_for(network, **options)
    data = DataLoader(tiny.dataset(16), 4, shuffle=True)
    trainer.train(1, data, max_steps=until, callbacks=[ts.Checkpoint(folder)] if folder else [])
    return trainer.settings["seed"], seen


def test_the_seed_is_the_scripts():
    runs = [first_inputs(seed) for seed in (1, 2, 3)]
    assert [seed for seed, _ in runs] == [1, 2, 3]
    assert len({repr(seen) for _, seen in runs}) == 3
    assert first_inputs(1) == first_inputs(7, seed=1) == runs[0]
    assert first_inputs(None) == first_inputs(7, seed=0)


def test_a_resume_keeps_the_checkpoints_seed(tmp_path, caplog):
    (_, before), (seed, after) = first_inputs(1, tmp_path, until=2), first_inputs(2, tmp_path)
    assert (seed, before + after) == first_inputs(1)
    assert not caplog.messages


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adagrad])
@pytest.mark.parametrize("schedule", ["none", "function", "PyTorch's", "timm's"])
def test_timms_lr_scale_is_applied_once(schedule, optimizer, tmp_path):
    from timm.scheduler import StepLRScheduler

    def build():
        network = mlp()
        scales = {network[0]: 0.25, network[4]: 0.5}
        groups = [{"params": layer.parameters(), "lr_scale": s} for layer, s in scales.items()]
        return network, optimizer(groups, lr=0.1)

    expected, by_hand = build()
    for update, (x, y) in enumerate(batches(4)):
        for group in by_hand.param_groups:
            group["lr"] = 0.1 * (1 if schedule == "none" else 0.5**update) * group["lr_scale"]
        by_hand.zero_grad()
        F.cross_entropy(expected(x), y).backward()
        by_hand.step()
    for until in (2, None):
        network, own = build()
        source = {
            "none": lambda own: None,
            "function": lambda own: lambda update: 0.1 * 0.5**update,
            "PyTorch's": lambda own: torch.optim.lr_scheduler.ExponentialLR(own, 0.5),
            "timm's": lambda own: StepLRScheduler(own, 1, 0.5, t_in_epochs=False),
        }[schedule](own)
        trainer = trainer_for(network, own, lr_schedule=source)
        trainer.train(1, batches(4), max_steps=until, callbacks=[ts.Checkpoint(tmp_path)])
    assert_near(network.state_dict(), expected.state_dict())


@pytest.mark.parametrize("is_root", [True, False])
def test_a_module_with_a_train_method_of_its_own_trains_and_is_evaluated(is_root):
    class SelfTaught(nn.Sequential):
        def train(self, inputs, targets):
            raise NotImplementedError

    own = SelfTaught(*mlp(dropout=0.5))
    network, plain = own if is_root else nn.Sequential(own), mlp(dropout=0.5)
    histories = [
        trainer_for(n).train(1, batches(3), eval_data=batches(1)) for n in (network, plain)
    ]
    assert histories[0][0]["eval"] == histories[1][0]["eval"]
    assert_identical(own.state_dict(), plain.state_dict())


@pytest.mark.parametrize("entry", [nn.Linear, "Linear", "nn.Linear", "nn.Dense", "[04]", "objects"])
def test_every_option_names_modules_in_the_same_way(entry):
    def calls_and_modes(option, **options):
        network, seen = mlp(), []
        for layer in (network[0], network[4]):
            layer.forward = lambda x, layer=layer: note(layer, x, seen)
        entries = [network[0], network[4]] if entry == "objects" else entry
        trainer_for(network, **{option: entries}, **options, state={"seen": None}).step(*batches(1))
        return seen

    def note(layer, x, seen):
        output = nn.Linear.forward(layer, x)
        seen.append((layer.training, output.dtype))
        return output

    fp32 = torch.float32
    assert calls_and_modes("keep_eval") == [(False, fp32)] * 2
    assert calls_and_modes("amp_black_list", amp_level="O2", loss_scale=1) == [(True, fp32)] * 2
    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        assert calls_and_modes("activation_checkpointing") == [(True, fp32)] * 4


@pytest.mark.parametrize("casting", ["rules", "native"])
def test_a_class_name_does_not_decide_its_precision(casting):
    def dtypes(name):
        scale = type(name, (nn.Module,), {"forward": lambda self, x: x * 2})()
        error = type(name, (nn.Module,), {"forward": lambda self, x, target: (x - target).sum()})()
        network = nn.ModuleList([nn.Linear(3, 3), scale, error])
        with Precision(network, "cpu", level="O2", dtype="bf16", casting=casting).applied():
            hidden = scale(network[0](torch.ones(2, 3)))
            return hidden.dtype, error(hidden, torch.ones(2, 3)).dtype

    assert dtypes("ScaleLoss") == dtypes("Scale") == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(),
        lambda output, y: F.cross_entropy(output, y),
        ts.Objective(lambda network, batch: F.cross_entropy(network(batch[0]), batch[1])),
        ts.WholeStep(lambda network, batch: network(batch[0]), lambda _, rows: rows.std()),
    ],
    ids=["known", "read", "objective", "whole step"],
)
def test_at_most_14_of_our_frames_lie_between_train_and_forward(loss):
    def count(*_):
        files = [frame.filename for frame in inspect.stack(0)]
        depths.append(sum(Path(ts.__file__).parent in Path(file).parents for file in files))

    depths, network = [], mlp()
    network[0].register_forward_pre_hook(count)
    trainer_for(network, loss=copy.copy(loss), amp_level="O1").train(1, batches(2))
    assert 0 < max(depths) <= 14


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("scripted", ["network", "layer", "teacher"])
def test_torchscript_modules_train_as_ordinary_ones_do(scripted):
    def weights(script):
        torch.manual_seed(0)
        first, teacher = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4)), nn.Linear(6, 4)
        network = nn.Sequential(script(first) if scripted == "layer" else first, nn.Linear(4, 4))
        network = script(network) if scripted == "network" else network
        teacher = script(teacher) if scripted == "teacher" else teacher
        loss = ts.Objective(lambda n, batch: F.mse_loss(n(batch[0]), teacher(batch[0]).detach()))
        trainer = trainer_for(network, loss=loss, ema=True)
        trainer.step(*batches(2))
        assert trainer.step((torch.full((8, 6), torch.nan),)).skipped
        trainer.load_state_dict(copy.deepcopy(trainer.state_dict()))
        trainer.step(*batches(2))
        return dict(network.state_dict()), trainer.eval(batches(2))

    assert_near(weights(torch.jit.script), weights(lambda module: module))
