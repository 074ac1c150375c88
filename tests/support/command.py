"""The command line, run inside the test's process: a new one would spend seconds on imports."""

import contextlib
import io
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from truestep.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err


def truestep(*arguments, status=0):
    """Run a command and check its exit status."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        outcome = Outcome(main([str(part) for part in arguments]), out.getvalue(), err.getvalue())
    assert outcome.status == status, outcome.text
    return outcome


def refusal(*arguments):
    """The message of a command that must end as a user's mistake does."""
    outcome = truestep(*arguments, status=2)
    assert "Traceback" not in outcome.text
    return outcome.err


def summary(run):
    return json.loads((run / "summary.json").read_text())


def onnx_alone(model, pictures):
    """The classes and the logits that onnxruntime gives in a process without torch or truestep."""
    command = [sys.executable, "-P", Path(__file__).with_name("onnx_alone.py"), model, *pictures]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return found["classes"], torch.tensor(found["logits"])


def findings(run):
    sections = json.loads((run / "findings.json").read_text())["sections"]
    return {section["title"]: section for section in sections}
