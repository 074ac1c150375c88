"""What a sharded rank holds: during a pass under AMP, and when it starts from the meta device."""

import gc
import os
import weakref
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import truestep as ts
from support import language_models, layouts, tiny
from support.jobs import whole
from truestep._support.private import TorchDispatchMode

WIDTH, BLOCKS = 24, 4
SHARDED = ts.Sharded(block_parameters=500)


class Block(nn.Module):
    """Has a weight that is cast without a layer, and a layer that it runs in fp32."""

    def __init__(self):
        super().__init__()
        self.norm, self.dense = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.bare, self.exact = nn.Parameter(torch.randn(WIDTH, WIDTH) / 5), nn.Linear(WIDTH, 1)

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            gate = self.exact(x.float()).sigmoid()
        return x + gate * (self.dense(self.norm(x)).tanh() @ self.bare)


def stack():
    torch.manual_seed(0)
    blocks = (Block() for _ in range(BLOCKS))
    return nn.Sequential(nn.Linear(tiny.FEATURES, WIDTH), *blocks, nn.Linear(WIDTH, tiny.CLASSES))


class Casts(TorchDispatchMode):
    """Follows the memory of each square copy that a cast makes."""

    def __init__(self):
        super().__init__()
        self.storages = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten._to_copy.default and result.shape == (WIDTH, WIDTH):
            self.storages.append(weakref.ref(result.untyped_storage()))
        return result

    def alive(self):
        return sum(bool(ref() is not None and ref().nbytes()) for ref in self.storages)


def under_amp(strategy, frozen=False, **options):
    """The weights, the dtypes in which a block ran, and the copies that outlive their block."""
    network, dtypes, alive, casts = stack(), {}, [], Casts()
    network[2].dense.requires_grad_(not frozen)
    options = {"amp_level": "O1", "amp_dtype": "bfloat16", "strategy": strategy} | options
    trainer = tiny.trainer_for(network, **options)
    batches = tiny.batches(6)
    trainer.step(*batches[:2][trainer.rank :: trainer.world_size])
    network[2].dense.register_forward_pre_hook(
        lambda *_: dtypes.update({name: p.dtype for name, p in network[2].named_parameters()})
    )
    network[-1].register_forward_pre_hook(lambda *_: alive.append(casts.alive()))
    with casts:
        trainer.step(*batches[2:][trainer.rank :: trainer.world_size])
        seen = dict(dtypes)
        scores = trainer.eval(batches[:2])
    trainer.load_state_dict(trainer.state_dict())
    trainer.step(*batches[:2][trainer.rank :: trainer.world_size])
    return {"weights": whole(network.state_dict()), "dtypes": seen, "alive": alive} | scores


class Follower(nn.Linear):
    """Rounds its input to the dtype of its weight, before an operation that stays in fp32."""

    def forward(self, x):
        return super().forward((x.to(self.weight.dtype).float() * 100).sin())


def trials_under_amp(strategy, layer):
    """The weights after a step on tokens whose count is read, and the hidden passes before it."""
    torch.manual_seed(0)
    network, passes = nn.Sequential(layer(6, WIDTH), nn.Linear(WIDTH, 4)), []
    network.register_forward_hook(lambda *_: passes.append(None))
    batches = [(torch.randn(3, 5, 6), torch.randint(4, (3, 5))) for _ in range(2)]

    def loss(output, y):
        return nn.functional.cross_entropy(output.mT, y)

    options = {"amp_level": "O1", "amp_dtype": "bfloat16", "amp_casting": "native"}
    trainer = tiny.trainer_for(network, loss=loss, strategy=strategy, **options)
    trainer.step(*(local := batches[trainer.rank :: trainer.world_size]))
    return whole(network.state_dict()), len(passes) - len(local)


def mixed_dtypes(strategy, kind):
    network = stack().bfloat16()
    if kind == "small":
        network[1].norm.float()
    else:
        network[1].large = nn.Parameter(torch.zeros(2**17), requires_grad=kind == "large")
        network[1].larger = nn.Parameter(torch.zeros(2**18).bfloat16())
    trainer = tiny.trainer_for(network, strategy=strategy, amp_level="O1", amp_dtype="bfloat16")
    trainer.step(*tiny.batches(2)[trainer.rank :: trainer.world_size])
    return whole(network.state_dict())


class Generating(nn.Module):
    """In eval mode it runs its blocks, and a part of one, as often as its input says."""

    def __init__(self):
        super().__init__()
        self.layers = stack()

    def forward(self, x):
        hidden = self.layers[0](x)
        for turn in range(BLOCKS if self.training else int(x.argmax()) % 7):
            hidden = self.layers[1 + turn % BLOCKS](hidden)
            hidden = hidden if self.training else self.layers[1].dense(hidden)
        return self.layers[-1](hidden)


def generated(strategy, memory=2**40):
    """What each way to evaluate gives, and the most blocks that were gathered at once."""
    network, data, gathered = Generating(), tiny.batches(5, size=2), [0]
    network.layers[1].dense.register_forward_hook(
        lambda *_: gathered.append(sum(type(b.bare) is nn.Parameter for b in network.layers[1:-1]))
    )

    def eval_step(network, batch):
        return network(batch[0]), batch[1]

    with mock.patch("truestep.devices.Device.memory_bytes", return_value=memory):
        plain = tiny.trainer_for(Generating(), metrics=["acc"], strategy=strategy)
        own = tiny.trainer_for(network, metrics=["acc"], strategy=strategy, eval_step=eval_step)
    results = [plain.eval(data), plain.predict_all(data), own.eval(data)]
    results.append(own.predict_all(data, lambda network, batch: network(batch[0])))
    is_last = plain.rank == plain.world_size - 1
    results.append(plain.predict(data[is_last][0]))
    with own.evaluating():
        results += [network(x) for x, _ in data if is_last]
    return results, max(gathered)


def keeps_originals(strategy):
    network = stack()
    original = weakref.ref(network[1].bare)
    trainer = tiny.trainer_for(network, strategy=strategy)
    gc.collect()
    return original() is not None and trainer is not None


class Large(nn.Module):
    """Its blocks are made one at a time. It has tied weights, and buffers."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(tiny.FEATURES, 500), nn.BatchNorm1d(500)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(500, 1000), nn.Tanh(), nn.Linear(1000, 500)) for _ in range(3)
        )
        self.head, self.twin = nn.Linear(500, tiny.CLASSES), nn.Linear(500, tiny.CLASSES)
        self.twin.weight = self.head.weight

    def forward(self, x):
        x = self.norm(self.first(x))
        for block in self.blocks:
            x = x + block(x)
        return self.head(x) + self.twin(x)


def from_a_function(strategy, optimizer="SGD"):
    """The first weights, those after a step, and the most blocks that had values at once."""
    with torch.device("meta"):
        network = Large()
    real = []

    def initialise(module):
        real.append(sum(not block[0].weight.is_meta for block in network.blocks))
        if isinstance(module, nn.Linear | nn.BatchNorm1d):
            module.reset_parameters()
        if module is network:  # As GPT-2 does, from outside the blocks.
            for block in network.blocks:
                block[2].weight.mul_(0.1)

    made = getattr(torch.optim, optimizer)(network.parameters(), 0.01)
    trainer = tiny.trainer_for(network, made, strategy=strategy, init_weights=initialise, seed=3)
    first = whole({key: value.clone() for key, value in network.state_dict().items()})
    trainer.step(tiny.batches(1)[0])
    tied = network.head.weight is network.twin.weight
    return {"first": first, "then": whole(network.state_dict()), "real": max(real), "tied": tied}


def llama():
    return layouts.network_of("llama")


def from_a_path(strategy, path, save_to=None):
    """The first weights, and those after a step."""
    with torch.device("meta"):
        network = llama()
    optimizer = language_models.sgd(network)
    options = {"strategy": strategy, "init_weights": path, "device": "cpu"}
    trainer = ts.create_trainer(network, ts.CausalLM(), optimizer, **options)
    first = whole({key: value.clone() for key, value in network.state_dict().items()})
    callbacks = [ts.Checkpoint(save_to)] if save_to else []
    trainer.train(1, [language_models.tokens()], callbacks=callbacks)
    return first, whole(network.state_dict())


def out_of_memory_on_rank_1(folder, batch_size, **options):
    network = tiny.mlp()

    def run_out(module, args):
        if len(args[0]) > 4 and trainer.global_step == 2 and os.environ.get("RANK") == "1":
            raise torch.OutOfMemoryError("CUDA out of memory.")

    network.register_forward_pre_hook(run_out)
    trainer = tiny.trainer_for(network, **options)
    data = torch.utils.data.DataLoader(tiny.dataset(128), batch_size, shuffle=True)
    trainer.train(1, data, callbacks=[ts.Checkpoint(folder, every_steps=1)])
    if dist.is_initialized():
        dist.barrier()
    return network.state_dict()


def gathers_in_a_step():
    network = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)), nn.LayerNorm(8))
    optimizer, batch = torch.optim.SGD(network.parameters()), (torch.ones(2, 8), torch.ones(2, 8))
    strategy = ts.Sharded(block_parameters=50)
    trainer = ts.create_trainer(network, nn.MSELoss(), optimizer, strategy=strategy, device="cpu")
    trainer.step(batch)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as recorded:
        trainer.step(batch)
    return sum(event.name == "gloo:all_gather" for event in recorded.events())
