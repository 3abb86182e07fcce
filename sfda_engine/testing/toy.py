"""A tiny domain shift, made on the spot: three kinds of stripes, dim and noisy in the target."""

from pathlib import Path

import numpy as np

CLASSES = 3
_SIDE = 16


def stripes(count: int, seed: int, shifted: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """uint8 (count, 16, 16) images, and their (count,) labels."""
    random = np.random.default_rng(seed)
    labels = np.arange(count) % CLASSES
    y, x = np.mgrid[:_SIDE, :_SIDE]
    waves = np.stack([x, y, x + y])[labels] + random.uniform(0, 1.5, (count, 1, 1))
    images = 0.5 + 0.3 * np.sin(waves) + random.normal(0, 0.15, waves.shape)
    if shifted:
        images = 0.5 * images + 0.02 * x + random.normal(0, 0.17, waves.shape)
    return (255 * images.clip(0, 1)).astype(np.uint8), labels


def save(path: Path, images: np.ndarray, labels: np.ndarray | None = None) -> Path:
    arrays: dict = {"images": images} if labels is None else {"images": images, "labels": labels}
    np.savez(path, **arrays)
    return path
