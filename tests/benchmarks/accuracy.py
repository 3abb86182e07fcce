"""Accuracy where `sfda-engine benchmark` has no suite: odd targets, users' models, SHOT's settings.

    SFDA_DATA=... python tests/benchmarks/accuracy.py WORK_FOLDER SECTION...

The sections are the functions under "Sections" below. Finished runs in WORK_FOLDER are reused.
"""

import csv
import random
import shutil
import sys
from itertools import permutations
from pathlib import Path
from statistics import fmean

import timm
import torch
from PIL import Image
from timing import data_folder
from torch.nn import functional as F

import sfda_engine
from sfda_engine.data.classes import classes_of, match_labels
from sfda_engine.data.image_cache import ImageCache
from sfda_engine.data.sources import open_images
from sfda_engine.model.assembly import ModelOptions
from sfda_engine.model.formats import import_network
from sfda_engine.model.runtime import Runtime
from sfda_engine.progress import Reporter

WORK, DATA = Path(sys.argv[1]), data_folder()
OFFICE = DATA / "office31"
TASKS = list(permutations(("amazon", "dslr", "webcam"), 2))
SEEDS = range(3)


def finished(function, name, *arguments, **options):
    out = WORK / name
    if not (out / "summary.json").exists():
        shutil.rmtree(out, ignore_errors=True)
        function(*arguments, out=out, quiet=True, report=False, **options)
        if function is sfda_engine.adapt and not name.startswith("kept"):
            (out / "model.safetensors").unlink()
    return sfda_engine.Result.load(out)


def adapt(name, checkpoint, target, **options):
    return finished(sfda_engine.adapt, name, checkpoint, target, **options)


def head_model(source, seed=0, **options):
    name = f"source-{source.name}-{seed}-{options.get('backbone', 'resnet50')}"
    return finished(
        sfda_engine.train_source, name, source, depth="head", seed=seed, **options
    ).folder


def linear_model(source, seed):
    """A plain ResNet-50 state dict, as a user would have: only `fc` is trained, by SGD."""
    path, images = WORK / f"linear-{source.name}-{seed}.pt", open_images(source)
    classes = classes_of(images)
    if not path.exists():
        torch.manual_seed(seed)
        model = timm.create_model("resnet50.tv_in1k", pretrained=True, num_classes=len(classes))
        torch.save(model.state_dict(), path.with_suffix(".new"))
        imported = import_network(str(path.with_suffix(".new")), ModelOptions("resnet50"))
        runtime = Runtime.choose("cpu", "float32", imported.preprocessing)
        runtime.place(imported.network)
        cache = ImageCache(images, imported.preprocessing, Reporter(quiet=True))
        features, labels = (
            cache.features(runtime.encoder(imported.network)),
            match_labels(images, classes),
        )
        optimizer = torch.optim.SGD(model.fc.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)
        for _ in range(30):
            for rows in torch.randperm(len(labels)).split(64):
                optimizer.zero_grad()
                F.cross_entropy(model.fc(features[rows]), labels[rows]).backward()
                optimizer.step()
        torch.save(model.state_dict(), path.with_suffix(".new"))
        path.with_suffix(".new").rename(path)
    return path, classes


def list_file(name, files):
    (WORK / name).write_text("".join(f"{file} {file.parent.name}\n" for file in files))
    return WORK / name


def show(title, runs, score="accuracy"):
    """`runs` holds each task's results, one a seed."""
    pairs = {
        task: [
            fmean(getattr(r, f"{score}_{when}") for r in results) for when in ("before", "after")
        ]
        for task, results in runs.items()
    }
    means = [fmean(pair[side] for pair in pairs.values()) for side in (0, 1)]
    results = [result for each in runs.values() for result in each]
    worst = min(r.accuracy_after - r.accuracy_before for r in results)
    tasks = ", ".join(f"{task} {before:.1f}→{after:.1f}" for task, (before, after) in pairs.items())
    verdicts = {v: sum(r.verdict == v for r in results) for v in {r.verdict for r in results}}
    print(
        f"{title}: {means[0]:.1f}→{means[1]:.1f} ({tasks}); worst run {worst:+.1f}; {verdicts}",
        flush=True,
    )


def six_tasks(title, run):
    show(
        title,
        {
            (s[0] + t[0]).upper(): [run(f"{title}-{s}-{t}-{n}", s, t, n) for n in SEEDS]
            for s, t in TASKS
        },
    )


# Sections


def whole():
    """With no --depth, to show which depth `auto` picks."""
    runs = {
        (s[0] + t[0]).upper(): [adapt(f"auto-{s}-{t}", head_model(OFFICE / s), OFFICE / t)]
        for s, t in TASKS
    }
    show("auto, seed 0", runs)


def skewed():
    for kind in ("first10", "longtail"):
        for plugin in ("auto", "shot"):

            def run(name, source, target, seed, kind=kind, plugin=plugin):
                depth = None if (plugin, seed) == ("auto", 0) else "head"
                model, listed = head_model(OFFICE / source, seed), OFFICE / f"{target}_{kind}.txt"
                return adapt(name, model, listed, plugin=plugin, seed=seed, depth=depth)

            six_tasks(f"{plugin}-{kind}", run)


def linear():
    def run(name, source, target, seed):
        path, classes = linear_model(OFFICE / source, seed)
        depth = None if seed == 0 else "head"
        return adapt(
            name,
            path,
            OFFICE / target,
            backbone="resnet50",
            classes=classes,
            seed=seed,
            depth=depth,
        )

    six_tasks("auto-linear", run)


def deploy():
    """A plain model and a flat folder, to a state dict that plain timm code serves."""
    (path, classes), flat = linear_model(OFFICE / "amazon", 0), WORK / "flat"
    flat.mkdir(exist_ok=True)
    truth = {}
    for number, file in enumerate(sorted((OFFICE / "webcam").rglob("*.jpg"))):
        truth[Path(shutil.copy(file, flat / f"{number * 7919 % 1009}.jpg")).name] = file.parent.name
    run = adapt("kept-deploy", path, flat, backbone="resnet50", classes=classes).folder
    sfda_engine.export(run, format="state-dict", out=WORK / "exported.pt", overwrite=True)
    with (run / "predictions.csv").open() as file:
        written = {row["path"]: row["label"] for row in csv.DictReader(file)}
    model = timm.create_model("resnet50.tv_in1k", num_classes=len(classes)).eval()
    model.load_state_dict(before := torch.load(path))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        batches = (
            torch.stack([transform(Image.open(flat / n)) for n in list(truth)[i : i + 8]])
            for i in range(0, len(truth), 8)
        )
        features = torch.cat(
            [model.forward_head(model.forward_features(b), pre_logits=True) for b in batches]
        )
        for title, state in (("before", before), ("after", torch.load(WORK / "exported.pt"))):
            assert all(state[key].equal(before[key]) for key in before if not key.startswith("fc."))
            model.load_state_dict(state, strict=True)
            labels = dict(
                zip(truth, (classes[i] for i in model.fc(features).argmax(dim=1)), strict=True)
            )
            print(f"{title}: {100 * fmean(labels[n] == truth[n] for n in truth):.1f}%")
    print(f"as in predictions.csv: {sum(labels[n] == written[n] for n in truth)} of {len(truth)}")


def unshifted():
    """Each domain is split in two at random: the source and the target."""
    runs = {}
    for folder in (OFFICE / "amazon", OFFICE / "webcam", DATA / "pacs/photo", DATA / "pacs/sketch"):
        files = sorted(folder.rglob("*.*g"))
        random.Random(0).shuffle(files)
        source, target = (
            list_file(f"{folder.name}-{half}.txt", files[half:1800:2]) for half in (0, 1)
        )
        model = head_model(source, backbone="resnet18")
        runs[folder.name] = [adapt(f"same-{folder.name}", model, target)]
    runs["amazon, its own training set"] = [
        adapt("same-trained", head_model(OFFICE / "amazon"), OFFICE / "amazon")
    ]
    show("auto, no shift", runs)


def hazards():
    """One-class targets, and a learning rate 100 times too high."""
    model, classes = head_model(OFFICE / "dslr"), sorted((OFFICE / "amazon/images").iterdir())
    for plugin in ("auto", "shot", "dipe"):
        options = {"plugin": plugin, "depth": None if plugin == "auto" else "head"}
        lists = {c.name: list_file(f"{c.name}.txt", sorted(c.iterdir())) for c in classes[1::10]}
        show(
            f"{plugin}, one class",
            {k: [adapt(f"one-{plugin}-{k}", model, v, **options)] for k, v in lists.items()},
        )
        fast = {"plugin": plugin, "depth": "head", "learning_rate": 0.1 if plugin == "auto" else 1}
        show(
            f"{plugin}, rate × 100",
            {
                (s[0] + t[0]).upper(): [
                    adapt(f"fast-{plugin}-{s}-{t}", head_model(OFFICE / s), OFFICE / t, **fast)
                ]
                for s, t in TASKS
            },
        )


def shot_settings():
    """SHOT's other settings at --depth head, with webcam as the target unless said."""
    amazon, dslr, webcam = (OFFICE / name for name in ("amazon", "dslr", "webcam"))
    shot = {"plugin": "shot", "depth": "head"}
    model = head_model(amazon)
    show(
        "multi-source",
        {"D+W→A": [adapt("multi", [head_model(dslr), head_model(webcam)], amazon, **shot)]},
    )
    show(
        "partial-set",
        {
            "first10": [
                adapt("partial", model, OFFICE / "webcam_first10.txt", preset="partial-set", **shot)
            ]
        },
    )
    known = [f for c in sorted((dslr / "images").iterdir())[:20] for f in sorted(c.iterdir())]
    result = adapt(
        "open", head_model(list_file("dslr-20.txt", known)), amazon, open_set=True, **shot
    )
    show("open-set, mean over 20 + 1 classes", {"D→A": [result]}, "mean_class_accuracy")
    show(
        "semi-supervised",
        {"1 shot": [adapt("semi", model, webcam, shots=1, preset="semi-supervised", **shot)]},
    )
    sfda_engine.predict(
        model, webcam, probabilities=True, out=WORK / "outputs.csv", overwrite=True, quiet=True
    )
    show(
        "black box",
        {"A→W": [adapt("box", None, webcam, source_predictions=WORK / "outputs.csv", **shot)]},
    )


if __name__ == "__main__":
    WORK.mkdir(parents=True, exist_ok=True)
    for section in sys.argv[2:]:
        globals()[section]()
