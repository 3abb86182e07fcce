"""What marks a method as a hook, and says where it fires."""

from collections.abc import Callable
from typing import Any

import pluggy

PROJECT = "sfda_engine"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)

SOURCE, ADAPT, MAIN = "source", "adapt", "main"


def during[F: Callable[..., Any]](
    *, stage: str | None = None, phase: str = MAIN
) -> Callable[[F], F]:
    """Narrow a hook to one of its plugin's stages, or move it to another phase."""

    def mark(method: F) -> F:
        method.__dict__.update(stage=stage, phase=phase)
        return method

    return mark
