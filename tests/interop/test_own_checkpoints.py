import copy

import pytest
import torch
from torch import nn

import truestep as ts


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def trained(start, folder, **options):
    batches = [(torch.randn(8, 3), torch.randint(2, (8,))) for _ in range(3)]
    optimizer = torch.optim.SGD([p for p in start.parameters() if p.requires_grad], 0.1)
    trainer = ts.create_trainer(start, nn.CrossEntropyLoss(), optimizer, ema=ts.EMA(0.5, 0))
    trainer.train(1, batches, callbacks=[ts.Checkpoint(folder, **options)])
    return trainer


@pytest.mark.parametrize("ema", [False, True])
def test_raw_or_averaged_weights(ema, tmp_path):
    trainer = trained(network(0), tmp_path)
    ts.load_weights(loaded := network(1), tmp_path, ema=ema)
    expected = trainer.ema_state_dict() if ema else trainer.network.state_dict()
    torch.testing.assert_close(dict(loaded.state_dict()), dict(expected), rtol=0, atol=0)


def test_a_trainable_only_checkpoint_fills_what_it_has(tmp_path):
    base = network(0)
    base[0].requires_grad_(False)
    trainer = trained(copy.deepcopy(base), tmp_path, trainable_only=True)
    base.requires_grad_(True)  # as a network that was just built is
    assert ts.load_weights(base, tmp_path).frozen == ["0.weight", "0.bias"]
    torch.testing.assert_close(base.state_dict(), trainer.network.state_dict(), rtol=0, atol=0)


def test_a_trainable_only_checkpoint_refuses_another_base(tmp_path):
    base = network(0)
    base[0].requires_grad_(False)
    trained(base, tmp_path, trainable_only=True)
    with pytest.raises(ts.InputError, match=r"'0\.weight' is not the one it was trained with"):
        ts.load_weights(other := network(1), tmp_path)
    torch.testing.assert_close(other.state_dict(), network(1).state_dict(), rtol=0, atol=0)
    with pytest.warns(UserWarning, match="not the one it was trained with"):
        ts.load_weights(other, tmp_path, strict=False)


def test_frozen_layers_are_not_excused_by_a_whole_checkpoint(tmp_path):
    trained(network(0), tmp_path)
    longer = network(0).append(nn.Linear(2, 2)).requires_grad_(False)
    with pytest.raises(ts.InputError, match=r"missing from the file: 3\.weight"):
        ts.load_weights(longer, tmp_path)
