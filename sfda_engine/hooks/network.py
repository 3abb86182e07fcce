"""The network, as hooks see it."""

from torch import Tensor, nn

PARTS = ("backbone", "neck", "classifier")


class AdaptableNetwork(nn.Module):
    """`classifier(neck(backbone(images)))`. Any part may be read, and its tensors changed in place.

    Only those tensors are saved. So a run is refused if a plugin replaces layers, or leaves hooks
    that change their outputs: use the `adapters` hook.

    Attributes:
        backbone: The user's model up to its last linear layer, under its own layers' names.
        neck: It makes the features that methods work on, and may be empty.
        backbone_width: That of the backbone's output.
        feature_width: That of the neck's.
    """

    backbone: nn.Module
    neck: nn.Sequential
    classifier: nn.Sequential
    backbone_width: int
    feature_width: int
    class_count: int

    def new_classifier(self) -> nn.Sequential:
        """A freshly initialised classifier of this network's shape, on the CPU."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.neck(self.backbone(images)))
