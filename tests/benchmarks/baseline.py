"""The usual research loop: SHOT in plain PyTorch, as its paper describes it.

float32, Pillow transforms for each image on every pass, a DataLoader, the default memory layout,
batch 64, and in each epoch a labelling pass and a scoring pass at batch 192. It shares no code with
the engine, and reads only the weights from an engine's model file, so that both start alike.
`--tuned` adds what a careful researcher would on a GPU: bfloat16, channels-last, cuDNN's search for
kernels, pinned batches and workers that last.

    python baseline.py MODEL_FILE TARGET --backbone lenet --epochs 1 --workers 0
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision import models, transforms


class Target(Dataset):
    """An npz file of grey images, or a list of `path label` lines."""

    def __init__(self, path, transform):
        self.transform = transform
        if path.suffix == ".npz":
            arrays = np.load(path)
            self.items = list(zip(arrays["images"], arrays["labels"].tolist(), strict=True))
        else:
            lines = (line.rsplit(" ", 1) for line in path.read_text().splitlines())
            self.items = [(path.parent / name, int(label)) for name, label in lines]

    def __len__(self):
        return len(self.items)

    def __getitem__(self, row):
        item, label = self.items[row]
        image = Image.open(item).convert("RGB") if isinstance(item, Path) else Image.fromarray(item)
        return self.transform(image), label, row


def build(backbone_name, weights):
    if backbone_name == "lenet":
        first = nn.Sequential(nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.ReLU())
        second = nn.Sequential(nn.Conv2d(20, 50, 5), nn.Dropout2d(), nn.MaxPool2d(2), nn.ReLU())
        backbone, extra = nn.Sequential(first, second, nn.Flatten()), [nn.Dropout()]
    else:
        backbone, extra = models.get_model(backbone_name), []
        backbone.fc = nn.Identity()
    width, classes = weights["0.neck.0.weight"].shape[1], len(weights["0.classifier.0.bias"])
    neck = nn.Sequential(nn.Linear(width, 256), nn.BatchNorm1d(256), *extra)
    classifier = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(256, classes)))
    model = nn.ModuleDict({"backbone": backbone, "neck": neck, "classifier": classifier})
    nn.ModuleList([model]).load_state_dict(weights)
    return model


def pipelines(backbone_name):
    """The transforms for training and for evaluation."""
    if backbone_name == "lenet":
        steps = [transforms.Resize(28), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
        return transforms.Compose(steps), transforms.Compose(steps)
    resize = transforms.Resize((256, 256))
    finish = [
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    random = [transforms.RandomCrop(224), transforms.RandomHorizontalFlip()]
    return (
        transforms.Compose([resize, *random, *finish]),
        transforms.Compose([resize, transforms.CenterCrop(224), *finish]),
    )


def features_of(model, images):
    images = images.to(model.device, non_blocking=model.tuned, memory_format=model.layout)
    with torch.autocast(model.device, torch.bfloat16, model.tuned):
        encoded = model.backbone(images)
    return model.neck(encoded.float())


@torch.no_grad()
def whole_pass(model, loader):
    model.eval()
    features, labels = [], []
    for images, truth, _ in loader:
        features.append(features_of(model, images))
        labels.append(truth)
    features = torch.cat(features)
    return features, model.classifier(features).softmax(dim=1), torch.cat(labels)


def pseudo_labels(features, probabilities):
    units = F.normalize(F.pad(features, (0, 1), value=1))
    weights = probabilities
    for _ in range(2):
        present = weights.argmax(dim=1).unique()
        centres = weights.T @ units / (1e-8 + weights.sum(dim=0))[:, None]
        labels = present[(units @ F.normalize(centres[present]).T).argmax(dim=1)]
        weights = F.one_hot(labels, probabilities.shape[1]).float()
    return labels


def shot_loss(logits, labels):
    p = logits.softmax(dim=1)
    mean = p.mean(dim=0)
    entropy = -(p * torch.log(p + 1e-5)).sum(dim=1).mean()
    return entropy + (mean * torch.log(mean + 1e-5)).sum() + 0.3 * F.cross_entropy(logits, labels)


def adapt(model, train, test, epochs, backbone_rate):
    model.classifier.requires_grad_(False)
    rates = (0.01 * backbone_rate, 0.01)
    groups = [{"params": part.parameters()} for part in (model.backbone, model.neck)]
    optimizer = torch.optim.SGD(groups, lr=0.01, momentum=0.9, weight_decay=1e-3, nesterov=True)
    step, total = 0, epochs * len(train)
    for _ in range(epochs):
        labels = pseudo_labels(*whole_pass(model, test)[:2])
        model.train()
        for images, _, rows in train:
            step += 1
            if len(images) == 1:
                continue
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * (1 + 10 * step / total) ** -0.75
            rows = rows.to(model.device, non_blocking=model.tuned)
            loss = shot_loss(model.classifier(features_of(model, images)), labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        _, probabilities, truth = whole_pass(model, test)
    return 100 * (probabilities.argmax(dim=1).cpu() == truth).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--backbone", required=True)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tuned", action="store_true")
    args = parser.parse_args()
    torch.manual_seed(0)
    model = build(args.backbone, load_file(args.model))
    model.device, model.tuned = args.device, args.tuned
    model.layout = torch.channels_last if args.tuned else torch.contiguous_format
    model.to(args.device, memory_format=model.layout)
    torch.backends.cudnn.benchmark = args.tuned
    loading = {"num_workers": args.workers, "pin_memory": args.tuned}
    loading["persistent_workers"] = args.tuned and args.workers > 0
    training, evaluation = pipelines(args.backbone)
    started = time.perf_counter()
    train = DataLoader(Target(args.target, training), 64, shuffle=True, **loading)
    test = DataLoader(Target(args.target, evaluation), 192, **loading)
    accuracy = adapt(model, train, test, args.epochs, 1 if args.backbone == "lenet" else 0.1)
    print(json.dumps({"seconds": time.perf_counter() - started, "accuracy": accuracy}))


if __name__ == "__main__":
    main()
