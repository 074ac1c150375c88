"""The command line, run inside the test's process: a new one would spend seconds on imports."""

import contextlib
import io
import json
from dataclasses import dataclass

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
