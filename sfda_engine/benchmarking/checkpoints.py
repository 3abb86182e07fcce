"""`--checkpoint`: source models that were trained elsewhere."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from sfda_engine.api.inference import opened_model
from sfda_engine.benchmarking.study import FOR_MODELS, Study
from sfda_engine.errors import InputError, some
from sfda_engine.progress import Reporter


@dataclass(frozen=True)
class Checkpoint:
    """`options` give a run this model, with these `classes`."""

    path: str
    classes: list[str]
    options: dict[str, Any]


def find_checkpoints(
    study: Study, sources: Collection[str], classes: list[str]
) -> dict[str, Checkpoint]:
    """By source domain, from `DOMAIN=MODEL`, or a bare `MODEL` if there is one such domain.

    A model that names no classes is taken to have the data's, in their order.
    """
    options = {name: study.options[name] for name in FOR_MODELS if name in study.options}
    if not study.checkpoint:
        for name in options.keys() & {"classes", "weights", "head_activation", "backbone_argument"}:
            raise InputError(f"--{name.replace('_', '-')} describes a --checkpoint. Give one.")
        return {}
    pairs = [text.partition("=") for text in study.checkpoint]
    paths = {domain: path for domain, _, path in pairs if path}
    if len(sources) == len(pairs) == 1 and not paths.keys() & sources:
        paths = dict.fromkeys(sources, study.checkpoint[0])
    if lacking := [source for source in sources if source not in paths]:
        raise InputError(
            f"no --checkpoint is given for {some(lacking)}. Write --checkpoint {lacking[0]}=MODEL "
            "for each source domain, or choose tasks of one source with --task."
        )
    found = {}
    for source, path in paths.items():
        for_reading = {name: value for name, value in options.items() if name != "flip"}
        own = opened_model(path, for_reading, Reporter(quiet=True)).classes
        numbered = own == [str(index) for index in range(len(own))] and "classes" not in options
        named = {"classes": classes} if numbered and own != classes else {}
        found[source] = Checkpoint(
            path, named.get("classes", own), {"checkpoint": path, **options, **named}
        )
    return found
