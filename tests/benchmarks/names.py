"""A guide that reads class names, on PACS: with the true names, codes, shuffled names and none.

SFDA_DATA=... python tests/benchmarks/names.py WORK_FOLDER [TARGET...]
"""

import sys
from pathlib import Path

from timing import data_folder

import sfda_engine

WORK, PACS, GUIDE = Path(sys.argv[1]), data_folder() / "pacs", "google/siglip-base-patch16-224"
QUIET = {"quiet": True, "report": False}
NAMES = sorted(path.name for path in (PACS / "photo").iterdir())


def described_as(title, words):
    lines = (f"{name}: a photo of a {word}." for name, word in zip(NAMES, words, strict=True))
    (WORK / f"{title}.txt").write_text("\n".join(lines))
    return {"class_descriptions": WORK / f"{title}.txt"}


source = sfda_engine.train_source(
    PACS / "photo", backbone="resnet18", image_size=112, depth="head", out=WORK / "source", **QUIET
).folder
ways = {
    "names": {},
    "no names": {"set": {"propagation.read_names": False}},
    "codes": described_as("codes", [f"D{number}" for number in range(len(NAMES))]),
    "shuffled": described_as("shuffled", NAMES[3:] + NAMES[:3]),
}
for target in sys.argv[2:] or ("cartoon", "sketch"):
    for title, options in ways.items():
        out = WORK / f"{target}-{title}"
        run = sfda_engine.adapt(source, PACS / target, guide=GUIDE, out=out, **options, **QUIET)
        print(
            f"{target}, {title}: {run.accuracy_before:.1f} → {run.accuracy_after:.1f}. {run.reason}"
        )
