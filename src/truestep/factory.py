"""`create_trainer`, whose signature and docstring are the one list of the trainer's options."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep._support.selection import Entries
from truestep.callbacks.progress import default_bars
from truestep.model.objectives.causal_lm import CausalLM
from truestep.model.objectives.custom import Objective, WholeStep
from truestep.model.objectives.dpo import DPO
from truestep.model.recomputation import Recomputed
from truestep.optim.clipping import DEFAULT_CLIP_VALUE, Clip
from truestep.optim.ema import EMA
from truestep.optim.rates import RateSource
from truestep.options import Options
from truestep.parallel.choice import Strategy
from truestep.parallel.joining import TIMEOUT_SECONDS
from truestep.precision.loss_scale import DynamicLossScale
from truestep.training.assembly import assemble
from truestep.training.phases import Phase
from truestep.training.trainer import Trainer


def create_trainer(
    network: nn.Module,
    loss: Callable[..., Any] | CausalLM | DPO | Objective | WholeStep | Mapping[str, Phase] | None,
    optimizer: Optimizer | Sequence[Optimizer] | None,
    metrics: Iterable[str] | Mapping[str, Any] | None = None,
    *,
    amp_level: str = "O0",
    amp_dtype: str | torch.dtype = "auto",
    amp_casting: str = "auto",
    amp_white_list: Entries = None,
    amp_black_list: Entries = None,
    amp_cast_list: Entries = None,
    keep_batchnorm_fp32: bool | None = None,
    loss_scale_type: str = "auto",
    loss_scale: float | DynamicLossScale | None = None,
    drop_overflow_update: bool = True,
    clip_grad: bool | Sequence[Clip] = False,
    clip_value: float = DEFAULT_CLIP_VALUE,
    ema: bool | EMA = False,
    ema_decay: float = EMA.decay,
    gradient_accumulation_steps: int = 1,
    lr_schedule: RateSource | None = None,
    lr_schedule_interval: str = "update",
    loss_weight: Callable[[Any], Tensor | float] | None = None,
    max_consecutive_skips: int = 25,
    skip_spikes: float | None = None,
    data_is_sharded: bool = False,
    strategy: str | Strategy = "auto",
    device: str | torch.device = "auto",
    seed: int | None = None,
    deterministic: bool = False,
    compile: bool = False,
    channels_last: bool | str = "auto",
    sink: bool = False,
    timeout_seconds: float = TIMEOUT_SECONDS,
    keep_eval: Entries = None,
    eval_step: Callable[[Any, Any], tuple[Any, Any]] | None = None,
    samples_per_step: int | None = None,
    split_on_oom: bool | str = "auto",
    activation_checkpointing: Recomputed = False,
    init_weights: str | os.PathLike[str] | Callable[[Any], Any] | None = None,
    state: Mapping[str, Any] | None = None,
    local_buffers: str | Iterable[str] | None = None,
    allow_changed_data: bool = False,
    reproducible: bool = False,
    reproducible_threads: int = 1,
    fingerprint_every: int | None = None,
    keep_freed_memory: bool = True,
    peak_tflops: float | None = None,
) -> Trainer:
    """Build a `Trainer` for a network, a loss and an optimizer. The options combine freely.

    A *batch* is one forward and backward pass on one rank. A *step* is the batches of all ranks
    whose gradients are added up. An *update* is a step that was applied; the others are *skipped*.

    `keep_eval`, `activation_checkpointing` and the AMP lists select modules in the same way, by
    one entry or a list: a module, a class, a class's name (`"LayerNorm"`, `"nn.Linear"`), a path
    (`"head"`) or a glob (`"blocks.*.attn"`).

    Notices go to the `truestep` logger, and likely mistakes to `warnings`.

    Args:
        network: Any module, not wrapped in `DistributedDataParallel`. It is moved to the device
            and trained in place. If its parameters are in half precision, the optimizer is
            pointed at fp32 master copies.
        loss: How a batch becomes a loss. A function or module is called as
            `loss(output, target)`. The target is the last item of a tuple or list, or the
            `"labels"` of a mapping, and the rest of the batch is the network's input. With `None`
            the network gets the whole batch and returns the loss, a tuple that starts with the
            loss, an object with `.loss`, or a dict of losses. For other jobs pass a `CausalLM`,
            a `DPO`, an `Objective`, a `WholeStep`, or a dict of name to `Phase`.
        optimizer: Any `torch.optim` optimizer that needs no closure, or a list of optimizers
            over disjoint parameters. The trainer calls the `train()` and `eval()` of an
            optimizer that has them, as the schedule-free optimizers do. Pass `None` with phases,
            since each phase has an optimizer.
        metrics: What an evaluation scores beside the loss. Either a list of the names `"acc"`,
            `"top_1_accuracy"`, `"top_5_accuracy"`, `"miou"` and `"perplexity"`, or a dict of name
            to metric. A metric is a function of `(output, target)` that returns one value for
            each sample, or an object with `update`, `compute` and `reset`, as in torchmetrics.
        amp_level: How much runs in half precision. `"O0"`: nothing. `"O1"`: chosen for each
            operation, as autocast does. `"O2"`: all but the normalisation layers and the loss.
            `"O3"`: all but the loss. `"auto"` is `"O1"` on a device with half-precision
            hardware, and `"O0"` on any other.
        amp_dtype: The half type: `"float16"`, `"bfloat16"`, or `"auto"`, which is bfloat16 where
            the device supports it natively.
        amp_casting: How the casts are made. `"native"` uses autocast, and casts the inputs and
            outputs of modules. `"rules"` casts each operation in Python, in the same way on every
            device. `"auto"` is native on CUDA.
        amp_white_list: The modules, and the names of operations (`"softmax"`), that are forced
            to half precision.
        amp_black_list: The modules, and the names of operations, that are forced to fp32.
        amp_cast_list: MindCV's option: a list of classes, or text such as
            `"[nn.Conv2d, nn.Dense]"`. At O1 only these modules run in half precision. At O2 they
            run in fp32, in place of the normalisation layers.
        keep_batchnorm_fp32: `True` runs all normalisation layers in fp32 at any level, and
            `False` treats them like other layers. `None` leaves the choice to `amp_level`.
        loss_scale_type: `"fixed"`, `"dynamic"`, or `"auto"`, which is dynamic under float16 and
            otherwise fixed. A loss scale also works at O0.
        loss_scale: The fixed scale or the initial dynamic scale, at least 1, or a
            `DynamicLossScale`. `None` means 1 when fixed, and 65536 when dynamic.
        drop_overflow_update: Whether a step with a NaN or infinite gradient is skipped. `False`,
            which needs a fixed scale, raises `NonFiniteError` instead, and makes the host wait
            for the device in every step.
        clip_grad: `True` clips the global gradient norm to `clip_value`. A sequence of
            `ClipValue`, `ClipNorm` and `ClipTensorNorm` applies those clips in order.
        clip_value: The largest global *norm* under `clip_grad=True`. The default is MindCV's 15.
        ema: `True` keeps an exponential moving average, in fp32, of the parameters and the
            floating-point buffers (not those of spectral norm or of a quantiser). Evaluation then
            uses the average. Pass an `EMA` to change how the decay ramps up.
        ema_decay: The decay under `ema=True`, by default that of `EMA`. Update `t` uses
            `ema_decay * (1 - exp(-t / 2000))`.
        gradient_accumulation_steps: The number of batches in a step, on each rank.
        lr_schedule: The learning rate of the first parameter group: a sequence, whose last rate
            holds from then on, a function of the update number (from 0), or a scheduler of
            PyTorch or timm. Under a sequence or a function, the other groups keep their ratios
            to the first. For several optimizers it may be a list with a scheduler for each.
        lr_schedule_interval: `"update"` advances the schedule at each update, and `"epoch"` at
            the end of each epoch. A timm scheduler knows its interval. `ReduceLROnPlateau`
            advances after each evaluation, on the loss or, with `mode="max"`, on the first metric.
            With `"progress"`, the schedule is a function of the share of the run, from 0 to 1, that
            was done before the step, skipped steps included. That share is in items under
            `max_items`, in steps under `max_steps` alone, and otherwise in samples.
        loss_weight: A function `f(batch)` that returns how many items, such as tokens, the
            batch's loss is the mean of. That count is the batch's weight in its step. With `None`
            the count is known for the common losses, and is read from any other loss as it runs.
        max_consecutive_skips: Training ends with `NonFiniteError` after this many skipped steps
            in a row. Spikes, and skips that lower the dynamic loss scale, don't count.
        skip_spikes: Skip a step whose gradient norm is more than this many times the typical
            norm of recent steps. A lasting rise is accepted after three skips.
        data_is_sharded: `True` says that each rank is given only its share of the data, so the
            trainer must not divide the data among the ranks.
        strategy: How the ranks share the work: `"auto"`, `DataParallel(...)`, `LocalSGD(period)`,
            `Sharded(...)` or `TensorParallel(size)`. In one process it has no effect.
        device: `"cpu"`, `"cuda"`, `"cuda:N"`, or `"auto"`, which is this rank's CUDA GPU if there
            is one and otherwise the CPU. Any other accelerator that PyTorch reports, such as
            `"npu"`, is accepted by name, with a notice that it is untested.
        seed: Fixes the order of samples and all randomness in training. `None` takes the seed
            of the checkpoint that is resumed, or else the number that rank 0 gave to
            `torch.manual_seed`, or else 0.
        deterministic: Use only deterministic kernels. A bit-exact resume on a GPU needs this.
        compile: Run the network and the loss through `torch.compile`, as one function. On CUDA, the
            update of large weights is compiled too.
        channels_last: Whether images and convolution weights use the channels-last memory
            format. `"auto"` uses it for a network with a `Conv2d`, except in fp32 on CUDA and
            under `Sharded` and `TensorParallel`, once the first steps have shown that the network
            doesn't depend on the usual strides. `True` and `False` skip that check.
        sink: Record the step once and replay it: as compiled code on a CPU, which needs a C++
            compiler, and as a CUDA graph on a GPU. A replay doesn't run your Python code, so hooks
            and prints don't happen. A step that can't be recorded runs eagerly, with a warning.
        timeout_seconds: How long a rank waits for the other ranks before the job ends. The
            default is ten minutes. The warning that a job is stuck comes after a share of this
            time, also in one process.
        keep_eval: The modules that stay in eval mode during training; `()` selects none. The path
            of a module of the loss starts with `loss.`. With `None`, the modules that are in eval
            mode inside a network in train mode stay in eval mode.
        eval_step: A function `f(network, batch)` that returns the `(output, target)` to give to
            the metrics, such as generated text. With `None` the metrics get the network's output
            and the batch's target.
        samples_per_step: The number of samples in a step over all ranks, whatever the number of
            ranks and the loader's batch size. It replaces `gradient_accumulation_steps`.
        split_on_oom: Whether a step that runs out of memory is run again in smaller batches, in
            one process only. `"auto"` does so only where the result changes by no more than
            rounding and dropout masks. `True` does so even if BatchNorm is in train mode.
        activation_checkpointing: The modules to run again in the backward pass, instead of
            keeping their activations. `True` selects the network's repeated blocks.
        init_weights: The initial weights of a network that was built on the `meta` device: a
            path that `load_weights` can read, or a function that initialises one module, as for
            `network.apply`. Each rank then allocates only its part of the network.
        state: Further objects that training changes, by name, beside those that the trainer finds
            in the network and the loss. They are saved in checkpoints, and restored when a step
            is undone. The value `None` excludes a name, or a glob of names, that was found.
        local_buffers: The buffers, by path or glob, that may differ between ranks. All other
            buffers follow rank 0.
        allow_changed_data: Whether to resume, with a warning, on another split of the dataset than
            the checkpoint was trained on. By default that raises `CheckpointError`, since it would
            mix validation samples into training.
        reproducible: Give the same bits on any number of data-parallel ranks, also when a resume
            changes that number. `train` then needs `samples_per_step`. Every batch starts from the
            step's buffers, and the step keeps those of its first batch. It implies
            `deterministic=True`, and needs the same kind of device and the same PyTorch.
        reproducible_threads: The CPU threads with which each rank computes under `reproducible`.
            Their number changes bits, so it can't be left to the launcher.
        fingerprint_every: Log checksums of the samples, weights and optimizer state of every this
            many steps. The ranks compare theirs then and before each save, and raise
            `RankMismatchError` if they differ. `None` is 100 under `reproducible`, and otherwise
            0, which is off.
        keep_freed_memory: While `train` or `running` computes on a CPU, have glibc keep the memory
            that a step frees, so that the next step has no page faults. The memory is returned
            afterwards. Nothing is done if a `MALLOC_*` variable or `GLIBC_TUNABLES` configures
            the allocator. Pass `False` if your program calls `mallopt`.
        peak_tflops: The peak rate of one device, in TFLOP/s. The progress bar, the logs and the
            report then show the share of that rate which training uses (MFU). `None` takes the
            half-precision rate of a well-known GPU, and shows no MFU on any other device.

    Returns:
        The trainer. Under `torchrun`, every rank must make this call.

    Raises:
        InputError: If an option has a bad value, or two options contradict each other. This is a
            `ValueError`, and its message names the option.
        TypeError: If an option has the wrong type.
    """
    arguments = locals()
    options = Options(**{name: arguments[name] for name in DEFAULT_OPTIONS})
    return assemble(network, loss, optimizer, metrics, options, default_bars)


DEFAULT_OPTIONS: Mapping[str, Any] = create_trainer.__kwdefaults__ or {}
"""The default of each option of `create_trainer`, by name."""
