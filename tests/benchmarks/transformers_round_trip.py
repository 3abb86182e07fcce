"""Transformers classifiers, fine-tuned on amazon, adapted to webcam, and served by that library.

SFDA_DATA=... python tests/benchmarks/transformers_round_trip.py WORK [MODEL...]
"""

import csv
import random
import sys
from pathlib import Path

import torch
from PIL import Image
from timing import data_folder, engine, timed
from transformers import AutoImageProcessor, AutoModelForImageClassification

WORK, OFFICE = Path(sys.argv[1]), data_folder() / "office31"
CLASSES = sorted(path.name for path in (OFFICE / "amazon/images").iterdir())
TRAINING_IMAGES, BATCH = 640, 8


def pixels(processor, files):
    return processor([Image.open(file).convert("RGB") for file in files], return_tensors="pt")


def fine_tune(name, folder):
    torch.manual_seed(0)
    files = random.Random(0).sample(sorted((OFFICE / "amazon").rglob("*.jpg")), TRAINING_IMAGES)
    processor = AutoImageProcessor.from_pretrained(name)
    model = AutoModelForImageClassification.from_pretrained(
        name, id2label=dict(enumerate(CLASSES)), ignore_mismatched_sizes=True
    ).train()
    head = {"params": model.classifier.parameters(), "lr": 3e-3}
    optimizer = torch.optim.AdamW([{"params": model.base_model.parameters()}, head], 5e-5)
    for start in range(0, len(files), BATCH):
        batch = files[start : start + BATCH]
        labels = torch.tensor([CLASSES.index(file.parent.name) for file in batch])
        model(**pixels(processor, batch), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


for name in sys.argv[2:] or ("microsoft/resnet-50", "google/vit-base-patch16-224"):
    given, run, out = (WORK / name / part for part in ("given", "run", "out"))
    if not given.exists():
        fine_tune(name, given)
    _, summary = engine("run", run, "--checkpoint", given, "--target", OFFICE / "webcam")
    timed("-m", "sfda_engine", "export", run, "--format", "state-dict", "--out", out)
    model = AutoModelForImageClassification.from_pretrained(out)
    processor, same = AutoImageProcessor.from_pretrained(out), 0
    rows = list(csv.DictReader((run / "predictions.csv").read_text().splitlines()))
    for row in rows:
        with torch.no_grad():
            logits = model(**pixels(processor, [OFFICE / "webcam" / row["path"]])).logits
        same += model.config.id2label[int(logits.argmax())] == row["label"]
    before, after = summary["accuracy_before"], summary["accuracy_after"]
    print(f"{name}: {before:.1f} → {after:.1f}; {same} of {len(rows)} labels as in predictions.csv")
