import io
import multiprocessing
import os
import re
import socket
import sys

import pytest
import torch

import truestep as ts
from support.logged_runs import Crash, CrashAt, Results, loader, make_trainer, read_rows
from truestep.callbacks import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def every_step(monkeypatch):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    monkeypatch.setattr(progress, "BAR_SECONDS", 0)


def test_plain_lines_show_steps_epochs_and_scores(capsys, every_step):
    said, trainer = Results(), make_trainer(loss_scale=128)
    sets = {"[red]a\x1b[2J": loader()}
    trainer.train(2, loader(bad=True), eval_data=sets, callbacks=[ts.ProgressBar(), said])
    lines = capsys.readouterr().out.splitlines()
    assert re.fullmatch(
        rf"epoch 1/2  step 5/12  loss {said.steps[4].loss:.4f}  lr 0.1  scale 128  skipped 1  "
        r"[\d,.]+ samples/s  data wait \d+%  \d:\d\d:\d\d left",
        lines[4],
    )
    assert lines[6].startswith(
        f"epoch 1/2  step 6  loss {trainer.history[0]['loss']:.4f}  skipped 1"
    )
    accuracy = said.scores[0]["[red]a\x1b[2J"]["acc"]
    assert lines[7].startswith("  eval at step 6")
    assert rf"[red]a\x1b[2J/acc {accuracy:.4f}" in lines[7]
    assert len(lines) == 16


def test_plain_lines_are_rare(capsys):
    make_trainer().train(1, loader(), callbacks=[ts.ProgressBar()])
    assert len(capsys.readouterr().out.splitlines()) < 4


def test_skips_are_counted_across_a_resume(tmp_path, capsys, every_step):
    for epochs in (1, 2):
        callbacks = [ts.ProgressBar(), ts.Checkpoint(tmp_path)]
        make_trainer().train(epochs, loader(bad=True), callbacks=callbacks)
    assert re.search(r"step 12/12 .* skipped 2 ", capsys.readouterr().out)


def test_data_of_unknown_length_has_no_time_left(capsys, every_step):
    class Stream:
        def __iter__(self):
            return iter(loader())

    make_trainer().train(1, Stream(), callbacks=[ts.ProgressBar()])
    shown = capsys.readouterr().out
    assert "epoch 1  step 5  loss" in shown
    assert "left" not in shown


def test_a_terminal_gets_a_bar_and_is_restored_after_an_error(monkeypatch, every_step):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    with pytest.raises(Crash):
        make_trainer().train(2, loader(), callbacks=[ts.ProgressBar(), CrashAt(8)])
    shown = terminal.getvalue()
    assert "━" in shown
    assert "step 8/12" in shown
    assert sys.stdout is terminal
    hide_cursor, show_cursor = "\x1b[?25l", "\x1b[?25h"
    assert shown.rindex(show_cursor) > shown.rindex(hide_cursor)


def test_the_loss_monitor_prints_every_nth_step_and_the_skips(capsys):
    said = Results()
    make_trainer().train(1, loader(bad=True), callbacks=[ts.LossMonitor(2), said])
    lines = capsys.readouterr().out.splitlines()
    assert [int(line.split()[3]) for line in lines] == [2, 3, 4, 6]
    assert lines[1] == "epoch 1  step 3  loss nan  skipped at scale 1"
    assert float(lines[3].split()[5]) == pytest.approx(said.steps[5].loss, rel=1e-5)


@pytest.mark.parametrize("value", [0, 1.5, True, "10"])
def test_a_bad_interval_is_refused(value):
    with pytest.raises((ts.InputError, TypeError), match=rf"every_steps.*{value}"):
        ts.LossMonitor(value)


def test_the_time_monitor_prints_each_epoch_and_a_last_part(capsys):
    make_trainer().train(None, loader(), max_steps=8, callbacks=[ts.TimeMonitor()])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(" in ")[0] for line in lines] == ["epoch 1  6 steps", "epoch 2  2 steps"]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_one_rank_reports_and_each_keeps_its_own_losses(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def run_rank(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        sys.stdout = (tmp_path / f"{rank}.out").open("w")
        reporters = [ts.ProgressBar(), ts.TimeMonitor(), ts.LossMonitor(rank_logs=tmp_path)]
        log = ts.JsonLinesLog(tmp_path / "metrics.jsonl")
        make_trainer().train(1, loader(), eval_data=loader(), callbacks=[*reporters, log])

    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=run_rank, args=(rank,)) for rank in (0, 1)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    assert [process.exitcode for process in processes] == [0, 0]

    def losses(name):
        return torch.tensor([row["loss"] for row in read_rows(tmp_path / name) if "loss" in row])

    first, second = losses("rank-0.jsonl"), losses("rank-1.jsonl")
    assert len(first) == 3
    assert (first != second).all()
    torch.testing.assert_close(losses("metrics.jsonl"), (first + second) / 2)
    assert "step 3" in (tmp_path / "0.out").read_text()
    assert (tmp_path / "1.out").read_text() == ""
