import dataclasses
import time

import pytest
import torch
from torch.nn import functional as F

import sfda_engine
from helpers import changed, history, plugin_file, weights
from sfda_engine import InputError, Outputs, Setup
from sfda_engine.testing import toy
from sfda_engine.training import guard
from sfda_engine.training.budget import Budget
from sfda_engine.training.estimate import Costs

TRUTH = torch.arange(400) % 10


def judged(labels, sureness=4, **options):
    noise = torch.randn(400, 10, generator=torch.Generator().manual_seed(0))
    features = F.one_hot(TRUTH).float() + 0.05 * noise
    known = guard.reference(Outputs(features, sureness * F.one_hot(TRUTH) + noise))
    return guard.judge(known, Outputs(features, F.one_hot(labels, 10).float()), **options)


@pytest.mark.parametrize(
    ("labels", "ailment", "collapse"),
    [
        (TRUTH, None, False),
        (torch.zeros_like(TRUTH), "given one class", True),
        (torch.arange(400) // 40, "labels split", True),
        (TRUTH.roll(1), "surest of changed", True),
        (TRUTH.clamp_max(7), "surest of changed", False),
    ],
    ids=["mended", "one-class", "random", "swapped", "merged"],
)
def test_what_the_guard_sees(labels, ailment, collapse):
    health = judged(labels)
    assert health.ailment is None if ailment is None else ailment in health.ailment
    assert bool(health.collapse) == collapse


def test_given_labels_may_overturn_a_few_sure_ones_but_not_most():
    one_class_moved = TRUTH.clamp_max(8)
    assert judged(one_class_moved, sureness=20).ailment
    assert not judged(one_class_moved, sureness=20, taught=True).ailment
    assert judged(TRUTH.roll(1), taught=True).collapse


def failing_from(folder, epoch, loss):
    body = f"""
        @hookimpl
        def losses(self, step):
            logits = step.forward().logits
            return {{"harm": {loss}}} if step.epoch >= {epoch} else {{}}
    """
    return ["shot", plugin_file(folder, body)]


def test_a_non_finite_loss_keeps_the_last_healthy_model(run, stripes, tmp_path):
    result = run(plugin=failing_from(tmp_path, 2, "logits.sum() * torch.nan"), epochs=4)
    assert result.verdict == "stopped_early"
    assert "harm from the losses hook of mine became nan" in result.reason
    assert "epoch 2 of adapt" in result.reason
    assert result.accuracy_after == history(result)[1]["accuracy"]
    assert (
        sfda_engine.evaluate(result.folder, stripes / "target.npz").accuracy
        == result.accuracy_after
    )


@pytest.mark.parametrize("depth", ["head", "all"])
def test_a_collapse_keeps_the_source_model(run, stripes, tmp_path, depth):
    result = run(plugin=failing_from(tmp_path, 0, "-1e4 * logits[:, 0].mean()"), depth=depth)
    assert (result.verdict, "Kept the source model" in result.reason) == ("kept_source", True)
    assert not changed(weights(result), weights(stripes / "model"))


@pytest.mark.parametrize("plugin", ["auto", "shot", "dipe"])
def test_a_one_class_target_finishes_unharmed(run, tmp_path, plugin):
    images, labels = toy.stripes(180, seed=4)
    target = toy.save(tmp_path / "one.npz", images[labels == 1], labels[labels == 1])
    result = run(plugin=plugin, target=target, epochs=None)
    assert "Stopped" not in result.reason
    assert result.accuracy_after >= result.accuracy_before - 1


def test_known_shares_steer_the_diversity_term(run, tmp_path, no_guard):
    (tmp_path / "shares.txt").write_text("0 8\n1 1\n2 1\n")
    assert changed(
        weights(run(class_prior=tmp_path / "shares.txt")), weights(run(class_prior="uniform"))
    )
    assert not changed(weights(run(class_prior="auto")), weights(run(class_prior="uniform")))


def test_a_budget_shortens_stages_in_proportion(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 0)
    setup = Setup(3, {"target": 640}, "all", "all", False, (3, 32, 32), False, True)
    costs, stage = Costs(setup, exact=0, forward=0.01), setup.adapt_stage(epochs=10, depth="all")

    def fitted(share, later=()):
        return Budget(costs, 3 + share * costs.stage(stage)).fitted(stage, later)

    assert fitted(1.1) is stage
    assert fitted(0.55).epochs == 5
    assert fitted(1.1, [stage]).epochs == 5
    assert fitted(1.1, [stage.but(optional=True)]) is stage
    assert (fitted(0.07).epochs, fitted(0.07).steps_per_epoch) == (1, 6)
    assert fitted(0.01) is None


def test_a_spent_budget_ends_the_run_with_a_whole_model(run, stripes, monkeypatch):
    checks = iter(range(1000))
    monkeypatch.setattr(Budget, "is_spent", lambda *_: next(checks) >= 3)
    result = run(budget="1h", epochs=9)
    assert "The budget ended adapt in epoch 2" in result.reason
    assert (
        sfda_engine.evaluate(result.folder, stripes / "target.npz").accuracy
        == result.accuracy_after
    )


def test_a_stage_that_the_budget_skips_leaves_the_model_alone(run, stripes, monkeypatch):
    monkeypatch.setattr(Budget, "fitted", lambda *_: None)
    fresh = {"labeling-transfer.new_classifier": True}
    result = run(plugin="labeling-transfer", epochs=None, budget="1h", set=fresh)
    assert "left no time" in result.reason
    assert not changed(weights(result), weights(stripes / "model"))


def test_a_budget_below_one_pass_is_refused(run, monkeypatch):
    measure = Costs.measure
    monkeypatch.setattr(Costs, "measure", lambda *a: dataclasses.replace(measure(*a), exact=1))
    with pytest.raises(InputError, match=r"about 96 s, which is more than --budget \(90 s\)"):
        run(budget="1m30s")


def test_a_jolt_shows_if_an_update_rule_replaces_the_tensors(run, tmp_path, monkeypatch):
    jolts = []
    monkeypatch.setattr(guard, "judge", lambda *given: jolts.append(given[2]) or guard.Health({}))
    body = """
        @hookimpl
        def update_rule(self, parameters):
            for each in parameters:
                each.value.data = 2 * each.value.data
    """
    run(plugin=["shot", plugin_file(tmp_path, body)], epochs=1)
    assert jolts[0] > 1


def test_a_head_is_kept_with_the_backbone_that_it_was_trained_on(run, tmp_path, monkeypatch):
    ill = guard.Health({}, "unwell")
    verdicts = iter([ill, guard.Health({}), ill])
    monkeypatch.setattr(guard, "judge", lambda *_: next(verdicts))
    body = """
        @hookimpl
        def stages(self, setup):
            return [Stage(name="deep", epochs=1), setup.adapt_stage(depth="head")]

        @hookimpl
        def losses(self, step):
            return {"own": step.pseudo_labels.cross_entropy(step.forward().logits)}

        @hookimpl
        def after_epoch(self, context):
            if (context.stage.name, context.epoch) == ("adapt", 1):
                torch.save(context.network.state_dict(), __file__ + ".pt")
    """
    result = run(plugin=(plugin := plugin_file(tmp_path, body)))
    assert "epoch 1 of adapt" in result.reason
    kept = {key.removeprefix("0."): value for key, value in weights(result).items()}
    assert not changed(kept, torch.load(f"{plugin}.pt"))
