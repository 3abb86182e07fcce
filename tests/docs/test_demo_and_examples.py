import re

from helpers import ROOT, blocks, summary


def test_the_readmes_first_command_gains_20_points(shell, clone, pretrained):
    pretrained("resnet50.tv_in1k")
    shell(blocks("README.md")[0], clone)
    (run,) = map(summary, (clone / "runs").iterdir())
    assert run["accuracy_after"] >= run["accuracy_before"] + 20


def test_the_readmes_second_command_is_the_one_that_ci_runs():
    assert blocks("README.md")[1] in (ROOT / ".ci/run").read_text()


def test_the_third_party_example_installs_and_gains(shell, workplace):
    shell("pip install -q ./examples/sfda-mcc && sfda-engine run --plugin mcc --out mcc", workplace)
    run = summary(workplace / "mcc")
    assert run["accuracy_after"] > run["accuracy_before"] + 5
    lines = [
        len(path.read_text().splitlines()) for path in (ROOT / "examples/sfda-mcc").rglob("*.py")
    ]
    assert sum(lines) < 60


def test_the_ablation_example_and_the_config(shell, workplace, stripes):
    table = shell(
        f"python examples/dipe_ablations.py {stripes}/model {stripes}/target.npz", workplace
    )
    assert len(re.findall(r"\d+\.\d$", table, re.M)) == 11
    shell("sfda-engine run --config examples/dipe.toml --out r --no-report", workplace)
    assert "passive_share = 0.6" in (workplace / "r/config.toml").read_text()
