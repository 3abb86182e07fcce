"""What must hold for each built-in, and for each pair."""

from itertools import combinations

import pytest

from helpers import BUILT_IN, changed, history
from sfda_engine import InputError
from sfda_engine.testing import check_plugin

IDLE = {"source-only", "tensorboard"}


@pytest.mark.parametrize("name", BUILT_IN)
def test_it_trains_repeats_resumes_and_ignores_target_labels(name):
    check_plugin(name, trains=name not in IDLE)


@pytest.mark.parametrize("pair", list(combinations(BUILT_IN, 2)), ids="+".join)
def test_a_pair_trains_or_the_clash_is_named(bench, pair):
    try:
        made = bench(*pair)
        after = made.run()
    except InputError as error:
        labels_alone = "propagation" in pair and "gives no loss" in str(error)
        assert labels_alone or all(word in str(error) for word in (*pair, "clash"))
    else:
        assert bool(changed(after, made.source_weights)) == (set(pair) != IDLE)


@pytest.mark.parametrize(
    "plugins",
    ["dipe labeling-transfer", "dipe rotation", "shot rotation", "ape dipe:partition,update"],
)
def test_the_second_plugin_adds_to_the_first(bench, plugins):
    assert changed(bench(*plugins.split()).run(), bench(plugins.split()[0]).run())


SWITCHES = {
    "shot": "entropy_weight diversity_weight pseudo_label_weight",
    "dipe": "entropy_weight diversity_weight pseudo_label_weight second_classifier_weight "
    "passive_share",
    "shot++": "rotation.weight rotation-warmup.epochs labeling-transfer.unlabeled_weight "
    "labeling-transfer.epochs",
    "ape": "attraction_weight exploration_weight perturbation_weight",
    "dwl": "source_repeats discriminator_weight disagreement_weight generator_repeats "
    "alignment_weight discrepancy_weight self_training",
    "nrc": "weak_weight diversity_weight",
}


@pytest.mark.parametrize("name", SWITCHES)
def test_switching_off_any_term_or_phase_changes_the_weights(bench, name):
    made = bench(name, **({"ape.entropy_threshold": 1} if name == "ape" else {}))
    whole = made.run()
    for switch in SWITCHES[name].split():
        key = switch if "." in switch else f"{name}.{switch}"
        assert changed(whole, made.run(set=made.options["set"] | {key: 0})), key


@pytest.mark.parametrize(
    "setting",
    [
        "dwl.adversarial_loss=reference",
        "dwl.sample_weighting=true",
        "labeling-transfer.new_classifier=true",
    ],
)
def test_a_papers_other_form_changes_the_weights(bench, setting):
    key, value = setting.split("=")
    made = bench(key.partition(".")[0])
    assert changed(made.run(), made.run(set=made.options["set"] | {key: value}))


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_preset_holds_real_settings(bench, name):
    made = bench(name)
    for preset in dict.fromkeys(p for each in made.selections for p in each.manifest.presets):
        made.run(preset=preset, image_size=16)
        assert history(made.last)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plugin": "dwl"}, "Add --source"),
        ({"plugin": "ape"}, "Add --labeled-target PATH or --shots"),
        ({"plugin": "shot++", "depth": "head"}, "needs pixels"),
        ({"plugin": "dipe", "open_set": True}, "cannot run with --open-set"),
        ({"plugin": "dipe", "shots": 1}, "would not use labelled target images"),
    ],
)
def test_a_missing_need_is_refused_with_the_option_to_add(run, options, message):
    with pytest.raises(InputError, match=message):
        run(**options)
