import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sfda_engine import Context, InputError, Setup, Stage, Step, Stream, hookimpl
from sfda_plugins.rotation import RotationSettings

WARMUP, HEAD = "rotation-warmup", "rotation_head"


def rotated(images: Tensor, turns: Tensor) -> Tensor:
    """Each of (n, channels, size, size) images, turned anticlockwise by its (n,) quarter turns."""
    result = images.clone()
    for quarters in (1, 2, 3):
        rows = (turns == quarters).nonzero()[:, 0].to(images.device, non_blocking=True)
        result[rows] = images[rows].rot90(quarters, (2, 3))
    return result


class Rotation:
    def __init__(self, settings: RotationSettings) -> None:
        self.settings = settings

    @hookimpl
    def resolved_settings(self, setup: Setup) -> dict[str, float]:
        given = self.settings.weight
        return {"weight": setup.by_backbone(given, small=0.2, otherwise=0.6)}

    @hookimpl
    def stages(self, setup: Setup) -> list[Stage]:
        _, height, width = setup.input_shape
        if height != width and self.settings.weight != 0:
            raise InputError(
                f"the rotation task turns images by quarters, which {height}×{width} inputs do "
                "not allow. Add --set rotation.weight=0."
            )
        streams = {"target": Stream(data="target")}
        if "labeled_target" in setup.sizes:
            share = setup.sizes["labeled_target"] / setup.sizes["target"]
            streams["labeled_target"] = Stream(data="labeled_target", scale=min(1, share))
        epochs = setup.epochs_to_see(15_000, at_most=5) if self.settings.weight != 0 else 0
        warmup = Stage(name=WARMUP, epochs=epochs, streams=streams, trains=(), passes=2)
        return [warmup, setup.adapt_stage(passes=2)]

    @hookimpl
    def modules(self, context: Context) -> dict[str, nn.Module]:
        head = nn.Linear(2 * context.network.feature_width, 4)
        nn.init.xavier_normal_(head.weight)
        nn.init.zeros_(head.bias)
        return {HEAD: head}

    @hookimpl
    def losses(self, step: Step) -> dict[str, Tensor]:
        images = step.batch().inputs
        weight = self.resolved_settings(step.setup)["weight"]
        if not weight:
            return {}
        if step.stage.name == WARMUP:
            images = torch.cat([step.batch(name).inputs for name in step.stage.streams])
            weight = 1
        turns = torch.randint(4, (len(images),))
        upright = step.forward(images).features.detach()
        # Turned images never occur at prediction time, so they stay out of BatchNorm's statistics.
        turned = step.forward(rotated(images, turns), mode="paused").features
        logits = step.modules[HEAD](torch.cat([upright, turned], dim=1))
        return {
            "rotation": weight * F.cross_entropy(logits, turns.to(logits.device, non_blocking=True))
        }
