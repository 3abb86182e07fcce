"""Errors that users read."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(Exception):
    """The user's files or options cannot be used. The message names the cause and the remedy."""


class PluginError(Exception):
    """A plugin broke a hook's contract. The message names the plugin and the hook."""


class TrainingError(Exception):
    """Training broke down, and left no model to keep."""


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few of `names`, for a message."""
    shown = [str(name) for name in names]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def first_line(error: Exception) -> str:
    """Of a library's message, which may run to pages."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def is_out_of_memory(error: Exception) -> bool:
    """CUDA's has a class of its own. MPS and the CPU's allocator tell it only in words."""
    words = ("out of memory", "can't allocate memory")
    told = isinstance(error, RuntimeError) and any(each in str(error) for each in words)
    return told or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """An error for a name that is not among `known`, with the nearest ones."""
    choices = sorted(known)
    if close := get_close_matches(name, choices):
        hint = f" Did you mean {' or '.join(map(repr, close))}?"
    else:
        hint = f" Choose from: {some(choices, 20)}." if choices else ""
    return InputError(f"unknown {kind} {name!r}.{hint}")
