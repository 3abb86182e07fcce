"""The default run on Office-31 A→W, as a whole process with a cold cache, beside 15 epochs of
baseline.py (one epoch timed on a quarter of the images, times 60).

    SFDA_DATA=... python tests/benchmarks/auto_against_baseline.py [WORKERS...]
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from timing import data_folder, engine, timed

with tempfile.TemporaryDirectory() as folder:
    work, office = Path(folder), data_folder() / "office31"
    os.environ["SFDA_CACHE"] = str(work / "cache")
    whole, summary = engine(
        "run", work / "whole", "--source", office / "amazon", "--target", office / "webcam"
    )
    model = work / "whole/source.safetensors"
    os.environ["SFDA_CACHE"] = str(work / "another cache")
    adapting, _ = engine(
        "run", work / "adapting", "--checkpoint", model, "--target", office / "webcam"
    )

    classes = sorted((office / "webcam/images").iterdir())
    lines = [f"{path} {i}" for i, each in enumerate(classes) for path in sorted(each.iterdir())]
    (work / "target.txt").write_text("\n".join(lines[::4]))
    script = [
        Path(__file__).with_name("baseline.py"),
        model,
        work / "target.txt",
        "--backbone",
        "resnet50",
    ]
    epochs = [
        json.loads(timed(*script, "--workers", n).output)["seconds"] for n in sys.argv[1:] or (0, 4)
    ]

baseline = 15 * 4 * min(epochs)
print(f"baseline, 15 epochs: {baseline:.0f} s. auto reaches {summary['accuracy_after']:.1f}%.")
for title, process in (("from the source model", adapting), ("training that too", whole)):
    print(f"auto, {title}: {process.seconds:.0f} s, {baseline / process.seconds:.0f}×")
