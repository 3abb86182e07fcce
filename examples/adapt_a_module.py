"""Adapt an `nn.Module` from Python, and put the new weights back. Run make_sample.py first."""

import timm
import torch

import sfda_engine

model = timm.create_model("resnet18", num_classes=10)
model.load_state_dict(torch.load("sample/model.pt"))

result = sfda_engine.adapt(
    model,
    "sample/photos",
    classes="sample/classes.txt",
    eval="sample/labelled",
    image_size=32,
    crop=1.0,
    mean=0.5,
    std=0.5,
    depth=1,
)
model.load_state_dict(result.state_dict())
print(f"{result.verdict}: {result.accuracy_before:.0f}% before, {result.accuracy_after:.0f}% after")
