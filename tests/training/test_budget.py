import dataclasses
import time

import pytest

import sfda_engine
from helpers import changed, weights
from sfda_engine import InputError
from sfda_engine.api.recipe import rehearsal
from sfda_engine.training.budget import Budget
from sfda_engine.training.estimate import Costs


def test_a_budget_shortens_stages_in_proportion(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 0)
    setup = rehearsal({"target": 640}, "all")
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


def test_labels_that_would_overrun_the_budget_are_not_begun(run, monkeypatch):
    measure, slow = Costs.measure, {"pseudo_labels": {"adapt": 3600, "deepen": 3600}}
    monkeypatch.setattr(Costs, "measure", lambda *a: dataclasses.replace(measure(*a), **slow))
    monkeypatch.setattr("sfda_plugins.propagation.plugin.propagated", None)
    assert "left no time for adapt" in run(plugin="auto", budget="10m").reason


def test_too_many_images_and_classes_are_refused(run, monkeypatch):
    monkeypatch.setattr("sfda_engine.api.job.MOST_PROBABILITIES", 150)
    with pytest.raises(InputError, match=r"96 images of 3 classes are too many.*Adapt on 50"):
        run()
