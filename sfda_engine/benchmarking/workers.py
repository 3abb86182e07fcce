"""Cells in parallel. Processes share nothing but the folder, so any of them may die or join."""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import filelock
import torch

from sfda_engine import heap, ranks
from sfda_engine.benchmarking.grid import Grid
from sfda_engine.benchmarking.rows import Row
from sfda_engine.benchmarking.tasks import Task
from sfda_engine.errors import InputError
from sfda_engine.progress import Reporter

Work = Sequence[tuple[str, Row, Task, int]]
"""Each cell's title, row, task and seed."""


@dataclass(frozen=True)
class Worker:
    """One of `count` processes, and the `local`-th on its machine."""

    rank: int = 0
    count: int = 1
    local: int = 0

    @classmethod
    def from_torchrun(cls) -> Worker:
        names = {"rank": "RANK", "count": "WORLD_SIZE", "local": "LOCAL_RANK"}
        return cls(**{k: int(os.environ[name]) for k, name in names.items() if name in os.environ})

    def fill(self, grid: Grid, work: Work) -> None:
        """Take the cells that no other process has, and then wait for those, or take them over."""
        if self.count > 1 and _on_gpus(grid.device):
            grid = replace(grid, device=f"cuda:{self.local}")
            torch.cuda.set_device(grid.device)
        # Neighbouring cells share a source model, so each process starts at another place.
        start, reporter = len(work) * self.rank // self.count, Reporter(grid.quiet)
        numbers = [*range(start, len(work)), *range(start)]
        with _alone():
            for wait, number in ((wait, number) for wait in (False, True) for number in numbers):
                title, row, task, seed = work[number]
                with contextlib.suppress(filelock.Timeout):
                    if cell := grid.fill(row, task, seed, wait):
                        reporter.say(f"[{number + 1}/{len(work)}] {title}: {cell}")


def check_devices(count: int, device: str) -> None:
    if count > 1 and Worker.from_torchrun().count > 1:
        raise InputError("torchrun has started the processes. Leave out --devices.")
    if count > 1 and _on_gpus(device) and ranks.gpus() < count:
        raise InputError(f"--devices {count} needs as many GPUs, and there are {ranks.gpus()}.")


def fill_in_processes(count: int, grid: Grid, work: Work) -> None:
    """Each has as many threads as a single process, as their number decides how sums round."""
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "OMP_WAIT_POLICY": "PASSIVE"}
    environment = os.environ | threads | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
    processes = [
        subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) for _ in range(count)
    ]
    try:
        for rank, process in enumerate(processes):
            assert process.stdin
            with contextlib.suppress(BrokenPipeError), process.stdin as pipe:
                pickle.dump((Worker(rank, count, rank), grid, work), pipe)
        for process in processes:
            process.wait()
    finally:
        for process in processes:
            process.kill()
            process.wait()


def serve() -> None:
    worker, grid, work = pickle.load(sys.stdin.buffer)
    heap.own_process()
    with contextlib.suppress(KeyboardInterrupt):
        worker.fill(grid, work)


def _on_gpus(device: str) -> bool:
    return device in ("auto", "cuda") and ranks.gpus() > 0


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Keep a cell's run from joining the other processes of `torchrun`."""
    size = os.environ.pop("WORLD_SIZE", None)
    try:
        yield
    finally:
        os.environ.update({"WORLD_SIZE": size} if size else {})
