"""Images arrive in three lots: is it better to adapt the last run again, or the original model?

    SFDA_DATA=... python tests/benchmarks/adapt_again.py WORK_FOLDER

It uses the models and sites of the trials.py that lies beside the data folder.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from timing import data_folder

import sfda_engine
from sfda_engine.testing import toy

sys.path.insert(0, str(data_folder().parent))
import trials

SITES = {
    "shop-resnet": "caltech",
    "desk-vit": "amazon",
    "web-mobilenet": "amazon",
    "cartoon-convnext": "sketch",
    "cifar-resnet": "noise",
    "digits-resnet": "usps",
}


def adapted(model, checkpoint, images):
    served = {"image_size": model.size, "crop": 1, "mean": 0.45, "std": 0.25}
    served |= {"backbone": model.backbone, "flip": model.source != "mnist"}
    with tempfile.TemporaryDirectory() as folder:
        torch.save(checkpoint, file := Path(folder, "model.pt"))
        target, out = toy.save(Path(folder, "target.npz"), images), Path(folder, "run")
        return sfda_engine.adapt(
            file, target, out=out, quiet=True, report=False, **served
        ).state_dict()


scores = []
for name, shift in SITES.items():
    model, original = trials.MODELS[name], torch.load(trials.checkpoint(Path(sys.argv[1]), name))
    for mix in ("even", "tail"):
        (images, labels), chained = trials.target(name, shift, mix), original
        for lots in (1, 2, 3):
            chained = adapted(model, chained, images[: lots * len(images) // 3])
        models = original, adapted(model, original, images), chained
        scores.append([trials.score(name, shift, weights, labels) for weights in models])
for title, means in zip(
    ("source", "from the original", "from the last run"), np.mean(scores, 0), strict=True
):
    print(f"{title}: accuracy, mean over classes and calibration error {means.round(1)}")
