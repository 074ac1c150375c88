"""Rendering the report's charts and tables as one HTML page."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

import truestep
from truestep.errors import InputError
from truestep.recipes.common.files import write_whole
from truestep.report import tables
from truestep.report.charts import colour, draw_charts
from truestep.report.runs import find_runs, read_run


def write_report(runs: Sequence[Path], out: Path | None = None) -> Path:
    """Write an HTML report that needs no other file and no network, and return its path.

    Args:
        runs: Run folders, folders that hold run folders, or files that `JsonLinesLog` wrote. The
            runs need not have finished.
        out: The `.html` file to write. The default is `report.html` in the folder of the first of
            `runs`.
    """
    return write_page(runs, out, is_live=False)


def is_final(report: Path) -> bool:
    """Return whether `report` exists, and was not written in the middle of training."""
    if not report.is_file():
        return False
    with report.open("rb") as file:
        return b'<html lang="en" data-live>' not in file.read(256)


def write_page(runs: Sequence[Path], out: Path | None, *, is_live: bool) -> Path:
    """Write the HTML report of `runs` to `out`, as `write_report` does, and return its path.

    With `is_live`, the page is marked as written during training, and reloads itself in a browser.
    """
    if isinstance(runs, str | os.PathLike) or not runs:
        raise InputError(f"runs={runs!r}: give a list of one or more run folders.")
    given = [Path(run) for run in runs]
    found = [run for path in given for run in find_runs(path) or [path]]
    paths = list({run.resolve(): run for run in found}.values())
    if out is None:
        out = (given[0] if given[0].is_dir() else given[0].parent) / "report.html"
    out = Path(out)
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report's name must end in .html, and {str(out)!r} does not.")

    try:
        read = [read_run(path) for path in paths]
    except OSError as error:
        raise InputError(f"Can't read {error.filename!r}: {error.strerror}.") from error
    names = folders = _short_names(paths)
    overview = tables.overview(read)
    if found != given and (names := tables.names_by_difference(read, folders)) != folders:
        overview = {"folder": folders} | overview
    named = dict(zip(names, read, strict=True))
    if any(run.parent for run in read):
        overview = {"branch of": [tables.origin(run, named) for run in read]} | overview
    page = _template().render(
        names=list(named),
        is_live=is_live,
        colour=colour,
        cell=tables.cell,
        overview=overview,
        findings=[[*run.findings, *run.images] for run in read],
        differences=tables.differences(read),
        charts=draw_charts(named),
        resumes=[(i, row) for i, run in enumerate(read) for row in tables.resumes(run, named)],
        bad_steps=list(map(tables.bad_steps, read)),
        details=tables.details(read),
        plotly_js=get_plotlyjs(),
        version=truestep.__version__,
    )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_whole(out, lambda path: path.write_text(page, encoding="utf-8", errors="replace"))
    except OSError as error:
        raise InputError(
            f"Can't write the report to {str(out)!r}: {error.strerror}. Choose another path."
        ) from error
    return out


@functools.cache
def _template() -> jinja2.Template:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("truestep.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return templates.get_template("page.html")


def _short_names(paths: list[Path]) -> list[str]:
    """Name each path by its last components, using the fewest that make all names unique."""
    parts = [path.resolve().parts for path in paths]
    depth = 1
    while len({components[-depth:] for components in parts}) < len(parts):
        depth += 1
    return [Path(*components[-depth:]).as_posix() for components in parts]
