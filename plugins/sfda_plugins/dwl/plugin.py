from typing import Any, Final

from torch import Tensor, nn
from torch.nn import functional as F

from sfda_engine import Context, Outputs, Phase, Setup, Stage, Step, Stream, during, hookimpl
from sfda_plugins.dwl import DwlSettings, maths, networks

DISCRIMINATOR, FIRST, SECOND = "discriminator", "classifier_1", "classifier_2"
CRITIC, DISAGREE, ALIGN, SELF_TRAIN = "critic", "disagree", "align", "self-train"
GENERATOR = ("backbone", "neck")
DOMAINS: Final = ("source", "target")


class Dwl:
    def __init__(self, settings: DwlSettings) -> None:
        self.settings = settings
        tau = 0.5 if settings.fixed_tau is None else settings.fixed_tau
        self.memory: dict[str, Any] = {"tau": tau, "misalignment": [], "discriminability": []}
        self._seen: dict[str, list[tuple[Tensor, Tensor]]] = {domain: [] for domain in DOMAINS}

    @hookimpl
    def state(self) -> dict[str, Any]:
        return self.memory

    @hookimpl
    def stages(self, setup: Setup) -> list[Stage]:
        settings, small = self.settings, setup.small_backbone
        self_training, batch_size = int(settings.self_training), 128 if small else 32
        predictor = (*GENERATOR, "classifier")
        repeats = [
            ("main", predictor, settings.source_repeats),
            (CRITIC, (DISCRIMINATOR,), int(settings.discriminator_weight > 0)),
            (DISAGREE, ("classifier", FIRST, SECOND), 1),
            (ALIGN, GENERATOR, settings.generator_repeats),
            (SELF_TRAIN, predictor, self_training),
        ]
        adapt = setup.adapt_stage(
            optimizer="adam",
            batch_size=batch_size,
            learning_rate=1e-3 if small else 5e-4,
            weight_decay=5e-4,
            rate_decay=0,
            epochs=10,
            steps_per_epoch=min(50, max(5, setup.sizes["target"] // batch_size)),
            streams={name: Stream(data=name, full_batches=True) for name in DOMAINS},
            phases=tuple(Phase(name=n, steps=steps, repeats=k) for n, steps, k in repeats),
            trains=predictor,
            passes=settings.source_repeats + 2 * settings.generator_repeats + self_training + 1.5,
        )
        return [setup.source_stage(head=networks.head(small), weight_decay=5e-4), adapt]

    @hookimpl
    @during(stage="adapt")
    def modules(self, context: Context) -> dict[str, nn.Module]:
        network = context.network
        return {
            DISCRIMINATOR: networks.discriminator(network.feature_width),
            FIRST: network.new_classifier(),
            SECOND: network.new_classifier(),
        }

    def _forward(self, step: Step, domain: str, training: bool = True) -> Outputs:
        if domain == "target":
            return step.forward(mode="train" if training else "eval")
        inputs, sizes = step.batch("source").inputs, step.setup.sizes
        if step.stage.name == "source":
            return step.forward(inputs)
        if self.settings.sample_weighting:
            # Only the ratio is applied, so that the saved model takes target images as they are.
            source, target = maths.sample_factors(sizes["source"], sizes["target"])
            inputs = inputs * (source / target)
        # The saved model will see only the target, so BatchNorm keeps only its statistics.
        return step.forward(inputs, mode="paused" if training else "eval")

    @hookimpl
    def losses(self, step: Step) -> dict[str, Tensor]:
        logits = self._forward(step, "source").logits
        return {"supervised": F.cross_entropy(logits, step.batch("source").labels)}

    @hookimpl(specname="losses")
    @during(phase=CRITIC)
    def tell_domains_apart(self, step: Step) -> dict[str, Tensor]:
        paper = self.settings.adversarial_loss == "paper"
        loss = (maths.domain_loss if paper else maths.reference_domain_loss)(*self._verdicts(step))
        return {"discriminator": self.settings.discriminator_weight * loss}

    @hookimpl(specname="losses")
    @during(phase=DISAGREE)
    def disagree_on_the_target(self, step: Step) -> dict[str, Tensor]:
        labels = step.batch("source").labels
        losses = [F.cross_entropy(logits, labels) for logits in self._opinions(step, "source")]
        _, first, second = self._opinions(step, "target")
        return {
            "classifiers": losses[0] + losses[1] + losses[2],
            "disagreement": -self.settings.disagreement_weight * maths.gap(first, second),
        }

    @hookimpl(specname="losses")
    @during(phase=ALIGN)
    def align(self, step: Step) -> dict[str, Tensor]:
        settings, tau = self.settings, self.memory["tau"]
        source, target = self._verdicts(step)
        if settings.adversarial_loss == "paper":
            fooling = maths.domain_loss(target, source)
        else:
            fooling = -maths.reference_domain_loss(source, target)
        discrepancy = maths.discrepancy_loss(*self._opinions(step, "target"))
        return {
            "alignment": tau * settings.alignment_weight * fooling,
            "discrepancy": (1 - tau) * settings.discrepancy_weight * discrepancy,
        }

    @hookimpl(specname="losses")
    @during(phase=SELF_TRAIN)
    def self_train(self, step: Step) -> dict[str, Tensor]:
        return {"self_training": maths.self_training_loss(step.forward().logits)}

    def _verdicts(self, step: Step) -> list[Tensor]:
        features = (self._forward(step, domain).features for domain in DOMAINS)
        return [step.modules[DISCRIMINATOR](each) for each in features]

    def _opinions(self, step: Step, domain: str) -> list[Tensor]:
        outputs = self._forward(step, domain)
        return [outputs.logits, *(step.modules[name](outputs.features) for name in (FIRST, SECOND))]

    @hookimpl
    @during(stage="adapt")
    def after_step(self, step: Step) -> None:
        for domain in DOMAINS:
            # In train mode, a last BatchNorm would give both domains the same mean.
            outputs = self._forward(step, domain, training=False)
            labels = step.batch(domain).labels if domain == "source" else outputs.logits.argmax(1)
            self._seen[domain].append((outputs.features, labels))

    def _moments(self, domain: str, context: Context) -> maths.Moments:
        moments = maths.Moments(context.setup.classes, context.network.feature_width)
        for features, labels in self._seen[domain]:
            moments.add(features.cpu(), labels.cpu())
        self._seen[domain].clear()
        return moments

    @hookimpl
    @during(stage="adapt")
    def after_epoch(self, context: Context) -> dict[str, float]:
        memory = self.memory
        source, target = (self._moments(domain, context) for domain in DOMAINS)
        measured = {
            "misalignment": maths.misalignment(source, target),
            "discriminability": min(source.discriminability(), target.discriminability()),
        }
        for name, value in measured.items():
            memory[name].append(value)
        if self.settings.fixed_tau is None:
            memory["tau"] = maths.balance(memory["misalignment"], memory["discriminability"])
        return {"tau": memory["tau"], **measured}
