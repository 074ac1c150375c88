"""One job under every layout of ranks, for tests to start in processes of their own."""

import dataclasses
import shutil
from unittest import mock

import torch
from torch import nn
from torch.utils.data import DataLoader

import truestep as ts
from support import language_models, tiny
from support.jobs import whole

SHARDED = ts.Sharded(block_parameters=100)
LAYOUTS = {
    "one process": (1, "auto"),
    "split": (2, ts.TensorParallel(2)),
    "sharded": (2, SHARDED),
    "split and sharded": (4, ts.TensorParallel(2, data=SHARDED)),
    "split and replicated": (4, ts.TensorParallel(2)),
    "replicated and sharded": (4, ts.Sharded(block_parameters=100, replicas=2)),
}
WORDS, WIDTH, STEPS, SAVED_AT = language_models.WORDS, 6, 5, 3
POISON = WORDS - 1


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 10), nn.GELU(), nn.Dropout(dropout), nn.Linear(10, WIDTH)
        )

    def forward(self, x):
        return x + self.drop(self.mlp(self.norm(x)))


class Plain(nn.Module):
    """Its sizes divide unevenly over shards. It has a scalar, a tied head and an unused layer."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.table = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self.head, self.unused = nn.Linear(WIDTH, WORDS), nn.Linear(1, 1)
        self.head.weight, self.gain = self.table.weight, nn.Parameter(torch.tensor(0.5))

    def forward(self, input_ids, attention_mask=None, labels=None):
        hidden = self.table(input_ids)
        for block in self.blocks:
            hidden = block(hidden)
        logits = self.head(hidden) * self.gain
        if labels is None:
            return {"logits": logits}
        return {"loss": nn.functional.cross_entropy(logits.mT, labels), "logits": logits}


def network_of(kind, **settings):
    torch.manual_seed(0)
    if kind == "plain":
        return Plain(**settings)
    return language_models.model(num_hidden_layers=2, tie_word_embeddings=True, **settings)


def sentences(count=26, poisoned=None):
    """The last step has two, which leaves ranks without a batch."""
    batch = language_models.tokens([2 + 5 * i % 8 for i in range(count)])
    batch["input_ids"] %= POISON
    if poisoned is not None:
        batch["input_ids"][poisoned, 0] = POISON
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def _poison(module, args, output):
    return output + torch.where(args[0] == POISON, torch.nan, 0)[..., None]


def logits_of(network, batch):
    return network(input_ids=batch["input_ids"])["logits"]


@dataclasses.dataclass
class Job:
    """A step has 6 samples, in batches of up to 2. The second step has a NaN."""

    kind: str
    strategy: object
    folder: object = None
    start: object = None
    optimizer: str = "AdamW"
    network: dict = dataclasses.field(default_factory=dict)
    options: dict = dataclasses.field(default_factory=dict)
    save_on: str = "shared"
    evaluates: bool = True


def trainer_for(job):
    network = network_of(job.kind, **job.network)
    if job.optimizer == "THOR":
        optimizer = ts.THOR(network, 0.05, damping=1.0, refresh_steps=2)
    else:
        extra = {"eps": 1e-3} if job.optimizer.startswith("Ada") else {}
        family = ts.optim if job.optimizer in ts.optim.__all__ else torch.optim
        optimizer = getattr(family, job.optimizer)(network.parameters(), 0.02, **extra)
    options = {
        "samples_per_step": 6,
        "clip_grad": [ts.ClipValue(0.05), ts.ClipNorm(0.1)],
        "ema": ts.EMA(0.8, ramp_updates=0),
        "device": "cpu",
        "timeout_seconds": 120,
    }
    loss = ts.CausalLM() if job.kind == "llama" else None
    return ts.create_trainer(
        network, loss, optimizer, strategy=job.strategy, **options | job.options
    )


def train(job):
    trainer, steps = trainer_for(job), tiny.Steps()
    table = next(m for m in trainer.network.modules() if isinstance(m, nn.Embedding))
    table.register_forward_hook(_poison)
    callbacks = [steps]
    if job.folder:
        if job.start and trainer.rank == 0:
            shutil.copytree(job.start, job.folder, ignore=shutil.ignore_patterns(f"step-*{STEPS}"))
        trainer.gather(None)
        where = {} if job.save_on == "shared" else {"save_on": job.save_on}
        callbacks.append(ts.Checkpoint(job.folder, every_steps=SAVED_AT, **where))
    # As on a GPU, an optimizer's default is then to update all its tensors in one call.
    with mock.patch(
        "torch.optim.optimizer._get_foreach_kernels_supported_devices", lambda: ["cpu"]
    ):
        trainer.train(1, DataLoader(sentences(poisoned=8), 2), callbacks=callbacks)
    result = {
        "weights": whole(trainer.network.state_dict()),
        "ema": whole(trainer.ema_state_dict()),
        "steps": steps.rows,
    }
    if job.start or not job.evaluates:
        return result
    validation = DataLoader(sentences(7), 3)
    own_input = sentences()[trainer.rank]["input_ids"][None].to(trainer.device)
    with trainer.evaluating() as network:  # Ranks run it unequally often, as generation does.
        alone = [network(input_ids=own_input)["logits"] for _ in range(1 + trainer.rank)][-1]
    return result | {
        "scores": trainer.eval(validation),
        "logits": trainer.predict_all(validation, logits_of),
        "predicted": trainer.predict(input_ids=own_input)["logits"],
        "alone": alone,
        "full": trainer.full_state_dict(ema=True),
        "held": sum(getattr(p, "_local_tensor", p).numel() for p in trainer.network.parameters()),
    }


def each(jobs):
    """Several functions in one process group. Where one is refused, its error is its result."""
    results = {}
    for name, (function, *args) in jobs.items():
        try:
            results[name] = function(*args)
        except ts.InputError as error:
            results[name] = error
    return results


def dropout_masks(strategy, recomputed=False):
    """Of one step: the masks on a split and on a whole tensor, for two batches; the weights."""
    options = {"samples_per_step": None, "activation_checkpointing": recomputed}
    trainer = trainer_for(Job("plain", strategy, network={"dropout": 0.5}, options=options))
    block, masks = trainer.network.blocks[0], {"split": [], "whole": []}
    batch = language_models.tokens()
    trainer.step(batch, batch)
    for name, layer in (("split", block.mlp[2]), ("whole", block.drop)):
        layer.register_forward_hook(lambda _, x, y, n=name: masks[n].append((y == 0).tolist()))
    trainer.step(batch, batch)
    return masks, whole(trainer.network.state_dict())


def with_uneven_rounding(strategy):
    """This rank's parts of the weights, after steps in which each rank has rounded differently."""
    trainer = trainer_for(Job("plain", strategy))

    def round_off(module, args, output):
        output.register_hook(lambda gradient: gradient * (1 + 1e-5 * trainer.rank))

    trainer.network.table.register_forward_hook(round_off)
    trainer.network.blocks[0].norm.register_forward_hook(round_off)
    trainer.train(1, DataLoader(sentences(12), 2))
    weights = trainer.network.state_dict().items()
    return {k: getattr(v, "_local_tensor", v) for k, v in weights if ".mlp." not in k}


def own_batches(strategy):
    trainer = trainer_for(Job("plain", strategy))
    trainer.step(language_models.tokens([3 + trainer.rank]))


def with_plan(plan, norm_between=False):
    from torch.distributed.tensor import parallel

    network = network_of("plain")
    if norm_between:
        network.blocks[0].mlp[1] = nn.PReLU()
    styles = {path: getattr(parallel, name)() for path, name in plan.items()}
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    strategy = ts.TensorParallel(2, styles)
    trainer = ts.create_trainer(network, None, optimizer, strategy=strategy, device="cpu")
    trainer.step(language_models.tokens())
    with mock.patch("truestep.training.state.logger") as logger:
        trainer.load_state_dict(trainer.state_dict())
    logger.warning.assert_not_called()
    return whole(network.state_dict())


class WithFeatures(nn.Module):
    """A pair of layers that is also used in ways that a trace of `forward` doesn't show."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x, **options):
        hidden = self.up(x.view(len(x), -1)).relu()
        return self.down(hidden.softmax(-1) if options.get("normalise") else hidden)

    def features(self, x):
        return self.up(x)


def outside_the_trace(strategy):
    """Whether the layers were split, and the weights after a step that uses them in every way."""

    def loss(network, x):
        outputs = network(x), network(x, normalise=True), network.down(x.repeat(1, 2))
        return (sum(outputs).square().sum(1) + network.features(x).logsumexp(1)).mean()

    torch.manual_seed(0)
    network = WithFeatures()
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    trainer = ts.create_trainer(
        network, ts.Objective(loss), optimizer, strategy=strategy, device="cpu"
    )
    trainer.step(torch.linspace(-1, 1, 12).view(3, 4))
    return hasattr(network.up.weight, "placements"), whole(network.state_dict())


def whole_step(strategy):
    def loss(network, rows):
        return (rows @ rows.T).logsumexp(1).mean()

    network = network_of("plain")
    objective = ts.WholeStep(lambda net, batch: logits_of(net, batch).mean(1), loss)
    optimizer = torch.optim.SGD(network.parameters(), 0.01)
    options = {"strategy": strategy, "samples_per_step": 7, "device": "cpu"}
    trainer = ts.create_trainer(network, objective, optimizer, **options)
    trainer.train(1, DataLoader(sentences(15), 2))
    return whole(network.state_dict()), trainer.eval(DataLoader(sentences(9), 2))


def counted_samples(strategy):
    from support.jobs import Tally

    network = network_of("plain")
    trainer = ts.create_trainer(
        network,
        None,
        torch.optim.SGD(network.parameters(), 0.1),
        {"samples": Tally(), "acc": "acc"},
        strategy=strategy,
        device="cpu",
        eval_step=lambda net, batch: (logits_of(net, batch)[:, 0], batch["input_ids"][:, 1]),
    )
    return trainer.eval(DataLoader(sentences(11), 3))
