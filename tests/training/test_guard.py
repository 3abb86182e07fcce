import pytest
import torch
from torch.nn import functional as F

import sfda_engine
from helpers import changed, cli, history, plugin_file, weights
from sfda_engine import InputError, Outputs, TrainingError
from sfda_engine.testing import toy
from sfda_engine.training import health
from sfda_engine.training.health import GuardSettings, Reference, Supervision

TRUTH = torch.arange(400) % 10
SOME_WRONG = torch.where(torch.arange(400) % 7 == 0, TRUTH ^ 1, TRUTH)


def judged(labels, source=TRUTH, margin=4, copies=1, supervision=None, prior=None, **settings):
    """Each class is a cluster, and the source model gave it the labels `source`."""
    generator = torch.Generator().manual_seed(0)
    features = F.one_hot(TRUTH).repeat(1, 4) + 0.2 * torch.randn(400, 40, generator=generator)
    logits = margin * F.one_hot(source, 10) + 0.5 * torch.randn(400, 10, generator=generator)
    reference = Reference.of(
        Outputs(features.repeat(copies, 1), logits.repeat(copies, 1)),
        torch.arange(400 * copies),
        prior,
    )
    now = F.one_hot(labels, 10).float().repeat(copies, 1)
    return health.judge(reference, now, GuardSettings(**settings), supervision or Supervision())


@pytest.mark.parametrize("copies", [1, 5])
@pytest.mark.parametrize(
    ("labels", "warning", "collapsed"),
    [
        (TRUTH, None, False),
        (torch.zeros_like(TRUTH), "9 of the 10 classes vanished", True),
        (torch.arange(400) // 40, "confident labels changed", True),
        (TRUTH.roll(1), "confident labels changed", True),
        (TRUTH.clamp_max(7), "2 of the 10 classes vanished", False),
        (SOME_WRONG, "labels", False),
    ],
    ids=["unchanged", "one-class", "random", "swapped", "merged", "split"],
)
def test_what_the_guard_sees(labels, warning, collapsed, copies):
    found = judged(labels, copies=copies)
    assert found.warning is None if warning is None else warning in found.warning
    assert (found.collapsed, found.sound) == (collapsed, warning is None)


def test_a_diffident_models_classes_may_not_vanish_either():
    reference = Reference.of(
        Outputs(
            F.one_hot(TRUTH) + 0.1 * torch.randn(400, 10),
            0.5 * F.one_hot(TRUTH) + 0.01 * torch.randn(400, 10),
        ),
        torch.arange(400),
    )
    merged = F.one_hot(TRUTH.clamp_max(7), 10).float()
    assert "vanished" in health.judge(reference, merged, GuardSettings(), Supervision()).warning


def test_mending_errors_may_overturn_confident_labels_but_merging_may_not():
    assert judged(TRUTH, source=SOME_WRONG).sound
    # Neighbours now agree just as often, because each confused pair has become one class.
    assert judged(TRUTH // 2 * 2, source=SOME_WRONG, most_vanished=1).warning


def test_true_labels_may_overturn_some_confident_ones_but_not_most():
    one_pair_swapped = torch.where(TRUTH < 2, 1 - TRUTH, TRUTH)
    taught = Supervision(target=True)
    assert judged(one_pair_swapped, margin=20).warning
    assert not judged(
        one_pair_swapped, margin=20, supervision=taught, labeled_tolerance=0.3
    ).warning
    assert judged(TRUTH.roll(1), supervision=taught).collapsed


def test_true_labels_of_one_class_let_the_predictions_become_that_class():
    source = F.one_hot(TRUTH % 5 // 3).float()
    clusters = F.one_hot(TRUTH) + 0.1 * torch.randn(400, 10)
    reference = Reference.of(Outputs(clusters, 4 * source), torch.arange(400))
    taught = Supervision().given(source[:30], torch.zeros(30, dtype=torch.long))
    one_class = F.one_hot(torch.zeros_like(TRUTH), 2).float()
    assert not health.judge(reference, one_class, GuardSettings(), taught).warning
    assert health.judge(reference, one_class, GuardSettings(), Supervision(target=True)).warning


def test_the_source_labels_overrule_the_source_model_but_excuse_no_collapse():
    anchored = Supervision(source=True)
    assert not judged(TRUTH.roll(1), supervision=anchored).warning
    assert judged(torch.arange(400) // 40, supervision=anchored).collapsed
    assert judged(TRUTH.clamp_max(3), supervision=anchored).collapsed


def test_an_epoch_that_needs_the_tolerance_is_no_model_to_fall_back_on():
    labels = TRUTH.clone()
    labels[:2] = 5
    found = judged(labels)
    assert (found.warning, found.sound) == (None, False)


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


def test_a_head_is_kept_with_the_backbone_that_it_was_trained_on(run, tmp_path, monkeypatch):
    ill = health.Health({}, "unwell")
    verdicts = iter([ill, health.Health({}, sound=True), ill])
    monkeypatch.setattr(health, "judge", lambda *_: next(verdicts))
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
    assert "Kept the model of epoch 1 of adapt" in result.reason
    kept = {key.removeprefix("0."): value for key, value in weights(result).items()}
    assert not changed(kept, torch.load(f"{plugin}.pt"))


COLLAPSE = "-300 * logits[:, 0].mean()"


def test_a_guard_that_is_off_watches_and_keeps_the_last_model(run, stripes, tmp_path):
    result = run(plugin=failing_from(tmp_path, 0, COLLAPSE), guard="off", epochs=3)
    assert "would have stopped the run: 2 of the 3 classes vanished" in result.reason
    assert [line["sure_labels_kept"] < 0.6 for line in history(result)] == [True] * 3
    assert result.accuracy_after == pytest.approx(100 / 3)


def test_with_the_guard_off_a_non_finite_loss_is_an_error(run, tmp_path):
    with pytest.raises(TrainingError, match=r"became nan.*--guard off"):
        run(plugin=failing_from(tmp_path, 1, "logits.sum() * torch.nan"), guard="off")


def test_its_settings_take_effect_are_saved_and_are_checked(run, tmp_path):
    lax = {"guard.most_vanished": 1, "guard.tolerance": 9}
    result = run(plugin=failing_from(tmp_path, 0, COLLAPSE), set=lax)
    again = sfda_engine.adapt(config=result.folder / "config.toml", out=tmp_path / "b", quiet=True)
    assert "no collapse" in result.reason
    assert again.reason == result.reason
    with pytest.raises(InputError, match=r"guard\.tolerance cannot be -1"):
        run(set={"guard.tolerance": -1})
    assert "guard cannot be 'maybe'" in cli("run", "--guard", "maybe").stderr


def test_an_estimated_prior_is_mentioned_only_if_a_plugin_uses_it(run, tmp_path):
    images, labels = toy.stripes(180, seed=4)
    target = toy.save(tmp_path / "one.npz", images[labels == 1])
    assert "--class-prior uniform" in run(plugin="shot", target=target).reason
    assert "--class-prior" not in run(plugin="self-training", target=target).reason


def test_a_class_that_the_given_prior_rules_out_may_vanish():
    without_the_last = TRUTH.clamp_max(8)
    assert judged(without_the_last).warning
    assert not judged(without_the_last, prior=(torch.arange(10) < 9) / 9).warning


def test_a_second_epoch_does_not_excuse_harmful_statistics(run, tmp_path):
    images, labels = toy.stripes(360, seed=4)
    rows = (labels == 0) | (torch.arange(360).numpy() < 24)
    target = toy.save(tmp_path / "t.npz", images[rows], labels[rows])
    options = {"plugin": "bn-stats", "epochs": None, "set": {"bn-stats.epochs": 2}}
    result = run(target=target, class_prior="uniform", **options)
    assert history(result)[-1]["accuracy"] < result.accuracy_before - 10
    assert result.verdict == "kept_source"


def test_blank_frames_and_copies_do_not_crowd_out_its_sample(run, tmp_path, monkeypatch):
    sizes, judge = [], health.judge
    monkeypatch.setattr(
        health, "judge", lambda seen, *x: sizes.append(len(seen.rows)) or judge(seen, *x)
    )
    images = toy.stripes(96, seed=1)[0]
    crowded = images[[0] * 2100 + list(range(96))]
    crowded[:1200] = 150
    for name, frames in {"plain": images, "crowded": crowded}.items():
        run(target=toy.save(tmp_path / f"{name}.npz", frames), depth="head", epochs=1)
    assert sizes[0] == sizes[1] > 48
