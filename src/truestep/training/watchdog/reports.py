"""What each rank says about itself while the job stands still, and the report made of that."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

_MOST_STACKS = 3
_MOST_RANKS = 8


class Account(NamedTuple):
    """Where a rank is, and since when.

    Attributes:
        where: The part of the job and its step, such as "the forward pass of step 7".
        seconds: How long the rank has been there.
        is_waiting: Whether the rank waits for others, in a collective.
        is_overdue: Whether it has been there for longer than is usual.
        line: The user's line at which it stands, or "".
        stacks: Its stack and those of its helpers, as text.
    """

    where: str
    seconds: float
    is_waiting: bool
    is_overdue: bool
    line: str
    stacks: str


def report(
    behind: Mapping[int, Account], waiting: Mapping[int, Account], silent: Sequence[int], size: int
) -> str:
    """Return the text that names the ranks that are `behind` or `silent`, and those that wait."""
    shown = _grouped(behind if behind or silent else waiting)
    lines = []
    for ranks, account in shown[:_MOST_STACKS]:
        who = subject(ranks, "has", "have") if size > 1 else "The job has"
        lines.append(f"{who} been in {account.where} for {_duration(account.seconds)}.")
        lines += [f"  {account.line}"] if account.line else []
    if others := [rank for ranks, _ in shown[_MOST_STACKS:] for rank in ranks]:
        lines.append(f"{subject(sorted(others), 'stands', 'stand')} still elsewhere.")
    if silent:
        lines.append(
            f"{subject(silent, 'does', 'do')} not answer. Such a rank is outside train, eval and "
            "running, or its process is frozen, or its machine can't be reached."
        )
    if behind or silent:
        for ranks, account in _grouped(waiting)[:_MOST_STACKS]:
            lines.append(f"{subject(ranks, 'waits', 'wait')} in {account.where}.")
    else:
        lines.append(
            "Every rank waits. Either they have called different collectives, or a device or the "
            "network has failed."
        )
    for ranks, account in shown[:_MOST_STACKS]:
        whose = f"The stack of rank {ranks[0]}" if size > 1 else "The stack"
        lines.append(account.stacks.replace("Its stack", whose, 1))
    return "\n".join(lines)


def subject(ranks: Iterable[int], singular: str, plural: str) -> str:
    """Return the start of a sentence, such as "Rank 1 has" or "Ranks 0, 2 and 3 have"."""
    *first, last = names = list(map(str, ranks))
    if len(names) > _MOST_RANKS:
        first, last = names[: _MOST_RANKS - 1], f"{len(names) - _MOST_RANKS + 1} more"
    return f"Ranks {', '.join(first)} and {last} {plural}" if first else f"Rank {last} {singular}"


def _grouped(accounts: Mapping[int, Account]) -> list[tuple[list[int], Account]]:
    """Group the ranks that are at the same line. The smallest group, the odd one, comes first."""
    groups: dict[tuple[str, str], list[int]] = {}
    for rank, account in sorted(accounts.items()):
        groups.setdefault((account.where, account.line), []).append(rank)
    return [(ranks, accounts[ranks[0]]) for ranks in sorted(groups.values(), key=len)]


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
