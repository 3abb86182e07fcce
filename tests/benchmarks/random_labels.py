"""The field trials with 30 labels drawn at random, to compare with those that `suggest` picks.

    SFDA_DATA=... python tests/benchmarks/random_labels.py WORK_FOLDER

It uses the trials.py that lies beside the data folder.
"""

import sys
from pathlib import Path

from timing import data_folder

sys.path.insert(0, str(data_folder().parent))
import trials


def answered(checkpoint, folder, truth, count, given):
    """A target is shuffled, so its first images are a random draw. Junk is left blank."""
    lines = [f"photos/{row}.png,{label}" for row, label in enumerate(truth[:count])]
    (folder / "labels.csv").write_text("\n".join(["path,label", *lines]))
    return folder / "labels.csv"


trials.answered = answered
print(trials.run(Path(sys.argv[1]), list(trials.cases(everything=False)), {}, "random", 30))
