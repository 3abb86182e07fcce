"""Giving an adapted model back in a form that serving code can load."""

import contextlib
import io
import logging
import os
import tomllib
import warnings
from importlib.util import find_spec
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from sfda_engine.errors import InputError, unknown
from sfda_engine.files import Output, read_text
from sfda_engine.model import backbones
from sfda_engine.model.final_layers import find_final_layers
from sfda_engine.model.formats import transformers_models
from sfda_engine.model.formats.checkpoints import FOLDER_WEIGHTS, SUFFIXES
from sfda_engine.model.network import Model, Network, load_weights
from sfda_engine.model.storage import (
    WORSE,
    Saved,
    describe,
    load_model,
    model_file,
    plain_tensors,
    read_saved,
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

    A model that came as a folder leaves as one. A run whose verdict is `worse` needs `force`.
    """
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    out, saved, inputs = Path(out).expanduser(), read_saved(model), _original_files(model)
    if out.suffix in (*SUFFIXES, ".onnx") and (out.suffix == ".onnx") != (format == "onnx"):
        raise InputError(f"--format {format} is no {out.suffix} file. Change one of the two.")
    if not force and saved.verdict == WORSE:
        raise InputError(
            f"the given labels show that {model} is worse than the model that it started from. "
            "Keep that one, or add --force to export this one all the same."
        )
    if format == "onnx":
        Output(out, overwrite, inputs).write(_onnx(load_model(model, module)))
        return out
    files = _state_dict_files(saved, out)
    if out not in files:
        if out.is_file():
            raise InputError(f"this model came as a folder and leaves as one, but {out} is a file.")
        out.mkdir(parents=True, exist_ok=True)
    for output in [Output(path, overwrite, inputs) for path in files]:
        output.write(files[output.path])
    return out


def _original_files(model: str | os.PathLike[str]) -> list[Path]:
    """The checkpoints that its run started from, which the next adaptation needs again."""
    with contextlib.suppress(InputError, ValueError):
        config = tomllib.loads(read_text(model_file(model).with_name("config.toml")))
        paths = [Path(each) for each in config.get("checkpoint", ())]
        return [file for path in paths for file in (path, *path.glob("*"))]
    return []


def _state_dict_files(saved: Saved, out: Path) -> dict[Path, bytes]:
    weights, architecture = plain_state_dict(saved), saved.architectures[0]
    texts = architecture.origin.files if architecture.origin else {}
    from_transformers = architecture.backbone.startswith(backbones.TRANSFORMERS)
    contents = {name: text.encode() for name, text in texts.items()}
    if any("/" in key for key in weights):
        parts: dict[str, dict[str, Tensor]] = {}
        for name, value in weights.items():
            file, _, key = name.rpartition("/")
            parts.setdefault(file, {})[key] = value
        contents |= {file: _serialised(tensors, file) for file, tensors in parts.items()}
    elif out.suffix in SUFFIXES or not (texts or from_transformers):
        return {out: _serialised(weights, out.name)}
    elif from_transformers:
        contents |= transformers_models.folder_contents(architecture, weights)
    else:
        contents[FOLDER_WEIGHTS[0]] = _serialised(weights, FOLDER_WEIGHTS[0])
    # A name in a model file must not lead out of the folder.
    return {out / Path(name).name: content for name, content in contents.items()}


def _serialised(tensors: dict[str, Tensor], name: str) -> bytes:
    if name.endswith(".safetensors"):
        return safetensors.torch.save({key: value.contiguous() for key, value in tensors.items()})
    buffer = io.BytesIO()
    torch.save(tensors, buffer)
    return buffer.getvalue()


def plain_state_dict(saved: Saved) -> dict[str, Tensor]:
    """The weights under the keys that they came with, or else those of a plain classifier."""
    (architecture, *others), state = saved.architectures, dict(saved.states[0])
    if others:
        raise InputError(
            f"this is an ensemble of {len(others) + 1} networks, and a state dict holds one. "
            "Use --format onnx, or export a member from the run's `members` folder."
        )
    origin = architecture.origin
    if origin and (
        not architecture.head.neck or any(k.startswith("neck.") for k in origin.keys.values())
    ):
        return origin.restored(state)
    if not architecture.head.is_affine:
        raise InputError(
            f"this model's head is not linear, so no plain {architecture.backbone} can hold it. "
            "Use --format onnx."
        )
    head = Network(nn.Identity(), architecture, len(saved.classes))
    head.load_state_dict({key: state.pop(key) for key in head.state_dict()})
    state |= _as_one_linear_layer(head)
    return origin.restored(state) if origin else _as_library_model(saved, state)


def _as_library_model(saved: Saved, state: dict[str, Tensor]) -> dict[str, Tensor]:
    architecture = saved.architectures[0]
    name = backbones.meanings(architecture.backbone)[0]
    model = backbones.whole_model(
        name, {**architecture.arguments, "num_classes": len(saved.classes)}
    )
    final, own = find_final_layers(model, backbones.probe(saved.preprocessing)), model.state_dict()
    state = {key.removeprefix("backbone."): value for key, value in state.items()}
    for tensor in ("weight", "bias"):
        if len(final) == 1 and (key := f"{final[0]}.{tensor}") in own:
            state[key] = state.pop(f"classifier.0.{tensor}")
            state[key] = state[key][:, :, None, None] if own[key].ndim == 4 else state[key]
    if {k: v.shape for k, v in state.items()} != {k: v.shape for k, v in own.items()}:
        raise InputError(
            f"a plain {name} has more of a head than one linear layer. Use --format onnx."
        )
    load_weights(model, state)
    return model.state_dict()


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
