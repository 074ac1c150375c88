"""What torch.distributed has made public only since the oldest release that we support."""

import datetime
from typing import Any

import torch.distributed as dist


def set_group_timeout(timeout: datetime.timedelta, group: Any = None) -> None:
    (getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout)(timeout, group)
