"""The engine beside baseline.py, on the same recipe, model, images and threads.

    SFDA_DATA=... python tests/benchmarks/against_baseline.py lenet
    SFDA_DATA=... python tests/benchmarks/against_baseline.py resnet50 --precision auto float32

`loop` is all the time from the loaded model to the last score, reading the images included.
`process` adds imports, the plan and the saved files.
"""

import argparse
import json
import tempfile
from pathlib import Path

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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backbone", choices=["lenet", "resnet18", "resnet50"])
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--images", type=int, default=256)
    parser.add_argument("--precision", nargs="+", default=["auto"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        source, target, epochs = task(args.backbone, work, args.images)
        shared = ["--backbone", args.backbone, "--epochs", args.epochs or epochs]
        engine("train-source", work / "source", "--backbone", args.backbone, *source)
        model = work / "source/model.safetensors"

        rows = {}
        for workers in (0, 4):
            script = Path(__file__).with_name("baseline.py")
            process = timed(script, model, target, *shared, "--workers", workers)
            found = json.loads(process.output)
            rows[f"baseline, {workers} workers"] = found["seconds"], process, found["accuracy"]
        best_loop, best, _ = min(rows.values(), key=lambda row: row[0])
        stages = {}
        for precision in args.precision:
            for plugin in ("shot", "dipe"):
                options = ["--checkpoint", model, "--target", target, "--device", "cpu"]
                options += ["--plugin", plugin, "--precision", precision, *shared]
                process, summary = engine("run", work / f"{plugin}-{precision}", *options)
                seconds = summary["seconds"]
                loop = seconds["read"] + seconds["scoring"] + seconds["adapt"]
                rows[f"{plugin}, {precision}"] = loop, process, summary["accuracy_after"]
                stages[plugin, precision] = seconds["adapt"]

    print(
        f"{'':22}{'loop s':>8}{'ratio':>7}{'process s':>11}{'ratio':>7}{'peak GB':>9}{'score':>7}"
    )
    for name, (loop, process, accuracy) in rows.items():
        print(
            f"{name:22}{loop:8.1f}{best_loop / loop:7.2f}{process.seconds:11.1f}"
            f"{best.seconds / process.seconds:7.2f}{process.peak_gb:9.2f}{accuracy:7.1f}"
        )
    for precision in args.precision:
        ratio = stages["dipe", precision] / stages["shot", precision]
        print(f"dipe's stage over shot's, {precision}: {ratio:.3f}")


if __name__ == "__main__":
    main()
