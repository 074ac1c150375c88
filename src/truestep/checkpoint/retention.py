"""Deciding which checkpoints pruning must keep, in a way that lasts across resumes."""

from collections.abc import Mapping, Sequence
from typing import Any

from truestep._support.checks import check_count

Entry = dict[str, Any]
"""One of the best checkpoints: its `step`, the `value` of its score, and perhaps `provisional`."""


class Default(int):
    """An argument's default value, which can be told from the same number given by the user."""


class Retention:
    """The record of which checkpoints the `keep*` and `best` arguments of `Checkpoint` protect.

    Each manifest stores this record. So if a run is resumed without one of those arguments, the
    checkpoints that the argument had protected are still not pruned.

    Args:
        score: The name and the mode ("min" or "max") of the score that ranks checkpoints, or None.
    """

    def __init__(
        self,
        keep: int | None,
        keep_every_steps: int | None,
        keep_best: int,
        score: tuple[str, str] | None,
    ) -> None:
        for option, value in {"keep": keep, "keep_every_steps": keep_every_steps}.items():
            if value is not None:
                check_count(option, value)
        self.keep, self._every, self._score = keep, keep_every_steps, score
        self._keep_best = check_count("keep_best", keep_best)
        counts = {"keep": keep} | ({"keep_best": keep_best} if score else {})
        self._given = {
            option: count and int(count)
            for option, count in counts.items()
            if not isinstance(count, Default)
        }
        self.start(None, [])

    def start(self, manifest: Mapping[str, Any] | None, held: Sequence[int]) -> None:
        """Reset the record of protected checkpoints to that in the manifest the run resumes from.

        Args:
            manifest: None if the folder is empty.
            held: The steps of the folder's checkpoints, up to the manifest's, newest first.
        """
        self._ranked_by = self._score
        self.ranking: list[Entry] = []
        self._spared: dict[str, set[int]] = {}
        self._latest_step = manifest["step"] if manifest else None
        self.rolling_step = self._latest_step if manifest and manifest["rolling"] else None
        if manifest is None:
            return
        given_then, best = manifest["kept"]["given"], manifest["best"]
        for option, steps in manifest["kept"]["spared"].items():
            if option not in self._given:
                self._spare(option, set(steps).intersection(held))
        if "keep" in given_then and "keep" not in self._given:
            counted = [step for step in held if step != self.rolling_step]
            self._spare("keep", set(counted[: given_then["keep"]]))
        self._spare("keep_every_steps", set(filter(self.is_milestone, held)))
        if best:
            ranked_by = best["score"], best["mode"]
            ranked = {entry["step"] for entry in _lasting(best["ranking"])}
            if "keep_best" in given_then and "keep_best" not in self._given:
                self._spare("keep_best", ranked)
            if self._score in (None, ranked_by):
                self._ranked_by, self.ranking = ranked_by, best["ranking"]
            else:
                self._spare("best", ranked)
            if "keep_best" in self._given:
                self.ranking = self._leading(self.ranking)

    def _spare(self, option: str, steps: set[int]) -> None:
        if steps:
            self._spared.setdefault(option, set()).update(steps)

    def is_milestone(self, step: int) -> bool:
        """Return whether `keep_every_steps` asks for a checkpoint of this step."""
        return self._every is not None and step % self._every == 0

    def rank(self, entry: Entry) -> bool:
        """Add a step's score to the ranking, and return whether it is among the `keep_best` best.

        A provisional entry, from the extra evaluation at the end of a `train` that is cut short,
        pushes no other entry out of the ranking.
        """
        assert self._score is not None
        sign = 1 if self._score[1] == "min" else -1
        others = [other for other in _lasting(self.ranking) if other != entry]
        self.ranking = self._leading(sorted([*others, entry], key=lambda e: sign * e["value"]))
        return entry in self.ranking

    def _leading(self, ranking: list[Entry]) -> list[Entry]:
        leading = ranking[: self._keep_best] + _lasting(ranking)[: self._keep_best]
        return [entry for entry in ranking if entry in leading]

    def drop_provisional(self) -> None:
        """Remove from the ranking the score of an evaluation that ran only because `train` ended.

        Call it when training goes on, since an uninterrupted run would not have had that score.
        """
        self.ranking = _lasting(self.ranking)

    def record(self, step: int, rolling: bool) -> dict[str, Any]:
        """Record that `step` is being saved, and return this object's state for the manifest.

        Args:
            rolling: Whether the checkpoint is to stay only until the next one is saved. It is
                ignored if the checkpoint replaces one that was to stay longer.
        """
        rolling &= step != self._latest_step or step == self.rolling_step
        self._latest_step, self.rolling_step = step, step if rolling else None
        self._spare("keep_every_steps", set(filter(self.is_milestone, [step])))
        spared = {option: sorted(steps) for option, steps in self._spared.items()}
        best = None
        if self._ranked_by and self.ranking:
            name, mode = self._ranked_by
            best = {"score": name, "mode": mode, "ranking": self.ranking}
        return {"best": best, "rolling": rolling, "kept": {"given": self._given, "spared": spared}}

    def spared(self) -> set[int]:
        """Return the steps whose checkpoints stay, however many later checkpoints there are."""
        return {entry["step"] for entry in self.ranking}.union(*self._spared.values())


def _lasting(ranking: list[Entry]) -> list[Entry]:
    return [entry for entry in ranking if not entry.get("provisional")]
