"""A part of the check in a process of its own, so that a crash or a hang loses no other part."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Self

from benchmarks.measuring import ROOT

KEPT_CHARACTERS = 20_000
_FOUND = "GPU_CHECK_FOUND"


class Part:
    """Runs `python -m MODULE ARGUMENTS`. Leaving the `with` block ends it and all that it began."""

    def __init__(self, folder: Path, name: str, module: str, *arguments: str) -> None:
        self._log, self._found = folder / f"{name}.log", folder / f"{name}.json"
        paths = filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
        variables = {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
        self._began = time.monotonic()
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", module, *arguments],
                cwd=ROOT,
                env=os.environ | variables | {_FOUND: str(self._found)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def outcome(self, deadline: float) -> dict[str, Any]:
        """Its status, what it has reported, and the end of what it printed."""
        try:
            code = self._process.wait(max(deadline - time.monotonic(), 0))
            status = f"failed with status {code}" if code else "passed"
        except subprocess.TimeoutExpired:
            status = "ran out of time"
        found = {"found": json.loads(self._found.read_text())} if self._found.exists() else {}
        output = self._log.read_text(errors="replace")[-KEPT_CHARACTERS:]
        seconds = round(time.monotonic() - self._began)
        return {"status": status, "seconds": seconds, **found, "output": output}


def report(found: dict[str, Any]) -> None:
    """From within a part: what it has found so far."""
    if path := os.environ.get(_FOUND):
        Path(f"{path}.new").write_text(json.dumps(found))
        Path(f"{path}.new").replace(path)
    else:
        print(found)
