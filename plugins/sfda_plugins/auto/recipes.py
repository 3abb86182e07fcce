"""The two stages that train. `--set` can change every number here."""

from typing import Any

from sfda_engine import Setup, Stage, Stream

DEEPEN = "deepen"
_FEWEST_LABELLED = 1 / 8
"""Of a batch, however few the labelled images are."""

_COMMON: dict[str, Any] = {
    # Steps in proportion to each tensor suit any network, whatever the scale of its weights.
    "optimizer": "relative_adam",
    "weight_decay": 0,
    "rate_decay": 0,
    "warmup": 0.1,
    "cosine": True,
    "trains": ("backbone", "neck", "classifier"),
}


def is_informed(setup: Setup) -> bool:
    """Whether the labels rest on more than the model's own guesses."""
    return setup.guided or "labeled_target" in setup.sizes


def _streams(setup: Setup) -> dict[str, Stream]:
    streams = {"target": Stream(data="target")}
    if count := setup.sizes.get("labeled_target"):
        share = min(1, max(_FEWEST_LABELLED, count / setup.sizes["target"]))
        streams["labeled_target"] = Stream(data="labeled_target", scale=share, full_batches=True)
    return streams


def deepen(setup: Setup) -> Stage:
    """Every layer, with the target's statistics throughout, on labels renewed each epoch."""
    small = setup.small_backbone
    most_epochs = 10 if small else 4 if is_informed(setup) else 6  # Better labels need fewer.
    return Stage(
        name=DEEPEN,
        epochs=setup.epochs_to_see(100_000 if small else 13_000, at_most=most_epochs),
        streams=_streams(setup),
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
    """The head, briefly: longer training fits the labels' errors, and loses rare classes. Labels
    that rest on more than the model are worth fitting."""
    informed = is_informed(setup)
    return setup.adapt_stage(
        epochs=1,
        steps_per_epoch=500 if informed else 100,
        streams=_streams(setup),
        learning_rate=0.02 if informed else 0.001,
        depth="head",
        batch_statistics=0,
        **_COMMON,
    )
