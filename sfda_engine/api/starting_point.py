"""The network that a run starts from, and the names of its classes."""

from sfda_engine.api.options import DEFAULT_BACKBONE, IMAGE_OPTIONS, Options
from sfda_engine.data.class_lists import read_classes
from sfda_engine.data.classes import UNKNOWN, classes_of
from sfda_engine.data.images import Images
from sfda_engine.errors import InputError, some
from sfda_engine.model.assembly import Imported, ModelOptions
from sfda_engine.model.formats import import_network, new_network


def starting_point(
    options: Options,
    checkpoint: str | None,
    source: Images | None = None,
    classes: list[str] | None = None,
) -> tuple[Imported, list[str]]:
    """`classes` are those of `--source-predictions`."""
    config = options.config
    chosen = ModelOptions(
        config.backbone,
        config.model_dump(include=set(IMAGE_OPTIONS), exclude_none=True),
        config.backbone_argument or {},
        config.weights,
        config.head_activation,
    )
    named = read_classes(config.classes) if config.classes else None
    if checkpoint is None:
        classes = classes or named or (classes_of(source) if source else [])
        imported = new_network(config.backbone or DEFAULT_BACKBONE, len(classes), chosen)
    else:
        imported = import_network(options.value(checkpoint), chosen)
        origin = config.classes if isinstance(config.classes, str) else "the class list"
        classes = _checkpoint_classes(imported, named, origin)
    if config.open_set and UNKNOWN in classes:
        raise InputError(f"--open-set adds the label {UNKNOWN!r}, but the model has that class.")
    return imported, classes


def _checkpoint_classes(imported: Imported, named: list[str] | None, origin: str) -> list[str]:
    count, own = imported.network.class_count, imported.classes
    if own and len(own) != count and not named:
        raise InputError(
            f"the checkpoint predicts {count} classes, but names {len(own)}. Add --classes."
        )
    if named and len(named) != count:
        raise InputError(
            f"the checkpoint predicts {count} classes, but {origin} names {len(named)}.\nGive "
            f"--classes its {count} names, one a line, in the order of its outputs."
        )
    if named and own and named != own and set(named) == set(own):
        raise InputError(
            f"--classes has the checkpoint's names in another order than its outputs "
            f"({some(own)}). Leave out --classes."
        )
    return named or own or [str(index) for index in range(count)]
