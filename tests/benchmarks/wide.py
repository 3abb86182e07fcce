"""Every command and method beside its floor: the time inside the network's own passes.

    SFDA_DATA=... python tests/benchmarks/wide.py [methods] [commands] [photos] [scale] [refresh]

With no names it runs them all. Each row has a cold feature cache.
"""

import csv
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from floor import NetworkClock
from PIL import Image
from timing import data_folder, timed

HERE = Path(__file__).parent
MANY_CLASSES = 345


def cold():
    os.environ["SFDA_CACHE"] = tempfile.mkdtemp(dir=WORK)


def listed(folder, count, name):
    """A list file of `count` images, spread over the classes."""
    files = sorted(folder.rglob("*.*g"))
    chosen = (files[i * len(files) // count] for i in range(count))
    (WORK / name).write_text("".join(f"{path} {path.parent.name}\n" for path in chosen))
    return WORK / name


def photo_model(backbone="resnet18"):
    import sfda_engine

    out, source = WORK / backbone, listed(data_folder() / "pacs/photo", 256, "source.txt")
    if not out.exists():
        sfda_engine.train_source(source, backbone=backbone, depth="head", out=out, quiet=True)
    return out, source


def command(title, *arguments):
    cold()
    process = timed(HERE / "floor.py", WORK / "floor", *arguments)
    floor = float((WORK / "floor").read_text())
    print(
        f"{title:44}{process.seconds:8.1f} s  floor {floor:6.1f} s  {process.peak_gb:5.2f} GB",
        flush=True,
    )
    return process


def methods():
    """Through the Python API: ResNet-18 at 224 px, 192 images, two epochs a stage."""
    import sfda_engine
    from sfda_engine.plugin.discovery import installed

    model, source = photo_model()
    target = listed(data_folder() / "pacs/sketch", 192, "target.txt")
    short = {"adapt.epochs": 2}
    special = {
        "auto": {"set": {"deepen.epochs": 2}},
        "ape": {
            "source": source,
            "shots": 1,
            "set": {"adapt.epochs": 1, "adapt.steps_per_epoch": 3},
        },
        "dwl": {"source": source, "set": {"adapt.epochs": 1, "adapt.steps_per_epoch": 5}},
        "colearn": {"guide": "resnet18"},
        "propagation": {"plugin": ["propagation", "self-training"]},
        "tensorboard": {"plugin": ["shot", "tensorboard"]},
        "rotation": {"set": {"adapt.epochs": 1, "rotation-warmup.epochs": 1}},
        "labeling-transfer": {"set": {"labeling-transfer.epochs": 2}},
        "shot++": {
            "set": {f"{s}.epochs": 1 for s in ("rotation-warmup", "adapt", "labeling-transfer")}
        },
        "bn-stats": {"set": {}},
        "source-only": {"set": {}},
    }
    print(f"{'':20}{'whole s':>8}{'floor s':>9}{'outside':>9}{'less set-up and reading':>25}")
    for name in installed():
        cold()
        options = {"plugin": name, "set": short, "out": WORK / f"m-{name}", **special.get(name, {})}
        with NetworkClock() as clock:
            started = time.perf_counter()
            seconds = sfda_engine.adapt(model, target, report=False, quiet=True, **options).seconds
            whole = time.perf_counter() - started
        working = seconds["total"] - seconds["setup"] - seconds["read"]
        inside = clock.since(started + seconds["setup"] + seconds["read"])
        print(
            f"{name:20}{whole:8.1f}{clock.since(0):9.1f}{1 - clock.since(0) / whole:9.0%}"
            f"{1 - inside / working:25.0%}",
            flush=True,
        )


def commands():
    """Through the CLI, on 256 photos."""
    import timm
    import torch

    model, source = photo_model()
    target = listed(data_folder() / "pacs/sketch", 256, "target.txt")
    for arguments in (["--help"], ["list-plugins"]):
        seconds = min(timed("-m", "sfda_engine", *arguments).seconds for _ in range(3))
        print(f"{arguments[0]:44}{seconds:8.2f} s")
    train = ["train-source", "--source", source, "--backbone", "resnet18", "--quiet"]
    command("train-source, 2 epochs", *train, "--epochs", 2, "--out", WORK / "trained")
    adapt = ["run", "--target", target, "--plugin", "shot", "--epochs", 2, "--quiet"]
    for depth in ("head", 1, "all"):
        command(
            f"run, shot, depth {depth}",
            *adapt,
            "--checkpoint",
            model,
            "--depth",
            depth,
            "--out",
            WORK / f"d-{depth}",
        )
    vit = "vit_tiny_patch16_224"
    torch.save(timm.create_model(vit, num_classes=7).state_dict(), WORK / "vit.pt")
    command(
        "run, shot, depth 2, ViT-Tiny",
        *adapt,
        "--checkpoint",
        WORK / "vit.pt",
        "--backbone",
        vit,
        "--depth",
        2,
        "--out",
        WORK / "vit",
    )
    command("predict", "predict", model, target, "--out", WORK / "p.csv")
    command("predict, ViT-Tiny", "predict", WORK / "vit", target, "--out", WORK / "v.csv")
    command("evaluate", "evaluate", model, target)
    for format in ("state-dict", "onnx"):
        command(f"export, {format}", "export", model, "--format", format, "--out", WORK / format)
    command("report", "report", WORK / "d-head", WORK / "d-all", "--out", WORK / "page.html")
    table = [
        "--suite",
        "pacs",
        "--data",
        data_folder() / "pacs",
        "--task",
        "P:S",
        "--depth",
        "head",
    ]
    command(
        "benchmark, 1,800 photos, 6 cells",
        "benchmark",
        *table,
        "--method",
        "shot",
        "--method",
        "auto",
        "--out",
        WORK / "table",
        "--quiet",
    )


def photos(count=250):
    """`predict` beside a plain loop, on real photos enlarged to 12-megapixel JPEGs."""
    import sfda_engine

    office, folder = data_folder() / "office31", WORK / "large"
    sfda_engine.train_source(
        office / "webcam", backbone="resnet18", depth="head", out=WORK / "w", quiet=True
    )
    folder.mkdir()
    files = sorted((office / "dslr").rglob("*.jpg"))

    def enlarge(number):
        with Image.open(files[number * len(files) // count]) as image:
            image.resize((4000, 3000), Image.Resampling.BILINEAR).save(
                folder / f"{number:03}.jpg", quality=92
            )

    with ThreadPoolExecutor() as pool:
        list(pool.map(enlarge, range(count)))
    ours = command(
        f"predict, {count} photos of 12 megapixels",
        "predict",
        WORK / "w",
        folder,
        "--out",
        WORK / "l.csv",
    )
    plain = min(
        (timed(HERE / "plain_predict.py", WORK / "w", folder, n) for n in (0, 4)),
        key=lambda p: p.seconds,
    )
    classes = sfda_engine.load_model(WORK / "w").classes
    with (WORK / "l.csv").open() as file:
        pairs = zip(csv.DictReader(file), json.loads(plain.output), strict=True)
        same = sum(row["label"] == classes[index] for row, index in pairs)
    print(
        f"plain loop {plain.seconds:.1f} s: {plain.seconds / ours.seconds:.2f}×, "
        f"same label {same}/{count}"
    )


def scale():
    """The default run on 10,000 and 100,000 files of 32 px, in 345 classes."""
    import timm
    import torch

    random = np.random.default_rng(0)
    patterns = random.uniform(40, 215, (MANY_CLASSES, 4, 4, 3)).repeat(8, axis=1).repeat(8, axis=2)

    def draw(label, noise):
        return (
            (patterns[label] + random.normal(0, noise, (32, 32, 3))).clip(0, 255).astype(np.uint8)
        )

    model = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=MANY_CLASSES).eval()
    with torch.no_grad():
        clean = torch.tensor(patterns, dtype=torch.float32).permute(0, 3, 1, 2) / 127.5 - 1
        features = model.forward_head(model.forward_features(clean), pre_logits=True)
        model.fc.weight.copy_(12 * torch.linalg.pinv(features, rtol=0.02).T)
        model.fc.bias.zero_()
    torch.save(model.state_dict(), WORK / "many.pt")
    for number in range(100_000):
        path = WORK / f"many/{number // 10_000}/{number % MANY_CLASSES}/{number}.bmp"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(draw(number % MANY_CLASSES, 45)).save(path)
    options = ["--checkpoint", WORK / "many.pt", "--backbone", "resnet18", "--image-size", 32]
    options += ["--crop", 1, "--mean", 0.5, "--std", 0.5, "--depth", "head", "--quiet"]
    for plugin in ("auto", "shot"):
        seconds = []
        for count in (10_000, 100_000):
            files = sorted((WORK / "many").glob("0/*/*" if count == 10_000 else "*/*/*"))
            (WORK / "many.txt").write_text("".join(f"{f} {f.parent.name}\n" for f in files))
            out = WORK / f"s-{plugin}-{count}"
            process = command(
                f"run, {plugin}, {count:,} files",
                "run",
                *options,
                "--plugin",
                plugin,
                "--target",
                WORK / "many.txt",
                "--out",
                out,
            )
            print("   ", json.loads((out / "summary.json").read_text())["verdict"])
            seconds.append(process.seconds)
        print(f"{plugin}: {seconds[1] / seconds[0]:.1f} times as long")


def refresh():
    """The peak memory of one round of pseudo-labels for 55,000 images, less their features'."""
    idle = timed(HERE / "refresh.py", "nothing").peak_gb
    for name in ("shot", "dipe", "propagation"):
        process = timed(HERE / "refresh.py", name)
        print(
            f"{name:14}{process.peak_gb - idle:5.2f} GB more, {float(process.output):5.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        WORK = Path(folder)
        for section in (refresh, commands, photos, scale, methods):
            if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
                print(f"\n{section.__doc__}", flush=True)
                cold()
                section()
