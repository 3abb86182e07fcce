"""The hooks' contracts, each with a tiny plugin of its own."""

import pytest

from helpers import changed, history, plugin_file, weights
from sfda_engine import InputError, PluginError


def hook(signature, result):
    return f"@hookimpl\ndef {signature}:\n    return {result}\n"


def test_labelers_chain_in_command_line_order(run, tmp_path, no_guard):
    signature = "pseudo_labels(self, labels)"
    ones = plugin_file(
        tmp_path, hook(signature, "labels.relabelled(0 * labels.classes + 1)"), "ones"
    )
    twice = plugin_file(
        tmp_path, hook(signature, "labels.relabelled(2 * labels.classes % 3)"), "twice"
    )
    seen = plugin_file(
        tmp_path, hook("losses(self, step)", "{'seen': step.pseudo_labels.classes.float().mean()}")
    )
    for order, expected in (([ones, twice], 2), ([twice, ones], 1)):
        assert history(run(plugin=[*order, seen]))[0]["losses"] == {"seen": expected}


@pytest.mark.parametrize("optimizer", ["nesterov", "adam"])
def test_partitions_intersect_and_passive_entries_stay_fixed(
    run, stripes, tmp_path, no_guard, optimizer
):
    signature = "partition_parameters(self, parameters)"
    first = plugin_file(
        tmp_path, hook(signature, "{'neck.1.bias': torch.arange(256) < 5}"), "first"
    )
    others = "{p.name: p.name == 'neck.1.bias' and torch.arange(256) > 2 for p in parameters}"
    second = plugin_file(tmp_path, hook(signature, others), "second")
    after = weights(run(plugin=["shot", first, second], set={"adapt.optimizer": optimizer}))
    before = weights(stripes / "model")
    assert {key for key in changed(before, after) if key.endswith(("weight", "bias"))} == {
        "0.neck.1.bias"
    }
    assert (before["0.neck.1.bias"] != after["0.neck.1.bias"]).nonzero()[:, 0].tolist() == [3, 4]


def test_plugins_share_one_forward_pass(run, stripes, tmp_path):
    result = run(
        plugin=[
            "shot",
            plugin_file(
                tmp_path, hook("losses(self, step)", "{'x': 0 * step.forward().logits.sum()}")
            ),
        ]
    )
    assert not changed(weights(result), weights(run()))


def test_a_paused_pass_leaves_the_statistics(run, stripes, tmp_path, no_guard):
    paused = hook("losses(self, step)", "{'x': step.forward(mode='paused').logits.square().mean()}")
    moved = changed(weights(run(plugin=plugin_file(tmp_path, paused))), weights(stripes / "model"))
    assert moved
    assert not any("running" in key for key in moved)


@pytest.mark.parametrize(
    ("signature", "result", "message"),
    [
        (
            "losses(self, step)",
            "{'x': step.forward().logits}",
            r"losses: the term x must be a scalar.*\(64, 3\)",
        ),
        ("losses(self)", "torch.tensor(1.0)", "losses: must return a dict"),
        ("losses(self)", "{'entropy': torch.tensor(1.0)}", "losses: another plugin also gives"),
        ("losses(self)", "1 / 0", "losses: raised ZeroDivisionError"),
        ("losses(self, step)", "step.batch().labels", "losses: .*this stream has no labels"),
        (
            "pseudo_labels(self, labels)",
            "PseudoLabels(labels.probabilities.T, labels.weights)",
            "pseudo_labels: returned the shapes",
        ),
        (
            "partition_parameters(self)",
            "{'neck.1.bias': torch.ones(3) > 0}",
            r"partition_parameters: the mask.*\(256,\)",
        ),
        (
            "partition_parameters(self)",
            "{'neck.1.bais': True}",
            "partition_parameters: .*Did you mean",
        ),
    ],
)
def test_a_fault_names_the_plugin_and_the_hook(run, tmp_path, signature, result, message):
    with pytest.raises(PluginError, match=f"plugin mine, hook {message}"):
        run(plugin=["shot", plugin_file(tmp_path, hook(signature, result))])


@pytest.mark.parametrize(
    ("body", "manifest", "message"),
    [
        (hook("loses(self)", "{}"), "", "plugin mine: unknown hook 'loses'. Did you mean 'losses'"),
        (hook("losses(self, batch)", "{}"), "", r"(?s)plugin mine .*'losses'.*batch"),
        (hook("losses(self)", "{}"), "api_version=99", "plugin mine .* for plugin API 99, not 1"),
        (
            hook("update_rule(self)", "None"),
            "",
            "dipe and .*mine.py clash: both give an update rule",
        ),
    ],
)
def test_a_plugin_that_cannot_work_is_refused_before_any_work(
    run, tmp_path, body, manifest, message
):
    with pytest.raises(InputError, match=message):
        run(plugin=["dipe", plugin_file(tmp_path, body, manifest=manifest)], out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_clash_comes_with_the_selection_that_mends_it(run):
    with pytest.raises(InputError, match="Use --plugin shot --plugin dipe:labels,partition,update"):
        run(plugin=["shot", "dipe"])
