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


def shown_in_a_terminal(action, monkeypatch, rows=24):
    """Run `action` with both standard streams on a pseudo-terminal, and return what it got."""
    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, (rows, 100))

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


def test_a_bar_stays_below_the_users_output_and_is_removed_after_an_error(monkeypatch, every_step):
    def train(terminal):
        def speak(trainer, result):
            assert sys.stdout is sys.stderr is terminal
            print(f"[{result.step}]", end="", flush=True)

        callbacks = [ts.ProgressBar(), Calls("on_step_end", speak), CrashAt(4)]
        with pytest.raises(Crash):
            make_trainer().train(2, loader(), callbacks=callbacks)

    shown = shown_in_a_terminal(train, monkeypatch)
    # Between saving and restoring the cursor: only rows 1 to 22 scroll, and the bar is below them.
    bar = r"\x1b7\x1b\[1;22r\x1b\[23;1H.*?━.*?step (\d+)/12.*?\x1b\[24;1Hloss .*?\x1b8"
    assert re.findall(bar, shown) == ["1", "2", "3", "4"]
    removal = "\x1b7\x1b[r\x1b8\x1bD\x1b[2K\x1b[J\x1b[A"
    assert shown.endswith(removal)
    rest = re.sub(bar, "", shown).replace(removal, "").replace("\x1bD\x1bD\x1b[A\x1b[A", "")
    assert rest == "[1][2][3][4]"


def test_a_terminal_without_room_for_the_bar_gets_plain_lines(monkeypatch, every_step):
    def train(terminal):
        make_trainer().train(1, loader(), callbacks=[ts.ProgressBar()])

    shown = shown_in_a_terminal(train, monkeypatch, rows=3)
    assert "epoch 1/1  step 6/6  loss" in shown
    assert "\x1b" not in shown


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
