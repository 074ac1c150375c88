"""`strategy=plan`: run the parallelism planner once, and keep its choice in the run's files."""

import hashlib
import itertools
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn

import truestep as ts
from truestep.recipes.common.base import Recipe
from truestep.recipes.common.files import RunFiles
from truestep.recipes.config.settings import Settings

logger = logging.getLogger("truestep")

_BATCHES_SEEN = 50
"""The planner traces the largest of this many training batches."""
_KEYS_OF_A_PLAN = {
    *("batch_size", "gradient_accumulation_steps", "samples_per_step", "activation_checkpointing"),
    *("amp_level", "amp_dtype", "ema", "device", "plan"),
}
"""A change to one of these keys, or to the number of ranks, calls for a new plan."""


def follow_plan(recipe: Recipe[Any], network: nn.Module) -> dict[str, Any]:
    """Under `strategy=plan`, put the planner's strategy and batch size into `recipe.settings`.

    Call it on every rank. Rank 0 runs the planner, unless the run has saved a plan for this number
    of ranks and these settings. Returns the options that must override the recipe's in
    `create_trainer`: the planned gradient accumulation, or none under another strategy.
    """
    if recipe.settings.strategy != "plan":
        return {}
    where = ts.placement()

    def write(path: Path) -> None:
        chosen = _run_planner(recipe, network, where.world_size, where.local_world_size)
        path.write_text(json.dumps(chosen, indent=1) + "\n", encoding="utf-8")

    name = _file_name(recipe.settings, where.world_size)
    recipe.files.keep(name, write)
    if where.rank == 0:
        report = recipe.files.read_json(name)["report"]
        logger.info("strategy=plan, as kept in %s:\n%s", name, "\n".join(report))
    return follow_kept_plan(recipe, where.world_size)


def follow_kept_plan(recipe: Recipe[Any], ranks: int) -> dict[str, Any]:
    """Apply the run's saved parallelism plan for `ranks` ranks to `recipe.settings`.

    Returns the planned gradient accumulation as an option for `create_trainer`, or {} if the run
    has no such plan or doesn't use `strategy=plan`. The planner is never run.
    """
    kept = recipe.files.read_json(_file_name(recipe.settings, ranks))
    if recipe.settings.strategy != "plan" or kept is None:
        return {}
    recipe.settings = _updated(recipe.settings, kept["settings"])
    return {"gradient_accumulation_steps": recipe.settings.gradient_accumulation_steps}


def describe_plan(recipe: Recipe[Any], network: nn.Module, ranks: int, kept: RunFiles) -> str:
    """Return the text of the parallelism plan for `ranks` ranks, or of why a dry run has none.

    A plan that is saved in the run's files `kept` is reused. Otherwise the planner is run.
    """
    if not recipe.has_data:
        return "strategy=plan needs a batch to trace. Add --data to see the plan."
    local_ranks = recipe.settings.plan.ranks_per_machine or ranks
    chosen = kept.read_json(_file_name(recipe.settings, ranks))
    try:
        chosen = chosen or _run_planner(recipe, network, ranks, local_ranks)
    except ts.InputError as error:
        if error.__cause__ is None:
            raise
        # A dry run's placeholders, such as an untrained embedder, may give no usable batch.
        return f"A dry run can't show this plan, since its pass raised {error.__cause__!r}."
    return "\n".join([f"The plan for --nproc {ranks}:", *chosen["report"]])


def _file_name(settings: Settings, ranks: int) -> str:
    values = json.dumps(settings.model_dump(mode="json", include=_KEYS_OF_A_PLAN), sort_keys=True)
    return f"plan-{ranks}-{hashlib.sha256(values.encode()).hexdigest()[:8]}.json"


def _run_planner(recipe: Recipe[Any], network: nn.Module, ranks: int, local: int) -> dict[str, Any]:
    """Run `plan_parallelism` on the recipe's largest batch, and return a dict to save as JSON.

    "settings" has the recipe keys that carry out the plan, and "report" the lines that describe it.
    `ranks` is the world size, and `local` the number of ranks on this machine.
    """
    given = recipe.settings
    arguments = {key: value for key, value in recipe.trainer_options().items() if key != "strategy"}
    arguments |= {
        "optimizer": recipe.build_optimizer(network),
        "ranks": ranks,
        "ranks_per_machine": given.plan.ranks_per_machine or local,
        "memory_bytes": _memory_bytes(given, local),
        **given.plan.model_dump(include={"headroom"}, exclude_none=True),
    }
    if not given.activation_checkpointing:  # false is the default, so the planner may choose.
        arguments.pop("activation_checkpointing", None)
    try:
        while True:
            size, (batch, is_uniform, follows_size) = (
                recipe.settings.batch_size,
                _largest_batch(recipe),
            )
            sizing: Any = {"batch_size": size} if follows_size else {"smaller_batches": False}
            plan = ts.plan_parallelism(network, recipe.build_loss(), batch, **arguments, **sizing)
            if is_uniform or not follows_size or plan.batch_size == size:
                break
            # Batches vary in size, so the largest doesn't shrink in proportion. Trace it again.
            recipe.settings = _updated(given, {"batch_size": plan.batch_size})
            arguments |= {"samples_per_step": plan.samples, "gradient_accumulation_steps": 1}
    finally:
        recipe.settings = given

    chosen = {
        "batch_size": plan.batch_size if follows_size else given.batch_size,
        "samples_per_step": plan.options.get("samples_per_step"),
        "gradient_accumulation_steps": plan.options.get("gradient_accumulation_steps", 1),
        "activation_checkpointing": plan.options.get("activation_checkpointing", False),
        **_strategy_keys(plan.strategy),
    }
    report = str(plan).splitlines()
    if chosen["batch_size"] != given.batch_size:
        report.append(
            f"- The run does so: batch_size is {plan.batch_size}, not {given.batch_size}."
        )
    return {"settings": chosen, "report": report}


def _largest_batch(recipe: Recipe[Any]) -> tuple[Any, bool, bool]:
    """Find the batch with the most tensor elements among the first training batches.

    Returns that batch, whether all but the last have equally many elements, and whether the
    loader's batch size is the setting `batch_size`, so that the planner may change it.
    """
    with torch.random.fork_rng(devices=[]):
        data, largest, sizes = recipe.train_data(), None, list[int]()
        for batch in itertools.islice(data, _BATCHES_SEEN):
            sizes.append(_elements(batch))
            largest = batch if sizes[-1] == max(sizes) else largest
    if not sizes:
        raise ts.InputError("the data doesn't fill one batch. Lower batch_size, or add data.")
    follows_size = getattr(data, "batch_size", None) == recipe.settings.batch_size
    return largest, len(set(sizes[:-1])) <= 1, follows_size  # The last batch may be short.


def _elements(value: Any) -> int:
    if isinstance(value, Mapping | list | tuple):
        return sum(map(_elements, value.values() if isinstance(value, Mapping) else value))
    return value.numel() if isinstance(value, Tensor) else 0


def _memory_bytes(settings: Settings, local_ranks: int) -> float:
    if settings.plan.memory_gb:
        return settings.plan.memory_gb * 1e9
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return psutil.virtual_memory().total / local_ranks
    if not torch.cuda.is_available():
        raise ts.InputError(f"strategy=plan needs plan.memory_gb for device={settings.device}.")
    devices = range(torch.cuda.device_count())
    return min(torch.cuda.get_device_properties(index).total_memory for index in devices)


def _strategy_keys(strategy: Any) -> dict[str, Any]:
    if isinstance(strategy, ts.TensorParallel):
        split = {"size": strategy.size, "sharded": strategy.data is not None}
        sharding = _strategy_keys(strategy.data) if strategy.data else {}
        return sharding | {"strategy": "tensor_parallel", "tensor_parallel": split}
    if isinstance(strategy, ts.Sharded):
        return {"strategy": "sharded", "sharded": {"replicas": strategy.replicas}}
    return {"strategy": "data_parallel", "data_parallel": {}}


def _updated(settings: Settings, values: Mapping[str, Any]) -> Settings:
    """Return a copy of `settings` with these values. A dict replaces a whole section."""
    sections = {
        k: type(getattr(settings, k))(**v) for k, v in values.items() if isinstance(v, dict)
    }
    return settings.model_copy(update={**values, **sections})
