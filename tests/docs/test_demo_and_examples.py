import pytest

import sfda_engine
from helpers import BRIEF, ROOT, blocks, image_tree, summary


@pytest.mark.parametrize("backbone", ["lenet", pytest.param("resnet50", marks=pytest.mark.sweep)])
def test_the_readmes_first_command_gains_20_points(shell, clone, pretrained, backbone):
    if backbone == "resnet50":
        pretrained("resnet50.tv_in1k")
    shell(f"{blocks('README.md')[0].replace('resnet50', backbone).strip()} --out {backbone}", clone)
    run = summary(clone / backbone)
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


@pytest.mark.parametrize(("name", "count"), [("dipe_ablations", 12), ("dwl_tau", 4)])
def test_the_papers_analyses_fill_a_table(tmp_path, name, count):
    for seed, domain in enumerate(("day", "dusk")):
        image_tree(tmp_path / "data" / domain, 24, seed, shifted=bool(seed))
    brief = BRIEF | {"epochs": 1, "set": {"source.epochs": 1, "adapt.steps_per_epoch": 1}}
    options = {"data": tmp_path / "data", "task": "day:dusk", "seeds": 1, "out": tmp_path / "out"}
    config = ROOT / f"examples/{name}.toml"
    table = sfda_engine.benchmark("folder", config=config, quiet=True, **options, **brief)
    assert (sum(line.seconds is not None for line in table.lines), table.failures) == (count, [])


def test_the_example_config(shell, workplace):
    brief = "--no-report --epochs 1 --set source.epochs=1"
    shell(f"sfda-engine run --config examples/dipe.toml --out r {brief}", workplace)
    assert "passive_share = 0.6" in (workplace / "r/config.toml").read_text()
