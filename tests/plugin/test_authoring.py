"""Discovery, the scaffold and the conformance check."""

import json
import os
import subprocess
import sys

import pytest

from helpers import cli, plugin_file
from sfda_engine.testing import check_plugin


def distribution(folder, name, points):
    info = folder / f"{name}-2.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 2.0\n")
    (info / "entry_points.txt").write_text(f"[sfda_engine.plugins]\n{points}\n")


def test_broken_plugins_are_listed_and_stop_nothing_else(tmp_path, stripes):
    distribution(tmp_path, "first", "missing = no_such_module:MANIFEST\ntwin = os:sep")
    distribution(tmp_path, "second", "twin = os:sep")
    listed = json.loads(cli("list-plugins", "--json", PYTHONPATH=str(tmp_path)).stdout)
    broken = {entry["name"]: entry["broken"] for entry in listed if entry["broken"]}
    assert set(broken) == {"missing", "twin"}
    assert "No module named 'no_such_module'" in broken["missing"]
    assert all(word in broken["twin"] for word in ("first 2.0", "second 2.0", "uninstall"))
    options = ["--checkpoint", stripes / "model", "--target", stripes / "target.npz", "--no-report"]
    assert cli("run", *options, cwd=tmp_path, PYTHONPATH=str(tmp_path)).returncode == 0


@pytest.mark.parametrize("name", ["Bad Name", "dipe", "../up"])
def test_new_plugin_refuses_a_bad_name(tmp_path, name):
    assert cli("new-plugin", name, cwd=tmp_path).returncode == 2
    assert not list(tmp_path.iterdir())


def test_the_shell_completes_plugin_names():
    asked = {"_SFDA_ENGINE_COMPLETE": "complete_bash", "COMP_CWORD": "3"}
    asked["COMP_WORDS"] = "sfda-engine run --plugin sh"
    done = subprocess.run(
        [sys.executable, "-m", "sfda_engine"],
        env=os.environ | asked,
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == ["shot", "shot++", "shot-im"]


def losses(term):
    return f"""
        @hookimpl
        def losses(self, step):
            import os
            self.memory["steps"] = self.memory.get("steps", 0) + 1
            return {{"x": {term}}}
    """


LEARN = "step.forward().logits.square().mean()"


@pytest.mark.parametrize(
    ("term", "terms", "message"),
    [
        ("torch.tensor(1.0)", "('x',)", "changed no weight"),
        (LEARN, "()", "leaves x out of `terms`"),
        (f"int.from_bytes(os.urandom(3)) / 2**24 * {LEARN}", "('x',)", "does not repeat"),
        (f"self.memory['steps'] * {LEARN}", "('x',)", "its `state` hook"),
        ("step.forward(step.batch().inputs.flip(3)).logits.square().mean()", "('x',)", "`pixels`"),
    ],
)
def test_the_conformance_check_catches(tmp_path, term, terms, message):
    with pytest.raises(AssertionError, match=message):
        check_plugin(plugin_file(tmp_path, losses(term), manifest=f"terms={terms}"))
