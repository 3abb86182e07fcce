"""Runs every command in the README and the tutorials, as typed, outside the checkout.

The project is built and installed into a new environment. Only its dependencies are borrowed from
the present one, as they are several gigabytes.
"""

import json
import os
import re
import shutil
import site
import subprocess
import sys

import pytest

from helpers import ROOT

PROJECT = ["pyproject.toml", "README.md", "sfda_engine", "plugins", "examples"]


def blocks(page, language="sh"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    for name in PROJECT:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    subprocess.run([sys.executable, "-m", "venv", folder / ".venv"], check=True)
    (packages,) = (folder / ".venv").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    shell("git init -q && git add pyproject.toml README.md sfda_engine plugins", folder, folder)
    shell("git -c user.name=test -c user.email=test@example.com commit -qm test", folder, folder)
    shell(f"pip install -q git+{folder.as_uri()}", folder, folder)
    return folder


@pytest.fixture
def workplace(clone, tmp_path):
    shutil.copytree(clone / "examples", tmp_path / "examples")
    return tmp_path


def shell(script, clone, folder):
    path = f"{clone}/.venv/bin{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", script],
        cwd=folder,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"{script}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def summary(path):
    return json.loads((path / "summary.json").read_text())


def test_the_readmes_first_command_gains_20_points(clone, pretrained):
    pretrained("resnet50.tv_in1k")
    shell(blocks("README.md")[0], clone, clone)
    (run,) = map(summary, (clone / "runs").iterdir())
    assert run["accuracy_after"] >= run["accuracy_before"] + 20


def test_the_readmes_second_command_is_the_one_that_ci_runs():
    assert blocks("README.md")[1] in (ROOT / ".ci/run").read_text()


def test_the_readmes_other_commands_and_the_engineers_tutorial(clone, workplace):
    for script in blocks("docs/tutorial-engineer.md"):
        shell(script, clone, workplace)
    run = summary(workplace / "runs/site")
    assert (run["verdict"], run["change"]["low"] > 0) == ("adapted", True)
    for program in blocks("docs/tutorial-engineer.md", "python"):
        (workplace / "shown.py").write_text(program)
        shell("python shown.py", clone, workplace)
    assert (
        shell("python examples/adapt_a_module.py", clone, workplace)
        .splitlines()[-1]
        .startswith("adapted")
    )
    for path in sorted((workplace / "sample/photos").iterdir())[40:]:
        path.unlink()  # The README leaves the size at 224 px, which is slow.
    for script in blocks("README.md")[2:]:
        shell(script, clone, workplace / "sample")


def test_the_researchers_tutorial(clone, workplace):
    said = "".join(
        shell(script, clone, workplace) for script in blocks("docs/tutorial-researcher.md")
    )
    assert re.search(r"my-method .* sfda-my-method 0\.1\.0", said)
    assert "2 passed" in said
    assert "my-method (picked by EnsV)" in (workplace / "runs/table/table.md").read_text()


def test_the_third_party_example_installs_and_gains(clone, workplace):
    shell(
        "pip install -q ./examples/sfda-mcc && sfda-engine run --plugin mcc --out r",
        clone,
        workplace,
    )
    assert (
        summary(workplace / "r")["accuracy_after"] > summary(workplace / "r")["accuracy_before"] + 5
    )
    lines = [
        len(path.read_text().splitlines()) for path in (ROOT / "examples/sfda-mcc").rglob("*.py")
    ]
    assert sum(lines) < 60


def test_the_ablation_example_and_the_config(clone, workplace, stripes):
    table = shell(
        f"python examples/dipe_ablations.py {stripes}/model {stripes}/target.npz", clone, workplace
    )
    assert len(re.findall(r"\d+\.\d$", table, re.M)) == 11
    shell("sfda-engine run --config examples/dipe.toml --out r --no-report", clone, workplace)
    assert "passive_share = 0.6" in (workplace / "r/config.toml").read_text()
