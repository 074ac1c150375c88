"""Turning the checkpoints of older releases into the current format, in memory.

Format 1 was written by two commits of release 0.1.0: the early 37e05b0 and the late c91c449. The
late one added keys without a new format number, so each migration looks at the keys themselves.
"""

import ast
from collections.abc import Callable, Mapping
from typing import Any

from truestep.errors import CheckpointError

FORMAT = 2
"""The format that is written, under "format" in both the manifest and the trainer's state."""

RETIRED_KINDS: dict[str, Callable[[dict[str, Any], Any], Any]] = {
    "sparse": lambda node, dense: dense.to_sparse(node["dims"]),
}
"""Decoders of the kinds of value that only older formats hold, given the node and its "of"."""


def require_known_format(version: int, source: object) -> None:
    """Raise `CheckpointError` if a newer release has written `source`."""
    if version > FORMAT:
        raise CheckpointError(
            f"{source} has checkpoint format {version}, which is newer than this truestep reads "
            f"(format {FORMAT}). Upgrade truestep."
        )


def migrate_manifest(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's manifest with defaults for the keys that older releases didn't write.

    Non-finite tensors count as 0. Format 1 doesn't say why a checkpoint was kept, so to protect all
    from pruning it is read as if `keep=None` had been given, and `keep_best` too if several steps
    are ranked.
    """
    ranked = len((manifest.get("best") or {}).get("ranking", ()))
    given = {"keep": None} | ({"keep_best": ranked} if ranked > 1 else {})
    return {"not_finite": 0, "rolling": False, "kept": {"given": given, "spared": {}}, **manifest}


def migrate_thor_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the THOR optimizer's `state_dict`, with `kl_clip=0.001` if it has no `kl_clip`.

    That was the default of the early release that didn't save it. THOR calls this itself, because a
    plain loop saves that state without a trainer.
    """
    return {"kl_clip": 0.001, **state}


def migrate_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a trainer's state in the current format. The given state is not changed.

    A migrated state has the extra key "notices": sentences about the old rules that have no
    equivalent, which the trainer logs when it resumes from that state.
    """
    version = state.get("format", 1)
    require_known_format(version, "The trainer's state")
    migrated = dict(state)
    if version < 2:
        migrated |= {"format": 2, "notices": []}
        for migration in _FROM_FORMAT_1:
            migrated |= migration(migrated)
    return migrated


def _parse_option_objects(state: dict[str, Any]) -> dict[str, Any]:
    """Return the saved settings with each option object parsed into its class and arguments.

    Format 1 held such an object as the text of a call, such as "EMA(decay=0.9)".
    """
    settings = state["settings"]
    parsed = {name: _parsed(settings[name]) for name in ("loss_scale", "ema", "strategy")}
    parsed["clip_grad"] = list(map(_parsed, settings["clip_grad"]))
    return {"settings": settings | parsed}


def _parsed(text: Any) -> Any:
    """Parse text such as "EMA(decay=0.9)" into a dict of "class" and "arguments".

    Any other value is returned as it is.
    """
    try:
        match ast.parse(text, mode="eval").body if isinstance(text, str) else None:
            case ast.Call(func=ast.Name(id=name), keywords=keywords):
                arguments = {keyword.arg: _argument(keyword.value) for keyword in keywords}
                return {"class": name, "arguments": arguments}
    except (SyntaxError, ValueError):
        pass
    return text


def _argument(node: ast.expr) -> Any:
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Name(id="np")), args=[number]):
            return ast.literal_eval(number)  # NumPy's repr: np.float64(0.9)
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return list(map(_argument, items))
    return _parsed(ast.literal_eval(node))  # TensorParallel held its Sharded as quoted text.


def _add_later_options(state: dict[str, Any]) -> dict[str, Any]:
    """Return the saved settings with the options that its release lacked.

    Each gets the value that reproduces that release's behaviour. Saved values are kept.
    """
    used = {
        "amp_casting": "rules",
        "skip_spikes": None,
        "samples_per_step": None,
        "activation_checkpointing": 0,
        "tensor_parallel_size": 1,
        "reproducible": False,
        "reproducible_threads": 1,
        "fingerprint_every": 0,
    }
    return {"settings": used | state["settings"]}


def _forget_default_split_on_oom(state: dict[str, Any]) -> dict[str, Any]:
    """Return the saved settings without `split_on_oom=True`, which was once the default.

    A resume under the present default would otherwise report a change that the user didn't make.
    """
    settings = dict(state["settings"])
    if settings.get("split_on_oom") is True:
        del settings["split_on_oom"]
    return {"settings": settings}


def _add_later_entries(state: dict[str, Any]) -> dict[str, Any]:
    """Add the entries of features that came later, as they are when the feature is unused."""
    unused: dict[str, Any] = {
        "channels_last_is_checked": False,
        "reshaped_buffers": None,  # Not known, since 37e05b0 didn't list them.
        "user_state": {},
    }
    return unused | state | {"ledger": {"phases": [], "items": 0} | state["ledger"]}


def _drop_shallow_data(state: dict[str, Any]) -> dict[str, Any]:
    """Remove the flag `is_shallow` from the saved data state, and add a notice if it was set.

    It marked runs in which the trainer didn't seed or track the objects nested inside a dataset.
    That mode no longer exists. A checkpoint without a data state is from such a run too.
    """
    data = state.get("data", {"is_shallow": True, "record": {}})
    notice = (
        "The release that began this run left alone what is inside the data. From here on, "
        "generators inside a dataset are seeded for each sample, set_epoch is also called behind "
        "wrappers such as Subset, and persistent workers keep a stream's state between epochs. "
        "If the data has any of those, its batches differ from what that release would give."
    )
    notices = [notice] if data["is_shallow"] else []
    return {"data": {"record": data["record"]}, "notices": state["notices"] + notices}


def _note_cursor_of_first_tensors(state: dict[str, Any]) -> dict[str, Any]:
    """Add a notice if the saved position inside an epoch was counted by an older rule.

    The earliest release counted a ready-made batch's samples as the length of its first tensor.
    Only the batches themselves could convert that count, so it is kept. It is right whenever the
    first tensor has a row for each sample. Later cursors have the extra key "of_all_parts".
    """
    progress = state["progress"]
    if progress["cursor"].keys() != {"samples"} or progress["exhausted"]:
        return {}
    notice = (
        "The checkpoint is inside an epoch of ready-made batches, and counts the samples of each "
        "as the length of its first tensor. If your batches are time-major, or are not tuples, "
        "lists or dicts of tensors, this epoch would go on at the wrong place: finish it with the "
        "release that saved it."
    )
    return {"notices": [*state["notices"], notice]}


_FROM_FORMAT_1 = (
    _parse_option_objects,
    _add_later_options,
    _forget_default_split_on_oom,
    _add_later_entries,
    _drop_shallow_data,
    _note_cursor_of_first_tensors,
)
"""Each takes a state, and returns the top-level entries to replace in it."""
