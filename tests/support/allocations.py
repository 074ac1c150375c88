"""What glibc's allocator does in and after training. Each function needs a process of its own."""

import contextlib
import os
import resource
import threading
from pathlib import Path

from torch import nn
from torch.utils.data import DataLoader, Dataset

from support import tiny

MB = 2**20


def is_kept(megabytes=40):
    """Whether a block of this size, once freed, is allocated again without page faults."""
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        b"x" * (megabytes * MB)
    # With transparent huge pages, a fault brings 2 MB.
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < megabytes / 4


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / MB


def in_a_step(action, network=None, **options):
    seen = []
    hook = tiny.Steps(at=1, action=lambda trainer: seen.append(action()))
    tiny.trainer_for(network or tiny.mlp(), **options).train(1, tiny.batches(1), callbacks=[hook])
    return seen[0]


def left_alone():
    seen = {"option": in_a_step(is_kept, keep_freed_memory=False)}
    tunables = "glibc.rtld.nns=4:glibc.malloc.mmap_max=9"
    for name, value in ("MALLOC_TRIM_THRESHOLD_", "131072"), ("GLIBC_TUNABLES", tunables):
        os.environ[name] = value
        seen[name] = in_a_step(is_kept)
        del os.environ[name]
    return seen


def around_train():
    os.environ["GLIBC_TUNABLES"] = "glibc.rtld.nns=4"
    kept, huge, resident = in_a_step(lambda: (is_kept(), is_kept(130), resident_mb()))
    returned = resident - resident_mb() > 30
    seen = {"inside": kept, "huge": huge, "returned": returned}
    seen |= {"after": is_kept(), "small after": is_kept(8)}
    with contextlib.suppress(ZeroDivisionError):
        in_a_step(lambda: 1 / 0)
    seen["after an error"] = is_kept()
    with tiny.trainer_for(tiny.mlp()).running():
        seen["running"] = is_kept()
    return seen | {"after running": is_kept()}


def with_a_vocabulary():
    network = tiny.mlp()
    network[1].words = nn.Embedding(2, 2)
    logits, smaller = in_a_step(lambda: (is_kept(33), is_kept(32)), network)
    beside = in_a_step(lambda: in_a_step(is_kept), network)
    return {"logits": logits, "smaller blocks": smaller, "beside another trainer": beside}


def with_other_trainers():
    seen = {"after an inner train": in_a_step(lambda: (in_a_step(bool), is_kept())[1])}
    has_begun, may_end = threading.Event(), threading.Event()
    other = threading.Thread(target=in_a_step, args=[lambda: (has_begun.set(), may_end.wait())])
    in_a_step(lambda: (other.start(), has_begun.wait()))
    seen["while another thread trains"] = is_kept()
    may_end.set()
    other.join()
    return seen | {"after both": is_kept()}


class _Probing(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return is_kept()


def in_a_forked_worker():
    def load():
        kept, resident = is_kept(), resident_mb()
        loader = DataLoader(_Probing(), None, num_workers=1, multiprocessing_context="fork")
        (kept_in_worker,) = loader
        returned = resident - resident_mb() > 30
        return {"worker": kept_in_worker, "returned": returned, "parent": kept and is_kept()}

    return in_a_step(load)
