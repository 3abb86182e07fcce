"""One network's run: checked and planned when it is built, and trained when asked."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sfda_engine.api.options import DEFAULT_BACKBONE, IMAGE_OPTIONS, Options, Sections
from sfda_engine.api.run_data import Loaded, RunData, list_sets
from sfda_engine.data.bank import Domain
from sfda_engine.data.classes import UNKNOWN, classes_of, read_classes
from sfda_engine.data.images import Images
from sfda_engine.data.source_predictions import read_source_predictions
from sfda_engine.errors import InputError, some, unknown
from sfda_engine.hookspecs import SOURCE
from sfda_engine.model.digit_nets import DIGIT_NETS
from sfda_engine.model.importing import Imported, import_network, new_network
from sfda_engine.model.network import Model
from sfda_engine.model.runtime import Runtime
from sfda_engine.plugin.composition import Composition
from sfda_engine.progress import Reporter
from sfda_engine.results.folder import RunFolder
from sfda_engine.results.recorder import Findings, Recorder
from sfda_engine.results.tables import plan_table
from sfda_engine.settings import Settings, validated
from sfda_engine.training.estimate import estimate_seconds
from sfda_engine.training.loop import Trainer
from sfda_engine.training.passes import Passes
from sfda_engine.training.planning import Planned, plan_stages
from sfda_engine.training.sampling import seed_everything
from sfda_engine.training.source import SourceTraining
from sfda_engine.training.stage import Recipe, Setup


def plugin_settings(options: Options) -> dict[str, Settings]:
    """Each plugin's settings. A stage may share its name, and so its section."""
    settings = {}
    for selection in options.selections:
        kind, section = selection.manifest.settings, options.sections.get(selection.name, {})
        own = {
            k: v
            for k, v in section.items()
            if k in kind.model_fields or k not in Recipe.model_fields
        }
        settings[selection.name] = validated(kind, own, selection.name)
    return settings


class Job:
    def __init__(
        self, options: Options, checkpoint: str | None, source: str | None, reporter: Reporter
    ) -> None:
        config = options.config
        self._options, self._reporter = options, reporter
        self._settings = plugin_settings(options)
        self._composition = Composition(options.selections, self._settings)
        self._composition.add(SOURCE, SourceTraining())
        sets = list_sets(options, source)
        given = config.source_predictions
        self._predictions = read_source_predictions(Path(given)) if given else None

        seed_everything(config.seed, "network")
        self._imported, classes = self._network_and_classes(checkpoint, sets)
        network, preprocessing = self._imported.network, self._imported.preprocessing
        if config.open_set and UNKNOWN in classes:
            raise InputError(
                f"--open-set adds the label {UNKNOWN!r}, but the model has that class."
            )
        self.model = Model([network], classes, preprocessing)
        self._data = RunData(sets, classes, config.open_set, config.shots)
        sizes = self._data.sizes()
        self._setup = Setup(
            classes=len(classes),
            sizes=sizes | ({"source": sizes["target"]} if self._predictions else {}),
            depth=config.depth,
            input_shape=preprocessing.input_shape,
            small_backbone=network.architecture.backbone in DIGIT_NETS,
            trained=checkpoint is not None,
            open_set=config.open_set,
        )
        self._plan = self._planned()
        self._check_sections()
        self._shape_head()
        runtime = Runtime.choose(config.device, config.precision, preprocessing)
        runtime.place(network)
        self._passes = Passes(network, runtime, reporter)

    def _network_and_classes(
        self, checkpoint: str | None, sets: dict[str, Images]
    ) -> tuple[Imported, list[str]]:
        config = self._options.config
        chosen = config.model_dump(include=set(IMAGE_OPTIONS), exclude_none=True)
        named = read_classes(config.classes) if config.classes else None
        if checkpoint is None:
            classes = self._predictions.classes if self._predictions else None
            classes = classes or named or classes_of(sets["source"])
            return new_network(config.backbone or DEFAULT_BACKBONE, len(classes), chosen), classes
        imported = import_network(self._options.value(checkpoint), config.backbone, chosen)
        count = imported.network.class_count
        if count < 2:
            raise InputError("the model has a single output. It needs one for each class.")
        if named and len(named) != count:
            origin = config.classes if isinstance(config.classes, str) else "the class list"
            raise InputError(
                f"the checkpoint predicts {count} classes, but {origin} names {len(named)}.\nGive "
                f"--classes its {count} names, one a line, in the order of its outputs."
            )
        own = imported.classes
        if named and own and named != own and set(named) == set(own):
            raise InputError(
                f"--classes has the checkpoint's names in another order than its outputs "
                f"({some(own)}). Leave out --classes."
            )
        return imported, named or own or [str(index) for index in range(count)]

    def _planned(self) -> list[Planned]:
        changes = {
            section: {key: value for key, value in values.items() if not self._is_own(section, key)}
            for section, values in self._options.sections.items()
        }
        return plan_stages(self._composition, self._setup, changes)

    def _is_own(self, plugin: str, key: str) -> bool:
        return plugin in self._settings and key in type(self._settings[plugin]).model_fields

    def _check_sections(self) -> None:
        stages = [planned.stage.name for planned in self._plan]
        known = [f"{stage}.{key}" for stage in stages for key in Recipe.model_fields]
        known += [f"{name}.{k}" for name, s in self._settings.items() for k in type(s).model_fields]
        for section, values in self._options.asked.items():
            for key in values:
                if f"{section}.{key}" in known:
                    continue
                if key in Recipe.model_fields:
                    raise InputError(
                        f"cannot set {section}.{key}: this run has no stage {section!r}. "
                        f"Its stages are: {some(stages) or 'none'}."
                    )
                raise unknown("setting", f"{section}.{key}", known)

    def _shape_head(self) -> None:
        network = self._imported.network
        for stage in (planned.stage for planned in self._plan):
            if stage.name == SOURCE and stage.head:
                network.replace_head(stage.head)
            adapts_head = stage.name != SOURCE and stage.depth == "head" and "neck" in stage.trains
            if adapts_head and not network.architecture.head.neck:
                network.add_adapter()

    def resolved(self) -> dict[str, Any]:
        """Every option and setting, as a config file holds them."""
        sections: Sections = {name: each.model_dump() for name, each in self._settings.items()}
        for stage in (planned.stage for planned in self._plan):
            recipe = stage.model_dump(include=set(Recipe.model_fields))
            sections[stage.name] = sections.get(stage.name, {}) | recipe
        options = self._options.config.model_dump()
        if not self._setup.trained:
            options["backbone"] = self._imported.network.architecture.backbone
        images = self.model.preprocessing.model_dump(include=set(IMAGE_OPTIONS))
        return options | images | {name: values for name, values in sections.items() if values}

    def show_plan(self) -> None:
        config, runtime = self._options.config, self._passes.runtime
        numbered = self._setup.trained and not (config.classes or self._imported.classes)
        facts = [
            ("model", self._imported.description),
            ("classes", f"{len(self.model.classes)}: {some(self.model.classes)}"
             + " (numbered; --classes names them)" * numbered),
            *self._data.describe(),
            ("images", self.model.preprocessing.describe()),
            ("device", runtime.describe()),
        ]  # fmt: skip
        stages = [planned.stage for planned in self._plan]
        times = estimate_seconds(stages, self._setup, self._imported.network, runtime)
        self._reporter.say(plan_table(facts, self._plan, *times))

    def load(self) -> Loaded:
        config = self._options.config
        self._passes.use_features(config.depth == "head")
        encoder = self._passes.encoder if config.depth == "head" else None
        loaded = self._data.load(self.model.preprocessing, encoder, config.seed, self._reporter)
        if self._predictions:
            target = loaded.domains["target"]
            given = self._predictions.of(loaded.scored["target"].names)
            loaded.domains["source"] = Domain(target.bank, target.rows, given)
        sizes = {role: len(domain) for role, domain in loaded.domains.items()}
        self._setup = replace(self._setup, sizes=sizes)
        return loaded

    def train(self, loaded: Loaded, folder: RunFolder) -> Findings:
        config = self._options.config
        recorder = Recorder(
            folder, self.model, self._passes, loaded.scored, self._setup, self._reporter
        )
        given = loaded.domains["source"].labels if self._predictions else None
        device = self._passes.runtime.device
        trainer = Trainer(
            self._plan,
            self._composition,
            self._setup,
            self._passes,
            loaded.domains,
            config.seed,
            recorder,
            self._reporter,
            None if given is None else given.clamp_min(1e-12).log().to(device),
        )
        recorder.resume(trainer)
        return recorder.findings(trainer.run())


def check_alike(jobs: Sequence[Job]) -> None:
    """The members of an ensemble must label the same things from the same inputs."""
    first = jobs[0].model
    for number, model in enumerate((job.model for job in jobs[1:]), start=2):
        if model.classes != first.classes:
            raise InputError(
                f"sources 1 and {number} must have the same classes in the same order, but have "
                f"{some(first.classes)}, and {some(model.classes)}."
            )
        if model.preprocessing != first.preprocessing:
            raise InputError(
                f"sources 1 and {number} take different images ({first.preprocessing.describe()}; "
                f"{model.preprocessing.describe()}). Set them alike with --image-size and so on."
            )
