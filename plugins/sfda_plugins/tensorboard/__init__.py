"""Each epoch's losses and figures, for TensorBoard."""

from sfda_engine import Manifest

MANIFEST = Manifest(
    summary="Logs each epoch to the run's `tensorboard` folder. Name it after a method.",
    factory="sfda_plugins.tensorboard.plugin:TensorBoard",
    handles=("open_set",),
)
