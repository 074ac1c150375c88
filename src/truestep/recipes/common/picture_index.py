"""Finding the image files that the cells of a table name."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from truestep.recipes.common.folders import has_suffix, split_in
from truestep.recipes.common.tables import as_integer
from truestep.recipes.common.text import tidy

MASK_FOLDERS = frozenset({"annotations", "masks", "trimaps", "segmentations"})

_Parts = tuple[str, ...]


class PictureIndex:
    """A look-up of image files by the end of their path, in any case, with or without suffix."""

    def __init__(self, root: Path, pictures: Sequence[Path]) -> None:
        self.root = root
        depth = len(root.parts)
        self._parts = {path: _parts("/".join(path.parts[depth:])) for path in pictures}
        self._by_length: dict[int, dict[_Parts, list[Path]]] = {}

    def matches(self, cell: str) -> Sequence[Path]:
        """Return the files whose paths have the longest ending in common with `cell`.

        One path must be the ending of the other, or both must have the same parent folder.
        """
        parts = _parts(as_integer(cell))
        for length in range(len(parts), 0, -1):
            if found := self._ending_in(parts[-length:]):
                is_enough = length > 1 or len(parts) == 1
                return found if is_enough else self._ending_in(("", parts[-1]))
        return ()

    def at(self, folder: Path, cell: str) -> Sequence[Path]:
        """Return the files that have exactly the path `cell` from `folder`, with any suffix."""
        above = "/".join(folder.parts[len(self.root.parts) :])
        return self._ending_in(("", *_parts(f"{above}/{as_integer(cell)}")))

    def best(self, found: Sequence[Path], cell: str, split: str | None) -> Sequence[Path]:
        """Return those of the files `found` that `cell` most likely means: one, unless ambiguous.

        The preferred file has the cell's whole path, is in the folder of `split`, is no mask, and
        is spelt like the cell, in this order.
        """
        if len(found) < 2:
            return found
        parts, name = _parts(cell), cell.replace("\\", "/").rpartition("/")[2]

        def fit(path: Path) -> tuple[bool, ...]:
            folders = self._parts[path][:-1]
            in_split = bool(split) and split in map(split_in, folders)
            spelt = tidy(path.name) == name, path.name.casefold() == name.casefold()
            return self._parts[path] == parts, in_split, MASK_FOLDERS.isdisjoint(folders), *spelt

        fits = list(map(fit, found))
        highest = max(fits)
        return [path for path, own in zip(found, fits, strict=True) if own == highest]

    def _ending_in(self, ending: _Parts) -> Sequence[Path]:
        """Return the files whose paths end in `ending`. An empty first part stands for the root."""
        length = len(ending)
        if length not in self._by_length:
            by_ending = self._by_length[length] = defaultdict(list)
            for path, parts in self._parts.items():
                if len(parts) + 1 >= length:
                    by_ending[("", *parts)[-length:]].append(path)
        return self._by_length[length].get(ending, ())


def _parts(path: str) -> _Parts:
    """Split `path` into lower-case components, without the last component's image suffix."""
    *folders, name = tidy(path).casefold().replace("\\", "/").split("/")
    folders = [folder for folder in folders[-100:] if folder not in ("", ".")]
    return *folders, name.rpartition(".")[0] if has_suffix(name) else name
