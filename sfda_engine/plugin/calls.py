"""Calling one hook of several plugins through pluggy, and knowing whose each result is."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import pluggy

from sfda_engine.errors import InputError, PluginError, is_out_of_memory
from sfda_engine.hooks.marks import MAIN, PROJECT, hookimpl

_OPTIONS = ("wrapper", "hookwrapper", "tryfirst", "trylast")


@dataclass(frozen=True)
class Hook:
    """One plugin's implementation of one hook."""

    name: str
    implementation: pluggy.HookImpl

    @property
    def plugin(self) -> str:
        return self.implementation.plugin_name

    @property
    def stage(self) -> str | None:
        return getattr(self.implementation.function, "stage", None)

    @property
    def phase(self) -> str:
        return getattr(self.implementation.function, "phase", MAIN)

    @property
    def wraps(self) -> bool:
        return self.implementation.wrapper or self.implementation.hookwrapper

    def fault(self, what: str) -> PluginError:
        return PluginError(f"plugin {self.plugin}, hook {self.name}: {what}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except InputError, PluginError, OSError:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise self.fault(f"raised {type(error).__name__}: {error}") from error


class Answer(NamedTuple):
    value: Any
    hook: Hook


Relay = Callable[[Answer], dict[str, Any] | None]
"""Takes a plugin's answer, and gives the arguments that change for the next, or None to stop."""


class Caller:
    """Some implementations of one hook. It is true if there are any."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        self.hooks = hooks
        options = (tuple(getattr(h.implementation, name) for name in _OPTIONS) for h in hooks)
        self._dispatch = _dispatcher(tuple(options))

    def __bool__(self) -> bool:
        return any(not hook.wraps for hook in self.hooks)

    def __call__(
        self,
        relay: Relay | None = None,
        otherwise: Callable[[], None] | None = None,
        **arguments: Any,
    ) -> list[Answer]:
        """The answers that are not None, in the order of the calls.

        `otherwise` is done if no plugin implements the hook, inside any wrappers of it.
        """
        call = _Call(self.hooks, arguments, relay, None if self else otherwise)
        if not self.hooks:
            call.fall_back()
            return []
        values = self._dispatch(call=call) or []
        return [Answer(value, call.authors.get(id(value), call.last)) for value in values]


@dataclass
class _Call:
    """`last` is the latest hook to finish, and so the author of whatever a wrapper made."""

    hooks: Sequence[Hook]
    arguments: dict[str, Any]
    relay: Relay | None
    otherwise: Callable[[], None] | None
    authors: dict[int, Hook] = field(default_factory=dict)
    ended: bool = False
    last: Hook = field(init=False)

    def fall_back(self) -> None:
        if self.otherwise:
            self.otherwise()

    def _started(self, hook: Hook) -> Any:
        names = hook.implementation.argnames
        return hook.implementation.function(*(self.arguments[name] for name in names))

    def plain(self, position: int) -> Any:
        if self.ended:
            return None
        hook = self.last = self.hooks[position]
        with hook.blamed():
            value = self._started(hook)
        self.authors[id(value)] = hook
        if self.relay:
            changes = self.relay(Answer(value, hook))
            self.arguments, self.ended = self.arguments | (changes or {}), changes is None
        return value

    def wrapped(self, position: int) -> Generator[None, Any, Any]:
        hook = self.hooks[position]
        with hook.blamed():
            values = yield from self._started(hook)
        self.last = hook
        forgot = values is None and self.authors.keys() - {id(None)}
        if hook.implementation.wrapper and (forgot or not isinstance(values, list | None)):
            raise hook.fault("a wrapper must return a list of results, as its `yield` gives it")
        return values


@cache
def _dispatcher(options: tuple[tuple[bool, ...], ...]) -> pluggy.HookCaller:
    """It orders and nests positions in a `_Call`, and holds no plugin: a manager is in a reference
    cycle, which would keep a plugin's tensors after its run."""
    manager = pluggy.PluginManager(PROJECT)
    # pluggy calls the last one registered first.
    for position, flags in reversed(list(enumerate(options))):
        chosen: dict[str, Any] = dict(zip(_OPTIONS, flags, strict=True))
        stand_in = _stand_in(position, chosen["wrapper"] or chosen["hookwrapper"])
        manager.register(SimpleNamespace(dispatch=hookimpl(stand_in, **chosen)), str(position))
    manager.register(SimpleNamespace(dispatch=hookimpl(lambda call: call.fall_back())))
    return manager.hook.dispatch


def _stand_in(position: int, wraps: bool) -> Callable[[_Call], Any]:
    def wrapped(call: _Call) -> Generator[None, Any, Any]:
        return (yield from call.wrapped(position))

    return wrapped if wraps else lambda call: call.plain(position)
