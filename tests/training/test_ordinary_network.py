"""The trainer leaves nothing on the user's network, and nothing on a copy of it."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F

import truestep as ts
from support.tiny import batches, mlp

HOOKS = [
    *("on_attach", "on_train_setup", "on_train_begin", "on_train_ready"),
    *("on_epoch_begin", "on_step_begin", "on_step_end", "on_eval_end", "on_epoch_end"),
    *("on_step_settled", "on_train_end", "on_train_exit"),
]
WRAPPING = {"amp_level": "O2", "amp_dtype": "bfloat16", "activation_checkpointing": "0"}


def trainer_for(network, compute):
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    return ts.create_trainer(network, ts.Objective(compute), optimizer, device="cpu", **WRAPPING)


def cross_entropy(network, batch):
    return F.cross_entropy(network(batch[0]), batch[1])


def attachments(network):
    """Each module's attribute names, with the number of entries of each table of hooks."""
    return [
        {
            name: len(value or ()) if name.endswith("hooks") else None
            for name, value in table.items()
        }
        for table in map(vars, network.modules())
    ]


def test_each_hook_in_its_turn_sees_the_network_as_it_was_built():
    network, seen = mlp(), {}
    before = attachments(network)

    def looking(hook):
        return lambda *_: seen.update({hook: attachments(network)})

    callback = type("Looks", (ts.Callback,), {hook: looking(hook) for hook in HOOKS})()
    trainer = trainer_for(network, cross_entropy)
    trainer.train(1, batches(1), eval_data=batches(1), callbacks=[callback])
    assert list(seen) == HOOKS
    assert all(each == before for each in (*seen.values(), attachments(network)))


@pytest.mark.parametrize("inside", ["a pass", "evaluating"])
def test_a_copy_made_while_forward_is_wrapped_is_a_plain_network(inside):
    network, copies, file = mlp(), [], io.BytesIO()

    def copy_and_save():
        copies.append(copy.deepcopy(network))
        file.write(pickle.dumps(network))

    def compute(network, batch):
        loss = cross_entropy(network, batch)
        if inside == "a pass" and not copies:
            copy_and_save()
        return loss

    trainer = trainer_for(network, compute)
    if inside == "evaluating":
        with trainer.evaluating():
            copy_and_save()
    plain, (batch,) = mlp(), batches(1)
    plain.load_state_dict(network.state_dict())
    trainer.step(batch)

    assert b"truestep" not in file.getvalue()
    for each in (copies[0], pickle.loads(file.getvalue())):
        assert torch.equal(each.eval()(batch[0]), plain.eval()(batch[0]))
