"""Training under torchrun. Rank 0 runs the pipeline; the other ranks run only the training loop."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import distributed

from nextitem.model.arrays import Indices


def get_device() -> torch.device:
    """With fewer GPUs than processes, processes share them."""
    if gpu_count := _count_gpus():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpu_count)
    return torch.device("cpu")


def get_backend() -> str:
    """NCCL needs one GPU per process. Gloo has no requirement."""
    has_gpu_per_process = _count_gpus() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    use_nccl = has_gpu_per_process and distributed.is_nccl_available()
    return "cpu:gloo,cuda:nccl" if use_nccl else "gloo"


def _count_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def get_world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def get_rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def get_shard_indices(row_count: int) -> Indices:
    """This rank's rows of a batch. With fewer rows than ranks, some rows are used twice."""
    return np.arange(get_rank(), max(row_count, get_world_size()), get_world_size()) % row_count


def broadcast(value: Any = None) -> Any:
    """Return rank 0's `value` on every rank."""
    if get_world_size() == 1:
        return value
    objects = [value]
    distributed.broadcast_object_list(objects, device=torch.device("cpu"))
    return objects[0]


def start_on_workers(function: Callable[..., Any], *arguments: Any) -> None:
    """Make every other rank call `function(*arguments)`."""
    broadcast((function, arguments))


@contextmanager
def join_process_group() -> Iterator[bool]:
    """Yield whether this is rank 0. Other ranks yield only after rank 0 has left the block."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield True
        return
    # Under `train --watch`, the other ranks wait indefinitely between rounds.
    distributed.init_process_group(get_backend(), timeout=timedelta(days=365))
    if get_rank() == 0:
        yield True
        broadcast(None)
    else:
        while call := broadcast():
            function, arguments = call
            function(*arguments)
        yield False
    distributed.destroy_process_group()
