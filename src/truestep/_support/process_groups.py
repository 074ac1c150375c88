"""What torch.distributed has made public only since the oldest release that we support."""

import datetime

import torch.distributed as dist


def set_default_group_timeout(timeout: datetime.timedelta) -> None:
    (getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout)(timeout)
