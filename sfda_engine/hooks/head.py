"""The layers that follow a backbone, as data, so that a saved model needs no plugin to load."""

from typing import Literal

from sfda_engine.settings import Settings

_AFFINE = ("linear", "weight_norm", "adapter", "batch_norm", "dropout")


class Layer(Settings):
    """Attributes:
    width: A linear layer's outputs; None means one a class.
    amount: The dropout rate, or the length that `unit_length` scales to.
    init: `xavier` is Xavier-normal with zero bias; `small` is noise of deviation 0.01.
    """

    kind: Literal[
        "linear", "weight_norm", "adapter", "batch_norm", "layer_norm", "dropout", "unit_length",
        "identity", "relu", "gelu", "silu", "tanh", "elu", "leaky_relu", "hardswish", "sigmoid",
    ]  # fmt: skip
    width: int | None = None
    bias: bool = True
    amount: float = 1.0
    init: Literal["default", "xavier", "small"] = "default"


class Head(Settings):
    """The neck makes the features that methods work on; the classifier turns them into logits."""

    neck: tuple[Layer, ...] = ()
    classifier: tuple[Layer, ...] = (Layer(kind="linear"),)

    @classmethod
    def bottleneck(cls, dropout: bool = False, width: int = 256) -> Head:
        """A normalised bottleneck and a weight-normalised classifier: the default for training."""
        neck = [Layer(kind="linear", width=width, init="xavier"), Layer(kind="batch_norm")]
        neck += [Layer(kind="dropout", amount=0.5)] if dropout else []
        return cls(neck=tuple(neck), classifier=(Layer(kind="weight_norm"),))

    @property
    def is_affine(self) -> bool:
        """Whether, in eval mode, it equals one linear layer."""
        return all(x.kind in _AFFINE for x in (*self.neck, *self.classifier))
