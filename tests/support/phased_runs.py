"""A GAN and a contrastive run, for tests to start in processes of their own."""

import copy
import os
import signal

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import truestep as ts
from support import real_jobs, tiny
from support.jobs import whole


class Gan(nn.Module):
    def __init__(self, noisy=False):
        super().__init__()
        torch.manual_seed(0)
        self.g = nn.Sequential(
            nn.Linear(2, 6),
            nn.BatchNorm1d(6) if noisy else nn.Identity(),
            nn.Tanh(),
            nn.Linear(6, 3),
        )
        first = nn.Linear(3, 6)
        first = nn.utils.parametrizations.spectral_norm(first) if noisy else first
        self.d = nn.Sequential(first, nn.Tanh(), nn.Dropout(0.2 * noisy), nn.Linear(6, 1))
        self.noisy = noisy

    def fake(self, codes):
        return self.g(torch.randn_like(codes) if self.noisy else codes)


def d_loss(gan, batch):
    real, codes = batch
    ts.log("d_of_real", gan.d(real).mean())
    return {
        "real": F.softplus(-gan.d(real)).mean(),
        "fake": F.softplus(gan.d(gan.fake(codes))).mean(),
    }


def g_loss(gan, batch):
    return F.softplus(-gan.d(gan.fake(batch[1]))).mean()


def gan_data(count=43):
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(*(torch.randn(count, n, generator=generator) for n in (3, 2)))


def gan_trainer(gan, g_objective=g_loss, count="auto", every=2, **options):
    phases = {
        "d": ts.Phase(
            ts.Objective(d_loss, count=count),
            torch.optim.SGD(gan.d.parameters(), 1, momentum=0.5),
            lr_schedule=lambda update: 0.3 / (1 + update),
        ),
        "g": ts.Phase(
            ts.Objective(g_objective, count=count),
            torch.optim.Adam(gan.g.parameters(), 1, eps=0.1),
            every=every,
            lr_schedule=lambda update: 0.1 / (1 + update),
        ),
    }
    defaults = {"ema": ts.EMA(0.9, 3), "clip_grad": True, "clip_value": 0.3, "device": "cpu"}
    return ts.create_trainer(gan, phases, None, **defaults | options)


def train_gan(strategies, accumulation):
    """Steps of 12 samples. For each strategy: the weights, their average and each step's terms."""
    outcomes, ranks = [], int(os.environ.get("WORLD_SIZE", "1"))
    for strategy in strategies:
        trainer = gan_trainer(Gan(), strategy=strategy, gradient_accumulation_steps=accumulation)
        steps = tiny.Steps()
        loader = DataLoader(gan_data(37), 12 // accumulation // ranks)
        history = trainer.train(1, loader, eval_data=loader, callbacks=[steps])
        weights = [whole(trainer.network.state_dict()), whole(trainer.ema_state_dict())]
        outcomes.append([*weights, steps.column("terms"), history[0]["eval"]])
    return outcomes


def killed_run(kind, folder, kill_at):
    """Two epochs in fp16 that save every second step, and may be killed after one."""
    options = {"amp_level": "O2", "amp_dtype": "float16", "gradient_accumulation_steps": 2}
    options["loss_scale"] = ts.DynamicLossScale(2**17, growth_interval=3)
    torch.manual_seed(0)
    if kind == "GAN":
        trainer, data = gan_trainer(Gan(noisy=True), count="samples", **options), gan_data(48)
    else:
        network = real_jobs.TwoTowers(lambda: nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.3)))
        loss = ts.WholeStep(real_jobs.encode_pair, real_jobs.info_nce)
        trainer = tiny.trainer_for(network, loss=loss, ema=True, **options)
        data = TensorDataset(torch.randn(48, 3), torch.randn(48, 5))
    kill = tiny.Steps(kill_at, lambda _: os.kill(os.getpid(), signal.SIGKILL))
    saving = ts.Checkpoint(folder, every_steps=2, background=False)
    history = trainer.train(2, DataLoader(data, 3, shuffle=True), callbacks=[kill, saving])
    state = copy.deepcopy(trainer.state_dict())
    parts = {k: v for k, v in state.items() if k.endswith(("network", "ema", "loss_scale"))}
    return parts, [(e["loss"], e["skipped"], e.get("terms", {})) for e in history]


def figures_that_differ_by_rank(strategy):
    """Only rank 1 logs in the second step, from a plain network."""

    class Logs(nn.Linear):
        def forward(self, x):
            if (x > 100).any():
                ts.log("large", 1.0)
            return super().forward(x)

    def compute(network, batch):
        ts.log(f"rank {trainer.rank}", len(batch[0]))
        ts.log("size", len(batch[0]))
        return F.cross_entropy(network(batch[0]), batch[1])

    trainer = tiny.trainer_for(tiny.mlp(), loss=ts.Objective(compute), strategy=strategy)
    first = trainer.step(tiny.samples(2 + 4 * trainer.rank)).terms
    trainer = tiny.trainer_for(Logs(tiny.FEATURES, tiny.CLASSES), strategy=strategy)
    x, y = tiny.samples(4)
    later = [trainer.step((x + 1000 * trainer.rank * (n > 0), y)).terms for n in range(3)]
    return first, later


def figures_of_each_reduction(strategy):
    """A step's, the epoch's and the evaluation's figures of -9 to -1, in a loss of each kind."""

    def log(values):
        for reduce in ("mean", "sum", "max"):
            ts.log(reduce, values, reduce=reduce)

    def compute(network, batch):
        log(batch[2])
        return F.cross_entropy(network(batch[0]), batch[1])

    def of_whole_step(_, logits, values):
        log(values)
        return logits.square().mean()

    values = torch.tensor([-9.0, -1, -8, -7, -6, -5, -4, -3, -2])
    data = torch.utils.data.DataLoader(list(zip(*tiny.samples(9), values, strict=True)), 2)
    whole = ts.WholeStep(lambda network, batch: (network(batch[0]), batch[2]), of_whole_step)
    found = []
    for loss in (ts.Objective(compute), whole):
        trainer = tiny.trainer_for(tiny.mlp(), loss=loss, strategy=strategy, samples_per_step=8)
        steps = tiny.Steps()
        (summary,) = trainer.train(1, data, eval_data=data, callbacks=[steps])
        found += [[*steps.column("terms"), summary["terms"], summary["eval"]]]
    return found


def whole_outputs(strategies):
    """What each way to read the network gives, after two steps."""
    outcomes, ranks = [], int(os.environ.get("WORLD_SIZE", "1"))

    def repeated(network, batch):
        """Runs the network as often as the batch says, as generation does."""
        for _ in range(int(batch[1][0]) + 1):
            output = network[4](network[:4](batch[0]))
        return output, batch[1]

    for strategy in strategies:
        trainer = tiny.trainer_for(
            tiny.mlp(), metrics={"acc"}, ema=ts.EMA(0.5, 0), strategy=strategy, eval_step=repeated
        )
        trainer.train(1, DataLoader(tiny.dataset(16), 8 // ranks))
        data = DataLoader(tiny.dataset(13), 3, shuffle=True)
        with trainer.evaluating() as network:
            inside = repeated(network, (tiny.samples(13)[0], [trainer.rank]))[0]
        outcomes.append(
            {
                "all": trainer.predict_all(data),
                "by function": trainer.predict_all(data, repeated, ema=False),
                "inside": inside,
                "scores": trainer.eval(data),
                "weights": [trainer.full_state_dict(ema=ema) for ema in (False, True)],
            }
        )
        trainer.train(2, DataLoader(tiny.dataset(16), 8 // ranks))
        outcomes[-1]["trained on"] = whole(trainer.network.state_dict())
    return outcomes


def contrastive_steps(strategies):
    """Nine samples in steps of eight, so that the last leaves a rank with none."""
    outcomes, ranks = [], int(os.environ.get("WORLD_SIZE", "1"))

    def neighbours(network, left, right):
        """Depends on the order of the rows."""
        return real_jobs.info_nce(network, left, right) + (left - right.roll(1, 0)).square().mean()

    for strategy, accumulation in strategies:
        torch.manual_seed(0)
        network, data = real_jobs.TwoTowers(), TensorDataset(torch.randn(9, 3), torch.randn(9, 5))
        trainer = tiny.trainer_for(
            network,
            real_jobs.sgd(network),
            ts.WholeStep(real_jobs.encode_pair, neighbours),
            strategy=strategy,
            gradient_accumulation_steps=accumulation,
        )
        loader = DataLoader(data, 8 // ranks // accumulation)
        (summary,) = trainer.train(1, loader, eval_data=loader)
        outcomes.append([whole(network.state_dict()), summary["loss"], summary["eval"]])
    return outcomes


def with_own_all_reduce():
    """A step whose loss is divided by the ranks' mean count, as DETR's is, and the right loss."""

    def loss(output, y):
        torch.distributed.all_reduce(targets := (y > 0).sum())
        total = nn.functional.cross_entropy(output, y, ignore_index=0, reduction="sum")
        return total / (targets / 2)

    x, y = tiny.samples(16)
    expected = nn.functional.cross_entropy(tiny.mlp()(x), y, ignore_index=0).item()
    trainer = tiny.trainer_for(tiny.mlp(), loss=loss)
    return trainer.step(tiny.batches(2)[trainer.rank]).loss, expected
