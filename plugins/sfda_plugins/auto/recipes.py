"""The two stages that train. `--set` can change every number here."""

from typing import Any

from sfda_engine import Setup, Stage

DEEPEN = "deepen"

_COMMON: dict[str, Any] = {
    # Steps in proportion to each tensor suit any network, whatever the scale of its weights.
    "optimizer": "relative_adam",
    "weight_decay": 0,
    "rate_decay": 0,
    "warmup": 0.1,
    "cosine": True,
    "trains": ("backbone", "neck", "classifier"),
}


def deepen(setup: Setup) -> Stage:
    """Every layer, with the target's statistics throughout, on labels renewed each epoch."""
    small = setup.small_backbone
    return Stage(
        name=DEEPEN,
        epochs=setup.epochs_to_see(100_000 if small else 13_000, at_most=10 if small else 6),
        batch_size=64 if small else 32,
        augment="crop" if small else "strong",
        learning_rate=0.01 if small else 0.005,
        # Pretrained features are worth keeping. A digit net's know only their source.
        backbone_rate=1 if small else 0.3,
        depth=setup.deepest,
        batch_statistics=1,
        refresh_statistics=True,
        shared=True,
        optional=True,
        **_COMMON,
    )


def adapt(setup: Setup) -> Stage:
    """The head, briefly: longer training fits the labels' errors, and loses rare classes."""
    return setup.adapt_stage(
        epochs=1,
        steps_per_epoch=100,
        learning_rate=0.001,
        depth="head",
        batch_statistics=0,
        **_COMMON,
    )
