"""Printing results, notices and errors. Control characters in users' text are escaped."""

import logging
import re
import sys
import unicodedata
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TextIO

from truestep._support.launcher import FROM_ANY_RANK, placement

_MOST_LISTED = 10
_KEY_SPELLINGS = {
    r"Checkpoint\(save_on='(\w+)'\)": r"checkpoint.save_on=\1",
    r"(?<![\w.])(save_on|trainable_only)=": r"checkpoint.\1=",
    r"(?<=\w)=True\b": "=true",
    r"(?<=\w)=False\b": "=false",
}


def _is_rank_zero() -> bool:
    return placement().rank == 0


def _write(text: str, stream: TextIO, end: str = "\n") -> None:
    shown = "".join(
        char if char in "\n\t" or unicodedata.category(char) != "Cc" else ascii(char)[1:-1]
        for char in text
    )
    encoding = getattr(stream, "encoding", None) or "utf-8"
    shown = shown.encode(encoding, "backslashreplace").decode(encoding)
    print(shown, end=end, file=stream, flush=True)


def say(text: str = "", end: str = "\n") -> None:
    """Print a result. Ranks other than 0 stay silent."""
    if _is_rank_zero():
        _write(text, sys.stdout, end)


def complain(text: str) -> None:
    """Print an error to standard error, on any rank: it may be the only rank that failed."""
    _write(text if _is_rank_zero() else f"rank {placement().rank}: {text}", sys.stderr)


def say_scores(scores: Mapping[str, Any], indent: str = "  ") -> None:
    """Print scores as aligned lines, with nested mappings indented."""
    width = max(map(len, scores), default=0)
    for name, value in scores.items():
        if isinstance(value, Mapping):
            say(f"{indent}{name}")
            say_scores(value, indent + "  ")
        else:
            say(f"{indent}{name:{width}}  {_score_text(value)}")


def _score_text(value: Any) -> str:
    if not isinstance(value, list):
        return f"{value:.4f}" if isinstance(value, float) else str(value)
    if len(value) <= _MOST_LISTED and not any(isinstance(item, list) for item in value):
        return f"[{', '.join(map(_score_text, value))}]"
    shape = []
    while isinstance(value, list) and value:
        shape.append(str(len(value)))
        value = value[0]
    return f"{' x '.join(shape)} values (truestep eval RUN --json has them)"


def in_keys(message: str) -> str:
    """Rewrite the Python options in a library message as the command line's keys and values."""
    for pattern, key in _KEY_SPELLINGS.items():
        message = re.sub(pattern, key, message)
    return message


def _warn(message: object, *_: object, **__: object) -> None:
    if _is_rank_zero():
        _write(f"warning: {in_keys(str(message))}", sys.stderr)


class _NoticeHandler(logging.Handler):
    """A log handler that prints each record as a plain line on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        if FROM_ANY_RANK.items() <= vars(record).items():
            _write(f"warning: {record.getMessage()}", sys.stderr)
        elif record.levelno >= logging.WARNING:
            _warn(record.getMessage())
        elif _is_rank_zero():
            _write(record.getMessage(), sys.stderr)


@contextmanager
def showing_notices() -> Iterator[None]:
    """Show the library's notices and warnings as plain lines on standard error."""
    logger, handler = logging.getLogger("truestep"), _NoticeHandler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _warn
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
