"""The engine beside baseline.py, on the same recipe, model, images and threads.

    SFDA_DATA=... python tests/benchmarks/against_baseline.py lenet --rounds 3
    SFDA_DATA=... python tests/benchmarks/against_baseline.py resnet50 --precision auto float32
    SFDA_DATA=... python tests/benchmarks/against_baseline.py resnet50 --device cuda --tuned 16

`loop` is all the time from the loaded model to the last score, reading the images included.
`process` adds imports, the plan and the saved files.
"""

import argparse
import json
import tempfile
from itertools import product
from pathlib import Path
from statistics import median

from timing import data_folder, engine, timed


def task(backbone, work, images):
    """The options that train the source model, the target, and the default number of epochs."""
    data = data_folder()
    if backbone == "lenet":
        source = ["--source", data / "digits/mnist_test.npz", "--epochs", 3]
        return source, data / "digits/usps_train.npz", 15
    folders = sorted((data / "office31/webcam/images").iterdir())
    lines = [f"{path} {i}" for i, folder in enumerate(folders) for path in sorted(folder.iterdir())]
    target = work / "target.txt"
    target.write_text("\n".join(lines[i * len(lines) // images] for i in range(images)))
    return ["--source", data / "office31/dslr", "--depth", "head"], target, 3


def one_round(args, model, target, shared, work):
    """By row: the loop's seconds, the process's, its peak and its score."""
    rows = {}
    baselines = {f"baseline, {n} workers": ["--workers", n] for n in args.workers}
    if args.tuned:
        baselines[f"tuned, {args.tuned} workers"] = ["--workers", args.tuned, "--tuned"]
    for name, options in baselines.items():
        process = timed(Path(__file__).with_name("baseline.py"), model, target, *shared, *options)
        found = json.loads(process.output)
        rows[name] = found["seconds"], process.seconds, process.peak_gb, found["accuracy"]
    for precision, plugin in product(args.precision, ("shot", "dipe")):
        options = ["--checkpoint", model, "--target", target]
        options += ["--plugin", plugin, "--precision", precision, *shared]
        process, summary = engine("run", work / f"{plugin}-{precision}", *options)
        loop = sum(summary["seconds"][step] for step in ("read", "scoring", "adapt"))
        figures = loop, process.seconds, process.peak_gb, summary["accuracy_after"]
        rows[f"{plugin}, {precision}"] = figures
    return rows


def show(rounds):
    """Medians over the rounds. Each ratio is to the fastest plain baseline of the same round."""
    best = [min(row for name, row in each.items() if "baseline" in name) for each in rounds]
    print(f"{'':22}{'loop s':>8}{'process s':>11}{'peak GB':>9}{'score':>7}  ratios: loop, process")
    for name in rounds[0]:
        rows = [each[name] for each in rounds]
        loop, process, peak, score = map(median, zip(*rows, strict=True))
        loops, wholes = ([b[i] / r[i] for b, r in zip(best, rows, strict=True)] for i in (0, 1))
        print(
            f"{name:22}{loop:8.1f}{process:11.1f}{peak:9.2f}{score:7.1f}  {median(loops):.2f} "
            f"({min(loops):.2f} to {max(loops):.2f}), {median(wholes):.2f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backbone", choices=["lenet", "resnet18", "resnet50"])
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--images", type=int, default=256)
    parser.add_argument("--precision", nargs="+", default=["auto"])
    parser.add_argument("--workers", nargs="+", default=[0, 4])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tuned", metavar="WORKERS", help="add the tuned baseline")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        source, target, epochs = task(args.backbone, work, args.images)
        shared = ["--backbone", args.backbone, "--epochs", args.epochs or epochs]
        shared += ["--device", args.device]
        engine("train-source", work / "source", "--backbone", args.backbone, *source)
        model = work / "source/model.safetensors"
        show([one_round(args, model, target, shared, work / str(n)) for n in range(args.rounds)])


if __name__ == "__main__":
    main()
