"""Our own recipe: measure the shift, and go only as deep as it needs."""

from sfda_engine import Manifest

MANIFEST = Manifest(
    summary="The default. Measures the shift, and adapts only as deep as it needs.",
    factory="sfda_plugins.auto.plugin:Auto",
    defaults={"depth": "auto"},
    presets={"demo": {"adapt.epochs": 1}},
    includes={
        "bn-stats": {"only_if_better": True},
        "auto": {},
        "propagation": {},
        "self-training": {},
    },
)
