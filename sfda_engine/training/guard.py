"""Watching adaptation without labels, and going back to sound weights if it goes wrong."""

import copy
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from sfda_engine.data.image_cache import Domain
from sfda_engine.hooks.values import Outputs
from sfda_engine.model.network import Network, load_weights
from sfda_engine.training import health
from sfda_engine.training.health import GuardSettings, Health, Reference, Supervision

_SAMPLE = 2048
"""Enough images to measure a share to about a point."""


class Failure(Exception):
    """Training cannot usefully go on."""


@dataclass
class _State:
    """Attributes:
    weights: The last sound ones, of all that has moved, and `sound_at`, when they were taken.
    warning: What is wrong with the present weights.
    stopped: Why the run fell back, or would have with the guard on.
    """

    weights: dict[str, Tensor] = field(default_factory=dict)
    sound_at: str | None = None
    warning: str | None = None
    stopped: str | None = None
    trained: bool = False


class Guard:
    """Unless it `acts`, it only watches."""

    def __init__(
        self,
        settings: GuardSettings,
        acts: bool,
        network: Network,
        target: Domain | None,
        given_prior: Tensor | None,
        supervision: Supervision,
    ) -> None:
        self._settings, self.acts, self._network = settings, acts, network
        self._target, self._given_prior, self._supervision = target, given_prior, supervision
        self._state = _State()
        self.reference: Reference | None = None

    def state_dict(self) -> dict[str, Any]:
        parts = {"reference": self.reference, "supervision": self._supervision}
        return vars(self._state) | {name: part and vars(part) for name, part in parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = copy.copy(state)
        reference = state.pop("reference")
        self._supervision = Supervision(**state.pop("supervision", vars(self._supervision)))
        self.reference, self._state = reference and Reference(**reference), _State(**state)

    @property
    def trained(self) -> bool:
        """Whether the network now differs from the source model."""
        state = self._state
        return state.sound_at is not None if self.acts and state.stopped else state.trained

    @property
    def stopped(self) -> str | None:
        return self._state.stopped

    def start(self, source: Outputs) -> None:
        assert self._target
        sample = self._target.sample(_SAMPLE).to(source.logits.device)
        self.reference = Reference.of(source, sample, self._given_prior)

    def meet_labels(self, source: Outputs, labels: Tensor) -> None:
        self._supervision = self._supervision.given(source.logits, labels.to(source.logits.device))

    def cover(self, backbone: bool) -> None:
        """Add what is about to move, and has not moved before, to the weights to fall back on."""
        kept = self._state.weights
        if self.acts and self.reference:
            for key, value in self._network.state_dict().items():
                if key not in kept and (backbone or not key.startswith("backbone.")):
                    kept[key] = value.clone()

    def examine(self, target: Outputs, when: str, early_statistics: bool) -> Health:
        """Judge an epoch by its eval pass, and keep its weights if they are sound.

        A shift corrupts the source model's neighbours too. `early_statistics` mends that, whatever
        the class mix, so if that is all that has changed, later epochs are judged against it.
        """
        assert self.reference
        found = health.judge(self.reference, target.logits, self._settings, self._supervision)
        state = self._state
        if early_statistics and not found.collapsed:
            self.start(target)
        state.trained, state.warning = True, found.warning and f"{found.warning}, in {when}"
        if found.sound and self.acts:
            # A backbone that is frozen now may have moved since it was last sound.
            present = self._network.state_dict()
            state.weights = {key: present[key].clone() for key in state.weights if key in present}
            state.sound_at = when
        return found

    def check(self, found: Health | None = None) -> None:
        """Raise `Failure` for a collapse that was `found`, or at the end, for any warning."""
        state = self._state
        if state.warning and (found is None or found.collapsed):
            if self.acts or (found and not found.finite):
                raise Failure(state.warning)
            state.stopped = state.stopped or state.warning

    def fall_back(self, failure: Failure) -> None:
        self._state.stopped = str(failure)
        load_weights(self._network, self._state.weights)

    def verdict(self) -> tuple[str, str]:
        """The verdict and its reason."""
        state = self._state
        if state.stopped and self.acts:
            kept = f"the model of {state.sound_at}" if state.sound_at else "the source model"
            reason = f"Stopped: {state.stopped}. Kept {kept}. A lower learning rate may help."
            return "stopped_early" if state.sound_at else "kept_source", reason
        if state.stopped:
            return "adapted", f"The guard is off, and would have stopped the run: {state.stopped}."
        if state.trained:
            return "adapted", "The guard saw no collapse."
        return "kept_source", "Nothing was adapted."
