"""The record of the places in which training has been seen to change something."""

import dataclasses
from collections.abc import Collection, Iterable

from torch import Tensor, nn

from truestep.state.copies import BindingCopy, Copy
from truestep.state.places import Place


@dataclasses.dataclass
class Changes:
    """Each attribute goes by the places' names.

    Attributes:
        places: All that passes or hooks have changed, and all that the user has declared.
        copied: Those of them that each snapshot copies.
        rebound: Those that have been given another value, and not only written to.
        originals: What each held before its first change.
        steps: When each was last seen to change.
    """

    places: dict[str, Place]
    copied: dict[str, Place]
    rebound: set[str] = dataclasses.field(default_factory=set)
    originals: dict[str, Copy] = dataclasses.field(default_factory=dict)
    steps: dict[str, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_declared(cls, declared: Iterable[Place]) -> "Changes":
        """A module may be a large teacher, so it is copied only where a pass changes it."""
        places = {place.name: place for place in declared}
        return cls(places, {k: p for k, p in places.items() if not isinstance(p.get(), nn.Module)})

    def copy(self) -> "Changes":
        return Changes(*(table.copy() for table in vars(self).values()))

    def names(self) -> tuple[set[str], set[str]]:
        return set(self.places), set(self.copied)

    def add(self, original: Copy, step: int) -> bool:
        """Returns whether the place also changed in the step before."""
        name = original.place.name
        self.places[name] = original.place
        self.originals.setdefault(name, original)
        if isinstance(original, BindingCopy):
            self.rebound.add(name)
        before, self.steps[name] = self.steps.get(name), step
        return before == step - 1

    def copy_from_now_on(self, place: Place) -> None:
        """It takes the place of all that it holds."""
        for table in (self.places, self.copied):
            for name in [name for name in table if name.startswith(f"{place.name}.")]:
                del table[name]
            table[place.name] = place

    def is_inside_a_copied(self, place: Place) -> bool:
        return any(place.name.startswith(f"{outer}.") for outer in self.copied)

    def put_back_originals(self, but: Collection[str]) -> None:
        for name, original in reversed(self.originals.items()):
            if name not in but and original.is_whole and not original.place.is_in_state_dict:
                original.put_back()

    def made_by_python(self) -> list[str]:
        """The names of the copied places that are no tensor which kernels write to."""

        def is_written_by_kernels(name: str, place: Place) -> bool:
            if isinstance(value := place.get(), Tensor) and name in self.rebound:
                return place.is_buffer or value.grad_fn is not None
            return isinstance(value, Tensor)

        return [name for name, p in self.copied.items() if not is_written_by_kernels(name, p)]
