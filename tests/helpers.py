import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import safetensors.torch
import torch
from PIL import Image

from sfda_engine.plugin.discovery import installed
from sfda_engine.testing import toy

BUILT_IN = [n for n, found in installed().items() if found.distribution.startswith("sfda-engine ")]
ROOT = Path(__file__).parent.parent
NAMES = ["across", "down", "slant"]
BRIEF = {"backbone": "lenet-bn", "image_size": 16, "epochs": 2, "set": {"source.epochs": 2}}
"""A benchmark's options, for runs of a moment."""


def weights(run):
    return safetensors.torch.load_file(Path(getattr(run, "folder", run), "model.safetensors"))


def changed(first, second):
    """The names of the tensors that differ."""
    assert first.keys() == second.keys()
    return {key for key in first if not torch.equal(first[key], second[key])}


def history(run):
    lines = Path(getattr(run, "folder", run), "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def scores(table):
    return {line.title: line.scores for line in table.lines}


def blocks(page, language="sh"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def close(actual, expected, tolerance=1e-5):
    actual = torch.as_tensor(actual).detach()
    expected = torch.as_tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def shaken(model):
    """Fresh networks have zeros and ones that would hide a tensor that failed to load."""
    torch.manual_seed(0)
    for name, value in model.state_dict().items():
        if value.is_floating_point():
            noise = torch.rand_like(value)
            value += 0.1 * noise if "running_var" in name else 0.02 * (noise - 0.5)
    return model.eval()


@torch.no_grad()
def responsive(model, size=64):
    """With its default statistics, a fresh network gives every image the same outputs."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    model.train()(torch.randn(8, 3, size, size) * torch.rand(8, 3, 1, 1) + torch.randn(8, 3, 1, 1))
    return model.eval()


def flip_a_byte(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 0x55
    path.write_bytes(content)


def logits_of(*rows):
    return torch.tensor(rows).log()


def image_tree(folder, count=24, seed=0, shifted=False, names=NAMES):
    """Stripes as PNG files, in a sub-folder a class."""
    images, labels = toy.stripes(count, seed, shifted)
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / names[label] / f"{number:03}.png")
    return folder


def command(*arguments):
    return [sys.executable, "-m", "sfda_engine", *map(str, arguments)]


def cli(*arguments, cwd=None, **environment):
    environment = {**os.environ, **environment}
    return subprocess.run(
        command(*arguments), capture_output=True, text=True, cwd=cwd, env=environment
    )


def plugin_file(folder, body, name="mine", manifest=""):
    """A plugin file whose class has the methods in `body`."""
    path = folder / f"{name}.py"
    path.write_text(
        "import torch\nfrom sfda_engine import *\n"
        "class Plugin:\n    def __init__(self, settings):\n        self.memory = {}\n"
        + textwrap.indent(textwrap.dedent(body), "    ")
        + f"\nMANIFEST = Manifest(summary='For a test.', factory=Plugin, {manifest})\n"
    )
    return str(path)
