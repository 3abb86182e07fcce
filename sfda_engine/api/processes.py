"""`--devices N`: starting several processes on this machine."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import multiprocessing

from sfda_engine import heap, ranks
from sfda_engine.errors import InputError, PluginError, TrainingError


def in_processes(count: int, device: str, work: Callable[..., object], *arguments: Any) -> None:
    """Run `work(*arguments)` on each of `count` ranks. If one ends badly, all end at once."""
    gpus = ranks.gpus() if device != "cpu" else 0
    if 0 < gpus < count:
        raise InputError(f"--devices {count} needs as many GPUs, and there are {gpus}.")
    threads = max(1, torch.get_num_threads() // count)
    errors = multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        place = (count, threads, device, str(Path(folder, "rendezvous")))
        started = multiprocessing.spawn(_rank, (*place, errors, work, arguments), count, join=False)
        try:
            while not started.join(grace_period=0):
                pass
        except multiprocessing.ProcessExitedException as error:
            raise (ChildProcessError(error.msg) if errors.empty() else errors.get()) from None
        finally:
            for process in started.processes:
                process.kill()
                process.join()


def _rank(
    rank: int,
    count: int,
    threads: int,
    device: str,
    rendezvous: str,
    errors: Any,
    work: Callable[..., object],
    arguments: tuple,
) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    torch.set_num_threads(threads)
    heap.own_process()
    try:
        with ranks.joined(device, rendezvous):
            work(*arguments)
    except (InputError, PluginError, TrainingError, OSError) as error:
        errors.put(error)
        raise SystemExit(1) from None
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise SystemExit(1) from None  # Another rank has gone, and its error is the one to show.
