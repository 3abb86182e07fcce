import gc
import mmap
import platform
import weakref
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import pytest
import torch

from sfda_engine import heap
from sfda_engine.heap import release_gaps, reusing_memory
from sfda_plugins.dipe.plugin import Dipe

SIZE = 2**29
with_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")


@contextmanager
def as_a_command(device="cpu"):
    token = heap._owned.set(True)
    with reusing_memory(device):
        yield
    heap._owned.reset(token)


@with_glibc
def test_a_callers_process_and_a_gpus_are_left_alone(run, monkeypatch):
    reserved = []
    monkeypatch.setattr(heap, "_owned", ContextVar("as no command has run", default=False))
    monkeypatch.setattr(heap._Heap, "reserve", lambda _: reserved.append(True))
    run()
    with as_a_command("cuda"):
        assert not reserved
    with as_a_command():
        assert reserved


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@with_glibc
def test_freed_memory_is_kept_within_a_job_and_given_back_after_it():
    with as_a_command():
        torch.ones(SIZE, dtype=torch.uint8)
        release_gaps()
        kept = resident()
    assert resident() < kept - SIZE / 2


@with_glibc
def test_no_more_is_kept_than_the_limit(monkeypatch):
    monkeypatch.setattr(heap, "KEPT_BYTES", SIZE // 4)
    with as_a_command():
        before = resident()
        torch.ones(2 * SIZE, dtype=torch.uint8)
        assert resident() < before + SIZE


@with_glibc
def test_gaps_that_appear_in_steady_work_are_given_back():
    with as_a_command():
        for _ in range(10):
            release_gaps()
        size = resident()
        gap, beyond = (torch.ones(size, dtype=torch.uint8) for _ in range(2))
        del gap
        grown = resident()
        release_gaps()
        assert resident() < grown - beyond.nbytes / 2


def test_a_plugins_tensors_go_when_its_run_ends(run, monkeypatch):
    made, build = [], Dipe.__init__
    monkeypatch.setattr(Dipe, "__init__", lambda *a: made.append(weakref.ref(a[0])) or build(*a))
    gc.disable()
    try:
        run(plugin="dipe")
        assert [plugin() for plugin in made] == [None]
    finally:
        gc.enable()
