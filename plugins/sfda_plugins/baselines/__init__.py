"""What methods are measured against."""

from sfda_engine import Manifest

SOURCE_ONLY = Manifest(
    summary="No adaptation: scores the source model as it is.",
    factory="sfda_plugins.baselines.plugin:SourceOnly",
    handles=("open_set",),
)

SELF_TRAINING = Manifest(
    summary="Cross-entropy on the model's own labels, renewed every epoch.",
    factory="sfda_plugins.baselines.plugin:SelfTraining",
    handles=("open_set",),
    terms=("pseudo_label",),
)
