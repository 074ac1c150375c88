"""Jobs whose own code has state, drawn from a seed, each beside a plain loop."""

import collections
import dataclasses
import random
import types

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import truestep as ts
from support import tiny

WIDTH, STEPS = 4, 6
GLOBAL_STATE = None


def move_tensor(state, h):
    state.lerp_(h.detach().mean(0), 0.3)
    return state, state.clone()


def move_through_data(state, h):
    state.data.lerp_(h.detach().mean(0), 0.3)
    return state, state.detach().clone()


def move_rebound(state, h):
    return h.detach().mean(0) + (0 if state is None else 0.5 * state), 0 if state is None else state


def move_pair(state, h):
    return (h.detach().mean(0), state[0]), state[1]


def move_array(state, h):
    state += h.detach().isfinite().numpy().sum(0) / 50
    return state, torch.tensor(state, dtype=torch.float32)


def move_queue(state, h):
    shift = sum(state) / len(state)
    state.append(h.detach().mean(0))
    return state, shift


def move_teacher(state, h):
    with torch.no_grad():
        state.bias.lerp_(h.mean(0), 0.3)
        return state, state(h.new_ones(WIDTH))


# Each has its first value, how a pass moves it and what it adds, and whether a skip undoes it.
KINDS = {
    "tensor": (lambda: torch.zeros(WIDTH), move_tensor, True),
    "frozen parameter": (lambda: nn.Parameter(torch.zeros(WIDTH), False), move_through_data, True),
    "carried tensor": (lambda: None, move_rebound, True),
    "carried pair": (lambda: (torch.zeros(WIDTH), torch.ones(WIDTH)), move_pair, True),
    "queue": (lambda: collections.deque([torch.zeros(WIDTH)], 3), move_queue, True),
    "teacher": (lambda: nn.Linear(WIDTH, WIDTH).requires_grad_(False), move_teacher, True),
    "array": (lambda: np.zeros(WIDTH), move_array, False),
    "counter": (lambda: 0, lambda state, h: (state + 1, state / 10), False),
    "torch generator": (
        lambda: torch.Generator().manual_seed(1),
        lambda state, h: (state, torch.rand(WIDTH, generator=state)),
        False,
    ),
    "NumPy generator": (lambda: np.random.default_rng(1), lambda s, h: (s, s.random()), False),
    "Python generator": (lambda: random.Random(1), lambda s, h: (s, s.random()), False),
}


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Bank:
    def __init__(self, value):
        self.value = value


def in_closure(value):
    def get(block):
        return value

    def put(block, new):
        nonlocal value
        value = new

    return get, put


def in_global(value):
    def get(block):
        return GLOBAL_STATE

    def put(block, new):
        global GLOBAL_STATE
        GLOBAL_STATE = new

    put(None, value)
    return get, put


def in_attribute_of(make):
    def hold(value):
        holder = make(value)
        return lambda block: holder.value, lambda block, new: setattr(holder, "value", new)

    return hold


def in_item_of(make, key):
    def hold(value):
        holder = make(value)
        return lambda block: holder[key], lambda block, new: holder.__setitem__(key, new)

    return hold


def in_module(value):
    """A module or a parameter is then registered, and any other value is a plain attribute."""
    return lambda block: block.held, lambda block, new: setattr(block, "held", new)


PLACES = {
    "closure": in_closure,
    "global": in_global,
    "module": in_module,
    "object": in_attribute_of(Bank),
    "slots": in_attribute_of(Slotted),
    "namespace": in_attribute_of(lambda value: types.SimpleNamespace(value=value)),
    "dict": in_item_of(lambda value: {"rate": 0.1, "state": value}, "state"),
    "list": in_item_of(lambda value: [value], 0),
}


class Block(nn.Module):
    def __init__(self, kind, place):
        super().__init__()
        first, self.move, _ = KINDS[kind]
        self.layer, value = nn.Linear(WIDTH, WIDTH), first()
        self.get, self.put = PLACES[place](value)
        if place == "module":
            self.held = value

    def forward(self, x):
        h = self.layer(x)
        state, shift = self.move(self.get(self), h)
        self.put(self, state)
        return (h + shift).tanh()


def tokens(output, y):
    return F.cross_entropy(output, y, ignore_index=2)


def tokens_and_sum(output, y):
    return tokens(output, y) + 0.01 * output.square().sum()


@dataclasses.dataclass
class Case:
    kind: str
    place: str
    convolution: bool
    loss: str
    accumulation: int
    recomputes: bool
    evaluates: bool
    bad_step: int | None
    stop: int
    sizes: int = 3
    """How many sizes of batch there are."""

    @classmethod
    def drawn(cls, seed):
        draw = random.Random(seed)
        return cls(
            kind=list(KINDS)[seed % len(KINDS)],
            place=list(PLACES)[seed // len(KINDS) % len(PLACES)],
            convolution=draw.random() < 0.4,
            loss=draw.choice(["known", "read", "out of proportion", "whole step"]),
            accumulation=draw.choice([1, 2, 3]),
            recomputes=draw.random() < 0.4,
            evaluates=draw.random() < 0.5,
            bad_step=draw.choice([None, 0, 2, 4]),
            stop=draw.randint(1, STEPS - 1),
        )

    def network(self):
        torch.manual_seed(0)
        images = [nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 3, (1, 2)), nn.Flatten()]
        first = [*images, nn.Linear(12, WIDTH)] if self.convolution else [nn.Linear(6, WIDTH)]
        return nn.Sequential(*first, Block(self.kind, self.place), nn.Linear(WIDTH, tiny.CLASSES))

    def steps(self, ranks):
        """Each step's batches. The ranks take them in turns."""
        size = self.accumulation * ranks
        data = [tiny.samples(6 + n % self.sizes, seed=n) for n in range(STEPS * size)]
        if self.bad_step is not None:
            data[self.bad_step * size] = tiny.poisoned(data[self.bad_step * size])
        return [data[start : start + size] for start in range(0, len(data), size)]

    def by_hand(self, ranks):
        """Each rank's state is its own. A step that is not finite undoes the tensors."""
        networks, states = [], []
        for _ in range(ranks):
            networks.append(self.network())
            states.append(networks[-1][-2].get(networks[-1][-2]))
        network, block = networks[-1], networks[-1][-2]
        optimizer = torch.optim.SGD([p for p in network.parameters() if p.requires_grad], 0.1)
        for number, step in enumerate(self.steps(ranks)):
            if number == self.bad_step and KINDS[self.kind][2]:
                continue
            outputs = []
            for place, (x, _) in enumerate(step):
                block.put(block, states[place % ranks])
                outputs.append(network(x))
                states[place % ranks] = block.get(block)
            loss = tokens_and_sum if self.loss == "out of proportion" else tokens
            optimizer.zero_grad()
            loss(torch.cat(outputs), torch.cat([y for _, y in step])).backward()
            if number != self.bad_step:
                optimizer.step()
        return trained(network)

    def by_trainer(self, folder=None, until=None, device="cpu", **options):
        network = self.network()
        loss = {
            "known": nn.CrossEntropyLoss(ignore_index=2),
            "read": lambda output, y: 1.0 * tokens(output, y),
            "out of proportion": tokens_and_sum,
            "whole step": ts.WholeStep(
                lambda n, b: (n(b[0]), b[1]), lambda n, *rows: tokens(*rows)
            ),
        }[self.loss]
        trainer = ts.create_trainer(
            network,
            loss,
            torch.optim.SGD([p for p in network.parameters() if p.requires_grad], 0.1),
            gradient_accumulation_steps=self.accumulation,
            activation_checkpointing=self.recomputes and [Block],
            device=device,
            **options,
        )
        data = [batch for step in self.steps(trainer.world_size) for batch in step]
        evaluation = {"eval_data": tiny.batches(3, seed=9), "eval_every_steps": 2}
        trainer.train(
            1,
            data,
            max_steps=until,
            callbacks=[ts.Checkpoint(folder, background=False)] if folder else [],
            **evaluation if self.evaluates else {},
        )
        return trained(network)

    def outcomes(self, folder, ranks=1):
        """The weights of a plain loop, of an unbroken run, and of one that was stopped."""
        self.by_trainer(folder, self.stop)
        return self.by_hand(ranks), self.by_trainer(), self.by_trainer(folder)


def trained(network):
    return {name: p.detach().cpu() for name, p in network.named_parameters() if p.requires_grad}


def on_two_ranks(seeds, folder):
    return {seed: Case.drawn(seed).outcomes(f"{folder}/{seed}", ranks=2) for seed in seeds}


class Quantised(nn.Module):
    """Moves a code book, and carries a state from batch to batch."""

    def __init__(self, codes):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.head = nn.Linear(tiny.FEATURES, 64), nn.Linear(64, tiny.CLASSES)
        self.register_buffer("book", torch.randn(codes, 64))
        self.register_buffer("carried", torch.zeros(64))

    def forward(self, x):
        z = self.encoder(x) + self.carried
        index = torch.cdist(z.detach(), self.book).argmin(1)
        codes = self.book[index]
        if self.training:
            self.book[index] = (codes + z.detach()) / 2
            self.carried = z.detach().mean(0)
        return self.head(z + (codes - z).detach())


class Tally(ts.Callback):
    """Its state differs between the ranks."""

    total = 0.0

    def on_step_end(self, trainer, result):
        self.total += result.local_loss

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def with_buffers(folder):
    """By case: a rank's buffers and callback after an unbroken run, and after one that stopped."""

    def run(name, codes, strategy, until=None):
        network, tally = Quantised(codes), Tally()
        trainer = tiny.trainer_for(network, strategy=strategy, local_buffers="carr*", ema=True)
        callbacks = [tally, ts.Checkpoint(f"{folder}/{name}-{codes}-{strategy}")]
        trainer.train(1, tiny.batches(12), max_steps=until, callbacks=callbacks)
        scores = trainer.eval(tiny.batches(2))
        return {"book": network.book, "carried": network.carried, "tally": tally.total} | scores

    outcomes = {}
    for case in [(8, "data_parallel"), (1025, "data_parallel"), (1025, "sharded")]:
        run("stopped", *case, until=3)
        outcomes[case] = run("unbroken", *case), run("stopped", *case)
    return outcomes


def with_a_measured_count(folder=None, until=None, **options):
    """The job of the fixture `c91c449/measured-count`, whose script seeds PyTorch with 3."""
    torch.manual_seed(3)
    images = [nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 3, (1, 2)), nn.Flatten()]
    network = nn.Sequential(*images, nn.Dropout(0.2), nn.Linear(12, tiny.CLASSES))
    trainer = tiny.trainer_for(
        network,
        loss=lambda output, y: 2 * F.cross_entropy(output, y, ignore_index=0),
        gradient_accumulation_steps=2,
        **options,
    )
    callbacks = [ts.Checkpoint(folder)] if folder else []
    data = DataLoader(tiny.dataset(60), 6, shuffle=True)
    trainer.train(2, data, max_steps=until, callbacks=callbacks)
    return trained(network)
