"""Write `sample/`: stand-ins for your own model and photos, to follow the tutorials with.

The images are scikit-learn's handwritten digits (Alpaydin and Kaynak, UCI). The "new site" has a
dim and noisy camera. The model is a ResNet-18, trained here in plain PyTorch on the "old site".
"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch.nn import functional as F

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
SAMPLE = Path("sample")


def save(images: torch.Tensor, labels: torch.Tensor | None, folder: Path) -> None:
    for row, image in enumerate(images):
        place = folder if labels is None else folder / NAMES[labels[row]]
        place.mkdir(parents=True, exist_ok=True)
        pixels = (255 * image[0].clamp(0, 1)).numpy().astype(np.uint8)
        Image.fromarray(pixels).save(place / f"{row:04}.png")


def train(images: torch.Tensor, labels: torch.Tensor) -> torch.nn.Module:
    model = timm.create_model("resnet18", num_classes=len(NAMES))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for _ in range(4):
        for rows in torch.randperm(len(images)).split(50):
            inputs = (images[rows].expand(-1, 3, -1, -1) - 0.5) / 0.5
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels[rows], label_smoothing=0.1).backward()
            optimizer.step()
    return model


@torch.no_grad()
def serve(model: torch.nn.Module, file: Path) -> torch.Tensor:
    """The probabilities that your serving code would give."""
    pixels = torch.from_numpy(np.array(Image.open(file).convert("RGB"))).permute(2, 0, 1)
    return model((pixels[None] / 255 - 0.5) / 0.5).softmax(dim=1)[0]


if SAMPLE.exists():
    print(f"{SAMPLE}/ is already there. Remove it to make it again.")
    sys.exit()
torch.manual_seed(0)
digits = load_digits()
order = torch.randperm(len(digits.target))
labels = torch.tensor(digits.target)[order]
small = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
clean = F.interpolate(small, 32, mode="bilinear")
dim = 0.15 + 0.45 * clean + 0.02 * torch.randn_like(clean)

save(dim[1000:1400], None, SAMPLE / "photos")
save(dim[1400:1480], labels[1400:1480], SAMPLE / "labelled")
save(clean[:500], labels[:500], SAMPLE / "domains/old")
save(dim[1000:1400], labels[1000:1400], SAMPLE / "domains/new")
(SAMPLE / "classes.txt").write_text("\n".join(NAMES) + "\n")
model = train(clean[:1000], labels[:1000]).eval()
torch.save(model.state_dict(), SAMPLE / "model.pt")
served = [
    ",".join([file.name, *(f"{each:.6f}" for each in serve(model, file))])
    for file in sorted((SAMPLE / "photos").iterdir())[:8]
]
(SAMPLE / "probabilities.csv").write_text("\n".join([",".join(["path", *NAMES]), *served]) + "\n")
print(f"Wrote {SAMPLE}/.")
