"""Importing the optional `datasets` library, and opening a data set on the Hugging Face Hub."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from truestep.errors import InputError
from truestep.recipes.common.files import is_main_process

_SECONDS_TO_ANSWER = 10


class HubName(NamedTuple):
    """The parts of OWNER/NAME[:SUBSET][@REVISION], in the order of `open_hub`'s parameters."""

    name: str
    subset: str | None
    revision: str | None

    @classmethod
    def parse(cls, text: str) -> "HubName":
        rest, _, revision = text.partition("@")
        name, _, subset = rest.partition(":")
        return cls(name, subset or None, revision or None)


class NotOnHub(InputError):
    """The error for a `--data` that is no path, and that the Hub doesn't serve either."""


def find_commit(text: str) -> str:
    """Ask the Hub for the commit that OWNER/NAME[:SUBSET][@REVISION] stands for.

    It asks once and waits briefly, since a mistyped path looks like such a name too. `NotOnHub` is
    raised if the Hub lacks the data set or can't be reached.
    """
    from huggingface_hub import HfApi, errors

    name, _, revision = HubName.parse(text)
    try:
        api = HfApi()
        found = api.dataset_info(
            name, revision=revision, expand=["sha"], timeout=_SECONDS_TO_ANSWER
        )
        return str(found.sha)
    except errors.RevisionNotFoundError:
        reason = f"the data set {name} on the Hub has no revision {revision}"
    except errors.RepositoryNotFoundError:
        reason = f"the Hub shows no data set {name} (a private one needs `hf auth login`)"
    except Exception as error:  # The HTTP client's errors share no class with the Hub's.
        reason = f"the Hub can't be asked for a data set {name} ({type(error).__name__})"
    raise NotOnHub(f"{Path(text).absolute()} does not exist, and {reason}. Check --data.")


def require_datasets(source: Path | str) -> None:
    """Raise an `InputError` that names the extra, unless `datasets` and pyarrow are installed."""
    if not (find_spec("datasets") and find_spec("pyarrow")):
        raise InputError(
            f"reading {source} needs the package datasets, which comes with an extra: "
            'pip install "path/to/truestep[datasets]"'
        )


def import_datasets(source: Path | str) -> Any:
    """Return the module `datasets`, which is needed to read `source`.

    Its progress bars are turned off, except on rank 0 in a terminal.
    """
    require_datasets(source)
    import datasets

    if not (is_main_process() and sys.stderr.isatty()):
        datasets.disable_progress_bars()
    return datasets


@contextmanager
def reading(source: Path | str) -> Iterator[None]:
    """Turn an error that `datasets` or pyarrow raises for `source` into an `InputError`."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # These libraries raise errors of many unrelated classes.
        cause = error.__cause__ if type(error).__name__ == "DatasetGenerationError" else None
        raise InputError(f"{source} can't be read: {cause or error}") from error


def open_hub(name: str, subset: str | None = None, revision: str | None = None) -> dict[str, Any]:
    """Return the splits of a data set on the Hub, as a `datasets.Dataset` by the split's name.

    The first call downloads the data into the cache of `datasets`, under a lock, so several ranks
    may call it at once. The rows are mapped from that cache. Without a network, the cached copy is
    used. No code of the data set's authors is run.

    Args:
        name: The data set's name, such as "ylecun/mnist".
        subset: One of the data set's configurations, if it has several.
        revision: A branch, tag or commit.
    """
    datasets = import_datasets(name)
    with reading(name):
        return dict(datasets.load_dataset(f"hf://datasets/{name}", subset, revision=revision))
