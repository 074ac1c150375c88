"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

RecipeName = Annotated[
    str,
    Argument(
        metavar="RECIPE", help="A name from `truestep recipes`, a YAML file, or file.py:Class."
    ),
]
Overrides = Annotated[
    list[str] | None,
    Argument(metavar="[KEY=VALUE]...", help="Settings, as lr=1e-3 or --lr 1e-3."),
]
Data = Annotated[
    Path | None, Option("--data", metavar="PATH", help="The folder or file that holds the data.")
]
Nproc = Annotated[
    int, Option(min=1, max=1024, metavar="N", help="Ranks on this machine. Default: 1.")
]
Run = Annotated[Path, Argument(metavar="RUN", help="A run folder.")]
Ema = Annotated[
    bool | None,
    Option("--ema/--no-ema", help="Use the averaged or the raw weights. Default: as scored."),
]
Best = Annotated[
    bool | None,
    Option("--best/--last", help="Use the best or the last checkpoint. Default: as scored."),
]
Step = Annotated[
    int | None,
    Option("--step", min=0, max=2**62, metavar="N", help="Use the checkpoint of this step."),
]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a setting. May be repeated."),
]
TrustCode = Annotated[
    bool, Option("--trust-code", help="Import the Python code that the run's folder names.")
]
