"""Taking the outputs of a network's inner layers as it runs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from sfda_engine.model.sharding import whole


@contextmanager
def feature_maps(
    network: nn.Module, layers: Sequence[str], images: int
) -> Iterator[dict[str, Tensor]]:
    """By name, and once the block has ended: in float32, for the whole batch of `images`."""
    found: dict[str, Tensor] = {}

    def keep(name: str, _layer: nn.Module, _inputs: Any, output: Any) -> None:
        # A copy, since the next layer may work in place.
        found[name] = (output if isinstance(output, Tensor) else output[0]).float().clone()

    with ExitStack() as handles:
        for name in layers:
            layer = network.get_submodule(name)
            handles.enter_context(layer.register_forward_hook(partial(keep, name)))
        yield found
    found |= {name: whole(x, images) for name, x in found.items() if name.startswith("backbone")}
