"""Log messages about which of the user's objects training changes, and which can't be kept."""

import logging
from collections.abc import Mapping

from truestep.state.places import Place

logger = logging.getLogger("truestep")

MOST_NAMES = 12


class Notices:
    """Logs each message about the user's state once: warnings always, and info only if `logs`."""

    def __init__(self, *, logs: bool) -> None:
        self._logs, self._reported = logs, 0
        self._said: set[str] = set()

    def warn(self, name: str, problem: str) -> None:
        if (key := f"{name} {problem}") not in self._said:
            self._said.add(key)
            logger.warning("%s %s. state={%r: None} leaves it out.", name, problem, name)

    def report(self, changed: Mapping[str, Place], limits: Mapping[str, str]) -> None:
        """Log the names in `changed` that are new, and warn of each new entry in `limits`.

        `limits` gives, by name, the reason why an object can't be fully searched or watched.
        """
        if len(changed) + len(limits) == self._reported:
            return
        self._reported = len(changed) + len(limits)
        for name, reason in limits.items():
            advice = "If training changes it, name it in state=, in a form that can be stored"
            self.warn(name, f"{reason}. {advice}")
        names = [n for n, p in changed.items() if n not in self._said and not p.is_in_state_dict]
        self._said.update(names)
        if names and self._logs:
            more = f" and {len(names) - MOST_NAMES} more" if names[MOST_NAMES:] else ""
            shown = ", ".join(names[:MOST_NAMES])
            logger.info("State that training changes, and checkpoints keep: %s%s.", shown, more)
