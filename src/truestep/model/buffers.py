"""A network's buffers, kept from before a step so that what `forward` did to them can be undone."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from truestep._support import private
from truestep._support.write_stamps import LARGE
from truestep.model.buffer_copies import BufferGroup, LargeBuffer


class Buffers:
    """Copies the buffers before the passes, and restores them if the step is skipped or raises.

    The passes may also replace a buffer, give it another shape or set it for the first time. That
    is undone too, unless `state_dict` leaves the buffer out: such a one is a cache, and stays.
    """

    def __init__(self, module: nn.Module) -> None:
        self._modules = list(module.modules())
        self._tables = list(map(private.buffer_table, self._modules))
        self._now = self._start = _Arrangement(self._modules, None)
        self._attributes: list[dict[str, object]] = []
        self._collected: list[BufferGroup] = []

    @property
    def groups(self) -> list[BufferGroup]:
        return self._now.groups

    def _current(self) -> list[Tensor | None]:
        return list(itertools.chain.from_iterable(map(dict.values, filter(None, self._tables))))

    def remember(self) -> None:
        """Copy the buffers as they are before the step."""
        if not self._now.describes(self._current()):
            self._now = _Arrangement(self._modules, self._now)
        self._start = self._now
        self._attributes = list(map(dict.copy, map(vars, self._now.owners)))
        if self.groups:
            with torch.no_grad():
                for group in self.groups:
                    group.remember()

    def collect(self) -> list[Tensor]:
        """Copy them as the passes left them. Returns scalars that are finite if they all are."""
        self._follow_modules()
        self._collected = [group for group in self.groups if group.may_have_moved()]
        if self._collected:
            with torch.no_grad():
                for group in self._collected:
                    private.foreach_copy_(group.after_views, group.buffers)
        return [(group.after * 0).sum() for group in self._collected if group.watched]

    def keep_if(self, applied: Tensor) -> None:
        """Write back what was collected, or else what was remembered."""
        # The host has to know only in a step that gave a saved buffer another shape.
        if self._now is not self._start and any(self._start.reshaped()) and not applied:
            self.undo()
            return
        for group in self._collected:
            torch.where(applied, group.after, group.before, out=group.after)
            private.foreach_copy_(group.buffers, group.after_views)

    @torch.no_grad()
    def restore(self, *, collected: bool = False) -> None:
        """Write back the values that were remembered, or last collected. Shapes stay."""
        self._follow_modules()
        for group in self.groups:
            if collected and group in self._collected:
                private.foreach_copy_(group.buffers, group.after_views)
            elif group.may_have_moved():
                private.foreach_copy_(group.buffers, group.before_views)

    @torch.no_grad()
    def undo(self) -> None:
        """Put the buffers back as they were remembered."""
        start = self._start
        attributes = dict(zip(start.owners, self._attributes, strict=True))
        for module, name in list(start.reshaped()):
            start.reinstate(module, name)
            # They may describe the buffer, as a length or a flag that it has been set does.
            vars(module).update(attributes.get(module, {}))
        self._now = start
        self.restore()

    def _follow_modules(self) -> None:
        if self._now.describes(self._current()):
            return
        with torch.no_grad():
            self._now.put_back_in_place()
            if not self._now.describes(self._current()):
                earlier, self._now = self._now, _Arrangement(self._modules, self._now)
                self._now.inherit_copies(earlier, self._collected)
                fresh = (group for group in self.groups if group not in earlier.groups)
                self._collected = [*(g for g in self._collected if g in self.groups), *fresh]


class _Arrangement:
    """Which tensors the modules have as buffers at one moment, in which shapes, and their copies.

    Attributes:
        owners: The modules with buffers, but for PyTorch's BatchNorm, which never reshapes one.
    """

    def __init__(self, modules: list[nn.Module], earlier: "_Arrangement | None") -> None:
        self._modules = modules
        self._slots: dict[tuple[nn.Module, str], Tensor | None] = {
            (module, name): buffer
            for module in modules
            for name, buffer in private.buffer_table(module).items()
        }
        self._present = [buffer for buffer in self._slots.values() if buffer is not None]
        self._shapes = {id(buffer): buffer.shape for buffer in self._present}
        self._sizes = list(map(Tensor.size, self._present))
        owners = dict.fromkeys(module for module, _ in self._slots)
        self.owners = [module for module in owners if not isinstance(module, private.BatchNorm)]

        self._watched: dict[tuple[nn.Module, str], bool] = dict(earlier._watched if earlier else {})
        large = {g.buffers[0]: g for g in (earlier.groups if earlier else ()) if g.large}
        kinds = defaultdict(list)
        self.groups: list[BufferGroup] = []
        for slot, buffer in self._slots.items():
            if buffer is None or not _is_writable(buffer):
                continue
            if slot not in self._watched:
                self._watched[slot] = not _is_mask(buffer, is_given=earlier is None)
            watched = self._watched[slot] and buffer.is_floating_point()
            if buffer.numel() <= LARGE:
                kinds[buffer.dtype, watched].append(buffer)
            elif buffer in large and large[buffer].shapes == [buffer.shape]:
                self.groups.append(large[buffer])
            else:
                self.groups.append(LargeBuffer([buffer], watched))
        self.groups += [BufferGroup(buffers, watched) for (_, watched), buffers in kinds.items()]

    def describes(self, current: list[Tensor | None]) -> bool:
        return (
            len(current) == len(self._slots)
            and all(map(operator.is_, current, self._slots.values()))
            and list(map(Tensor.size, self._present)) == self._sizes
        )

    def _fits(self, then: Tensor | None, now: Tensor | None) -> bool:
        """Whether `then` has kept its shape, and is `now` or can take its values."""
        if then is None or now is None:
            return then is now
        return now.shape == then.shape == self._shapes[id(then)] and (
            now is then or (now.dtype == then.dtype and _is_writable(then) and not now.is_sparse)
        )

    def put_back_in_place(self) -> None:
        """`self.mean = 0.9 * self.mean + ...` puts another tensor in a buffer's place."""
        for (module, name), then in self._slots.items():
            table = private.buffer_table(module)
            if (
                then is not None
                and table.get(name) is not then
                and self._fits(then, table.get(name))
            ):
                table[name] = then.copy_(table[name])

    def reshaped(self) -> Iterator[tuple[nn.Module, str]]:
        """The saved buffers that writing their old values would not put back."""
        now = ((module, name) for module in self._modules for name in private.buffer_table(module))
        for module, name in dict.fromkeys([*self._slots, *now]):
            fits = self._fits(
                self._slots.get((module, name)), private.buffer_table(module).get(name)
            )
            if not fits and private.is_saved_buffer(module, name):
                yield module, name

    def reinstate(self, module: nn.Module, name: str) -> None:
        """Give the module the tensor that it had, in its shape. The values are not written."""
        table = private.buffer_table(module)
        if (module, name) not in self._slots:
            del table[name]
            return
        then = table[name] = self._slots[module, name]
        if then is not None and then.shape != self._shapes[id(then)]:
            then.data = then.new_empty(self._shapes[id(then)])

    def inherit_copies(self, earlier: "_Arrangement", collected: list[BufferGroup]) -> None:
        """Take over the copies of the buffers that are as they were. The others start from now."""
        before: dict[Tensor, Tensor] = {}
        after: dict[Tensor, Tensor] = {}
        for group in earlier.groups:
            before.update(zip(group.buffers, group.before_views, strict=True))
            views = group.after_views if group in collected else group.before_views
            after.update(zip(group.buffers, views, strict=True))
        for group in self.groups:
            if group not in earlier.groups:
                for views, old in ((group.before_views, before), (group.after_views, after)):
                    for buffer, view in zip(group.buffers, views, strict=True):
                        copy = old.get(buffer, buffer)
                        view.copy_(copy if copy.shape == buffer.shape else buffer)


def _is_mask(buffer: Tensor, *, is_given: bool) -> bool:
    """Whether it starts out not finite on purpose. From a pass, only -inf is taken to be that."""
    if buffer.is_meta or not buffer.is_floating_point():
        return False
    return bool((~buffer.isfinite() if is_given else buffer.isneginf()).any())


def _is_writable(buffer: Tensor) -> bool:
    """Expanded and sparse tensors can't be written to element by element."""
    return buffer.layout == torch.strided and not any(
        step == 0 and size > 1 for step, size in zip(buffer.stride(), buffer.shape, strict=True)
    )
