"""Runs a script of `examples/ported`, and records what a handwritten loop needs to repeat it."""

import contextlib
import copy
import io
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import truestep as ts

FOLDER = Path(__file__).parents[2] / "examples" / "ported"


class Record(ts.Callback):
    """What one call of `train` did on this rank.

    Attributes:
        first: A copy of the network before the first step.
        batches: For each step, its batches, with the targets looked up in the dataset.
        results: For each step, `StepResult.as_dict()`.
        weights: For each step, the network's `state_dict()` after it.
        output_gradients: For each backward pass, the sum of |gradient| at the network's output.
        score: The number that ends the script's output. Only rank 0 has it.
    """

    def __init__(self):
        self.batches, self.results, self.weights, self.output_gradients = [], [], [], []
        self._inputs = []

    def on_train_begin(self, trainer):
        self.first = copy.deepcopy(trainer.network)
        self._hook = trainer.network.register_forward_hook(self._note_pass)

    def _note_pass(self, network, inputs, output):
        if network.training:
            self._inputs.append(inputs[0])
            logits = output[0] if isinstance(output, tuple) else output
            logits.register_hook(lambda g: self.output_gradients.append(g.abs().sum()))

    def on_step_end(self, trainer, result):
        self.batches.append([self._batch_of(inputs) for inputs in self._inputs])
        self._inputs.clear()
        self.results.append(result.as_dict())
        self.weights.append(copy.deepcopy(trainer.network.state_dict()))

    def on_train_exit(self, trainer):
        self._hook.remove()
        del self._hook

    def _batch_of(self, inputs):
        rows, known = inputs.flatten(1)[:, :16], self.dataset.tensors[0].flatten(1)[:, :16]
        return self.dataset[(rows[:, None] == known).all(2).int().argmax(1)]


def run(script, *arguments):
    """Run the script as `__main__`. Return its trainer, and a `Record` of its training."""
    record, trainers, train = Record(), [], ts.Trainer.train

    def recorded_train(trainer, epochs, data, *, callbacks, **options):
        trainers.append(trainer)
        record.dataset = data.dataset
        return train(trainer, epochs, data, callbacks=[record, *callbacks], **options)

    with (
        mock.patch.object(ts.Trainer, "train", recorded_train),
        mock.patch.object(sys, "argv", [script, *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path(str(FOLDER / script), run_name="__main__")
    (trainer,) = trainers
    record.score = float(output.getvalue().split()[-1]) if trainer.rank == 0 else None
    return trainer, record


def run_on_rank(script, *runs):
    """For each (default dtype, arguments): the `Record`, and each all-reduce's (group, size)."""
    outcomes = []
    for dtype, arguments in runs:
        torch.set_default_dtype(dtype)
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            _, record = run(script, *arguments)
        sent = [
            (getattr(call.kwargs.get("group"), "group_name", None), torch.numel(call.args[0]))
            for call in all_reduce.call_args_list
        ]
        outcomes.append((record, sent))
    return outcomes
