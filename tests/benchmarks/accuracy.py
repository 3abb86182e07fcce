"""Accuracy where `sfda-engine benchmark` has no suite: uneven targets, and SHOT's settings.

    SFDA_DATA=... python tests/benchmarks/accuracy.py WORK_FOLDER SECTION...

The sections are the functions under "Sections" below. Finished runs in WORK_FOLDER are reused.
"""

import sys
from itertools import permutations
from pathlib import Path
from statistics import fmean

from finished_runs import finished
from timing import data_folder

import sfda_engine

WORK, DATA = Path(sys.argv[1]), data_folder()
OFFICE = DATA / "office31"
TASKS = list(permutations(("amazon", "dslr", "webcam"), 2))


def adapt(name, checkpoint, target, **options):
    return finished(sfda_engine.adapt, WORK / name, checkpoint, target, **options)


def head_model(source):
    return finished(
        sfda_engine.train_source, WORK / f"source-{source.name}", source, depth="head"
    ).folder


def list_file(name, files):
    (WORK / name).write_text("".join(f"{file} {file.parent.name}\n" for file in files))
    return WORK / name


def show(title, runs, score="accuracy"):
    """`runs` holds each task's result."""
    pairs = [[getattr(run, f"{score}_{x}") for x in ("before", "after")] for run in runs.values()]
    before, after = map(fmean, zip(*pairs, strict=True))
    tasks = ", ".join(f"{task} {a:.1f}→{b:.1f}" for task, (a, b) in zip(runs, pairs, strict=True))
    print(f"{title}: {before:.1f}→{after:.1f} ({tasks})", flush=True)


# Sections


def uneven():
    for kind in ("first10", "longtail"):
        runs = {}
        for source, target in TASKS:
            model, listed = head_model(OFFICE / source), OFFICE / f"{target}_{kind}.txt"
            name = (source[0] + target[0]).upper()
            runs[name] = adapt(f"{kind}-{name}", model, listed, depth="head")
        show(kind, runs)


def shot_settings():
    """SHOT's other settings at --depth head, with webcam as the target unless said."""
    amazon, dslr, webcam = (OFFICE / name for name in ("amazon", "dslr", "webcam"))
    shot = {"plugin": "shot", "depth": "head"}
    model = head_model(amazon)
    several = adapt("multi", [head_model(dslr), head_model(webcam)], amazon, **shot)
    show("multi-source", {"D+W→A": several})
    partial = adapt("partial", model, OFFICE / "webcam_first10.txt", preset="partial-set", **shot)
    show("partial-set", {"first10": partial})
    known = [f for c in sorted((dslr / "images").iterdir())[:20] for f in sorted(c.iterdir())]
    result = adapt(
        "open", head_model(list_file("dslr-20.txt", known)), amazon, open_set=True, **shot
    )
    show("open-set, mean over 20 + 1 classes", {"D→A": result}, "mean_class_accuracy")
    taught = adapt("semi", model, webcam, shots=1, preset="semi-supervised", **shot)
    show("semi-supervised", {"1 shot": taught})
    outputs = WORK / "outputs.csv"
    sfda_engine.predict(model, webcam, probabilities=True, out=outputs, overwrite=True, quiet=True)
    show("black box", {"A→W": adapt("box", None, webcam, source_predictions=outputs, **shot)})


if __name__ == "__main__":
    WORK.mkdir(parents=True, exist_ok=True)
    for section in sys.argv[2:]:
        globals()[section]()
