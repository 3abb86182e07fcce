"""Giving an adapted model back in a form that serving code can load."""

import contextlib
import io
import json
import logging
import os
import warnings
from importlib.util import find_spec
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from sfda_engine.errors import InputError, unknown
from sfda_engine.files import write_atomically
from sfda_engine.model.backbones import classifier_path
from sfda_engine.model.network import Model, Network
from sfda_engine.model.storage import (
    WORSE,
    architectures,
    check_output,
    describe,
    load_model,
    plain_tensors,
    read_metadata,
    read_model_file,
)

FORMATS = ("state-dict", "onnx")


def export(
    model: str | os.PathLike[str],
    *,
    format: str,
    out: str | os.PathLike[str],
    overwrite: bool = False,
    force: bool = False,
    module: nn.Module | None = None,
) -> Path:
    """Write a run's model to `out`, as `state-dict` or `onnx`. `module` is `load_model`'s.

    A run whose verdict is `worse` is refused without `force`.
    """
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if not force and read_metadata(model).get("verdict") == WORSE:
        raise InputError(
            f"the given labels show that {model} is worse than the model that it started from. "
            "Keep that one, or add --force to export this one all the same."
        )
    out = Path(out)
    if format == "onnx":
        check_output(out, overwrite)
        write_atomically(out, _onnx(load_model(model, module)))
        return out
    files: dict[Path, dict[str, Tensor]] = {}
    for name, value in plain_state_dict(model).items():
        file, _, key = name.rpartition("/")
        files.setdefault(out / file, {})[key] = value
    if out not in files:
        if out.is_file():
            raise InputError(f"this model came as a folder and leaves as one, but {out} is a file.")
        out.mkdir(parents=True, exist_ok=True)
    for path in files:
        check_output(path, overwrite)
    for path, tensors in files.items():
        write_atomically(path, _serialised(tensors, path))
    return out


def _serialised(tensors: dict[str, Tensor], path: Path) -> bytes:
    if path.suffix == ".safetensors":
        return safetensors.torch.save(tensors)
    buffer = io.BytesIO()
    torch.save(tensors, buffer)
    return buffer.getvalue()


def plain_state_dict(model: str | os.PathLike[str]) -> dict[str, Tensor]:
    """The weights under the keys that they came with, or else those of a plain classifier."""
    metadata, tensors = read_model_file(model)
    architecture, *others = architectures(metadata)
    if others:
        raise InputError(
            f"{model} is an ensemble of {len(others) + 1} networks, and a state dict holds one. "
            "Use --format onnx, or export a member from the run's `members` folder."
        )
    state = {key.removeprefix("0."): value for key, value in tensors.items()}
    origin = architecture.origin
    if origin is None or not any(key.startswith("neck.") for key in origin.keys.values()):
        if not architecture.head.is_affine:
            raise InputError(
                f"the head of {model} is not linear, so no plain {architecture.backbone} can hold "
                "it. Use --format onnx."
            )
        head = Network(nn.Identity(), architecture, len(json.loads(metadata["classes"])))
        head.load_state_dict({k: v for k, v in state.items() if not k.startswith("backbone.")})
        state = {key: value for key, value in state.items() if key.startswith("backbone.")}
        state |= _as_one_linear_layer(head)
    if origin is None:
        state = {key.removeprefix("backbone."): value for key, value in state.items()}
        for name in ("weight", "bias"):
            key = f"{classifier_path(architecture.backbone)}.{name}"
            state[key] = state.pop(f"classifier.0.{name}")
        return state
    counters = {key: torch.tensor(count) for key, count in origin.counters.items()}
    return counters | {theirs: state[ours] for theirs, ours in origin.keys.items()}


@torch.no_grad()
def _as_one_linear_layer(head: Network) -> dict[str, Tensor]:
    """An affine map is known by what it does to zero and to each unit vector."""
    width = head.architecture.width
    outputs = head.double().eval()(torch.eye(width + 1, width, dtype=torch.float64))
    layer = nn.Linear(width, head.class_count)
    layer.weight.copy_((outputs[:-1] - outputs[-1]).T)
    layer.bias.copy_(outputs[-1])
    return {f"classifier.0.{key}": value for key, value in plain_tensors(layer).items()}


def _onnx(model: Model) -> bytes:
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError("ONNX export needs the `onnx` extra. In a clone: pip install '.[onnx]'")
    import onnxruntime

    generator = torch.Generator().manual_seed(0)
    images = torch.randn(5, *model.preprocessing.input_shape, generator=generator)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        program = torch.onnx.export(
            model,
            (images[:2],),
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
        )
    assert program is not None
    program.model.metadata_props.update(describe(model))
    content = program.model_proto.SerializeToString()
    # Another batch size than the one traced, so that a batch fixed by mistake shows.
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {"images": images[2:].numpy()})
    with torch.no_grad():
        expected = model(images[2:])
    gap = (torch.from_numpy(logits) - expected).abs().max() / expected.abs().max().clamp_min(1)
    if not gap < 1e-3:
        raise RuntimeError(f"onnxruntime's logits differ from the model's by {gap:.1%}")
    return content
