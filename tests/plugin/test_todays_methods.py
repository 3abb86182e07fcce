"""Views, teachers, feature maps, adapters and other weights; and that nothing is ignored."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import sfda_engine
from helpers import ROOT, changed, close, history, plugin_file, weights
from sfda_engine import InputError, PluginError
from sfda_engine.testing import check_plugin

pytestmark = pytest.mark.usefixtures("no_guard")
LORA, SAM = ROOT / "examples/lora.py", ROOT / "examples/sam.py"
LOSS = (
    "@hookimpl\ndef losses(self, step):\n    return {'x': step.forward().logits.square().mean()}\n"
)


def staged(fields):
    return f"@hookimpl\ndef stages(self, setup):\n    return [setup.adapt_stage({fields})]\n"


def figures(*lines):
    """A hook that logs each `name = value`."""
    noted = "".join(f"    step.figures[{line.replace(' = ', '] = ', 1)}\n" for line in lines)
    return f"@hookimpl\ndef after_step(self, step):\n{noted}"


def assert_figures_are_the_saved_models(result, stripes):
    written = (result.folder / "predictions.csv").read_text()
    assert sfda_engine.predict(result.folder, stripes / "target.npz").csv() == written


@pytest.mark.parametrize("file", [LORA, SAM, Path(__file__).with_name("short_adacontrast.py")])
def test_a_method_takes_under_sixty_lines_and_keeps_the_rules(file):
    assert len(file.read_text().splitlines()) < 60
    check_plugin(file)


def test_lora_is_merged_into_the_saved_model(run, stripes):
    result = run(plugin=LORA, learning_rate=0.02, set={"lora.rank": 2})
    before, after = weights(stripes / "model"), weights(result)
    moved = changed(before, after)
    assert {before[key].ndim for key in moved} == {4}
    ranks = {int(torch.linalg.matrix_rank((after[k] - before[k]).flatten(1), 1e-5)) for k in moved}
    assert ranks == {2}
    assert_figures_are_the_saved_models(result, stripes)


def test_sam_steps_by_the_gradient_at_the_worst_weights_nearby(run, stripes, monkeypatch):
    plain = {"adapt.optimizer": "sgd", "adapt.weight_decay": 0, "adapt.rate_decay": 0}
    options = {"depth": "head", "epochs": 1, "batch_size": 96, "class_prior": "uniform"}
    model = sfda_engine.load_model(stripes / "model")
    monkeypatch.setattr(type(model.networks[0].neck[2]), "forward", lambda _, values: values)
    after = weights(run(plugin=SAM, set={"sam.radius": 2, **plain}, **options))
    network, pixels = model.networks[0], torch.tensor(np.load(stripes / "target.npz")["images"])
    features = network.backbone(model.preprocessing.normalised(pixels[:, None] / 255)).detach()
    trained = dict(network.neck.train().named_parameters())

    def gradients():
        probabilities = network.classifier(network.neck(features)).softmax(dim=1)
        loss = sfda_engine.functional.information_maximization(probabilities)
        return torch.autograd.grad(loss, list(trained.values()))

    first, start = gradients(), {name: value.detach().clone() for name, value in trained.items()}
    norm = torch.cat([gradient.flatten() for gradient in first]).norm()
    for value, gradient in zip(trained.values(), first, strict=True):
        value.data += 2 * gradient / norm
    for name, gradient in zip(trained, gradients(), strict=True):
        close(after[f"0.neck.{name}"], start[name] - 0.01 * gradient)


HOOKED = """
@hookimpl
def start_stage(self, context):
    context.network.neck.register_forward_hook(lambda _, inputs, output: output.flip(1))
"""
WRAPPED = """
@hookimpl
def start_stage(self, context):
    context.network.neck.append(torch.nn.Linear(256, 256))
"""


@pytest.mark.parametrize(("body", "message"), [(HOOKED, "layers do"), (WRAPPED, "replaced layers")])
def test_a_change_that_cannot_be_saved_is_refused(run, tmp_path, body, message):
    plugin = plugin_file(tmp_path, body + LOSS, manifest="terms=('x',)")
    with pytest.raises(PluginError, match=f"{message}.*adapters hook"):
        run(plugin=plugin)
    with pytest.raises(AssertionError, match="adapters hook"):
        check_plugin(plugin)


@pytest.mark.parametrize("depth", ["all", "head"])
def test_weights_changed_behind_the_last_eval_pass_are_scored_again(run, stripes, tmp_path, depth):
    late = """
@hookimpl
def after_epoch(self, context):
    next(context.network.backbone.parameters()).data.mul_(-1)
"""
    plugins, scored = ["shot", plugin_file(tmp_path, late)], stripes / "source.npz"
    result = run(plugin=plugins, depth=depth, epochs=1, eval=scored)
    assert_figures_are_the_saved_models(result, stripes)
    assert result.accuracy_after == sfda_engine.evaluate(result.folder, scored).accuracy


def test_each_view_has_its_own_augmentation(run, tmp_path):
    body = staged("streams={'target': Stream(data='target', views=('none', 'strong', 'negative'))}")
    body += "@hookimpl\ndef augmentations(self):\n    return {'negative': lambda x: 1 - x}\n"
    shown = "step.setup.preprocessing.denormalised(step.batch().views[{}])".format
    body += LOSS + figures(
        f"'negative' = ({shown(0)} + {shown(2)} - 1).abs().max()",
        f"'strong' = ({shown(0)} - {shown(1)}).abs().mean()",
        "'named' = torch.tensor(float(list(step.setup.class_names) == ['0', '1', '2']))",
    )
    line = history(run(plugin=plugin_file(tmp_path, body)))[0]
    assert (line["negative"] < 1e-6, line["strong"] > 0.05, line["named"]) == (True, True, 1)
    with pytest.raises(InputError, match=r"unknown augmentation 'strnog'. Did you mean 'strong'"):
        run(plugin=plugin_file(tmp_path, body.replace("'strong',", "'strnog',"), "typo"))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_teacher_is_the_moving_average(run, stripes, tmp_path, precision):
    def trained(fields, epochs):
        plugin = plugin_file(tmp_path, staged(f"rate_decay=0, {fields}") + LOSS)
        return weights(run(plugin=plugin, epochs=epochs, batch_size=96, precision=precision))

    steps = weights(stripes / "model"), trained("", 1), trained("", 2)
    teacher = trained("teacher=0.9, keep_teacher=True", 2)
    for key in (key for key in teacher if teacher[key].is_floating_point()):
        close(teacher[key], 0.81 * steps[0][key] + 0.09 * steps[1][key] + 0.1 * steps[2][key])


def test_the_teacher_lags_the_student(run, tmp_path):
    gap = figures("'gap' = (step.teacher().logits - step.forward(mode='eval').logits).abs().max()")
    gaps = [
        history(run(plugin=plugin_file(tmp_path, staged(f"teacher={m}") + LOSS + gap)))[0]["gap"]
        for m in (0, 0.99)
    ]
    assert gaps[0] < 1e-5 < 0.01 < gaps[1]


def test_feature_maps_and_forward_hooks_see_the_batch_in_frozen_layers(run, stripes, tmp_path):
    watch = """
@hookimpl
def start_stage(self, context):
    self.layer = context.network.backbone.get_submodule('0.0.0')
    self.layer.register_forward_hook(lambda _, inputs, output: self.memory.update(seen=output))
"""
    direct = "torch.conv2d(step.batch().inputs, self.layer.weight, self.layer.bias)"
    first = next(iter(sfda_engine.load_model(stripes / "model").networks[0].named_parameters()))[0]
    name = first.removesuffix(".weight")
    watch = watch.replace("backbone.get_submodule('0.0.0')", f"get_submodule({name!r})")
    for body, seen in (
        (watch, "self.memory['seen']"),
        (
            staged(f"feature_maps=({name!r},)") + watch.rpartition("    self.layer.reg")[0],
            f"step.forward().feature_maps[{name!r}]",
        ),
    ):
        plugin = plugin_file(tmp_path, body + LOSS + figures(f"'gap' = ({seen} - {direct}).std()"))
        assert history(run(plugin=plugin, depth=1))[0]["gap"] < 1e-5
    with pytest.raises(InputError, match="unknown layer"):
        run(plugin=plugin_file(tmp_path, staged("feature_maps=('backbone.9',)") + LOSS))


def test_adamw_decays_apart_from_the_gradient(run, stripes, tmp_path):
    idle = plugin_file(tmp_path, LOSS.replace("{'x': ", "{'x': 0 * "))
    recipe = {"adapt.optimizer": "adamw", "adapt.weight_decay": 10, "adapt.rate_decay": 0}
    after = weights(run(plugin=idle, epochs=1, batch_size=96, set=recipe))["0.neck.0.weight"]
    close(after, 0.9 * weights(stripes / "model")["0.neck.0.weight"])


def test_wrappers_and_the_order_of_calls_are_pluggys(run, tmp_path):
    double = """
@hookimpl(wrapper=True)
def losses(self):
    return [{name: 2 * term for name, term in terms.items()} for terms in (yield)]
"""
    plain = history(run(batch_size=96))[0]["losses"]
    wrapped = history(run(plugin=["shot", plugin_file(tmp_path, double)], batch_size=96))[0]
    assert wrapped["losses"] == pytest.approx({name: 2 * loss for name, loss in plain.items()})

    early = "@hookimpl(tryfirst=True)\ndef losses(self):\n    return {'early': torch.zeros(())}"
    first = history(run(plugin=["shot", plugin_file(tmp_path, early, "early")]))[0]
    assert next(iter(first["losses"])) == "early"
    with pytest.raises(PluginError, match="plugin mine, hook losses: a wrapper must return"):
        run(plugin=["shot", plugin_file(tmp_path, double.partition("return")[0] + "yield")])


def test_a_wrapper_of_the_update_surrounds_the_optimiser(run, stripes, tmp_path):
    undo = """
@hookimpl(wrapper=True)
def update_rule(self, parameters):
    before = [each.value.clone() for each in parameters]
    results = yield
    assert not parameters[0].value.equal(before[0])
    for each, value in zip(parameters, before):
        each.value.copy_(value)
    return results
"""
    after = weights(run(plugin=["shot", plugin_file(tmp_path, undo)]))
    assert not [key for key in changed(after, weights(stripes / "model")) if key.endswith("weight")]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            LOSS.replace("\ndef", "\n@during(phase='mian')\ndef"),
            "'mian'. Did you mean 'main'",
        ),
        (
            LOSS + LOSS.replace("\ndef losses", "\n@during(stage='adpat')\ndef after_step"),
            "'adpat'",
        ),
        (LOSS + "@hookimpl\n@during(phase='x')\ndef after_step(self): ...", "has no phase"),
        (LOSS + "def after_step(self): ...", "after_step would never be called"),
    ],
)
def test_a_hook_that_would_never_fire_is_refused(run, tmp_path, body, message):
    with pytest.raises(InputError, match=message):
        run(plugin=plugin_file(tmp_path, body))


def test_an_update_rule_follows_the_optimiser_or_refuses_it(run, tmp_path):
    sgd = {"adapt.optimizer": "sgd"}
    assert changed(weights(run(plugin="dipe")), weights(run(plugin="dipe", set=sgd)))
    with pytest.raises(InputError, match=r"cannot follow adam.*optimizer=nesterov or sgd"):
        run(plugin="dipe", set={"adapt.optimizer": "adam"})
    own = plugin_file(tmp_path, LOSS + "@hookimpl\ndef update_rule(self): ...")
    with pytest.raises(InputError, match="cannot follow sgd"):
        run(plugin=own, set=sgd)


def test_the_config_holds_what_was_resolved_wherever_a_logger_stands(run):
    def config(**options):
        return tomllib.loads((run(**options).folder / "config.toml").read_text())

    assert config()["shot"]["pseudo_label_weight"] == 0.1
    assert config(plugin=["tensorboard", "auto"])["depth"] == "auto"


def test_a_plugin_file_imports_the_file_beside_it(run, tmp_path):
    for number in (1, 2):
        (folder := tmp_path / str(number)).mkdir()
        (folder / "beside.py").write_text(f"VALUE = {number}.0")
        plugin = Path(plugin_file(folder, LOSS + figures("'value' = torch.tensor(VALUE)")))
        plugin.write_text(f"from beside import VALUE\n{plugin.read_text()}")
        assert history(run(plugin=plugin))[0]["value"] == number


def test_profile_writes_a_trace_of_each_stage(run):
    trace = json.loads((run(profile=True).folder / "trace-adapt.json").read_text())
    assert any("convolution_backward" in event["name"] for event in trace["traceEvents"])


def test_the_engines_augmentations_are_functions():
    functional, images = sfda_engine.functional, torch.rand(6, 3, 20, 24)
    crops = functional.random_crop(images, (16, 16), flip=False)
    windows = F.unfold(images, 16)
    assert (windows == crops.flatten(1)[:, :, None]).all(dim=1).any(dim=1).all()
    for augment in (functional.random_jitter, functional.random_distortion):
        first, second = (augment(images, torch.Generator().manual_seed(0)) for _ in range(2))
        assert first.equal(second)
        assert first.shape == images.shape
        assert 0 <= first.min() <= first.max() <= 1
        assert (first - images).abs().mean() > 0.05
