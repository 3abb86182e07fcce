"""A plain DataLoader loop: plain_predict.py RUN FOLDER WORKERS prints each image's class index."""

import json
import sys
from pathlib import Path

import torch
from baseline import build, pipelines
from PIL import Image
from safetensors.torch import load_file
from torch.utils.data import DataLoader

model = build("resnet18", load_file(Path(sys.argv[1], "model.safetensors"))).eval()
_, transform = pipelines("resnet18")


def batch(paths):
    return torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])


files = sorted(Path(sys.argv[2]).iterdir())
with torch.no_grad():
    loader = DataLoader(files, 32, num_workers=int(sys.argv[3]), collate_fn=batch)
    logits = [model.classifier(model.neck(model.backbone(images))) for images in loader]
print(json.dumps(torch.cat(logits).argmax(dim=1).tolist()))
