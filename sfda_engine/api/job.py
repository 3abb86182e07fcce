"""One network's run: checked and planned when it is built, and trained when asked."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from sfda_engine import ranks
from sfda_engine.api.guidance import Guidance
from sfda_engine.api.options import IMAGE_OPTIONS, Options, as_config
from sfda_engine.api.recipe import RunRecipe
from sfda_engine.api.run_data import Loaded, RunData, list_sets, open_for, with_white_levels
from sfda_engine.api.starting_point import starting_point
from sfda_engine.api.verification import verify
from sfda_engine.data.image_cache import Domain
from sfda_engine.data.prior_files import read_class_prior
from sfda_engine.data.source_predictions import read_source_predictions
from sfda_engine.errors import InputError, some
from sfda_engine.functional import even_shares
from sfda_engine.hooks.marks import SOURCE
from sfda_engine.hooks.setup import Setup
from sfda_engine.model.digit_nets import DIGIT_NETS
from sfda_engine.model.faithfulness import Twin
from sfda_engine.model.network import Model
from sfda_engine.model.runtime import Runtime
from sfda_engine.plugin.selection import needs
from sfda_engine.progress import Notes, Reporter, duration
from sfda_engine.results.folder import RunFolder
from sfda_engine.results.recorder import Findings, Recorder
from sfda_engine.results.snapshots import Snapshots
from sfda_engine.results.tables import plan_table
from sfda_engine.training.budget import Budget
from sfda_engine.training.class_prior import ClassPrior
from sfda_engine.training.context import Run
from sfda_engine.training.estimate import Costs
from sfda_engine.training.guard import Guard
from sfda_engine.training.health import Supervision
from sfda_engine.training.inputs import FeatureInputs, PixelInputs
from sfda_engine.training.loop import Trainer
from sfda_engine.training.monitoring import Profiler
from sfda_engine.training.online import arrival_order
from sfda_engine.training.sampling import seed_everything

MOST_PROBABILITIES = 250_000_000
"""Images times classes. Methods hold several such tables, so this many take 10 GB or more."""
_IMAGES_TO_COMPARE = 2
"""Any change to a network shows in the logits of any image."""


class Job:
    def __init__(
        self,
        options: Options,
        checkpoint: str | None,
        source: str | None,
        reporter: Reporter,
        learnt: list[str],
    ) -> None:
        """`learnt` names the sets that the checkpoint was trained on, which must not score."""
        config = options.config
        self._options, self._reporter, self._recipe = options, reporter, RunRecipe(options)
        listed = list_sets(options, source)
        given = config.source_predictions
        self._predictions = read_source_predictions(Path(given)) if given else None

        seed_everything(config.seed, "network")
        self._imported, classes = starting_point(
            options,
            checkpoint,
            listed["source"][0] if "source" in listed else None,
            self._predictions.classes if self._predictions else None,
        )
        sets, preprocessing = with_white_levels(listed, self._imported.preprocessing)
        network = self._imported.network
        self.model = Model([network], classes, preprocessing)
        self._verified = config.verify and verify(
            self.model, Path(config.verify), list(sets.values()), config.data_root
        )
        seen = [open_for(options, "source", each) for each in learnt]
        self._data = RunData(sets, self.model, config.open_set, config.shots, reporter, seen)
        self._prior = _given_prior(config.class_prior, classes)
        if config.online and self._prior is None:  # An estimate would look ahead.
            self._prior = even_shares(len(classes))
        sizes, small = self._data.sizes(), network.architecture.backbone in DIGIT_NETS
        # A digit net is cheap, and its frozen features are good for nothing but its source.
        first = "all" if small or needs(options.selections, "pixels") else "head"
        self._setup = Setup(
            class_names=tuple(classes),
            sizes=sizes | ({"source": sizes["target"]} if self._predictions else {}),
            depth=first if config.depth == "auto" else config.depth,  # type: ignore[arg-type]
            deepest="all" if config.depth == "auto" else config.depth,
            prior_given=self._prior is not None,
            preprocessing=preprocessing,
            small_backbone=small,
            trained=checkpoint is not None,
            open_set=config.open_set,
            guided=bool(config.guide),
            online=bool(config.online),
        )
        if network.architecture.cut == () and config.depth == "head":
            raise InputError(
                "this model ends in no linear layer, so it has no head. Use --depth 1."
            )
        _check_table_size(sizes.get("target", 0), len(classes))
        self._plan = self._recipe.plan(self._setup)
        self._shape_head()
        if config.profile and not self._plan:
            raise InputError("--profile traces a run's stages, and this one has none.")
        self.runtime = runtime = Runtime.choose(config.device, config.precision, preprocessing)
        runtime.place(network)
        kind = FeatureInputs if self._setup.depth == "head" else PixelInputs
        self._inputs = kind(network, runtime, reporter)
        self._encoder = self._inputs.encoder if isinstance(self._inputs, FeatureInputs) else None
        self._guide = Guidance(options, sets, classes, runtime, reporter) if config.guide else None

    def _shape_head(self) -> None:
        network = self._imported.network
        for planned in self._plan:
            stage = planned.stage
            if stage.name == SOURCE and stage.head:
                network.replace_head(stage.head)
            if stage.on_features and network.architecture.cut == ():
                # Its last stage is all the head that it has.
                planned.stage = stage = stage.but(depth=1, trains=("backbone",))
            stepped = (
                {*(phase.steps or stage.trains)} - {"backbone"}
                for phase in stage.phases
                if phase.repeats
            )
            if stage.on_features and {"neck"} in stepped and not network.architecture.head.neck:
                network.add_adapter()

    def resolved(self) -> dict[str, Any]:
        """Every option and setting, as a config file holds them."""
        options = self._options.config.model_dump()
        if not self._setup.trained:
            options["backbone"] = self._imported.network.architecture.backbone
        images = self.model.preprocessing.model_dump(include=set(IMAGE_OPTIONS) - {"white_level"})
        return as_config(options | images, self._recipe.resolved(self._plan, self._setup))

    @cached_property
    def _costs(self) -> Costs:
        if self._reporter.quiet and not self._options.config.budget and ranks.count() == 1:
            return Costs(self._setup, 0, 0)  # Nobody would read them.
        size = self._setup.sizes.get("target", 0), self._setup.classes
        labelers = [s for s in self._options.selections if s.takes("labels")]
        each = {
            s.name: s.manifest.labelling_work(*size) for s in labelers if s.manifest.labelling_work
        }
        work = {p.stage.name: sum(each.get(name, 0) for name in p.plugins) for p in self._plan}
        return Costs.measure(self._setup, self._imported.network, self.runtime, work)

    def announce(self) -> None:
        """Show the plan, and refuse a budget that even the first pass would overrun."""
        config, encoder, sizes = self._options.config, self._encoder, self._setup.sizes
        images = self._data.not_encoded(encoder) if encoder else sizes.get("target", 0)
        first_pass = self._costs.exact * images + self._costs.head * sizes.get("target", 0)
        first_pass += self._guide.seconds() if self._guide else 0
        numbered = self._setup.trained and not (config.classes or self._imported.classes)
        hint = " (numbered; --classes names them)" * numbered
        facts = [
            ("model", self._imported.description),
            ("classes", f"{len(self.model.classes)}: {some(self.model.classes)}{hint}"),
            *self._data.describe(),
            ("images", self.model.preprocessing.describe()),
            *([("verified", self._verified)] if self._verified else []),
            *(
                [("class prior", _in_words(self._prior, self.model.classes))]
                if self._prior is not None
                else []
            ),
            *([("guide", self._guide.describe())] if self._guide else []),
            ("device", self.runtime.describe()),
        ]
        if self.runtime.note:
            self._reporter.say(self.runtime.note, "yellow")
        seconds = [self._costs.stage(planned.stage) for planned in self._plan]
        self._reporter.say(plan_table(facts, self._plan, first_pass, seconds, config.budget))
        if config.budget and ranks.from_leader(first_pass > config.budget):
            raise InputError(
                f"one pass over the images takes about {duration(first_pass)}, which is more than "
                f"--budget ({duration(config.budget)}). Raise it, or give fewer images."
            )

    def load(self) -> Loaded:
        loaded = self._data.load(self._encoder, self._options.config.seed)
        if self._predictions:
            target = loaded.domains["target"]
            given = self._predictions.of(loaded.scored["target"].names)
            loaded.domains["source"] = Domain(target.cache, target.rows, given)
        if self._guide:
            features = self._guide.features(loaded.domains)
            scores = self._guide.scores(features["target"])
            loaded = replace(loaded, guide=features, guide_scores=scores)
        sizes = {role: len(domain) for role, domain in loaded.domains.items()}
        self._setup = replace(self._setup, sizes={**self._setup.sizes, **sizes})
        return loaded

    def train(self, loaded: Loaded, folder: RunFolder, deadline: float = math.inf) -> Findings:
        config, composition = self._options.config, self._recipe.composition
        network, run = self._imported.network, self._run(loaded, deadline)
        recorder = Recorder(
            folder, self.model, loaded.scored, self._setup, self._reporter, composition["log"]
        )
        snapshots = Snapshots(folder.snapshot, self.model)
        snapshot = snapshots.load(self.runtime.device)
        if len(set(ranks.gathered([snapshot is None]))) > 1:
            raise InputError(f"to resume, every machine must see the folder {folder.path}.")
        if snapshot:
            recorder.load_state_dict(snapshot["findings"])

        def may_save(trainer_state: Callable[[], dict[str, Any]]) -> None:
            if folder.writes and snapshots.due:
                snapshots.save({"trainer": trainer_state(), "findings": recorder.state_dict()})

        target, twin = loaded.domains.get("target"), Twin(network, self.runtime)
        adapting = [planned.stage for planned in self._plan if planned.stage.name != SOURCE]
        roles = {stream.data for stage in adapting for stream in stage.streams.values()}
        guard = Guard(
            self._recipe.guard_settings,
            config.guard == "on",
            network,
            target,
            run.prior.distribution if run.prior.given else None,
            Supervision("source" in roles),
        )
        profiler = Profiler(folder.path if config.profile and folder.writes else None)
        trainer = Trainer(
            run, self._plan, composition, self._inputs, guard, recorder, profiler, may_save
        )
        trainer.train(snapshot and snapshot["trainer"])
        revised = False
        if target and trainer.target and self._plan:
            pixels = target.cache.peek(target.rows[:_IMAGES_TO_COMPARE])
            if revised := not twin.gives(trainer.target.logits[:_IMAGES_TO_COMPARE], pixels):
                trainer.review()
        return recorder.findings(trainer, revised)

    def _run(self, loaded: Loaded, deadline: float) -> Run:
        send, notes, given = self.runtime.send, Notes(self._reporter), self._prior is not None
        prior = even_shares(self._setup.classes) if self._prior is None else self._prior
        run = Run(
            self._setup,
            loaded.domains,
            self._options.config.seed,
            Budget(self._costs, deadline),
            ClassPrior(send(prior), given, notes),
            notes,
        )
        if self._predictions and (outputs := loaded.domains["source"].labels) is not None:
            run = replace(run, given_logits=send(outputs.clamp_min(1e-12).log()))
        if order := self._options.config.online:
            run = replace(run, arrival=arrival_order(loaded.domains["target"], order, run.seed))
        scores = None if loaded.guide_scores is None else send(loaded.guide_scores)
        guide = {role: send(features) for role, features in loaded.guide.items()}
        return replace(run, guide=guide, guide_scores=scores)


def _check_table_size(images: int, classes: int) -> None:
    if images * classes > MOST_PROBABILITIES:
        raise InputError(
            f"{images:,} images of {classes:,} classes are too many: their product may be up to "
            f"{MOST_PROBABILITIES:,}. Adapt on {MOST_PROBABILITIES // classes:,} of the images, "
            "and label the rest with `sfda-engine predict`."
        )


def _given_prior(option: str, classes: list[str]) -> Tensor | None:
    if option == "auto":
        return None
    if option == "uniform":
        return even_shares(len(classes))
    if not Path(option).is_file():
        raise InputError(f"--class-prior takes auto, uniform or a file, and there is no {option}.")
    return read_class_prior(Path(option), classes)


def _in_words(prior: Tensor, classes: list[str]) -> str:
    order = prior.argsort(descending=True, stable=True).tolist()
    return some((f"{classes[index]} {prior[index]:.1%}" for index in order), 10)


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
