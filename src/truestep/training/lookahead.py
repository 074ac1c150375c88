"""Reading a step's data during the step before."""

from collections.abc import Callable

from truestep.data.source import StepBatches


class Lookahead:
    """Gives what `read` gives, of which one may be looked at early."""

    def __init__(self, read: Callable[[], StepBatches]) -> None:
        self._read = read
        self._early: StepBatches | Exception | None = None

    def take(self) -> StepBatches:
        early, self._early = self._early, None
        if isinstance(early, Exception):
            raise early
        return early or self._read()

    def peek(self) -> StepBatches | None:
        """None if reading fails. The error is then raised by `take`, when that step comes."""
        try:
            self._early = self._read()
        except Exception as error:
            self._early = error
            return None
        return self._early
