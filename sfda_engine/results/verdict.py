"""What a finished run's labels and scores add to the trainer's verdict."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from sfda_engine.errors import some
from sfda_engine.functional import vanished_classes
from sfda_engine.model.storage import WORSE
from sfda_engine.results.summary import Result


def reviewed(result: Result, before: Tensor, after: Tensor, classes: Sequence[str]) -> Result:
    """`before` and `after` are the target's (n,) labels. The weights are already chosen."""
    verdict, sentences = result.verdict, [result.reason]
    if (change := result.change) and change["images"]:
        if change["high"] < 0:
            verdict = WORSE
            sentences.insert(0, "The given labels show a loss: keep using the source model.")
        lowest = min(x for x in (result.accuracy_before, result.accuracy_after) if x is not None)
        sentences.append(chance_warning(lowest, int(change["images"]), len(classes)))
    vanished = vanished_classes(before, after, len(classes)).nonzero()[:, 0].tolist()
    if vanished:
        sentences.append(
            f"Nearly vanished from the predictions: {some((classes[i] for i in vanished), 30)}. "
            "That is right only if the target lacks them."
        )
    return replace(result, verdict=verdict, reason=" ".join(filter(None, sentences)))


def chance_warning(accuracy: float, images: int, classes: int) -> str:
    """The likely causes of an accuracy within a standard error of guessing or below, or ""."""
    chance = 1 / classes
    if accuracy / 100 > chance + math.sqrt(chance * (1 - chance) / images):
        return ""
    return (
        f"An accuracy of {accuracy:.1f}% is no better than chance ({chance:.1%}). Check the class "
        "order in --classes, that numeric labels count from 0 and not from 1, and the "
        "preprocessing (--image-size, --mean, --std)."
    )
