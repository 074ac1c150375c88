"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

RecipeName = Annotated[
    str, Argument(metavar="RECIPE", help="A built-in recipe, or a YAML file: ours or MindCV's.")
]
Overrides = Annotated[
    list[str] | None,
    Argument(metavar="[KEY=VALUE]...", help="Settings, such as lr=1e-3 or checkpoint.keep=1."),
]
Data = Annotated[Path | None, Option("--data", metavar="PATH", help="The data.")]
Run = Annotated[Path, Argument(metavar="RUN", help="A run folder.")]
Ema = Annotated[
    bool | None,
    Option("--ema/--no-ema", help="The averaged or the raw weights. Default: as scored."),
]
Best = Annotated[
    bool | None,
    Option("--best/--last", help="The best or the last checkpoint. Default: as scored."),
]
