"""Several processes on one run. With a single process, each function here does the plain thing.

Every process draws the same batches and runs the same hooks. They divide only the heavy work,
decoding and the backbone, and gather its results, so all of them always hold the same state.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from sfda_engine.errors import InputError


def gpus() -> int:
    """`device_count` alone also counts GPUs that the driver is too old to run."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def index() -> int:
    return dist.get_rank() if count() > 1 else 0


def leads() -> bool:
    """Whether this is the process that writes and speaks."""
    return index() == 0


@contextmanager
def joined(device: str, rendezvous_file: str | None = None) -> Iterator[None]:
    """Join the other processes, if `torchrun` or `--devices` started several."""
    processes = int(os.environ.get("WORLD_SIZE", 1))
    if processes == 1 or count() > 1:
        yield
        return
    if ":" in device:
        raise InputError(
            f"several processes cannot share --device {device}. Give --device cuda, and choose "
            "the GPUs with CUDA_VISIBLE_DEVICES."
        )
    on_gpus = device != "cpu" and gpus() > 0
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
    store = dist.FileStore(rendezvous_file, processes) if rendezvous_file else None
    dist.init_process_group(
        backend, store=store, world_size=processes, rank=int(os.environ["RANK"])
    )
    yield
    # Not after an error: the others may be waiting in a collective, and only our exit ends that.
    dist.destroy_process_group()


def share(length: int) -> slice:
    """This process's part of `length` items."""
    return slice(length * index() // count(), length * (index() + 1) // count())


def gathered[T](own: Sequence[T]) -> list[T]:
    """Every process's items, in order."""
    if count() == 1:
        return list(own)
    parts: list[Any] = [None] * count()
    dist.all_gather_object(parts, own)
    return [item for part in parts for item in part]


def from_leader[T](value: T) -> T:
    """For what depends on a clock or a disk, and so could differ."""
    return gathered([value] if leads() else [])[0]


def summed(values: Tensor) -> Tensor:
    """In place, over all processes."""
    dist.all_reduce(values)
    return values


def average_gradients(gradients: list[Tensor]) -> None:
    if count() > 1 and gradients:
        flat = summed(torch.cat([gradient.flatten() for gradient in gradients])).div_(count())
        for gradient, mean in zip(
            gradients, flat.split([g.numel() for g in gradients]), strict=True
        ):
            gradient.copy_(mean.view_as(gradient))
