from torch import Tensor

from sfda_engine import Context, Settings, Setup, Stage, Step, during, hookimpl
from sfda_engine.functional import information_maximization, sureness
from sfda_plugins.auto.evidence import Evidence

DEEPEN = "deepen"
_UNSURE_BELOW = 0.45


class Auto:
    """Either `deepen` trains the backbone, or `adapt` fits the head to the frozen features."""

    def __init__(self, settings: Settings) -> None:
        pass

    @hookimpl
    def stages(self, setup: Setup) -> list[Stage]:
        everything = ("backbone", "neck", "classifier")
        # The labels are settled before the first step, so one long epoch does.
        head = setup.adapt_stage(
            epochs=1,
            steps_per_epoch=max(400, setup.sizes["target"] // 32),
            batch_size=128,
            optimizer="adam",
            learning_rate=1e-3,
            weight_decay=0,
            trains=everything,
            depth="head",
        )
        if setup.deepest == "head":
            return [head]
        small = setup.small_backbone or setup.input_shape[1] <= 64
        deep = Stage(
            name=DEEPEN,
            epochs=setup.epochs_to_see(100_000 if small else 13_000, at_most=10 if small else 15),
            batch_size=64 if small else 32,
            augment="crop" if small else "strong",
            # A low and steady rate does as well as the papers', with gentler first steps.
            backbone_rate=1 if setup.small_backbone else 0.03,
            rate_decay=10 if setup.small_backbone else 0,
            # BatchNorm's statistics trail the weights, and catch up once the rate has dropped.
            rate_drop=1 if setup.small_backbone else 0.85,
            depth=setup.deepest,
            shared=True,
            optional=True,
        )
        return [deep, head]

    @hookimpl(specname="start_stage")
    @during(stage=DEEPEN)
    def choose_depth(self, context: Context) -> Stage | str:
        depth, target = context.setup.deepest, context.target
        strong, small = "bn-stats" in context.finished, context.setup.small_backbone
        unsure = sureness(target.probabilities) < _UNSURE_BELOW
        if not strong and (context.narrow or not (small or unsure)):
            return "there is no sign of a strong shift"
        evidence = self._evidence(context)
        if evidence.too_few or evidence.settled:
            return "there is nothing to learn from"
        if strong or small:
            why = (
                "the shift is strong"
                if strong
                else "a small network's features suit only its source"
            )
        elif evidence.muddled:
            why, depth = "the frozen features mix the classes", 2 if depth == "all" else depth
        else:
            return "the frozen features will do"
        # Half the epochs at a shallower depth still do more than a step or two at the full one.
        for option in (depth, *(n for n in (2, 1) if depth == "all" or n < int(depth))):
            stage = context.stage.but(depth=option)
            if context.affords(stage.but(epochs=max(1, stage.epochs // 2))):
                layers = "every layer" if option == "all" else f"the backbone at depth {option}"
                context.say(f"Chose to train {layers}: {why}.")
                return stage
        return "the budget is too short"

    @hookimpl(specname="start_stage")
    @during(stage="adapt")
    def choose_head(self, context: Context) -> str | None:
        if DEEPEN in context.finished:
            return ""
        if context.narrow:
            return "relabelling would only deepen that"
        evidence = self._evidence(context)
        if evidence.too_few:
            return f"about {evidence.class_size:.0f} images a class are too few to learn from"
        if not evidence.clearer:
            return f"{evidence}, which is too little to show a shift that adapting would mend"
        context.say(f"Chose to train only the head: {evidence}.")
        return None

    @hookimpl
    @during(stage=DEEPEN)
    def losses(self, step: Step) -> dict[str, Tensor]:
        probabilities = step.forward().probabilities
        return {"information": information_maximization(probabilities, step.class_prior)}

    def _evidence(self, context: Context) -> Evidence:
        features = context.backbone_features() if context.guide is None else context.guide
        own = context.target.logits.argmax(dim=1)
        return Evidence.of(features, own, context.pseudo_labels().classes)
