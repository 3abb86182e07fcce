"""Fitting a state dict to the library model that it came from, whatever was built around that."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from sfda_engine.errors import InputError, some
from sfda_engine.model import backbones
from sfda_engine.model.assembly import (
    Imported,
    ModelOptions,
    Parts,
    assembled,
    settled_preprocessing,
)
from sfda_engine.model.final_layers import cut_off, find_final_layers
from sfda_engine.model.formats.checkpoints import Checkpoint, bare
from sfda_engine.model.formats.replaced_heads import in_words, read_head
from sfda_engine.model.network import Architecture

_TRIAL_CLASSES = 11
"""No hidden layer is this wide, so it marks the tensors that depend on the classes."""
_AUXILIARY = re.compile(r"(AuxLogits|aux[12])\.")
"""Inception's and GoogLeNet's extra classifiers, which only their training uses."""


@dataclass(frozen=True)
class Blueprint:
    """A model that a library builds, and the fields of `Preprocessing` that it was served with."""

    name: str
    usual: Mapping[str, Any]
    arguments: Mapping[str, Any] = field(default_factory=dict)


def from_state_dict(
    checkpoint: Checkpoint, blueprints: Sequence[Blueprint], origin: str, options: ModelOptions
) -> Imported:
    """As the first of `blueprints` that it fits."""
    misfits = []
    for blueprint in blueprints:
        trial = _Trial(checkpoint, blueprint, origin, options)
        try:
            return trial.imported()
        except InputError as error:
            misfits.append((len(trial.inside), error))
    raise max(misfits, key=lambda misfit: misfit[0])[1]


class _Trial:
    """`inside` leads from names in the library's model to the checkpoint's keys. `outside` holds
    the keys that belong to none of its modules."""

    def __init__(
        self, checkpoint: Checkpoint, blueprint: Blueprint, origin: str, options: ModelOptions
    ) -> None:
        self._checkpoint, self._blueprint = checkpoint, blueprint
        self._origin, self._options, self._tensors = origin, options, checkpoint.tensors
        self.inside: dict[str, str] = {}
        self.outside: list[str] = []
        self._carried = list(checkpoint.bystanders)

    def imported(self) -> Imported:
        name, options = self._blueprint.name, self._options
        given = {**self._blueprint.arguments, **options.backbone_argument}
        usual = {**self._blueprint.usual, "channels": given.get("in_chans", 3)}
        preprocessing = settled_preprocessing(usual, options.images)
        arguments = backbones.usual_arguments(name, preprocessing) | given
        model = backbones.whole_model(name, {**arguments, "num_classes": _TRIAL_CLASSES})
        self._locate(model)
        if (channels := self._channels(model)) not in (None, preprocessing.channels):
            if channels != 1:
                raise InputError(
                    f"{self._origin} takes {channels} channels. Only 1 and 3 are read."
                )
            grey = replace(self._blueprint, arguments={**given, "in_chans": 1})
            return _Trial(self._checkpoint, grey, self._origin, options).imported()

        with backbones.taking(preprocessing):
            cut = find_final_layers(model, backbones.probe(preprocessing))
        if not cut:
            arguments["num_classes"] = self._class_count(model)
            model = backbones.whole_model(name, arguments)
        slot = self._replaced_module(model, cut)
        cut = (slot,) if slot else cut
        width = backbones.feature_width(cut_off(model, cut), preprocessing)
        parts = self._parts(cut, width if slot else None)
        arguments.setdefault("num_classes", 2)  # Any number builds the layers that are cut off.
        architecture = Architecture(backbone=name, arguments=arguments, width=width, cut=cut)
        network = assembled(model, architecture, self._tensors, parts, self._origin)
        return Imported(
            network,
            preprocessing,
            self._described(arguments, parts, width),
            self._checkpoint.classes(network.class_count),
        )

    def _locate(self, model: nn.Module) -> None:
        """Find the prefix under which most of the model's keys stand."""
        real = {bare(name): name for name in model.state_dict()}
        names, children = list(real), [name for name, _ in model.named_children()]
        keys = {bare(key): key for key in self._checkpoint.model_keys}
        # nn.Sequential(*model.children()) numbers them.
        spellings = [{}, {child: str(number) for number, child in enumerate(children)}]
        trials = []
        for spelling in spellings:
            spelt = [_respelt(name, spelling) for name in names]
            anchors = (spelt[0], spelt[len(spelt) // 2])
            prefixes = {
                k.removesuffix(a) for k in keys for a in anchors if f".{k}".endswith(f".{a}")
            }
            trials += [(sum(p + n in keys for n in spelt), p, spelling) for p in sorted(prefixes)]
        most, prefix, spelling = max(trials, key=lambda trial: trial[0], default=(0, "", {}))
        if most < len(names) / 4:
            raise InputError(
                f"{self._origin} is not a {backbones.family(self._blueprint.name)}: it has keys "
                f"such as {some(keys, 3)}, not {some(names, 3)}. Check --backbone, or pass the "
                "nn.Module to sfda_engine.adapt."
            )
        if rivals := [other for count, other, _ in trials if count == most and other != prefix]:
            raise InputError(
                f"{self._origin} holds several networks, under {some([prefix, *rivals])}. Save the "
                "one to adapt alone."
            )
        own, back = {*children, *names}, {number: child for child, number in spelling.items()}
        for key, given in keys.items():
            name = _respelt(key.removeprefix(prefix), back) if key.startswith(prefix) else ""
            if name.partition(".")[0] in own:
                self.inside[real.get(name, name)] = given
            else:
                (self._carried if _AUXILIARY.match(name) else self.outside).append(given)

    def _channels(self, model: nn.Module) -> int | None:
        """What the file's first convolution takes, if not what the library's does. Some, as in
        TResNet, take several values for each channel."""
        name = f"{backbones.first_convolution(model)}.weight"
        if name not in self.inside or (given := self._tensors[self.inside[name]]).ndim != 4:
            return None
        return None if given.shape[1] == model.state_dict()[name].shape[1] else given.shape[1]

    def _class_count(self, model: nn.Module) -> int:
        sized = (k for k, v in model.state_dict().items() if v.shape[:1] == (_TRIAL_CLASSES,))
        found = (len(self._tensors[self.inside[name]]) for name in sized if name in self.inside)
        return next(found, _TRIAL_CLASSES)

    def _replaced_module(self, model: nn.Module, final: Sequence[str]) -> str | None:
        """Where the owner put a head of their own: at the final layer, or the Sequential of it."""
        expected = {k: v for k, v in model.state_dict().items() if "num_batches" not in k}
        misfits = [
            name
            for name in {*expected, *(name for name in self.inside if "num_batches" not in name)}
            if not (name in expected and name in self.inside and self._fits(name, expected[name]))
            and name not in (f"{path}.bias" for path in final)
        ]
        if len(final) != 1:
            return None
        parent = final[0].rpartition(".")[0]
        if isinstance(container := model.get_submodule(parent), nn.Sequential) and parent:
            hidden = sum(isinstance(layer, nn.Linear) for layer in container) > 1
            beside = [name for name in misfits if not name.startswith(f"{final[0]}.")]
            if any(name.startswith(f"{parent}.") for name in beside) or (
                hidden and self._options.head_activation and not (misfits or self.outside)
            ):
                return parent
        return final[0] if self.outside or any(_within(n, final) for n in misfits) else None

    def _fits(self, name: str, expected: Tensor) -> bool:
        shape = self._tensors[self.inside[name]].shape
        free = expected.shape[:1] == (_TRIAL_CLASSES,)
        return len(shape) == expected.ndim and shape[free:] == expected.shape[free:]

    def _parts(self, cut: Sequence[str], replaced_width: int | None) -> Parts:
        keys = {key: f"backbone.{n}" for n, key in self.inside.items() if not _within(n, cut)}
        inner = [key for key in self.inside.values() if key not in keys]
        activation = self._options.head_activation
        if replaced_width:
            within, beside = (
                {key: self._tensors[key] for key in each} for each in (inner, self.outside)
            )
            parts = read_head(within, beside, replaced_width, activation, self._origin)
        else:
            parts = Parts({}, [self.inside.get(f"{path}.weight", "") for path in cut])
            layers = {f"{key[:-6]}{tensor}" for key in parts.final for tensor in ("weight", "bias")}
            if "" in parts.final or (strays := [*self.outside, *sorted({*inner} - layers)]):
                what = f"lacks {some(cut)}" if "" in parts.final else f"also has {some(strays)}"
                raise InputError(
                    f"{self._origin} {what}, and this network's head cannot be swapped from a "
                    "file. Pass the nn.Module to sfda_engine.adapt."
                )
        if activation and not any(layer.kind == "linear" for layer in parts.neck):
            raise InputError(f"--head-activation: {self._origin} has no hidden layer of its own.")
        carried = [*self._carried, *parts.carried]
        return replace(parts, keys=keys | parts.keys, carried=carried, twins=self._checkpoint.twins)

    def _described(self, arguments: Mapping[str, Any], parts: Parts, width: int) -> str:
        entry = f" (its entry {self._checkpoint.entry})" if self._checkpoint.entry else ""
        plain = ("num_classes", "img_size", "image_size", "in_chans", "aux_logits", "init_weights")
        notes = [f"{key}={value}" for key, value in arguments.items() if key not in plain]
        if parts.neck:
            assumed = "" if self._options.head_activation else "; --head-activation changes that"
            notes.append(f"with a head of {in_words(parts.neck, width)}{assumed}")
        return ", ".join([f"{self._blueprint.name} from {self._origin}{entry}", *notes])


def _respelt(name: str, children: Mapping[str, str]) -> str:
    child, dot, rest = name.partition(".")
    return children.get(child, child) + dot + rest


def _within(name: str, paths: Sequence[str]) -> bool:
    return any(name.startswith(f"{path}.") for path in paths)
