"""Replaying a backbone's training passes as CUDA graphs.

A fast GPU finishes a layer before the host has launched the next. A graph launches them all at
once. `torch.cuda.make_graphed_callables` allows neither two forward passes before a backward one,
nor two backward passes, and plugins take both.
"""

import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sfda_engine.model.other_weights import with_weights
from sfda_engine.model.prefix import is_watched

Pass = Callable[[Tensor], Tensor]

_EAGER_PASSES = 3
"""Before a kind of pass is recorded: libraries set themselves up, and a rare kind never pays."""
_MOST_GRAPHS = 12
"""Several views, by a student and a teacher, in whole batches and an epoch's last."""
_MEMORY_SHARE = 1 / 8
"""Of the GPU's, for activations that graphs keep to themselves. Larger passes keep it busy."""


class Graphs:
    """`run(images)`, which calls `backbone`, but from a graph once a kind of pass has recurred."""

    def __init__(self, backbone: nn.Module, run: Pass, device: torch.device) -> None:
        self._backbone, self._run, self._layers = backbone, run, list(backbone.modules())
        self._room = _MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory
        self._stream = torch.cuda.Stream(device)
        self._seen: Counter[int] = Counter()
        self._bytes: dict[int, int] = {}
        self._recorded: dict[int, list[_Graph]] = defaultdict(list)
        self._usable = True

    def __len__(self) -> int:
        return sum(map(len, self._recorded.values()))

    def __call__(self, images: Tensor) -> Tensor:
        modes = tuple(map(_mode, self._layers))
        in_training = any(training for training, *_ in modes) and not images.requires_grad
        if not (self._usable and in_training) or is_watched(self._backbone):
            return self._run(images)
        weights, graded = dict(self._backbone.named_parameters()), torch.is_grad_enabled()
        learning = {name: x for name, x in weights.items() if graded and x.requires_grad}
        # A graph reads addresses. A teacher's are others, and a plugin may replace a tensor.
        addresses = (x.data_ptr() for x in (*weights.values(), *self._backbone.buffers()))
        kind = hash((images.shape, images.dtype, modes, *learning, *addresses))
        if graph := self._free_graph(kind) or self._new_graph(kind, images, learning):
            return _Replay.apply(graph, images, *learning.values())
        return self._eagerly(kind, images)

    def _free_graph(self, kind: int) -> _Graph | None:
        return next((each for each in self._recorded.get(kind, ()) if not each.borrower()), None)

    def _new_graph(self, kind: int, images: Tensor, learning: dict[str, Any]) -> _Graph | None:
        if self._seen[kind] < _EAGER_PASSES or self._bytes[kind] > self._room:
            return None
        if len(self) == _MOST_GRAPHS:
            return None
        # Autograd ties a parameter to the stream that it has run on, so stand-ins are recorded.
        aliases = {name: value.detach().requires_grad_() for name, value in learning.items()}

        def run(inputs: Tensor) -> Tensor:
            return with_weights(self._backbone, aliases, lambda: self._run(inputs))

        try:
            graph = _Graph(run, images, list(aliases.values()), self._stream)
        except RuntimeError:  # The network waits for the device, or memory ran out.
            self._usable = False
            return None
        self._room -= self._bytes[kind]
        self._recorded[kind].append(graph)
        return graph

    def _eagerly(self, kind: int, images: Tensor) -> Tensor:
        before = torch.cuda.memory_allocated(images.device)
        outputs = self._run(images)
        self._seen[kind] += 1
        self._bytes[kind] = max(0, torch.cuda.memory_allocated(images.device) - before)
        if outputs.requires_grad:
            outputs.register_hook(self._notice_second_order)
        return outputs

    def _notice_second_order(self, _gradient: Tensor) -> None:
        """A replayed backward pass cannot itself be differentiated."""
        self._usable &= not torch.is_grad_enabled()


def _mode(layer: nn.Module) -> tuple:
    own = vars(layer)
    return layer.training, own.get("track_running_stats"), own.get("momentum")


class _Graph:
    """`borrower()` is the pass whose activations it holds, while autograd may still need them."""

    def __init__(
        self, run: Pass, images: Tensor, weights: list[Tensor], stream: torch.cuda.Stream
    ) -> None:
        self.images, self.borrower = torch.empty_like(images), lambda: None
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with _recording(self.forward, stream):
            self.outputs = run(self.images)
        if weights:
            self.upstream = torch.empty_like(self.outputs)
            with _recording(self.backward, stream, self.forward.pool()):
                self.gradients = torch.autograd.grad(
                    self.outputs, weights, self.upstream, retain_graph=True, allow_unused=True
                )


@contextmanager
def _recording(
    graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream, pool: Any = None
) -> Iterator[None]:
    """Nothing runs meanwhile. A wait raises before CUDA sees it, which would spoil the stream."""
    before = torch.cuda.get_sync_debug_mode()
    with torch.cuda.stream(stream), warnings.catch_warnings(action="ignore"):
        graph.capture_begin(pool, capture_error_mode="relaxed")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
            graph.capture_end()


class _Replay(torch.autograd.Function):
    """Its results are copies, since the next replay overwrites the graph's own."""

    @staticmethod
    def forward(context: Any, graph: _Graph, images: Tensor, *_weights: Tensor) -> Tensor:
        context.graph, graph.borrower = graph, weakref.ref(context)
        graph.images.copy_(images)
        graph.forward.replay()
        return graph.outputs.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        graph = context.graph
        graph.upstream.copy_(upstream)
        graph.backward.replay()
        copies = iter(torch._foreach_mul([x for x in graph.gradients if x is not None], 1))
        return None, None, *(None if x is None else next(copies) for x in graph.gradients)
