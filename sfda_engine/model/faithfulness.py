"""Telling whether a network is still what its saved tensors will give."""

import torch
from torch import Tensor

from sfda_engine.errors import PluginError, some
from sfda_engine.model.backbones import copy_of
from sfda_engine.model.network import Network, load_weights
from sfda_engine.model.runtime import Runtime

_TOLERANCE, _TOLERANCE_ON_A_GPU = 1e-3, 2e-2
"""Of the largest logit. Rounding stays under these, with a GPU's TF32 too."""
_REMEDY = (
    "Only the network's own tensors are saved. To train others with them, use the adapters hook."
)


class Twin:
    """A network's layers from before any plugin saw it. It shares their tensors."""

    def __init__(self, network: Network, runtime: Runtime) -> None:
        self._network, self._runtime = network, runtime
        self._twin = copy_of(network, shared=network.state_dict(keep_vars=True).values())

    @torch.no_grad()
    def gives(self, logits: Tensor, pixels: Tensor) -> bool:
        """Whether the saved model will give these images these logits.

        Raises:
            PluginError: If it will not do what the network now does.
        """
        state, own = self._network.state_dict(), self._twin.state_dict()
        if other := state.keys() ^ own.keys() or [k for k in own if own[k].shape != state[k].shape]:
            raise PluginError(f"a plugin replaced layers ({some(sorted(other), 3)}). {_REMEDY}")
        load_weights(self._twin, state)
        saved = self._logits(self._twin, pixels)
        if self._alike(saved, logits):
            return True
        if not self._alike(saved, self._logits(self._network, pixels)):
            raise PluginError(f"a plugin changed what the network's layers do. {_REMEDY}")
        return False

    def _logits(self, network: Network, pixels: Tensor) -> Tensor:
        return network.eval().classifier(network.neck(self._runtime.encode(network, pixels)))

    def _alike(self, first: Tensor, second: Tensor) -> bool:
        tolerance = _TOLERANCE if first.is_cpu else _TOLERANCE_ON_A_GPU
        return bool((first - second).abs().max() <= tolerance * first.abs().max())
