"""Choosing a device that works, and what it can do."""

from functools import cache
from pathlib import Path

import torch
from torch.nn import functional as F

from sfda_engine import ranks
from sfda_engine.errors import InputError, first_line


def choose(name: str) -> tuple[torch.device, str]:
    """The device, and for `auto`, why a GPU that is there was passed over."""
    if name == "auto":
        # Processes on one Mac could not exchange its GPU's tensors.
        mps = torch.backends.mps.is_available() and ranks.count() == 1
        wanted = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    else:
        wanted = name
    try:
        return _tried(wanted), ""
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = first_line(error).partition(". ")[0]
    if name != "auto" or ranks.count() > 1:
        raise InputError(f"cannot use --device {wanted}: {cause}.")
    return torch.device("cpu"), f"Using the CPU, since {wanted} does not work: {cause}."


def _tried(name: str) -> torch.device:
    """A GPU that is full, or too old for this torch, fails only once it computes."""
    ones = torch.ones(1, 1, 3, 3, device=name)
    F.conv2d(ones, ones).item()
    return ones.device


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(False)
    return device.type == "cpu" and bool({"avx512_bf16", "amx_bf16"} & cpu_facts())


@cache
def cpu_facts() -> frozenset[str]:
    """Linux's words for the CPU's maker and its instruction sets."""
    path = Path("/proc/cpuinfo")
    return frozenset(path.read_text().split() if path.exists() else ())
