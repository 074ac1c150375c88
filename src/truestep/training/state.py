"""All that affects a later step, as a tree of tensors and plain values."""

import copy
import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from truestep.data.source import Cursor
from truestep.errors import CheckpointError
from truestep.optim.saved import SavedOptimizer, SavedScheduler
from truestep.step.counters import Ledger
from truestep.step.step import Step

logger = logging.getLogger("truestep")


@dataclasses.dataclass
class Progress:
    """Where the epoch loop stands. A signal can stop it between a step and what follows it.

    Attributes:
        epoch: How many epochs are finished.
        cursor_is_own: Whether the cursor is in this rank's own share of the data.
        exhausted: Whether the epoch's last step is done, though its summary is not.
        eval_due: Whether an evaluation has yet to follow the last step.
        scores: Those of this epoch's latest evaluation.
    """

    epoch: int = 0
    cursor: Cursor = dataclasses.field(default_factory=dict)
    cursor_is_own: bool = False
    exhausted: bool = False
    eval_due: bool = False
    scores: dict[str, Any] | None = None
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)


class State:
    """The tree's "own" entry holds what differs from rank to rank, and is None if nothing does."""

    def __init__(self, step: Step, ledger: Ledger, settings: dict[str, Any]) -> None:
        self.progress = Progress()
        self._step, self._ledger, self._settings = step, ledger, settings
        self._optimizers = [SavedOptimizer(optimizer) for optimizer in step.update.optimizers]
        self.watch_schedule()

    def watch_schedule(self) -> None:
        scheduler = self._step.rates.scheduler
        self._scheduler = SavedScheduler(scheduler) if scheduler else None

    def capture(self) -> dict[str, Any]:
        step, engine, ledger = self._step, self._step.engine, self._ledger.state_dict()
        step.masters.follow_network()
        weights = self._weights()
        own = dict(weights) if engine.ranks_differ else {}
        if self.progress.cursor_is_own:
            own["cursor"] = self.progress.cursor
        for part in ("network", "loss", "masters", "ema"):
            weights[part] = weights[part] and engine.agreed(weights[part])
        return weights | {
            "own": own or None,
            "settings": dict(self._settings),
            "ledger": ledger,
            "progress": dataclasses.asdict(self.progress),
            "loss_scale": step.scale.state_dict(),
            "ema_updates": step.average.updates if step.average else None,
            "scheduler": self._scheduler.state_dict() if self._scheduler else None,
            "last_rate": self._last_rate(self._ledger.updates, self.progress.epoch),
            "channels_last": step.forward.layout.channels_last,
        }

    def _weights(self) -> dict[str, Any]:
        forward, average, masters = self._step.forward, self._step.average, self._step.masters.of
        return {
            "network": forward.network.state_dict(),
            "loss": forward.loss.state_dict() if isinstance(forward.loss, nn.Module) else {},
            "masters": {
                n: masters[p].detach() for n, p in forward.named_parameters() if p in masters
            },
            "ema": average.state_dict() if average else None,
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
        }

    def _last_rate(self, updates: int, epoch: int) -> float | None:
        rates = self._step.rates
        if rates.function is None:
            return None
        return rates.at(max((epoch if rates.per_epoch else updates) - 1, 0))

    @torch.no_grad()
    def restore(self, state: Mapping[str, Any]) -> None:
        """Take on a state. If it must be refused, nothing has been changed."""
        step, engine = self._step, self._step.engine
        same_ranks = state["settings"]["world_size"] == engine.ranks.size
        own = (state["own"] if same_ranks else None) or {}
        weights = own if engine.ranks_differ and "network" in own else state
        progress = Progress(**copy.deepcopy(state["progress"]))
        try:
            _require_same_network(step.forward.network, state["network"])
            changes = self._changes(state, progress, same_ranks)
        except CheckpointError as error:
            raise CheckpointError(
                f"Can't go on from the state at step {state['ledger']['steps']}: {error}. Restore "
                "that, or start a new run in another folder."
            ) from None
        for change in changes if engine.ranks.rank == 0 else ():
            logger.warning("Changed since the checkpoint, and applied: %s.", change)

        step.forward.layout.restore_weights()
        self._restore_weights(weights, state["ema_updates"])
        if self._scheduler and state["scheduler"]:
            self._scheduler.load_state_dict(state["scheduler"])
        if state["settings"]["loss_scale"] == self._settings["loss_scale"]:
            step.scale.load_state_dict(state["loss_scale"])
        if all(
            state["settings"][key] == self._settings[key] for key in ("channels_last", "amp_level")
        ):
            step.forward.layout.channels_last &= state["channels_last"]
        self._ledger.load_state_dict(state["ledger"])
        step.rates.move_to(self._ledger.updates)
        step.reset()
        progress.cursor = copy.deepcopy(own.get("cursor", progress.cursor))
        self.progress = progress

    def _restore_weights(self, weights: Mapping[str, Any], ema_updates: int | None) -> None:
        step, forward = self._step, self._step.forward

        def placed(saved: Mapping[str, Any], like: Mapping[str, Any]) -> dict[str, Any]:
            return {key: step.engine.place(value, like.get(key)) for key, value in saved.items()}

        live = forward.network.state_dict()
        network = copy.copy(live)  # With the layers' versions, which `load_state_dict` consults.
        network.update(placed(weights["network"], live))
        forward.network.load_state_dict(network)
        if isinstance(forward.loss, nn.Module):
            forward.loss.load_state_dict(placed(weights["loss"], {}), strict=False)
        step.masters.adopt()
        parameters = dict(forward.named_parameters())
        for name, value in placed(weights["masters"], parameters).items():
            if parameters[name] in step.masters.of:
                step.masters.of[parameters[name]].copy_(value)
        for optimizer, saved in zip(self._optimizers, weights["optimizers"], strict=True):
            optimizer.load_state_dict(saved, step.engine.place)
        if step.average:
            step.average.load_state_dict(placed(weights["ema"] or {}, live), ema_updates)

    def _changes(self, state: Mapping[str, Any], progress: Progress, same_ranks: bool) -> list[str]:
        then, now = state["settings"], self._settings
        if progress.cursor and not progress.exhausted:
            if then["seed"] != now["seed"]:
                raise CheckpointError(
                    f"it is inside an epoch whose order follows from seed={then['seed']}, and "
                    f"this run has seed={now['seed']}"
                )
            if then["data_is_sharded"] != now["data_is_sharded"] or (
                progress.cursor_is_own and not same_ranks
            ):
                raise CheckpointError(
                    f"it is inside an epoch with data_is_sharded={progress.cursor_is_own} on "
                    f"{then['world_size']} ranks, whose shares of the data can't be dealt out anew"
                )
        changes = [
            (key, then[key], now[key]) for key in now if key in then and then[key] != now[key]
        ]

        if len(state["optimizers"]) != len(self._optimizers):
            raise CheckpointError(
                f"it has {len(state['optimizers'])} optimizers, not {len(self._optimizers)}"
            )
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            for group, key, old, new in optimizer.changes(saved):
                if key == "lr" and self._scheduler:
                    raise CheckpointError(
                        f"its lr is {old}, from which a PyTorch scheduler has worked out the "
                        f"later rates, and this run's lr is {new}"
                    )
                changes.append((f"{key} of parameter group {group}", old, new))
        if self._scheduler and state["scheduler"]:
            changes += [
                (f"lr_schedule's {k}", a, b)
                for k, a, b in self._scheduler.changes(state["scheduler"])
            ]
        elif self._scheduler and state["ledger"]["steps"]:
            raise CheckpointError(
                "it has no state for the PyTorch scheduler in this run's lr_schedule"
            )
        rate = self._last_rate(state["ledger"]["steps"] - state["ledger"]["skips"], progress.epoch)
        if None not in (rate, state["last_rate"]) and rate != state["last_rate"]:
            changes.append(("the lr that lr_schedule gives here", state["last_rate"], rate))
        return [f"{name} was {old!r} and is now {new!r}" for name, old, new in changes]


def _require_same_network(network: nn.Module, saved: Mapping[str, Any]) -> None:
    live = network.state_dict()
    for key in (*live, *saved):
        if key not in saved or key not in live:
            has, lacks = ("this run's", "it") if key in live else ("it", "this run's")
            raise CheckpointError(
                f"it is of another network ({has} has {key!r}, which {lacks} lacks)"
            )
        if isinstance(live[key], Tensor) and tuple(saved[key].shape) != live[key].shape:
            raise CheckpointError(
                f"it is of another network ({key!r} has shape {tuple(saved[key].shape)} there, and "
                f"{tuple(live[key].shape)} here)"
            )
