"""The command `truestep predict`, which applies a trained run to new inputs."""

import csv
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from truestep.cli.arguments import Best, Ema, Run, Set, Step, TrustCode
from truestep.cli.terminal import say
from truestep.errors import InputError
from truestep.recipes.config.paths import expand

_FILE_SUFFIXES = (".txt", ".tsv", ".csv", ".json", ".jsonl")


def predict(
    run: Run,
    inputs: Annotated[
        list[str] | None,
        Argument(
            metavar="[INPUT]...",
            help="Pictures, folders, sentences or prompts. With none, or -, each line of standard "
            "input. With none in a terminal, a language model holds a chat.",
        ),
    ] = None,
    overrides: Set = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="PATH",
            help="Also write the results into this folder, or this .txt, .tsv, .csv, .json or "
            ".jsonl file. Without it, masks go to RUN/predictions.",
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON object for each input.")] = False,
    top_k: Annotated[
        int | None, Option("--top-k", min=1, metavar="K", help="Show the K likeliest classes.")
    ] = None,
    ema: Ema = None,
    best: Best = None,
    step: Step = None,
    trust_code: TrustCode = False,
) -> None:
    """Apply a run's network to new inputs."""
    from truestep.cli.chat import can_chat, chat
    from truestep.recipes.common.files import is_main_process, strict_json, write_whole
    from truestep.recipes.runner.trained import TrainedRun

    file = _results_file(expand(out), as_json) if out else None
    is_chat = not inputs and not top_k and can_chat(run, overrides or [], trust_code)
    given = [] if is_chat else inputs or ["-"]
    names = [name for arg in given for name in (_piped_lines() if arg == "-" else [arg])]
    if file and file.exists() and str(file.resolve()) in {str(Path.cwd() / n) for n in names}:
        raise InputError(f"{file} is an input too. Give --out another name.")
    trained = TrainedRun(run, overrides or [], ema=ema, best=best, step=step, trust_code=trust_code)
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
    results = []
    if is_chat:
        found = chat(trained, shows_answers=not as_json)
    else:
        found = trained.predict(names, file and file.parent, top_k)
    for result in found:
        if as_json or not is_chat:
            say(strict_json(result.fields) if as_json else result.text)
        if file:
            results.append(result)
    if file is None or not is_main_process():
        return

    def write(partial: Path) -> None:
        suffix = partial.suffix.lower()
        rows = (result.cells or result.text.split("\t") for result in results)
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as text:
            if suffix == ".json":
                text.write(strict_json([result.fields for result in results], indent=2))
            elif suffix == ".jsonl" or (as_json and suffix == ".txt"):
                text.writelines(f"{strict_json(result.fields)}\n" for result in results)
            elif suffix == ".csv":
                csv.writer(text).writerows(rows)
            elif suffix == ".tsv":
                text.writelines(map(_tsv_line, rows))
            else:
                text.writelines(f"{result.text}\n" for result in results)

    write_whole(file, write)


def _tsv_line(cells: Sequence[str]) -> str:
    """Return a row that ends in LF. A cell with a tab, a line break or a quote is quoted."""
    line = io.StringIO()
    csv.writer(line, "excel-tab").writerow(cells)  # Told to end in LF, it would not quote a CR.
    return line.getvalue().removesuffix("\r\n") + "\n"


def _results_file(out: Path, as_json: bool) -> Path:
    """Return the file to write for `--out`, which names either that file or its folder."""
    if out.suffix.lower() in _FILE_SUFFIXES and not out.is_dir():
        return out
    if out.is_file():
        raise InputError(f"{out} is a file, but not {', '.join(_FILE_SUFFIXES)}. Change --out.")
    return out / ("predictions.jsonl" if as_json else "predictions.txt")


def _piped_lines() -> list[str]:
    """Return the lines of standard input. LF or CRLF ends a line, as for `wc -l`."""
    from truestep.recipes.common.predictions import LiteralInput
    from truestep.recipes.common.text import aligned_lines

    piped = b"" if sys.stdin is None or sys.stdin.isatty() else sys.stdin.buffer.read()
    try:
        text = piped.decode("utf-8-sig")
    except UnicodeError:
        raise InputError(
            "standard input is not UTF-8 text. Send a file's name or a sentence on each line."
        ) from None
    if not text.strip():
        raise InputError("there is nothing to predict. Give INPUTs, or pipe them in, one a line.")
    return [LiteralInput(line) for line in aligned_lines(io.StringIO(text), "standard input")]
