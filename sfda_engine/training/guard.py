"""Watching adaptation, without labels, for a model that is falling apart."""

from dataclasses import dataclass

from torch import Tensor

from sfda_engine.model.network import Outputs


@dataclass(frozen=True)
class Health:
    figures: dict[str, float]
    ailment: str | None
    collapse: str | None


def reference(source: Outputs) -> dict[str, Tensor]:
    return {"labels": source.logits.argmax(1)}


def judge(known: dict[str, Tensor], now: Outputs) -> Health:
    return Health({}, None, None)
