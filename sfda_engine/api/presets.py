"""How each benchmark's source model is usually trained. Plugins add their own settings on top."""

from typing import Any

DEMO = "demo"

PRESETS: dict[str, dict[str, Any]] = {
    DEMO: {
        "backbone": "lenet",
        "image_size": 32,
        "crop": 1.0,
        "flip": False,
        "source.epochs": 5,
        "source.augment": "jitter",
        "adapt.epochs": 8,
    },
    "digits": {"backbone": "lenet", "flip": False, "source.epochs": 30},
    "office31": {"backbone": "resnet50", "source.epochs": 100},
    "office-home": {"backbone": "resnet50", "source.epochs": 50},
    "office-caltech": {"backbone": "resnet101", "source.epochs": 100},
    "visda": {"backbone": "resnet101", "source.epochs": 10, "source.learning_rate": 0.001},
}
