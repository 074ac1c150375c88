import contextlib
import multiprocessing
import os
import pty
import re
import sys
import termios
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import truestep as ts
from support.logged_runs import Crash, CrashAt, Results, loader, make_trainer, read_rows
from support.ranks import reserved_port
from support.tiny import Calls
from truestep.callbacks import progress


def shown_in_a_terminal(action, monkeypatch):
    """Run `action` with both standard streams on a pseudo-terminal, and return what it got."""
    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, (24, 100))

    def read_all():
        chunks = []
        with contextlib.suppress(OSError):  # Linux's way to say that the writer has closed.
            while chunk := os.read(reader, 4096):
                chunks.append(chunk)
        os.close(reader)
        return b"".join(chunks).decode().replace("\r\n", "\n")

    with ThreadPoolExecutor(1) as pool:
        shown = pool.submit(read_all)
        with os.fdopen(writer, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:
            patch.setenv("TERM", "xterm")
            patch.setattr(sys, "stdout", terminal)
            patch.setattr(sys, "stderr", terminal)
            action(terminal)
        return shown.result()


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
        r"[\d,.]+ samples/s  peak [\d.]+ [MG]B  data wait \d+%  \d:\d\d:\d\d left",
        lines[4],
    )
    assert lines[6].startswith(
        f"epoch 1/2  step 6  loss {trainer.history[0]['loss']:.4f}  skipped 1"
    )
    accuracy = said.scores[0]["[red]a\x1b[2J"]["acc"]
    assert lines[7].startswith("  eval at step 6")
    assert rf"[red]a\x1b[2J/acc {accuracy:.4f}" in lines[7]
    assert len(lines) == 16


def test_plain_lines_come_every_ten_seconds(capsys, monkeypatch):
    trainer = make_trainer()
    clock = types.SimpleNamespace(monotonic=lambda: 4.0 * trainer.global_step)
    monkeypatch.setattr(progress, "time", clock)
    trainer.train(1, loader(), callbacks=[ts.ProgressBar()])
    assert re.findall(r"step (\S+)", capsys.readouterr().out) == ["1/6", "4/6", "6"]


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


def rows_on_screen(output, columns=100):
    """The rows of a terminal after `output`. A full row wraps only when more text follows."""
    assert all(char.isprintable() or char in "\r\n" for char in output), "a mode was changed"
    rows, column = [""], 0
    for char in output:
        if char == "\n" or (column == columns and char != "\r"):
            rows, column = [*rows, ""], 0
        if char == "\r":
            column = 0
        elif char != "\n":
            rows[-1], column = rows[-1][:column] + char + rows[-1][column + 1 :], column + 1
    return [row.rstrip() for row in rows]


def test_the_default_bar_is_one_row_and_leaves_prints_whole(monkeypatch, every_step):
    def train(terminal):
        def speak(trainer, result):
            assert sys.stdout is sys.stderr is terminal
            if result.step == 3:
                print("mine")

        callbacks = [Calls("on_step_end", speak), ts.LossMonitor(5), CrashAt(9)]
        with pytest.raises(Crash):
            make_trainer().train(2, loader(), callbacks=callbacks)

    shown = shown_in_a_terminal(train, monkeypatch)
    assert re.findall(r"step (\d+)/12", shown) == list("123456789")
    bar, mine, monitor, epoch, last = rows_on_screen(shown)
    assert re.fullmatch(r"epoch 1/2  ██░{10}  step 2/12  \S+ left  loss \S+  lr 0.1  .*", bar)
    assert (mine, last) == ("mine", "")
    assert monitor.startswith("epoch 1  step 5  loss")
    assert epoch.startswith("epoch 1/2  step 6  loss")


@pytest.mark.parametrize(
    ("arguments", "bars"), [({"callbacks": [ts.ProgressBar()]}, 1), ({"progress": False}, 0)]
)
def test_no_bar_is_added_to_another_or_against_the_users_wish(arguments, bars, monkeypatch):
    shown = shown_in_a_terminal(
        lambda _: make_trainer().train(1, loader(), **arguments), monkeypatch
    )
    assert shown.count("step 1/6") == bars
    assert bool(shown) == bool(bars)


def test_outside_a_terminal_only_a_resume_is_announced(tmp_path, capsys):
    for epochs, wish in enumerate(["auto", "auto", False], 1):
        make_trainer().train(epochs, loader(), callbacks=[ts.Checkpoint(tmp_path)], progress=wish)
    assert capsys.readouterr() == ("", "Resuming from step 6.\n")
    make_trainer().train(None, loader(), max_items=20, progress=True)
    assert re.match(r"epoch 1  step 1  items \d+/20  loss", capsys.readouterr().out)
    with pytest.raises(ts.InputError, match="progress must be 'auto', True or False, got 'yes'"):
        make_trainer().train(1, loader(), progress="yes")


def test_a_notebook_gets_one_output_that_is_updated_to_the_end(monkeypatch, capsys):
    shown = []

    def display(content, *, raw, display_id):
        shown.append(("new", content["text/plain"]))
        return types.SimpleNamespace(
            update=lambda c, raw: shown.append(("update", c["text/plain"]))
        )

    shell = types.SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=display))
    monkeypatch.setattr(progress, "BAR_SECONDS", 1000)
    make_trainer().train(1, loader())
    assert [(kind, text.split()[4]) for kind, text in shown] == [("new", "1/6"), ("update", "6/6")]
    assert capsys.readouterr().out.startswith("epoch 1/1  step 6  loss")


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
    def run_rank(rank, port):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        sys.stdout = (tmp_path / f"{rank}.out").open("w")
        reporters = [ts.ProgressBar(), ts.TimeMonitor(), ts.LossMonitor(rank_logs=tmp_path)]
        log = ts.JsonLinesLog(tmp_path / "metrics.jsonl")
        make_trainer().train(1, loader(), eval_data=loader(), callbacks=[*reporters, log])

    fork = multiprocessing.get_context("fork")
    with reserved_port() as port:
        processes = [fork.Process(target=run_rank, args=(rank, port)) for rank in (0, 1)]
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
