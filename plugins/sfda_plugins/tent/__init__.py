"""Tent: minimise entropy, through the normalisation layers alone."""

from sfda_engine import Manifest

MANIFEST = Manifest(
    summary="One pass that minimises entropy, training only normalisation layers.",
    citation='Wang et al., "Tent: Fully Test-Time Adaptation by Entropy Minimization", ICLR 2021',
    factory="sfda_plugins.tent.plugin:Tent",
    handles=("online",),
    terms=("entropy",),
    presets={
        "imagenet": {"adapt.optimizer": "sgd", "adapt.learning_rate": 2.5e-4},
        "cifar": {"adapt.batch_size": 200},
    },
    # Without fresh statistics, the saved model would not be the one that was trained.
    includes={"bn-stats": {}},
)
