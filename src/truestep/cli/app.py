"""The entry point of `truestep`: it registers the commands, and turns errors into exit statuses."""

import re
import traceback
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from truestep import __version__
from truestep._support.credentials import masked_urls
from truestep.cli import launch
from truestep.cli.command import Command
from truestep.cli.compare import diff, verify
from truestep.cli.convert import convert
from truestep.cli.doctor import doctor
from truestep.cli.explain import explain
from truestep.cli.predict import predict
from truestep.cli.profile import profile
from truestep.cli.recipes import recipes
from truestep.cli.report import report
from truestep.cli.runs import evaluate, export
from truestep.cli.terminal import complain, in_keys, say, showing_notices
from truestep.cli.train import resume, train
from truestep.errors import CheckpointError, InputError, NonFiniteError, RankMismatchError

MISTAKES = (InputError, CheckpointError, NonFiniteError, RankMismatchError, OSError)

EXAMPLES = {
    "train": """truestep train demo
truestep train classify --data pictures model=resnet18 --lr 0.1 --epochs 5
truestep train classify --data pictures model=nets.py:Net --out runs/mine
truestep train segment --dry-run        # lists and describes the keys
truestep train my.yaml --nproc 4""",
    "resume": """truestep resume runs/mine epochs=20 --nproc 4
truestep resume runs/mine --step 5000 --out runs/slower lr=1e-4   # a branch""",
    "eval": """truestep eval runs/mine
truestep eval runs/mine --step 5000
truestep eval runs/mine --data other_pictures --json""",
    "predict": """truestep predict runs/mine cat.jpg more_pictures --top-k 3
find . -name '*.jpg' | truestep predict runs/mine --json --out found.jsonl""",
    "export": """truestep export runs/mine model.onnx
truestep export runs/mine weights.safetensors --no-ema""",
    "convert": "truestep convert resnet50.ckpt resnet50.safetensors --model resnet50",
    "report": """truestep report runs/mine
truestep report runs                    # compares all runs in the folder""",
    "explain": """truestep explain runs/mine               # its worst step
truestep explain runs/mine --step 412 --json""",
    "diff": "truestep diff runs/mine runs/again",
    "verify": """truestep verify runs/mine                # the steps before its last checkpoint
truestep verify runs/mine --step 5000""",
    "doctor": "truestep doctor classify --data pictures amp_level=O2",
    "profile": """truestep profile classify --data pictures model=resnet18
truestep profile classify --data pictures model=resnet18 workers=4 --steps 20""",
}

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
COMMANDS: dict[str, Callable[..., None]] = {
    "train": train,
    "resume": resume,
    "eval": evaluate,
    "predict": predict,
    "export": export,
    "convert": convert,
    "report": report,
    "explain": explain,
    "diff": diff,
    "verify": verify,
    "doctor": doctor,
    "profile": profile,
    "recipes": recipes,
}
for name, command in COMMANDS.items():
    # Without `short_help`, the list of commands cuts each summary off at the end of its line.
    summary = " ".join((command.__doc__ or "").partition("\n\n")[0].split())
    app.command(name, cls=Command, short_help=summary, epilog=EXAMPLES.get(name))(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"truestep {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Train PyTorch networks with mixed precision, several devices and exact resume."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 2 for a user's mistake, 128 + n for signal n."""
    try:
        with showing_notices():
            typer.main.get_command(app).main(argv, prog_name="truestep")
    except SystemExit as ended:
        return ended.code if isinstance(ended.code, int) else int(ended.code is not None)
    except MISTAKES as error:
        message = f"error: {masked_urls(_describe(error))}"
        if not launch.pass_error_to_launcher(launch.MISTAKE, message):
            complain(message)
        return 2
    except Exception:
        if not launch.pass_error_to_launcher(launch.CRASH, traceback.format_exc()):
            raise
        return 1
    return 0


def _describe(error: Exception) -> str:
    """Return the message to show for a user's mistake, without any traceback."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    # PyTorch raises a dataloader worker's exception again, with its whole traceback as the message.
    text = str(error)
    if text.startswith(f"Caught {type(error).__name__} "):
        text = re.split(rf"(?m)^[\w.]*{type(error).__name__}: ", text)[-1].strip()
    return in_keys(text)
