"""What the trainer does for CUDA's streams, graphs and cuDNN."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from support import tiny
from support.amp import Function
from support.tiny import assert_identical, assert_near, batches
from truestep.devices import resolve_device
from truestep.model.recurrent import layer_by_layer
from truestep.step.kernel_search import MOST_SHAPES


@pytest.mark.simulated
def test_all_that_a_batch_allocates_is_known_to_the_steps_stream(monkeypatch):
    current, recorded, waits = torch.accelerator.current_stream, [], []

    class MovesItself:
        def to(self, *args, **kwargs):
            self.allocated_on = current()
            return self

    monkeypatch.setattr(torch.Stream, "wait_stream", lambda *streams: waits.append(streams))
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda t, by: recorded.append((t, by, current()))
    )
    ((tensor, other),) = resolve_device("cuda").receive([(torch.ones(2), MovesItself())])
    ((copy, used_by, copied_on),) = recorded
    assert copy is tensor and tensor.is_cuda and used_by == current() == other.allocated_on
    assert waits == [(current(), copied_on)] and copied_on != current()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_an_rnn_run_layer_by_layer_computes_the_same(kind, packed):
    torch.manual_seed(0)
    rnn = kind(3, 4, num_layers=3, dropout=0.4, bidirectional=True)
    x = pack_sequence([torch.randn(n, 3) for n in (5, 3)]) if packed else torch.randn(5, 2, 3)

    def results():
        torch.manual_seed(1)
        output, final = rnn(x)
        output = output.data if packed else output
        return output, final, torch.autograd.grad(output.square().sum(), rnn.parameters())

    with layer_by_layer(rnn).applied():
        split = results()
    assert_near(split, results())


@pytest.mark.cuda
def test_a_step_asks_cudnn_for_no_dropout_and_resumes_exactly():
    class Asked(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.gru:
                layers_and_dropout.add(args[4:6])
            return func(*args, **(kwargs or {}))

    def trainer():
        torch.manual_seed(0)
        network = Function(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(tiny.FEATURES, 4, 2, dropout=0.5))
        return tiny.trainer_for(network, device="cuda", deterministic=True)

    layers_and_dropout, whole, first, resumed = set(), trainer(), trainer(), trainer()
    with Asked():
        whole.train(1, batches(4))
    assert layers_and_dropout == {(1, 0.0)}
    first.train(1, batches(4), max_steps=2)
    resumed.load_state_dict(first.state_dict())
    resumed.train(1, batches(4))
    assert_identical(resumed.network.state_dict(), whole.network.state_dict())


@pytest.mark.cuda
@pytest.mark.parametrize("deterministic", [False, True])
def test_cudnn_times_its_kernels_while_shapes_are_steady_and_no_bits_are_promised(deterministic):
    seen = []
    network = nn.Sequential(nn.Conv1d(1, 4, 1), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    network.register_forward_hook(lambda *_: seen.append(torch.backends.cudnn.benchmark))
    lengths = [1, 1, *range(1, MOST_SHAPES + 2), 1]
    data = [(torch.ones(2, 1, length), torch.tensor([0, 1])) for length in lengths]
    tiny.trainer_for(network, device="cuda", deterministic=deterministic).train(1, data)
    assert seen == [not deterministic] * (2 + MOST_SHAPES) + [False, False]
    assert not torch.backends.cudnn.benchmark


@pytest.mark.cuda
def test_on_a_gpu_training_goes_on_after_a_failed_capture(caplog):
    def run(sink):
        network = Function(lambda m, x: m.net(x if x.sum() > 0 else -x), net=tiny.mlp(dropout=0.2))
        tiny.trainer_for(network, device="cuda", sink=sink).train(1, batches(8))
        return network.state_dict()

    stream = torch.cuda.current_stream()
    assert_identical(run(sink=True), run(sink=False))
    assert torch.cuda.current_stream() == stream and "can't be captured" in caplog.text


@pytest.mark.cuda
def test_on_a_slow_gpu_no_batch_object_is_overwritten_by_a_later_one():
    class Holder:
        def __init__(self, values):
            self.values = values

        def to(self, device, **options):
            return Holder(self.values.to(device, non_blocking=True))

    def slow(m, holder):
        torch.cuda._sleep(2**25)
        seen.append(holder.values.mean())
        return m.net(holder.values)

    seen, (_, labels) = [], tiny.samples(2)
    inputs = [torch.full((2, tiny.FEATURES), float(n)).pin_memory() for n in range(20)]
    trainer = tiny.trainer_for(Function(slow, net=tiny.mlp()), device="cuda")
    trainer.train(1, [(Holder(x), labels) for x in inputs])
    assert torch.stack(seen).tolist() == list(range(20))


@pytest.mark.cuda
def test_on_a_gpu_the_host_does_not_wait_for_an_rnns_dropout():
    network = Function(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(tiny.FEATURES, 4, 2, dropout=0.5))
    trainer, batch = tiny.trainer_for(network, device="cuda"), [t.cuda() for t in tiny.samples(8)]
    trainer.step(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = trainer.step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not result.skipped
