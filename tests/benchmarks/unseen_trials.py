"""Field trials that tuned no default: other models, faults and class mixes.

    SFDA_DATA=... python tests/benchmarks/unseen_trials.py WORK_FOLDER

It extends the trials.py that lies beside the data folder. Once these cases have shaped a design,
they no longer test it: replace them.
"""

import random
import sys
from pathlib import Path

import numpy as np
from timing import data_folder

sys.path.insert(0, str(data_folder().parent))
import trials
from trials import TEN, Model

rng = random.Random(0)
others = sorted(set(trials.cases(everything=True)) - set(trials.cases(everything=False)))
cases = rng.sample(others, 40)[20:]  # The first twenty tuned the defaults.

RESNET, MOBILENET = "resnet18.tv_in1k", "mobilenetv3_small_100.lamb_in1k"
VIT, VEHICLES = "vit_tiny_patch16_224.augreg_in21k_ft_in1k", ("airplane", "ship", "truck")
MODELS = {
    "desk-resnet": Model(RESNET, 80, "desk", ("amazon", "caltech"), TEN, seed=5),
    "shop-mobilenet": Model(
        MOBILENET, 112, "amazon", ("desk", "vignette", "smear"), TEN, "adamw", 3e-4, seed=6
    ),
    "web-vit": Model(VIT, 80, "caltech", ("amazon", "posterised"), TEN, "adamw", 1e-4, 0.1, seed=7),
    "vehicles-resnet": Model(
        RESNET, 64, "cifar", ("stripes", "vignette", "same"), VEHICLES, seed=8, images=350
    ),
}
trials.MODELS |= MODELS
trials.FAULTS |= {
    "vignette": lambda x, rng: x * np.outer(*2 * [np.hanning(len(x) + 8)[4:-4]])[:, :, None],
    "smear": lambda x, rng: np.mean([np.roll(x, shift, axis=1) for shift in range(7)], axis=0),
    "posterised": lambda x, rng: x // 64 * 64,
    "stripes": lambda x, rng: x + 25 * np.sin(np.arange(len(x)))[:, None, None],
}
for name, model in MODELS.items():
    cases += [(name, shift, mix) for shift in model.shifts for mix in rng.sample(trials.MIXES, 2)]
print(trials.run(Path(sys.argv[1]), cases, {}, "unseen"))
