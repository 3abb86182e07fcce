"""The DIPE paper's two ablations, by composition alone.

python dipe_ablations.py                 # on the built-in demo
python dipe_ablations.py MODEL TARGET    # on your own
"""

import sys
import tempfile
from pathlib import Path

import sfda_engine

PARTITION, LOSSES = "dipe:partition,update", "dipe:losses"
NO_LABELS = {"dipe.pseudo_label_weight": 0}
ROWS = {
    "source only": (["source-only"], {}),
    # Is the partition worth having, whatever the loss?
    "self-training": (["self-training"], {}),
    "self-training + partition": (["self-training", PARTITION], {}),
    "SHOT": (["shot"], {}),
    "SHOT + partition": (["shot", PARTITION], {}),
    "DIPE + partition": (["dipe"], {}),
    # What does each of DIPE's losses add?
    "information maximisation": ([LOSSES], {**NO_LABELS, "dipe.second_classifier_weight": 0}),
    "+ second classifier": ([LOSSES], NO_LABELS),
    "+ the model's own labels": ([LOSSES], {}),
    "+ centroid labels": (["shot:labels", LOSSES], {}),
    "+ corrected labels (DIPE)": (["dipe:labels,losses"], {}),
}

with tempfile.TemporaryDirectory() as folder:
    for number, (title, (plugins, settings)) in enumerate(ROWS.items()):
        out = Path(folder, str(number))
        result = sfda_engine.adapt(
            *sys.argv[1:], plugin=plugins, set=settings, out=out, report=False, quiet=True
        )
        print(f"{title:28}{result.accuracy_after:5.1f}")
