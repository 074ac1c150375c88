"""The chat that `truestep predict` holds with a language model, in a terminal."""

import contextlib
import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import truestep as ts
from truestep.cli.terminal import complain, say
from truestep.errors import InputError
from truestep.recipes.common.predictions import HoldsChat, Prediction
from truestep.recipes.runner.trained import TrainedRun, open_started, read_plan

logger = logging.getLogger("truestep")

_HELP = "Type a message. /new starts a new chat, Ctrl-C stops an answer, and Ctrl-D or /exit ends."


def can_chat(run: Path, overrides: Sequence[str], trust_code: bool) -> bool:
    """Return whether a user is typing to a single process, and the run's recipe holds chats."""
    if sys.stdin is None or not sys.stdin.isatty() or ts.placement().world_size > 1:
        return False
    plan = read_plan(open_started(run), overrides, None, trust_code)
    return issubclass(plan.recipe_class, HoldsChat)


def chat(trained: TrainedRun, *, shows_answers: bool) -> Iterator[Prediction]:
    """Answer each line that the user types, in the light of the earlier turns, until the user ends.

    A turn that fails or is interrupted is left out of the chat. With `shows_answers`, each answer
    is printed while it is generated.
    """
    with contextlib.suppress(ImportError):  # The import gives `input` line editing and a history.
        import readline  # noqa: F401

    def show(piece: str) -> None:
        if shows_answers:
            say(piece, end="")

    reply, turns = trained.replier(), list[str]()
    logger.info(_HELP)
    while (line := _typed_line()) != "/exit":
        if line == "/new":
            turns.clear()
        elif line.strip():
            try:
                answer = reply([*turns, line], show)
            except InputError as error:
                complain(f"error: {error}")
            except KeyboardInterrupt:
                show("\n")
            else:
                show("\n")
                turns += [line, answer.text]
                yield answer


def _typed_line() -> str:
    """Return the next line, or "/exit" for Ctrl-D or Ctrl-C. The prompt stays out of a pipe."""
    while True:
        try:
            if not sys.stdout.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            return input("> " if sys.stdout.isatty() else "")
        except UnicodeError:
            complain("error: that line is not UTF-8 text.")
        except (EOFError, KeyboardInterrupt):
            print(file=sys.stderr)
            return "/exit"
