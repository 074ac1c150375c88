"""A loop of the user's inside `trainer.running`, and the hooks before a step and an epoch."""

import functools
import signal
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import truestep as ts
from support import own_loops, ranks, tiny
from support.logged_runs import read_rows
from support.own_loops import own_loop, stopped_and_resumed
from support.stores import Place
from support.tiny import assert_identical, batches, mlp, snapshot, trainer_for


def logged_steps(folder):
    return [row["step"] for row in read_rows(folder / "log.jsonl") if row["event"] == "step"]


@pytest.mark.parametrize(
    ("number", "code", "saved"), [(signal.SIGKILL, -9, 3), (signal.SIGTERM, 143, 5)]
)
def test_a_killed_loop_ends_on_the_same_bits_and_logs_each_step_once(number, code, saved, tmp_path):
    assert ranks.outcomes(1, own_loop, tmp_path, number, 4) == [code]
    first, resumed = own_loop(tmp_path)
    assert (first, logged_steps(tmp_path)) == (saved, list(range(1, 10)))
    assert_identical(resumed, own_loop()[1])


def test_without_evaluations_a_step_returns_with_its_checkpoint_written(tmp_path):
    trainer, saving = trainer_for(mlp()), ts.Checkpoint(tmp_path, every_steps=1, background=False)
    with trainer.running([saving, ts.JsonLinesLog(tmp_path / "log.jsonl")]):
        trainer.step(*batches(1))
        assert saving.latest_path.name == "step-00000001"


def test_a_signal_to_one_rank_stops_every_ranks_loop(tmp_path):
    for (_, unbroken), (first, resumed) in ranks.run(2, stopped_and_resumed, tmp_path):
        assert first == 5
        assert_identical(resumed, unbroken)
    assert logged_steps(tmp_path) == list(range(1, 10))


def test_the_loops_evaluations_choose_the_best_and_stop_it(tmp_path):
    trainer, (batch,), seen = trainer_for(mlp()), batches(1), []
    wrong = [(batch[0], (batch[1] + 1) % tiny.CLASSES)]
    saving = ts.Checkpoint(tmp_path, best="loss")
    hooks = ("on_step_begin", "on_step_end", "on_eval_end", "on_train_end", "on_train_exit")
    calls = [tiny.Calls(hook, lambda *_, hook=hook: seen.append(hook)) for hook in hooks]
    with trainer.running([*calls, ts.EarlyStopping(patience=1), saving]):
        with pytest.raises(ValueError, match="train can't be called inside train or running"):
            trainer.train(1, [batch])
        for _ in range(5):
            trainer.step(batch)
            trainer.eval(wrong)
    assert seen == [*hooks[:3] * 2, *hooks[3:]]
    assert (saving.best_path.name, saving.latest_path.name) == ("step-00000001", "step-00000002")


def assert_same_run(resumed, unbroken):
    assert_identical(resumed[1], unbroken[1])
    assert resumed[2] == unbroken[2]


@pytest.mark.parametrize(
    ("above", "below", "options", "resumed_from"),
    [
        (0, 0, {"follows": False}, {(2, "after step"): 2}),
        (0, 1, {"follows": False}, {(2, "in below 0"): 0, (2, "after below 0"): 2}),
        (0, 1, {"follows": False, "every_steps": 1}, {(2, "in below 0"): 1}),
        (0, 1, {}, {(4, "in below 0"): 2, (4, "after below 0"): 4}),
        (0, 2, {}, {(2, "in below 1"): 0, (4, "after below 0"): 2, (4, "after below 1"): 4}),
        (1, 0, {}, {(4, "after read"): 2, (4, "after above 0"): 4}),
        (1, 0, {"every_steps": None}, {(2, "after above 0"): 2}),
        (1, 1, {}, {(2, "in above 0"): 0, (4, "after read"): 2, (4, "after above 0"): 4}),
    ],
)
def test_a_loop_killed_at_any_point_has_each_evaluation_and_batch_once(
    above, below, options, resumed_from, tmp_path
):
    unbroken, restarts = own_loops.killed_at_each_point(tmp_path, above, below, **options)
    assert {point: restarts[point][0] for point in resumed_from} == resumed_from
    # Up to these points of the first evaluated step, the loop has behaved like one that has no
    # further evaluation, and whose checkpoint is due.
    alike = [(2, "after step")] if below and not options.get("follows", True) else []
    alike += [(2, "after below 0")] if above + below > 1 else []
    alike += [(2, "after read")] if above and below else []
    for point in restarts.keys() - alike:
        assert_same_run(restarts[point], unbroken)


@pytest.mark.parametrize(
    ("size", "resumed_from"),
    [
        (
            1,
            {
                (0, 1, (3, "after step"), signal.SIGTERM): 4,
                (0, 1, (2, "in below 0"), signal.SIGTERM): 2,
                (1, 0, (2, "after read"), signal.SIGTERM): 2,
                (0, 1, (2, "after step"), ZeroDivisionError): 0,
                (0, 1, (2, "after below 0"), ZeroDivisionError): 2,
            },
        ),
        (
            2,
            {
                (0, 2, (2, "in below 1"), ZeroDivisionError): 0,
                (0, 2, (4, "after below 1"), ZeroDivisionError): 4,
            },
        ),
    ],
)
def test_a_loop_resumes_exactly_after_a_signal_or_an_error(size, resumed_from, tmp_path):
    job = functools.partial(own_loops.failed_and_resumed, tmp_path, list(resumed_from))
    for outcomes in ranks.run(size, job) if size > 1 else [job()]:
        assert [resumed[0] for _, resumed in outcomes] == list(resumed_from.values())
        for unbroken, resumed in outcomes:
            assert_same_run(resumed, unbroken)


def test_a_run_that_is_extended_reads_the_batch_that_its_limit_had_refused(tmp_path):
    seen = []
    for max_steps in (2, 4):
        position = [0]
        trainer = trainer_for(mlp(), state={"position": position})
        with trainer.running([ts.Checkpoint(tmp_path)], max_steps=max_steps):
            while True:
                position[0] += 1
                trainer.step(*batches(1))
                seen += position
    assert seen == [1, 2, 3, 4]


def test_a_loop_that_ends_by_itself_saves_what_it_did_after_its_last_step(tmp_path):
    for until in (2, 4):
        steps = []
        with (trainer := trainer_for(mlp(), state={"steps": steps})).running(
            [ts.Checkpoint(tmp_path)]
        ):
            while trainer.global_step < until:
                steps.append(trainer.step(*batches(1)).step)
    assert steps == [1, 2, 3, 4]


def test_a_loop_that_survives_its_first_evaluation_failing_has_its_checkpoint(tmp_path):
    with (trainer := trainer_for(mlp())).running([ts.Checkpoint(tmp_path, every_steps=2)]):
        for batch in batches(3):
            if trainer.step(batch).step == 2:
                with pytest.raises(ZeroDivisionError):
                    trainer.eval(1 / 0 for _ in "a")
    assert Place(tmp_path).steps() == [2, 3]


@pytest.mark.parametrize("reason", ["best", "stopping", "hook", "plateau", "has evaluated"])
def test_a_checkpoint_waits_for_an_evaluation_that_is_to_be_expected(reason, tmp_path):
    optimizer = torch.optim.SGD((network := mlp()).parameters(), 0.1)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer) if reason == "plateau" else None
    trainer = trainer_for(network, optimizer, lr_schedule=plateau)
    best = "loss" if reason == "best" else None
    saving = ts.Checkpoint(tmp_path, every_steps=1, best=best, background=False)
    others = {"stopping": [ts.EarlyStopping()], "hook": [tiny.Calls("on_eval_end", print)]}
    with pytest.raises(SystemExit), trainer.running([*others.get(reason, ()), saving]):
        if reason == "has evaluated":
            trainer.eval(batches(1))
        trainer.step(*batches(1))
        assert saving.latest_path is None
        sys.exit()
    assert saving.latest_path.name == "step-00000001"


def test_a_loader_that_fails_after_a_signal_does_not_prevent_the_save(tmp_path):
    trainer, saving = trainer_for(mlp()), ts.Checkpoint(tmp_path, best="loss")
    with pytest.raises(BrokenPipeError), trainer.running([saving]):
        signal.raise_signal(signal.SIGTERM)
        trainer.step(*batches(1))
        raise BrokenPipeError
    assert saving.latest_path.name == "step-00000001"


def test_a_loop_saves_by_the_clock(tmp_path):
    trainer, saving = trainer_for(mlp()), ts.Checkpoint(tmp_path, every_minutes=1e-12, keep=None)
    with trainer.running([saving]):
        for batch in batches(3):
            trainer.step(batch)
    assert Place(tmp_path).steps() == [1, 2, 3]


def test_a_loop_that_resumes_what_train_saved_does_not_repeat_the_first_draws(tmp_path):
    def first_draw():
        trainer = trainer_for(mlp())
        torch.manual_seed(0)
        with trainer.running([ts.Checkpoint(tmp_path)]):
            return torch.rand(())

    fresh = first_draw()
    trainer_for(mlp()).train(1, batches(1), callbacks=[ts.Checkpoint(tmp_path)])
    assert fresh != first_draw() == first_draw()


def test_a_log_that_has_one_of_a_steps_evaluations_gets_the_other(tmp_path):
    for evaluations in (1, 2):
        saving = ts.Checkpoint(tmp_path, every_steps=1, background=False)
        with (trainer := trainer_for(mlp())).running([ts.JsonLinesLog(tmp_path / "log"), saving]):
            if not trainer.global_step:
                trainer.step(*batches(1))
            scores = [trainer.eval([batch]) for batch in batches(2)[:evaluations]]
    assert [row["eval"] for row in read_rows(tmp_path / "log") if "eval" in row] == scores


@pytest.mark.parametrize(
    ("limit", "shares"),
    [({"max_steps": 4}, [0, 1 / 4, 2 / 4, 3 / 4]), ({"max_items": 20.0}, [0, 8 / 20, 16 / 20])],
)
def test_a_limit_ends_the_loop_and_measures_its_progress(limit, shares, tmp_path):
    options, rates = {"lr_schedule": lambda share: share, "lr_schedule_interval": "progress"}, []
    for steps in (2, 9):
        with (trainer := trainer_for(mlp(), **options)).running([ts.Checkpoint(tmp_path)], **limit):
            for batch in batches(steps):
                rates.append(trainer.step(batch).lr)
    assert rates == pytest.approx(shares)
    with pytest.raises(ts.InputError, match="length of the run"):
        trainer.step(*batches(1))
    refusal = pytest.raises(ts.InputError, match="Give running max_steps or max_items")
    with refusal, trainer.running([ts.Checkpoint(tmp_path / "new")]):
        pass
    assert not (tmp_path / "new").exists()


class Counting(ts.Callback):
    count = 0

    def on_eval_end(self, trainer, scores):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_a_rerun_does_not_count_its_last_evaluation_again(tmp_path):
    contents, counts = [], []
    for until, scale in ((1, 100), (1, 1), (2, 100)):
        trainer, counting = trainer_for(mlp()), Counting()
        saving = ts.Checkpoint(tmp_path, best="loss")
        with trainer.running([ts.EarlyStopping(patience=1), counting, saving]):
            while trainer.global_step < until:
                trainer.step(*batches(1))
            trainer.eval([(scale * x, (y + 1) % tiny.CLASSES) for x, y in batches(1)])
        contents.append(Place(tmp_path).contents())
        counts.append(counting.count)
    assert (trainer.global_step, counts) == (2, [1, 1, 2])
    assert contents[0] == contents[1]


class Marked:
    """Each sample holds the epoch and the step that the hooks last gave."""

    epoch = step = -1

    def sample(self):
        return torch.tensor([self.epoch, self.step]).float()


class Indexed(Marked, Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.sample()


class Stream(Marked, IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < 6:
            self.position += 1
            yield self.sample()
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize("kind", [Indexed, Stream])
def test_what_a_hook_changes_is_in_that_very_step_also_after_a_resume(kind, tmp_path, caplog):
    def compute(network, batch):
        seen.append(batch.unique(dim=0).tolist())
        return network(batch).mean()

    class Curriculum(ts.Callback):
        def on_epoch_begin(self, trainer):
            data.epoch = trainer.epoch

        def on_step_begin(self, trainer):
            data.step = trainer.global_step

    seen = []
    for until in (4, None):
        data, callbacks = kind(), [Curriculum(), ts.Checkpoint(tmp_path, every_steps=1)]
        trainer = trainer_for(nn.Linear(2, 1), loss=ts.Objective(compute), state={"seen": None})
        trainer.train(2, DataLoader(data, 2), max_steps=until, callbacks=callbacks)
    assert seen == [[[step // 3, step]] for step in range(6)]
    assert not caplog.messages


def test_a_signal_does_not_part_a_step_from_its_begin_hook(tmp_path):
    def train(signal_at, *callbacks):
        def halve(trainer):
            trainer.network[0].weight.data *= 0.5 + torch.rand(())
            if trainer.global_step == signal_at:
                signal.raise_signal(signal.SIGTERM)

        trainer = trainer_for(mlp())
        trainer.train(1, batches(4), callbacks=[tiny.Calls("on_step_begin", halve), *callbacks])
        return snapshot(trainer)

    with pytest.raises(SystemExit):
        train(2, ts.Checkpoint(tmp_path))
    assert_identical(train(None, ts.Checkpoint(tmp_path)), train(None))


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("on_epoch_start", "on_epoch_begin"),
        ("on_train_batch_end", "on_step_end"),
        ("on_validation_end", "on_eval_end"),
    ],
)
def test_a_method_that_is_no_hook_is_reported(name, nearest):
    mine = type("Mine", (ts.Callback,), {name: lambda *_: None, "on_gpu": True})()
    with pytest.warns(UserWarning, match=f"Mine.{name} is no hook.*'{nearest}'") as caught:
        trainer_for(mlp()).train(1, batches(1), callbacks=[mine])
    assert [warning.filename for warning in caught] == [__file__]
