"""Field trials that tuned no default: other models, faults and class mixes.

    SFDA_DATA=... python tests/benchmarks/unseen_trials.py WORK_FOLDER [DRAW]

It extends the trials.py that lies beside the data folder. Each DRAW is another set of cases.
"""

import random
import sys
from pathlib import Path

import numpy as np
from timing import data_folder

sys.path.insert(0, str(data_folder().parent))
import trials
from trials import TEN, Model

work, draw = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
rng = random.Random(draw)
others = sorted(set(trials.cases(everything=True)) - set(trials.cases(everything=False)))
cases = rng.sample(others, 20)

RESNET, MOBILENET = "resnet18.a1_in1k", "mobilenetv3_small_100.lamb_in1k"
ANIMALS = ("bird", "cat", "deer", "frog")
MODELS = {
    "web-resnet": Model(
        RESNET, 80, "caltech", ("amazon", "desk", "glare"), TEN, "adamw", 5e-4, seed=1
    ),
    "photo-mobilenet": Model(
        MOBILENET, 96, "photo", ("cartoon", "blocks"), None, "adamw", 5e-4, seed=2
    ),
    "shop-convnext": Model(
        "convnext_atto.d2_in1k", 64, "amazon", ("caltech", "grey"), TEN, "adamw", 2e-4, seed=3
    ),
    "animals-resnet": Model(
        "resnet18.tv_in1k", 64, "cifar", ("speckle", "glare", "same"), ANIMALS, seed=4
    ),
}
trials.MODELS |= MODELS
trials.FAULTS |= {
    "glare": lambda x, rng: x + np.linspace(0, 140, len(x))[:, None, None],
    "blocks": lambda x, rng: x[::2, ::2].repeat(2, axis=0).repeat(2, axis=1),
    "grey": lambda x, rng: x.mean(axis=2, keepdims=True).repeat(3, axis=2),
    "speckle": lambda x, rng: np.where(rng.random((*x.shape[:2], 1)) < 0.02, 255, x),
}
for name, model in MODELS.items():
    cases += [(name, shift, mix) for shift in model.shifts for mix in rng.sample(trials.MIXES, 2)]
print(trials.run(work, cases, {}, "unseen"))
