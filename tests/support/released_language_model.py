"""A language-model run that a release trains, on data that later releases read differently.

With a release's source first on the path, this writes the fixture of `test_language_data.py`:

    PYTHONPATH=RELEASE/src:tests python -m support.released_language_model \
        tests/migrations/language_model
"""

import json
import shutil
import sys
import tempfile
import zlib
from pathlib import Path

from support import chat_model
from support.chat_model import PAIRS, chat, write_lines
from support.released_runs import LAST_STEP, STOP_STEP, logged_steps

KEYS = "max_length=24", "batch_size=4", "lr=0.01", "samples=0", "warmup_steps=1"


def write_data(root):
    call = {"type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    flagged, calling = chat("a", "b", "c", "d"), chat("a", None)
    flagged["messages"][1]["train"], calling["messages"][1]["tool_calls"] = False, [call]
    rows = [chat("Hund", "dog") | {"system": "s", "label": False}, flagged, calling, {"text": " "}]
    write_lines(
        root / "training_data/a.jsonl", [*rows, {"instruction": "", "output": "a", "text": "b"}]
    )
    write_lines(root / "training_data/test.jsonl", PAIRS)
    (root / "training_data/book.txt").write_text("".join(f"Hund{n}=dog\n" for n in range(200)))
    (root / "training_data/license-server.md").write_text("Katze")
    (root / "training_data/more.csv").write_text("text\nMaus\n")
    return root


def checksums(examples):
    """A number for each example of each split, from its tokens and its mask."""
    return {
        split: [zlib.crc32(each.tokens.tobytes() + each.is_learnt.tobytes()) for each in own]
        for split, own in examples.items()
    }


def _write(out, scratch):
    from truestep.cli import main
    from truestep.recipes.runner.trained import TrainedRun

    model = chat_model.write_model(scratch / "model", hidden_size=8, intermediate_size=8)
    data, run, longer = write_data(scratch / "data"), out / "run", scratch / "longer"
    train = ["train", "language-model", f"model={model}", *KEYS, "--data", str(data), "--max-steps"]
    assert main([*train, str(STOP_STEP), "--out", str(run)]) == 0
    assert main([*train, str(LAST_STEP), "--out", str(shutil.copytree(run, longer))]) == 0
    recipe = TrainedRun(run).recipe
    recipe.read_data()
    expected = {"examples": checksums(recipe.examples), "steps": logged_steps(longer)}
    (out / "expected.json").write_text(json.dumps(expected) + "\n")
    for path in (run / "report.html", run / "findings.json", *run.rglob(".lock")):
        path.unlink(missing_ok=True)
    for path in run.rglob("*"):
        if path.is_file() and bytes(scratch) in (content := path.read_bytes()):
            path.write_bytes(content.replace(bytes(scratch), b"/SCRATCH"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        _write(Path(sys.argv[1]).resolve(), Path(folder))
