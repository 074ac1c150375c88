"""A job that is stuck says where, and one that is only slow says nothing."""

import itertools
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from support import ranks, stuck, tiny
from truestep._support.loading import without_garbage_collection
from truestep.training.watchdog import places, stalls, stragglers, watchdog
from truestep.training.watchdog.places import Place

LINE = "time.sleep(0.5)  # The obstacle"
WHERE = {
    "data": "the data loading of step 3",
    "forward": "the forward pass of step 3",
    "backward": "the backward pass of step 3",
    "hook": "the hook Uploads.on_step_end of step 2",
    "eval": "the data loading of an evaluation after step 4",
    "save": "the save after step 4",
}


@pytest.mark.parametrize(
    ("part", "options"),
    [
        *((part, {}) for part in WHERE),
        ("data", {"start_method": "forkserver"}),
        ("data", {"start_method": "fork", "own_loop": True}),
        ("forward", {"own_loop": True}),
    ],
    ids=str,
)
def test_one_process_says_where_it_is_stuck_and_that_it_goes_on(part, options, tmp_path):
    expected, threads = stuck.train(None, tmp_path, 600), set(threading.enumerate())
    if options.get("start_method") == "forkserver":
        ranks.server()
    with stuck.messages(tmp_path / "go", LINE) as texts:
        weights = stuck.train(part, tmp_path, 1, **options)
    index = next(index for index, text in enumerate(texts) if LINE in text)
    _, where, line, *stack = texts[index].splitlines()
    assert where.startswith(f"The job has been in {WHERE[part]} for ")
    assert line.startswith(f"  {stuck.__file__}:") and line.endswith(LINE)
    assert stack[-1].strip() == LINE
    assert ("The stack of loader worker 0" in texts[index]) == ("start_method" in options)
    assert any(text.startswith("The job goes on") for text in texts[index:])
    tiny.assert_identical(weights, expected)
    assert not [t for t in set(threading.enumerate()) - threads if "watchdog" in t.name]


def test_a_rank_that_sleeps_is_named_before_the_timeout_and_in_the_error(tmp_path_factory):
    cases = [("data", None), ("data", "fork"), ("forward", None), ("hook", None)]
    ranks.server()
    with ThreadPoolExecutor(len(cases)) as pool:  # They mostly sleep.
        folders = [tmp_path_factory.mktemp("job") for _ in cases]
        jobs = [
            pool.submit(ranks.outcomes, 2, stuck.time_out, part, folder, start_method)
            for (part, start_method), folder in zip(cases, folders, strict=True)
        ]
    for (part, _), job in zip(cases, jobs, strict=True):
        error, own_error = job.result()
        for text in (error.texts[-1], str(error), str(own_error)):
            assert f"\nRank 1 has been in {WHERE[part]} for " in text
            assert text.splitlines()[2].endswith(LINE)
            assert "Rank 0 waits in a collective" in text
        assert "Timed out" not in str(error) and error.hides_gloo
        assert not own_error.texts


def test_a_frozen_rank_is_named_though_it_holds_the_store(tmp_path):
    frozen, (report, goes_on) = ranks.run(2, stuck.freeze_rank_0, tmp_path)
    assert "Rank 0 does not answer" in report and "Rank 1 waits in a collective" in report
    assert goes_on.startswith("The job goes on") and not frozen


def test_a_steadily_slow_rank_is_named_once(tmp_path):
    (message,), others = ranks.run(2, stuck.straggle, tmp_path)
    assert message.startswith("Rank 1 is steadily slower") and "Calls.on_step_end" in message
    assert not others


def place(activity, *, is_waiting=False):
    return Place(activity, "", False, is_waiting, None, [[]])


@pytest.mark.parametrize(
    ("waits", "named"),
    [([0.1, 0.1, 0.1, 0.1], False), ([0.9, 0.9, 0.1, 0.9], False), ([0.1, 0.9, 0.9, 0.9], True)],
    ids=["equal", "slow at times", "steadily slow"],
)
def test_only_a_rank_that_is_slow_in_each_window_is_named(waits, named):
    """Rank 0 never waits, and `waits` has the share of each window that rank 1 waits."""
    board = types.SimpleNamespace(exchange=lambda *_: None, notes={})
    found, steps = stragglers.Stragglers(board, 0, 2), itertools.count()
    with stuck.messages() as texts:
        for share in [0, *waits]:
            board.notes = {0: [0, "the update"], 1: [share, ""]}
            for _ in range(stragglers.LOOKS):
                found.observe(place("the update"), 1.0, next(steps))
    assert bool(texts) == named


def seconds_until_overdue(patience, where, *, has_begun=True, most=2000):
    patience.leave()
    for seconds in range(0, most, 10):
        patience.observe(where, 10)
        if patience.account(0, has_begun=has_begun, has_peers=False).is_overdue:
            return seconds
    return None


@pytest.mark.parametrize(
    ("where", "has_begun", "seconds"),
    [
        (place(places.DATA), True, 120),
        (place(places.DATA), False, 300),
        (place(places.BACKWARD, is_waiting=True), True, 300),
        (place(places.CHECKPOINT), True, 600),
        (place(places.COMPILER), False, None),
        (place(places.DEBUGGER), True, None),
        (place(places.OWN_LOOP), True, None),
    ],
)
def test_how_long_each_part_may_take(where, has_begun, seconds):
    assert seconds_until_overdue(stalls.Patience(600), where, has_begun=has_begun) == seconds


def test_a_part_that_computes_or_was_long_before_may_take_longer(monkeypatch):
    patience, data = stalls.Patience(600), place(places.DATA)
    assert seconds_until_overdue(patience, data, has_begun=False, most=210) is None
    assert seconds_until_overdue(patience, data) == 400
    assert seconds_until_overdue(patience, place(places.BACKWARD)) == 120
    cpu = itertools.count(time.process_time(), 10)
    monkeypatch.setattr(time, "process_time", lambda: next(cpu))
    assert seconds_until_overdue(patience, place("the update")) == 600


def test_a_long_evaluation_and_other_work_between_steps_are_not_reported():
    trainer, batches = tiny.trainer_for(tiny.mlp(), timeout_seconds=4), tiny.batches(70)
    trainer.step(batches[0]), trainer.eval(batches[:2])  # First calls are slow.

    def slowly():
        for batch in batches:
            time.sleep(0.02)
            yield batch

    with stuck.messages() as texts, trainer.running():
        trainer.step(batches[0])
        for _ in DataLoader(range(70), collate_fn=lambda _: time.sleep(0.02)):
            pass
        time.sleep(1.2)
        trainer.eval(slowly())
    assert not texts


def test_the_time_that_a_laptop_sleeps_does_not_count(monkeypatch):
    now = [0.0]
    sleeps = iter([1, 3600, 1])
    ended = types.SimpleNamespace(wait=lambda _: now.append(now[-1] + next(sleeps)))
    monkeypatch.setattr(watchdog, "time", types.SimpleNamespace(monotonic=lambda: now[-1]))
    looks = tiny.trainer_for(tiny.mlp())._watchdog._looks(ended)
    assert list(itertools.islice(looks, 3)) == [1, 1, 1]


def test_a_look_at_the_stack_keeps_no_tensor_alive():
    def forward():
        activation = torch.ones(3)
        with ThreadPoolExecutor(1) as pool:
            arguments = {"has_peers": True, "on_host": True}
            pool.submit(places.place_of, threading.get_ident(), **arguments).result()
        return weakref.ref(activation)

    with without_garbage_collection():
        assert forward()() is None
