"""The record of which of the user's attributes, dict entries and variables training changes."""

import dataclasses
from collections.abc import Collection, Iterable

from torch import Tensor, nn

from truestep.state.copies import BindingCopy, Copy
from truestep.state.places import Place


@dataclasses.dataclass
class Changes:
    """The places (attributes, dict entries, variables) that training has changed, by their names.

    Attributes:
        places: Every place that passes or hooks have changed, or that the user has declared.
        copied: Those among `places` that are copied before each step, so that it can be undone.
        rebound: The places that were assigned another object, and not only written to in place.
        originals: A copy of what each place held before its first change.
        steps: The step in which each place was last seen to change.
    """

    places: dict[str, Place]
    copied: dict[str, Place]
    rebound: set[str] = dataclasses.field(default_factory=set)
    originals: dict[str, Copy] = dataclasses.field(default_factory=dict)
    steps: dict[str, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_declared(cls, declared: Iterable[Place]) -> "Changes":
        """Start a record with the objects that the user has named in the option `state`.

        They are copied before every step, except for modules. A module may be a large teacher, so
        only what a pass is seen to change in it is copied.
        """
        places = {place.name: place for place in declared}
        return cls(places, {k: p for k, p in places.items() if not isinstance(p.get(), nn.Module)})

    def copy(self) -> "Changes":
        return Changes(*(table.copy() for table in vars(self).values()))

    def names(self) -> tuple[set[str], set[str]]:
        return set(self.places), set(self.copied)

    def add(self, original: Copy, step: int) -> bool:
        """Record that the object of which `original` is a copy has changed in `step`.

        Returns whether it also changed in the step before, and so probably changes in every step.
        """
        name = original.place.name
        self.places[name] = original.place
        self.originals.setdefault(name, original)
        if isinstance(original, BindingCopy):
            self.rebound.add(name)
        before, self.steps[name] = self.steps.get(name), step
        return before == step - 1

    def copy_from_now_on(self, place: Place) -> None:
        """Have `place` copied whole before every step, and drop the entries nested under it."""
        for table in (self.places, self.copied):
            for name in [name for name in table if name.startswith(f"{place.name}.")]:
                del table[name]
            table[place.name] = place

    def is_inside_a_copied_place(self, place: Place) -> bool:
        return any(place.name.startswith(f"{outer}.") for outer in self.copied)

    def put_back_originals(self, but: Collection[str]) -> None:
        for name, original in reversed(self.originals.items()):
            if name not in but and original.is_whole and not original.place.is_in_state_dict:
                original.put_back()

    def made_by_python(self) -> list[str]:
        """Return the names of state that Python code changes, which a CUDA graph can't replay."""

        def is_written_by_kernels(name: str, place: Place) -> bool:
            if isinstance(value := place.get(), Tensor) and name in self.rebound:
                return place.is_buffer or value.grad_fn is not None
            return isinstance(value, Tensor)

        return [name for name, p in self.copied.items() if not is_written_by_kernels(name, p)]
