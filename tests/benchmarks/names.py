"""A guide that reads class names, on PACS: with the true names, codes, shuffled names and none.

SFDA_DATA=... python tests/benchmarks/names.py WORK_FOLDER

Finished runs in WORK_FOLDER are reused.
"""

import sys
from pathlib import Path

from finished_runs import finished
from timing import data_folder

import sfda_engine

WORK, PACS, GUIDE = Path(sys.argv[1]), data_folder() / "pacs", "google/siglip-base-patch16-224"
NAMES = sorted(path.name for path in (PACS / "photo").iterdir())


def described_as(title, words):
    lines = (f"{name}: a photo of a {word}." for name, word in zip(NAMES, words, strict=True))
    (WORK / f"{title}.txt").write_text("\n".join(lines))
    return {"class_descriptions": WORK / f"{title}.txt"}


small = {"backbone": "resnet18", "image_size": 112, "depth": "head"}
source = finished(sfda_engine.train_source, WORK / "source", PACS / "photo", **small).folder
at_the_head = {
    "names": {},
    "no names": {"set": {"propagation.read_names": False}},
    "codes": described_as("codes", [f"D{number}" for number in range(len(NAMES))]),
    "shuffled": described_as("shuffled", NAMES[3:] + NAMES[:3]),
}
ways = {f"head, {title}": way | {"depth": "head"} for title, way in at_the_head.items()}
for target in ("cartoon", "sketch"):
    for title, options in (ways | {"names": {}}).items():
        name = f"{target}-{title}"
        run = finished(
            sfda_engine.adapt, WORK / name, source, PACS / target, guide=GUIDE, **options
        )
        print(f"{name}: {run.accuracy_before:.1f} → {run.accuracy_after:.1f}. {run.reason}")
